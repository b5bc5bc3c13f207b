"""Recognises a step that only joins a term to a total, and says how such totals join in any grouping."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from schedules.ir import dtypes
from schedules.ir.expr import TRUE, Call, Expr, varies
from schedules.ir.operations import call, constant
from schedules.te.reduction import max_value, min_value
from schedules.te.totals import compensated_step, renormalised, two_sum

IDENTITIES: dict[str, Callable[[str], Expr]] = {
    "minimum": max_value,
    "maximum": min_value,
    "add": lambda dtype: constant(-0.0, dtype),
    "multiply": lambda dtype: constant(1, dtype),
    "and": lambda dtype: ~constant(0, dtype),
    "or": lambda dtype: constant(0, dtype),
    "xor": lambda dtype: constant(0, dtype),
}
"""Of the operations that give the same result however their terms are grouped, unless they round."""


@attrs.frozen(eq=False)
class Monoid:
    """A way to join totals in any grouping and any order. A total has one part or several."""

    identity: Sequence[Expr]
    """The total of no terms."""
    join: Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]
    """The total of two totals, the earlier first."""
    settled: Callable[[Sequence[Expr]], Sequence[Expr]] = tuple
    """The same total, in the form whose first part is the result."""

    def of(self, *parts: Expr) -> list[Expr]:
        """The total of one term. The parts that are not given are the identity's."""
        return [*parts, *self.identity[len(parts) :]]


def monoid_of(operation: str, dtype: str) -> Monoid:
    """For an operation such as ``add``. A sum of floats is a compensated pair."""
    identity = IDENTITIES[operation](dtype)
    if dtypes.is_float(dtype) and operation == "add":
        return Monoid(
            (identity, constant(0, dtype)),
            lambda a, b: two_sum(a[0], a[1] + b[1], b[0]),
            lambda pair: renormalised(*pair),
        )
    return Monoid((identity,), lambda a, b: (call(operation, dtype, a[0], b[0]),))


def rounds(operation: str, dtype: str) -> bool:
    return dtypes.is_float(dtype) and operation in ("add", "multiply")


class JoinedTerm(NamedTuple):
    operation: str
    term: Expr
    is_compensated: bool = False
    is_long: Expr = TRUE
    """For a compensated total, whether it has terms enough to use the remainder."""


def joined_term(values: Sequence[Expr], old: Sequence[Expr], *, may_round: bool = False) -> JoinedTerm | None:
    """What `values` join to the total that `old` starts with. It is exact or compensated, unless it `may_round`."""
    pair: Sequence[Expr] = values[:2]
    is_long: Expr = TRUE
    match pair:
        case Call("select", (condition, total, _)), Call("select", (same, remainder, _)):
            if same is condition and not varies(condition):
                is_long, pair = condition, (total, remainder)
    if len(pair) == 2 and (found := compensated_step(pair, old[0], old[1])) is not None:
        return JoinedTerm(*found, True, is_long)
    match values[0]:
        case Call(operation, (a, b)) if operation in IDENTITIES and old[0] in {a, b}:
            if may_round or not rounds(operation, old[0].dtype):
                return JoinedTerm(operation, b if a is old[0] else a)
    return None
