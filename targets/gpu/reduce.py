"""How a GPU arranges reductions: a row's threads share it, or each thread takes a column."""

from schedules import dtypes, knob, te
from schedules.analysis import (
    RaggedReduction,
    ReductionChain,
    access_pattern,
    fuse_reduction_axes,
    has_fixed_ranges,
    is_inner_reduction,
    match_chain,
    match_ragged,
    split_reduction,
    trip_count,
)
from schedules.loops import Const
from targets import facts

_THREADS = 256
_TERMS_A_THREAD = 4  # Their loads are in flight together.
_ENOUGH_THREADS = 1 << 16  # To keep a large card's memory busy.
_PART = 1 << 13
_RAGGED_THREADS = 16  # For a row whose length is unknown, and often a few dozen.
_BLOCK, _X, _Y = map(te.thread_axis, ("blockIdx.x", "threadIdx.x", "threadIdx.y"))


def arrange(s: te.Schedule, out: te.Tensor) -> None:
    consumer = s[out]
    chain = match_chain(s, consumer)
    if (ragged := match_ragged(chain)) is not None and ragged.is_shared:
        _ragged(consumer, ragged)
        return
    leader = chain.reductions[0]
    along = is_inner_reduction(s, leader)
    if (part := _part(chain, along=along)) is None:
        (_rows if along else _columns)(s, chain)
    elif consumer.op.reduction is not None:
        outermost, *inner = fuse_reduction_axes(s, consumer)
        for step in split_reduction(s, consumer, outermost, max(part // trip_count(inner), 1), along=along):
            (_rows if is_inner_reduction(s, step.consumer) else _columns)(s, step)


def _ragged(stage: te.Stage, ragged: RaggedReduction) -> None:
    """A few threads share each row, so that they read its terms together."""
    held, limits = 8 * len(stage.op.body), facts()
    most = _power_of_two(min(_THREADS, limits.max_num_threads, limits.max_shared_memory_per_block // held))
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
        is_few = rows < 32 and (varies or terms >= 2 * _PART)
        is_few |= fixed * _THREADS < _ENOUGH_THREADS and terms >= 8 * _PART
        return max(_PART, terms // 2048) if is_few else None
    wanted = _ENOUGH_THREADS * 2 // max(rows, 1)
    return max(terms // wanted, 32) if wanted >= 4 and terms >= 256 else None


def _rows(s: te.Schedule, chain: ReductionChain) -> None:
    consumer, limits = chain.consumer, facts()
    loops = {stage: fuse_reduction_axes(s, stage) for stage in chain.reductions}
    length = max(trip_count(own[-1:]) for own in loops.values())
    held = sum(dtypes.bits(dtypes.widened(value.dtype)) // 8 for stage in loops for value in stage.op.body)
    most = _power_of_two(min(_THREADS, limits.max_num_threads, limits.max_shared_memory_per_block // held))
    wanted = min(max(_power_of_two(length // _TERMS_A_THREAD), min(_power_of_two(length), 32)), most)
    if any(own[-1].extent.variables for own in loops.values() if own):
        wanted = min(128, most)
    others = [count for count in (32, 64, 128, 256) if count <= min(most, length)]
    threads = knob("threads a row", [wanted, *others])

    pattern, within = access_pattern(s, consumer), set(chain.within_row(consumer))
    axes = pattern.in_memory_order(consumer.op.axis)
    consumer.reorder(*sorted(axes, key=within.__contains__))
    rows = consumer.fuse(*(axis for axis in axes if axis not in within))
    blocks, row = consumer.split(
        rows, min(most // threads, _power_of_two(2 * trip_count([rows]) - 1)), exact=True
    )
    consumer.bind(blocks, _BLOCK)
    consumer.bind(row, _Y)
    if within:
        _share(consumer, consumer.fuse(*(axis for axis in axes if axis in within)), threads)
    for stage, own in loops.items():
        if own and not (stage is consumer and within):
            _share(stage, own[-1], threads)
    for member in chain.members:
        member.compute_at(consumer, row)


def _share(stage: te.Stage, loop: te.Axis, threads: int) -> None:
    rest, thread = stage.split(loop, threads, exact=True)
    stage.bind(thread, _X)
    if trip_count([rest]) > 1:
        stage.unroll(stage.split(rest, _TERMS_A_THREAD)[1])


def _columns(s: te.Schedule, chain: ReductionChain) -> None:
    consumer, within = chain.consumer, set(chain.within_row(chain.consumer))
    axes = access_pattern(s, consumer).in_memory_order(consumer.op.axis)
    consumer.reorder(*sorted(axes, key=within.__contains__))
    threads = knob("threads", [min(count, facts().max_num_threads) for count in (128, 64, 256)])
    blocks, thread = consumer.split(consumer.fuse(*(axis for axis in axes if axis not in within)), threads)
    consumer.bind(blocks, _BLOCK)
    consumer.bind(thread, _X)
    for stage in chain.reductions:
        if has_fixed_ranges(stage) and (loops := fuse_reduction_axes(s, stage)):
            stage.unroll(stage.split(loops[-1], _TERMS_A_THREAD)[1])
    for member in chain.members:
        member.compute_at(consumer, thread)


def _power_of_two(number: int) -> int:
    """The greatest that is no greater."""
    return 1 << max(number, 1).bit_length() - 1
