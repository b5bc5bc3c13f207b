"""How the CPU arranges reductions: lanes along a row or across columns, and threads across rows or parts."""

from schedules import knob
from schedules.generic.chains import Chain, alone, chain_of, has_fixed_ranges, is_along, reduction_loops
from schedules.generic.structure import traffic, trips
from schedules.ir import dtypes
from schedules.ir.cost import cost
from schedules.ir.expr import Const, walk
from schedules.te import ComputeOp, Schedule, Stage, Tensor
from targets.cpu.injective import share_among_threads
from targets.machine import facts

_PART = 1 << 14  # Terms that one thread takes at a time, of a reduction that threads share.
_ENOUGH_ROWS = 32
_LONGEST_KEPT_ROW = 1 << 14
_WORTH_KEEPING = 15  # An element that costs more is kept for the row's next pass, not computed again.
_WINDOW = 64  # A reduction of no more terms keeps its accumulators in registers.
_WIDEST_COLUMNS = 1024


def arrange(s: Schedule, out: Tensor) -> None:
    host = s[out]
    chain = _chain(s, host)
    leader = chain.reductions[0]
    along = is_along(s, leader)
    if _needs_parts(chain, along=along):
        for member in (
            each for each in chain.members if each in _costly(s, inlined=False) and chain.within_row(each)
        ):
            member.compute_inline()
        if host.op.reduction is None:
            return
        for stage in (_in_parts(s, host, along=along), host):
            (_rows if is_along(s, stage) else _columns)(s, alone(stage))
        return
    (_rows if along else _columns)(s, chain)


def _chain(s: Schedule, host: Stage) -> Chain:
    """With a row's worth of each costly stage that several passes over the row would compute."""
    costly = _costly(s, inlined=True)
    if not costly or not is_along(s, (plain := chain_of(s, host)).reductions[0]):
        return chain_of(s, host)
    for stage in costly:
        stage.compute_root()
    chain = chain_of(s, host, longest_row=_LONGEST_KEPT_ROW)
    is_better = set(plain.members) <= set(chain.members)
    for stage in (each for each in costly if not is_better or each not in chain.members):
        stage.compute_inline()
    return chain_of(s, host, longest_row=_LONGEST_KEPT_ROW) if is_better else plain


def _costly(s: Schedule, *, inlined: bool) -> list[Stage]:
    inputs = [set(stage.op.input_tensors) for stage in s.stages]
    return [
        stage
        for stage in s.stages
        if stage.is_inlined == inlined
        and isinstance(stage.op, ComputeOp)
        and stage.inlining_obstacle() is None
        and cost(stage.op.body) > _WORTH_KEEPING
        and sum(not each.isdisjoint(stage.destinations) for each in inputs) > 1
    ]


def _needs_parts(chain: Chain, *, along: bool) -> bool:
    """Whether there are too few rows for the threads, and each is worth sharing."""
    leader = chain.reductions[0]
    if not has_fixed_ranges(leader) or not leader.op.reduce_axis:
        return False
    rows, terms = trips(chain.rows), trips(leader.op.reduce_axis)
    varies = any(axis.extent.variables for axis in leader.op.reduce_axis)
    if along:
        fixed = trips([axis for axis in chain.rows if isinstance(axis.extent, Const)])
        return (fixed < _ENOUGH_ROWS and terms >= 8 * _PART) or (
            rows < 2 * facts().cores and (varies or terms >= 4 * _PART)
        )
    is_wide = any(chain.within_row(each) for each in (chain.host, *chain.members))
    return (
        not is_wide
        and rows < 8 * _WIDEST_COLUMNS
        and terms > 4 * _WINDOW
        and (varies or rows * terms >= 8 * _PART)
    )


