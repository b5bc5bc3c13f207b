"""What a traced function has written to what it reaches: how that is found, and taken back or kept."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from schedules.ir.symbols import Symbol
from topi.core.aliasing import WriteError
from topi.core.code import is_followed
from topi.core.tracer import Tracer
from topi.state import sources
from topi.state.proxy import Proxy, TrackedArray
from topi.state.reachability import Reachability
from topi.state.sources import MISSING, Accessor, GuardKind, Tracked


class Tripwire:
    """Stands for an iterator or a queue, and ends the trace before anything is taken or put."""

    def __init__(self, found: Tracked, tripped: list[str]) -> None:
        self._kind, self._label, self._tripped = type(found.value), found.label, tripped

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _trip(self, *_: object) -> NoReturn:
        self._tripped.append(self._label)
        raise WriteError(f"It uses {self._label}.")

    __getattr__ = __iter__ = __next__ = _trip


def first_written(walk: Reachability, watched: Mapping[Tracked, TrackedArray]) -> str | None:
    """Returns the label of an object that was changed. Appending to an unread list counts only for tracers."""
    for node in walk.found:
        if node.is_only_appended_to:
            is_changed = holds_tracer(node.added())
        elif node.kind is GuardKind.GENERATOR:
            is_changed = repr(sources.state_of(node.current)) != repr(node.held)
        else:
            is_changed = node.has_other_items() or any(node.changes(walk.stored))
        if is_changed or (node in watched and watched[node].is_written):
            return node.label
    return None


def undo(walk: Reachability, watched: Mapping[Tracked, TrackedArray]) -> None:
    """Puts back only what no other thread can have written. A private copy is simply dropped."""
    for node in walk.found:
        if node.has_readers:
            if not node.is_private:
                _remove_tracers(node, walk.stored)
            continue
        for step, key, old in list(node.changes(walk.stored)):
            sources.write(node.value, step, key, old)
        if node.has_other_items():
            node.current.clear()
            node.extend(node.current, node.held)
        elif node.kind is GuardKind.GENERATOR:
            sources.set_state(node.value, node.held)
        elif node in watched and watched[node].is_written:
            watched[node].restore()


def pass_on(walk: Reachability) -> bool:
    """Adds to each log what was added to its copy. False if another copy has been changed."""
    copies = [node for node in walk.found if node.has_readers and node.is_private]
    others = (node for node in copies if not node.is_only_appended_to)
    if any(node.has_other_items() or any(node.changes(walk.stored)) for node in others):
        return False
    originals = {id(node.stand_in): node.value for node in copies}
    for node in (node for node in copies if node.is_only_appended_to):
        node.extend(node.value, [_real(item, originals) for item in node.added()])
    return True


def remove_stand_ins(walk: Reachability, replaced: Iterable[Tracked]) -> None:
    """Takes stand-ins out of the places that held them, and out of any that the function has stored them in."""
    for node in replaced:
        if node.stand_in is not MISSING:
            node.replace(MISSING)
    for node in (node for node in walk.found if node.stand_in is MISSING):
        stored = [(step, key) for step, key, _ in node.changes(walk.stored)]
        if node.kind is GuardKind.SEQUENCE and node.has_other_items():
            stored += [(Accessor.INDEX, at) for at in range(len(node.value))]
        for source in stored:
            if (real := _real(now := sources.read(node.value, *source), {})) is not now:
                sources.write(node.value, *source, real)


def _remove_tracers(found: Tracked, stored: set[str] | None) -> None:
    """Undoes only the writes of tracers, since other threads may have made the rest."""
    for step, key, old in list(found.changes(stored)):
        if holds_tracer(sources.read(found.value, step, key)):
            sources.write(found.value, step, key, old)
    if found.kind is GuardKind.SEQUENCE and found.has_other_items():
        for at, item in reversed(list(enumerate(list(found.value)))):
            if holds_tracer(item):
                sources.write(found.value, Accessor.INDEX, at, MISSING)


def _real(value: Any, originals: dict[int, object]) -> Any:
    """Replaces each stand-in by the real thing. A container that holds none stays the same object."""
    kind = type(value)
    if kind in (tuple, list, dict) and id(value) not in originals:
        items = list(value.values() if kind is dict else value)
        real = [_real(item, originals) for item in items]
        if any(a is not b for a, b in zip(real, items, strict=True)):
            return dict(zip(value, real, strict=True)) if kind is dict else kind(real)
    return (
        value._now if kind is Symbol else value._array if kind is Proxy else originals.get(id(value), value)
    )


def holds_tracer(value: Any) -> bool:
    if type(value) is dict:
        value = list(value.values())
    if issubclass(type(value), tuple | list):
        return any(map(holds_tracer, value))
    if is_followed(value) and not callable(value):
        fields = [*gc.get_referents(value), *getattr(value, "__dict__", {}).values()]
        return any(issubclass(type(field), Tracer) for field in fields)
    return issubclass(type(value), Tracer)
