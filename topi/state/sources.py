"""The graph of what a function can reach: a `Tracked` for each object, and a `Source` for each place that holds it."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import pickle
from collections.abc import Callable, Hashable, Mapping
from types import CellType, MappingProxyType
from typing import Any, NamedTuple

import attrs

from topi.core.code import Use

MISSING: Any = object()
"""What an empty place holds."""

_BUILT_INS = (collections.OrderedDict, dict, MappingProxyType, list, collections.deque, set)


class Accessor(enum.Enum):
    """How to get from an object to a part of it: the source of that expression, given the object and a key."""

    ROOT = "{1}"
    ARGUMENT = "objects[{1}]"
    ITEM = "{0}[{1}]"
    KEY = "lookup({0}, {1})"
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


GLOBALS, DICT = (Accessor.PART, "__globals__"), (Accessor.PART, "__dict__")


class GuardKind(enum.Enum):
    """What a guard tests of an object."""

    VALUE = "its type and its value"
    NUMBER = "its type, and unless it has varied its value"
    ARRAY = "its layout, and its elements if Python has seen them"
    READ_ONLY_ARRAY = "its identity, and that it is still read-only"
    OBJECT = "its identity"
    RECORD = "its type, since an equal one may stand for it"
    MAPPING = "its type, and if it is read whole its keys"
    SEQUENCE = "its type and its length"
    SET = "its members"
    NAMESPACE = "the absence of the names that it lacks"
    CLASS = "its identity, and the absence of the names that it lacks"
    GENERATOR = "its identity; a function that draws random numbers from it cannot be compiled"
    STREAM = "its identity; what is taken from an iterator or a queue cannot be put back"


class Source(NamedTuple):
    """A place that holds an object: a part of `holder`, or else a root or an argument."""

    holder: Tracked | None
    step: Accessor
    key: Any

    @property
    def is_assignable(self) -> bool:
        """An item of a tuple counts if the tuple can be replaced by another."""
        if self.holder is None:
            return False
        kind = type(self.holder.value)
        if self.step is Accessor.ITEM and issubclass(kind, tuple):
            return (kind is tuple or hasattr(kind, "_fields")) and self.holder.is_replaceable
        if self.step is Accessor.PART:
            return self.key == "args" and issubclass(kind, functools.partial)
        if self.step is Accessor.KEY:
            return issubclass(kind, dict)
        return self.step in (Accessor.ITEM, Accessor.MEMBER, Accessor.FIELD, Accessor.CONTENTS)


@attrs.define(eq=False)
class Tracked:
    """An object that the function can reach."""

    value: Any
    label: str
    """How the user would spell it."""
    kind: GuardKind
    held: dict[Any, Any]
    """The items of a container or a namespace, as they were when it was found."""
    saved: Any = None
    """A random generator's state when it was found, or an array's elements from before Python first saw them."""
    sources: list[Source] = attrs.field(factory=list)
    parts: dict[tuple[Accessor, Any], Tracked] = attrs.field(factory=dict)
    reached_as: set[str | None] = attrs.field(factory=set)
    """The names under which code can get it; None for any other way."""
    uses: set[Any] = attrs.field(factory=set)
    """How a container is used, as in `Names.uses`; or the names that are looked up in a namespace."""
    stand_in: Any = MISSING
    """What its places hold instead while a function is traced: a proxy, a symbol or a private copy."""
    has_readers: bool = False
    """Whether other threads may have it, so that nothing is written to the original."""
    as_value: Callable[[Any], object] | None = None
    """While it has a proxy, this gives the graph's value for that, or None if NumPy is to do the arithmetic."""

    @property
    def current(self) -> Any:
        return self.value if self.stand_in is MISSING else self.stand_in

    @property
    def item_step(self) -> Accessor:
        if self.kind in (GuardKind.NAMESPACE, GuardKind.SEQUENCE):
            return Accessor.ITEM
        return Accessor.MEMBER if self.kind is GuardKind.CLASS else Accessor.KEY

    @property
    def is_private(self) -> bool:
        """Whether every change to `current` is the trace's own."""
        return not self.has_readers or self.stand_in is not MISSING

    @property
    def is_replaceable(self) -> bool:
        return all(source.is_assignable for source in self.sources)

    @property
    def is_log(self) -> bool:
        """Whether the code only adds to it, and never reads it."""
        return self.kind in (GuardKind.SEQUENCE, GuardKind.SET) and self.uses <= {Use.APPEND}

    def replace(self, stand_in: object) -> None:
        """Puts `stand_in` in every place that has not been assigned to since. `MISSING` puts the original back."""
        known = self.value, self.current
        now = self.value if stand_in is MISSING else stand_in
        if stand_in is not MISSING:  # It is set for as long as a place may hold it, in case of an interrupt.
            self.stand_in = stand_in
        for holder, step, key in (source for source in self.sources if source.is_assignable):
            assert holder is not None
            if isinstance(holder.value, tuple) and step is Accessor.ITEM:
                items = [*holder.current[:key], now, *holder.current[key + 1 :]]
                is_back = all(a is b for a, b in zip(items, holder.value, strict=True))
                holder.replace(MISSING if is_back else tuple.__new__(type(holder.value), items))
            elif holder.is_private and any(read(holder.current, step, key) is held for held in known):
                write(holder.current, step, key, now)
        self.stand_in = stand_in


