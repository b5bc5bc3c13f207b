"""Pickles a generic function by reference where it can be imported, and else by value.

`__main__` is in between: `pickle` refers to its functions, which suits `multiprocessing`, while cloudpickle
copies them, which suits a cluster. A generic function there follows the pickler by travelling in two plain
functions, its couriers, which can be found under its own name. One would not do: an override may refer to
the generic function, which must therefore exist before its state is read.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import attrs

from genericfunc import registry
from genericfunc.locking import LOCK
from genericfunc.origins import NATIVE_LOCATION, Run

if TYPE_CHECKING:
    from genericfunc.function import GenericFunc

    Function = GenericFunc[..., Any]

# Loading a pickle again, or in the process that made it, must not make a second function of one name.
_by_serial: WeakValueDictionary[bytes, Function] = WeakValueDictionary()


class _State(NamedTuple):
    attributes: dict[str, Any]
    default: registry.Registration
    overrides: list[registry.Registration]


class _Deferred:
    """Stands for `function`, and is pickled as `describe(function)`."""

    def __init__(self, function: Function, describe: Callable[[Function], object]) -> None:
        self.function = function
        self.describe = describe

    def __reduce__(self) -> tuple[Any, ...]:
        return _identity, (self.describe(self.function),)


class Couriers:
    """Functions that return their generic function if pickled by reference, and its parts if by value."""

    def __init__(self, function: Function) -> None:
        self.label = _courier(function, "label", _label)
        self.state = _courier(function, "state", _state)


def reduce(function: Function) -> str | tuple[Any, ...]:
    if _is_native(function):
        return _find_native, (function.__module__, function.name)
    if not _is_found(function):
        return _shell, (_label(function),), _state(function), None, None, _fill
    if function.__module__ != "__main__":
        return function.__qualname__
    return _receive_shell, (function._couriers.label,), function._couriers.state, None, None, _receive_state


def is_importable(function: Function) -> bool:
    """Say whether it always goes by reference, and so without its overrides."""
    return _is_native(function) or (function.__module__ != "__main__" and _is_found(function))


def _is_native(function: Function) -> bool:
    return NATIVE_LOCATION in getattr(function.__wrapped__, "__dict__", ())


def _is_found(function: Function) -> bool:
    found: object = sys.modules.get(function.__module__)
    for part in function.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is function


def _find_native(module: str, name: str) -> Any:
    """Machine code cannot go by value, so the other process imports the module that defines it."""
    importlib.import_module(module)
    return registry.find(name)


def _courier(function: Function, name: str, describe: Callable[[Function], object]) -> Callable[[], Any]:
    load = _Deferred(function, describe)

    def courier() -> Any:
        return load

    courier.__module__ = function.__module__
    courier.__qualname__ = f"{function.__qualname__}._couriers.{name}"
    return courier


def _receive_shell(courier: Callable[[], Any]) -> Function:
    load = courier()
    return load.function if isinstance(load, _Deferred) else _shell(load)


def _receive_state(function: Function, courier: Callable[[], Any]) -> None:
    load = courier()
    if not isinstance(load, _Deferred):
        _fill(function, load)


def _identity(value: object) -> object:
    return value


def _label(function: Function) -> tuple[type[Function], bytes]:
    serial: bytes = vars(function).setdefault("_serial", os.urandom(16))
    _by_serial[serial] = function
    return type(function), serial


def _state(function: Function) -> _State:
    # What an imported module registered by name is a plugin's, which the other process loads for itself.
    local = [each for each in function._overrides.ranked if not (each.by_name and each.run.importing)]
    portable = [attrs.evolve(each, run=Run(each.run.module), by_name=False) for each in local]
    return _State(function.__getstate__(), attrs.evolve(function._default, run=Run()), portable)


def _shell(label: tuple[type[Function], bytes]) -> Function:
    cls, serial = label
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
        function.__setstate__(state.attributes)
        function._own_default = state.default
        if "_overrides" not in vars(function):
            function._overrides = registry.define_copy(function.name, function, state.default)
        outdated = [each for each in function._overrides._own if not each.by_name]
        function._overrides.change(state.overrides, outdated)
