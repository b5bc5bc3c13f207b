"""The pool of freed buffers, and what is known about overlap."""

import subprocess
import sys

import numpy as np
import pytest

import targets
from genericfunc import Target
from schedules import schedule_injective, te
from targets import Device, OutOfMemoryError
from targets.runtime import memory, transfers
from targets.runtime.host import HOST

BYTE = np.dtype("uint8")


class Ledger(Device):
    """A device of 4096 bytes that only counts them."""

    name, pool_bytes, queue = "ledger", 2048, None
    copy_in = copy_out = load = launch = None

    def __init__(self):
        self.used = 0

    def allocate(self, nbytes):
        if self.used + nbytes > 4096:
            raise OutOfMemoryError("No room.")
        self.used += nbytes
        return bytearray(nbytes)

    def free(self, buffer):
        self.used -= len(buffer)

    def stream(self):
        return self.queue


@pytest.fixture
def device():
    return Ledger()


def test_an_array_that_outlives_the_modules_at_exit_goes_quietly():
    script = """
import os, sys, numpy as np
from targets.runtime import host, memory
sys.kept, os.kept = (os, memory), memory.empty(host.HOST, (1 << 20,), np.dtype("uint8"))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""


def test_a_freed_buffer_serves_the_next_array_of_about_its_size(device):
    buffer = memory.empty(device, (1000,), BYTE).buffer
    assert memory.empty(device, (10,), BYTE).buffer is not buffer
    assert memory.empty(device, (990,), BYTE).buffer is buffer


def test_a_buffer_is_reused_only_on_the_stream_that_used_it(device):
    buffer = memory.empty(device, (1000,), BYTE).buffer
    device.queue = "another"
    assert memory.empty(device, (1000,), BYTE).buffer is not buffer


def test_the_pool_is_bounded_in_bytes_and_in_buffers(device):
    for size in range(1, 2000, 37):
        memory.empty(device, (size,), BYTE)
        assert device.used == sum(spare.nbytes for spare in memory._pools[device]) <= device.pool_bytes
    tiny = Ledger()
    arrays = [memory.empty(tiny, (1,), BYTE) for _ in range(1000)]
    arrays.clear()
    assert tiny.used < 100


def test_a_device_with_a_pool_of_its_own_gets_its_buffers_back_at_once(device):
    device.pool_bytes = 0
    memory.empty(device, (1000,), BYTE)
    assert device.used == 0


def test_the_pool_is_emptied_before_memory_is_said_to_have_run_out(device):
    memory.empty(device, (2048,), BYTE)
    held = memory.empty(device, (3072,), BYTE)
    assert device.used == held.size
    with pytest.raises(MemoryError):
        memory.empty(device, (3072,), BYTE)


def test_memory_is_not_reused_while_a_slice_of_it_lives():
    def filled(value):
        array = HOST.wrap(memory.empty(HOST, (memory.SMALLEST_POOLED,), BYTE))
        array[:] = value
        return array

    part = filled(1)[10:20]
    filled(2)
    assert (part == 1).all()


def test_an_array_too_large_for_the_host_is_a_memory_error():
    with pytest.raises(OutOfMemoryError):
        memory.empty(HOST, (2**40, 2**40), BYTE)


def test_negative_strides_stay_inside_the_buffer(device):
    view = memory.empty(device, (3, 4), BYTE, (-4, 1))
    assert view.span == (0, 12)
    assert len(view.buffer) >= 12


@pytest.mark.parametrize(
    ("first", "second", "overlap", "same"),
    [
        (lambda a: a, lambda a: a[:], True, True),
        (lambda a: a, lambda a: a.T, True, False),
        (lambda a: a[:2], lambda a: a[2:], False, False),
        (lambda a: a[:2], lambda a: a[:0:-1], True, False),
        (lambda a: a, lambda a: a[:0], False, False),
        (lambda a: a, lambda a: a.copy(), False, False),
    ],
)
def test_overlap_goes_by_address(first, second, overlap, same):
    array = np.zeros((4, 4))
    views = transfers.host_view(first(array)), transfers.host_view(second(array))
    assert (memory.overlap(*views), memory.same_elements(*views)) == (overlap, same)


@pytest.mark.parametrize("shift", [0, 1])
def test_an_output_that_is_written_past_the_caches_is_whole_at_any_alignment(shift):
    n = te.var("n")
    x = te.placeholder((n,), name="x")
    y = te.compute((n,), lambda i: x[i] + 1, "y")
    with Target("cpu"):
        kernel = targets.build(schedule_injective(y), [x, y])
    assert ("stream_" in kernel.source) == ("avx" in targets.facts("cpu").features)
    count = targets.facts("cpu").cache_bytes[-1] // 4 + 7
    room = HOST.wrap(memory.empty(HOST, (count + shift,), np.dtype("f")))
    kernel(data := np.arange(count, dtype="f") % 1000, room[shift:])
    assert np.array_equal(room[shift:], data + 1)
