"""Gives a name to each value that is used more than once, so that printed code computes and spells it once."""

from collections import Counter

import attrs

from schedules.ir.dtypes import INDEX
from schedules.ir.expr import Call, Const, Expr, Var, rebuilt, walk
from schedules.ir.loops import Address, Block, Buffer, Evaluate, For, Kernel, Let, Load, Statement

_DEEPEST = 10  # A deeper expression is named in parts, for readers and for compilers that recurse.


def name_values(kernel: Kernel) -> Kernel:
    """Common subexpression elimination: a `Let` for each value that is used twice or is nested too deep."""
    return attrs.evolve(kernel, body=_name(kernel.body, {}, kernel.written))


def _name(block: Block, outer: dict[Expr, Expr], written: set[Buffer]) -> Block:
    names = dict(outer)
    roots = [root for statement in block for root in statement.expressions]
    uses = Counter(roots)
    changing: set[Expr] = set()  # Values that a store may change are shared within one statement only.
    for node in walk(*roots, skip=names.__contains__):
        uses.update(node.operands)
        if (isinstance(node, Load) and node.buffer in written) or not changing.isdisjoint(node.operands):
            changing.add(node)

    result: list[Statement] = []
    for statement in block:
        own = statement.expressions
        own_uses = Counter(own)
        own_uses.update(operand for node in walk(*own) if node in changing for operand in node.operands)
        bounds = set(own[:2]) if isinstance(statement, For) else set()
        done = dict(names)
        for node in walk(*own, skip=names.__contains__):
            value = done[node] = rebuilt(node, done)
            is_shared = (own_uses if node in changing else uses)[node] > 1 and not _is_cheap(value)
            # No variable has the type of an address, or of a call that gives nothing.
            if isinstance(node, Address) or (isinstance(statement, Evaluate) and node is statement.value):
                continue
            if is_shared or value.depth > _DEEPEST or (node in bounds and value.depth > 2):
                done[node] = variable = Var(_label(node), node.dtype)
                result.append(Let(variable, value))
                if node not in changing:
                    names[node] = variable
        renamed = statement.with_expressions(done.__getitem__)
        if isinstance(statement, Let):  # The copies of a peeled loop's body give one variable several values.
            for node in [node for node in names if statement.variable in node.variables]:
                del names[node]
        result.append(renamed.with_blocks(lambda inner: _name(inner, names, written)))
    return tuple(result)


def _is_cheap(value: Expr) -> bool:
    """Whether a name would hide more than it saves."""
    match value:
        case Const() | Var() | Address() | Call("splat", (Const() | Var(),)) | Call("iota"):
            return True
        case Call("add" | "subtract" | "multiply" | "negative") if value.dtype == INDEX:
            return all(map(_is_cheap, value.operands))
    return False


def _label(node: Expr) -> str:
    return f"{node.buffer.name}.value" if isinstance(node, Load) else "at" if node.dtype == INDEX else "t"
