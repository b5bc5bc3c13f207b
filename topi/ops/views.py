"""Operators that rearrange an array's axes, and share its memory wherever strides can express the result."""

import itertools
import math
import operator
from collections.abc import Sequence

from genericfunc import InvalidValueError
from schedules import te
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.ir.speculation import without_clamps
from schedules.te.tensor import Size, plain, redeclared
from topi.core.shapes import holds, written_alike
from topi.dispatch.layouts import NEVER_A_COPY, NEVER_A_VIEW, as_views
from topi.errors import ShapeError
from topi.ops.declaring import (
    Axes,
    axes_of,
    axis_of,
    broadcast_shape,
    builtin_view,
    element,
    shape_of,
    tensor,
)
from topi.ops.parameters import fits_within, integer, integers, listed, size, sizes
from topi.ops.stages import flat_index, made, replaced


def reshaped(x: te.Tensor, shape: Sequence[Size], name: str) -> te.Tensor:
    """The last axes keep their indices if they keep their sizes, since division by symbolic ones would not cancel."""
    alike = map(written_alike, x.shape[:0:-1], shape[:0:-1])
    kept = len(list(itertools.takewhile(bool, alike)))
    old, new = x.ndim - kept, len(shape) - kept

    def at_point(*at: te.Expr) -> te.Expr:
        position, indices = flat_index(shape[:new], at[:new]), []
        for length in x.shape[:old][:0:-1]:
            indices.append(position % length)
            position = position // length
        return x(position, *reversed(indices), *at[new:]) if x.ndim else x()

    return made(name, shape, at_point)


def flattened(x: te.Tensor) -> te.Tensor:
    return x if x.ndim == 1 else reshaped(x, (x.size,), f"{x.name}.flat")


def along(x: te.Tensor, axis: int | None) -> tuple[te.Tensor, int]:
    """An array and one of its axes. As in NumPy, the axis None is the only one of the flattened array."""
    x = tensor(x, "x")
    return (flattened(x), 0) if axis is None else (x, axis_of(axis, x.ndim))


def check_broadcast(shape: Sequence[Size], whole: Sequence[Size]) -> None:
    if not fits_within(shape, whole):
        raise ShapeError(f"The shape {tuple(shape)} does not broadcast to {tuple(whole)}.")


def span(part: slice, length: Size) -> tuple[Size, int, Size]:
    """The first index, the step and the count of what `part` picks from a sequence of this length."""
    step = 1 if part.step is None else integer(part.step, "step")
    step = operator.index(step) if isinstance(step, te.Expr) else step
    if step == 0:
        raise InvalidValueError("The step of a slice must be a number other than 0.")
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        bound = integer(bound, "A slice's bound")
        if isinstance(bound, te.Expr):
            return _unclamped(te.if_then_else(bound < 0, greater(bound + length, low), lesser(bound, high)))
        return greater(bound + length, low) if bound < 0 else lesser(bound, high)

    first = clamped(part.start, low if step > 0 else high)
    distance = (clamped(part.stop, high if step > 0 else low) - first) * (1 if step > 0 else -1)
    if part.start is not None and part.stop is not None:
        distance = greater(distance, 0)
    return first, step, (distance + (abs(step) - 1)) // abs(step)


def lesser(a: Size, b: Size) -> Size:
    """As `min`. For a graph's symbolic sizes it is a clamp, which needs no guard."""
    return _unclamped(te.minimum(a, b)) if isinstance(a - b, te.Expr) else min(a, b)


def greater(a: Size, b: Size) -> Size:
    return _unclamped(te.maximum(a, b)) if isinstance(a - b, te.Expr) else max(a, b)


def _unclamped(size: te.Expr) -> Size:
    return plain(without_clamps(size))


@builtin_view
def reshape(x: te.Tensor, shape: Size | Sequence[Size], *, copy: bool | None = None) -> te.Tensor:
    """The same elements in row-major order, in a shape of which one size may be -1."""
    x = tensor(x, "x")
    total, wanted = x.size, integers(shape, "shape")
    free = [axis for axis, length in enumerate(wanted) if length == -1]
    rest = math.prod(size(length, "shape") for axis, length in enumerate(wanted) if axis not in free)
    is_undecided = len(free) > 1 or (free and rest == 0)
    if is_undecided or not _fills(_quotient(total, rest) * rest if free else rest, total):
        raise ShapeError(f"An array of shape {x.shape} cannot take the shape {wanted}.")
    result = reshaped(x, replaced(wanted, free[0], _quotient(total, rest)) if free else wanted, "reshape")
    if copy is False and x.op.strides is not None and as_views([result], [x]) is None:
        raise InvalidValueError(f"With the strides {x.strides}, the shape {wanted} needs a copy.")
    return result if copy is None else redeclared(result.op, tag=NEVER_A_VIEW if copy else NEVER_A_COPY)[0]


def _fills(count: Size, total: Size) -> bool:
    return holds(count == total) or bool(count == total)


def _quotient(total: Size, part: Size) -> Size:
    """Symbolic sizes that both have cancel, which they could not where they might be 0."""
    if isinstance(part, te.Expr):
        dividend, divisor = Polynomial.of(convert(total)), Polynomial.of(part)
        # Of a product of sums, such as a height and a width after strides, the longest term gives the quotient.
        for by in (divisor, Polynomial(sorted(divisor, key=lambda term: len(term[0]))[-1:])):
            whole, _ = dividend.divided(by)
            if whole * divisor == dividend:
                return plain(whole.expr())
    return total // part


def _permuted(x: te.Tensor, order: Sequence[int], name: str) -> te.Tensor:
    shape = [x.shape[axis] for axis in order]
    return made(name, shape, lambda *at: x(*(at[order.index(axis)] for axis in range(x.ndim))))


