"""Takes a strip of rows through two contractions at once, so that what lies between them stays in the cache."""

import itertools
import math
from collections.abc import Sequence

import attrs

from genericfunc import GenericFunc
from schedules import analysis
from schedules.analysis import Contraction, Epilogue, LiveKeys, Strips, low_estimate, trip_count
from schedules.loops import ONE, substitute
from schedules.te import Axis, Schedule, Stage
from targets import facts
from targets.cpu.few_queries import write_for_few_queries
from targets.cpu.panels import Arrangement
from targets.cpu.reduce import costly_stages
from targets.cpu.tiling import Tiling, tilings
from targets.cpu.widths import second_cache

_MOST_TILES_A_STRIP = 4
_TASKS_A_CORE = 4
_CHEAP = 16  # Additions, which cost less than fetching a stored element does.


def arrange_strips(product: Contraction, strips: Strips) -> Epilogue | None:
    """None if it has arranged both. Otherwise the first one's epilogue, which can be found only once."""
    s = product.schedule
    rows, columns = sorted(strips.last.sides, key=lambda side: strips.last_rows not in set(side))
    strips.last.absorb_inputs(rows, columns)
    _choose_stored(s, strips)
    scores, last = product.epilogue(), analysis.match_contraction(s, strips.last.stage)
    if last is None or not analysis.is_unscheduled(scores.stage):
        return scores
    product = product.absorb_inputs(*product.sides).absorb_inputs(*product.sides[::-1])
    # A row's total divides each result, and not each weight.
    last = last.without_invariants().absorb_inputs(columns, rows)
    result = last.epilogue()
    pairs = [
        (a, b)
        for a in _down(product, scores, strips.first_rows)
        for b in _down(last, result, strips.last_rows)
        if b.height % a.height == 0
    ]
    if not pairs or not (strips.end in (result.stage, last.stage) or strips.end.is_inlined):
        if analysis.is_heavy(product.stage):
            reason = (
                f"{result.stage.op.name!r} is laid out along the rows, or takes each result more than once"
            )
            advice = "Put the second product's columns last, and use each of its results in one place."
            product.stage.refuse("streaming", reason, advice)
        return scores
    early, late = min(pairs, key=lambda pair: pair[0].cycles + pair[1].cycles)
    # Where the keys are the queries, a few of those are no work worth a second kernel.
    has_past = last.reduction.axes[0].extent is not strips.last_rows.extent
    query = analysis.match_single_query(product, last, result, strips.last_rows) if has_past else None
    last = _with_stored_weights(last, result, rows, columns)
    _arrange(s, strips, _Half(product, scores, early), _Half(last, result, late))
    if query is not None:
        write_for_few_queries(result.stage, query)
    return None


def _arrange(s: Schedule, strips: Strips, before: "_Half", behind: "_Half") -> None:
    """The second product's epilogue holds the loops, and everything before it is attached there."""
    tiles, consumer = _tiles_a_strip(before, behind), behind.epilogue.stage
    live = analysis.live_keys(before.product, strips, behind.product, tiles * behind.tiling.height)
    old = set(s.stages)
    before.place()
    row_operands = [stage for stage in s.stages if stage not in {*old, *before.panels, before.tile}]
    batch, strip = behind.place(tiles)
    task, strip = _share(consumer, batch, strip)
    for half in (before, behind):  # Constants are packed once, when they are compiled.
        half.arrange_panels(None if half.tiling.is_prepared else (consumer, task))
    for stage in _arrange_between(s, before.product.stage, behind.product.stage, row_operands):
        if not stage.is_inlined and stage.attachment is None:
            stage.marks = {axis: mark for axis, mark in stage.marks.items() if mark != "parallel"}
            stage.compute_at(consumer, strip)
    if live is not None:
        _skip_masked_keys(s, live, before, behind)


def _choose_stored(s: Schedule, strips: Strips) -> None:
    """A strip keeps its scores, and what is costly to compute twice, with the keys along the vectors."""
    costly = [stage for stage in costly_stages(s, inlined=True) if stage in strips.row_axes]
    for stage in (strips.scores, *costly):
        stage.compute_root()
    # A mask or a bias that is made from positions would be as large as the scores.
    for stage in filter(_is_cheap_table, reversed(s.stages)):
        readers = {reader for reader, _ in analysis.readers_of(s)[stage]}
        if readers == {strips.scores}:
            stage.compute_inline()
    for stage, rows in strips.row_axes.items():
        long = [axis for axis in stage.op.axis if axis.extent is not ONE]
        if not stage.is_inlined and long[-1] in rows and not rows >= set(long):
            s.reorder_storage(stage, sorted(stage.op.axis, key=lambda axis: axis not in rows))


def _is_cheap_table(stage: Stage) -> bool:
    if not analysis.is_unscheduled(stage) or stage.inlining_obstacle() is not None:
        return False
    return (
        analysis.cost(stage.op.body) <= _CHEAP and sum(axis.extent is not ONE for axis in stage.op.axis) > 1
    )


