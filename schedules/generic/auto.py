"""Picks a generic schedule by the structure of a definition."""

from genericfunc import GenericFunc, generic_func
from schedules.generic.injective import Outputs
from schedules.schedule.schedule import Schedule, create_schedule
from schedules.te.tensor import ExternOp


@generic_func("schedule_auto")
def schedule_auto(outs: Outputs) -> Schedule:
    """`schedule_extern` for a definition with a library call in it, else `schedule_injective`."""
    has_extern = any(isinstance(stage.op, ExternOp) for stage in create_schedule(outs).stages)
    schedule: Schedule = GenericFunc.get("schedule_extern" if has_extern else "schedule_injective")(outs)
    return schedule
