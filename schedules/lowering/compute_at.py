"""Puts attached stages into a loop: each computes the region that the rest of that trip reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from schedules.errors import ScheduleError
from schedules.ir.expr import TRUE, ZERO, Axis, Const, Expr, Read, rebuilt, walk
from schedules.ir.loops import (
    BARRIER,
    Allocate,
    Block,
    Buffer,
    CooperativeBlock,
    For,
    If,
    Load,
    Statement,
    Store,
    expressions,
    map_expressions,
    replace,
    statements,
)
from schedules.ir.operations import conjunction
from schedules.ir.promotion import convert
from schedules.lowering.regions import Region, region_of
from schedules.lowering.storage import Allocation, KernelContext, LoopContext
from schedules.schedule.relations import Fuse, Split, flattened
from schedules.schedule.stage import Stage
from schedules.te.tensor import Tensor

if TYPE_CHECKING:
    from schedules.lowering.nest import Nest

_MOST_STAGED = 64
_WAIT = CooperativeBlock((BARRIER,))


@attrs.frozen(eq=False)
class LoopBody:
    """A loop's body. A guard may skip `own` alone: `ahead` and `behind` fill the next trip's double buffers."""

    own: Block
    ahead: Block = ()
    behind: Block = ()
    before: Block = ()
    """What goes before the loop."""


def producers_by_loop(stage: Stage, space: KernelContext) -> dict[Axis, list[Stage]]:
    found: dict[Axis, list[Stage]] = {}
    for producer in sorted(stage.producers, key=space.order.__getitem__):
        assert producer.attachment is not None
        found.setdefault(producer.attachment[1], []).append(producer)
    return found


def fused_whole(stage: Stage) -> Axis | None:
    """The loop into which all the stage's spatial axes were fused, in their own order."""
    whole = tuple(map(id, stage.op.axis))
    return next(
        (r.fused for r in stage.relations if isinstance(r, Fuse) and tuple(map(id, r.parts)) == whole), None
    )


def attach(
    producers: Sequence[Stage], body: Block, space: KernelContext, place: LoopContext, build: type[Nest]
) -> LoopBody:
    """The new body of the innermost loop of `place`."""
    loop = place.loops[-1]
    declared: Block = ()
    first: Block = ()
    ahead: Block = ()
    behind: Block = ()
    unsettled, waits = body, False  # What runs between here and the next barrier.
    for producer in reversed(producers):
        scope, tags = _scope(producer, space)
        rest = (*ahead, *body, *behind)
        tags |= _cooperating_readers(rest, producer.destinations)
        spanned = {outer.variable: outer.extent for outer in place.loops if outer.kind in tags}
        region = region_of(
            producer.destinations,
            rest,
            place.ranges,
            spanned,
            space.sizes,
            may_flatten=_may_flatten(producer),
            may_overhang=producer.is_derived or bool(producer.op.reduce_axis),
        )
        if region is None:
            continue
        is_double = producer.is_double_buffered
        if is_double:
            _check_double_buffer(producer, place)
        allocations = [
            _storage(producer, tensor, region, scope, space, place) for tensor in producer.destinations
        ]
        fill = build(producer, space, place, region=region, allocations=allocations).body
        fill = (CooperativeBlock(fill, tags),) if tags else fill
        is_read_soon = _reads(unsettled, producer.destinations)
        ahead, body, behind = (
            _resolved(block, producer.destinations, allocations, region) for block in (ahead, body, behind)
        )
        declared += tuple(declaration for storage in allocations for declaration in storage.declarations)
        waits = waits or scope == "shared"
        if is_double:
            first = replace(fill, {loop.variable: ZERO}) + first
            fetch, commit = _in_two_steps(
                replace(fill, {loop.variable: loop.variable + 1}), allocations, is_gpu=space.is_gpu
            )
            more = loop.variable + 1 < loop.extent
            declared += tuple(statement for statement in fetch if isinstance(statement, Allocate))
            ahead = (
                If(more, tuple(statement for statement in fetch if not isinstance(statement, Allocate))),
                *ahead,
            )
            behind += (If(more, commit),) if commit else ()
        elif scope == "shared" and is_read_soon:
            body, unsettled = (*fill, _WAIT, *body), fill
        else:
            body, unsettled = (*fill, *body), (*fill, *unsettled)
    # The barrier keeps a fill from overtaking the reads of the trip before.
    wait = (_WAIT,) if waits else ()
    if first:
        return LoopBody(body, (*wait, *ahead), behind, before=(*declared, *wait, *first))
    return LoopBody((*declared, *wait, *body))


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
    if space.tags and (producer.scope == "shared" or is_divided):
        return "shared", space.tags
    return "global" if producer.scope == "global" else "local", frozenset(bound)


