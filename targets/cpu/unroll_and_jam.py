"""Takes the vectors of a costly loop in pairs (unroll and jam), so that one's long chain of steps hides the other's."""

from collections import Counter

import attrs

from schedules import dtypes, loops
from schedules.loops import ZERO, Call, Const, Expr, Load, Var
from schedules.te import const

_COSTLY = 20  # The least that a maths function costs.
_MOST_CALLS = 2  # With more, a trip has chains enough of its own.


def interleave_vectors(kernel: loops.Kernel) -> loops.Kernel:
    return attrs.evolve(kernel, body=_interleaved(kernel.body))


def _interleaved(block: loops.Block) -> loops.Block:
    result: list[loops.Statement] = []
    for statement in block:
        match statement:
            case loops.For(variable, start, Const(trips), body, "serial") if (
                start is ZERO and trips >= 4 and _gains(body)
            ):
                even, odd = (_trip(body, variable, at) for at in (variable * 2, variable * 2 + 1))
                both = tuple(copy for pair in zip(even, odd, strict=True) for copy in pair)
                result.append(loops.For(variable, ZERO, const(trips // 2), both))
                result += _trip(body, variable, const(trips - 1)) if trips % 2 else ()
            case _:
                result.append(statement.with_blocks(_interleaved))
    return tuple(result)


def _gains(body: loops.Block) -> bool:
    """Whether it is straight-line code with a maths function of vectors, whose trips are independent."""
    if not all(isinstance(statement, loops.Let | loops.Store) for statement in body):
        return False
    nodes = list(loops.walk(*loops.expressions(body)))
    written = Counter(statement.buffer for statement in body if isinstance(statement, loops.Store))
    read = {node.buffer for node in nodes if isinstance(node, Load)}
    if max(written.values(), default=0) > 1 or not read.isdisjoint(written):
        return False
    ops = (node.op for node in nodes if isinstance(node, Call) and dtypes.lanes(node.dtype) > 1)
    costly = sum(op in loops.OPERATIONS and loops.OPERATIONS[op].cost >= _COSTLY for op in ops)
    return 0 < costly <= _MOST_CALLS


def _trip(body: loops.Block, variable: Var, at: Expr) -> loops.Block:
    """`body` for one value of the loop's variable, with variables of its own."""
    declared = [statement.variable for statement in body if isinstance(statement, loops.Let)]
    fresh = {old: Var(old.name, old.dtype) for old in declared}
    values: dict[Expr, Expr] = dict([(variable, at), *fresh.items()])
    return tuple(
        loops.Let(fresh[statement.variable], statement.value)
        if isinstance(statement, loops.Let)
        else statement
        for statement in loops.replace(body, values)
    )
