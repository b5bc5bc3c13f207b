"""Paths with spaces and accents, and text files as editors save them, work as clean ones do."""

import shutil

import pytest

from genericfunc import Target, discovery
from targets.tuning import records
from tests.stress.mutating import IS_LONG

ASCII_ONLY = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
LOCALES = [ASCII_ONLY, *([{"LC_ALL": "C"}, {"LC_ALL": "C.UTF-8"}] if IS_LONG else [])]
NAMES = ["Zoë Müller", *(["l'été #1 (50%) $x [a]"] if IS_LONG else [])]

JOB = """
import contextlib, os, pathlib, subprocess, sys
import numpy as np, onnx, targets, topi
from topi.cli import main

home = pathlib.Path(os.environ["HOME"])
os.chdir(home)
x, w = np.ones((2, 4), "float32"), np.arange(16, dtype="float32").reshape(4, 4)
model, saved, inputs, outputs, drawing, trace = (
    str(home / f"{home.name}{suffix}") for suffix in (".onnx", ".topi", ".npy", ".npz", ".dot", ".json")
)
np.save(inputs, x)
(home / f"{home.name}.data").write_bytes(w.tobytes())
weights = onnx.TensorProto(name="w", dims=w.shape, data_type=1, data_location=1)
weights.external_data.add(key="location", value=os.fsencode(home.name).decode() + ".data")
ports = [[onnx.helper.make_tensor_value_info(name, 1, x.shape)] for name in ("entr\\xe9e", "\\u51fa")]
node = onnx.helper.make_node("MatMul", ["entr\\xe9e", "w"], ["\\u51fa"], name="n\\u0153ud")
graph = onnx.helper.make_graph([node], "g", *ports, [weights])
proto = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)])
pathlib.Path(model).write_bytes(proto.SerializeToString())

assert main(["compile", model, "-o", saved, "--export-c", home.name, "--dot", drawing, "--report"]) == 0
assert main(["run", saved, inputs, "-o", outputs, "--profile", "--trace", trace]) == 0
assert np.array_equal(np.load(outputs)["\\u51fa"], x @ w)
x.tofile("x")
subprocess.run(["make", "-s", "-C", home.name], check=True)
subprocess.run([home / home.name / "example", home / "x", home / "y"], check=True, capture_output=True)
assert np.array_equal(np.fromfile("y", "float32"), (x @ w).ravel())

assert main(["tune", "negative", inputs, "--seconds", "0.01"]) == 0
assert main(["explain", "negative", inputs, "--source"]) == main(["cache"]) == 0
assert list(home.rglob("*.kernel")) and list(home.rglob("records.jsonl"))
"""


@pytest.mark.parametrize("locale", LOCALES, ids=lambda each: "-".join(each.values()))
@pytest.mark.parametrize("name", NAMES)
def test_a_model_goes_from_onnx_to_c_under_awkward_paths(python, tmp_path, name, locale):
    home = tmp_path / name
    home.mkdir()
    (home / "cc").symlink_to(shutil.which("cc"))
    folders = ("GENERICFUNC_CACHE_DIR", "GENERICFUNC_TUNING_DIR", "XDG_CACHE_HOME", "XDG_DATA_HOME")
    settings = dict.fromkeys(folders, "") | {"HOME": str(home), "TMPDIR": str(home), "CC": str(home / "cc")}
    if name != NAMES[0]:
        settings |= {each: str(home / each) for each in folders}
    printed = python(JOB, PYTHONWARNINGS="error::RuntimeWarning", **settings, **locale)
    assert any(line.startswith("Wrote") for line in printed)


SAVED_AS = {
    "a byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n"),
    "no last newline": lambda text: text.rstrip("\n"),
}
as_people_save = pytest.mark.parametrize("saved", SAVED_AS.values(), ids=SAVED_AS)


@as_people_save
def test_tuning_records_survive_an_editor_and_take_more(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("GENERICFUNC_TUNING_DIR", str(tmp_path))
    fields = dict.fromkeys(("operator", "structure", "hardware", "implementation"), "é")

    def keep(seconds):
        records.keep(records.Record(**fields, shapes=[[2]], knobs={}, seconds=seconds, measured=[]))

    keep(1)
    keep(2)
    file = tmp_path / "records.jsonl"
    file.write_bytes(saved(file.read_text()).encode())
    keep(3)
    monkeypatch.setattr(records, "_own", {})
    assert [each.seconds for each in records.of("é")] == [1, 2, 3]


@as_people_save
def test_entry_points_survive_an_editor(saved, tmp_path):
    (folder := tmp_path / "acme-1.0.dist-info").mkdir()
    (folder / "entry_points.txt").write_bytes(saved(f"[{discovery.GROUP}]\nacme = acme.kind\n").encode())
    assert list(discovery._read_folders([str(tmp_path)])) == [("acme", "acme.kind", "acme")]


@as_people_save
def test_a_target_in_json_survives_an_editor(saved):
    assert Target(saved('{\n  "kind": "cuda",\n  "arch": "sm_80"\n}\n')) == Target("cuda -arch=sm_80")
    assert Target(saved("cuda\n-arch=sm_80\n")) == Target("cuda -arch=sm_80")
