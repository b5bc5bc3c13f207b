"""Watches one trace: what it can read, which arrays' elements Python saw, and what it wrote.

For as long as the trace lasts, the places that hold an array hold a `Proxy` of it, and those that hold a number that
has varied hold a `Symbol`. So both reach the graph as an argument would. Each passes for the real thing, and a trace
that fails with them is made again without. While other threads run, those places are in private copies, and the
originals are only read.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import attrs
import numpy as np

from schedules.ir import symbols
from schedules.ir.expr import Var
from schedules.ir.symbols import Symbol
from targets.runtime.device import View
from topi.core.aliasing import WriteError
from topi.core.arguments import bits_of
from topi.core.code import is_followed
from topi.core.tracer import Interceptor, interceptors
from topi.state import private_copies, side_effects
from topi.state.guards import NEVER, Guard, Reading, guard_of, is_same
from topi.state.proxy import Proxy, TrackedArray, ViewChain, is_read_only, usable_view
from topi.state.reachability import Reachability
from topi.state.sources import MISSING, Accessor, GuardKind, Source, Tracked

_MOST_VALUES = 2


current: ContextVar[StateTracker | None] = ContextVar("topi.state_tracker", default=None)


@attrs.define
class StateHistory:
    """What the earlier traces of one function found outside their arguments."""

    always: dict[Hashable, object] = attrs.field(factory=dict)
    """What each number has always been; None if it has varied."""
    values: dict[Hashable, set[Hashable]] = attrs.field(factory=dict)
    """The values seen for each number and array that could have no stand-in because of other threads."""


class _RetraceError(BaseException):
    """Ends the trace of `tracker`, which is to be made again with the real things."""

    def __init__(self, tracker: StateTracker) -> None:
        self.tracker = tracker


def follow(function: object, *, is_traced: bool = True) -> None:
    """Call it before a function that may be the user's runs, where its answer will be cached.

    Unless it `is_traced`, it gets no stand-ins.
    """
    if (tracker := current.get()) is not None:
        tracker.follow(function, is_traced=is_traced)


def to_trace(function: Any) -> Any:
    """Like `follow`, for a caller that runs the result in place of `function`."""
    return function if (tracker := current.get()) is None else tracker.to_trace(function)


def hold_numbers() -> None:
    """Pins the outside numbers, which a user's extern may hold. A graph never makes its function anew."""
    if (tracker := current.get()) is not None and tracker.has_copies:  # It would go on using them.
        raise _RetraceError(tracker)
    if tracker is not None and tracker.recorder is not None:
        symbols.pin(frozenset(tracker.variables))


@attrs.frozen(eq=False)
class GuardCheck:
    """A guard for a call that is ready to run, and so has a value for each of its numbers."""

    guard: Guard
    numbers: tuple[Any, ...] = ()

    def __call__(self, objects: Sequence[object] = ()) -> tuple[Any, ...] | None:
        """The arrays that are inputs; None if the call has to be prepared again."""
        reading = self.guard.read(objects)
        if reading is None or current.get() is not None:  # A trace around it has to learn what it reads.
            return None
        return reading[1] if not self.numbers or all(map(is_same, reading[0], self.numbers)) else None


def check_for(functions: Iterable[object], objects: Sequence[object]) -> GuardCheck | None:
    """Returns a check that the answers which these functions have just given still hold."""
    if not (functions := list(filter(is_followed, functions))):
        return None
    with TraceAttempts(objects, StateHistory()).watching(None, replaces_arrays=False) as tracker:
        for function in functions:
            tracker.follow(function, is_traced=False)
    return None if tracker.guard is None else GuardCheck(tracker.guard)


class TraceAttempts:
    """What the attempts at one variant share."""

    def __init__(self, objects: Sequence[object], history: StateHistory) -> None:
        self.objects, self.history = objects, history
        self.pinned: set[Hashable] = set()
        self.takes_proxies = self.takes_symbols = self.records_arithmetic = True

    @property
    def may_vary(self) -> bool:
        return self.takes_symbols and not self.pinned.issuperset(self.history.always)

    @contextlib.contextmanager
    def watching(
        self, assumptions: symbols.Assumptions | None, *, replaces_arrays: bool = True
    ) -> Iterator[StateTracker]:
        """Afterwards the tracker `is_complete`, or the trace is to be made again."""
        tracker = StateTracker(self, assumptions, replaces_arrays=replaces_arrays and self.takes_proxies)
        token = current.set(tracker)
        try:
            tracker.start()
            yield tracker
            tracker.finish()
        except _RetraceError as error:
            if error.tracker is not tracker:
                raise
            self.takes_proxies = self.takes_symbols = False
        except Exception:
            if not (tracker.has_proxies or tracker.has_copies):
                raise
            if tracker.has_recorded_arithmetic:
                self.records_arithmetic = False
            else:
                self.takes_symbols &= tracker.has_proxies
                self.takes_proxies = False
        finally:
            try:
                current.reset(token)
                tracker.close()
            except BaseException:  # Such as an interrupt. No stand-in may stay.
                tracker.close()
                raise


