"""The keyword-only options that go beyond PyTorch's signatures."""

import numpy as np
import pytest

import topi
from genericfunc import ArgumentError, InvalidValueError, Target

RAMP = np.arange(4, dtype="float32")[None, None]


@pytest.fixture(autouse=True)
def _on_reference():
    with Target("reference"):
        yield


def test_an_average_pool_may_be_dilated():
    assert topi.avg_pool1d(RAMP**2, 2, 1, dilation=2).tolist() == [[[2, 5]]]


def test_a_transposed_convolution_may_be_cropped_unevenly():
    whole = topi.conv_transpose1d(RAMP, RAMP, stride=2)
    cropped = topi.conv_transpose1d(RAMP, RAMP, stride=2, padding=1, end_padding=3)
    np.testing.assert_array_equal(cropped, whole[..., 1:-3])


def test_an_override_that_takes_a_number_for_the_diagonal_is_never_given_an_array():
    x = np.ones((3, 3), "float32")
    with Target("cpu"), topi.tril.scoped("cpu", lambda x, k=0: topi.zeros_like(x)):
        assert not topi.tril(x, 1).any()
        np.testing.assert_array_equal(topi.tril(x, offset=np.array(1)), np.tril(x, 1))
        with pytest.raises(ArgumentError, match="'k' must be an integer"):
            topi.tril(x, np.array(1))


def test_a_diagonal_may_be_an_array():
    x = np.ones((3, 3), "float32")
    np.testing.assert_array_equal(topi.triu(x, -1, offset=np.array(2)), np.triu(x, 1))
    np.testing.assert_array_equal(
        topi.grad(lambda x: topi.sum(topi.tril(x, offset=np.array(-1))))(x), np.tril(x, -1)
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"size": 6, "coordinates": "asymmetric", "rounding": "ceil"}, [0, 1, 2, 2, 3, 3]),
        ({"scale_factor": [(3, 2)], "coordinates": "asymmetric", "rounding": "floor"}, [0, 0, 1, 2, 2, 3]),
        ({"scale_factor": 0.5, "coordinates": "half_pixel", "mode": "linear"}, [0.5, 2.5]),
        ({"size": 2, "coordinates": "align_corners", "mode": "cubic"}, [0, 3]),
    ],
)
def test_interpolate_places_samples_by_onnxs_coordinates(options, expected):
    assert topi.interpolate(RAMP[0, 0], axes=[0], **options).tolist() == expected


def test_a_region_of_interest_gives_no_gradient_to_what_it_fills():
    def cropped(x):
        roi = np.float32([0.5, 1.5])
        return topi.interpolate(x, 3, mode="linear", coordinates="tf_crop_and_resize", roi=roi, fill_value=9)

    assert cropped(RAMP).tolist() == [[[1.5, 3, 9]]]
    assert np.asarray(topi.grad(lambda x: topi.sum(cropped(x)))(RAMP)).tolist() == [[[0, 0.5, 0.5, 1]]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 2, "axes": [0]}, ArgumentError, "need 'coordinates'"),
        ({"size": 2, "coordinates": "half_pixl"}, InvalidValueError, "half_pixel"),
        ({"coordinates": "half_pixel"}, ArgumentError, "a 'size' or a 'scale_factor'"),
        ({"size": 2, "coordinates": "tf_crop_and_resize"}, topi.ShapeError, "'roi'"),
        ({"size": 2, "coordinates": "asymmetric", "cubic_coefficient": -0.5}, ArgumentError, "for 'cubic'"),
        ({"size": 2, "scale_factor": -1, "coordinates": "asymmetric"}, InvalidValueError, "positive"),
    ],
)
def test_mistakes_in_onnxs_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        topi.interpolate(RAMP, **options)
