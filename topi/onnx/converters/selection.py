"""Operators whose shapes depend on data. Each marks what it keeps, measures how many that is, and gathers them."""

import math

import topi
from genericfunc import InvalidValueError
from topi.core.shapes import written_alike
from topi.graph.ir.nodes import Value
from topi.onnx.operands import check_shapes, cropped, flat, ops, scalar, unraveled
from topi.onnx.partial_eval import measured
from topi.onnx.registry import Outputs, register
from topi.ops.declaring import axis_of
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


def _row_keys(x: Value, axis: int) -> Value:
    """A key for each slice along `axis`, in their lexicographic order. Each sort halves the columns."""
    count, width = x.shape[axis], math.prod(replaced(x.shape, axis))
    if (width := int(width)) == 0:
        return ops.zeros((count,), "int64")
    keys = ops.reshape(ops.moveaxis(x, axis, 0), (count, width))
    while width > 1:
        ranks = ops.reshape(topi.unique_padded(keys).inverse_indices, keys.shape)
        ranks = ops.pad(ranks, ((0, 0), (0, width % 2)))
        keys = ranks[:, ::2] * (count * width) + ranks[:, 1::2]
        width = (width + 1) // 2
    return keys[:, 0]


@register("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> Outputs:
    x, axis = (flat(x), 0) if axis is None else (x, axis_of(axis, x.ndim))
    found = topi.unique_padded(x if x.ndim == 1 else _row_keys(x, axis))
    (count,), inverse = measured(found.count), found.inverse_indices
    firsts, counts = (cropped(padded, [0], [count]) for padded in (found.indices, found.counts))
    if not sorted:
        by_first = ops.argsort(firsts)
        firsts, counts = ops.take(firsts, by_first), ops.take(counts, by_first)
        inverse = ops.take(ops.argsort(by_first), inverse)
    return ops.take(x, firsts, axis), firsts, inverse, counts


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
    if center_point_box:
        centres, sides = boxes[..., :2], boxes[..., 2:]
        boxes = ops.concat([centres - sides * 0.5, centres + sides * 0.5], 2)
    (count,) = measured(ops.clip(scalar(most, "max_output_boxes_per_class"), 0, scores.shape[2]))
    kept = topi.non_max_suppression_padded(
        ops.expand_dims(boxes, 1),
        scores,
        count,
        0.0 if overlap is None else scalar(overlap, "iou_threshold"),
        None if least is None else scalar(least, "score_threshold"),
    ).indices
    places = _places(flat(kept >= 0))
    rows = unraveled(places, kept.shape)
    return ops.stack([rows[0], rows[1], ops.take(kept, places)], 1)
