"""Whole models, compiled as they are loaded, beside ONNX Runtime with all its optimisations and the same threads."""

import functools
from collections.abc import Iterator

import numpy as np
import onnxruntime

import targets
import topi
from benchmarks.harness import Case
from benchmarks.zoo import MODELS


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


def cases() -> Iterator[Case]:
    x = np.arange(16, dtype=np.float32)
    yield Case(
        "onnx.dispatch of Add, 16 elements",
        lambda: [topi.onnx.dispatch("Add", [x, x]) for _ in range(100)],
        calls=100,
    )
    for name in MODELS:
        yield beside_onnxruntime(name, 1)
        if name in ("minilm", "minilm-quantised", "resnet50"):
            yield beside_onnxruntime(name, 8)
        for length in (16, 57, 512) if name == "minilm" else ():
            yield beside_onnxruntime(name, 1, length)
