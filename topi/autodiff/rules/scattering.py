"""The rule of `scatter`."""

import math
from typing import Any

import topi
from topi.autodiff.rules.arranging import numbered
from topi.autodiff.rules.precision import wide
from topi.autodiff.rules.table import Gradients, rule
from topi.methods import Methods


@rule(topi.scatter)
def _scatter(
    g: Methods, y: Methods, x: Methods, indices: Any, values: Any, axis: Any, *, reduce: str | None
) -> Gradients:
    def fetched(array: Any) -> Methods:
        return topi.take_along_axis(array, indices, axis)

    def joined(array: Any, parts: Any, how: str) -> Methods:
        return topi.scatter(array, indices, parts, axis, reduce=how)

    if reduce == "sum":
        return {"x": g, "values": lambda: fetched(g)}
    if reduce is None:
        turns = numbered(g, fetched(g).shape)
        last = joined(topi.full_like(g, -1, "int64"), turns, "max")
        return {
            "x": lambda: topi.where(topi.less(last, 0), g, 0),
            "values": lambda: topi.where(topi.equal(fetched(last), turns), fetched(g), 0),
        }
    values, g = topi.full_like(fetched(g), values), wide(g)
    if reduce == "prod":
        own = numbered(g, x.shape)
        places, factors = topi.concat([own, fetched(own)], None), topi.concat([wide(x), wide(values)], None)
        parts = topi.take(g, places) * _other_factors(factors, places, x.size)
        return {
            "x": lambda: topi.reshape(parts[: x.size], x.shape),
            "values": lambda: topi.reshape(parts[x.size :], values.shape),
        }
    stays, wins = (topi.logical_or(a == b, topi.isnan(a)) for a, b in ((x, y), (values, fetched(y))))
    share = g / topi.astype(
        joined(topi.astype(stays, "int32"), topi.astype(wins, "int32"), "sum"), g.dtype.name
    )
    return {"x": lambda: topi.where(stays, share, 0), "values": lambda: topi.where(wins, fetched(share), 0)}


def _other_factors(factors: Methods, places: Methods, count: Any) -> Methods:
    """For each factor, the product of the others in its place. Each of the `count` places has one at least.

    The whole product over a factor fails if that is zero or infinite, or makes it overflow. So the two that lie
    furthest from 1 are kept out of it, and multiplied in. With a third zero, the result and its slope are 0 anyway.
    """
    turns = numbered(factors, factors.shape)

    def gathered(parts: Any, start: Any, how: str) -> Methods:
        starts = topi.full_like(parts[:count], start)
        return topi.take(topi.scatter(starts, places, parts, reduce=how), places)

    def furthest(distances: Any) -> Methods:
        is_furthest = topi.equal(distances, gathered(distances, -1, "max"))
        return gathered(topi.where(is_furthest, turns, 0), 0, "max")

    distances = topi.where(topi.isnan(factors), math.inf, abs(topi.log(abs(factors))))
    first = furthest(distances)
    is_first = topi.equal(turns, first)
    second = furthest(topi.where(is_first, -1, distances))
    is_second = topi.equal(turns, second)
    others = topi.where(topi.logical_or(is_first, is_second), 1, factors)
    rest = gathered(others, 1, "prod") / topi.where(topi.isinf(distances), 1, others)
    apart = topi.where(is_first, 1, topi.take(factors, first))
    return apart * (
        rest * topi.where(topi.logical_or(is_second, first == second), 1, topi.take(factors, second))
    )
