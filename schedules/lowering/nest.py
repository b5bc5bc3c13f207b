"""Builds the loops of one stage.

A reduction accumulates in a local tile that covers the spatial loops inside its first reduction loop, so
registers hold it when those are unrolled and vectorized, and the output is written once.
"""

import math
from collections.abc import Iterable, Sequence

import attrs

from schedules.errors import ScheduleError
from schedules.ir import dtypes
from schedules.ir.cost import cost
from schedules.ir.expr import ONE, TRUE, ZERO, Axis, Const, Expr, Read, Reduce, Var, rewrite, substitute
from schedules.ir.operations import cast, conjunction, constant, select
from schedules.ir.promotion import apply
from schedules.ir.ranges import Ranges, slack
from schedules.ir.simplifier import Simplifier
from schedules.lowering.bounds import loop_axes, within_axes
from schedules.lowering.elements import Elements, inside
from schedules.lowering.loops import Allocate, Block, Buffer, For, If, Let, Load, Store
from schedules.schedule import relations
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, WriteOp

_LARGEST_TILE = 4096  # Elements. An accumulator that covers more lives in a temporary, not on the stack.
_SHORT_SUM = 128  # Sums of up to so many terms are taken plainly; longer ones in blocks of `_SUM_BLOCK`.
_SUM_BLOCK = 32


@attrs.frozen
class _Tile:
    """One accumulator for each point of some spatial loops."""

    buffer: Buffer
    index: Expr

    @property
    def value(self) -> Expr:
        return Load(self.buffer, self.index)

    def set(self, value: Expr) -> Store:
        return Store(self.buffer, self.index, cast(value, self.buffer.dtype))


