"""Private copies of a function and of what it reaches, for a trace while other threads run.

Stand-ins and the function's writes then go to the copies, where no other thread meets them. What can also be reached
by a way that is not copied, such as a class, stays shared.
"""

import collections
import contextlib
import copy
import functools
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from topi.core.code import is_ours, is_users, names_in
from topi.state.sources import DICT, GLOBALS, MISSING, Accessor, GuardKind, Tracked, contents, write

_CONTAINERS = (dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque)
_CODE = (types.CellType, types.FunctionType, types.ModuleType, functools.partial)
_WRAPPED = Accessor.PART, "__wrapped__"


def shared_among(found: Sequence[Tracked], private: Collection[int]) -> set[Tracked]:
    """Returns the objects whose originals the code can reach. `private` has the ids of the roots that are copied."""
    held = [key for node in found if node.kind in (GuardKind.MAPPING, GuardKind.SET) for key in node.held]
    keys = {id(key() if type(key) is weakref.ref else key) for key in held}
    seeds = [
        node
        for node in found
        if (id(node.value) not in private and any(source.holder is None for source in node.sources))
        or (node.parts and (id(node.value) in keys or not _can_copy(node)))
    ]
    return _closure(seeds, _reached_by)


def make_copies(found: Sequence[Tracked], wanted: Iterable[Tracked], shared: Collection[Tracked]) -> None:
    """Copies each object that is `wanted`, and all that leads to one. None of those may be `shared`."""
    holders = collections.defaultdict[Tracked, list[Tracked]](list)
    for node in found:
        for part in _reached_by(node):
            holders[part].append(node)
    needed = _closure(wanted, holders.__getitem__)
    needed |= {node.parts[GLOBALS] for node in needed if GLOBALS in node.parts}
    needed = {node for node in needed if node not in shared and _can_copy(node)}

    def own(node: Tracked) -> Any:
        if node in needed and node.stand_in is MISSING and not isinstance(node.value, tuple):
            node.stand_in = _copy_of(node, own)
        return node.current

    for node in found:  # An instance comes before its namespace.
        own(node)
    for node in (node for node in found if node in needed and node.stand_in is not MISSING):
        node.replace(node.stand_in)


def _closure(seeds: Iterable[Tracked], step: Callable[[Tracked], Iterable[Tracked]]) -> set[Tracked]:
    pending, seen = list(seeds), set[Tracked]()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += step(node)
    return seen


def _reached_by(node: Tracked) -> list[Tracked]:
    """A function reaches only those of its module's globals that it names."""
    parts = [part for source, part in node.parts.items() if source != GLOBALS]
    if (namespace := node.parts.get(GLOBALS)) is not None:
        names = names_in(node.value.__code__)
        parts += [
            part for (_, name), part in namespace.parts.items() if name in names.globals or names.evaluates
        ]
    return parts


def _can_copy(node: Tracked) -> bool:
    kind: Any = type(node.value)
    if kind is types.MethodType:
        return not isinstance(node.value.__self__, tuple)
    if kind in (*_CONTAINERS, *_CODE, tuple, types.SimpleNamespace) or _is_jitted(node):
        return True
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    if node.kind is GuardKind.GENERATOR:
        return not is_users(kind.__module__)
    is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    return is_plain and bool(node.parts) and kind.__module__ != "builtins" and not is_ours(kind.__module__)


def _is_jitted(node: Tracked) -> bool:
    """In a trace, a jitted function only calls its own function, whose copy can therefore stand for it."""
    return type(node.value).__module__ == "topi.graph.compiler.jit" and _WRAPPED in node.parts


class _ModuleCopy:
    """A module's own ``__dict__`` cannot be assigned to."""


def _copy_of(node: Tracked, own: Callable[[Tracked], Any]) -> Any:
    """Copies an object with the contents that the walk saw, since those are what the guard tests."""
    value = node.value
    kind: Any = type(value)

    def part(step: Accessor, key: Any, otherwise: Any = None) -> Any:
        return own(node.parts[step, key]) if (step, key) in node.parts else otherwise

    made: Any
    if kind is collections.defaultdict:
        return kind(value.default_factory, node.held)
    if kind is collections.deque:
        return kind(node.held.values(), value.maxlen)
    if kind in _CONTAINERS:
        return kind(node.held.values() if kind is list else node.held)
    if node.kind is GuardKind.GENERATOR:
        return copy.deepcopy(value)
    if _is_jitted(node):
        return part(*_WRAPPED)
    if kind is types.MethodType:
        return kind(part(Accessor.PART, "__func__"), part(Accessor.PART, "__self__"))
    if kind is functools.partial:
        made, function = kind(value.func), part(Accessor.PART, "func")
        made.__setstate__((function, value.args, part(Accessor.PART, "keywords"), {**vars(value)}))
        return made
    if kind is types.CellType:
        held = next((inner.value for inner in node.parts.values()), contents(value))
        return kind() if held is MISSING else kind(held)
    if kind is types.FunctionType:
        cells = tuple(part(Accessor.CELL, at, cell) for at, cell in enumerate(value.__closure__ or ()))
        made = kind(value.__code__, part(*GLOBALS, value.__globals__), None, value.__defaults__, cells)
        for name in ("__kwdefaults__", "__module__", "__name__", "__qualname__"):
            setattr(made, name, getattr(value, name))
    else:
        made = _ModuleCopy() if kind is types.ModuleType else kind.__new__(kind)
        for slot in (slot for base in type(made).__mro__ for slot in vars(base).values()):
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # It is empty, or read-only.
                    slot.__set__(made, slot.__get__(value))
    if kind is types.SimpleNamespace:
        vars(made).update(node.parts[DICT].held)
        node.parts[DICT].stand_in = vars(made)
    elif hasattr(value, "__dict__"):
        write(made, Accessor.FIELD, "__dict__", part(*DICT, dict(vars(value))))
    return made
