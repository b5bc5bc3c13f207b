"""Results that random draws seldom reach."""

import numpy as np
import pytest

import topi
from genericfunc import Target
from topi.ops import sorting

NAN, INF = np.nan, np.inf


def same(found, expected):
    np.testing.assert_array_equal(found, expected)


def test_argmax_takes_the_first_and_nan_wins(target):
    x = np.array([[1, 5, 5, 0], [INF, NAN, 0, NAN], [-INF] * 4, [INF] * 4], np.float32)
    same(topi.argmax(x, 1), [1, 1, 0, 0])
    same(topi.argmin(x, 1), [3, 1, 0, 0])


def test_half_types_accumulate_in_float32(target):
    ones = np.ones(4096, np.float16)
    assert topi.cumulative_sum(ones)[-1] == 4096
    assert topi.mean(ones * 1000) == 1000


def test_the_variance_keeps_its_digits_far_from_zero(target):
    assert topi.var(np.array([1, 2, 3, 4], np.float32) + 1e6) == 1.25


def test_logarithms_of_sums_take_infinities_and_huge_numbers(target):
    x = np.array([[-INF, -INF], [INF, INF], [INF, -INF], [1e30, 0], [-1e30, -INF], [NAN, INF]], np.float32)
    expected = np.array([-INF, INF, INF, 1e30, -1e30, NAN], np.float32)
    same(topi.logsumexp(x, 1), expected)
    same(topi.logaddexp(x[:, 0], x[:, 1]), expected)


def test_a_bound_beyond_an_integer_type_clips_nothing():
    same(topi.clip(np.array([0, 255], np.uint8), -5, 300), [0, 255])


def test_concat_promotes_all_its_arrays_at_once():
    arrays = [np.ones(1, dtype) for dtype in ("int8", "uint8", "float16")]
    assert topi.concat(arrays).dtype == np.concat(arrays).dtype


def test_hundreds_of_arrays_can_be_stacked():
    arrays = [np.full(2, each) for each in range(200)]
    same(topi.stack(arrays), arrays)


def test_nan_sorts_above_every_number_and_ties_keep_their_order():
    x = np.array([1, NAN, INF, 1, NAN, -0.0, 0.0])
    same(topi.argsort(x), [5, 6, 0, 3, 2, 1, 4])
    same(topi.argsort(x, descending=True), [1, 4, 2, 0, 3, 5, 6])
    same(topi.topk(x, 3, largest=False).indices, [5, 6, 0])


def test_a_sort_with_no_axis_flattens(x):
    same(topi.sort(-x, None), np.sort(-x, None))


@pytest.mark.cuda
@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize(("name", "args"), [("sort", ()), ("argsort", ()), ("topk", (2,))])
def test_the_sorts_for_cuda_agree_with_the_definitions(x, name, args, axis):
    operator, x = getattr(sorting, name), x * 5 % 7
    expected = operator(x, *args, axis)
    with Target("cuda"), topi.fallback("raise"):
        same(operator(x, *args, axis), expected)


def test_importing_topi_loads_no_plugin_and_no_device_library(python):
    script = """
        import sys, topi
        heavy = "cupy pyopencl torch ml_dtypes targets.cpu targets.cuda targets.opencl targets.reference"
        print([name for name in heavy.split() if name in sys.modules])
    """
    assert python(script) == ["[]"]
