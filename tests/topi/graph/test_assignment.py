"""Under `jit`, a function changes arrays as it does in NumPy."""

import random

import numpy as np
import pytest

import topi
from genericfunc import Target
from schedules import te
from topi.graph.runtime.program import Compute


def as_in_numpy(function, *arrays):
    jitted = topi.jit(function)
    ours, numpys = ([np.array(array, order="K") for array in arrays] for _ in range(2))
    found, expected = jitted(*ours), function(*numpys)
    assert jitted.reports(), "it ran unfused"
    for a, b in zip([*ours, found], [*numpys, expected], strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
    return jitted


def statement(chance):
    """One line on the arrays a and b of 4 x 6, and on views that earlier lines have named."""

    def box():
        return chance.choice([
            "a[1:3, 2:5]", "a[:2, :3]", "b[::2, ::2]", "b[2:, 3:]", "a[::-2, 1::2]", "a.T[:2, 1:]", "b.T[4:, :3]",
            "a[:2, 1:4][::-1]", "u", "v",
        ])  # fmt: skip

    return chance.choice([
        lambda: f"{box()}[...] = {box()}",
        lambda: f"{box()}[...] = {box()} * 2 - {box()}",
        lambda: f"{box()}[{chance.randrange(2)}] += {box()}[1]",
        lambda: f"{box()}[:, -1] = {chance.randrange(9)}",
        lambda: f"{chance.choice('uv')} = {box()}",
        lambda: f"{chance.choice('uv')} = {box()} + 1",
        lambda: f"{chance.choice('uv')} -= {box()}",
        lambda: f"{chance.choice('ab')} += {chance.choice(['a', 'b[0]', '3'])}",
        lambda: f"np.add({box()}, s, out={box()})",
        lambda: f"s = {box()}[1, 2]",
        lambda: f"{box()}[0, 0], {box()}[1, 1] = {box()}[1, 1], {box()}[0, 0]",
        lambda: f"{box()}[:, i] = {box()}[:, :2]",
        lambda: f"{box()}[i[0] - 1, i[1]] += s",
        lambda: f"{box()}[{box()} > 20] = s",
    ])()  # fmt: skip


def agrees_at_random(seed):
    chance = random.Random(seed)
    lines = [
        "u, v, s = a[:2, :3], b[1:3, 1:4] * 1, 1",
        *(statement(chance) for _ in range(chance.randint(1, 6))),
    ]
    print(source := "\n    ".join(["def program(a, b, i):", *lines, "return u + v + s"]))
    exec(source, names := {"np": np, "__name__": __name__})
    a = np.arange(24).reshape(4, 6)
    as_in_numpy(names["program"], np.array(a, order=chance.choice("CCF")), a[::-1] * 3, np.array([2, 0]))


@pytest.mark.parametrize("seed", range(3))
def test_a_random_program_agrees(target, seed):
    agrees_at_random(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3, 30))
def test_many_random_programs_agree(seed):
    agrees_at_random(seed)


def row(cache, at, value):
    cache[:, at] = value


def rows(cache, at, value):
    cache[:, at : at + 1] += value[:, None] * 2
    return cache


def shifted(cache, at, value):
    old = cache[0, at] * 2
    cache[:, at] = cache[:, at - 1]
    cache[1, 0], cache[1, 1] = cache[1, 1], cache[1, 0]
    return old + value[0]


def elements_written(program):
    """How many the largest kernel that a call launches goes over."""
    steps = [step for step in program.steps if isinstance(step, Compute)]
    skipped = {step.executable.first_copy for step in steps if step.is_resumed}
    kernels = [
        kernel for step in steps for kernel in step.executable.program.kernels if kernel not in skipped
    ]
    return max(np.prod([int(extent) for extent in kernel.extents]) for kernel in kernels)


@pytest.mark.parametrize(("function", "at"), [(row, 3), (row, np.array(3)), (rows, 3), (shifted, 3)])
def test_a_write_costs_its_elements(function, at, normal):
    cache, value = normal(2, 100, 4), normal(2, 4)
    module = topi.compile(topi.capture(function, cache, at, value))
    assert elements_written(module._body.program) <= 8
    ours, numpys = cache.copy(), cache.copy()
    found = module(ours, *[at] * isinstance(at, np.ndarray), value)
    np.testing.assert_array_equal(found, function(numpys, at, value))
    assert np.array_equal(ours, numpys) and (found is ours) == (function is rows)


