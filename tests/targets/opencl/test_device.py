"""The OpenCL device, on a real driver, with hand-written kernels."""

import gc
import sys
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import targets
import topi
from genericfunc import Error, Target
from targets.backend import ask, get_compiler, get_device
from targets.errors import CompileError, DeviceError
from targets.runtime.device import View, contiguous_strides

pytestmark = pytest.mark.opencl

SOURCE = """
kernel void scale(global float *x, long x_at, long step, global float *y, long y_at, float a) {
    long i = get_global_id(0);
    y[y_at + i] = a * x[x_at + i * step];
}
kernel void scalars(global long *y, long y_at, uchar flag, char small, ushort brain, ushort narrow, long n) {
    y[0] = flag, y[1] = small, y[2] = brain, y[3] = narrow, y[4] = n;
}
kernel void sizes(global int *y, long y_at) {
    for (int axis = 0; axis < 3; axis++) y[axis] = get_num_groups(axis), y[3 + axis] = get_local_size(axis);
}
"""
X = np.arange(8, dtype=np.float32)


class Owner:
    pass


@pytest.fixture(scope="module")
def cl():
    import pyopencl.array

    return pyopencl


@pytest.fixture(scope="module")
def device():
    return ask(get_device, Target("opencl"))


@pytest.fixture(scope="module")
def kernels(device):
    names = ["scale", "scalars", "sizes"]
    return dict(zip(names, device.load(ask(get_compiler, device.target).compile(SOURCE), names), strict=True))


@pytest.fixture(scope="module")
def scale(device, kernels):
    def run(x, y, a):
        arguments = [x, np.int64(x.strides[0]), y, np.float32(a)]
        device.launch(kernels["scale"], arguments, grid=(x.size, 1, 1))

    return run


@pytest.fixture
def gate(cl, device):
    """An event that holds back whatever waits for it, until `release` or the end of the test."""
    event = cl.UserEvent(device.context)
    yield event
    if event.command_execution_status != cl.command_execution_status.COMPLETE:
        release(event)


def release(event):
    event.set_status(0)


def upload(device, data, owner=None):
    buffer = device.allocate(data.nbytes)
    device.copy_in(buffer, data.reshape(-1).view(np.uint8))
    return View(device, buffer, data.shape, data.dtype, contiguous_strides(data.shape), owner=owner)


def download(view):
    data = np.empty(view.shape, view.dtype)
    view.device.copy_out(data.reshape(-1).view(np.uint8), view.buffer, offset=view.offset * data.itemsize)
    return data


def fill_later(cl, queue, array, value, gate):
    after = [gate, *array.events]  # A blocking write may return before it has reached the buffer.
    done = cl.enqueue_fill_buffer(queue, array.base_data, np.float32(value), 0, array.nbytes, wait_for=after)
    queue.flush()  # Another queue may wait for the event only after this.
    return done


def test_a_target_gives_the_same_device_each_time(device):
    assert ask(get_device, Target("opencl -index=0 -max_num_threads=8")) is device
    assert device.serves(Target("opencl"))
    assert not device.serves(Target("opencl -index=1"))


def test_copies_go_by_byte_offsets_and_do_not_keep_the_host_array(device):
    view, data = upload(device, np.zeros(8, np.uint8)), np.array([1, 2, 3], np.uint8)
    device.copy_in(view.buffer, data, offset=3)
    data[:] = 9
    device.copy_out(data, view.buffer, offset=2)
    assert data.tolist() == [0, 1, 2]


def test_a_view_is_passed_as_its_buffer_and_an_offset(device, scale):
    x, y = upload(device, X), upload(device, np.zeros_like(X))
    scale(View(device, x.buffer, (3,), X.dtype, (-2,), 7), View(device, y.buffer, (3,), X.dtype, (1,), 1), 2)
    assert download(y).tolist() == [0, 14, 10, 6, 0, 0, 0, 0]


def test_scalars_are_passed_by_their_bits(device, kernels):
    y = upload(device, np.zeros(5, np.int64))
    values = [np.True_, np.int8(-3), ml_dtypes.bfloat16(1.5), np.float16(1.5), np.int64(-(2**40))]
    device.launch(kernels["scalars"], [y, *values])
    assert download(y).tolist() == [1, -3, 0x3FC0, 0x3E00, -(2**40)]


