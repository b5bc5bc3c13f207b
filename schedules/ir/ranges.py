"""What is known about indices at one place in the loops, and proofs from it.

A proof eliminates the innermost atom of a polynomial by one of its bounds, and repeats. Failing to prove
something means nothing, and is always safe.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from schedules.ir import dtypes
from schedules.ir.dtypes import INDEX
from schedules.ir.expr import Call, Const, Expr, Var
from schedules.ir.operations import EXACT, call, conjuncts
from schedules.ir.polynomial import Polynomial, order

Interval: TypeAlias = tuple[float, float]
"""Both ends are included. They are integers or infinite."""
Term: TypeAlias = Polynomial | Expr | int

_EVERYTHING: Interval = (-math.inf, math.inf)
_STEPS = 200  # The most eliminations that one proof may try.
_WITNESSES = 12
_LONGEST_CHAIN = 60  # The most of them that may rest on one another: each is a level of recursion.
_DEEPEST = 40  # Deeper atoms are taken as unknown, which bounds the recursion here.
# ``not`` of a bool is not that of an integer, and the other two can give huge numbers.
_MEANINGS = {name: meaning for name, meaning in EXACT.items() if name not in ("not", "pow", "left_shift")}
_MEANINGS["select"] = lambda holds, a, b: a if holds else b


def slack(condition: Expr) -> Polynomial | None:
    """For an ordering of two indices, the polynomial that is not negative exactly when it holds."""
    match condition:
        case Call("less" | "less_equal" as op, (a, b)) if a.dtype == INDEX:
            return Polynomial.of(b) - a - int(op == "less")
    return None


class Witness:
    """A sample point of some loops. A claim that is false there needs no search for a proof.

    It is the same in every process. Number 0 stands at the start of every loop, 1 at the end, and others anywhere.
    """

    def __init__(self, number: int, values: dict[Expr, int | None] | None = None) -> None:
        self._number, self._values = number, {} if values is None else values

    def within(self, variable: Var, low: Polynomial, high: Polynomial) -> Witness | None:
        first, last = self.value(low), self.value(high)
        if first is None or last is None or last < first:
            return None
        chance = self._chance(variable)
        choices = (first, last, first + chance % (last - first + 1))
        known = {node: value for node, value in self._values.items() if variable not in node.variables}
        known[variable] = choices[self._number if self._number < 2 else chance % 7 % 3]
        return Witness(self._number, known)

    def assuming(self, conditions: Iterable[Expr]) -> Witness | None:
        return self if all(self._of(condition) == 1 for condition in conditions) else None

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


class Ranges:
    """What is known about indices at one place in the loops. `within` and `assuming` give new ones."""

    def __init__(self) -> None:
        self.simplified: dict[Expr, Expr] = {}
        """Internal: what `Simplifier` has made of expressions here."""
        self.divisions: dict[tuple[Polynomial, Polynomial], tuple[Polynomial, Polynomial]] = {}
        """Internal: the quotients and remainders that it has found here."""
        self._levels: dict[Var, int] = {}
        self._facts: dict[Expr, tuple[Polynomial, ...]] = {}  # None is negative; keyed by innermost atom.
        self._conditions: frozenset[Expr] = frozenset()
        self._intervals: dict[Expr, Interval] = {}
        self._proofs: dict[Polynomial, bool] = {}
        self._find_witnesses: Callable[[], Iterable[Witness | None]] = lambda: map(Witness, range(_WITNESSES))

    @functools.lru_cache(maxsize=256)  # noqa: B019  Each pass descends through the same loops, and so shares proofs.
    def within(self, variable: Var, start: Term, stop: Term) -> Ranges:
        """Inside ``for variable in range(start, stop)``."""
        inner = self._copy()
        inner._levels = {**self._levels, variable: len(self._levels) + 1}
        low, high = Polynomial.of(start), Polynomial.of(stop) - 1
        for fact in (high - low, -low + variable, high - variable):
            inner._learn(fact)
        for factor in self._factors_of(high - low + 1):  # A loop that runs has no empty axis in it.
            inner._learn(Polynomial.of(factor) - 1)
        inner._find_witnesses = lambda: (witness.within(variable, low, high) for witness in self._witnesses)
        return inner

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def assuming(self, *conditions: Expr) -> Ranges:
        """Where all of `conditions` hold too."""
        inner = self._copy()
        inner._find_witnesses = lambda: (witness.assuming(conditions) for witness in self._witnesses)
        for condition in (part for whole in conditions for part in conjuncts(whole)):
            inner._conditions |= {condition}
            match condition:
                case Call("equal" | "not_equal" as op, (a, b)) if a.dtype == INDEX:
                    difference = Polynomial.of(a) - b
                    for side in (difference, -difference):
                        if op == "equal":
                            inner._learn(side)
                        elif inner.is_nonnegative(side):
                            inner._learn(side - 1)
                case _ if (fact := slack(condition)) is not None:
                    inner._learn(fact)
        return inner

    def is_nonnegative(self, value: Term) -> bool:
        """Whether `value` is proved to be at least 0. False means only that no proof was found."""
        return self._prove(Polynomial.of(value), [_STEPS])

    def decide(self, condition: Expr) -> bool | None:
        """Whether a condition always holds, never holds, or (None) is not known to do either."""
        if isinstance(condition, Const):
            return bool(condition.value)
        if condition in self._conditions:
            return True
        if (room := slack(condition)) is not None:
            return True if self.is_nonnegative(room) else False if self.is_nonnegative(-room - 1) else None
        match condition:
            case Call("equal" | "not_equal" as op, (a, b)) if a.dtype == INDEX:
                difference = Polynomial.of(a) - b
                if self.is_nonnegative(difference - 1) or self.is_nonnegative(-difference - 1):
                    return op == "not_equal"
                if self.is_nonnegative(difference) and self.is_nonnegative(-difference):
                    return op == "equal"
        return None

    def interval(self, value: Term) -> Interval:
        """Constant bounds on `value`, both included. Either may be infinite."""
        low: float = 0
        high: float = 0
        for monomial, coefficient in Polynomial.of(value):
            term: Interval = (coefficient, coefficient)
            for atom in monomial:
                term = _product(term, self._atom_interval(atom))
            low, high = low + term[0], high + term[1]
        return low, high

    @functools.cached_property
    def _witnesses(self) -> list[Witness]:
        """Points at which all that is known holds."""
        return list(filter(None, self._find_witnesses()))

    def _copy(self) -> Ranges:
        other = Ranges()
        other._levels, other._facts, other._conditions = self._levels, dict(self._facts), self._conditions
        return other

    def _innermost(self, total: Polynomial) -> Expr:
        atoms = total.atoms
        return atoms[0] if len(atoms) == 1 else max(atoms, key=self._rank)

    def _rank(self, atom: Expr) -> tuple[int, int, tuple[object, ...]]:
        level = max((self._levels.get(variable, 0) for variable in atom.variables), default=0)
        return level, atom.depth, order(atom)

    def _factors_of(self, length: Polynomial) -> list[Expr]:
        """Sizes without which there would be no blocks, if `length` is ``ceil(a * b * ... / block)``."""
        match length.expr() if len(length.terms) == 1 else None:
            case Call("floor_divide", (total, Const(block))) if block > 0:
                product = Polynomial.of(total) - (block - 1)
                if len(product.terms) == 1:
                    factors = [atom for atom in product.atoms if self.is_nonnegative(Polynomial.of(atom))]
                    return list(map(_unclamped, factors))
        return []

    def _learn(self, fact: Polynomial) -> None:
        if fact.constant is not None:
            return
        if (content := fact.content()) > 1:
            fact = Polynomial((monomial, coefficient // content) for monomial, coefficient in fact)
        atom = self._innermost(fact)
        if fact not in self._facts.get(atom, ()):
            self._facts[atom] = (*self._facts.get(atom, ()), fact)
            self._intervals, self._proofs = {}, {}

    def _atom_interval(self, atom: Expr) -> Interval:
        if atom in self._intervals:
            return self._intervals[atom]
        self._intervals[atom] = _EVERYTHING  # Facts may bound two atoms by each other.
        low, high = self._own_interval(atom) if atom.depth <= _DEEPEST else _EVERYTHING
        for fact in self._facts.get(atom, ()):
            factor, rest = fact.around(atom)
            if (scale := factor.constant) and (most := self.interval(rest)[1]) != math.inf:
                if scale > 0:
                    low = max(low, -(most // scale))
                else:
                    high = min(high, most // -scale)
        self._intervals[atom] = low, high
        return low, high

    def _own_interval(self, node: Expr) -> Interval:
        """From the form of an atom, or of an integer computed from data."""
        if isinstance(node, Const):
            return node.value, node.value
        whole = _EVERYTHING if node.dtype == INDEX else dtypes.limits(node.dtype)
        if not isinstance(node, Call) or any(dtypes.is_float(operand.dtype) for operand in node.operands):
            return whole
        values = node.operands[1:] if node.op == "select" else node.operands
        if node.dtype == "bool" or len(values) > 2:
            return whole
        spans = [
            self.interval(value) if value.dtype == INDEX else self._atom_interval(value) for value in values
        ]
        (a, b), (c, d) = spans[0], spans[-1]
        found = whole
        match node.op:
            case "cast" if a >= -(2**63) and b < 2**63:
                found = a, b
            case "minimum":
                found = min(a, c), min(b, d)
            case "maximum":
                found = max(a, c), max(b, d)
            case "select":
                found = min(a, c), max(b, d)
            case "abs" if node.dtype == INDEX:
                found = max(a, -b, 0), max(-a, b)
            case "remainder" | "modulo" if c >= 0 and (a >= 0 or node.op == "remainder"):
                found = 0, max(min(d - 1, b if a >= 0 else math.inf), 0)
            case "floor_divide" | "quotient" if c > 0 and (a >= 0 or node.op == "floor_divide"):
                found = _quotient(a, d if a >= 0 else c), _quotient(b, c if b >= 0 else d)
            case "and" if max(a, c) >= 0:
                found = 0, min(b if a >= 0 else math.inf, d if c >= 0 else math.inf)
        return found if whole[0] <= found[0] and found[1] <= whole[1] else whole

    def _prove(self, goal: Polynomial, steps: list[int], chain: int = 0) -> bool:
        if (value := goal.constant) is not None:
            return value >= 0
        if goal not in self._proofs:
            low, high = self.interval(goal)
            if low >= 0 or high < 0:
                return low >= 0
            if any((witness.value(goal) or 0) < 0 for witness in self._witnesses):
                self._proofs[goal] = False
                return False
            if steps[0] <= 0 or chain >= _LONGEST_CHAIN:
                return False
            steps[0] -= 1
            self._proofs[goal] = False
            self._proofs[goal] = any(
                all(ranges._prove(subgoal, steps, chain + 1) for ranges, subgoal in cases)
                for cases in self._sufficient(goal, lambda other: self._prove(other, steps, chain + 1))
            )
        return self._proofs[goal]

    def _sufficient(
        self, goal: Polynomial, holds: Callable[[Polynomial], bool]
    ) -> Iterator[Iterable[tuple[Ranges, Polynomial]]]:
        """Sets of simpler goals, any one of which implies `goal`."""
        atom = self._innermost(goal)
        factor, rest = goal.around(atom)
        sign = 1 if holds(factor) else -1 if holds(-factor) else 0
        for fact in self._facts.get(atom, ()):
            scale = fact.around(atom)[0].constant
            if scale is None:
                yield [(self, goal - fact)]
            elif scale * sign > 0:
                yield [(self, goal * abs(scale) + (abs(scale) - 1) - fact * factor * sign)]
        if atom.depth > _DEEPEST:
            return
        match atom:
            case Call("minimum" | "maximum" as op, operands):
                cases = [(self, factor * operand + rest) for operand in operands]
                either = sign == (1 if op == "maximum" else -1)
                yield from ([case] for case in cases) if either else [cases]
            case Call("abs", (value,)) if sign < 0:
                yield [(self, rest + factor * value), (self, rest - factor * value)]
            case Call("abs", (value,)) if sign > 0:
                yield from ([(self, rest + factor * side * value)] for side in (1, -1))
            case Call("select", (condition, chosen, otherwise)):
                sides = ((condition, chosen), (call("not", "bool", condition), otherwise))
                yield ((self.assuming(side), factor * value + rest) for side, value in sides)
            case Call("floor_divide", (x, d)) if sign and holds(Polynomial.of(d) - 1):
                multiple = Polynomial.of(x) - d + 1 if sign > 0 else Polynomial.of(x)  # Bounds d * atom.
                yield [(self, factor * multiple + rest * d + d - 1)]
            case Call("remainder", (_, d)) if sign < 0 and holds(Polynomial.of(d) - 1):
                yield [(self, factor * (Polynomial.of(d) - 1) + rest)]
        if sign and math.isfinite(end := self.interval(atom)[sign < 0]):
            yield [(self, factor * int(end) + rest)]


def _unclamped(length: Expr) -> Expr:
    match length:
        case Call("maximum", (size, Const(0))):
            return size
    return length


def _product(first: Interval, second: Interval) -> Interval:
    if first[0] == first[1] != 0:  # Nearly always.
        a, b = first[0] * second[0], first[0] * second[1]
        return (a, b) if a <= b else (b, a)
    ends = [a * b if a and b else 0 for a in first for b in second]
    return min(ends), max(ends)


def _quotient(dividend: float, divisor: float) -> float:
    if math.isinf(dividend):
        return dividend
    return -(dividend < 0) if math.isinf(divisor) else dividend // divisor
