"""Finds the stages that each scan repeats, and how they read the earlier steps."""

from collections.abc import Iterator, Mapping, Sequence

from schedules.ir.expr import Axis, Expr, Read, reads_in
from schedules.ir.polynomial import Polynomial
from schedules.schedule.expansion import Definition, inlined_definitions, written_out
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, Tensor, WriteOp


def time_of(stage: Stage) -> Axis | None:
    return stage.op.time if isinstance(stage.op, ComputeOp) else None


def group_of(step: Sequence[Stage]) -> Axis | None:
    """The axis over the groups of rows that each take all of a scan's steps, if it has been cut into such."""
    return next((axis for axis in step[-1].op.scan_axes if axis.kind == "group"), None)


def time_loops(stages: Sequence[Stage]) -> Iterator[tuple[Axis | None, list[Stage]]]:
    """The stages in runs: those of one scan's step with its time axis, and each other one alone with None.

    A step reaches from the first stage that uses its time to the last, since those between may depend on it too.
    """
    ends = {time: place + 1 for place, time in enumerate(map(time_of, stages)) if time is not None}
    start = 0
    while start < len(stages):
        time = time_of(stages[start])
        end = start + 1 if time is None else ends[time]
        yield time, list(stages[start:end])
        start = end


def along(place: Sequence[Expr], time: Axis) -> int:
    """Which of the indices that a step writes at follows the time."""
    return next(axis for axis, index in enumerate(place) if time in index.variables)


def lag_of(read: Read, place: Sequence[Expr], time: Axis) -> int | None:
    """How many steps ago `read`'s element was written, if a step writes at `place`. None if that is not fixed."""
    axis = along(place, time)
    return (Polynomial.of(place[axis]) - read.operands[axis]).constant


def columns_are_apart(op: WriteOp, inlined: Mapping[Tensor, Definition]) -> bool:
    """Whether each point of a step reads only what that same point has written, so that none waits for another."""
    assert op.time is not None
    places = dict(zip(op.destinations, op.places, strict=True))
    return all(
        op.time in own.variables or Polynomial.of(own) == Polynomial.of(index)
        for read in reads_in(*written_out(op.expressions, inlined))
        if read.tensor in places
        for own, index in zip(places[read.tensor], read.operands, strict=True)
    )


def holds_its_time(step: Sequence[Stage], stages: Sequence[Stage]) -> bool:
    """Whether the step, among these stages, is one nest of loops with its time among them."""
    only, *others = (stage for stage in step if not stage.is_inlined)
    return not others and group_of(step) is None and columns_are_apart(only.op, inlined_definitions(stages))
