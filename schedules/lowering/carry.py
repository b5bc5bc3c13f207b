"""Builds the loops of a scan whose columns are apart, with its states carried from step to step in local tiles.

A tile covers the loops inside that of the time, so registers hold it when those are short. A tensor of which only
the last steps are wanted is stored once, at the end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from schedules.ir import dtypes
from schedules.ir.cost import estimate
from schedules.ir.expr import ONE, ZERO, Expr, Read, Var, reads_in, substitute, variables_in
from schedules.ir.loops import Block, Buffer, For, If, Let, Load
from schedules.ir.operations import call, cast, constant, select
from schedules.ir.promotion import convert
from schedules.lowering.bounds import loop_axes
from schedules.lowering.storage import declarations, store
from schedules.schedule.expansion import written_out
from schedules.schedule.time_loops import along, lag_of
from schedules.te.tensor import Tensor, WriteOp

if TYPE_CHECKING:
    from schedules.lowering.nest import Nest

_DEEPEST = 4  # A longer history stays in memory, since a step shifts all of it.
_STEPS_A_TEST = 8


class _History:
    """The recent steps of one tensor. `tiles` has them, the latest first."""

    def __init__(self, carry: Carry, tensor: Tensor, place: tuple[Expr, ...], reads: Sequence[Read]) -> None:
        self.tensor, self.place, self._time = tensor, place, carry.time
        self.lags = {read: lag_of(read, place, carry.time) or 0 for read in reads if read.tensor is tensor}
        ring = carry.nest.space.elements.rings.get(tensor)
        wanted = max([0, *self.lags.values(), *([ring.last] if ring else [])])
        depth = wanted if wanted <= _DEEPEST else 0
        self.tiles = [carry.tile(f"{tensor.name}.carried", tensor.dtype) for _ in range(depth)]
        self.last = ring.last if ring and depth == wanted else None
        """How many steps are stored at the end; None if each is stored as it is made."""

    def at(self, step: Expr) -> Read:
        return Read(self.tensor, tuple(substitute(index, {self._time: step}) for index in self.place))

    def before_start(self, lag: int) -> Expr:
        """The step so long before the first that is computed, or zero if there is none."""
        read = self.at(self._time.start - lag)
        exists = read.operands[along(self.place, self._time)] >= 0
        return select(exists, read, constant(0, read.dtype))


class Carry:
    def __init__(self, nest: Nest) -> None:
        assert isinstance(nest.op, WriteOp) and nest.time is not None
        self.nest, self.time, elements = nest, nest.time, nest.space.elements
        at = next(at for at, leaf in enumerate(nest.leaves) if leaf is nest.time)
        self._outer, self._inner = nest.leaves[:at], nest.leaves[at + 1 :]
        body = written_out(elements.mark(nest.stage, nest.op.body), elements.inlined)
        written = zip(nest.op.destinations, nest.op.places, strict=True)
        self._histories = [_History(self, tensor, place, reads_in(*body)) for tensor, place in written]
        held: dict[Expr, Expr] = {}
        for own in self._histories:
            held |= {read: own.tiles[lag - 1] for read, lag in own.lags.items() if 0 < lag <= len(own.tiles)}
        self._body: list[Expr] = []
        for own, value in zip(self._histories, body, strict=True):
            self._body.append(value := substitute(value, held))
            # A later tensor may read this one in the same step. A half is then rounded, as by a store.
            held |= {read: value.astype(own.tensor.dtype) for read, lag in own.lags.items() if not lag}

    def tile(self, name: str, dtype: str) -> Load:
        """The current element of a new tile."""
        nest, inner = self.nest, self._inner
        extents, place = [nest.extents[leaf] for leaf in inner], nest.inside(self._outer)
        return nest.space.storage(name, str(dtype), extents, place).at(
            [nest.variables[leaf] for leaf in inner]
        )

    def body(self) -> Block:
        nest, time, stop = self.nest, self.time, self.time.start + self.time.extent
        tiles: list[Load] = []
        loads: Block = ()
        stores: Block = ()
        for history in self._histories:
            tiles += history.tiles
            for lag, tile in enumerate(history.tiles, 1):
                loads += (store(tile, self._lower(history.before_start(lag))),)
                stores += self._store(history.at(stop - lag), tile) if lag <= (history.last or 0) else ()
        is_autonomous = all(history.last is not None for history in self._histories)
        if (
            is_autonomous
            and time not in variables_in(*self._body)
            and estimate(time.extent) >= 4 * _STEPS_A_TEST
        ):
            steps = self._until_settled(tiles)
        else:
            steps = nest.loops([time, *self._inner], self._step())
        whole = (
            *declarations(tile.buffer for tile in tiles),
            *self._each(loads),
            *steps,
            *self._each(stores),
        )
        return nest.loops(self._outer, (If(nest.bound(time.extent) > 0, whole),))

    def _step(self) -> Block:
        block, values = self.nest.lower(self._body, loop_axes(self.nest.op), check=False)
        names = [Var(f"{own.tensor.name}.next", str(own.tensor.dtype)) for own in self._histories]
        block += tuple(map(Let, names, values))
        for own, name in zip(self._histories, names, strict=True):
            block += tuple(map(store, own.tiles, [name, *own.tiles]))[::-1]
            block += self._store(own.at(self.time), name) if own.last is None else ()
        return block

    def _until_settled(self, tiles: Sequence[Load]) -> Block:
        """Takes the steps in equal runs, and skips the rest once a run leaves the tiles as it found them.

        No step depends on the time, so each later run would do the same. The odd steps come first.
        """
        nest, count = self.nest, self.nest.bound(self.time.extent)
        saved = [self.tile(f"{tile.buffer.name}.saved", tile.dtype) for tile in tiles]
        run, moving = Var("run"), Load(Buffer("moving", "int32", (ONE,), scope="local"), ZERO)
        moved = convert(False)
        for old, new in zip(saved, tiles, strict=True):
            moved |= _bits(old) != _bits(new)
        length = select(run == 0, count % _STEPS_A_TEST, convert(_STEPS_A_TEST))
        body = (
            *declarations(tile.buffer for tile in saved),
            *self._each(tuple(map(store, saved, tiles))),
            For(Var(self.time.name), ZERO, length, nest.loops(self._inner, self._step())),
            store(moving, run == 0),
            *self._each((If(moved, (store(moving, ONE),)),)),
        )
        runs = For(run, ZERO, count // _STEPS_A_TEST + 1, (If(moving != 0, body),))
        return *declarations([moving.buffer]), store(moving, ONE), runs

    def _each(self, body: Block) -> Block:
        return self.nest.loops(self._inner, body, whole=False) if body else ()

    def _lower(self, value: Expr) -> Expr:
        return self.nest.lower([value], loop_axes(self.nest.op), check=False)[1][0]

    def _store(self, element: Read, value: Expr) -> Block:
        place = self.nest.space.elements.element(element.tensor, [*map(self._lower, element.operands)])
        return self.nest.by_first_thread((store(place, value),))


def _bits(value: Expr) -> Expr:
    """What tells apart two zeros, and takes a NaN for itself."""
    if not dtypes.is_float(value.dtype):
        return cast(value, "uint8") if value.dtype == "bool" else value
    return call("reinterpret", f"uint{dtypes.bits(value.dtype)}", value)
