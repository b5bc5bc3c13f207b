"""Hands each stage of a definition to the hook for its structure."""

from genericfunc import GenericFunc
from schedules.analysis.contraction import match_contraction
from schedules.analysis.reduction import is_unscheduled, match_chain
from schedules.generic.fusion import Outputs, fused_schedule
from schedules.schedule.schedule import Schedule
from schedules.te.tensor import ComputeOp, WriteOp


def arrange(outs: Outputs, *, reductions: bool = False, contractions: bool = False) -> Schedule:
    """A hook may arrange its stage's neighbours too. What none of the others takes goes to the injective one."""
    schedule = fused_schedule(outs)
    for stage in list(schedule.stages) if contractions else ():
        if match_contraction(schedule, stage) is not None:
            GenericFunc.get("schedule_contraction_from_existing")(schedule, stage.op.output(0))
    for stage in schedule.stages[::-1] if reductions else ():
        has_any = any(is_unscheduled(each) and each.op.reduction is not None for each in schedule.stages)
        if has_any and is_unscheduled(stage) and match_chain(schedule, stage).reductions:
            GenericFunc.get("schedule_reduce_from_existing")(schedule, stage.op.output(0))
    hook = GenericFunc.get("schedule_injective_from_existing")
    for stage in list(schedule.stages):
        if isinstance(stage.op, ComputeOp) and not stage.is_arranged:
            hook(schedule, stage.op.output(0))
    return schedule


def with_copies_arranged(schedule: Schedule) -> Schedule:
    """A scan or a scatter starts with a copy for which its author holds no tensor. The target's hook takes those."""
    hidden = [
        stage
        for stage in getattr(schedule, "stages", ())
        if isinstance(stage.op, WriteOp) and stage.op.stands_for is None and not stage.is_arranged
    ]
    if hidden:
        schedule = schedule.with_fresh(hidden)  # The caller may build its own for another target.
    for stage in hidden:
        GenericFunc.get("schedule_injective_from_existing")(schedule, stage.op.output(0))
    return schedule
