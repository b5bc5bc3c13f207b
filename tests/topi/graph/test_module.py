import json
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import topi
from genericfunc import ArgumentError, InvalidValueError, Target, hitpath
from schedules import te
from topi.graph import first_difference
from topi.graph.transforms import passes
from topi.graph.transforms.fuse import fuse


def unfused(function, *inputs, target="cpu"):
    with passes.scoped(target, lambda: [each for each in passes.fdefault() if each is not fuse]):
        return topi.compile(topi.capture(function, *inputs), target)


def sums(x):
    for _ in range(4):
        x = topi.cumulative_sum(x, axis=1) % 7
    return x


def test_a_wrong_name_shape_or_dtype_is_refused_before_anything_runs(double, x):
    ran = []
    double.register_kernel("cpu", lambda x: ran.append(x) or x)
    n = te.var("n")
    module = topi.compile(
        topi.capture(lambda left, right: double(left) + right, *[te.placeholder((n, 4))] * 2)
    )
    for args, kwargs, kind, words in [
        ((x,), {"rigth": x}, ArgumentError, "no input 'rigth'.*right"),
        ((x,), {"left": x}, ArgumentError, "twice"),
        ((x,), {}, ArgumentError, "lacks 'right'"),
        ((x, x, x), {}, ArgumentError, "takes 2 inputs"),
        ((x, 1.0), {}, ArgumentError, "'right' must be an array"),
        ((x, x.astype("float64")), {}, ArgumentError, "'right'.*float32, not float64"),
        ((x, x[0]), {}, topi.ShapeError, r"float32\[n, 4\].*\(4,\)"),
        ((x, x[:2]), {}, topi.ShapeError, "where n = 3"),
        ((x.T, x), {}, topi.ShapeError, "'left'"),
    ]:
        with pytest.raises(kind, match=words):
            module(*args, **kwargs)
    assert not ran and module.input_names == ("left", "right")


def test_inputs_go_by_name_in_any_order_and_warm_calls_are_checked_too(x):
    module = topi.compile(topi.capture(lambda a, b, c: a - b * c, x, x, x))
    for _ in range(2):
        for result in (module(c=x, a=x + 1, b=x + 2), module(x + 1, c=x, b=x + 2), module(x + 1, x + 2, x)):
            assert np.array_equal(result, x + 1 - (x + 2) * x)
        with pytest.raises(topi.ShapeError):
            module(x, x, x[:2])


@pytest.mark.skipif(not hitpath.COMPILED, reason="The C extensions are off.")
def test_a_warm_run_on_the_cpu_is_one_native_call():
    x = np.arange(12).reshape(3, 4)
    module, called = topi.compile(topi.capture(sums, x)), []
    module(x), module(x)
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        module(x)
    finally:
        sys.setprofile(None)
    assert len(module.report().kernels) >= 8 and called in ([], ["__call__"])


def test_modules_and_jit_work_with_the_c_extensions_off(python):
    source = """
        import numpy as np, topi
        x = np.arange(6.0).reshape(2, 3)
        model = lambda x: topi.cumulative_sum(x + 1, axis=1)[:, 1:] * 2
        for function in [topi.jit(model), topi.compile(topi.capture(model, x))] * 2:
            print(function(x).tolist())
    """
    assert python(source, GENERICFUNC_PURE_PYTHON="1") == ["[[6.0, 12.0], [18.0, 30.0]]"] * 4


def test_elementwise_steps_write_over_what_dies_and_views_copy_nothing(normal, agrees):
    def model(x):
        y = topi.reshape(topi.tanh(topi.tanh(x)), (-1,))
        return topi.tanh(topi.tanh(y)[16:][::-1])

    x = normal(32, 32)
    agrees(module := unfused(model, x), model, x)
    report = module.report()
    assert len(report.kernels) == 4 and report.arena_bytes == report.live_bytes == x.nbytes


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y + y.T,
        lambda y: y.T * 2,
        lambda y: y[::-1] * 2,
        lambda y: y + y[0],
        lambda y: y * 2 + y[1:2],
    ],
)
def test_nothing_is_written_over_that_is_still_to_be_read(use, normal, agrees):
    model, x = lambda x: -use(-x), normal(16, 16)
    agrees(unfused(model, x), model, x)


