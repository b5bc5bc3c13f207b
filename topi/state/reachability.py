"""Finds all that a function can read: its cells, globals and defaults, and from those the attributes that it names.

It goes by names, not by the flow of values: an attribute is followed on every object that has it, if any code that
was reached names it. So it may find too much, which costs a guard. None of the user's code is run.
"""

from __future__ import annotations

import array
import builtins
import collections
import contextvars
import functools
import gc
import io
import numbers
import os
import random
import sys
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from genericfunc import GenericFunc, scope
from schedules.ir import dtypes
from schedules.ir.symbols import Symbol
from schedules.te import Tensor
from targets.runtime.dlpack import Exported
from topi.core import csr
from topi.core.code import Names, Use, is_compared_by_value, is_followed, is_ours, is_users, names_in
from topi.core.tracer import Tracer
from topi.state.proxy import Proxy, usable_view
from topi.state.sources import MISSING, Accessor, GuardKind, Source, Tracked, contents, state_of

LARGEST_INTEGER = 2**62
_MOST_FOUND = 100_000
_MOST_NUMBERS = 64  # A longer row of plain values is one table, whose numbers never become symbols.
_VALUES = (type(None), type(...), str, bytes, numbers.Number, np.generic, np.dtype, range, slice, frozenset)
_UNCALLED = frozenset({
    "__annotate__", "__annotate_func__", "__del__", "__delattr__", "__eq__", "__getstate__", "__hash__",
    "__init_subclass__", "__replace__", "__repr__", "__setattr__", "__setstate__",
})  # fmt: skip
_DATA = (GuardKind.ARRAY, GuardKind.NUMBER, GuardKind.VALUE)
_NUMPYS_RANDOM = {("np", "random"), ("numpy", "random")}
_TORCHS_RANDOM = ("bernoulli", "multinomial", "normal", "rand")
_ALWAYS_READ = frozenset({"__wrapped__", "_buffers", "_modules", "_parameters"})  # The last are PyTorch's.
_THREADS = frozenset({"Thread", "ThreadPool", "ThreadPoolExecutor", "Timer", "start_new_thread", "submit"})
_CONSTRUCTORS = frozenset({"__attrs_post_init__", "__init__", "__new__", "__post_init__"})
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    functools.singledispatchmethod: ("dispatcher",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Reachability:
    def __init__(self) -> None:
        self.found: list[Tracked] = []
        """Every object that was reached, each after the holder of its first source."""
        self.stored: set[str] | None = set()
        """The names that the code may assign to; None if it computes them."""
        self.definitions: set[int] = set()
        """The functions whose constant defaults belong to an operator's signature, and so cost no guard."""
        self.needs_originals = False
        """Whether it could tell a private copy by its address, or hand one to a thread that it starts."""
        self.starts_threads = self.tells_numbers = False
        """Whether the code could tell a symbol from its number."""
        self.calls_type = False
        self.is_endless = False
        """Whether it reaches too much to guard."""
        self.streams: list[Tracked] = []
        """Iterators and queues, from which nothing can be taken and put back."""
        self.draws_unseen = self.has_stand_ins = self.has_caches = False
        self._by_identity: dict[int, Tracked] = {}
        self._codes: set[types.CodeType] = set()
        self._attributes, self._compared = set[str](), set[str]()
        self._changed, self._nonlocals = set[str](), set[str]()
        self._uses: dict[str, set[Hashable]] = collections.defaultdict(set)
        self._reflects = False
        self._edits = 0

    def _add_root(self, value: object, label: str) -> None:
        self.add(value, label, Source(None, Accessor.ROOT, value))

    def finish(self) -> None:
        """Expands every object until nothing changes, since names met late may lead on from objects met early."""
        done = -1
        while done != self._edits and not self.is_endless:
            done = self._edits
            for node in self.found:  # It grows meanwhile.
                self._expand(node)
                if len(self.found) > _MOST_FOUND:
                    self.is_endless = True
                    break
        self.tells_numbers |= self.calls_type or any(
            node.kind is GuardKind.NUMBER and not self._compared.isdisjoint(node.reached_as)
            for node in self.found
        )

    def may_write(self, found: Tracked, *, may_add: bool = True) -> bool:
        """Whether the code has a statement that would change it, or if `may_add` give it a new attribute."""
        names: set[Any]
        match found.kind:
            case GuardKind.GENERATOR:
                is_bound = any(source.key == "__self__" for source in found.sources if source.holder)
                return is_bound or any(hasattr(found.value, x) for x in self._attributes if x[0] != "_")
            case GuardKind.ARRAY | GuardKind.MAPPING | GuardKind.SEQUENCE | GuardKind.SET:
                return not self._changed.isdisjoint(found.reached_as)
            case GuardKind.CELL:
                return found.label in self._nonlocals
            case GuardKind.CLASS:
                names = {name for (_, name), part in found.parts.items() if part.kind in _DATA}
            case GuardKind.NAMESPACE:
                names = found.uses if any(source.key == "__dict__" for source in found.sources) else set()
                names = names if may_add else names & found.held.keys()
            case _ if (Accessor.PART, "__globals__") in found.parts:
                return names_in(found.value.__code__).assigns_globals
            case _:
                names = {name for step, name in found.parts if step is Accessor.FIELD}
        return bool(names if self.stored is None else names & self.stored)

    def add(self, value: object, label: str, source: Source, name: str | None = None) -> Tracked:
        holder = source.holder
        if holder is None or (found := holder.parts.get(source[1:])) is None:
            if (found := self._by_identity.get(id(value))) is None:
                found = self._new(value, label, source)
            if holder is not None or source not in found.sources:
                found.sources.append(source)
            if holder is not None:
                holder.parts[source[1:]] = found
        if name not in found.reached_as:
            found.reached_as.add(name)
            self._edits += 1
        return found

    def _new(self, value: Any, label: str, source: Source) -> Tracked:
        is_namespace = source.step is Accessor.PART and source.key in ("__dict__", "__globals__")
        found = Tracked(value, label, GuardKind.NAMESPACE if is_namespace else _kind_of(value))
        if found.kind in (GuardKind.NAMESPACE, GuardKind.MAPPING):
            found.held = dict(dict.items(value)) if isinstance(value, dict) else dict(value)
        elif found.kind is GuardKind.CLASS:
            found.held = dict(vars(value))
        elif found.kind in (GuardKind.SEQUENCE, GuardKind.SET):
            found.held = (set if found.kind is GuardKind.SET else list)(value)
        elif found.kind is GuardKind.GENERATOR:
            found.held = state_of(value)
        elif found.kind is GuardKind.OBJECT:
            kind = type(value)
            self.calls_type |= value is type and source.step is not Accessor.TYPE
            self.has_stand_ins |= kind in (Symbol, Proxy)
            is_stream = issubclass(kind, Iterator) or kind.__module__ in ("queue", "_queue")
            if is_stream and not (is_users(kind.__module__) or issubclass(kind, io.IOBase)):
                self.streams.append(found)
        if found.kind not in (GuardKind.VALUE, GuardKind.NUMBER):
            self._by_identity[id(value)] = found
        self.found.append(found)
        return found

    def _part(self, holder: Tracked, name: str) -> Tracked:
        label = holder.label if name.startswith("__") else f"{holder.label}.{name}"
        if (known := holder.parts.get((Accessor.PART, name))) is not None:
            return known
        return self.add(getattr(holder.value, name), label, Source(holder, Accessor.PART, name))

    def _expand(self, found: Tracked) -> None:
        value, kind = found.value, type(found.value)
        if found.kind in (GuardKind.MAPPING, GuardKind.SEQUENCE, GuardKind.SET):
            self._expand_items(found)
        elif found.kind is GuardKind.CLASS:
            self._expand_class(found)
        elif kind is np.ndarray and value.dtype == object:
            for item in (item for item in value.flat if not issubclass(type(item), _VALUES)):
                self._add_root(item, f"{found.label}[...]")
        if found.kind in (*_DATA, GuardKind.NAMESPACE, GuardKind.CLASS, GuardKind.CELL):
            return
        if kind is types.FunctionType:
            self._expand_function(found)
        elif issubclass(kind, types.ModuleType):
            self._expand_module(found)
        elif issubclass(kind, GenericFunc):
            if not hasattr(kind, "register_kernel"):  # An operator's functions are followed when they run.
                for function in functions_of(value):
                    self._add_root(function, found.label)
        elif kind is Proxy:  # Something has kept it from an earlier trace.
            self._add_root(value._watched.array, found.label)
        elif is_ours(kind.__module__):
            if not issubclass(kind, Tracer | Symbol) and "__wrapped__" in getattr(value, "__dict__", ()):
                self._part(found, "__wrapped__")
        elif issubclass(kind, weakref.ref):
            self.add(weakref.ref.__call__(value), found.label, Source(found, Accessor.REFERENT, None), None)
        elif kind is contextvars.ContextVar:
            self.add(value.get(MISSING), found.label, Source(found, Accessor.SETTING, None))
        elif found.kind is not GuardKind.GENERATOR and found not in self.streams:
            for name in next((names for owner, names in _PARTS.items() if issubclass(kind, owner)), ()):
                self._part(found, name)
            self._expand_instance(found)
            if kind is functools.cached_property and self.stored is not None:
                self.stored.add(value.attrname)
            if hasattr(kind, "cache_info"):
                self.has_caches = True
                for result in _cached_by(value):
                    self._add_root(result, f"{found.label}()")

    def _expand_items(self, found: Tracked) -> None:
        for name in found.reached_as:
            found.uses |= {Use.WHOLE} if name is None or self._reflects_on(name) else self._uses[name]
        if is_users(type(found.value).__module__):
            found.uses.add(Use.WHOLE)
        held, step = found.held, Accessor.KEY if found.kind is GuardKind.MAPPING else Accessor.INDEX
        keys: Iterable[Any] = [use for use in found.uses if not isinstance(use, Use)]
        if found.kind is not GuardKind.SEQUENCE and Use.WHOLE in found.uses:
            for member in [key for key in held if type(key) is not str and is_followed(key)]:
                self._add_root(member, f"{found.label}[...]")
        if found.kind is GuardKind.SET:
            return
        if Use.WHOLE in found.uses:
            keys = held if step is Accessor.KEY else range(len(held))
            if len(held) > _MOST_NUMBERS:
                keys = [key for key in keys if not issubclass(type(held[key]), _VALUES)]
        elif step is Accessor.INDEX:
            keys = [key % len(held) for key in keys if type(key) is int and -len(held) <= key < len(held)]
        for key in keys:
            item = held.get(key, MISSING) if step is Accessor.KEY else held[key]
            spelled = key if type(key) in (int, str) else "..."
            self.add(item, f"{found.label}[{spelled}]", Source(found, step, key))

    def _reflects_on(self, name: str) -> bool:
        return self._reflects and not self._uses[name]

    def _look_up(self, namespace: Tracked, names: Iterable[str], prefix: str) -> None:
        step = Accessor.MEMBER if namespace.kind is GuardKind.CLASS else Accessor.KEY
        if namespace.kind is GuardKind.MAPPING:  # It was first met as a plain dict, and is followed whole.
            return
        for name in set(names) - namespace.uses:
            namespace.uses.add(name)
            if name in namespace.held and not _is_library(name, value := namespace.held[name]):
                named = name if name in self._uses else None
                self.add(value, f"{prefix}{name}", Source(namespace, step, name), named)

    def _names_for(self, held: Iterable[object], *, takes_all: bool = False) -> set[str]:
        if not (takes_all or self._reflects):
            return self._attributes
        return self._attributes | {name for name in held if type(name) is str and not name.startswith("__")}

    def _expand_instance(self, found: Tracked) -> None:
        value, kind = found.value, type(found.value)
        users = [base for base in kind.__mro__ if is_users(base.__module__)]
        # A library's code may read these for the user's, by names that are not seen.
        takes_all = (
            found.kind is GuardKind.RECORD
            or issubclass(kind, Mapping | Sequence)
            or csr.is_sparse(value)
            or (bool(users) and hasattr(kind, "__getattr__"))
        )
        if type(getattr(value, "__dict__", None) if kind.__dictoffset__ or users else None) is dict or (
            kind.__module__ == "_thread" and hasattr(value, "__dict__")
        ):
            namespace = self._part(found, "__dict__")
            is_open = bool(users) or takes_all or kind.__name__.endswith("Namespace")
            names = self._names_for(namespace.held, takes_all=takes_all) if is_open else self._attributes
            if not is_open:
                names = (names | _ALWAYS_READ) & namespace.held.keys()
            self._look_up(namespace, names, f"{found.label}.")
        for base in users:
            slots = [name for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType]
            for name in self._names_for(slots, takes_all=takes_all).intersection(slots):
                source = Source(found, Accessor.FIELD, name)
                named = name if name in self._uses else None
                self.add(getattr(value, name, MISSING), f"{found.label}.{name}", source, named)
        if users:
            self.add(kind, kind.__name__, Source(found, Accessor.TYPE, None), "__class__")

    def _expand_class(self, found: Tracked) -> None:
        is_called = found.reached_as != {"__class__"}
        hooks = {name for name, member in found.held.items() if name.startswith("__") and _is_method(member)}
        hooks -= _UNCALLED if is_called else _UNCALLED | _CONSTRUCTORS
        # A library's base class may call any method, as PyTorch's calls `forward`.
        bases = found.value.__mro__
        is_driven = any("__call__" in vars(base) and not is_users(base.__module__) for base in bases)
        self._look_up(found, hooks | self._names_for(found.held, takes_all=is_driven), f"{found.label}.")
        self._note(Names(attributes=set(found.held.get("__match_args__", ())) if is_called else set()))
        for at, base in enumerate(bases[1:], 1):
            if is_users(base.__module__):
                self.add(
                    base, base.__name__, Source(found, Accessor.BASE, at), None if is_called else "__class__"
                )

    def _expand_module(self, found: Tracked) -> None:
        module, prefix = found.value, f"{found.label}."
        if is_users(module.__name__):
            namespace = self._part(found, "__dict__")
            self._look_up(namespace, self._names_for(namespace.held), prefix)
        elif module.__name__ in ("random", "numpy.random"):
            for generator in _global_generators():
                self._add_root(generator, type(generator).__name__)
        self.calls_type |= module is builtins and "type" in self._attributes

    def _expand_function(self, found: Tracked) -> None:
        function = found.value
        if function.__dict__:
            names = self._attributes | {"__wrapped__", "registry"}
            self._look_up(self._part(found, "__dict__"), names & function.__dict__.keys(), f"{found.label}.")
        is_own = is_users(function.__globals__.get("__name__"))
        code = function.__code__
        if is_own and code not in self._codes:
            self._codes.add(code)
            self._note(names_in(code))
        for at, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            if is_own or (callable(contents(cell)) and is_followed(contents(cell))):
                holder = self.add(cell, name, Source(found, Accessor.CELL, at))
                if type(value := contents(cell)) is not types.ModuleType or not _is_library(name, value):
                    self.add(value, name, Source(holder, Accessor.CONTENTS, None), name if is_own else None)
        if not is_own:
            return
        for name in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, name) or ()
            values = defaults.values() if type(defaults) is dict else defaults
            if any(id(function) not in self.definitions or not _is_constant(default) for default in values):
                self.add(defaults, found.label, Source(found, Accessor.FIELD, name))
        used, namespace = names_in(code), self._part(found, "__globals__")
        names = {name for name in used.globals if name in namespace.held or not hasattr(builtins, name)}
        if used.evaluates:
            names |= {name for name in namespace.held if not name.startswith("__")}
        self._look_up(namespace, names, "")
        for name in used.compared_types:
            self.calls_type |= not _is_never_stood_for(
                namespace.held.get(name, getattr(builtins, name, None))
            )
        for name in used.imports:
            package = function.__globals__.get("__package__")
            for spelled in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
                if (module := sys.modules.get(spelled)) is not None and is_users(spelled):
                    self._add_root(module, spelled)
        for owner in _stateful(used, function):
            self._add_root(owner, type(owner).__name__)

    def _note(self, names: Names) -> None:
        self._edits += not self._attributes >= names.attributes or bool(names.uses)
        self._attributes |= names.attributes
        self._compared |= names.compared
        self._changed |= names.changed
        self._nonlocals |= names.nonlocals
        self.starts_threads |= not (names.globals | names.attributes).isdisjoint(_THREADS)
        self.needs_originals |= self.starts_threads or "id" in names.globals
        for name, use in names.uses:
            self._uses[name].add(use)
        self._reflects |= names.reflects
        self.draws_unseen |= any(a == "torch" and b.startswith(_TORCHS_RANDOM) for a, b in names.chains)
        self.calls_type |= names.calls_type
        self.tells_numbers |= names.compares_numbers
        if not (names.globals | names.attributes).isdisjoint(("__dict__", "__setattr__", "setattr", "vars")):
            self.stored = None
        elif self.stored is not None:
            self.stored |= names.stored


