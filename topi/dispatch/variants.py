"""The second cache: compiled variants of an operator, in which the numbers that have varied are arguments.

Every size, stride and scalar of a call is a slot. The first call compiles with all of them constant. After
that, slots that have differed become symbols, and those that have always been equal share one. A variant
serves any call that agrees with its constants and passes the guards that its definition relied on. A number that
the function finds outside becomes a symbol in the same way, and all else that it finds there is guarded.

What fails with symbols but works with numbers is logged at the level INFO, with its traceback.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import attrs
import numpy as np

from genericfunc import scope
from schedules.ir import symbols
from schedules.ir.evaluation import Evaluator, evaluator
from schedules.ir.expr import Var
from schedules.te.tensor import Size
from targets.cache import keep, turn
from targets.runtime.device import Spec
from targets.runtime.native import Varying
from topi.core.arguments import LARGEST_SLOT, Arguments, bits_of
from topi.core.calling import name_of
from topi.core.code import is_compared_by_value
from topi.state import tracking
from topi.state.guards import Guard, Reading
from topi.state.tracking import StateHistory, StateTracker, TraceAttempts

_MOST_FAMILIES = 256
_MOST_VARIANTS = 64
_MOST_OUTDATED = 2  # Of those that hold copies of arrays.
# Seconds. The thread whose turn it is runs a user's code, which may be waiting for this one.
_PATIENCE = 60.0
_MOST_ATTEMPTS = 64  # Each settles at least one slot.

Made = TypeVar("Made")
Make: TypeAlias = Callable[[Sequence[Any]], Made]
"""Makes a variant from the values of the slots, with symbols for those that have varied."""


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


class Slots:
    """The sizes, strides and scalars of a call."""

    def __init__(self, signature: inspect.Signature, arguments: Arguments, inputs: Sequence[Spec]) -> None:
        self._signature, self.arguments = signature, arguments
        sizes: list[int] = []
        strides, kinds = [], []
        for shape, dtype, steps in inputs:
            # A stride of 0 or 1 changes the kind of code, so it is no slot.
            units = None if steps is None else tuple([step if 0 <= step <= 1 else None for step in steps])
            if steps is not None:
                strides += [step for step in steps if not 0 <= step <= 1]
            sizes += shape
            kinds.append((len(shape), dtype, units))
        self.kinds = tuple(kinds)
        """For each array: its rank, its dtype, and its strides with None for each that is a slot."""
        self.values = [*sizes, *strides, *arguments.numbers]
        self.bits: list[Hashable] = [*sizes, *strides, *map(bits_of, arguments.numbers)]
        """The values in a form that compares exactly."""

    def split(self, values: Sequence[Any]) -> tuple[list[list[Size]], list[list[Size] | None], list[object]]:
        """From a value or a symbol for each slot: the arrays' shapes, their strides, and the scalars."""
        supply = iter(values)
        shapes = [[next(supply) for _ in range(rank)] for rank, _, _ in self.kinds]
        strides = [
            None if units is None else [next(supply) if unit is None else unit for unit in units]
            for _, _, units in self.kinds
        ]
        return shapes, strides, list(supply)

    def names(self) -> list[str]:
        """A name for each slot's variable."""
        inputs = list(zip(self.arguments.array_names(self._signature), self.kinds, strict=True))
        names = [f"{name}.size{axis}" for name, (rank, _, _) in inputs for axis in range(rank)]
        for name, (_, _, units) in inputs:
            names += [f"{name}.stride{axis}" for axis, unit in enumerate(units or ()) if unit is None]
        return names + [name_of(self._signature, place) for place in self.arguments.owners_of_numbers()]


class Served(NamedTuple, Generic[Made]):
    """A variant for one call."""

    made: Made
    values: dict[Var, Any]
    """The value of each of its variables."""
    guard: Guard | None
    """This tests what it read from outside, and gave `reading`."""
    reading: Reading
    variant: "Variant[Made] | None" = None


