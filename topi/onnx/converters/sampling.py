"""Reading an image at points that are data: grids, regions of interest and offsets."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from schedules import te
from schedules.ir import dtypes
from schedules.ir.promotion import as_index
from schedules.te.tensor import Size
from topi.core.shapes import same_size
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.errors import MissingKernelError
from topi.onnx.limits import MOST_NEIGHBOURS
from topi.onnx.operands import as_dtype, check_shape, check_shapes, iota, ops, wide
from topi.onnx.partial_eval import numbers
from topi.onnx.registry import register
from topi.onnx.windows import Geometry, counts
from topi.ops.declaring import internal
from topi.ops.manipulation import mirrored
from topi.ops.parameters import count, one_of, sizes
from topi.ops.resizing import clamped, keys_cubic, weighted, whole, working_type
from topi.ops.stages import made, widened
from topi.ops.views import greater
from topi.ops.windows import inside

Neighbours = list[tuple[te.Expr, te.Expr | int]]
"""On one axis, the indices around a point and their weights."""

_FARTHEST = 2.0**30


def _check_image(x: te.Tensor) -> None:
    if any(length == 0 for length in x.shape[2:]):
        raise ShapeError(f"An image of shape {x.shape} has nothing to sample.")


def _corners(taps: Sequence[Neighbours]) -> Iterator[tuple[Sequence[te.Expr], te.Expr | int]]:
    """The place and the weight of each neighbour of a point, from its neighbours on each axis."""
    if (total := math.prod(map(len, taps))) > MOST_NEIGHBOURS:
        raise MissingKernelError(f"A sample has {total:,} neighbours, and the limit is {MOST_NEIGHBOURS}.")
    for corner in itertools.product(*taps):
        indices, weights = zip(*corner, strict=True)
        yield indices, math.prod(weights)


def _taps(point: te.Expr, mode: str) -> Neighbours:
    if mode == "nearest":
        return [(whole(te.round(point)), 1)]
    below, past = whole(point), point - te.floor(point)
    if mode == "linear":
        return [(below, 1 - past), (below + 1, past)]
    return [(below + offset, keys_cubic(te.abs(past - offset), -0.75)) for offset in range(-1, 3)]


@register("GridSample")
@internal
def _grid_sample(
    x: te.Tensor,
    grid: te.Tensor,
    *,
    align_corners: int = 0,
    mode: str = "",
    padding_mode: str = "zeros",
    opset: int,
) -> te.Tensor:
    modes = ("linear", "nearest", "cubic") if opset >= 20 else ("bilinear", "nearest", "bicubic")
    mode, space = one_of(mode or modes[0], modes, "mode").removeprefix("bi"), x.shape[2:]
    one_of(padding_mode, ("zeros", "border", "reflection"), "padding_mode")
    is_grid = space and grid.ndim == x.ndim and grid.shape[-1] == len(space)
    if not is_grid or not same_size(x.shape[0], grid.shape[0]):
        raise ShapeError(
            f"It takes (N, C, r sizes) and a grid (N, r sizes, r), not {x.shape} and {grid.shape}."
        )
    _check_image(x)
    dtype = dtypes.promote(working_type(x.dtype), dtypes.widened(grid.dtype))

    def taps(normal: te.Expr, size: Size) -> Neighbours:
        shifted = normal.astype(dtype) + 1
        point = shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2
        return _taps(te.minimum(te.maximum(point, -_FARTHEST), _FARTHEST), mode)

    def source(index: te.Expr, size: Size) -> te.Expr:
        is_mirrored = padding_mode == "reflection"
        return clamped(mirrored(index, size, int(not align_corners)) if is_mirrored else index, size)

    def at_point(batch: te.Expr, channel: te.Expr, *at: te.Expr) -> te.Expr:
        normals, terms = [grid(batch, *at, axis) for axis in reversed(range(len(space)))], []
        for indices, weight in _corners(list(map(taps, normals, space))):
            value = x(batch, channel, *map(source, indices, space))
            if padding_mode == "zeros":
                value = te.if_then_else(te.all(*map(inside, indices, space)), value, te.const(0, x.dtype))
            terms.append(value if mode == "nearest" else weighted(weight, value.astype(dtype)))
        return sum(terms[1:], terms[0]).astype(x.dtype)

    return made("grid_sample", (*x.shape[:2], *grid.shape[1:-1]), at_point)


@register("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    shape = sizes(numbers(size), "size")
    if (rank := len(shape) - 2) not in (2, 3) or theta.ndim != 3 or theta.shape[0] != shape[0]:
        raise ShapeError(f"It takes (N, 2, 3) for 4 sizes or (N, 3, 4) for 5, not {theta.shape} for {shape}.")
    check_shape(theta, (theta.shape[0], rank, rank + 1), "theta")
    columns = ops.expand_dims(wide(theta), tuple(range(1, rank + 1)))
    grid = columns[..., rank]
    for axis, length in enumerate(shape[2:]):
        places = as_dtype(iota(length, axis, rank + 1), columns.dtype)
        if align_corners:  # A lone element is both corners, and ONNX Runtime takes the last.
            normal = 2 * (places + greater(2 - length, 0)) / greater(length - 1, 1) - 1
        else:
            normal = (2 * places + 1) / length - 1
        grid = grid + columns[..., rank - 1 - axis] * normal
    return as_dtype(grid, theta.dtype)


@register("RoiAlign")
@internal
def _roi_align(
    x: te.Tensor,
    rois: te.Tensor,
    batches: te.Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> te.Tensor:
    check_shapes("_ _ _ _, regions 4, regions", X=x, rois=rois, batch_indices=batches)
    _check_image(x)
    bins = count(output_height, "output_height", 1), count(output_width, "output_width", 1)
    ratio, is_max = count(sampling_ratio, "sampling_ratio", 0), one_of(mode, ("avg", "max"), "mode") == "max"
    one_of(
        coordinate_transformation_mode, ("half_pixel", "output_half_pixel"), "coordinate_transformation_mode"
    )
    half_pixel = opset >= 16 and coordinate_transformation_mode == "half_pixel"

    def samples(
        roi: te.Expr, axis: int, place: te.Expr | int
    ) -> tuple[te.Axis, te.Expr, te.Expr, Neighbours]:
        """On one axis of a bin: a loop over its samples, their count, whether each is in the image, and its taps."""
        size = x.shape[2 + axis]
        start, end = (widened(rois(roi, 1 - axis + side)) * spatial_scale for side in (0, 2))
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
        return k, count, te.all(point >= -1, point <= size), [(clamped(i, size), share) for i, share in taps]

    def pooled(roi: te.Expr, channel: te.Expr, *at: te.Expr) -> te.Expr:
        loops, _, are_inside, taps = zip(*(samples(roi, axis, at[axis]) for axis in (0, 1)), strict=True)
        batch = as_index(batches(roi), "A batch index")
        terms = [weighted(weight, widened(x(batch, channel, *place))) for place, weight in _corners(taps)]
        # The standard's own cases take the greatest weighted corner, and not the greatest sample.
        value = functools.reduce(te.maximum if is_max else operator.add, terms)
        return (te.max if is_max else te.sum)(te.if_then_else(te.all(*are_inside), value, 0), loops)

    totals = made("roi_align.totals", (rois.shape[0], x.shape[1], *bins), pooled)

    def finished(roi: te.Expr, channel: te.Expr, *at: te.Expr) -> te.Expr:
        count, total = samples(roi, 0, 0)[1] * samples(roi, 1, 0)[1], totals(roi, channel, *at)
        return te.if_then_else(count > 0, total if is_max else total / count, 0).astype(x.dtype)

    return made("roi_align", totals.shape, finished)


@register("MaxRoiPool")
@internal
def _roi_pool(
    x: te.Tensor, rois: te.Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> te.Tensor:
    check_shapes("_ _ _ _, regions 5", X=x, rois=rois)
    _check_image(x)
    bins = counts(pooled_shape or [0], 2, "pooled_shape", 1)

    def bounds(roi: te.Expr, axis: int, place: te.Expr) -> list[te.Expr]:
        edges = (widened(rois(roi, 2 - axis + side)) * spatial_scale for side in (0, 2))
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
    x: te.Tensor, offset: te.Tensor, mask: te.Tensor | None, kernel: Sequence[Size], geometry: Geometry
) -> te.Tensor:
    """The input, interpolated where each tap of each window of a deformable convolution has moved.

    The result is (batch, channels, taps, space...), and `offset` is (batch, groups, taps, axes, space...).
    """
    kernel, space, (steps, gaps, ends) = list(map(int, kernel)), x.shape[2:], geometry
    members = x.shape[1] // int(offset.shape[1])

    def sample(n: te.Expr, c: te.Expr, tap: te.Expr, *at: te.Expr) -> te.Expr:
        group, neighbours = c // members, []
        for axis, size in enumerate(space):
            along = tap // math.prod(kernel[axis + 1 :]) % kernel[axis]
            moved = widened(offset(n, group, tap, axis, *at))
            place = moved + (at[axis] * steps[axis] + along * gaps[axis] - ends[axis][0]).astype(moved.dtype)
            # Everything far outside is alike, even an infinity.
            place = te.minimum(te.maximum(place, -2), te.const(size + 1).astype(place.dtype))
            neighbours.append(_taps(place, "linear"))
        terms = []
        for indices, weight in _corners(neighbours):
            value = te.if_then_else(te.all(*map(inside, indices, space)), widened(x(n, c, *indices)), 0)
            terms.append(weighted(weight, value))
        total = sum(terms[1:], terms[0])
        return total if mask is None else total * widened(mask(n, group, tap, *at))

    return made("samples", (*x.shape[:2], math.prod(kernel), *offset.shape[4:]), sample)
