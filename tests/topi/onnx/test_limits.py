"""A small model is refused, or leaves its work to the call. Without the limits, these take minutes or gigabytes."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import topi
from tests.topi.onnx.building import graph, model, node, typed
from tests.topi.onnx.evaluating import result
from topi.onnx import InferenceError, MissingKernelError, ModelError, importer, load

X = typed("x", [4])
ONE = numpy_helper.from_array(np.array([1]))


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([node("Split", ["x"], ["y", "z"], num_outputs=300_000_000)], "has 2 outputs"),
        ([node("Split", ["x"], ["y", "z"], num_outputs=3)], "has 2 outputs"),
        (
            [node("ConstantOfShape", ["vast"], ["s"], value=ONE), node("Split", ["x", "s"], ["y"])],
            "65,536 elements",
        ),
        (
            [node("ConstantOfShape", ["long"], ["s"], value=ONE), node("Unsqueeze", ["x", "s"], ["y"])],
            "at most 64",
        ),
        (
            [node("Unsqueeze", ["x", "last"], ["h"]), node("DFT", ["h", "prime"], ["y"], axis=0)],
            "transform has at most",
        ),
    ],
)
def test_a_count_is_checked_before_it_is_used(nodes, words):
    with pytest.raises(InferenceError, match=words):
        load(model(nodes, [X], vast=[300_000_000], long=[60_000], last=[-1], prime=2**61 - 1))


def test_an_eager_split_has_a_limit_too():
    with pytest.raises(InferenceError, match="from 1 to 65,536"):
        topi.onnx.dispatch("Split", [np.ones(4, "f")], {"num_outputs": 300_000_000})


def test_a_sample_has_a_limited_number_of_neighbours():
    with pytest.raises(MissingKernelError, match="1,048,576 neighbours"):
        result("GridSample", np.ones([1] * 22, "f"), np.ones([1] * 21 + [20], "f"))


def test_a_shape_that_is_costly_to_work_out_waits_for_the_call():
    costly = [node("ConstantOfShape", ["n"], ["c"], value=ONE), node("ReduceMax", ["c"], ["s30"])]
    squares = [
        node("Shape", ["x"], ["s0"]),
        *(node("Mul", [f"s{at}"] * 2, [f"s{at + 1}"]) for at in range(30)),
    ]
    for nodes in (costly, squares):
        loaded = load(
            model([*nodes, node("Tile", ["x", "s30"], ["y"])], [typed("x", ["a"])], n=[400_000_000])
        )
        assert loaded.produced


def test_work_on_a_few_constants_is_not_all_done_while_compiling():
    nodes = [
        node("Conv", ["k", "k"], ["c"], pads=[1 << 20] * 4, strides=[1 << 20] * 2),
        node("Mul", ["c", "x"], ["y"]),
    ]
    module = topi.compile(load(model(nodes, [typed("x", [3])], k=np.ones((1, 1, 1, 1), "f"))), "cpu")
    assert any("conv2d" in choice.operator for choice in module.report().choices)


def test_nested_loops_are_converted_once(monkeypatch):
    monkeypatch.setattr(importer, "FREE_NODES", 0)
    nodes, carried = [], "v0"
    for depth in range(4):
        inputs = [typed(f"i{depth}", [], "int64"), typed(f"c{depth}", [], "bool"), typed(f"v{depth}", [4])]
        body = graph(nodes, inputs, [f"c{depth}", carried])
        carried = f"w{depth}"
        nodes = [node("Loop", ["n", "", f"v{depth + 1}"], [carried], body=body)]
    assert str(load(model(nodes, [typed("v4", [4])], [carried], n=512))).count(" = loop(") == 4


def test_sparse_tensors_are_limited_together():
    proto = model([node("Neg", ["x"], ["y"])], [X])
    for name in "abc":
        values = numpy_helper.from_array(np.ones(1, "f"), name)
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, ONE, [30 << 20]))
    with pytest.raises(ModelError, match="sparse tensor 'c'"):
        load(proto)


def test_the_reads_of_a_vast_result_are_not_tried_one_by_one():
    nodes = [node("ConvTranspose", ["x", "w"], ["y"], strides=[30_001], dilations=[3_000_000_000])]
    module = topi.compile(load(model(nodes, [typed("x", [1, 1, 2]), typed("w", [1, 1, 3])])), "cpu")
    assert "float32[1, 1, 6000030002]" in repr(module)
