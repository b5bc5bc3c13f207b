"""How the CPU arranges reductions: lanes along a row, and threads across rows or parts. `columns` has the rest."""

from schedules import analysis, knob
from schedules.analysis import AccessPattern, ReductionChain, trip_count
from schedules.loops import Const, Ranges, walk
from schedules.te import Axis, ComputeOp, Read, Schedule, Stage, Tensor
from targets import facts
from targets.cpu.columns import (
    ENOUGH_ROWS,
    LONGEST_KEPT_ROW,
    PAIR_BLOCK,
    TILE_LINES,
    WIDEST_COLUMNS,
    WINDOW,
    WORTH_KEEPING,
    arrange_columns,
    lanes_of,
    prefers_columns,
)
from targets.cpu.few_rows import arrange_single_rows
from targets.cpu.injective import share_among_threads
from targets.cpu.widths import lanes_for

_PART = 1 << 14  # Terms that one thread takes at a time, of a reduction that threads share.
_LONGEST_UNCOMPENSATED_ROW = 1024  # Of a sparse matrix. Its few blocks need no compensation, which is slow.
_ROW_BLOCK = 64  # Most such rows are one block.


def arrange(s: Schedule, out: Tensor) -> None:
    consumer = s[out]
    arrange_single_rows(s)
    if not analysis.is_unscheduled(consumer) or not analysis.match_chain(s, consumer).reductions:
        return
    chain = _chain(s, consumer)
    if (ragged := analysis.match_ragged(chain)) is not None:
        _ragged(s, consumer, ragged)
        return
    leader = chain.reductions[0]
    along = analysis.is_inner_reduction(s, leader) and not prefers_columns(s, chain)
    if (along and _finishes_better_in_vectors(s, chain)) or _lies_across(s, chain, along=along):
        return
    if analysis.reduces_all_pairs(s, leader):
        if trip_count(leader.op.reduce_axis) <= _PART:
            leader.sum_block = PAIR_BLOCK
    elif _needs_parts(chain, along=along):
        for member in chain.members:
            if member in costly_stages(s, inlined=False) and chain.within_row(member):
                member.compute_inline()
        if consumer.op.reduction is None:
            return
        for half in _in_parts(s, consumer, along=along):
            (_rows if analysis.is_inner_reduction(s, half.consumer) else arrange_columns)(s, half)
        return
    (_rows if along else arrange_columns)(s, chain)


def _finishes_better_in_vectors(s: Schedule, chain: ReductionChain) -> bool:
    """Whether each row gives one element, which would cost more in scalars than the row does, as in ``tanh(w @ x)``."""
    consumer, terms = chain.consumer, trip_count(chain.reductions[0].op.reduce_axis)
    if (
        consumer.op.reduction is not None
        or chain.within_row(consumer)
        or trip_count(chain.rows) < ENOUGH_ROWS
    ):
        return False
    work = analysis.access_pattern(s, consumer).cost
    return len(chain.reductions) == 1 and work > 2 * WORTH_KEEPING and work * lanes_of(consumer) > terms


def _lies_across(s: Schedule, chain: ReductionChain, *, along: bool) -> bool:
    """Whether the vectors that suit the reductions would scatter the elements of the stage that spreads them."""
    consumer, within = chain.consumer, chain.within_row(chain.consumer)
    if consumer.op.reduction is not None or not within or not chain.rows:
        return False
    last = analysis.access_pattern(s, consumer).in_memory_order([*chain.rows, *within])[-1]
    is_long = min(trip_count([last]), trip_count(within)) >= lanes_of(consumer)
    return is_long and (last in set(within)) != along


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
    chain = analysis.match_chain(s, consumer, longest_row=LONGEST_KEPT_ROW)
    is_better = set(plain.members) <= set(chain.members)
    for stage in (stage for stage in costly if not is_better or stage not in chain.members):
        stage.compute_inline()
    return analysis.match_chain(s, consumer, longest_row=LONGEST_KEPT_ROW) if is_better else plain


