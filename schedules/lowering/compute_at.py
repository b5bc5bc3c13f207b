"""Puts attached stages into a loop: each computes the region that the rest of that trip reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from schedules.errors import ScheduleError
from schedules.ir import loops
from schedules.ir.expr import Axis, Const, Expr, Read, reads_in, rebuilt, walk
from schedules.ir.loops import Allocate, Block, Buffer, CooperativeBlock, For, If, Load, Store
from schedules.ir.operations import conjunction
from schedules.ir.promotion import convert
from schedules.lowering.regions import Region, region_of
from schedules.lowering.sliding_window import sliding_window
from schedules.lowering.storage import Allocation, KernelContext, Loop, LoopContext, declarations, store
from schedules.schedule.relations import Fuse
from schedules.schedule.stage import Stage
from schedules.te.tensor import Tensor

if TYPE_CHECKING:
    from schedules.lowering.nest import Nest

_MOST_STAGED = 64
_WAIT = CooperativeBlock((loops.BARRIER,))


@attrs.frozen(eq=False)
class LoopBody:
    """A loop's body. A guard may skip `own` alone: `ahead` and `behind` fill the next trip's double buffers."""

    own: Block
    ahead: Block = ()
    behind: Block = ()
    before: Block = ()
    """What goes before the loop."""


def fused_whole(stage: Stage) -> Axis | None:
    """The loop into which all the stage's spatial axes were fused, in their own order."""
    fusions = (relation for relation in stage.relations if isinstance(relation, Fuse))
    return {fusion.parts: fusion.fused for fusion in fusions}.get(stage.op.axis)


def attach(
    producers: Sequence[Stage], body: Block, parent: Nest, place: LoopContext, start: Expr, guard: Expr
) -> LoopBody:
    """The new body of the innermost loop of `place`, whose trips run from `start`, and only where `guard` holds."""
    loop, space = place.loops[-1], parent.space
    guard = guard & (loop.variable >= start)
    declared: Block = ()
    kept: Block = ()
    first: Block = ()
    ahead: Block = ()
    behind: Block = ()
    unsettled, waits = body, False  # What runs between here and the next barrier.
    for producer in reversed(producers):
        scope, tags = _scope(producer, space)
        tensors, rest = producer.destinations, (*ahead, *body, *behind)
        # Threads that read it together each need a copy, even those to which a guard leaves no other work.
        readers = (reader for reader in loops.find(CooperativeBlock, rest) if _reads(reader.body, tensors))
        tags |= {tag for reader in readers for tag in reader.tags or ()}
        spanned = {outer.variable: outer.extent for outer in place.loops if outer.kind in tags}
        known = {
            axis: (parent.in_loop_variables(start), length)
            for axis, (start, length) in producer.known_spans.items()
        }
        may_flatten = not (producer.slides or known) and _may_flatten(producer)
        region = region_of(
            producer, rest, place.ranges, spanned, space.sizes, may_flatten=may_flatten, known=known
        )
        if region is None:
            continue
        _check_order(producer, loop, is_cooperative=bool(tags))
        homes = {tensor: _storage(producer, tensor, region, scope, space, place) for tensor in tensors}
        window = (
            sliding_window(producer, region, loop.variable, guard, place.ranges) if producer.slides else None
        )
        if window is not None:
            homes = {tensor: attrs.evolve(home, rotation=window.rotation) for tensor, home in homes.items()}
        nest = type(parent)(producer, space, place, region=region, allocations=list(homes.values()))
        fill = nest.body if window is None else window.new_part(nest.body, nest.variables)
        fill = (CooperativeBlock(fill, tags),) if tags else fill
        is_read_soon = _reads(unsettled, tensors)
        ahead, body, behind = (_resolved(block, homes, region) for block in (ahead, body, behind))
        if window is None:
            declared += declarations(home.buffer for home in homes.values())
        else:
            kept += declarations(home.buffer for home in homes.values())
        waits = waits or scope == "shared"
        if producer.is_double_buffered:
            first = loops.replace(fill, {loop.variable: start}) + first
            fetch, more = (
                loops.replace(fill, {loop.variable: loop.variable + 1}),
                loop.variable + 1 < loop.extent,
            )
            if (held := _staging_buffer(fetch, homes[tensors[0]].buffer)) is not None:
                behind += (If(more, _half_of_fill(fetch, held, fetches=False)),)
                fetch = (*declarations([held]), *_half_of_fill(fetch, held, fetches=True))
            declared += tuple(statement for statement in fetch if isinstance(statement, Allocate))
            ahead = (If(more, tuple(statement for statement in fetch if statement not in declared)), *ahead)
        elif scope == "shared" and is_read_soon:
            body, unsettled = (*fill, _WAIT, *body), fill
        else:
            body, unsettled = (*fill, *body), (*fill, *unsettled)
    # The barrier keeps a fill from overtaking the reads of the trip before.
    wait = (_WAIT,) if waits else ()
    if first:
        return LoopBody(body, (*wait, *ahead), behind, before=(*kept, *declared, *wait, *first))
    return LoopBody((*declared, *wait, *body), before=kept)


