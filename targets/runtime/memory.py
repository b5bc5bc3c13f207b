"""Allocates arrays on a device, through a bounded pool of its freed buffers.

Fresh memory costs a page fault for each page, which for a large output is more than computing it.
"""

import bisect
import contextlib
import functools
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence

import attrs
import numpy as np

from targets.errors import OutOfMemoryError
from targets.runtime.device import Device, View, contiguous_strides, has_strides

SMALLEST_POOLED = 256 << 10
"""On the host. Below it NumPy's own allocator is quicker."""
_MOST_SPARES = 64

row_major = functools.lru_cache(maxsize=1024)(contiguous_strides)


@attrs.define(eq=False)
class _Block:
    buffer: object
    nbytes: int
    stream: Hashable


# No lock guards them, since a buffer can come back in a garbage collection. Each step on a list is atomic.
_pools: weakref.WeakKeyDictionary[Device, list[_Block]] = weakref.WeakKeyDictionary()


class _Lease:
    """Owns one buffer, which goes back to its device's pool with the last view of it."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device, self._spares = device, _pools.setdefault(device, [])
        self.block = (
            self._take(nbytes) if device.pool_bytes else _Block(device.allocate(nbytes), nbytes, None)
        )

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # By then this module's names, and the device's, may have been cleared.
        if is_exiting() or not hasattr(self, "block"):
            return
        if self.block.nbytes > self._device.pool_bytes:
            self._device.free(self.block.buffer)
        else:
            self._spares.append(self.block)
            self._trim(self._device.pool_bytes)

    def _take(self, nbytes: int) -> _Block:
        nbytes += -nbytes % (1 << max(nbytes.bit_length() - 4, 0))  # Sizes within an eighth share buffers.
        stream = self._device.stream()
        for spare in self._spares[::-1]:
            if spare.nbytes == nbytes and spare.stream == stream:
                with contextlib.suppress(ValueError):  # Another thread was quicker.
                    self._spares.remove(spare)
                    return spare
        try:
            return _Block(self._device.allocate(nbytes), nbytes, stream)
        except MemoryError:
            self._trim(0)
            return _Block(self._device.allocate(nbytes), nbytes, stream)

    def _trim(self, limit: int) -> None:
        while len(self._spares) > _MOST_SPARES or sum([spare.nbytes for spare in self._spares[:]]) > limit:
            try:
                oldest = self._spares.pop(0)
            except IndexError:
                return
            self._device.free(oldest.buffer)


def empty(
    device: Device, shape: Sequence[int], dtype: np.dtype[np.generic], strides: Sequence[int] | None = None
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
    lease = _Lease(device, nbytes)
    return View(device, lease.block.buffer, shape, dtype, steps, -first, lease)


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
    alike = first.shape == second.shape and has_strides(first, second.strides)
    return alike and _bytes_of(first) == _bytes_of(second)


def _bytes_of(view: View) -> tuple[Hashable, int, int]:
    space, address = view.device.locate(view)
    first, end = view.span
    return space, address + first * view.dtype.itemsize, address + end * view.dtype.itemsize
