"""Contractions as a user would write them, beside OpenBLAS and the compilers."""

import functools
import runpy
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import topi
from benchmarks.harness import Case
from benchmarks.peers import compilers, eager_torch, fresh, random
from genericfunc import Target, kinds
from schedules import te


def product(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k))


def pairwise(term, reducer):
    def between(a, b):
        k = te.reduce_axis((0, a.shape[1]))
        return te.compute((a.shape[0], b.shape[0]), lambda i, j: reducer(term(a[i, k], b[j, k]), k))

    return between


def beside_numpy(name, a, b):
    return Case(name, fresh(product, a, b), {"OpenBLAS": lambda: a @ b}, tolerance=1e-5)


def beside_compilers(name, term, reducer, method, a, b):
    def formula(xp, a, b):
        return getattr(xp, method)(term(a[:, None], b[None]), 2)

    return Case(name, fresh(pairwise(term, reducer), a, b), compilers(formula, formula, a, b), tolerance=1e-5)


def beside_neighbour(size, neighbour):
    """The ratio is that of the speeds, so it allows for the difference in work."""
    ours, theirs = (fresh(product, random(n, n), random(n, n)) for n in (size, neighbour))
    return Case(
        f"matmul {size} beside {neighbour}",
        ours,
        {"at the same rate": theirs},
        peer_work=(neighbour / size) ** 3,
    )


def symbolic(size):
    a, operator = random(size, size), topi.operator(product)
    operator(np.ones((37, 41), "f"), np.ones((41, 43), "f"))
    return Case(
        f"matmul {size}, every size symbolic",
        functools.partial(operator, a, a),
        {"fixed": fresh(product, a, a)},
    )


def through_cblas(a, b):
    def ours():
        with Target("cpu -libs=cblas"):
            return topi.matmul(a, b)

    return Case("matmul 1024, -libs=cblas", ours, {"OpenBLAS": lambda: a @ b}, tolerance=1e-5)


def through_a_plugin(a, b):
    if "tiled" not in kinds.names():
        runpy.run_path(str(Path(__file__).parents[1] / "examples/gemm_hook/gemm_hook/__init__.py"))

    def on(kind):
        call, target = fresh(product, a, b), Target(kind)

        def run():
            with target:
                return call()

        return run

    return Case(
        "matmul 1024, the example plugin's hook", on("tiled"), {"built-in hook": on("cpu")}, tolerance=1e-5
    )


def of_bytes(first):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 256, (1024, 1024), np.uint8).view(each) for each in (first, "int8"))
    peer = eager_torch(lambda torch, a, b: torch._int_mm(a.view(torch.int8), b), a, b)
    ours = fresh(lambda a, b: topi.matmul(a, b, dtype="int32"), a, b)
    return Case(f"matmul 1024, {first} by int8", ours, peer, tolerance=0 if first == "int8" else None)


def cases() -> Iterator[Case]:
    a, b = random(1024, 1024), random(1024, 1024) + 1
    yield beside_numpy("matmul 1024", a, b)
    yield beside_numpy("matmul 1024, first transposed", a.T, b)
    yield beside_numpy("matmul 1024, second transposed", a, b.T)
    yield through_cblas(a, b)
    yield through_a_plugin(a, b)
    for size in (256, 2048):
        yield beside_numpy(f"matmul {size}", random(size, size), random(size, size) + 1)
    yield beside_numpy("matmul 4 x 2048 x 2048", random(4, 2048), random(2048, 2048))
    yield beside_numpy("matrix by vector, 2048", random(2048, 2048), random(2048, 1))
    yield beside_numpy("vector by matrix, 2048", random(1, 2048), random(2048, 2048))
    yield from map(of_bytes, ("int8", "uint8"))
    yield beside_neighbour(127, 128)
    yield beside_neighbour(1000, 1024)
    yield symbolic(1024)
    points = random(20000, 64), random(256, 64)
    yield beside_compilers(
        "squared distances, 20000 x 256 x 64", lambda x, y: (x - y) ** 2, te.sum, "sum", *points
    )
    odd = random(1001, 203), random(517, 203)
    yield beside_compilers(
        "city-block distances, 1001 x 517 x 203", lambda x, y: abs(x - y), te.sum, "sum", *odd
    )
    yield beside_compilers(
        "Chebyshev distances, 1001 x 517 x 203", lambda x, y: abs(x - y), te.max, "amax", *odd
    )
    yield beside_compilers("min-plus product, 1001 x 517 x 203", lambda x, y: x + y, te.min, "amin", *odd)
