"""How often the cost model's pick is within 10% of the best measured candidate, and what tuning adds."""

import os
import statistics
import tempfile
from collections.abc import Iterator
from unittest import mock

import numpy as np

import topi
from benchmarks.harness import Figure, spelled
from schedules import te

_SECONDS = 5


@topi.operator
def distances(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute(
        (a.shape[0], b.shape[0]), lambda i, j: te.sum((a[i, k] - b[j, k]) * (a[i, k] - b[j, k]), axis=k)
    )


@topi.operator
def min_plus(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.min(a[i, k] + b[k, j], axis=k))


_PROBLEMS = [
    (topi.matmul, [(256, 256), (256, 256)], {}),
    (topi.matmul, [(1000, 127), (127, 40)], {}),
    (topi.matmul, [(16, 64, 48), (16, 48, 64)], {}),
    (distances, [(2000, 64), (256, 64)], {}),
    (min_plus, [(200, 200), (200, 200)], {}),
    (topi.conv2d, [(1, 32, 28, 28), (32, 32, 3, 3)], {"padding": 1}),
    (topi.sum, [(2048, 1000)], {"axis": 1}),
    (topi.sum, [(2048, 1000)], {"axis": 0}),
    (topi.softmax, [(4096, 300)], {"axis": 1}),
    (topi.max, [(64, 300, 100)], {"axis": 1}),
]


def cases() -> Iterator[Figure]:
    hits, gains = [], []
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, GENERICFUNC_TUNING_DIR=folder):
        for op, shapes, attributes in _PROBLEMS:
            arrays = [np.zeros(shape, "float32") for shape in shapes]
            report = topi.tune(op, *arrays, seconds=_SECONDS, **attributes)
            trials = [each for each in report.trials if each.seconds]
            best, pick = min(each.seconds for each in trials), min(trials, key=lambda each: each.estimate)
            if len(trials) > 1:
                hits.append(pick.seconds <= 1.1 * best)
            gains.append(trials[0].seconds / best)
            yield Figure(
                " ".join([op.__name__, *map(str, shapes), *(f"{k}={v}" for k, v in attributes.items())]),
                f"{spelled(best):10}best of {len(trials)}, {len(report.dropped)} dropped   "
                f"model's pick {pick.seconds / best:.2f} x   untuned {gains[-1]:.2f} x",
            )
    yield Figure("the model's pick is within 10% of the best", f"{sum(hits)} of {len(hits)}")
    yield Figure("tuning adds, as a geometric mean", f"{statistics.geometric_mean(gains):.2f} x")
