"""Watches one trace: what it can read, which arrays' elements Python saw, and what it wrote.

For as long as the trace lasts, the places that hold an array hold a `Proxy` of it, and those that hold a number that
has varied hold a `Symbol`. So both reach the graph as an argument would. Each passes for the real thing, and a trace
that fails with them is made again without.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import os
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import attrs
import numpy as np

from schedules.ir import symbols
from schedules.ir.expr import Var
from targets.device import View
from topi.operators.arguments import bits_of
from topi.operators.tracers import Interceptor, Tracer, interceptors
from topi.state import places
from topi.state.arrays import Proxy, Recipe, Watched, is_read_only, usable_view
from topi.state.code import is_followed
from topi.state.guards import NEVER, Guard, Reading, guard_of, is_same
from topi.state.places import MISSING, Found, Kind, Place, Step
from topi.state.walking import Walk, set_state, state_of

History = dict[Hashable, object]
"""For each number that was found outside, what it has always been; None if it has varied."""

current: ContextVar[Watch | None] = ContextVar("topi.watch", default=None)
_PATIENCE = 30  # Seconds.
_lock = threading.RLock()  # Or one trace would find another's stand-ins.


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def alone() -> Iterator[bool]:
    """Waits until no other thread has stand-ins in place. False if it gave up, as that one may wait for this."""
    lock = _lock
    is_held = lock.acquire(timeout=_PATIENCE)
    try:
        yield is_held
    finally:
        if is_held:
            lock.release()


class _WithoutStandInsError(BaseException):
    """Ends the trace of `watch`, which is to be made again with the real things."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch


def follow(function: Any, *, is_traced: bool = True) -> None:
    """Call it before a function that may be the user's runs, where its answer will be cached.

    Unless it `is_traced`, it gets no stand-ins.
    """
    if (watch := current.get()) is not None:
        watch.follow(function, is_traced=is_traced)


def hold_numbers() -> None:
    """For a user's extern, whose function may hold a number from outside. A graph never makes that anew."""
    if (watch := current.get()) is not None and watch.recorder is not None:
        symbols.pin(frozenset(watch.variables))


@attrs.frozen(eq=False)
class Check:
    """A guard for a call that is ready to run, and so has a value for each of its numbers."""

    guard: Guard
    numbers: tuple[Any, ...] = ()

    def __call__(self, objects: Sequence[Any] = ()) -> tuple[Any, ...] | None:
        """The arrays that are inputs; None if the call has to be prepared again."""
        reading = self.guard.read(objects)
        if reading is None or current.get() is not None:  # A trace around it has to learn what it reads.
            return None
        return reading[1] if not self.numbers or all(map(is_same, reading[0], self.numbers)) else None


def check_for(functions: Iterable[Any], objects: Sequence[Any]) -> Check | None:
    """For answers that these functions have just given."""
    if not (functions := list(filter(is_followed, functions))):
        return None
    with Outside(objects, {}).watching(None, replaces_arrays=False) as watch:
        for each in functions:
            watch.follow(each, is_traced=False)
    return None if watch.guard is None else Check(watch.guard)


class Outside:
    """What the attempts at one variant share."""

    def __init__(self, objects: Sequence[Any], history: History) -> None:
        self.objects, self.history = objects, history
        self.pinned: set[Hashable] = set()
        self.takes_proxies = self.takes_symbols = self.records_arithmetic = True

    @property
    def may_vary(self) -> bool:
        return self.takes_symbols and not self.pinned.issuperset(self.history)

    @contextlib.contextmanager
    def watching(
        self, assumptions: symbols.Assumptions | None, *, replaces_arrays: bool = True
    ) -> Iterator[Watch]:
        """Afterwards the watch `is_complete`, or the trace is to be made again."""
        watch = Watch(self, assumptions, replaces_arrays=replaces_arrays and self.takes_proxies)
        token = current.set(watch)
        try:
            watch.start()
            yield watch
            watch.finish()
        except _WithoutStandInsError as error:
            if error.watch is not watch:
                raise
            self.takes_proxies = self.takes_symbols = False
        except Exception:
            if not watch.has_proxies:
                raise
            if watch.has_recorded_arithmetic:
                self.records_arithmetic = False
            else:
                self.takes_proxies = False
        finally:
            current.reset(token)
            watch.close()


