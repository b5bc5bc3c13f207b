"""Whole models, compiled as they are loaded, beside ONNX Runtime with all its optimisations and the same threads."""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime

import targets
import topi
from benchmarks.harness import Case, Figure, medians, spelled
from benchmarks.zoo import MODELS

HEADLINE = ("resnet50", "minilm", "minilm-quantised")
_TUNING_SECONDS = float(os.environ.get("TUNING_SECONDS", "600"))

# A new process builds a model from argv[1], calls it, and prints its seconds of building and its peak memory.
_PROCESS = """
import pickle, re, sys, time
{imports}
start = time.perf_counter()
model = {build}
seconds = time.perf_counter() - start
inputs = pickle.loads(sys.stdin.buffer.read())
for _ in range(5):
    {call}
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
_COMPILING = {
    "imports": "import topi.onnx",
    "build": "topi.compile(topi.onnx.load(sys.argv[1]))",
    "call": "model(**inputs)",
}
_LOADING = _COMPILING | {"imports": "import topi", "build": "topi.load(sys.argv[1])"}
_THEIRS = {
    "imports": "import onnxruntime",
    "build": "onnxruntime.InferenceSession(sys.argv[1])",
    "call": "model.run(None, inputs)",
}


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = targets.facts("cpu").cores
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.InferenceSession(path, options)


@functools.lru_cache(maxsize=1)
def both(name):
    path = MODELS[name].path()
    return topi.compile(topi.onnx.load(path)), session_of(path)


def beside_onnxruntime(name, *sizes):
    inputs = MODELS[name].inputs(*sizes)
    label = f"{name}, {' x '.join(map(str, sizes))}"
    peer = {"ONNX Runtime": lambda: both(name)[1].run(None, inputs)[0]}
    return Case(label, lambda: both(name)[0](**inputs), peer, tolerance=MODELS[name].tolerance)


def starting(name):
    def process(parts, path):
        command = [sys.executable, "-c", _PROCESS.format(**parts), path]
        settings = os.environ | {"GENERICFUNC_CACHE_DIR": folder, "PYTHONDONTWRITEBYTECODE": ""}
        seconds, kilobytes = subprocess.check_output(command, input=inputs, env=settings).split()
        return spelled(float(seconds)), int(kilobytes) // 1024

    inputs, path = pickle.dumps(MODELS[name].inputs(1)), MODELS[name].path()
    with tempfile.TemporaryDirectory() as folder:
        both(name)[0].save(saved := Path(folder, "saved.topi"))
        (cold, _), (warm, ours) = process(_COMPILING, path), process(_COMPILING, path)
        (loading, least), (_, theirs) = process(_LOADING, saved), process(_THEIRS, path)
    return (
        f"compiling {cold}, warm {warm}, loading {loading}; "
        f"peak {ours} MB ({ours / theirs:.2f} of ONNX Runtime's {theirs}), from the saved file {least}"
    )


def tuned(name):
    """Tunes the graph at the sizes of one call, for TUNING_SECONDS."""
    inputs, path = MODELS[name].inputs(1), MODELS[name].path()
    pairs = (zip(each.shape, inputs[each.name].shape, strict=True) for each in topi.onnx.load(path).inputs)
    graph = topi.onnx.load(path, sizes={a.name: b for pair in pairs for a, b in pair if type(a) is not int})
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, GENERICFUNC_TUNING_DIR=folder):
        untuned, report = topi.compile(graph), topi.tune(graph, seconds=_TUNING_SECONDS, **inputs)
        module = topi.compile(graph)
    times = medians({"tuned": lambda: module(**inputs), "untuned": lambda: untuned(**inputs)})
    return (
        f"{times['untuned'] / times['tuned']:.2f} x, after {_TUNING_SECONDS:g} s: {len(report.trials)} trials, "
        f"{len(report.dropped)} dropped, {len(report.best.knobs)} knobs changed"
    )


def cases() -> Iterator[Case | Figure]:
    x = np.arange(16, dtype=np.float32)
    yield Case(
        "onnx.dispatch of Add, 16 elements",
        lambda: [topi.onnx.dispatch("Add", [x, x]) for _ in range(100)],
        calls=100,
    )
    for name in MODELS:
        yield beside_onnxruntime(name, 1)
        if name in HEADLINE:
            yield beside_onnxruntime(name, 8)
            yield Figure(f"starting {name}", functools.partial(starting, name))
        for length in (16, 57, 512) if name == "minilm" else ():
            yield beside_onnxruntime(name, 1, length)
    for name in HEADLINE[:2]:
        yield Figure(f"tuning {name}", functools.partial(tuned, name))
