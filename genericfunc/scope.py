"""What one thread or task has entered, and the caches of the choices made there.

The scope is one context variable that holds an immutable tuple: a table, the entered targets, the scoped
overrides and the active traces. The table maps each generic function to what it calls. Scopes that must
choose alike share a table, and the tables belong to the set of scoped overrides, so they die with it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar
from weakref import WeakSet

from genericfunc.errors import InvalidValueError
from genericfunc.hitpath import Table, attach
from genericfunc.locking import LOCK

if TYPE_CHECKING:
    from genericfunc.registry import Amendment, Registration
    from genericfunc.target import Target

T = TypeVar("T")

MOST_TABLES = 256
MOST_FUNCTIONS_IN_A_TABLE = 4096

ScopedOverride: TypeAlias = "tuple[object, tuple[Registration, ...]]"
"""A generic function, and its scoped override under each key."""
_Targets: TypeAlias = "tuple[Target, _Targets] | None"
_Traces: TypeAlias = tuple[list[Any], ...]

_serials = itertools.count()


class OverrideStack:
    """A stack of scoped overrides, with the tables of the choices made under it, by target.

    `amended` has the registrations of another process, for which this one works, by the name of each table.
    """

    __slots__ = ("amended", "outer", "serial", "stack", "traced", "untraced")

    def __init__(
        self,
        outer: OverrideStack | None = None,
        *added: ScopedOverride,
        amended: Mapping[str, Amendment] | None = None,
    ) -> None:
        self.amended: Mapping[str, Amendment] = outer.amended if outer else amended or {}
        self.outer = outer
        self.stack: tuple[ScopedOverride, ...] = added + (outer.stack if outer else ())
        self.serial = next(_serials)
        self.untraced: dict[str, Table] = {}
        self.traced: dict[str, Table] = {}

    def without(self, removed: ScopedOverride) -> OverrideStack:
        if self.outer is None:
            return self
        if self.stack[0] is removed:
            return self.outer
        return OverrideStack(self.outer.without(removed), self.stack[0])


_Scope: TypeAlias = "tuple[Table, _Targets, OverrideStack, _Traces]"


def _scope(targets: _Targets, overrides: OverrideStack, traces: _Traces) -> _Scope:
    tables = overrides.traced if traces else overrides.untraced
    identity = targets[0]._identity if targets else ""
    table = tables.get(identity)
    if table is None:
        if len(tables) >= MOST_TABLES:
            tables.clear()
        table = tables[identity] = Table()
    return table, targets, overrides, traces


NO_OVERRIDES = OverrideStack()
_OUTERMOST = _scope(None, NO_OVERRIDES, ())
_variable: ContextVar[_Scope] = ContextVar("genericfunc.scope", default=_OUTERMOST)
_read, _write = _variable.get, _variable.set
attach(_variable)

_epoch = 0
_filled: WeakSet[Table] = WeakSet()
_default_target: Target | None = None


def choices() -> Hashable:
    """Return a token that changes whenever any choice for any given target could.

    Read it before making the choices that are to be cached under it. It keeps no override alive.
    """
    return _epoch, _read()[2].serial


def invalidate() -> None:
    """Forget every choice of every function. Call it after the change that makes them stale."""
    global _epoch
    with LOCK:
        _epoch += 1
        tables = list(_filled)
        _filled.clear()
        for table in tables:
            table.clear()


def fill(function: object, bind: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Return `bind()`, and keep it as what `function` calls under the current choices."""
    table = _read()[0]
    with LOCK:
        if len(table) >= MOST_FUNCTIONS_IN_A_TABLE:
            table.clear()
        _filled.add(table)
        stamp = table.stamp
    bound = bind()
    table.put(stamp, function, bound)
    return bound


def entered_target() -> Target | None:
    """Return the innermost target of a `with` block, ignoring the process's default."""
    targets = _read()[1]
    return targets[0] if targets else None


def current_target() -> Target | None:
    targets = _read()[1]
    return targets[0] if targets else _default_target


def set_default_target(target: Target | None) -> None:
    global _default_target
    with LOCK:
        _default_target = target
        invalidate()


def enter_target(target: Target) -> Target:
    _, targets, overrides, traces = _read()
    _write(_scope((target, targets), overrides, traces))
    return target


def leave_target(target: Target, *exception: object) -> None:
    _, targets, overrides, traces = _read()
    outer = targets[1] if targets and targets[0] is target else _without(targets, target)
    _write(_scope(outer, overrides, traces))


def _without(targets: _Targets, target: Target) -> _Targets:
    # Generators that yield inside `with` blocks can leave them in any order.
    if targets is None:
        raise InvalidValueError(f"The target '{target}' is being left by a thread or task that is not in it.")
    return targets[1] if targets[0] == target else (targets[0], _without(targets[1], target))


def scoped_overrides(function: object) -> list[Registration]:
    """Return the scoped overrides of `function`, innermost first."""
    return [override for owner, own in _read()[2].stack if owner is function for override in own]


def enter_override(override: ScopedOverride) -> None:
    _, targets, overrides, traces = _read()
    _write(_scope(targets, OverrideStack(overrides, override), traces))


def leave_override(override: ScopedOverride) -> None:
    _, targets, overrides, traces = _read()
    _write(_scope(targets, overrides.without(override), traces))


def current_overrides() -> OverrideStack:
    return _read()[2]


@contextlib.contextmanager
def assigned(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable this value until the block ends."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def under(overrides: OverrideStack) -> Iterator[None]:
    """Put these in the place of the current ones."""
    _, targets, _, traces = _read()
    token = _write(_scope(targets, overrides, traces))
    try:
        yield
    finally:
        _variable.reset(token)


def active_traces() -> _Traces:
    return _read()[3]


def set_traces(traces: _Traces) -> None:
    _, targets, overrides, _ = _read()
    _write(_scope(targets, overrides, traces))
