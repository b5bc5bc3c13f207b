"""The CUDA device on a real card, with hand-written kernels."""

import ml_dtypes
import numpy as np
import pytest

from genericfunc import Target
from targets.backend import ask, get_compiler, get_device, get_facts
from targets.cuda import cards
from targets.errors import DeviceError
from targets.runtime.device import View

SOURCE = """
extern "C" __global__ void scale(const float *x, long long step, float *y, float a) {
    long long i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = a * x[i * step];
}
extern "C" __global__ void slow_fill(float *y, float a) {
    for (long long start = clock64(); clock64() - start < 100000000;) {}
    y[threadIdx.x] = a;
}
extern "C" __global__ void store_bits(unsigned short *y, unsigned short bits) { y[threadIdx.x] = bits; }
"""
NAMES = ["scale", "slow_fill", "store_bits"]
X = np.arange(8, dtype=np.float32)


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(scope="module")
def device():
    return ask(get_device, Target("cuda"))


@pytest.fixture(scope="module")
def launch(device):
    with device.ordered([]):
        loaded = device.load(ask(get_compiler, device.target).compile(SOURCE), NAMES)

    def run(name, *arguments, threads=X.size):
        with device.ordered([argument for argument in arguments if isinstance(argument, View)]):
            device.launch(loaded[NAMES.index(name)], arguments, block=(threads, 1, 1))

    return run


def empty(device):
    with device.ordered([]):
        return View(device, device.allocate(X.nbytes), X.shape, X.dtype, (1,))


def test_these_kernels_compile_even_with_no_card(cupy):
    binary = ask(get_compiler, Target("cuda")).compile(SOURCE)
    assert all(name.encode() in binary for name in NAMES)


@pytest.mark.cuda
def test_facts_are_the_cards(cupy):
    facts, attributes = ask(get_facts, Target("cuda")), cupy.cuda.Device(0).attributes
    assert (facts.cores, facts.max_num_threads) == (attributes["MultiProcessorCount"], 1024)


@pytest.mark.cuda
def test_data_goes_in_through_a_kernel_and_out_with_its_denormals(device, launch):
    view, data, result = empty(device), X * np.float32(1e-40), np.empty_like(X)
    with device.ordered([view]):
        device.copy_in(view.buffer, data.view(np.uint8))
        launch("scale", view, np.int64(1), view, np.float32(2))
        device.copy_out(result.view(np.uint8), view.buffer)
    np.testing.assert_array_equal(result, 2 * data)


@pytest.mark.cuda
def test_pinned_memory_may_change_as_soon_as_it_is_copied(device, launch):
    import cupyx

    view, data = empty(device), cupyx.zeros_pinned(X.shape, X.dtype)
    launch("slow_fill", view, np.float32(3))
    with device.ordered([view]):
        device.copy_in(view.buffer, data.view(np.uint8))
    data[:] = 1
    assert not device.wrap(view).get().any()


@pytest.mark.cuda
def test_a_reversed_cupy_array_is_read_in_place(cupy, device, launch):
    x, y = device.unwrap(cupy.asarray(X)[::-1]), empty(device)
    launch("scale", x, np.int64(x.strides[0]), y, np.float32(2))
    np.testing.assert_array_equal((device.wrap(y)[::-1] + 1).get(), 2 * X + 1)


@pytest.mark.cuda
def test_bfloat16_works_as_an_array_and_as_a_scalar(cupy, device, launch):
    y = cupy.empty(X.shape, ml_dtypes.bfloat16)
    launch("store_bits", device.unwrap(y), ml_dtypes.bfloat16(1.5))
    assert device.wrap(device.unwrap(y)).get().astype(np.float32).tolist() == [1.5] * 8


@pytest.mark.cuda
def test_work_on_another_stream_is_waited_for(cupy, device, launch):
    view = empty(device)
    with cupy.cuda.Stream(non_blocking=True):
        launch("slow_fill", view, np.float32(3))
    assert device.wrap(view).get().tolist() == [3] * 8


@pytest.mark.cuda
def test_memory_is_not_reused_under_work_on_another_stream(cupy, device, launch):
    view = empty(device)
    with cupy.cuda.Stream(non_blocking=True):
        launch("slow_fill", view, np.float32(3))
    del view
    fresh = cupy.zeros(X.shape, X.dtype)
    device.synchronize()
    assert not fresh.get().any()


@pytest.mark.cuda
def test_a_cubin_for_another_arch_is_refused(device):
    other = "sm_80" if cards.card_at(0).capability[0] != 8 else "sm_90"
    binary = ask(get_compiler, Target(f"cuda -arch={other}")).compile(SOURCE)
    with pytest.raises(DeviceError, match="-arch="), device.ordered([]):
        device.load(binary, NAMES)


@pytest.mark.cuda
def test_no_room_is_a_memory_error(device):
    with pytest.raises(MemoryError), device.ordered([]):
        device.allocate(1 << 50)


@pytest.mark.cuda
def test_a_card_lacks_nothing_that_its_own_code_requires(device):
    assert device.lacks([*ask(get_compiler, device.target).requires, "sm_10"]) == ["sm_10"]


@pytest.mark.cuda
def test_started_copies_return_early_and_keep_their_order_with_launches(cupy, device, launch):
    view = device.unwrap(cupy.zeros(X.size, np.float32))
    with device.ordered([view]):
        staged = device.staging(2 * X.nbytes)
        sent, received = staged.view(np.float32).reshape(2, -1)
        sent[:], received[:] = X, 0
        launch("slow_fill", view, np.float32(5))
        device.start_copy_in(view.buffer, staged[:8], offset=4)
        wait = device.start_copy_out(staged[X.nbytes :], view.buffer)
    assert not received.any()
    wait()
    assert received.tolist() == [5, 0, 1, 5, 5, 5, 5, 5]


@pytest.mark.cuda
def test_a_recording_runs_only_when_replayed_on_any_stream_or_into_a_users_graph(cupy, device):
    array = cupy.asarray(X)
    view = device.unwrap(array)
    with device.ordered([view]):
        (kernel,) = device.load(ask(get_compiler, device.target).compile(SOURCE), ["scale"])

    def work():
        for factor in (2, 3):
            device.launch(kernel, [view, np.int64(1), view, np.float32(factor)], block=(X.size, 1, 1))

    with device.ordered([view]):
        replay = device.record(work)
    np.testing.assert_array_equal(array.get(), X)
    with device.ordered([view]):
        replay()
    with cupy.cuda.Stream(non_blocking=True) as stream, device.ordered([view]):
        replay()
        stream.begin_capture()
        refused = device.record(work)
        replay()
        stream.end_capture().launch()
        stream.synchronize()
    assert refused is None
    np.testing.assert_array_equal(array.get(), X * 6**3)