def _check_order(producer: Stage, loop: Loop, *, is_cooperative: bool) -> None:
    """What one trip leaves for the next needs a loop whose trips run in order."""
    name = producer.op.name
    if (producer.is_double_buffered or producer.slides) and loop.kind not in ("serial", "unrolled"):
        raise ScheduleError(
            f"{name!r} {'slides' if producer.slides else 'is double buffered'}, so it must be attached to a serial "
            f"loop, and {loop.variable.name!r} is {loop.kind}."
        )
    if producer.slides and (producer.is_double_buffered or is_cooperative):
        raise ScheduleError(
            f"{name!r} slides, so it can be neither double buffered nor filled by several threads."
        )


def _scope(producer: Stage, space: KernelContext) -> tuple[str, frozenset[str]]:
    """Where its region lies, and the threads that fill it together."""
    bound = {mark: leaf for leaf, mark in producer.marks.items() if "Idx." in mark}
    for tag in (mark for mark in bound if mark.startswith("block")):
        raise ScheduleError(
            f"{producer.op.name!r} is attached, so it runs within one block and cannot bind {tag}."
        )
    is_divided = any(leaf.kind == "spatial" for leaf in bound.values())
    if producer.scope == "local" and is_divided:
        raise ScheduleError(
            f"{producer.op.name!r} is local to one thread, so it cannot bind {', '.join(bound)}. Make it shared."
        )
    if space.threads and (producer.scope == "shared" or is_divided):
        return "shared", frozenset(space.threads)
    return "global" if producer.scope == "global" else "local", frozenset(bound)


def _may_flatten(producer: Stage) -> bool:
    """Whether one loop can take the place of its spatial ones without losing a directive."""
    axes = producer.op.axis
    if fused_whole(producer) is not None or not axes:
        return not producer.alignments
    used = [axis for axis, mark in producer.marks.items() if axis is not axes[-1] or mark != "vectorized"]
    used += [inner.attachment[1] for inner in producer.producers if inner.attachment]
    is_plain = not (producer.alignments or producer.tensorized) and all(
        axis.kind == "reduce" for axis in used
    )
    return is_plain and all(a is b for a, b in zip(axes, producer.leaf_iter_vars, strict=False))


def _storage(
    producer: Stage, tensor: Tensor, region: Region, scope: str, space: KernelContext, place: LoopContext
) -> Allocation:
    copies = [convert(2)] if producer.is_double_buffered else []
    alignments = {axis + len(copies): alignment for axis, alignment in producer.alignments.items()}
    extents, half = [*copies, *region.extents], place.loops[-1].variable % 2
    storage = space.storage(
        tensor.name, str(tensor.dtype), extents, place, scope=scope, alignments=alignments
    )
    return attrs.evolve(storage, prefix=(*storage.prefix, half)) if copies else storage


def _reads(block: Block, tensors: Sequence[Tensor]) -> bool:
    return any(read.tensor in tensors for read in reads_in(*loops.expressions(block)))


def _resolved(block: Block, homes: Mapping[Tensor, Allocation], region: Region) -> Block:
    """`block`, with loads from the region in place of its reads of the keys of `homes`."""
    done: dict[Expr, Expr] = {}

    def resolve(root: Expr) -> Expr:
        for node in walk(root, skip=lambda node: node in done or not node.reads):
            if not (isinstance(node, Read) and node.tensor in homes):
                done[node] = rebuilt(node, done)
                continue
            offsets = [resolve(offset) for offset in region.offsets[node]]
            spans = zip(offsets, region.extents, region.whole, strict=True)
            limits = ((offset >= 0) & (offset < extent) for offset, extent, is_whole in spans if is_whole)
            done[node] = homes[node.tensor].at(offsets, conjunction(limits))
        return done.get(root, root)

    return loops.map_expressions(block, resolve)


def _staging_buffer(fill: Block, buffer: Buffer) -> Buffer | None:
    """Registers for one thread's part of a fill, so that work can hide the delay between fetching and storing it."""
    shape = tuple(loop.stop for loop in loops.find(For, fill) if not loop.is_bound)
    simple = [type(statement) for statement in loops.statements(fill) if not statement.blocks]
    if buffer.scope != "shared" or simple != [Store] or not all(isinstance(size, Const) for size in shape):
        return None
    held = Buffer(f"{buffer.name}.next", buffer.dtype, shape, scope="local")
    return held if held.length <= _MOST_STAGED else None


def _half_of_fill(fill: Block, held: Buffer, *, fetches: bool) -> Block:
    """The part of `fill` that fetches into `held`, or the part that stores from there."""
    element = Load(
        held, held.flat_index([loop.variable for loop in loops.find(For, fill) if not loop.is_bound])
    )

    def half(statement: loops.Statement) -> loops.Statement:
        if isinstance(statement, Store):
            return store(element, statement.value) if fetches else attrs.evolve(statement, value=element)
        if isinstance(statement, For) and not statement.is_bound:
            statement = attrs.evolve(statement, kind="unrolled")
        return statement.with_blocks(lambda block: tuple(map(half, block)))

    return tuple(map(half, fill))