@attrs.frozen(eq=False)
class Variant(Generic[Made]):
    made: Made
    constants: tuple[tuple[int, Hashable], ...]
    variables: tuple[tuple[int, Var], ...] = ()
    guards: Evaluator = attrs.field(factory=lambda: evaluator([]))
    outside: Guard | None = None

    def serve(self, slots: Slots, trace: StateTracker | None = None) -> Served[Made] | None:
        """None unless it fits the call. `trace` is the one that has just made it, and has read what lies outside."""
        bits, numbers = slots.bits, slots.values
        for slot, constant in self.constants:
            if bits[slot] != constant:
                return None
        values: dict[Var, Any] = {}
        for slot, variable in self.variables:
            value = numbers[slot]
            if type(value) is not int:
                values[variable] = _plain(value)
            elif values.setdefault(variable, value) != value:
                return None
        reading: Reading | None = (), ()
        if (source := trace or self.outside) is not None:
            reading = source.read(slots.arguments.objects) if isinstance(source, Guard) else source.reading
            values.update(zip(source.variables, map(_plain, reading[0]), strict=True) if reading else ())
        return (
            Served(self.made, values, self.outside, reading, self)
            if reading and all(self.guards(values))
            else None
        )

    def varying(self, slots: Slots, values: Mapping[Var, Any]) -> Varying | None:
        """For calls that differ from this one only in their numbers. None if it serves no such call."""
        first = len(slots.values) - len(slots.arguments.numbers)
        seen = [
            slot for slot in range(first, len(slots.values)) if type(slots.values[slot]) in Varying.NUMBERS
        ]
        places = {slot: at for at, slot in enumerate(seen[: Varying.MOST_NUMBERS])}
        fixed = {variable for slot, variable in self.variables if slot not in places}
        free = {variable: places[slot] for slot, variable in self.variables if variable not in fixed}
        tied = [
            (places[slot], variable)
            for slot, variable in self.variables
            if places.get(slot) not in (None, free.get(variable))
        ]
        pinned = [
            (places[slot], bits_of(_plain(slots.values[slot])))
            for slot, _ in self.constants
            if slot in places
        ]
        known, guards, taken = dict(values), self.guards, list(free.items())

        def bind(numbers: Sequence[Any]) -> Mapping[Var, Any] | None:
            now = known.copy()
            for variable, at in taken:
                now[variable] = number = numbers[at]
                if type(number) is int and not -LARGEST_SLOT < number < LARGEST_SLOT:
                    return None
            for at, bits in pinned:
                if bits_of(numbers[at]) != bits:
                    return None
            for at, variable in tied:
                if numbers[at] != now[variable]:
                    return None
            return now if all(guards(now)) else None

        # C counts the numbers among a sparse matrix's parts and the vast ones too.
        is_vast = any(type(leaf) is int and abs(leaf) >= LARGEST_SLOT for leaf in slots.arguments.leaves())
        return Varying(frozenset(free), bind) if free and not (is_vast or slots.arguments.sparse) else None


def _plain(number: object) -> object:
    return number.item() if isinstance(number, np.generic) else number


class _Family(Generic[Made]):
    """The variants of calls that differ only in their slots."""

    def __init__(self) -> None:
        self.variants: tuple[Variant[Made], ...] = ()
        self._seen: tuple[Sequence[Hashable], list[int]] | None = None
        """What each slot has always been, or None if it has varied; and which slots have always been equal."""
        self._outside = StateHistory()
        self.mortals: list[weakref.ref[object]] = []

    def find(self, slots: Slots) -> Served[Made] | None:
        for variant in self.variants:
            if (served := variant.serve(slots)) is not None:
                for function in served.guard.roots if served.guard and tracking.current.get() else ():
                    tracking.follow(function, is_traced=False)
                return served
        return None

    def add(self, slots: Slots, make: Make[Made]) -> Served[Made]:
        objects = slots.arguments.objects
        seen = always, groups = self._with_call(slots)
        varied = {slot: group for slot, group in enumerate(groups) if always[slot] is None}
        found = failure = None
        try:
            found = _general(slots, varied, make, TraceAttempts(objects, self._outside))
        except NothingToGainError:
            pass
        except Exception as error:  # With real numbers it either works, or fails in the user's own terms.
            failure = error
        variant, served = found or _exact(slots, make, TraceAttempts(objects, self._outside))
        if failure is not None:
            import logging  # Importing topi does without it.

            message = "With symbols for %s it failed, so each of their values is compiled."
            names = [name for slot, name in enumerate(slots.names()) if slot in varied]
            logging.getLogger(__name__).info(message, names, exc_info=failure)
        # Only now, since a wrong call says nothing about what varies.
        kept = _worth_keeping(self.variants, objects)
        self._seen, self.variants = seen, (*kept[1 - _MOST_VARIANTS :], variant)
        return served

    def _with_call(self, slots: Slots) -> tuple[list[Hashable], list[int]]:
        # Only Python's integers can be sizes, so only they gain from sharing a variable.
        alone = [-1 if type(number) is int else slot for slot, number in enumerate(slots.values)]
        always, groups = self._seen or (slots.bits, alone)
        first_of: dict[Hashable, int] = {}
        return (
            [before if before == now else None for before, now in zip(always, slots.bits, strict=True)],
            [
                first_of.setdefault(pair, slot)
                for slot, pair in enumerate(zip(groups, slots.bits, strict=True))
            ],
        )