class StateTracker:
    def __init__(
        self, attempts: TraceAttempts, assumptions: symbols.Assumptions | None, *, replaces_arrays: bool
    ) -> None:
        self._attempts, self._assumptions, self._replaces_arrays = attempts, assumptions, replaces_arrays
        self._outer, self._walk = current.get(), Reachability()
        self._roots: dict[int, object] = {}
        self._handled = 0
        self._has_readers = len(sys._current_frames()) > 1
        self._private: dict[int, object] = {}
        """The roots, and the objects among the arguments, whose copies the trace will use."""
        self._shared: set[Tracked] = set()
        self._tripped: list[str] = []
        self._watched: dict[Tracked, TrackedArray] = {}
        self._proxied: dict[TrackedArray, Tracked] = {}
        self._numbers: dict[Tracked, Var] = {}
        self._keys: dict[Tracked, Hashable] = {}
        self._labels = collections.Counter[str]()
        self._inputs: list[tuple[Tracked, ViewChain]] = []
        self._arrays: list[object] = []
        self._has_definitions = self._is_undone = self._is_declined = False
        self.recorder: Interceptor | None = None
        """The interceptor of the graph that takes the arrays as inputs."""
        self.is_complete = self.has_recorded_arithmetic = False
        self.guard: Guard | None = None

    @property
    def reading(self) -> Reading:
        """What the guard would return for this call."""
        return tuple(node.value for node in self._numbers), tuple(self._arrays)

    @property
    def has_proxies(self) -> bool:
        return bool(self._proxied)

    @property
    def has_copies(self) -> bool:
        return any(node.has_readers and node.is_private for node in self._walk.found)

    @property
    def variables(self) -> tuple[Var, ...]:
        return tuple(self._numbers.values())

    def check_traceable(self) -> None:
        """Raises if running the function may change what can be neither guarded nor put back."""
        walk = self._walk
        if walk.is_endless or walk.draws_unseen or any(node.stand_in is MISSING for node in walk.streams):
            raise WriteError("It reaches an iterator, a queue, PyTorch's generator, or too much to follow.")
        for node in walk.found:
            if node.is_private or node.is_only_appended_to:
                continue
            if walk.may_write(node, may_add=False) or (node in self._shared and self._is_restless(node)):
                self._is_declined = True
                raise WriteError(f"Other threads can reach {node.label}, which may change.")

    def _is_restless(self, found: Tracked) -> bool:
        """Whether, with no stand-in, it costs more to follow than fusing saves."""
        now: Hashable
        if found in self._keys:
            now = bits_of(found.value)
        elif (watched := self._watched.get(found)) is not None and watched.kept is not None:
            if (view := usable_view(found.value)) is not None and not view.device.is_host:
                return True
            now = hash(watched.kept.tobytes())
        else:
            return False
        seen = self._attempts.history.values.setdefault(self._key_for(found), set())
        seen.add(now)
        return len(seen) > _MOST_VALUES

    def start(self) -> None:
        """The objects among the arguments are walked with the first function, whose names lead on from them."""
        for at, argument in enumerate(self._attempts.objects):
            self._walk.add(
                argument, getattr(type(argument), "__name__", "").lower(), Source(None, Accessor.ARGUMENT, at)
            )

    def to_trace(self, function: Any, args: Sequence[object] | None = None) -> Any:
        """What to run in place of `function`. With `args` it is the whole call, and they are replaced too."""
        nested = collections.Counter(map(id, self._attempts.objects))
        nested -= collections.Counter(map(id, args or ()))
        self._private.update((id(root), root) for root in (function, *(args or ())) if not nested[id(root)])
        self._follow(function, is_traced=True, is_definition=args is None)
        if not self.has_copies:
            return function
        copies = {
            id(node.value): node.current for node in self._walk.found if id(node.value) in self._private
        }
        copy = copies.get(id(function), function)
        if args is None:
            return copy

        def own(value: object) -> object:
            return copies.get(id(value), value) if is_followed(value) else value

        return functools.wraps(function)(
            lambda *args, **kwargs: copy(*map(own, args), **{name: own(x) for name, x in kwargs.items()})
        )

    def follow(self, function: object, *, is_traced: bool = True) -> None:
        if self._has_readers and self._private.pop(id(function), None) is not None:
            self._roots.pop(id(function), None)  # Now the original runs too.
        self._follow(function, is_traced=is_traced, is_definition=True)

    def _follow(self, function: object, *, is_traced: bool, is_definition: bool) -> None:
        if self._roots.get(id(function)) is function or not is_followed(function):
            return
        if self._outer is not None:  # What is computed here is a constant there.
            self._outer.follow(function, is_traced=False)
        self._roots[id(function)] = function
        if is_definition:
            self._walk.definitions.add(id(function))
        known = len(self._walk.found)
        self._walk.add(
            function, getattr(function, "__name__", "function"), Source(None, Accessor.ROOT, function)
        )
        self._settle(is_traced=is_traced, holds_writes=not is_definition)
        self._has_definitions |= is_definition and len(self._walk.found) > known

    def _settle(self, *, is_traced: bool, holds_writes: bool = False) -> None:
        walk = self._walk
        walk.finish()
        if walk.has_stand_ins:
            self._give_up_stand_ins()
        if walk.tells_numbers:
            symbols.pin_all()
        if (walk.calls_type and self.has_proxies) or (walk.tells_numbers and self._numbers):
            raise _RetraceError(self)
        new, self._handled = walk.found[self._handled :], len(walk.found)
        if walk.starts_threads and not self._has_readers and (self.has_proxies or self._numbers):
            raise _RetraceError(self)
        self._has_readers |= walk.starts_threads
        if self._has_readers:
            self._find_shared()
        for node in (node for node in self._watched if node.stand_in is not MISSING):
            if not node.is_replaceable:
                raise _RetraceError(self)
            node.replace(node.stand_in)  # It may have more places now.
        stand_ins: dict[Tracked, object] = {}
        for node in new:
            may_replace = is_traced and node not in self._shared
            if node.kind is GuardKind.NUMBER:
                stand_ins[node] = self._take_number(node, may_replace=may_replace and not walk.tells_numbers)
            elif node.kind is GuardKind.ARRAY and not is_read_only(node.value):
                stand_ins[node] = self._take_array(node, may_replace=may_replace and not walk.calls_type)
            elif holds_writes and may_replace and node in walk.streams and node.is_replaceable:
                stand_ins[node] = side_effects.Tripwire(node, self._tripped)
        stand_ins = {node: stand_in for node, stand_in in stand_ins.items() if stand_in is not None}
        if self._has_readers and is_traced:
            replaced = [*stand_ins, *self._numbers, *self._proxied.values()]
            written = [x for x in new if holds_writes or (replaced and x.is_only_appended_to)]
            written = [node for node in written if node not in self._shared and walk.may_write(node)]
            private_copies.make_copies(walk.found, [*written, *replaced], self._shared)
        for node, stand_in in stand_ins.items():
            node.replace(stand_in)

    def _find_shared(self) -> None:
        walk, attempts = self._walk, self._attempts

        def is_private(source: Source) -> bool:
            return (
                id(attempts.objects[source.key] if source.step is Accessor.ARGUMENT else source.key)
                in self._private
            )

        for node in walk.found:
            node.has_readers = True
        takes_copies = (attempts.takes_proxies or attempts.takes_symbols) and not walk.needs_originals
        self._shared = (
            private_copies.shared_among(walk.found, is_private) if takes_copies else set(walk.found)
        )
        if any(node.stand_in is not MISSING for node in self._shared):
            raise _RetraceError(self)

    def _give_up_stand_ins(self) -> None:
        tracker: StateTracker | None = self
        while tracker is not None and not (tracker.has_proxies or tracker._numbers):
            tracker = tracker._outer
        if tracker is not None:
            raise _RetraceError(tracker)

    def _key_for(self, found: Tracked) -> Hashable:
        self._labels[found.label] += 1
        return found.label, self._labels[found.label]

    def _take_number(self, found: Tracked, *, may_replace: bool) -> Symbol | None:
        attempts, assumptions = self._attempts, self._assumptions
        key = self._keys[found] = self._key_for(found)
        now = type(found.value), bits_of(found.value)
        has_varied = attempts.history.always.get(key, now) != now and key not in attempts.pinned
        if has_varied and may_replace and attempts.takes_symbols and assumptions and found.is_replaceable:
            symbol = symbols.symbol(found.label, found.value)
            variable: Any = symbol.as_expr()
            self._numbers[found] = variable
            assumptions.variables |= {variable}
            return symbol
        return None

    def _take_array(self, found: Tracked, *, may_replace: bool) -> Proxy | None:
        watched = self._watched[found] = TrackedArray(found.value, self._as_value)
        is_plain = type(found.value) is np.ndarray or not isinstance(found.value, np.ndarray)
        may_replace &= self._replaces_arrays and is_plain
        if may_replace and found.is_replaceable and usable_view(found.value):
            self._proxied[watched] = found
            return Proxy(watched, found.value)
        watched.expose()
        return None

    def _as_value(self, proxy: Proxy) -> Any:
        captures = [outer for outer in interceptors.get() if not outer.level]
        if self.recorder is None or captures[-1:] != [self.recorder] or not self.can_be_input(proxy):
            return None
        if self._walk.has_caches or not self._attempts.records_arithmetic:  # A cache would keep the tracer.
            return None
        self.has_recorded_arithmetic = True
        return self.recorder.value_of(proxy)

    def note_constant(self, array: object) -> None:
        """Notes that the trace has got an array itself, by a way that the walk did not see."""
        for watched in (watched for watched in self._proxied if watched.array is array):
            watched.expose()

    def can_be_input(self, proxy: Proxy) -> bool:
        """An array cannot be an input once Python has had its elements, and may have changed them."""
        return proxy._watched in self._proxied and proxy._watched.kept is None

    def take_as_input(self, proxy: Proxy) -> tuple[str, View]:
        """Makes the array an input of the graph, and returns its name and its view."""
        found = self._proxied[proxy._watched]
        self._inputs.append((found, proxy._recipe))
        self._arrays.append(proxy._array)
        view = usable_view(proxy._array)
        assert view is not None
        return found.label, view

    def written(self) -> str | None:
        """Returns the label of something outside that has been changed, if there is any."""
        return next(iter(self._tripped), None) or side_effects.first_written(self._walk, self._watched)

    def undo(self) -> None:
        """Takes back the function's writes, so that it can run again."""
        side_effects.undo(self._walk, self._watched)
        self._is_undone = True

    def finish(self) -> None:
        if self._walk.found:  # It may have imported a module, or filled a cache.
            self._settle(is_traced=False)
        # A definition runs when a kernel is needed, so a count that it keeps says nothing about the result.
        counters = {
            part
            for node in self._walk.found
            for step, key, _ in node.changes(self._walk.stored)
            if (part := node.parts.get((step, key)))
            and part.kind is GuardKind.NUMBER
            and self._has_definitions
        }
        if not counters.isdisjoint(self._numbers) or not (
            self._is_undone or side_effects.pass_on(self._walk)
        ):
            raise _RetraceError(self)
        history = self._attempts.history.always
        for node, key in self._keys.items():
            now = type(node.value), bits_of(node.value)
            if node not in counters:
                history[key] = now if history.get(key, now) == now else None
        if self._walk.is_endless:
            self.guard = NEVER
        elif self._walk.found and not self._is_declined:
            self.guard = guard_of(
                self._walk.found,
                self._watched,
                self._numbers,
                self._inputs,
                ignored=counters,
                pins_arrays=self._has_definitions,  # An extern may have kept one.
            )
            if self._has_readers and self.guard and self.guard.read(self._attempts.objects) is None:
                self.guard = NEVER  # Another thread has written meanwhile, and the trace may have seen that.
        self.is_complete = True

    def close(self) -> None:
        """Removes every stand-in. It is safe to call again after an interrupt."""
        if not self.is_complete and not self._is_undone:
            self.undo()
        side_effects.remove_stand_ins(self._walk, [*self._numbers, *self._watched, *self._walk.streams])
        self.recorder = None
        for watched in self._watched.values():
            watched.close()
        for node, variable in self._numbers.items():
            if self._assumptions and variable in self._assumptions.settled:
                self._attempts.pinned.add(self._keys[node])
        for node in self._walk.found:  # They refer to each other, and must not wait for the collector.
            node.parts.clear()
