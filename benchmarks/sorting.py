"""Sorts and top-k, beside NumPy and PyTorch. NumPy's default sort is not stable, and ours is."""

from collections.abc import Iterator

import numpy as np

import topi
from benchmarks.harness import Case
from benchmarks.peers import eager_torch, fresh, random


def top(x: np.ndarray, k: int) -> Case:
    ours, peers = fresh(topi.topk.fdefault, x), eager_torch(lambda torch, x: torch.topk(x, k).values, x)
    return Case(f"top {k} of {x.shape}", lambda: ours(k).values, peers, tolerance=0)


def sort(x: np.ndarray) -> Case:
    peers = {"NumPy": lambda: np.sort(x), "NumPy, stable": lambda: np.sort(x, kind="stable")}
    return Case(f"sort {x.shape}", fresh(topi.sort.fdefault, x), peers, tolerance=0)


def argsort(x: np.ndarray) -> Case:
    return Case(f"argsort {x.shape}", fresh(topi.argsort.fdefault, x), {"NumPy": lambda: np.argsort(x)})


def cases() -> Iterator[Case]:
    yield top(random(64, 50_000), 50)
    yield top(random(4096, 1000), 5)
    for shape in (1_000_000,), (1000, 1000), (100_000, 10):
        yield sort(random(*shape))
        yield argsort(random(*shape))
