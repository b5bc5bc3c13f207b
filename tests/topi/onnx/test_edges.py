"""Special values and odd attributes. Where the standard leaves room, the expected values are ONNX Runtime's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.numpy_helper import from_array

import topi
from tests.topi.onnx.building import model, node, typed
from tests.topi.onnx.evaluating import compiled, drawn, outputs, result, since

F, GREATEST = np.float32, np.finfo("float32").max


@pytest.mark.parametrize("route", ["constant", "input", "fused"])
def test_pow_by_a_half_is_not_a_square_root(target, route):
    inputs, x, half = [typed("x", [4])], F([-np.inf, -0.0, 4, -1]), {"half": F(0.5)}
    nodes = [node("Pow", ["x", "e" if route == "fused" else "half"], ["y"])]
    if route == "fused":
        inputs = [typed("x", ["n"])]
        nodes += [
            node("Shape", ["x"], ["s"]),
            node("ConstantOfShape", ["s"], ["e"], value=from_array(F([0.5]))),
        ]
    if route == "input":
        inputs.append(typed("half", []))
    module = topi.compile(topi.onnx.load(model(nodes, inputs, **half)))
    y = module(x, **(half if route == "input" else {}))
    assert_array_equal(y, [np.inf, 0, 2, np.nan])
    assert not np.signbit(y[1])


def test_a_bound_of_clip_that_is_left_out_is_the_last_finite_number_and_nan_is_none():
    x = F([-np.inf, 0, np.inf, np.nan])
    assert_array_equal(result("Clip", x, None, F(1)), [-GREATEST, 0, 1, np.nan])
    assert_array_equal(result("Clip", x, F(np.nan), F(1)), [-np.inf, 0, 1, np.nan])


def test_the_mean_of_nothing_is_zero():
    assert result("ReduceMean", np.ones((2, 0), F), [1]).tolist() == [[0], [0]]
    mean = compiled("ReduceMean", [1, "n"], [1])
    assert [mean(np.full((1, n), 3, F)).item() for n in (0, 2)] == [0, 3]


@pytest.mark.parametrize("length", [5, "n"])
def test_a_slice_may_have_the_greatest_step(length):
    most, x = 2**63 - 1, np.arange(5, dtype=F)
    assert compiled("Slice", [length], [1], [most], [0], [most])(x).tolist() == [1]
    assert compiled("Slice", [length], [-1], [-most], [0], [-most])(x).tolist() == [4]


def test_odd_lists_of_axes_and_attributes_are_taken():
    x = np.ones((1, 2, 1), F)
    assert result("Squeeze", x, np.zeros(0, int)).shape == (2,)
    assert result("Squeeze", x, [0, -3]).shape == (2, 1)
    assert result("MaxPool", F([[[1, 2, 3]]]), kernel_shape=[2], auto_pad="").tolist() == [[[2, 3]]]
    assert np.signbit(result("Pad", F([1]), pads=[1, 0], value=-0.0, opset=10)[0])


def test_a_range_is_counted_in_float64():
    assert result("Range", F(0), F(0.3), F(0.1)).size == 4


def test_a_neighbour_with_no_weight_is_not_read(target):
    x = F([[[[1, np.inf, 3]]]])
    resize = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    (y,) = topi.onnx.dispatch("Resize", [x, None, F([1, 1, 1, 2])], resize)
    assert y.ravel().tolist() == [1, np.inf, np.inf, np.inf, 3, 3]
    assert result("GridSample", x, F([[[[-1, 0], [1, 0]]]]), align_corners=1).ravel().tolist() == [1, 3]


def test_a_linear_blend_of_integers_is_cut_and_keeps_a_flat_image():
    assert result("Resize", np.int8([0, -3]), None, F([2]), mode="linear").tolist() == [0, 0, -2, -3]
    assert (result("Resize", np.full((3, 7), 255, "uint8"), None, None, [17, 23], mode="linear") == 255).all()


def test_an_lstm_clips_only_its_gates_and_a_sequence_of_no_length_ends_in_zeros():
    w, start = np.zeros((1, 4, 1), F), np.full((1, 2, 1), 8, F)
    _, h, c = outputs(
        "LSTM", np.ones((1, 2, 1), F), w, w, None, np.int32([1, 0]), start, start, clip=0.5, count=3
    )
    assert_allclose(h.ravel(), [np.tanh(4) / 2, 0], rtol=1e-6)
    assert c.ravel().tolist() == [4, 0]


def test_batch_normalization_trains_before_opset_14():
    x, one = F([[1], [5]]), F([1])
    found = outputs("BatchNormalization", x, one, one, one, one, epsilon=0.0, momentum=0.5, opset=9, count=5)
    assert [output.ravel().tolist() for output in found] == [[0, 2], [2], [2.5], [3], [0.5]]


def test_a_lone_element_of_an_aligned_grid_is_its_last_corner():
    grid = result("AffineGrid", F([[[1, 0, 0], [0, 1, 0]]]), [1, 1, 1, 2], align_corners=1)
    assert grid.tolist() == [[[[-1, 1], [1, 1]]]]


@since(23)
def test_a_negative_softcap_caps_nothing():
    q = drawn(1, 1, 3, 4)
    assert_array_equal(result("Attention", q, q, q, softcap=-1.0), result("Attention", q, q, q))


def test_a_constant_channel_is_normalised_to_zero():
    x, one = np.full((3, 1, 7, 11), 1234.567, F), F([1])
    training = {"training_mode": 1, "epsilon": 1e-12, "count": 3}
    assert not result("MeanVarianceNormalization", x).any()
    assert not result("BatchNormalization", x, one, 0 * one, one, one, **training).any()


def test_a_window_that_is_too_long_by_less_than_a_stride_is_kept():
    x, window = F([[[[1, 2, 3, 4, 9], [5, 6, 7, 8, 9]]]]), {"kernel_shape": [3, 2], "strides": [2, 2]}
    assert result("MaxPool", x, **window).tolist() == [[[[6, 8]]]]
    assert result("LpPool", x, p=1, **window).tolist() == [[[[14, 22]]]]
    assert_allclose(result("AveragePool", x, count_include_pad=1, opset=19, **window), [[[[14 / 4, 22 / 4]]]])
    assert_allclose(result("AveragePool", x, count_include_pad=1, opset=17, **window), [[[[14 / 6, 22 / 6]]]])
    with pytest.raises(topi.onnx.InferenceError, match="does not fit"):
        result("MaxPool", x, kernel_shape=[4, 2], strides=[2, 2])
