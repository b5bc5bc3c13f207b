"""Operators whose shapes depend on data. Each marks what it keeps, measures how many that is, and gathers them."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from genericfunc import InvalidValueError
from schedules import te
from schedules.te.tensor import redeclared
from topi.core.shapes import written_alike
from topi.graph.ir.nodes import Value
from topi.onnx.operands import check_shapes, cropped, flat, ops, scalar, unraveled
from topi.onnx.partial_eval import constant, measured
from topi.onnx.registry import Outputs, register
from topi.ops.declaring import axis_of, internal
from topi.ops.stages import replaced


def _places(marks: Value) -> Value:
    """Where a vector of booleans is true."""
    (count,) = measured(ops.count_nonzero(marks))
    # What is not marked goes to one spare slot.
    slots = ops.where(marks, ops.cumulative_sum(marks, dtype="int64") - 1, count)
    places = ops.scatter(ops.zeros((count + 1,), "int64"), slots, ops.arange(marks.size))
    return cropped(places, [0], [count])


@register("NonZero")
def non_zero(x: Value) -> Value:
    places = _places(ops.astype(flat(x), "bool"))
    return ops.stack(unraveled(places, x.shape)) if x.ndim else ops.zeros((0, places.size), "int64")


@register("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    check_shapes("length", condition=condition)
    length = x.size if axis is None else x.shape[axis_of(axis, x.ndim)]
    if not written_alike(condition.shape[0], length):  # What it says past the end is ignored.
        condition = condition[:length]
    return ops.take(x, _places(condition), axis)


def _run_starts(ordered: Value) -> Value:
    """As in NumPy's unique, all NaNs are one value."""
    previous = ops.roll(ordered, 1)
    differs = (ordered != previous) & (previous == previous)
    return ops.logical_or(differs, ops.arange(ordered.size) == 0)


def _grouped(keys: Value) -> tuple[Value, Value, Value]:
    """The order of a vector; where in that each new value starts; and for each key, how many values are below it."""
    order = ops.argsort(keys)
    starts = _run_starts(ops.take(keys, order))
    ranks = ops.cumulative_sum(starts, dtype="int64") - 1
    return order, starts, ops.scatter(ops.zeros_like(order), order, ranks)


def _row_keys(x: Value, axis: int) -> Value:
    """A key for each slice along `axis`, in their lexicographic order. Each sort halves the columns."""
    count, width = x.shape[axis], math.prod(replaced(x.shape, axis))
    if (width := int(width)) == 0:
        return ops.zeros((count,), "int64")
    keys = ops.reshape(ops.moveaxis(x, axis, 0), (count, width))
    while width > 1:
        ranks = ops.reshape(_grouped(flat(keys))[2], keys.shape)
        ranks = ops.pad(ranks, ((0, 0), (0, width % 2)))
        keys = ranks[:, ::2] * (count * width) + ranks[:, 1::2]
        width = (width + 1) // 2
    return keys[:, 0]


@register("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> Outputs:
    x, axis = (flat(x), 0) if axis is None else (x, axis_of(axis, x.ndim))
    order, starts, inverse = _grouped(x if x.ndim == 1 else _row_keys(x, axis))
    firsts = ops.take(order, _places(starts))
    if not sorted:
        by_first = ops.argsort(firsts)
        firsts, inverse = ops.take(firsts, by_first), ops.take(ops.argsort(by_first), inverse)
    counts = ops.scatter(ops.zeros_like(firsts), inverse, 1, reduce="sum")
    return ops.take(x, firsts, axis), firsts, inverse, counts


def _greedily(corners: npt.NDArray[Any], left: npt.NDArray[Any], most: int, limit: Any) -> list[int]:
    """The places of the boxes that stay. Each row of `corners` is a box's low and then high corner, the best first."""
    low, high, kept = corners[:, :2], corners[:, 2:], list[int]()
    areas = (high - low).prod(axis=1)
    while left.size and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(best)
        sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
        shared = np.maximum(sides, 0).prod(axis=1)
        left = left[~(shared / (areas[left] + areas[best] - shared) > limit)]
    return kept


@internal
def _survivors(
    corners: te.Tensor, order: te.Tensor, eligible: te.Tensor, most: te.Tensor, limit: te.Tensor
) -> te.Tensor:
    """Which places of `order` stay. This is NumPy's work: a scan would keep a mask of all boxes for every step."""

    def fill(ins: list[Any], outs: list[Any]) -> None:
        corners, order, eligible, most, limit = ins
        outs[0][...] = False
        with np.errstate(all="ignore"):  # Boxes with no area overlap by 0 / 0, which exceeds no limit.
            for at in np.ndindex(order.shape[:2]):
                kept = _greedily(corners[at[0], order[at]], np.flatnonzero(eligible[at]), int(most), limit)
                outs[0][at][kept] = True

    marks = te.extern(order.shape, [corners, order, eligible, most, limit], fill, "survivors", "bool")
    return redeclared(marks.op, needs_host=True)[0]


@register("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    check_shapes("batch boxes 4, batch classes boxes", boxes=boxes, scores=scores)
    if center_point_box not in (0, 1):
        raise InvalidValueError(f"'center_point_box' is 0 or 1, not {center_point_box}.")
    if most is None:
        return ops.zeros((0, 3), "int64")
    a, b = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        a, b = a - b * 0.5, a + b * 0.5
    order = ops.argsort(scores, descending=True)
    ranked = ops.take_along_axis(scores, order)
    corners = ops.concat([ops.minimum(a, b), ops.maximum(a, b)], 2)
    eligible = ops.ones_like(ranked, "bool") if least is None else ranked > scalar(least, "score_threshold")
    limit = constant(0, np.float32) if overlap is None else scalar(overlap, "iou_threshold")
    marks = _survivors(corners, order, eligible, scalar(most, "max_output_boxes_per_class"), limit)
    places = _places(flat(marks))
    rows = unraveled(places, scores.shape)
    return ops.stack([rows[0], rows[1], ops.take(order, places)], 1)