def functions_of(generic: GenericFunc[Any, Any]) -> list[object]:
    """The user's implementations and conditions."""
    known = (generic._default, *generic._overrides.ranked, *scope.scoped_overrides(generic))
    return list(filter(is_followed, (function for own in known for function in (own.function, own.when))))


def _stateful(names: Names, function: types.FunctionType) -> Iterator[object]:
    """What libraries keep for the whole process, where this code names it."""
    variables = names.globals | names.imports | {*function.__code__.co_freevars}
    spelled = variables | names.attributes
    if not {"random", "numpy.random"}.isdisjoint(variables) or names.chains & _NUMPYS_RANDOM:
        yield from _global_generators()
    if not spelled.isdisjoint(("environ", "getenv")):
        yield os.environ


def _global_generators() -> tuple[object, ...]:
    return vars(random)["_inst"], np.random.mtrand._rand


def _cached_by(function: object) -> list[object]:
    """The results that a `functools.cache` holds, as far as they can change. It has no other way to tell."""
    held = [referent for referent in gc.get_referents(function) if referent is not function.__dict__]
    tables = [referent for referent in held if type(referent) is dict]
    own = tables[-1] if tables else {}  # Its own table comes after any results that it lists one by one.
    held = [*(referent for referent in held if referent is not own), *own.values()]
    return [
        referent
        for referent in held
        if type(referent) in (dict, list)
        or issubclass(type(referent), Proxy | np.ndarray | Exported)
        or (is_followed(referent) and not callable(referent))
    ]


