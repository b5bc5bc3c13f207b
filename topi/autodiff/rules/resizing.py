"""The rules of `interpolate` and the adaptive average pools, which are linear and treat each axis apart."""

import functools
import math
from typing import Any

import topi
from schedules import te
from schedules.ir import dtypes
from topi.autodiff.rules.table import RULES, passes_nothing, rule
from topi.ops.declaring import internal
from topi.ops.precision import converted, widened
from topi.ops.resampling import Samples, resizing, weighted
from topi.ops.views import made, replaced


@internal
def _shares(beside: Any, old: Any, new: Any) -> te.Tensor:
    """For each result of an adaptive pool from the sizes `old` to `new`, one over the size of its window."""

    def length(i: Any, before: Any, after: Any) -> Any:
        return ((i + 1) * before + after - 1) // after - i * before // after

    wide = dtypes.widened(beside.dtype)
    return made("shares", new, lambda *at: te.const(1, wide) / math.prod(map(length, at, old, new)))


RULES[_shares] = passes_nothing


def _adaptive_avg_pool(rank: int, g: Any, y: Any, x: Any, *_: Any) -> Any:
    """The windows that hold a place are the window of that place in a pool which goes the other way."""
    old, new = x.shape[-rank:], y.shape[-rank:]
    if not y.size:
        return None
    back = getattr(topi, f"adaptive_avg_pool{rank}d")(g * _shares(g, old, new), old)
    return back / _shares(g, new, old)


for _rank in (1, 2, 3):
    RULES[getattr(topi, f"adaptive_avg_pool{_rank}d")] = functools.partial(_adaptive_avg_pool, _rank)


def _handed_back(g: te.Tensor, axis: int, old: Any, samples: Samples) -> te.Tensor:
    """Adds each element of `g` to the samples along `axis` that it was made of."""
    zeros = made("zeros", replaced(g.shape, axis, old), lambda *_: te.const(0, dtypes.widened(g.dtype)))
    count = len(samples(te.var("place")))

    def update(*point: Any) -> Any:
        at, tap = (*point[: axis + 1], *point[axis + 2 :]), point[axis + 1]
        (place, weight), *others = samples(at[axis])
        for number, (other, share) in enumerate(others, 1):
            place = te.if_then_else(tap == number, other, place)
            weight = te.if_then_else(tap == number, share, weight)
        return replaced(at, axis, place), weighted(weight, widened(g(*at)))

    return te.scatter(
        zeros, replaced(g.shape, axis, g.shape[axis], count), update, te.sum, f"unresized{axis}"
    )


@internal
def _unresized(g: Any, x: Any, options: Any) -> te.Tensor:
    """The transpose of ``interpolate(x, *options)``."""
    result = g
    for axis, (_, samples) in enumerate(resizing(x, *options), 2):
        result = result if samples is None else _handed_back(result, axis, x.shape[axis], samples)
    return converted(result, g.dtype, "unresized")


@rule(topi.interpolate)
def _interpolate(g: Any, y: Any, x: Any, size: Any, factors: Any, mode: str, *others: Any) -> Any:
    if mode == "area":
        return _adaptive_avg_pool(x.ndim - 2, g, y, x)
    return _unresized(g, x, (size, factors, mode, *others))


@rule(_unresized)
def _of_unresized(g: Any, y: Any, _: Any, x: Any, options: Any) -> Any:
    return topi.interpolate(g, *options), None
