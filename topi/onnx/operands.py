"""What the converters of layers do to their inputs: check their shapes, and widen half types."""

from collections.abc import Sequence
from typing import Any

import topi
from schedules.ir import dtypes
from topi.core.shapes import same_shape
from topi.errors import ShapeError


def as_dtype(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else topi.astype(x, dtype)


def wide(x: Any) -> Any:
    """In the type that it is computed in."""
    return as_dtype(x, dtypes.widened(x.dtype.name))


def check_shape(x: Any, shape: Sequence[Any], name: str) -> None:
    """Of an input that may be left out."""
    if x is not None and not same_shape(x.shape, shape):
        raise ShapeError(f"{name!r} must have the shape {tuple(shape)}, not {x.shape}.")