def costly_stages(s: Schedule, *, inlined: bool) -> list[Stage]:
    inputs = [set(stage.op.input_tensors) for stage in s.stages]
    return [
        stage
        for stage in s.stages
        if stage.is_inlined == inlined
        and isinstance(stage.op, ComputeOp)
        and stage.inlining_obstacle() is None
        and analysis.cost(stage.op.body) > WORTH_KEEPING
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
        return leaves_cores_idle or (fixed < ENOUGH_ROWS and terms >= 8 * _PART)
    if any(chain.within_row(stage) for stage in (chain.consumer, *chain.members)):
        return False
    return rows < 8 * WIDEST_COLUMNS and terms > 4 * WINDOW and (varies or rows * terms >= 8 * _PART)


def _in_parts(s: Schedule, stage: Stage, *, along: bool) -> list[ReductionChain]:
    """The number of parts does not depend on the threads, so neither does the result."""
    outermost, *inner = analysis.fuse_reduction_axes(s, stage)
    points = trip_count(inner) * (1 if along else trip_count(stage.op.axis))
    least = 1 if along else max(WINDOW // trip_count(inner), trip_count([outermost]) // 32, 1)
    return analysis.split_reduction(s, stage, outermost, max(_PART // points, least), along=along)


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
        if line is None:
            outer = [consumer.fuse(*run) for run in pattern.runs(outer)]
        else:
            outer = _in_tiles(chain, [axis for axis in outer if axis is not line], line)
        shared = share_among_threads(consumer, outer)
        innermost = outer[-1] if outer[-1] in set(consumer.leaf_iter_vars) else shared
    else:
        innermost = consumer.fuse()
    for member in chain.members:
        member.compute_at(consumer, innermost)


def _in_tiles(chain: ReductionChain, outer: list[Axis], line: Axis) -> list[Axis]:
    """Unrolls a few rows along `line` inside the reduction's loops. Gives the consumer's loops around them."""
    consumer, leader = chain.consumer, chain.reductions[0]
    tiles, lines = consumer.split(line, TILE_LINES)
    consumer.reorder(*outer, tiles, lines)
    if leader is not consumer:
        (lines,) = chain.axes_of(leader, [line])
    *terms, lanes = (loop for loop in leader.leaf_iter_vars if loop.kind == "reduce")
    others = [loop for loop in leader.leaf_iter_vars if loop.kind != "reduce" and loop is not lines]
    leader.reorder(*others, *terms, lines, lanes)
    leader.unroll(lines)
    return [*outer, tiles]


def _line_of_rows(s: Schedule, chain: ReductionChain, pattern: AccessPattern) -> Axis | None:
    """The axis of which several rows are reduced at once, since they share an operand, as in a matrix by a vector."""
    leader, rows = chain.reductions[0], pattern.in_memory_order(chain.rows)
    if not rows or len(chain.members) > (leader is not chain.consumer) or chain.within_row(chain.consumer):
        return None
    is_long = trip_count(rows[-1:]) >= ENOUGH_ROWS and trip_count(leader.op.reduce_axis) >= WINDOW
    (own,) = chain.axes_of(leader, rows[-1:])
    return (
        rows[-1] if is_long and len(leader.op.body) == 1 and analysis.shared_reads(s, leader, own) else None
    )


def _spread(s: Schedule, stage: Stage, *, is_tiled: bool) -> None:
    loops, lanes = analysis.fuse_reduction_axes(s, stage), lanes_of(stage)
    if not loops:
        return
    # Several vectors of accumulators, since each addition waits for the one before it.
    length, count = trip_count(loops[-1:]), len(stage.op.body)
    vectors = 4 if length >= 16 * lanes and count == 1 and not is_tiled else 2 if length >= 8 * lanes else 1
    width = min(knob("row vectors", (vectors, 1, 2, 4, 8)) * lanes, 1 << (length - 1).bit_length())
    stage.spread(stage.split(loops[-1], width, exact=True)[1])
