"""The tensor expressions that read an image at points which are data: grids, regions of interest and offsets."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from schedules import te
from schedules.ir import dtypes
from schedules.ir.promotion import as_index
from topi.onnx.errors import MissingKernelError
from topi.onnx.limits import MOST_NEIGHBOURS
from topi.ops.declaring import internal
from topi.ops.manipulation import mirrored
from topi.ops.precision import widened
from topi.ops.resizing import clamped, inside, keys_cubic, weighted, whole, working_type
from topi.ops.views import made

Neighbours = list[tuple[te.Expr, Any]]
"""On one axis, the indices around a point and their weights."""

_FARTHEST = 2.0**30


def _check_neighbours(taps: int, axes: int) -> None:
    if taps**axes > MOST_NEIGHBOURS:
        raise MissingKernelError(
            f"Over {axes} axes a sample has {taps**axes:,} neighbours, and the limit is {MOST_NEIGHBOURS}."
        )


def _taps(point: te.Expr, mode: str) -> Neighbours:
    if mode == "nearest":
        return [(whole(te.round(point)), 1)]
    below, past = whole(point), point - te.floor(point)
    if mode == "linear":
        return [(below, 1 - past), (below + 1, past)]
    return [(below + offset, keys_cubic(te.abs(past - offset), -0.75)) for offset in range(-1, 3)]


@internal
def sample_grid(x: te.Tensor, grid: te.Tensor, mode: str, padding: str, align_corners: bool) -> te.Tensor:
    sizes, wide = x.shape[2:], dtypes.promote(working_type(x.dtype), dtypes.widened(grid.dtype))
    _check_neighbours({"nearest": 1, "linear": 2, "cubic": 4}[mode], len(sizes))

    def point(normal: te.Expr, size: Any) -> te.Expr:
        shifted = normal.astype(wide) + 1
        found = shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2
        return te.minimum(te.maximum(found, -_FARTHEST), _FARTHEST)

    def source(index: te.Expr, size: Any) -> te.Expr:
        return clamped(
            mirrored(index, size, int(not align_corners)) if padding == "reflection" else index, size
        )

    def at_point(batch: te.Expr, channel: te.Expr, *at: te.Expr) -> te.Expr:
        def term(corner: Sequence[tuple[te.Expr, Any]]) -> te.Expr:
            indices, weights = zip(*corner, strict=True)
            value = x(batch, channel, *map(source, indices, sizes))
            if padding == "zeros":
                value = te.if_then_else(te.all(*map(inside, indices, sizes)), value, te.const(0, x.dtype))
            return value if mode == "nearest" else weighted(math.prod(weights), value.astype(wide))

        taps = [
            _taps(point(grid(batch, *at, len(sizes) - 1 - axis), size), mode)
            for axis, size in enumerate(sizes)
        ]
        return functools.reduce(operator.add, map(term, itertools.product(*taps))).astype(x.dtype)

    return made("grid_sample", (*x.shape[:2], *grid.shape[1:-1]), at_point)


@internal
def transformed_grid(theta: te.Tensor, sizes: Sequence[Any], align_corners: bool) -> te.Tensor:
    wide, rank = dtypes.widened(theta.dtype), len(sizes)

    def normal(i: te.Expr, size: Any) -> te.Expr:
        if align_corners:
            # A lone element is both corners, and ONNX Runtime takes the last.
            return te.if_then_else(te.const(size) > 1, 2 * i, 2).astype(wide) / te.maximum(size - 1, 1) - 1
        return (2 * i + 1).astype(wide) / size - 1

    def at_point(batch: te.Expr, *at: te.Expr) -> te.Expr:
        row = [widened(theta(batch, at[-1], column)) for column in range(rank + 1)]
        terms = (row[rank - 1 - axis] * normal(at[axis], size) for axis, size in enumerate(sizes))
        return sum(terms, row[rank]).astype(theta.dtype)

    return made("affine_grid", (theta.shape[0], *sizes, rank), at_point)


@internal
def align_regions(
    x: te.Tensor, rois: te.Tensor, batches: te.Tensor, bins: Sequence[Any], ratio: int, scale: float,
    *, half_pixel: bool, is_max: bool,
) -> te.Tensor:  # fmt: skip
    def samples(roi: te.Expr, axis: int, place: te.Expr | int) -> tuple[Any, te.Expr, te.Expr, Neighbours]:
        """On one axis of a bin: a loop over its samples, their count, whether each is in the image, and its taps."""
        size, (start, end) = (
            x.shape[2 + axis],
            (widened(rois(roi, 1 - axis + side)) * scale for side in (0, 2)),
        )
        start, end = (start - 0.5, end - 0.5) if half_pixel else (start, end)
        width = (end - start if half_pixel else te.maximum(end - start, 1)) / bins[axis]
        count = te.const(ratio, width.dtype) if ratio > 0 else te.maximum(te.ceil(width), 0)
        origin, step = start + place * width, width / count
        if ratio > 0:
            first, number = te.const(0), te.const(ratio)
        else:  # Samples are over half an element apart, so however vast the region, few of them meet the image.
            first = te.maximum(te.minimum(whole((-2 - origin) / step), whole(count) - 1), 0)
            number = te.maximum(te.minimum(whole(count) - first, 2 * size + 10), 0)
        k = te.reduce_axis((0, number), f"sample{axis}")
        point = origin + ((first + k).astype(width.dtype) + 0.5) * step
        taps = _taps(te.minimum(te.maximum(point, 0), size - 1), "linear")
        return (
            k,
            count,
            te.all(point >= -1, point <= size),
            [(clamped(i, size), weight) for i, weight in taps],
        )

    def pooled(roi: te.Expr, channel: te.Expr, *at: te.Expr) -> te.Expr:
        loops, _, are_inside, taps = zip(*(samples(roi, axis, at[axis]) for axis in (0, 1)), strict=True)
        batch = as_index(batches(roi), "A batch index")
        terms = [
            weighted(a * b, widened(x(batch, channel, i, j))) for (i, a), (j, b) in itertools.product(*taps)
        ]
        # The standard's own cases take the greatest weighted corner, and not the greatest sample.
        value = functools.reduce(te.maximum if is_max else operator.add, terms)
        return (te.max if is_max else te.sum)(te.if_then_else(te.all(*are_inside), value, 0), loops)

    totals = made("roi_align.totals", (rois.shape[0], x.shape[1], *bins), pooled)

    def finished(roi: te.Expr, channel: te.Expr, *at: te.Expr) -> te.Expr:
        count, total = samples(roi, 0, 0)[1] * samples(roi, 1, 0)[1], totals(roi, channel, *at)
        return te.if_then_else(count > 0, total if is_max else total / count, 0).astype(x.dtype)

    return made("roi_align", totals.shape, finished)


@internal
def pool_regions(x: te.Tensor, rois: te.Tensor, bins: Sequence[Any], scale: float) -> te.Tensor:
    def bounds(roi: te.Expr, axis: int, place: te.Expr) -> list[te.Expr]:
        edges = (widened(rois(roi, 2 - axis + side)) * scale for side in (0, 2))
        start, last = (whole(te.trunc(edge + te.copysign(0.5, edge))) for edge in edges)
        width = te.maximum(last - start + 1, 1)
        offsets = place * width // bins[axis], ((place + 1) * width + bins[axis] - 1) // bins[axis]
        return [clamped(start + offset, x.shape[2 + axis] + 1) for offset in offsets]

    def greatest(roi: te.Expr, channel: te.Expr, *at: te.Expr) -> te.Expr:
        loops = [te.reduce_axis(bounds(roi, axis, at[axis]), f"place{axis}") for axis in (0, 1)]
        return te.max(x(whole(widened(rois(roi, 0))), channel, *loops), loops)

    maxima = made("roi_pool.maxima", (rois.shape[0], x.shape[1], *bins), greatest)

    def finished(roi: te.Expr, channel: te.Expr, *at: te.Expr) -> te.Expr:
        is_filled = te.all(*(operator.lt(*bounds(roi, axis, at[axis])) for axis in (0, 1)))
        return te.if_then_else(is_filled, maxima(roi, channel, *at), te.const(0, x.dtype))

    return made("roi_pool", maxima.shape, finished)


@internal
def deformed_samples(
    x: te.Tensor,
    offset: te.Tensor,
    mask: te.Tensor | None,
    kernel: Sequence[Any],
    steps: Any,
    gaps: Any,
    before: Any,
) -> te.Tensor:
    """The input, interpolated where each tap of each window of a deformable convolution has moved.

    The result is (batch, channels, taps, space...), and `offset` is (batch, groups, taps, axes, space...).
    """
    kernel, space = list(map(int, kernel)), x.shape[2:]
    _check_neighbours(2, len(space))
    members = x.shape[1] // int(offset.shape[1])

    def sample(n: te.Expr, c: te.Expr, tap: te.Expr, *at: te.Expr) -> te.Expr:
        group, neighbours = c // members, []
        for axis, size in enumerate(space):
            along = tap // math.prod(kernel[axis + 1 :]) % kernel[axis]
            moved = widened(offset(n, group, tap, axis, *at))
            place = moved + (at[axis] * steps[axis] + along * gaps[axis] - before[axis]).astype(moved.dtype)
            # Everything far outside is alike, even an infinity.
            place = te.minimum(te.maximum(place, -2), te.const(size + 1).astype(place.dtype))
            neighbours.append(_taps(place, "linear"))
        terms = []
        for corner in itertools.product(*neighbours):
            indices, shares = zip(*corner, strict=True)
            value = te.if_then_else(te.all(*map(inside, indices, space)), widened(x(n, c, *indices)), 0)
            terms.append(weighted(math.prod(shares), value))
        total = sum(terms[1:], terms[0])
        return total if mask is None else total * widened(mask(n, group, tap, *at))

    return made("samples", (*x.shape[:2], math.prod(kernel), *offset.shape[4:]), sample)
