"""Evaluates the same few expressions of sizes and scalars over and over, without building any node."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from schedules.ir.dtypes import INDEX
from schedules.ir.expr import Call, Const, Expr, Var, walk
from schedules.ir.operations import call

# Shortcuts past the constant folder, for what every new signature needs.
_ON_INDICES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": min,
    "maximum": max,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "floor_divide": lambda a, b: a // b if b else 0,
}


def evaluator(roots: Sequence[Expr]) -> Callable[[Mapping[Var, Any]], list[Any]]:
    """A function from the values of the variables to those of `roots`, which read no tensor."""
    nodes = list(walk(*roots))
    places = {node: place for place, node in enumerate(nodes)}
    constants = [node.value if isinstance(node, Const) else None for node in nodes]
    variables = [(places[node], node) for node in nodes if isinstance(node, Var)]
    steps = [
        (places[node], _meaning(node), [places[each] for each in node.operands])
        for node in nodes
        if isinstance(node, Call)
    ]
    wanted = [places[root] for root in roots]

    def run(values: Mapping[Var, Any]) -> list[Any]:
        found = constants.copy()
        for place, variable in variables:
            found[place] = values[variable]
        for place, function, operands in steps:
            found[place] = function(*[found[each] for each in operands])
        return [found[place] for place in wanted]

    return run


def _meaning(node: Call) -> Callable[..., Any]:
    if node.op in _ON_INDICES and node.operands[-1].dtype == INDEX:
        return _ON_INDICES[node.op]
    types = [each.dtype for each in node.operands]
    return lambda *values: call(node.op, node.dtype, *map(Const, values, types)).value  # type: ignore[attr-defined]
