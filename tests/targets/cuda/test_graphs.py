"""Our own recordings, and our work during a user's capture."""

import contextlib
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import topi
from genericfunc import Target
from targets.errors import DeviceError
from tests.simulator import abi
from tests.targets.cuda.scaling import X, first, kernel_on, peek, scale, upload

MODES = ["Global", "ThreadLocal", "Relaxed"]


def record(view, *factors, **sizes):
    kernel = kernel_on(view.device)

    def work():
        for factor in factors:
            view.device.launch(kernel, [view, np.float32(factor)], **sizes)

    return view.device.record(work)


@contextlib.contextmanager
def captured(cupy, mode="Relaxed", *, non_blocking=True):
    """What is queued inside is captured as a user would, and then run. A spoiled capture raises."""
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        stream.begin_capture(getattr(cupy.cuda.runtime, f"streamCaptureMode{mode}"))
        try:
            yield
        finally:
            graph = stream.end_capture()
        graph.launch()
        stream.synchronize()


@pytest.fixture
def before_each_launch(cupy, monkeypatch):
    def add(action):
        launch = abi.FUNCTIONS["cuLaunchKernel"]
        monkeypatch.setitem(abi.FUNCTIONS, "cuLaunchKernel", lambda *given: (action(), launch(*given)))

    return add


@pytest.mark.simulator
def test_a_recording_runs_nothing_and_is_replayed_on_the_callers_stream(cupy, device):
    view = upload(device, X[1:])
    with cupy.cuda.Stream(non_blocking=True):
        replay = record(view, 2, 3)
    assert device.can_record and view.buffer.stream.ptr == 0 and first(view) == 1
    for stream, before in [(cupy.cuda.Stream(non_blocking=True), 1), (cupy.cuda.Stream.null, 6)]:
        with stream, device.ordered([view]):
            replay()
        assert peek(view) == before
        stream.synchronize()
        assert peek(view) == 6 * before


@pytest.mark.cuda
def test_a_capturing_stream_records_nothing_and_takes_a_replay_launch_by_launch(cupy, device):
    replay = record(view := upload(device, X[1:]), 2, 3)
    with captured(cupy):
        assert device.record(pytest.fail) is None
        replay()
    assert first(view) == 6


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [{"grid": (1, 70000, 1)}, {"block": (512, 1, 1)}])
def test_a_recording_that_fails_leaves_no_capture_behind(device, sizes):
    view = upload(device, X[1:])
    with pytest.raises(DeviceError):
        record(view, 2, **sizes)
    scale(view, 5)
    device.synchronize()
    assert first(view) == 5


@pytest.mark.cuda
def test_another_threads_launches_are_not_recorded(device):
    view = upload(device, X[1:])
    with ThreadPoolExecutor(1) as pool:
        replay = device.record(lambda: pool.submit(scale, view, 5).result())
    replay()
    assert first(view) == 5


@pytest.mark.cuda
def test_another_threads_synchronisation_waits_for_the_capture(device, monkeypatch):
    from targets.cuda import graphs

    view, other, queue = upload(device, X), threading.Thread(target=device.synchronize), graphs.queue
    monkeypatch.setattr(graphs, "queue", lambda *given: (other.start(), other.join(0.05), queue(*given)))
    assert record(view, 2) is not None
    other.join()


@pytest.mark.simulator
def test_a_capture_that_other_code_spoils_gives_no_recording(cupy, device, before_each_launch):
    def wait_for_the_card():
        with contextlib.suppress(RuntimeError):
            cupy.cuda.runtime.deviceSynchronize()

    view = upload(device, X)
    before_each_launch(wait_for_the_card)
    assert record(view, 2) is None


@pytest.mark.cuda
def test_a_capturing_stream_waits_for_nothing_outside_it(cupy, device):
    view = upload(device, X[1:])
    kernel_on(device)
    with captured(cupy):
        scale(view, 2)
    assert first(view) == 2


@pytest.mark.cuda
def test_a_copy_is_refused_on_a_capturing_stream(cupy, device):
    view, staged = upload(device, X), device.staging(4)
    with captured(cupy), pytest.raises(DeviceError, match="being captured"):
        device.start_copy_in(view.buffer, staged)


