"""The normal form that shapes and indices share: sums of products of atoms, with integer coefficients.

An atom is any index expression but a constant, a sum or a product.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from schedules.ir.dtypes import INDEX
from schedules.ir.expr import ZERO, Call, Const, Expr, Read, Var, variables_in, walk
from schedules.ir.operations import call

Monomial: TypeAlias = tuple[Expr, ...]
Key: TypeAlias = tuple["int | float | str | Key", ...]
_RING = ("add", "subtract", "multiply", "negative")
_DEEPEST = 30
_MOST_TERMS = 256  # A product that would expand past this stays an atom.


@functools.lru_cache(maxsize=4096)
def order(node: Expr, levels: int = 6) -> Key:
    """A sort key that does not depend on addresses, so that every process generates the same source."""
    match node:
        case Var():
            return (0, node.serial)
        case Const(value):
            return (1, value)
        case Call(op):
            label = op
        case Read(tensor):
            label = f"Tensor {tensor.name}"
        case _:
            label = type(node).__name__
    return (2, label, *(order(operand, levels - 1) for operand in node.operands if levels))


class Polynomial:
    """An index in normal form, made by `of`. It has ``+``, ``-`` and ``*``, and iterates over its terms."""

    __slots__ = ("_expr", "_hash", "terms")

    def __init__(self, terms: Iterable[tuple[Monomial, int]] = ()) -> None:
        self.terms: dict[Monomial, int] = {}
        """The coefficient of each product of atoms."""
        self._hash: int | None = None
        self._expr: Expr | None = None
        for monomial, coefficient in terms:
            if total := self.terms.pop(monomial, 0) + coefficient:
                self.terms[monomial] = total

    @staticmethod
    def of(value: Polynomial | Expr | int) -> Polynomial:
        """The normal form of an index expression or an integer."""
        if type(value) is Polynomial:
            return value
        if isinstance(value, Expr):
            return Polynomial._of_node(value)
        if type(value) is not int and hasattr(
            value, "as_expr"
        ):  # A size that varies between calls, and passes for an int.
            return Polynomial.of(value.as_expr())
        return Polynomial([((), value)])  # type: ignore[list-item]

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def _of_node(value: Expr) -> Polynomial:
        if not _is_ring(value):
            return Polynomial([((), value.value) if isinstance(value, Const) else ((value,), 1)])
        done: dict[Expr, Polynomial] = {}
        # Shallow operands are left to recursion, which finds most of them in the cache.
        for node in walk(value, skip=lambda node: not _is_ring(node)) if value.depth > _DEEPEST else [value]:
            assert isinstance(node, Call)
            a, *rest = [done[part] if part in done else Polynomial._of_node(part) for part in node.operands]
            if node.op == "multiply":
                fits = len(a.terms) * len(rest[0].terms) <= _MOST_TERMS and a.degree + rest[0].degree <= 16
                done[node] = a * rest[0] if fits else Polynomial([((node,), 1)])
            else:
                done[node] = -a if node.op == "negative" else a + rest[0] if node.op == "add" else a - rest[0]
        return done[value]

    def __add__(self, other: Polynomial | Expr | int) -> Polynomial:
        return self._plus(other, 1)

    def __neg__(self) -> Polynomial:
        return self * -1

    def __sub__(self, other: Polynomial | Expr | int) -> Polynomial:
        return self._plus(other, -1)

    def _plus(self, other: Polynomial | Expr | int, sign: int) -> Polynomial:
        result = Polynomial()
        terms = result.terms = self.terms.copy()
        added = [((), other)] if type(other) is int else Polynomial.of(other).terms.items()
        for monomial, coefficient in added:
            if total := terms.pop(monomial, 0) + sign * coefficient:
                terms[monomial] = total
        return result

    def __mul__(self, other: Polynomial | Expr | int) -> Polynomial:
        if type(other) is int:
            return Polynomial([(monomial, coefficient * other) for monomial, coefficient in self])
        return Polynomial(
            (tuple(sorted(left + right, key=order)) if left and right else left + right, a * b)
            for right, b in Polynomial.of(other)
            for left, a in self
        )

    def __iter__(self) -> Iterator[tuple[Monomial, int]]:
        return iter(self.terms.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __repr__(self) -> str:
        return repr(self.expr())

    @property
    def constant(self) -> int | None:
        """Its value, if it has no atoms."""
        return None if any(self.terms) else self.terms.get((), 0)

    @property
    def degree(self) -> int:
        """Internal: the most atoms in one term."""
        return max(map(len, self.terms), default=0)

    @property
    def atoms(self) -> list[Expr]:
        """Internal: the distinct atoms of its terms."""
        return list(dict.fromkeys(itertools.chain(*self.terms)))

    @property
    def variables(self) -> frozenset[Var]:
        """The variables in its atoms."""
        return variables_in(*self.atoms)

    def around(self, atom: Expr) -> tuple[Polynomial, Polynomial]:
        """Internal: `factor` and `rest` such that this is ``factor * atom + rest``, with no `atom` in `rest`."""
        return self._divided_by_term((atom,), 1)

    def linear_in(self, variable: Var) -> tuple[Polynomial, Polynomial] | None:
        """`factor` and `rest` such that this is ``factor * variable + rest``; None if it is not linear."""
        factor, rest = self.around(variable)
        return None if variable in factor.variables or variable in rest.variables else (factor, rest)

    def divided(self, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """`quotient` and `rest` such that this is ``quotient * divisor + rest``, taking only whole terms."""
        return (
            self._divided_by_term(*next(iter(divisor))) if len(divisor.terms) == 1 else (Polynomial(), self)
        )

    def _divided_by_term(self, atoms: Monomial, scale: int) -> tuple[Polynomial, Polynomial]:
        quotient, rest = [], []
        for monomial, coefficient in self:
            remaining = None if coefficient % scale else _without(monomial, atoms)
            if remaining is None:
                rest.append((monomial, coefficient))
            else:
                quotient.append((remaining, coefficient // scale))
        return Polynomial(quotient), Polynomial(rest)

    def content(self) -> int:
        """Internal: the greatest common divisor of the coefficients, the constant term left out."""
        return math.gcd(*(coefficient for monomial, coefficient in self if monomial))

    def expr(self) -> Expr:
        """The canonical expression: large steps first, then what is subtracted, then the constant."""

        def place(term: tuple[Monomial, int]) -> Key:
            monomial, coefficient = term
            return (coefficient < 0, not monomial, -len(monomial), -abs(coefficient), *map(order, monomial))

        if self._expr is not None:
            return self._expr
        total: Expr = ZERO
        for monomial, coefficient in sorted(self, key=place):
            if total is ZERO and not monomial:
                total = Const(coefficient, INDEX)
                continue
            is_bare = monomial and abs(coefficient) == 1
            term, *factors = monomial if is_bare else (*monomial, Const(abs(coefficient), INDEX))
            for factor in factors:
                term = call("multiply", INDEX, term, factor)
            if coefficient > 0:
                total = call("add", INDEX, total, term)
            elif total is ZERO:
                total = call("negative", INDEX, term)
            else:
                total = call("subtract", INDEX, total, term)
        self._expr = total
        return total


def _is_ring(node: Expr) -> bool:
    return isinstance(node, Call) and node.dtype == INDEX and node.op in _RING


def _without(monomial: Monomial, atoms: Monomial) -> Monomial | None:
    if not atoms:
        return monomial
    if len(monomial) == 1 == len(atoms):
        return () if monomial[0] is atoms[0] else None
    for atom in atoms:
        position = next((place for place, factor in enumerate(monomial) if factor is atom), None)
        if position is None:
            return None
        monomial = monomial[:position] + monomial[position + 1 :]
    return monomial
