import pickle
import threading

import numpy as np
import pytest

import targets
import topi
from genericfunc import ArgumentError, Target
from schedules import te

W = np.random.default_rng(1).standard_normal((8, 8), "float32") / 4


def cell(h, x):
    h = topi.tanh(h @ W + x)
    return h, {"state": h, "peak": topi.max(h)}


def recurrence(xs):
    return topi.scan(cell, topi.zeros(8, "float32"), xs)


def in_numpy(xs):
    h, states = np.zeros(8, "float32"), np.zeros((len(xs), 8), "float32")
    for at, x in enumerate(xs):
        states[at] = h = np.tanh(h @ W + x)
    return h, states


def collatz(n):
    def step(state):
        n, count = state
        return topi.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return topi.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def test_a_scan_is_a_python_loop(target, normal):
    xs = normal(5, 8)
    h, ys = topi.scan(cell, np.zeros(8, "float32"), xs)
    np.testing.assert_allclose(h, in_numpy(xs)[0], atol=1e-5)
    np.testing.assert_allclose(ys["state"], in_numpy(xs)[1], atol=1e-5)
    assert np.array_equal(ys["peak"], ys["state"].max(1))


def test_a_branch_inside_a_loop_follows_the_data(target):
    steps = topi.jit(collatz)
    assert [int(steps(np.array(n))) for n in (1, 6, 7)] == [0, 8, 16]


def test_one_module_serves_any_length_and_saves(normal, tmp_path):
    graph = topi.capture(recurrence, te.placeholder((te.var("n"), 8)))
    module = topi.compile(graph, "cpu")
    module.save(tmp_path / "loop.topi")
    compiles = targets.cache.stats().compiles
    for run in (module, topi.load(tmp_path / "loop.topi"), pickle.loads(pickle.dumps(module))):
        for length in (0, 1, 700):
            h, states, peaks = run(xs := normal(length, 8))
            np.testing.assert_allclose(states, in_numpy(xs)[1], atol=1e-5)
            assert np.allclose(h, in_numpy(xs)[0], atol=1e-5) and peaks.shape == (length,)
    assert targets.cache.stats().compiles == compiles
    with Target("reference"):
        assert np.allclose(graph(xs[:3])[1], in_numpy(xs[:3])[1], atol=1e-5) and graph(xs[:0])[1].shape == (
            0,
            8,
        )
    assert any("matmul" in step.name and step.seconds > 0 for step in module.profile(xs).steps)
    assert any("matmul" in kernel.name for kernel in module.report().kernels)


def test_nested_bodies_are_traced_once():
    traced = []

    def nested(depth):
        def body(x, _):
            traced.append(depth)
            return (nested(depth - 1)(x) if depth else x + 1), None

        return lambda x: topi.scan(body, x, length=10)[0]

    assert topi.jit(nested(5))(np.zeros((), "int32")) == 10**6
    assert sorted(traced) == list(range(6))


def test_the_state_is_replaced_all_at_once(target):
    def rotate(state, _):
        a, b, c = state
        return (b, c[::-1], a), a

    first = np.arange(6).reshape(3, 2)
    (a, b, c), rows = topi.scan(rotate, tuple(first), length=4)
    assert np.stack([a, b, c]).tolist() == [[3, 2], [4, 5], [1, 0]]
    assert rows.tolist() == [[0, 1], [2, 3], [5, 4], [1, 0]] and first[0].tolist() == [0, 1]


def test_python_numbers_take_the_dtype_that_a_trip_gives_them():
    total, before = topi.scan(lambda total, x: (total + x, total), 0, np.float32([1, 2, 4]), reverse=True)
    np.testing.assert_array_equal(before, np.float32([6, 4, 0]), strict=True)
    assert total.dtype == np.float32
    assert topi.cond(False, lambda: total, lambda: 0.5).dtype == np.float32


def test_a_body_writes_to_its_own_state_and_reads_what_is_outside(target):
    table, first = np.arange(5.0), np.zeros(5)

    def fill(state):
        at, squares = state
        squares[at] = table[at] ** 2
        return at + 1, squares

    for _ in range(2):
        assert np.array_equal(topi.while_loop(lambda state: state[0] < 5, fill, (0, first))[1], table**2)
        table += 1
    assert not first.any()


def test_only_the_branch_that_is_taken_runs(target):
    pick = topi.jit(lambda x, at: topi.cond(at < 3, lambda: x[at], lambda: x[0] * 0))
    assert [int(pick(np.arange(3), np.array(at))) for at in (2, 9)] == [2, 0]
    with pytest.raises(IndexError, match="take"):
        pick(np.arange(3), np.array(-9))
    assert pick(np.arange(3), np.array(1)) == 1


def test_a_body_with_side_effects_runs_as_python():
    class Counter:
        calls = 0

    counter = Counter()

    def body(x):
        counter.calls += 1
        return x * 2

    assert topi.while_loop(lambda x: x < 100, body, np.array(1)) == 128 and counter.calls == 7


def test_a_gradient_goes_through_loops_and_branches():
    def loss(x):
        product, _ = topi.scan(lambda total, each: (total * each, None), 1.0, x)
        return topi.cond(product > 0, lambda: product, lambda: -product)

    with Target("reference"):
        assert np.allclose(topi.grad(loss)(np.array([2.0, -3.0, 4.0])), [12, -8, 6])


