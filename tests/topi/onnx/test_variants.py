import gc
import pickle
import weakref

import numpy as np
import pytest

import topi
from genericfunc import ArgumentError
from tests.topi.onnx.building import model, node, typed
from topi.onnx import load

X, W = np.ones((1, 2), "f"), np.float32([[1, 2], [3, 4]])


def listing_its_weights():
    nodes = [node("Neg", ["w"], ["v"]), node("MatMul", ["x", "v"], ["h"]), node("Reshape", ["h", "s"], ["y"])]
    return model(nodes, [typed("w", [2, "n"]), typed("x", [1, 2]), typed("s", [None], "int64")], w=W, s=[-1])


@pytest.mark.parametrize("prepare", [topi.compile, lambda graph: graph], ids=["module", "graph"])
def test_an_initializer_that_is_an_input_may_be_passed_by_name(prepare):
    call = prepare(load(listing_its_weights()))
    assert call(X).tolist() == [-4, -6]
    assert call(X, w=np.ones((2, 3), "f")).tolist() == [-2] * 3
    assert call(x=X, s=np.array([2, 1])).tolist() == [[-4], [-6]]
    assert call(x=X).tolist() == [-4, -6]
    with pytest.raises(ArgumentError, match=r"'w' .* must be float32"):
        call(X, w=W.astype("float64"))


def test_an_initializer_that_is_not_passed_is_folded_and_a_copy_keeps_it_so():
    module = topi.compile(load(listing_its_weights()))
    assert module.input_names == ("x",) and len(module.report().kernels) == 1
    assert pickle.loads(pickle.dumps(module))(X).tolist() == [-4, -6]
    with pytest.raises(ArgumentError, match="no input 'w'"):
        pickle.loads(pickle.dumps(module))(X, w=W)


def test_a_model_with_sizes_from_data_takes_its_initializers_too():
    nodes = [node("Mul", ["x", "k"], ["h"]), node("NonZero", ["h"], ["y"])]
    proto = model(nodes, [typed("x", [2]), typed("k", [2])], k=np.float32([1, 0]))
    module = topi.compile(load(proto), "reference")
    assert (module(X[0]).tolist(), module(X[0], k=np.float32([0, 1])).tolist()) == ([[0]], [[1]])


def test_two_targets_are_compared_past_a_size_from_data():
    loaded = load(model([node("NonZero", ["x"], ["y"])], [typed("x", [2])]))
    assert topi.graph.first_difference(loaded, "cpu", "reference", X[0]) is None
    with topi.subtract.scoped("cpu", lambda a, b: topi.add(a, b)):
        assert topi.graph.first_difference(loaded, "cpu", "reference", X[0]).node.operator is topi.subtract


def test_a_users_converter_takes_the_branch_for_the_real_size():
    topi.onnx.register("BySize", domain="sizes")(lambda x: x * {1: 5.0}.get(x.shape[0], 2.0))
    proto = model([node("BySize", ["x"], ["y"], domain="sizes")], [typed("x", ["n"])])
    proto.opset_import.add(domain="sizes", version=1)
    module = topi.compile(load(proto), "reference")
    assert (module(W[0]).tolist(), module(W[0, :1]).tolist()) == ([2, 4], [5])


def test_a_rewritten_graph_never_goes_back_to_the_model():
    changed = load(listing_its_weights()).rewritten(
        lambda call: call.inputs[0] if call.operator is topi.negative else None
    )
    assert changed(X).tolist() == [4, 6]
    with pytest.raises(ArgumentError, match="no input 'w'"):
        changed(X, w=W)


@pytest.mark.parametrize("name", ["None", "?", "unk", "-1", "", "Unknown"])
def test_a_placeholder_name_relates_no_axes(name):
    loaded = load(model([node("Relu", ["x"], ["y"])], [typed("x", [name, name])]))
    assert "float32[x.size0, x.size1]" in str(loaded)
    assert pickle.loads(pickle.dumps(topi.compile(loaded)))(np.ones((2, 5), "f")).shape == (2, 5)


def test_placeholders_that_must_be_equal_are_one_size():
    def added(*shape):
        return load(model([node("Add", ["a", "b"], ["y"])], [typed("a", shape), typed("b", shape)]))

    assert "b: float32[None, 2]" in str(added("None", 2))
    assert "b: float32[a.size0, a.size1]" in str(added("None", "None"))
    lazy = pytest.importorskip("dask.array").from_array(W, chunks=(1, 2))
    assert (topi.compile(added("None", 2))(lazy, lazy).compute(scheduler="sync") == 2 * W).all()


def test_a_variant_has_the_overrides_that_its_module_was_compiled_under():
    loaded = load(model([node("Mul", ["x", "k"], ["y"])], [typed("x", [2]), typed("k", [2])], k=W[0]))
    plain = topi.compile(loaded, "cpu")
    with topi.multiply.scoped("cpu", lambda x1, x2: topi.add(x1, x2)):
        adding = topi.compile(loaded, "cpu")
        assert plain(W[0], k=W[1]).tolist() == [3, 8]
    assert adding(W[0], k=W[1]).tolist() == [4, 6]


def test_sizes_fixes_a_placeholder_everywhere_or_at_one_axis():
    proto = model([node("Relu", ["x"], ["y"])], [typed("x", ["None", "None"])])
    assert "float32[2, 2]" in str(load(proto, sizes={"None": 2}))
    assert "float32[2, 5]" in str(load(proto, sizes={"None": 2, "x.size1": 5}))


@pytest.mark.parametrize("name", ["n", "None"])
def test_axes_that_share_a_name_may_differ_if_the_operators_allow(name):
    loaded = load(model([node("Add", ["a", "b"], ["y"])], [typed("a", [name]), typed("b", [name])]))
    for call in (loaded, topi.compile(loaded)):
        assert call(W[0], W[1]).tolist() == [4, 6]
        assert call(W[0], b=W[1, :1]).tolist() == [4, 5]
        with pytest.raises(topi.ShapeError):
            call(W[0], np.ones(3, "f"))


def test_a_module_that_needs_no_variant_lets_the_unpacked_weights_go():
    loaded = load(
        model([node("Neg", ["w"], ["v"]), node("Add", ["x", "v"], ["y"])], [typed("x", ["n", 2, 2])], w=W)
    )
    weights, module = weakref.ref(loaded.nodes[0].inputs[0].constant), topi.compile(loaded)
    del loaded
    gc.collect()
    assert weights() is None and not module(W[None]).any()
