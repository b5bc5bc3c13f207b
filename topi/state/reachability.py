"""Finds all that a function can read: its cells, globals and defaults, and from those the attributes that it names.

It goes by names, not by the flow of values: an attribute is followed on every object that has it, if any code that
was reached names it. So it may find too much, which costs a guard. None of the user's code is run.
"""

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
from topi.state import sources
from topi.state.proxy import Proxy, is_read_only, usable_view
from topi.state.sources import DICT, GLOBALS, MISSING, Accessor, GuardKind, Source, Tracked, contents

DATA = (GuardKind.ARRAY, GuardKind.READ_ONLY_ARRAY, GuardKind.NUMBER, GuardKind.VALUE)
CONTAINERS = (GuardKind.MAPPING, GuardKind.SEQUENCE, GuardKind.SET)
NAMESPACES = (GuardKind.NAMESPACE, GuardKind.CLASS)
LARGEST_INTEGER = 2**62
_MOST_FOUND = 100_000
_MOST_NUMBERS = 64  # A longer row of plain values is one table, whose numbers never become symbols.
_VALUES = (type(None), type(...), str, bytes, numbers.Number, np.generic, np.dtype, range, slice, frozenset)
_UNCALLED = frozenset({
    "__annotate__", "__annotate_func__", "__del__", "__delattr__", "__eq__", "__getstate__", "__hash__",
    "__init_subclass__", "__replace__", "__repr__", "__setattr__", "__setstate__",
})  # fmt: skip
_LEAVES = (dict, list, set, tuple, types.CellType)  # These have no attributes to follow.
_RANDOM_MODULES = frozenset({"random", "numpy.random"})
_ALWAYS_READ = frozenset({"__wrapped__", "_buffers", "_modules", "_parameters"})  # The last are PyTorch's.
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
_KINDS: dict[Any, GuardKind] = {
    dict | types.MappingProxyType: GuardKind.MAPPING,
    list | tuple | collections.deque: GuardKind.SEQUENCE,
    set: GuardKind.SET,
    types.MethodType: GuardKind.RECORD,
    types.FunctionType | types.BuiltinMethodType | types.ModuleType | types.CellType: GuardKind.OBJECT,
    random.SystemRandom: GuardKind.OBJECT,
    random.Random: GuardKind.GENERATOR,
}


