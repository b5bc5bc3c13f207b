"""Turns a reduction's ranges that depend on an output's index into fixed ones, and a mask."""

import itertools
from collections.abc import Iterator, Sequence

import attrs

from schedules.analysis.access import is_heavy, trip_count
from schedules.analysis.contraction import match_contraction, sides_of
from schedules.analysis.reduction import long_axes
from schedules.ir.cost import estimate
from schedules.ir.expr import ZERO, Axis, Call, Expr, axes_in, reads_in, substitute, varies
from schedules.ir.operations import conjunction, conjuncts
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.lowering.bounds import from_data, within_axes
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
    is_product = sides_of(outputs, axes, sources) is not None
    for axis in (axis for axis in axes if from_data(axis)):
        is_switch = isinstance(axis.extent, Call) and axis.extent.op == "select"  # It is there to skip work.
        if is_product and is_heavy(stage) and not is_switch:
            stage.refuse(
                "tiling",
                f"the range of {axis.name!r} comes from data",
                "Reduce over a fixed range, and put the bounds in where=.",
            )
        return None
    if not any(varies(axis.extent) for axis in axes):
        moved = _shifted(axes)
        if sides_of(outputs, moved.axes, [substitute(source, moved.point) for source in sources]):
            return moved
    if not is_product and not _reads_a_contraction(schedule, stage):
        return None
    hull = _hull(stage, sources)
    tensors = [*stage.destinations, *(read.tensor for read in reads_in(*sources))]
    if hull is not None:
        points = max((trip_count(axes_in(part)) for part in conjuncts(hull.condition)), default=0)
        if points <= _MOST_GROWTH * max(estimate(tensor.size) for tensor in tensors):
            return hull
    if is_product and is_heavy(stage):
        stage.refuse(
            "tiling",
            f"the range of {next(axis.name for axis in axes if varies(axis.start + axis.extent))!r} is a narrow "
            "band that moves with the output's index",
            "Cut the rows into blocks, and give each block a fixed range and where=.",
        )
    return None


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
