"""How the CPU arranges reductions: lanes along a row or across columns, and threads across rows or parts."""

from collections.abc import Iterable

from schedules import analysis, knob
from schedules.analysis import AccessPattern, ReductionChain, trip_count
from schedules.loops import ONE, Const, Ranges, substitute, walk
from schedules.te import Axis, ComputeOp, Read, Schedule, Stage, Tensor
from targets import facts
from targets.cpu.injective import share_among_threads
from targets.cpu.widths import lanes_for

_PART = 1 << 14  # Terms that one thread takes at a time, of a reduction that threads share.
_ENOUGH_ROWS = 32
_LONGEST_KEPT_ROW = 1 << 14
_WORTH_KEEPING = 15  # An element that costs more is kept for the row's next pass, not computed again.
_WINDOW = 64  # A reduction of no more terms keeps its accumulators in registers.
_TILE_LINES, _MOST_UNROLLED_TAPS = 4, 7
_WIDEST_COLUMNS = 1024
_LONGEST_UNCOMPENSATED_ROW = 1024  # Of a sparse matrix. Its few blocks need no compensation, which is slow.
_PAIR_BLOCK = 256  # A sum over pairs is as exact as a matrix product of its depth.
_ROW_BLOCK = 64  # Most such rows are one block.


def arrange(s: Schedule, out: Tensor) -> None:
    consumer = s[out]
    chain = _chain(s, consumer)
    if (ragged := analysis.match_ragged(chain)) is not None:
        _ragged(s, consumer, ragged)
        return
    leader = chain.reductions[0]
    along = analysis.is_inner_reduction(s, leader)
    if along and _finishes_better_in_vectors(s, chain):
        return
    if analysis.reduces_all_pairs(s, leader):
        if trip_count(leader.op.reduce_axis) <= _PART:
            leader.sum_block = _PAIR_BLOCK
    elif _needs_parts(chain, along=along):
        for member in chain.members:
            if member in costly_stages(s, inlined=False) and chain.within_row(member):
                member.compute_inline()
        if consumer.op.reduction is None:
            return
        for half in _in_parts(s, consumer, along=along):
            (_rows if analysis.is_inner_reduction(s, half.consumer) else _columns)(s, half)
        return
    (_rows if along else _columns)(s, chain)


def _finishes_better_in_vectors(s: Schedule, chain: ReductionChain) -> bool:
    """Whether each row gives one element, which would cost more in scalars than the row does, as in ``tanh(w @ x)``."""
    consumer, terms = chain.consumer, trip_count(chain.reductions[0].op.reduce_axis)
    if (
        consumer.op.reduction is not None
        or chain.within_row(consumer)
        or trip_count(chain.rows) < _ENOUGH_ROWS
    ):
        return False
    work = analysis.access_pattern(s, consumer).cost
    return len(chain.reductions) == 1 and work > 2 * _WORTH_KEEPING and work * _lanes_of(consumer) > terms


