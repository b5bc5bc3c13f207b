"""Follows CuPy's memory pool, so that an array in one of its blocks has exact bounds and starts out poisoned."""

import atexit
import ctypes
import functools
import threading

from tests.simulator import api, cards
from tests.simulator.abi import exclusively
from tests.simulator.memory import POISON

RED_ZONE = 512
"""After each array, or an overrun could land in the next one."""


def watch(cupy) -> None:
    pool, this_thread = cupy.get_default_memory_pool(), threading.local()

    class Frees(cupy.cuda.MemoryHook):
        name = "simulator"

        def free_preprocess(self, device_id, mem_ptr, **_):
            with exclusively():
                cards.CARDS[device_id].heap.arrays.discard(mem_ptr)

    def allocate(size):
        if not hasattr(this_thread, "hook"):
            this_thread.hook = Frees().__enter__()
        pointer = pool.malloc(size and size + RED_ZONE)
        if size:
            _lend(pointer.ptr, size, pointer.mem.size, cupy.cuda.get_current_stream().ptr)
        return pointer

    cupy.cuda.set_allocator(allocate)
    # Arrays are still freed after this module has been torn down.
    atexit.register(lambda: hasattr(this_thread, "hook") and this_thread.hook.__exit__())


def _lend(address: int, size: int, block_size: int, handle: int) -> None:
    with exclusively():
        arrays, stream = cards.current().heap.arrays, api.stream_at(handle)
        is_new = arrays.holds(address, block_size)
        arrays.discard(address, block_size)
        arrays.add(address, size)
        if is_new:
            return
        # The pool lends a block again in the order of its stream: work queued there may still use the old contents.
        poison = functools.partial(ctypes.memset, address, POISON, size)
        if stream.capture:
            stream.run()
            poison()
        elif stream.pending:
            stream.pending.append(poison)
        else:
            poison()
