"""The CUDA device's cards, launches, copies and arrays. The simulator has two cards, and can be made to fail."""

import gc
import os
import weakref

import ml_dtypes
import numpy as np
import pytest

import topi
from genericfunc import Error, Target, UnavailableError
from targets.backend import ask, get_device, get_facts
from targets.cuda import cards
from targets.errors import DeviceError
from targets.runtime.device import Spec, View
from targets.runtime.executable import Launch
from tests.simulator import abi
from tests.targets.cuda.scaling import X, cubin, first, kernel_on, peek, scale, upload

pytestmark = pytest.mark.simulator


class Owner:
    pass


@pytest.fixture
def second_card():
    return ask(get_device, Target("cuda -index=1"))


def test_facts_come_from_the_options_else_the_card():
    facts = ask(get_facts, Target("cuda -index=1 -max_shared_memory_per_block=40000"))
    assert (facts.model, facts.cores, facts.max_num_threads) == ("Simulator of an L4", 58, 1024)
    assert facts.max_shared_memory_per_block == 40000


def test_a_target_gives_the_same_device_each_time(device):
    assert ask(get_device, Target("cuda -index=0 -arch=sm_89")) is device
    assert device.serves(Target("cuda")) and not device.serves(Target("cuda -index=1"))


def test_a_bad_index_lists_the_cards():
    with pytest.raises(UnavailableError, match=r"(?s)-index=2.*-index=0: .*H100.*-index=1: .*L4 \(sm_89\)"):
        ask(get_device, Target("cuda -index=2"))


@pytest.mark.parametrize(
    ("status", "version", "cure"),
    [
        (35, 0, "No NVIDIA driver"),
        (35, 12040, r"12\.4.*cuda12"),
        (100, 13000, "nvidia-smi"),
        (3, 13000, "spawn"),
    ],
)
def test_a_driver_that_does_not_start_gives_the_cure(monkeypatch, status, version, cure):
    def fail(out):
        raise abi.CudaError(status)

    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match=cure):
        patch.setattr(cards, "_found", ())
        patch.setitem(abi.FUNCTIONS, "cudaGetDeviceCount", fail)
        patch.setitem(abi.FUNCTIONS, "cudaDriverGetVersion", lambda out: out.__setitem__(0, version))
        ask(get_device, Target("cuda"))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_is_told_to_spawn(device):
    if (child := os.fork()) == 0:
        refusals = 0
        try:
            for action in (lambda: device.ordered([]), lambda: ask(get_device, Target("cuda"))):
                with pytest.raises(UnavailableError, match="spawn"):
                    action()
                refusals += 1
        finally:
            os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


def test_a_copy_in_is_over_when_it_returns(device):
    view, data = upload(device, X), np.array([7], np.float32)
    device.copy_in(view.buffer, data.view(np.uint8), offset=8)
    data[:] = 0
    assert peek(View(device, view.buffer, (), X.dtype, (), 2)) == 7


def test_a_launch_passes_a_views_first_element_on_the_current_stream_of_its_card(cupy, second_card):
    view = View(second_card, upload(second_card, X).buffer, (2,), X.dtype, (-1,), 3)
    with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.Device(0):
        scale(view, 2, grid=(5, 1, 1), block=(32, 2, 1))
        assert second_card.stream() == stream.ptr
        assert (cupy.cuda.runtime.getDevice(), peek(view)) == (0, 3)
    stream.synchronize()
    assert peek(view) == 6


def test_operators_run_on_the_card_that_holds_their_arrays(cupy):
    with cupy.cuda.Device(1):
        x = cupy.asarray(X)
    result = topi.sum(topi.exp(x))
    assert (result.device.id, cupy.cuda.runtime.getDevice()) == (1, 0)
    np.testing.assert_allclose(result.get(), np.exp(X).sum(), 1e-6)


def test_an_empty_grid_launches_nothing(device):
    scale(view := upload(device, X[1:]), 2, grid=(4, 0, 1))
    assert first(view) == 1


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"block": (32, 16, 1)}, "-max_num_threads=256"), ({"grid": (1, 70000, 1)}, "70000")],
)
def test_an_impossible_launch_names_the_kernel_and_the_size(device, sizes, message):
    with pytest.raises(DeviceError, match=f"'scale'.*{message}"):
        scale(upload(device, X), 2, **sizes)


def test_a_cubin_for_another_arch_names_the_right_one(device):
    with pytest.raises(DeviceError, match=r"H100.*-arch=sm_90"):
        device.load(cubin("cuda -arch=sm_89"), ["scale"])


def test_a_missing_kernel_is_named(device):
    with pytest.raises(DeviceError, match="absent"):
        device.load(cubin(device.target), ["absent"])


def test_no_room_is_a_memory_error(device):
    with pytest.raises(MemoryError, match="cuda:0") as caught:
        device.allocate(1 << 40)
    assert isinstance(caught.value, Error)


def test_no_room_to_pin_is_a_memory_error(device):
    with pytest.raises(MemoryError, match="pin"):
        device.staging(1 << 40)


