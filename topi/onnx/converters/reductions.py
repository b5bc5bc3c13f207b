"""Reductions over axes, and running totals along one. Results keep the input's type."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import topi
from schedules import te
from schedules.ir import dtypes
from topi.graph.ir.nodes import Value
from topi.onnx.converters.arithmetic import div
from topi.onnx.converters.shapes import given
from topi.onnx.operands import as_dtype, is_float, number, wide
from topi.onnx.registry import register
from topi.ops.declaring import axes_of, axis_of, internal
from topi.ops.precision import converted, widened
from topi.ops.views import made, replaced

Axes = tuple[int, ...]
Reduction = Callable[[Any, Axes, bool], Any]


def _reduction(name: str) -> Callable[[Reduction], Reduction]:
    def add(reduction: Reduction) -> Reduction:
        @register(name)
        def converter(
            x: Value,
            places: Value | None = None,
            *,
            axes: Sequence[int] | None = None,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Value:
            named = given(places if axes is None else axes) or ([] if noop_with_empty_axes else None)
            # The standard does not forbid naming an axis twice.
            chosen = axes_of(named and sorted({axis_of(axis, x.ndim) for axis in named}), x.ndim)
            return as_dtype(reduction(x, chosen, bool(keepdims)), x.dtype)

        return reduction

    return add


def _count(x: Value, axes: Axes) -> Any:
    return math.prod(x.shape[axis] for axis in axes)


def _real(x: Value) -> Value:
    return wide(x) if is_float(x) else as_dtype(x, "float64")


@_reduction("ReduceSum")
def _sum(x: Value, axes: Axes, keepdims: bool) -> Value:
    return topi.sum(x, axes, x.dtype, keepdims=keepdims) if axes else x


@_reduction("ReduceProd")
def _prod(x: Value, axes: Axes, keepdims: bool) -> Value:
    return topi.prod(x, axes, x.dtype, keepdims=keepdims) if axes else x


@_reduction("ReduceMean")
def _mean(x: Value, axes: Axes, keepdims: bool) -> Value:
    if not axes:
        return x
    count = _count(x, axes)
    if not is_float(x):
        return div(topi.sum(x, axes, keepdims=keepdims), count)
    mean = topi.mean(x, axes, keepdims=keepdims)
    if not isinstance(count, te.Expr) and count != 0:
        return mean
    return topi.where(
        topi.full((), count, "int64") > 0, mean, 0
    )  # The mean of nothing is 0, as in ONNX Runtime.


def _extreme(function: Any, identity: Callable[[str], Any]) -> Reduction:
    def reduction(x: Value, axes: Axes, keepdims: bool) -> Value:
        if _count(x, axes) != 0:
            return function(x, axes, keepdims=keepdims) if axes else x
        shape = [1 if at in axes else size for at, size in enumerate(x.shape) if keepdims or at not in axes]
        return topi.full(tuple(shape), x.dtype.type(identity(x.dtype.name).value), x.dtype)

    return reduction


_reduction("ReduceMax")(_extreme(topi.max, te.min_value))
_reduction("ReduceMin")(_extreme(topi.min, te.max_value))


@_reduction("ReduceL1")
def _l1(x: Value, axes: Axes, keepdims: bool) -> Value:
    return _sum(topi.abs(x), axes, keepdims)


@_reduction("ReduceSumSquare")
def _sum_square(x: Value, axes: Axes, keepdims: bool) -> Value:
    return _sum(topi.square(wide(x)), axes, keepdims)


@_reduction("ReduceL2")
def _l2(x: Value, axes: Axes, keepdims: bool) -> Value:
    return topi.sqrt(_sum_square(_real(x), axes, keepdims))


@_reduction("ReduceLogSum")
def _log_sum(x: Value, axes: Axes, keepdims: bool) -> Value:
    return topi.log(_sum(_real(x), axes, keepdims))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(x: Value, axes: Axes, keepdims: bool) -> Value:
    return topi.logsumexp(x, axes, keepdims=keepdims) if axes else x


def _position(function: Any) -> Any:
    def converter(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        if not select_last_index:
            return function(x, axis, keepdims=bool(keepdims))
        from_the_end = function(topi.flip(x, axis), axis, keepdims=bool(keepdims))
        return topi.subtract(x.shape[axis] - 1, from_the_end)

    return converter


register("ArgMax")(_position(topi.argmax))
register("ArgMin")(_position(topi.argmin))


def _running(function: Any) -> Any:
    def converter(x: Value, place: Any, *, exclusive: int = 0, reverse: int = 0) -> Value:
        axis = axis_of(number(place, "axis"), x.ndim)
        terms = topi.flip(x, axis) if reverse else x
        totals = function(terms, axis, x.dtype, include_initial=bool(exclusive))
        totals = totals[(*[slice(None)] * axis, slice(-1))] if exclusive else totals
        return topi.flip(totals, axis) if reverse else totals

    return converter


register("CumSum")(_running(topi.cumulative_sum))
register("CumProd")(_running(topi.cumulative_prod))


@internal
def _cumulative_logsumexp(x: te.Tensor, axis: int) -> te.Tensor:
    """Carries the greatest so far and the sum beneath it: adding logarithms would lose the small terms."""
    axis, dtype = axis_of(axis, x.ndim), dtypes.widened(x.dtype)
    peak, total = (te.placeholder(x.shape, dtype, name) for name in ("peak", "total"))

    def before(state: te.Tensor, at: Sequence[te.Expr]) -> te.Expr:
        return state(*replaced(at, axis, at[axis] - 1))

    def next_peak(*at: te.Expr) -> te.Expr:
        return te.maximum(before(peak, at), widened(x(*at)))

    def next_total(*at: te.Expr) -> te.Expr:
        def share(value: Any) -> te.Expr:  # Equal infinities have no difference.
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


@register("LogCumSumExp")
def log_cum_sum_exp(x: Value, *, axis: int = 0) -> Value:
    return _cumulative_logsumexp(x, axis_of(axis, x.ndim))
