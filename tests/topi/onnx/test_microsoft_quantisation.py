"""What ONNX Runtime's quantisers write, held against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import topi
from tests.topi.onnx.against_onnxruntime import (
    Fixed,
    agrees,
    assert_agree,
    compiled,
    integers,
    normal,
    one_node,
    refused,
    rng,
    theirs,
)
from topi.onnx import InferenceError, MissingKernelError, load

BYTES = ["uint8", "int8"]


def steps(*shape):
    return np.asarray(rng.uniform(0.01, 0.03, shape), "float32")


def quantised(*shape, dtype):
    """An array, its scale and its zero point."""
    return integers(*shape, dtype=dtype), *scaling(dtype)


def scaling(dtype, factor=1):
    return Fixed(steps() * np.float32(factor)), Fixed(np.array(120 if dtype == "uint8" else -7, dtype))


def blocked(bits, depth, block_size, zeros, width=6):
    blocks = -(-depth // block_size)
    points = {
        "packed": integers(width, -(-blocks * bits // 8)),
        "real": normal(width, blocks) + 2,
        None: None,
    }
    weights = integers(width, blocks, block_size * bits // 8), steps(width, blocks), points[zeros]
    sizes = {"K": depth, "N": width, "bits": bits, "block_size": block_size}
    return [None if each is None else Fixed(each) for each in weights], sizes


@pytest.mark.parametrize(("depth", "block_size"), [(64, 32), (41, 16)])
@pytest.mark.parametrize(
    ("bits", "zeros"), [*((bits, zeros) for bits in (2, 4, 8) for zeros in (None, "packed")), (4, "real")]
)
def test_weights_in_blocks(bits, zeros, depth, block_size):
    weights, sizes = blocked(bits, depth, block_size, zeros)
    bias = [None, Fixed(normal(6))] if zeros else []
    agrees("MatMulNBits", normal(2, 3, depth), *weights, *bias, axes={0: "batch time"}, **sizes)


def test_weights_in_blocks_in_their_other_forms():
    (packed, scales, zeros), sizes = blocked(4, 64, 16, "packed")
    groups = Fixed(rng.permutation(np.arange(64, dtype="int32") // 16))
    agrees("MatMulNBits", normal(3, 64), packed, scales, None, groups, **sizes)
    # Given groups, ONNX Runtime drops the zero points. These groups are the usual ones.
    inputs = [normal(3, 64), packed, scales, zeros]
    model, feed = one_node("MatMulNBits", [*inputs, Fixed(np.sort(groups.array))], **sizes)
    assert_agree(compiled(model)(feed), theirs(*one_node("MatMulNBits", inputs, **sizes)))
    agrees("MatMulNBits", normal(64), packed.array, scales.array.ravel(), zeros.array.ravel(), **sizes)
    halves = normal(3, 64, dtype="float16"), packed, Fixed(scales.array.astype("float16"))
    agrees("MatMulNBits", *halves, tolerance=2e-3, **sizes)
    # At this level ONNX Runtime rounds the activations to 8 bits.
    agrees("MatMulNBits", normal(3, 64), packed, scales, accuracy_level=4, tolerance=2e-2, **sizes)


def test_weights_in_blocks_reach_an_override_of_matmul():
    weights, sizes = blocked(4, 32, 16, None)
    model, feed = one_node("MatMulNBits", [normal(3, 32), *weights], **sizes)
    topi.matmul.register(
        "reference", lambda a, b: topi.full((a.shape[0], b.shape[1]), 7, a.dtype), name="sevens"
    )
    try:
        assert (topi.compile(load(model), "reference")(**feed) == 7).all()
    finally:
        topi.matmul.unregister("reference", "sevens")


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gathering_from_packed_bytes(bits, has_zeros):
    table, zeros = integers(5, 48 * bits // 8), [Fixed(integers(5, -(-3 * bits // 8)))] * has_zeros
    inputs = Fixed(table), np.int64([[0, 4, -2], [3, 5, -6]]), Fixed(steps(5, 3)), *zeros
    agrees("GatherBlockQuantized", *inputs, bits=bits, block_size=16, axes={1: "batch time"})


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("along", "axis"), [(0, 1), (1, 0), (1, 1)])
def test_gathering_from_four_bits(dtype, along, axis):
    shape = (2, 20) if axis == 0 else (20, 2)
    table, zeros = (Fixed(integers(*sizes, below=16).astype(dtype)) for sizes in ((20, 20), shape))
    inputs = table, np.int32([[0, 19], [-2, 7]]), Fixed(steps(*shape)), *[zeros] * along
    agrees("GatherBlockQuantized", *inputs, block_size=16, gather_axis=along, quantize_axis=axis)


@pytest.mark.parametrize("dtype", [*BYTES, "int16"])
def test_quantising_and_back(dtype):
    agrees("QuantizeLinear", normal(3, 4), steps(), np.array(3, dtype))
    agrees("QuantizeLinear", normal(3, 4), steps(3), integers(3, dtype=dtype, below=9), axis=0)
    agrees("DequantizeLinear", integers(3, 4, dtype=dtype), steps(4), integers(4, dtype=dtype), axis=1)


@pytest.mark.parametrize(("dtype", "columns"), [("int8", ()), ("uint8", (5,))])
def test_integer_products_that_give_floats(dtype, columns):
    b, zero = Fixed(integers(8, 5, dtype=dtype, below=60)), Fixed(integers(*columns, dtype=dtype, below=60))
    agrees("DynamicQuantizeMatMul", normal(2, 3, 8), b, steps(*columns), axes={0: "batch time"})
    agrees("DynamicQuantizeMatMul", normal(2, 3, 8), b, steps(*columns), zero, normal(5))
    agrees(
        "MatMulIntegerToFloat", integers(2, 3, 8), b, steps(), steps(*columns), np.uint8(99), zero, normal(5)
    )


@pytest.mark.parametrize("is_quantised", [False, True])
@pytest.mark.parametrize("attributes", [{}, {"transA": 1, "transB": 1, "alpha": 0.5}])
def test_quantised_gemms(attributes, is_quantised):
    b = integers(16, 16, dtype="int8", below=60), steps(16), np.zeros(16, "int8")
    inputs = *quantised(16, 16, dtype="uint8"), *b, integers(16, dtype="int32", below=999)
    agrees("QGemm", *inputs, *scaling("uint8", 9) * is_quantised, **attributes)


@pytest.mark.parametrize(("direction", "columns"), [("forward", ()), ("bidirectional", (16,))])
def test_a_dynamically_quantised_lstm(direction, columns):
    sides = 1 + (direction == "bidirectional")
    w, r = (Fixed(integers(sides, depth, 16, dtype="int8") // 2) for depth in (6, 4))
    scales = [Fixed(x) for _ in "wr" for x in (steps(sides, *columns), np.zeros((sides, *columns), "int8"))]
    inputs = normal(5, 1, 6), w, r, normal(sides, 32), None, *normal(2, sides, 1, 4), None, *scales
    options = {"direction": direction, "hidden_size": 4, "outputs": 3, "axes": {0: "time"}}
    agrees("DynamicQuantizeLSTM", *inputs, tolerance=1e-4, **options)


def test_quantised_embeddings():
    tables = [integers(*shape) for shape in ((9, 8), (7, 8), (2, 8), (8,), (8,))]
    ids = integers(2, 5, dtype="int32", below=9), integers(2, 5, dtype="int32", below=2)
    inputs = *ids, *tables, np.int32(np.arange(5) < [[5], [2]]), *steps(5), *integers(5)
    agrees("QEmbedLayerNormalization", *inputs, outputs=2)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("Sigmoid", {}),
        ("LeakyRelu", {"alpha": 0.21}),
        ("GlobalAveragePool", {}),
        ("GlobalAveragePool", {"channels_last": 1}),
        ("AveragePool", {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "count_include_pad": 1}),
        ("AveragePool", {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1, "channels_last": 1}),
    ],
)
def test_qlinear_operators_of_one_operand(name, attributes, dtype):
    agrees(
        f"QLinear{name}",
        *quantised(2, 5, 6, 7, dtype=dtype),
        *scaling(dtype),
        axes={0: "batch"},
        **attributes,
    )


@pytest.mark.parametrize("dtype", BYTES)
def test_qlinear_operators_of_several_operands(dtype):
    a, b, result = quantised(9, 16, dtype=dtype), quantised(1, 16, dtype=dtype), scaling(dtype, 2)
    agrees("QLinearAdd", *a, *b, *result)
    agrees("QLinearMul", *a, *b, *result)
    agrees("QLinearConcat", *result, *a, *b, axis=0)
    agrees("QLinearWhere", normal(9, 16) > 0, *a, *b, *result)


@pytest.mark.parametrize(("opset", "axis"), [(13, -1), (13, 1), (11, 1)])
def test_a_quantised_softmax(opset, axis):
    inputs = *quantised(4, 5, 6, dtype="uint8"), Fixed(np.float32(1 / 256)), Fixed(np.uint8(0))
    agrees("QLinearSoftmax", *inputs, axis=axis, opset=opset)


def test_a_quantised_mean():
    """ONNX Runtime has its schema, and no kernel for a CPU."""
    inputs = [np.uint8([[10, 20], [30, 34]]), np.float32(0.5), np.uint8(10), np.float32(0.25), np.uint8(1)]
    (y,) = topi.onnx.dispatch(
        "QLinearReduceMean", inputs, {"axes": [1], "keepdims": 0}, domain="com.microsoft"
    )
    assert y.tolist() == [11, 45]


def test_a_quantised_convolution_with_its_channels_last():
    w = Fixed(integers(4, 3, 3, 3, dtype="int8", below=60)), Fixed(steps(4)), Fixed(np.zeros(4, "int8"))
    inputs = (
        *quantised(2, 6, 7, 3, dtype="uint8"),
        *w,
        *scaling("uint8", 9),
        integers(4, dtype="int32", below=99),
    )
    agrees("QLinearConv", *inputs, channels_last=1, pads=[1, 1, 1, 1])


def test_mistakes_are_named():
    weights, sizes = blocked(4, 64, 32, None)
    inputs = "MatMulNBits", normal(3, 64), *weights
    refused(InferenceError, "'bits' is 2, 4 or 8", *inputs, **sizes | {"bits": 3})
    refused(InferenceError, "'B' must have 7 rows", *inputs, **sizes | {"N": 7})
    refused(InferenceError, "'A' must have the shape", *inputs, **sizes | {"K": 60})
    refused(MissingKernelError, "weight_prepacked", *inputs, weight_prepacked=1, **sizes)
