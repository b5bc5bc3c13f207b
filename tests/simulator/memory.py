"""A card's memory, which is the host's own, and the bounds of the arrays in it."""

import array
import bisect
import ctypes
import mmap

from tests.simulator.abi import CudaError, Status

POISON = 0xFF
"""A NaN in every float type, and -1 in every signed integer."""


class Ranges:
    """Addresses that do not overlap."""

    def __init__(self) -> None:
        self.bounds = array.array("Q")
        """The start and the end of each, in order."""

    def __len__(self) -> int:
        return len(self.bounds) // 2

    def add(self, start: int, size: int) -> None:
        self.discard(start, size)
        at = bisect.bisect_right(self.bounds, start)
        self.bounds[at:at] = array.array("Q", (start, start + size))

    def discard(self, start: int, size: int = 1) -> None:
        """Drops each range that has any of these addresses."""
        first, last = bisect.bisect_right(self.bounds, start), bisect.bisect_left(self.bounds, start + size)
        del self.bounds[first - first % 2 : last + last % 2]

    def holds(self, start: int, size: int = 1) -> bool:
        at = bisect.bisect_right(self.bounds, start)
        return at % 2 == 1 and start + size <= self.bounds[at]


class Heap:
    """No address is given out twice, so a stale pointer is in no array."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self.blocks, self.arrays = Ranges(), Ranges()
        """What was allocated, and the parts of that which may be touched. They differ for the blocks of a pool."""
        self._maps: dict[int, tuple[mmap.mmap, int]] = {}

    def allocate(self, size: int) -> int:
        if self.used + size > self.capacity:
            raise CudaError(Status.NO_MEMORY)
        pages = mmap.mmap(-1, size + mmap.PAGESIZE, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        ctypes.memset(address, POISON, size)
        self._maps[address] = pages, size
        self.used += size
        self.blocks.add(address, max(size, 1))
        self.arrays.add(address, max(size, 1))
        return address

    def free(self, address: int) -> None:
        if address not in self._maps or not self.blocks.holds(address):
            raise CudaError(Status.INVALID_VALUE)
        pages, size = self._maps[address]
        pages.madvise(mmap.MADV_DONTNEED)
        self.used -= size
        self.blocks.discard(address)
        self.arrays.discard(address, max(size, 1))
