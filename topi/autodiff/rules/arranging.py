"""The rules of operators that make, rearrange, pick or place elements."""

import functools
import itertools
import math
from collections.abc import Sequence

from schedules import te
from schedules.te.tensor import Shape, Size
from topi.autodiff.rules.table import RULES, Gradients, internal, ops, passes_nothing, rule, wide
from topi.methods import Methods
from topi.ops.declaring import Axes, axes_of, axis_of
from topi.ops.indexing import spelled_out
from topi.ops.manipulation import for_each_side
from topi.ops.parameters import integer, listed, sizes
from topi.ops.stages import flat_index, made, replaced
from topi.ops.views import span


def at_axis(axis: int, entry: object) -> tuple[object, ...]:
    """The key that applies `entry` to one axis."""
    return (*[slice(None)] * axis, entry)


@internal
def filled(beside: te.Tensor, shape: Shape, value: float) -> te.Tensor:
    """An array of `value`, with the dtype of `beside` and on its device."""
    return made("filled", sizes(shape, "shape"), lambda *at: te.const(value, beside.dtype))


@internal
def numbered(beside: te.Tensor, shape: Shape) -> te.Tensor:
    """Each element's place in row-major order, on the device of `beside`."""
    shape = sizes(shape, "shape")
    return made("numbered", shape, lambda *at: flat_index(shape, at).astype("int64"))


@internal
def placed(part: te.Tensor, shape: Shape, key: object) -> te.Tensor:
    """Zeros of `shape`, with `part` at `key`: the transpose of a slice."""
    shape = sizes(shape, "shape")

    def at_point(*at: te.Expr) -> te.Expr:
        axes, source, inside = iter(zip(at, shape, strict=True)), list[Size](), []
        for entry in spelled_out(key, len(shape)):
            if entry is None:
                source.append(0)
                continue
            i, length = next(axes)
            if not isinstance(entry, slice):
                index = integer(entry, "index")
                inside.append(i == (index + length if index < 0 else index))
                continue
            first, step, count = span(entry, length)
            offset = (i - first) * (1 if step > 0 else -1)
            source.append(offset // abs(step))
            inside += [offset >= 0, offset < count * abs(step), offset % abs(step) == 0]
        return te.if_then_else(te.all(*inside), part(*source), te.const(0, part.dtype))

    return made("placed", shape, at_point)


def _along(x: Methods, axis: Axes) -> tuple[Methods, int]:
    return (ops.reshape(x, (x.size,)), 0) if axis is None else (x, axis_of(axis, x.ndim))


def _added_at(g: Methods, indices: Methods, shape: Shape, axis: int) -> Methods:
    """The transpose of `take`."""
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    places = ops.reshape(indices, (1, indices.size, 1))
    parts = ops.reshape(g, (before, indices.size, after))
    total = ops.scatter(filled(g, (before, shape[axis], after), 0), places, parts, 1, reduce="sum")
    return ops.reshape(total, shape)


rule(ops.zeros_like, ops.ones_like, ops.empty_like, filled)(passes_nothing)
rule(ops.reshape, ops.expand_dims, ops.squeeze)(lambda g, y, x, *_, **__: ops.reshape(g, x.shape))
RULES |= {
    ops.full: lambda g, *_: g,
    ops.full_like: lambda g, *_: {"x": None, "fill_value": g},
    ops.broadcast_to: lambda g, *_: g,
    ops.broadcast_arrays: lambda gs, ys, *xs: [
        g for g, x in zip(gs, xs, strict=True) if isinstance(x, Methods)
    ],
    ops.matrix_transpose: lambda g, y, x: g.mT,
    ops.moveaxis: lambda g, y, x, source, destination: ops.moveaxis(g, destination, source),
    ops.flip: lambda g, y, x, axis: ops.flip(g, axis),
    ops.roll: lambda g, y, x, shift, axis: ops.roll(g, [-amount for amount in listed(shift)], axis),
    ops.tril: lambda g, y, x, k, offset: {"x": ops.tril(g, k, offset=offset)},
    ops.triu: lambda g, y, x, k, offset: {"x": ops.triu(g, k, offset=offset)},
    ops.unstack: lambda gs, ys, x, axis: ops.stack(gs, axis),
    ops.stack: lambda g, y, arrays, axis: ops.unstack(g, axis),
    ops.slice: lambda g, y, x, key: placed(g, x.shape, key),
    placed: lambda g, y, part, shape, key: ops.slice(g, key),
}


@rule(ops.permute_dims)
def _permute_dims(g: Methods, y: Methods, x: Methods, axes: Axes) -> Gradients:
    if axes is None:
        return g.T
    order = axes_of(list(listed(axes)), x.ndim)
    return ops.permute_dims(g, [order.index(axis) for axis in range(x.ndim)])


@rule(ops.meshgrid)
def _meshgrid(gs: Sequence[Methods], ys: Sequence[Methods], *arrays: Methods, indexing: str) -> Gradients:
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]

    def part(g: Methods, x: Methods, axis: int) -> Methods:
        return ops.reshape(ops.sum(g, [other for other in axes if other != axis]), x.shape)

    return [functools.partial(part, *triple) for triple in zip(gs, arrays, axes, strict=True)]