def _worth_keeping(variants: Sequence[Variant[Made]], objects: Sequence[object]) -> list[Variant[Made]]:
    alive = {
        variant: variant.outside for variant in variants if not (variant.outside and variant.outside.is_dead)
    }
    outdated = [
        variant for variant, guard in alive.items() if guard and guard.has_copies and not guard.read(objects)
    ]
    return [variant for variant in alive if variant not in outdated[:-_MOST_OUTDATED]]


def _exact(slots: Slots, make: Make[Made], outside: TraceAttempts) -> tuple[Variant[Made], Served[Made]]:
    while True:
        with outside.watching(None) as trace:
            made = make(slots.values)
        if trace.is_complete:
            variant = Variant(made, tuple(enumerate(slots.bits)), outside=trace.guard)
            return variant, Served(made, {}, trace.guard, trace.reading)


def _general(
    slots: Slots, varied: dict[int, int], make: Make[Made], outside: TraceAttempts
) -> tuple[Variant[Made], Served[Made]] | None:
    """A variant with symbols for as many of the slots as can be. Each leads to the first of those equal to it."""
    names, numbers = slots.names() if varied else (), slots.values
    for _ in range(_MOST_ATTEMPTS):
        if not varied and not outside.may_vary:
            break
        shared = {
            first: symbols.symbol(names[first], numbers[first]) for first in dict.fromkeys(varied.values())
        }
        variables: dict[int, Any] = {first: symbol.as_expr() for first, symbol in shared.items()}
        standing = [shared[varied[slot]] if slot in varied else number for slot, number in enumerate(numbers)]
        with symbols.recording(variables.values()) as assumptions, outside.watching(assumptions) as trace:
            made = make(standing)
        if trace.is_complete and not assumptions.settled:
            constants = tuple(pair for pair in enumerate(slots.bits) if pair[0] not in varied)
            taken = tuple((slot, variables[first]) for slot, first in varied.items())
            variant = Variant(made, constants, taken, evaluator(list(assumptions.guards)), trace.guard)
            served = variant.serve(slots, trace)
            return served and (variant, served)
        settled = {
            first: assumptions.settled.get(variable, variable) for first, variable in variables.items()
        }
        firsts = {variable: first for first, variable in variables.items()}
        varied = {slot: firsts[settled[first]] for slot, first in varied.items() if settled[first] in firsts}
    return None


class SpecializationCache:
    """The variants of one operator, one function under `jit` or one module."""

    def __init__(self) -> None:
        self._families: dict[Hashable, _Family[Any]] = {}

    def get(self, key: Hashable, slots: Slots, make: Make[Made]) -> Served[Made]:
        """A variant for these slots. If none serves them, one thread at a time calls `make` for a new one.

        `key` holds all else that `make` depends on, beside the call's arguments.
        """
        key = key, slots.arguments.form, slots.kinds
        family: _Family[Made] = self._families.get(key) or self._new_family(key, slots.arguments.objects)
        seen = family.variants
        if (served := family.find(slots)) is not None:
            return served
        lock = turn(family)
        is_mine = lock.acquire(timeout=_PATIENCE)
        try:
            served = None if family.variants is seen else family.find(slots)
            return served or family.add(slots, make)
        finally:
            if is_mine:
                lock.release()

    def has(self, key: Hashable, slots: Slots) -> bool:
        family = self._families.get((key, slots.arguments.form, slots.kinds))
        return family is not None and family.find(slots) is not None

    def _new_family(self, key: Hashable, objects: Sequence[object]) -> _Family[Any]:
        """It is dropped when one of the `objects` that the key identifies dies."""
        family: _Family[Any] = keep(self._families, key, _Family(), _MOST_FAMILIES)
        cache = weakref.ref(self)

        def forget(_: object) -> None:
            if (own := cache()) is not None:
                own._families.pop(key, None)

        for argument in objects:
            owner = argument.__self__ if type(argument) is MethodType else argument
            if type(owner).__weakrefoffset__ and not is_compared_by_value(owner):
                family.mortals.append(weakref.ref(owner, forget))
        return family