@builtin_view
def permute_dims(x: te.Tensor, axes: Axes = None) -> te.Tensor:
    """`x` with its axes in the order `axes`, by default reversed."""
    x = tensor(x, "x")
    rank = x.ndim
    order = range(rank)[::-1] if axes is None else axes_of(list(listed(axes)), rank)
    if len(order) != rank:
        raise ShapeError(f"The order {order} does not name each of {rank} axes.")
    return _permuted(x, order, "permute_dims")


@builtin_view
def matrix_transpose(x: te.Tensor) -> te.Tensor:
    """`x` with its last two axes swapped."""
    if (rank := tensor(x, "x").ndim) < 2:
        raise ShapeError(f"matrix_transpose takes a matrix or a stack of them, not the shape {x.shape}.")
    return _permuted(x, [*range(rank - 2), rank - 1, rank - 2], "matrix_transpose")


@builtin_view
def moveaxis(x: te.Tensor, source: Axes, destination: Axes) -> te.Tensor:
    """`x` with the axes `source` moved to `destination`, and the others in their order."""
    x = tensor(x, "x")
    sources, places = (axes_of(listed(axes), x.ndim) for axes in (source, destination))
    if len(sources) != len(places):
        raise ShapeError(f"moveaxis has {len(sources)} axes to move, and {len(places)} places for them.")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return _permuted(x, order, "moveaxis")


def _broadcast(x: te.Tensor, shape: Sequence[Size], name: str) -> te.Tensor:
    check_broadcast(shape_of(x), shape)
    return made(name, shape, lambda *at: element(x, shape, at))


@builtin_view
def broadcast_to(x: te.Tensor, shape: Size | Sequence[Size]) -> te.Tensor:
    """`x` repeated to fill `shape`; a view that repeats elements is read-only."""
    return _broadcast(x, sizes(shape, "shape"), "broadcast_to")


@builtin_view
def broadcast_arrays(*arrays: te.Tensor) -> tuple[te.Tensor, ...]:
    """The arrays, broadcast to one shape."""
    if not arrays:
        raise InvalidValueError("broadcast_arrays needs at least one array.")
    shape = broadcast_shape(*map(shape_of, arrays))
    return tuple(_broadcast(array, shape, f"broadcast{place}") for place, array in enumerate(arrays))


@builtin_view
def expand_dims(x: te.Tensor, axis: Axes = 0) -> te.Tensor:
    """`x` with a new axis of size 1 at each place of the result that `axis` names."""
    x = tensor(x, "x")
    rank = x.ndim + len(listed(axis))
    new, old = axes_of(listed(axis), rank), iter(x.shape)
    shape = [1 if place in new else next(old) for place in range(rank)]
    return made("expand_dims", shape, lambda *at: x(*(i for place, i in enumerate(at) if place not in new)))


@builtin_view
def squeeze(x: te.Tensor, axis: Axes = None) -> te.Tensor:
    """`x` without these axes of size 1; by default, without all such."""
    x = tensor(x, "x")
    named = axes_of(axis, x.ndim)
    dropped = [place for place in named if x.shape[place] == 1]
    if axis is not None and len(dropped) < len(named):
        raise ShapeError(f"Only axes of size 1 can be squeezed, not {axis} of the shape {x.shape}.")
    kept = [place for place in range(x.ndim) if place not in dropped]

    def at_point(*at: te.Expr) -> te.Expr:
        return x(*(at[kept.index(place)] if place in kept else 0 for place in range(x.ndim)))

    return made("squeeze", [x.shape[place] for place in kept], at_point)


@builtin_view
def flip(x: te.Tensor, axis: Axes = None) -> te.Tensor:
    """`x` reversed along these axes; by default, along all."""
    x = tensor(x, "x")
    axes = axes_of(axis, x.ndim)

    def at_point(*at: te.Expr) -> te.Expr:
        return x(*(x.shape[place] - 1 - i if place in axes else i for place, i in enumerate(at)))

    return made("flip", x.shape, at_point)


@builtin_view
def split(x: te.Tensor, indices_or_sections: int | Sequence[Size], axis: int = 0) -> list[te.Tensor]:
    """`x` in this many equal parts, or cut before each of these indices."""
    axis = axis_of(axis, tensor(x, "x").ndim)
    length = x.shape[axis]
    if isinstance(indices_or_sections, tuple | list | range):
        cuts = itertools.pairwise([None, *indices_or_sections, None])
        parts = [span(slice(*bounds), length)[::2] for bounds in cuts]
    else:
        count = operator.index(integer(indices_or_sections, "indices_or_sections"))
        if count < 1 or length % count != 0:
            raise ShapeError(f"An axis of size {length} cannot be split into {count} equal parts.")
        parts = [(length // count * place, length // count) for place in range(count)]

    def part(place: int, first: Size, count: Size) -> te.Tensor:
        shape = replaced(x.shape, axis, count)
        return made(f"split{place}", shape, lambda *at: x(*replaced(at, axis, first + at[axis])))

    return [part(place, *bounds) for place, bounds in enumerate(parts)]


@builtin_view
def unstack(x: te.Tensor, axis: int = 0) -> tuple[te.Tensor, ...]:
    """The arrays that `x` is a stack of, along `axis`."""
    axis = axis_of(axis, tensor(x, "x").ndim)
    if (length := operator.index(x.shape[axis])) == 0:
        raise ShapeError("unstack needs an axis of a size above 0.")

    def part(place: int) -> te.Tensor:
        shape = replaced(x.shape, axis)
        return made(f"unstack{place}", shape, lambda *at: x(*at[:axis], place, *at[axis:]))

    return tuple(map(part, range(length)))
