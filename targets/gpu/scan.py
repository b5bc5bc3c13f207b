"""How a GPU arranges a scan: blocks share the steps of a running total, and otherwise a thread takes a column."""

from collections.abc import Sequence

from schedules import analysis, te
from schedules.analysis import Accumulator, ceil_div, estimate, monoid_of, point_at, total_extent
from schedules.loops import FALSE, ONE, TRUE, ZERO, Const, Expr, StageBuilder, cast, select, substitute
from targets.gpu.blocks import (
    BANKS,
    ENOUGH_BLOCKS,
    LONGEST_IN_ORDER,
    Team,
    Total,
    bytes_of,
    current_team,
    word_type,
)
from targets.gpu.prefixes import Prefixes, write_prefixes

_MOST_FOR_THREADS = 512  # Steps in all columns together.
_FEWEST_STAGED = 1 << 14  # Likewise. Fewer stay in the cache, however they are read.


def arrange(s: te.Schedule, out: te.Tensor) -> None:
    scan = analysis.match_scan(s, s[out])
    assert scan is not None
    if (stage := scan.fuse()) is None or (team := current_team()) is None:
        return
    total, time = analysis.match_accumulator(s, stage, may_round=True), scan.time
    size = total_extent([*stage.op.axis, time])
    if total is None or not total.is_alone or (isinstance(size, Const) and size.value <= _MOST_FOR_THREADS):
        return
    order = analysis.access_pattern(s, stage).in_memory_order([*stage.op.axis, time])
    has_rows = order[-1] is time and analysis.trip_count(stage.op.axis) >= BANKS
    is_staged = has_rows and estimate(size) >= _FEWEST_STAGED and time in total.term.variables
    in_order: Expr = TRUE
    if analysis.may_exceed(time.extent, LONGEST_IN_ORDER) and total.monoid() is not None:
        may_be_short = analysis.may_exceed(-time.extent, -LONGEST_IN_ORDER - 1)
        in_order = time.extent <= LONGEST_IN_ORDER if may_be_short else FALSE
    elif not is_staged:
        return
    starts = total.starts()

    def write(b: StageBuilder) -> None:
        job = _RunningTotal(b, total, order, starts[0] if starts else None)
        if in_order is not FALSE:
            (job.write_rows if is_staged else job.write_columns)(
                team, in_order & (job.length > job.first_step)
            )
        if in_order is not TRUE:
            write_prefixes(b, team, job, ~in_order)

    stage.write_kernels(write)
    for start in starts:  # Those kernels write the initial step too.
        start.write_kernels(lambda b: None)


