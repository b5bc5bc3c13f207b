"""Takes the vectors of a costly loop in pairs (unroll and jam), so that one's long chain of steps hides the other's."""

from collections import Counter

import attrs

from schedules import dtypes
from schedules.loops import (
    OPERATIONS,
    ZERO,
    Block,
    Call,
    Const,
    Expr,
    For,
    Kernel,
    Let,
    Load,
    Statement,
    Store,
    Var,
    expressions,
    replace,
    walk,
)
from schedules.te import const

_COSTLY = 20  # The least that a maths function costs.
_MOST_CALLS = 2  # With more, a trip has chains enough of its own.


def interleave_vectors(kernel: Kernel) -> Kernel:
    return attrs.evolve(kernel, body=_interleaved(kernel.body))


def _interleaved(block: Block) -> Block:
    result: list[Statement] = []
    for statement in block:
        match statement:
            case For(variable, start, Const(trips), body, "serial") if (
                start is ZERO and trips >= 4 and _gains(body)
            ):
                pairs = zip(
                    _trip(body, variable, variable * 2), _trip(body, variable, variable * 2 + 1), strict=True
                )
                result.append(
                    For(variable, ZERO, const(trips // 2), tuple(copy for pair in pairs for copy in pair))
                )
                result += _trip(body, variable, const(trips - 1)) if trips % 2 else ()
            case _:
                result.append(statement.with_blocks(_interleaved))
    return tuple(result)


def _gains(body: Block) -> bool:
    """Whether it is straight-line code with a maths function of vectors, whose trips are independent."""
    if not all(isinstance(statement, Let | Store) for statement in body):
        return False
    nodes = list(walk(*expressions(body)))
    written = Counter(statement.buffer for statement in body if isinstance(statement, Store))
    if max(written.values(), default=0) > 1 or any(
        isinstance(node, Load) and node.buffer in written for node in nodes
    ):
        return False
    calls = (node for node in nodes if isinstance(node, Call) and dtypes.lanes(node.dtype) > 1)
    return (
        0
        < sum(call.op in OPERATIONS and OPERATIONS[call.op].cost >= _COSTLY for call in calls)
        <= _MOST_CALLS
    )


def _trip(body: Block, variable: Var, at: Expr) -> Block:
    """`body` for one value of the loop's variable, with variables of its own."""
    declared = [statement.variable for statement in body if isinstance(statement, Let)]
    fresh = {old: Var(old.name, old.dtype) for old in declared}
    values: dict[Expr, Expr] = dict([(variable, at), *fresh.items()])
    return tuple(
        Let(fresh[statement.variable], statement.value) if isinstance(statement, Let) else statement
        for statement in replace(body, values)
    )
