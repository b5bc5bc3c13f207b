"""Builds the loops of a reduction.

It accumulates in a local tile that covers the spatial loops inside its first reduction loop, so registers hold
it when those are unrolled and vectorized, and the output is written once. A second, inner tile takes one block
of terms at a time: to keep a long sum exact, or because the first is too large for registers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from schedules import te
from schedules.ir import dtypes
from schedules.ir.expr import ZERO, Axis, Call, Combiner, Const, Expr, Reduce, Var
from schedules.ir.loops import Block, Buffer, For, If, JoinThreads, Let, Load
from schedules.ir.operations import call, cast, constant, select
from schedules.ir.promotion import convert
from schedules.lowering.bounds import loop_axes
from schedules.lowering.storage import declarations, store
from schedules.schedule.stage import SUM_BLOCK

if TYPE_CHECKING:
    from schedules.lowering.nest import Nest

_PLAIN_BLOCKS = 4  # A sum no longer than so many blocks is taken in one.


def joined(combiner: Combiner, totals: Sequence[Load], values: Sequence[Expr]) -> Block:
    """Joins `values` to these accumulators."""
    results = combiner.join(
        totals, (cast(value, total.dtype) for value, total in zip(values, totals, strict=True))
    )
    is_apart = (
        len(results) == 1 or combiner.is_additive
    )  # Else a result may need a total that is stored before it.
    named = [] if is_apart else [Let(Var("joined", result.dtype), result) for result in results]
    return (*named, *map(store, totals, [let.variable for let in named] or results))


def halvings(count: int, down_to: int) -> Iterator[tuple[int, int]]:
    """The steps of a tree that joins `count` values: the distance between partners, and the number of pairs."""
    while count > down_to:
        half = 1 << (count - 1).bit_length() - 1
        yield half, count - half
        count = half


def block_start(nest: Nest) -> Axis | None:
    """The loop with which a block starts, after splitting one if a long float sum needs it."""
    exact, is_reducing, reloaded = _split_long_sum(nest), False, None
    waits = False
    for leaf in nest.leaves:
        if leaf.kind == "spatial":
            waits = waits or (is_reducing and nest.kind(leaf) == "serial" and not nest.is_tensorized(leaf))
        elif _is_sequential(nest, leaf):
            is_reducing, reloaded, waits = True, leaf if waits else reloaded, False
    return next((leaf for leaf in reversed(nest.leaves) if leaf is exact or leaf is reloaded), None)


def _is_sequential(nest: Nest, leaf: Axis) -> bool:
    return leaf.kind == "reduce" and nest.kind(leaf) in ("serial", "unrolled")


def _length(nest: Nest, leaves: Sequence[Axis]) -> float:
    extents = [nest.extents[leaf] for leaf in leaves if _is_sequential(nest, leaf)]
    if any(extent is ZERO for extent in extents):
        return 0
    return math.prod(extent.value if isinstance(extent, Const) else math.inf for extent in extents)


def _is_float_sum(nest: Nest) -> bool:
    reduction = nest.op.reduction
    is_sum = reduction is not None and reduction.combiner.is_additive
    return is_sum and all(dtypes.is_float(value.dtype) for value in nest.op.body)


def _split_long_sum(nest: Nest) -> Axis | None:
    block = nest.stage.sum_block
    if block is None or not _is_float_sum(nest) or _length(nest, nest.leaves) <= _PLAIN_BLOCKS * block:
        return None
    trips, following = 1, None
    for leaf in (leaf for leaf in reversed(nest.leaves) if _is_sequential(nest, leaf)):
        length = _length(nest, [leaf])
        if trips * length > block and not nest.is_tensorized(leaf):
            if leaf in nest.marks or 2 * trips > block:
                return leaf if following is None else following
            return nest.split_leaf(leaf, block // trips)
        trips, following = trips * int(length), nest.stage.tensorized[0] if nest.is_tensorized(leaf) else leaf  # type: ignore[index]
    return None


def _on_bits(reduction: Reduce) -> Reduce:
    """The greatest magnitude as that of integers: bits are in the same order, with NaN on top, and need no test."""
    combiner = reduction.combiner
    match combiner.results, reduction.operands:
        case [Call("maximum", pair)], (Call("abs") as size, Const() as start, where) if (
            size.dtype == "float32"
        ):
            if set(pair) == {*combiner.left, *combiner.right}:
                bits = (call("reinterpret", "int32", value) for value in (size, start))
                return te.max.combiner(["int32"]).over(reduction.axes, (*bits, where))[0]
    return reduction


class Accumulation:
    def __init__(self, nest: Nest, cut: Axis | None) -> None:
        assert nest.op.reduction is not None
        self._nest, self._reduction = nest, _on_bits(nest.op.reduction)
        self._combiner = self._reduction.combiner
        leaves = nest.leaves
        reducing = (at for at, leaf in enumerate(leaves) if leaf.kind == "reduce")
        tensorized = (at for at, leaf in enumerate(leaves) if nest.is_tensorized(leaf))
        first = min(next(reducing, len(leaves)), next(tensorized, len(leaves)))
        self._outer, self._inner = leaves[:first], leaves[first:]
        self._cut = next((at for at, leaf in enumerate(self._inner) if leaf is cut), None)
        self._spread = next((leaf for leaf in leaves if nest.marks.get(leaf) == "spread"), None)
        self._tags = frozenset(
            nest.kind(leaf) for leaf in leaves if leaf.kind == "reduce" and "Idx." in nest.kind(leaf)
        )

    def body(self) -> Block:
        nest, inner, combiner = self._nest, self._inner, self._combiner
        totals = self._tiles("total", inner)
        checks, initial = nest.lower(self._reduction.initial, loop_axes(nest.op))
        is_parted = self._spread is not None or bool(self._tags)
        start = combiner.identities if is_parted else initial
        tiles = list(totals)
        starting: Block = (*(() if is_parted else checks), *map(store, totals, start))
        if self._cut is None:
            middle = self._accumulate(totals, inner)
        else:
            around, within = inner[: self._cut], inner[self._cut :]
            parts = self._tiles("part", within)
            if _is_float_sum(nest) and nest.stage.sum_block == SUM_BLOCK < _length(nest, around):
                tiles += (lost := self._tiles("lost", inner))
                starting += tuple(store(tile, ZERO) for tile in lost)
                joining = tuple(itertools.chain(*map(add_compensated, totals, lost, parts)))
            else:
                joining = joined(combiner, totals, parts)
            block = (
                *declarations(part.buffer for part in parts),
                *self._each_point(within, tuple(map(store, parts, combiner.identities)), parts),
                *self._accumulate(parts, within),
                *self._each_point(within, joining, totals),
            )
            middle = nest.loops(around, block)

        finish, results = self._folded(totals)
        if self._tags:
            finish += (JoinThreads(results, combiner, self._tags),)
        values: Sequence[Expr] = results
        pairs = zip(initial, combiner.identities, strict=True)
        if is_parted and any(cast(a, b.dtype) is not b for a, b in pairs):
            values = combiner.join([cast(a, b.dtype) for a, b in zip(initial, values, strict=True)], values)
            finish += checks
        if self._reduction is not nest.op.reduction:
            values = [call("reinterpret", "float32", values[0])]
        finish += nest.stores(values, [nest.bound(index) for index in nest.op.indices])
        is_free = not any(value.reads for value in start)
        whole = (
            *declarations(tile.buffer for tile in tiles),
            *self._each_point(inner, starting, tiles if is_free else ()),
            *middle,
            *nest.loops([leaf for leaf in inner if leaf.kind == "spatial"], finish, whole=False),
        )
        return nest.loops(self._outer, whole)

    def _accumulate(self, tiles: Sequence[Load], leaves: Sequence[Axis]) -> Block:
        nest = self._nest
        every_axis = [*loop_axes(nest.op), *nest.op.reduce_axis]
        where_checks, (where,) = nest.lower([self._reduction.where], every_axis)
        checks, sources = nest.lower(self._reduction.sources, every_axis)
        update = (*checks, *joined(self._combiner, tiles, sources))
        # Loops that hold attached stages are not copied, since threads may wait for each other in them.
        first = max((at + 1 for at, leaf in enumerate(leaves) if nest.has_producers(leaf)), default=0)
        match where:
            # Unswitching: where one test covers all terms, they take loops of their own with no test.
            case Call("or", (always, own)) if not always.variables and not where_checks and leaves[first:]:
                plain, tested = (nest.loops(leaves[first:], body) for body in (update, (If(own, update),)))
                return nest.loops(leaves[:first], (If(always, plain, tested),))
        return nest.loops(leaves, (*where_checks, If(where, update)))

    def _covered(self, leaves: Sequence[Axis]) -> list[Axis]:
        return [leaf for leaf in leaves if leaf.kind == "spatial" or leaf is self._spread]

    def _tiles(self, role: str, leaves: Sequence[Axis]) -> list[Load]:
        """For each result, the current element of a tile with an accumulator for each point of `leaves`."""
        nest = self._nest
        covered = [leaf for leaf in self._covered(leaves) if "Idx." not in nest.kind(leaf)]
        place = nest.inside(leaf for leaf in nest.leaves if leaf not in set(covered))
        extents = [nest.extents[leaf] for leaf in covered]
        offsets = [nest.variables[leaf] for leaf in covered]
        made = (
            nest.space.storage(f"{nest.op.name}.{role}", variable.dtype, extents, place, is_accumulator=True)
            for variable in self._combiner.left
        )
        return [storage.at(offsets) for storage in made]

    def _each_point(self, leaves: Sequence[Axis], body: Block, touched: Sequence[Load]) -> Block:
        """If `body` touches only local tiles it needs no guard, and the code stays the same at the edges."""
        is_local = bool(touched) and all(tile.buffer.scope == "local" for tile in touched)
        return self._nest.loops(self._covered(leaves), body, guarded=not is_local, whole=False)

    def _folded(self, totals: list[Load]) -> tuple[Block, list[Load]]:
        """Joins the accumulators of a spread loop, half onto half, and gives the tiles that hold the result."""
        if self._spread is None:
            return (), totals
        nest = self._nest
        lane, count = nest.variables[self._spread], int(nest.extents[self._spread])
        # Apart from the accumulators, which stay in registers only if they are used as whole vectors.
        shape = (convert(count),)
        buffers = [Buffer(f"{nest.op.name}.fold", total.dtype, shape, scope="local") for total in totals]

        def at(index: Expr) -> list[Load]:
            return [Load(buffer, index) for buffer in buffers]

        copying = For(lane, ZERO, shape[0], tuple(map(store, at(lane), totals)), "vectorized")
        block: Block = (*declarations(buffers), copying)
        for distance, pairs in halvings(count, 1):
            step = joined(self._combiner, at(lane), at(lane + distance))
            block += (For(lane, ZERO, convert(pairs), step, "vectorized" if pairs > 1 else "serial"),)
        return block, at(ZERO)


def add_compensated(total: Load, lost: Load, term: Expr) -> Block:
    """Kahan's addition, so that a sum's error is that of one block, however many there are."""
    corrected, after = Var("corrected", term.dtype), Var("after", term.dtype)
    error = select(abs(after) < math.inf, (after - total) - corrected, constant(0, term.dtype))
    return Let(corrected, term - lost), Let(after, total + corrected), store(lost, error), store(total, after)
