"""The rules of operators that make, rearrange, pick or place elements."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import topi
from schedules import te
from topi.autodiff.rules.precision import wide
from topi.autodiff.rules.table import RULES, Gradients, passes_nothing, rule
from topi.methods import Methods
from topi.ops.declaring import axes_of, axis_of, internal
from topi.ops.indexing import spelled_out
from topi.ops.manipulation import for_each_side
from topi.ops.parameters import integer, listed, sizes
from topi.ops.views import flat_index, made, replaced, span

ALL = slice(None)


def at_axis(axis: int, entry: Any) -> tuple[Any, ...]:
    """The key that applies `entry` to one axis."""
    return (*[ALL] * axis, entry)


@internal
def filled(beside: te.Tensor, shape: Any, value: Any) -> te.Tensor:
    """An array of `value`, with the dtype of `beside` and on its device."""
    return made("filled", sizes(shape, "shape"), lambda *at: te.const(value, beside.dtype))


@internal
def numbered(beside: te.Tensor, shape: Any) -> te.Tensor:
    """Each element's place in row-major order, on the device of `beside`."""
    shape = sizes(shape, "shape")
    return made("numbered", shape, lambda *at: flat_index(shape, at).astype("int64"))


@internal
def placed(part: Any, shape: Any, key: Any) -> te.Tensor:
    """Zeros of `shape`, with `part` at `key`: the transpose of a slice."""
    shape = sizes(shape, "shape")

    def at_point(*at: te.Expr) -> te.Expr:
        axes, source, inside = iter(zip(at, shape, strict=True)), list[Any](), []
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
        return (
            te.if_then_else(te.all(*inside), part(*source), te.const(0, part.dtype))
            if inside
            else part(*source)
        )

    return made("placed", shape, at_point)


def _along(x: Methods, axis: Any) -> tuple[Any, int]:
    return (topi.reshape(x, (x.size,)), 0) if axis is None else (x, axis_of(axis, x.ndim))


def _added_at(g: Methods, indices: Any, shape: Sequence[Any], axis: int) -> Methods:
    """The transpose of `take`."""
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    places, parts = (
        topi.reshape(indices, (1, indices.size, 1)),
        topi.reshape(g, (before, indices.size, after)),
    )
    total = topi.scatter(filled(g, (before, shape[axis], after), 0), places, parts, 1, reduce="sum")
    return topi.reshape(total, shape)


rule(topi.zeros_like, topi.ones_like, topi.empty_like, filled)(passes_nothing)
rule(topi.reshape, topi.expand_dims, topi.squeeze)(lambda g, y, x, *_, **__: topi.reshape(g, x.shape))
RULES |= {
    topi.full: lambda g, *_: g,
    topi.full_like: lambda g, *_: {"x": None, "fill_value": g},
    topi.broadcast_to: lambda g, *_: g,
    topi.broadcast_arrays: lambda gs, ys, *xs: [
        g for g, x in zip(gs, xs, strict=True) if isinstance(x, Methods)
    ],
    topi.matrix_transpose: lambda g, y, x: g.mT,
    topi.moveaxis: lambda g, y, x, source, destination: topi.moveaxis(g, destination, source),
    topi.flip: lambda g, y, x, axis: topi.flip(g, axis),
    topi.roll: lambda g, y, x, shift, axis: topi.roll(g, [-amount for amount in listed(shift)], axis),
    topi.tril: lambda g, y, x, k, offset: {"x": topi.tril(g, k, offset=offset)},
    topi.triu: lambda g, y, x, k, offset: {"x": topi.triu(g, k, offset=offset)},
    topi.unstack: lambda gs, ys, x, axis: topi.stack(gs, axis),
    topi.stack: lambda g, y, arrays, axis: topi.unstack(g, axis),
    topi.slice: lambda g, y, x, key: placed(g, x.shape, key),
    placed: lambda g, y, part, shape, key: topi.slice(g, key),
}


@rule(topi.permute_dims)
def _permute_dims(g: Methods, y: Methods, x: Methods, axes: Any) -> Gradients:
    if axes is None:
        return g.T
    order = axes_of(list(listed(axes)), x.ndim)
    return topi.permute_dims(g, [order.index(axis) for axis in range(x.ndim)])


