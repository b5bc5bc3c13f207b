"""The kernels that give each step of some columns the total of the steps up to it.

A block takes a tile of steps at a time. Each thread joins a few neighbouring steps, the block scans those totals, and
each thread goes through its steps again from the total before them. With few columns, the steps are cut into parts:
one kernel finds each part's total, and the next starts each part from those before it. Where blocks may wait for each
other, every tile is a part, and `lookback` does all that in one pass.
"""

import abc
from collections.abc import Callable, Sequence

import attrs

from schedules import te
from schedules.analysis import Monoid, ceil_div, estimate
from schedules.loops import FALSE, MOST_BLOCKS, TRUE, ZERO, Array, Builder, Const, Expr, cast, select
from targets import facts
from targets.gpu.blocks import (
    BANKS,
    ENOUGH_BLOCKS,
    Team,
    Total,
    bytes_of,
    index,
    scan_lanes,
    word_type,
)
from targets.gpu.lookback import Posts
from targets.gpu.tiling import power_above

_ITEMS = 8  # Steps for each thread, whose loads are in flight together.
_ABREAST = 16  # Columns that a block takes where they are neighbours in memory.
_SECTOR = 8  # Words.
_MOST_PARTS = 512
_LONGEST_FOR_A_WARP = 1024
_FEWEST_CUT = 3  # Tiles. Fewer are done before a second kernel could start.


class Prefixes(abc.ABC):
    """What to scan, and what to do with the totals. A method may add statements, and must read only `where` it may."""

    monoid: Monoid
    columns: Expr
    length: Expr
    is_along: bool
    """Whether a column's steps are neighbours in memory. If not, the columns are."""
    term_types: Sequence[str]
    kept_types: Sequence[str]

    def first(self, column: Expr, where: Expr) -> Sequence[Expr]:
        """The total before the first step."""
        return self.monoid.identity

    @abc.abstractmethod
    def term(self, column: Expr, step: Expr, where: Expr) -> Sequence[Expr]:
        """The leading parts of a step's own total, of `term_types`. Elsewhere they are the identity's."""

    @abc.abstractmethod
    def kept(self, before: Sequence[Expr], after: Sequence[Expr]) -> Sequence[Expr]:
        """What `finish` needs of the totals before and after a step, of `kept_types`."""

    @abc.abstractmethod
    def finish(self, column: Expr, step: Expr, kept: Sequence[Expr]) -> None:
        """Writes a step's results."""


