"""The schedule of elementwise work, stencils, gathers and transpositions, and the hook that targets override."""

from collections.abc import Sequence

from genericfunc import GenericFunc, generic_func
from schedules.generic.inlining import inline_cheap_stages
from schedules.schedule.schedule import Schedule, create_schedule
from schedules.te.tensor import ComputeOp, Tensor

Outputs = Tensor | Sequence[Tensor]


@generic_func("schedule_injective_from_existing")
def schedule_injective_from_existing(s: Schedule, out: Tensor) -> Schedule:
    """Arranges the loops of the one stage `s[out]`. The default leaves them as they are defined."""
    return s


@generic_func("schedule_injective")
def schedule_injective(outs: Outputs) -> Schedule:
    """Inlines what is cheap to recompute, and hands every stage that is stored to the target's hook."""
    return inline_and_arrange(outs)


def inline_and_arrange(outs: Outputs) -> Schedule:
    schedule = create_schedule(outs)
    inline_cheap_stages(schedule)
    hook = GenericFunc.get("schedule_injective_from_existing")
    for stage in list(schedule.stages):
        if isinstance(stage.op, ComputeOp) and not stage.is_inlined:
            hook(schedule, stage.op.output(0))
    return schedule
