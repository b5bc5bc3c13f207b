"""Operators that join, pad, repeat and rotate arrays."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, product
from typing import Any

from genericfunc import ArgumentError, InvalidValueError
from schedules import te
from schedules.generic.inlining import STORED
from schedules.generic.parameters import parameter_bytes, stage_budget, variables_of
from schedules.ir import dtypes, symbols
from schedules.te.tensor import Size
from topi.core.shapes import same_shape, written_alike
from topi.errors import ShapeError
from topi.ops.declaring import Axes, axis_of, builtin, shape_of, tensor
from topi.ops.parameters import integers, kind_of, listed, one_of, size, sizes
from topi.ops.stages import made, replaced
from topi.ops.views import along, flattened, reshaped
from topi.ops.windows import inside

_MOST_PARTS, _GROUP = 256, 16
"""More parts than the most are joined in groups first: a kernel's compile time grows with the square of its arrays."""


def _parts(arrays: object, name: str) -> list[te.Tensor]:
    if not isinstance(arrays, tuple | list):
        raise ArgumentError(f"{name} takes a list or a tuple of arrays, not {kind_of(arrays)}.")
    if not arrays:
        raise InvalidValueError(f"{name} needs at least one array.")
    return [tensor(array, f"arrays[{place}]") for place, array in enumerate(arrays)]


def _common_dtype(parts: Sequence[te.Tensor]) -> str:
    # Floats come first, as in NumPy: float16 holds both int8 and uint8, but not their int16.
    types = sorted((part.dtype for part in parts), key=dtypes.is_float, reverse=True)
    return functools.reduce(dtypes.promote, types)