class _RunningTotal(Prefixes):
    """Its steps count from the initial one, which has no term, so that tiles start where sectors do."""

    def __init__(
        self, b: StageBuilder, total: Accumulator, order: Sequence[te.Axis], start: te.Stage | None
    ) -> None:
        self._b, self._total, self._time, self._lags = b, total, total.stage.op.time, total.lags()
        self._axes, dtype = [axis for axis in order if axis is not self._time], total.term.dtype
        self.monoid, self.is_along = monoid_of(total.operation, dtype), order[-1] is self._time
        self.columns, self.length = total_extent(self._axes), self._time.extent + 1
        self.term_types, self.kept_types = [dtype], [dtype] * len(self._lags)
        self._start = start
        self.first_step = 1 if start is None else 0
        """The first that it writes."""

    def first(self, column: Expr, where: Expr) -> Sequence[Expr]:
        if (start := self._start) is None:
            return self.monoid.of(*self._at(self._total.state(1)[:1], column, ONE, where))
        point = self._point(column, ZERO)
        place = [substitute(index, point) for index in self._total.stage.op.indices]
        at = dict(zip(start.op.axis, place, strict=True))
        return self.monoid.of(*self._b.evaluate(start, start.op.body[:1], at, where=where))

    def term(self, column: Expr, step: Expr, where: Expr) -> Sequence[Expr]:
        (term,) = self._at([self._total.term], column, step, where := where & (step > 0))
        return [select(where, term, self.monoid.identity[0])]

    def kept(self, before: Sequence[Expr], after: Sequence[Expr]) -> Sequence[Expr]:
        return [self.monoid.settled(before if lag else after)[0] for lag in self._lags]

    def finish(self, column: Expr, step: Expr, kept: Sequence[Expr]) -> None:
        with self._b.when(step >= self.first_step):
            self._b.store(self._at(self._total.results(kept), column, step), self._point(column, step))

    def write_columns(self, team: Team, wanted: Expr) -> None:
        """Adds the kernel in which each thread takes a column, and rounds each step as the definition does."""
        b, threads = self._b, team.threads
        blocks = select(wanted, ceil_div(self.columns, threads), ZERO)
        with b.grid("columns", blocks, threads) as (block, thread):
            column = block * threads + thread
            with b.when(column < self.columns):
                held = self._started(column, TRUE)
                with b.loop("step", self.length) as step:
                    self.finish(column, step, self._advanced(held, step, *self.term(column, step, TRUE)))

    def write_rows(self, team: Team, wanted: Expr) -> None:
        """The same where a column runs along memory. Its steps come and go through shared memory, in whole sectors."""
        b, dtype = self._b, self._total.term.dtype
        most = team.fitting((BANKS + 1) * bytes_of(self.kept_types)).threads
        threads = min(most, BANKS * (2 if estimate(self.columns) >= 2 * BANKS * ENOUGH_BLOCKS else 1))
        width = b.size("width", te.maximum(te.minimum(self.length, BANKS), 1), 1, BANKS)
        pitch = width // 2 * 2 + 1  # It is odd, so rows start in different banks.
        is_fixed = isinstance(width, Const)
        with b.grid("rows", select(wanted, ceil_div(self.columns, threads), ZERO), threads) as (
            block,
            thread,
        ):
            room = threads * (int(pitch) if is_fixed else BANKS + 1)
            tiles = [b.shared("steps", word_type(dtype), room) for _ in self._lags]
            held = self._started(own := block * threads + thread, own < self.columns)

            def striped(tile: Expr, item: Expr) -> tuple[Expr, Expr, Expr, Expr]:
                """A slot, with its column, its step, and whether there is such."""
                row, offset = (item * threads + thread) // width, (item * threads + thread) % width
                column, step = block * threads + row, tile * width + offset
                return row * pitch + offset, column, step, (column < self.columns) & (step < self.length)

            with b.loop("tile", ceil_div(self.length, width)) as tile:
                with b.loop("item", width, "unrolled" if is_fixed else "serial") as item:
                    slot, column, step, is_inside = striped(tile, item)
                    tiles[0][slot] = self.term(column, step, is_inside)[0]
                b.barrier()
                with b.loop("step", width) as step:
                    kept = self._advanced(
                        held, tile * width + step, cast(tiles[0][thread * pitch + step], dtype)
                    )
                    for array, value in zip(tiles, kept, strict=True):
                        array[thread * pitch + step] = value
                b.barrier()
                with b.loop("item", width) as item:
                    slot, column, step, is_inside = striped(tile, item)
                    with b.when(is_inside):
                        self.finish(column, step, [cast(array[slot], dtype) for array in tiles])

    def _started(self, column: Expr, where: Expr) -> Total:
        """The total and its remainder, if the definition has one."""
        first = self.first(column, where)[0]
        parts = [first, te.const(0, first.dtype)][: len(self._total.tensors)]
        return Total(self._b, "total", self.monoid, parts)

    def _advanced(self, held: Total, step: Expr, term: Expr) -> list[Expr]:
        """Takes a step as it is written, and gives what `finish` needs."""
        b, total = self._b, self._total
        last = [b.let("last", part) for part in held.parts]
        known = {total.term: b.let("term", term), **dict(zip(total.state(1), last, strict=True))}
        with b.when(step > 0):
            held.set([substitute(value, known) for value in total.stage.op.body[: len(last)]])
        return [held.parts[0], last[0]][: len(self._lags)]

    def _point(self, column: Expr, step: Expr) -> dict[Expr, Expr]:
        return {**point_at(self._axes, column), self._time: step}

    def _at(self, values: Sequence[Expr], column: Expr, step: Expr, where: Expr = TRUE) -> list[Expr]:
        return self._b.evaluate(self._total.stage, values, self._point(column, step), where=where)
