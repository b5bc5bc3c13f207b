"""Reductions over axes, and running totals along one. Results keep the input's type."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from schedules import te
from schedules.ir import dtypes
from topi.graph.ir.nodes import Value
from topi.onnx.converters.arithmetic import div
from topi.onnx.converters.shapes import Listed, given
from topi.onnx.operands import as_dtype, is_float, number, ops, wide
from topi.onnx.registry import register
from topi.ops.declaring import axis_of, internal
from topi.ops.stages import converted, made, replaced, widened

Axes = tuple[int, ...]
Reduction = Callable[[Value, Axes, bool], Value]


def _real(x: Value) -> Value:
    return wide(x) if is_float(x) else as_dtype(x, "float64")


def _sum(x: Value, axes: Axes, keepdims: bool) -> Value:
    return ops.sum(x, axes, x.dtype, keepdims=keepdims)


def _mean(x: Value, axes: Axes, keepdims: bool) -> Value:
    count = math.prod(x.shape[axis] for axis in axes)
    if not is_float(x):
        return div(ops.sum(x, axes, keepdims=keepdims), count)
    mean = ops.mean(x, axes, keepdims=keepdims)
    if isinstance(count, te.Expr) or count == 0:  # The mean of nothing is 0, as in ONNX Runtime.
        return ops.where(ops.full((), count, "int64") > 0, mean, 0)
    return mean


def _extreme(
    function: Callable[..., Value], identity: Callable[[str], Any], x: Value, axes: Axes, keepdims: bool
) -> Value:
    if math.prod(x.shape[axis] for axis in axes) != 0:
        return function(x, axes, keepdims=keepdims)
    shape = [1 if at in axes else size for at, size in enumerate(x.shape) if keepdims or at not in axes]
    return ops.full(tuple(shape), x.dtype.type(identity(x.dtype.name).value), x.dtype)


def _reduce(
    reduction: Reduction,
    x: Value,
    axes: Listed | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    named = given(axes) or ([] if noop_with_empty_axes else range(x.ndim))
    chosen = sorted({axis_of(axis, x.ndim) for axis in named})  # The standard lets an axis be named twice.
    return as_dtype(reduction(x, tuple(chosen), bool(keepdims)), x.dtype)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, *over: _sum(abs(x), *over),
    "ReduceL2": lambda x, *over: ops.sqrt(_sum(ops.square(_real(x)), *over)),
    "ReduceLogSum": lambda x, *over: ops.log(_sum(_real(x), *over)),
    "ReduceLogSumExp": lambda x, axes, keepdims: ops.logsumexp(x, axes, keepdims=keepdims) if axes else x,
    "ReduceMax": functools.partial(_extreme, ops.max, te.min_value),
    "ReduceMean": _mean,
    "ReduceMin": functools.partial(_extreme, ops.min, te.max_value),
    "ReduceProd": lambda x, axes, keepdims: ops.prod(x, axes, x.dtype, keepdims=keepdims),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, *over: _sum(ops.square(wide(x)), *over),
}
for _name, _reduction in _REDUCTIONS.items():
    register(_name)(functools.partial(_reduce, _reduction))


def _position(
    function: Callable[..., Value], x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    if not select_last_index:
        return function(x, axis, keepdims=bool(keepdims))
    return ops.subtract(x.shape[axis] - 1, function(ops.flip(x, axis), axis, keepdims=bool(keepdims)))


def _running(
    function: Callable[..., Value], x: Value, place: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    axis = axis_of(number(place, "axis"), x.ndim)
    totals = function(ops.flip(x, axis) if reverse else x, axis, x.dtype, include_initial=bool(exclusive))
    totals = totals[(*[slice(None)] * axis, slice(-1))] if exclusive else totals
    return ops.flip(totals, axis) if reverse else totals


register("ArgMax")(functools.partial(_position, ops.argmax))
register("ArgMin")(functools.partial(_position, ops.argmin))
register("CumSum")(functools.partial(_running, ops.cumulative_sum))
register("CumProd")(functools.partial(_running, ops.cumulative_prod))


@register("LogCumSumExp")
@internal
def _cumulative_logsumexp(x: te.Tensor, *, axis: int = 0) -> te.Tensor:
    """Carries the greatest so far and the sum beneath it: adding logarithms would lose the small terms."""
    axis, dtype = axis_of(axis, x.ndim), dtypes.widened(x.dtype)
    peak, total = (te.placeholder(x.shape, dtype, name) for name in ("peak", "total"))

    def before(state: te.Tensor, at: Sequence[te.Expr]) -> te.Expr:
        return state(*replaced(at, axis, at[axis] - 1))

    def next_peak(*at: te.Expr) -> te.Expr:
        return te.maximum(before(peak, at), widened(x(*at)))

    def next_total(*at: te.Expr) -> te.Expr:
        def share(value: te.Expr) -> te.Expr:  # Equal infinities have no difference.
            return te.exp(te.if_then_else(value == next_peak(*at), 0, value - next_peak(*at)))

        return before(total, at) * share(before(peak, at)) + share(widened(x(*at)))

    def first_peak(*at: te.Expr) -> te.Expr:
        return te.if_then_else(at[axis] < x.shape[axis], widened(x(*at)), 0)

    first = replaced(x.shape, axis, 1)
    peaks, totals = te.scan(
        [made("first_peak", first, first_peak), made("first_total", first, lambda *at: te.const(1, dtype))],
        [made("next_peak", x.shape, next_peak), made("next_total", x.shape, next_total)],
        [peak, total],
        name="running",
        axis=axis,
    )
    logarithms = made("logsumexp", x.shape, lambda *at: peaks(*at) + te.log(totals(*at)))
    return converted(logarithms, x.dtype, "cumulative_logsumexp")