class Reachability:
    def __init__(self) -> None:
        self.found: list[Tracked] = []
        """Every object that was reached, each after the holder of its first source."""
        self.names = Names()
        """The names in all the code that was reached."""
        self.definitions: set[int] = set()
        """The functions whose constant defaults belong to an operator's signature, and so cost no guard."""
        self.has_caches = False
        self._by_identity: dict[int, Tracked] = {}
        self._codes: set[types.CodeType] = set()
        self._uses: dict[str, set[Hashable]] = {}

    @property
    def is_endless(self) -> bool:
        """Whether it reaches too much to guard."""
        return len(self.found) > _MOST_FOUND

    @property
    def is_unrepeatable(self) -> bool:
        """Whether running the code may change what can be neither guarded nor put back."""
        streams = (node for node in self.found if node.kind is GuardKind.STREAM and node.stand_in is MISSING)
        return self.is_endless or self.names.draws_from_torch or any(streams)

    @property
    def tells_numbers(self) -> bool:
        """Whether the code could tell a symbol from its number."""
        names = self.names
        held = (node.reached_as for node in self.found if node.kind is GuardKind.NUMBER)
        return names.calls_type or names.compares_numbers or not all(map(names.compared.isdisjoint, held))

    def finish(self) -> None:
        """Expands every object until nothing changes, since names met late may lead on from objects met early."""
        before = None
        while before != (before := self._progress()):
            for node in self.found:  # It grows meanwhile.
                if self.is_endless:
                    return
                self._expand(node)

    def _progress(self) -> int:
        return (
            sum(len(node.reached_as) for node in self.found) + len(self._codes) + len(self.names.attributes)
        )

    def add_root(self, value: object, label: str) -> None:
        self.add(value, label, Source(None, Accessor.ROOT, value))

    def add(self, value: object, label: str, source: Source, name: str | None = None) -> Tracked:
        """`name` is the variable or attribute by which the code gets it from `source`, if that is the only way."""
        holder = source.holder
        if holder is None or (node := holder.parts.get(source[1:])) is None:
            node = self._by_identity.get(id(value)) or self._new(value, label, source)
            if holder is not None:
                holder.parts[source[1:]] = node
            if holder is not None or source not in node.sources:
                node.sources.append(source)
        node.reached_as.add(name)
        return node

    def _new(self, value: object, label: str, source: Source) -> Tracked:
        kind = GuardKind.NAMESPACE if source[1:] in (DICT, GLOBALS) else _kind_of(value)
        self.found.append(node := Tracked(value, label, kind, sources.items_of(value, kind)))
        if kind is GuardKind.GENERATOR:
            node.saved = sources.state_of(value)
        if kind not in (GuardKind.VALUE, GuardKind.NUMBER):
            self._by_identity[id(value)] = node
        self.names.calls_type |= value is type and source.step is not Accessor.TYPE
        return node

    def _part(self, holder: Tracked, name: str) -> Tracked:
        label = holder.label if name.startswith("__") else f"{holder.label}.{name}"
        return self.add(getattr(holder.value, name), label, Source(holder, Accessor.PART, name))

    def _look_up(self, namespace: Tracked, names: Iterable[str], prefix: str) -> None:
        if namespace.kind is GuardKind.MAPPING:  # It was first met as a plain dict, and is followed whole.
            return
        for name in set(names) - namespace.uses:
            namespace.uses.add(name)
            if name in namespace.held and not _is_library(name, value := namespace.held[name]):
                source = Source(namespace, namespace.item_step, name)
                self.add(value, f"{prefix}{name}", source, name if name in self._uses else None)

    def _names_for(self, held: Iterable[object], *, takes_all: bool = False) -> set[str]:
        """Returns the attributes that the code may ask of an object that has those in `held`."""
        named = self.names.attributes
        if not (takes_all or self.names.reflects):
            return named
        return named | {name for name in held if type(name) is str and not name.startswith("__")}

    def _expand(self, node: Tracked) -> None:
        value, kind = node.value, type(node.value)
        if node.kind in CONTAINERS:
            self._expand_items(node)
        elif node.kind is GuardKind.CLASS:
            self._expand_class(node)
        elif kind is np.ndarray and value.dtype == object:
            for item in (item for item in value.flat if not issubclass(type(item), _VALUES)):
                self.add_root(item, f"{node.label}[...]")
        if node.kind not in (*CONTAINERS, GuardKind.OBJECT, GuardKind.RECORD) or kind in _LEAVES:
            return
        if kind is types.FunctionType:
            self._expand_function(node)
        elif issubclass(kind, types.ModuleType):
            self._expand_module(node)
        elif issubclass(kind, GenericFunc):
            if not hasattr(kind, "register_kernel"):  # An operator's functions are followed when they run.
                for function in functions_of(value):
                    self.add_root(function, node.label)
        elif kind is Proxy:  # Something has kept it from an earlier trace.
            self.add_root(value._node.value, node.label)
        elif is_ours(kind.__module__):
            if not issubclass(kind, Tracer | Symbol) and "__wrapped__" in getattr(value, "__dict__", ()):
                self._part(node, "__wrapped__")
        elif issubclass(kind, weakref.ref):
            self.add(weakref.ref.__call__(value), node.label, Source(node, Accessor.REFERENT, None))
        elif kind is contextvars.ContextVar:
            self.add(value.get(MISSING), node.label, Source(node, Accessor.SETTING, None))
        else:
            self._expand_instance(node)

    def _expand_items(self, node: Tracked) -> None:
        for name in node.reached_as:
            node.uses |= self._uses.get(name or "", {Use.WHOLE})
        if is_users(type(node.value).__module__):
            node.uses.add(Use.WHOLE)
        held = node.held
        keys: Iterable[Any] = [use for use in node.uses if not isinstance(use, Use)]
        if Use.WHOLE in node.uses:
            for member in [key for key in held if type(key) not in (int, str) and is_followed(key)]:
                self.add_root(member, f"{node.label}[...]")
            keys = [
                key for key in held if len(held) <= _MOST_NUMBERS or not issubclass(type(held[key]), _VALUES)
            ]
        elif node.kind is GuardKind.SEQUENCE:
            keys = [key % len(held) for key in keys if type(key) is int and -len(held) <= key < len(held)]
        for key in () if node.kind is GuardKind.SET else keys:
            spelled = key if type(key) in (int, str) else "..."
            self.add(held.get(key, MISSING), f"{node.label}[{spelled}]", Source(node, node.item_step, key))

    def _expand_instance(self, node: Tracked) -> None:
        value, kind = node.value, type(node.value)
        for name in next((names for owner, names in _PARTS.items() if issubclass(kind, owner)), ()):
            self._part(node, name)
        users = [base for base in kind.__mro__ if is_users(base.__module__)]
        # A library's code may read these for the user's, by names that are not seen.
        takes_all = (
            node.kind is GuardKind.RECORD
            or issubclass(kind, Mapping | Sequence)
            or csr.is_sparse(value)
            or (bool(users) and hasattr(kind, "__getattr__"))
        )
        may_have_dict = kind.__dictoffset__ or users or kind.__module__ == "_thread"
        if may_have_dict and type(getattr(value, "__dict__", None)) is dict:
            namespace = self._part(node, "__dict__")
            if users or takes_all or kind.__name__.endswith("Namespace"):
                names = self._names_for(namespace.held, takes_all=takes_all)
            else:
                names = (self.names.attributes | _ALWAYS_READ) & namespace.held.keys()
            self._look_up(namespace, names, f"{node.label}.")
        for base in users:
            slots = [name for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType]
            for name in self._names_for(slots, takes_all=takes_all).intersection(slots):
                source, named = Source(node, Accessor.FIELD, name), name if name in self._uses else None
                self.add(getattr(value, name, MISSING), f"{node.label}.{name}", source, named)
        if users:
            self.add(kind, kind.__name__, Source(node, Accessor.TYPE, None), "__class__")
        if kind is functools.cached_property:
            self.names.stored.add(value.attrname)
        if hasattr(kind, "cache_info"):
            self.has_caches = True
            for result in _cached_by(value):
                self.add_root(result, f"{node.label}()")

    def _expand_class(self, node: Tracked) -> None:
        is_called = node.reached_as != {"__class__"}
        hooks = {name for name, member in node.held.items() if name.startswith("__") and _is_method(member)}
        hooks -= _UNCALLED if is_called else _UNCALLED | _CONSTRUCTORS
        # A library's base class may call any method, as PyTorch's calls `forward`.
        bases = node.value.__mro__
        is_driven = any("__call__" in vars(base) and not is_users(base.__module__) for base in bases)
        self._look_up(node, hooks | self._names_for(node.held, takes_all=is_driven), f"{node.label}.")
        if is_called:
            self.names.attributes.update(node.held.get("__match_args__", ()))
        for at, base in enumerate(bases[1:], 1):
            if is_users(base.__module__):
                self.add(
                    base, base.__name__, Source(node, Accessor.BASE, at), None if is_called else "__class__"
                )

    def _expand_module(self, node: Tracked) -> None:
        if is_users(node.value.__name__):
            namespace = self._part(node, "__dict__")
            self._look_up(namespace, self._names_for(namespace.held), f"{node.label}.")
        elif node.value.__name__ in _RANDOM_MODULES:
            self._add_global_generators()
        self.names.calls_type |= node.value is builtins and "type" in self.names.attributes

    def _add_global_generators(self) -> None:
        for generator in (vars(random)["_inst"], np.random.mtrand._rand):
            self.add_root(generator, type(generator).__name__)

    def _expand_function(self, node: Tracked) -> None:
        """Of a library's function, only the user's functions that it wraps are followed."""
        function, code = node.value, node.value.__code__
        if function.__dict__:
            names = self.names.attributes | {"__wrapped__", "registry"}
            self._look_up(self._part(node, "__dict__"), names & function.__dict__.keys(), f"{node.label}.")
        is_own = is_users(function.__globals__.get("__name__"))
        if is_own and code not in self._codes:
            self._codes.add(code)
            self.names.update(names_in(code))
            for name, use in names_in(code).uses:
                self._uses.setdefault(name, set()).add(use)
        for at, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            value = contents(cell)
            if is_own or (callable(value) and is_followed(value)):
                holder = self.add(cell, name, Source(node, Accessor.CELL, at))
                if type(value) is not types.ModuleType or not _is_library(name, value):
                    self.add(value, name, Source(holder, Accessor.CONTENTS, name), name if is_own else None)
        if is_own:
            self._expand_defaults_and_globals(node)

    def _expand_defaults_and_globals(self, node: Tracked) -> None:
        function = node.value
        for name in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, name) or ()
            values = defaults.values() if type(defaults) is dict else defaults
            if any(id(function) not in self.definitions or not _is_constant(default) for default in values):
                self.add(defaults, node.label, Source(node, Accessor.FIELD, name))
        used, namespace = names_in(function.__code__), self._part(node, "__globals__")
        names = {name for name in used.globals if name in namespace.held or not hasattr(builtins, name)}
        if used.evaluates:
            names |= {name for name in namespace.held if not name.startswith("__")}
        self._look_up(namespace, names, "")
        compared = (namespace.held.get(name, getattr(builtins, name, None)) for name in used.compared_types)
        self.names.calls_type |= not all(map(_is_never_stood_for, compared))
        for name in used.imports:
            package = function.__globals__.get("__package__")
            for spelled in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
                if (module := sys.modules.get(spelled)) is not None and is_users(spelled):
                    self.add_root(module, spelled)
        # Libraries keep these for the whole process, so they are followed wherever code names them.
        variables = used.globals | used.imports | {*function.__code__.co_freevars}
        if variables & _RANDOM_MODULES or used.chains & {("np", "random"), ("numpy", "random")}:
            self._add_global_generators()
        if (variables | used.attributes) & {"environ", "getenv"}:
            self.add_root(os.environ, "os.environ")


