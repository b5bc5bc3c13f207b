"""Running totals, scatters and sorts by whole blocks, at the sizes where each kernel takes over."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import topi
from genericfunc import Target
from schedules import BoundsError, te
from tests.simulator.counting import count
from tests.topi.ops.test_sorting import awkward

RANDOM = np.random.default_rng(0)
NARROW = "opencl -max_num_threads=16"
"""Its tiles have 128 steps, so that small arrays take many."""
TWO_WARPS = "cuda -max_num_threads=64"
HALVING = te.comm_reducer(lambda old, new: old * 0.5 + new, lambda dtype: te.const(0, dtype))


def on(target, *values):
    return pytest.param(target, *values, marks=getattr(pytest.mark, target.split()[0]))


def numbers(dtype, *shape):
    return (RANDOM.standard_normal(shape) * 50).astype(dtype)


def for_any_sizes(function, target, *inputs):
    """`inputs` are pairs of the names of an array's sizes and its dtype."""
    sizes = {name: te.var(name) for names, _ in inputs for name in names}
    placeholders = [te.placeholder([sizes[name] for name in names], dtype) for names, dtype in inputs]
    return compiled(function, target, *placeholders)


def compiled(function, target, *inputs):
    with topi.fallback("raise"):
        module = topi.compile(topi.capture(function, *inputs), target)

    def check(*arrays, rtol=0):
        with Target("reference"):
            expected = function(*arrays)
        results = [each if isinstance(each, tuple) else [each] for each in (module(*arrays), expected)]
        for found, wanted in zip(*results, strict=True):
            assert_allclose(found, wanted, rtol) if rtol else assert_array_equal(found, wanted, strict=True)

    return check


def check(function, target, *arrays, rtol=0):
    compiled(function, target, *arrays)(*arrays, rtol=rtol)


@topi.operator
def peaks(x):
    state = te.placeholder(x.shape, x.dtype)
    step = te.compute(x.shape, lambda t, j: te.maximum(state[t - 1, j], x[t, j]))
    return te.scan(te.compute((1, x.shape[1]), lambda t, j: x[0, j]), step, state)


@topi.operator
def by_rows(base, rows, values, *, combine=None):
    return te.scatter(base, values.shape, lambda i, j: ((rows[i], j), values[i, j]), combine)


def scattering(reduce):
    return lambda x, indices, values: topi.scatter(x, indices, values, reduce=reduce)


@pytest.mark.cuda
def test_running_sums_of_rows_of_any_number_and_length():
    run = for_any_sizes(lambda x: topi.cumulative_sum(x, 1), "cuda", ("mn", "float32"))
    for shape in (0, 200), (3, 0), (2, 1), (300, 129):
        run(numbers("float32", *shape))
    for shape in (9, 130), (2, 1026), (3, 4097), (130, 4100):
        run(np.abs(numbers("float32", *shape)), rtol=1.2e-7)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64"])
@pytest.mark.long
def test_totals_pass_between_tiles_and_between_groups_of_them(dtype):
    x = RANDOM.integers(-9, 10, (2, 70_001)).astype(dtype)  # Groups of 64 tiles of 512 steps.
    check(lambda x: topi.cumulative_sum(x, 1, dtype=dtype), TWO_WARPS, x)


@pytest.mark.cuda
def test_a_long_running_sum_has_the_same_bits_on_every_run():
    x = numbers("float32", 600_000)  # It has more groups than one round of 32 threads takes.
    with Target("cuda -max_num_threads=32"):
        first, second = (topi.cumulative_sum(x) for _ in range(2))
    assert_array_equal(first, second)
    assert_allclose(first, x.cumsum(dtype=float), rtol=1.2e-7, atol=1e-6)


@pytest.mark.cuda
def test_short_sums_and_long_products_of_many_rows_round_in_their_order():
    check(lambda x: topi.cumulative_sum(x, 1), "cuda", numbers("float16", 2000, 10))
    check(lambda x: topi.cumulative_prod(x, 1), "cuda", 1 + numbers("float32", 70, 300) / 999, rtol=1.2e-7)


@pytest.mark.parametrize(
    ("target", "dtype", "shape"), [on(TWO_WARPS, "float16", (3000, 3)), on(NARROW, "int8", (300, 37))]
)
def test_a_users_running_maximum_down_columns(target, dtype, shape):
    x = numbers(dtype, *shape)
    x[200, 1] = np.nan if dtype == "float16" else 127
    check(peaks, target, x)


@pytest.mark.cuda
def test_readers_take_the_totals_of_this_step_and_the_last_and_a_ring_keeps_the_final_ones():
    @topi.operator
    def read(x):
        sums = topi.cumulative_sum(x, 1, include_initial=True)
        steps = te.compute(x.shape, lambda i, t: sums[i, x.shape[1] - t] * 3 - sums[i, x.shape[1] - t - 1])
        return steps, te.compute((x.shape[0], 1), lambda i, _: sums[i, x.shape[1]])

    check(read, TWO_WARPS, numbers("int32", 3, 2001))


