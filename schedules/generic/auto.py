"""Picks a generic schedule by the structure of a definition."""

from genericfunc import GenericFunc, generic_func
from schedules.analysis.contraction import match_contraction
from schedules.generic.arranging import Outputs, inlined
from schedules.schedule.schedule import Schedule, create_schedule
from schedules.te.tensor import ComputeOp, ExternOp


@generic_func("schedule_auto")
def schedule_auto(outs: Outputs) -> Schedule:
    """Calls the schedule for the first of these that the definition has: an extern, a contraction, a reduction."""
    ops = [stage.op for stage in create_schedule(outs).stages]
    if any(isinstance(op, ExternOp) for op in ops):
        name = "schedule_extern"
    elif not any(type(op) is ComputeOp and op.reduction is not None for op in ops):
        name = "schedule_injective"
    else:
        trial = inlined(outs)
        has_product = any(match_contraction(trial, stage) for stage in trial.stages)
        name = "schedule_contraction" if has_product else "schedule_reduce"
    schedule: Schedule = GenericFunc.get(name)(outs)
    return schedule