def test_a_warm_run_allocates_only_its_outputs():
    x = np.ones((256, 256), "int64")
    module = topi.compile(topi.capture(lambda x: topi.sum(sums(x), axis=1), x))
    module(x), module(x)
    tracemalloc.start()
    try:
        module(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert x.nbytes <= module.report().arena_bytes <= 2 * x.nbytes and peak < x.nbytes / 8


def test_every_result_is_the_callers_own(x, target):
    constant = np.ones(4, "float32")

    def model(x):
        y = x + 1
        return x, constant, y, y, y.T, y[1], topi.reshape(y, (-1,)), topi.reshape(x, (-1,))

    module, expected = topi.compile(topi.capture(model, x)), [np.array(each) for each in model(x)]
    for _ in range(2):
        results = module(x)
        module(x + 5)
        assert all(map(np.array_equal, results, expected))
        for at, each in enumerate(results):
            assert not any(np.shares_memory(each, other) for other in (x, constant, *results[:at]))
            each[...] = -1


def test_threads_do_not_share_scratch_memory(target):
    module = topi.compile(topi.capture(sums, te.placeholder((te.var("n"), 40), "int64")))

    def work(number):
        x = expected = np.random.default_rng(number).integers(0, 99, (300 + number % 3, 40))
        for _ in range(4):
            expected = expected.cumsum(1) % 7
        return all(np.array_equal(module(x), expected) for _ in range(8))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_report_is_for_the_sizes_that_are_asked_for():
    module = unfused(lambda x: -topi.exp(x), te.placeholder((te.var("n"), 16)))
    assert module.report({"n": 100}).arena_bytes == 6400
    assert all(each in str(module.report()) for each in ("kernels (2)", "partitions (1)", "arena: 64 bytes"))
    assert "exp" in module.report().kernels[0].source and "float32[n, 16]" in repr(module)
    for sizes in ({"m": 1}, {"n": -1}, {"n": 1.5}):
        with pytest.raises(InvalidValueError):
            module.report(sizes)


def test_a_report_needs_no_sizes_where_one_is_too_small_for_a_window():
    module = topi.compile(
        topi.capture(lambda x: topi.max_pool1d(x, 5, 1), te.placeholder((1, 2, te.var("n"))))
    )
    assert module.report().kernels == module.report({"n": 8}).kernels
    with pytest.raises(topi.ShapeError, match="would have the shape"):
        module.report({"n": 2})


def test_a_profile_names_each_node_in_a_table_and_a_trace(x, tmp_path):
    module = topi.compile(topi.capture(lambda x: topi.sort(topi.exp(x) + 1), x))
    profile = module.profile(x=x)
    assert [each.name for each in profile.steps] == ["exp + add", "sort"]
    assert "exp + add" in str(profile) and all(each.seconds > 0 for each in profile.steps)
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    first, second = (each for each in events if each["ph"] == "X")
    assert (first["name"], second["name"], second["ts"]) == ("exp + add", "sort", first["dur"])


@pytest.mark.parametrize("error", [1.0, np.nan, np.inf])
def test_the_first_node_at_which_two_targets_differ_is_found(double, x, error):
    graph = topi.capture(lambda x: topi.exp(double(x + 1) / 9), x)
    assert first_difference(graph, "reference", "cpu", x) is None
    double.register_kernel("cpu", lambda x: x * 2 + np.where(x == 7, error, 0))
    with Target("reference"):
        found = first_difference(graph, "reference", "cpu", x=x)
    assert (found.node.name, found.index, found.values[0]) == ("double", (1, 2), 14)
    assert "'double'" in str(found) and "'cpu'" in str(found)


def test_progress_is_told_of_each_node(x):
    told = []
    topi.compile(
        topi.capture(lambda x: topi.sort(-x), x), "reference", progress=lambda *each: told.append(each)
    )
    assert told == [(1, 2), (2, 2)]
