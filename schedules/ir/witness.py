"""A sample point of some loops. A claim that is false there needs no search for a proof."""

from __future__ import annotations

import zlib

from schedules.ir.dtypes import INDEX
from schedules.ir.expr import Call, Const, Expr, Var
from schedules.ir.operations import EXACT
from schedules.ir.polynomial import Polynomial

_DEEPEST = 40
# ``not`` of a bool is not that of an integer, and the other two can give huge numbers.
_MEANINGS = {name: meaning for name, meaning in EXACT.items() if name not in ("not", "pow", "left_shift")}
_MEANINGS["select"] = lambda holds, a, b: a if holds else b


class Witness:
    """The same in every process. Number 0 stands at the start of every loop, 1 at the end, others anywhere."""

    def __init__(self, number: int, values: dict[Expr, int | None] | None = None) -> None:
        self._number, self._values = number, {} if values is None else values

    def within(self, variable: Var, low: Polynomial, high: Polynomial) -> Witness | None:
        first, last = self.value(low), self.value(high)
        if first is None or last is None or last < first:
            return None
        chance = self._chance(variable)
        ends = (first, last, first + chance % (last - first + 1))
        known = {node: value for node, value in self._values.items() if variable not in node.variables}
        return Witness(
            self._number, {**known, variable: ends[self._number if self._number < 2 else chance % 7 % 3]}
        )

    def value(self, total: Polynomial) -> int | None:
        """None if it depends on data."""
        result = 0
        for monomial, coefficient in total.terms.items():
            for atom in monomial:
                if (factor := self._of(atom)) is None:
                    return None
                coefficient *= factor
            result += coefficient
        return result

    def _chance(self, variable: Var) -> int:
        return zlib.crc32(f"{self._number}{variable.name}".encode(errors="replace")) >> 4

    def _of(self, node: Expr) -> int | None:
        if node in self._values:
            return self._values[node]
        value: int | None = None
        if node.dtype in (INDEX, "bool") and not node.reads and node.depth <= _DEEPEST:
            if isinstance(node, Const):
                value = node.value
            elif isinstance(node, Var):
                value = 300 + self._chance(node) % 2000 if node.value is None else int(node.value)
            elif isinstance(node, Call) and node.op in _MEANINGS:
                operands = [self._of(operand) for operand in node.operands]
                value = None if None in operands else int(_MEANINGS[node.op](*operands))
        self._values[node] = value
        return value
