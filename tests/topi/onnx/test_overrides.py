"""An override of a public operator is reached from each ONNX operator that means it."""

import contextlib
import inspect
from pathlib import Path

import numpy as np
import pytest

import topi
from genericfunc import Target
from tests.topi.onnx.building import model, node, typed
from tests.topi.onnx.evaluating import drawn, outputs
from tools.onnx_cases import check, convertible_cases, operators_recorded
from topi.onnx.registry import newest_opset

MEANINGS = """
Abs:abs Acos:acos Acosh:acosh Add:add And:logical_and ArgMax:argmax ArgMin:argmin Asin:asin Asinh:asinh Atan:atan
Atanh:atanh Attention:scaled_dot_product_attention AveragePool:avg_pool1d,avg_pool2d,avg_pool3d
BatchNormalization:batch_norm BitShift:bitwise_left_shift,bitwise_right_shift BitwiseAnd:bitwise_and
BitwiseNot:bitwise_invert BitwiseOr:bitwise_or BitwiseXor:bitwise_xor Cast:astype CastLike:astype
CausalConvWithState:conv1d Ceil:ceil Celu:expm1 CenterCropPad:pad Clip:clip Compress:take Concat:concat Conv:conv2d
ConvInteger:quantized_conv2d ConvTranspose:conv_transpose1d,conv_transpose2d,conv_transpose3d Cos:cos Cosh:cosh
CumProd:cumulative_prod CumSum:cumulative_sum DeformConv:conv1d DepthToSpace:permute_dims DequantizeLinear:dequantize
Div:divide DynamicQuantizeLinear:quantize Einsum:einsum Elu:expm1 Equal:equal Exp:exp Expand:broadcast_to Expm1:expm1
Flatten:reshape Floor:floor GRU:matmul Gather:take GatherElements:take_along_axis GatherND:take GeGLU:gelu Gelu:gelu
Gemm:linear,matmul GlobalAveragePool:mean GlobalMaxPool:max Greater:greater GreaterOrEqual:greater_equal
GroupNormalization:group_norm GroupedMatMul:matmul HardSigmoid:clip HardSwish:clip Hardmax:argmax
InstanceNormalization:group_norm IsInf:isinf IsNaN:isnan LRN:avg_pool2d LSTM:matmul LayerNormalization:layer_norm
LeakyRelu:leaky_relu Less:less LessOrEqual:less_equal LinearAttention:matmul Log:log Log1p:log1p
LogSoftmax:log_softmax LpNormalization:sum LpPool:avg_pool2d MatMul:matmul MatMulInteger:quantized_matmul Max:maximum
MaxPool:max_pool1d,max_pool2d,max_pool3d MaxUnpool:scatter Mean:add MeanVarianceNormalization:std Min:minimum
Mish:softplus Mod:remainder Mul:multiply Neg:negative NegativeLogLikelihoodLoss:take_along_axis NonZero:scatter
NonMaxSuppression:non_max_suppression_padded Not:logical_not OneHot:where Or:logical_or PRelu:where Pad:pad Pow:pow
QLinearConv:quantized_conv2d QLinearMatMul:quantized_matmul QuantizeLinear:quantize RMSNormalization:rms_norm
RNN:matmul Reciprocal:reciprocal ReduceL1:sum ReduceL2:sum ReduceLogSum:sum ReduceLogSumExp:logsumexp ReduceMax:max
ReduceMean:mean ReduceMin:min ReduceProd:prod ReduceSum:sum ReduceSumSquare:sum Relu:relu Reshape:reshape
Resize:interpolate ReverseSequence:take_along_axis Round:round Scatter:scatter ScatterElements:scatter
ScatterND:scatter Selu:expm1 Sigmoid:sigmoid Sign:sign Sin:sin Sinh:sinh Softmax:softmax
SoftmaxCrossEntropyLoss:log_softmax Softplus:softplus SpaceToDepth:permute_dims Sqrt:sqrt Sub:subtract Sum:add
SwiGLU:silu Swish:silu Tan:tan Tanh:tanh TensorScatter:scatter Tile:tile TopK:topk Transpose:permute_dims
Trilu:tril,triu Unique:unique_padded Unsqueeze:expand_dims Upsample:interpolate Where:where Xor:logical_xor
ai.onnx.preview.FlexAttention:scaled_dot_product_attention
"""
ROWS = [(row.split(":")[0], name) for row in MEANINGS.split() for name in row.split(":")[1].split(",")]
NEWER_OPTIONS = {
    "avg_pool2d": {"dilation"},
    "conv_transpose2d": {"end_padding"},
    "interpolate": {
        "coordinates",
        "axes",
        "rounding",
        "cubic_coefficient",
        "exclude_outside",
        "roi",
        "fill_value",
    },
}
PAGE = Path(__file__).parents[3] / "docs" / "onnx-operators.md"


@contextlib.contextmanager
def overridden(name, without=()):
    """Gives the list of the override's calls."""
    operator, calls = getattr(topi, name), []

    def override(*args, **kwargs):
        calls.append(kwargs)
        return operator(*args, **kwargs)

    if without:
        known = operator.signature.parameters.values()
        override.__signature__ = inspect.Signature([option for option in known if option.name not in without])
    operator.register("reference", override, name="spy")
    try:
        yield calls
    finally:
        operator.unregister("reference", "spy")


