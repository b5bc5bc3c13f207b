import numpy as np
import pytest
from onnx import TensorProto

import topi
from tests.topi.onnx.building import model, node, typed
from tests.topi.onnx.evaluating import assert_close, compiled, drawn, result
from topi.onnx import InferenceError, load


@pytest.mark.parametrize("exponent", [1, 2, 3, 0.5, -1.5, 0.1])
def test_a_constant_exponent_gives_the_same_power(exponent):
    x = np.abs(drawn(5))
    assert_close(compiled("Pow", ["n"], np.float64(exponent))(x), x.astype(float) ** exponent)


@pytest.mark.parametrize(("exponent", "calls_pow"), [(2, False), (3, False), (0.5, False), (2.5, True)])
def test_small_constant_powers_need_no_pow(exponent, calls_pow):
    graph = load(model([node("Pow", ["x", "e"], ["y"])], [typed("x", [4])], e=np.float32(exponent)))
    (power,) = (call for call in graph.nodes if call.operator is topi.pow)
    args, kwargs = power.call.rebuilt(power.placeholders())
    assert ("pow" in str(topi.pow(*args, **kwargs).op.body[0])) == calls_pow


def test_a_constant_exponent_still_broadcasts():
    assert compiled("Pow", [3], np.float32([[2]]))(np.float32([1, 2, 3])).tolist() == [[1, 4, 9]]


@pytest.mark.parametrize("dtype", ["float32", "uint64", "int8"])
def test_powers_of_integers_are_exact(dtype):
    found = result("Pow", np.int64([3, -7]), np.array([39, 21], dtype))
    assert found.dtype == "int64" and found.tolist() == [3**39, (-7) ** 21]


def test_an_integer_to_a_fractional_power_is_truncated():
    assert result("Pow", np.int32([10, 2]), np.float32([0.5, -1])).tolist() == [3, 0]


def test_division_and_remainders_round_as_specified():
    a, b = np.int8([-7, 7, -7]), np.int8([2, -2, -2])
    assert result("Div", a, b).tolist() == [-3, -3, 3]
    assert result("Mod", a, b).tolist() == [1, -1, -1]
    assert result("Mod", a, b, fmod=1).tolist() == [-1, 1, -1]


def test_clip_takes_attributes_before_opset_11():
    x = np.float32([-np.inf, 0, 2, np.nan])
    np.testing.assert_array_equal(result("Clip", x, opset=9, max=1.0), [np.finfo("f").min, 0, 1, np.nan])
    assert_close(result("Clip", np.float16([-3, 3]), opset=9, min=0.0), [0, 3], "float16")


def test_half_types_are_summed_in_float32():
    big = np.float16([60000])
    assert_close(result("Mean", big, big), [60000], "float16")
    assert_close(result("Sum", big, big, -big), [60000], "float16")


def test_erf_of_integers_keeps_their_type():
    assert_close(result("Erf", np.int32([-9, 0, 1, 9]), opset=9), [-1, 0, 0, 1], "int32")


def test_is_inf_may_detect_nothing():
    assert result("IsInf", [np.inf, -np.inf], detect_negative=0, detect_positive=0).tolist() == [False] * 2


@pytest.mark.parametrize(
    ("op_type", "inputs", "keywords", "message"),
    [
        ("Mod", [1.0, 2.0], {"opset": 13}, "fmod=1"),
        ("Mod", [1, 2], {"fmod": 2}, "0 or 1"),
        ("BitShift", [np.uint8(1), np.uint8(2)], {"direction": "UP"}, "direction"),
        ("BitCast", [1.0], {"to": TensorProto.INT32}, "number of bits"),
        ("Clip", [[1.0, 2.0], [0.0, 1.0]], {}, "must be a scalar"),
        ("Max", [[1.0, 2.0], [0.0, 1.0, 2.0]], {}, "broadcast"),
    ],
)
def test_bad_input_is_refused(op_type, inputs, keywords, message):
    with pytest.raises(InferenceError, match=message):
        result(op_type, *inputs, **keywords)
