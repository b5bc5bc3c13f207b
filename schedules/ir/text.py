"""Spells expressions as Python would, for messages and for printed loops."""

import operator
from collections.abc import Callable
from typing import Protocol

import numpy as np

from schedules.ir import dtypes
from schedules.ir.expr import TRUE, Call, Const, Expr, Read, Reduce, Var, walk
from schedules.ir.operations import OPERATIONS

_LEVELS = ("< <= == !=", "|", "^", "&", "<< >>", "+ -", "* / // %")
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_PREFIX, _ATOM = len(_LEVELS), len(_LEVELS) + 1
_LONGEST = 2000  # Shared operands are spelled at each use, which could otherwise take exponential room.


class Named(Protocol):
    """A variable, a tensor or a buffer."""

    @property
    def name(self) -> str: ...


def show(root: Expr, name_of: Callable[[Named], str] = operator.attrgetter("name")) -> str:
    """`name_of` names variables, tensors and buffers."""
    done: dict[Expr, tuple[str, int]] = {}

    def operand(node: Expr, level: int = 0) -> str:
        text, own = done[node]
        return f"({text})" if own < level else text

    for node in walk(root):
        level = _ATOM
        listed = ", ".join(operand(part) for part in node.operands)
        match node:
            case Const(value):
                text = str(np.float32(value) if node.dtype == "float32" else value)
            case Var():
                text = name_of(node)
            case Read(tensor):
                text = f"{name_of(tensor)}[{listed}]"
            case Reduce():
                parts = [*map(operand, node.sources), f"axis=[{', '.join(map(name_of, node.axes))}]"]
                where = "" if node.where is TRUE else f", where={operand(node.where)}"
                text = f"{node.combiner.name}({', '.join(parts)}{where})"
            case Call("cast", (value,)):
                weak = dtypes.is_weak(node.dtype)
                text, level = done[value] if weak else (f"{node.dtype}({listed})", _ATOM)
            case Call("reinterpret"):
                text = f"reinterpret({node.dtype}, {listed})"
            case Call(op, (value,)) if op in OPERATIONS and OPERATIONS[op].symbol:
                text, level = OPERATIONS[op].symbol + operand(value, _PREFIX), _PREFIX
            case Call(op, (a, b)) if op in OPERATIONS and (symbol := OPERATIONS[op].symbol):
                level = _PRECEDENCE[symbol]
                text = f"{operand(a, max(level, 1))} {symbol} {operand(b, level + 1)}"
            case Call(op):
                text = f"{'if_then_else' if op == 'select' else op}({listed})"
            case _:
                text = node.spell(name_of, [operand(part) for part in node.operands])  # type: ignore[attr-defined]
        done[node] = (text if len(text) <= _LONGEST else f"{text[:_LONGEST]}...", level)
    return done[root][0]
