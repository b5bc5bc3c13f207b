"""Allocates arrays on a device, through a bounded pool of its freed buffers.

Fresh memory costs a page fault for each page, which for a large output is more than computing it.
"""

import bisect
import contextlib
import functools
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from targets.errors import OutOfMemoryError
from targets.runtime.device import Device, View, contiguous_strides

SMALLEST_POOLED = 256 << 10
"""On the host. Below it NumPy's own allocator is quicker."""
_MOST_SPARES = 64

row_major = functools.lru_cache(maxsize=1024)(contiguous_strides)


class _Spare:
    __slots__ = ("buffer", "nbytes", "stream")

    def __init__(self, buffer: Any, nbytes: int, stream: Hashable) -> None:
        self.buffer, self.nbytes, self.stream = buffer, nbytes, stream


class _Pool:
    """Takes no lock, since a buffer can come back in a garbage collection: each step on `spares` is atomic."""

    def __init__(self) -> None:
        self.spares: list[_Spare] = []

    def take(self, device: Device, nbytes: int) -> _Spare:
        stream = device.stream()
        for spare in self.spares[::-1]:
            if spare.nbytes == nbytes and spare.stream == stream:
                with contextlib.suppress(ValueError):  # Another thread was quicker.
                    self.spares.remove(spare)
                    return spare
        try:
            return _Spare(device.allocate(nbytes), nbytes, stream)
        except MemoryError:
            self.trim(device, 0)
            return _Spare(device.allocate(nbytes), nbytes, stream)

    def give(self, device: Device, spare: _Spare) -> None:
        if spare.nbytes > device.pool_bytes:
            device.free(spare.buffer)
        else:
            self.spares.append(spare)
            self.trim(device, device.pool_bytes)

    def trim(self, device: Device, limit: int) -> None:
        while len(self.spares) > _MOST_SPARES or sum([spare.nbytes for spare in self.spares[:]]) > limit:
            try:
                oldest = self.spares.pop(0)
            except IndexError:
                return
            device.free(oldest.buffer)


_pools: weakref.WeakKeyDictionary[Device, _Pool] = weakref.WeakKeyDictionary()


class Storage:
    """Owns one buffer, which goes back to the pool with the last view of it."""

    __slots__ = ("_device", "_pool", "_spare", "buffer")

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device, self._pool = device, _pools.get(device) or _pools.setdefault(device, _Pool())
        nbytes += -nbytes % (1 << max(nbytes.bit_length() - 4, 0))  # Sizes within an eighth share buffers.
        self._spare = self._pool.take(device, nbytes)
        self.buffer = self._spare.buffer

    def __del__(self) -> None:
        if hasattr(self, "_spare"):
            self._pool.give(self._device, self._spare)


class _Unpooled:
    """Owns one buffer of a device that has a pool of its own."""

    __slots__ = ("_device", "buffer")

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device, self.buffer = device, device.allocate(nbytes)

    def __del__(self) -> None:
        if hasattr(self, "buffer"):
            self._device.free(self.buffer)


def empty(
    device: Device, shape: Sequence[int], dtype: np.dtype[Any], strides: Sequence[int] | None = None
) -> View:
    """A new array, row-major unless `strides` say otherwise. Call it inside `Device.ordered`."""
    shape = tuple(shape)
    if strides is None:
        steps, first, end = row_major(shape), 0, math.prod(shape)
    else:
        steps = tuple(strides)
        first, end = View(device, None, shape, dtype, steps).span
    nbytes = (end - first) * dtype.itemsize or 1
    if device.is_host and nbytes < SMALLEST_POOLED and strides is None:
        try:
            array = np.empty(shape, dtype)
        except ValueError as error:  # It has no elements, and NumPy counts the other axes all the same.
            raise OutOfMemoryError(f"NumPy cannot describe an array of the shape {shape}.") from error
        return View(device, array, shape, dtype, steps, 0, array)
    storage = Storage(device, nbytes) if device.pool_bytes else _Unpooled(device, nbytes)
    return View(device, storage.buffer, shape, dtype, steps, -first, storage)


def overlap(first: View, second: View) -> bool:
    """Whether the two may share memory."""
    if first.device is not second.device or not first.size or not second.size:
        return False
    (space, start, end), (other_space, other_start, other_end) = map(_bytes_of, (first, second))
    return space == other_space and start < other_end and other_start < end


class Footprint:
    """The memory of some views, of which no two overlap."""

    def __init__(self) -> None:
        self._ranges: dict[Hashable, list[tuple[int, int]]] = {}

    def add(self, view: View) -> bool:
        """False, and nothing is added, if `view` may share memory with an earlier one."""
        space, start, end = _bytes_of(view)
        ranges = self._ranges.setdefault((view.device, space), [])
        place = bisect.bisect(ranges, (start, end))
        if any(start < stop and first < end for first, stop in ranges[max(place - 1, 0) : place + 1]):
            return False
        if start < end:
            ranges.insert(place, (start, end))
        return True


def same_elements(first: View, second: View) -> bool:
    """Whether each element of one is the element of the other at the same index."""
    steps = zip(first.shape, first.strides, second.strides, strict=False)
    alike = first.shape == second.shape and all(size == 1 or a == b for size, a, b in steps)
    return alike and _bytes_of(first) == _bytes_of(second)


def _bytes_of(view: View) -> tuple[Hashable, int, int]:
    space, address = view.device.locate(view)
    first, end = view.span
    return space, address + first * view.dtype.itemsize, address + end * view.dtype.itemsize
