"""Interval arithmetic on floats, which proves that a masked score adds nothing: ``exp(-inf - top) * v`` is 0."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from schedules.ir import dtypes
from schedules.ir.expr import Axis, Call, Const, Expr, walk
from schedules.ir.operations import OPERATIONS

# On each side of zero these are monotonic in each operand, so a few samples show all that they can give.
_SAMPLED = frozenset("add subtract multiply divide minimum maximum negative abs exp exp2 tanh".split())  # noqa: SIM905


class Interval(NamedTuple):
    """What a value can be, apart from NaN."""

    low: float = -math.inf
    high: float = math.inf
    is_uniform: bool = True
    """Whether it is the same all along the axis in question. Only such a value, or one made from it, may be NaN."""


def interval_of(root: Expr, axis: Axis, given: Callable[[Expr], Interval | None]) -> Interval | None:
    """From what `given` says of some nodes. None if a NaN may arise at some points of `axis` and not at others."""
    found: dict[Expr, Interval] = {}

    def is_settled(node: Expr) -> bool:
        if isinstance(node, Const):
            found[node] = Interval(node.value, node.value)
        elif node not in found and (known := given(node)) is not None:
            found[node] = known
        return node in found

    for node in walk(root, skip=is_settled):
        operands = [found[operand] for operand in node.operands]
        is_uniform = axis not in node.variables or (bool(operands) and all(x.is_uniform for x in operands))
        match node:
            case Call("select"):
                low, high = min(x.low for x in operands[1:]), max(x.high for x in operands[1:])
            case Call(op) if _is_sampled(node):
                results = _results(op, node.dtype, operands)
                if np.isnan(results).any() and not is_uniform:
                    return None
                numbers = results[~np.isnan(results)]
                low, high = (
                    (float(numbers.min()), float(numbers.max())) if numbers.size else (-math.inf, math.inf)
                )
            case _ if is_uniform or not dtypes.is_float(node.dtype):
                low, high = -math.inf, math.inf
            case _:
                return None
        found[node] = Interval(low, high, is_uniform or low == high)
    return found[root]


def _is_sampled(node: Call) -> bool:
    are_floats = all(dtypes.is_float(each.dtype) for each in (node, *node.operands))
    return are_floats and (node.op in _SAMPLED or node.op == "cast")


def _results(op: str, dtype: str, operands: Sequence[Interval]) -> np.typing.NDArray[np.float64]:
    wide: np.dtype[Any] = dtypes.to_numpy(dtypes.widened(dtype))
    most, least = np.finfo(wide).max, np.finfo(wide).smallest_subnormal
    points = np.array([-math.inf, -most, -least, 0, least, most, math.inf], np.float64)
    with np.errstate(all="ignore"):
        samples = np.ix_(*(np.clip(points, x.low, x.high).astype(wide) for x in operands))
        results = (
            samples[0].astype(dtypes.to_numpy(dtype)) if op == "cast" else OPERATIONS[op].meaning(*samples)
        )
        return np.asarray(results, np.float64)
