"""Operators that keep as many elements as the data decides. Each gives results of the largest size, and a count."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from schedules import te
from schedules.ir.builder import Array, Builder
from schedules.te.declaration import generated_extern
from topi.errors import ShapeError
from topi.ops.declaring import Operand, broadcast_indices, builtin, shape_of, tensor
from topi.ops.indexing import take
from topi.ops.parameters import size
from topi.ops.reductions import cumulative_sum
from topi.ops.sort_kernels import sort_key
from topi.ops.sorting import argsort
from topi.ops.stages import floats, made, widened
from topi.ops.views import check_broadcast, flattened


class Unique(NamedTuple):
    values: Any
    indices: Any
    inverse_indices: Any
    counts: Any
    count: Any


class Kept(NamedTuple):
    indices: Any
    count: Any


@builtin
def unique_padded(x: te.Tensor) -> Unique:
    """The `count` distinct elements of the flattened array, in order. All NaNs are one value.

    `indices` has where each first occurs, `counts` how often, and `inverse_indices` which one each element is. All
    are as long as the array. Past `count`, `indices` and `counts` are 0, and `values` repeats the first element.
    """
    x = flattened(tensor(x, "x"))
    order = argsort(x)
    ordered = take(x, order)

    def starts_a_run(i: te.Expr) -> te.Expr:
        own, last = (sort_key(ordered[at], descending=False) for at in (i, te.maximum(i - 1, 0)))
        return ((i == 0) | (own != last)).astype("int64")

    starts = made("starts", x.shape, starts_a_run)
    runs, zeros = cumulative_sum(starts), made("zeros", x.shape, lambda _: te.const(0, "int64"))
    indices = te.scatter(zeros, x.shape, lambda i: (runs[i] - 1, order[i] * starts[i]), te.sum, "indices")
    inverse = te.scatter(zeros, x.shape, lambda i: (order[i], runs[i] - 1), name="inverse")
    counts = te.scatter(zeros, x.shape, lambda i: (runs[i] - 1, 1), te.sum, "counts")
    i = te.reduce_axis((0, x.shape[0]), "i")
    return Unique(take(x, indices), indices, inverse, counts, made("count", (), lambda: te.sum(starts[i], i)))


@builtin
def non_max_suppression_padded(
    boxes: te.Tensor,
    scores: te.Tensor,
    max_output_size: int,
    iou_threshold: Operand = 0.5,
    score_threshold: Operand | None = None,
) -> Kept:
    """Takes boxes from the best score down, but none whose overlap with a taken one is above `iou_threshold`.

    `boxes` (..., n, 4) has two opposite corners of each, and is broadcast to `scores` (..., n). Only scores above
    `score_threshold` count. `indices` (..., max_output_size) is -1 past the `count` (...) boxes that were taken.
    """
    boxes, scores, most = (
        floats(boxes, "boxes"),
        tensor(scores, "scores"),
        size(max_output_size, "max_output_size"),
    )
    if boxes.ndim < 2 or boxes.shape[-1] != 4 or not scores.ndim:
        raise ShapeError(
            f"'boxes' must be (..., n, 4) and 'scores' (..., n), not {boxes.shape} and {scores.shape}."
        )
    if shape_of(iou_threshold) or (score_threshold is not None and shape_of(score_threshold)):
        raise ShapeError("A threshold is a number, or an array with no axes.")
    check_broadcast(boxes.shape[:-1], scores.shape)
    batch, order = scores.shape[:-1], argsort(scores, descending=True)

    def corner(*at: te.Expr) -> te.Expr:
        *line, side = at
        box = broadcast_indices(boxes.shape[:-1], scores.shape, (*line[:-1], order(*line)))
        a, b = widened(boxes(*box, side % 2)), widened(boxes(*box, side % 2 + 2))
        return te.if_then_else(side < 2, te.minimum(a, b), te.maximum(a, b))

    def candidate(*at: te.Expr) -> te.Expr:
        counts = score_threshold is None or scores(*at[:-1], order(*at)) > score_threshold
        return te.if_then_else(counts, order(*at), -1)

    corners = made("corners", (*scores.shape, 4), corner)
    limit = made("limit", (), lambda: te.const(1, corners.dtype) * iou_threshold)
    inputs = [corners, made("candidates", scores.shape, candidate), limit]
    shapes = [(*batch, most), batch]
    return Kept(*generated_extern(shapes, inputs, _suppress_in_numpy, _suppress, "suppress", ["int64"] * 2))


def _suppress(
    b: Builder, corners: Array, candidates: Array, limit: Array, kept: Array, counts: Array
) -> None:
    """`corners` has each box's low and then high corner, the best first. A candidate is its index, or -1."""
    corners, candidates, kept, counts = (
        corners.merged(2),
        candidates.merged(1),
        kept.merged(1),
        counts.merged(0),
    )
    (rows, boxes), most = candidates.shape, kept.shape[1]
    taken = b.temporary("taken", corners.dtype, (rows, te.minimum(most, boxes), 4))
    with b.kernel("suppress", rows) as row:
        count, is_hidden = b.local("count", "int64"), b.local("is_hidden", "bool")
        count[()] = 0
        with b.loop("i", most) as i:
            kept[row, i] = -1
        with b.loop("i", boxes) as i, b.when((candidates[row, i] >= 0) & (count[()] < most)):
            own, so_far = (
                [b.let("own", corners[row, i, side]) for side in range(4)],
                b.let("so_far", count[()]),
            )
            is_hidden[()] = False
            with b.loop("j", so_far) as j:
                is_hidden[()] |= _overlap(own, [taken[row, j, side] for side in range(4)]) > limit[()]
            with b.when(~is_hidden[()]):
                for side in range(4):
                    taken[row, so_far, side] = own[side]
                kept[row, so_far] = candidates[row, i]
                count[()] = so_far + 1
        counts[row] = count[()]


def _overlap(a: list[te.Expr], b: list[te.Expr]) -> te.Expr:
    """Intersection over union. Boxes with no area overlap by 0 / 0, which exceeds no limit."""
    height, width = (
        te.maximum(te.minimum(a[at + 2], b[at + 2]) - te.maximum(a[at], b[at]), 0) for at in (0, 1)
    )
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return height * width / (first + second - height * width)


@np.errstate(all="ignore")
def _suppress_in_numpy(ins: list[npt.NDArray[Any]], outs: list[npt.NDArray[np.int64]]) -> None:
    (corners, candidates, limit), (kept, counts) = ins, outs
    kept[...], counts[...] = -1, 0
    for line in np.ndindex(counts.shape):
        low, high, left = corners[line][:, :2], corners[line][:, 2:], np.flatnonzero(candidates[line] >= 0)
        areas = (high - low).prod(axis=1)
        while left.size and counts[line] < kept.shape[-1]:
            best, left = left[0], left[1:]
            kept[line][counts[line]] = candidates[line][best]
            counts[line] += 1
            sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
            shared = np.maximum(sides, 0).prod(axis=1)
            left = left[~(shared / (areas[left] + areas[best] - shared) > limit)]