def test_the_grid_counts_blocks(device, kernels):
    y = upload(device, np.zeros(6, np.int32))
    device.launch(kernels["sizes"], [y], grid=(2, 3, 5), block=(4, 2, 1))
    assert download(y).tolist() == [2, 3, 5, 4, 2, 1]


def test_denormals_are_kept_by_a_device_that_says_so(device, scale):
    x = upload(device, np.array([1e-39], np.float32))
    scale(x, x, 2)
    allowed = [np.float32(1e-39) * 2, *([] if targets.facts("opencl").keeps_denormals else [0])]
    assert download(x)[0] in allowed


def test_one_kernel_is_launched_from_many_threads(cl, device, scale):
    x = upload(device, np.ones(1, np.float32))

    def work(seed):
        y = cl.array.zeros(cl.CommandQueue(device.context), 300, np.float32)
        for at in range(y.size):
            view = device.unwrap(y[at : at + 1])
            with device.ordered([x, view]):
                scale(x, view, seed + at)
        return y.get()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(0, 1200, 300)))
    np.testing.assert_array_equal(np.concatenate(results), np.arange(1200))


def test_a_failed_build_gives_the_log(device):
    with pytest.raises(CompileError, match="no_such_name"):
        device.load(b"kernel void broken(global int *x) { *x = no_such_name; }", ["broken"])


def test_compiler_warnings_do_not_leak(device, capfd):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        device.load(b"#warning noise\nkernel void noisy(global char *x) { *x = 1000; }", ["noisy"])
    assert capfd.readouterr() == ("", "")


def test_a_missing_kernel_is_named(device):
    with pytest.raises(CompileError, match="'absent'"):
        device.load(SOURCE.encode(), ["absent"])


def test_too_many_threads_are_refused_with_the_limit(device, kernels):
    y = upload(device, np.zeros(6, np.int32))
    with pytest.raises(DeviceError, match=r"'sizes'.* 1048576 threads.*-max_num_threads=\d+"):
        device.launch(kernels["sizes"], [y], block=(1024, 1024, 1))


def test_too_much_shared_memory_is_refused(device):
    count = device.handle.local_mem_size
    source = f"kernel void big(global int *x) {{ local int t[{count}]; t[x[0]] = 1; x[1] = t[x[2]]; }}"
    with pytest.raises((DeviceError, CompileError), match="big"):
        device.load(source.encode(), ["big"])


@pytest.mark.parametrize("extra", [[], [np.int8(1)]])
def test_missing_and_wrongly_sized_arguments_are_refused(device, kernels, extra):
    x = upload(device, X)
    with pytest.raises(DeviceError, match="'scale'"):
        device.launch(kernels["scale"], [x, *extra])


def test_no_room_is_a_memory_error(device):
    with pytest.raises(MemoryError, match="opencl:0") as caught:
        device.allocate(1 << 50)
    assert isinstance(caught.value, Error)


@pytest.mark.parametrize("code", ["MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_HOST_MEMORY", "OUT_OF_RESOURCES"])
def test_each_of_opencls_words_for_no_room_is_a_memory_error(cl, device, monkeypatch, code):
    def refuse(*_):
        raise cl.RuntimeError(cl._cl._ErrorRecord("clCreateBuffer", getattr(cl.status_code, code), ""))

    monkeypatch.setattr(cl, "Buffer", refuse)
    with pytest.raises(targets.OutOfMemoryError) as caught:
        device.staging(8)
    assert isinstance(caught.value, targets.DeviceError) == (code == "OUT_OF_RESOURCES")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
def test_an_array_that_the_host_has_no_room_for_does_not_end_the_process(python):
    script = """
        import resource, targets, topi

        topi.zeros((2,), dtype="float32", device="opencl").numpy()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (600 << 20), resource.RLIM_INFINITY))
        try:
            topi.zeros((1 << 28,), dtype="float32", device="opencl")
            targets.synchronize("opencl")
        except targets.OutOfMemoryError:
            print(topi.zeros((2,), dtype="float32", device="opencl").numpy())
    """
    assert python(script) == ["[0. 0.]"]


