"""Finds two contractions with only work on rows between them, as in attention."""

import attrs

from schedules.analysis.contraction import Contraction, match_contraction
from schedules.analysis.reduction import has_fixed_ranges, is_unscheduled, readers_of, row_axes_for_all
from schedules.ir import dtypes
from schedules.ir.expr import ONE, Axis
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage


@attrs.frozen(eq=False)
class Strips:
    """A row of `last` needs just the same row of the first product, and nothing else reads what lies between."""

    last: Contraction
    """The second contraction."""
    first_rows: Axis
    """The axis of the first contraction that picks a row."""
    last_rows: Axis
    """The same axis of the second."""


def dependents_of(schedule: Schedule, stage: Stage) -> list[Stage]:
    """The stages that depend on this one, in order."""
    reached, found = set(stage.destinations), []
    for each in schedule.stages:
        if not reached.isdisjoint(each.op.input_tensors):
            reached.update(each.destinations)
            found.append(each)
    return found


def match_strips(first: Contraction) -> Strips | None:
    """The contraction that follows `first`, if only work on whole rows lies between them."""
    schedule, between = first.schedule, [first.stage]
    for stage in (each for each in dependents_of(schedule, first.stage) if not each.is_inlined):
        if (last := match_contraction(schedule, stage)) is not None:
            break
        between.append(stage)
    else:
        return None
    if not any(is_unscheduled(each) and each.op.reduction is not None for each in between[1:]):
        return None
    if not all(is_unscheduled(each) and has_fixed_ranges(each) and not each.is_output for each in between):
        return None
    if not all(dtypes.is_float(each.stage.op.body[0].dtype) for each in (first, last)):
        return None
    for rows, columns in (last.sides, last.sides[::-1]):
        kept = [axis for axis in last.stage.op.axis if axis not in set(columns) and axis.extent is not ONE]
        found = _traced(schedule, between, last.stage, kept) if len(rows) == 1 else None
        if found is not None:
            return Strips(last, found[rows[0]], rows[0])
    return None


def _traced(
    schedule: Schedule, between: list[Stage], last: Stage, kept: list[Axis]
) -> dict[Axis, Axis] | None:
    """The first stage's axis for each of `kept`, if every read on the way takes them as they are."""
    readers, own = readers_of(schedule), {last: {axis: axis for axis in kept}}
    for stage in reversed(between):
        if (axes := row_axes_for_all(stage, readers[stage], own)) is None:
            return None
        own[stage] = axes
    return own[between[0]]
