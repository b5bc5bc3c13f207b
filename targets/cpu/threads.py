"""Loads the thread pool that CPU kernels share."""

import ctypes
import functools
from pathlib import Path

import attrs

from genericfunc import Target
from targets import cache, settings
from targets.cpu import hardware
from targets.cpu.library import Library
from targets.cpu.toolchain import CCompiler

POOL_SOURCE = Path(__file__).with_name("pool.c")

_Setter = ctypes.CFUNCTYPE(None, ctypes.c_int32)


@attrs.frozen
class _Pool:
    parallel_for: int
    set_thread_count: int


# Never unloaded: sleeping workers are inside this code.
_compiled: dict[bytes, Library] = {}


@functools.cache
def parallel_for_address() -> int:
    """The address of ``gf_parallel_for``, good for the life of the process and of its forked children."""
    return _pool().parallel_for


def set_thread_count(count: int | None = None) -> None:
    """Sets how many threads a kernel may use, its caller included. None reads the environment again."""
    if count is not None and not 1 <= count <= settings.MAX_THREADS:
        raise settings.SettingError(f"The thread count is {count}; it must be 1 to {settings.MAX_THREADS}.")
    _Setter(_pool().set_thread_count)(count or hardware.usable_cores())


@functools.cache
def _pool() -> _Pool:
    try:
        from targets.cpu._pool import parallel_for, set_thread_count
    except ImportError:
        # The install had no compiler. If threads race to get here, all end up with the first one's library.
        binary = cache.compiled(
            CCompiler(Target("cpu"), pthreads=True), POOL_SOURCE.read_text(), counted=False
        )
        library = _compiled.setdefault(binary, Library(binary))
        parallel_for = library.address("gf_parallel_for")
        set_thread_count = library.address("gf_set_thread_count")
    _Setter(set_thread_count)(hardware.usable_cores())
    return _Pool(parallel_for, set_thread_count)
