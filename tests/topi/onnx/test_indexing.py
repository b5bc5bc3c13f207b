"""Gathers, scatters, padding and block moves, beyond the standard's cases."""

import numpy as np
import pytest

from genericfunc import Target
from tests.topi.onnx.evaluating import since
from topi.onnx import InferenceError, dispatch

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def run(op_type, *inputs, opset=None, **attributes):
    arrays = [np.array(given) if isinstance(given, list | int) else given for given in inputs]
    with Target("reference"):
        return np.asarray(dispatch(op_type, arrays, attributes, opset=opset)[0])


def test_indices_smaller_than_the_data_do_not_broadcast():
    assert run("GatherElements", X, [[-1, 0]], axis=1).tolist() == [[3, 0]]
    scattered = run("Scatter", X, [[2]], np.float32([[-1]]), opset=9)
    np.testing.assert_array_equal(scattered, np.where(X == 8, -1, X))


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("GatherElements", [X, [[3]]]),
        ("GatherND", [X, [[0, 4]]]),
        ("ScatterND", [X, [[-4]], X[:1]]),
        ("TensorScatter", [X[None], X[None, :2], [2]]),
        ("ReverseSequence", [X, [1, 1, 1, 4]]),
        ("ReverseSequence", [X, [1, 1, 1, -1]]),
    ],
)
def test_an_index_outside_is_an_error(op_type, inputs):
    with pytest.raises(IndexError):
        run(op_type, *inputs)


def test_a_kernel_checks_each_index_of_a_tuple_against_its_own_axis():
    with Target("cpu"):
        assert dispatch("GatherND", [X, np.array([[-1, 1], [0, -4]])])[0].tolist() == [9, 0]
        with pytest.raises(IndexError):
            dispatch("GatherND", [X, np.array([[0, 4], [0, 0]])])


def test_scattered_sums_are_taken_widely():
    ones = np.ones(2100, np.float16)
    assert run("ScatterElements", ones[:1] * 0, [0] * 2100, ones, reduction="add") == 2100


@since(29)
def test_scattered_means_are_taken_widely():
    mean = run("ScatterND", np.int8([127, -3]), [[0], [1]], np.int8([127, 0]), reduction="mean")
    assert (mean.dtype, mean.tolist()) == (np.int8, [127, -2])


def test_an_empty_index_tuple_addresses_everything():
    updates = np.stack([X, X])
    np.testing.assert_array_equal(run("ScatterND", X, np.zeros((2, 0), int), updates, reduction="add"), 3 * X)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_negative_pads_crop_before_the_others_widen(mode):
    expected = np.pad(X[1:, :-1], ((0, 1), (2, 0)), mode)
    np.testing.assert_array_equal(run("Pad", X, [-1, 2, 1, -1], mode=mode), expected)


def test_early_pads_are_attributes():
    expected = np.pad(X, ((0, 2), (1, 0)), constant_values=1.5)
    np.testing.assert_array_equal(run("Pad", X, opset=7, pads=[0, 1, 2, 0], value=1.5), expected)


@pytest.mark.parametrize(("opset", "first"), [(9, [0, 0, 0]), (11, [0, 0, 1])])
def test_one_hot_counts_from_the_end_since_opset_11(opset, first):
    assert run("OneHot", [-1, 3], 3, [0, 1], opset=opset).tolist() == [first, [0, 0, 0]]


def test_early_top_k_takes_an_attribute():
    np.testing.assert_array_equal(run("TopK", X, opset=9, k=2), X[:, :1:-1])


@since(28)
@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_space_to_depth_undoes_depth_to_space(mode):
    x = np.arange(48).reshape(1, 8, 2, 3)
    spread = run("DepthToSpace", x, blocksize=2, mode=mode)
    np.testing.assert_array_equal(run("SpaceToDepth", spread, blocksize=2, mode=mode), x)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("GatherElements", [X, [[0] * 5]], {}, "must fit"),
        ("GatherND", [X, [[0, 0, 0]]], {}, "at most 2"),
        ("ScatterND", [X, [[0]], X], {}, "must have the shape"),
        ("ScatterND", [X, [[0]], X[:1]], {"reduction": "max", "opset": 16}, "cannot be 'max'"),
        ("Pad", [X, [0, 1]], {}, "two pads"),
        ("Pad", [X, [-4, 0, 0, 0]], {}, "remove more"),
        ("DepthToSpace", [X[None, None]], {"blocksize": 2}, "do not make blocks"),
        ("Col2Im", [X[None], [5, 5], [1, 3]], {}, "is not that of"),
    ],
)
def test_mistakes_are_named(op_type, inputs, attributes, message):
    with pytest.raises(InferenceError, match=message):
        run(op_type, *inputs, **attributes)
