"""Where a large stage just misses a fast schedule, `explain` says why. Built-in layers miss none."""

import numpy as np
import pytest

import topi
from schedules import te

X, BYTES = np.ones((1024, 1024), "float32"), np.ones((128, 128), "int8")


def running_total(x):
    return te.compute(x.shape, lambda i, j: te.sum(x[i, k := te.reduce_axis((0, j + 1), "k")], k))


def first_greatest(x):
    earlier = te.comm_reducer(
        lambda a, b: tuple(te.if_then_else(a[1] >= b[1], *pair) for pair in zip(a, b, strict=True)),
        lambda index, value: (-1, te.min_value(value)),
        "earlier",
    )
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: earlier((k.astype("int32"), x[i, k]), k))


def histogram(x):
    zeros = te.compute((256,), lambda v: te.const(0, "int32"))
    return te.scatter(zeros, x.shape, lambda i, j: ((x[i, j].astype("int32"),), 1), combine=te.sum)


def with_zero_points(x):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(
        x.shape, lambda i, j: te.sum((x[i, k].astype("int32") - 3) * x[k, j].astype("int32"), k)
    )


def faintly_masked(x):
    k = te.reduce_axis((0, 16))
    scores = te.compute(x.shape, lambda i, j: te.if_then_else(j <= i, te.sum(x[i, k] * x[j, k], k), -100))
    return topi.matmul(topi.softmax(scores), te.compute((x.shape[0], 16), lambda j, c: x[j, c]))


@pytest.mark.parametrize(
    ("define", "array", "schedule", "reason"),
    [
        (running_total, X, "vectors", "the range of 'k' depends on 'j'"),
        (first_greatest, X, "sharing of its rows", "its reducer 'earlier' depends on the order"),
        (histogram, X, "threads or vectors", "may go to one place"),
        (with_zero_points, BYTES, "8-bit instructions", "not plain products"),
        (faintly_masked, X, "skipping of masked keys", "`j <= i` fails"),
    ],
)
def test_a_large_stage_is_told_what_it_missed_and_a_small_one_is_not(define, array, schedule, reason):
    (refusal,) = topi.operator(define).explain(array).refused_schedules
    assert refusal.schedule == schedule and reason in refusal.reason and refusal.advice.endswith(".")
    assert not topi.operator(define).explain(array[:20, :20].copy()).refused_schedules


def test_built_in_layers_are_refused_nothing():
    image, weight = np.ones((1, 32, 64, 64), "float32"), np.ones((32, 32, 3, 3), "float32")
    calls = [
        (topi.matmul, X, X),
        (topi.softmax, X),
        (topi.argmax, X),
        (topi.conv2d, image, weight),
        (topi.adaptive_avg_pool2d, image, 7),
    ]
    assert not any(operator.explain(*arguments).refused_schedules for operator, *arguments in calls)
