"""Builds the loops of one stage, with those of the stages that are attached to it."""

import functools
import itertools
from collections.abc import Iterable, Sequence, Set

from schedules.errors import ScheduleError
from schedules.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Axis,
    Call,
    Const,
    Expr,
    Read,
    Var,
    axes_in,
    reads_in,
    substituter,
)
from schedules.ir.loops import Address, Block, Evaluate, For, If, Let
from schedules.ir.operations import conjunction, constant, select
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import apply
from schedules.ir.ranges import slack
from schedules.ir.simplifier import Simplifier
from schedules.lowering import compute_at
from schedules.lowering.accumulation import Accumulation, block_start
from schedules.lowering.bounds import any_of, loop_axes, paths_to, within_axes
from schedules.lowering.carry import Carry
from schedules.lowering.elements import inside
from schedules.lowering.regions import Region
from schedules.lowering.spans import Spans
from schedules.lowering.storage import Allocation, KernelContext, Loop, LoopContext, store
from schedules.lowering.work import cycles
from schedules.schedule import relations
from schedules.schedule.stage import Stage, check_unrolling
from schedules.te.tensor import ComputeOp, Tensor


class Nest:
    """`body` is the stage's loops. An attached stage computes `region`, into `allocations`.

    With `with_time`, a scan's recurrence is one of the loops.
    """

    def __init__(
        self,
        stage: Stage,
        space: KernelContext,
        place: LoopContext,
        *,
        region: Region | None = None,
        allocations: Sequence[Allocation] = (),
        with_time: bool = False,
    ) -> None:
        self.stage, self.space, self.place, self._allocations = stage, space, place, allocations
        self.op: ComputeOp = stage.op
        self.leaves, self.relations = list(stage.leaf_iter_vars), list(stage.relations)
        self.marks = dict(stage.marks)
        self._producers: dict[Axis, list[Stage]] = {}
        for producer in sorted(stage.producers, key=space.order.__getitem__):
            assert producer.attachment is not None
            self._producers.setdefault(producer.attachment[1], []).append(producer)
        self._prefetches = dict(stage.prefetches)
        self._roots = self._region_axes(region)
        self._given = dict(zip(self._roots, region.extents, strict=True)) if region else {}
        self.extents = relations.Extents(self.relations, self._given)
        self.time = self.op.time if with_time else None
        cut = block_start(self) if self.op.reduction is not None else None
        if self.time is not None:
            self.leaves.insert(self._time_place(), self.time)

        self.variables: dict[Axis, Var] = {leaf: Var(leaf.name) for leaf in self.leaves}
        found, guards = relations.offsets(self.relations, self.variables, self.extents)
        self._offsets = [found[axis] for axis in self._roots]
        for axis, start in zip(self._roots, region.starts if region else (), strict=False):
            found[axis] = start + found[axis]
            guards += [found[axis] >= 0, found[axis] < axis.extent]
        if region and region.is_flat:
            whole = relations.unflattened(found[self._roots[0]], [axis.extent for axis in self.op.axis])
            found.update(zip(self.op.axis, whole, strict=True))
        self.in_loop_variables = substituter(found)
        """Gives an expression of the stage's axes, those that were split or fused included, in terms of its loops."""
        self._values: dict[Expr, Expr] = {}
        self._bounds: dict[Expr, Expr] = {}
        self._checks: dict[Axis, Block] = {}
        outer = list(loop_axes(self.op))
        for root in (*outer, *self.op.reduce_axis):
            self._add_root(root, found, [] if any(root is axis for axis in outer) else outer)
        self._spans = Spans(self)
        self._guards = [self._coarsened(self.bound(guard)) for guard in guards] + self._spans.guards
        if self.op.reduction is not None:
            body = Accumulation(self, cut).body()
        else:
            body = self._write() if self.time is None else Carry(self).body()
        self.body = self._checks_at(-1) + body

    def split_leaf(self, leaf: Axis, factor: int) -> Axis:
        """Before the loops are built. Gives the inner loop."""
        self.relations.append(made := relations.split(leaf, ONE * factor))
        place = self._position(leaf)
        self.leaves[place : place + 1] = made.outer, made.inner
        if leaf in self._prefetches:
            self._prefetches[made.inner] = self._prefetches.pop(leaf)
        self._producers[made.inner] = self._producers.pop(leaf, [])
        self.extents = relations.Extents(self.relations, self._given)
        return made.inner

    def kind(self, leaf: Axis) -> str:
        mark = self.marks.get(leaf, "serial")
        return "vectorized" if mark == "spread" else mark

    def loop(self, leaf: Axis) -> Loop:
        return Loop(self.variables[leaf], self.bound(self.extents[leaf]), self.kind(leaf))

    def inside(self, leaves: Iterable[Axis]) -> LoopContext:
        return functools.reduce(LoopContext.inside, map(self.loop, leaves), self.place)

    def is_tensorized(self, leaf: Axis) -> bool:
        tensorized = self.stage.tensorized
        return tensorized is not None and self._position(leaf) >= self._position(tensorized[0])

    def has_producers(self, leaf: Axis) -> bool:
        return bool(self._producers.get(leaf))

    def _position(self, leaf: Axis) -> int:
        return next(place for place, loop in enumerate(self.leaves) if loop is leaf)

    def bound(self, value: Expr) -> Expr:
        """A loop's bound or guard, in terms of loop variables and loads."""
        return substituter({**self._bounds, **self._values})(value)

    def lower(
        self, roots: Sequence[Expr], axes: Sequence[Axis], *, check: bool = True
    ) -> tuple[Block, list[Expr]]:
        """The checks of indices from data in `roots`, and their values in terms of the loops."""
        fixed = [axis for axis in axes if not (axis.start.reads or axis.extent.reads)]
        simplify, placed = Simplifier(within_axes(self.place.ranges, fixed)), substituter(self._values)
        roots = self.space.elements.mark(self.stage, roots) if check else roots
        return self.space.elements.load(roots, lambda value: placed(simplify(value)))

    def stores(self, values: Sequence[Expr], indices: Sequence[Expr]) -> Block:
        """Writes the stage's results."""
        if self._allocations:
            places = [storage.at(self._offsets) for storage in self._allocations]
        else:
            places = [self.space.elements.element(tensor, indices) for tensor in self.stage.destinations]
        block: Block = tuple(map(store, places, values))
        return block if self._allocations and self._allocations[0].is_private else self.by_first_thread(block)

    def by_first_thread(self, block: Block) -> Block:
        """Of threads that hold the same results, only the first stores them."""
        own = {mark for leaf, mark in self.marks.items() if leaf.kind == "spatial"}
        for tag in sorted(self.space.threads.keys() - own):
            block = (For(Var("first"), ZERO, ONE, block, tag),)
        return block

    def loops(
        self, leaves: Sequence[Axis], body: Block, *, guarded: bool = True, whole: bool = True
    ) -> Block:
        """`body` inside these loops. Without `whole` they stand apart from the reduction's, and its guards."""
        reducing = {self.variables[leaf] for leaf in self.leaves if leaf.kind == "reduce"}
        guards = [guard for guard in self._guards if guarded and (whole or not guard.variables & reducing)]
        for leaf in reversed(leaves):
            loop = self.loop(leaf)
            place, stop = self._position(leaf), loop.extent
            if self._depth(stop.variables) >= place:
                raise ScheduleError(
                    f"In {self.op.name!r}, the length of {leaf.name!r} is `{leaf.extent}`, so it must stay "
                    "inside the loops of the axes that this depends on."
                )
            if loop.kind == "unrolled":
                check_unrolling(leaf, stop)
            body = self._checks_at(place) + body if whole else body
            if whole and leaf in self._prefetches:
                body = (self._prefetch(*self._prefetches[leaf], place), *body)
            kept = []
            for guard in (guard for guard in guards if self._depth(guard.variables) == place):
                line = room.linear_in(loop.variable) if (room := slack(guard)) is not None else None
                is_free = leaf.kind == "reduce" and loop.kind == "serial" and not self.is_tensorized(leaf)
                if is_free and line and line[0].constant == -1:
                    stop = apply("minimum", stop, (line[1] + 1).expr())
                else:
                    kept.append(guard)
            start, stop = self._spans.trips(leaf, stop)
            trip = compute_at.LoopBody(body)
            if self._producers.get(leaf):
                here = self.inside(self.leaves[: place + 1])
                holds = conjunction(guard for guard in guards if self._depth(guard.variables) <= place)
                # Cooperating threads, double buffers and sliding windows look past a trip's guards.
                looks_past = any(each.is_double_buffered or each.slides for each in self.stage.producers)
                if not (self.space.is_gpu or looks_past):
                    here = LoopContext(here.ranges.assuming(holds), here.loops)
                trip = compute_at.attach(self._producers[leaf], body, self, here, start, holds)
            body = (*trip.ahead, *((If(conjunction(kept), trip.own),) if kept else trip.own), *trip.behind)
            work = cycles(body, self.space.sizes) if loop.kind == "parallel" else ONE
            tensorized = self.stage.tensorized
            intrinsic = tensorized[1] if tensorized and tensorized[0] is leaf and whole else None
            body = (*trip.before, For(loop.variable, start, stop, body, loop.kind, work, intrinsic))
        return body

    def _coarsened(self, guard: Expr) -> Expr:
        """``6 * a + b < 6 * n`` is ``a < n`` if `b` is an unrolled loop of 6 trips, so it can stand outside that."""
        if (room := slack(guard)) is None:
            return guard
        for leaf in (leaf for leaf in self.leaves if self.kind(leaf) == "unrolled"):
            line, trips = room.linear_in(self.variables[leaf]), self.extents[leaf]
            if line is not None and line[0].constant == -1 and isinstance(trips, Const) and trips.value > 1:
                whole, rest = (line[1] + 1).divided(Polynomial.of(trips))
                if not rest.terms:
                    return apply("less", 0, whole.expr())
        return guard

    def _prefetch(self, tensor: Tensor, position: Expr, depth: int) -> Evaluate:
        inner = {self.variables[leaf]: ZERO for leaf in self.leaves[depth + 1 :]}
        address = Address(self.space.elements.buffers[tensor], substituter(inner)(self.bound(position)))
        return Evaluate(Call("prefetch", tensor.dtype, (address,)))

    def _region_axes(self, region: Region | None) -> Sequence[Axis]:
        if region is None or not region.is_flat:
            return self.op.axis if region else ()
        if (fused := compute_at.fused_whole(self.stage)) is None:
            self.relations.insert(0, made := relations.fuse(self.op.axis))
            self.leaves[: len(self.op.axis)] = [fused := made.fused]
            if self.marks.pop(self.op.axis[-1], None):
                self.marks[fused] = "vectorized"
        return [fused]

    def _add_root(self, root: Axis, found: dict[Axis, Expr], outer: list[Axis]) -> None:
        """Records the value of an axis of the definition, and lowers any reads in its range."""
        if root not in found:
            return
        if root.start.reads or root.extent.reads:
            self._checks[root], (start, extent) = self.lower([root.start, root.extent], outer)
            self._bounds.update({root.start: start, root.extent: extent})
            # Splitting respells a length, so each read in it is lowered too, under the conditions that guard it.
            paths, reads = paths_to([root.start, root.extent]), reads_in(root.start, root.extent)
            terms = [select(any_of(paths[read]), read, constant(0, read.dtype)) for read in reads]
            self._bounds.update(zip(reads, self.lower(terms, outer, check=False)[1], strict=True))
        self._values[root] = self.bound(root.start) + found[root]

    def _write(self) -> Block:
        op, elements = self.op, self.space.elements
        place = Read(self.stage.destinations[0], op.indices)
        allowed = inside(place) if place in elements.checked_reads[self.stage] else TRUE
        axes = [*loop_axes(op), *op.reduce_axis]
        checks, (allowed, *values) = self.lower([allowed, *op.body, *op.indices], axes)
        values, indices = values[: len(op.body)], values[len(op.body) :]
        may_clash = (
            op.reduce_axis and len(values) > 1
        )  # A scatter's value may read what another's store replaces.
        named = [Let(Var("written", value.dtype), value) for value in values if may_clash]
        stores = (*named, *self.stores([let.variable for let in named] or values, indices))
        if allowed is not TRUE:
            stores = (If(allowed, stores, elements.report(elements.fault(op.name, place))),)
        return self.loops(self.leaves, checks + stores)

    def _time_place(self) -> int:
        """Outside only unrolled loops if time runs along memory; otherwise just inside those that threads share.

        It also stands inside any loop that its length depends on.
        """
        spatial = list(itertools.takewhile(lambda leaf: leaf.kind == "spatial", self.leaves))
        if self.time in self.op.indices[-1].variables:
            outside = (leaf for leaf in spatial if self.kind(leaf) != "unrolled")
        else:
            outside = (leaf for leaf in spatial if self.kind(leaf) == "parallel" or "Idx." in self.kind(leaf))
        assert self.time is not None
        found = relations.offsets(self.relations, {leaf: leaf for leaf in self.leaves})[0]
        steering = axes_in(*(found[axis] for axis in axes_in(self.time.extent)))
        return max(map(self._position, [*outside, *steering]), default=-1) + 1

    def _checks_at(self, place: int) -> Block:
        """Those of the ranges that can be worked out at this depth, and no sooner."""
        return tuple(
            check
            for root, checks in self._checks.items()
            if self._depth(self.bound(root.start).variables | self.bound(root.extent).variables) == place
            for check in checks
        )

    def _depth(self, variables: Set[Var]) -> int:
        """The place of the innermost loop among `variables`; -1 if there is none."""
        places = (place for place, leaf in enumerate(self.leaves) if self.variables[leaf] in variables)
        return max(places, default=-1)