class Nest:
    """`body` is the stage's loops. With `with_time`, a scan's recurrence is one of them."""

    def __init__(
        self, stage: Stage, elements: Elements, suspects: set[Expr], known: Ranges, *, with_time: bool
    ) -> None:
        self._stage, self._elements, self._suspects, self._known = stage, elements, suspects, known
        self._op: ComputeOp = stage.op
        self._leaves, self._relations = list(stage.leaf_iter_vars), list(stage.relations)
        self.temporaries: list[Buffer] = []
        reduction = self._op.reduction
        block_start = self._block_sum(reduction) if reduction is not None else None
        self._time = self._op.time if with_time and isinstance(self._op, WriteOp) else None
        if self._time is not None:
            self._leaves.insert(self._time_place(), self._time)

        self._variables: dict[Axis, Var] = {leaf: Var(leaf.name) for leaf in self._leaves}
        found, guards = relations.offsets(self._relations, self._variables)
        self._values: dict[Expr, Expr] = {}
        self._bounds: dict[Expr, Expr] = {}
        self._checks: dict[Axis, Block] = {}
        outer = list(loop_axes(self._op))
        for root in (*outer, *self._op.reduce_axis):
            self._add_root(root, found, [] if any(root is each for each in outer) else outer)
        self._guards = [self._bound(guard) for guard in guards]
        self._cost = cost(
            self._expand(self._op.body if reduction is None else reduction.operands, check=False)
        )
        self.body = self._write() if reduction is None else self._reduce(reduction, block_start)

    @property
    def threads(self) -> dict[str, Expr]:
        return {mark: leaf.extent for leaf, mark in self._stage.marks.items() if "Idx." in mark}

    @property
    def work(self) -> Expr:
        varies = any(leaf.extent.reads for leaf in self._leaves)
        return constant(2**40, dtypes.INDEX) if varies else self._work(self._leaves)

    def _add_root(self, root: Axis, found: dict[Axis, Expr], outer: list[Axis]) -> None:
        """Records the value of an axis of the definition, and lowers any reads in its range."""
        if root not in found:
            return
        if root.start.reads or root.extent.reads:
            self._checks[root], (start, extent) = self._lower([root.start, root.extent], outer)
            self._bounds.update({root.start: start, root.extent: extent})
            terms = [node for each in (root.start, root.extent) for node in _outermost_reads(each)]
            self._bounds.update(zip(terms, self._lower(terms, outer, check=False)[1], strict=True))
        self._values[root] = self._bound(root.start) + found[root]

    def _bound(self, value: Expr) -> Expr:
        """A loop's bound or guard, in terms of loop variables and loads."""
        return substitute(value, {**self._bounds, **self._values})

    def _expand(self, roots: Sequence[Expr], *, check: bool = True) -> list[Expr]:
        return self._elements.expand(self._op.name, roots, self._suspects if check else set())

    def _lower(
        self, roots: Sequence[Expr], axes: Sequence[Axis], *, check: bool = True
    ) -> tuple[Block, list[Expr]]:
        fixed = [axis for axis in axes if not (axis.start.reads or axis.extent.reads)]
        simplify = Simplifier(within_axes(self._known, fixed))
        checks, values = self._elements.load(self._expand(roots, check=check), simplify)
        done = dict(self._values)

        def place(value: Expr) -> Expr:
            return rewrite(value, lambda node: node, done)

        moved = tuple(
            attrs.evolve(each, condition=place(each.condition)) for each in checks if isinstance(each, If)
        )
        return moved, list(map(place, values))

    def _stores(self, values: Sequence[Expr], indices: Sequence[Expr]) -> Block:
        buffers = [self._elements.buffers[tensor] for tensor in self._stage.destinations]
        pairs = zip(buffers, values, strict=True)
        return tuple(
            Store(buffer, buffer.flat_index(indices), cast(value, buffer.dtype)) for buffer, value in pairs
        )

    def _write(self) -> Block:
        op = self._op
        place = Read(self._stage.destinations[0], op.indices)
        allowed = inside(place) if place in self._suspects else TRUE
        checks, (allowed, *values) = self._lower(
            [allowed, *op.body, *op.indices], [*loop_axes(op), *op.reduce_axis]
        )
        stores = self._stores(values[: len(op.body)], values[len(op.body) :])
        if allowed is not TRUE:
            stores = (If(allowed, stores, self._elements.report(self._elements.fault(op.name, place))),)
        return self._loops(self._leaves, checks + stores)

    def _reduce(self, reduction: Reduce, block_start: Axis | None) -> Block:
        op, combiner = self._op, reduction.combiner
        first = next(
            (place for place, leaf in enumerate(self._leaves) if self._reduces(leaf)), len(self._leaves)
        )
        outer, inner = self._leaves[:first], self._leaves[first:]
        every_axis = [*loop_axes(op), *op.reduce_axis]
        start_checks, initial = self._lower(reduction.initial, loop_axes(op))
        where_checks, (where,) = self._lower([reduction.where], every_axis)
        checks, sources = self._lower(reduction.sources, every_axis)
        totals = [self._tile("total", each.dtype, inner) for each in combiner.left]

        def accumulate(tiles: Sequence[_Tile], leaves: Sequence[Axis]) -> Block:
            wide = [cast(source, tile.buffer.dtype) for source, tile in zip(sources, tiles, strict=True)]
            joined = combiner.join([tile.value for tile in tiles], wide)
            named = [Let(Var("joined", value.dtype), value) for value in joined] if len(joined) > 1 else []
            stores = map(_Tile.set, tiles, [each.variable for each in named] or joined)
            return self._loops(leaves, (*where_checks, If(where, (*checks, *named, *stores))))

        tiles, start = list(totals), [*start_checks, *map(_Tile.set, totals, initial)]
        if block_start is None:
            middle = accumulate(totals, inner)
        else:
            cut = next(place for place, leaf in enumerate(inner) if leaf is block_start)
            lost = self._tile("lost", totals[0].buffer.dtype, inner)
            part = self._tile("part", totals[0].buffer.dtype, inner[cut:])
            tiles, start = [*tiles, lost], [*start, lost.set(ZERO)]
            block = (
                *_allocations([part]),
                *self._each_point(inner[cut:], (part.set(ZERO),)),
                *accumulate([part], inner[cut:]),
                *self._each_point(inner[cut:], _add_compensated(totals[0], lost, part.value)),
            )
            middle = self._loops(inner[:cut], block)
        finish = self._stores([tile.value for tile in totals], [self._bound(each) for each in op.indices])
        whole = (*self._each_point(inner, tuple(start)), *middle, *self._each_point(inner, finish))
        return self._loops(outer, (*_allocations(tiles), *whole))

    def _reduces(self, leaf: Axis) -> bool:
        return leaf.kind == "reduce" and leaf is not self._time

    def _block_sum(self, reduction: Reduce) -> Axis | None:
        """Splits a long floating-point sum into blocks, and gives the loop with which a block starts."""
        reducing = [leaf for leaf in self._leaves if leaf.kind == "reduce"]
        lengths = [leaf.extent.value if isinstance(leaf.extent, Const) else math.inf for leaf in reducing]
        is_float_sum = reduction.combiner.is_sum and dtypes.is_float(reduction.dtype)
        if not is_float_sum or 0 in lengths or math.prod(lengths) <= _SHORT_SUM:
            return None
        trips, following = 1, None
        for leaf, length in zip(reversed(reducing), reversed(lengths), strict=True):
            if trips * length > _SUM_BLOCK:
                if leaf in self._stage.marks or 2 * trips > _SUM_BLOCK:
                    return leaf if following is None else following
                made = relations.split(leaf, factor=Const(_SUM_BLOCK // trips, dtypes.INDEX))
                self._relations.append(made)
                self._leaves = [
                    a for each in self._leaves for a in ((made.outer, made.inner) if each is leaf else [each])
                ]
                return made.inner
            trips, following = trips * int(length), leaf
        return None

    def _time_place(self) -> int:
        """Innermost if time runs along memory; otherwise just inside the loops that threads share."""
        limit = next(
            (place for place, leaf in enumerate(self._leaves) if leaf.kind == "reduce"), len(self._leaves)
        )
        if self._op.indices[-1] is self._time:
            return limit
        marks = [self._stage.marks.get(leaf, "") for leaf in self._leaves[:limit]]
        return max(
            (place + 1 for place, mark in enumerate(marks) if mark == "parallel" or "Idx." in mark), default=0
        )

    def _tile(self, role: str, dtype: str, leaves: Sequence[Axis]) -> _Tile:
        name, marks = f"{self._op.name}.{role}", self._stage.marks
        covered = [leaf for leaf in leaves if leaf.kind == "spatial" and "Idx." not in marks.get(leaf, "")]
        extents = tuple(leaf.extent for leaf in covered)
        if all(isinstance(each, Const) for each in extents) and math.prod(map(int, extents)) <= _LARGEST_TILE:
            local = Buffer(name, dtype, extents, scope="local")
            return _Tile(local, local.flat_index([self._variables[leaf] for leaf in covered]))
        self.temporaries.append(whole := Buffer(name, dtype, tuple(axis.extent for axis in self._op.axis)))
        return _Tile(whole, whole.flat_index([self._values[axis] for axis in self._op.axis]))

    def _each_point(self, leaves: Sequence[Axis], body: Block) -> Block:
        return self._loops([leaf for leaf in leaves if leaf.kind == "spatial"], body)

    def _loops(self, leaves: Sequence[Axis], body: Block) -> Block:
        for leaf in reversed(leaves):
            variable, kind = self._variables[leaf], self._stage.marks.get(leaf, "serial")
            place = self._depth([variable])
            stop = self._bound(leaf.extent)
            if self._depth(stop.variables) >= place:
                raise ScheduleError(
                    f"In {self._op.name!r}, the length of {leaf.name!r} is `{leaf.extent}`, so it must stay "
                    "inside the loops of the axes that this depends on."
                )
            for root, checks in self._checks.items():
                if self._depth(self._needs(root)) == place:
                    body = checks + body
            guards = []
            for guard in (each for each in self._guards if self._depth(each.variables) == place):
                line = room.linear_in(variable) if (room := slack(guard)) is not None else None
                if leaf.kind == "reduce" and kind == "serial" and line and line[0].constant == -1:
                    stop = apply("minimum", stop, (line[1] + 1).expr())
                else:
                    guards.append(guard)
            work = self._work(self._leaves[place + 1 :]) if kind == "parallel" else ONE
            body = (
                For(variable, ZERO, stop, (If(conjunction(guards), body),) if guards else body, kind, work),
            )
        return body

    def _needs(self, root: Axis) -> frozenset[Var]:
        return self._bound(root.start).variables | self._bound(root.extent).variables

    def unplaced_checks(self) -> Block:
        """Checks of ranges that depend on no loop."""
        return tuple(
            each
            for root, checks in self._checks.items()
            if self._depth(self._needs(root)) < 0
            for each in checks
        )

    def _depth(self, variables: Iterable[Var]) -> int:
        """The place of the innermost loop among `variables`; -1 if there is none."""
        wanted = set(variables)
        return max(
            (place for place, leaf in enumerate(self._leaves) if self._variables[leaf] in wanted), default=-1
        )

    def _work(self, leaves: Sequence[Axis]) -> Expr:
        is_vector = "vectorized" in self._stage.marks.values()
        work: Expr = constant(self._cost, dtypes.INDEX)
        for leaf in leaves:
            varies = leaf.extent.reads or any(isinstance(each, Axis) for each in leaf.extent.variables)
            work = work * (16 if varies else leaf.extent)
        return work // (12 if is_vector else 2) + 1


def _outermost_reads(value: Expr) -> list[Expr]:
    if isinstance(value, Read) or not value.reads:
        return [value] if value.reads else []
    return [read for operand in value.operands for read in _outermost_reads(operand)]


def _allocations(tiles: Sequence[_Tile]) -> list[Allocate]:
    return [Allocate(tile.buffer) for tile in tiles if tile.buffer.scope == "local"]


def _add_compensated(total: _Tile, lost: _Tile, term: Expr) -> Block:
    """Kahan's addition, so that a sum's error is that of one block, however many there are."""
    dtype = total.buffer.dtype
    corrected, after = Var("corrected", dtype), Var("after", dtype)
    error = select(abs(after) < math.inf, (after - total.value) - corrected, constant(0, dtype))
    return (
        Let(corrected, term - lost.value),
        Let(after, total.value + corrected),
        lost.set(error),
        total.set(after),
    )
