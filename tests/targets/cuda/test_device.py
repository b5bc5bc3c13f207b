"""The CUDA device's logic, with no card: CuPy's real arrays and pointers over a stand-in for its driver."""

import contextlib
import ctypes
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from genericfunc import Error, Target, UnavailableError
from targets.backend import ask, get_device, get_facts
from targets.cuda import cards
from targets.device import View, contiguous_strides
from targets.errors import DeviceError
from targets.executable import Launch

cupy = pytest.importorskip("cupy")
X = np.arange(12, dtype=np.float32)


class Owner:
    pass


class DriverError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


class Stream:
    """Runs nothing until it is waited for, so that a missing wait gives a wrong answer."""

    def __init__(self, ptr):
        self.ptr, self.work, self.finished, self.capturing = ptr, [], 0, False
        self.spoiled = False

    def begin_capture(self, mode):
        assert mode == cupy.cuda.runtime.streamCaptureModeRelaxed
        self.capturing = True

    def end_capture(self):
        captured, self.work, self.capturing = self.work, [], False
        if self.spoiled:
            raise DriverError(901)

        def launch(stream):
            if stream.capturing:
                raise DriverError(900)
            stream.work.append(lambda: [work() for work in captured])

        return SimpleNamespace(launch=launch)

    def is_capturing(self):
        return self.capturing

    def record(self, event):
        event.stream, event.position = self, len(self.work)
        return event

    def wait_event(self, event):
        self.work.append(event.synchronize)

    def synchronize(self, position=None):
        while self.finished < (len(self.work) if position is None else position):
            self.finished += 1
            self.work[self.finished - 1]()


class Event:
    def __init__(self, *, disable_timing):
        self.stream, self.position = None, 0

    @property
    def done(self):
        return self.stream.finished >= self.position

    def synchronize(self):
        self.stream.synchronize(self.position)


class Driver:
    """Two cards whose memory is the host's. Every kernel multiplies one float by a scalar."""

    def __init__(self):
        self.card, self.room, self.launches = 0, 1 << 20, []
        self.streams = {ptr: Stream(ptr) for ptr in (0, 2, 100, 200)}
        self.current = self.streams[0]
        self.blocks, self.pinned = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
        self.on_launch = lambda: None

    def replacements(self):
        return {
            "Device": self.select,
            "Event": Event,
            "Module": lambda: SimpleNamespace(load=self.load, get_function=self.get_function),
            "Stream": self.new_stream,
            "alloc": self.alloc,
            "alloc_pinned_memory": self.pin,
            "get_current_stream": lambda card: self.current,
            "driver.funcGetAttribute": lambda attribute, function: 256,
            "runtime.deviceSynchronize": self.synchronize,
            "runtime.getDevice": lambda: self.card,
            "runtime.getDeviceCount": lambda: 2,
            "runtime.getDeviceProperties": self.properties,
            "runtime.memcpyAsync": self.copy,
        }

    def new_stream(self, *, non_blocking):
        assert non_blocking
        ptr = max(self.streams) + 100
        return self.streams.setdefault(ptr, Stream(ptr))

    def synchronize(self):
        for stream in list(self.streams.values()):
            if stream.capturing:
                stream.spoiled = True
            else:
                stream.synchronize()

    def pin(self, nbytes):
        if nbytes > self.room:
            raise cupy.cuda.runtime.CUDARuntimeError(2)
        block = np.zeros(nbytes + 512, np.uint8)  # The pool rounds sizes up.
        self.pinned[block.ctypes.data] = block
        memory = SimpleNamespace(ptr=block.ctypes.data, size=block.size, block=block)
        return cupy.cuda.PinnedMemoryPointer(memory, 0)

    def properties(self, card):
        sizes = {"multiProcessorCount": 58, "l2CacheSize": 1 << 20, "sharedMemPerBlock": 40000}
        threads = {"maxThreadsPerBlock": 512, "warpSize": 32}
        return {"name": b"Card %d" % card, "major": 8, "minor": 9, **sizes, **threads}

    @contextlib.contextmanager
    def select(self, card):
        before, self.card = self.card, card
        yield
        self.card = before

    @contextlib.contextmanager
    def on(self, ptr):
        before, self.current = self.current, self.streams[ptr]
        yield self.current
        self.current = before

    def alloc(self, nbytes):
        if nbytes + sum(block.nbytes for block in self.blocks.values()) > self.room:
            raise cupy.cuda.memory.OutOfMemoryError(nbytes, self.room)
        block = np.zeros(nbytes, np.uint8)
        self.blocks[block.ctypes.data] = block
        return cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(block.ctypes.data, nbytes, block, self.card), 0
        )

    def copy(self, destination, source, nbytes, direction, stream):
        runtime = cupy.cuda.runtime
        on_card = {runtime.memcpyHostToDevice: destination, runtime.memcpyDeviceToHost: source}[direction]
        assert any(0 <= on_card - at <= block.nbytes - nbytes for at, block in self.blocks.items())
        self.streams[stream].work.append(lambda: ctypes.memmove(destination, source, nbytes))

    def load(self, binary):
        if binary != b"sm_89":
            raise DriverError(209)

    def get_function(self, name):
        def function(grid, block, arguments, shared_mem, stream):
            def work():
                ctypes.c_float.from_address(arguments[0]).value *= arguments[1]

            self.on_launch()
            if grid[1] > 65535:
                raise DriverError(1)
            self.launches.append((self.card, stream.ptr, grid, block, arguments))
            stream.work.append(work)

        if name != "scale":
            raise DriverError(500)
        function.ptr = 1
        return function


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    for name, replacement in driver.replacements().items():
        monkeypatch.setattr(f"cupy.cuda.{name}", replacement)
    monkeypatch.setattr("targets.cuda.device._devices", {})
    monkeypatch.setattr(cards, "_found", ())
    monkeypatch.setattr(cards, "_started", False)
    return driver