def test_a_new_position_needs_no_python(monkeypatch):
    write, cache, value = topi.jit(rows), np.zeros((2, 50, 4)), np.ones((2, 4))
    for at in (5, 6, 7):
        write(cache, at, value)
    monkeypatch.setattr("topi.graph.runtime.engine.ExecutionPlan", None)
    for at in range(8, 49):
        assert write(cache, at, value * at) is cache
    assert cache[1, :, 3].tolist() == [0] * 5 + [2] * 3 + list(range(16, 98, 2)) + [0]


def test_a_number_that_needs_another_variant_gets_it():
    write, cache = topi.jit(row), np.zeros((1, 6))
    for at in (1, 2, 3, -1, -2, 0, -3):
        write(cache, at, at + 0.5)
    assert cache.tolist() == [[0.5, 1.5, 2.5, -2.5, -1.5, -0.5]]
    for at in (6, -7, 2**70):
        with pytest.raises(IndexError):
            write(cache, at, 0.0)


@pytest.mark.parametrize("bad", [[0, 3], [-4, 1]])
def test_a_bad_index_writes_nothing(target, bad):
    def write(x, at):
        x[1:4][at] = 1

    x = topi.asarray(np.zeros(9), target)
    with pytest.raises(IndexError):
        topi.jit(write)(x, topi.asarray(bad, target))
    assert not x.numpy().any()


def test_a_device_array_is_changed_where_it_is(target):
    cache = topi.asarray(np.zeros((2, 3, 4)), target)
    assert topi.jit(rows)(cache, 1, topi.asarray(np.ones((2, 4)), target)).numpy().sum() == 16
    assert cache.numpy()[:, 1].all()


def test_out_is_filled_and_returned():
    def function(x, y):
        half = topi.multiply(x, 2, out=y[::2])
        half += 1
        topi.zeros(3, "int64", out=x)

    x, y = np.arange(3), np.zeros(6, int)
    assert topi.jit(function)(x, y) is None
    assert (x.tolist(), y.tolist()) == ([0, 0, 0], [1, 0, 3, 0, 5, 0])


def test_several_arrays_of_indices_and_masks_are_numpys(normal):
    def function(x, i, j):
        x[i, :, j] = x[j, :, i] * 2
        x[x[:, :, 0] > 0] = [1, 2, 3]
        x[None, 0, [2, 0], -1] = 5
        return x[i[:, None], j, 1:]

    as_in_numpy(function, normal(3, 3, 3), np.array([0, 2]), np.array([1, -1]))


def test_arguments_may_overlap_have_gaps_or_be_read_only():
    def function(a, b):
        a[0] = 9
        a += b

    jitted, x = topi.jit(function), np.arange(8)
    for _ in range(2):
        for pick in (lambda x: (x, x), lambda x: (x[::2], x[1::2]), lambda x: (x[:4], x[2:6])):
            ours, numpys = x.copy(), x.copy()
            jitted(*pick(ours))
            function(*pick(numpys))
            assert np.array_equal(ours, numpys)
        jitted(x.copy(), x)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        jitted(x, x.copy())


def test_a_reshaped_view_writes_through_and_a_reshaped_copy_does_not():
    def function(x):
        topi.reshape(x, (-1,))[1] = 7
        topi.reshape(x.T, (-1,))[0] = 9

    x = np.zeros((2, 3))
    topi.jit(function)(x)
    assert x.tolist() == [[0, 7, 0], [0, 0, 0]]


def test_a_module_and_its_graph_change_their_inputs(tmp_path):
    graph = topi.capture(rows, te.placeholder((2, te.var("n"), 4)), 1, te.placeholder((2, 4)))
    topi.compile(graph, "cpu").save(tmp_path / "rows.topi")
    for run in (graph, topi.load(tmp_path / "rows.topi")):
        cache = np.zeros((2, 3, 4), "float32")
        with Target("cpu"):
            assert run(cache, np.ones((2, 4), "float32")) is cache
        assert cache.sum(axis=(0, 2)).tolist() == [0, 16, 0]


def test_what_numpy_refuses_is_refused():
    def spread(x):
        topi.broadcast_to(x, (2, 3))[0] = 1

    def misfit(x):
        x[:2] = x

    for function, error in ((spread, ValueError), (misfit, topi.ShapeError)):
        with pytest.raises(error, match="broadcast"):
            topi.jit(function)(np.zeros(3))


@pytest.mark.parametrize("value", [lambda: [1, 2, 3], lambda: np.ones(3), lambda: np.array(1.5)])
def test_a_list_or_an_array_that_numpy_made_is_assigned(value):
    def assigned(a):
        before, view = a.copy(), a[0, 0, ...]
        a[0] = value()
        return before + view

    as_in_numpy(assigned, np.zeros((2, 3), "float32"))
