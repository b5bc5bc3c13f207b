"""What ONNX's format allows, though exporters seldom write it."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from genericfunc import Target
from tests.topi.onnx.building import model, node, typed
from topi.onnx import ModelError, load

X = np.arange(8, dtype="float32").reshape(2, 2, 2)


def run(proto, *inputs):
    with Target("reference"):
        return load(proto)(*inputs)


@pytest.mark.parametrize("imports", [[("", 13), ("", 11)], [("", 11), ("", 13)], [("ai.onnx", 13), ("", 11)]])
def test_the_highest_import_of_a_domain_counts(imports):
    opsets = [helper.make_opsetid(*pair) for pair in imports]
    direct = model([node("Softmax", ["x"], ["y"], axis=1)], [typed("x", X.shape)])
    direct.ClearField("opset_import")
    direct.opset_import.extend(opsets)
    function = helper.make_function("own", "F", ["x"], ["y"], direct.graph.node, opsets)
    calling = model(
        [node("F", ["x"], ["y"], domain="own")], direct.graph.input, domains=["own"], functions=[function]
    )
    for proto in (direct, calling):
        np.testing.assert_allclose(run(proto, X).sum(axis=1), 1, rtol=1e-6)  # Before 13 it spans two axes.


def normalising(outputs, opset):
    nodes = [node("BatchNormalization", ["x", "one", "zero", "zero", "one"], outputs, epsilon=0.0)]
    return model(nodes, [typed("x", X.shape)], opset=opset, one=np.ones(2, "f"), zero=np.zeros(2, "f"))


@pytest.mark.parametrize(("opset", "count"), [(7, 5), (9, 5), (14, 3), (15, 3)])
def test_an_output_with_the_empty_name_is_not_asked_for(opset, count):
    assert np.array_equal(run(normalising(["y", *[""] * (count - 1)], opset), X), X)


def test_a_named_output_after_empty_ones_is_asked_for():
    trained = load(normalising(["y", "", "", "", "saved"], 9))(X)
    assert np.allclose(trained.mean((0, 2)), 0, atol=1e-6) and not np.allclose(trained, X)


def test_empty_names_still_count_among_the_parts_of_a_split():
    assert np.array_equal(
        run(model([node("Split", ["x"], ["y", ""])], [typed("x", X.shape)], opset=13), X), X[:1]
    )


def with_sparse(values, indices, is_constant):
    sparse = onnx.SparseTensorProto(values=numpy_helper.from_array(np.float32(values), "w"), dims=X.shape)
    if indices is not None:
        sparse.indices.CopyFrom(numpy_helper.from_array(np.array(indices)))
    nodes = [node("Constant", [], ["w"], sparse_value=sparse)] if is_constant else []
    proto = model([*nodes, node("Add", ["x", "w"], ["y"])], [typed("x", X.shape)])
    proto.graph.sparse_initializer.extend([] if is_constant else [sparse])
    return proto


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("values", "indices", "total"),
    [([], None, 0), ([], np.zeros((0, 3), "int64"), 0), ([5], [7], 5), ([5], [[1, 1, 1]], 5)],
)
def test_a_sparse_tensor_needs_indices_only_for_its_values(is_constant, values, indices, total):
    assert (run(with_sparse(values, indices, is_constant), X) - X).ravel().tolist() == [0] * 7 + [total]


@pytest.mark.parametrize("indices", [None, [0, 1], [-1], [8], [True], [[0, 0]]])
def test_a_sparse_tensor_whose_indices_do_not_fit_its_values_is_refused(indices):
    with pytest.raises(ModelError, match="'w' is malformed"):
        load(with_sparse([5], indices, is_constant=False))