def test_a_graph_with_loops_can_be_called_in_another(normal):
    inner = topi.capture(recurrence, te.placeholder((te.var("n"), 8)))
    xs = normal(4, 8)
    np.testing.assert_allclose(topi.jit(lambda xs: inner(xs)[0] + 1)(xs), in_numpy(xs)[0] + 1, atol=1e-5)


def test_an_override_reaches_a_body(normal):
    graph = topi.capture(recurrence, xs := normal(3, 8))
    with topi.tanh.scoped("cpu", lambda x: topi.full_like(x, 7)):
        assert topi.compile(graph, "cpu")(xs)[0].tolist() == [7] * 8


@pytest.mark.opencl
def test_a_delegate_takes_the_nodes_of_a_body(normal):
    xs = normal(3, 8)
    module = topi.compile(
        topi.capture(recurrence, xs), "cpu", delegates=["opencl"], pin={topi.tanh: "opencl"}
    )
    np.testing.assert_allclose(module(xs)[1], in_numpy(xs)[1], atol=1e-5)
    assert "opencl" in {kernel.target for kernel in module.report().kernels}


def test_threads_share_a_module():
    module, found = topi.compile(topi.capture(collatz, np.array(1))), {}
    threads = [
        threading.Thread(target=lambda n=n: found.update({n: int(module(np.array(n)))})) for n in (27, 97)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {27: 111, 97: 118}


@pytest.mark.long
def test_an_endless_loop_can_be_interrupted(python):
    assert python("""
        import signal
        import numpy as np
        import topi

        spin = topi.jit(lambda x: topi.while_loop(lambda x: x > 0, lambda x: x * 1, x))
        spin(np.array(0))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            spin(np.array(1))
        except KeyboardInterrupt:
            print("stopped", spin(np.array(-1)))
    """) == ["stopped -1"]


X = np.ones(3, "float32")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: topi.while_loop(topi.any, lambda x: x[1:], X),
            topi.ShapeError,
            r"float32\[3\] into float32\[2\]",
        ),
        (
            lambda: topi.while_loop(topi.any, lambda x: x > 0, X),
            ArgumentError,
            r"float32\[3\] into bool\[3\]",
        ),
        (
            lambda: topi.while_loop(topi.any, lambda x: (x, x), X),
            ArgumentError,
            r"is \(_, _\), and init is _",
        ),
        (lambda: topi.while_loop(lambda x: x > 0, topi.exp, X), topi.ShapeError, "one element"),
        (lambda: topi.cond(True, lambda: X, lambda: X[:1]), topi.ShapeError, "where false_fn gives"),
        (lambda: topi.cond(True, X, X), ArgumentError, "must be a function"),
        (lambda: topi.scan(lambda c, x: c, X, X), ArgumentError, "a pair"),
        (lambda: topi.scan(lambda c, x: (c, x), X), ArgumentError, "length="),
        (lambda: topi.scan(lambda c, x: (c, x), X, X, length=4), topi.ShapeError, "must agree"),
        (lambda: topi.scan(lambda c, x: (c, x), X, length=-1), ValueError, "-1 steps"),
        (lambda: topi.scan(lambda c, x: (c, x), "state", X), ArgumentError, "not str"),
        (lambda: topi.while_loop(topi.any, lambda x: x if x[0] else -x, X), topi.CaptureError, r"topi\.cond"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with Target("reference"), pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("steps", [0, 4])
def test_a_side_effect_happens_once_for_each_trip(steps):
    counts = np.zeros(2)

    def counted(state):
        counts[0] += 1
        return state + 1

    assert topi.while_loop(lambda state: state < steps, counted, 0) == steps == counts[0]
    total, before = topi.scan(lambda total, x: (counted(total) * x, total), 0.0, np.ones(3, "float32"))
    assert (
        counts[0] == steps + 3 and before.tolist() == [0, 1, 2] and total.dtype == before.dtype == "float32"
    )


def test_adding_to_a_number_of_the_state_leaves_its_other_names_alone():
    def fibonacci(state):
        count, a, b = state
        old = b
        b += a
        return count + 1, old, b

    assert topi.while_loop(lambda state: state[0] < 5, fibonacci, (0, 0, 1)) == (5, 5, 8)


def test_what_a_condition_writes_to_its_argument_is_not_seen():
    def is_small(x):
        x += 1
        return x[0] < 3

    x = np.arange(3.0)
    assert topi.while_loop(is_small, lambda x: x + 1, x).tolist() == [2, 3, 4] and x.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("step", "first"),
    [
        (lambda s, x: (s[1], s[0] + x), (0.0, 1.0)),
        (lambda s, x: (s[0] + s[1], s[1] + x), (0.0, 0.0)),
        (lambda s, x: (s[0] + 1, s[1] * x + s[0]), (0, 1.0)),
        (lambda s, x: (s[0] + 0.5, s[1] + x), (0, 0)),
    ],
)
def test_python_numbers_in_a_state_are_weak_as_in_a_python_loop(step, first):
    xs, expected = np.arange(1, 5, dtype="float32"), first
    for x in xs:
        expected = step(expected, x)
    for found, wanted in zip(topi.scan(lambda s, x: (step(s, x), None), first, xs)[0], expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
