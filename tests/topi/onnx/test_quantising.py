"""Scales that are not positive. The expected values are ONNX Runtime's."""

import numpy as np
import pytest

import topi
from tests.topi.onnx.building import model, node, typed
from tests.topi.onnx.evaluating import result
from topi.onnx import load

A, B = np.uint8([[1], [0], [2]]), np.uint8([[3, 0, 1]])


@pytest.mark.parametrize(
    ("scale", "expected"), [(-0.5, [106, 100, 94, 0]), (0.0, [0, 0, 255, 0]), (-0.0, [255, 0, 0, 0])]
)
def test_any_scale_quantises_and_nan_gives_the_least(scale, expected):
    x = np.float32([-3, 0, 3, np.nan])
    assert result("QuantizeLinear", x, np.float32(scale), np.uint8(100)).tolist() == expected


def test_blocks_may_have_negative_and_zero_scales(target):
    nodes = [
        node("DequantizeLinear", ["w", "s"], ["d"], axis=0, block_size=1),
        node("MatMul", ["x", "d"], ["y"]),
    ]
    stored = {"w": np.int8([[1, 2], [3, 4]]), "s": np.float32([[0.5, -0.25], [0, -1]])}
    module = topi.compile(load(model(nodes, [typed("x", [1, 2])], opset=21, **stored)))
    assert module(np.ones((1, 2), "f")).tolist() == [[0.5, -4.5]]


def test_an_integer_product_takes_a_negative_scale():
    one, zero = np.float32(1), np.uint8(1)
    y = result("QLinearMatMul", A, one, zero, B, one, zero, np.float32(-0.5), np.uint8(100))
    assert y.tolist() == [[100, 100, 100], [104, 98, 100], [96, 102, 100]]


def test_a_fused_bias_and_relu_do_not_assume_a_positive_scale(target):
    nodes = [
        node("DequantizeLinear", ["a", "first"], ["p"]),
        node("DequantizeLinear", ["b", "second"], ["q"]),
        node("MatMul", ["p", "q"], ["product"]),
        node("Add", ["product", "bias"], ["sum"]),
        node("Relu", ["sum"], ["real"]),
        node("QuantizeLinear", ["real", "scale", "zero"], ["y"]),
    ]
    stored = {
        "b": B,
        "first": np.float32(-1),
        "second": np.float32([-1, 0, 2]),
        "bias": np.float32([-4, 1, 3]),
    }
    loaded = load(model(nodes, [typed("a", [3, 1], "uint8"), typed("scale", [])], zero=np.uint8(9), **stored))
    module = topi.compile(loaded)
    assert [choice.operator for choice in module.report().choices] == ["topi.quantized_matmul"]
    for scale in np.float32([-0.5, 0, -0.0, np.inf, 0.25]):
        assert np.array_equal(module(A, scale), loaded(A, scale))
    assert module(A, np.float32(-0.5)).tolist() == [[9, 7, 7], [9, 7, 3], [5, 7, 9]]