@pytest.fixture
def device(driver):
    return ask(get_device, Target("cuda"))


def upload(device, data, owner=None):
    with device.ordered([]):
        buffer = device.allocate(data.nbytes)
        device.copy_in(buffer, data.reshape(-1).view(np.uint8))
    return View(device, buffer, data.shape, data.dtype, contiguous_strides(data.shape), owner=owner)


def first(view):
    data = np.empty(1, view.dtype)
    with view.device.ordered([view]):
        view.device.copy_out(data.view(np.uint8), view.buffer, offset=view.offset * data.itemsize)
    return data[0]


def scale(view, factor, **sizes):
    device = view.device
    with device.ordered([view]):
        device.launch(device.load(b"sm_89", ["scale"])[0], [view, np.float32(factor)], **sizes)


def test_facts_come_from_the_options_else_the_card(driver):
    facts = ask(get_facts, Target("cuda -index=1 -max_shared_memory_per_block=49152"))
    assert (facts.model, facts.cores, facts.max_num_threads) == ("Card 1", 58, 512)
    assert facts.max_shared_memory_per_block == 49152


def test_a_target_gives_the_same_device_each_time(device):
    assert ask(get_device, Target("cuda -index=0 -arch=sm_89")) is device
    assert device.serves(Target("cuda")) and not device.serves(Target("cuda -index=1"))


def test_a_bad_index_lists_the_cards(driver):
    with pytest.raises(UnavailableError, match=r"(?s)-index=2.*-index=0: Card 0.*-index=1: Card 1 \(sm_89\)"):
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
def test_a_driver_that_does_not_start_gives_the_cure(driver, monkeypatch, status, version, cure):
    def fail():
        raise cupy.cuda.runtime.CUDARuntimeError(status)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", fail)
    monkeypatch.setattr(cupy.cuda.runtime, "driverGetVersion", lambda: version)
    with pytest.raises(UnavailableError, match=cure):
        ask(get_device, Target("cuda"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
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
    assert first(View(device, view.buffer, (), X.dtype, (), 2)) == 7


def test_a_launch_passes_a_views_first_element_on_the_current_stream_of_its_card(driver):
    device = ask(get_device, Target("cuda -index=1"))
    view = View(device, upload(device, X).buffer, (2,), X.dtype, (-1,), 3)
    with driver.on(100):
        scale(view, 2, grid=(5, 1, 1), block=(32, 2, 1))
        assert device.stream() == 100
    assert driver.launches == [(1, 100, (5, 1, 1), (32, 2, 1), [device.locate(view)[1] + 12, 2])]
    assert (driver.card, first(view)) == (0, 6)


def test_an_empty_grid_launches_nothing(driver, device):
    scale(upload(device, X), 2, grid=(4, 0, 1))
    assert driver.launches == []


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"block": (32, 16, 1)}, "-max_num_threads=256"), ({"grid": (1, 70000, 1)}, "70000")],
)
def test_an_impossible_launch_names_the_kernel_and_the_size(device, sizes, message):
    with pytest.raises(DeviceError, match=f"'scale'.*{message}"):
        scale(upload(device, X), 2, **sizes)