def test_a_wrapped_array_works_in_pyopencl_and_comes_back(device):
    from targets.opencl.device import device_of

    view = upload(device, X)
    array = device.wrap(View(device, view.buffer, (2, 3), X.dtype, (3, 1), 1))
    np.testing.assert_array_equal((array + 1).get(), X[1:7].reshape(2, 3) + 1)
    back = device.unwrap(array[::-1, 1:])
    assert (back.shape, back.strides, back.offset) == ((2, 2), (-3, 1), 5)
    assert device.locate(back) == device.locate(view)
    assert device_of(array) is device


def test_slices_and_views_of_a_wrapped_array_keep_the_owner_alive(device):
    owner = Owner()
    alive = weakref.ref(owner)
    part = device.wrap(upload(device, X, owner))[2:].reshape(2, 3).view(np.int32).T
    del owner
    gc.collect()
    assert alive() is not None
    del part
    assert alive() is None


def test_empty_and_scalar_arrays_go_both_ways(cl, device):
    queue = cl.CommandQueue(device.context)
    for data in (np.zeros((0, 3), np.float32), np.array(2.5, np.float32)):
        view = device.unwrap(cl.array.to_device(queue, data))
        with device.ordered([view]):
            np.testing.assert_array_equal(device.wrap(view).get(), data, strict=True)


def test_a_users_context_is_a_device_of_its_own(cl, device):
    from targets.opencl.device import device_of

    context = cl.Context([device.handle])
    x = cl.array.to_device(cl.CommandQueue(context), X)
    y = cl.array.zeros(cl.CommandQueue(context), 3, np.float32)
    theirs = device_of(x)
    assert theirs is device_of(y) is device_of(y.with_queue(None)) is not device
    assert theirs.serves(Target("opencl")) and not theirs.serves(Target("opencl -index=1"))
    assert device.unwrap(x) is None and theirs.unwrap(X) is None

    source, result = theirs.unwrap(x[6::-3]), theirs.unwrap(y)
    with theirs.ordered([source, result]):
        (kernel,) = theirs.load(SOURCE.encode(), ["scale"])
        theirs.launch(kernel, [source, np.int64(source.strides[0]), result, np.float32(2)], grid=(3, 1, 1))
    assert y.get().tolist() == [12, 6, 0]


def test_a_sub_buffer_is_located_in_its_parent(cl, device):
    queue = cl.CommandQueue(device.context)
    whole = cl.array.empty(queue, 8192, np.uint8)
    part = cl.array.Array(queue, 16, np.uint8, data=whole.data.get_sub_region(4096, 16))
    assert device.locate(device.unwrap(part)) == (device.locate(device.unwrap(whole))[0], 4096)


def test_an_array_from_pyopencls_pool_is_accepted(cl, device, scale):
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    queue = cl.CommandQueue(device.context)
    view = device.unwrap(cl.array.to_device(queue, X, allocator=MemoryPool(ImmediateAllocator(queue))))
    with device.ordered([view]):
        scale(view, view, 2)
        np.testing.assert_array_equal(device.wrap(view).get(), 2 * X)
    assert device.locate(view)[1] == 0


def test_a_read_only_buffer_gives_a_read_only_view(cl, device):
    buffer = cl.Buffer(device.context, cl.mem_flags.READ_ONLY, 32)
    assert device.unwrap(cl.array.Array(device.context, 8, np.float32, data=buffer)).readonly


def flagged(cl, device, flags):
    buffer = cl.Buffer(device.context, flags | cl.mem_flags.COPY_HOST_PTR, hostbuf=X)
    return cl.array.Array(cl.CommandQueue(device.context), 8, np.float32, data=buffer)


def test_no_kernel_is_given_a_write_only_buffer(cl, device, monkeypatch):
    from targets.opencl.kernels import OpenCLKernel

    given, enqueue = [], OpenCLKernel.enqueue

    def noting(self, queue, arguments, *sizes):
        given.extend(argument.buffer.handle.flags for argument in arguments if isinstance(argument, View))
        enqueue(self, queue, arguments, *sizes)

    monkeypatch.setattr(OpenCLKernel, "enqueue", noting)
    monkeypatch.setattr(OpenCLKernel, "repeat", None)
    x = flagged(cl, device, cl.mem_flags.WRITE_ONLY)
    for _ in range(3):
        assert topi.negative(x[4:]).get().tolist() == [-4, -5, -6, -7]
    topi.negative(x[4:], out=x[:4])
    assert x.get().tolist() == [-4, -5, -6, -7, 4, 5, 6, 7]
    assert given and not any(flags & cl.mem_flags.WRITE_ONLY for flags in given)