def _in_parts(s: Schedule, stage: Stage, *, along: bool) -> Stage:
    """The number of parts does not depend on the threads, so neither does the result."""
    outermost, *inner = reduction_loops(s, stage)
    points = trips(inner) * (1 if along else trips(stage.op.axis))
    parts, _ = stage.split(
        outermost,
        max(_PART // points, 1 if along else max(_WINDOW // trips(inner), trips([outermost]) // 32, 1)),
    )
    made = s.rfactor(stage.op.output(0), parts, -1 if along else 0)
    return s[made[0] if isinstance(made, tuple) else made]


def lanes_of(stage: Stage) -> int:
    types = [node.dtype for node in walk(*stage.op.body) if node.reads and node.dtype != dtypes.INDEX]
    return facts().vector_bytes * 8 // max((dtypes.bits(dtypes.widened(each)) for each in types), default=32)


def _rows(s: Schedule, chain: Chain) -> None:
    host = chain.host
    flow = traffic(s, host)
    for stage in (host, *chain.members):
        own = flow if stage is host else traffic(s, stage)
        axes, inside = own.in_memory_order(stage.op.axis), set(chain.within_row(stage))
        runs = own.runs([axis for axis in axes if axis in inside])
        stage.reorder(*sorted(axes, key=inside.__contains__))
        if stage.op.reduction is not None:
            _spread(s, stage)
        elif runs:
            stage.vectorize(stage.fuse(*runs[-1]))
    outer = [axis for axis in host.leaf_iter_vars if axis in set(host.op.axis) - set(chain.within_row(host))]
    if outer:
        outer = [host.fuse(*run) for run in flow.runs(outer)]
        shared = share_among_threads(host, outer)
        innermost = outer[-1] if outer[-1] in set(host.leaf_iter_vars) else shared
    else:
        innermost = host.fuse()
    for member in chain.members:
        member.compute_at(host, innermost)


def _spread(s: Schedule, stage: Stage) -> None:
    loops, lanes = reduction_loops(s, stage), lanes_of(stage)
    if not loops:
        return
    # Several vectors of accumulators, since each addition waits for the one before it.
    length, count = trips(loops[-1:]), len(stage.op.body)
    vectors = 4 if length >= 16 * lanes and count == 1 else 2 if length >= 8 * lanes else 1
    width = min(knob("row vectors", (vectors, 1, 2, 4, 8)) * lanes, 1 << (length - 1).bit_length())
    stage.spread(stage.split(loops[-1], width, exact=True)[1])


def _columns(s: Schedule, chain: Chain) -> None:
    host = chain.host
    if not chain.rows:
        start = host.fuse()
        for member in chain.members:
            member.compute_at(host, start)
        return
    leader, flow = chain.reductions[0], traffic(s, host)
    lanes, within = lanes_of(leader), chain.within_row(host)
    rows = flow.in_memory_order([axis for axis in host.op.axis if axis not in set(within)])
    runs = flow.runs(rows)
    last = runs[-1][-1]
    if chain.members:  # Their regions are boxes, which a fused loop would not fill.
        runs[-1:] = [run for run in (runs[-1][:-1], [last]) if run]
    host.reorder(*rows, *within)
    *outer, inner = (host.fuse(*run) for run in runs)
    is_window = has_fixed_ranges(leader) and trips(leader.op.reduce_axis) <= _WINDOW
    width = (
        4 * lanes
        if is_window or (within and trips(outer) < _ENOUGH_ROWS)
        else 16 * lanes
        if within
        else _WIDEST_COLUMNS
    )
    tiles, inner = host.split(
        inner, knob("columns", (width, 2 * lanes, 4 * lanes, 8 * lanes, 16 * lanes, _WIDEST_COLUMNS))
    )
    for stage in (host, *chain.members):
        if not has_fixed_ranges(stage):
            continue  # Each lane would take its own number of trips.
        vector = inner if stage is host else chain.members[stage][last]
        loops = within if stage is host else chain.within_row(stage)
        if stage.op.reduction is not None:
            loops = [*loops, *reduction_loops(s, stage)]
        stage.reorder(*loops, vector)
        stage.vectorize(vector)
    shared = share_among_threads(host, [*outer, tiles])
    for member in chain.members:
        member.compute_at(host, tiles if tiles in set(host.leaf_iter_vars) else shared)