def test_a_cubin_for_another_arch_names_the_right_one(device):
    with pytest.raises(DeviceError, match=r"Card 0.*-arch=sm_89"):
        device.load(b"sm_90", ["scale"])


def test_a_missing_kernel_is_named(device):
    with pytest.raises(DeviceError, match="absent"):
        device.load(b"sm_89", ["absent"])


def test_no_room_is_a_memory_error(device):
    with pytest.raises(MemoryError, match="cuda:0") as caught:
        device.allocate(1 << 30)
    assert isinstance(caught.value, Error)


def test_work_on_another_stream_is_waited_for(driver, device):
    view = upload(device, X[1:])
    for ptr, factor in [(0, 2), (100, 3), (200, 5)]:
        with driver.on(ptr):
            scale(view, factor)
    assert first(view) == 30


def test_a_wrapped_array_is_ready_on_the_current_stream_and_is_followed_when_it_comes_back(driver, device):
    view = upload(device, X[1:])
    scale(view, 2)
    with driver.on(100) as stream:
        array = device.wrap(view)
        stream.synchronize()
        assert ctypes.c_float.from_address(array.data.ptr).value == 2
        scale(device.unwrap(array[:4]), 3)
    assert first(view) == 6


def test_our_work_on_a_users_array_on_the_default_stream_is_waited_for_on_another(driver, device):
    array = cupy.ndarray((1,), np.float32, driver.alloc(4))
    ctypes.c_float.from_address(array.data.ptr).value = 1
    scale(view := device.unwrap(array), 2)
    with driver.on(100):
        assert first(view) == 2


def test_memory_dropped_on_the_default_stream_does_not_spoil_a_users_capture(driver, device, monkeypatch):
    def refuse():
        raise DriverError(906)

    with driver.on(100):
        view = upload(device, X)
    scale(view, 2)
    del view
    with driver.on(200), monkeypatch.context() as capturing:
        capturing.setattr(driver.streams[0], "is_capturing", refuse)
        device.allocate(4)
    assert len(driver.blocks) == 1
    device.synchronize()
    assert not driver.blocks


def test_each_threads_own_stream_is_another_stream(driver, device):
    with driver.on(2) as stream:
        view = upload(device, X[1:])
        scale(view, 2)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(device.stream).result() != device.stream() == -threading.get_ident()
            pool.submit(device.wrap, view).result()
        assert stream.finished == 2


def test_a_capturing_stream_waits_for_nothing_outside_it(driver, device):
    view = upload(device, X)
    with driver.on(100) as stream:
        stream.capturing = True
        scale(view, 2)
    assert len(stream.work) == 1


def test_memory_goes_back_at_once_on_its_own_stream(driver, device):
    scale(upload(device, X), 2)
    assert not driver.blocks


def test_memory_is_held_until_its_work_on_another_stream_is_over(driver, device):
    view = upload(device, X)
    with driver.on(100) as stream:
        scale(view, 2)
    del view
    device.allocate(4)
    assert len(driver.blocks) == 1
    stream.synchronize()
    device.allocate(4)
    assert not driver.blocks


@pytest.mark.parametrize("action", ["synchronize", "allocate"])
def test_held_memory_goes_back_on_a_synchronisation_or_when_room_is_short(driver, device, action):
    view = upload(device, X)
    with driver.on(100) as stream:
        scale(view, 2)
    del view
    device.synchronize() if action == "synchronize" else device.allocate(driver.room)
    assert stream.finished == len(stream.work) and not driver.blocks