def _with_stored_weights(
    last: Contraction, result: Epilogue, rows: Sequence[Axis], columns: Sequence[Axis]
) -> Contraction:
    """With a stage for each operand that a tile cannot read in place, so that it skips masked keys too."""
    gemm = analysis.Gemm(last, result)
    stored = {operand: gemm.materialize(operand) for operand in last.operands(rows, columns)}
    return attrs.evolve(last, sources=tuple(substitute(source, stored) for source in last.sources))


def _down(product: Contraction, epilogue: Epilogue, rows: Axis) -> list[Tiling]:
    """The tilings whose rows are that axis alone."""
    return [
        attrs.evolve(tiling, rows=(rows,))
        for tiling in tilings(product, epilogue, facts())
        if rows in set(tiling.rows) and not tiling.is_transposed and tiling.height <= trip_count([rows])
    ]


class _Half(Arrangement):
    """One of the two contractions. Its panels go by in the outer loop, so that a strip's tiles share each."""

    skips_masked_terms = False
    panels: list[Stage]
    tile: Stage

    def place(self, tiles: int | None = None) -> tuple[list[Axis], Axis]:
        """Gives the loops of the batch, and that of the strips if each is to have so many `tiles`."""
        self.panels, self.tile = self._rewrite()
        consumer, (batch, row, column) = self.epilogue.stage, self.gemm.fuse_epilogue()
        steps, row = consumer.split(row, self.tiling.height, exact=True)
        strip, steps = (steps, steps) if tiles is None else consumer.split(steps, tiles, exact=True)
        panel, column = consumer.split(column, self.tiling.width, exact=True)
        consumer.reorder(panel, steps, row, column)
        consumer.vectorize(column)
        self.tile.compute_at(consumer, steps)
        self._arrange_tile(self.tile, None)
        return batch, strip

    def arrange_panels(self, place: tuple[Stage, Axis] | None) -> None:
        for stage in self.panels:
            self._arrange_panel(stage, is_whole=place is None)
            if place is not None:
                stage.compute_at(*place)


def _tiles_a_strip(before: _Half, behind: _Half) -> int:
    """One if the panels stay in the cache. Otherwise several, which share each fetch."""
    elements = sum(low_estimate(half.gemm.k) * low_estimate(half.gemm.n) for half in (before, behind))
    if 4 * elements <= second_cache(facts()) // 2:
        return 1
    return min(_MOST_TILES_A_STRIP, -(-trip_count(behind.gemm.rows) // behind.tiling.height))


def _share(consumer: Stage, batch: list[Axis], strips: Axis) -> tuple[Axis, Axis]:
    """Gives the loop in which panels are packed, and that of the strips. Few tasks, as each has its own buffers."""
    heads = trip_count([axis for axis in batch if not axis.extent.variables])
    if (parts := -(-3 * facts().cores // heads)) > 1:
        strips, part = consumer.split(strips, parts)  # In turn, since a mask may leave later rows more work.
        consumer.reorder(part, strips)
        batch = [*batch, part]
    tasks, task = consumer.split(consumer.fuse(*batch), nparts=_TASKS_A_CORE * facts().cores)
    consumer.parallel(tasks)
    return task, strips


def _arrange_between(s: Schedule, first: Stage, last: Stage, operands: list[Stage]) -> list[Stage]:
    """Hands the stages of a strip to the other hooks. Gives them, with any that those have added."""

    def between() -> list[Stage]:
        after = {last, *analysis.dependents_of(s, last)}
        return [
            *operands,
            first,
            *itertools.filterfalse(after.__contains__, analysis.dependents_of(s, first)),
        ]

    for stage in reversed(between()):
        if analysis.is_unscheduled(stage):
            kind = "reduce" if analysis.match_chain(s, stage).reductions else "injective"
            GenericFunc.get(f"schedule_{kind}_from_existing")(s, stage.op.output(0))
    return between()


def _skip_masked_keys(s: Schedule, live: LiveKeys, before: _Half, behind: _Half) -> None:
    last = behind.product.stage
    rest = [stage for stage in live.axes if not stage.is_inlined and stage is not last]
    reductions = (stage for stage in rest if stage.op.reduce_axis)
    if any(set(stage.op.reduce_axis) != {live.span(stage, 1)[0]} for stage in reductions):
        return  # A hook has cut one into parts.
    # A reduction takes whole sets of accumulators, so all stages agree on a range that is made of those.
    spreads = (axis for stage in rest for axis, mark in stage.marks.items() if mark == "spread")
    multiple = math.lcm(before.tiling.lanes, *(trip_count([axis]) for axis in spreads))
    for stage in rest:
        s.narrow(stage, *live.span(stage, multiple))
    behind.gemm.narrow(behind.tile, *live.span(last, multiple))
