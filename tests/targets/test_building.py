"""`targets.build`, and what its kernels accept."""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import targets
from genericfunc import Error, Target
from schedules import ScheduleError, schedule_extern, schedule_injective, te
from targets.backend import ask, get_device
from targets.runtime import transfers


@functools.cache
def axpy(target):
    """``z = a * x + y``, for matrices of any size."""
    shape, a = (te.var("m"), te.var("n")), te.var("a", "float32")
    x, y = te.placeholder(shape, name="x"), te.placeholder(shape, name="y")
    z = te.compute(shape, lambda i, j: a * x[i, j] + y[i, j], name="z")
    with target:
        return targets.build(schedule_injective(z), [a, x, y, z], name="axpy")


def numbers(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def own(array, target):
    """A copy that is an array of the target's own library."""
    device = ask(get_device, target)
    return device.wrap(transfers.moved(transfers.host_view(array), device))


def fetched(array):
    return array if isinstance(array, np.ndarray) else array.get()


def unaligned(array):
    result = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def field(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = [
    np.asfortranarray,
    lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    lambda a: np.repeat(a, 3, axis=1)[:, ::3],
    lambda a: np.append(a[0, 0], a)[1:].reshape(a.shape),
    lambda a: a.astype(">f4"),
    lambda a: np.asfortranarray(a.astype(">f4")),
    unaligned,
    field,
]


def test_one_kernel_serves_every_size_and_scalar(target):
    kernel = axpy(target)
    before = targets.stats().compiles
    for a, shape in [
        (2, (3, 5)),
        (0.5, (3, 5)),
        (np.float64(-1), (1, 1)),
        (3, (70, 1031)),
        (1, (0, 4)),
        (1, (4, 0)),
    ]:
        x, z = numbers(*shape), np.full(shape, np.nan, "float32")
        kernel(a, x, x + 1, z)
        np.testing.assert_array_equal(z, a * x + x + 1)
    assert targets.stats().compiles == before


def test_inputs_and_outputs_may_lie_in_any_way(target):
    x = numbers(5, 19)
    for layout in LAYOUTS:
        z = layout(np.zeros_like(x))
        axpy(target)(2, layout(x), np.broadcast_to(x[0], x.shape), z)
        np.testing.assert_array_equal(z, 2 * x + x[0])


def test_what_lies_between_an_outputs_elements_is_left_alone(target):
    x, room = numbers(3, 4), np.full((5, 8), -1, "float32")
    axpy(target)(1, x, x, room[1:4, ::2])
    np.testing.assert_array_equal(room[1:4, ::2], 2 * x)
    assert (room == -1).sum() == room.size - x.size


def test_an_output_may_overlap_the_inputs(target):
    x = numbers(40, 40)
    for make in (np.copy, lambda array: own(array, target)):
        z = make(x)
        axpy(target)(2, z, z.T, z)
        np.testing.assert_array_equal(fetched(z), 2 * x + x.T)
        z = make(x)
        axpy(target)(2, z[:-1], z[:-1], z[1:])
        np.testing.assert_array_equal(fetched(z)[1:], 3 * x[:-1])


def test_the_targets_own_arrays_may_be_offset_strided_and_mixed_with_numpys(target):
    x = numbers(6, 10)
    z = own(np.zeros_like(x), target)
    axpy(target)(2, own(x, target)[3:, ::-2], x[:3, :5], z[1:4, 5:])
    expected = np.zeros_like(x)
    expected[1:4, 5:] = 2 * x[3:, ::-2] + x[:3, :5]
    np.testing.assert_array_equal(fetched(z), expected)


def test_a_kernel_may_be_called_from_many_threads(target):
    def is_right(n):
        x, z = numbers(3, n), np.empty((3, n), "float32")
        kernel(n, x, x, z)
        return (z == (n + 1) * x).all()

    kernel = axpy(target)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(300)))


def test_declared_strides_never_change_the_result(target):
    m, n, step = te.var("m"), te.var("n"), te.var("step")
    x = te.placeholder((m, n), name="x", strides=(step, 1))
    y = te.compute((m, n), lambda i, j: x[i, j] + 1)
    kernel = targets.build(schedule_injective(y), [x, y])
    data = numbers(5, 19)
    repeated = [np.broadcast_to(each, data.shape) for each in (data[0], data[:, :1])]
    for given in (*(layout(data) for layout in LAYOUTS), np.tile(data, 2)[::-1, :19], *repeated):
        kernel(given, out := np.zeros_like(data))
        np.testing.assert_array_equal(out, given + 1)


def test_a_row_major_array_is_copied_for_a_kernel_that_wants_columns():
    x = te.placeholder((3, 4), strides=(1, te.var("step")))
    y = te.compute((3, 4), lambda i, j: x[i, j])
    targets.build(te.create_schedule(y), [x, y], "cpu")(numbers(3, 4), out := np.zeros((3, 4), "float32"))
    np.testing.assert_array_equal(out, numbers(3, 4))


