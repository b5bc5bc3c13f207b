"""The second cache: compiled variants of an operator, in which the numbers that have varied are arguments.

Every size, stride and scalar of a call is a slot. The first call compiles with all of them constant. After
that, slots that have differed become symbols, and those that have always been equal share one. A variant
serves any call that agrees with its constants and passes the guards that its definition relied on. A number that
the function finds outside becomes a symbol in the same way, and all else that it finds there is guarded.

What fails with symbols but works with numbers is logged at the level INFO, with its traceback.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import MethodType
from typing import Any, Generic, NamedTuple, TypeVar

import attrs
import numpy as np

from genericfunc import scope
from schedules.ir import symbols
from schedules.ir.evaluation import Evaluator, evaluator
from schedules.ir.expr import Var
from targets.cache import keep, turn
from topi.core.code import is_compared_by_value
from topi.dispatch.slots import Slots
from topi.state import tracking
from topi.state.guards import Guard, Reading
from topi.state.tracking import StateHistory, TraceAttempts

_MOST_FAMILIES = 256
_MOST_VARIANTS = 64
_MOST_OUTDATED = 2  # Of those that hold copies of arrays.
# Seconds. The thread whose turn it is runs a user's code, which may be waiting for this one.
_PATIENCE = 60.0
_MOST_ATTEMPTS = 64  # Each settles at least one slot.

Made = TypeVar("Made")


class NothingToGainError(Exception):
    """Raised by what makes a variant, to decline symbols that would save no work."""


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


class Served(NamedTuple, Generic[Made]):
    """A variant for one call."""

    made: Made
    values: dict[Var, Any]
    """Of each of its variables."""
    guard: Guard | None = None
    """Of what it read from outside."""
    reading: Reading = ((), ())


@attrs.frozen(eq=False)
class Variant(Generic[Made]):
    made: Made
    constants: tuple[tuple[int, Hashable], ...]
    variables: tuple[tuple[int, Var], ...] = ()
    guards: Evaluator = attrs.field(factory=lambda: evaluator([]))
    outside: Guard | None = None

    def serve(
        self, slots: Sequence[Any], bits: Sequence[Hashable], objects: Sequence[Any]
    ) -> Served[Made] | None:
        if (values := self.values_for(slots, bits)) is None:
            return None
        if self.outside is None:
            return Served(self.made, values) if all(self.guards(values)) else None
        reading = self.outside.read(objects)
        return reading and self.with_reading(values, self.outside.variables, reading)

    def with_reading(
        self, values: dict[Var, Any], variables: Sequence[Var], reading: Reading
    ) -> Served[Made] | None:
        for variable, value in zip(variables, reading[0], strict=True):
            values[variable] = value.item() if isinstance(value, np.generic) else value
        return Served(self.made, values, self.outside, reading) if all(self.guards(values)) else None

    def values_for(self, slots: Sequence[Any], bits: Sequence[Hashable]) -> dict[Var, Any] | None:
        """The value of each variable, if these slots agree with its constants."""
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
        return values


class Family(Generic[Made]):
    """The variants of calls that differ only in their slots."""

    def __init__(self) -> None:
        self._variants: tuple[Variant[Made], ...] = ()
        self._seen: tuple[Sequence[Hashable], list[int]] | None = None
        """What each slot has always been, or None if it has varied; and which slots have always been equal."""
        self._outside = StateHistory()
        self.mortals: list[weakref.ref[Any]] = []

    def get(
        self,
        slots: Sequence[Any],
        bits: Sequence[Hashable],
        objects: Sequence[Any],
        names: Callable[[], Sequence[str]],
        make: Callable[[Sequence[Any]], Made],
    ) -> Served[Made]:
        """A variant for these slots. If none serves them, one thread at a time calls `make` for a new one."""
        seen = self._variants
        if (served := self._find(slots, bits, objects)) is not None:
            return served
        lock = turn(self)
        is_mine = lock.acquire(timeout=_PATIENCE)
        try:
            served = None if self._variants is seen else self._find(slots, bits, objects)
            return served or self._add(slots, bits, objects, names(), make)
        finally:
            if is_mine:
                lock.release()

    def _find(
        self, slots: Sequence[Any], bits: Sequence[Hashable], objects: Sequence[Any]
    ) -> Served[Made] | None:
        """`objects` are those among the call's arguments."""
        for variant in self._variants:
            if (served := variant.serve(slots, bits, objects)) is not None:
                for function in served.guard.roots if served.guard and tracking.current.get() else ():
                    tracking.follow(function, is_traced=False)
                return served
        return None

    def _add(
        self,
        slots: Sequence[Any],
        bits: Sequence[Hashable],
        objects: Sequence[Any],
        names: Sequence[str],
        make: Callable[[Sequence[Any]], Made],
    ) -> Served[Made]:
        """`make` gets the slots, with symbols for those that have varied."""
        seen = always, groups = self._with_call(slots, bits)
        varied = {slot: group for slot, group in enumerate(groups) if always[slot] is None}
        found = failure = None
        try:
            found = _general(slots, bits, varied, names, make, TraceAttempts(objects, self._outside))
        except NothingToGainError:
            pass
        except Exception as error:  # With real numbers it either works, or fails in the user's own terms.
            failure = error
        variant, served = found or _exact(slots, bits, make, TraceAttempts(objects, self._outside))
        if failure is not None:
            import logging  # Importing topi does without it.

            message = "With symbols for %s it failed, so each of their values is compiled."
            logging.getLogger(__name__).info(message, [names[slot] for slot in varied], exc_info=failure)
        # Only now, since a wrong call says nothing about what varies.
        kept = _worth_keeping(self._variants, objects)
        self._seen, self._variants = seen, (*kept[1 - _MOST_VARIANTS :], variant)
        return served

    def _with_call(self, slots: Sequence[Any], bits: Sequence[Hashable]) -> tuple[list[Hashable], list[int]]:
        # Only Python's integers can be sizes, so only they gain from sharing a variable.
        alone = [-1 if type(number) is int else slot for slot, number in enumerate(slots)]
        always, groups = self._seen or (bits, alone)
        first_of: dict[Hashable, int] = {}
        return (
            [before if before == now else None for before, now in zip(always, bits, strict=True)],
            [first_of.setdefault(pair, slot) for slot, pair in enumerate(zip(groups, bits, strict=True))],
        )


