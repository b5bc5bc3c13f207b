"""Skips a maths function in one side of a choice, in the vectors in which no lane takes that side."""

import attrs

from schedules import dtypes, loops
from schedules.loops import Call, Expr, constant
from targets.cpu.unroll_and_jam import is_costly


def skip_unused_functions(kernel: loops.Kernel) -> loops.Kernel:
    """Values must have their names by now, so that what still stands in a side is needed by nothing else."""
    done: dict[Expr, Expr] = {}

    def changed(statement: loops.Statement) -> loops.Statement:
        statement = statement.with_expressions(lambda root: loops.rewrite(root, _lazily, done))
        return statement.with_blocks(lambda block: tuple(map(changed, block)))

    return attrs.evolve(kernel, body=tuple(map(changed, kernel.body)))


def _lazily(node: Expr) -> Expr:
    match node:
        case Call("select", (mask, chosen, otherwise)) if dtypes.lanes(mask.dtype) > 1:
            sides = _if_any(mask, chosen), _if_any(Call("not", mask.dtype, (mask,)), otherwise)
            return Call("select", node.dtype, (mask, *sides))
    return node


def _if_any(mask: Expr, side: Expr) -> Expr:
    if not any(map(is_costly, loops.walk(side))) or any(map(is_costly, loops.walk(mask))):
        return side
    unused = Call("splat", side.dtype, (constant(0, dtypes.lane(side.dtype)),))
    return Call("select", side.dtype, (Call("any", "bool", (mask,)), side, unused))
