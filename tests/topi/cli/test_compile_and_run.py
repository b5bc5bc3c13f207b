import json
import os
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import topi
from topi.cli import main

SOURCE = """
import topi

def layer(x, w, by=1.0):
    return topi.multiply(topi.matmul(x, w), by)

def both(x):
    return {"file": topi.negative(x), "same": x}

def broken(x):
    raise KeyError("mine")
"""
X, W = np.arange(12, dtype="f").reshape(3, 4), np.arange(16, dtype="f").reshape(4, 4)
LAYER = "shell_model:layer", "float32[n,4]", "w.npy"


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs it in a folder with a model and its inputs, and gives its status and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("shell_model.py").write_text(SOURCE)
    np.save("x.npy", X)
    np.save("w.npy", W)

    def run(*words):
        status, printed = main(words), capsys.readouterr()
        return status, printed.err if status else printed.out

    yield run
    sys.modules.pop("shell_model", None)


def test_a_module_is_compiled_saved_and_run(command):
    status, text = command("compile", *LAYER, "by=2.0", "-o", "m.topi")
    assert (
        status == 0 and "x: float32[n, 4]" in text and "0 bytes of weights" in text and "Wrote m.topi" in text
    )
    np.savez("inputs.npz", w=W, x=X)
    for inputs in (["x.npy", "w.npy"], ["w=w.npy", "x=x.npy"], ["inputs.npz"]):
        status, text = command("run", "m.topi", *inputs, "-o", "y.npy")
        assert (status, text) == (
            0,
            "output: float32[3, 4] = [112.0, 124.0, 136.0, 148.0, 304.0, 348.0, ...]\n",
        )
        np.testing.assert_array_equal(np.load("y.npy"), 2 * X @ W, strict=True)
        os.remove("y.npy")


def test_compile_exports_reports_and_draws(command):
    status, text = command(
        "compile", *LAYER, "--export-c", "c", "--size", "n=8", "--report", "--dot", "m.dot"
    )
    assert status == 0 and "partitions (1)" in text and Path("m.dot").read_text().startswith("digraph")
    assert "float32[8, 4]" in Path("c/layer_module.h").read_text()
    command("compile", *LAYER, "-o", "m.topi")
    assert command("compile", "m.topi", "--export-c", "c", "--size", "n=9")[0] == 0
    assert "float32[9, 4]" in Path("c/layer_module.h").read_text()


def test_one_name_is_one_size(command):
    command("compile", "shell_model:layer", "float32[n,n]", "float32[n,4]", "-o", "m.topi")
    np.testing.assert_array_equal(topi.load("m.topi")(W, W), W @ W)
    assert "n = 3" in command("run", "m.topi", "x.npy", "w.npy")[1]


def test_progress_shows_on_a_terminal(command, monkeypatch):
    assert "compiling" not in command("compile", *LAYER)[1]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "compiling" in command("compile", *LAYER)[1]


def test_run_compiles_a_function_and_profiles_it(command):
    words = "w=w.npy", "by=2.0", "x=x.npy", "-o", "y.npz", "--profile", "--trace", "t.json"
    status, text = command("run", "shell_model:layer", *words, "--target", "reference")
    assert status == 0 and "reference" in text and "in all" in text
    np.testing.assert_array_equal(np.load("y.npz")["output"], 2 * X @ W)
    assert any("matmul" in each["name"] for each in json.loads(Path("t.json").read_text())["traceEvents"])


def test_outputs_keep_their_names_and_bfloat16_its_bits(command):
    np.save("half.npy", X.astype(ml_dtypes.bfloat16))
    status, text = command("run", "shell_model:both", "half.npy", "-o", "y.npz", "--target", "reference")
    assert status == 0 and "file: bfloat16[3, 4]" in text
    with np.load("y.npz") as saved:
        assert [*saved] == ["file", "same"] and (saved["file"].view(ml_dtypes.bfloat16) == -X).all()


def test_a_write_that_fails_leaves_the_old_file(command, monkeypatch):
    def halfway(stream, array, **options):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", halfway)
    before = sorted(os.listdir())
    status, text = command(
        "run", "shell_model:layer", "w.npy", "w.npy", "-o", "x.npy", "--target", "reference"
    )
    assert status == 2 and "No space left" in text
    assert sorted(os.listdir()) == before and (np.load("x.npy") == X).all()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled(command):
    np.save("object.npy", np.array([Trap()]))
    np.savez("object.npz", x=np.array([Trap()]))
    Path("pickle.npz").write_bytes(pickle.dumps(Trap()))
    for name in ("object.npy", "object.npz", "pickle.npz"):
        status, text = command("run", "shell_model:both", name)
        assert status == 2 and f"{name} cannot be read" in text
    assert "not a saved module" in command("run", "pickle.npz")[1] and not os.path.exists("unpickled")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile shell_model:leyer x.npy", "layer"),
        ("compile no_such_model:f x.npy", "cannot be imported"),
        ("compile shell_model:broken x.npy", "KeyError"),
        ("compile shell_model:layer x.npy", "'w'"),
        ("compile shell_model:both float32[n+1]", "not a size or a name"),
        ("compile shell_model:both float32[n] --export-c c -o new.topi", "--size n=N"),
        ("compile shell_model:both float32[n] --size m=2 -o new.topi", "no symbolic size 'm'"),
        ("compile shell_model:both float32[n] --size n=-2", "whole number"),
        ("compile shell_model:both x.npy --target cpuu", "cpu"),
        ("compile shell_model:both x.npy --delegate opnecl", "opencl"),
        ("compile shell_model:both x.npy -o missing/new.topi", "cannot be written"),
        ("compile m.topi x.npy", "compiled already"),
        ("run missing.topi x.npy", "cannot be read"),
        ("run m.topi x.npy", "lacks 'w'"),
        ("run m.topi x.npy v=w.npy", "no input 'v'"),
        ("run m.topi x.npy 2.0", "'w'"),
        ("run m.topi x.npy x.npy", "float32[4, 4]"),
        ("run m.topi x.npy w.npy --target cpu", "compiled already"),
        ("run m.topi x.npy w.npy -o y.txt", ".npz"),
        ("run m.topi x.npy w.npy --trace missing/t.json", "cannot be written"),
        ("run shell_model:both x.npy -o y.npy", "file, same"),
    ],
)
def test_a_mistake_is_a_short_message(command, line, message):
    if " m.topi" in line:
        command("compile", *LAYER, "-o", "m.topi")
    before = sorted(os.listdir())
    status, text = command(*line.split())
    assert status == 2 and message in text and len(text.splitlines()) <= 3
    assert sorted(os.listdir()) == before


