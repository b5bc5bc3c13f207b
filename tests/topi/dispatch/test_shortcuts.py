"""A repeated call on a device library's own arrays skips the long way, and must not be told from it."""

import numpy as np
import pytest

import genericfunc
import targets
import topi
from schedules import te
from tests.conftest import GPUS
from topi.dispatch import prepared


@pytest.fixture(params=GPUS)
def put(request):
    if request.param == "cuda":
        return pytest.importorskip("cupy").asarray
    import pyopencl.array

    device = targets.get_device.resolve("opencl")(genericfunc.Target("opencl"))
    queue = pyopencl.CommandQueue(device.context)
    return lambda array: pyopencl.array.to_device(queue, array)


@pytest.fixture
def long_ways(monkeypatch):
    calls, run = [], prepared.PreparedCall.run
    monkeypatch.setattr(prepared.PreparedCall, "run", lambda *arguments: calls.append(1) or run(*arguments))
    return calls


def test_repeated_calls_are_right_and_take_the_shortcut(put, x, long_ways):
    @topi.operator
    def centred(a, scale, *, shift=0):
        k = te.reduce_axis((0, a.shape[0]))
        total = te.compute(a.shape[1:], lambda j: te.sum(a[k, j], k))
        return te.compute(a.shape, lambda i, j: a[i, j] * scale - total[j] + shift), total

    for _ in range(2):  # The first may load a plugin, which empties every cache.
        centred(put(x), 2.0, shift=1)
    long_ways.clear()
    results = [centred(put(x + step), 2.0, shift=1) for step in range(4)]
    assert not long_ways
    for step, (each, total) in enumerate(results):
        assert np.array_equal(total.get(), (x + step).sum(0))
        assert np.array_equal(each.get(), 2 * (x + step) - (x + step).sum(0) + 1)


def test_another_scalar_layout_or_offset_is_another_call(put, x, double):
    array = put(x)
    for _ in range(2):
        assert (
            np.signbit(double(array, by=-0.0).get()).all()
            and not np.signbit(double(array, by=0.0).get()).any()
        )
        assert np.array_equal(double(array.T).get(), 2 * x.T)
        for row in range(3):
            assert np.array_equal(double(array[row]).get(), 2 * x[row])


def test_a_late_override_and_a_trace_are_not_skipped(put, x, double):
    array = put(x)
    double(array), double(array)
    with genericfunc.trace() as calls:
        double(array), double(array)
    assert [call.name for call in calls].count(double.name) == 2
    double.register("gpu", lambda a, by=2: te.compute(a.shape, lambda *at: a[at] + 1))
    assert np.array_equal(double(array).get(), x + 1)


@pytest.mark.opencl
def test_it_waits_for_work_that_another_queue_has_pending(x, double):
    import pyopencl as cl
    import pyopencl.array

    context = targets.get_device.resolve("opencl")(genericfunc.Target("opencl")).context
    array, gate = pyopencl.array.to_device(cl.CommandQueue(context), np.zeros_like(x)), cl.UserEvent(context)
    double(array), double(array), targets.synchronize("opencl")
    other = cl.CommandQueue(context)
    array.add_event(cl.enqueue_copy(other, array.data, x, wait_for=[gate], is_blocking=False))
    other.flush()  # Another queue may wait for the event only after this.
    result = double(array)
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert np.array_equal(result.get(), 2 * x)