def _joined(
    parts: Sequence[te.Tensor], axis: int, dtype: str, name: str, tag: str = "", *, is_new: bool
) -> te.Tensor:
    """The parts, joined along a new axis or one of their own."""
    # One kernel may be unable to take them all. Two are never too many, so that grouping ends.
    if len(parts) > _MOST_PARTS or (len(parts) > 2 and parameter_bytes(parts) > stage_budget()):
        count = min(_GROUP, (len(parts) + 1) // 2)
        groups = [
            _joined(parts[at : at + count], axis, dtype, f"{name}.{len(parts)}.{at}", STORED, is_new=is_new)
            for at in range(0, len(parts), count)
        ]
        if 8 * len(variables_of(groups)) > stage_budget():
            symbols.pin_all()  # The joined length depends on more sizes than a kernel can take.
        return _joined(groups, axis, dtype, name, tag, is_new=False)
    *starts, total = accumulate((1 if is_new else part.shape[axis] for part in parts), initial=0)

    def among(at: Sequence[te.Expr], first: int, end: int) -> te.Expr:
        """The element of the part in which `at` lies, found by halving."""
        if (middle := (first + end) // 2) > first:
            return te.if_then_else(
                at[axis] < starts[middle], among(at, first, middle), among(at, middle, end)
            )
        place = replaced(at, axis) if is_new else replaced(at, axis, at[axis] - starts[first])
        return parts[first](*place).astype(dtype)

    shape = (*parts[0].shape[:axis], total, *parts[0].shape[axis if is_new else axis + 1 :])
    return made(name, shape, lambda *at: among(at, 0, len(parts)), tag)


@builtin
def concat(arrays: Sequence[te.Tensor], axis: int | None = 0) -> te.Tensor:
    """The arrays joined along an axis that they have; with None, flattened first."""
    parts = _parts(arrays, "concat")
    if axis is None:
        parts, axis = list(map(flattened, parts)), 0
    first, axis = parts[0], axis_of(axis, parts[0].ndim)
    for part in parts:
        if part.ndim != first.ndim or not same_shape(replaced(part.shape, axis), replaced(first.shape, axis)):
            raise ShapeError(f"The shapes {first.shape} and {part.shape} may differ only on the axis {axis}.")
    return _joined(parts, axis, _common_dtype(parts), "concat", is_new=False)


@builtin
def stack(arrays: Sequence[te.Tensor], axis: int = 0) -> te.Tensor:
    """Arrays of one shape, joined along a new axis."""
    parts = _parts(arrays, "stack")
    shape, axis = parts[0].shape, axis_of(axis, parts[0].ndim + 1)
    for part in parts:
        if not same_shape(part.shape, shape):
            raise ShapeError(f"stack takes arrays of one shape, not {shape} and {part.shape}.")
    return _joined(parts, axis, _common_dtype(parts), "stack", is_new=True)


def mirrored(i: te.Expr, length: Size, repeated: int) -> te.Expr:
    """`repeated` is 1 if the mirror shows the edge itself, else 0."""
    period = 2 * (length - 1 + repeated)
    phase = i % te.maximum(period, 1)
    return te.if_then_else(phase < length, phase, period - repeated - phase)


_SOURCES: dict[str, Callable[[te.Expr, Size], te.Expr]] = {
    "edge": lambda i, length: te.if_then_else(i < 0, 0, length - 1),
    "reflect": lambda i, length: mirrored(i, length, 0),
    "symmetric": lambda i, length: mirrored(i, length, 1),
    "wrap": lambda i, length: i % length,
}
"""For an index outside an axis, the one inside that stands for it."""


def for_each_side(value: Any, rank: int, name: str) -> list[Sequence[Any]]:
    """A pair for each axis, from one value, one pair, or either for each axis."""
    is_nested = any(isinstance(row, tuple | list) for row in listed(value))
    rows = [listed(row) for row in (value if is_nested else [value])]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ShapeError(f"{name!r} is a number, a pair, or a pair for each of {rank} axes; not {value}.")
    return [(row[0], row[-1]) for row in (rows if len(rows) == rank else rows * rank)]


@builtin
def pad(x: te.Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = None) -> te.Tensor:
    """`x` widened before and after each axis, as by NumPy's constant, edge, reflect, symmetric or wrap."""
    x = tensor(x, "x")
    rank = x.ndim
    widths = [sizes(pair, "pad_width") for pair in for_each_side(pad_width, rank, "pad_width")]
    padded = [axis for axis, pair in enumerate(widths) if not written_alike(sum(pair), 0)]
    fills = for_each_side(0 if constant_values is None else constant_values, rank, "constant_values")
    if any(shape_of(fill) for pair in fills for fill in pair):
        raise ArgumentError("'constant_values' holds numbers, not arrays.")
    if one_of(mode, ("constant", *_SOURCES), "mode") != "constant":
        if constant_values is not None:
            raise ArgumentError(f"The mode {mode!r} takes no constant_values.")
        if any(x.shape[axis] == 0 for axis in padded):
            raise ShapeError(f"The mode {mode!r} cannot widen an empty axis, and the shape is {x.shape}.")

    def at_point(*at: te.Expr) -> te.Expr:
        place = [i - widths[axis][0] if axis in padded else i for axis, i in enumerate(at)]
        if mode != "constant":
            for axis in padded:
                i, length = place[axis], x.shape[axis]
                place[axis] = te.if_then_else(inside(i, length), i, _SOURCES[mode](i, length))
            return x(*place)
        value = x(*place)
        for axis in padded:  # So a corner has the constant of the last axis, as in NumPy.
            before, after = (te.const(fill, x.dtype) for fill in fills[axis])
            i = place[axis]
            value = te.if_then_else(inside(i, x.shape[axis]), value, te.if_then_else(i < 0, before, after))
        return value

    shape = [length + sum(widths[axis]) if axis in padded else length for axis, length in enumerate(x.shape)]
    return made("pad", shape, at_point)


@builtin
def tile(x: te.Tensor, repetitions: Size | Sequence[Size]) -> te.Tensor:
    """The whole of `x`, repeated this many times along each of the last axes."""
    x, counts = tensor(x, "x"), sizes(repetitions, "repetitions")
    counts = (1,) * (x.ndim - len(counts)) + counts
    new = len(counts) - x.ndim
    shape = [count * length for count, length in zip(counts, (1,) * new + x.shape, strict=True)]
    return made("tile", shape, lambda *at: x(*(i % n for i, n in zip(at[new:], x.shape, strict=True))))


@builtin
def repeat(x: te.Tensor, repeats: Size, axis: int | None = None) -> te.Tensor:
    """Each element `repeats` times in a row, which is one number since no shape may depend on data."""
    (x, axis), count = along(x, axis), size(repeats, "repeats")
    shape = replaced(x.shape, axis, x.shape[axis] * count)
    return made("repeat", shape, lambda *at: x(*replaced(at, axis, at[axis] // count)))


@builtin
def roll(x: te.Tensor, shift: Size | Sequence[Size], axis: Axes = None) -> te.Tensor:
    """`x` moved along axes, with what leaves one end coming in at the other; with None, as if flattened."""
    source = flattened(tensor(x, "x")) if axis is None else tensor(x, "x")
    shifts, axes = integers(shift, "shift"), listed(0 if axis is None else axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll has {len(shifts)} shifts for {len(axes)} axes.")
    totals: dict[int, Size] = defaultdict(int)
    for amount, moved in (
        zip(shifts, axes, strict=True) if len(shifts) == len(axes) else product(shifts, axes)
    ):
        totals[axis_of(moved, source.ndim)] += amount

    def at_point(*at: te.Expr) -> te.Expr:
        place = list(at)
        for moved, amount in totals.items():
            i = at[moved] - te.floormod(amount, source.shape[moved])
            place[moved] = te.if_then_else(i < 0, i + source.shape[moved], i)
        return source(*place)

    result = made("roll", source.shape, at_point)
    return result if source is x else reshaped(result, x.shape, "roll")
