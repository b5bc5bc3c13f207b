"""Reading and writing elements at indices that are data. The kernels check them."""

import math
from collections.abc import Sequence

import topi
from genericfunc import InvalidValueError
from schedules import te
from schedules.te.tensor import Size
from topi.core.shapes import written_alike
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.operands import (
    as_dtype,
    check_shape,
    check_shapes,
    cropped,
    iota,
    is_float,
    number,
    ops,
    wide,
    without_wrapping,
)
from topi.onnx.registry import register
from topi.ops.declaring import axis_of, internal
from topi.ops.indexing import from_front
from topi.ops.parameters import one_of, size
from topi.ops.stages import made, replaced

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "sum"}
_ON_BOOLS = {"add": "max", "mul": "min"}


def _indexed_part(x: Value, indices: Value, axis: int) -> Value:
    """The corner of `x` that `indices` covers. ONNX's indices may be smaller than the data, and never broadcast."""
    pairs = zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=False)
    if indices.ndim != x.ndim or any(a > b for a, b in pairs):
        raise ShapeError(
            f"Apart from the axis {axis}, the indices {indices.shape} must fit in the data {x.shape}."
        )
    shape = replaced(indices.shape, axis, x.shape[axis])
    return x if all(map(written_alike, shape, x.shape)) else cropped(x, [0] * x.ndim, shape)


