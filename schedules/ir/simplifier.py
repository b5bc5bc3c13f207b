"""Brings index arithmetic to its normal form, and drops what the known ranges decide.

Arithmetic on data is left as written: reordering it would change rounding and overflow.
"""

import itertools
import math
from collections.abc import Iterable

from schedules.ir.dtypes import INDEX
from schedules.ir.expr import Call, Const, Expr, rewrite
from schedules.ir.operations import call
from schedules.ir.polynomial import Polynomial
from schedules.ir.ranges import Ranges


class Simplifier:
    """Simplifies expressions that stand in one place, sharing the work among them."""

    def __init__(self, ranges: Ranges | None = None) -> None:
        self.ranges = ranges or Ranges()

    def __call__(self, root: Expr) -> Expr:
        return rewrite(root, self._simplify, self.ranges.simplified)

    def _simplify(self, node: Expr) -> Expr:
        if not isinstance(node, Call):
            return node
        if node.dtype == "bool":
            match node:
                case Call("less", (Call("floor_divide", (x, d)), bound)) if bound.dtype == INDEX:
                    if self.ranges.decide(node) is None and self.ranges.is_nonnegative(Polynomial.of(d) - 1):
                        limit = Polynomial.of(bound) * d  # Linear, so that it can be solved.
                        node = node if self._is_huge(limit) else call("less", "bool", x, limit.expr())
            verdict = self.ranges.decide(node)
            return node if verdict is None else Const(verdict, "bool")
        if node.dtype != INDEX:
            return node
        nonnegative = self.ranges.is_nonnegative
        match node:
            case Call("add" | "subtract" | "multiply" | "negative"):
                return self._rejoin(Polynomial.of(node)).expr()
            case Call("floor_divide" | "remainder" | "trunc_divide" | "fmod" as op, (a, b)):
                dividend, divisor = Polynomial.of(a), Polynomial.of(b)
                is_floored = op in ("floor_divide", "remainder")
                if nonnegative(divisor - 1) and (is_floored or nonnegative(dividend)):
                    return self._divide(dividend, divisor)[op in ("remainder", "fmod")].expr()
            case Call("minimum" | "maximum" as op, (a, b)):
                for less, greater in ((a, b), (b, a)):
                    if nonnegative(Polynomial.of(greater) - less):
                        return less if op == "minimum" else greater
            case Call("abs", (value,)):
                for side in (Polynomial.of(value), -Polynomial.of(value)):
                    if nonnegative(side):
                        return side.expr()
        return node

    def _is_huge(self, product: Polynomial) -> bool:
        """Whether one that we made may overflow, where what was written does not."""
        numbers = (*product.terms.values(), *self.ranges.interval(product))
        return any(2**62 <= abs(number) < math.inf for number in numbers)

    def _divide(self, dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """The quotient and the remainder, for a positive divisor."""
        known, key = self.ranges.divisions, (dividend, divisor)
        return known.get(key) or known.setdefault(key, self._divide_afresh(dividend, divisor))

    def _divide_afresh(self, dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        nonnegative, dividend = self.ranges.is_nonnegative, self._merge_digits(dividend)
        whole, rest = dividend.divided(divisor)
        symbolic = [atom for atom in rest.atoms if _is_remainder(atom) and atom.operands[1].variables]
        # An earlier division may have taken the slowest digit out of a fused index, which this brings back. The
        # other remainders stay if they can, since they show their ranges.
        for atoms in (symbolic, None) if symbolic else ():
            more, less = self._without_remainders(rest, atoms).divided(divisor)
            if _divisions(less) < _divisions(rest):
                quotient, remainder = self._divide(less, divisor)
                return whole + more + quotient, remainder
        if not nonnegative(rest) and nonnegative(dividend):
            whole, rest = Polynomial(), dividend  # C divides faster what is not negative.
        if nonnegative(rest) and nonnegative(divisor - rest - 1):
            return whole, rest
        if (size := divisor.constant) is not None:
            low, high = self.ranges.interval(rest)
            if math.isfinite(low) and math.isfinite(high) and low // size == high // size:
                return whole + int(low // size), rest - int(low // size) * size
            # (4 * a + b) // 8 is a // 2 when 0 <= b < 4.
            for common in sorted({math.gcd(coefficient, size) for _, coefficient in rest} - {1, size})[::-1]:
                coarse, fine = rest.divided(Polynomial.of(common))
                if nonnegative(fine) and nonnegative(-fine + (common - 1)):
                    quotient, remainder = self._divide(coarse, Polynomial.of(size // common))
                    return whole + quotient, remainder * common + fine
        top, bottom = rest.expr(), divisor.expr()
        remainder = Polynomial.of(call("remainder", INDEX, top, bottom))
        match top:
            case Call("remainder", (inner, Const(span))) if size and span > 0 and span % size == 0:
                remainder = self._divide(Polynomial.of(inner), divisor)[1]
            case Call("floor_divide", (inner, by)) if nonnegative(Polynomial.of(by) - 1):
                # As that quotient is spelled when it is asked for at once, or the two would not cancel.
                if not self._is_huge(divisor * by):
                    return whole + self._divide(Polynomial.of(inner), divisor * by)[0], remainder
        return whole + call("floor_divide", INDEX, top, bottom), remainder

    def _merge_digits(self, total: Polynomial) -> Polynomial:
        """``x // d % m * d + x % d`` is ``x % (d * m)``, and ``x // (d * m) * m + x % (d * m) // d`` is ``x // d``."""
        for atom in total.atoms if len(total.terms) > 1 else ():
            match atom:
                case Call("floor_divide", (Call("remainder", (x, Const(span))), Const(d))) if (
                    span > 0 < d and span % d == 0
                ):
                    fine, coarse = (self._divide(Polynomial.of(x), Polynomial.of(by))[0] for by in (d, span))
                    scale, rest = total.around(atom)
                    merged = scale * (fine - coarse * (span // d)) + rest
                    cancels = not set(coarse.atoms).isdisjoint(rest.atoms)
                    if cancels and _divisions(merged) < _divisions(total):
                        return self._merge_digits(merged)
        digits = [
            (atom, base.value)
            for atom in filter(_is_remainder, total.atoms)
            if isinstance(base := atom.operands[1], Const) and base.value > 0
        ]
        for (low, d), (high, m) in itertools.permutations(digits, 2):
            scale, rest = total.around(low)
            if scale.constant is None or total.around(high)[0].constant != scale.constant * d:
                continue
            whole = Polynomial.of(low.operands[0])
            if self._divide(self._divide(whole, Polynomial.of(d))[0], Polynomial.of(m))[1].expr() is high:
                both = self._divide(whole, Polynomial.of(d * m))[1]
                return self._merge_digits(rest.around(high)[1] + both * scale)
        return total

    def _rejoin(self, total: Polynomial) -> Polynomial:
        """Undoes a fusion of axes that a flat index does not need: ``x // d * d + x % d`` is `x`."""
        if len(total.terms) < 2:
            return total
        for atom in filter(_is_remainder, total.atoms):
            joined = self._without_remainders(total, [atom])
            # Trading a digit for a quotient that overlaps the next digit would only hide the range of the sum.
            before, after = set(total.atoms), set(joined.atoms)
            is_trade = len(after - before) == len(before - after) == 1
            hides_range = is_trade and _divisions(Polynomial.of(atom.operands[0]))
            if _divisions(joined) < _divisions(total) and not hides_range:
                return self._rejoin(joined)
        return total

    def _without_remainders(self, total: Polynomial, atoms: Iterable[Expr] | None = None) -> Polynomial:
        """With ``x - x // d * d`` for each ``x % d`` among its `atoms`."""
        for atom in filter(_is_remainder, total.atoms if atoms is None else atoms):
            x, d = map(Polynomial.of, atom.operands)
            if self.ranges.is_nonnegative(d - 1):
                factor, rest = total.around(atom)
                total = factor * (x - self._divide(x, d)[0] * d) + rest
        return total


def _is_remainder(atom: Expr) -> bool:
    return isinstance(atom, Call) and atom.op == "remainder"


def _divisions(total: Polynomial) -> int:
    """How much division there is in `total`, counting nested ones for more."""
    calls = [atom for atom in total.atoms if isinstance(atom, Call)]
    return sum([atom.depth for atom in calls if atom.op in ("floor_divide", "remainder")])
