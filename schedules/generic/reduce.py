"""The schedule of reductions and of chains of them, and the hook that targets override."""

from genericfunc import generic_func
from schedules.generic.arranging import arrange
from schedules.generic.fusion import Outputs
from schedules.schedule.schedule import Schedule
from schedules.te.tensor import Tensor


@generic_func("schedule_reduce_from_existing")
def schedule_reduce_from_existing(s: Schedule, out: Tensor) -> Schedule:
    """Arranges `s[out]`, which is a reduction or reads some a row at a time, and may attach those to it.

    What it leaves alone, as the default does, goes to `schedule_injective_from_existing`.
    """
    return s


@generic_func("schedule_reduce")
def schedule_reduce(outs: Outputs) -> Schedule:
    """Rows, columns and whole tensors; a chain such as softmax or a norm becomes one kernel."""
    return arrange(outs, reductions=True)
