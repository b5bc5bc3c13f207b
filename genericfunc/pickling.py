"""Pickles a generic function by reference where it can be imported, and else by value.

`__main__` is in between. `pickle` can only refer to its functions, which suits `multiprocessing`, while a cluster's
workers lack them, so cloudpickle must copy them. A generic function there follows the pickler by travelling in two
plain functions, its carriers, which can be found under its own name. One would not do: an override may refer to the
generic function, which must therefore exist before its state is read.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import attrs

from genericfunc import registry
from genericfunc.locking import LOCK
from genericfunc.origins import NATIVE_LOCATION, Run
from genericfunc.registry import BUILT_IN_PRIORITY, Amendment, OverrideTable, Registration

if TYPE_CHECKING:
    from genericfunc.function import GenericFunc

    Function = GenericFunc[..., Any]

# Loading a pickle again, or in the process that made it, must not make a second function of one name.
_by_serial: WeakValueDictionary[bytes, Function] = WeakValueDictionary()


class _State(NamedTuple):
    attributes: dict[str, Any]
    default: Registration
    overrides: list[Registration]


class _Payload:
    """Is pickled as the call that `describe(function)` spells out."""

    def __init__(self, function: Function, describe: Callable[[Function], tuple[object, ...]]) -> None:
        self.function, self.describe = function, describe

    def __reduce__(self) -> tuple[object, ...]:
        return self.describe(self.function)


def carriers(function: Function) -> SimpleNamespace:
    """Return two functions. Unpickling them by value makes and fills a copy; by reference it does nothing."""

    def carrier(name: str, payload: _Payload) -> Callable[[], object]:
        def carry() -> object:
            return payload

        carry.__module__, carry.__qualname__ = "__main__", f"{function.__qualname__}._carriers.{name}"
        return carry

    return SimpleNamespace(
        shell=carrier("shell", _Payload(function, _reduce_shell)),
        state=carrier("state", _Payload(function, lambda function: (_fill, (function, _state(function))))),
    )


def reduce(function: Function) -> str | tuple[object, ...]:
    if _is_native(function):
        return _find_native, (function.__module__, function.name)
    if not _is_found(function):
        return *_reduce_shell(function), _state(function), None, None, _fill
    if function.__module__ != "__main__":
        return function.__qualname__
    return _receive, (function._carriers.shell,), function._carriers.state, None, None, _discard


def _is_importable(function: Function) -> bool:
    """Say whether it always goes by reference, and so without its overrides."""
    return _is_native(function) or (function.__module__ != "__main__" and _is_found(function))


def _is_native(function: Function) -> bool:
    return NATIVE_LOCATION in getattr(function.__wrapped__, "__dict__", ())


def _is_found(function: Function) -> bool:
    found: object = sys.modules.get(function.__module__)
    for part in function.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is function


def _find_native(module: str, name: str) -> object:
    """Machine code cannot go by value, so the other process imports the module that defines it."""
    importlib.import_module(module)
    return registry.find(name)


def _receive(carrier: Callable[[], _Payload | Function]) -> Function:
    return carried.function if isinstance(carried := carrier(), _Payload) else carried


def _discard(function: Function, carrier: object) -> None:
    """Unpickling the carrier has done the work."""


def _reduce_shell(function: Function) -> tuple[object, ...]:
    serial: bytes = vars(function).setdefault("_serial", os.urandom(16))
    _by_serial[serial] = function
    return _shell, (type(function), serial)


def _state(function: Function) -> _State:
    # What an imported module registered by name is a plugin's, which the other process loads for itself.
    local = [own for own in function._overrides.ranked if not (own.by_name and own.run.importing)]
    portable = [attrs.evolve(override, run=Run(override.run.module), by_name=False) for override in local]
    return _State(function.__getstate__(), attrs.evolve(function._default, run=Run()), portable)


def _shell(cls: type[Function], serial: bytes) -> Function:
    with LOCK:
        function = _by_serial.get(serial)
        if function is None:
            function = _by_serial[serial] = cls.__new__(cls)
            vars(function).update(_serial=serial, _is_copy=True)
        return function


def _fill(function: Function, state: _State) -> None:
    if not vars(function).get("_is_copy"):
        return
    with LOCK:
        vars(function).update(state.attributes)
        function._own_default = state.default
        if "_overrides" not in vars(function):
            function._overrides = registry.define_copy(function.name, function, state.default)
        outdated = [old for old in function._overrides._own if not old.by_name]
        function._overrides.change(state.overrides, outdated)


def amendments(packages: Collection[str]) -> dict[str, Amendment]:
    """Return, by each table's name, the changes that a process would lack if it only imported `packages`."""
    found = {}
    with LOCK:
        for name, overrides in list(registry.tables.items()):
            function = registry.functions.get(name)
            if function is not None and _is_importable(function):
                tables = [value for value in vars(function).values() if isinstance(value, OverrideTable)]
                found.update({table.name: _of_imported(function, table, packages) for table in tables})
            else:  # It takes all its other overrides along.
                named = (own for own in overrides.ranked if own.by_name and not _is_loaded(own, "", packages))
                found[name] = Amendment(tuple(named))
    return {name: amendment for name, amendment in found.items() if any(amendment)}


def _of_imported(function: Function, table: OverrideTable, packages: Collection[str]) -> Amendment:
    home, ranked, default = function.__module__, table.ranked, function._default
    added = tuple(override for override in ranked if not _is_loaded(override, home, packages))
    withdrawn = table.withdrawn and table.withdrawn - {override.slot for override in ranked}
    is_replaced = table is function._overrides and default is not registry.tables[function.name].definition
    is_sent = is_replaced and not _is_loaded(default, home, packages)
    return Amendment(added, withdrawn, default if is_sent else None)


def _is_loaded(override: Registration, home: str, packages: Collection[str]) -> bool:
    """Say whether importing `home` and `packages` makes this registration."""
    if override.priority == BUILT_IN_PRIORITY and override.location.package in packages:
        return True
    run = override.run
    return run.importing and (run.module == home or run.module.partition(".")[0] in packages)
