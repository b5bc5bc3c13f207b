"""Where it runs: building kernels, and the interfaces of a back end."""

from typing import TYPE_CHECKING

from targets.backend import (
    Compiler,
    Facts,
    Occupancy,
    Resources,
    facts,
    find_device,
    get_compiler,
    get_device,
    get_facts,
    import_cuda_interface,
    import_dlpack,
    use_stream,
)
from targets.errors import CompileError, DeviceError, NoCompilerError, OutOfMemoryError, UnsupportedError
from targets.lazy import lazy_exports
from targets.runtime.device import Device, View

if TYPE_CHECKING:
    from targets.builder import Kernel, build
    from targets.cache import stats
    from targets.machine import available, diagnose, synchronize
else:
    __getattr__ = lazy_exports(__name__, "cache", "builder", "machine")

__all__ = [
    "CompileError", "Compiler", "Device", "DeviceError", "Facts", "Kernel", "NoCompilerError", "Occupancy",
    "OutOfMemoryError", "Resources", "UnsupportedError", "View", "available", "build", "diagnose", "facts",
    "find_device", "get_compiler", "get_device", "get_facts", "import_cuda_interface", "import_dlpack",
    "stats", "synchronize", "use_stream",
]  # fmt: skip