def items_of(value: Any, kind: GuardKind) -> dict[Any, Any]:
    """Returns a shallow copy of any container as a dict. The members of a set are their own keys."""
    match kind:
        case GuardKind.MAPPING | GuardKind.NAMESPACE:
            return dict(_built_in(value).items(value))
        case GuardKind.CLASS:
            return dict(vars(value))
        case GuardKind.SEQUENCE:
            return dict(enumerate(value))
    return {member: member for member in set(value)} if kind is GuardKind.SET else {}


def lookup(mapping: Mapping[Any, object], key: Hashable) -> object:
    """Looks a key up without running ``__missing__`` or any method of a user's subclass."""
    return dict.get(mapping, key, MISSING) if isinstance(mapping, dict) else mapping.get(key, MISSING)


def contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def read(holder: Any, step: Accessor, key: Any) -> object:
    if step is Accessor.ITEM:
        with contextlib.suppress(LookupError):
            return holder[key]
        return MISSING
    if step in (Accessor.KEY, Accessor.MEMBER):
        return lookup(holder if step is Accessor.KEY else vars(holder), key)
    return contents(holder) if step is Accessor.CONTENTS else getattr(holder, key, MISSING)


def write(holder: Any, step: Accessor, key: Any, value: object) -> None:
    """Assigns without running a user's ``__setattr__`` or ``__setitem__``. `MISSING` deletes."""
    action, assigned = ("del", ()) if value is MISSING else ("set", (value,))
    if step is Accessor.PART:
        holder.__setstate__((holder.func, value, holder.keywords, vars(holder)))
    elif step not in (Accessor.ITEM, Accessor.KEY):
        name = "cell_contents" if step is Accessor.CONTENTS else key
        getattr(type if step is Accessor.MEMBER else object, f"__{action}attr__")(holder, name, *assigned)
    elif (owner := _built_in(holder)) is set:
        (set.add if assigned else set.discard)(holder, key)
    else:
        if owner in (list, collections.deque):  # It may have become too short to have the place.
            owner.extend(holder, assigned * (key + 1 - len(holder)))
        getattr(owner, f"__{action}item__")(holder, key, *assigned)


def _built_in(container: object) -> Any:
    return next(kind for kind in _BUILT_INS if isinstance(container, kind))


def state_of(generator: Any) -> bytes:
    return pickle.dumps(getattr(generator, "bit_generator", generator).__getstate__())
