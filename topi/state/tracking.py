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
from typing import Any, cast

import attrs
import numpy as np

from schedules.ir import symbols
from schedules.ir.expr import Var
from schedules.ir.symbols import Symbol
from targets.runtime.device import View
from topi.core.aliasing import WriteError
from topi.core.arguments import bits_of
from topi.core.code import is_followed
from topi.core.tracer import Interceptor, innermost_capture
from topi.state import private_copies, side_effects
from topi.state.guards import NEVER, Guard, Reading, guard_of, is_same
from topi.state.proxy import Proxy, save_elements, usable_view
from topi.state.reachability import Reachability
from topi.state.sources import MISSING, Accessor, GuardKind, Source, Tracked

_MOST_VALUES = 2

StateHistory = dict[Hashable, set[object]]
"""The first few values that the earlier traces of one function saw for each number, and for each shared array."""

current: ContextVar[StateTracker | None] = ContextVar("topi.state_tracker", default=None)


class _RetraceError(BaseException):
    """Ends a trace, which is to be made again with the real things. Its argument is the trace's tracker."""


def follow(function: object, *, is_traced: bool = True) -> None:
    """Call it before running a function whose answer will be cached. It gets stand-ins only if it `is_traced`."""
    if (tracker := current.get()) is not None:
        tracker.follow(function, is_traced=is_traced)
    elif is_traced:
        symbols.need_values(lambda: _tells_numbers(function))


def to_trace(function: Any) -> Any:
    """Like `follow`, for a caller that runs the result in place of `function`."""
    if (tracker := current.get()) is not None:
        return tracker.to_trace(function)
    follow(function)
    return function


def _tells_numbers(function: object) -> bool:
    reached = Reachability()
    if is_followed(function):
        reached.add_root(function, "function")
        reached.finish()
    return reached.tells_numbers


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
    with TraceAttempts(objects, StateHistory()).watching(None) as tracker:
        for function in functions:
            tracker.follow(function, is_traced=False)
    return None if tracker.guard is None else GuardCheck(tracker.guard)


class TraceAttempts:
    """What the attempts at one variant share. Each that fails with stand-ins makes the next do with fewer."""

    def __init__(self, objects: Sequence[object], history: StateHistory) -> None:
        self.objects, self.history = objects, history
        self.pinned: set[Hashable] = set()
        self.takes_proxies = self.takes_symbols = self.records_arithmetic = True
        self.has_readers = False
        """Whether other threads run, or the code may start some."""

    @property
    def may_vary(self) -> bool:
        return self.takes_symbols and not self.pinned.issuperset(self.history)

    @contextlib.contextmanager
    def watching(self, assumptions: symbols.Assumptions | None) -> Iterator[StateTracker]:
        """Afterwards the tracker `is_complete`, or the trace is to be made again."""
        tracker = StateTracker(self, assumptions)
        token = current.set(tracker)
        try:
            yield tracker
            tracker.finish()
        except _RetraceError as error:
            if error.args[0] is not tracker:
                raise
            self.takes_proxies = self.takes_symbols = False
        except Exception:
            if not (tracker.proxied or tracker.has_copies):
                raise
            if tracker.has_recorded_arithmetic:
                self.records_arithmetic = False
            else:
                self.takes_symbols &= bool(tracker.proxied)
                self.takes_proxies = False
        finally:
            try:
                current.reset(token)
                tracker.close()
            except BaseException:  # Such as an interrupt. No stand-in may stay.
                tracker.close()
                raise