def contents():
    return {each: each.read_bytes() for each in Path().rglob("*") if each.is_file()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run shell_model:layer x.npy w.npy -o x.npy", "the input x.npy"),
        ("run shell_model:layer x.npy w=w.npy -o sub/../w.npy", "the input w.npy"),
        ("run shell_model:layer x.npy w.npy -o soft.npy", "the input x.npy"),
        ("run shell_model:layer soft.npy w.npy --trace hard.npy", "the input soft.npy"),
        ("run shell_model:layer in.npz -o here/in.npz", "the input in.npz"),
        ("run shell_model:layer in.npz -o y.npy --trace here/y.npy", "each other"),
        ("run m.topi x.npy --trace m.topi", "the model m.topi"),
        ("compile m.topi -o ./m.topi", "the model m.topi"),
        ("compile shell_model:both x.npy -o shell_model.py", "the Python source"),
        ("compile shell_model:both x.npy --dot x.npy", "the input"),
        ("compile shell_model:both x.npy --export-c x.npy", "the input"),
        ("compile shell_model:both x.npy -o new --dot dangling", "each other"),
        ("compile shell_model:both x.npy -o c --export-c c/inner", "each other"),
        ("compile shell_model:both x.npy --dot here/c/Makefile --export-c c", "each other"),
        ("compile shell_model:both x.npy -o c/both_module.h --export-c c/", "each other"),
    ],
)
def test_an_output_replaces_no_input_and_no_other_output(command, line, message):
    os.mkdir("sub")
    os.symlink("x.npy", "soft.npy"), os.link("x.npy", "hard.npy")
    os.symlink(".", "here"), os.symlink("new", "dangling")
    np.savez("in.npz", x=X, w=W)
    Path("m.topi").write_text("never opened")
    before, (status, text) = contents(), command(*line.split())
    assert status == 2 and message in text and contents() == before


def test_an_output_replaces_no_part_of_an_onnx_model(command):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[4,4] x) => (float[4,4] y) { y = Add(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    os.mkdir("sub")
    onnx.save(model, "sub/m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    before = contents()
    assert "the model sub/m.onnx" in command("compile", "sub/m.onnx", "-o", "sub/m.onnx")[1]
    assert (
        "sub/w.bin would replace the model's external"
        in command("run", "sub/m.onnx", "w.npy", "--trace", "sub/w.bin")[1]
    )
    assert contents() == before


def test_an_output_replaces_no_file_that_the_python_source_reads(command):
    Path("shell_model.py").write_text("import numpy\nWEIGHTS = numpy.load('w.npy')\n" + SOURCE)
    status, text = command("compile", "shell_model:both", "x.npy", "-o", "w.npy")
    assert status == 2 and "the model's data w.npy" in text and (np.load("w.npy") == W).all()


def test_an_earlier_output_is_replaced_and_may_lie_beside_the_c(command):
    for _ in range(2):
        assert command("compile", "shell_model:both", "x.npy", "-o", "c/m.topi", "--export-c", "c")[0] == 0


def test_an_input_is_read_before_anything_can_change_its_file(command):
    Path("shell_model.py").write_text(
        "import numpy\nnumpy.save('x.npy', numpy.zeros((3, 4), 'f'))\n" + SOURCE
    )
    assert command("run", "shell_model:layer", "x.npy", "w.npy", "-o", "y.npy")[0] == 0
    np.testing.assert_array_equal(np.load("y.npy"), X @ W)


def test_the_items_of_a_sequence_are_numbered(command):
    onnx = pytest.importorskip("onnx")
    text = """
        <ir_version: 10, opset_import: ["": 17]>
        rows (float[3, 4] x) => (seq(float[1, 4]) parts) { parts = SplitToSequence(x) }
    """
    onnx.save(onnx.parser.parse_model(text), "rows.onnx")
    assert command("run", "rows.onnx", "x.npy", "-o", "y.npz")[0] == 0
    np.testing.assert_array_equal([np.load("y.npz")[f"parts.{at}"][0] for at in range(3)], X)
    status, text = command("run", "rows.onnx", "x.npy", "-o", "y.npy")
    assert status and "parts.0, parts.1, parts.2. Use .npz" in text and not os.path.exists("y.npy")
