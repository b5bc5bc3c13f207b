"""The example of a whole back end, installed, and used by programs that never import it."""

import functools
import textwrap

import pytest

PRELUDE = """
import os, sys, warnings
import numpy as np
import genericfunc, targets, topi
from genericfunc import Target
from schedules import te

warnings.simplefilter("error")
x = np.random.default_rng(0).standard_normal((5, 7)).astype("float32")

def raised(kind, function, *args):
    try:
        function(*args)
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind}")
"""


@pytest.fixture
def run(python, installed):
    script = functools.partial(python, PYTHONPATH=installed("remote_backend"))
    return lambda source: script(PRELUDE + textwrap.dedent(source))


def test_built_in_operators_run_there_and_agree_with_the_reference(run):
    run("""
        large = np.random.default_rng(1).standard_normal((300, 334)).astype("float32")
        whole, images = (x * 4).astype("int32"), large[:24, :8].reshape(2, 3, 4, 8)
        cases = [
            lambda: topi.add(large, large[0]),
            lambda: topi.multiply(large.T[::-1], 2.5),
            lambda: topi.sum(large, axis=1),
            lambda: topi.softmax(large),
            lambda: topi.matmul(large[:40], large.T),
            lambda: topi.matmul(x[:, :0], x[:0]),
            lambda: topi.exp(x[0, 0, ...]),
            lambda: topi.var(x),
            lambda: topi.argmax(x, axis=1),
            lambda: topi.any(whole > 3, axis=0),
            lambda: topi.maximum(np.float32([np.nan, 3, -np.inf]), np.float32([2, np.nan, 1])),
            lambda: topi.floor_divide(whole, whole[::-1]),
            lambda: topi.add(np.uint64([1, 2**63]), 2**63 + 1),
            lambda: topi.cumulative_sum(x, axis=0),
            lambda: topi.take(x, np.array([4, -1, 0]), axis=0),
            lambda: topi.pad(x, ((1, 2), (2, 1))),
            lambda: topi.concat([x, x]),
            lambda: topi.layer_norm(x, (7,)),
            lambda: topi.conv2d(images, images[:, :, :3, :3], padding=1),
            lambda: topi.adaptive_avg_pool2d(images, (3, 3)),
            *[lambda n=n: topi.multiply(x[:n], 1 / n) for n in (1, 2, 3)],
        ]
        for number, case in enumerate(cases):
            with Target("reference"):
                expected = case()
            with Target("remote"), topi.fallback("raise"):
                result = case()
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(result, expected, 1e-5, 1e-4, err_msg=str(number), strict=True)
            else:
                np.testing.assert_array_equal(result, expected, str(number), strict=True)
    """)


def test_a_users_own_names_loops_and_mistakes_are_handled(run):
    run("""
        @topi.operator
        def ragged_sums(values, starts):
            def row(i):
                k = te.reduce_axis((starts[i], starts[i + 1]), "for")
                return te.sum(values[k], axis=k)

            return te.compute((starts.shape[0] - 1,), row, name="1 größe')")

        with Target("remote"), topi.fallback("raise"):
            assert ragged_sums(np.arange(9), np.array([0, 2, 2, 9])).tolist() == [1, 0, 35]
            assert "outside" in raised(IndexError, ragged_sums, np.arange(9), np.array([0, 2, 2, 10]))

        a = te.placeholder((7,))
        b = te.compute((7,), lambda i: a[i] + 1)
        s = te.create_schedule(b.op)
        outer, inner = s[b].split(b.op.axis[0], 3)
        s[b].vectorize(inner)
        targets.build(s, [a, b], "remote")(x[0], result := np.empty(7, "float32"))
        assert np.array_equal(result, x[0] + 1)
        s[b].bind(outer, te.thread_axis("blockIdx.x"))
        assert "For statement" in raised(targets.UnsupportedError, targets.build, s, [a, b], "remote")
    """)


