"""Reductions and chains of them, beside eager PyTorch and the compilers."""

from collections.abc import Iterator

import topi
from benchmarks.harness import Case
from benchmarks.peers import compilers, eager_torch, fresh, random
from schedules import te


def rms_norm(x, w):
    n, d = x.shape
    k = te.reduce_axis((0, d))
    squares = te.compute((n,), lambda i: te.sum(x[i, k] * x[i, k], axis=k))
    return te.compute((n, d), lambda i, j: x[i, j] * te.rsqrt(squares[i] / d + 1e-6) * w[j])


def to_unit_range(x):
    n, d = x.shape
    k = te.reduce_axis((0, d))
    low, high = (
        te.compute((n,), lambda i, reducer=reducer: reducer(x[i, k], k)) for reducer in (te.min, te.max)
    )
    return te.compute((n, d), lambda i, j: (x[i, j] - low[i]) / (high[i] - low[i]))


def unit_range(xp, x):
    low, high = xp.amin(x, 1)[:, None], xp.amax(x, 1)[:, None]
    return (x - low) / (high - low)


def softmax(xp, x):
    e = xp.exp(x - xp.amax(x, 1)[:, None])
    return e / e.sum(1)[:, None]


def layer_norm(xp, x, w, b):
    centred = x - x.mean(1)[:, None]
    return centred / xp.sqrt((centred * centred).mean(1)[:, None] + 1e-5) * w + b


def case(name, definition, formula, in_torch, *arrays):
    peers = compilers(formula, in_torch or formula, *arrays) | (
        eager_torch(in_torch, *arrays) if in_torch else {}
    )
    return Case(name, fresh(definition, *arrays), peers, tolerance=1e-4)


def cases() -> Iterator[Case]:
    x, w = random(2048, 1024), random(1024)
    yield case(
        "RMS norm, 2048 x 1024",
        rms_norm,
        lambda xp, x, w: x * (1 / xp.sqrt((x * x).mean(1) + 1e-6))[:, None] * w,
        None,
        x,
        w,
    )
    yield case("rows to a unit range, 3001 x 517", to_unit_range, unit_range, None, random(3001, 517))
    yield case(
        "softmax, 2048 x 1024", lambda x: topi.softmax(x), softmax, lambda torch, x: torch.softmax(x, 1), x
    )
    yield case(
        "layer norm, 2048 x 1024",
        lambda x, w, b: topi.layer_norm(x, (1024,), w, b),
        layer_norm,
        lambda torch, x, w, b: torch.nn.functional.layer_norm(x, (1024,), w, b),
        *(x, w, w + 1),
    )
    for name, axis in (("rows", 1), ("columns", 0), ("all", (0, 1))):

        def total(xp, x, axis=axis):
            return x.sum(axis)

        yield case(
            f"sum of {name}, 2048 x 1024", lambda x, axis=axis: topi.sum(x, axis=axis), total, total, x + 1
        )