class StateTracker:
    def __init__(self, attempts: TraceAttempts, assumptions: symbols.Assumptions | None) -> None:
        self._attempts, self._assumptions = attempts, assumptions
        self._outer, self._walk = current.get(), Reachability()
        self._followed: dict[int, object] = {}
        self._settled = 0
        attempts.has_readers |= len(sys._current_frames()) > 1
        self._private: dict[int, object] = {}
        """The roots, and the objects among the arguments, whose copies the trace will use."""
        self._shared: set[Tracked] = set()
        """The objects whose originals the code can reach while other threads run. They get no stand-ins."""
        self._keys: dict[Tracked, Hashable] = {}
        """What identifies each number and array from one trace to the next."""
        self._labels = collections.Counter[str]()
        self._numbers: dict[Tracked, Var] = {}
        self.proxied: set[Tracked] = set()
        self._inputs: list[Proxy] = []
        self._has_definitions = self._is_undone = self._is_declined = False
        self.recorder: Interceptor | None = None
        """The interceptor of the graph that takes the arrays as inputs."""
        self.is_complete = self.has_recorded_arithmetic = False
        self.guard: Guard | None = None
        for at, argument in enumerate(attempts.objects):  # They are expanded with the first function.
            self._walk.add(argument, type(argument).__name__.lower(), Source(None, Accessor.ARGUMENT, at))

    @property
    def reading(self) -> Reading:
        """What the guard would return for this call."""
        return tuple(node.value for node in self._numbers), tuple(proxy._array for proxy in self._inputs)

    @property
    def has_copies(self) -> bool:
        return any(node.has_readers and node.is_private for node in self._walk.found)

    @property
    def variables(self) -> tuple[Var, ...]:
        return tuple(self._numbers.values())

    def check_traceable(self) -> None:
        """Raises if running the function may change what can be neither guarded nor put back."""
        if self._walk.is_unrepeatable:
            raise WriteError("It reaches an iterator, a queue, PyTorch's generator, or too much to follow.")
        for node in (node for node in self._walk.found if not (node.is_private or node.is_log)):
            if side_effects.may_write(node, self._walk.names, may_add=False) or self._is_restless(node):
                self._is_declined = True
                raise WriteError(f"Other threads can reach {node.label}, which may change.")

    def _is_restless(self, node: Tracked) -> bool:
        """Whether it is shared, and with no stand-in costs more to follow than fusing saves."""
        if node not in self._shared or node not in self._keys:
            return False
        view = usable_view(node.value) if node.kind is GuardKind.ARRAY else None
        return (view is not None and not view.device.is_host) or self._remember(node) > _MOST_VALUES

    def _remember(self, node: Tracked) -> int:
        """Adds its value to the history, and returns how many are there."""
        seen = self._attempts.history.setdefault(self._keys[node], set())
        if len(seen) <= _MOST_VALUES:
            seen.add(_fingerprint(node))
        return len(seen)

    def to_trace(self, function: Any, args: Sequence[object] | None = None) -> Any:
        """Returns what to run in place of `function`. With `args` it is the whole call, and they are replaced too."""
        nested = collections.Counter(map(id, self._attempts.objects))
        nested -= collections.Counter(map(id, args or ()))
        self._private.update((id(root), root) for root in (function, *(args or ())) if not nested[id(root)])
        self._follow(function, is_traced=True, is_definition=args is None)
        if args is not None and not is_followed(
            function
        ):  # One of ours, which calls those among its arguments.
            self._settle(is_traced=True, holds_writes=True)
        if not self.has_copies:
            return function
        copies = {
            id(node.value): node.current for node in self._walk.found if id(node.value) in self._private
        }
        copy = copies.get(id(function), function)

        def own(value: object) -> object:
            return copies.get(id(value), value) if is_followed(value) else value

        def call(*args: object, **kwargs: object) -> object:
            return copy(*map(own, args), **{name: own(value) for name, value in kwargs.items()})

        return copy if args is None else functools.wraps(function)(call)

    def follow(self, function: object, *, is_traced: bool = True) -> None:
        if self._attempts.has_readers and self._private.pop(id(function), None) is not None:
            self._followed.pop(id(function), None)  # Now the original runs too.
        self._follow(function, is_traced=is_traced, is_definition=True)

    def _follow(self, function: object, *, is_traced: bool, is_definition: bool) -> None:
        if id(function) in self._followed or not is_followed(function):
            return
        if self._outer is not None:  # What is computed here is a constant there.
            self._outer.follow(function, is_traced=False)
        self._followed[id(function)] = function
        if is_definition:
            self._walk.definitions.add(id(function))
        known = len(self._walk.found)
        self._walk.add_root(function, getattr(function, "__name__", "function"))
        self._settle(is_traced=is_traced, holds_writes=not is_definition)
        self._has_definitions |= is_definition and len(self._walk.found) > known

    def _settle(self, *, is_traced: bool, holds_writes: bool = False) -> None:
        """Finishes the walk, and gives what it has newly found stand-ins."""
        walk = self._walk
        walk.finish()
        new, self._settled = walk.found[self._settled :], len(walk.found)
        self._check_stand_ins()
        if walk.tells_numbers:
            symbols.pin_all()
        for node in (node for node in new if node.kind in (GuardKind.NUMBER, GuardKind.ARRAY)):
            self._labels[node.label] += 1
            self._keys[node] = node.label, self._labels[node.label]
        free = [node for node in new if is_traced and node not in self._shared]
        stand_ins = self._stand_ins_for([node for node in free if node.is_replaceable], holds_writes)
        for node in (node for node in new if node.kind is GuardKind.ARRAY and node not in stand_ins):
            save_elements(node)
        if self._attempts.has_readers and is_traced:
            replaced = [*stand_ins, *self._numbers, *self.proxied]
            written = [node for node in free if holds_writes or (replaced and node.is_log)]
            written = [node for node in written if side_effects.may_write(node, walk.names)]
            private_copies.make_copies(walk.found, [*written, *replaced], self._shared)
        for node, stand_in in stand_ins.items():
            node.replace(stand_in)

    def _check_stand_ins(self) -> None:
        """Starts the trace again if the code that was just reached cannot do with the stand-ins that are in place."""
        names = self._walk.names
        if any(type(node.value) in (Symbol, Proxy) for node in self._walk.found):  # It has met a trace's own.
            owner: StateTracker | None = self
            while owner is not None and not (owner.proxied or owner._numbers):
                owner = owner._outer
            if owner is not None:
                raise _RetraceError(owner)
        if (self.proxied and names.calls_type) or (self._numbers and self._walk.tells_numbers):
            raise _RetraceError(self)
        if names.starts_threads and not self._attempts.has_readers:
            self._attempts.has_readers = True
            if any(node.stand_in is not MISSING for node in self._walk.found):  # They are in the originals.
                raise _RetraceError(self)
        if self._attempts.has_readers:
            self._shared = self._find_shared()
        if any(node.stand_in is not MISSING for node in self._shared):
            raise _RetraceError(self)
        for node in self.proxied:  # It may have more places now.
            if not node.is_replaceable:
                raise _RetraceError(self)
            node.replace(node.stand_in)

    def _find_shared(self) -> set[Tracked]:
        walk, attempts = self._walk, self._attempts
        for node in walk.found:
            node.has_readers = True
        # The code could tell a copy by its address, or hand one to a thread that it starts.
        needs_originals = "id" in walk.names.globals or walk.names.starts_threads
        if needs_originals or not (attempts.takes_proxies or attempts.takes_symbols):
            return set(walk.found)
        return private_copies.shared_among(walk.found, self._private)

    def _stand_ins_for(self, nodes: Sequence[Tracked], holds_writes: bool) -> dict[Tracked, object]:
        attempts, assumptions, stand_ins = self._attempts, self._assumptions, dict[Tracked, object]()
        takes_symbols = attempts.takes_symbols and not self._walk.tells_numbers
        takes_proxies = attempts.takes_proxies and not self._walk.names.calls_type
        for node in nodes:
            if node.kind is GuardKind.NUMBER and takes_symbols and assumptions and self._has_varied(node):
                stand_ins[node] = symbol = symbols.symbol(node.label, node.value)
                self._numbers[node] = variable = cast(Var, symbol.as_expr())
                assumptions.variables |= {variable}
            elif node.kind is GuardKind.ARRAY and takes_proxies and _is_plain(node.value):
                stand_ins[node], node.as_value = Proxy(node, node.value), self._as_value
                self.proxied.add(node)
            elif node.kind is GuardKind.STREAM and holds_writes:
                stand_ins[node] = side_effects.Tripwire(node)
        return stand_ins

    def _has_varied(self, node: Tracked) -> bool:
        key, attempts = self._keys[node], self._attempts
        return key not in attempts.pinned and not {_fingerprint(node)}.issuperset(
            attempts.history.get(key, ())
        )

    def _as_value(self, proxy: Proxy) -> object:
        capture = innermost_capture()
        if capture is None or capture.outermost is not self.recorder or not self.can_be_input(proxy):
            return None
        if self._walk.has_caches or not self._attempts.records_arithmetic:  # A cache would keep the tracer.
            return None
        self.has_recorded_arithmetic = True
        return capture.value_of(proxy)

    def note_constant(self, array: object) -> None:
        """Notes that the trace has got an array itself, by a way that the walk did not see."""
        for node in (node for node in self.proxied if node.value is array):
            save_elements(node)

    def can_be_input(self, proxy: Proxy) -> bool:
        """An array cannot be an input once Python has had its elements, and may have changed them."""
        return proxy._node in self.proxied and proxy._node.saved is None

    def take_as_input(self, proxy: Proxy) -> tuple[str, View]:
        """Makes the array an input of the graph, and returns its name and its view."""
        self._inputs.append(proxy)
        return proxy._node.label, cast(View, usable_view(proxy._array))

    def written(self) -> str | None:
        """Returns the label of something outside that has been changed, if there is any."""
        walk = self._walk
        return next((node.label for node in walk.found if side_effects.is_written(node, walk.names)), None)

    def undo(self) -> None:
        """Takes back the function's writes, so that it can run again."""
        for node in self._walk.found:
            side_effects.undo(node, self._walk.names)
        self._is_undone = True

    def finish(self) -> None:
        walk = self._walk
        if walk.found:  # It may have imported a module, or filled a cache.
            self._settle(is_traced=False)
        # A definition runs when a kernel is needed, so a count that it keeps says nothing about the result.
        counters = {
            part
            for node in (walk.found if self._has_definitions else ())
            for change in side_effects.changes(node, walk.names)
            if (part := node.parts.get(change[:2])) and part.kind is GuardKind.NUMBER
            if node.kind is not GuardKind.SEQUENCE
        }
        if counters & self._numbers.keys() or not (self._is_undone or side_effects.pass_on(walk)):
            raise _RetraceError(self)
        for node in self._keys.keys() - counters:
            if node.kind is GuardKind.NUMBER:
                self._remember(node)
        if walk.is_endless:
            self.guard = NEVER
        elif walk.found and not self._is_declined:
            # An extern may have kept an array that a definition found, so no other array may take its place.
            self.guard = guard_of(
                walk.found, self._numbers, self._inputs, ignored=counters, pins_arrays=self._has_definitions
            )
            if self._attempts.has_readers and self.guard and self.guard.read(self._attempts.objects) is None:
                self.guard = NEVER  # Another thread has written meanwhile, and the trace may have seen that.
        self.is_complete = True

    def close(self) -> None:
        """Removes every stand-in. It is safe to call again after an interrupt."""
        if not self.is_complete and not self._is_undone:
            self.undo()
        side_effects.remove_stand_ins(self._walk)
        self.recorder = None
        for node, variable in self._numbers.items():
            if self._assumptions and variable in self._assumptions.settled:
                self._attempts.pinned.add(self._keys[node])
        for (
            node
        ) in self._walk.found:  # They must wait neither for the collector, nor for a proxy that is kept.
            node.parts, node.sources, node.saved, node.as_value = {}, [], None, None


def _fingerprint(node: Tracked) -> object:
    return (
        hash(node.saved.tobytes())
        if node.kind is GuardKind.ARRAY
        else (type(node.value), bits_of(node.value))
    )


def _is_plain(array: object) -> bool:
    """Whether operators take it, and a proxy can pass for it. A subclass of NumPy's has arithmetic of its own."""
    return (type(array) is np.ndarray or not isinstance(array, np.ndarray)) and usable_view(array) is not None
