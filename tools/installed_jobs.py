"""Small jobs that check_install.py runs in the environments that it makes: python -I installed_jobs.py JOB.

An error of ours is printed alone, with the status 3.
"""

import importlib
import sys
import warnings
from pathlib import Path

import numpy as np

import genericfunc
import targets
import topi
from genericfunc import Target
from schedules import schedule_injective, te

RANDOM = np.random.default_rng(0)
X, W = (RANDOM.standard_normal(shape, "float32") for shape in [(300, 256), (256, 200)])
MODEL = """
    <ir_version: 10, opset_import: ["": 21]>
    layer (float[n, 256] x, float[256, 200] w) => (float[n, 200] y) {
        product = MatMul(x, w)
        y = Tanh(product)
    }
"""


def layer(x, w):
    return topi.tanh(topi.matmul(x, w))


def agree(found, expected):
    np.testing.assert_allclose(np.asarray(found), expected, atol=2e-4, rtol=2e-4)


def operators():
    expected = np.tanh(X.astype("float64") @ W)
    agree(layer(X, W), expected)
    agree(topi.jit(layer)(X, W), expected)
    agree(topi.grad(lambda x: topi.sum(layer(x, W)))(X), (1 - expected**2) @ W.T)


def compiled():
    """On the default target, which is cpu, with nothing falling back."""
    with warnings.catch_warnings(action="error"):
        operators()
        topi.compile(topi.capture(layer, X, W)).save("layer.topi")
        agree(topi.load("layer.topi")(X, W), layer(X, W))
    assert targets.stats().compiles + targets.stats().cache_hits > 0


def interpreted():
    """With no compiler: each way of running warns, and gives the right answer."""
    for job in (lambda: layer(X, W), lambda: topi.jit(lambda x: topi.exp(x) * 2)(X), operators, onnx):
        with warnings.catch_warnings(record=True, action="always") as caught, topi.fallback("warn"):
            job()
        said = " ".join(str(each.message) for each in caught)
        assert "reference" in said and "pip install" in said, said
    assert targets.stats().compiles == 0


def extensions():
    """The C extensions are optional to the install, so one that fails to build goes unnoticed there."""
    for name in (
        "genericfunc._hitpath",
        "genericfunc._capi",
        "targets.runtime._launcher",
        "targets.cpu._pool",
    ):
        assert Path(importlib.import_module(name).__file__).is_relative_to(sys.prefix)
    assert Path(genericfunc.get_include(), "genericfunc.h").is_file()


def _doubling(target):
    x = te.placeholder(X.shape)
    y = te.compute(x.shape, lambda i, j: 2 * x[i, j])
    with Target(target):
        return targets.build(schedule_injective(y), [x, y])


def cc():
    out = np.empty_like(X)
    _doubling("cpu")(X, out)
    agree(out, 2 * X)


def cuda():
    """Compiles alone, since that needs no card."""
    assert "__global__" in _doubling("cuda -arch=sm_80").source
    assert targets.stats().compiles + targets.stats().cache_hits > 0


def opencl():
    with Target("opencl"), warnings.catch_warnings(action="error", category=topi.FallbackWarning):
        operators()


def onnx():
    load = topi.onnx.load
    from onnx.parser import parse_model

    agree(topi.compile(load(parse_model(MODEL)))(x=X, w=W), np.tanh(X @ W))


def dask():
    importlib.import_module("topi.cluster")
    from dask.array import from_array
    from distributed import Client

    with Client(processes=False, dashboard_address=None):
        agree(layer(from_array(X, chunks=(100, 256)), W).compute(), np.tanh(X @ W))


JOBS = (compiled, interpreted, extensions, cc, cuda, opencl, onnx, dask)

if __name__ == "__main__":
    try:
        {job.__name__: job for job in JOBS}[sys.argv[1]]()
    except genericfunc.Error as error:
        print(error)
        sys.exit(3)
