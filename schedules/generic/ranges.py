"""Turns a reduction's ranges that depend on an output's index into fixed ones, and a mask."""

import itertools
from collections.abc import Iterator, Sequence

import attrs

from schedules.analysis.access import is_heavy, trip_count
from schedules.analysis.contraction import Sides, gathers_in, match_contraction, sides_of
from schedules.analysis.masks import Tables
from schedules.analysis.reduction import long_axes
from schedules.generic.gathers import checked
from schedules.ir.cost import estimate
from schedules.ir.expr import TRUE, ZERO, Axis, Call, Expr, Read, axes_in, reads_in, substitute, varies
from schedules.ir.operations import conjunction, conjuncts
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.lowering.bounds import from_data, paths_to, within_axes
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.declaration import axis_between
from schedules.te.tensor import ComputeOp

_MOST_GROWTH = 8  # A masked operand is stored, so it may be only so many times the largest tensor.


@attrs.frozen(eq=False)
class FixedRanges:
    axes: tuple[Axis, ...]
    point: dict[Expr, Expr]
    """The value of each old axis."""
    condition: Expr
    """Whether a point of `axes` is in the old ranges."""


def fixed_ranges(schedule: Schedule, stage: Stage, sources: Sequence[Expr]) -> FixedRanges | None:
    """None unless they make a contraction of the stage, or it reduces the rows of a contraction's result."""
    axes, outputs = stage.op.reduce_axis, long_axes(stage)
    sides, name = (
        sides_of(outputs, axes, sources),
        next(axis.name for axis in axes if varies(axis.start + axis.extent)),
    )
    if any(map(from_data, axes)):
        if sides is None or any(
            isinstance(axis.extent, Call) and axis.extent.op == "select" for axis in axes
        ):
            return None  # A range that is switched on and off is there to skip work.
        reason = f"the range of {name!r} comes from data, and no operand's shape gives it a modest bound"
        advice = "Reduce over a fixed range, and put the bounds in where=."
        fixed = _bounded_by_reads(schedule, stage, sides)
    else:
        moved = _shifted(axes)
        is_window = not any(varies(axis.extent) for axis in axes)
        if is_window and sides_of(
            outputs, moved.axes, [substitute(source, moved.point) for source in sources]
        ):
            return moved
        if sides is None and not _reads_a_contraction(schedule, stage):
            return None
        reason = f"the range of {name!r} is a narrow band that moves with the output's index"
        advice = "Cut the rows into blocks, and give each block a fixed range and where=."
        fixed = _hull(stage, sources)
        fixed = fixed if fixed and _is_modest(stage, fixed, sides) else None
    if fixed is None and sides is not None and is_heavy(stage):
        stage.refuse("tiling", reason, advice)
    return fixed


def _is_modest(stage: Stage, fixed: FixedRanges, sides: Sides | None) -> bool:
    """Whether the operands that the mask zeroes, which may be stored, are not much larger than those that exist."""
    reads = reads_in(*(substitute(source, fixed.point) for source in stage.op.reduction.sources))
    spanned = (axes_in(part, read) for part in conjuncts(fixed.condition) for read in reads)
    masked = [axes for axes in spanned if sides is None or any(map(set(axes).isdisjoint, sides))]
    room = _MOST_GROWTH * max(
        estimate(tensor.size) for tensor in (*stage.destinations, *(x.tensor for x in reads))
    )
    return all(trip_count(axes) <= room for axes in masked)


def _bounded_by_reads(schedule: Schedule, stage: Stage, sides: Sides) -> FixedRanges | None:
    """For one range from data that indexes its tensors directly. Checking its two ends then checks every read."""
    reduction, (axis, *others) = stage.op.reduction, stage.op.reduce_axis
    paths, reads = (
        paths_to(reduction.sources),
        [x for x in reads_in(*reduction.sources) if axis in x.variables],
    )
    places = [
        (read, at) for read in reads for at, index in enumerate(read.operands) if axis in index.variables
    ]
    is_direct = all(read.operands[at] is axis and paths[read] == [()] for read, at in places)
    if others or reduction.where is not TRUE or not (places and is_direct) or gathers_in(*reads):
        return None
    whole = axis_between(ZERO, convert(places[0][0].tensor.shape[places[0][1]]), axis.name)
    first, last = axis.start, axis.start + axis.extent - 1
    if not _is_modest(stage, FixedRanges((whole,), {axis: whole}, (first <= whole) & (whole <= last)), sides):
        return None
    ends = [end for end in (first, last) if end is not ZERO]
    probes = [
        Read(read.tensor, tuple(end if index is axis else index for index in read.operands))
        for end in ends
        for read in reads
    ]
    _, (start, stop) = checked(Tables(schedule, stage), probes, [first, last + 1], first <= last)
    return FixedRanges(
        (whole,), {axis: whole}, (whole < stop) if first is ZERO else (whole < stop) & (start <= whole)
    )


def _shifted(axes: Sequence[Axis]) -> FixedRanges:
    """Ranges of a fixed length, counted from their starts."""
    fresh = tuple(Axis(axis.name, ZERO, axis.extent, "reduce") for axis in axes)
    point: dict[Expr, Expr] = {}
    for old, new in zip(axes, fresh, strict=True):
        point[old] = substitute(old.start, point) + new
    return FixedRanges(fresh, point, conjunction([]))


def _hull(stage: Stage, sources: Sequence[Expr]) -> FixedRanges | None:
    """Ranges that cover those of every output."""
    sizes = [convert(size) for read in reads_in(*sources) for size in read.tensor.shape]
    point: dict[Expr, Expr] = {}
    axes: list[Axis] = []
    conditions = []
    for axis in stage.op.reduce_axis:
        ranges = within_axes(Ranges(), [*stage.op.axis, *axes])
        start, stop = (
            Simplifier(ranges)(substitute(end, point)) for end in (axis.start, axis.start + axis.extent)
        )
        lows = [low for low in (ZERO, *_corners(start)) if ranges.is_nonnegative(Polynomial.of(start) - low)]
        highs = [
            high for high in (*sizes, *_corners(stop)) if ranges.is_nonnegative(Polynomial.of(high) - stop)
        ]
        if not lows or not highs:
            return None
        axes.append(new := axis_between(max(lows, key=estimate), min(highs, key=estimate), axis.name))
        point[axis] = new
        conditions += [new >= start] * varies(start) + [new < stop] * varies(stop)
    return FixedRanges(tuple(axes), point, conjunction(conditions))


def _corners(bound: Expr) -> Iterator[Expr]:
    axes = axes_in(bound)
    for ends in itertools.islice(itertools.product(*((a.start, a.start + a.extent - 1) for a in axes)), 16):
        yield Simplifier()(substitute(bound, dict(zip(axes, ends, strict=True))))


def _reads_a_contraction(schedule: Schedule, stage: Stage) -> bool:
    """Whether only elementwise stages lie between it and a contraction."""
    writers = {tensor: other for other in schedule.stages for tensor in other.destinations}
    pending, seen = [stage], {stage}
    while pending:
        for producer in filter(None, map(writers.get, pending.pop().op.input_tensors)):
            if producer not in seen and type(producer.op) is ComputeOp:
                if match_contraction(schedule, producer):
                    return True
                seen.add(producer)
                pending += [producer] * (producer.op.reduction is None)
    return False
