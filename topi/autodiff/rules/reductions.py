"""The rules of reductions, and of running sums and products."""

import math
from typing import Any

from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Size
from topi.autodiff.rules.arranging import at_axis
from topi.autodiff.rules.table import RULES, Gradients, internal, ops, rule, wide, work_wide
from topi.methods import Methods
from topi.ops.declaring import Axes, axes_of, axis_of
from topi.ops.rows import Rows, deviations, rows_of
from topi.ops.stages import converted, made, replaced, widened


def _kept(reduced: Methods, x: Methods, axis: Axes, keepdims: bool) -> Methods:
    return reduced if keepdims else ops.expand_dims(reduced, axes_of(axis, x.ndim))


def _count(x: Methods, axis: Axes) -> Size:
    return Rows(x.shape, axes_of(axis, x.ndim)).length


@rule(ops.sum)
def _sum(g: Methods, y: Methods, x: Methods, axis: Axes, _: object, *, keepdims: bool) -> Gradients:
    return ops.broadcast_to(_kept(g, x, axis, keepdims), x.shape)


@rule(ops.mean)
def _mean(g: Methods, y: Methods, x: Methods, axis: Axes, _: object, *, keepdims: bool) -> Gradients:
    return ops.broadcast_to(_kept(wide(g), x, axis, keepdims) / _count(x, axis), x.shape)


@rule(ops.max, ops.min)
def _extreme(g: Methods, y: Methods, x: Methods, axis: Axes, *, keepdims: bool) -> Gradients:
    wins, g = ops.logical_or(x == _kept(y, x, axis, keepdims), ops.isnan(x)), wide(g)
    return ops.where(wins, _kept(g, x, axis, keepdims) / ops.sum(wins, axis, g.dtype.name, keepdims=True), 0)


@internal
def shares(x: te.Tensor, axis: Axes) -> te.Tensor:
    """A softmax that is defined at infinities too: ``-inf`` has no share, and each ``inf`` an equal one."""
    rows = rows_of(x, axis)
    greatest = rows.reduced(te.max, x, "greatest")

    def power(*at: te.Expr) -> te.Expr:
        value, peak = x(*at), greatest(*rows.of(at))
        return te.if_then_else(value == peak, (peak > -math.inf).astype(x.dtype), te.exp(value - peak))

    powers = made("powers", x.shape, power)
    total = rows.reduced(te.sum, powers, "total")
    return made("shares", x.shape, lambda *at: powers(*at) / te.maximum(total(*rows.of(at)), 1))


@rule(shares)
def of_shares(g: Methods, y: Methods, x: Methods, axis: Axes) -> Methods:
    return y * (g - ops.sum(g * y, axis, keepdims=True))


@rule(ops.logsumexp)
def _logsumexp(g: Methods, y: Methods, x: Methods, axis: Axes, *, keepdims: bool) -> Gradients:
    # Not exp(x - y): far from 0, the result has rounded away the logarithm of the sum.
    return _kept(g, x, axis, keepdims) * shares(wide(x), axis)


RULES[deviations] = lambda g, y, x, axis: deviations(g, axis)


@rule(ops.var)
def _var(
    g: Methods, y: Methods, x: Methods, axis: Axes, _: object, *, correction: float, keepdims: bool
) -> Gradients:
    centred: Methods = deviations(wide(x), axis)
    return _kept(wide(g), x, axis, keepdims) * 2 / (_count(x, axis) - correction) * centred


@rule(ops.std)
def _std(g: Methods, y: Methods, *args: Any, **options: Any) -> Gradients:
    return _var(ops.where(y == 0, 0, g / (ops.where(y == 0, 1, y) * 2)), y, *args, **options)


work_wide(ops.std)


def _products_before(x: Methods, axis: int) -> Methods:
    return ops.cumulative_prod(x, axis, include_initial=True)[at_axis(axis, slice(-1))]


@rule(ops.prod)
def _prod(g: Methods, y: Methods, x: Methods, axis: Axes, _: object, *, keepdims: bool) -> Gradients:
    # What comes before times what comes after, since the result over the element fails at a zero.
    axes = axes_of(axis, x.ndim)
    front = tuple(range(len(axes)))
    moved = ops.moveaxis(wide(x), axes, front)
    rows = ops.reshape(moved, (_count(x, axis), *moved.shape[len(axes) :]))
    others = _products_before(rows, 0) * ops.flip(_products_before(ops.flip(rows, 0), 0), 0)
    return _kept(g, x, axis, keepdims) * ops.moveaxis(ops.reshape(others, moved.shape), front, axes)


@internal
def _recurrence(factors: te.Tensor, terms: te.Tensor, axis: Axes) -> te.Tensor:
    """``y[i] = terms[i] + factors[i] * y[i - 1]``, along `axis`."""
    axis, dtype = axis_of(axis, terms.ndim), dtypes.widened(terms.dtype)
    state = te.placeholder(terms.shape, dtype, "state")

    def first(*at: te.Expr) -> te.Expr:
        return te.if_then_else(at[axis] < terms.shape[axis], widened(terms(*at)), 0)

    def following(*at: te.Expr) -> te.Expr:
        return widened(terms(*at)) + factors(*at).astype(dtype) * state(*replaced(at, axis, at[axis] - 1))

    start, step = made("first", replaced(terms.shape, axis, 1), first), made("step", terms.shape, following)
    return converted(te.scan(start, step, state, name="recurrence", axis=axis), terms.dtype, "rounded")


def _backward(factors: Methods, terms: Methods, axis: int) -> Methods:
    """``y[i] = terms[i] + factors[i + 1] * y[i + 1]``."""
    shifted = ops.roll(ops.flip(factors, axis), 1, axis)
    return ops.flip(_recurrence(shifted, ops.flip(terms, axis), axis), axis)


@rule(_recurrence)
def _of_recurrence(g: Methods, y: Methods, factors: Methods, terms: Methods, axis: int) -> Gradients:
    carried, widths = _backward(factors, g, axis), [(int(other == axis), 0) for other in range(y.ndim)]
    return lambda: carried * ops.pad(y, widths)[at_axis(axis, slice(-1))], carried


def _steps(g: Methods, axis: Axes, include_initial: bool) -> tuple[Methods, int]:
    axis = axis_of(0 if axis is None else axis, g.ndim)
    return g[at_axis(axis, slice(1, None))] if include_initial else g, axis


@rule(ops.cumulative_sum)
def _cumulative_sum(
    g: Methods, y: Methods, x: Methods, axis: Axes, _: object, *, include_initial: bool
) -> Gradients:
    g, axis = _steps(g, axis, include_initial)
    return ops.flip(ops.cumulative_sum(ops.flip(g, axis), axis), axis)


@rule(ops.cumulative_prod)
def _cumulative_prod(
    g: Methods, y: Methods, x: Methods, axis: Axes, _: object, *, include_initial: bool
) -> Gradients:
    g, axis = _steps(g, axis, include_initial)
    x = ops.reshape(wide(x), g.shape)
    return _products_before(x, axis) * _backward(x, wide(g), axis)
