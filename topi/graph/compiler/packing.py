"""Computes the tensors that kernels prepare from constants, such as packed weights, into memory of the module's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from schedules import te
from schedules.ir import dtypes
from targets.reference.evaluator import evaluate
from targets.runtime.host import HOST, aligned
from topi.core.parallel import side_by_side

Array = npt.NDArray[Any]
_Job = tuple[dict[te.Tensor, Array], Mapping[te.Tensor, Array]]

_LARGEST_SLAB, _LEAST_SHARED_WORK = 64 << 20, 16 << 20


class Packer:
    """The work is put off until `finish`, when the C compiler is busy anyway.

    The arrays lie side by side in large blocks, which get huge pages. Those are quicker to fill and to stream.
    """

    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._free, self._nbytes = np.empty(0, np.uint8), 0

    def promised(self, tensors: Sequence[te.Tensor], given: Mapping[te.Tensor, Array]) -> list[Array]:
        """Arrays that will hold `tensors`, which are computed from those that are `given`."""
        rooms = {tensor: self._room(tuple(map(int, tensor.shape)), tensor.dtype) for tensor in tensors}
        if rooms:
            self._jobs.append((rooms, given))
        return [rooms[tensor] for tensor in tensors]

    def finish(self) -> None:
        jobs, self._jobs = sorted(self._jobs, key=_nbytes, reverse=True), []
        if sum(map(_nbytes, jobs)) >= _LEAST_SHARED_WORK:
            side_by_side(_fill, jobs)
        else:
            for job in jobs:
                _fill(job)

    def _room(self, shape: tuple[int, ...], name: str) -> Array:
        dtype = dtypes.to_numpy(name)
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > len(self._free):
            self._free = HOST.allocate(max(nbytes, min(self._nbytes, _LARGEST_SLAB)))
        room, self._free = self._free[:nbytes], self._free[aligned(nbytes) :]
        self._nbytes += nbytes
        return room.view(dtype).reshape(shape)


def _nbytes(job: _Job) -> int:
    return sum(room.nbytes for room in job[0].values())


def _fill(job: _Job) -> None:
    rooms, given = job
    for room, result in zip(rooms.values(), evaluate(list(rooms), given, {}, into=rooms), strict=True):
        if result is not room:
            room[...] = result
