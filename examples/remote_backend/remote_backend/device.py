"""The device. A buffer or a kernel is a number, which stands for something in the worker's memory."""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from genericfunc import Target
from targets import Device, DeviceError, OutOfMemoryError, View


class RemoteDevice(Device):
    def __init__(self, index: int) -> None:
        self.name, self.target = f"remote:{index}", Target(f"remote -index={index}" if index else "remote")
        command, pipe = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))], subprocess.PIPE
        # In a session of its own, so that Ctrl-C at a prompt does not end it.
        self.process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        self._lock, self._owner, self._freed = threading.Lock(), os.getpid(), list[int]()
        atexit.register(self._stop)

    def allocate(self, nbytes: int) -> Any:
        return self._ask("allocate", nbytes)

    def free(self, buffer: int) -> None:
        self._freed.append(buffer)  # A garbage collection may call this inside `_ask`, so it takes no lock.

    def copy_in(self, buffer: int, data: npt.NDArray[np.uint8], *, offset: int = 0) -> None:
        self._ask("write", buffer, offset, data)

    def copy_out(self, data: npt.NDArray[np.uint8], buffer: int, *, offset: int = 0) -> None:
        data[:] = self._ask("read", buffer, offset, data.size)

    def load(self, binary: bytes, names: Sequence[str]) -> Sequence[int]:
        return [self._ask("load", binary, name) for name in names]

    def launch(self, kernel: int, arguments: Sequence[View | np.generic], **grid_and_block: Any) -> None:
        self._ask("launch", kernel, [(a.buffer, a.offset) if isinstance(a, View) else a for a in arguments])

    def _ask(self, *request: object) -> Any:
        if os.getpid() != self._owner:
            raise DeviceError(f"{self.name} does not survive a fork. Start processes with 'spawn'.")
        with self._lock:
            try:
                pickle.dump(([self._freed.pop() for _ in self._freed[:]], *request), self.process.stdin)
                self.process.stdin.flush()
                reply = pickle.load(self.process.stdout)
            except BaseException as error:
                self._stop()  # After half an exchange, no later reply could be trusted.
                if not isinstance(error, Exception):
                    raise
                ended = f"The worker of {self.name} has ended with status {self.process.returncode}"
                raise DeviceError(f"{ended}, and its arrays are lost. Start Python again.") from error
        if isinstance(reply, Exception):
            kind = OutOfMemoryError if isinstance(reply, MemoryError) else DeviceError
            raise kind(f"{self.name} could not {request[0]}: {reply}") from reply
        return reply

    def _stop(self) -> None:
        if os.getpid() == self._owner:
            self.process.kill()
            self.process.wait()
            self.process.stdout.close()
            with contextlib.suppress(BrokenPipeError):  # It may hold an unsent request.
                self.process.stdin.close()
