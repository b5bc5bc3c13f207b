"""Evaluates the same few expressions of sizes and scalars over and over, without building any node.

Each new signature of an operator needs several, so they are printed as one straight-line Python function.
Its text holds only numbered names and the spellings below.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from schedules.ir.dtypes import INDEX, REAL
from schedules.ir.expr import Call, Const, Expr, Var, walk
from schedules.ir.operations import constant, folded_value

Evaluator = Callable[[Mapping[Var, Any]], list[Any]]

# Where Python's own operation is the constant folder's, by the type of the last operand.
_ON_NUMBERS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "negative": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "select": "{1} if {0} else {2}",
}
_SPELLINGS = {
    REAL: _ON_NUMBERS,
    INDEX: {
        **_ON_NUMBERS,
        "minimum": "{0} if {0} < {1} else {1}",
        "maximum": "{0} if {0} > {1} else {1}",
        "floor_divide": "{0} // {1} if {1} else 0",
        "remainder": "{0} % {1} if {1} else 0",
    },
    "bool": {"and": "{} and {}", "or": "{} or {}", "not": "not {}"},
}
_SINGLE = struct.Struct("f")


def evaluator(roots: Sequence[Expr]) -> Evaluator:
    """A function from the values of the variables to those of `roots`, which read no tensor."""
    if all(isinstance(root, Const) for root in roots):
        fixed = [root.value for root in roots if isinstance(root, Const)]
        return lambda values: fixed.copy()
    names = {node: f"v{place}" for place, node in enumerate(walk(*roots))}
    known: dict[str, Any] = {}
    lines = ["def run(values):"]
    for node, name in names.items():
        operands = [names[operand] for operand in node.operands]
        if isinstance(node, Const):
            known[name] = node.value
        elif not isinstance(node, Call):
            known[f"key_{name}"] = node
            lines.append(f" {name} = values[key_{name}]")
        elif spelling := _SPELLINGS.get(node.operands[-1].dtype, {}).get(node.op):
            lines.append(f" {name} = {spelling.format(*operands)}")
        else:
            known[f"find_{name}"] = _meaning(node)
            lines.append(f" {name} = find_{name}({', '.join(operands)})")
    lines.append(f" return [{', '.join(names[root] for root in roots)}]")
    exec("\n".join(lines), known)
    run: Evaluator = known.pop("run")
    return run


def _meaning(node: Call) -> Callable[..., Any]:
    if node.op == "cast":
        return _as_float32 if node.dtype == "float32" else lambda value: constant(value, node.dtype).value
    return lambda *values: folded_value(node, values)


def _as_float32(value: Any) -> Any:
    if -(2**53) < value < 2**53:  # No integer is rounded twice here, and no float overflows.
        return _SINGLE.unpack(_SINGLE.pack(value))[0]
    return constant(value, "float32").value
