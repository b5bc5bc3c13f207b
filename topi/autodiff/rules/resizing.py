"""The rules of `interpolate` and the adaptive average pools, which are linear and treat each axis apart."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import topi
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Size
from topi.autodiff.rules.table import RULES, Gradients, passes_nothing, rule
from topi.methods import Methods
from topi.ops.declaring import internal
from topi.ops.precision import converted, widened
from topi.ops.resampling import Samples, checked_resize, samples_of
from topi.ops.resizing import Taps, weighted
from topi.ops.views import made, replaced


@internal
def _shares(beside: te.Tensor, old: Any, new: Any) -> te.Tensor:
    """For each result of an adaptive pool from the sizes `old` to `new`, one over the size of its window."""

    def length(i: te.Expr, before: Any, after: Any) -> te.Expr:
        return ((i + 1) * before + after - 1) // after - i * before // after

    wide = dtypes.widened(beside.dtype)
    return made("shares", new, lambda *at: te.const(1, wide) / math.prod(map(length, at, old, new)))


RULES[_shares] = passes_nothing


def _adaptive_avg_pool(rank: int, g: Methods, y: Methods, x: Methods, *_: object) -> Methods | None:
    """The windows that hold a place are the window of that place in a pool which goes the other way."""
    old, new = x.shape[-rank:], y.shape[-rank:]
    if not y.size:
        return None
    back = getattr(topi, f"adaptive_avg_pool{rank}d")(g * _shares(g, old, new), old)
    return back / _shares(g, new, old)


for _rank in (1, 2, 3):
    RULES[getattr(topi, f"adaptive_avg_pool{_rank}d")] = functools.partial(_adaptive_avg_pool, _rank)


def _listed(samples: Samples) -> Taps:
    def at(i: te.Expr, tap: te.Expr) -> tuple[te.Expr, Any]:
        (place, weight), *others = samples(i)
        for number, (other, share) in enumerate(others, 1):
            place = te.if_then_else(tap == number, other, place)
            weight = te.if_then_else(tap == number, share, weight)
        return place, weight

    return Taps(len(samples(te.var("place"))), at)


def _handed_back(g: te.Tensor, axis: int, old: Size, taps: Taps) -> te.Tensor:
    """Adds each element of `g` to the samples along `axis` that it was made of."""
    zeros = made("zeros", replaced(g.shape, axis, old), lambda *_: te.const(0, dtypes.widened(g.dtype)))

    def update(*point: te.Expr) -> tuple[Sequence[te.Expr], te.Expr]:
        at = replaced(point, axis + 1)
        place, weight = taps.at(at[axis], point[axis + 1])
        return replaced(at, axis, place), weighted(weight, widened(g(*at)))

    points = replaced(g.shape, axis, g.shape[axis], taps.number)
    return te.scatter(zeros, points, update, te.sum, f"unresized{axis}")


@internal
def _unresized(
    g: te.Tensor, x: te.Tensor, arguments: Sequence[Any], options: dict[str, Any], roi: te.Tensor | None
) -> te.Tensor:
    """The transpose of ``interpolate(x, *arguments, **options, roi=roi)``."""
    if options["coordinates"] is None:
        space = enumerate(samples_of(x, *arguments), 2)
        result, axes = g, {axis: _listed(samples) for axis, (_, samples) in space if samples}
    else:
        options = {**options, "roi": roi}
        resize, wide = checked_resize(x, *arguments, **options), dtypes.widened(g.dtype)
        result = resize.extrapolated(g, 0)
        axes = {stretch.axis: resize.taps(row, wide) for row, stretch in enumerate(resize.stretches)}
    for axis, taps in axes.items():
        result = _handed_back(result, axis, x.shape[axis], taps)
    return converted(result, g.dtype, "unresized")


@rule(topi.interpolate)
def _interpolate(
    g: Methods, y: Methods, x: Methods, *arguments: Any, roi: Any, fill_value: float, **options: Any
) -> Gradients:
    if arguments[2] == "area":
        return _adaptive_avg_pool(x.ndim - 2, g, y, x)
    return {"input": _unresized(g, x, arguments, options, roi)}


@rule(_unresized)
def _of_unresized(
    g: Methods, y: Methods, _: object, x: Methods, arguments: Any, options: dict[str, Any], roi: Any
) -> Gradients:
    keywords = {} if options["coordinates"] is None else {**options, "roi": roi}
    return {"g": topi.interpolate(g, *arguments, **keywords), "x": None}
