"""Runs one of ONNX Runtime's own operators there and here, and compares the results."""

import numpy as np
import pytest
from onnx import helper

import topi
from tests.topi.onnx.building import graph, node, typed
from topi.onnx import load

onnxruntime = pytest.importorskip("onnxruntime")
rng = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return rng.standard_normal(shape).astype(dtype)


def integers(*shape, dtype="uint8", below=None):
    limits = np.iinfo(dtype)
    return rng.integers(*((0, below) if below else (limits.min, limits.max + 1)), shape, dtype)


class Fixed:
    """An input that is an initializer."""

    def __init__(self, array):
        self.array = array


def one_node(op_type, inputs, outputs=1, axes=None, domain="com.microsoft", version=21, **attributes):
    """The model and its feed. `axes` has names for the first sizes of some inputs, by their places."""
    names = ["" if given is None else f"x{place}" for place, given in enumerate(inputs)]
    named = {name: given for name, given in zip(names, inputs, strict=True) if name}
    constants = {name: given.array for name, given in named.items() if isinstance(given, Fixed)}
    feed = {name: np.asarray(given) for name, given in named.items() if name not in constants}
    declared = []
    for name, array in feed.items():
        own = (axes or {}).get(int(name[1:]), "").split()
        shape = [size if size != "_" else array.shape[at] for at, size in enumerate(own)]
        declared.append(typed(name, [*shape, *array.shape[len(own) :]], array.dtype))
    wanted = range(outputs) if isinstance(outputs, int) else outputs
    results = [f"y{place}" if place in wanted else "" for place in range(max(wanted) + 1)]
    call = node(op_type, names, results, domain=domain, **attributes)
    imports = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    body = graph([call], declared, list(filter(None, results)), **constants)
    return helper.make_model(body, opset_imports=imports, ir_version=10), feed


def theirs(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def compiled(model, target="reference"):
    module = topi.compile(load(model), target)

    def call(feed):
        found = module(**feed)
        return [np.asarray(each) for each in (found if isinstance(found, tuple | list) else [found])]

    return call


def assert_agree(found, expected, tolerance=2e-5):
    """Quantised results may differ by one step, where the real value is next to a tie."""
    assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in expected]
    for ours, wanted in zip(found, expected, strict=True):
        difference = np.abs(ours.astype(float) - wanted)
        if wanted.dtype.kind == "f":
            assert difference.max(initial=0) <= tolerance * max(np.abs(wanted).max(initial=0), 1), (
                ours,
                wanted,
            )
        else:
            assert difference.max(initial=0) <= (wanted.itemsize == 1) and difference.mean() < 0.02


def agrees(op_type, *inputs, tolerance=2e-5, target="reference", **keywords):
    model, feed = one_node(op_type, inputs, **keywords)
    assert_agree(compiled(model, target)(feed), theirs(model, feed), tolerance)


def refused(error, match, op_type, *inputs, **keywords):
    with pytest.raises(error, match=match):
        model, feed = one_node(op_type, inputs, **keywords)
        compiled(model)(feed)
