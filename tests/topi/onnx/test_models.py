import mmap
import os
import unittest

import numpy as np
import onnx
import pytest
from onnx import helper

import topi
from tests.topi.onnx.building import graph, model, node, typed
from topi.cli import main
from topi.onnx import MissingKernelError, ModelError, backend, load
from topi.onnx.files import File

X = typed("x", ["batch", "length", 8])
W = np.arange(64, dtype="float32").reshape(8, 8) / 64


def heads():
    """Splits the last axis in two, as exporters write it."""
    nodes = [
        node("MatMul", ["x", "w"], ["h"], "/layer/MatMul"),
        node("Shape", ["h"], ["shape"]),
        node("Gather", ["shape", "one"], ["length"]),
        node("Unsqueeze", ["length", "zeros"], ["lengths"]),
        node("Slice", ["shape", "zeros", "ones"], ["batches"]),
        node("Concat", ["batches", "lengths", "rest"], ["wanted"], axis=0),
        node("Reshape", ["h", "wanted"], ["split"]),
        node("Slice", ["table", "zeros", "lengths"], ["positions"]),
        node("Add", ["split", "positions"], ["y"], "größe*/"),
    ]
    return model(nodes, [X], w=W, one=1, zeros=[0], ones=[1], rest=[2, -1], table=np.ones((6, 2, 4), "f"))


def run(proto, *inputs, target="cpu"):
    return topi.compile(load(proto), target)(*inputs)


def test_names_and_symbolic_sizes_are_kept_and_shape_arithmetic_folds(target, tmp_path):
    loaded = load(heads())
    assert "x: float32[batch, length, 8]" in str(loaded) and "y: float32[batch, length, 2, 4]" in str(loaded)
    module = topi.compile(loaded)
    assert (module.input_names, module.output_names) == (("x",), ("y",))
    assert {kernel.name for kernel in module.report().kernels} <= {
        "/layer/MatMul",
        "größe*/",
        "/layer/MatMul + Reshape_6 + größe*/",
    }
    for shape in ((1, 1, 8), (3, 6, 8)):
        x = np.random.default_rng(0).random(shape, "float32")
        assert np.allclose(module(x=x), (x @ W).reshape(*shape[:2], 2, 4) + 1)
    with pytest.raises(topi.ShapeError, match="length = 7"):
        module(np.ones((1, 7, 8), "f"))


def test_sizes_can_be_fixed():
    assert "float32[1, length, 8]" in str(load(heads(), sizes={"batch": 1}))
    with pytest.raises(ValueError, match="Did you mean 'batch'"):
        load(heads(), sizes={"bach": 1})


def branching(condition):
    then = graph([node("Add", ["x", "x"], ["a"])], outputs=["a"])
    otherwise = graph([node("Concat", ["x", "x"], ["b"], axis=0)], outputs=["b"])
    return node("If", [condition], ["chosen"], "choice", then_branch=then, else_branch=otherwise)


def test_a_constant_condition_leaves_one_branch(x):
    loaded = load(model([branching("c")], [typed("x", [3, 4])], ["chosen"], c=True))
    assert [call.operator for call in loaded.nodes] == [topi.add]


def test_a_condition_may_depend_on_data(target, x, tmp_path):
    nodes = [
        node("ReduceSum", ["x"], ["total"], keepdims=0),
        node("Greater", ["total", "zero"], ["c"]),
        branching("c"),
        node("Sub", ["chosen", "total"], ["y"]),
    ]
    module = topi.compile(load(model(nodes, [typed("x", ["n", 4])], zero=np.float32(0))))
    for _ in range(2):
        assert np.array_equal(module(x), 2 * x - 66)
        assert np.array_equal(module(x=-x), np.concat([-x, -x]) + 66)
    assert module.report().kernels
    with pytest.raises(topi.ShapeError):
        module(x.T)
    if target.kind.name != "reference":
        module.save(tmp_path / "m.topi")
        assert np.array_equal(topi.load(tmp_path / "m.topi")(-x), np.concat([-x, -x]) + 66)


def test_an_input_may_give_a_shape_or_have_no_rank(x):
    proto = model([node("Reshape", ["x", "s"], ["y"])], [typed("x", None), typed("s", [2], "int64")])
    assert [load(proto)(x, np.array(shape)).shape for shape in ([2, 6], [-1, 1])] == [(2, 6), (12, 1)]


def function(name, nodes, **more):
    imports = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, ["a"], ["b"], nodes, imports, **more)


