"""The objects that a function can reach, each with the places that hold it and what it held when it was found."""

from __future__ import annotations

import collections
import enum
import functools
import random
from collections.abc import Hashable, Iterator, Mapping
from types import CellType
from typing import Any, NamedTuple

import attrs

from topi.core.code import Use

MISSING: Any = object()


class Accessor(enum.Enum):
    """How to get from an object to a part of it: the source of that expression, given the object and a key."""

    ROOT = "{1}"
    ARGUMENT = "objects[{1}]"
    KEY = "lookup({0}, {1})"
    INDEX = "{0}[{1}]"
    MEMBER = "{0}.__dict__[{1}]"
    FIELD = "getattr({0}, {1}, MISSING)"
    CONTENTS = "contents({0})"
    PART = "getattr({0}, {1})"
    """An attribute that cannot be assigned to, such as a method's function."""
    REFERENT = "{0}()"
    SETTING = "{0}.get(MISSING)"
    CELL = "{0}.__closure__[{1}]"
    TYPE = "type({0})"
    BASE = "{0}.__mro__[{1}]"


class GuardKind(enum.Enum):
    """What a guard tests of an object."""

    VALUE = "its type and its value"
    NUMBER = "its type, and unless it has varied its value"
    ARRAY = "its layout or its contents"
    OBJECT = "its identity"
    RECORD = "its type"
    """An object for which an equal one may stand."""
    MAPPING = "its type, and if it is read whole its keys"
    SEQUENCE = "its type and its length"
    SET = "its members"
    NAMESPACE = "the absence of the names that it lacks"
    CLASS = "its identity, and the absence of the names that it lacks"
    CELL = "nothing"
    GENERATOR = "nothing, and a function that draws from it cannot be compiled"


class Source(NamedTuple):
    """A place that holds an object: a part of `holder`, or else a root or an argument."""

    holder: Tracked | None
    step: Accessor
    key: Any

    @property
    def is_assignable(self) -> bool:
        if self.holder is not None and isinstance(self.holder.value, tuple) and self.step is Accessor.INDEX:
            kind = type(self.holder.value)
            return (kind is tuple or hasattr(kind, "_fields")) and self.holder.is_replaceable
        if self.step is Accessor.PART and self.key == "args":
            return self.holder is not None and isinstance(self.holder.value, functools.partial)
        if self.step is Accessor.KEY:
            return self.holder is not None and isinstance(self.holder.value, dict)
        return self.step in (Accessor.INDEX, Accessor.MEMBER, Accessor.FIELD, Accessor.CONTENTS)


