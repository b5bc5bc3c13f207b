import numpy as np
import pytest

from tests.topi.onnx.evaluating import assert_close, drawn, outputs, result
from topi.onnx import InferenceError

TRAINING = {"domain": "ai.onnx.preview.training", "opset": 1}


def test_an_ignored_label_adds_neither_loss_nor_weight():
    x = np.float32([[-np.inf, np.nan], [-1, -3]])
    assert_close(result("NegativeLogLikelihoodLoss", x, [-100, 1], ignore_index=-100), 3)


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_names_no_class_is_an_error(label):
    with pytest.raises(IndexError):
        result("SoftmaxCrossEntropyLoss", drawn(1, 3), [label])


def test_half_losses_are_summed_in_float32():
    x, weights = np.float16([[0, -40000]] * 2), np.float16([1, 2])
    loss, logarithms = outputs("SoftmaxCrossEntropyLoss", x, [1, 1], weights, count=2)
    assert_close(loss, 40000, "float16")
    assert_close(logarithms, x, "float16")


def test_adam_corrects_its_bias_after_the_first_step():
    x, gradient, zeros = np.float32([1, 1]), np.float32([4, -2]), np.float32([0, 0])
    moved, mean, squares = outputs(
        "Adam", 0.1, 1, x, gradient, zeros, zeros, alpha=0.5, beta=0.75, **TRAINING
    )
    assert_close(moved, [0.9, 1.1])
    assert_close(mean, [2, -1])
    assert_close(squares, [4, 1])


def test_momentum_scales_the_gradient_after_the_first_step():
    attributes = {"alpha": 0.5, "beta": 0.25, "mode": "standard", "norm_coefficient": 0.0, **TRAINING}
    assert [outputs("Momentum", 1.0, t, 0.0, 4.0, 2.0, **attributes)[1] for t in (0, 1)] == [5, 2]


def test_bad_input_is_refused():
    with pytest.raises(InferenceError, match="3 tensors for each"):
        result("Adagrad", 0.1, 0, drawn(2), drawn(2), **TRAINING)
    with pytest.raises(InferenceError, match="takes the shapes"):
        result("NegativeLogLikelihoodLoss", drawn(2, 3), [0])
    with pytest.raises(InferenceError, match="each of 3 classes"):
        result("NegativeLogLikelihoodLoss", drawn(1, 3), [0], drawn(2))
    with pytest.raises(InferenceError, match="reduction"):
        result("SoftmaxCrossEntropyLoss", drawn(1, 3), [0], reduction="max")
