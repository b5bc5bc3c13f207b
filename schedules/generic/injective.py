"""The schedule of elementwise work, stencils, gathers and transpositions, and the hook that targets override."""

from genericfunc import generic_func
from schedules.generic.arranging import arrange
from schedules.generic.fusion import Outputs
from schedules.schedule.schedule import Schedule
from schedules.te.tensor import Tensor


@generic_func("schedule_injective_from_existing")
def schedule_injective_from_existing(s: Schedule, out: Tensor) -> Schedule:
    """Arranges the loops of the one stage `s[out]`. The default leaves them as they are defined."""
    return s


@generic_func("schedule_injective")
def schedule_injective(outs: Outputs) -> Schedule:
    """Inlines what is cheap to recompute, and hands every stage that is stored to the target's hook."""
    return arrange(outs)
