"""Where a call runs, and what happens when it cannot run there."""

import warnings

import numpy as np
import pytest

import genericfunc
import targets
import topi
from genericfunc import Target
from schedules import te
from targets.backend import ask, get_device

pytestmark = pytest.mark.opencl


@pytest.fixture
def queue():
    """A queue of the caller's own, in our context."""
    import pyopencl as cl

    return cl.CommandQueue(ask(get_device, Target("opencl")).context)


@pytest.fixture
def put(queue):
    import pyopencl.array

    return lambda array, on=queue: pyopencl.array.to_device(on, array)


def traced(operator, *args, **kwargs):
    with genericfunc.trace() as calls:
        result = operator(*args, **kwargs)
    (call,) = (each for each in calls if each.name == operator.name)
    return result, call


def route(call):
    return call.target.kind.name, [(each.source, each.destination) for each in call.copies]


THERE_AND_BACK = [("cpu", "opencl:0"), ("opencl:0", "cpu")]


def test_host_arrays_run_on_the_target_in_scope_else_the_default_else_the_cpu(double, x):
    def seen():
        result, call = traced(double, x)
        assert type(result) is np.ndarray and np.array_equal(result, 2 * x)
        return route(call)

    assert seen() == ("cpu", [])
    with Target("opencl"):
        assert seen() == seen() == ("opencl", THERE_AND_BACK)
    Target.set_default("opencl")
    try:
        assert seen() == ("opencl", THERE_AND_BACK)
        with Target("reference"):
            assert seen() == ("reference", [])
    finally:
        Target.set_default(None)
    assert seen() == ("cpu", [])


def test_device_arrays_run_where_they_are_whatever_the_default(double, x, put):
    Target.set_default("cpu")
    try:
        for lay in (lambda a: a, lambda a: a.T, lambda a: a[1:, ::-2]):
            result, call = traced(double, lay(put(x)))
            assert type(result) is type(put(x)) and np.array_equal(result.get(), 2 * lay(x))
            assert route(call) == ("opencl", [])
    finally:
        Target.set_default(None)


def test_a_target_in_scope_must_run_on_the_arrays_device(double, x, put):
    with Target("opencl -device=mine") as mine:
        assert traced(double, put(x))[1].target == mine
    with (
        Target("cpu"),
        pytest.raises(targets.DeviceError, match=r"'x' is on opencl:0, where the target 'cpu'"),
    ):
        double(put(x))


@pytest.mark.parametrize("spec", ["cpu", "opencl"])
def test_arrays_on_different_devices_are_an_error_that_names_each(add, x, put, spec):
    with Target(spec), pytest.raises(targets.DeviceError, match="'a' on cpu, 'b' on opencl:0"):
        add(x, put(x))
    with pytest.raises(targets.DeviceError, match="'b' on opencl:0, 'out' on cpu"):
        add(put(x), put(x), out=x)


def test_the_call_enters_its_target(x, put):
    seen = []
    noting = topi.operator(lambda a: seen.append(Target.current().kind.name) or a)
    noting(x), noting(put(x))
    assert seen == ["cpu", "opencl"]


def test_work_waits_on_the_callers_queue_and_results_belong_to_it(double, x, put, queue):
    import pyopencl as cl

    array, gate = put(np.zeros_like(x)), cl.UserEvent(queue.context)
    double(array), queue.finish()
    filled = cl.enqueue_copy(queue, array.data, x, wait_for=[gate], is_blocking=False)
    try:
        results = [double(array), topi.permute_dims(array, (1, 0))]
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
        filled.wait()
    assert [each.queue for each in results] == [queue, queue]
    assert np.array_equal(results[0].get(), 2 * x) and np.array_equal(results[1].get(), x.T)