def _ragged(s: Schedule, stage: Stage, ragged: analysis.RaggedReduction) -> None:
    """Threads take rows from each other as they finish, which evens out their lengths."""
    lanes, rows = lanes_for([value.dtype for value in stage.op.body], facts()), ragged.rows
    if ragged.is_shared:
        if Ranges().interval(ragged.terms.extent)[1] <= _LONGEST_UNCOMPENSATED_ROW:
            stage.sum_block = _ROW_BLOCK
        indices = (index for read in analysis.stored_reads(s, stage) for index in read.operands)
        # A row is a few vectors at most, and masking and gathering them takes longer than single loads do.
        gathers = any(index.reads and ragged.terms in index.variables for index in indices)
        lanes = knob("row lanes", (1, lanes)) if gathers else lanes
        if lanes > 1:
            stage.spread(stage.split(ragged.terms, lanes, exact=True)[1])
    elif ragged.columns:
        *between, last = ragged.columns
        width = 4 * lanes if last.extent.variables else min(-(-trip_count([last]) // lanes), 4) * lanes
        tiles, inner = stage.split(last, max(width, lanes), exact=True)
        stage.reorder(*rows, *between, tiles, ragged.terms, inner)
        stage.vectorize(inner)
        _store_gathered(s, stage, last)
    share_among_threads(stage, rows)


def _store_gathered(s: Schedule, stage: Stage, column: Axis) -> None:
    """Stores a transposed operand whose rows the terms pick, so that each is a run of memory."""
    for read in (node for node in walk(*stage.op.body) if isinstance(node, Read)):
        if isinstance(read.tensor.op, ComputeOp) and read.operands and read.operands[-1] is column:
            picked = s[read.tensor]
            is_gathered = picked.is_inlined and read.operands[0].reads
            if is_gathered and not analysis.access_pattern(s, picked).is_contiguous(picked.op.axis[-1]):
                picked.compute_root()


def _chain(s: Schedule, consumer: Stage) -> ReductionChain:
    """With a row's worth of each costly stage that several passes over the row would compute."""
    costly, plain = costly_stages(s, inlined=True), analysis.match_chain(s, consumer)
    if not costly or not analysis.is_inner_reduction(s, plain.reductions[0]):
        return plain
    for stage in costly:
        stage.compute_root()
    chain = analysis.match_chain(s, consumer, longest_row=_LONGEST_KEPT_ROW)
    is_better = set(plain.members) <= set(chain.members)
    for stage in (stage for stage in costly if not is_better or stage not in chain.members):
        stage.compute_inline()
    return analysis.match_chain(s, consumer, longest_row=_LONGEST_KEPT_ROW) if is_better else plain


def costly_stages(s: Schedule, *, inlined: bool) -> list[Stage]:
    inputs = [set(stage.op.input_tensors) for stage in s.stages]
    return [
        stage
        for stage in s.stages
        if stage.is_inlined == inlined
        and isinstance(stage.op, ComputeOp)
        and stage.inlining_obstacle() is None
        and analysis.cost(stage.op.body) > _WORTH_KEEPING
        and sum(not tensors.isdisjoint(stage.destinations) for tensors in inputs) > 1
    ]


def _needs_parts(chain: ReductionChain, *, along: bool) -> bool:
    """Whether there are too few rows for the threads, and each is worth sharing."""
    leader = chain.reductions[0]
    if not analysis.has_fixed_ranges(leader) or not leader.op.reduce_axis:
        return False
    rows, terms = trip_count(chain.rows), trip_count(leader.op.reduce_axis)
    varies = any(axis.extent.variables for axis in leader.op.reduce_axis)
    if along:
        fixed = trip_count([axis for axis in chain.rows if isinstance(axis.extent, Const)])
        leaves_cores_idle = rows < 2 * facts().cores and (varies or terms >= 4 * _PART)
        return leaves_cores_idle or (fixed < _ENOUGH_ROWS and terms >= 8 * _PART)
    if any(chain.within_row(stage) for stage in (chain.consumer, *chain.members)):
        return False
    return rows < 8 * _WIDEST_COLUMNS and terms > 4 * _WINDOW and (varies or rows * terms >= 8 * _PART)


def _in_parts(s: Schedule, stage: Stage, *, along: bool) -> list[ReductionChain]:
    """The number of parts does not depend on the threads, so neither does the result."""
    outermost, *inner = analysis.fuse_reduction_axes(s, stage)
    points = trip_count(inner) * (1 if along else trip_count(stage.op.axis))
    least = 1 if along else max(_WINDOW // trip_count(inner), trip_count([outermost]) // 32, 1)
    return analysis.split_reduction(s, stage, outermost, max(_PART // points, least), along=along)


def _lanes_of(stage: Stage) -> int:
    return lanes_for([node.dtype for node in walk(*stage.op.body) if node.reads], facts())


def _rows(s: Schedule, chain: ReductionChain) -> None:
    consumer = chain.consumer
    pattern = analysis.access_pattern(s, consumer)
    line = _line_of_rows(s, chain, pattern)
    for stage in (consumer, *chain.members):
        own = pattern if stage is consumer else analysis.access_pattern(s, stage)
        axes, inside = own.in_memory_order(stage.op.axis), set(chain.within_row(stage))
        runs = own.runs([axis for axis in axes if axis in inside])
        stage.reorder(*sorted(axes, key=inside.__contains__))
        if stage.op.reduction is not None:
            _spread(s, stage, is_tiled=line is not None)
        elif runs:
            stage.vectorize(stage.fuse(*runs[-1]))
    rows = set(consumer.op.axis) - set(chain.within_row(consumer))
    outer = [axis for axis in consumer.leaf_iter_vars if axis in rows]
    if outer:
        outer = [axis for axis in outer if axis is not line]
        outer = [consumer.fuse(*run) for run in pattern.runs(outer)] if line is None else outer
        if line is not None:
            tiles, lines = consumer.split(line, _TILE_LINES)
            consumer.reorder(*outer, tiles, lines)
            outer.append(tiles)
            leader = chain.reductions[0]
            (lines,) = [lines] if leader is consumer else _own(chain, leader, [line])
            *around, lanes = (loop for loop in leader.leaf_iter_vars if loop.kind == "reduce")
            later = [loop for loop in leader.leaf_iter_vars if loop.kind != "reduce" and loop is not lines]
            leader.reorder(*later, *around, lines, lanes)
            leader.unroll(lines)
        shared = share_among_threads(consumer, outer)
        innermost = outer[-1] if outer[-1] in set(consumer.leaf_iter_vars) else shared
    else:
        innermost = consumer.fuse()
    for member in chain.members:
        member.compute_at(consumer, innermost)


def _line_of_rows(s: Schedule, chain: ReductionChain, pattern: AccessPattern) -> Axis | None:
    """The axis of which several rows are reduced at once, since they share an operand, as in a matrix by a vector."""
    leader, rows = chain.reductions[0], pattern.in_memory_order(chain.rows)
    if not rows or len(chain.members) > (leader is not chain.consumer) or chain.within_row(chain.consumer):
        return None
    is_long = trip_count(rows[-1:]) >= _ENOUGH_ROWS and trip_count(leader.op.reduce_axis) >= _WINDOW
    (own,) = _own(chain, leader, rows[-1:])
    return (
        rows[-1] if is_long and len(leader.op.body) == 1 and analysis.shared_reads(s, leader, own) else None
    )


def _spread(s: Schedule, stage: Stage, *, is_tiled: bool) -> None:
    loops, lanes = analysis.fuse_reduction_axes(s, stage), _lanes_of(stage)
    if not loops:
        return
    # Several vectors of accumulators, since each addition waits for the one before it.
    length, count = trip_count(loops[-1:]), len(stage.op.body)
    vectors = 4 if length >= 16 * lanes and count == 1 and not is_tiled else 2 if length >= 8 * lanes else 1
    width = min(knob("row vectors", (vectors, 1, 2, 4, 8)) * lanes, 1 << (length - 1).bit_length())
    stage.spread(stage.split(loops[-1], width, exact=True)[1])


def _columns(s: Schedule, chain: ReductionChain) -> None:
    consumer = chain.consumer
    if not chain.rows:
        start = consumer.fuse()
        for member in chain.members:
            member.compute_at(consumer, start)
        return
    pattern, within = analysis.access_pattern(s, consumer), chain.within_row(consumer)
    rows = pattern.in_memory_order([axis for axis in consumer.op.axis if axis not in set(within)])
    runs = pattern.runs(rows)
    last = runs[-1][-1]
    if chain.members:  # Their regions are boxes, which a fused loop would not fill.
        runs = _apart_from_windows(s, chain, runs)
    leader, line = chain.reductions[0], _line_of_tiles(s, chain, runs)
    separated = None
    for own in _own(chain, leader, [last]):
        analysis.pack_along(s, leader, own)
        separated = _separated(s, chain, own)
    consumer.reorder(*rows, *within)
    *outer, inner = (consumer.fuse(*run) for run in runs)
    width = _width(chain, outer, inner, is_tiled=line is not None or analysis.reduces_all_pairs(s, leader))
    tiles, inner = consumer.split(inner, width, exact=True)
    if line is not None:
        outer[-1], lines = consumer.split(outer[-1], _TILE_LINES)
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
        if stage.op.reduction is not None:
            loops = [*loops, *analysis.fuse_reduction_axes(s, stage)]
        if line is not None and stage is leader:
            (own,) = _own(chain, leader, [line])
            loops = _jammed(s, stage, loops, own, lines if stage is consumer else own)
        stage.reorder(*loops, vector)
        stage.vectorize(vector)
    shared = share_among_threads(consumer, [*outer, tiles])
    left = set(consumer.leaf_iter_vars)
    for member in chain.members:
        member.compute_at(consumer, tiles if tiles in left else shared)
    if separated is not None:
        is_row = (
            outer and tiles in left and trip_count([last]) <= _WIDEST_COLUMNS and not last.extent.variables
        )
        separated.compute_at(
            consumer,
            (outer[-1] if outer[-1] in left else shared) if is_row else tiles if tiles in left else shared,
        )
    elif tiles in left:
        fused = {axis for run, loop in zip(runs, outer, strict=False) if loop not in left for axis in run}
        _attach_planes(s, chain, fused, shared)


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
            and analysis.cost(stage.op.body) <= _WORTH_KEEPING
        ):
            stage.compute_inline()
    vector = rows.op.axis[[own is axis for own in leader.op.axis].index(True)]
    tiles, inner = rows.split(vector, 2 * _lanes_of(rows), exact=True)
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
    (own,) = _own(chain, leader, long)
    is_window = 1 < trip_count(leader.op.reduce_axis) <= 4 * _WINDOW
    return (
        long[0]
        if is_window and trip_count(long) >= _TILE_LINES and analysis.shared_reads(s, leader, own)
        else None
    )


def _jammed(s: Schedule, stage: Stage, loops: list[Axis], line: Axis, lines: Axis) -> list[Axis]:
    """Unrolls a tile's `lines` inside the taps that slide along them, so that neighbours share their loads."""
    indices = [index for read in analysis.stored_reads(s, stage) for index in read.operands]
    slides = [tap for tap in loops if any({tap, line} <= index.variables for index in indices)]
    taps = [
        tap for tap in slides if isinstance(tap.extent, Const) and trip_count([tap]) <= _MOST_UNROLLED_TAPS
    ][:1]
    for loop in (*taps, lines):
        stage.unroll(loop)
    return [*(loop for loop in loops if loop not in set(taps)), *taps, lines]


def _own(chain: ReductionChain, stage: Stage, axes: Iterable[Axis]) -> set[Axis]:
    """The stage's axes that stand for these of the host's."""
    return {
        axis if stage is chain.consumer else chain.members[stage][axis]
        for axis in axes
        if axis.extent is not ONE
    }


def _apart_from_windows(s: Schedule, chain: ReductionChain, runs: list[list[Axis]]) -> list[list[Axis]]:
    """`runs`, cut before the last axis and wherever the nearest reduction does not walk two axes as one."""
    leader = chain.reductions[0]
    pattern, parted = analysis.access_pattern(s, leader), []
    for run in runs:
        long = [axis for axis in run if axis.extent is not ONE]
        owns = [own for axis in long for own in _own(chain, leader, [axis])]
        pairs = zip(long[1:], owns, owns[1:], strict=False)
        cuts = {
            axis
            for axis, outer, inner in pairs
            if axis is runs[-1][-1] or not pattern.run_together(outer, inner)
        }
        starts = [at for at, axis in enumerate(run) if not at or axis in cuts]
        parted += [run[start:end] for start, end in zip(starts, [*starts[1:], len(run)], strict=True)]
    return parted


def _width(chain: ReductionChain, outer: list[Axis], inner: Axis, *, is_tiled: bool) -> int:
    """Few columns where registers can keep the sums, and many where memory is to be read in long runs."""
    leader = chain.reductions[0]
    lanes, terms = _lanes_of(leader), trip_count(leader.op.reduce_axis)
    most_terms = _WINDOW if len(leader.op.reduce_axis) > 1 else 8
    is_window = terms <= most_terms or not analysis.has_fixed_ranges(leader)
    if is_tiled:
        width = 2 * lanes
    elif chain.within_row(chain.consumer):
        width = 4 * lanes if is_window or trip_count(outer) < _ENOUGH_ROWS else 16 * lanes
    else:
        width = 4 * lanes if is_window else _WIDEST_COLUMNS
    most = _WIDEST_COLUMNS if inner.extent.variables else max(-(-trip_count([inner]) // lanes), 1) * lanes
    widths = width, 2 * lanes, 4 * lanes, 16 * lanes, _WIDEST_COLUMNS
    return knob("columns", [min(choice, most) for choice in widths])


def _attach_planes(s: Schedule, chain: ReductionChain, axes: set[Axis], loop: Axis) -> None:
    """Computes an input of the reduction, such as a padded one, a plane at a time: while it is in the cache."""
    leader = chain.reductions[0]
    fixed = _own(chain, leader, axes)
    once = {axis: axis.start for axis in (*leader.op.axis, *leader.op.reduce_axis) if axis.extent is ONE}
    for stage, uses in analysis.readers_of(s).items():
        read = uses[0][1] if len(uses) == 1 and uses[0][0] is leader else None
        if read is None or not analysis.is_unscheduled(stage) or stage.inlining_obstacle() is not None:
            continue
        indices = [substitute(index, once) for index in read.operands]
        plane = [axis for axis, index in zip(stage.op.axis, indices, strict=True) if index not in fixed]
        is_small = not any(axis.extent.variables for axis in plane) and trip_count(plane) <= _LONGEST_KEPT_ROW
        if plane and is_small and fixed and fixed <= set(indices):
            stage.compute_at(chain.consumer, loop)
            stage.vectorize(plane[-1])
