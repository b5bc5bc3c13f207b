"""Takes a choice between arrays out of a vectorized loop that cannot change it, as in a concatenation."""

from schedules.ir.cost import operation_cost
from schedules.ir.expr import FALSE, TRUE, Call, Const, Expr, walk
from schedules.ir.loops import Block, For, If, Kernel, Statement, Store, replace, transform
from schedules.ir.ranges import Ranges, slack
from schedules.lowering.simplify import simplify_block

_SHORTEST = 32
_MOST_SHARED_COST = 24  # What both sides need is copied, and beside costlier work a branch hardly counts.


def unswitch_loops(kernel: Kernel) -> Kernel:
    return transform(kernel, _unswitched)


def _unswitched(loop: Statement, ranges: Ranges) -> Block | None:
    match loop:
        case For(
            variable, _, stop, (Store(_, _, value),) | (If(_, (Store(_, _, value),), ()),), "vectorized"
        ):
            if isinstance(stop, Const) and stop.value < _SHORTEST:
                return None
        case _:
            return None
    choices = [node for node in walk(value, skip=lambda node: not node.reads) if _is_choice_of_arrays(node)]
    if not choices or variable in (condition := choices[-1].operands[0]).variables:
        return None
    outside = walk(value, skip=lambda node: node is choices[-1] or not node.reads)
    if sum(map(operation_cost, outside)) > _MOST_SHARED_COST:
        return None

    def side(holds: Expr) -> Block:
        known = ranges.assuming(condition if holds is TRUE else ~condition)
        copy = simplify_block(replace((loop,), {condition: holds}), known)
        return tuple(part for statement in copy for part in _unswitched(statement, known) or (statement,))

    return (If(condition, side(TRUE), side(FALSE)),)


def _is_choice_of_arrays(node: Expr) -> bool:
    match node:
        case Call("select", (condition, chosen, otherwise)):
            return slack(condition) is not None and not condition.reads and chosen.reads and otherwise.reads
    return False
