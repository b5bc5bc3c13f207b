"""A tuning file, a saved module's header or a model, however it was changed, is read or refused."""

import contextlib
import hashlib
import json
import struct
import warnings

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

import topi
from schedules import te
from targets.runtime.host import HostDevice
from targets.tuning import records
from tests.stress.mutating import changed_bytes, changed_data, changed_text, fuzz
from topi.graph.export import save
from topi.graph.runtime.engine import Engine
from topi.onnx import files


def test_a_damaged_record_is_skipped_and_spoils_no_call(tmp_path, monkeypatch):
    monkeypatch.setenv("GENERICFUNC_TUNING_DIR", str(tmp_path))
    x, file = np.ones((8, 8), "float32"), tmp_path / "records.jsonl"
    topi.tuning.tune(topi.matmul, x, x, target="cpu", seconds=0.01)
    good = file.read_text().splitlines()[-1]

    def draw(numbers):
        if numbers.random() < 0.2:
            return changed_text(numbers, [good])
        return json.dumps(changed_data(numbers, json.loads(good)))

    def read(line):
        file.write_bytes(f"{good}\n{line}\n".encode(errors="surrogateescape"))
        monkeypatch.setattr(records, "_own", {})
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter("always")
            assert records.of("topi.matmul")[0].origin.endswith("line 1")
        assert all(each.category is topi.tuning.TuningWarning for each in given)
        if not given:
            assert str(topi.matmul.explain(x, x))
        return not given

    fuzz(draw, read, quick=40, long=600)


def sealed(header, blobs):
    header = header.ljust(-(-len(header) // 64) * 64)
    start = save.MAGIC + struct.pack("<QQQ", 1, 64 + len(header) + len(blobs), len(header))
    return start + hashlib.sha256(start + bytes(32) + header + blobs).digest() + header + blobs


@pytest.fixture(scope="module")
def saved():
    """A module's header, and the rest, which no test changes."""
    weights = np.ones((4, 4), "float32")

    def model(x, rows):
        return topi.take(topi.tanh(x @ weights), rows, axis=0), x[1:].T

    inputs = te.placeholder((te.var("n"), 4)), te.placeholder((2,), "int64")
    content = save.to_bytes(topi.compile(topi.capture(model, *inputs), "cpu")._body.program)
    end = 64 + struct.unpack_from("<Q", content, 24)[0]
    return content[64:end], content[end:]


@pytest.mark.parametrize(
    "change",
    [
        lambda header: header["steps"][0].update(name=1),
        lambda header: header["steps"][0].update(in_place=[9]),
        lambda header: header["steps"][0].update(program=-1),
        lambda header: header["steps"][0]["inputs"].pop(),
        lambda header: header["steps"].pop(0),
        lambda header: header["inputs"][0]["shape"].pop(0),
        lambda header: header["expressions"][0].update(dtype="bool"),
        lambda header: header.update(refusals={"node": "reason"}),
    ],
)
def test_a_header_that_makes_no_sense_is_refused_at_loading(saved, change):
    change(header := json.loads(saved[0]))
    with pytest.raises(topi.ModuleFileError, match="header is not valid"):
        save.from_bytes(sealed(json.dumps(header).encode(), saved[1]))


def test_a_changed_header_is_described_or_refused_and_no_code_is_loaded(saved, monkeypatch):
    text, blobs = saved
    header = json.loads(text)
    monkeypatch.setattr(HostDevice, "load", lambda *_: pytest.fail("Code was loaded."))

    def draw(numbers):
        if numbers.random() < 0.1:
            return changed_bytes(numbers, text, range(len(text)))
        return json.dumps(changed_data(numbers, header)).encode()

    def read(changed):
        module = topi.Module(Engine(save.from_bytes(sealed(changed, blobs)), (), []))
        assert repr(module) and save.from_bytes(save.to_bytes(module._body.program))
        report = module.report({"n": 3})
        assert str(report) and report.dot()

    fuzz(draw, read, quick=150, long=3000)


def test_weights_are_taken_from_a_file_as_protobuf_reads_them(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LARGE", 8)
    arrays = [np.arange(count, dtype="float32") for count in (3, 1, 40)]
    tensors = [onnx.numpy_helper.from_array(each, f"w{at}") for at, each in enumerate(arrays)]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["w0"], ["y"])], "g", [], [], tensors)
    good, file = onnx.helper.make_model(graph).SerializeToString(), tmp_path / "model.onnx"

    def draw(numbers):
        # Messages that follow each other are merged.
        content = good * numbers.choice([1, 1, 2])
        return changed_bytes(numbers, content, range(len(content)))

    def parsed(content):
        try:
            return onnx.ModelProto.FromString(content)
        except DecodeError:
            return None

    def read(content):
        file.write_bytes(content)
        ours, weights, theirs = None, {}, parsed(content)
        with (
            (source := files.File(file, is_mapped=False)).opened("The model"),
            contextlib.suppress(DecodeError),
        ):
            ours, weights = files.read_model(source)
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            for place, data in weights.items():
                ours.graph.initializer[place].raw_data = data.tobytes()
            assert ours.SerializeToString() == theirs.SerializeToString()
        return theirs is not None and bool(weights)

    fuzz(draw, read, quick=500, long=20_000)
