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
    with_blocks,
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
                    For(variable, ZERO, const(trips // 2), tuple(each for pair in pairs for each in pair))
                )
                result += _trip(body, variable, const(trips - 1)) if trips % 2 else ()
            case _:
                result.append(with_blocks(statement, _interleaved))
    return tuple(result)


def _gains(body: Block) -> bool:
    """Whether it is straight-line code with a maths function of vectors, whose trips are independent."""
    if not all(isinstance(each, Let | Store) for each in body):
        return False
    nodes = list(walk(*expressions(body)))
    written = Counter(each.buffer for each in body if isinstance(each, Store))
    if max(written.values(), default=0) > 1 or any(
        isinstance(each, Load) and each.buffer in written for each in nodes
    ):
        return False
    calls = (each for each in nodes if isinstance(each, Call) and dtypes.lanes(each.dtype) > 1)
    return (
        0
        < sum(each.op in OPERATIONS and OPERATIONS[each.op].cost >= _COSTLY for each in calls)
        <= _MOST_CALLS
    )


def _trip(body: Block, variable: Var, at: Expr) -> Block:
    """`body` for one value of the loop's variable, with variables of its own."""
    declared = [each.variable for each in body if isinstance(each, Let)]
    fresh = {each: Var(each.name, each.dtype) for each in declared}
    values: dict[Expr, Expr] = dict([(variable, at), *fresh.items()])
    return tuple(
        Let(fresh[each.variable], each.value) if isinstance(each, Let) else each
        for each in replace(body, values)
    )
