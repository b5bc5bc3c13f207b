import numpy as np
import pytest

import topi
from tests.topi.onnx.building import model, node, typed
from tests.topi.onnx.evaluating import assert_close, compiled, drawn, result, since
from topi.onnx import InferenceError, load


def softmax(rows):
    return np.exp(rows) / np.exp(rows).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("op_type", "of_rows"),
    [
        ("Softmax", softmax),
        ("LogSoftmax", lambda rows: np.log(softmax(rows))),
        ("Hardmax", lambda rows: rows == rows.max(-1, keepdims=True)),
    ],
)
def test_a_row_is_all_the_last_axes_before_opset_13(op_type, of_rows):
    old, new = (compiled(op_type, ["batch", "length", 4], opset=opset) for opset in (11, 13))
    for x in (drawn(2, 3, 4), drawn(1, 5, 4)):
        assert_close(old(x), of_rows(x.reshape(len(x), -1)).reshape(x.shape))
        assert_close(new(x), of_rows(x))


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
def test_rows_may_be_empty(op_type):
    assert result(op_type, drawn(2, 0)).shape == (2, 0)


@pytest.mark.parametrize(
    "op_type",
    ["Elu", pytest.param("Celu", marks=since(28)), "Softplus", "Mish", "HardSwish", "Swish", "Gelu"],
)
def test_large_inputs_do_not_overflow_and_nan_stays(op_type):
    assert_close(result(op_type, np.float16([60000, np.nan])), [60000, np.nan], "float16")


def test_elu_keeps_its_digits_near_zero():
    np.testing.assert_allclose(result("Elu", np.float32([-1e-10])), [-1e-10], rtol=1e-6)


def test_integers_keep_their_type():
    assert_close(result("Shrink", np.int8([-5, 1, 5]), lambd=1.5, bias=1.5), [-3, 0, 3], "int8")
    assert_close(result("PRelu", np.int32([-2, 2]), np.int32([3])), [-6, 2], "int32")
    assert_close(result("PRelu", np.uint32([2]), np.uint32([3])), [2], "uint32")


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("PRelu", [drawn(3), drawn(2, 3)], {}, "does not broadcast"),
        ("SwiGLU", [drawn(3), drawn(1)], {}, "one shape"),
        ("GeGLU", [drawn(3), drawn(3)], {"approximate": "fast"}, "approximate"),
        ("Softmax", [drawn(3)], {"axis": 1}, "out of range"),
        ("Celu", [drawn(3)], {"alpha": 0.0}, "cannot be 0"),
    ],
)
def test_bad_input_is_refused(op_type, inputs, attributes, message):
    with pytest.raises(InferenceError, match=message):
        result(op_type, *inputs, **attributes)


def test_a_half_softmax_rounds_each_step_on_every_target(target):
    x = (3 * drawn(24, 6)).astype("float16")
    powers = np.exp((x - x.max(-1, keepdims=True)).astype("float32")).astype("float16")
    expected = powers / powers.sum(-1, np.float32, keepdims=True).astype("float16")
    found = topi.compile(load(model([node("Softmax", ["x"], ["y"])], [typed("x", x.shape, x.dtype)])))(x)
    assert (found == expected).mean() > 0.97  # An exponential's last bit may tip a rounding.
