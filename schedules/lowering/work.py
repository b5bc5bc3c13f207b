"""About how many cycles loops take, so that little work stays on one thread."""

from collections.abc import Set

from schedules.ir.cost import ADDITIONS_A_CYCLE, TYPICAL_LANES, UNKNOWN_TRIPS, cost
from schedules.ir.expr import ZERO, Call, Expr, Var
from schedules.ir.loops import Block, For


def cycles(block: Block, sizes: Set[Var]) -> Expr:
    """An expression of `sizes` alone, which the kernel evaluates when it runs."""
    return _additions(block, sizes, TYPICAL_LANES) // (ADDITIONS_A_CYCLE * TYPICAL_LANES) + 1


def most_trips(stop: Expr, sizes: Set[Var]) -> Expr | None:
    """A bound on `stop` in terms of `sizes`, if its form shows one."""
    if not stop.reads and stop.variables <= sizes:
        return stop
    if isinstance(stop, Call) and stop.op == "minimum":
        return next((bound for side in stop.operands if (bound := most_trips(side, sizes)) is not None), None)
    return None


def _additions(block: Block, sizes: Set[Var], weight: int) -> Expr:
    total: Expr = ZERO
    for statement in block:
        if isinstance(statement, For):
            trips = most_trips(statement.stop, sizes)
            inner = _additions(statement.body, sizes, 1 if statement.kind == "vectorized" else weight)
            total = total + inner * (UNKNOWN_TRIPS if trips is None else trips)
        elif blocks := statement.blocks:
            total = total + _additions(blocks[0], sizes, weight)
        elif roots := statement.expressions:
            total = total + weight * cost(roots[-2:])
    return total