@pytest.mark.parametrize("dtype", [np.float32, np.bool_, ml_dtypes.bfloat16])
def test_any_layout_goes_to_cupy_and_back(device, dtype):
    data = X.astype(dtype)
    view = View(device, upload(device, data).buffer, (3, 2, 5), data.dtype, (-4, 1, 0), 9)
    array = device.wrap(view)
    assert (array.dtype, array.strides) == (data.dtype, (-4 * data.itemsize, data.itemsize, 0))
    assert array.data.ptr == device.locate(view)[1] + 9 * data.itemsize
    back = device.unwrap(array[1:])
    assert (back.buffer, back.shape, back.strides, back.offset) == (view.buffer, (2, 2, 5), (-4, 1, 0), 5)


def test_slices_of_a_wrapped_array_keep_the_owner_and_the_memory_alive(device, bytes_in_use):
    owner = Owner()
    alive = weakref.ref(owner)
    part = device.wrap(upload(device, X, owner))[2:][::-1]
    del owner
    gc.collect()
    assert alive() is not None and bytes_in_use()
    del part
    assert alive() is None and not bytes_in_use()


def test_a_users_array_is_viewed_in_place(cupy, device):
    from targets.cuda.device import device_of

    array = cupy.empty((3, 4), np.float32)
    part = array[::-1, 1:3]
    view = device.unwrap(part)
    assert (view.shape, view.strides, view.span) == ((3, 2), (-4, 1), (0, 10))
    assert device.locate(view) == (device.locate(device.unwrap(array))[0], array.data.ptr + 4)
    assert device.wrap(view).data.ptr == part.data.ptr
    assert view.owner is part and device_of(part) is device


def test_arrays_from_elsewhere_are_not_unwrapped(cupy, device):
    from targets.cuda.device import device_of

    with cupy.cuda.Device(1):
        array = cupy.empty(4, np.float32)
    assert device.unwrap(array) is None and device.unwrap(X) is None
    assert device_of(array).target == Target("cuda -index=1")


def test_an_empty_array_with_no_memory_goes_both_ways(cupy, device):
    assert device.wrap(device.unwrap(cupy.empty((0, 3), np.float32))).shape == (0, 3)


@pytest.mark.parametrize(
    ("offset", "stride", "message"),
    [(2, 4, "whole numbers"), (0, 6, "whole numbers"), (0, 16, "outside"), (0, -4, "outside")],
)
def test_arrays_that_a_kernel_cannot_address_are_refused(cupy, device, offset, stride, message):
    pointer = device.wrap(upload(device, X)).data + offset
    with pytest.raises(DeviceError, match=message):
        device.unwrap(cupy.ndarray((4,), np.float32, pointer, (stride,)))


def test_a_shortcut_launches_on_the_default_stream_alone(cupy, device):
    array = device.wrap(view := upload(device, X[1:]))
    launch = Launch(0, (0, np.float32(3)), (2, 1, 1), (32, 1, 1), False)
    shortcut = device.shortcut(device, [kernel_on(device)], [launch], [Spec((3, 4), X.dtype, (1, 3))])
    assert shortcut.signature(array) == shortcut.signature(array[:]) != shortcut.signature(array[::2])
    assert shortcut.signature(array[2:4]) == shortcut.signature(array[6:8])
    _, made = shortcut([array])
    assert (made.shape, made.strides, made.dtype) == ((3, 4), (4, 12), X.dtype)
    with cupy.cuda.Stream(non_blocking=True):
        assert shortcut([array]) is None
        assert first(view) == 3
    assert shortcut.signature(array) is None


def test_a_card_runs_cubins_of_its_major_version_that_are_not_newer(second_card):
    refused = ["sm_75", "sm_90", "sm_86a", "sm_120", "x86_64"]
    assert second_card.lacks(["sm_80", "sm_89", "sm_89a", *refused]) == refused
    card = cards.Card((10, 3), None)
    assert list(filter(card.runs, ["sm_100", "sm_100f", "sm_100a", "sm_103a", "sm_10"])) == [
        "sm_100", "sm_100f", "sm_103a",
    ]  # fmt: skip
    assert not cards.Card((8, 0), None).runs("sm_86")


def test_tegra_shares_no_cubin_with_other_cards():
    orin, ada = cards.Card((8, 7), None), cards.Card((8, 9), None)
    assert list(filter(orin.runs, ["sm_80", "sm_86", "sm_87"])) == ["sm_87"]
    assert list(filter(ada.runs, ["sm_86", "sm_87"])) == ["sm_86"]


def test_an_array_that_leaves_its_buffer_is_refused_in_a_repeated_call_too(cupy):
    whole = cupy.zeros(128, "float32")
    for size, strides in ((128, None), (64, (8,))):
        for _ in range(2):
            topi.negative(cupy.ndarray((size,), "float32", whole.data, strides))
        with pytest.raises(DeviceError, match="outside its buffer"):
            topi.negative(cupy.ndarray((size,), "float32", whole.data + (whole.data.mem.size - 256), strides))
