"""Checks the attributes of network operators."""

import operator
from collections.abc import Sequence
from typing import Any

from genericfunc import InvalidValueError
from schedules import te
from schedules.te.tensor import Size
from topi.core.shapes import same_size
from topi.ops import parameters


def real(value: object, name: str, dtype: str) -> te.Expr:
    """A number as a value of `dtype`, so that it cannot widen what it meets. It may vary between calls."""
    return te.const(parameters.real(value, name), dtype)


def count(value: object, name: str, least: Size) -> Size:
    """An integer that may vary between calls."""
    number: Size = parameters.integer(value, name)
    if number < least:
        raise InvalidValueError(f"{name!r} must be at least {least}, not {number}.")
    return number


def fixed_count(value: object, name: str, least: int) -> int:
    """An integer whose value is pinned, because its being constant makes fast code."""
    return operator.index(count(value, name, least))


def for_each_axis(value: object, rank: int, name: str) -> tuple[Any, ...]:
    """A value for each spatial axis, given either that or one value for all of them."""
    values = tuple(parameters.listed(value))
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
