"""Operators that read and write elements by their indices. A negative index counts from the end."""

import builtins
from typing import Any

from genericfunc import ArgumentError, InvalidValueError
from schedules import BoundsError, te
from schedules.ir import dtypes
from schedules.ir.promotion import as_index
from schedules.te.tensor import Shape, Size
from topi.dispatch.inner_calls import stands_for
from topi.errors import AxisError, ShapeError
from topi.ops.declaring import (
    Operand,
    axis_of,
    broadcast_indices,
    broadcast_shape,
    builtin,
    builtin_view,
    element,
    shape_of,
    tensor,
)
from topi.ops.parameters import count, integer, is_integer, kind_of, one_of
from topi.ops.stages import made, replaced
from topi.ops.views import along, check_broadcast, span

_REDUCERS = {"sum": te.sum, "prod": te.prod, "max": te.max, "min": te.min}


def spelled_out(key: object, rank: int) -> list[Any]:
    """The entries of `key`, with a whole slice for each axis that it passes over."""
    entries = list(key) if isinstance(key, tuple) else [key]
    gaps = [place for place, entry in enumerate(entries) if entry is ...]
    if len(gaps) > 1:
        raise AxisError("An index can have only one `...`.")
    used = sum(entry is not None for entry in entries) - len(gaps)
    if used > rank:
        raise AxisError(f"An array of {rank} axes cannot take {used} indices.")
    return list(replaced(entries, gaps[0] if gaps else len(entries), *[builtins.slice(None)] * (rank - used)))


def _checked(given: object, length: Size, axis: int) -> Size:
    """An index that is a number, counted from the front."""
    index: Size = integer(given, "index")
    if index < -length or index >= length:
        raise BoundsError(f"The index {index} is outside the axis {axis}, of size {length}.")
    return index + length if index < 0 else index


def _indices(value: object) -> te.Tensor:
    indices = tensor(value, "indices")
    if not dtypes.is_integer(indices.dtype):
        raise ArgumentError(f"'indices' must hold integers, not {indices.dtype}.")
    return indices


def from_front(index: te.Expr, length: Size) -> te.Expr:
    """An index that comes from data, which the kernel checks."""
    i = as_index(index, "An index")
    return i if dtypes.is_unsigned(index.dtype) else te.if_then_else(i < 0, i + length, i)


@builtin_view
def slice(x: te.Tensor, key: object) -> te.Tensor:
    """``x[key]``, for a key of integers, slices, None and ``...``."""
    x = tensor(x, "x")
    shape: list[Size] = []
    picks: list[tuple[Size, int, int | None]] = []  # The first index, the step, and the result's axis.
    for entry in spelled_out(key, x.ndim):
        if entry is None:
            shape.append(1)
        elif isinstance(entry, builtins.slice):
            first, step, length = span(entry, x.shape[len(picks)])
            picks.append((first, step, len(shape)))
            shape.append(length)
        elif is_integer(entry):
            picks.append((_checked(entry, x.shape[len(picks)], len(picks)), 0, None))
        else:
            raise ArgumentError(
                f"A key is made of integers, slices, None and ..., not {kind_of(entry)}. "
                "For an array of indices, use topi.take or topi.scatter."
            )

    def at_point(*at: te.Expr) -> te.Expr:
        return x(*(first if axis is None else first + step * at[axis] for first, step, axis in picks))

    return made("slice", shape, at_point)


@builtin
def take(x: te.Tensor, indices: te.Tensor | Size, axis: int | None = None) -> te.Tensor:
    """The parts of `x` at `indices` along `axis`; with None, the elements of the flattened array."""
    x, axis = along(x, axis)
    length = x.shape[axis]
    if is_integer(indices):
        index = _checked(indices, length, axis)
        return made("take", replaced(x.shape, axis), lambda *at: x(*at[:axis], index, *at[axis:]))
    indices = _indices(indices)
    end = axis + indices.ndim

    def at_point(*at: te.Expr) -> te.Expr:
        return x(*at[:axis], from_front(indices(*at[axis:end]), length), *at[end:])

    return made("take", replaced(x.shape, axis, *indices.shape), at_point)


@builtin
def embedding(input: te.Tensor, weight: te.Tensor, padding_idx: int | None = None) -> te.Tensor:
    """The rows of `weight` that the integers of `input` name. One that names none, as -1 does, is an IndexError.

    As in PyTorch, `padding_idx` does not change the result.
    """
    indices, table = tensor(input, "input"), tensor(weight, "weight")
    if not dtypes.is_integer(indices.dtype):
        raise ArgumentError(f"'input' must hold the integers that name rows, not {indices.dtype}.")
    if table.ndim != 2:
        raise ShapeError(f"'weight' must have the shape (rows, features), not {table.shape}.")
    rows, features = table.shape
    if padding_idx is not None and rows - 1 < count(padding_idx, "padding_idx", -rows):
        raise InvalidValueError(f"'padding_idx' is {padding_idx}, and 'weight' has {rows} rows.")

    def operands() -> tuple[te.Tensor, te.Tensor, int]:
        # Reading the number of each row refuses the negative indices that `take` would count from the end.
        numbers = made(table.name, [rows], lambda row: row.astype(indices.dtype))
        return table, made(indices.name, indices.shape, lambda *at: numbers(indices(*at))), 0

    picked = made("embedding", (*indices.shape, features), lambda *at: table(indices(*at[:-1]), at[-1]))
    return stands_for(picked, take, operands)


def _points(x: te.Tensor, indices: te.Tensor, axis: int) -> Shape:
    """The shape of `indices`, once its other axes are broadcast with those of `x`."""
    if _indices(indices).ndim != x.ndim:
        raise ShapeError(f"'indices' must have as many axes as 'x' {x.shape}, and has {indices.shape}.")
    try:
        return broadcast_shape(indices.shape, replaced(x.shape, axis, indices.shape[axis]))
    except ShapeError:
        raise ShapeError(
            f"Apart from the axis {axis}, 'x' {x.shape} and 'indices' {indices.shape} must broadcast."
        ) from None


def _place(x: te.Tensor, indices: te.Tensor, axis: int, points: Shape, at: Shape) -> Shape:
    others = broadcast_indices(replaced(x.shape, axis), replaced(points, axis), replaced(at, axis))
    return (*others[:axis], from_front(element(indices, points, at), x.shape[axis]), *others[axis:])


@builtin
def take_along_axis(x: te.Tensor, indices: te.Tensor, axis: int | None = -1) -> te.Tensor:
    """From each line of `x` along `axis`, the elements that the same line of `indices` names."""
    x, axis = along(x, axis)
    points = _points(x, indices, axis)
    return made("take_along_axis", points, lambda *at: x(*_place(x, indices, axis, points, at)))


@builtin
def scatter(
    x: te.Tensor, indices: te.Tensor, values: Operand, axis: int = 0, *, reduce: str | None = None
) -> te.Tensor:
    """A copy of `x` with `values` put along `axis`: the last wins, or `reduce` (sum, prod, max, min) joins them."""
    axis = axis_of(axis, tensor(x, "x").ndim)
    points = _points(x, indices, axis)
    check_broadcast(shape_of(values), points)
    combine = None if reduce is None else _REDUCERS[one_of(reduce, tuple(_REDUCERS), "reduce")]
    return te.scatter(
        x, points, lambda *at: (_place(x, indices, axis, points, at), element(values, points, at)), combine
    )
