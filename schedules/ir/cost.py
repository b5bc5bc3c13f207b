"""The table of costs, and estimates of sizes, for decisions that change speed and never results.

Work is counted in additions, with each operation's weight from `OPERATIONS`. The rates are those of a typical core.
"""

from collections.abc import Iterable

from schedules.ir import dtypes
from schedules.ir.expr import Call, Expr, evaluate, varies, walk
from schedules.ir.operations import OPERATIONS
from schedules.ir.promotion import convert

NOMINAL_SIZE, MODEST_SIZE, UNKNOWN_TRIPS = 1024, 128, 16
ADDITIONS_A_CYCLE, BYTES_A_CYCLE, CACHED_BYTES_A_CYCLE = 2, 4, 16
TYPICAL_LANES = 6  # Fewer than there are, since memory keeps vectors waiting.
LOAD_COST, LAUNCH_COST = 2, 20_000
_STORED_BYTES = 2 * 4  # A float is written and fetched again.
STORE_COST = _STORED_BYTES // BYTES_A_CYCLE * ADDITIONS_A_CYCLE * TYPICAL_LANES


def operation_cost(node: Expr) -> int:
    """What one node costs without its operands. Plain index arithmetic counts as free."""
    if not isinstance(node, Call):
        return LOAD_COST * node.reads
    own = OPERATIONS[node.op].cost if node.op in OPERATIONS else 1
    return own if own > 1 or node.dtype != dtypes.INDEX else 0


def cost(roots: Iterable[Expr]) -> int:
    """What it costs to evaluate `roots` once, in additions."""
    return 1 + sum(map(operation_cost, walk(*roots)))


def arithmetic_cycles(additions: float, lanes: int) -> float:
    """How long one core takes for so much work, in vectors of this many lanes."""
    return additions / (ADDITIONS_A_CYCLE * lanes)


def estimate(size: Expr | int) -> int:
    """A size's value, taking each variable to be large: one kernel is to serve whatever it turns out to be."""
    size = convert(size)
    if varies(size):
        return UNKNOWN_TRIPS
    return int(evaluate(size, {var: max(NOMINAL_SIZE, var.value or 0) for var in size.variables}))


def modest_estimate(size: Expr) -> int:
    """What a size is for one short text: one of its variables is taken to be modest, and the others to be 1."""
    if not size.variables or varies(size):
        return estimate(size)
    return max(int(evaluate(size, dict.fromkeys(size.variables, 1))), 1) * MODEST_SIZE


def low_estimate(size: Expr) -> int:
    """What a size is when a call has little to do, and so time is easily lost: one image, or a short text."""
    if not size.variables or varies(size):
        return estimate(size)
    least = int(evaluate(size, dict.fromkeys(size.variables, 1)))
    return least if least >= MODEST_SIZE // 4 else max(least, 1) * MODEST_SIZE
