"""The Python side of the C interface: it admits a compiled plugin, and does what `_capi.c` hands on.

Every compiled plugin has this module's name and the signature of `connect` built in, so neither can change.
"""

import os
import sys
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from genericfunc import registry, scope
from genericfunc.errors import ArgumentError, PluginError
from genericfunc.function import GenericFunc, register
from genericfunc.origins import NATIVE_LOCATION, Location
from genericfunc.target import Target

_ANY_ARGUMENTS = Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)

get = registry.find
new_target = Target
current_target = scope.current_target


def get_include() -> str:
    """Return the folder that holds `genericfunc.h` and `genericfunc.hpp`."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "include")


def connect(module: str, abi_version: int, table_bytes: int) -> object:
    """Return the capsule for `module`, whose header had this version and a table of this size."""
    try:
        import genericfunc._capi as _capi
    except ImportError as error:
        raise PluginError(
            f"{module} needs the C interface of genericfunc, which was installed without it. "
            "Install a C compiler and Python's headers, then reinstall genericfunc.",
            name=module,
        ) from error
    if abi_version != _capi.ABI_VERSION:
        raise PluginError(
            f"{module} was built for version {abi_version} of genericfunc's C interface (ABI), and the installed "
            f"genericfunc has version {_capi.ABI_VERSION}. Rebuild it against the headers in {get_include()}.",
            name=module,
        )
    if table_bytes > _capi.TABLE_BYTES:
        raise PluginError(
            f"{module} was built against a newer genericfunc, whose C interface (ABI) has more functions. "
            f"Upgrade genericfunc, or rebuild it against the headers in {get_include()}.",
            name=module,
        )
    return _capi.open_table(sys.modules[__name__], registry.functions)


def label(function: Callable[..., object], module: str, name: str, file: bytes, line: int) -> None:
    """Give a new native function what the registry and `explain` read from a Python one."""
    vars(function).update(__module__=module, __name__=name, __qualname__=name, __signature__=_ANY_ARGUMENTS)
    vars(function)[NATIVE_LOCATION] = Location(module.partition(".")[0], os.fsdecode(file), line)


def represent(function: Callable[..., object]) -> str:
    return f"<native function {function.__name__} at {getattr(function, NATIVE_LOCATION)}>"


def define(name: str, default: Callable[..., object]) -> GenericFunc[..., object]:
    return GenericFunc(default, name)


def register_func(
    generic: GenericFunc[..., object] | str,
    key: str,
    function: Callable[..., object],
    when: Callable[..., object] | None,
    name: str | None,
    priority: int,
    replace: int,
) -> None:
    options: dict[str, Any] = {"when": when, "name": name, "priority": priority, "override": bool(replace)}
    if isinstance(generic, str):
        register(generic, key, function, **options)
    else:
        generic.register(key, function, **options)


def enter_target(target: object) -> None:
    scope.enter_target(_checked(target))


def leave_target(target: object) -> None:
    scope.leave_target(_checked(target))


def _checked(target: object) -> Target:
    if not isinstance(target, Target):
        raise ArgumentError(f"Only a Target can be entered or left, not {target!r}.")
    return target
