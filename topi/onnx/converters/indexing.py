"""Reading and writing elements at indices that are data. The kernels check them."""

from collections.abc import Callable, Sequence
from typing import Any

import topi
from genericfunc import InvalidValueError
from schedules import te
from schedules.ir import dtypes
from schedules.ir.promotion import as_index
from topi.core.shapes import same_shape, same_size
from topi.errors import ShapeError
from topi.onnx.partial_eval import numbers
from topi.onnx.table import register
from topi.ops.declaring import axis_of, internal
from topi.ops.indexing import _from_front
from topi.ops.parameters import one_of, size
from topi.ops.precision import converted
from topi.ops.views import made, replaced

Update = Callable[..., tuple[Sequence[Any], Any]]
"""From a point to the place that it writes, and the value."""

_REDUCERS = {"none": None, "add": te.sum, "mul": te.prod, "max": te.max, "min": te.min, "mean": te.sum}
_ON_BOOLS = {"add": "max", "mul": "min"}


def _check_inside(x: te.Tensor, indices: te.Tensor, axis: int) -> None:
    pairs = zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=False)
    if indices.ndim != x.ndim or any(a > b for a, b in pairs):
        raise ShapeError(
            f"Apart from the axis {axis}, the indices {indices.shape} must fit in the data {x.shape}."
        )


def _along(x: te.Tensor, indices: te.Tensor, axis: int, at: Sequence[Any]) -> tuple[Any, ...]:
    return replaced(at, axis, _from_front(indices(*at), x.shape[axis]))


@internal
def _gather_elements(x: te.Tensor, indices: te.Tensor, axis: int) -> te.Tensor:
    """Unlike `take_along_axis`, it never broadcasts, and the indices may be smaller than the data."""
    axis = axis_of(axis, x.ndim)
    _check_inside(x, indices, axis)
    return made("gather_elements", indices.shape, lambda *at: x(*_along(x, indices, axis, at)))


@register("GatherElements")
def gather_elements(x: Any, indices: Any, *, axis: int = 0) -> Any:
    return _gather_elements(x, indices, axis)


def _tuple_length(indices: te.Tensor, most: int) -> int:
    if not indices.ndim or isinstance(indices.shape[-1], te.Expr) or indices.shape[-1] > most:
        raise ShapeError(
            f"The last axis of the indices {indices.shape} must have a fixed size of at most {most}."
        )
    return int(indices.shape[-1])


def _tuple_at(indices: te.Tensor, at: Sequence[Any], lengths: Sequence[Any]) -> list[te.Expr]:
    return [_from_front(indices(*at, place), length) for place, length in enumerate(lengths)]


@internal
def _gather_nd(x: te.Tensor, indices: te.Tensor, batch_dims: int) -> te.Tensor:
    shared, outer = int(batch_dims), indices.ndim - 1
    if not 0 <= shared < min(x.ndim, indices.ndim) or not same_shape(
        x.shape[:shared], indices.shape[:shared]
    ):
        raise ShapeError(
            f"The data {x.shape} and the indices {indices.shape} cannot share {shared} batch axes."
        )
    end = shared + _tuple_length(indices, x.ndim - shared)

    def at_point(*at: Any) -> Any:
        return x(*at[:shared], *_tuple_at(indices, at[:outer], x.shape[shared:end]), *at[outer:])

    return made("gather_nd", (*indices.shape[:-1], *x.shape[end:]), at_point)


