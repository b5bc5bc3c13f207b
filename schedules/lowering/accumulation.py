"""Builds the loops of a reduction.

It accumulates in a local tile that covers the spatial loops inside its first reduction loop, so registers hold
it when those are unrolled and vectorized, and the output is written once. A second, inner tile takes one block
of terms at a time: to keep a long sum exact, or because the first is too large for registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from schedules.ir import dtypes
from schedules.ir.expr import ZERO, Axis, Const, Expr, Var
from schedules.ir.loops import Allocate, Block, Buffer, For, If, JoinThreads, Let, Load, Store
from schedules.ir.operations import cast, constant, select
from schedules.ir.promotion import convert
from schedules.lowering.bounds import loop_axes
from schedules.lowering.storage import Allocation
from schedules.schedule.stage import SUM_BLOCK

if TYPE_CHECKING:
    from schedules.ir.expr import Combiner
    from schedules.lowering.nest import Nest

_PLAIN_BLOCKS = 4  # A sum no longer than so many blocks is taken in one.


@attrs.frozen
class _Tile:
    """One accumulator for each point of some loops."""

    storage: Allocation
    index: Expr

    @property
    def value(self) -> Expr:
        return Load(self.storage.buffer, self.index)

    def set(self, value: Expr) -> Store:
        return Store(self.storage.buffer, self.index, cast(value, self.storage.buffer.dtype))


def joined(combiner: Combiner, places: Sequence[tuple[Buffer, Expr]], values: Sequence[Expr]) -> Block:
    """Joins `values` to what is at these places."""
    wide = [cast(value, buffer.dtype) for value, (buffer, _) in zip(values, places, strict=True)]
    results = combiner.join([Load(*place) for place in places], wide)
    named = [Let(Var("joined", result.dtype), result) for result in results] if len(results) > 1 else []
    results = [let.variable for let in named] or results
    return (*named, *(Store(*place, result) for place, result in zip(places, results, strict=True)))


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
    return leaf.kind == "reduce" and leaf is not nest.time and nest.kind(leaf) in ("serial", "unrolled")


def _length(nest: Nest, leaves: Sequence[Axis]) -> float:
    extents = [nest.extents[leaf] for leaf in leaves if _is_sequential(nest, leaf)]
    if any(extent is ZERO for extent in extents):
        return 0
    return math.prod(extent.value if isinstance(extent, Const) else math.inf for extent in extents)


def _split_long_sum(nest: Nest) -> Axis | None:
    reduction, block = nest.op.reduction, nest.stage.sum_block
    assert reduction is not None
    if block is None or not (reduction.combiner.is_sum and dtypes.is_float(reduction.dtype)):
        return None
    if _length(nest, nest.leaves) <= _PLAIN_BLOCKS * block:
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


class Accumulation:
    def __init__(self, nest: Nest, cut: Axis | None) -> None:
        assert nest.op.reduction is not None
        self._nest, self._reduction, self._combiner = nest, nest.op.reduction, nest.op.reduction.combiner
        leaves = nest.leaves
        reducing = (at for at, leaf in enumerate(leaves) if leaf.kind == "reduce" and leaf is not nest.time)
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
        starting: Block = (*(() if is_parted else checks), *map(_Tile.set, totals, start))
        if self._cut is None:
            middle = self._accumulate(totals, inner)
        else:
            around, within = inner[: self._cut], inner[self._cut :]
            parts = self._tiles("part", within)
            is_long = (
                combiner.is_sum
                and dtypes.is_float(self._reduction.dtype)
                and _length(nest, around) > SUM_BLOCK
            )
            if is_long and nest.stage.sum_block == SUM_BLOCK:
                tiles += self._tiles("lost", inner)
                starting += (tiles[-1].set(ZERO),)
                joining = _add_compensated(totals[0], tiles[-1], parts[0].value)
            else:
                joining = joined(combiner, _places(totals), [part.value for part in parts])
            block = (
                *_declarations(parts),
                *self._each_point(within, tuple(map(_Tile.set, parts, combiner.identities)), parts),
                *self._accumulate(parts, within),
                *self._each_point(within, joining, totals),
            )
            middle = nest.loops(around, block)

        finish, results = self._folded(totals)
        if self._tags:
            finish += (JoinThreads(tuple(_places(results)), combiner, self._tags),)
        values = [result.value for result in results]
        pairs = zip(initial, combiner.identities, strict=True)
        if is_parted and any(cast(a, b.dtype) is not b for a, b in pairs):
            values = combiner.join([cast(a, b.dtype) for a, b in zip(initial, values, strict=True)], values)
            finish += checks
        finish += nest.stores(values, [nest.bound(index) for index in nest.op.indices])
        is_free = not any(value.reads for value in start)
        whole = (
            *_declarations(tiles),
            *self._each_point(inner, starting, tiles if is_free else ()),
            *middle,
            *nest.loops([leaf for leaf in inner if leaf.kind == "spatial"], finish, whole=False),
        )
        return nest.loops(self._outer, whole)

    def _accumulate(self, tiles: Sequence[_Tile], leaves: Sequence[Axis]) -> Block:
        nest = self._nest
        every_axis = [*loop_axes(nest.op), *nest.op.reduce_axis]
        where_checks, (where,) = nest.lower([self._reduction.where], every_axis)
        checks, sources = nest.lower(self._reduction.sources, every_axis)
        update = (*checks, *joined(self._combiner, _places(tiles), sources))
        return nest.loops(leaves, (*where_checks, If(where, update)))

    def _covered(self, leaves: Sequence[Axis]) -> list[Axis]:
        return [leaf for leaf in leaves if leaf.kind == "spatial" or leaf is self._spread]

    def _tiles(self, role: str, leaves: Sequence[Axis]) -> list[_Tile]:
        nest = self._nest
        covered = [leaf for leaf in self._covered(leaves) if "Idx." not in nest.kind(leaf)]
        place = nest.place
        for leaf in (leaf for leaf in nest.leaves if leaf not in set(covered)):
            place = place.inside(nest.loop(leaf))
        extents = [nest.extents[leaf] for leaf in covered]
        offsets = [nest.variables[leaf] for leaf in covered]
        made = (
            nest.space.storage(f"{nest.op.name}.{role}", variable.dtype, extents, place, is_accumulator=True)
            for variable in self._combiner.left
        )
        return [_Tile(storage, storage.index(offsets)) for storage in made]

    def _each_point(self, leaves: Sequence[Axis], body: Block, touched: Sequence[_Tile]) -> Block:
        """If `body` touches only local tiles it needs no guard, and the code stays the same at the edges."""
        is_local = bool(touched) and all(tile.storage.buffer.scope == "local" for tile in touched)
        return self._nest.loops(self._covered(leaves), body, guarded=not is_local, whole=False)

    def _folded(self, totals: list[_Tile]) -> tuple[Block, list[_Tile]]:
        """Joins the accumulators of a spread loop, half onto half, and gives the tiles that hold the result."""
        if self._spread is None:
            return (), totals
        nest = self._nest
        lane, count = nest.variables[self._spread], int(nest.extents[self._spread])
        # Apart from the accumulators, which stay in registers only if they are used as whole vectors.
        buffers = [
            Buffer(f"{nest.op.name}.fold", variable.dtype, (convert(count),), scope="local")
            for variable in self._combiner.left
        ]
        copies = tuple(
            Store(buffer, lane, total.value) for buffer, total in zip(buffers, totals, strict=True)
        )
        block: Block = (*map(Allocate, buffers), For(lane, ZERO, convert(count), copies, "vectorized"))
        while count > 1:
            half = 1 << (count - 1).bit_length() - 1
            step = joined(
                self._combiner,
                [(buffer, lane) for buffer in buffers],
                [Load(buffer, lane + half) for buffer in buffers],
            )
            block += (
                For(lane, ZERO, convert(count - half), step, "vectorized" if count - half > 1 else "serial"),
            )
            count = half
        return block, [_Tile(Allocation(buffer), ZERO) for buffer in buffers]


def _places(tiles: Sequence[_Tile]) -> list[tuple[Buffer, Expr]]:
    return [(tile.storage.buffer, tile.index) for tile in tiles]


def _declarations(tiles: Sequence[_Tile]) -> list[Allocate]:
    return [declaration for tile in tiles for declaration in tile.storage.declarations]


def _add_compensated(total: _Tile, lost: _Tile, term: Expr) -> Block:
    """Kahan's addition, so that a sum's error is that of one block, however many there are."""
    dtype = term.dtype
    corrected, after = Var("corrected", dtype), Var("after", dtype)
    error = select(abs(after) < math.inf, (after - total.value) - corrected, constant(0, dtype))
    return (
        Let(corrected, term - lost.value),
        Let(after, total.value + corrected),
        lost.set(error),
        total.set(after),
    )
