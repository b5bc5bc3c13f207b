"""Devices, their memory and arrays, and the launching of compiled kernels.

The public names are what a back end may need beyond `targets.Device`: the host, the kernel cache and the settings.
"""

from typing import TYPE_CHECKING

from targets.lazy import lazy_exports

if TYPE_CHECKING:
    from targets.cache import compiled
    from targets.runtime.dlpack import ExchangeError
    from targets.runtime.executable import Launch, Shortcut
    from targets.runtime.externs import check_filled
    from targets.runtime.host import HOST, HostKernel, has_room, host_lacks, load_on_host
    from targets.runtime.transfers import stand_in
    from targets.settings import MAX_THREADS, c_compiler, num_threads
else:
    __getattr__ = lazy_exports(
        __name__,
        "settings",
        "runtime.host",
        "cache",
        "runtime.dlpack",
        "runtime.executable",
        "runtime.externs",
        "runtime.transfers",
    )

__all__ = [
    "HOST",
    "MAX_THREADS",
    "ExchangeError",
    "HostKernel",
    "Launch",
    "Shortcut",
    "c_compiler",
    "check_filled",
    "compiled",
    "has_room",
    "host_lacks",
    "load_on_host",
    "num_threads",
    "stand_in",
]  # fmt: skip