@pytest.mark.parametrize("flag", ["HOST_NO_ACCESS", "HOST_READ_ONLY", "HOST_WRITE_ONLY"])
def test_a_buffer_that_is_closed_to_the_host_is_copied_all_the_same(cl, device, flag):
    view = device.unwrap(flagged(cl, device, cl.mem_flags.READ_WRITE | getattr(cl.mem_flags, flag))[2:5])
    with device.ordered([view]):
        device.copy_in(view.buffer, np.array([9], np.float32).view(np.uint8), offset=12)
        assert download(view).tolist() == [2, 9, 4]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"offset": 2}, "whole numbers"),
        ({"strides": (6,)}, "whole numbers"),
        ({"strides": (16,)}, "outside its buffer"),
        ({"strides": (-4,)}, "outside its buffer"),
    ],
)
def test_arrays_that_a_kernel_cannot_address_are_refused(cl, device, layout, message):
    buffer = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, 32)
    with pytest.raises(DeviceError, match=message):
        device.unwrap(cl.array.Array(device.context, 4, np.float32, data=buffer, **layout))


def test_work_goes_to_the_first_arrays_queue_else_the_enclosing_one_else_our_own(cl, device):
    first, second = cl.CommandQueue(device.context), cl.CommandQueue(device.context)
    ours, own = upload(device, X), device.stream()
    homeless, a, b = (device.unwrap(cl.array.empty(at, 1, np.int8)) for at in (device.context, first, second))
    with device.ordered([ours, homeless, a, b]):
        assert device.stream() == first.int_ptr
        with device.ordered([ours]):
            assert device.wrap(ours).queue == first
        with pytest.raises(KeyError), device.ordered([b]):
            assert device.stream() == second.int_ptr
            raise KeyError
        assert device.stream() == first.int_ptr
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(device.stream).result() == own
    assert device.stream() == own != first.int_ptr


@pytest.mark.parametrize("out_of_order", [False, True])
@pytest.mark.parametrize("known_by", ["event", "queue", "same queue"])
def test_our_work_waits_for_the_users_and_theirs_for_ours(cl, device, scale, gate, known_by, out_of_order):
    properties = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE if out_of_order else 0
    if properties & ~device.handle.queue_properties:
        pytest.skip("the driver has no out-of-order queues")
    main, side, reader = (cl.CommandQueue(device.context, properties=properties) for _ in range(3))
    x, y = (cl.array.to_device(main, X) for _ in range(2))
    if known_by == "event":
        x.add_event(fill_later(cl, side, x, 3, gate))
    else:
        x = x.with_queue(side if known_by == "queue" else main)
        fill_later(cl, x.queue, x, 3, gate)
    result, source = device.unwrap(y), device.unwrap(x)
    with device.ordered([result, source]):
        scale(source, result, 2)
        scale(result, result, 5)
    seen, done = y.get_async(reader)
    release(gate)
    done.wait()
    assert seen.tolist() == [30] * 8


def test_our_own_buffer_is_waited_for_when_it_changes_queue(cl, device, scale, gate):
    x, y = cl.array.to_device(cl.CommandQueue(device.context), X), upload(device, X)
    fill_later(cl, x.queue, x, 3, gate)
    source = device.unwrap(x)
    with device.ordered([source, y]):
        scale(source, y, 2)
    with device.ordered([y]):
        scale(y, y, 5)
    seen, done = device.wrap(y).get_async(cl.CommandQueue(device.context))
    release(gate)
    done.wait()
    assert seen.tolist() == [30] * 8


def test_the_users_work_on_a_wrapped_array_is_waited_for(cl, device, scale, gate):
    view = upload(device, X)
    array = device.wrap(view)
    array.add_event(fill_later(cl, cl.CommandQueue(device.context), array, 3, gate))
    with device.ordered([view]):
        scale(view, view, 2)
    release(gate)
    assert download(view).tolist() == [6] * 8


