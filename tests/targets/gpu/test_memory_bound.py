"""Wide accesses, transpositions and rows in registers."""

import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import schedule_auto, te
from tests.schedules.running import check
from tests.simulator.counting import count

ROWS, LENGTH = te.var("rows"), te.var("length")


def right(args, *sizes):
    return check(schedule_auto(args[-1]), args, None, *sizes)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_wide_accesses_give_way_where_arrays_are_not_aligned(gpu, dtype):
    x = te.placeholder((LENGTH,), dtype, "x")
    y = te.compute(x.shape, lambda i: x[i] + 1, "y")
    kernel = targets.build(schedule_auto(y), [x, y])
    assert "(uint4 *)" in kernel.source.replace("__global ", "")
    for start, stop in ((0, 64), (0, 61), (1, 50), (16, 19)):
        given, out = (
            topi.asarray(each, device=gpu) for each in (np.arange(64, dtype=dtype), np.zeros(64, dtype))
        )
        kernel(given[start:stop], out[start:stop])
        assert out.numpy().tolist() == [at + 1 if start <= at < stop else 0 for at in range(64)]


def test_rows_of_any_length_are_broadcast_and_reduced(gpu):
    x, bias = te.placeholder((ROWS, LENGTH), "float16", "x"), te.placeholder((LENGTH,), "float32", "bias")
    k = te.reduce_axis((0, LENGTH))
    total = te.compute((ROWS,), lambda i: te.sum(x[i, k] * bias[k], k))
    sizes = {ROWS: 3, LENGTH: 2056}, {ROWS: 5, LENGTH: 2055}, {ROWS: 2, LENGTH: 2}
    right([x, bias, te.compute(x.shape, lambda i, j: x[i, j] * bias[j] - total[i])], *sizes)


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((130, 150), (1, 0), "float32"),
        ((2, 3, 60, 70), (0, 2, 3, 1), "uint8"),
        ((2, 9, 11, 90), (0, 3, 1, 2), "float16"),
    ],
)
def test_a_transposition_goes_through_shared_memory(gpu, shape, order, dtype):
    x = te.placeholder(shape, dtype, "x")
    moved = topi.permute_dims(x, order)
    other = te.placeholder(moved.shape, dtype, "other")
    assert "x_tile" in right([x, other, topi.add(moved, other)]).source


def test_a_padded_transposition_reads_nothing_outside(gpu):
    x = te.placeholder((ROWS, LENGTH), name="x")
    y = te.compute((LENGTH, ROWS + 2), lambda i, j: te.if_then_else((j > 0) & (j <= ROWS), x[j - 1, i], 7))
    assert "x_tile" in right([x, y], {ROWS: 70, LENGTH: 33}, {ROWS: 0, LENGTH: 2}).source


@pytest.mark.parametrize("shape", [(5, 1000), (37, 10), (10, 4, 515)], ids=str)
def test_a_chain_reads_its_row_once(gpu, shape):
    def standardised_softmax(x):
        return topi.softmax(topi.layer_norm(x, shape[-1:]))

    x, operator = (
        np.random.default_rng(0).standard_normal(shape, "float32"),
        topi.operator(standardised_softmax),
    )
    with Target("reference"):
        expected = operator(x)
    np.testing.assert_allclose(operator(x), expected, rtol=1e-5)
    (kernel,) = operator.explain(x).loops.kernels
    assert kernel.label.endswith("rows")


def test_the_last_term_that_is_not_zero_is_found_in_order(gpu):
    x, k = te.placeholder((37, 100), name="x"), te.reduce_axis((0, 100))
    latest = te.comm_reducer(lambda a, b: te.if_then_else(b != 0, b, a), lambda dtype: te.const(0, dtype))
    last = te.compute((37,), lambda i: latest(x[i, k], k))
    right([x, te.compute(x.shape, lambda i, j: x[i, j] - last[i])])


@pytest.mark.simulator
@pytest.mark.parametrize(
    "function", [topi.softmax, lambda x: topi.sum(x, axis=0), lambda x: topi.add(x.T, x)]
)
def test_no_traffic_is_wasted(function):
    import cupy

    x = cupy.empty((2048, 2048), "float32")
    launch = count(lambda: function(x)).launches[0]
    assert launch.blocks >= 66 and max(launch.sectors.ratio, launch.passes.ratio) <= 1.1
