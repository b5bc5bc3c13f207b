"""Jobs that check their own results, for scripts that run them under strain. Each number gives new kernels.

Importing this loads nothing that `import topi` does not, so a process's first jobs meet the lazy imports.
"""

import faulthandler
import os
import signal
import sys
import traceback
from pathlib import Path

import numpy as np

import topi
from genericfunc import Target, generic_func
from schedules import knob, te

PATIENCE = 120
"""The seconds after which a process counts as hung."""
X = np.arange(24, dtype="float32").reshape(4, 6)


def scaling(number):
    return topi.operator(lambda x: te.compute(x.shape, lambda *at: x[at] * number), name=f"scale_{number}")


def module_of(number):
    return topi.compile(topi.capture(lambda x: topi.sum(x * number, axis=1), X))


def eager(number):
    assert np.array_equal(scaling(number)(X), X * number)


def parallel(number):
    assert topi.add(np.ones(1 << 18, "float32"), np.float32(number)).min() == number + 1


def interpreted(number):
    with Target("reference"):
        eager(number)


def opencl(number):
    with Target("opencl"):
        eager(number)
        jit(number)


def jit(number):
    assert np.array_equal(topi.jit(lambda x: topi.relu(x - number))(X), np.maximum(X - number, 0))


def grad(number):
    with Target("reference" if number % 2 else "cpu"):
        assert np.array_equal(topi.grad(lambda x: topi.sum(x * number))(X), np.full_like(X, number))


def module(number):
    file = Path(sys.path[0], f"{os.urandom(8).hex()}.topi")
    try:
        module_of(number).save(file)
        loaded = topi.load(file)
    finally:
        file.unlink(missing_ok=True)
    assert np.array_equal(loaded(X), (X * number).sum(1)) and loaded.report().kernels


def onnx(number):
    (y,) = topi.onnx.dispatch("LeakyRelu", [-X], {"alpha": float(number)})
    assert np.array_equal(y, -X * number)


def _diagonal(number):
    return np.full(4, number, "float32"), np.arange(4, dtype="int32"), np.arange(5, dtype="int32")


def sparse(number):
    assert np.array_equal(topi.matmul(topi.sparse.CSR(*_diagonal(number), (4, 4)), X), X * number)


def scipy(number):
    from scipy.sparse import csr_array

    assert np.array_equal(topi.matmul(csr_array(_diagonal(number)), X), X * number)


def quantised(number):
    assert np.array_equal(topi.dequantize(X.astype("int8"), np.float32(number)), X * number)


def tunable(number):
    op = scaling(number)

    @op.register_schedule("cpu")
    def in_parts(outs):
        s = te.create_schedule(outs)
        s[outs[0]].split(outs[0].op.axis[1], knob("width", [2, 3]))
        return s

    return op


def tune(number):
    op = tunable(number)
    report = topi.tune(op, X, seconds=0)
    assert report.best and not report.dropped, report
    assert np.array_equal(op(X), X * number)


@generic_func
def asked(number):
    return None


def register(number):
    name = f"only_{number}"
    asked.register("cpu", lambda given: given, when=lambda given: given == number, name=name)
    with Target("cpu"):
        assert asked(number) == number
        asked.unregister("cpu", name)
        assert asked(number) is None


JOBS = [eager, parallel, interpreted, jit, grad, module, onnx, sparse, scipy, quantised, tune, register]


def start(work):
    """Forks a child that does `work`, and that shows its stacks and ends if it hangs."""
    if child := os.fork():
        return child
    try:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(PATIENCE)
        work()
        sys.stdout.flush()
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def finish(child):
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, f"The child ended with {status}."


def has_children():
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def contents(folder):
    return {each.name: each.read_bytes() for each in Path(folder).iterdir()}
