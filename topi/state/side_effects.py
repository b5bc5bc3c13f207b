"""What a traced function writes to the objects that it reaches: how that is foreseen, found, and undone or kept."""

import gc
import operator
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from schedules.ir.symbols import Symbol
from targets.runtime import transfers
from topi.core.aliasing import WriteError
from topi.core.code import Names, Use, is_followed, names_in
from topi.core.tracer import Tracer
from topi.state import sources
from topi.state.proxy import Proxy, elements_of, has_elements, usable_view
from topi.state.reachability import DATA, NAMESPACES, Reachability
from topi.state.sources import DICT, GLOBALS, MISSING, Accessor, GuardKind, Tracked


class Tripwire:
    """Stands for an iterator or a queue, and ends the trace before anything is taken or put."""

    def __init__(self, node: Tracked) -> None:
        self._node, self._is_tripped = node, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._node.value)

    def _trip(self, *_: object) -> NoReturn:
        self._is_tripped = True  # The function may catch the error.
        raise WriteError(f"It uses {self._node.label}.")

    __getattr__ = __iter__ = __next__ = _trip


class Change(NamedTuple):
    step: Accessor
    key: Any
    old: object
    new: object


def may_write(node: Tracked, names: Names, *, may_add: bool = True) -> bool:
    """Whether the code has a statement that would change it, or if `may_add` give it a new attribute."""
    match node.kind:
        case GuardKind.GENERATOR:
            methods = (name for name in names.attributes if name[0] != "_" and hasattr(node.value, name))
            return any(methods) or any(source.key == "__self__" for source in node.sources if source.holder)
        case GuardKind.ARRAY | GuardKind.MAPPING | GuardKind.SEQUENCE | GuardKind.SET:
            return not names.changed.isdisjoint(node.reached_as)
        case GuardKind.CLASS:
            return any(names.may_assign(name) for (_, name), part in node.parts.items() if part.kind in DATA)
        case GuardKind.NAMESPACE if any(source[1:] == DICT for source in node.sources):
            return any(map(names.may_assign, node.uses if may_add else node.uses & node.held.keys()))
    if GLOBALS in node.parts:
        return names_in(node.value.__code__).assigns_globals
    return any(
        name in names.nonlocals if step is Accessor.CONTENTS else names.may_assign(name)
        for step, name in node.parts
        if step in (Accessor.FIELD, Accessor.CONTENTS)
    )


def changes(node: Tracked, names: Names) -> list[Change]:
    """Returns its places that hold something else now. Names that the code never assigns to are left out."""
    found = [
        Change(step, name, part.value, sources.read(node.current, step, name))
        for (step, name), part in node.parts.items()
        if step in (Accessor.FIELD, Accessor.CONTENTS) and names.may_assign(name)
    ]
    if _may_have_other_items(node):
        now, is_named = sources.items_of(node.current, node.kind), node.kind in NAMESPACES
        for key in filter(names.may_assign, node.uses) if is_named else node.held | now:
            if (old := node.held.get(key, MISSING)) is not (new := now.get(key, MISSING)):
                found.append(Change(node.item_step, key, old, new))
    return [
        change
        for change in found
        if change.new is not (part.current if (part := node.parts.get(change[:2])) else change.old)
        and change.new is not change.old
    ]


def _may_have_other_items(node: Tracked) -> bool:
    if node.kind is GuardKind.SEQUENCE:  # It may be long, so it is compared before it is copied.
        now = list(node.current)
        return len(now) != len(node.held) or any(map(operator.is_not, now, node.held.values()))
    return Use.WHOLE in node.uses if node.kind is GuardKind.MAPPING else bool(node.uses)


def is_written(node: Tracked, names: Names) -> bool:
    """Adding to a log counts only if a tracer is added."""
    if node.kind is GuardKind.STREAM:
        return node.stand_in is not MISSING and node.stand_in._is_tripped
    if node.kind is GuardKind.GENERATOR:
        return bool(sources.state_of(node.current) != node.saved)
    if node.saved is not None:
        return not has_elements(node.value, node.saved)
    stored = [change.new for change in changes(node, names)]
    return holds_tracer(stored) if node.is_log else bool(stored)


def undo(node: Tracked, names: Names) -> None:
    """Puts back only what no other thread can have written. A private copy is simply dropped."""
    if not node.is_private:
        _repair(node, names, lambda change: _without_tracer(node, change))
    elif node.has_readers:
        return
    elif node.saved is None or not is_written(node, names):
        _repair(node, names, lambda change: change.old)
    elif node.kind is GuardKind.GENERATOR:
        getattr(node.value, "bit_generator", node.value).__setstate__(pickle.loads(node.saved))
    elif (view := usable_view(node.value)) is None or isinstance(node.value, np.ndarray):
        elements_of(node.value)[...] = node.saved
    else:
        transfers.copy(view, transfers.host_view(node.saved))


def pass_on(walk: Reachability) -> bool:
    """Adds to each log what was added to its private copy. False if another copy has been changed."""
    copies = [node for node in walk.found if node.has_readers and node.is_private]
    if any(changes(node, walk.names) for node in copies if not node.is_log):
        return False
    originals = {id(node.stand_in): node.value for node in copies}
    for log in (node for node in copies if node.is_log):
        added = [_real(change.new, originals) for change in changes(log, walk.names) if change.old is MISSING]
        if added:
            (log.value.update if log.kind is GuardKind.SET else log.value.extend)(added)
    return True


def remove_stand_ins(walk: Reachability) -> None:
    """Takes stand-ins out of the places that held them, and out of any that the function has stored them in."""
    for node in walk.found:
        if type(node.stand_in) in (Proxy, Symbol, Tripwire):
            node.replace(MISSING)
    for node in walk.found:
        if node.stand_in is MISSING:
            _repair(node, walk.names, lambda change: _real(change.new, {}))


def _repair(node: Tracked, names: Names, wanted: Callable[[Change], object]) -> None:
    found = changes(node, names)
    for change in (
        reversed(found) if node.kind is GuardKind.SEQUENCE else found
    ):  # Deleting moves later items.
        if (value := wanted(change)) is not change.new:
            sources.write(node.value, change.step, change.key, value)


def _without_tracer(node: Tracked, change: Change) -> object:
    if not holds_tracer(change.new):
        return change.new
    return MISSING if node.kind is GuardKind.SEQUENCE else change.old


def _real(value: Any, originals: dict[int, object]) -> object:
    """Replaces each stand-in by the real thing. A container that holds none stays the same object."""
    kind = type(value)
    if kind in (tuple, list, dict) and id(value) not in originals:
        items = list(value.values() if kind is dict else value)
        real = [_real(item, originals) for item in items]
        if any(a is not b for a, b in zip(real, items, strict=True)):
            return dict(zip(value, real, strict=True)) if kind is dict else kind(real)
    if kind is Symbol:
        return value._now
    return value._array if kind is Proxy else originals.get(id(value), value)


def holds_tracer(value: Any) -> bool:
    if type(value) is dict:
        value = list(value.values())
    if issubclass(type(value), tuple | list):
        return any(map(holds_tracer, value))
    if is_followed(value) and not callable(value):
        fields = [*gc.get_referents(value), *getattr(value, "__dict__", {}).values()]
        return any(issubclass(type(field), Tracer) for field in fields)
    return issubclass(type(value), Tracer)