def test_local_functions_take_attributes(x):
    inner = node("LeakyRelu", ["a"], ["b"])
    inner.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    inner.attribute[0].ref_attr_name = "slope"
    nodes = [
        node("Leak", ["x"], ["h"], domain="local", slope=0.5),
        node("Leak", ["h"], ["y"], domain="local"),
    ]
    functions = [function("Leak", [inner], attributes=["slope"])]
    assert np.allclose(
        run(model(nodes, [typed("x", [3, 4])], domains=["local"], functions=functions), -x), -x * 0.005
    )


def test_nodes_may_be_out_of_order_and_outputs_may_be_anything(x):
    nodes = [node("Add", ["h", "x"], ["y"]), node("Add", ["x", "x"], ["h"])]
    y, again, same, w = run(model(nodes, [typed("x", [3, 4])], ["y", "y", "x", "w"], w=W), x)
    assert (
        np.array_equal(y, 3 * x)
        and np.array_equal(again, y)
        and np.array_equal(same, x)
        and np.array_equal(w, W)
    )


def test_all_unsupported_operators_are_in_one_error():
    inner = graph([node("Inner", ["x"], ["a"], domain="acme")], outputs=["a"])
    nodes = [
        node("First", ["x"], ["h"], domain="acme"),
        node("If", ["h"], ["y"], then_branch=inner, else_branch=inner),
    ]
    with pytest.raises(MissingKernelError, match=r"First \(acme 1\), Inner \(acme 1\), StringConcat"):
        load(model([*nodes, node("StringConcat", ["x", "x"], ["z"])], [X], domains=["acme"], opset=20))


def doubling(count):
    names = [f"F{at}" for at in range(count)]
    calls = (
        [node(callee, ["a"], ["h"], domain="local"), node(callee, ["h"], ["b"], domain="local")]
        for callee in names[1:]
    )
    functions = [*map(function, names, calls), function(names[-1], [node("Neg", ["a"], ["b"])])]
    return model([node("F0", ["x"], ["y"], domain="local")], [X], domains=["local"], functions=functions)


def calling_itself():
    again = function("F", [node("F", ["a"], ["b"], domain="local")])
    return model([node("F", ["x"], ["y"], domain="local")], [X], domains=["local"], functions=[again])


def short_tensor():
    proto = model([node("Add", ["x", "w"], ["y"])], [X], w=W)
    proto.graph.initializer[0].dims[0] = 1 << 40
    return proto


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"", "not ONNX"),
        (lambda: b"<html>a page</html>", "not ONNX"),
        (lambda: heads().SerializeToString()[:400], "cut short"),
        (lambda: heads().SerializeToString()[:-6], "cut short"),
        (
            lambda: model([node("Neg", ["h"], ["y"], "a"), node("Neg", ["y"], ["h"])], [X]),
            "cycle, through the node 'a'",
        ),
        (lambda: model([node("Neg", ["ghost"], ["y"])], [X]), "'ghost', which is missing"),
        (lambda: model([node("Neg", ["x"], ["y"])] * 2, [X]), "defined twice"),
        (lambda: model([node("Neg", ["x"], ["y"])], [X], opset=99), "opset 99 .* newer"),
        (lambda: model([node("Neg", ["x"], ["y"], domain="other")], [X]), "does not import"),
        (lambda: model([node("ConstantOfShape", ["s"], ["y"])], s=[1 << 20, 1 << 20]), "limit for folding"),
        (lambda: doubling(30), "more than 50,720 nodes"),
        (calling_itself, "call themselves"),
        (short_tensor, "does not fit"),
    ],
)
def test_a_bad_file_gets_a_short_error_with_its_cause(tmp_path, make, words):
    content, path = make(), tmp_path / "bad.onnx"
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    with pytest.raises(ModelError, match=words) as caught:
        load(path)
    assert str(path) in str(caught.value) and len(str(caught.value)) < 400


