"""Importing, and a first result with an empty cache, each in a new process; and compiling."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from unittest import mock

import targets
import topi
from benchmarks.harness import ROUNDS, Figure, spelled
from genericfunc import Target
from schedules import schedule_auto, te

SCRIPT = """
import time
start = time.perf_counter()
import numpy
middle = time.perf_counter()
import topi
from schedules import te
imported = time.perf_counter()
shifted_tanh = topi.operator(lambda x, b: te.compute(x.shape, lambda i, j: te.tanh(x[i, j] + b[j])))
x = numpy.ones((1024, 1024), "float32")
ready = time.perf_counter()
shifted_tanh(x, x[0])
print(imported - start, middle - start, time.perf_counter() - ready)
"""


def cases() -> Iterator[Figure]:
    runs = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            # An installed package has its bytecode.
            settings = os.environ | {"GENERICFUNC_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
            runs.append(
                map(float, subprocess.check_output([sys.executable, "-c", SCRIPT], env=settings).split())
            )
    whole, numpy, first = (spelled(statistics.median(each)) for each in zip(*runs, strict=True))
    yield Figure("import topi", f"{whole}, of which NumPy {numpy}")
    yield Figure("first result, empty cache", first)
    yield from slowest_compiles()


def slowest_compiles() -> Iterator[Figure]:
    """From a definition to machine code, for the largest kernels. A letter is a symbolic size."""
    for name, operator, *shapes in (
        ("matmul 1000", topi.matmul, (1000, 1000), (1000, 1000)),
        ("matmul, symbolic", topi.matmul, "mk", "kn"),
        ("3 x 3 convolution", functools.partial(topi.conv2d, padding=1), (1, 128, 28, 28), (128, 128, 3, 3)),
        ("3 x 3 convolution, symbolic", functools.partial(topi.conv2d, padding=1), "nchw", ("o", "c", 3, 3)),
        ("softmax, symbolic", topi.softmax, "nd"),
    ):
        sizes = {size: te.var(size) for shape in shapes for size in shape if isinstance(size, str)}
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, GENERICFUNC_CACHE_DIR=cache),
            Target("cpu"),
        ):
            start = time.perf_counter()
            inputs = [te.placeholder([sizes.get(size, size) for size in shape]) for shape in shapes]
            output = operator(*inputs)
            targets.build(schedule_auto(output), [*inputs, output])
            seconds = time.perf_counter() - start
        yield Figure(f"compile {name}", spelled(seconds))