@pytest.mark.cuda
def test_memory_dropped_on_the_default_stream_does_not_spoil_a_users_capture(cupy, device, bytes_in_use):
    with cupy.cuda.Stream(non_blocking=True):
        view = upload(device, X)
    scale(view, 2)
    del view
    with captured(cupy, non_blocking=False):
        device.allocate(4)
    assert bytes_in_use()
    device.synchronize()
    assert not bytes_in_use()


@pytest.mark.cuda
def test_memory_dropped_on_another_threads_own_stream_does_not_spoil_a_users_capture(
    cupy, device, bytes_in_use
):
    def use(view):
        with cupy.cuda.Stream.ptds:
            scale(view, 2)

    (thread := threading.Thread(target=use, args=[upload(device, X)])).start()
    thread.join()
    with captured(cupy):
        device.allocate(4)
    device.synchronize()
    assert not bytes_in_use()


@pytest.mark.cuda
@pytest.mark.parametrize("mode", MODES)
def test_an_operator_can_be_captured_in_any_mode_while_memory_is_held(cupy, device, mode):
    x = cupy.asarray(X)
    with cupy.cuda.Stream(non_blocking=True):
        topi.negative(x)
        scale(held := upload(device, X), 2)
    scale(held, 2)
    cupy.cuda.runtime.deviceSynchronize()
    del held
    with captured(cupy, mode):
        result = topi.negative(x)
    np.testing.assert_array_equal(result.get(), -X)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", MODES)
def test_a_module_that_is_collected_during_a_capture_does_not_spoil_it(cupy, mode):
    x = cupy.asarray(X)
    module = topi.compile(topi.capture(lambda x: topi.cumulative_sum(x * 3) - topi.sum(x), x), "cuda")
    for _ in range(3):
        module(x)
    cupy.cuda.runtime.deviceSynchronize()
    with captured(cupy, mode):
        del module
        gc.collect()
        result = topi.negative(x)
    np.testing.assert_array_equal(result.get(), -X)


@pytest.mark.cuda
def test_our_work_in_another_thread_does_not_spoil_a_capture_in_the_strictest_mode(cupy, device):
    def work():
        with cupy.cuda.Stream(non_blocking=True):
            scale(view := upload(device, X[1:]), 2)
            device.start_copy_out(device.staging(4), view.buffer)()
            return first(view)

    kernel_on(device)
    with ThreadPoolExecutor(1) as pool, captured(cupy, "Global"):
        assert pool.submit(work).result() == 2


@pytest.mark.cuda
@pytest.mark.parametrize("route", ["eager", "cold module", "warm module"])
def test_a_users_graph_keeps_the_memory_and_the_kernels_that_it_uses(cupy, device, bytes_in_use, route):
    x = cupy.ones(1 << 16, "float32")
    total = topi.sum if route == "eager" else topi.compile(topi.capture(topi.sum, x), "cuda")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.runtime.deviceSynchronize()
        for _ in range(3 * (route == "warm module")):
            total(x)
        stream.begin_capture()
        result = total(x)
        graph = stream.end_capture()
        del total, x
        gc.collect()
        others = [cupy.full(size, 7, "float32") for size in (1, 8, 128, 1 << 16) for _ in range(4)]
        graph.launch()
        assert result.get() == 1 << 16 and all((other.get() == 7).all() for other in others)
    del graph, result, others
    for _ in range(100):  # A real driver says from another thread that the graph is gone.
        device.synchronize()
        if not bytes_in_use():
            break
        time.sleep(0.05)
    assert not bytes_in_use()


@pytest.mark.cuda
def test_a_product_for_cublas_is_generated_during_a_capture(cupy):
    a, w = X.reshape(3, 4), X[:8].reshape(2, 4)
    arrays = cupy.asarray(a), cupy.asarray(w), cupy.asarray(X[:2])
    cupy.cuda.runtime.deviceSynchronize()
    with Target("cuda -libs=cublas"), captured(cupy):
        product, layer = topi.matmul(arrays[0], arrays[1].T), topi.linear(*arrays)
    np.testing.assert_array_equal(product.get(), a @ w.T)
    np.testing.assert_array_equal(layer.get(), a @ w.T + X[:2])


@pytest.mark.cuda
def test_a_sort_is_refused_during_a_capture_and_does_not_spoil_it(cupy):
    x = cupy.asarray(X)
    with captured(cupy), pytest.raises(DeviceError, match=r"sort.*being captured"):
        topi.sort(x)