def test_a_context_of_the_callers_own_is_a_device_of_its_own(add, x, put, queue):
    import pyopencl as cl

    context = cl.Context([queue.device])  # On Intel's driver a queue does not keep it.
    own = cl.CommandQueue(context)
    result = add(put(x, own), put(x, own))
    assert result.context == own.context and np.array_equal(result.get(), 2 * x)
    with pytest.raises(targets.DeviceError, match=r"'a' on opencl:0, 'b' on opencl:0 \(context"):
        add(put(x), put(x, own))


def test_a_call_with_no_arrays_puts_its_result_on_device(x):
    ramp = topi.operator(lambda n: te.compute((n,), lambda i: i))
    placed = ramp(3, device="opencl")
    assert (
        type(ramp(3)) is np.ndarray
        and placed.device.name == "opencl:0"
        and placed.numpy().tolist() == [0, 1, 2]
    )
    assert topi.zeros_like(placed, device=placed.device).device is placed.device
    with pytest.raises(TypeError, match="runs where its arrays are"):
        topi.zeros_like(x, device="opencl")


def test_a_view_moves_no_data_and_a_copy_moves_no_gaps(x):
    with Target("opencl"):
        view, call = traced(topi.permute_dims, x[:, ::2], (1, 0))
        assert np.shares_memory(view, x) and not call.copies
        flat, call = traced(topi.reshape, x[::2, :3], (6,))
        assert np.array_equal(flat, x[::2, :3].ravel()) and [each.nbytes for each in call.copies] == [24, 24]


def refuse(*args):
    raise targets.UnsupportedError("No doubling here.")


@pytest.fixture(params=["implementation", "kernel", "schedule", "compiler"])
def stranded(request, double, monkeypatch):
    """An operator that OpenCL cannot run, for a reason that shows at one stage or another."""
    from targets.opencl.compiler import OpenCLCompiler

    if request.param == "compiler":
        monkeypatch.setattr(OpenCLCompiler, "generate", lambda self, program: "never compiled")
        monkeypatch.setattr(OpenCLCompiler, "compile", refuse)
    else:
        method = "register" if request.param == "implementation" else f"register_{request.param}"
        getattr(double, method)("opencl", refuse)
    return double


def test_fallback_warns_once_by_default_and_obeys_the_policy_on_every_call(stranded, x):
    with Target("opencl"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert np.array_equal(stranded(x), 2 * x) and np.array_equal(stranded(x), 2 * x)
        assert [(each.category, each.filename) for each in caught] == [(topi.FallbackWarning, __file__)]
        assert "No doubling here." in str(caught[0].message) and "'opencl'" in str(caught[0].message)
        with topi.fallback("warn"):
            stranded(x), stranded(x)
        with topi.fallback("allow"):
            assert traced(stranded, x)[1].fallback == "No doubling here."
        assert len(caught) == 3
        out = np.zeros_like(x)
        with topi.fallback("raise"), pytest.raises(targets.UnsupportedError, match="No doubling here"):
            stranded(x, out=out)
        assert not out.any()


def test_device_arrays_fall_back_to_the_host_and_return(stranded, x, put, queue):
    with topi.fallback("allow"):
        result, call = traced(stranded, put(x).T)
        assert result.queue == queue and np.array_equal(result.get(), 2 * x.T)
        assert route(call) == ("opencl", THERE_AND_BACK[::-1])
        stranded(array := put(x), out=array)
        assert np.array_equal(array.get(), 2 * x)


def test_what_the_cpu_cannot_run_either_is_an_error(double, x):
    double.register(["cpu", "opencl"], refuse)
    with Target("opencl"), pytest.raises(targets.UnsupportedError, match="No doubling"):
        double(x)


def test_a_target_that_cannot_start_never_falls_back(double, x):
    with Target("opencl -index=99"), topi.fallback("allow"), pytest.raises(genericfunc.UnavailableError):
        double(x)


def test_an_unknown_policy_is_refused():
    with pytest.raises(ValueError, match="allow"), topi.fallback("alow"):
        pass
