"""The second cache: compiled variants of an operator, in which the numbers that have varied are arguments.

Every size, stride and scalar of a call is a slot. The first call compiles with all of them constant. After
that, slots that have differed become symbols, and those that have always been equal share one. A variant
serves any call that agrees with its constants and passes the guards that its definition relied on.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import attrs

from schedules.ir import symbols
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import Var
from topi.operators.arguments import bits_of

_MOST_FAMILIES = 64
_MOST_VARIANTS = 64

Made = TypeVar("Made")


def keep(table: dict[Any, Any], key: Hashable, value: Any, limit: int) -> Any:
    """``table.setdefault``, dropping the oldest entries to stay within `limit`. It needs no lock."""
    if len(table) >= limit:
        for oldest in list(table)[: limit // 4]:
            table.pop(oldest, None)
    return table.setdefault(key, value)


@attrs.frozen(eq=False)
class Variant(Generic[Made]):
    made: Made
    constants: tuple[tuple[int, Hashable], ...]
    variables: tuple[tuple[int, Var], ...] = ()
    guards: Callable[[Mapping[Var, Any]], list[Any]] = attrs.field(factory=lambda: evaluator([]))

    def values_for(self, slots: Sequence[Any], bits: Sequence[Hashable]) -> dict[Var, Any] | None:
        """The value of each variable, if this variant serves a call with these slots."""
        for slot, constant in self.constants:
            if bits[slot] != constant:
                return None
        values: dict[Var, Any] = {}
        for slot, variable in self.variables:
            value = slots[slot].item() if hasattr(slots[slot], "item") else slots[slot]
            if variable in values and values[variable] != value:
                return None
            values[variable] = value
        return values if all(self.guards(values)) else None


class Family(Generic[Made]):
    """The variants of calls that differ only in their slots."""

    def __init__(self) -> None:
        self._variants: dict[Variant[Made], None] = {}
        self._pinned: frozenset[int] = frozenset()
        """Slots whose values the definition needs."""
        self._seen: dict[Hashable, tuple[list[Hashable], list[int]]] = {}
        """For each choice of the pinned values: the first call's slots, and a group for each slot."""

    def find(
        self, slots: Sequence[Any], names: Callable[[], Sequence[str]], make: Callable[[Sequence[Any]], Made]
    ) -> tuple[Made, dict[Var, Any]]:
        """What `make` gives for slots of which some are symbols, and the value of each symbol's variable."""
        bits = [bits_of(each) for each in slots]
        for variant in list(self._variants):
            if (values := variant.values_for(slots, bits)) is not None:
                return variant.made, values
        variant = self._general(slots, bits, names(), make) or Variant(make(slots), tuple(enumerate(bits)))
        keep(self._variants, variant, None, _MOST_VARIANTS)
        values = variant.values_for(slots, bits)
        assert values is not None
        return variant.made, values

    def _general(
        self,
        slots: Sequence[Any],
        bits: list[Hashable],
        names: Sequence[str],
        make: Callable[[Sequence[Any]], Made],
    ) -> Variant[Made] | None:
        while varied := self._varied(slots, bits):
            shared: dict[int, symbols.Symbol] = {}
            for slot, group in varied.items():
                shared.setdefault(group, symbols.symbol(names[slot], slots[slot]))
            standing = [shared[varied[slot]] if slot in varied else each for slot, each in enumerate(slots)]
            variables: tuple[tuple[int, Any], ...] = tuple(
                (slot, standing[slot].as_expr()) for slot in varied
            )
            with symbols.recording() as assumptions:
                try:
                    made = make(standing)
                except Exception:  # With real numbers it either works, or fails in the user's own terms.
                    return None
            pinned = {slot for slot, variable in variables if variable in assumptions.pinned}
            if not pinned:
                constants = tuple(each for each in enumerate(bits) if each[0] not in varied)
                variant = Variant(made, constants, variables, evaluator(list(assumptions.guards)))
                return None if variant.values_for(slots, bits) is None else variant
            self._pinned |= pinned
        return None

    def _varied(self, slots: Sequence[Any], bits: list[Hashable]) -> dict[int, int]:
        """Takes note of a call, and gives the group of each slot that has not always been the same."""
        key = tuple((slot, bits[slot]) for slot in sorted(self._pinned))
        # Only Python's integers can be sizes, so only they gain from sharing a variable.
        alone = [-1 if type(each) is int else slot for slot, each in enumerate(slots)]
        first, groups = keep(self._seen, key, (list(bits), alone), _MOST_VARIANTS)
        numbering: dict[Hashable, int] = {}
        fresh = itertools.count()
        groups[:] = [numbering.setdefault(pair, next(fresh)) for pair in zip(groups, bits, strict=True)]
        changed = {group for group, before, now in zip(groups, first, bits, strict=True) if before != now}
        first[:] = [None if group in changed else each for group, each in zip(groups, first, strict=True)]
        return {slot: group for slot, group in enumerate(groups) if group in changed}


class Histories:
    """An operator's families."""

    def __init__(self) -> None:
        self._families: dict[Hashable, Family[Any]] = {}

    def family(self, key: Hashable) -> Family[Any]:
        found: Family[Any] = self._families.get(key) or keep(self._families, key, Family(), _MOST_FAMILIES)
        return found
