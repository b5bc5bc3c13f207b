"""GGUF's block formats on random bytes, held against ONNX's reference."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import topi
from tests.topi.onnx.building import model, node, typed
from tests.topi.onnx.evaluating import result, since
from topi.onnx import InferenceError, MissingKernelError, load
from topi.onnx.converters.packed import _FORMATS

pytestmark = [since(29), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def check(name, target):
    elements, nbytes, _ = _FORMATS[name]
    x = np.random.default_rng(0).integers(0, 256, (256, nbytes), np.uint8)
    x[:, 0] = np.arange(256)  # Where a scale is one byte, it takes every value.
    nodes = [node("DequantizePacked", ["x"], ["y"], format=name, shape=[64, 4 * elements])]
    proto = model(nodes, [typed("x", [x.size], "uint8")], opset=29)
    (expected,) = ReferenceEvaluator(proto).run(None, {"x": x.ravel()})
    np.testing.assert_array_equal(topi.compile(load(proto), target)(x.ravel()), expected, strict=True)


@pytest.mark.parametrize("name", _FORMATS)
def test_a_format_is_decoded_exactly(name):
    check(name, "reference")


@pytest.mark.long
@pytest.mark.parametrize("name", ["gguf:q5_1", "gguf:q4_k", "gguf:tq1_0", "gguf:nvfp4"])
def test_every_target_decodes_alike(name, target):
    check(name, target)


@pytest.mark.parametrize(
    ("attributes", "error", "words"),
    [
        ({"format": "gguf:iq2_xs"}, MissingKernelError, "gguf:q4_0"),
        ({"format": "q4_0"}, InferenceError, "gguf:q4_0"),
        ({"shape": [2, 16]}, InferenceError, "multiple of 32"),
        ({"shape": [2, 32]}, InferenceError, "36"),
        ({"output_dtype": 6}, InferenceError, "floats"),
    ],
)
def test_a_mistake_is_named(attributes, error, words):
    with pytest.raises(error, match=words):
        result(
            "DequantizePacked", np.zeros(18, "uint8"), **{"format": "gguf:q4_0", "shape": [32], **attributes}
        )
