"""Eager calls: the cost of a small one, the speed of large ones, and what ever new shapes cost."""

import functools
import gc
import importlib.util
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from operator import add, getitem

import numpy as np

import targets
import topi
from benchmarks.harness import Case, Figure, spelled
from benchmarks.peers import eager_torch, random
from schedules import te

CALLS = 5000
NEW_SHAPES = 1_000_000


def repeated(function: Callable[..., object], *arrays: object, calls: int = CALLS) -> Callable[[], None]:
    def run():
        for _ in range(calls):
            function(*arrays)

    return run


def large(name, ours, formula, *arrays, in_torch=None):
    peers = {"NumPy": functools.partial(formula, np, *arrays), **eager_torch(in_torch or formula, *arrays)}
    return Case(name, functools.partial(ours, *arrays), peers, tolerance=1e-5)


def on_opencl(data: np.ndarray) -> Case:
    import pyopencl.array

    array = pyopencl.array.to_device(
        pyopencl.CommandQueue(pyopencl.create_some_context(interactive=False)), data
    )

    def queued(function):
        return lambda: (repeated(function, array, array, calls=500)(), array.queue.finish())

    return Case("add, 16 elements, PyOpenCL", queued(topi.add), {"PyOpenCL": queued(lambda a, b: a + b)}, 500)


def fresh_operator():
    """With no history, so that what ran before does not count."""

    def axpy(a, x, y):
        return te.compute(x.shape, lambda *at: a * x[at] + y[at])

    return topi.operator(axpy)


def compiles(name, calls) -> Figure:
    def builds():
        return targets.stats().compiles + targets.stats().cache_hits

    operator, counts = fresh_operator(), []
    for _ in range(2):
        before = builds()
        for a, shape in calls:
            operator(a, x := np.ones(shape, "float32"), x)
        counts.append(builds() - before)
    return Figure(name, f"{counts[0]} compiles, then {counts[1]}")


def small_shapes(rank: int, room: int) -> Iterator[tuple[int, ...]]:
    """Every shape of at most `room` elements."""
    if not rank:
        yield ()
    for size in range(1, room + 1 if rank else 0):
        for rest in small_shapes(rank - 1, room // size):
            yield size, *rest


def ever_new_shapes() -> Figure:
    """The arrays are small, so that the calls are timed and not the kernels."""
    operator, data, shapes = fresh_operator(), np.ones(6000, "float32"), small_shapes(5, 6000)
    blocks, start = [], time.perf_counter()
    for share in (NEW_SHAPES // 10, NEW_SHAPES - NEW_SHAPES // 10):
        for shape in itertools.islice(shapes, share):
            operator(0.5, x := np.ndarray(shape, data.dtype, data), x)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    each = spelled((time.perf_counter() - start) / NEW_SHAPES)
    return Figure(
        f"{NEW_SHAPES:,} calls, each of a new shape",
        f"{each:10}{blocks[0]:,} blocks of memory after a tenth of them, {blocks[1]:,} after all",
    )


def cases() -> Iterator[Case | Figure]:
    a, b = random(16), random(16)
    yield Case("add, 16 elements", repeated(topi.add, a, b), {"NumPy": repeated(np.add, a, b)}, CALLS)
    ours = topi.asarray(a), topi.asarray(b)
    yield Case(
        "add, 16 elements, topi.Array", repeated(topi.add, *ours), {"NumPy": repeated(np.add, a, b)}, CALLS
    )
    yield Case("a + b, 16 elements, topi.Array", repeated(add, *ours), {"NumPy": repeated(add, a, b)}, CALLS)
    rest = slice(1, None)
    yield Case(
        "a[1:], topi.Array", repeated(getitem, ours[0], rest), {"NumPy": repeated(getitem, a, rest)}, CALLS
    )
    if importlib.util.find_spec("torch"):
        import torch

        tensors = torch.from_numpy(a), torch.from_numpy(b)
        peers = {"PyTorch": repeated(torch.add, *tensors)}
        yield Case("add, 16 elements, PyTorch", repeated(topi.add, *tensors), peers, CALLS)

    if (probe := targets.diagnose()["opencl"]) is None:
        yield on_opencl(a)
    else:
        yield Figure("add, 16 elements, PyOpenCL", f"not run. {probe}")

    x, y, row = random(4096, 4096), random(4096, 4096)[::-1].copy(), random(4096)
    yield large("add, 4096 x 4096", topi.add, lambda xp, x, y: x + y, x, y)
    yield large("exp, 4096 x 4096", topi.exp, lambda xp, x: xp.exp(x), x)
    yield large("add a row, 4096 x 4096", topi.add, lambda xp, x, y: x + y, x, row)
    yield large("column times row, 4096 x 4096", topi.multiply, lambda xp, x, y: x * y, row[:, None], row)
    yield large("add a transpose, 4096 x 4096", topi.add, lambda xp, x, y: x + y, x, y.T)
    yield large(
        "transposed copy, 4096 x 4096",
        topi.operator(lambda x: te.compute(x.shape[::-1], lambda i, j: x[j, i])),
        lambda xp, x: x.T.copy(),
        x,
        in_torch=lambda torch, x: x.T.contiguous(),
    )

    yield compiles("200 batch sizes", [(0.5, (n, 64)) for n in range(1, 201)])
    yield compiles("200 values of a scalar", [(n / 7, (8, 64)) for n in range(200)])
    yield compiles(
        "200 shapes, three sizes varying", [(0.5, (1 + n % 5, 1 + n % 7, 1 + n % 11)) for n in range(200)]
    )
    yield ever_new_shapes()
