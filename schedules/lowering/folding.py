"""Storage folding: a scan keeps only those steps that are still to be read, in a ring along its time axis."""

from collections import defaultdict
from collections.abc import Sequence, Set

import attrs

from schedules.ir.expr import Axis, Const, Expr, Read, reads_in
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.schedule.expansion import inlined_definitions, written_out
from schedules.schedule.stage import Stage
from schedules.schedule.time_loops import along, group_of, lag_of, time_loops
from schedules.te.tensor import ComputeOp, Tensor, WriteOp


@attrs.frozen
class Ring:
    """Step ``t`` of a tensor lies at ``t % length`` along `axis`."""

    axis: int
    length: int
    last: int
    """How many of the last steps are read once the scan has ended."""


def rings_of(stages: Sequence[Stage], needed_whole: Set[Tensor]) -> dict[Tensor, Ring]:
    """The tensors that scans write, and of which a few steps at a time are enough."""
    steps = [(time, step) for time, step in time_loops(stages) if time is not None]
    order, inlined = {stage: place for place, stage in enumerate(stages)}, inlined_definitions(stages)
    reads: dict[Tensor, list[tuple[int, Read]]] = defaultdict(list)
    for stage in stages if steps else ():
        if isinstance(stage.op, ComputeOp) and not stage.is_inlined:
            for read in reads_in(*written_out(stage.op.expressions, inlined)):
                reads[read.tensor].append((order[stage], read))
    rings = {}
    for time, step in steps:
        first, last = order[step[0]], order[step[-1]]
        for op in (stage.op for stage in step if isinstance(stage.op, WriteOp) and not stage.is_inlined):
            for tensor, place in zip(op.destinations, op.places, strict=True):
                during = [read for at, read in reads[tensor] if first <= at <= last]
                after = [read for at, read in reads[tensor] if at > last]
                if tensor not in needed_whole and (ring := _ring(tensor, place, time, during, after)):
                    rings[tensor] = ring
    return rings


def grouped_tensors(stages: Sequence[Stage]) -> dict[Tensor, Axis]:
    """The tensors within a step of which each group of a scan's rows needs its own, since groups do not keep pace."""
    return {
        tensor: group
        for time, step in time_loops(stages)
        if time is not None and (group := group_of(step)) is not None
        for stage in step
        if not isinstance(stage.op, WriteOp) and not stage.is_inlined
        for tensor in stage.destinations
    }


def _ring(
    tensor: Tensor, place: Sequence[Expr], time: Axis, during: Sequence[Read], after: Sequence[Read]
) -> Ring | None:
    axis, end = along(place, time), Polynomial.of(time.start + time.extent)
    if not isinstance(time.start, Const) or (place[axis] is not time and (during or after)):
        return None
    lags = [lag_of(read, place, time) for read in during]
    counts = [(end - read.operands[axis]).constant for read in after]
    if None in lags or None in counts or tensor.op.strides is not None:
        return None
    last = max([0, *filter(None, counts)])
    # The initial steps are written all at once, so each needs a place of its own.
    length = max(max([0, *filter(None, lags)]) + 1, int(time.start), last)
    size = convert(tensor.shape[axis])
    return None if isinstance(size, Const) and size.value <= length else Ring(axis, length, last)
