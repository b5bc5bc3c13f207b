"""The schedule of library calls and what surrounds them."""

from genericfunc import generic_func
from schedules.generic.arranging import arrange
from schedules.generic.fusion import Outputs
from schedules.schedule.schedule import Schedule


@generic_func("schedule_extern")
def schedule_extern(outs: Outputs) -> Schedule:
    """Leaves each `te.extern` as it is, and hands every stored stage around it to the target's hooks.

    No back end overrides this: `schedule_injective_from_existing`, and the hooks for any reductions, carry
    all that differs between them.
    """
    return arrange(outs, reductions=True, contractions=True)