@pytest.mark.parametrize(("op_type", "name"), ROWS)
def test_an_override_is_reached_from_the_standards_own_case(op_type, name):
    usable = convertible_cases(op_type)
    if not usable and newest_opset("") < 29:
        pytest.skip("The installed onnx has no case for it.")
    case = next(case for case in usable if getattr(topi, name) in operators_recorded(case))
    with overridden(name) as calls:
        check(case, "reference")
    assert calls
    assert f"`{name}`" in next(
        row for row in PAGE.read_text().splitlines() if row.startswith(f"| {op_type} |")
    )


IMAGE, CORNER = drawn(1, 2, 5, 6), np.array([[[[1, 0]]]])
UNEVEN = {"kernel_shape": [3, 3], "pads": [0, 2, 1, 0]}
DOUBLED, STRETCHED = [IMAGE, None, np.float32([1, 1, 2, 3])], [IMAGE, None, None, np.array([1, 2, 7, 4])]


@pytest.mark.parametrize(
    ("name", "op_type", "inputs", "attributes"),
    [
        ("max_pool2d", "MaxPool", [IMAGE], UNEVEN),
        ("avg_pool2d", "AveragePool", [IMAGE], UNEVEN),
        ("avg_pool2d", "LpPool", [IMAGE], UNEVEN),
        ("conv_transpose2d", "ConvTranspose", [IMAGE, drawn(2, 1, 3, 3)], UNEVEN),
        ("pad", "Pad", [IMAGE, np.array([0, 0, -1, 2] * 2), np.float32(3)], {}),
        ("take_along_axis", "GatherElements", [IMAGE, CORNER], {"axis": 3}),
        ("scatter", "ScatterElements", [IMAGE, CORNER, drawn(1, 1, 1, 2)], {"axis": 3}),
        ("interpolate", "Resize", DOUBLED, {}),
        (
            "interpolate",
            "Resize",
            DOUBLED,
            {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        ),
        (
            "interpolate",
            "Resize",
            DOUBLED,
            {"mode": "cubic", "coordinate_transformation_mode": "align_corners"},
        ),
        ("interpolate", "Resize", STRETCHED, {"mode": "linear"}),
        ("softmax", "Softmax", [IMAGE.astype("float16")], {}),
    ],
)
def test_an_override_without_the_newer_options_is_reached_and_changes_no_result(
    name, op_type, inputs, attributes
):
    (expected,) = outputs(op_type, *inputs, **attributes)
    with overridden(name, NEWER_OPTIONS.get(name, ())) as calls:
        (found,) = outputs(op_type, *inputs, **attributes)
    assert calls
    np.testing.assert_allclose(found, expected, atol=20 * np.finfo(found.dtype).eps, strict=True)


@pytest.mark.parametrize(
    ("name", "op_type", "inputs", "attributes"),
    [
        ("conv_transpose2d", "ConvTranspose", [IMAGE, drawn(2, 1, 3, 3), drawn(1)], UNEVEN),
        ("interpolate", "Resize", DOUBLED, {}),
        ("interpolate", "Resize", DOUBLED, {"mode": "linear"}),
        ("interpolate", "Resize", [IMAGE, None, None, np.array([7, 4])], {"mode": "cubic", "axes": [2, 3]}),
        ("softmax", "Softmax", [IMAGE.astype("float16")], {}),
    ],
)
@pytest.mark.parametrize("shape", [IMAGE.shape, ["n", 2, "h", "w"]])
def test_an_override_that_comes_after_load_is_reached(name, op_type, inputs, attributes, shape):
    x, *others = inputs
    names = ["" if array is None else f"c{place}" for place, array in enumerate(others)]
    constants = {label: array for label, array in zip(names, others, strict=True) if label}
    nodes = [node(op_type, ["x", *names], ["y"], **attributes)]
    graph = topi.onnx.load(model(nodes, [typed("x", shape, x.dtype.name)], **constants))
    expected = topi.compile(graph, "reference")(x)
    with overridden(name, NEWER_OPTIONS.get(name, ())) as calls:
        found = topi.compile(graph, "reference")(x)
    assert calls
    np.testing.assert_allclose(found, expected, atol=20 * np.finfo(x.dtype).eps, strict=True)


def test_a_converter_that_is_registered_with_no_opset_overrides_the_built_in_one():
    topi.onnx.register("Relu", key="leaking")(lambda x: x)
    with Target("reference -device=leaking"):
        assert np.array_equal(topi.onnx.dispatch("Relu", [IMAGE])[0], IMAGE)


@pytest.mark.skipif(newest_opset("") < 23, reason="The installed onnx has no Attention.")
def test_attention_hands_its_softcap_to_an_override():
    with overridden("scaled_dot_product_attention") as calls:
        outputs("Attention", IMAGE, IMAGE, IMAGE, softcap=2.0)
    assert calls[0]["softcap"] == 2


def test_padding_is_never_the_place_of_a_maximum():
    zeros = np.zeros((1, 1, 4), "uint8")
    _, places = outputs("MaxPool", zeros, count=2, kernel_shape=[2], dilations=[2], pads=[1, 0])
    assert places.tolist() == [[[1, 0, 1]]]