@pytest.mark.cuda
def test_scattered_sums_of_any_sizes_with_skewed_indices():
    run = for_any_sizes(scattering("sum"), TWO_WARPS, ("m", "float32"), ("n", "int32"), ("n", "float32"))
    for places, points in (4, 0), (3, 100), (40, 129), (1, 3000), (300, 3000), (70_000, 2000):
        indices = RANDOM.integers(-places, places, points, "int32") * RANDOM.integers(0, 2, points, "int32")
        run(np.ones(places, "float32"), indices, np.abs(numbers("float32", points)), rtol=1.2e-7)
    for places in 0, 5:
        with pytest.raises(BoundsError):
            run(np.ones(places, "float32"), np.arange(3000, dtype="int32"), np.ones(3000, "float32"))


@pytest.mark.parametrize(
    ("target", "reduce", "dtype"),
    [on("cuda", "sum", "int64"), on("opencl", "min", "int32"), on("cuda", None, "float32")],
)
def test_atomics_serve_few_places_and_many(target, reduce, dtype):
    run = for_any_sizes(scattering(reduce), target, ("mk", dtype), ("nk", "int64"), ("nk", dtype))
    for places, points, columns in (3, 0, 2), (5, 9, 40), (7, 3000, 2), (9000, 700, 1):
        indices = RANDOM.integers(0, min(places, 200), (points, columns))
        run(numbers(dtype, places, columns), indices, numbers(dtype, points, columns))
    with pytest.raises(BoundsError):
        run(numbers(dtype, 5, 1), np.arange(300)[:, None], numbers(dtype, 300, 1))


@pytest.mark.parametrize(
    ("target", "combine", "dtype"),
    [on("cuda", te.max, "float16"), on(TWO_WARPS, HALVING, "float32"), on("opencl", None, "bool")],
)
def test_whole_rows_meet_in_their_order(target, combine, dtype):
    rows = RANDOM.integers(0, 300, 500) * RANDOM.integers(0, 2, 500)
    base, values = (RANDOM.integers(-2, 3, (size, 11)).astype(dtype) for size in (300, 500))
    check(lambda *arrays: by_rows(*arrays, combine=combine), target, base, rows, values)


@pytest.mark.cuda
def test_the_first_of_rows_of_any_length_keep_their_ties_in_order():
    run = for_any_sizes(lambda x: tuple(topi.topk(x, 9)), TWO_WARPS, ("mn", "uint64"))
    for length in 9, 100, 600, 9000:
        run(awkward("uint64", 3, length))
    check(lambda x: tuple(topi.topk(x, 70)), TWO_WARPS, awkward("float16", 3, 1100))


def race():
    x = np.abs(numbers("float32", 2, 700))
    indices = RANDOM.integers(0, 300, 700)
    run = for_any_sizes(lambda x: topi.cumulative_sum(x, 1), NARROW, ("mn", "int32"))
    run(numbers("int32", 20, 70))
    run(numbers("int32", 2, 700))
    check(peaks, "opencl -max_num_threads=32", x.reshape(-1, 10))
    check(lambda x: tuple(topi.topk(x, 3)), NARROW, x)
    check(topi.argsort, NARROW, x.reshape(-1, 70)[:3])
    check(scattering("sum"), NARROW, x[0, :300], indices, x[1], rtol=1.2e-7)
    check(scattering(None), NARROW, x[0, :300], indices, x[1])
    check(scattering("sum"), NARROW, indices[:9], indices % 9, -indices)


@pytest.mark.opencl
@pytest.mark.long
def test_no_threads_race(oclgrind):
    assert oclgrind("from tests.targets.gpu.test_ordered import race\nrace()") == ""


@pytest.mark.simulator
def test_running_sums_fill_the_card_with_whole_sectors_and_no_bank_conflicts():
    import cupy

    for shape, launches in ((1, 1 << 18), 2), ((200, 4096), 1), ((8192, 64), 1):
        x = cupy.ones(shape, "float32")
        counted = count(lambda x=x: topi.operator(lambda x: topi.cumulative_sum(x, 1))(x)).launches
        assert len(counted) == launches
        assert all(max(each.sectors.ratio, each.passes.ratio) < 1.1 for each in counted)
        # Before the scan itself there is at most the clearing of its posts, which reads nothing.
        assert counted[-1].blocks >= 66 and not any("ld.global" in each.traffic for each in counted[:-1])


@pytest.mark.opencl
def test_a_small_scatter_and_a_small_scan_keep_one_thread_in_order():
    x, indices = np.ones(100, "float32"), np.zeros(100, "int32")
    with Target("opencl"):
        for told in topi.cumulative_sum.explain(x), topi.scatter.explain(x, indices, x, reduce="sum"):
            assert len(told.loops.kernels) == 2
