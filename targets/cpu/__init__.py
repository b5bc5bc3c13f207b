"""The CPU back end: generated C, the system's compiler and a thread pool. The heavy parts load on first use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from genericfunc import Target, UnavailableError, register
from targets import Compiler, Device, Facts, get_compiler, get_device, get_facts
from targets.cpu import facts, hardware
from targets.cpu.toolchain import CCompiler
from targets.runtime import HOST, HostKernel, host_lacks, load_on_host

if TYPE_CHECKING:
    from schedules.te import Schedule, Tensor


@get_facts.register("cpu", priority=-100)
def cpu_facts(target: Target) -> Facts:
    return facts.facts_of(target)


@get_compiler.register("cpu", priority=-100)
def cpu_compiler(target: Target) -> Compiler:
    return CCompiler(target)


@get_device.register("cpu", priority=-100)
def cpu_device(target: Target) -> Device:
    if target.index:
        raise UnavailableError(
            f"The target '{target}' asks for another CPU, but all cores are one device. Drop -index."
        )
    facts.check_runs_here(target)
    return HOST


@register("schedules.streams_contractions", "cpu", priority=-100)
def cpu_streams_contractions() -> bool:
    return True


host_lacks.register("cpu", hardware.lacks, priority=-100)


@load_on_host.register("cpu", priority=-100)
def cpu_load(binary: bytes, names: Sequence[str]) -> Sequence[HostKernel]:
    from targets.cpu.library import Library
    from targets.cpu.threads import parallel_for_address

    library = Library(binary)
    return [HostKernel(library, library.address(name), parallel_for_address()) for name in names]


@register("schedule_injective_from_existing", "cpu", priority=-100)
def cpu_injective(s: "Schedule", out: "Tensor") -> "Schedule":
    from targets.cpu.injective import arrange

    arrange(s, out)
    return s


@register("schedule_stencil_from_existing", "cpu", priority=-100)
def cpu_stencil(s: "Schedule", out: "Tensor") -> "Schedule":
    from targets.cpu.stencil import arrange

    arrange(s, out)
    return s


@register("schedule_reduce_from_existing", "cpu", priority=-100)
def cpu_reduce(s: "Schedule", out: "Tensor") -> "Schedule":
    from targets.cpu.reduce import arrange

    arrange(s, out)
    return s


@register("schedule_contraction_from_existing", "cpu", priority=-100)
def cpu_contraction(s: "Schedule", out: "Tensor") -> "Schedule":
    from targets.cpu.contraction import arrange

    arrange(s, out)
    return s


@register("schedule_scan_from_existing", "cpu", priority=-100)
def cpu_scan(s: "Schedule", out: "Tensor") -> "Schedule":
    from targets.cpu.scan import arrange

    arrange(s, out)
    return s