@rule(ops.split)
def _split(gs: Sequence[Methods], ys: Sequence[Methods], x: Methods, cuts: object, axis: Axes) -> Gradients:
    if not isinstance(cuts, tuple | list | range):
        return ops.concat(gs, axis)
    # Cuts that are out of order give parts that overlap.
    keys = [at_axis(axis_of(axis, x.ndim), slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]
    return functools.reduce(ops.add, [placed(g, x.shape, key) for g, key in zip(gs, keys, strict=True)])


@rule(ops.concat)
def _concat(g: Methods, y: Methods, arrays: Sequence[Methods], axis: Axes) -> Gradients:
    along = 0 if axis is None else axis_of(axis, g.ndim)
    ends = itertools.accumulate((x.size if axis is None else x.shape[along] for x in arrays), initial=0)
    parts = [g[at_axis(along, slice(*bounds))] for bounds in itertools.pairwise(ends)]
    return [ops.reshape(part, x.shape) for part, x in zip(parts, arrays, strict=True)]


@rule(ops.tile)
def _tile(g: Methods, y: Methods, x: Methods, repetitions: object) -> Gradients:
    counts = (1,) * (g.ndim - len(listed(repetitions))) + tuple(listed(repetitions))
    pairs = zip(counts, (1,) * (g.ndim - x.ndim) + x.shape, strict=True)
    tiles = ops.reshape(g, [size for pair in pairs for size in pair])
    return ops.sum(tiles, tuple(range(0, 2 * g.ndim, 2)))


@rule(ops.repeat)
def _repeat(g: Methods, y: Methods, x: Methods, repeats: Size, axis: Axes) -> Gradients:
    source, axis = _along(x, axis)
    runs = ops.reshape(g, replaced(source.shape, axis, source.shape[axis], repeats))
    return ops.reshape(ops.sum(runs, axis + 1), x.shape)


@rule(ops.pad)
def _pad(g: Methods, y: Methods, x: Methods, pad_width: object, mode: str, **_: object) -> Gradients:
    for axis, (before, after) in enumerate(for_each_side(pad_width, x.ndim, "pad_width")):
        length = x.shape[axis]
        if mode == "constant" or not before + after:
            g = g[at_axis(axis, slice(before, before + length))]
        else:
            sources = ops.pad(numbered(g, (length,)), (before, after), mode)
            g = _added_at(wide(g), sources, replaced(g.shape, axis, length), axis)
    return {"x": g}


@rule(ops.take)
def _take(g: Methods, y: Methods, x: Methods, indices: Methods, axis: Axes) -> Gradients:
    source, axis = _along(x, axis)
    if isinstance(indices, Methods):
        total = _added_at(g, indices, source.shape, axis)
    else:
        total = placed(g, source.shape, at_axis(axis, indices))
    return {"x": ops.reshape(total, x.shape)}


@rule(ops.embedding)
def _embedding(g: Methods, y: Methods, indices: Methods, weight: Methods, padding_idx: int) -> Gradients:
    total = _added_at(g, indices, weight.shape, 0)
    if padding_idx is not None:
        rows = weight.shape[0]
        total = ops.where(ops.equal(numbered(g, (rows, 1)), padding_idx % rows), 0, total)
    return {"weight": total}


@rule(ops.take_along_axis)
def _take_along_axis(g: Methods, y: Methods, x: Methods, indices: Methods, axis: Axes) -> Gradients:
    source, axis = _along(x, axis)
    total = ops.scatter(filled(g, source.shape, 0), indices, g, axis, reduce="sum")
    return {"x": ops.reshape(total, x.shape)}


@rule(ops.sort)
def _sort(g: Methods, y: Methods, x: Methods, axis: Axes, **options: object) -> Gradients:
    return _take_along_axis(g, y, x, ops.argsort(x, axis, **options), axis)


RULES[ops.topk] = lambda gs, ys, x, k, axis, *_: _take_along_axis(gs.values, ys.values, x, ys.indices, axis)
RULES[ops.unique_padded] = lambda gs, ys, x: _take(gs.values, ys.values, x, ys.indices, None)


@rule(ops.scatter)
def _scatter(
    g: Methods, y: Methods, x: Methods, indices: Methods, values: Methods, axis: Axes, *, reduce: str | None
) -> Gradients:
    def fetched(array: Methods) -> Methods:
        return ops.take_along_axis(array, indices, axis)

    def joined(array: Methods, parts: Methods, how: str) -> Methods:
        return ops.scatter(array, indices, parts, axis, reduce=how)

    if reduce == "sum":
        return {"x": g, "values": lambda: fetched(g)}
    if reduce is None:
        turns = numbered(g, fetched(g).shape)
        last = joined(ops.full_like(g, -1, "int64"), turns, "max")
        return {
            "x": lambda: ops.where(ops.less(last, 0), g, 0),
            "values": lambda: ops.where(ops.equal(fetched(last), turns), fetched(g), 0),
        }
    values, g = ops.full_like(fetched(g), values), wide(g)
    if reduce == "prod":
        own = numbered(g, x.shape)
        places, factors = ops.concat([own, fetched(own)], None), ops.concat([wide(x), wide(values)], None)
        parts = ops.take(g, places) * _other_factors(factors, places, x.size)
        return {
            "x": lambda: ops.reshape(parts[: x.size], x.shape),
            "values": lambda: ops.reshape(parts[x.size :], values.shape),
        }
    stays, wins = (ops.logical_or(a == b, ops.isnan(a)) for a, b in ((x, y), (values, fetched(y))))
    winners = joined(ops.astype(stays, "int32"), ops.astype(wins, "int32"), "sum")
    share = g / ops.astype(winners, g.dtype.name)
    return {"x": lambda: ops.where(stays, share, 0), "values": lambda: ops.where(wins, fetched(share), 0)}


def _other_factors(factors: Methods, places: Methods, count: Size) -> Methods:
    """For each factor, the product of the others in its place. Each of the `count` places has one at least.

    The whole product over a factor fails if that is zero or infinite, or makes it overflow. So the two that lie
    furthest from 1 are kept out of it, and multiplied in. With a third zero, the result and its slope are 0 anyway.
    """
    turns = numbered(factors, factors.shape)

    def gathered(parts: Methods, start: int, how: str) -> Methods:
        starts = ops.full_like(parts[:count], start)
        return ops.take(ops.scatter(starts, places, parts, reduce=how), places)

    def furthest(distances: Methods) -> Methods:
        is_furthest = ops.equal(distances, gathered(distances, -1, "max"))
        return gathered(ops.where(is_furthest, turns, 0), 0, "max")

    distances = ops.where(ops.isnan(factors), math.inf, abs(ops.log(abs(factors))))
    first = furthest(distances)
    is_first = ops.equal(turns, first)
    second = furthest(ops.where(is_first, -1, distances))
    is_second = ops.equal(turns, second)
    others = ops.where(ops.logical_or(is_first, is_second), 1, factors)
    rest = gathered(others, 1, "prod") / ops.where(ops.isinf(distances), 1, others)
    apart = ops.where(is_first, 1, ops.take(factors, first))
    next_apart = ops.where(ops.logical_or(is_second, first == second), 1, ops.take(factors, second))
    return apart * (rest * next_apart)