def write_prefixes(b: Builder, team: Team, job: Prefixes, wanted: Expr = TRUE) -> None:
    """Adds the kernels, which are launched only for sizes at which they are `wanted`."""
    team = team.fitting(_ITEMS * (staged := bytes_of(_staged_types(job))))
    threads = team.threads
    if not job.is_along:
        abreast = min(_ABREAST, power_above(estimate(job.columns)), threads)
        _Tiles(b, team, job, threads // abreast, abreast).write(wanted)
    elif isinstance(job.length, Const):
        lanes = min(max(power_above(-(-int(job.length) // _ITEMS)), _SECTOR), threads)
        # Twice the steps halve what the block's scan costs each, if they waste no more than a little of a tile.
        is_long = int(job.length) % (2 * _ITEMS * threads) == 0 or int(job.length) >= 16 * _ITEMS * threads
        is_ample = estimate(job.columns) * int(job.length) >= 2 * _ITEMS * threads * ENOUGH_BLOCKS
        has_room = staged == 4 and team.fitting(2 * _ITEMS * staged) == team
        _Tiles(b, team, job, lanes, 1, _ITEMS * (2 if is_long and is_ample and has_room else 1)).write(wanted)
    elif threads > BANKS and (job.columns.variables or int(job.columns) > 1):
        is_short = job.length <= _LONGEST_FOR_A_WARP
        _Tiles(b, team, job, BANKS, 1).write(wanted & is_short, may_cut=False)
        _Tiles(b, team, job, threads, 1).write(wanted & ~is_short)
    else:
        _Tiles(b, team, job, threads, 1).write(wanted)


def _staged_types(job: Prefixes) -> list[str]:
    """What is kept of a step takes the place of its term, where the types allow."""
    types, spare = [word_type(dtype) for dtype in job.term_types], [word_type(own) for own in job.term_types]
    for dtype in map(word_type, job.kept_types):
        if dtype in spare:
            spare.remove(dtype)
        else:
            types.append(dtype)
    return types


def _picked(arrays: Sequence[Array], types: Sequence[str]) -> list[Array]:
    """A different one of `arrays` for each of `types`."""
    spare = list(arrays)
    return [spare.pop([array.dtype for array in spare].index(word_type(dtype))) for dtype in types]


@attrs.frozen
class _Seat:
    """A thread's place in the grid."""

    thread: Expr
    lane: Expr
    column: Expr
    part: Expr
    has_column: Expr


@attrs.frozen
class _Tiles:
    """So many `lanes` of threads share a column, and lie `stride` apart in their block."""

    b: Builder
    team: Team
    job: Prefixes
    lanes: int
    stride: int
    items: int = _ITEMS

    @property
    def span(self) -> int:
        """The steps in a tile."""
        return self.lanes * self.items

    def write(self, wanted: Expr, *, may_cut: bool = True) -> None:
        b, job, threads = self.b, self.job, self.team.threads
        groups, tiles = ceil_div(job.columns, threads // self.lanes), ceil_div(job.length, self.span)
        is_cut = (groups < ENOUGH_BLOCKS) & (tiles >= _FEWEST_CUT) & may_cut
        if self.lanes == threads and "block_order" in facts().features and is_cut is not FALSE:
            self._write_one_pass(tiles, is_cut, wanted)
            return
        # Each block reads the totals of the parts before it, and few lanes would take long over many.
        most = _MOST_PARTS if self.lanes >= ENOUGH_BLOCKS // 2 else ENOUGH_BLOCKS
        asked = te.minimum(_MOST_PARTS // te.maximum(groups, 1), most)
        asked = select(is_cut, asked, index(1))
        each = b.size("tiles", te.maximum(ceil_div(tiles, asked), 1), 1)
        parts = b.size("parts", te.maximum(ceil_div(tiles, each), 1), 1, most) if may_cut else index(1)
        count = select(wanted & (parts > 1), parts, ZERO)
        shape = (job.columns, count) if job.is_along else (count, job.columns)
        starts = [b.temporary("parts", x.dtype, shape) for x in job.monoid.identity if count is not ZERO]

        if starts:
            with b.grid("parts", groups * count, threads) as (block, thread):
                seat = self._seat(block, thread, parts)
                total = self._total_before(seat, each)
                with b.when(seat.has_column & (seat.lane == 0)):
                    for array, part in zip(starts, job.monoid.settled(total), strict=True):
                        array[self._slot(seat, seat.part)] = part
        with b.grid("tiles", select(wanted, groups * parts, ZERO), threads) as (block, thread):
            seat = self._seat(block, thread, parts)
            carry = self._start(seat, starts, parts)
            with b.loop("tile", te.minimum(each, tiles - seat.part * each)) as tile:
                self._tile(seat, (seat.part * each + tile) * self.span, carry)

    def _write_one_pass(self, tiles: Expr, is_cut: Expr, wanted: Expr) -> None:
        b, job = self.b, self.job
        parts = b.size("parts", select(is_cut, tiles, index(1)), 1, MOST_BLOCKS)
        each = b.size("tiles", select(is_cut, index(1), tiles))
        posts = Posts(b, self.team, job.monoid, job.columns, parts, wanted & is_cut)
        blocks = b.size("blocks", select(wanted, job.columns * parts, ZERO), 0, MOST_BLOCKS)
        with b.grid("tiles", blocks, self.lanes) as (block, thread):
            seat, carry = self._seat(block, thread, parts), Total(b, "carry", job.monoid)
            with b.when(seat.part == 0):
                carry.set(job.first(seat.column, TRUE))

            def look_back(whole: Sequence[Expr]) -> None:
                with b.when(parts > 1):
                    total = job.monoid.join(carry.parts, whole)
                    carry.append(posts.exchange(seat.column, seat.part, thread, total))

            with b.loop("tile", each) as tile:
                self._tile(seat, (seat.part + tile) * self.span, carry, look_back)

    def _seat(self, block: Expr, thread: Expr, parts: Expr) -> _Seat:
        own = thread // self.lanes if self.stride == 1 else thread % self.stride
        column = block // parts * (self.team.threads // self.lanes) + own
        lane = thread // self.stride % self.lanes
        return _Seat(thread, lane, column, block % parts, column < self.job.columns)

    def _slot(self, seat: _Seat, part: Expr) -> tuple[Expr, Expr]:
        return (seat.column, part) if self.job.is_along else (part, seat.column)

    def _scanned(self, seat: _Seat, own: Total) -> tuple[Sequence[Expr], Sequence[Expr]]:
        return scan_lanes(self.b, self.team, self.job.monoid, own.parts, seat.thread, self.lanes, self.stride)

    def _total_before(self, seat: _Seat, each: Expr) -> Sequence[Expr]:
        """That of the part before the seat's own. Before the first part is the job's first total."""
        b, job = self.b, self.job
        own = Total(b, "own", job.monoid)
        with b.when(seat.has_column & (seat.part == 0) & (seat.lane == 0)):
            own.set(job.first(seat.column, TRUE))
        with b.when(seat.has_column & (seat.part > 0)), b.loop("tile", each) as tile:
            terms = [b.local("terms", dtype, self.items) for dtype in job.term_types]
            with b.loop("item", self.items, "unrolled") as item:
                step = ((seat.part - 1) * each + tile) * self.span + item * self.lanes + seat.lane
                for array, part in zip(terms, job.term(seat.column, step, TRUE), strict=True):
                    array[item] = part
            with b.loop("item", self.items, "unrolled") as item:
                own.append(job.monoid.of(*(array[item] for array in terms)))
        return self._scanned(seat, own)[1]

    def _start(self, seat: _Seat, starts: Sequence[Array], parts: Expr) -> Total:
        b, job = self.b, self.job
        if not starts:
            return Total(b, "carry", job.monoid, job.first(seat.column, seat.has_column))
        own = Total(b, "own", job.monoid)
        with b.when(seat.has_column & (parts == 1) & (seat.lane == 0)):
            own.set(job.first(seat.column, TRUE))
        with b.when(seat.has_column & (parts > 1)), b.loop("round", seat.part // self.lanes + 1) as trip:
            earlier = trip * self.lanes + seat.lane
            with b.when(earlier <= seat.part):
                own.append([array[self._slot(seat, earlier)] for array in starts])
        return Total(b, "carry", job.monoid, self._scanned(seat, own)[1])

    def _tile(
        self,
        seat: _Seat,
        start: Expr,
        carry: Total,
        look_back: Callable[[Sequence[Expr]], None] | None = None,
    ) -> None:
        """`look_back` completes the carry, given the tile's own total.

        Unless a warp's columns fill sectors, it takes memory in stripes, and shared memory deals the steps out.
        """
        b, job, monoid, lanes, stride = self.b, self.job, self.job.monoid, self.lanes, self.stride
        is_staged = stride < _SECTOR
        size = self.team.threads * self.items
        room = size + size // max(BANKS // 2, stride * self.items) * stride
        arrays = [
            b.shared("steps", dtype, room) if is_staged else b.local("steps", dtype, self.items)
            for dtype in _staged_types(job)
        ]
        terms, kept = _picked(arrays, job.term_types), _picked(arrays, job.kept_types)

        def slot(array: Array, item: Expr, offset: Expr) -> Expr:
            if not is_staged:
                return item
            at = (seat.thread // (lanes * stride) * self.span + offset) * stride + seat.thread % stride
            return at + at // max(BANKS * 4 // bytes_of([array.dtype]), stride * self.items) * stride

        def own(item: Expr) -> Expr:
            return seat.lane * self.items + item

        def moved(item: Expr) -> Expr:
            return item * lanes + seat.lane if is_staged else own(item)

        def put(into: Sequence[Array], item: Expr, offset: Expr, values: Sequence[Expr]) -> None:
            for array, value in zip(into, values, strict=True):
                array[slot(array, item, offset)] = cast(value, array.dtype)

        def got(held: Sequence[Array], types: Sequence[str], item: Expr, offset: Expr) -> list[Expr]:
            return [cast(x[slot(x, item, offset)], dtype) for x, dtype in zip(held, types, strict=True)]

        with b.loop("item", self.items, "unrolled") as item:
            step = start + moved(item)
            put(terms, item, moved(item), job.term(seat.column, step, seat.has_column & (step < job.length)))
        if is_staged:
            b.barrier()
        total = Total(b, "total", monoid)
        with b.loop("item", self.items, "unrolled") as item:
            total.append(monoid.of(*got(terms, job.term_types, item, own(item))))
        before, whole = self._scanned(seat, total)
        if look_back is not None:
            look_back(whole)
        total.set(monoid.join(carry.parts, before))
        carry.append(whole)
        carry.set(monoid.settled(carry.parts))
        with b.loop("item", self.items, "unrolled") as item:
            last = [b.let("last", part) for part in total.parts]
            total.append(monoid.of(*got(terms, job.term_types, item, own(item))))
            put(kept, item, own(item), job.kept(last, total.parts))
        if is_staged:
            b.barrier()  # None is needed before the next tile, for which a thread writes what it alone now reads.
        with b.loop("item", self.items, "unrolled") as item:
            step = start + moved(item)
            with b.when(seat.has_column & (step < job.length)):
                job.finish(seat.column, step, got(kept, job.kept_types, item, moved(item)))