@pytest.mark.parametrize("dtype", [np.float32, np.bool_, ml_dtypes.bfloat16])
def test_any_layout_goes_to_cupy_and_back(device, dtype):
    data = X.astype(dtype)
    view = View(device, upload(device, data).buffer, (3, 2, 5), data.dtype, (-4, 1, 0), 9)
    array = device.wrap(view)
    assert (array.dtype, array.strides) == (data.dtype, (-4 * data.itemsize, data.itemsize, 0))
    assert array.data.ptr == device.locate(view)[1] + 9 * data.itemsize
    back = device.unwrap(array[1:])
    assert (back.buffer, back.shape, back.strides, back.offset) == (view.buffer, (2, 2, 5), (-4, 1, 0), 5)


def test_slices_of_a_wrapped_array_keep_the_owner_and_the_memory_alive(driver, device):
    owner = Owner()
    alive = weakref.ref(owner)
    part = device.wrap(upload(device, X, owner))[2:][::-1]
    del owner
    gc.collect()
    assert alive() is not None and len(driver.blocks) == 1
    del part
    assert alive() is None and not driver.blocks


def test_a_users_array_is_viewed_in_place(driver, device):
    from targets.cuda.device import device_of

    array = cupy.ndarray((3, 4), np.float32, driver.alloc(48))
    part = array[::-1, 1:3]
    view = device.unwrap(part)
    assert (view.shape, view.strides, view.span) == ((3, 2), (-4, 1), (0, 10))
    assert device.locate(view) == (device.locate(device.unwrap(array))[0], array.data.ptr + 4)
    assert device.wrap(view).data.ptr == part.data.ptr
    assert view.owner is part and device_of(part) is device


def test_arrays_from_elsewhere_are_not_unwrapped(driver, device):
    from targets.cuda.device import device_of

    with driver.select(1):
        array = cupy.ndarray((4,), np.float32, driver.alloc(16))
    assert device.unwrap(array) is None and device.unwrap(X) is None
    assert device_of(array).target == Target("cuda -index=1")


def test_an_empty_array_with_no_memory_goes_both_ways(device):
    nothing = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(0, 0, None, 0), 0)
    assert device.wrap(device.unwrap(cupy.ndarray((0, 3), np.float32, nothing))).shape == (0, 3)


@pytest.mark.parametrize(
    ("offset", "stride", "message"),
    [(2, 4, "whole numbers"), (0, 6, "whole numbers"), (0, 16, "outside"), (0, -4, "outside")],
)
def test_arrays_that_a_kernel_cannot_address_are_refused(device, offset, stride, message):
    pointer = device.wrap(upload(device, X)).data + offset
    with pytest.raises(DeviceError, match=message):
        device.unwrap(cupy.ndarray((4,), np.float32, pointer, (stride,)))


def test_a_shortcut_launches_on_the_default_stream_alone(driver, device):
    array = device.wrap(upload(device, X))
    launch = Launch(0, (0, np.float32(3), 1), (2, 1, 1), (32, 1, 1), False)
    shortcut = device.shortcut(
        device, device.load(b"sm_89", ["scale"]), [launch], [((3, 4), X.dtype, (1, 3))]
    )
    assert shortcut.signature(array) == shortcut.signature(array[:]) != shortcut.signature(array[::2])
    _, made = shortcut([array])
    assert (made.shape, made.strides, made.dtype) == ((3, 4), (4, 12), X.dtype)
    assert driver.launches == [(0, 0, (2, 1, 1), (32, 1, 1), [array.data.ptr, 3, made.data.ptr])]
    with driver.on(100):
        assert shortcut([array]) is None
        first(device.unwrap(array))
    assert shortcut.signature(array) is None and len(driver.launches) == 1