@rule(topi.meshgrid)
def _meshgrid(gs: Sequence[Methods], ys: Sequence[Methods], *arrays: Any, indexing: str) -> Gradients:
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]

    def part(g: Methods, x: Methods, axis: int) -> Methods:
        return topi.reshape(topi.sum(g, [other for other in axes if other != axis]), x.shape)

    return [functools.partial(part, *triple) for triple in zip(gs, arrays, axes, strict=True)]


@rule(topi.split)
def _split(gs: Sequence[Methods], ys: Sequence[Methods], x: Methods, cuts: Any, axis: Any) -> Gradients:
    if not isinstance(cuts, tuple | list | range):
        return topi.concat(gs, axis)
    # Cuts that are out of order give parts that overlap.
    keys = [at_axis(axis_of(axis, x.ndim), slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]
    return functools.reduce(topi.add, [placed(g, x.shape, key) for g, key in zip(gs, keys, strict=True)])


@rule(topi.concat)
def _concat(g: Methods, y: Methods, arrays: Any, axis: Any) -> Gradients:
    along = 0 if axis is None else axis_of(axis, g.ndim)
    ends = itertools.accumulate((x.size if axis is None else x.shape[along] for x in arrays), initial=0)
    parts = [g[at_axis(along, slice(*bounds))] for bounds in itertools.pairwise(ends)]
    return [topi.reshape(part, x.shape) for part, x in zip(parts, arrays, strict=True)]


@rule(topi.tile)
def _tile(g: Methods, y: Methods, x: Methods, repetitions: Any) -> Gradients:
    counts = (1,) * (g.ndim - len(listed(repetitions))) + tuple(listed(repetitions))
    pairs = zip(counts, (1,) * (g.ndim - x.ndim) + x.shape, strict=True)
    return topi.sum(
        topi.reshape(g, [size for pair in pairs for size in pair]), tuple(range(0, 2 * g.ndim, 2))
    )


@rule(topi.repeat)
def _repeat(g: Methods, y: Methods, x: Methods, repeats: Any, axis: Any) -> Gradients:
    source, axis = _along(x, axis)
    runs = topi.reshape(g, replaced(source.shape, axis, source.shape[axis], repeats))
    return topi.reshape(topi.sum(runs, axis + 1), x.shape)


@rule(topi.pad)
def _pad(g: Methods, y: Methods, x: Methods, pad_width: Any, mode: str, **_: object) -> Gradients:
    for axis, (before, after) in enumerate(for_each_side(pad_width, x.ndim, "pad_width")):
        length = x.shape[axis]
        if mode == "constant" or not before + after:
            g = g[at_axis(axis, slice(before, before + length))]
        else:
            sources = topi.pad(numbered(g, (length,)), (before, after), mode)
            g = _added_at(wide(g), sources, replaced(g.shape, axis, length), axis)
    return {"x": g}


@rule(topi.take)
def _take(g: Methods, y: Methods, x: Methods, indices: Any, axis: Any) -> Gradients:
    source, axis = _along(x, axis)
    if isinstance(indices, Methods):
        total = _added_at(g, indices, source.shape, axis)
    else:
        total = placed(g, source.shape, at_axis(axis, indices))
    return {"x": topi.reshape(total, x.shape)}


@rule(topi.embedding)
def _embedding(g: Methods, y: Methods, indices: Any, weight: Any, padding_idx: Any) -> Gradients:
    total = _added_at(g, indices, weight.shape, 0)
    if padding_idx is not None:
        rows = weight.shape[0]
        total = topi.where(topi.equal(numbered(g, (rows, 1)), padding_idx % rows), 0, total)
    return {"weight": total}


@rule(topi.take_along_axis)
def _take_along_axis(g: Methods, y: Methods, x: Methods, indices: Any, axis: Any) -> Gradients:
    source, axis = _along(x, axis)
    return {
        "x": topi.reshape(topi.scatter(filled(g, source.shape, 0), indices, g, axis, reduce="sum"), x.shape)
    }


@rule(topi.sort)
def _sort(g: Methods, y: Methods, x: Methods, axis: Any, **options: Any) -> Gradients:
    return _take_along_axis(g, y, x, topi.argsort(x, axis, **options), axis)


@rule(topi.topk)
def _topk(gs: Any, ys: Any, x: Methods, k: Any, axis: Any, *_: object) -> Gradients:
    return _take_along_axis(gs.values, ys.values, x, ys.indices, axis)
