"""What converters share: checks and conversions of their inputs, and small arrays of indices."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import numpy.typing as npt

import topi
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Size
from topi.core.shapes import Shapes, same_shape, written_alike
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.graph.ir.trace import constant
from topi.onnx.partial_eval import numbers


class _Operators(Protocol):
    def __getattr__(self, name: str) -> Callable[..., Value]: ...


ops = cast(_Operators, topi)
"""The operators of `topi` that have one result. While a graph is being recorded, that is always a `Value`."""


def is_float(x: Value) -> bool:
    return dtypes.is_float(x.dtype.name)


def as_dtype(x: Value, dtype: npt.DTypeLike) -> Value:
    """`x` converted, with no node if it has that type already."""
    return x if x.dtype == dtype else ops.astype(x, dtype)


def wide(x: Value) -> Value:
    """`x` in the type that it is computed in, which is float32 for the half types."""
    return as_dtype(x, dtypes.widened(x.dtype.name))


def computable(x: Value) -> Value:
    """`x`, or if its type is a narrow one, the same numbers as float32 or in bytes."""
    if (name := x.dtype.name) not in dtypes.NARROW:
        return x
    if is_float(x):
        return as_dtype(x, "float32")
    holder = "uint8" if dtypes.is_unsigned(name) else "int8"
    # The passes that pack 4-bit weights look for a constant.
    return as_dtype(x, holder) if x.constant is None else constant(x.name, x.constant.astype(holder))


def check_shape(x: Value | None, shape: Sequence[Size], name: str) -> None:
    if x is not None and not same_shape(x.shape, shape):
        raise ShapeError(f"{name!r} must have the shape {tuple(shape)}, not {x.shape}.")


def check_shapes(specification: str, **inputs: Value | te.Tensor | None) -> None:
    """`specification` is as the ``shapes=`` of an operator."""
    tensors = {name: x.placeholder(name) if isinstance(x, Value) else x for name, x in inputs.items()}
    Shapes(specification).check(f"It takes the shapes {specification!r}, so it", tensors)


def scalar(x: Value, name: str) -> Value:
    """An input of one element, with no axes. Exporters often give it one."""
    _check_single(x, name)
    return ops.reshape(x, ()) if x.ndim else x


def number(x: Value, name: str) -> Any:
    """The only element of an input that decides a shape, as a Python number or a symbolic size."""
    _check_single(x, name)
    return numbers(x)[0]


def _check_single(x: Value, name: str) -> None:
    if x.size != 1:
        raise ShapeError(f"Its input {name!r} must be a scalar, not of the shape {x.shape}.")


def flat(x: Value) -> Value:
    return x if x.ndim == 1 else ops.reshape(x, (x.size,))


def cropped(x: Value, starts: Sequence[Size], shape: Sequence[Size]) -> Value:
    """A part that is known to lie inside `x`. It has exactly `shape`, where a slice's symbolic sizes are clamped."""
    part = x[tuple(slice(start, start + length) for start, length in zip(starts, shape, strict=True))]
    return part if all(map(written_alike, part.shape, shape)) else ops.reshape(part, tuple(shape))


def iota(length: Size, axis: int, rank: int) -> Value:
    """The indices along `axis`, shaped to broadcast with an array of `rank` axes."""
    return ops.expand_dims(ops.arange(length), [other for other in range(rank) if other != axis])


def without_wrapping(indices: Value, length: Size) -> Value:
    """Indices for `take` or `scatter`, of which a negative one is out of bounds and does not count from the end."""
    indices = as_dtype(indices, "int64")
    return ops.where(indices < 0, ops.maximum(indices, -(2**62)) - length, indices)


def unraveled(places: Value, shape: Sequence[Size]) -> list[Value]:
    """The index on each axis of `shape`, for places that count through it in row-major order."""
    indices = []
    for length in shape[:0:-1]:
        indices.append(places % length)
        places = places // length
    return [places, *reversed(indices)] if shape else []
