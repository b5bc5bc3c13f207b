"""Files that a released version wrote. Every later one must open them whole, so they are never made again.

For a new format version, add files beside these: `write` makes them.
"""

import json
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import BoundsError, knob, te
from targets.tuning import records

FOLDER = Path(__file__).with_name("files")
BASELINE = "cpu -mcpu=x86-64"
WEIGHT = np.arange(12, dtype="float32").reshape(4, 3)
on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="Its machine code is for x86-64 Linux."
)


def layer(x, rows):
    """With symbolic sizes, weights, a view, a scan, an index from data and two outputs."""
    y = topi.relu(x @ WEIGHT)
    return topi.cumulative_sum(y[::-1], axis=0), topi.take(y, rows, axis=0)


@topi.operator(name="released.row_sums")
def row_sums(x):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute((x.shape[0],), lambda i: te.sum(x[i, k] * 2, k))


@row_sums.register_schedule("cpu", name="in_blocks")
def in_blocks(outs):
    s = te.create_schedule(outs)
    s[outs[0]].split(outs[0].op.axis[0], knob("rows", [4, 16]))
    return s


@row_sums.register("cpu", cost=2.0, name="doubled_last")
def doubled_last(x):
    k = te.reduce_axis((0, x.shape[1]))
    sums = te.compute((x.shape[0],), lambda i: te.sum(x[i, k], k))
    return te.compute(sums.shape, lambda i: sums[i] * 2)


def same_hardware():
    facts = targets.Facts(
        model="Example", vector_bytes=16, cache_bytes=(1 << 15,), features=frozenset({"sse2"})
    )
    return targets.get_facts.scoped("cpu", lambda target: facts)


def write(version):
    inputs = te.placeholder((te.var("n"), 4), name="x"), te.placeholder((te.var("k"),), "int64", "rows")
    topi.compile(topi.capture(layer, *inputs), BASELINE).save(FOLDER / f"module-{version}.topi")
    with tempfile.TemporaryDirectory() as folder, same_hardware():
        os.environ["GENERICFUNC_TUNING_DIR"] = folder
        topi.tune(row_sums, np.ones((256, 64), "float32"), target=BASELINE, seconds=1)
        shutil.copy(Path(folder, "records.jsonl"), FOLDER / f"records-{version}.jsonl")


@on_x86_linux
def test_a_module_of_version_1_runs():
    module = topi.load(FOLDER / "module-1.topi")
    assert module.input_names == ("x", "rows") and module.report().kernels[0].source
    for n in (2, 37):
        x = np.random.default_rng(n).integers(-4, 5, (n, 4)).astype("float32")
        y = np.maximum(x @ WEIGHT, 0)
        sums, picked = module(x, rows=np.array([1, 0, 1]))
        assert np.array_equal(sums, y[::-1].cumsum(0)) and np.array_equal(picked, y[[1, 0, 1]])
    with pytest.raises(BoundsError):
        module(x, np.array([37]))


@on_x86_linux
@pytest.mark.filterwarnings("error")
def test_records_of_version_1_are_read_whole_and_still_serve_their_call(monkeypatch):
    path = FOLDER / "records-1.jsonl"
    lines = [json.loads(each) for each in path.read_text().splitlines()]
    monkeypatch.setattr(records, "_shipped", {})
    topi.tuning.add_records(path)
    for line, record in zip(lines, records.of(row_sums.name), strict=True):
        assert all(getattr(record, field) == value for field, value in line.items() if field != "version")
    with Target(BASELINE), same_hardware():
        assert row_sums.explain(np.ones((200, 64), "float32")).chosen.reason == "a tuning record chose it"