class Watch:
    def __init__(
        self, outside: Outside, assumptions: symbols.Assumptions | None, *, replaces_arrays: bool
    ) -> None:
        self._outside, self._assumptions, self._replaces_arrays = outside, assumptions, replaces_arrays
        self._outer, self._walk, self._lock = current.get(), Walk(), contextlib.ExitStack()
        self._roots: dict[int, Any] = {}
        self._handled = 0
        self._has_lock: bool | None = None
        self._watched: dict[Found, Watched] = {}
        self._proxied: dict[Watched, Found] = {}
        self._numbers: dict[Found, Var] = {}
        self._keys: dict[Found, Hashable] = {}
        self._labels = collections.Counter[str]()
        self._inputs: list[tuple[Found, Recipe]] = []
        self._arrays: list[Any] = []
        self._has_definitions = False
        self.recorder: Interceptor | None = None
        """Of the graph that takes the arrays as inputs."""
        self.is_complete = self.has_recorded_arithmetic = False
        self.guard: Guard | None = None

    @property
    def reading(self) -> Reading:
        """What the guard would give."""
        return tuple(each.value for each in self._numbers), tuple(self._arrays)

    @property
    def has_proxies(self) -> bool:
        return bool(self._proxied)

    @property
    def variables(self) -> tuple[Var, ...]:
        return tuple(self._numbers.values())

    @property
    def cannot_be_traced(self) -> bool:
        """Whether running the function changes what can be neither guarded nor put back."""
        return self._walk.is_endless or self._walk.has_iterators

    def start(self) -> None:
        """The objects among the arguments are walked with the first function, whose names lead on from them."""
        if self._outside.objects:
            self._take_lock()
        for at, each in enumerate(self._outside.objects):
            self._walk.add(each, getattr(type(each), "__name__", "").lower(), Place(None, Step.ARGUMENT, at))

    def _take_lock(self) -> None:
        if self._has_lock is None:
            self._has_lock = self._lock.enter_context(alone())

    def follow(self, function: Any, *, is_traced: bool = True, is_definition: bool = True) -> None:
        if self._roots.get(id(function)) is function or not is_followed(function):
            return
        if self._outer is not None:  # What is computed here is a constant there.
            self._outer.follow(function, is_traced=False)
        self._roots[id(function)] = function
        self._take_lock()
        known = len(self._walk.found)
        self._walk.add(function, getattr(function, "__name__", "function"), Place(None, Step.ROOT, function))
        self._settle(is_traced=is_traced)
        self._has_definitions |= is_definition and len(self._walk.found) > known

    def _settle(self, *, is_traced: bool) -> None:
        walk, is_traced = self._walk, is_traced and bool(self._has_lock)
        walk.finish()
        if walk.has_stand_ins:
            self._give_up_stand_ins()
        if walk.tells_numbers:
            symbols.pin_all()
        if (walk.calls_type and self.has_proxies) or (walk.tells_numbers and self._numbers):
            raise _WithoutStandInsError(self)
        new, self._handled = walk.found[self._handled :], len(walk.found)
        for each in (each for each in self._watched if each.stand_in is not MISSING):
            if each.is_replaceable:
                each.replace(each.stand_in)  # It may have more places now.
            else:
                raise _WithoutStandInsError(self)
        for each in new:
            if each.kind is Kind.NUMBER:
                self._take_number(each, may_replace=is_traced and not walk.tells_numbers)
            elif each.kind is Kind.ARRAY and not is_read_only(each.value):
                self._take_array(each, may_replace=is_traced and not walk.calls_type)

    def _give_up_stand_ins(self) -> None:
        watch: Watch | None = self
        while watch is not None and not (watch.has_proxies or watch._numbers):
            watch = watch._outer
        if watch is not None:
            raise _WithoutStandInsError(watch)

    def _take_number(self, found: Found, *, may_replace: bool) -> None:
        outside, assumptions = self._outside, self._assumptions
        self._labels[found.label] += 1
        key = self._keys[found] = found.label, self._labels[found.label]
        now = type(found.value), bits_of(found.value)
        has_varied = outside.history.get(key, now) != now and key not in outside.pinned
        if has_varied and may_replace and outside.takes_symbols and assumptions and found.is_replaceable:
            symbol = symbols.symbol(found.label, found.value)
            variable: Any = symbol.as_expr()
            self._numbers[found] = variable
            assumptions.variables |= {variable}
            symbols.confine(variable)
            found.replace(symbol)

    def _take_array(self, found: Found, *, may_replace: bool) -> None:
        watched = self._watched[found] = Watched(found.value, self._as_value)
        is_plain = type(found.value) is np.ndarray or not isinstance(found.value, np.ndarray)
        if (
            may_replace
            and self._replaces_arrays
            and is_plain
            and found.is_replaceable
            and usable_view(found.value)
        ):
            self._proxied[watched] = found
            found.replace(Proxy(watched, found.value))
        else:
            watched.expose()

    def _as_value(self, proxy: Proxy) -> Any:
        captures = [each for each in interceptors.get() if not each.level]
        if self.recorder is None or captures[-1:] != [self.recorder] or not self.can_be_input(proxy):
            return None
        if self._walk.has_caches or not self._outside.records_arithmetic:  # A cache would keep the tracer.
            return None
        self.has_recorded_arithmetic = True
        return self.recorder.value_of(proxy)

    def can_be_input(self, proxy: Proxy) -> bool:
        """Not once Python has had its elements, and may have changed them."""
        return proxy._watched in self._proxied and proxy._watched.kept is None

    def take_as_input(self, proxy: Proxy) -> tuple[str, View]:
        """Its name, and how it lies."""
        found = self._proxied[proxy._watched]
        self._inputs.append((found, proxy._recipe))
        self._arrays.append(proxy._array)
        view = usable_view(proxy._array)
        assert view is not None
        return found.label, view

    def written(self) -> str | None:
        """Something outside that has been changed. Appending to a list that is never read counts only for arrays."""
        for each in self._walk.found:
            if each.is_only_appended_to:
                added = (
                    each.value - each.held if each.kind is Kind.SET else list(each.value)[len(each.held) :]
                )
                is_changed = holds_tracer(list(added))
            elif each.kind is Kind.GENERATOR:
                is_changed = repr(state_of(each.value)) != repr(each.held)
            else:
                is_changed = each.has_other_items() or any(each.changes(self._walk.stored))
            if is_changed or (each in self._watched and self._watched[each].is_written):
                return each.label
        return None

    def undo(self) -> None:
        """Puts back all that has been changed, so that the function can run again."""
        for each in self._walk.found:
            for step, key, old in list(each.changes(self._walk.stored)):
                places.write(each.value, step, key, old)
            if each.has_other_items():
                each.restore_items()
            elif each.kind is Kind.GENERATOR:
                set_state(each.value, each.held)
            elif each in self._watched and self._watched[each].is_written:
                self._watched[each].restore()

    def finish(self) -> None:
        if self._walk.found:  # It may have imported a module, or filled a cache.
            self._settle(is_traced=False)
        # A definition runs when a kernel is needed, so a count that it keeps says nothing about the result.
        counters = {
            part
            for each in self._walk.found
            for step, key, _ in each.changes(self._walk.stored)
            if (part := each.parts.get((step, key))) and part.kind is Kind.NUMBER and self._has_definitions
        }
        if not counters.isdisjoint(self._numbers):
            raise _WithoutStandInsError(self)
        history = self._outside.history
        for each, key in self._keys.items():
            now = type(each.value), bits_of(each.value)
            if each not in counters:
                history[key] = now if history.get(key, now) == now else None
        if self._walk.is_endless:
            self.guard = NEVER
        elif self._walk.found:
            self.guard = guard_of(
                self._walk.found,
                self._watched,
                self._numbers,
                self._inputs,
                ignored=counters,
                pins_arrays=self._has_definitions,  # An extern may have kept one.
            )
        self.is_complete = True

    def close(self) -> None:
        with self._lock:
            if not self.is_complete:
                self.undo()
            for each in (*self._numbers, *self._watched):
                if each.stand_in is not MISSING:
                    each.replace(MISSING)
            self.recorder = None
            for watched in self._watched.values():
                watched.close()
            for each, variable in self._numbers.items():
                symbols.release(variable)
                if self._assumptions and variable in self._assumptions.settled:
                    self._outside.pinned.add(self._keys[each])
            for each in self._walk.found:  # They refer to each other, and must not wait for the collector.
                each.parts.clear()


def holds_tracer(value: Any) -> bool:
    if type(value) is dict:
        value = list(value.values())
    if issubclass(type(value), tuple | list):
        return any(map(holds_tracer, value))
    if is_followed(value) and not callable(value):
        fields = [*gc.get_referents(value), *getattr(value, "__dict__", {}).values()]
        return any(issubclass(type(each), Tracer) for each in fields)
    return issubclass(type(value), Tracer)
