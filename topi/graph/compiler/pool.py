"""Builds each distinct kernel of a module once, with the compiler's own work in other threads."""

import contextlib
from collections.abc import Callable, Hashable
from concurrent import futures

from targets.codegen.processes import Batch
from targets.cpu import hardware
from targets.errors import NoCompilerError, UnsupportedError
from targets.runtime.executable import Executable
from targets.runtime.host import has_room
from topi.core.parallel import THREAD_BYTES
from topi.dispatch.kernels import CompiledKernel
from topi.graph.compiler.kernels import FusedGroup


class CompilePool(contextlib.AbstractContextManager["CompilePool"]):
    def __init__(self) -> None:
        self._compilers = Batch()
        self._threads: futures.Executor | None = None
        self._kernels: dict[Hashable, tuple[CompiledKernel | str, FusedGroup]] = {}
        self._binaries: dict[Executable, Callable[[], bytes]] = {}
        self._jobs: list[futures.Future[bytes]] = []

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure:
            self._compilers.stop()
        # Once the stopped threads are back, their temporary files are gone. An idle one that lingered
        # would make the next trace take it for one of the program's.
        is_idle = all(future.done() for future in self._jobs)
        if self._threads is not None:
            self._threads.shutdown(wait=bool(failure) or is_idle, cancel_futures=True)

    def kernel(self, group: FusedGroup) -> CompiledKernel | str:
        """The kernel, or why the target cannot have it."""
        if (key := group.key) not in self._kernels:
            try:
                self.start((kernel := group.kernel()).executable)
                self._kernels[key] = kernel, group
            except (UnsupportedError, NoCompilerError) as error:
                self._kernels[key] = str(error), group
        return self._kernels[key][0]

    def start(self, executable: Executable) -> None:
        self._binaries[executable] = self.started(executable.binary)

    def started(self, build: Callable[[], bytes]) -> Callable[[], bytes]:
        """A function that waits for what `build` gives."""
        if has_room(THREAD_BYTES):
            with contextlib.suppress(RuntimeError):  # No more threads are allowed, or the main one has ended.
                cores, join = hardware.usable_cores(), self._compilers.join
                self._threads = self._threads or futures.ThreadPoolExecutor(cores, initializer=join)
                self._jobs.append(self._threads.submit(build))
                return self._jobs[-1].result
        return build

    def binary(self, executable: Executable) -> bytes:
        return self._binaries.get(executable, executable.binary)()
