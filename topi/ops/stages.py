"""What definitions are built from: stages, indices, and half types that are widened and then rounded once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from genericfunc import ArgumentError
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Size
from topi.ops.declaring import tensor


def made(name: str, shape: Sequence[Size], formula: Callable[..., Any], tag: str = "") -> te.Tensor:
    """`te.compute` of one tensor."""
    result: te.Tensor = te.compute(shape, formula, name, tag)
    return result


def replaced(values: Sequence[Any], axis: int, *others: Any) -> tuple[Any, ...]:
    """A shape or a place, with `others` where it had `axis`."""
    return (*values[:axis], *others, *values[axis + 1 :])


def switch(index: Size, values: Sequence[te.Expr]) -> te.Expr:
    """``values[index]``, for an index that may be an expression."""
    chosen = values[-1]
    for place, value in enumerate(values[:-1]):
        chosen = te.if_then_else(index == place, value, chosen)
    return chosen


def flat_index(shape: Sequence[Size], at: Sequence[Size]) -> te.Expr:
    """How many places come before `at`, in row-major order."""
    position = te.const(0)
    for length, index in zip(shape, at, strict=True):
        position = position * length + index
    return position


def floats(value: object, name: str) -> te.Tensor:
    """`value`, which the parameter `name` requires to be an array of floats."""
    found = tensor(value, name)
    if not dtypes.is_float(found.dtype):
        raise ArgumentError(f"{name!r} must hold floats, not {found.dtype}. Convert it with astype.")
    return found


def common_dtype(*tensors: te.Tensor | None) -> str:
    """The type that the tensors promote to. None is passed over."""
    return functools.reduce(dtypes.promote, (str(given.dtype) for given in tensors if given is not None))


def widened(value: te.Expr, dtype: str | None = None) -> te.Expr:
    """`value`, converted to `dtype` if there is one, in the type that it is computed in."""
    converted = value if dtype is None else value.astype(dtype)
    return converted.astype(dtypes.widened(converted.dtype))


def converted(values: te.Tensor, dtype: str, name: str) -> te.Tensor:
    """`values` as `dtype`, with no stage if they are that already."""
    if values.dtype == dtype:
        return values
    return made(name, values.shape, lambda *at: values(*at).astype(dtype))
