"""The schedules that CUDA and OpenCL share."""

from typing import TYPE_CHECKING

from genericfunc import register
from targets.gpu.instructions import dot_instruction, matrix_instruction

if TYPE_CHECKING:
    from schedules.te import Schedule, Tensor

__all__ = ["dot_instruction", "matrix_instruction"]


@register("schedules.max_parameter_bytes", "gpu", priority=-100)
def gpu_max_parameter_bytes() -> int | None:
    from targets.machine import facts

    return facts().max_parameter_bytes


@register("schedule_injective_from_existing", "gpu", priority=-100)
def gpu_injective(s: "Schedule", out: "Tensor") -> "Schedule":
    from targets.gpu.injective import arrange

    arrange(s, out)
    return s


@register("schedule_reduce_from_existing", "gpu", priority=-100)
def gpu_reduce(s: "Schedule", out: "Tensor") -> "Schedule":
    from targets.gpu.reduce import arrange

    arrange(s, out)
    return s


@register("schedule_contraction_from_existing", "gpu", priority=-100)
def gpu_contraction(s: "Schedule", out: "Tensor") -> "Schedule":
    from targets.gpu.contraction import arrange

    arrange(s, out)
    return s
