"""How the CPU arranges a reduction with a result in each lane: down columns, or over a sliding window."""

import math

from schedules import analysis, knob
from schedules.analysis import ReductionChain, trip_count
from schedules.loops import ONE, Const, substitute, walk
from schedules.te import Axis, Schedule, Stage
from targets import facts
from targets.cpu.injective import share_among_threads
from targets.cpu.widths import lanes_for

ENOUGH_ROWS = 32
LONGEST_KEPT_ROW = 1 << 14
WORTH_KEEPING = 15  # An element that costs more is kept for the row's next pass, not computed again.
WINDOW = 64  # A reduction of no more terms keeps its accumulators in registers.
TILE_LINES, _MOST_UNROLLED_TAPS = 4, 7
WIDEST_COLUMNS = 1024
PAIR_BLOCK = 256  # A sum over pairs is as exact as a matrix product of its depth.
# Cycles to join a result's lanes, to add a vector to the last, and to pick lanes from each vector that they span.
_FOLD_CYCLES, _ADD_CYCLES, _PICK_CYCLES = 10, 5, 2.5
_SHORT_STRIDE = 4  # With a longer one, a row of unknown length may have too few results to fill a vector.


def prefers_columns(s: Schedule, chain: ReductionChain) -> bool:
    """Whether a reduction along memory is still quicker with a result in each lane than with its terms in the lanes."""
    leader, *others = chain.reductions
    if others or chain.within_row(chain.consumer) or not (axes := analysis.long_axes(leader)):
        return False
    if len(leader.op.body) > 1:  # Joining the lanes of tuples takes longer than gathering a short row.
        return trip_count(leader.op.reduce_axis) <= lanes_of(leader) <= trip_count(axes[-1:])
    taps = analysis.sliding_taps(s, leader, axis := axes[-1])
    stride = analysis.distance_along(analysis.access_pattern(s, leader), axis)
    if not taps or any(tap.extent.variables for tap in leader.op.reduce_axis):
        return False
    lanes, count, along = lanes_of(leader), trip_count([axis]), trip_count(taps)
    if stride > (_SHORT_STRIDE if axis.extent.variables else lanes):
        return False
    across = trip_count(leader.op.reduce_axis) / along
    picking = along * _PICK_CYCLES * stride / lanes * (count + -count % lanes) / count
    sliding = across * stride / lanes + picking if analysis.is_separable(leader, axis) else across * picking
    return sliding < across * -(-along // lanes) * _ADD_CYCLES + _FOLD_CYCLES


def arrange_columns(s: Schedule, chain: ReductionChain) -> None:
    consumer = chain.consumer
    if not chain.rows:
        start = consumer.fuse()
        for member in chain.members:
            member.compute_at(consumer, start)
        return
    pattern, within = analysis.access_pattern(s, consumer), chain.within_row(consumer)
    rows = pattern.in_memory_order([axis for axis in consumer.op.axis if axis not in set(within)])
    if (gathered := _along_terms(s, chain, rows)) is not None:
        rows.sort(key=lambda axis: axis is gathered)
    runs = pattern.runs(rows)
    last = runs[-1][-1]
    if chain.members:  # Their regions are boxes, which a fused loop would not fill.
        runs = _apart_from_windows(s, chain, runs)
    leader, line = chain.reductions[0], _line_of_tiles(s, chain, runs)
    separated = None
    for own in chain.axes_of(leader, [last]):
        analysis.pack_along(s, leader, own)
        separated = _separated(s, chain, own)
    consumer.reorder(*rows, *within)
    *outer, inner = (consumer.fuse(*run) for run in runs)
    is_tiled = line is not None or analysis.reduces_all_pairs(s, leader)
    slides = any(analysis.sliding_taps(s, leader, own) for own in chain.axes_of(leader, [last]))
    width = _width(chain, outer, inner, is_tiled=is_tiled, slides=slides)
    tiles, inner = consumer.split(inner, width, exact=True)
    if line is not None:
        outer[-1], lines = consumer.split(outer[-1], TILE_LINES)
        consumer.reorder(tiles, lines)
    # Where ranges vary, each lane would take its own number of trips.
    for stage in (consumer, *chain.members):
        if varying := [
            x for x in stage.op.reduce_axis if not (x.start + x.extent).variables.isdisjoint(runs[-1])
        ]:
            if analysis.is_heavy(stage):
                reason = f"the range of {varying[0].name!r} depends on {last.name!r}, along which vectors would run"
                stage.refuse(
                    "vectors",
                    reason,
                    "Reduce over a fixed range with where=, or use te.scan for a running total.",
                )
            continue
        vector = inner if stage is consumer else chain.members[stage][last]
        loops = within if stage is consumer else chain.within_row(stage)
        if line is not None and stage is leader:
            (own,) = chain.axes_of(leader, [line])
            loops = _jammed(
                s, stage, [*loops, *stage.op.reduce_axis], own, lines if stage is consumer else own
            )
        elif stage.op.reduction is not None:
            loops = [*loops, *analysis.fuse_reduction_axes(s, stage)]
        stage.reorder(*loops, vector)
        stage.vectorize(vector)
    shared = share_among_threads(consumer, [*outer, tiles])
    left = set(consumer.leaf_iter_vars)
    for member in chain.members:
        member.compute_at(consumer, tiles if tiles in left else shared)
    if separated is not None:
        is_short = not last.extent.variables and trip_count([last]) <= WIDEST_COLUMNS
        loop = outer[-1] if outer and is_short else tiles
        separated.compute_at(consumer, loop if loop in left else shared)
    elif tiles in left:
        fused = {axis for run, loop in zip(runs, outer, strict=False) if loop not in left for axis in run}
        _attach_planes(s, chain, fused, shared)


def _along_terms(s: Schedule, chain: ReductionChain, rows: list[Axis]) -> Axis | None:
    """The axis along which the terms lie, if the results do not. Those are fewer, and so are scattered."""
    leader = chain.reductions[0]
    pattern = analysis.access_pattern(s, leader)
    if not pattern.reads or trip_count(leader.op.reduce_axis) < 2 or analysis.reduces_all_pairs(s, leader):
        return None
    distances = {
        axis: analysis.distance_along(pattern, own) for axis in rows for own in chain.axes_of(leader, [axis])
    }
    if not _SHORT_STRIDE < distances.get(rows[-1], 0) < math.inf:
        return None
    return next(
        (axis for axis in distances if distances[axis] == 1 and trip_count([axis]) > _SHORT_STRIDE), None
    )


def _separated(s: Schedule, chain: ReductionChain, axis: Axis) -> Stage | None:
    """A pool's taps across rows move whole vectors. Taking them first saves shuffles, and a padded copy."""
    leader, *others = chain.reductions
    if (
        others
        or not analysis.has_fixed_ranges(leader)
        or (rows := analysis.separate_window(s, leader, axis)) is None
    ):
        return None
    for stage, uses in analysis.readers_of(s).items():
        is_free = analysis.is_unscheduled(stage) and stage.inlining_obstacle() is None
        if (
            is_free
            and [reader for reader, _ in uses] == [rows]
            and analysis.cost(stage.op.body) <= WORTH_KEEPING
        ):
            stage.compute_inline()
    vector = rows.op.axis[[own is axis for own in leader.op.axis].index(True)]
    tiles, inner = rows.split(vector, 2 * lanes_of(rows), exact=True)
    rows.reorder(*(own for own in rows.op.axis if own is not vector), tiles, *rows.op.reduce_axis, inner)
    rows.vectorize(inner)
    return rows


def _line_of_tiles(s: Schedule, chain: ReductionChain, runs: list[list[Axis]]) -> Axis | None:
    """The axis of which a tile takes several lines at once, since they share the weights of a window."""
    leader, long = (
        chain.reductions[0],
        [axis for run in runs[-2:-1] for axis in run if axis.extent is not ONE],
    )
    is_alone = len(chain.reductions) == 1 and not chain.within_row(chain.consumer)
    if len(long) != 1 or not is_alone or not analysis.has_fixed_ranges(leader) or len(leader.op.body) > 1:
        return None
    (own,) = chain.axes_of(leader, long)
    is_window = 1 < trip_count(leader.op.reduce_axis) <= 4 * WINDOW
    return (
        long[0]
        if is_window and trip_count(long) >= TILE_LINES and analysis.shared_reads(s, leader, own)
        else None
    )


def _jammed(s: Schedule, stage: Stage, loops: list[Axis], line: Axis, lines: Axis) -> list[Axis]:
    """Unrolls a tile's `lines` inside the taps that slide along them, so that neighbours share their loads."""
    slides = analysis.sliding_taps(s, stage, line)
    taps = [
        tap for tap in slides if isinstance(tap.extent, Const) and trip_count([tap]) <= _MOST_UNROLLED_TAPS
    ][:1]
    for loop in (*taps, lines):
        stage.unroll(loop)
    return [*(loop for loop in loops if loop not in set(taps)), *taps, lines]


def _apart_from_windows(s: Schedule, chain: ReductionChain, runs: list[list[Axis]]) -> list[list[Axis]]:
    """`runs`, cut before the last axis and wherever the nearest reduction does not walk two axes as one."""
    leader = chain.reductions[0]
    pattern, parted = analysis.access_pattern(s, leader), []
    for run in runs:
        long = [axis for axis in run if axis.extent is not ONE]
        owns = [own for axis in long for own in chain.axes_of(leader, [axis])]
        pairs = zip(long[1:], owns, owns[1:], strict=False)
        cuts = {
            axis
            for axis, outer, inner in pairs
            if axis is runs[-1][-1] or not pattern.run_together(outer, inner)
        }
        starts = [at for at, axis in enumerate(run) if not at or axis in cuts]
        parted += [run[start:end] for start, end in zip(starts, [*starts[1:], len(run)], strict=True)]
    return parted


def _width(chain: ReductionChain, outer: list[Axis], inner: Axis, *, is_tiled: bool, slides: bool) -> int:
    """Few columns where registers can keep the sums, and many where memory is to be read in long runs."""
    leader = chain.reductions[0]
    lanes, terms = lanes_of(leader), trip_count(leader.op.reduce_axis)
    most_terms = WINDOW if len(leader.op.reduce_axis) > 1 else 8
    is_window = slides or terms <= most_terms or not analysis.has_fixed_ranges(leader)
    if is_tiled:
        width = 2 * lanes
    elif chain.within_row(chain.consumer):
        width = 4 * lanes if is_window or trip_count(outer) < ENOUGH_ROWS else 16 * lanes
    else:
        width = 4 * lanes if is_window else WIDEST_COLUMNS
    most = WIDEST_COLUMNS if inner.extent.variables else max(-(-trip_count([inner]) // lanes), 1) * lanes
    widths = width, 2 * lanes, 4 * lanes, 16 * lanes, WIDEST_COLUMNS
    return knob("columns", [min(choice, most) for choice in widths])


def _attach_planes(s: Schedule, chain: ReductionChain, axes: set[Axis], loop: Axis) -> None:
    """Computes an input of the reduction, such as a padded one, a plane at a time: while it is in the cache."""
    leader = chain.reductions[0]
    fixed = chain.axes_of(leader, axes)
    once = {axis: axis.start for axis in (*leader.op.axis, *leader.op.reduce_axis) if axis.extent is ONE}
    for stage, uses in analysis.readers_of(s).items():
        read = uses[0][1] if len(uses) == 1 and uses[0][0] is leader else None
        if read is None or not analysis.is_unscheduled(stage) or stage.inlining_obstacle() is not None:
            continue
        indices = [substitute(index, once) for index in read.operands]
        plane = [axis for axis, index in zip(stage.op.axis, indices, strict=True) if index not in fixed]
        is_small = not any(axis.extent.variables for axis in plane) and trip_count(plane) <= LONGEST_KEPT_ROW
        if plane and is_small and fixed and fixed <= set(indices):
            stage.compute_at(chain.consumer, loop)
            stage.vectorize(plane[-1])


def lanes_of(stage: Stage) -> int:
    return lanes_for([node.dtype for node in walk(*stage.op.body) if node.reads], facts())
