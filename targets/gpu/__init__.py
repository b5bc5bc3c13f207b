"""The schedules that CUDA and OpenCL share."""

from typing import TYPE_CHECKING

from genericfunc import register

if TYPE_CHECKING:
    from schedules.te import Schedule, Tensor


@register("schedule_injective_from_existing", "gpu", priority=-100)
def gpu_injective(s: "Schedule", out: "Tensor") -> "Schedule":
    from targets.gpu.injective import arrange

    arrange(s, out)
    return s
