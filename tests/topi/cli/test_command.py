import subprocess
import sys

import numpy as np
import pytest

from topi.cli import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs it in an empty folder, and gives its status and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*words):
        try:
            status = main(words)
        except SystemExit as leaving:
            status = leaving.code
        printed = capsys.readouterr()
        return status, printed.err if status == 2 else printed.out

    return run


def test_doctor_lists_each_target(command):
    status, text = command("doctor")
    rows = {line.split()[0]: line for line in text.splitlines() if line}
    assert status == 0 and {"cpu", "cuda", "opencl", "reference"} <= rows.keys()
    assert "works" in rows["cpu"] and "bit vectors" in rows["cpu"]


def test_doctor_fails_with_the_cause_when_the_default_target_does(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    done = subprocess.run([sys.executable, "-m", "topi", "doctor"], capture_output=True, text=True)
    assert done.returncode == 1 and "no-such-compiler" in done.stdout and "Traceback" not in done.stderr


def test_explain_takes_shapes_files_and_attributes(command):
    np.save("x.npy", np.ones((3, 5), "f").T)
    status, text = command("explain", "sum", "x.npy", "--loops", "axis=0", "keepdims=True", "--source")
    assert (
        status == 0
        and "topi.sum on cpu, float32, strided" in text
        and "in range(" in text
        and "void " in text
    )
    assert "int8 int8" in command("explain", "topi.concat", "[int8[2,3], int8[4,3]]")[1]
    assert (
        command("explain", "astype", "float32[]", "int8")[0]
        == command("explain", "add", "bool[0]", "-2.5")[0]
        == 0
    )


@pytest.mark.nvrtc
def test_explain_finds_an_operator_of_yours_for_a_target_that_is_not_here(command, tmp_path):
    (tmp_path / "my_operators.py").write_text("import topi\nsame = topi.operator(lambda x: x)\n")
    status, text = command(
        "explain", "my_operators:same", "float16[128,64]", "--target", "cuda -arch=sm_90", "--source"
    )
    assert status == 0 and "my_operators.py:2" in text and "__global__" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required"),
        (["docter"], "invalid choice"),
        (["cache", "purge"], "invalid choice"),
        (["explain"], "required"),
        (["explain", "matmull"], "matmul"),
        (["explain", "nowhere:f"], "cannot be imported"),
        (["explain", "add", "float32[2]"], "missing"),
        (["explain", "add", "float32[2]", "float32[3]"], "do not broadcast"),
        (["explain", "exp", "flaot32[2]"], "float32"),
        (["explain", "exp", "float32[n]"], "no array float32[n]"),
        (["explain", "exp", "float32[-1]"], "no array"),
        (["explain", "exp", f"float32[{10**30}]"], "no array"),
        (["explain", "exp", "missing.npy"], "cannot be read"),
        (["explain", "exp", "objects.npy"], "cannot be read"),
        (["explain", "sum", "float32[2]", "axis=len('a')"], "Python literal"),
        (["explain", "sum", "float32[2]", "axis=0", "axis=0"], "twice"),
        (["explain", "exp", "float32[2]", "--target", "cdua"], "cuda"),
    ],
)
def test_a_mistake_gives_a_short_message_and_status_2(command, words, message):
    np.save("objects.npy", np.array([None]))
    status, text = command(*words)
    assert status == 2 and message in text and len(text.splitlines()) <= 5


def test_cache_says_where_and_how_large_and_clears(command, tmp_path, monkeypatch, double, x):
    monkeypatch.setenv("GENERICFUNC_CACHE_DIR", str(tmp_path / "kept"))
    assert command("cache") == (0, f"{tmp_path / 'kept'}\n0 kernels, 0 bytes, of at most 256 MB\n")
    double(x)
    assert "\n0 kernels" not in command("cache")[1]
    assert command("cache", "clear")[1].startswith("Removed") and "\n0 kernels" in command("cache")[1]


def test_operators_that_load_on_first_use_are_found_by_name(python):
    script = "from topi.cli import main\nassert main(['explain', 'dequantize', 'int8[4]', '0.5']) == 0"
    assert "topi.dequantize" in python(script)[0]
