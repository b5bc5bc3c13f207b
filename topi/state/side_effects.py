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
from topi.state.reachability import Reachability, set_state, state_of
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
    """Its label. Appending to a list that is never read counts only for arrays."""
    for each in walk.found:
        if each.is_only_appended_to:
            is_changed = holds_tracer(each.added())
        elif each.kind is GuardKind.GENERATOR:
            is_changed = repr(state_of(each.current)) != repr(each.held)
        else:
            is_changed = each.has_other_items() or any(each.changes(walk.stored))
        if is_changed or (each in watched and watched[each].is_written):
            return each.label
    return None


def undo(walk: Reachability, watched: Mapping[Tracked, TrackedArray]) -> None:
    """Puts back only what no other thread can have written. A private copy is simply dropped."""
    for each in walk.found:
        if each.has_readers:
            if not each.is_private:
                _remove_tracers(each, walk.stored)
            continue
        for step, key, old in list(each.changes(walk.stored)):
            sources.write(each.value, step, key, old)
        if each.has_other_items():
            each.restore_items()
        elif each.kind is GuardKind.GENERATOR:
            set_state(each.value, each.held)
        elif each in watched and watched[each].is_written:
            watched[each].restore()


def pass_on(walk: Reachability) -> bool:
    """Adds to each log what was added to its copy. False if another copy has been changed."""
    copies = [each for each in walk.found if each.has_readers and each.is_private]
    others = (each for each in copies if not each.is_only_appended_to)
    if any(each.has_other_items() or any(each.changes(walk.stored)) for each in others):
        return False
    originals = {id(each.stand_in): each.value for each in copies}
    for each in (each for each in copies if each.is_only_appended_to):
        each.extend(each.value, [_real(item, originals) for item in each.added()])
    return True


def remove_stand_ins(walk: Reachability, replaced: Iterable[Tracked]) -> None:
    """From the places that held them, and from any that the function has stored them in."""
    for each in replaced:
        if each.stand_in is not MISSING:
            each.replace(MISSING)
    for each in (each for each in walk.found if each.stand_in is MISSING):
        stored = [(step, key) for step, key, _ in each.changes(walk.stored)]
        if each.kind is GuardKind.SEQUENCE and each.has_other_items():
            stored += [(Accessor.INDEX, at) for at in range(len(each.value))]
        for place in stored:
            if (real := _real(now := sources.read(each.value, *place), {})) is not now:
                sources.write(each.value, *place, real)


def _remove_tracers(found: Tracked, stored: set[str] | None) -> None:
    """Of all the changes to what other threads have too, only these are surely the trace's."""
    for step, key, old in list(found.changes(stored)):
        if holds_tracer(sources.read(found.value, step, key)):
            sources.write(found.value, step, key, old)
    if found.kind is GuardKind.SEQUENCE and found.has_other_items():
        for at, item in reversed(list(enumerate(list(found.value)))):
            if holds_tracer(item):
                sources.write(found.value, Accessor.INDEX, at, MISSING)


def _real(value: Any, originals: dict[int, Any]) -> Any:
    """With no stand-in. A container that holds none stays the same object."""
    kind = type(value)
    if kind in (tuple, list, dict) and id(value) not in originals:
        items = list(value.values() if kind is dict else value)
        real = [_real(each, originals) for each in items]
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
        return any(issubclass(type(each), Tracer) for each in fields)
    return issubclass(type(value), Tracer)
