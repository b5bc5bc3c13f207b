"""Loads the thread pool that CPU kernels share."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

from genericfunc import InvalidValueError, Target
from targets import NoCompilerError
from targets.cpu import hardware
from targets.cpu.library import Library
from targets.cpu.toolchain import CCompiler
from targets.runtime import MAX_THREADS, compiled

POOL_SOURCE = Path(__file__).with_name("pool.c")

_Setter = ctypes.CFUNCTYPE(None, ctypes.c_int32)
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_ParallelFor = ctypes.CFUNCTYPE(None, _Task, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int32)


# Never unloaded: sleeping workers are inside this code.
_compiled: dict[bytes, Library] = {}


@functools.cache
def parallel_for_address() -> int:
    """The address of ``gf_parallel_for``, good for the life of the process and of its forked children."""
    return _pool()[0]


def set_thread_count(count: int | None = None) -> None:
    """Sets how many threads a kernel may use, its caller included. None reads the environment again."""
    if count is not None and not 1 <= count <= MAX_THREADS:
        raise InvalidValueError(f"The thread count is {count}; it must be 1 to {MAX_THREADS}.")
    _, setter = _pool()
    if setter is not None:
        _Setter(setter)(count or hardware.usable_cores())


def _run_serially(
    task: Callable[..., None], closure: int | None, extent: int, cost: int, max_threads: int
) -> None:
    if extent > 0:
        task(closure, 0, extent)


_serial_for = _ParallelFor(_run_serially)


@functools.cache
def _pool() -> tuple[int, int | None]:
    """The addresses of ``gf_parallel_for`` and, if there are workers, of ``gf_set_thread_count``."""
    try:
        from targets.cpu._pool import parallel_for, set_thread_count
    except ImportError:
        # The install had no compiler.
        try:
            compiler = CCompiler(Target("cpu"), pthreads=True)
        except NoCompilerError:
            # Kernels that were compiled elsewhere must still run.
            return ctypes.c_size_t.from_buffer(_serial_for).value, None
        binary = compiled(compiler, POOL_SOURCE.read_text(), counted=False)
        # If threads race to get here, all end up with the first one's library.
        library = _compiled.setdefault(binary, Library(binary))
        parallel_for = library.address("gf_parallel_for")
        set_thread_count = library.address("gf_set_thread_count")
    _Setter(set_thread_count)(hardware.usable_cores())
    return parallel_for, set_thread_count
