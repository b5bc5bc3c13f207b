"""An infinity or a NaN reaches only the outputs whose definition reads it."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import topi
from genericfunc import Target


def by_definition(x, w, stride, padding, extra, groups, dilation):
    """Each element of a batch of lines adds its products with the filters."""
    (batch, channels, length), (_, filters, size) = x.shape, w.shape
    whole = np.zeros((batch, groups, filters, (length - 1) * stride + (size - 1) * dilation + 1 + extra))
    with np.errstate(invalid="ignore"):
        for c, i, k in itertools.product(range(channels), range(length), range(size)):
            whole[:, c * groups // channels, :, i * stride + k * dilation] += x[:, c, i, None] * w[c, :, k]
    return whole.reshape(batch, groups * filters, -1)[..., padding : whole.shape[-1] - padding]


def check_transposed(channels, filters, size, *geometry):
    random = np.random.default_rng(0)
    x = random.uniform(1, 2, (3, channels, 7)).astype("float32")
    w = random.uniform(1, 2, (channels, filters, size)).astype("float32")
    spoilt = w.copy()
    x[1, 0, 3], spoilt[0, 0, 0], spoilt[-1, -1, -1] = np.inf, np.inf, np.nan
    for weight in (w, spoilt):
        found = topi.conv_transpose1d(x, weight, None, *geometry)
        assert_allclose(found, by_definition(x, weight, *geometry), rtol=1e-5)


@pytest.mark.parametrize(
    "call", [(3, 4, 3, 2, 1, 1, 1, 1), (4, 2, 3, 1, 0, 0, 2, 2), (2, 1, 4, 3, 2, 0, 2, 1)], ids=str
)
def test_a_transposed_convolution_multiplies_only_elements_that_meet(target, call):
    check_transposed(*call)


@pytest.mark.long
def test_every_stride_and_dilation_of_a_transposed_convolution_finds_its_phases():
    with Target("reference"):
        for size, stride, dilation in itertools.product((1, 2, 5), (1, 2, 3, 4), (1, 2, 3, 6)):
            check_transposed(2, 2, size, stride, size // 2, max(stride, dilation) - 1, 1, dilation)


def test_an_infinite_weight_reaches_only_its_own_part_of_a_strided_gradient():
    w = np.array([[[1, np.inf, 1]]] * 2, "float32")
    found = topi.grad(lambda x: topi.sum(topi.conv1d(x, w, stride=2)))(np.ones((1, 6), "float32"))
    assert_array_equal(found, [[2, np.inf, 4, np.inf, 2, 0]])


def test_interpolation_passes_over_a_sample_with_no_weight(target):
    found = topi.interpolate(np.array([[[1, np.inf, 3]]], "float32"), 5, mode="linear", align_corners=True)
    assert_array_equal(found[0, 0], [1, np.inf, np.inf, np.inf, 3])


@pytest.mark.parametrize(("weight", "scale", "pixel"), [(1e30, 1e10, 1e-20), (1e-30, 1e-20, 1e30)])
def test_a_batch_norm_is_not_folded_into_weights_that_cannot_hold_it(weight, scale, pixel):
    def layer(x):
        w, (mean, variance, gain) = np.full((1, 1, 1), weight, "float32"), np.float32([[0], [1], [scale]])
        return topi.batch_norm(topi.conv1d(x, w), mean, variance, gain, eps=0.0)

    x = np.full((1, 1, 4), pixel, "float32")
    assert_allclose(topi.compile(topi.capture(layer, x))(x), weight * scale * pixel, rtol=1e-6)