def test_synchronize_waits_for_our_work_on_the_users_queues(cl, device, scale):
    x = cl.array.zeros(cl.CommandQueue(device.context), 1 << 16, np.float32)
    view = device.unwrap(x)
    with device.ordered([view]):
        scale(view, view, 2)
    device.synchronize()
    assert x.events[-1].command_execution_status == cl.command_execution_status.COMPLETE


def test_synchronize_outlives_a_queue_that_the_user_has_dropped(cl, device, scale):
    x = cl.array.to_device(cl.CommandQueue(device.context), X)
    view = device.unwrap(x)
    with device.ordered([view]):
        scale(view, view, 2)
    kept = x.with_queue(None)
    del x, view
    gc.collect()
    device.synchronize()
    assert kept.get(cl.CommandQueue(device.context)).tolist() == (2 * X).tolist()


def test_started_copies_do_not_block_and_keep_their_order_with_launches(cl, device, scale, gate):
    view = View(device, device.allocate(X.nbytes), X.shape, X.dtype, (1,))
    cl.enqueue_barrier(device._queue.handle, wait_for=[gate])
    with device.ordered([view]):
        staged = device.staging(X.nbytes + 8)
        numbers = staged.view(np.float32)
        numbers[:] = *X, 0, 0
        device.start_copy_in(view.buffer, staged[: X.nbytes])  # Its function is dropped.
        scale(view, view, 3)
        wait = device.start_copy_out(staged[X.nbytes :], view.buffer, offset=8)
    assert not numbers[-2:].any()
    release(gate)
    wait()
    wait()
    assert numbers[-2:].tolist() == [6, 9]


def test_staging_memory_lives_as_long_as_a_slice_or_a_copy_of_it(cl, device, gate):
    buffer, part = device.allocate(8), device.staging(1 << 20)[8:16]
    alive = weakref.ref(part.base)
    part[:] = 7
    cl.enqueue_barrier(device._queue.handle, wait_for=[gate])
    device.start_copy_in(buffer, part)
    del part
    assert alive() is not None
    release(gate)
    device.synchronize()
    device.copy_out(back := np.zeros(8, np.uint8), buffer)
    assert alive() is None and (back == 7).all()


def test_staging_memory_may_be_empty_but_not_larger_than_a_buffer(device):
    assert device.staging(0).size == 0
    with pytest.raises(MemoryError):
        device.staging(1 << 60)


def test_an_overlapping_upload_waits_for_no_launch_and_a_download_for_all(cl, device, scale, gate):
    x, y = (View(device, device.allocate(X.nbytes), X.shape, X.dtype, (1,)) for _ in range(2))
    up, down = device.staging(X.nbytes), device.staging(X.nbytes)
    up.view(np.float32)[:], down[:] = X, 0
    cl.enqueue_barrier(device._queue.handle, wait_for=[gate])
    with device.ordered([x, y]):
        device.overlap_copy_in(x.buffer, up)()
        scale(x, y, 3)
        wait = device.overlap_copy_out(down, y.buffer)
    assert not down.any()
    release(gate)
    wait()
    assert down.view(np.float32).tolist() == (3 * X).tolist()


@pytest.mark.parametrize("is_upload", [True, False])
def test_launches_wait_for_an_overlapping_upload_and_not_for_a_download(cl, device, scale, gate, is_upload):
    x, y = (View(device, device.allocate(X.nbytes), X.shape, X.dtype, (1,)) for _ in range(2))
    (staged := device.staging(X.nbytes)).view(np.float32)[:] = X
    with device.ordered([x, y]):
        device.overlap_copy_in(x.buffer, staged)()
        device.overlap_copy_out(staged, x.buffer)()
        cl.enqueue_barrier(device._copy_queues[is_upload].handle, wait_for=[gate])
        device.overlap_copy_in(x.buffer, staged) if is_upload else device.overlap_copy_out(staged, x.buffer)
        scale(x, y, 3)
        launched = cl.enqueue_marker(device._queue.handle)
        device._queue.handle.flush()
    time.sleep(0.1) if is_upload else launched.wait()
    assert (launched.command_execution_status == cl.command_execution_status.COMPLETE) != is_upload
    release(gate)
    device.synchronize()
