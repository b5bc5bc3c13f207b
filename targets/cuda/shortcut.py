"""Repeats a plan on CuPy's arrays, on the default stream, as one of CuPy's own functions would."""

from collections.abc import Hashable

import cupy

from targets.cuda import cards
from targets.cuda.arrays import LentMemory, extent, leaves
from targets.runtime import Shortcut


class CudaShortcut(Shortcut):
    array_type = cupy.ndarray

    @staticmethod
    def signature(array: cupy.ndarray) -> Hashable:
        data = array.data
        block, address = data.mem, data.ptr
        kind: type = type(block)
        # Memory that we lent knows its last stream, for which the long way waits.
        if kind is LentMemory and block.memory.key:
            return None
        # Most arrays start their block, whose size then settles whether they fit, and sooner than their extent does.
        room = block.size if address == block.ptr else None
        if room is None and leaves(block, *extent(array)):
            return None
        return array.shape, array.strides, array.dtype, data.device_id, address & 7, kind, room

    def __call__(self, arrays: list[cupy.ndarray]) -> list[cupy.ndarray] | None:
        cards.refuse_after_fork()
        cuda, index = cupy.cuda, self.device.index
        if cuda.runtime.getDevice() != index or (stream := cuda.get_current_stream(index)).ptr:
            return None
        try:
            for shape, dtype, strides, size in self.made:
                arrays.append(cupy.ndarray(shape, dtype, cuda.alloc(size * dtype.itemsize), strides))
            for kernel, launch in self.launches:
                values = [
                    arrays[argument].data.ptr if type(argument) is int else argument
                    for argument in launch.arguments
                ]
                kernel.function(launch.grid, launch.block, values, kernel.shared_bytes, stream)
        except (MemoryError, RuntimeError):
            return None
        return arrays
