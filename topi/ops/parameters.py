"""Checks the sizes, numbers and dtypes that operators take, without pinning those that vary."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from genericfunc import ArgumentError, InvalidValueError
from genericfunc.errors import close_names
from schedules import te
from schedules.ir import dtypes
from schedules.ir.operations import cast
from schedules.ir.promotion import convert
from schedules.te.tensor import Size, plain
from topi.core.shapes import same_size
from topi.errors import ShapeError


def is_integer(value: object) -> bool:
    if isinstance(value, te.Expr):
        return dtypes.is_integer(value.dtype)
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def integer(value: object, name: str) -> Any:
    """`value` as a Python integer, or what stands for one."""
    if not is_integer(value):
        raise ArgumentError(f"{name!r} must be an integer, not {kind_of(value)}.")
    return plain(cast(convert(value), dtypes.INDEX))


def integers(value: object, name: str) -> tuple[Any, ...]:
    """One integer or several."""
    return tuple(integer(number, name) for number in listed(value))


def real(value: object, name: str) -> Any:
    """`value` as a Python integer or float, or what stands for one."""
    if is_integer(value):
        return integer(value, name)
    if not isinstance(value, bool | float | np.floating | te.Expr):
        raise ArgumentError(f"{name!r} must be a real number, not {kind_of(value)}.")
    return plain(cast(convert(value), dtypes.REAL))


def real_as(value: object, name: str, dtype: str) -> te.Expr:
    """A number as a value of `dtype`, so that it cannot widen what it meets."""
    return te.const(real(value, name), dtype)


def count(value: object, name: str, least: Size) -> Size:
    """An integer that may vary between calls."""
    number: Size = integer(value, name)
    if number < least:
        raise InvalidValueError(f"{name!r} must be at least {least}, not {number}.")
    return number


def fixed_count(value: object, name: str, least: int) -> int:
    """An integer whose value is pinned, because its being constant makes fast code."""
    return operator.index(count(value, name, least))


def for_each_axis(value: object, rank: int, name: str) -> tuple[Any, ...]:
    """A value for each spatial axis, given either that or one value for all of them."""
    values = tuple(listed(value))
    if len(values) not in (1, rank):
        raise InvalidValueError(
            f"{name!r} takes one value, or one for each of the {rank} spatial axes, not {values}."
        )
    return values if len(values) == rank else values * rank


def fixed_counts(value: object, rank: int, name: str, least: int) -> tuple[int, ...]:
    return tuple(fixed_count(number, name, least) for number in for_each_axis(value, rank, name))


def fits_within(shape: Sequence[Size], whole: Sequence[Size]) -> bool:
    """Whether `shape` broadcasts to `whole`."""
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(same_size(a, b) or same_size(a, 1) for a, b in pairs)


def size(value: object, name: str) -> Any:
    """An integer that is not negative."""
    number = integer(value, name)
    if number < 0:
        raise ShapeError(f"{name!r} cannot be negative, and has {number}.")
    return number


def sizes(value: object, name: str) -> tuple[Any, ...]:
    return tuple(size(number, name) for number in listed(value))


def dtype_of(dtype: DTypeLike | None, default: str) -> str:
    return dtypes.named(default if dtype is None else dtype)


def one_of(value: object, choices: Sequence[str], name: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidValueError(f"{name!r} cannot be {value!r}. {close_names(value, choices)}")
    return value


def listed(value: object) -> Sequence[Any]:
    return value if isinstance(value, tuple | list | range) else [value]


def kind_of(value: object) -> str:
    """For messages."""
    return "an array" if isinstance(value, te.Tensor) else value.__class__.__name__
