"""Finds two contractions with only work on rows between them, as in attention."""

from collections.abc import Sequence

import attrs

from schedules.analysis.axes import total_extent
from schedules.analysis.contraction import Contraction
from schedules.analysis.dataflow import StageGraph, Vertex, downstream
from schedules.analysis.reduction import RowAxes, has_fixed_ranges, is_unscheduled, long_axes, row_axes
from schedules.ir import dtypes
from schedules.ir.cost import low_estimate
from schedules.ir.expr import Axis
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage

_SHALLOW = 256  # Multiplications for each value between the products. Beside more, storing it costs little.

Axes = Sequence[Axis]


@attrs.frozen(eq=False)
class Strips:
    """A row of `last` needs just the same row of the first product, and nothing else reads what lies between."""

    last: Contraction
    """The second contraction."""
    first_rows: Axis
    """The axis of the first contraction that picks a row."""
    last_rows: Axis
    """The same axis of the second."""
    vertices: Sequence[Vertex]
    """Internal: the stages from the first product to the last."""


def dependents_of(schedule: Schedule, stage: Stage) -> list[Stage]:
    """The stages that depend on this one, in order."""
    reached, found = set(stage.destinations), []
    for later in schedule.stages:
        if not reached.isdisjoint(later.op.input_tensors):
            reached.update(later.destinations)
            found.append(later)
    return found


def match_strips(first: Contraction) -> Strips | None:
    """The later contraction that can take this one's result a few rows at a time, if there is one."""
    vertices = StageGraph.of(first.schedule).vertices
    return strips_from(next(vertex for vertex in vertices if vertex.pattern.stage is first.stage))


def strips_from(start: Vertex) -> Strips | None:
    first, last, between = start.pattern.contraction, None, [start]
    for end, is_all in downstream(start) if first else ():
        if end.pattern.contraction:
            last = end.pattern.contraction if is_all else None
            break
        between.append(end)
    if not (first and last and any(vertex.pattern.is_reduction for vertex in between[1:])):
        return None
    if not all(dtypes.is_float(product.reduction.dtype) for product in (first, last)):
        return None
    for rows, columns in (last.sides, last.sides[::-1]):
        kept = [axis for axis in long_axes(last.stage) if axis not in set(columns)]
        found = _traced(between, end, kept) if len(rows) == 1 else None
        for own, others in (first.sides, first.sides[::-1]):
            if found and set(own) == {found[rows[0]]} and _pays(first, others, last, columns, kept):
                return Strips(last, own[0], rows[0], [*between, end])
    return None


def _traced(between: Sequence[Vertex], end: Vertex, kept: Axes) -> RowAxes | None:
    """The first stage's axis for each of `kept`, if every read on the way takes them as they are."""
    own = {end: {axis: axis for axis in kept}}
    for vertex in reversed(between):
        stage = vertex.pattern.stage
        if vertex.is_output or not (stage.is_inlined or is_unscheduled(stage)) or not has_fixed_ranges(stage):
            return None
        uses = [(read, own.get(reader)) for reader in vertex.consumers for read in reader.reads_of(vertex)]
        if (axes := row_axes(stage, uses)) is None:
            return None
        own[vertex] = axes
    return own[between[0]]


def _pays(first: Contraction, keys: Axes, last: Contraction, columns: Axes, kept: Axes) -> bool:
    """Every task packs both of the other operands again, which constants and large unbatched weights do not repay."""
    for product, side in ((first, keys), (last, columns)):
        operands = product.operands(side, product.sides[side is product.sides[0]])
        if operands and product.is_constant(operands):
            return False
    if len(kept) > 1 or any(axis.extent.variables for axis in last.reduction.axes):
        return True
    depth = sum(low_estimate(total_extent(axes)) for axes in (first.reduction.axes, columns))
    return depth <= max(_SHALLOW, low_estimate(kept[0].extent))
