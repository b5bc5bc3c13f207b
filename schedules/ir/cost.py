"""Rough measures of work, for decisions that change speed and never results."""

from collections.abc import Iterable

from schedules.ir import dtypes
from schedules.ir.expr import Call, Expr, evaluate, varies, walk
from schedules.ir.operations import OPERATIONS
from schedules.ir.promotion import convert

NOMINAL_SIZE, MODEST_SIZE = 1024, 128


def cost(roots: Iterable[Expr]) -> int:
    """What it costs to evaluate `roots` once, in additions. Plain index arithmetic counts as free."""
    total = 1
    for node in walk(*roots):
        if isinstance(node, Call):
            own = OPERATIONS[node.op].cost if node.op in OPERATIONS else 1
            total += own if own > 1 or node.dtype != dtypes.INDEX else 0
        else:
            total += 2 * node.reads
    return total


def estimate(size: Expr | int) -> int:
    """A size's value, taking each variable to be large: one kernel is to serve whatever it turns out to be."""
    size = convert(size)
    if varies(size):
        return 16
    return int(evaluate(size, {each: max(NOMINAL_SIZE, each.value or 0) for each in size.variables}))


def low_estimate(size: Expr) -> int:
    """What a size is when a call has little to do, and so time is easily lost: one image, or a short text."""
    if not size.variables or varies(size):
        return estimate(size)
    least = int(evaluate(size, dict.fromkeys(size.variables, 1)))
    return least if least >= MODEST_SIZE // 4 else max(least, 1) * MODEST_SIZE
