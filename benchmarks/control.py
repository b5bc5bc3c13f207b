"""Loops inside a module, beside ONNX Runtime and JAX, and writes into a large array, beside NumPy."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import onnx.numpy_helper
import onnx.parser

import topi
from benchmarks.harness import Case
from benchmarks.models import session_of
from benchmarks.peers import random

STEPS, WIDTH, CALLS = 10_000, 64, 1000
# As PyTorch exports a scripted `for` over the rows of x.
RECURRENCE = """
    <ir_version: 10, opset_import: ["": 17]>
    recurrence (float[n, 64] x) => (float[64] y) <int64 zero = {0}, bool always = {1}> {
        shape = Shape(x)
        count = Gather(shape, zero)
        y = Loop(count, always, first) <body = step (int64 i, bool c, float[64] h) => (bool more, float[64] next) {
            product = MatMul(h, weight)
            row = Gather(x, i)
            total = Add(product, row)
            next = Tanh(total)
            more = Identity(always)
        }>
    }
"""


def loops() -> Iterator[Case]:
    import jax

    model, x, weight = onnx.parser.parse_model(RECURRENCE), random(STEPS, WIDTH), random(WIDTH, WIDTH) / 16
    first = np.zeros(WIDTH, "float32")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (first, weight), ("first", "weight")))
    module, session = topi.compile(topi.onnx.load(model)), session_of(model.SerializeToString())
    peer = {"ONNX Runtime": lambda: session.run(None, {"x": x})[0]}
    yield Case(f"an ONNX loop of {STEPS:,} small steps", lambda: module(x), peer, tolerance=1e-4)

    def scanned(library, xp, x):
        return library.scan(lambda h, row: (xp.tanh(h @ weight + row), None), first, x)[0]

    ours, theirs = (
        topi.jit(functools.partial(scanned, topi, topi)),
        jax.jit(functools.partial(scanned, jax.lax, jax.numpy)),
    )
    on_jax = jax.numpy.asarray(x)
    yield Case(
        "the same as a scan", lambda: ours(x), {"JAX": lambda: np.asarray(theirs(on_jax))}, tolerance=1e-4
    )


def store(cache, position, keys):
    cache[:, position] = keys


def stored(position, keys, cache):
    return {"new": topi.scatter(cache, topi.reshape(position, (1, 1, 1)), keys[:, None], axis=1)}


def writes() -> Iterator[Case]:
    cache, keys, jitted = random(8, 32768, 64), random(8, 64), topi.jit(store)
    session = topi.compile(topi.capture(stored, np.array(0), keys, cache)).start(
        {"new": "cache"}, cache=cache
    )

    def each(write, kind):
        positions = itertools.cycle(list(map(kind, range(cache.shape[1]))))
        return lambda: [write(position) for position in itertools.islice(positions, CALLS)]

    for name, write, kind in (
        ("by a Python integer", lambda position: jitted(cache, position, keys), int),
        ("by an array", lambda position: jitted(cache, position, keys), np.array),
        ("as carried state", lambda position: session(position, keys), np.array),
    ):
        peer = {"NumPy": each(lambda position: store(cache, position, keys), kind)}
        yield Case(f"one token into 64 MB, {name}", each(write, kind), peer, CALLS)


def cases() -> Iterator[Case]:
    yield from loops()
    yield from writes()
