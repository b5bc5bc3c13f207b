"""Builds Dask's graphs: tasks that gather boxes of arrays, call something on them, and make up new arrays."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import operator
import sys
from collections.abc import Callable, Sequence

import attrs
import dask
import dask.array as da
import numpy as np
from dask.array.core import concatenate3
from dask.array.utils import meta_from_array
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.utils import key_split

from genericfunc import ArgumentError, UnavailableError
from schedules.ir import dtypes
from targets.runtime import transfers
from targets.runtime.arrays import view_of
from targets.runtime.host import HOST
from topi.cluster.chunk_analysis import Box, Cuts, Span
from topi.cluster.chunk_spec import ChunkSpec
from topi.cluster.errors import ChunkError
from topi.cluster.task_context import TaskContext
from topi.core.arguments import is_chunked

_Key = tuple[str | int, ...]
_POOLS_IN_A_WORKER = 10


def chunked(owner: str, name: str, array: da.Array) -> da.Array:
    """`array` as a Dask array whose sizes are known. Any other array becomes one chunk."""
    if not is_chunked(array):
        view = view_of(array)
        if view is None or not view.device.is_host:
            raise ArgumentError(
                f"Beside Dask's arrays, {owner} takes only arrays on the host, which {name!r} is not."
            )
        return da.from_array(transfers.to_numpy(view), chunks=-1)
    if any(math.isnan(size) for size in array.shape):
        raise ChunkError(f"{owner} needs the sizes of the chunks. Pass {name}.compute_chunk_sizes().")
    dtypes.named(array.dtype)
    return array


def cuts_of(array: da.Array) -> tuple[Cuts, ...]:
    return tuple(tuple(sorted(set(itertools.accumulate(sizes)) - {0, sum(sizes)})) for sizes in array.chunks)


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

    def call_on(
        self, key: _Key, function: Callable[..., object], boxes: Sequence[Box], *more: object
    ) -> TaskRef:
        """Calls ``function(arrays, *more)``, with a box of each source."""
        gathered = [self._gathered(place, box) for place, box in enumerate(boxes)]
        grids = tuple(grid for grid, _ in gathered)
        parts = [part for _, parts in gathered for part in parts]
        declared = tuple(spec for spec, _ in parts)
        return self.call(key, _on_boxes, function, grids, declared, *more, *(part for _, part in parts))

    def arrays(self, spans: Sequence[Sequence[Sequence[Span]]], types: Sequence[str]) -> list[da.Array]:
        """Returns the Dask arrays that the tasks ``(name, *block)`` make up. For several, a task gives a tuple."""
        graph = HighLevelGraph.from_collections(self.name, self._tasks, dependencies=self._sources)
        example, arrays = self._sources[0]._meta if self._sources else np.empty(0), []
        keys = [key for key in self._tasks if key[0] == self.name]
        for place, (own, dtype) in enumerate(zip(spans, types, strict=True)):
            chunks = tuple(tuple(stop - start for start, stop in along) for along in own)
            name, whole = self.name, graph
            if len(types) > 1:
                name = f"{self.name}-{place}"
                tasks = {
                    (name, *block): Task((name, *block), operator.getitem, TaskRef(key), place)
                    for block, key in zip(np.ndindex(*map(len, own)), keys, strict=True)
                }
                whole = HighLevelGraph(
                    {**graph.layers, name: tasks}, {**graph.dependencies, name: {self.name}}
                )
            arrays.append(
                _array(whole, name, chunks, meta_from_array(example, len(own), dtypes.to_numpy(dtype)))
            )
        return arrays

    def _gathered(self, place: int, box: Box) -> tuple[tuple[int, ...], list[tuple[ChunkSpec, TaskRef]]]:
        """Returns the number of chunks that the box meets along each axis, and each part with its spec."""
        source, parts = self._sources[place], []
        along = [_overlaps(edges, span) for edges, span in zip(self._edges[place], box, strict=True)]
        for overlaps in itertools.product(*along):
            block, within = tuple(at for at, _ in overlaps), tuple(span for _, span in overlaps)
            part = TaskRef((self._names[place], *block))
            shape = tuple(int(sizes[at]) for sizes, at in zip(source.chunks, block, strict=True))
            declared = ChunkSpec(self._labels[place], block, shape, source.dtype.newbyteorder("="))
            if within != tuple((0, size) for size in shape):
                # A task of its own runs where the chunk is, so that only the halo crosses the network.
                key: _Key = (f"halo-{self.name}", place, *block, *itertools.chain.from_iterable(within))
                part = self.add(key, _part, declared, part, within)
                declared = attrs.evolve(declared, shape=tuple(stop - start for start, stop in within))
            parts.append((declared, part))
        return tuple(map(len, along)), parts


def _array(graph: HighLevelGraph, name: str, chunks: tuple[tuple[int, ...], ...], meta: object) -> da.Array:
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


def _part(declared: ChunkSpec, chunk: object, box: Box) -> object:
    # A copy, since a view would keep the whole chunk in memory, unknown to Dask.
    return declared.checked(chunk)[tuple(slice(*span) for span in box)].copy()


def _under(context: TaskContext, function: Callable[..., object], *args: object) -> object:
    _limit_the_pool()
    return context.run(function, *args)


def _limit_the_pool() -> None:
    """Dask cannot spill the freed arrays that we keep for reuse. A worker that they filled would pause for good."""
    if (get_worker := getattr(sys.modules.get("distributed"), "get_worker", None)) is not None:
        with contextlib.suppress(ValueError):  # This is no worker.
            if limit := get_worker().memory_manager.memory_limit:
                HOST.pool_bytes = min(HOST.pool_bytes, limit // _POOLS_IN_A_WORKER)


def _on_boxes(
    function: Callable[..., object],
    grids: Sequence[tuple[int, ...]],
    declared: Sequence[ChunkSpec],
    *rest: object,
) -> object:
    count = len(rest) - len(declared)
    parts = map(ChunkSpec.checked, declared, rest[count:])

    def nested(grid: tuple[int, ...]) -> object:
        return [nested(grid[1:]) for _ in range(grid[0])] if grid else next(parts)

    arrays = [next(parts) if math.prod(grid) == 1 else concatenate3(nested(grid)) for grid in grids]
    result = function(arrays, *rest[:count])
    return result[0] if isinstance(result, tuple | list) and len(result) == 1 else result
