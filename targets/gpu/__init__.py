"""What GPUs share: the schedule hooks, which load on first use, and the printing of kernels bound to threads."""

from typing import TYPE_CHECKING

from genericfunc import register
from targets import facts
from targets.gpu.instructions import dot_instruction, matrix_instruction
from targets.gpu.limits import facts_for, has_atomics
from targets.lazy import lazy_exports

if TYPE_CHECKING:
    from schedules.te import Schedule, Tensor
    from targets.gpu.dialect import GpuDialect, KernelPrinter, generate
    from targets.gpu.multipliers import WarpInstruction
    from targets.gpu.sort import can_sort, sort_rows
else:
    __getattr__ = lazy_exports(__name__, "gpu.dialect", "gpu.multipliers", "gpu.sort")

__all__ = [
    "GpuDialect", "KernelPrinter", "WarpInstruction", "can_sort", "dot_instruction", "facts_for", "generate",
    "has_atomics",
    "matrix_instruction", "sort_rows",
]  # fmt: skip


@register("schedules.max_parameter_bytes", "gpu", priority=-100)
def gpu_max_parameter_bytes() -> int | None:
    return facts().max_parameter_bytes


@register("schedules.streams_contractions", "gpu", priority=-100)
def gpu_streams_contractions() -> bool:
    return True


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


@register("schedule_scan_from_existing", "gpu", priority=-100)
def gpu_scan(s: "Schedule", out: "Tensor") -> "Schedule":
    from targets.gpu.scan import arrange

    arrange(s, out)
    return s


@register("schedule_scatter_from_existing", "gpu", priority=-100)
def gpu_scatter(s: "Schedule", out: "Tensor") -> "Schedule":
    from targets.gpu.scatter import arrange

    arrange(s, out)
    return s