def _worth_keeping(variants: Sequence[Variant[Made]], objects: Sequence[Any]) -> list[Variant[Made]]:
    alive = [variant for variant in variants if not (variant.outside and variant.outside.is_dead)]
    outdated = [x for x in alive if x.outside and x.outside.has_copies and not x.outside.read(objects)]
    return [variant for variant in alive if variant not in outdated[:-_MOST_OUTDATED]]


def _exact(
    slots: Sequence[Any],
    bits: Sequence[Hashable],
    make: Callable[[Sequence[Any]], Made],
    outside: TraceAttempts,
) -> tuple[Variant[Made], Served[Made]]:
    while True:
        with outside.watching(None) as watch:
            made = make(slots)
        if watch.is_complete:
            variant = Variant(made, tuple(enumerate(bits)), outside=watch.guard)
            return variant, Served(made, {}, watch.guard, watch.reading)


def _general(
    slots: Sequence[Any],
    bits: Sequence[Hashable],
    varied: dict[int, int],
    names: Sequence[str],
    make: Callable[[Sequence[Any]], Made],
    outside: TraceAttempts,
) -> tuple[Variant[Made], Served[Made]] | None:
    """A variant with symbols for as many of the slots as can be. Each leads to the first of those equal to it."""
    for _ in range(_MOST_ATTEMPTS):
        if not varied and not outside.may_vary:
            break
        shared = {
            first: symbols.symbol(names[first], slots[first]) for first in dict.fromkeys(varied.values())
        }
        variables: dict[int, Any] = {first: symbol.as_expr() for first, symbol in shared.items()}
        standing = [shared[varied[slot]] if slot in varied else number for slot, number in enumerate(slots)]
        with symbols.recording(variables.values()) as assumptions, outside.watching(assumptions) as watch:
            made = make(standing)
        if watch.is_complete and not assumptions.settled:
            variant = Variant(
                made,
                tuple(pair for pair in enumerate(bits) if pair[0] not in varied),
                tuple((slot, variables[first]) for slot, first in varied.items()),
                evaluator(list(assumptions.guards)),
                watch.guard,
            )
            values = variant.values_for(slots, bits)
            served = None if values is None else variant.with_reading(values, watch.variables, watch.reading)
            return served and (variant, served)
        firsts = {variable: first for first, variable in variables.items()}
        now = {
            slot: assumptions.settled.get(variables[first], variables[first])
            for slot, first in varied.items()
        }
        varied = {slot: firsts[variable] for slot, variable in now.items() if variable in firsts}
    return None


class SpecializationCache:
    """The variants of one operator, or of one function under `jit`."""

    def __init__(self) -> None:
        self._families: dict[Hashable, Family[Any]] = {}

    def get(self, key: Hashable, slots: Slots, make: Callable[[Sequence[Any]], Made]) -> Served[Made]:
        """As `Family.get`. `key` holds all else that `make` depends on, beside the call's arguments."""
        objects = slots.arguments.objects
        family: Family[Made] = self._family((key, slots.arguments.form, slots.kinds), objects)
        return family.get(slots.values, slots.bits, objects, slots.names, make)

    def _family(self, key: Hashable, objects: Sequence[object]) -> Family[Any]:
        """It is dropped when one of the `objects` that the key identifies dies."""
        if (found := self._families.get(key)) is not None:
            return found
        family: Family[Any] = keep(self._families, key, Family(), _MOST_FAMILIES)
        cache = weakref.ref(self)

        def forget(_: object) -> None:
            if (own := cache()) is not None:
                own._families.pop(key, None)

        for argument in objects:
            owner = argument.__self__ if type(argument) is MethodType else argument
            if type(owner).__weakrefoffset__ and not is_compared_by_value(owner):
                family.mortals.append(weakref.ref(owner, forget))
        return family
