"""The schedule of contractions, and the hook that targets override."""

from genericfunc import generic_func
from schedules.generic.arranging import arrange
from schedules.generic.fusion import Outputs
from schedules.schedule.schedule import Schedule
from schedules.te.tensor import Tensor


@generic_func("schedule_contraction_from_existing")
def schedule_contraction_from_existing(s: Schedule, out: Tensor) -> Schedule:
    """Arranges the contraction `s[out]`, and may take in the elementwise stages before and after it.

    What it leaves alone, as the default does, is scheduled as any other reduction.
    """
    return s


@generic_func("schedule_contraction")
def schedule_contraction(outs: Outputs) -> Schedule:
    """Reductions over two operands that each lack an output axis: products, convolutions, distances."""
    return arrange(outs, reductions=True, contractions=True)
