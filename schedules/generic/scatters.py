"""Lets a scatter write into its base, where its values come from that base, as in ``x[rows] += y``."""

import math

from schedules.analysis.access import expanded, trip_count
from schedules.ir.cost import estimate
from schedules.lowering.donation import copied_by
from schedules.schedule.expansion import inlined_definitions
from schedules.schedule.schedule import Schedule
from schedules.te.tensor import WriteOp, tensors_read

_SMALLER = 4  # So many times fewer elements are cheaper to store than the base is to copy.


def read_bases_first(schedule: Schedule) -> None:
    """Stores the small inlined stages through which a scatter reads its own base, so that the base dies at its copy."""
    writes, inlined = (
        [own for own in schedule.stages if isinstance(own.op, WriteOp)],
        inlined_definitions(schedule.stages),
    )
    bases = {
        stage.destinations[0]: base for stage in writes if (base := copied_by(stage, inlined)) is not None
    }
    for stage in writes:
        if (base := bases.get(stage.destinations[0])) is None:
            continue
        size = math.prod(map(estimate, base.shape))
        for other in schedule.stages:
            is_read = other.is_inlined and not set(other.destinations).isdisjoint(stage.op.input_tensors)
            is_small = is_read and _SMALLER * trip_count(other.op.axis) <= size
            if is_small and base in tensors_read(expanded(schedule, other.op.body)):
                other.compute_root()
