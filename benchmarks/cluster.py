"""Streams an array of ten times the workers' memory through a local cluster, beside a loop in one process."""

import logging
import resource
import sys
import time
from collections.abc import Callable, Iterator

import dask.array as da
import distributed
import numpy as np

import targets
import topi
from benchmarks.harness import Figure, spelled
from schedules import te

_WORKERS = 2
_LIMIT = 512 << 20
"""Of each worker, in bytes."""
_CHUNK = (1024, 4096)
_CHUNKS = 10 * _WORKERS * _LIMIT // (4 * _CHUNK[0] * _CHUNK[1])


@topi.operator
def heat(u):
    n, m = u.shape

    def at_point(i, j):
        down = u[te.maximum(i - 1, 0), j] + u[te.minimum(i + 1, n - 1), j]
        across = u[i, te.maximum(j - 1, 0)] + u[i, te.minimum(j + 1, m - 1)]
        return 0.6 * u[i, j] + 0.1 * (down + across)

    return te.compute((n, m), at_point)


def _rows(start: int, stop: int) -> np.ndarray:
    """Stands for a file. It is quick, so that it hides no overhead."""
    down, across = np.arange(start, stop, dtype="float32") % 13, np.arange(_CHUNK[1], dtype="float32") % 7
    return down[:, None] * across


def _streamed(count: int) -> da.Array:
    def chunk(block_id):
        return _rows(block_id[0] * _CHUNK[0], (block_id[0] + 1) * _CHUNK[0])

    return da.map_blocks(chunk, chunks=((_CHUNK[0],) * count, _CHUNK[1:]), meta=np.empty((0, 0), "float32"))


def _in_a_loop(step: Callable, halo: int, count: int) -> np.ndarray:
    total, rows = np.zeros(_CHUNK[1]), count * _CHUNK[0]
    for start in range(0, rows, _CHUNK[0]):
        first = max(start - halo, 0)
        result = step(_rows(first, min(start + _CHUNK[0] + halo, rows)))
        total += topi.sum(result[start - first :][: _CHUNK[0]], axis=0)
    return total


def _timed(function: Callable, *args) -> tuple[np.ndarray, float]:
    function(*args, 12)  # Compiles.
    start = time.perf_counter()
    return function(*args, _CHUNKS), time.perf_counter() - start


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def cases() -> Iterator[Figure]:
    cluster = distributed.LocalCluster(
        n_workers=_WORKERS,
        threads_per_worker=1,
        memory_limit=_LIMIT,
        host="127.0.0.1",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.ERROR,
        env={"GENERICFUNC_NUM_THREADS": str(max(targets.facts("cpu").cores // _WORKERS, 1))},
    )
    with cluster, distributed.Client(cluster) as client:
        workers = set(client.nthreads())
        for name, step, halo in (("gelu", topi.gelu, 0), ("a heat stencil", heat, 1)):
            expected, alone = _timed(_in_a_loop, step, halo)
            found, spread = _timed(
                lambda step, count: topi.sum(step(_streamed(count)), axis=0).compute(), step
            )
            if not np.allclose(found, expected, rtol=1e-4):
                raise SystemExit(f"{name}: the cluster's result differs from the loop's.")
            yield Figure(
                f"{name}, then column sums, of {10 * _WORKERS * _LIMIT >> 30} GiB",
                f"{spelled(spread):10}one process {spelled(alone)} ({alone / spread:.2f} x)   "
                f"overhead {1e3 * (spread - alone) / _CHUNKS:.1f} ms a chunk",
            )
        _, plain = _timed(lambda count: _streamed(count).sum(axis=0).compute())
        yield Figure("the column sums alone, by Dask and NumPy", spelled(plain))
        yield Figure(
            f"peak memory of a worker, whose limit is {_LIMIT >> 20} MiB",
            f"{max(client.run(_peak_bytes).values()) >> 20} MiB   "
            f"{len(workers - set(client.nthreads()))} workers restarted",
        )