def _kind_of(value: Any) -> GuardKind:
    kind = type(value)
    if kind is float or (kind is int and abs(value) < LARGEST_INTEGER):
        return GuardKind.NUMBER
    if issubclass(kind, np.generic) and kind is not np.bool_ and value.dtype.name in dtypes.STORED:
        return GuardKind.NUMBER
    if value is MISSING or issubclass(kind, _VALUES):
        return GuardKind.VALUE
    if issubclass(kind, type):
        return GuardKind.CLASS if is_users(value.__module__) else GuardKind.OBJECT
    for kinds, found in _KINDS:
        if issubclass(kind, kinds):
            return found
    if is_ours(kind.__module__) or kind in (types.FunctionType, types.ModuleType):
        return GuardKind.OBJECT
    if issubclass(kind, types.MethodType | types.BuiltinMethodType):
        return GuardKind.RECORD if kind is types.MethodType else GuardKind.OBJECT
    if kind.__module__.startswith("numpy.random") and hasattr(kind, "standard_normal"):
        return GuardKind.GENERATOR
    is_array = kind.__module__.startswith("pandas") and hasattr(kind, "__array__")
    if is_array or ((hasattr(kind, "__dlpack__") or usable_view(value)) and not csr.is_sparse(value)):
        return GuardKind.ARRAY
    return GuardKind.RECORD if is_compared_by_value(value) and is_users(kind.__module__) else GuardKind.OBJECT


