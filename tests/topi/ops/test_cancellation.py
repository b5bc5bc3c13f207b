"""Statistics keep their digits where a row's spread is small beside its mean."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import topi

NORMS = {
    "layer_norm": lambda x: topi.layer_norm(x, x.shape[1], eps=1e-30),
    "group_norm": lambda x: topi.group_norm(x.reshape(len(x), 2, -1), 1, eps=1e-30).reshape(x.shape),
    "batch_norm": lambda x: topi.batch_norm(x.T, None, None, training=True, eps=1e-30).T,
}


def rows():
    """Three that are constant, two whose spread is in the last places, and one that starts with an outlier."""
    noise = np.random.default_rng(0).standard_normal((3, 770))
    varied = [1e6 + noise[0] / 8, np.where(np.arange(770) == 9, 3.3000003, 3.3), [1e8, *noise[2, 1:]]]
    return np.array([*(np.full(770, each) for each in (3.3, -1e-7, 3e38)), *varied], "float32")


def deviations(x):
    shifted = x.astype("float64") - x[:, 1:2]
    return shifted - shifted.mean(1, keepdims=True)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_gives_zeros_for_a_constant_row_and_keeps_a_small_spread(target, name):
    found, exact = NORMS[name](rows()), deviations(rows())
    assert_array_equal(found[:3], 0)
    assert_allclose(found[3:], exact[3:] / exact[3:].std(1, keepdims=True), rtol=2e-6, atol=1e-7)


def test_a_variance_is_zero_for_a_constant_row_and_keeps_a_small_spread(target):
    assert_allclose(topi.var(rows(), 1), deviations(rows()).var(1), rtol=2e-6)


def test_the_gradients_of_a_norm_and_of_a_deviation_keep_a_small_spread():
    x, g = rows()[:5], np.random.default_rng(1).standard_normal((5, 770), "float32")
    exact = deviations(x)
    scale = (exact.var(1, keepdims=True) + 1e-30) ** -0.5
    standard = exact * scale
    wanted = g - g.mean(1, keepdims=True) - standard * (g * standard).mean(1, keepdims=True)
    assert_allclose(topi.grad(lambda x: topi.sum(NORMS["layer_norm"](x) * g))(x) / scale, wanted, atol=1e-5)
    assert_allclose(topi.grad(lambda x: topi.sum(topi.std(x, 1)))(x), standard / 770, rtol=1e-5, atol=1e-9)


def test_the_squares_of_bfloat16_do_not_overflow_in_a_norm(target):
    x = np.array([[3e38, -3e38], [1e20, 1e20], [-2, 2]], ml_dtypes.bfloat16)
    assert topi.layer_norm(x, 2).tolist() == [[1, -1], [0, 0], [-1, 1]]
    assert topi.rms_norm(x, 2).tolist() == [[1, -1], [1, 1], [-1, 1]]
    of_weight = topi.jit(topi.grad(lambda w, x: topi.sum(topi.rms_norm(x, 2, w))))(
        np.ones(2, "float32"), x[:2]
    )
    assert_allclose(of_weight, [2, 0], atol=1e-6)
