"""Whatever accumulates does so wide or in blocks: reductions, scans and scatters."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import topi
from schedules import DefinitionError, te

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@topi.operator
def histogram(base, places, weights, *, combine=te.sum):
    return te.scatter(base, weights.shape, lambda i, *at: ((places[i], *at), weights(i, *at)), combine)


@topi.operator
def running(x, *, step):
    state = te.placeholder(x.shape, x.dtype)
    update = te.compute(x.shape, lambda t: step(state[t - 1], x[t]))
    return te.scan(te.compute((1,), lambda t: x[t]), update, state)


@pytest.mark.parametrize(
    ("given", "total"),
    [("bool", "int64"), ("int8", "int64"), ("uint16", "uint64"), ("int32", "int32"), ("float16", "float16")],
)
def test_sums_and_products_widen_only_narrow_integers(given, total):
    x, k = te.placeholder((4,), given), te.reduce_axis((0, 4))
    assert te.sum(x[k], k).dtype == te.prod(x[k], k).dtype == total
    assert te.max(x[k], k).dtype == te.sum(x[k], k, dtype=given).dtype == given


def test_a_tuple_of_values_takes_no_dtype():
    x, k = te.placeholder((4,)), te.reduce_axis((0, 4))
    both = te.comm_reducer(lambda a, b: (a[0] + b[0], a[1] * b[1]), lambda *_: (0, 1))
    with pytest.raises(DefinitionError, match="astype"):
        both((x[k], x[k]), k, dtype="float64")


def test_a_sum_of_bytes_wraps_only_in_the_dtype_that_is_asked_for(target):
    @topi.operator
    def totals(x):
        k = te.reduce_axis((0, x.shape[0]))
        return [te.compute((), lambda d=d: te.sum(x[k], k, dtype=d)) for d in (None, "uint8", "float32")]

    assert [each.item() for each in totals(np.full(5, 200, "uint8"))] == [1000, 1000 % 256, 1000.0]


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)
def test_a_scattered_sum_of_a_half_type_does_not_stall(target, dtype):
    weights = np.ones((4096, 3), dtype)
    found = histogram(np.zeros((2, 3), dtype), np.zeros(4096, "int32"), weights)
    assert found.dtype == dtype and found.tolist() == [[4096] * 3, [0] * 3]


def test_a_scattered_product_of_a_half_type_does_not_overflow_on_the_way(target):
    factors = np.array([512, 512, 1 / 512], "float16")
    assert histogram(np.ones(1, "float16"), np.zeros(3, "int32"), factors, combine=te.prod) == 512


def test_a_long_scattered_sum_keeps_its_digits_and_its_special_values(target):
    places, weights = np.zeros(300_000, "int32"), np.full(300_000, 0.1, "float32")
    places[:10] = [1, 1, 2, 2, 3, 3, 3, 4, 5, 5]
    weights[:10] = [np.inf, 1, np.inf, -np.inf, 3e38, 3e38, 1, -0.0, np.nan, 1]
    found = histogram(np.full(6, -0.0, "float32"), places, weights)
    assert_allclose(found, [29999, np.inf, np.nan, np.inf, 0, np.nan], rtol=2e-7)
    assert np.signbit(found[4])


def test_a_long_running_sum_is_the_exact_one_rounded(target):
    x = np.full(10**6, 0.1, "float32")
    x[-4:] = [1e12, -1e12, np.inf, 1]
    found = topi.cumulative_sum(x)
    assert_allclose(found[:-4], np.cumsum(x, dtype="float64")[:-4], rtol=1e-7)
    assert_allclose(found[-3:], [found[-5], np.inf, np.inf], rtol=2e-7)


def test_a_users_running_sum_of_a_half_type_does_not_stall(target):
    found = running(np.ones(600, BFLOAT16), step=lambda last, term: last - term)
    assert_array_equal(found, (1 - np.arange(600)).astype(BFLOAT16))


def test_a_scan_rounds_each_step_where_its_author_casts_it():
    found = running(np.ones(600, BFLOAT16), step=lambda last, term: (last + term).astype("bfloat16"))
    assert found[-1] == 256


def test_a_users_own_compensation_is_not_done_twice():
    @topi.operator
    def with_errors(x):
        total, error = te.placeholder(x.shape), te.placeholder(x.shape)
        totals = te.compute(x.shape, lambda t: total[t - 1] + x[t])
        errors = te.compute(x.shape, lambda t: error[t - 1] + (x[t] - (totals[t] - total[t - 1])))
        starts = [te.compute((1,), lambda t: x[t]), te.compute((1,), lambda t: te.const(0, "float32"))]
        return te.scan(starts, [totals, errors], [total, error])

    x = np.full(1000, 0.1, "float32")
    assert_array_equal(with_errors(x)[0], np.cumsum(x))


def test_a_long_running_product_does_not_drift(target):
    x = np.full(3000, 1 + 2**-23, "float32")
    x[0], x[-3:] = 1.4, [-0.0, 2, np.inf]
    found = topi.cumulative_prod(x)
    assert_allclose(found[:-1], np.cumprod(x[:-1], dtype="float64"), rtol=1e-7)
    assert np.signbit(found[-2]) and np.isnan(found[-1])


@pytest.mark.parametrize("kind", ["cpu", "reference"])
def test_a_total_has_the_same_bits_whether_or_not_its_length_is_symbolic(kind):
    def totals(x, places):
        return topi.cumulative_sum(x), topi.scatter(x[:1] * 0, places, x, reduce="sum")

    n = te.var("n")
    module = topi.compile(topi.capture(totals, te.placeholder((n,)), te.placeholder((n,), "int32")), kind)
    short, long = np.full(100, 0.1, "float32"), np.full(1000, 0.1, "float32")
    for x, wanted in ((short, np.cumsum(short)), (long, np.cumsum(long, dtype="float64").astype("float32"))):
        running, scattered = module(x, np.zeros(len(x), "int32"))
        assert_array_equal(running, wanted)
        assert scattered == wanted[-1]
