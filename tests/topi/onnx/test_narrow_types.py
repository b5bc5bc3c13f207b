"""What ONNX's own cases leave out of its narrow types."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

import topi
from tests.topi.onnx.building import model, node, typed
from tests.topi.onnx.evaluating import NEWEST, result, since
from topi.onnx import InferenceError, ModelError, load
from topi.onnx.tensors import code_of

E4M3, POWERS = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def same(found, expected):
    return np.array_equal(found.astype(float), expected, equal_nan=True)


@pytest.mark.parametrize(("opset", "end"), [(21, np.nan), pytest.param(24, 240, marks=since(24))])
def test_an_infinity_saturates_as_its_opset_says(opset, end):
    x, to = np.float32([np.inf, -1e9, np.nan]), TensorProto.FLOAT8E4M3FNUZ
    assert same(result("Cast", x, to=to, opset=opset), [end, -240, np.nan])
    assert same(result("Cast", x, to=to, saturate=0, opset=opset), [np.nan] * 3)


@since(24)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_powers_of_two_round_as_asked(mode, dtype):
    def powers(x, saturate):
        return result("Cast", x, to=TensorProto.FLOAT8E8M0, round_mode=mode, saturate=saturate)

    x = (2.0 ** np.arange(-127, 127)[:, None] * [1, 1.01, 1.49, 1.5, 1.99]).astype(dtype)
    assert powers(x, 0).tobytes() == onnx.numpy_helper.to_float8e8m0(x, False, mode).tobytes()
    ends = np.array([0, 2.0**-130, 1.1 * 2.0**127, np.inf, np.nan], dtype)
    assert same(powers(ends, 1), [2.0**-127, 2.0**-127, 2.0**127, 2.0**127, np.nan])
    assert same(powers(ends, 0), [np.nan] * 5)


@pytest.mark.parametrize(
    "name", ["int4", pytest.param("uint2", marks=since(25)), pytest.param("float6_e3m2fn", marks=since(28))]
)
@pytest.mark.parametrize("is_external", [False, True])
def test_packed_initializers_are_read_from_files(name, is_external, tmp_path):
    weights = np.random.default_rng(0).integers(0, 7, 4 * 2501 + 1).astype(getattr(ml_dtypes, name))
    proto = model([node("Cast", ["w"], ["y"], to=TensorProto.FLOAT)], opset=NEWEST, w=weights)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=is_external)
    assert same(topi.compile(load(tmp_path / "m.onnx"), "reference")(), weights.astype(float))


def test_packed_data_that_is_cut_short_is_refused(tmp_path):
    proto = model([node("Identity", ["w"], ["y"])], opset=21, w=np.ones(200_001, ml_dtypes.int4))
    proto.graph.initializer[0].raw_data = bytes(100_000)
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="does not fit"):
        load(tmp_path / "m.onnx")


@pytest.mark.parametrize("dtype", [E4M3, ml_dtypes.int4])
def test_narrow_values_pass_through_the_operators_that_move_them(dtype):
    nodes = [
        node("Transpose", ["x"], ["turned"]),
        node("Pad", ["turned", "pads", "fill"], ["padded"]),
        node("Shape", ["padded"], ["shape"]),
        node(
            "ConstantOfShape", ["shape"], ["threes"], value=onnx.numpy_helper.from_array(np.array([3], dtype))
        ),
        node("Flatten", ["padded"], ["y"], axis=0),
    ]
    stored = {"pads": np.array([0, 1, 0, 0]), "fill": np.array(-2, dtype)}
    graph = load(model(nodes, [typed("x", ["n", 3], dtype)], ["y", "threes"], opset=21, **stored))
    y, threes = topi.compile(graph, "reference")(np.arange(6).reshape(2, 3).astype(dtype))
    assert y.dtype == threes.dtype == dtype
    assert same(y, [[-2, 0, 3, -2, 1, 4, -2, 2, 5]]) and same(threes, np.full((3, 3), 3))


@since(24)
def test_blocks_of_floats_take_scales_that_are_powers_of_two():
    x, scale = np.float32([[1, -3, 40, 1e4]]), np.array([[0.5, 8]], POWERS)
    y = result("QuantizeLinear", x, scale, block_size=2, output_dtype=TensorProto.FLOAT4E2M1)
    assert y.dtype == ml_dtypes.float4_e2m1fn and same(y, [[2, -6, 4, 6]])
    assert same(result("DequantizeLinear", y, scale, block_size=2, output_dtype=1), [[1, -3, 32, 48]])


def test_a_float_has_a_zero_point_for_each_row_and_may_overflow():
    x, scale, zero = np.float32([[2, 4], [8, 1e6]]), np.float32([1, 2]), np.array([1, -1], E4M3)
    y = result("QuantizeLinear", x, scale, zero, axis=0)
    assert same(y, [[3, 5], [3, 448]]) and same(
        result("DequantizeLinear", y, scale, zero, axis=0), [[2, 4], [8, 898]]
    )
    assert np.isnan(result("QuantizeLinear", x, scale, zero, axis=0, saturate=0)[1, 1])


def test_a_quantised_product_takes_floats():
    a, b, zero = (
        np.array([[1, 2], [3, 4]], E4M3),
        np.array([[1, 0.5, 0], [2, 1, -1]], E4M3),
        np.zeros((), E4M3),
    )
    rows = np.float32([1, 2]), np.zeros(2, E4M3)
    y = result("QLinearMatMul", a, *rows, b, np.float32(4), zero, np.float32(8), zero)
    assert y.dtype == E4M3 and same(y, [[2.5, 1.25, -1], [11, 5.5, -4]])


def test_special_values_are_found():
    x = np.array([1, np.nan, -np.inf], ml_dtypes.float8_e5m2)
    assert result("IsNaN", x).tolist() == [False, True, False]
    assert result("IsInf", x, detect_positive=0).tolist() == [False, False, True]


@since(26)
def test_bits_are_kept_between_types_of_one_width():
    assert same(result("BitCast", np.uint8([0x38, 0xC0]), to=code_of(np.dtype(E4M3))), [1, -2])
    assert same(result("BitCast", np.array([-1, 2], ml_dtypes.int4), to=TensorProto.FLOAT4E2M1), [-6, 1])
    with pytest.raises(InferenceError, match="number of bits"):
        result("BitCast", np.uint8([1]), to=TensorProto.INT4)
