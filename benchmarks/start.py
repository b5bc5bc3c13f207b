"""Importing, and a first result with an empty cache, each in a new process."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness import ROUNDS, Figure, spelled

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
