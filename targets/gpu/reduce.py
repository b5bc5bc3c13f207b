"""How a GPU arranges reductions: a row's threads share it, or each thread takes a column."""

from schedules import dtypes, knob, te
from schedules.analysis import (
    RaggedReduction,
    ReductionChain,
    access_pattern,
    distance_along,
    fuse_reduction_axes,
    has_fixed_ranges,
    is_inner_reduction,
    is_unscheduled,
    low_estimate,
    match_chain,
    match_one_row,
    match_ragged,
    split_reduction,
    total_extent,
    trip_count,
)
from schedules.loops import Const
from targets import facts
from targets.gpu import attention, resident_rows
from targets.gpu.operands import inline_padding
from targets.gpu.tiling import WARP, cores, power_of_two
from targets.gpu.wide_access import widest_run

_THREADS = 256
_TERMS_A_THREAD = 4  # Their loads are in flight together.
_ENOUGH_THREADS = 1 << 16  # To keep a large card's memory busy.
_PART = 1 << 13
_RAGGED_THREADS = 16  # For a row whose length is unknown, and often a few dozen.
_BLOCK, _X, _Y = map(te.thread_axis, ("blockIdx.x", "threadIdx.x", "threadIdx.y"))


def arrange(s: te.Schedule, out: te.Tensor) -> None:
    consumer = s[out]
    # A product of one row is no contraction to the other hooks, but two of them can still be attention.
    has_several = sum(is_unscheduled(stage) and stage.op.reduction is not None for stage in s.stages) > 2
    if has_several and (found := match_one_row(s)) and attention.arrange(*found) and consumer.is_arranged:
        return
    if not (chain := match_chain(s, consumer)).reductions:  # Attention has taken them.
        return
    if (ragged := match_ragged(chain)) is not None and ragged.is_shared:
        _ragged(consumer, ragged)
        return
    leader = chain.reductions[0]
    inline_padding(s, leader)
    along = is_inner_reduction(s, leader)
    if (part := _part(chain, along=along)) is None:
        if not (along and resident_rows.arrange(s, consumer)):
            (_rows if along else _columns)(s, chain)
    elif consumer.op.reduction is not None:
        outermost, *inner = fuse_reduction_axes(s, consumer)
        for step in split_reduction(s, consumer, outermost, max(part // trip_count(inner), 1), along=along):
            (_rows if is_inner_reduction(s, step.consumer) else _columns)(s, step)


def _ragged(stage: te.Stage, ragged: RaggedReduction) -> None:
    """A few threads share each row, so that they read its terms together."""
    held, limits = 8 * len(stage.op.body), facts()
    most = power_of_two(min(_THREADS, limits.max_num_threads, limits.max_shared_memory_per_block // held))
    threads = knob("threads a row", [min(count, most) for count in (_RAGGED_THREADS, 4, 8, 32)])
    blocks, row = stage.split(stage.fuse(*stage.op.axis), most // threads, exact=True)
    stage.bind(blocks, _BLOCK)
    stage.bind(row, _Y)
    stage.bind(stage.split(ragged.terms, threads, exact=True)[1], _X)


def _part(chain: ReductionChain, *, along: bool) -> int | None:
    """How many terms to take in each part, if there are too few results to occupy the device."""
    leader = chain.reductions[0]
    if not has_fixed_ranges(leader) or not leader.op.reduce_axis:
        return None
    rows, terms = trip_count(chain.rows), trip_count(leader.op.reduce_axis)
    varies = any(axis.extent.variables for axis in leader.op.reduce_axis)
    if along:
        fixed = trip_count([axis for axis in chain.rows if isinstance(axis.extent, Const)])
        is_few = 2 * rows < cores() and (varies or terms >= 2 * _PART)
        is_few |= fixed * _THREADS < _ENOUGH_THREADS and terms >= 8 * _PART
        length = min(max(power_of_two(rows * terms // cores()), _PART // 8), _PART)
        return max(length, terms // 2048) if is_few else None
    wanted = _ENOUGH_THREADS * 4 // max(rows, 1)
    return max(terms // wanted, 32) if wanted >= 8 and terms >= 256 else None


def _rows(s: te.Schedule, chain: ReductionChain) -> None:
    consumer, limits = chain.consumer, facts()
    runs = {stage: _run(s, stage) for stage in chain.reductions}
    loops = {stage: fuse_reduction_axes(s, stage) for stage in chain.reductions}
    length = max(trip_count(own[-1:]) for own in loops.values())
    run = min(runs.values())
    held = sum(dtypes.bits(dtypes.widened(value.dtype)) // 8 for stage in loops for value in stage.op.body)
    most = power_of_two(min(_THREADS, limits.max_num_threads, limits.max_shared_memory_per_block // held))
    wanted = min(
        max(power_of_two(length // (_TERMS_A_THREAD * run)), min(power_of_two(length // run), WARP)), most
    )
    if any(own[-1].extent.variables for own in loops.values() if own):
        wanted = min(128, most)
    others = [count for count in (32, 64, 128, 256) if count <= min(most, length)]
    threads = knob("threads a row", [wanted, *others])

    pattern, within = access_pattern(s, consumer), set(chain.within_row(consumer))
    axes = pattern.in_memory_order(consumer.op.axis)
    consumer.reorder(*sorted(axes, key=within.__contains__))
    rows = consumer.fuse(*(axis for axis in axes if axis not in within))
    # Rows share a block only if there are enough blocks.
    spare = power_of_two(low_estimate(rows.extent) // cores())
    blocks, row = consumer.split(rows, min(most // threads, max(spare, WARP // threads)), exact=True)
    consumer.bind(blocks, _BLOCK)
    consumer.bind(row, _Y)
    if within:
        along = [axis for axis in axes if axis in within]
        _share(consumer, consumer.fuse(*along), threads, widest_run(s, consumer, along))
    for stage, own in loops.items():
        if own and not (stage is consumer and within):
            _share(stage, own[-1], threads, runs[stage])
    for member in chain.members:
        member.compute_at(consumer, row)


def _run(s: te.Schedule, stage: te.Stage) -> int:
    """How many neighbouring terms a thread takes at once."""
    pattern, axes = access_pattern(s, stage), stage.op.reduce_axis
    if not (axes and pattern.reads and has_fixed_ranges(stage)):
        return 1
    run = widest_run(s, stage, [min(axes, key=lambda axis: distance_along(pattern, axis))])
    return run if trip_count(axes) >= 4 * run else 1


def _share(stage: te.Stage, loop: te.Axis, threads: int, run: int) -> None:
    if run > 1:
        loop, lane = stage.split(loop, run, exact=True)
        stage.unroll(lane)
    rest, thread = stage.split(loop, threads, exact=True)
    stage.bind(thread, _X)
    if trip_count([rest]) > 1:
        stage.unroll(stage.split(rest, _TERMS_A_THREAD)[1])


def _columns(s: te.Schedule, chain: ReductionChain) -> None:
    consumer, within = chain.consumer, set(chain.within_row(chain.consumer))
    axes = access_pattern(s, consumer).in_memory_order(consumer.op.axis)
    consumer.reorder(*sorted(axes, key=within.__contains__))
    outer = [axis for axis in axes if axis not in within]
    count = low_estimate(total_extent(outer))
    usual = min(max(power_of_two(count // cores()), WARP), 128)
    threads = knob("threads", [min(each, facts().max_num_threads) for each in (usual, 64, 128, 256)])
    is_many = count >= _ENOUGH_THREADS and not chain.members and has_fixed_ranges(consumer)
    lanes: list[te.Axis] = []
    if is_many and (run := widest_run(s, consumer, outer[-1:])) > 1:
        outer[-1], *lanes = consumer.split(outer[-1], run, exact=True)
    blocks, thread = consumer.split(consumer.fuse(*outer), threads)
    consumer.bind(blocks, _BLOCK)
    consumer.bind(thread, _X)
    for stage in chain.reductions:
        if has_fixed_ranges(stage) and (loops := fuse_reduction_axes(s, stage)):
            stage.unroll(stage.split(loops[-1], _TERMS_A_THREAD)[1])
    for lane in lanes:
        leaves = consumer.leaf_iter_vars
        consumer.reorder(*leaves[[x is lane for x in leaves].index(True) + 1 :], lane)
        consumer.unroll(lane)
    for member in chain.members:
        member.compute_at(consumer, thread)
