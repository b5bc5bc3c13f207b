"""How the CPU arranges a scan: threads take columns, each with its states in registers, or parts of a long total."""

from genericfunc import GenericFunc
from schedules import analysis
from schedules.analysis import AccessPattern, Scan, ScanReader, trip_count
from schedules.te import Axis, Schedule, Stage, Tensor
from targets import facts
from targets.cpu.widths import lanes_for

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
    stage = scan.fuse(lambda reader: not is_along or analysis.cost(reader.step.body) <= _CHEAP)
    if stage is None:
        return
    is_streaming = scan.stores_every_step
    if (total := analysis.match_accumulator(s, stage)) is not None:
        total = total.widened()
    columns = list(stage.op.axis)
    is_long = analysis.may_exceed(scan.time.extent, 4 * _SHORTEST_PART)
    if total is not None and is_long and trip_count(columns) < (_FEW_ROWS if is_along else _FEW_COLUMNS):
        for reduction in total.split(_PARTS, _SHORTEST_PART):
            GenericFunc.get("schedule_reduce_from_existing")(s, reduction.op.output(0))
    pattern = analysis.access_pattern(s, stage)
    parts = list(stage.op.axis[: len(stage.op.axis) - len(columns)])
    stage.reorder(*(columns := pattern.in_memory_order(columns)))
    loops = [stage.fuse(*run) for run in pattern.runs(columns)]
    lanes = lanes_for([tensor.dtype for tensor in stage.destinations], facts())
    if not loops:
        stage.parallel(stage.fuse(*parts))
    elif is_along and (total is not None or pattern.cost <= 2 * _CHEAP or trip_count(loops[-1:]) < lanes):
        tiles, row = stage.split(loops[-1], 2)
        stage.parallel(stage.fuse(*parts, *loops[:-1], tiles))
        stage.unroll(row)
    else:
        is_streaming |= _reads_at_each_step(stage, pattern)
        width = lanes if is_along else _width([*parts, *loops], lanes) if is_streaming else _CHAINS * lanes
        tiles, column = stage.split(loops[-1], width)
        stage.parallel(stage.fuse(*parts, *loops[:-1], tiles))
        stage.vectorize(column)


def _sink_reductions(scan: Scan) -> None:
    """Reduces each step of a large state while it is in the cache. A product is faster for all steps at once."""
    for reader in scan.readers():
        if _shrinks_a_large_state(scan, reader) and not analysis.match_contraction(
            scan.schedule, reader.stage
        ):
            scan.sink(reader)


def _shrinks_a_large_state(scan: Scan, reader: ScanReader) -> bool:
    size = trip_count([*reader.step.axis, *reader.step.reduce_axis])
    is_large = size >= _LARGE_STEP and size * trip_count([scan.time]) >= _LARGE_SCAN
    return is_large and bool(reader.step.reduce_axis)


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
