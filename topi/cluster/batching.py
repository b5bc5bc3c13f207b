"""A module on Dask's arrays: one call for each chunk of the first axis, if its rows are independent."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from dask.base import tokenize

from schedules.ir.expr import Const, evaluate
from targets.runtime.device import Spec
from topi.cluster.chunk_analysis import spans_of
from topi.cluster.errors import ChunkError
from topi.cluster.serialization import Pickled
from topi.cluster.task_context import TaskContext
from topi.cluster.task_graph import TaskLayer, chunked, cuts_of
from topi.graph.module import Module
from topi.graph.runtime.engine import Engine


def over_batches(engine: Engine, given: Sequence[Any]) -> Any:
    blueprint, owner = engine.blueprint, engine.blueprint.name
    arrays = {name: chunked(owner, name, each) for name, each in zip(blueprint.inputs, given, strict=True)}
    batched = _batched(engine, arrays)
    lengths = {arrays[name].shape[0] for name in batched} or {1}
    if len(lengths) > 1:
        sizes = ", ".join(f"{name!r} has {arrays[name].shape[0]}" for name in batched)
        raise ChunkError(f"{owner} maps over the first axis, which must be of one length: {sizes}.")
    cuts = tuple(sorted({cut for name in batched for cut in cuts_of(arrays[name])[0]}))
    batches = spans_of(cuts, 0, lengths.pop())
    for name in batched:
        size = blueprint.inputs[name].shape[0]
        if isinstance(size, Const) and any(stop - start != size.value for start, stop in batches):
            whole = size.value and not arrays[name].shape[0] % size.value
            advice = f"Pass {name}.rechunk({{0: {size.value}}})" if whole else "Pad the last batch"
            raise ChunkError(
                f"{owner} was compiled for batches of {size.value}. {advice}, or compile it with a symbolic size."
            )
    axes = _batch_axes(engine, batched) if cuts else [None] * len(blueprint.outputs)
    shapes = {length: _outputs(engine, arrays, batched, length) for length in {b - a for a, b in batches}}
    module, destination = (
        Pickled(Module(blueprint, engine.delegates), owner),
        TaskContext.of(blueprint.target),
    )
    token = tokenize(module.token, repr(destination), [each.name for each in arrays.values()])
    sources = [(f"{name!r} in {owner}", each) for name, each in arrays.items()]
    layer = TaskLayer(f"{owner}-{token}", destination, sources)
    # A task of its own, so that the weights reach each worker once.
    parcel = layer.add((f"module-{layer.name}", 0), _same, module)
    ports = list(blueprint.outputs.values())
    for at, batch in enumerate(batches):
        boxes = [
            tuple(batch if name in batched and not axis else (0, n) for axis, n in enumerate(each.shape))
            for name, each in arrays.items()
        ]
        block = [at if axis == axes[0] else 0 for axis in range(len(ports[0].shape))]
        layer.call_on((layer.name, *block), _run, boxes, parcel)
    spans = []
    for place, along in enumerate(axes):
        own = [shapes[stop - start][place] for start, stop in batches]
        chunks = [[each[axis] for each in (own if axis == along else own[:1])] for axis in range(len(own[0]))]
        spans.append([list(itertools.pairwise([0, *itertools.accumulate(each)])) for each in chunks])
    results = layer.arrays(spans, [each.dtype for each in ports])
    return results[0] if blueprint.is_single else tuple(results)


def _batched(engine: Engine, arrays: dict[str, Any]) -> list[str]:
    """The inputs whose first axis is chunked, and those that share its size."""
    ports, owner = engine.blueprint.inputs, engine.blueprint.name
    for name, array in arrays.items():
        if others := {axis: -1 for axis, cuts in enumerate(cuts_of(array)) if axis and cuts}:
            raise ChunkError(f"{owner} maps over the first axis alone. Pass {name}.rechunk({others}).")
    firsts = {name: port.shape[0] for name, port in ports.items() if port.shape and arrays[name].ndim}
    sizes = {size for name, size in firsts.items() if cuts_of(arrays[name])[0]}
    if len(sizes) > 1:
        names = [name for name in firsts if cuts_of(arrays[name])[0]]
        raise ChunkError(
            f"The first axes of {' and '.join(names)} are not one size in {owner}, so they are no one batch. "
            f"Pass {names[-1]}.rechunk(-1)."
        )
    return [
        name
        for name, size in firsts.items()
        if size in sizes and not (isinstance(size, Const) and arrays[name].shape[0] == size.value)
    ] or _refuse_parts(engine, arrays, firsts)


def _refuse_parts(engine: Engine, arrays: dict[str, Any], firsts: dict[str, Any]) -> list[str]:
    for name in firsts:
        if cuts_of(arrays[name])[0]:
            raise ChunkError(
                f"{engine.blueprint.name} takes all of {name!r} at once. Pass {name}.rechunk(-1)."
            )
    return []


def _outputs(engine: Engine, arrays: dict[str, Any], batched: Sequence[str], length: int) -> list[list[int]]:
    """Their shapes for one batch. Raises, as a call would, unless the inputs fit."""
    specs = [
        Spec((length, *each.shape[1:]) if name in batched else each.shape, each.dtype)
        for name, each in arrays.items()
    ]
    values = engine.ports.sizes(specs)
    return [[evaluate(size, values) for size in port.shape] for port in engine.blueprint.outputs.values()]


def _batch_axes(engine: Engine, batched: Sequence[str]) -> Sequence[int | None]:
    """For each output. Raises unless the rows are proved to be independent."""
    fitting = [each for each in engine.blueprint.batchings() if set(batched) <= set(each.inputs)]
    for each in (each for each in fitting if each.problem is None):
        return each.axes
    if fitting:
        problem = min(fitting, key=lambda each: len(each.inputs)).problem
    elif engine.blueprint.batchings():
        problem = f"the first axis of {batched[0]!r} is no batch's size"
    else:
        problem = "it holds no proof that its rows are independent. If an earlier release saved it, compile it again"
    advice = " and ".join(f"{name}.rechunk(-1)" for name in batched)
    raise ChunkError(
        f"{engine.blueprint.name} cannot work chunk by chunk: {problem}. Pass {advice}; or, to take each chunk as a "
        "batch of its own, use map_blocks."
    )


def _same(parcel: Pickled) -> Pickled:
    return parcel


def _run(arrays: Sequence[Any], module: Pickled) -> Any:
    return module.open()(*arrays)