@attrs.define(eq=False)
class Tracked:
    """An object that the function can reach."""

    value: Any
    label: str
    """How the user would spell it."""
    kind: GuardKind
    held: Any = None
    """A shallow copy of a container, or the state of a random generator."""
    sources: list[Source] = attrs.field(factory=list)
    parts: dict[tuple[Accessor, Any], Tracked] = attrs.field(factory=dict)
    reached_as: set[str | None] = attrs.field(factory=set)
    """The names under which code can get it; None for any other way."""
    uses: set[Hashable] = attrs.field(factory=set)
    """How a container is used, as in `Names.uses`; or the names that are looked up in a namespace."""
    stand_in: Any = MISSING
    """What its places hold instead while a function is traced: a proxy, a symbol or a private copy."""
    has_readers: bool = False
    """Whether other threads may have it, so that nothing is written to the original."""

    @property
    def current(self) -> Any:
        return self.value if self.stand_in is MISSING else self.stand_in

    @property
    def is_private(self) -> bool:
        """Whether every change to `current` is the trace's own."""
        return not self.has_readers or self.stand_in is not MISSING

    @property
    def is_replaceable(self) -> bool:
        return all(source.is_assignable for source in self.sources)

    @property
    def is_only_appended_to(self) -> bool:
        return self.kind in (GuardKind.SEQUENCE, GuardKind.SET) and self.uses <= {Use.APPEND}

    def replace(self, stand_in: object) -> None:
        """Puts `stand_in` in every place that has not been assigned to since. `MISSING` puts the original back."""
        known = self.value, self.current
        now = self.value if stand_in is MISSING else stand_in
        if stand_in is not MISSING:  # It is set for as long as a place may hold it, in case of an interrupt.
            self.stand_in = stand_in
        for holder, step, key in (source for source in self.sources if source.is_assignable):
            assert holder is not None
            if isinstance(holder.value, tuple) and step is Accessor.INDEX:
                items = [*holder.current[:key], now, *holder.current[key + 1 :]]
                is_back = all(a is b for a, b in zip(items, holder.value, strict=True))
                holder.replace(MISSING if is_back else tuple.__new__(type(holder.value), items))
            elif holder.is_private and any(read(holder.current, step, key) is held for held in known):
                write(holder.current, step, key, now)
        self.stand_in = stand_in

    def changes(self, stored: set[str] | None) -> Iterator[tuple[Accessor, Any, Any]]:
        """Yields each of its slots that was assigned to, with the old value. `stored` are the names to look at."""
        before: dict[tuple[Accessor, Any], Any] = {
            source: part.value
            for source, part in self.parts.items()
            if source[0] is Accessor.CONTENTS
            or (source[0] is Accessor.FIELD and (stored is None or source[1] in stored))
        }
        if self.kind is GuardKind.CELL and stored is not None and self.label not in stored:
            return
        if self.kind in (GuardKind.NAMESPACE, GuardKind.CLASS):
            step = Accessor.KEY if self.kind is GuardKind.NAMESPACE else Accessor.MEMBER
            names = self.uses if stored is None else self.uses & stored
            before |= {(step, name): self.held.get(name, MISSING) for name in names}
        elif self.kind is GuardKind.MAPPING and Use.WHOLE in self.uses:
            before |= {
                (Accessor.KEY, key): self.held.get(key, MISSING) for key in (*self.held, *self.current)
            }
        for (step, key), old in before.items():
            now, part = read(self.current, step, key), self.parts.get((step, key))
            if now is not old and (part is None or now is not part.current):
                yield step, key, old

    def has_other_items(self) -> bool:
        """Whether the items of a list, a deque or a set have changed."""
        if self.kind is GuardKind.SET:
            return bool(self.current != self.held)
        if self.kind is not GuardKind.SEQUENCE or isinstance(self.value, tuple):
            return False
        return len(self.current) != len(self.held) or any(
            now is not old and now is not getattr(self.parts.get((Accessor.INDEX, at)), "stand_in", MISSING)
            for at, (now, old) in enumerate(zip(list(self.current), self.held, strict=False))
        )

    def added(self) -> list[Any]:
        """Returns the new items of a container that is only appended to."""
        return (
            list(self.current - self.held)
            if self.kind is GuardKind.SET
            else [*self.current][len(self.held) :]
        )

    def extend(self, container: Any, items: Any) -> None:
        (container.update if self.kind is GuardKind.SET else container.extend)(items)


def lookup(mapping: Mapping[Any, Any], key: Hashable) -> Any:
    """Looks a key up without running ``__missing__`` or any method of a user's subclass."""
    return dict.get(mapping, key, MISSING) if isinstance(mapping, dict) else mapping.get(key, MISSING)


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def read(holder: Any, step: Accessor, key: Any) -> Any:
    match step:
        case Accessor.KEY:
            return lookup(holder, key)
        case Accessor.MEMBER:
            return vars(holder).get(key, MISSING)
        case Accessor.INDEX:
            return holder[key] if key < len(holder) else MISSING
        case Accessor.CONTENTS:
            return contents(holder)
    return getattr(holder, key, MISSING)


def write(holder: Any, step: Accessor, key: Any, value: object) -> None:
    """Assigns without running a user's ``__setattr__`` or ``__setitem__``. `MISSING` deletes."""
    if step is Accessor.PART:
        holder.__setstate__((holder.func, value, holder.keywords, vars(holder)))
        return
    owner: Any = object
    if step is Accessor.CONTENTS:
        key = "cell_contents"
    elif step is Accessor.MEMBER:
        owner = type
    elif step is not Accessor.FIELD:
        kinds = (collections.OrderedDict, dict, list, collections.deque)
        owner = next(kind for kind in kinds if isinstance(holder, kind))
    action = "item" if step in (Accessor.KEY, Accessor.INDEX) else "attr"
    if value is MISSING:
        getattr(owner, f"__del{action}__")(holder, key)
    else:
        getattr(owner, f"__set{action}__")(holder, key, value)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return (
        generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state(False)
    )


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