@register("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_of(axis, x.ndim)
    return ops.take_along_axis(_indexed_part(x, indices, axis), indices, axis)


def _tuple_length(indices: Value, most: int) -> int:
    if not indices.ndim or int(indices.shape[-1]) > most:
        raise ShapeError(f"The last axis of the indices {indices.shape} must have a size of at most {most}.")
    return int(indices.shape[-1])


def _raveled(tuples: Value, shape: Sequence[Size], batch_axes: int = 0) -> Value:
    """The row-major place in `shape` that each tuple names. The first `batch_axes` indices are the tuple's own."""
    if len(shape) == 1 and not batch_axes:
        return tuples[..., 0]
    places: Value = _ravel(tuples, tuple(shape), batch_axes)
    return places


@internal
def _ravel(tuples: te.Tensor, shape: Sequence[Size], batch_axes: int) -> te.Tensor:
    # Looking an index up checks it against its own axis.
    axes = [
        made(f"axis{axis}", (shape[axis],), lambda i: i.astype("int64"))
        for axis in range(batch_axes, len(shape))
    ]

    def at_point(*at: te.Expr) -> te.Expr:
        named = (axis(from_front(tuples(*at, place), axis.shape[0])) for place, axis in enumerate(axes))
        total = te.const(0, "int64")
        for length, index in zip(shape, (*at[:batch_axes], *named), strict=True):
            total = total * length + index
        return total

    return made("places", tuples.shape[:-1], at_point)


@register("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < min(x.ndim, indices.ndim):
        raise ShapeError(
            f"The data {x.shape} and the indices {indices.shape} have no {batch_dims} batch axes."
        )
    check_shape(indices, (*x.shape[:batch_dims], *indices.shape[batch_dims:]), "indices")
    end = batch_dims + _tuple_length(indices, x.ndim - batch_dims)
    rows = ops.reshape(x, (math.prod(x.shape[:end]), *x.shape[end:]))
    return ops.take(rows, _raveled(indices, x.shape[:end], batch_dims), 0)


def _scattered(x: Value, indices: Value, updates: Value, axis: int, reduction: str, opset: int) -> Value:
    one_of(reduction, tuple(_REDUCTIONS)[: 6 if opset >= 29 else 5 if opset >= 18 else 3], "reduction")
    if x.dtype == bool:
        if reduction == "mean":
            raise InvalidValueError("Booleans have no mean.")
        reduction = _ON_BOOLS.get(reduction, reduction)
    if reduction != "mean":
        return ops.scatter(x, indices, updates, axis, reduce=_REDUCTIONS[reduction])
    # A mean always fits its type, though the sum may not.
    dtype = wide(x).dtype if is_float(x) else "uint64" if x.dtype == "uint64" else "int64"
    totals = ops.scatter(as_dtype(x, dtype), indices, as_dtype(updates, dtype), axis, reduce="sum")
    counts = as_dtype(ops.scatter(ops.ones_like(x, "int64"), indices, 1, axis, reduce="sum"), dtype)
    return as_dtype(totals / counts if is_float(x) else totals // counts, x.dtype)


@register("Scatter")
@register("ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none", opset: int
) -> Value:
    axis = axis_of(axis, x.ndim)
    part = _indexed_part(x, indices, axis)
    check_shape(updates, indices.shape, "updates")
    written = _scattered(part, indices, updates, axis, reduction, opset)
    if part is x:
        return written
    widths = [(0, whole - own) for whole, own in zip(x.shape, part.shape, strict=True)]
    return ops.where(ops.pad(ops.ones_like(part, "bool"), widths), ops.pad(written, widths), x)


@register("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none", opset: int) -> Value:
    end = _tuple_length(indices, x.ndim)
    check_shape(updates, (*indices.shape[:-1], *x.shape[end:]), "updates")
    count, rest = math.prod(indices.shape[:-1]), x.shape[end:]
    rows = ops.reshape(x, (math.prod(x.shape[:end]), *rest))
    places = ops.reshape(_raveled(indices, x.shape[:end]), (count, *[1] * len(rest)))
    return ops.reshape(
        _scattered(rows, places, ops.reshape(updates, (count, *rest)), 0, reduction, opset), x.shape
    )


@register("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    one_of(mode, ("linear", "circular"), "mode")
    if (axis := axis_of(axis, cache.ndim)) == 0:
        raise ShapeError("The axis of the sequence cannot be 0, which is the batch's.")
    length = cache.shape[axis]
    if update.ndim != cache.ndim or update.shape[axis] > length:
        raise ShapeError(f"The update {update.shape} must fit in the cache {cache.shape}.")
    check_shape(update, replaced(cache.shape, axis, update.shape[axis]), "update")
    check_shape(starts, cache.shape[:1], "write_indices")
    places = iota(update.shape[axis], axis, cache.ndim)
    if starts is not None:
        places = places + ops.expand_dims(starts, tuple(range(1, cache.ndim)))
        places = places % length if mode == "circular" else without_wrapping(places, length)
    return ops.scatter(cache, places, update, axis)


@register("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1, opset: int) -> Value:
    count, axis = number(depth, "depth"), axis_of(axis, indices.ndim + 1)
    if is_float(depth):
        count = count.astype("int64") if isinstance(count, te.Expr) else int(count)
    check_shape(values, (2,), "values")
    count, chosen = size(count, "depth"), ops.expand_dims(as_dtype(indices, "int64"), axis)
    if opset >= 11 and indices.dtype.kind != "u":
        chosen = ops.where(chosen < 0, chosen + count, chosen)
    return ops.where(ops.equal(chosen, iota(count, axis, chosen.ndim)), values[1], values[0])


@register("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise ShapeError(
            f"Of batch_axis and time_axis, one is 0 and the other 1, not {batch_axis} and {time_axis}."
        )
    check_shapes("_ batch ..., batch" if batch_axis else "batch _ ..., batch", input=x, sequence_lens=lengths)
    times = iota(x.shape[time_axis], time_axis, x.ndim)
    lengths = ops.expand_dims(lengths, [axis for axis in range(x.ndim) if axis != batch_axis])
    # A negative length leads outside, and so is an error.
    sources = ops.where((times < lengths) | (lengths < 0), lengths - 1 - times, times)
    return ops.take_along_axis(x, without_wrapping(sources, x.shape[time_axis]), time_axis)


@register("TopK")
def top_k(x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Sequence[Value]:
    return tuple(topi.topk(x, number(k, "K") if isinstance(k, Value) else k, axis, bool(largest)))
