"""Runs a compiler's processes so that an interruption leaves none behind, and a fork disturbs none."""

import atexit
import contextlib
import functools
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from targets.errors import CompileError

_starting = threading.RLock()


def _after_a_fork() -> None:
    with contextlib.suppress(RuntimeError):  # The fork had begun when another thread imported this module.
        _starting.release()


# A child that was forked while a program starts would inherit the writing ends of that program's pipes, and
# whoever reads them would wait for as long as the child lives.
os.register_at_fork(
    before=_starting.acquire,
    after_in_parent=_after_a_fork,
    after_in_child=_starting._at_fork_reinit,  # type: ignore[attr-defined]
)


class Batch:
    """The programs that some threads run for another, which can stop them all. Ctrl-C reaches only one thread."""

    def __init__(self) -> None:
        self.is_stopped = False
        self.running: set[subprocess.Popen[str]] = set()

    def join(self) -> None:
        """From now on, this thread's programs belong to it."""
        _batch.set(self)

    def stop(self) -> None:
        with _starting:
            self.is_stopped = True
            for process in list(self.running):
                _kill(process)


_batch: ContextVar[Batch | None] = ContextVar("targets.batch", default=None)


def run_process(command: Sequence[str], folder: str | None = None) -> subprocess.CompletedProcess[str]:
    """Runs a compiler, and kills it on an interruption. It makes its temporary files in `folder`."""
    batch, process = _batch.get() or Batch(), None
    try:
        with _starting:
            if batch.is_stopped:
                raise CompileError("The compile was stopped.")
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                env={**os.environ, "TMPDIR": folder} if folder else None,
                process_group=0,  # The program is a driver, and others do its work.
            )
            batch.running.add(process)
        output, messages = process.communicate()
        return subprocess.CompletedProcess(command, process.returncode, output, messages)
    finally:
        if process is not None:
            with process:
                batch.running.discard(process)
                _kill(process)


def _kill(process: subprocess.Popen[str]) -> None:
    if process.returncode is None:  # Else its number may be another's by now.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    """A folder that is removed afterwards, but not when a child that was forked meanwhile exits."""
    with _starting:  # Its first call holds a lock of its own, which a fork would leave held.
        folder = tempfile.mkdtemp(prefix="genericfunc-")
    remove = functools.partial(_remove, folder, os.getpid())
    try:
        atexit.register(remove)  # A daemon thread may never come back here.
        yield folder
    finally:
        remove()
        atexit.unregister(remove)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