def with_external_data(folder, location="w.bin", **fields):
    folder.mkdir(exist_ok=True)
    (folder / "w.bin").write_bytes(bytes(64) + W.tobytes())
    proto = model([node("Add", ["x", "w"], ["y"])], [typed("x", [8, 8])], w=W)
    (tensor,) = proto.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, "offset": 64, **fields}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_mapped_when_asked_even_in_a_cache_of_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots"
    with_external_data(blobs), snapshot.mkdir()
    for name, blob in (("model.onnx", "a1"), ("w.bin", "b2")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../blobs/{blob}")
    loaded = load(snapshot / "model.onnx", mmap=True)
    base = loaded.nodes[0].inputs[1].constant
    while isinstance(base, np.ndarray):
        base = base.base
    assert isinstance(base.obj, mmap.mmap) and np.array_equal(topi.compile(loaded)(W), 2 * W)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"location": "../other/w.bin"}, "outside the model's folder"),
        ({"location": "{other}/w.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "none.bin"}, "cannot be read"),
        ({"location": "pipe"}, "not a regular file"),
        ({"offset": 65}, "outside 'w.bin'"),
        ({"offset": -1}, "outside 'w.bin'"),
        ({"offset": "x"}, "no number"),
        ({"length": 8}, "needs 256 bytes"),
    ],
)
def test_external_data_must_stay_in_the_folder_and_in_its_file(tmp_path, fields, words):
    other = with_external_data(tmp_path / "other").parent
    path = with_external_data(
        tmp_path / "model", **{key: str(field).format(other=other) for key, field in fields.items()}
    )
    (path.parent / "link.bin").symlink_to(other / "w.bin")
    os.mkfifo(path.parent / "pipe")
    with pytest.raises(ModelError, match=words):
        load(path)


def test_the_backend_runs_models_and_nodes_and_a_refusal_is_a_skip(x):
    proto = model([node("Add", ["x", "x"], ["y"])], [typed("x", [3, 4])])
    assert np.array_equal(backend.prepare(proto, target="reference").run({"x": x})["y"], 2 * x)
    assert np.array_equal(backend.run_model(proto, [x])[0], 2 * x)
    assert np.array_equal(
        backend.run_node(node("Clip", ["x", "", "top"], ["y"]), [x, np.float32(3)])[0], x.clip(max=3)
    )
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    with pytest.raises(unittest.SkipTest, match="StringConcat"):
        backend.prepare(model([node("StringConcat", ["x", "x"], ["y"])], [X], opset=20))


def test_the_commands_take_onnx_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(heads(), "heads.onnx")
    np.savez("inputs.npz", x=(x := np.ones((2, 3, 8), "f")))
    np.save("x.npy", x)
    assert main(["run", "heads.onnx", "inputs.npz", "-o", "a.npy"]) == 0
    assert (
        main(["compile", "heads.onnx", "-o", "heads.topi"])
        == main(["run", "heads.topi", "x.npy", "-o", "b.npy"])
        == 0
    )
    assert np.array_equal(np.load("a.npy"), np.load("b.npy")) and np.load("a.npy").shape == (2, 3, 2, 4)
    assert main(["run", "absent.onnx"]) == 2


@pytest.mark.parametrize("content", [b"", bytes(64 + W.nbytes)], ids=["emptied", "rewritten"])
def test_external_data_may_change_under_a_graph_and_its_module(tmp_path, content):
    loaded = load(with_external_data(tmp_path))
    module = topi.compile(loaded)
    (tmp_path / "w.bin").write_bytes(content)
    assert np.array_equal(module(W), 2 * W) and np.array_equal(loaded(W), 2 * W)


def test_a_proto_may_change_under_its_graph():
    proto = model([node("Add", ["x", "w"], ["y"])], [typed("x", [8, 8])], w=W)
    loaded = load(proto)
    proto.graph.initializer[0].raw_data = bytes(W.nbytes)
    proto.Clear()
    assert np.array_equal(loaded(W), 2 * W)


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path):
    (path := tmp_path / "w.bin").write_bytes(bytes(64))
    with pytest.raises(ModelError, match="changed while"), (file := File(path, is_mapped=False)).opened("It"):
        path.write_bytes(b"")
        file.array(0, 64)


def test_large_weights_inside_a_file_outlive_it(tmp_path):
    x, w = np.ones((1, 200), "f"), np.random.default_rng(0).random((200, 200), "f")
    nodes = [node("Add", ["x", "small"], ["h"]), node("MatMul", ["h", "w"], ["y"])]
    proto, path = model(nodes, [typed("x", [1, 200])], small=np.float32(1), w=w), tmp_path / "m.onnx"
    onnx.save(proto, path)
    loaded = load(path)
    path.write_bytes(path.read_bytes()[:-999])
    assert np.allclose(topi.compile(loaded)(x), 2 * x @ w)
    with pytest.raises(ModelError, match="cut short"):
        load(path)
    proto.graph.initializer[1].dims[0] += 1
    onnx.save(proto, path)
    with pytest.raises(ModelError, match="does not fit its shape"):
        load(path)