def _cooperating_readers(block: Block, tensors: Sequence[Tensor]) -> frozenset[str]:
    """The threads that read `tensors` together. Each needs its own copy, even if a guard leaves it no other work."""
    found = (
        statement
        for statement in statements(block)
        if isinstance(statement, CooperativeBlock) and _reads(statement.body, tensors)
    )
    return frozenset(tag for reader in found for tag in reader.tags or ())


def _may_flatten(producer: Stage) -> bool:
    axes = producer.op.axis
    if fused_whole(producer) is not None:
        return not producer.alignments
    touched = [
        relation.parent if isinstance(relation, Split) else relation.fused for relation in producer.relations
    ]
    touched += (
        [axis for axis, mark in producer.marks.items() if axis is not axes[-1] or mark != "vectorized"]
        if axes
        else []
    )
    touched += [inner.attachment[1] for inner in producer.producers if inner.attachment]
    in_order = all(a is b for a, b in zip(axes, producer.leaf_iter_vars, strict=False))
    return (
        in_order
        and not (producer.alignments or producer.tensorized)
        and all(axis.kind == "reduce" for axis in touched)
    )


def _storage(
    producer: Stage, tensor: Tensor, region: Region, scope: str, space: KernelContext, place: LoopContext
) -> Allocation:
    copies = [convert(2)] if producer.is_double_buffered else []
    alignments = {axis + len(copies): alignment for axis, alignment in producer.alignments.items()}
    storage = space.storage(
        tensor.name, str(tensor.dtype), [*copies, *region.extents], place, scope=scope, alignments=alignments
    )
    return (
        attrs.evolve(storage, prefix=(*storage.prefix, place.loops[-1].variable % 2)) if copies else storage
    )


def _reads(block: Block, tensors: Sequence[Tensor]) -> bool:
    wanted = set(tensors)
    return any(isinstance(node, Read) and node.tensor in wanted for node in walk(*expressions(block)))


def _resolved(
    block: Block, tensors: Sequence[Tensor], allocations: Sequence[Allocation], region: Region
) -> Block:
    """`block`, with loads from the region in place of its reads of `tensors`."""
    homes = dict(zip(tensors, allocations, strict=True))
    done: dict[Expr, Expr] = {}

    def resolve(root: Expr) -> Expr:
        for node in walk(root, skip=lambda node: node in done or not node.reads):
            if not (isinstance(node, Read) and node.tensor in homes):
                done[node] = rebuilt(node, done)
                continue
            offsets = [resolve(offset) for offset in region.offsets[node]]
            spans = zip(offsets, region.extents, region.whole, strict=True)
            mask = conjunction(
                (offset >= 0) & (offset < extent) for offset, extent, is_whole in spans if is_whole
            )
            done[node] = Load(homes[node.tensor].buffer, homes[node.tensor].index(offsets), mask)
        return done.get(root, root)

    return map_expressions(block, resolve)


def _check_double_buffer(producer: Stage, place: LoopContext) -> None:
    if place.loops[-1].kind not in ("serial", "unrolled"):
        raise ScheduleError(
            f"{producer.op.name!r} is double buffered, so it must be attached to a serial loop, and "
            f"{place.loops[-1].variable.name!r} is {place.loops[-1].kind}."
        )


def _in_two_steps(fill: Block, allocations: Sequence[Allocation], *, is_gpu: bool) -> tuple[Block, Block]:
    """A fill as a fetch into registers and a later commit, so that work between them hides the memory's delay."""
    buffer = allocations[0].buffer
    loops = [
        statement for statement in statements(fill) if isinstance(statement, For) and not statement.is_bound
    ]
    stores = [
        statement for statement in statements(fill) if not isinstance(statement, For | If | CooperativeBlock)
    ]
    is_plain = (
        len(stores) == 1
        and isinstance(stores[0], Store)
        and all(isinstance(loop.stop, Const) for loop in loops)
    )
    if not (is_gpu and buffer.scope == "shared" and is_plain):
        return fill, ()
    held = Buffer(f"{buffer.name}.next", buffer.dtype, tuple(loop.stop for loop in loops), scope="local")
    if held.length > _MOST_STAGED:
        return fill, ()
    index = flattened([loop.variable for loop in loops], held.shape)

    def step(block: Block, *, fetches: bool) -> Block:
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, Store):
                result.append(
                    Store(held, index, statement.value)
                    if fetches
                    else Store(buffer, statement.index, Load(held, index, TRUE))
                )
            elif isinstance(statement, If):
                result.append(If(statement.condition, step(statement.then, fetches=fetches)))
            elif isinstance(statement, For):
                result.append(
                    attrs.evolve(
                        statement,
                        body=step(statement.body, fetches=fetches),
                        kind=statement.kind if statement.is_bound else "unrolled",
                    )
                )
            elif isinstance(statement, CooperativeBlock):
                result.append(attrs.evolve(statement, body=step(statement.body, fetches=fetches)))
        return tuple(result)

    return (Allocate(held), *step(fill, fetches=True)), step(fill, fetches=False)
