"""The second cache: compiled variants of an operator, in which the numbers that have varied are arguments.

Every size, stride and scalar of a call is a slot. The first call compiles with all of them constant. After
that, slots that have differed become symbols, and those that have always been equal share one. A variant
serves any call that agrees with its constants and passes the guards that its definition relied on.

What fails with symbols but works with numbers is logged at the level INFO, with its traceback.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import attrs
import numpy as np

from genericfunc import scope
from schedules.ir import symbols
from schedules.ir.evaluation import Evaluator, evaluator
from schedules.ir.expr import Var

_MOST_FAMILIES = 256
_MOST_VARIANTS = 64
_MOST_ATTEMPTS = 64  # Each settles at least one slot.

Made = TypeVar("Made")


class NothingToGainError(Exception):
    """Raised by what makes a variant, to decline symbols that would save no work."""


def keep(table: dict[Any, Any], key: Hashable, value: Any, limit: int) -> Any:
    """``table.setdefault``, dropping the oldest entries to stay within `limit`. It needs no lock."""
    if len(table) >= limit:
        for oldest in list(table)[: limit // 4]:
            table.pop(oldest, None)
    return table.setdefault(key, value)


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    """Calls inside share no cached choice, and no history of sizes, with those outside."""
    # Both go by the scoped overrides, so one of nothing is enough.
    override = object(), ()
    scope.enter_override(override)
    try:
        yield
    finally:
        scope.leave_override(override)


@attrs.frozen(eq=False)
class Variant(Generic[Made]):
    made: Made
    constants: tuple[tuple[int, Hashable], ...]
    variables: tuple[tuple[int, Var], ...] = ()
    guards: Evaluator = attrs.field(factory=lambda: evaluator([]))

    def values_for(self, slots: Sequence[Any], bits: Sequence[Hashable]) -> dict[Var, Any] | None:
        """The value of each variable, if this variant serves a call with these slots."""
        for slot, constant in self.constants:
            if bits[slot] != constant:
                return None
        values: dict[Var, Any] = {}
        for slot, variable in self.variables:
            value = slots[slot]
            if type(value) is not int:
                values[variable] = value.item() if isinstance(value, np.generic) else value
            elif values.setdefault(variable, value) != value:
                return None
        return values if all(self.guards(values)) else None


class Family(Generic[Made]):
    """The variants of calls that differ only in their slots. Threads may race: at worst one compiles again."""

    def __init__(self) -> None:
        self._variants: tuple[Variant[Made], ...] = ()
        self._seen: tuple[Sequence[Hashable], list[int]] | None = None
        """What each slot has always been, or None if it has varied; and which slots have always been equal."""

    def find(self, slots: Sequence[Any], bits: Sequence[Hashable]) -> tuple[Made, dict[Var, Any]] | None:
        """What serves these slots, and the value of each of its variables."""
        for variant in self._variants:
            if (values := variant.values_for(slots, bits)) is not None:
                return variant.made, values
        return None

    def add(
        self,
        slots: Sequence[Any],
        bits: Sequence[Hashable],
        names: Sequence[str],
        make: Callable[[Sequence[Any]], Made],
    ) -> tuple[Made, dict[Var, Any]]:
        """As `find`, with what `make` gives for these slots, of which some are symbols."""
        seen = always, groups = self._with_call(slots, bits)
        varied = {slot: group for slot, group in enumerate(groups) if always[slot] is None}
        variant = failure = None
        try:
            variant = _general(slots, bits, varied, names, make)
        except NothingToGainError:
            pass
        except Exception as error:  # With real numbers it either works, or fails in the user's own terms.
            failure = error
        variant = variant or Variant(make(slots), tuple(enumerate(bits)))
        if failure is not None:
            import logging  # Importing topi does without it.

            message = "With symbols for %s it failed, so each of their values is compiled."
            logging.getLogger(__name__).info(message, [names[slot] for slot in varied], exc_info=failure)
        # Only now, since a wrong call says nothing about what varies.
        self._seen, self._variants = seen, (*self._variants[1 - _MOST_VARIANTS :], variant)
        values = variant.values_for(slots, bits)
        assert values is not None
        return variant.made, values

    def _with_call(self, slots: Sequence[Any], bits: Sequence[Hashable]) -> tuple[list[Hashable], list[int]]:
        # Only Python's integers can be sizes, so only they gain from sharing a variable.
        alone = [-1 if type(each) is int else slot for slot, each in enumerate(slots)]
        always, groups = self._seen or (bits, alone)
        first_of: dict[Hashable, int] = {}
        return (
            [before if before == now else None for before, now in zip(always, bits, strict=True)],
            [first_of.setdefault(pair, slot) for slot, pair in enumerate(zip(groups, bits, strict=True))],
        )


def _general(
    slots: Sequence[Any],
    bits: Sequence[Hashable],
    varied: dict[int, int],
    names: Sequence[str],
    make: Callable[[Sequence[Any]], Made],
) -> Variant[Made] | None:
    """A variant with symbols for as many of the slots as can be. Each leads to the first of those equal to it."""
    for _ in range(_MOST_ATTEMPTS):
        if not varied:
            break
        shared = {
            first: symbols.symbol(names[first], slots[first]) for first in dict.fromkeys(varied.values())
        }
        variables: dict[int, Any] = {first: symbol.as_expr() for first, symbol in shared.items()}
        standing = [shared[varied[slot]] if slot in varied else each for slot, each in enumerate(slots)]
        with symbols.recording(variables.values()) as assumptions:
            made = make(standing)
        if not assumptions.settled:
            variant = Variant(
                made,
                tuple(each for each in enumerate(bits) if each[0] not in varied),
                tuple((slot, variables[first]) for slot, first in varied.items()),
                evaluator(list(assumptions.guards)),
            )
            return None if variant.values_for(slots, bits) is None else variant
        firsts = {variable: first for first, variable in variables.items()}
        now = {
            slot: assumptions.settled.get(variables[first], variables[first])
            for slot, first in varied.items()
        }
        varied = {slot: firsts[variable] for slot, variable in now.items() if variable in firsts}
    return None


class Histories:
    """An operator's families."""

    def __init__(self) -> None:
        self._families: dict[Hashable, Family[Any]] = {}

    def family(self, key: Hashable) -> Family[Any]:
        found: Family[Any] = self._families.get(key) or keep(self._families, key, Family(), _MOST_FAMILIES)
        return found
