"""What ten times the size costs. Each job runs in a new process with an empty cache, and counts its CPU time."""

import functools
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np

import schedules
import topi
from benchmarks.harness import Figure, spelled
from genericfunc import Target, generic_func, register_kind
from schedules import te


def elements(count):
    x = np.ones((count // 1000, 1000), np.float32)
    module = topi.compile(topi.capture(lambda x: topi.sum(topi.softmax(x * 2, axis=1), axis=0), x))
    return lambda: module(x)


def _lowering(count, step):
    def run():
        first = last = te.placeholder((256,), "float32")
        for _ in range(count):
            last = step(last)
        with Target("cpu"):
            schedules.lower(schedules.schedule_auto([last]), [first, last])

    return run


def pointwise_stages(count):
    return _lowering(count, lambda x: te.compute((256,), lambda i: x[i] * x[i] + 1))


def stencil_stages(count):
    return _lowering(count, lambda x: te.compute((256,), lambda i: x[i] + x[(i + 1) % 256]))


def _compiling(function, x):
    return lambda: topi.compile(topi.capture(function, x))(x)


def layers(count):
    weights = np.random.default_rng(0).random((count, 16, 16), np.float32) / 16
    return _compiling(lambda x: functools.reduce(lambda y, w: y + topi.tanh(y @ w), weights, x), weights[0])


def outputs(count):
    weights = np.random.default_rng(0).random((count, 16, 16), np.float32)
    return _compiling(lambda x: tuple(topi.tanh(x @ each) for each in weights), weights[0])


def gradient_nodes(count):
    x = np.ones(16, np.float32)
    deep = topi.grad(lambda x: topi.sum(functools.reduce(lambda y, _: topi.tanh(y) + y, range(count), x)))
    return lambda: topi.capture(deep, x)


def functions(count):
    def run():
        for number in range(count):
            function = generic_func(f"scaling.{number}")(lambda: None)
            function.register("cpu", lambda: None)
            with Target("cpu"):
                function()

    return run


def overrides(count):
    def run():
        function = generic_func("scaling.one")(lambda x: None)
        for number in range(count):
            function.register("cpu", lambda x: x, when=number.__eq__, name=f"for{number}")
        with Target("cpu"):
            assert function(count - 1) == count - 1

    return run


def kinds(count):
    def run():
        for number in range(count):
            register_kind(f"scaling{number}", parent="cpu")
            Target(f"scaling{number}")

    return run


USUAL = {
    elements: 4_000_000,
    pointwise_stages: 30,
    stencil_stages: 30,
    layers: 100,
    outputs: 50,
    gradient_nodes: 100,
    functions: 1000,
    overrides: 200,
    kinds: 100,
}


def cases() -> Iterator[Figure]:
    for job, count in USUAL.items():
        name = f"{count:,} and {10 * count:,} {job.__name__.replace('_', ' ')}"
        yield Figure(name, functools.partial(_growth, job.__name__, count))


def _growth(job: str, count: int) -> str:
    (small, little), (large, much) = _apart(job, count), _apart(job, 10 * count)
    times = f"{spelled(small):10}{spelled(large):10}({large / small:.1f} x)"
    return f"{times:32}peak memory +{little / 1e6:.0f} MB, +{much / 1e6:.0f} MB"


def _apart(job: str, count: int) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"GENERICFUNC_CACHE_DIR": cache, "GENERICFUNC_NUM_THREADS": "1"}
        printed = subprocess.check_output([sys.executable, "-m", __name__, job, str(count)], env=settings)
    return list(map(float, printed.split()))


def _used() -> np.ndarray:
    """Seconds, with the C compiler's, and the peak in bytes."""
    own, compilers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    peak = own.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return np.array([time.process_time() + compilers.ru_utime + compilers.ru_stime, peak])


if __name__ == "__main__":
    topi.jit(lambda x: x + 1)(np.ones(1))  # What loads on first use is no part of the job.
    work = globals()[sys.argv[1]](int(sys.argv[2]))
    before = _used()
    work()
    print(*(_used() - before))
