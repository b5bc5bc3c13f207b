"""Where it runs: building kernels, and the interfaces of a back end."""

import importlib
from typing import TYPE_CHECKING, Any

from targets.backend import Compiler, Facts, find_device, get_compiler, get_device, get_facts, import_dlpack
from targets.errors import CompileError, DeviceError, OutOfMemoryError, UnsupportedError
from targets.runtime.device import Device, View

if TYPE_CHECKING:
    from targets.builder import Kernel, build
    from targets.cache import stats
    from targets.machine import available, diagnose, facts, synchronize

__all__ = [
    "CompileError", "Compiler", "Device", "DeviceError", "Facts", "Kernel", "OutOfMemoryError",
    "UnsupportedError", "View", "available", "build", "diagnose", "facts", "find_device", "get_compiler", "get_device",
    "get_facts", "import_dlpack", "stats", "synchronize",
]  # fmt: skip

# These load on first use, because making a target imports its back end and so this package.
_HOMES = {
    **dict.fromkeys(("Kernel", "build"), "builder"),
    **dict.fromkeys(("available", "diagnose", "facts", "synchronize"), "machine"),
    "stats": "cache",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'targets' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(f"targets.{_HOMES[name]}"), name))

    def __dir__() -> list[str]:
        return __all__
