"""How scans are scheduled: a step as a program, the states that are kept, the readers that join, and long totals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import targets
import topi
from genericfunc import Target
from schedules import BoundsError, lower, schedule_auto, te
from schedules.ir.loops import For, find
from schedules.te.tensor import operations_behind
from targets.cpu.threads import set_thread_count
from tests.conftest import GPUS

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, "float32")


def program(definition, *shapes):
    inputs = [te.placeholder(shape, name=f"x{place}") for place, shape in enumerate(shapes)]
    with Target("cpu"):
        output = definition(*inputs)
        return lower(schedule_auto(output), [*inputs, output])


def largest_temporary(lowered):
    return max((buffer.length for buffer in lowered.temporaries), default=0)


def assert_as_defined(definition, *arrays, tolerance=1e-5):
    found = topi.operator(definition)(*arrays)
    with Target("reference"):
        assert_allclose(found, topi.operator(definition)(*arrays), rtol=tolerance, atol=tolerance)


def rnn(x, w):
    state, k = te.placeholder(x.shape, name="h"), te.reduce_axis((0, w.shape[0]))
    first = te.compute((1, *x.shape[1:]), lambda t, b, j: x[0, b, j])
    step = te.compute(
        x.shape, lambda t, b, j: te.tanh(te.sum(te.abs(state[t - 1, b, k]) * w[k, j], k) + x[t, b, j])
    )
    return te.scan(first, step, state)


def test_a_steps_product_is_tiled_and_its_weights_are_packed_before_the_first_step():
    *before, loop = program(rnn, (20, 12, 64), (64, 64)).steps
    assert any(kernel.label == "x1.packed" for kernel in before)
    assert "x1" not in {parameter.name for parameter in loop.parameters}
    assert any(inner.kind == "unrolled" for inner in find(For, loop.body))


@pytest.mark.parametrize("shape", [(9, 7, 37), (1, 3, 16), (4, 0, 16), (5, 1, 24)], ids=str)
def test_a_recurrent_product_is_right_at_any_size(target, shape):
    x, w = normal(*shape), normal(shape[2], shape[2]) / 8
    assert_as_defined(rnn, x, w)


def test_one_kernel_serves_a_recurrent_product_of_any_sizes():
    steps, batch, width = map(te.var, "tbw")
    x, w = te.placeholder((steps, batch, width)), te.placeholder((width, width))
    module = topi.compile(topi.capture(topi.operator(rnn), x, w), "cpu")
    for shape in (6, 5, 19), (1, 2, 8), (3, 1, 40):
        arrays = normal(*shape), normal(shape[2], shape[2]) / 8
        with Target("reference"):
            assert_allclose(module(*arrays), topi.operator(rnn)(*arrays), atol=1e-5)


def test_a_module_packs_a_scans_weights_when_it_is_compiled_and_can_be_saved(tmp_path):
    x, w = normal(6, 12, 32), normal(32, 32) / 8
    module = topi.compile(topi.capture(lambda x: topi.operator(rnn)(x, w), x), "cpu")
    assert module.report().arena_bytes < w.nbytes
    module.save(tmp_path / "rnn.topi")
    assert_allclose(topi.load(tmp_path / "rnn.topi")(x), topi.operator(rnn)(x, w), atol=1e-6)


def test_a_step_may_hold_a_chain_of_reductions_and_read_two_steps_back(target):
    def filtered(x):
        state, k = te.placeholder(x.shape), te.reduce_axis((0, x.shape[2]))
        raw = te.compute(
            x.shape, lambda b, t, j: te.exp(state[b, t - 1, j] - state[b, t - 2, 0] + x[b, t, j])
        )
        total = te.compute(x.shape[:2], lambda b, t: te.sum(raw[b, t, k], k))
        first = te.compute((x.shape[0], 2, x.shape[2]), lambda *at: x[at])
        states = te.scan(
            first, te.compute(x.shape, lambda b, t, j: raw[b, t, j] / total[b, t]), state, axis=1
        )
        return te.compute(
            x.shape[::2], lambda b, j: states[b, x.shape[1] - 1, j] - states[b, x.shape[1] - 4, j]
        )

    assert_as_defined(filtered, normal(3, 11, 21))
    assert largest_temporary(program(filtered, (3, 100, 21))) == 3 * 4 * 21


def test_a_costly_part_of_a_step_that_never_changes_is_computed_once(target):
    def decayed(x, rates):
        state = te.placeholder(x.shape)
        step = te.compute(x.shape, lambda t, j: te.exp(-te.abs(rates[j])) * state[t - 1, j] + x[t, j])
        return te.scan(te.compute((1, x.shape[1]), lambda t, j: x[0, j]), step, state)

    assert_as_defined(decayed, normal(9, 33), normal(33))
    assert "x1" not in {own.name for own in program(decayed, (9, 33), (33,)).kernels[-1].parameters}


def test_each_thread_takes_its_own_rows_through_all_the_steps_if_the_weights_are_small():
    x, w = te.placeholder((9, 8, 32)), te.placeholder((32, 32))
    with Target("cpu -num-cores=4"):
        states = rnn(x, w)
        (loop,) = lower(schedule_auto(states), [x, w, states]).kernels[-1].body
        assert (loop.kind, int(loop.stop)) == ("parallel", 4)
        assert_as_defined(rnn, normal(9, 8, 32), normal(32, 32) / 8)


def escape_times(x, *, steps=100):
    shape = (steps + 1, *x.shape)
    value, count = te.placeholder(shape), te.placeholder(shape, "int32")

    def step(t, i):
        z = value[t - 1, i]
        return te.if_then_else(z < 2, z * z + x[i], z), count[t - 1, i] + (z < 2).astype("int32")

    first = te.compute((1, *x.shape), lambda t, i: (te.const(0, "float32"), te.const(0, "int32")))
    counts = te.scan(list(first), list(te.compute(shape, step)), [value, count])[1]
    return te.compute(x.shape, lambda i: counts[steps, i])


def test_only_the_steps_that_are_read_later_are_kept():
    assert largest_temporary(program(escape_times, (50,))) <= 2 * 50


@pytest.mark.parametrize("steps", [0, 5, 64, 101])
def test_columns_that_settle_and_those_that_never_do_end_as_defined(target, steps):
    x = np.float32([*np.linspace(0.2, 3, 70), np.nan, -1, np.inf])
    assert_as_defined(lambda x: escape_times(x, steps=steps), x, tolerance=0)


@pytest.mark.parametrize("steps", [64, 65, 67])
def test_a_state_that_goes_round_a_cycle_ends_at_the_right_point_of_it(steps):
    def turned(x):
        state = te.placeholder((steps + 1, 3))
        states = te.scan(
            te.compute((1, 3), lambda t, i: x[i]),
            te.compute(state.shape, lambda t, i: -state[t - 1, i]),
            state,
        )
        return te.compute((3,), lambda i: states[steps, i])

    x = np.float32([0, 1, 2])
    assert topi.operator(turned)(x).tobytes() == (-x if steps % 2 else x).tobytes()


def test_an_index_that_comes_from_a_state_is_checked(target):
    @topi.operator
    def walk(table, start):
        state = te.placeholder((40, *start.shape), "int32")
        first = te.compute((1, *start.shape), lambda t, i: start[i])
        return te.scan(first, te.compute(state.shape, lambda t, i: table[state[t - 1, i]]), state)

    table = np.int32([1, 2, 0, 1 << 30])
    assert walk(table, np.int32([0, 1, 2]))[-1].tolist() == [0, 1, 2]
    with pytest.raises(BoundsError):
        np.asarray(walk(table, np.int32([0, 3, 2])))


def test_a_history_too_long_for_registers_stays_in_a_ring(target):
    def echo(x):
        state = te.placeholder(x.shape)
        step = te.compute(x.shape, lambda t, i: state[t - 7, i] / 2 + x[t, i])
        states = te.scan(te.compute((7, x.shape[1]), lambda *at: x[at]), step, state)
        return te.compute(x.shape[1:], lambda i: states[x.shape[0] - 1, i])

    assert_as_defined(echo, normal(50, 9))
    assert largest_temporary(program(echo, (50, 9))) == 8 * 9


READERS = {
    "reversed": lambda x: topi.flip(topi.cumulative_sum(topi.flip(x, 1), 1), 1),
    "exclusive": lambda x: topi.slice(topi.cumulative_sum(x, 1, include_initial=True), np.s_[:, :-1]),
    "transposed": lambda x: topi.permute_dims(topi.cumulative_prod(x, 0), (1, 0)),
    "scaled": lambda x: topi.multiply(topi.cumulative_sum(x, 0), x),
}


@pytest.mark.parametrize("name", READERS)
def test_an_elementwise_reader_joins_the_scan_and_its_states_are_not_stored(target, name):
    for shape in (5, 131), (130, 3), (1, 1):
        assert_as_defined(READERS[name], 1 + normal(*shape) / 8)
    assert largest_temporary(program(READERS[name], (200, 200))) <= 2 * 200


def test_a_reduction_of_each_step_of_a_large_state_joins_the_scan():
    def selective(x, rates):
        state, k = te.placeholder((x.shape[0], *rates.shape)), te.reduce_axis((0, rates.shape[1]))
        first = te.compute((1, *rates.shape), lambda t, d, n: x[0, d])
        states = te.scan(
            first, te.compute(state.shape, lambda t, d, n: rates[d, n] * state[t - 1, d, n] + x[t, d]), state
        )
        return te.compute(x.shape, lambda t, d: te.sum(states[t, d, k], k))

    assert_as_defined(selective, normal(130, 515), normal(515, 16) / 4)
    assert largest_temporary(program(selective, (130, 515), (515, 16))) == 2 * 515 * 16


def test_a_model_fuses_what_is_elementwise_on_both_sides_of_a_scan(target):
    x, mask = normal(5, 300), normal(5, 300) > 0
    module = topi.compile(topi.capture(lambda x, mask: topi.cumulative_sum(x * mask, 1) * 2, x, mask), target)
    assert_allclose(module(x, mask), np.cumsum(x * mask, 1, "float64") * 2, atol=1e-5)
    assert len(module._body.program.steps) == 1


def running(join):
    def definition(x):
        state = te.placeholder(x.shape, x.dtype)
        step = te.compute(x.shape, lambda t, j: join(state[t - 1, j], x[t, j]))
        return te.scan(te.compute((1, x.shape[1]), lambda t, j: x[0, j]), step, state)

    return definition


@pytest.mark.parametrize(
    ("join", "ufunc", "dtype"),
    [
        (lambda a, b: a + b, np.add, "int8"),
        (te.maximum, np.maximum, "float32"),
        (lambda a, b: b ^ a, np.bitwise_xor, "uint32"),
    ],
)
@pytest.mark.parametrize("kind", ["cpu", *GPUS])
def test_a_long_associative_scan_runs_in_parts(kind, join, ufunc, dtype):
    x = (np.abs(normal(40_003, 2)) * 20).astype(dtype)
    if dtype == "float32":
        x[30_000, 0] = np.nan
    with Target(kind):
        assert_array_equal(topi.operator(running(join))(x), ufunc.accumulate(x, dtype=dtype))


def test_a_long_sum_runs_in_parts_and_a_long_product_of_floats_in_order():
    def parts(join):
        return [kernel for kernel in program(running(join), (10**5, 1)).kernels if ".part" in kernel.label]

    assert parts(lambda a, b: a + b) and not parts(lambda a, b: a * b)
    x = np.full(10**5, 2, "float32")
    x[0] = 0
    assert not topi.cumulative_prod(x).any()


@pytest.mark.parametrize("length", [100, 1000, 50_000])
def test_a_running_sum_of_float64_keeps_its_digits_and_its_special_values(length):
    x = np.full(length, 0.1)
    x[-4:] = [1e18, -1e18, np.inf, 1]
    found = topi.cumulative_sum(x)
    assert_array_equal(found[:-4], np.cumsum(x[:-4]) if length == 100 else np.arange(1, length - 3) * 0.1)
    assert_allclose(found[-3:], [0 if length == 100 else found[-5], np.inf, np.inf], rtol=1e-14)


def test_explain_says_why_a_scan_is_left_in_order_or_unscheduled():
    @topi.operator
    def lagging(x):
        state = te.placeholder(x.shape)
        step = te.compute(x.shape, lambda t, j: te.if_then_else(t > 1, state[t - 2, 2 - j], 0) + x[t, j])
        return te.scan(te.compute((1, 3), lambda t, j: x[0, j]), step, state)

    assert "no parallel scan" in str(topi.cumulative_prod.explain(np.ones(10**5, "float32")))
    assert "Give the init that many steps" in str(lagging.explain(normal(5, 3)))
    assert lagging(np.ones((5, 3), "float32"))[:, 0].tolist() == [1, 1, 2, 2, 3]


def test_a_long_sum_has_the_same_bits_on_any_number_of_threads():
    x = normal(300_001)
    x[:20_000] = -0.0
    found = topi.cumulative_sum(x)
    try:
        set_thread_count(1)
        assert topi.cumulative_sum(x).tobytes() == found.tobytes()
    finally:
        set_thread_count()
    assert np.signbit(found[:20_000]).all()
    assert_allclose(found, np.cumsum(x, dtype="float64"), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("kind", ["cpu", *GPUS])
def test_one_kernel_serves_a_total_of_any_length(kind):
    module = topi.compile(topi.capture(topi.cumulative_sum, te.placeholder((te.var("n"),), "int64")), kind)
    for length in 0, 1, 2, 257, 8194, 20_000:
        assert_array_equal(module(np.arange(length)), np.arange(length).cumsum())


def test_a_state_that_is_listed_as_an_argument_is_stored_whole():
    x = te.placeholder((9,), name="x")
    last = escape_times(x, steps=40)
    (scan,) = (op for op in operations_behind([last.op]) if isinstance(op, te.OrderedOp))
    counts, out = np.empty((41, 9), "int32"), np.empty(9, "int32")
    with Target("cpu"):
        targets.build(schedule_auto(last), [x, scan.output(1), last])(np.zeros(9, "float32"), counts, out)
    assert counts[:, 0].tolist() == list(range(41)) and (out == 40).all()
