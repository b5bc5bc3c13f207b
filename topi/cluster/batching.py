"""A module on Dask's arrays: one call for each chunk of the first axis, if its rows are independent."""

from collections.abc import Sequence

import dask.array as da
from dask.base import tokenize

from schedules.ir.expr import Const, evaluate
from targets.runtime.device import Spec
from topi.cluster.chunks import ChunkError, chunked, cuts_of, spans_of
from topi.cluster.serialization import Pickled
from topi.cluster.task_context import TaskContext
from topi.cluster.task_graph import TaskLayer
from topi.graph.module import Module
from topi.graph.runtime.engine import Engine


def over_batches(engine: Engine, given: Sequence[object]) -> da.Array | tuple[da.Array, ...]:
    program, owner = engine.program, engine.program.name
    if program.written_inputs or program.late_outputs or program.groups:
        problem = (
            "it writes to an input"
            if program.written_inputs
            else "its results are not arrays whose shapes follow from those of its inputs"
        )
        raise ChunkError(f"{owner} cannot work on Dask's arrays: {problem}. Compute them first.")
    arrays = {name: chunked(owner, name, array) for name, array in zip(program.inputs, given, strict=True)}
    batched = _batched(engine, arrays)
    lengths = {arrays[name].shape[0] for name in batched} or {1}
    if len(lengths) > 1:
        sizes = ", ".join(f"{name!r} has {arrays[name].shape[0]}" for name in batched)
        raise ChunkError(f"{owner} maps over the first axis, which must be of one length: {sizes}.")
    cuts = tuple(sorted({cut for name in batched for cut in cuts_of(arrays[name])[0]}))
    batches = spans_of(cuts, 0, lengths.pop())
    for name in batched:
        size = program.inputs[name].shape[0]
        if isinstance(size, Const) and any(stop - start != size.value for start, stop in batches):
            whole = size.value and not arrays[name].shape[0] % size.value
            advice = f"Pass {name}.rechunk({{0: {size.value}}})" if whole else "Pad the last batch"
            raise ChunkError(
                f"{owner} was compiled for batches of {size.value}. {advice}, or compile it with a symbolic size."
            )
    axes = _batch_axes(engine, batched) if cuts else [None] * len(program.outputs)
    shapes = {length: _outputs(engine, arrays, batched, length) for length in {b - a for a, b in batches}}
    module, context = Pickled(Module(engine), owner), TaskContext(program.target)
    token = tokenize(module, context, [array.name for array in arrays.values()])
    layer = TaskLayer(
        f"{owner}-{token}", context, [(f"{name!r} in {owner}", arrays[name]) for name in arrays]
    )
    # A task of its own, so that the weights reach each worker once.
    shared = layer.add((f"module-{layer.name}", 0), _identity, module)
    ports = list(program.outputs.values())
    for at, batch in enumerate(batches):
        boxes = [
            tuple(batch if name in batched and not axis else (0, n) for axis, n in enumerate(array.shape))
            for name, array in arrays.items()
        ]
        block = [at if axis == axes[0] else 0 for axis in range(len(ports[0].shape))]
        layer.call((layer.name, *block), _run, layer.gathered(boxes), shared)
    chunks = []
    for place, along in enumerate(axes):
        by_axis = zip(*(shapes[stop - start][place] for start, stop in batches), strict=True)
        chunks.append(tuple(sizes if axis == along else sizes[:1] for axis, sizes in enumerate(by_axis)))
    results = layer.arrays(chunks, [port.dtype.name for port in ports])
    return results[0] if program.is_single else tuple(results)


def _batched(engine: Engine, arrays: dict[str, da.Array]) -> list[str]:
    """The inputs whose first axis is chunked, and those that share its size."""
    ports, owner = engine.program.inputs, engine.program.name
    for name, array in arrays.items():
        if others := {axis: -1 for axis, cuts in enumerate(cuts_of(array)) if axis and cuts}:
            raise ChunkError(f"{owner} maps over the first axis alone. Pass {name}.rechunk({others}).")
    firsts = {name: port.shape[0] for name, port in ports.items() if port.shape and arrays[name].ndim}
    cut = [name for name in firsts if cuts_of(arrays[name])[0]]
    if not cut:
        return []
    if len({firsts[name] for name in cut}) > 1:
        raise ChunkError(
            f"The first axes of {' and '.join(cut)} are not one size in {owner}, so they are no one batch. "
            f"Pass {cut[-1]}.rechunk(-1)."
        )
    fixed = size.value if isinstance(size := firsts[cut[0]], Const) else None
    if batched := [name for name in firsts if firsts[name] is size and arrays[name].shape[0] != fixed]:
        return batched
    raise ChunkError(f"{owner} takes all of {cut[0]!r} at once. Pass {cut[0]}.rechunk(-1).")


def _outputs(
    engine: Engine, arrays: dict[str, da.Array], batched: Sequence[str], length: int
) -> list[list[int]]:
    """Returns the outputs' shapes for one batch. Like a call, it raises unless the inputs fit."""
    specs = [
        Spec((length, *array.shape[1:]) if name in batched else array.shape, array.dtype)
        for name, array in arrays.items()
    ]
    values = engine.signature.sizes(specs)
    return [[evaluate(size, values) for size in port.shape] for port in engine.program.outputs.values()]


def _batch_axes(engine: Engine, batched: Sequence[str]) -> Sequence[int | None]:
    """Returns the batch axis of each output. It raises unless the rows are proved to be independent."""
    fitting = [proof for proof in engine.program.batchings() if set(batched) <= set(proof.inputs)]
    if proved := [proof.axes for proof in fitting if proof.problem is None]:
        return proved[0]
    if fitting:
        problem = min(fitting, key=lambda proof: len(proof.inputs)).problem
    elif engine.program.batchings():
        problem = f"the first axis of {batched[0]!r} is no batch's size"
    else:
        problem = "it holds no proof that its rows are independent. If an earlier release saved it, compile it again"
    advice = " and ".join(f"{name}.rechunk(-1)" for name in batched)
    raise ChunkError(
        f"{engine.program.name} cannot work chunk by chunk: {problem}. Pass {advice}; or, to take each chunk as a "
        "batch of its own, use map_blocks."
    )


def _identity(module: Pickled) -> Pickled:
    return module


def _run(arrays: Sequence[object], module: Pickled) -> object:
    return module.open()(*arrays)