@register("GatherND")
def gather_nd(x: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    return _gather_nd(x, indices, batch_dims)


def _scattered(x: te.Tensor, points: Sequence[Any], update: Update, reduction: str) -> te.Tensor:
    if x.dtype == "bool":
        if reduction == "mean":
            raise InvalidValueError("Booleans have no mean.")
        reduction = _ON_BOOLS.get(reduction, reduction)
    if reduction != "mean":
        return te.scatter(x, points, update, _REDUCERS[reduction])
    is_float = dtypes.is_float(x.dtype)
    # A mean always fits its type, though the sum may not.
    wide = dtypes.widened(x.dtype) if is_float else "uint64" if x.dtype == "uint64" else "int64"

    def widely(*at: Any) -> Any:
        place, value = update(*at)
        return place, value.astype(wide)

    totals = te.scatter(converted(x, wide, "widened"), points, widely, te.sum)
    one = te.const(1, "int64")
    counts = te.scatter(
        made("ones", x.shape, lambda *at: one), points, lambda *at: (update(*at)[0], one), te.sum
    )

    def mean(*at: Any) -> Any:
        total, count = totals(*at), counts(*at).astype(wide)
        return (total / count if is_float else total // count).astype(x.dtype)

    return made("mean", x.shape, mean)


def _reduction(name: str, opset: int) -> str:
    known = 6 if opset >= 29 else 5 if opset >= 18 else 3
    return one_of(name, tuple(_REDUCERS)[:known], "reduction")


@internal
def _scatter_elements(
    x: te.Tensor, indices: te.Tensor, updates: te.Tensor, axis: int, reduction: str
) -> te.Tensor:
    axis = axis_of(axis, x.ndim)
    _check_inside(x, indices, axis)
    if not same_shape(indices.shape, updates.shape):
        raise ShapeError(f"The updates {updates.shape} must have the shape of the indices {indices.shape}.")
    return _scattered(x, indices.shape, lambda *at: (_along(x, indices, axis, at), updates(*at)), reduction)


@register("Scatter")
@register("ScatterElements")
def scatter_elements(
    x: Any, indices: Any, updates: Any, *, axis: int = 0, reduction: str = "none", opset: int
) -> Any:
    return _scatter_elements(x, indices, updates, axis, _reduction(reduction, opset))


@internal
def _scatter_nd(x: te.Tensor, indices: te.Tensor, updates: te.Tensor, reduction: str) -> te.Tensor:
    count, outer = _tuple_length(indices, x.ndim), indices.ndim - 1
    if not same_shape(updates.shape, wanted := (*indices.shape[:-1], *x.shape[count:])):
        raise ShapeError(f"The updates must have the shape {wanted}, not {updates.shape}.")

    def update(*at: Any) -> Any:
        return (*_tuple_at(indices, at[:outer], x.shape[:count]), *at[outer:]), updates(*at)

    return _scattered(x, updates.shape, update, reduction)


@register("ScatterND")
def scatter_nd(x: Any, indices: Any, updates: Any, *, reduction: str = "none", opset: int) -> Any:
    return _scatter_nd(x, indices, updates, _reduction(reduction, opset))


@internal
def _tensor_scatter(
    cache: te.Tensor, update: te.Tensor, starts: te.Tensor | None, axis: int, mode: str
) -> te.Tensor:
    if (axis := axis_of(axis, cache.ndim)) == 0:
        raise ShapeError("The axis of the sequence cannot be 0, which is the batch's.")
    length = cache.shape[axis]
    if (
        update.ndim != cache.ndim
        or not same_shape(replaced(cache.shape, axis), replaced(update.shape, axis))
        or update.shape[axis] > length
    ):
        raise ShapeError(
            f"The update {update.shape} must be as the cache {cache.shape}, or shorter on the axis {axis}."
        )
    if starts is not None and not same_shape(starts.shape, cache.shape[:1]):
        raise ShapeError(f"The write indices must have the shape {cache.shape[:1]}, not {starts.shape}.")

    def written(*at: Any) -> Any:
        place = at[axis] if starts is None else at[axis] + as_index(starts(at[0]), "A write index")
        return replaced(at, axis, place % length if mode == "circular" else place), update(*at)

    return te.scatter(cache, update.shape, written, None)


@register("TensorScatter")
def tensor_scatter(
    cache: Any, update: Any, starts: Any = None, *, axis: int = -2, mode: str = "linear"
) -> Any:
    return _tensor_scatter(cache, update, starts, axis, one_of(mode, ("linear", "circular"), "mode"))


def only(value: Any, name: str) -> Any:
    """The one number of an input that decides a shape."""
    if value.ndim > 1 or value.size != 1:
        raise ShapeError(f"{name!r} must be one number, not an array of shape {value.shape}.")
    return numbers(value)[0]


@internal
def _one_hot(indices: te.Tensor, values: te.Tensor, depth: Any, axis: int, from_end: bool) -> te.Tensor:
    axis = axis_of(axis, indices.ndim + 1)
    if not same_shape(values.shape, (2,)):
        raise ShapeError(f"'values' is an off value and an on value, not an array of shape {values.shape}.")

    def at_point(*at: Any) -> Any:
        index = indices(*replaced(at, axis)).astype("int64")
        is_on = index == at[axis]
        if from_end and not dtypes.is_unsigned(indices.dtype):
            is_on |= index == at[axis] - depth
        return te.if_then_else(is_on, values(1), values(0))

    return made("one_hot", (*indices.shape[:axis], size(depth, "depth"), *indices.shape[axis:]), at_point)


@register("OneHot")
def one_hot(indices: Any, depth: Any, values: Any, *, axis: int = -1, opset: int) -> Any:
    count = only(depth, "depth")
    if depth.dtype.kind not in "iu":
        count = count.astype("int64") if isinstance(count, te.Expr) else int(count)
    return _one_hot(indices, values, count, axis, opset >= 11)


@internal
def _reverse_sequence(x: te.Tensor, lengths: te.Tensor, time_axis: int) -> te.Tensor:
    time = int(time_axis)
    if x.ndim < 2 or lengths.ndim != 1 or not same_size(lengths.shape[0], x.shape[1 - time]):
        raise ShapeError(
            f"The lengths {lengths.shape} must be one for each place on the axis {1 - time} of {x.shape}."
        )

    def at_point(*at: Any) -> Any:
        length = as_index(lengths(at[1 - time]), "A length")
        step = te.if_then_else(te.any(at[time] < length, length < 0), length - 1 - at[time], at[time])
        return x(*replaced(at, time, step))  # A negative length leads outside, and so is an error.

    return made("reverse_sequence", x.shape, at_point)


@register("ReverseSequence")
def reverse_sequence(x: Any, lengths: Any, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    if {batch_axis, time_axis} != {0, 1}:
        raise ShapeError(
            f"Of batch_axis and time_axis, one is 0 and the other 1, not {batch_axis} and {time_axis}."
        )
    return _reverse_sequence(x, lengths, time_axis)


@register("TopK")
def top_k(x: Any, count: Any = None, *, k: int = 0, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    return tuple(topi.topk(x, k if count is None else only(count, "K"), axis, bool(largest)))
