"""What the table leaves out: endings, bad scales, the graph passes and ONNX's 4-bit types."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node

import genericfunc
import topi
from genericfunc import Target
from tests.topi.onnx.building import model, typed

rng = np.random.default_rng(0)
A, B = rng.integers(0, 256, (9, 37), "uint8"), rng.integers(-128, 128, (37, 19), "int8")
SCALES = (2.0 ** rng.integers(-9, -6, 19)).astype("float32")


def operators(module):
    return {name for each in module.report().choices for name in each.operator.split("+")}


def test_quantising_rounds_half_to_even_and_saturates():
    assert topi.quantize(np.float32([-300, -1.5, 0.5, 2.5, 300]), 1).tolist() == [-128, -2, 0, 2, 127]


@pytest.mark.parametrize(("left", "right"), list(itertools.product(["int8", "uint8"], repeat=2)))
def test_a_product_of_bytes_is_exact(left, right):
    a, b = A.astype(left), B.astype(right)
    a[0], a[1], b[:, 0], b[:, 1] = (
        np.iinfo(left).max,
        np.iinfo(left).min,
        np.iinfo(right).max,
        np.iinfo(right).min,
    )
    assert np.array_equal(topi.matmul(a, b, dtype="int32"), a.astype(int) @ b.astype(int))


@pytest.mark.parametrize(
    ("a", "b"), [(A, B), (A[0], B), (A, B[:, 0]), (A[0], B[:, 0]), (A[0], np.stack([B, ~B]))]
)
def test_a_product_is_requantised_after_its_activation(a, b):
    real = (a.astype(int) - 100) @ (b.astype(int) + 3) / 4096
    inputs = {"a_scale": 1 / 64, "a_zero_point": 100, "b_scale": 1 / 64, "b_zero_point": -3}
    with Target("reference"):
        y = topi.quantized_matmul(
            a, b, **inputs, activation="relu6", out_scale=0.125, out_zero_point=np.uint8(5)
        )
    assert y.dtype == "uint8" and np.array_equal(y, np.rint(np.clip(real, 0, 6) * 8) + 5)


@pytest.mark.parametrize("bad", [0.0, -1.0, np.nan, np.inf])
def test_a_bad_scale_is_named(bad):
    scales, x = np.float32([1, bad]), np.ones(2, "float32")
    jitted = topi.jit(topi.quantize)
    for call in (
        lambda: topi.quantize(x, bad),
        lambda: topi.quantize(x, scales),
        lambda: jitted(x, scales),
        lambda: topi.compile(topi.capture(lambda x: topi.quantize(x, scales), x)),
    ):
        with pytest.raises(genericfunc.Error, match="'scale' must be positive"):
            call()


def layer(a, b):
    y = topi.dequantize(a, 0.125, 100) @ topi.dequantize(b, SCALES, axis=1) + SCALES
    return topi.quantize(topi.relu(y), 0.5, -7)


def test_a_dequantised_layer_becomes_one_integer_operator():
    module = topi.compile(topi.capture(layer, A, B))
    assert operators(module) == {"topi.quantized_matmul"} and np.array_equal(module(A, B), layer(A, B))


def test_a_scale_is_checked_where_fusion_makes_it_a_constant():
    q = np.int8([[1, 2], [3, -4]])
    by = topi.jit(lambda like, value: topi.dequantize(q, topi.full_like(like, value), axis=1))
    np.testing.assert_array_equal(by(np.ones(2, "float32"), 2), 2 * q)
    with pytest.raises(genericfunc.Error, match="'scale' must be positive"):
        by(np.ones(2, "float32"), 0.0)


def test_an_overridden_product_stays():
    with topi.matmul.scoped("cpu", lambda a, b: topi.einsum("ij,jk", a, b)):
        assert "topi.matmul" in operators(topi.compile(topi.capture(layer, A, B)))


def test_a_dequantised_convolution_becomes_an_integer_one():
    x, w = rng.integers(0, 256, (1, 3, 6, 6), "uint8"), rng.integers(-99, 99, (19, 3, 3, 3), "int8")

    def block(x, w):
        y = topi.conv2d(topi.dequantize(x, 0.125, 9), topi.dequantize(w, SCALES, axis=0), SCALES, padding=1)
        return topi.quantize(topi.relu(y), 0.5)

    module = topi.compile(topi.capture(block, x, w))
    with Target("reference"):
        expected = block(x, w)
    assert operators(module) == {"topi.quantized_conv2d"} and np.array_equal(module(x, w), expected)


@pytest.mark.parametrize(("rows", "transposed"), [(1, 0), (24, 0), (24, 1)])
def test_weights_of_four_bits_stay_packed(rows, transposed):
    w, x = rng.integers(-8, 8, (512, 512)), rng.integers(-4, 4, (rows, 512)).astype("float32")
    scale = (2.0 ** rng.integers(-3, 0, (16, 512))).astype("float32")
    nodes = [
        make_node("DequantizeLinear", ["w", "scale"], ["d"], axis=transposed, block_size=32),
        make_node("Gemm", ["x", "d"], ["y"], transB=transposed),
    ]
    stored = {"w": w.astype(ml_dtypes.int4), "scale": scale}
    stored = {name: each.T.copy() if transposed else each for name, each in stored.items()}
    module = topi.compile(topi.onnx.load(model(nodes, [typed("x", x.shape)], opset=21, **stored)))
    assert np.array_equal(module(x), x @ (w * scale.repeat(32, 0)))
    assert module.report().weight_bytes + module.report().arena_bytes < w.size


def test_zeros_are_quantised_dynamically():
    y, scale, zero_point = topi.onnx.dispatch("DynamicQuantizeLinear", [np.zeros(5, "float32")])
    assert (y.tolist(), scale, zero_point) == ([0] * 5, 1, 0)