def test_an_array_that_cannot_be_given_the_declared_strides_is_refused():
    x = te.placeholder((3, 4), name="x", strides=(0, 1))
    y = te.compute((3, 4), lambda i, j: x[i, j])
    kernel, out = targets.build(te.create_schedule(y), [x, y], "cpu"), numbers(3, 4)
    kernel(np.broadcast_to(numbers(4), (3, 4)), out)
    assert out.tolist() == [[0, 1, 2, 3]] * 3
    with pytest.raises(ValueError, match=r"'x' must have the strides \(0, 1\).*not \(4, 1\)"):
        kernel(numbers(3, 4), out)


def test_scalars_of_each_kind_reach_a_kernel_of_no_axes(target):
    given = {
        "bool": True,
        "int8": -128,
        "int64": -(2**63),
        "uint64": 2**64 - 1,
        "float16": 0.1,
        "float64": 0.1,
    }
    scalars, x = [te.var(dtype, dtype) for dtype in given], te.placeholder((), "int8")
    outputs = te.compute((), lambda: [each * x() for each in scalars[:2]] + scalars[2:])
    results = [np.zeros((), str(each.dtype)) for each in outputs]
    kernel = targets.build(schedule_injective(outputs), [x, *scalars, *outputs])
    for one in (np.ones((), "int8"), np.int8(1)):
        kernel(one, *given.values(), *results)
        assert [each.item() for each in results] == [np.array(v, t).item() for t, v in given.items()]
    with pytest.raises(TypeError, match="'int8' must be an integer, not float"):
        kernel(one, *(given | {"int8": 1.5}).values(), *results)
    with pytest.raises(ValueError, match="'int8' is 128, outside -128 to 127"):
        kernel(one, *(given | {"int8": 128}).values(), *results)


def test_a_reduction_over_nothing_writes_every_element(target):
    x, k = te.placeholder((3, 0)), te.reduce_axis((0, 0))
    y = te.compute((3,), lambda i: te.sum(x[i, k], axis=k))
    targets.build(schedule_injective(y), [x, y])(numbers(3, 0), out := numbers(3))
    assert out.tolist() == [0, 0, 0]


def test_an_extern_gets_the_targets_own_arrays_and_runs_in_its_scope(target):
    def twice(ins, outs):
        seen.append((isinstance(ins[0], type(own(out, target))), Target.current()))
        outs[0][:] = outs[1][:] = ins[0]

    seen, out = [], np.empty(9, "float32")
    x = te.placeholder((te.var("n"),))
    a, b = te.extern([x.shape] * 2, [te.compute(x.shape, lambda i: x[i] + 1)], twice)
    y = te.compute(x.shape, lambda i: a[i] * b[i])
    targets.build(schedule_extern(y), [x, y])(numbers(18)[::2], out)
    assert seen == [(True, target)]
    np.testing.assert_array_equal(out, (numbers(18)[::2] + 1) ** 2)


X = numbers(2, 3)
WRONG_CALLS = [
    ((X, X, X), TypeError, r"axpy takes 4 arguments \(a, x, y, z\), not 3"),
    ((1, X, X.astype("float64"), X), TypeError, "'y' must be float32, not float64"),
    ((1, X, X.astype("complex64"), X), TypeError, "complex64"),
    ((1, X.tolist(), X, X), TypeError, "'x' must be an array, not list"),
    ((1, np.ma.masked_less(X, 1), X, X), TypeError, "mask"),
    (("1", X, X, X), TypeError, "'a' must be a number, not str"),
    ((10**400, X, X, X), OverflowError, "too large"),
    ((1, X, X[0], X), ValueError, r"'y' must have the shape \(m, n\), not \(3,\)"),
    ((1, X, X, X.T), ValueError, r"'z' must have the shape \(m, n\), here \(2, 3\), not \(3, 2\)"),
    ((1, X, X, np.broadcast_to(X, X.shape)), ValueError, "'z', an output, is read-only"),
]


@pytest.mark.parametrize(("arguments", "built_in", "message"), WRONG_CALLS)
def test_a_wrong_argument_is_refused_before_the_launch(arguments, built_in, message):
    with pytest.raises(built_in, match=message) as caught:
        axpy(Target("cpu"))(*arguments)
    assert isinstance(caught.value, Error)
    np.testing.assert_array_equal(X, numbers(2, 3))


@pytest.mark.opencl
def test_an_array_on_another_device_is_refused():
    with pytest.raises(targets.DeviceError, match=r"'y' is on opencl.*the target 'cpu.*' does not run"):
        axpy(Target("cpu"))(1, X, own(X, Target("opencl")), X.copy())