_KINDS: tuple[tuple[Any, GuardKind], ...] = (
    ((np.ndarray, Exported, bytearray, array.array, memoryview), GuardKind.ARRAY),
    ((dict, types.MappingProxyType), GuardKind.MAPPING),
    ((list, tuple, collections.deque), GuardKind.SEQUENCE),
    (set, GuardKind.SET),
    (types.CellType, GuardKind.CELL),
    (random.SystemRandom, GuardKind.OBJECT),
    (random.Random, GuardKind.GENERATOR),
)


def _is_library(name: str, value: object) -> bool:
    """Whether it is an imported module or class, which no program rebinds. Guarding those would slow every call."""
    if type(value) is types.ModuleType:
        return not is_users(value.__name__) and (name == "np" or value.__name__.endswith(name))
    is_class = type(value) is type and value.__name__ == name
    return is_class and value.__module__ != "builtins" and not is_followed(value)


def _is_never_stood_for(kind: object) -> bool:
    if not isinstance(kind, type):
        return False
    return kind in (bool, dict, list, set, slice, str, tuple, Tensor) or is_followed(kind)


def _is_method(value: object) -> bool:
    return isinstance(value, types.FunctionType | classmethod | staticmethod) or hasattr(value, "__wrapped__")


def _is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return issubclass(type(value), _VALUES) or (type(value) is type and not is_followed(value))
