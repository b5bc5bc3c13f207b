"""Runs one node on the reference target, for the tests of the arithmetic families."""

import numpy as np
import pytest

import topi
from genericfunc import Target
from tests.topi.onnx.building import model, node, typed
from topi.onnx import dispatch, load
from topi.onnx.registry import newest_opset

NEWEST = newest_opset("")


def since(opset):
    """Marks a test of what came with this opset. An older onnx lacks its schema, and `load` then says to upgrade."""
    return pytest.mark.skipif(opset > NEWEST, reason=f"The installed onnx reads opsets up to {NEWEST}.")


def outputs(op_type, *inputs, opset=NEWEST, domain="", count=None, **attributes):
    arrays = [None if given is None else np.asarray(given) for given in inputs]
    with Target("reference"):
        return dispatch(op_type, arrays, attributes, domain=domain, opset=opset, num_outputs=count)


def result(op_type, *inputs, **keywords):
    return outputs(op_type, *inputs, **keywords)[0]


def compiled(op_type, shape, *constants, opset=NEWEST, target="reference", **attributes):
    """A node whose first input has a `shape` that may name sizes, and whose others are constants."""
    named = {f"c{place}": array for place, array in enumerate(constants)}
    nodes = [node(op_type, ["x", *named], ["y"], **attributes)]
    return topi.compile(load(model(nodes, [typed("x", shape)], opset=opset, **named)), target)


def drawn(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def assert_close(found, expected, dtype="float32", tolerance=1e-5):
    assert (found.dtype, found.shape) == (np.dtype(dtype), np.shape(expected))
    np.testing.assert_allclose(found.astype(float), expected, rtol=tolerance, atol=tolerance)
