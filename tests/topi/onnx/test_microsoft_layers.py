"""ONNX Runtime's fused norms, activations and products, held against ONNX Runtime."""

import re
from pathlib import Path

import numpy as np
import onnx.defs
import pytest

from tests.topi.onnx.against_onnxruntime import agrees, integers, normal, refused
from topi.onnx import InferenceError, dispatch
from topi.onnx.registry import converted, schema_of

ROWS = {0: "batch time"}


@pytest.mark.parametrize(
    ("op_type", "has_bias", "attributes"),
    [
        ("Gelu", False, {}),
        ("BiasGelu", True, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 1.0}),
    ],
)
def test_gelus(op_type, has_bias, attributes):
    agrees(op_type, 3 * normal(2, 3, 8), *[normal(8)] * has_bias, axes=ROWS, **attributes)


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize(
    ("op_type", "parameters"),
    [("SkipLayerNormalization", count) for count in (1, 2, 3)]
    + [("SkipSimplifiedLayerNormalization", count) for count in (1, 2)],
)
def test_norms_with_a_skip(op_type, parameters, skip):
    agrees(op_type, normal(2, 3, 8), normal(*skip), *normal(parameters, 8), outputs=(0, 3), epsilon=0.1)


@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_norms_with_a_skip_in_halves_and_with_their_statistics(op_type):
    inputs = normal(2, 3, 8), normal(2, 3, 8), normal(8)
    agrees(op_type, *inputs, outputs=4, axes={0: "batch time", 1: "batch time"})
    agrees(op_type, *(x.astype("float16") for x in inputs), outputs=(0, 3), tolerance=2e-3)


@pytest.mark.parametrize("axis", [-1, 1])
def test_the_norms_that_it_writes_into_the_default_domain(axis):
    x, options = normal(2, 3, 8), {"domain": "", "version": 14, "axis": axis, "axes": {0: "batch"}}
    scale, bias = normal(2, *x.shape[axis:])
    agrees("SimplifiedLayerNormalization", x, scale, outputs=2, epsilon=0.01, **options)
    agrees("LayerNormalization", x, scale, bias, outputs=3, **options)


@pytest.mark.parametrize(("has_segments", "has_mask", "places"), [(1, 1, 0), (0, 0, 2), (1, 0, 1)])
def test_embeddings_with_their_norm(has_segments, has_mask, places):
    ids = [
        integers(*shape, dtype="int32", below=n) for shape, n in (((2, 5), 9), ((2, 5), 2), ((places, 5), 7))
    ]
    segments, kinds = (ids[1], normal(2, 8)) if has_segments else (None, None)
    mask = np.int32(np.arange(5) < [[5], [2]]) if has_mask else None
    inputs = (
        ids[0],
        segments,
        normal(9, 8),
        normal(7, 8),
        kinds,
        *normal(2, 8),
        mask,
        ids[2] if places else None,
    )
    axes = dict.fromkeys((0, 1, 7), "batch time") | {8: "_ time"}
    agrees("EmbedLayerNormalization", *inputs, outputs=3, axes=axes)


def test_an_embedding_checks_its_indices():
    inputs = np.int32([[0, -1]]), None, normal(9, 8), normal(7, 8), None, *normal(2, 8)
    refused(IndexError, "take", "EmbedLayerNormalization", *inputs)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("Tanh", []), ("LeakyRelu", [0.2]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_convolutions(activation, parameters):
    window = {"pads": [1, 0, 1, 0], "group": 2} | ({"activation_params": parameters} if parameters else {})
    inputs = normal(2, 4, 5, 6), normal(6, 2, 3, 3), normal(6), *[normal(2, 6, 5, 4)] * len(parameters[:1])
    agrees("FusedConv", *inputs, activation=activation, **window)


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation": "Relu", "alpha": 0.5, "beta": 2.0},
        {"activation": "Sigmoid", "transA": 1},
        {"activation": "Softplus", "transB": 1},
        {"activation": "LeakyRelu", "activation_alpha": 0.3},
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.1},
        {"activation": "Selu", "activation_alpha": 1.3, "activation_gamma": 0.7},
    ],
)
def test_fused_gemms(attributes):
    agrees("FusedGemm", normal(4, 4), normal(4, 4), normal(4), **attributes)


@pytest.mark.parametrize(
    ("a", "b", "attributes"),
    [
        ((2, 3, 4), (4, 5), {"alpha": 0.25}),
        ((2, 4, 3), (2, 5, 4), {"transA": 1, "transB": 1}),
        ((4,), (5, 4), {"transA": 1, "transB": 1}),
        ((3, 2, 6, 4), (2, 6, 4, 5), {"transBatchA": 1}),
        ((4, 2, 3), (5, 2, 4), {"transA": 1, "transB": 1, "transBatchA": 1, "transBatchB": 1}),
    ],
)
def test_fused_products(a, b, attributes):
    agrees("FusedMatMul", normal(*a), normal(*b), **attributes)


def test_mistakes_are_named():
    x = normal(4, 4)
    refused(InferenceError, "no attribute 'alpha'", "Gelu", x, alpha=1.0)
    refused(InferenceError, "cannot be int32", "Gelu", np.int32([1]))
    refused(InferenceError, "'B' must have the shape", "BiasGelu", x, normal(3))
    refused(InferenceError, "'activation'", "FusedGemm", x, x, activation="Cosine")
    refused(InferenceError, "no parameter 'beta'", "FusedGemm", x, x, activation="Elu", activation_beta=1.0)
    refused(InferenceError, "does not broadcast", "SkipLayerNormalization", x, normal(3, 4), normal(4))


def test_one_operator_runs_eagerly():
    x = normal(2, 8)
    (y,) = dispatch("SkipSimplifiedLayerNormalization", [x, x, np.ones(8, "float32")], domain="com.microsoft")
    np.testing.assert_allclose(y, x / np.sqrt((x * x).mean(1, keepdims=True)), rtol=1e-5)


def test_each_has_a_schema_and_is_in_the_manual():
    page = (Path(__file__).parents[3] / "docs" / "onnx.md").read_text()
    listed = set(
        re.findall(r"`(\w+)`", page.partition("## ONNX Runtime's operators")[2].partition("\n## ")[0])
    )
    own = [key for key in converted() if key[0] in ("", "com.microsoft") and not onnx.defs.has(*key[::-1])]
    assert len(own) > 30 and all(schema_of(*key, 1) for key in own)
    assert {name for _, name in own} <= listed
