"""Arithmetic on shapes that a model repeats is converted once."""

import gc

import numpy as np
import onnx.parser
import pytest

import topi

MODEL = """
    <ir_version: 10, opset_import: ["": 21]>
    layers (float[n, 6] x, float[m, 6] other)
        => (float[n, 2, 3] a, float[n, 2, 3] b, float[n, 3, 2] c, float[m, 2, 3] d) {{
        {}
    }}
"""
LAYER = """
    {0}_size = Shape<end = 1>({1})
    {0}_rest = Constant<value = int64[2] {{{2}}}>()
    {0}_shape = Concat<axis = 0>({0}_size, {0}_rest)
    {0} = Reshape({1}, {0}_shape)
"""


def test_only_equal_arithmetic_is_shared():
    layers = [("a", "x", "2, 3"), ("b", "x", "2, 3"), ("c", "x", "3, 2"), ("d", "other", "2, 3")]
    graph = topi.onnx.load(onnx.parser.parse_model(MODEL.format("".join(LAYER.format(*at) for at in layers))))
    assert sum(node.operator is topi.concat for node in graph.nodes) == 3
    shapes = [each.shape for each in graph(np.ones((4, 6), "float32"), np.ones((5, 6), "float32"))]
    assert shapes == [(4, 2, 3), (4, 2, 3), (4, 3, 2), (5, 2, 3)]


def test_a_failed_load_leaves_the_collector_as_it_was():
    before = gc.get_threshold()
    with pytest.raises(topi.onnx.ModelError):
        topi.onnx.load(b"no model")
    assert gc.get_threshold() == before
