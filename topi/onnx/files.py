"""Reads the files of a model into memory of our own, or maps them where that is asked for."""

import contextlib
import errno
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt

from targets.errors import OutOfMemoryError
from topi.onnx.errors import ModelError


class File:
    """Parts of one version of a file. It holds no descriptor between uses, since a model may have thousands."""

    def __init__(self, path: Path, *, is_mapped: bool) -> None:
        self._path, self._is_mapped = path, is_mapped
        self._version: tuple[int, ...] | None = None
        self._mapping: mmap.mmap | None = None
        self._descriptor = -1
        self.size = 0

    @contextlib.contextmanager
    def opened(self, what: str) -> Iterator[None]:
        """The other methods are called inside. `what` starts an error's message."""
        try:
            # Without O_NONBLOCK, a named pipe would hang the process.
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                self._check(what)
                yield
                self._check(what)
            finally:
                os.close(self._descriptor)
        except (OSError, MemoryError) as error:
            if not isinstance(error, OSError) or error.errno == errno.ENOMEM:
                raise OutOfMemoryError(f"The host has no room for the data of {self._path}.") from error
            raise ModelError(f"{what} cannot be read from {self._path}: {error.strerror}.") from error

    def _check(self, what: str) -> None:
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{what} is in {self._path}, which is not a regular file.")
        version = status.st_ino, status.st_size, status.st_mtime_ns
        if self._version not in (None, version):
            raise self._changed()
        self._version, self.size = version, status.st_size

    def _changed(self) -> ModelError:
        return ModelError(f"{self._path} changed while it was being read.")

    def read(self, start: int, end: int) -> bytes:
        parts = []
        while start < end:
            parts.append(os.pread(self._descriptor, end - start, start))
            if not parts[-1]:
                raise self._changed()
            start += len(parts[-1])
        return b"".join(parts)

    def array(self, start: int, end: int) -> npt.NDArray[np.uint8]:
        if self._is_mapped and start < end:
            self._mapping = self._mapping or mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
            return np.frombuffer(self._mapping, np.uint8, end - start, start)
        data, done = np.empty(end - start, np.uint8), 0
        while done < data.size:
            if not (count := os.preadv(self._descriptor, [data[done:].data], start + done)):
                raise self._changed()
            done += count
        data.flags.writeable = False
        return data