def test_arrays_stay_on_the_device(run):
    run("""
        there = topi.asarray(x, "remote")
        with genericfunc.trace() as calls:
            result = topi.relu(there @ there.T)[::-2] + 1
        assert result.device.name == "remote:0" and result.device.process.pid != os.getpid()
        operators = [call for call in calls if call.name.startswith("topi.")]
        assert operators and not any(call.copies or call.fallback for call in operators)
        assert np.allclose(result.numpy(), np.maximum(x @ x.T, 0)[::-2] + 1, atol=1e-5)

        there[1:, ::2] = 0
        x[1:, ::2] = 0
        assert np.array_equal(there.numpy(), x)
        for dtype in ("float16", "float64"):  # It holds and copies what it cannot compute with.
            assert np.array_equal(topi.asarray(x.astype(dtype), "remote")[:, ::2].numpy(), x.astype(dtype)[:, ::2])
        assert "remote:1" in raised(targets.DeviceError, topi.add, there, topi.asarray(x, "remote -index=1"))
    """)


def test_what_it_lacks_falls_back_and_the_trace_says_why(run):
    run("""
        for operator, given, reason in [(topi.exp, x.astype("float64"), "float64"), (topi.sin, x, "sin")]:
            there = topi.asarray(given, "remote")
            with topi.fallback("allow"), genericfunc.trace() as calls:
                result = operator(there)
            assert calls[-1].fallback == f"The worker has no {reason}." and calls[-1].copies
            assert result.device is there.device and np.array_equal(result.numpy(), operator(given))
            assert reason in raised(topi.FallbackWarning, operator, there)
            with topi.fallback("raise"):
                assert reason in raised(targets.UnsupportedError, operator, there)
    """)


def test_it_is_loaded_only_when_needed_and_is_found_available(run):
    run("""
        Target("cpu")
        assert "remote_backend" not in sys.modules
        warnings.simplefilter("default")  # Other targets' drivers are probed too.
        assert Target("remote") in targets.available()
    """)


def test_threads_share_one_worker(run):
    run("""
        from concurrent.futures import ThreadPoolExecutor

        def work(number):
            there = topi.asarray(x, "remote")
            for _ in range(10):
                there = there + np.float32(number)
            return there

        x = x.round()
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(work, range(8)))
        assert len({each.device for each in results}) == 1
        assert all(np.array_equal(each.numpy(), x + 10 * number) for number, each in enumerate(results))
    """)


def test_a_fork_a_lack_of_memory_and_a_dead_worker_are_clear_errors(run):
    run("""
        there = topi.asarray(x, "remote")
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside the threads of NumPy's BLAS.
        if not (child := os.fork()):
            sys.exit("spawn" not in raised(targets.DeviceError, there.numpy))
        assert os.waitpid(child, 0)[1] == 0
        assert "remote:0" in raised(targets.OutOfMemoryError, lambda: topi.zeros(2**58, device="remote", dtype="int8"))
        assert np.array_equal(there.numpy(), x)

        there.device.process.kill()
        for use in (there.numpy, lambda: there + 1):
            assert "The worker of remote:0 has ended with status -9" in raised(targets.DeviceError, use)
        assert np.array_equal(topi.negative(x), -x)
    """)


def test_the_worker_ends_with_a_parent_that_does_not_clean_up(run):
    # The worker inherits the stream of errors, so this returns only when both processes have ended.
    assert run("print(topi.asarray(x, 'remote').device.name, flush=True); os._exit(0)") == ["remote:0"]


def test_it_is_a_delegate_as_it_stands(run):
    run("""
        weight = x.T @ x

        def model(x):
            y = topi.relu(x @ weight + 1)
            return topi.softmax(topi.sort(y)[:, ::2] / 9) * topi.max(y)

        graph = topi.capture(model, te.placeholder((te.var("n"), 7)))
        pin = {"matmul": "remote", "sort": "cpu", "softmax": "remote"}
        module = topi.compile(graph, "cpu", delegates=["remote"], pin=pin)
        report = module.report({"n": 5})
        assert [each.target for each in report.partitions] == ["remote", "cpu", "remote"], report
        assert len(report.transfers) == 4, report
        for given in (x, x[:2], x):
            with Target("reference"):
                expected = model(given)
            np.testing.assert_allclose(module(given), expected, 1e-4, 1e-5, strict=True)
    """)
