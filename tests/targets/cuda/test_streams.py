"""Order and lifetimes across streams. The simulator runs nothing until it is waited for, so a missing wait shows."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from genericfunc import Target
from targets.backend import ask, get_device
from targets.runtime.device import View
from tests.simulator.cards import CARDS
from tests.targets.cuda.scaling import X, first, peek, scale, upload

pytestmark = pytest.mark.simulator


@pytest.fixture
def stream(cupy):
    return cupy.cuda.Stream(non_blocking=True)


def test_work_on_another_stream_is_waited_for(cupy, device, stream):
    view = upload(device, X[1:])
    for current, factor in [
        (cupy.cuda.Stream.null, 2),
        (stream, 3),
        (cupy.cuda.Stream(non_blocking=True), 5),
    ]:
        with current:
            scale(view, factor)
    assert first(view) == 30


def test_a_wrapped_array_is_ready_on_the_current_stream_and_is_followed_when_it_comes_back(device, stream):
    view = upload(device, X[1:])
    scale(view, 2)
    with stream:
        array = device.wrap(view)
        stream.synchronize()
        assert peek(view) == 2
        scale(device.unwrap(array[:4]), 3)
    assert first(view) == 6


def test_our_work_on_a_users_array_on_the_default_stream_is_waited_for_on_another(cupy, device, stream):
    scale(view := device.unwrap(cupy.asarray(X[1:])), 2)
    with stream:
        assert first(view) == 2


def test_each_threads_own_stream_is_another_stream(cupy, device):
    def on_its_own_stream(function, *arguments):
        with cupy.cuda.Stream.ptds:
            return function(*arguments)

    with cupy.cuda.Stream.ptds, ThreadPoolExecutor(1) as pool:
        scale(view := upload(device, X[1:]), 2)
        assert (
            pool.submit(on_its_own_stream, device.stream).result()
            != device.stream()
            == -threading.get_ident()
        )
        assert pool.submit(on_its_own_stream, first, view).result() == 2


def test_memory_goes_back_at_once_on_its_own_stream(device, bytes_in_use):
    scale(upload(device, X), 2)
    assert not bytes_in_use()


def test_memory_is_held_until_its_work_on_another_stream_is_over(device, stream, bytes_in_use):
    view = upload(device, X)
    with stream:
        scale(view, 2)
    del view
    device.allocate(4)
    assert bytes_in_use()
    stream.synchronize()
    device.allocate(4)
    assert not bytes_in_use()


def test_a_stream_that_is_collected_in_one_cycle_with_memory_outlives_it(cupy, device, bytes_in_use):
    cycle = [upload(device, X)]
    cycle.append(cycle)
    with cupy.cuda.Stream(non_blocking=True):
        scale(cycle[0], 2)
    del cycle
    gc.collect()
    device.synchronize()
    assert not bytes_in_use()


def test_held_memory_goes_back_on_a_synchronisation(device, stream, bytes_in_use):
    view = upload(device, X)
    with stream:
        scale(view, 2)
    del view
    device.synchronize()
    assert stream.done and not bytes_in_use()


def test_held_memory_goes_back_when_room_is_short(cupy):
    device, most = ask(get_device, Target("cuda -index=1")), CARDS[1].heap.capacity * 2 // 3
    with device.ordered([]):
        view = upload(device, np.zeros(most // 4, np.float32))
        with cupy.cuda.Stream(non_blocking=True) as stream:
            scale(view, 2)
        del view
        assert device.allocate(most).size == most and stream.done


def test_started_copies_keep_their_order_with_launches_and_end_when_waited_for(device, stream):
    view, staged = upload(device, X), device.staging(8)
    numbers = staged.view(np.float32)
    numbers[:] = 7, 0
    with stream:
        device.start_copy_in(view.buffer, staged[:4], offset=8)
        scale(View(device, view.buffer, (), X.dtype, (), 2), 3)
        wait = device.start_copy_out(staged[4:], view.buffer, offset=8)
        scale(view, 2)
    assert numbers[1] == 0
    wait()
    assert numbers[1] == 21 and not stream.done


def test_pinned_memory_lives_as_long_as_a_slice_or_a_copy_of_it(cupy, device):
    view, part = upload(device, X), device.staging(16)[4:]
    assert device.staging(0).size == 0
    device.start_copy_out(part, view.buffer)
    free_blocks = cupy.get_default_pinned_memory_pool().n_free_blocks
    before = free_blocks()
    del part
    device.allocate(4)
    assert free_blocks() == before
    device.synchronize()
    assert free_blocks() == before + 1