def functions_of(generic: GenericFunc[Any, Any]) -> list[object]:
    """The user's implementations and conditions."""
    known = (generic._default, *generic._overrides.ranked, *scope.scoped_overrides(generic))
    return list(filter(is_followed, (function for own in known for function in (own.function, own.when))))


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
    for kinds, found in _KINDS.items():
        if issubclass(kind, kinds):
            return found
    if kind.__module__.startswith("numpy.random") and hasattr(kind, "standard_normal"):
        return GuardKind.GENERATOR
    if _is_array(value):
        return GuardKind.READ_ONLY_ARRAY if is_read_only(value) else GuardKind.ARRAY
    if is_users(kind.__module__):
        return GuardKind.RECORD if is_compared_by_value(value) else GuardKind.OBJECT
    is_stream = issubclass(kind, Iterator) or kind.__module__ in ("queue", "_queue")
    return GuardKind.STREAM if is_stream and not issubclass(kind, io.IOBase) else GuardKind.OBJECT


def _is_array(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, np.ndarray | Exported | bytearray | array.array | memoryview):
        return True
    if is_ours(kind.__module__) or csr.is_sparse(value):
        return False
    is_frame = kind.__module__.startswith("pandas") and hasattr(kind, "__array__")
    return is_frame or hasattr(kind, "__dlpack__") or usable_view(value) is not None


def _is_library(name: str, value: object) -> bool:
    """Whether it is an imported module or class, which no program rebinds. Guarding those would slow every call."""
    if type(value) is types.ModuleType:
        return not is_users(value.__name__) and (name == "np" or value.__name__.endswith(name))
    is_class = type(value) is type and value.__name__ == name
    return is_class and value.__module__ != "builtins" and not is_followed(value)


def _is_never_stood_for(kind: object) -> bool:
    plain = (bool, dict, list, set, slice, str, tuple, Tensor)
    return isinstance(kind, type) and (kind in plain or is_followed(kind))


def _is_method(value: object) -> bool:
    return isinstance(value, types.FunctionType | classmethod | staticmethod) or hasattr(value, "__wrapped__")


def _is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return issubclass(type(value), _VALUES) or (type(value) is type and not is_followed(value))
