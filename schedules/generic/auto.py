"""Picks a generic schedule by the structure of a definition."""

from genericfunc import GenericFunc, generic_func
from schedules.analysis.contraction import match_contraction
from schedules.generic.fusion import Outputs, fused_schedule
from schedules.schedule.schedule import Schedule, create_schedule
from schedules.te.tensor import ComputeOp, ExternOp


@generic_func("schedule_auto")
def schedule_auto(outs: Outputs) -> Schedule:
    """Calls the schedule for the first of these that the definition has: an extern, a contraction, a reduction."""
    plain = create_schedule(outs)
    ops = [stage.op for stage in plain.stages]
    if any(isinstance(op, ExternOp) for op in ops):
        name = "schedule_extern"
    elif not any(type(op) is ComputeOp and op.reduction is not None for op in ops):
        name = "schedule_injective"
    elif _has_contraction(plain) or _has_contraction(fused_schedule(outs)):  # Inlining may reveal one.
        name = "schedule_contraction"
    else:
        name = "schedule_reduce"
    schedule: Schedule = GenericFunc.get(name)(outs)
    return schedule


def _has_contraction(schedule: Schedule) -> bool:
    return any(match_contraction(schedule, stage) for stage in schedule.stages)