def test_a_card_runs_cubins_of_its_major_version_that_are_not_newer(device):
    refused = ["sm_75", "sm_90", "sm_86a", "sm_120", "x86_64"]
    assert device.lacks(["sm_80", "sm_89", "sm_89a", *refused]) == refused
    card = cards.Card((10, 3), None)
    assert list(filter(card.runs, ["sm_100", "sm_100f", "sm_100a", "sm_103a", "sm_10"])) == [
        "sm_100", "sm_100f", "sm_103a",
    ]  # fmt: skip
    assert not cards.Card((8, 0), None).runs("sm_86")


def test_started_copies_keep_their_order_with_launches_and_end_when_waited_for(driver, device):
    view, staged = upload(device, X), device.staging(8)
    numbers = staged.view(np.float32)
    numbers[:] = 7, 0
    with driver.on(100):
        device.start_copy_in(view.buffer, staged[:4], offset=8)
        scale(View(device, view.buffer, (), X.dtype, (), 2), 3)
        wait = device.start_copy_out(staged[4:], view.buffer, offset=8)
        scale(view, 2)
    assert numbers[1] == 0
    wait()
    assert numbers[1] == 21 and driver.streams[100].finished < len(driver.streams[100].work)


def test_pinned_memory_lives_as_long_as_a_slice_or_a_copy_of_it(driver, device):
    view, part = upload(device, X), device.staging(16)[4:]
    assert len(driver.pinned) == 1 and device.staging(0).size == 0
    device.start_copy_out(part, view.buffer)
    del part
    device.allocate(4)
    assert len(driver.pinned) == 1
    device.synchronize()
    assert not driver.pinned


def test_no_room_to_pin_is_a_memory_error(device):
    with pytest.raises(MemoryError, match="pin"):
        device.staging(1 << 30)


def test_a_copy_is_refused_on_a_capturing_stream(driver, device):
    view = upload(device, X)
    with driver.on(100) as stream, pytest.raises(DeviceError, match="being captured"):
        stream.capturing = True
        device.start_copy_in(view.buffer, device.staging(4))
    assert not stream.work


def record(view, *factors, **sizes):
    device = view.device
    (kernel,) = device.load(b"sm_89", ["scale"])

    def work():
        for factor in factors:
            device.launch(kernel, [view, np.float32(factor)], **sizes)

    return device.record(work)


def test_a_recording_runs_nothing_and_is_replayed_on_the_callers_stream(driver, device):
    view = upload(device, X[1:])
    with driver.on(200):
        replay = record(view, 2, 3)
    assert device.can_record and view.buffer.stream is driver.streams[0] and first(view) == 1
    for ptr in (100, 0):
        with driver.on(ptr) as stream, device.ordered([view]):
            before = len(stream.work)
            replay()
            assert len(stream.work) == before + 1
    assert first(view) == 36 and len(driver.launches) == 2


def test_a_capturing_stream_records_nothing_and_takes_a_replay_launch_by_launch(driver, device):
    replay = record(upload(device, X), 2, 3)
    with driver.on(100) as stream:
        stream.capturing = True
        assert device.record(pytest.fail) is None
        replay()
    assert len(stream.work) == 2


@pytest.mark.parametrize("sizes", [{"grid": (1, 70000, 1)}, {"block": (512, 1, 1)}])
def test_a_recording_that_fails_leaves_no_capture_behind(driver, device, sizes):
    view = upload(device, X[1:])
    with pytest.raises(DeviceError):
        record(view, 2, **sizes)
    assert not any(stream.capturing for stream in driver.streams.values())
    scale(view, 5)
    assert first(view) == 5


def test_another_threads_launches_are_not_recorded(device):
    view = upload(device, X[1:])
    with ThreadPoolExecutor(1) as pool:
        replay = device.record(lambda: pool.submit(scale, view, 5).result())
    replay()
    assert first(view) == 5


def test_another_threads_synchronisation_waits_for_the_capture(driver, device):
    view, other = upload(device, X), threading.Thread(target=device.synchronize)
    driver.on_launch = lambda: (other.start(), other.join(0.05))
    assert record(view, 2) is not None
    other.join()


def test_a_capture_that_other_code_spoils_gives_no_recording(driver, device):
    driver.on_launch = driver.synchronize
    assert record(upload(device, X), 2) is None
