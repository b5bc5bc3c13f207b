"""Where a CuPy array lies in its memory."""

import cupy

from targets.cuda.streams import CudaBuffer


class LentMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """What a wrapped array and all its views lie in. It leads back to the buffer when they are unwrapped."""

    memory: CudaBuffer


# Other kinds of memory come from other libraries, whose word on the size cannot be trusted.
_SIZED = (LentMemory, cupy.cuda.memory.PooledMemory)


def extent(array: cupy.ndarray) -> tuple[int, int]:
    """The address of its lowest byte, and one past the highest."""
    first = end = array.data.ptr
    if array.flags.c_contiguous or not array.size:
        return first, first + array.nbytes
    for size, step in zip(array.shape, array.strides, strict=True):
        if step < 0:
            first += (size - 1) * step
        else:
            end += (size - 1) * step
    return first, end + array.itemsize


def leaves(block: cupy.cuda.BaseMemory, first: int, end: int) -> bool:
    """Whether an extent is known to reach outside a block of memory."""
    return isinstance(block, _SIZED) and first != end and (first < block.ptr or end > block.ptr + block.size)
