"""The rules of reductions, and of running sums and products."""

import math
from typing import Any

import topi
from schedules import te
from schedules.ir import dtypes
from topi.autodiff.rules.arranging import at_axis
from topi.autodiff.rules.precision import wide, work_wide
from topi.autodiff.rules.table import RULES, Gradients, rule
from topi.methods import Methods
from topi.ops.declaring import axes_of, axis_of, internal
from topi.ops.precision import converted, widened
from topi.ops.rows import Rows, deviations
from topi.ops.views import made, replaced


def _kept(reduced: Methods, x: Methods, axis: Any, keepdims: bool) -> Methods:
    return reduced if keepdims else topi.expand_dims(reduced, axes_of(axis, x.ndim))


def _count(x: Methods, axis: Any) -> Any:
    return math.prod(x.shape[reduced] for reduced in axes_of(axis, x.ndim))


@rule(topi.sum)
def _sum(g: Methods, y: Methods, x: Methods, axis: Any, dtype: Any, *, keepdims: bool) -> Gradients:
    return topi.broadcast_to(_kept(g, x, axis, keepdims), x.shape)


@rule(topi.mean)
def _mean(g: Methods, y: Methods, x: Methods, axis: Any, dtype: Any, *, keepdims: bool) -> Gradients:
    return topi.broadcast_to(_kept(wide(g), x, axis, keepdims) / _count(x, axis), x.shape)


@rule(topi.max, topi.min)
def _extreme(g: Methods, y: Methods, x: Methods, axis: Any, *, keepdims: bool) -> Gradients:
    wins, g = topi.logical_or(x == _kept(y, x, axis, keepdims), topi.isnan(x)), wide(g)
    return topi.where(
        wins, _kept(g, x, axis, keepdims) / topi.sum(wins, axis, g.dtype.name, keepdims=True), 0
    )


@internal
def shares(x: te.Tensor, axis: Any) -> te.Tensor:
    """A softmax that is defined at infinities too: ``-inf`` has no share, and each ``inf`` an equal one."""
    rows = Rows(x.shape, axes_of(axis, x.ndim))
    greatest = rows.reduced(te.max, x, "greatest")

    def power(*at: te.Expr) -> te.Expr:
        value, peak = x(*at), greatest(*rows.of(at))
        return te.if_then_else(value == peak, (peak > -math.inf).astype(x.dtype), te.exp(value - peak))

    powers = made("powers", x.shape, power)
    total = rows.reduced(te.sum, powers, "total")
    return made("shares", x.shape, lambda *at: powers(*at) / te.maximum(total(*rows.of(at)), 1))


@rule(shares)
def of_shares(g: Methods, y: Methods, x: Methods, axis: Any) -> Gradients:
    return y * (g - topi.sum(g * y, axis, keepdims=True))


@rule(topi.logsumexp)
def _logsumexp(g: Methods, y: Methods, x: Methods, axis: Any, *, keepdims: bool) -> Gradients:
    # Not exp(x - y): far from 0, the result has rounded away the logarithm of the sum.
    return _kept(g, x, axis, keepdims) * shares(wide(x), axis)


RULES[deviations] = lambda g, y, x, axis: deviations(g, axis)


@rule(topi.var)
def _var(
    g: Methods, y: Methods, x: Methods, axis: Any, dtype: Any, *, correction: Any, keepdims: bool
) -> Gradients:
    return _kept(wide(g), x, axis, keepdims) * 2 / (_count(x, axis) - correction) * deviations(wide(x), axis)


@rule(topi.std)
def _std(g: Methods, y: Methods, *args: Any, **options: Any) -> Gradients:
    return _var(topi.where(y == 0, 0, g / (topi.where(y == 0, 1, y) * 2)), y, *args, **options)


work_wide(topi.std)


def _products_before(x: Methods, axis: int) -> Methods:
    return topi.cumulative_prod(x, axis, include_initial=True)[at_axis(axis, slice(-1))]


@rule(topi.prod)
def _prod(g: Methods, y: Methods, x: Methods, axis: Any, dtype: Any, *, keepdims: bool) -> Gradients:
    # What comes before times what comes after, since the result over the element fails at a zero.
    axes = axes_of(axis, x.ndim)
    front = tuple(range(len(axes)))
    moved = topi.moveaxis(wide(x), axes, front)
    rows = topi.reshape(moved, (_count(x, axis), *moved.shape[len(axes) :]))
    others = _products_before(rows, 0) * topi.flip(_products_before(topi.flip(rows, 0), 0), 0)
    return _kept(g, x, axis, keepdims) * topi.moveaxis(topi.reshape(others, moved.shape), front, axes)


@internal
def _recurrence(factors: te.Tensor, terms: te.Tensor, axis: Any) -> te.Tensor:
    """``y[i] = terms[i] + factors[i] * y[i - 1]``, along `axis`."""
    axis, dtype = axis_of(axis, terms.ndim), dtypes.widened(terms.dtype)
    state = te.placeholder(terms.shape, dtype, "state")

    def first(*at: te.Expr) -> te.Expr:
        return te.if_then_else(at[axis] < terms.shape[axis], widened(terms(*at)), 0)

    def following(*at: te.Expr) -> te.Expr:
        return widened(terms(*at)) + factors(*at).astype(dtype) * state(*replaced(at, axis, at[axis] - 1))

    start, step = made("first", replaced(terms.shape, axis, 1), first), made("step", terms.shape, following)
    totals: Any = te.scan(start, step, state, name="recurrence", axis=axis)
    return converted(totals, terms.dtype, "rounded")


def _backward(factors: Methods, terms: Methods, axis: int) -> Methods:
    """``y[i] = terms[i] + factors[i + 1] * y[i + 1]``."""
    shifted = topi.roll(topi.flip(factors, axis), 1, axis)
    return topi.flip(_recurrence(shifted, topi.flip(terms, axis), axis), axis)


@rule(_recurrence)
def _of_recurrence(g: Methods, y: Methods, factors: Methods, terms: Methods, axis: int) -> Gradients:
    carried, widths = _backward(factors, g, axis), [(int(other == axis), 0) for other in range(y.ndim)]
    return lambda: carried * topi.pad(y, widths)[at_axis(axis, slice(-1))], carried


def _steps(g: Methods, axis: Any, include_initial: bool) -> tuple[Any, int]:
    axis = axis_of(0 if axis is None else axis, g.ndim)
    return g[at_axis(axis, slice(1, None))] if include_initial else g, axis


@rule(topi.cumulative_sum)
def _cumulative_sum(
    g: Methods, y: Methods, x: Methods, axis: Any, dtype: Any, *, include_initial: bool
) -> Gradients:
    g, axis = _steps(g, axis, include_initial)
    return topi.flip(topi.cumulative_sum(topi.flip(g, axis), axis), axis)


@rule(topi.cumulative_prod)
def _cumulative_prod(
    g: Methods, y: Methods, x: Methods, axis: Any, dtype: Any, *, include_initial: bool
) -> Gradients:
    g, axis = _steps(g, axis, include_initial)
    x = topi.reshape(wide(x), g.shape)
    return _products_before(x, axis) * _backward(x, wide(g), axis)
