"""How the CPU arranges a scan: threads take columns, each with its states in registers, or parts of a long total."""

from collections.abc import Sequence

from genericfunc import GenericFunc
from schedules import analysis, dtypes
from schedules.analysis import AccessPattern, Accumulator, Scan, trip_count
from schedules.loops import Call, Const, Expr, walk
from schedules.te import Axis, Read, Schedule, Stage, Tensor
from targets import facts
from targets.cpu.widths import lanes_for, second_cache

_CHAINS = 4  # Each step waits for the one before it, so several vectors or rows take theirs in turn.
_WIDEST_COLUMNS = 1024
_CHEAP = 12  # A step or a reader that costs no more gains less from vectors than gathering them loses.
_PARTS, _SHORTEST_PART = 64, 1 << 13
_FEW_ROWS, _FEW_COLUMNS = 8, 64
_LARGE_STEP, _LARGE_SCAN = 1 << 12, 1 << 20  # Elements.


def arrange(s: Schedule, out: Tensor) -> None:
    scan = analysis.match_scan(s, s[out])
    assert scan is not None
    _sink_reductions(scan)
    is_along = _runs_along_memory(s, s[out])
    stage = scan.fuse(lambda reader: not is_along or _suits_scalars(reader.step.body))
    if stage is None:
        _group_rows(scan)
        return
    is_streaming, columns = scan.stores_every_step, list(stage.op.axis)
    if (total := analysis.match_accumulator(s, stage)) is not None:
        _arrange_total(total.shortened(), _FEW_ROWS if is_along else _FEW_COLUMNS)
    pattern = analysis.access_pattern(s, stage)
    outer = [axis for axis in stage.op.axis if axis not in set(columns)]
    stage.reorder(*(columns := pattern.in_memory_order(columns)))
    loops = [stage.fuse(*run) for run in pattern.runs(columns)]
    lanes = lanes_for([tensor.dtype for tensor in stage.destinations], facts())
    is_light = total is not None or analysis.cost(stage.op.body) <= 2 * _CHEAP
    count = trip_count(loops[-1:])
    needs_masks = count < _FEW_ROWS and count.bit_count() > 1  # As a pixel's three channels would.
    if not loops or (is_light and (is_along or needs_masks)) or (is_along and count < lanes):
        _in_scalars(s, stage, outer, loops, 2 if is_along else count)
        return
    is_streaming |= _reads_at_each_step(stage, pattern)
    width = lanes if is_along else _width([*outer, *loops], lanes) if is_streaming else _CHAINS * lanes
    tiles, column = stage.split(loops[-1], width)
    stage.parallel(stage.fuse(*outer, *loops[:-1], tiles))
    stage.vectorize(column)


def _arrange_total(total: Accumulator, enough: int) -> None:
    """Cuts a long one into parts, unless it has `enough` columns. Nothing here depends on the number of threads."""
    op = total.stage.op
    if trip_count(op.axis) < enough and analysis.may_exceed(op.time.extent, 4 * _SHORTEST_PART):
        for reduction in total.split(_PARTS, _SHORTEST_PART):
            GenericFunc.get("schedule_reduce_from_existing")(total.schedule, reduction.op.output(0))


def _group_rows(scan: Scan) -> None:
    """Threads that share each step trade its results through their caches. With rows of their own they trade nothing.

    Each then reads all the weights, so those must stay in its cache.
    """
    cores, rows = facts().cores, scan.rows
    if not isinstance(rows, Const):
        return
    counts = [
        count for count in range(cores, cores // 2, -1) if rows.value % count == 0 and 1 < count < rows.value
    ]
    values = analysis.expanded(scan.schedule, [value for stage in scan.stages for value in stage.op.body])
    fixed = {
        node.tensor for node in walk(*values) if isinstance(node, Read) and scan.time not in node.variables
    }
    weights = sum(analysis.estimate(tensor.size) * dtypes.bits(tensor.dtype) // 8 for tensor in fixed)
    if counts and weights <= second_cache(facts()) // 2:
        scan.group_rows(counts[0])


def _in_scalars(s: Schedule, stage: Stage, outer: list[Axis], rows: list[Axis], count: int) -> None:
    """So many rows take their steps in turn. What they read of an inlined stage is first worked out in vectors."""
    if rows:
        tiles, row = stage.split(rows[-1], count)
        stage.unroll(row)
        outer = [*outer, *rows[:-1], tiles]
    stage.parallel(task := stage.fuse(*outer))
    inlined = {
        tensor: own
        for own in s.stages
        if own.is_inlined and own.op.time is None
        for tensor in own.destinations
    }
    for read in (node for node in walk(*stage.op.body) if isinstance(node, Read)):
        indices = read.operands
        is_run = (
            indices and stage.op.time in indices[-1].variables and not any(index.reads for index in indices)
        )
        source = inlined.pop(read.tensor, None) if is_run else None
        if source is not None and not _suits_scalars(analysis.expanded(s, source.op.body)):
            terms = s[s.cache_read(read.tensor, "global", stage.op)]
            terms.compute_at(stage, task)
            terms.vectorize(terms.op.axis[-1])


def _suits_scalars(values: Sequence[Expr]) -> bool:
    """Whether they are cheap, and need neither a branch, which data makes hard to predict, nor a half's conversion."""
    nodes = [node for node in walk(*values) if node.reads]
    branches = any(isinstance(node, Call) and node.op in ("minimum", "maximum") for node in nodes)
    is_plain = not branches and {node.dtype for node in nodes}.isdisjoint(("bool", *dtypes.HALVES))
    return is_plain and analysis.cost(values) <= _CHEAP


def _sink_reductions(scan: Scan) -> None:
    """Reduces each step of a large state while it is in the cache. A product is faster for all steps at once."""
    for reader in scan.readers():
        size = trip_count([*reader.step.axis, *reader.step.reduce_axis])
        is_large = size >= _LARGE_STEP and size * trip_count([scan.time]) >= _LARGE_SCAN
        if (
            is_large
            and reader.step.reduce_axis
            and not analysis.match_contraction(scan.schedule, reader.stage)
        ):
            scan.sink(reader)


def _runs_along_memory(s: Schedule, stage: Stage) -> bool:
    pattern = analysis.access_pattern(s, stage)
    return pattern.in_memory_order([*stage.op.axis, stage.op.time])[-1] is stage.op.time


def _reads_at_each_step(stage: Stage, pattern: AccessPattern) -> bool:
    """Whether some input has a row for each time."""
    inputs = (read for read, _ in pattern.reads if read.tensor not in stage.destinations)
    return any(read.variables >= {stage.op.time, stage.op.axis[-1]} for read in inputs)


def _width(loops: list[Axis], lanes: int) -> int:
    """Memory is read fastest in long runs, as long as each thread has some."""
    tiles = -(-facts().cores // trip_count(loops[:-1]))
    vectors = -(-trip_count(loops[-1:]) // (tiles * lanes))
    return min(max(vectors, _CHAINS) * lanes, _WIDEST_COLUMNS)
