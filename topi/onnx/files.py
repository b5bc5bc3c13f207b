"""Reads the files of a model into memory of our own, or maps them where that is asked for."""

import contextlib
import errno
import math
import mmap
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnx
from google.protobuf.message import Message

from targets.errors import OutOfMemoryError
from targets.runtime.host import HOST
from topi.core.parallel import side_by_side
from topi.onnx.errors import ModelError
from topi.onnx.limits import MOST_AXES

Weights = dict[int, npt.NDArray[np.uint8]]
"""The raw data of some initializers, by their places in the graph."""

_GRAPH, _INITIALIZER = onnx.ModelProto.GRAPH_FIELD_NUMBER, onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_LARGE = 1 << 16


class File:
    """Parts of one version of a file. It holds no descriptor between uses, since a model may have thousands."""

    def __init__(self, path: Path, *, is_mapped: bool) -> None:
        self._path, self.is_mapped = path, is_mapped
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

    def read(self, start: int, end: int) -> memoryview:
        room = HOST.allocate(end - start) if end - start >= _LARGE else np.empty(end - start, np.uint8)
        data, done = room.data, 0
        while done < len(data):
            if not (count := os.preadv(self._descriptor, [data[done:]], start + done)):
                raise self._changed()
            done += count
        return data.toreadonly()

    def array(self, start: int, end: int, alignment: int = 1) -> npt.NDArray[np.uint8]:
        """Data that is not aligned in the file is read, since a mapping of it would have to be copied as well."""
        if self.is_mapped and start < end and not start % alignment:
            self._mapping = self._mapping or mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
            return np.frombuffer(self._mapping, np.uint8, end - start, start)
        return np.frombuffer(self.read(start, end), np.uint8)


def read_model(file: File) -> tuple[onnx.ModelProto, Weights]:
    """Has protobuf parse all of an open file but the data of its large initializers, which goes straight to arrays.

    Parsing the file in one piece would hold every weight twice, and could map none.
    """
    model, spans = onnx.ModelProto(), {}

    def merge(message: Message, start: int, end: int, wanted: int) -> None:
        for first, body, last in _occurrences(file, start, end, wanted):
            if wanted == _RAW_DATA or last - body >= _LARGE:
                message.MergeFromString(file.read(start, first))
                start = last
                if wanted == _GRAPH:
                    merge(model.graph, body, last, _INITIALIZER)
                elif wanted == _INITIALIZER:
                    merge(model.graph.initializer.add(), body, last, _RAW_DATA)
                else:
                    spans[len(model.graph.initializer) - 1] = body, last
        message.MergeFromString(file.read(start, end))

    def data(place: int) -> npt.NDArray[np.uint8]:
        (start, end), count = spans[place], math.prod(model.graph.initializer[place].dims[:MOST_AXES])
        return file.array(start, end, max((end - start) // max(count, 1), 1))

    merge(model, 0, file.size, _GRAPH)
    places = sorted(spans, key=lambda place: spans[place][0] - spans[place][1])  # The longest first.
    arrays = list(map(data, places)) if file.is_mapped else side_by_side(data, places)
    return model, dict(zip(places, arrays, strict=True))


def _occurrences(file: File, at: int, end: int, field: int) -> Iterator[tuple[int, int, int]]:
    """Where each occurrence of a field starts, has its body and ends. What is unusual is left to protobuf."""
    while varints := re.match(
        rb"([\x80-\xff]{0,4}[\0-\x7f])([\x80-\xff]{0,9}[\0-\x7f])", file.read(at, min(at + 15, end))
    ):
        tag, value = (sum((byte & 127) << 7 * i for i, byte in enumerate(part)) for part in varints.groups())
        first, body = at, at + varints.end()
        at = body + value if tag & 7 == 2 else body  # The wire type 2 has a length, and 0 is only a number.
        if tag & 7 not in (0, 2) or at > end:
            return
        if tag == field << 3 | 2:
            yield first, body, at
