"""Builds Dask's graphs: tasks that gather boxes of arrays, call something on them, and make up new arrays."""

import bisect
import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Sequence

import dask
import dask.array as da
import numpy as np
from dask.array.core import concatenate3
from dask.array.utils import meta_from_array
from dask.core import flatten, reshapelist
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import GraphNode, List, Task, TaskRef
from dask.utils import key_split

from genericfunc import UnavailableError
from schedules.ir import dtypes
from targets.runtime.host import HOST
from topi.cluster.chunks import Box, ChunkSpec, Span
from topi.cluster.task_context import TaskContext

Chunks = tuple[tuple[int, ...], ...]
"""For each axis, the length of each chunk."""
_Key = tuple[object, ...]
_POOLS_IN_A_WORKER = 10


class TaskLayer:
    """The tasks of one step. Their keys begin with `name`, which must tell all that they depend on."""

    def __init__(self, name: str, context: TaskContext, sources: Sequence[tuple[str, da.Array]]) -> None:
        """Each of `sources` is a label for messages, and a Dask array."""
        self.name, self._context = name, context
        self._labels, self._sources = [label for label, _ in sources], [array for _, array in sources]
        # Under query planning, the keys of an array's chunks need not bear its own name.
        self._names = [next(flatten(array.__dask_keys__()))[0] for array in self._sources]
        self._edges = [
            [[0, *itertools.accumulate(sizes)] for sizes in array.chunks] for array in self._sources
        ]
        self._tasks: dict[_Key, Task] = {}

    def add(self, key: _Key, function: Callable[..., object], *args: object) -> TaskRef:
        self._tasks[key] = Task(key, function, *args)
        return TaskRef(key)

    def call(self, key: _Key, function: Callable[..., object], *args: object) -> TaskRef:
        """Like `add`, but the function runs under the target and the overrides of the call."""
        return self.add(key, _under, self._context, function, *args)

    def gathered(self, boxes: Sequence[Box]) -> List:
        """Returns an argument for a task, which becomes a list of arrays: a box of each source."""
        arrays = []
        for place, box in enumerate(boxes):
            along = [_overlaps(edges, span) for edges, span in zip(self._edges[place], box, strict=True)]
            parts = [self._part(place, overlaps) for overlaps in itertools.product(*along)]
            arrays.append(parts[0] if len(parts) == 1 else Task(None, _joined, [*map(len, along)], *parts))
        return List(*arrays)

    def arrays(self, chunks: Sequence[Chunks], types: Sequence[str]) -> list[da.Array]:
        """Returns the Dask arrays that the tasks ``(name, *block)`` make up. For several, a task gives a tuple."""
        graph = HighLevelGraph.from_collections(self.name, self._tasks, dependencies=self._sources)
        example, arrays = self._sources[0]._meta if self._sources else np.empty(0), []
        keys = [key for key in self._tasks if key[0] == self.name]
        for place, (own, dtype) in enumerate(zip(chunks, types, strict=True)):
            name, whole = self.name, graph
            if len(types) > 1:
                name = f"{self.name}-{place}"
                tasks = {
                    (name, *block): Task((name, *block), operator.getitem, TaskRef(key), place)
                    for block, key in zip(np.ndindex(*map(len, own)), keys, strict=True)
                }
                whole = HighLevelGraph(graph.layers | {name: tasks}, graph.dependencies | {name: {self.name}})
            meta = meta_from_array(example, len(own), dtypes.to_numpy(dtype))
            arrays.append(_array(whole, name, own, meta))
        return arrays

    def _part(self, place: int, overlaps: Sequence[tuple[int, Span]]) -> GraphNode | TaskRef:
        """Returns a box within one chunk of a source, which is checked against what the source declares."""
        source = self._sources[place]
        block, within = tuple(at for at, _ in overlaps), tuple(span for _, span in overlaps)
        shape = tuple(int(sizes[at]) for sizes, at in zip(source.chunks, block, strict=True))
        declared = ChunkSpec(self._labels[place], block, shape, source.dtype.newbyteorder("="))
        chunk = TaskRef((self._names[place], *block))
        if within == tuple((0, size) for size in shape):
            return Task(None, ChunkSpec.checked, declared, chunk)
        # A task of its own runs where the chunk is, so that only the halo crosses the network.
        key = (f"halo-{self.name}", place, *block, *itertools.chain.from_iterable(within))
        return self.add(key, _halo, declared, chunk, within)


def _array(graph: HighLevelGraph, name: str, chunks: Chunks, meta: object) -> da.Array:
    if da.Array is da.core.Array:
        return da.Array(graph, name, chunks, meta=meta)
    # Query planning has a class of its own, and no public way to make one from tasks.
    keys = [(name, *block) for block in np.ndindex(*map(len, chunks))]
    try:
        from dask.array._array_expr._collection import from_graph

        return from_graph(dict(graph), meta, chunks, keys, key_split(name))
    except (ImportError, TypeError) as error:
        raise UnavailableError(
            f"topi cannot make arrays under the query planning of Dask {dask.__version__}. "
            "Set array.query-planning to False in Dask's configuration."
        ) from error


def _overlaps(edges: Sequence[int], span: Span) -> list[tuple[int, Span]]:
    """The chunks that `span` meets, each with the part of it that does."""
    start, stop = span
    places = range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
    found = [(at, (max(start - edges[at], 0), min(stop, edges[at + 1]) - edges[at])) for at in places]
    return [(at, (low, high)) for at, (low, high) in found if low < high] or [(0, (0, 0))]


def _halo(declared: ChunkSpec, chunk: object, box: Box) -> object:
    # A copy, since a view would keep the whole chunk in memory, unknown to Dask.
    return declared.checked(chunk)[tuple(slice(*span) for span in box)].copy()


def _joined(grid: Sequence[int], *parts: object) -> object:
    """Joins `parts`, which fill a grid of this shape in row-major order."""
    return concatenate3(reshapelist(grid, parts))


def _under(context: TaskContext, function: Callable[..., object], *args: object) -> object:
    _limit_the_pool()
    result = context.run(function, *args)
    return result[0] if isinstance(result, tuple | list) and len(result) == 1 else result


def _limit_the_pool() -> None:
    """Dask cannot spill the freed arrays that we keep for reuse. A worker that they filled would pause for good."""
    if (get_worker := getattr(sys.modules.get("distributed"), "get_worker", None)) is not None:
        with contextlib.suppress(ValueError):  # This is no worker.
            if limit := get_worker().memory_manager.memory_limit:
                HOST.pool_bytes = min(HOST.pool_bytes, limit // _POOLS_IN_A_WORKER)