def test_sizes_are_solved_for_or_asked_for():
    n = te.var("n")
    x = te.placeholder((2 * n + 1,), name="x")
    y = te.compute((n,), lambda i: x[2 * i + 1], name="y")
    kernel = targets.build(te.create_schedule(y), [x, y])
    kernel(numbers(7), out := numbers(3))
    assert out.tolist() == [1, 3, 5]
    with pytest.raises(ValueError, match="'x' must have the shape"):
        kernel(numbers(8), out)
    z = te.compute((n,), lambda i: x[i] * te.var("scale", "float32"))
    for kind in ("cpu", "reference"):
        with pytest.raises(ScheduleError, match=r"'scale' cannot be found.*List it"):
            targets.build(te.create_schedule(z), [x, z], kind)


def doubling(shape, *tags):
    x = te.placeholder(shape, name="x")
    y = te.compute(shape, lambda i, j: x[i, j] * 2, name="y")
    s = te.create_schedule(y)
    for axis, tag in zip(y.op.axis, tags, strict=False):
        s[y].parallel(axis) if tag == "parallel" else s[y].bind(axis, te.thread_axis(tag))
    return s, [x, y]


GPUS = [pytest.param("opencl", marks=pytest.mark.opencl), pytest.param("cuda", marks=pytest.mark.nvrtc)]
DEVICES = [GPUS[0], pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("kind", GPUS)
@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ((), "No loop of 'y' is bound"),
        (("threadIdx.y", "threadIdx.x"), "'y' binds 4 x 128 x 1 threads.*allows 256"),
        (("threadIdx.z",), "64 along z"),
        (("parallel", "threadIdx.x"), "for CPUs. Use bind"),
    ],
)
def test_a_schedule_that_a_gpu_cannot_run_is_refused_at_build(kind, tags, message):
    with pytest.raises(ScheduleError, match=message):
        targets.build(*doubling((128, 4), *tags), f"{kind} -max_num_threads=256")


def test_a_cpu_refuses_bound_loops():
    with pytest.raises(ScheduleError, match=r"binds blockIdx\.x.*Use parallel"):
        targets.build(*doubling((4, 4), "blockIdx.x"), "cpu")


@pytest.mark.parametrize("kind", DEVICES)
def test_a_grid_may_be_of_any_length_but_a_block_is_checked_for_each_call(kind):
    schedule = doubling((te.var("m"), te.var("n")), "blockIdx.y", "threadIdx.x")
    kernel = targets.build(*schedule, f"{kind} -max_num_threads=64")
    x = numbers(70_000, 2)
    kernel(x, out := np.zeros_like(x))
    np.testing.assert_array_equal(out, 2 * x)
    with pytest.raises(ScheduleError, match="65 x 1 x 1 threads"):
        kernel(numbers(1, 65), numbers(1, 65))


@pytest.mark.nvrtc
def test_cuda_compiles_with_no_device_and_then_says_why_it_cannot_run(python):
    script = """
        import numpy as np, genericfunc, schedules, targets
        x = schedules.te.placeholder((8,))
        y = schedules.te.compute((8,), lambda i: x[i] + 1)
        with genericfunc.Target("cuda -arch=sm_80"):
            kernel = targets.build(schedules.schedule_injective(y), [x, y])
        print("__global__" in kernel.source)
        try:
            kernel(np.zeros(8, "float32"), np.zeros(8, "float32"))
        except genericfunc.UnavailableError:
            print("unavailable")
    """
    assert python(script, CUDA_VISIBLE_DEVICES="") == ["True", "unavailable"]


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
def test_clang_builds_the_same_kernels(python):
    script = """
        import numpy as np, genericfunc, schedules, targets
        from schedules import te

        for dtype in ("int8", "float16", "float64"):
            x = te.placeholder((te.var("n"),), dtype)
            functions = [
                lambda i: te.maximum(x[i] // 3, x[te.maximum(i - 1, 0)]),
                lambda i: te.if_then_else(i > 0, x[i - 1] < x[i], False),
                lambda i: x[x[i].astype("int32")],
                lambda i: te.tanh(x[i] / 8),
            ]
            outputs = te.compute(x.shape, lambda i: [each(i) for each in functions])
            results = {}
            for kind in ("cpu", "reference"):
                with genericfunc.Target(kind):
                    kernel = targets.build(schedules.schedule_injective(outputs), [x, *outputs])
                results[kind] = [np.zeros(99, str(each.dtype)) for each in outputs]
                kernel((np.arange(99) * 7 % 99).astype(dtype), *results[kind])
            for found, expected in zip(*results.values()):
                np.testing.assert_array_max_ulp(found * 1.0, expected * 1.0, 4)
        print(targets.get_compiler.resolve("cpu")(genericfunc.Target("cpu")).identity)
    """
    assert "clang" in "".join(python(script, CC="clang"))
