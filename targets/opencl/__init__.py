"""The OpenCL back end. Importing it registers it; PyOpenCL loads only when hardware is asked about."""

from genericfunc import Target
from targets import Compiler, Device, Facts, find_device, get_compiler, get_device, get_facts
from targets.gpu import has_atomics
from targets.opencl import compiler, drivers


@get_facts.register("opencl", priority=-100)
def opencl_facts(target: Target) -> Facts:
    return drivers.facts(target)


@get_compiler.register("opencl", priority=-100)
def opencl_compiler(target: Target) -> Compiler:
    return compiler.OpenCLCompiler(target)


@has_atomics.register("opencl", priority=-100)
def opencl_has_atomics() -> bool:
    return True


@get_device.register("opencl", priority=-100)
def opencl_device(target: Target) -> Device:
    index = target.index or 0
    drivers.refuse_after_fork()
    # Asked first, as it explains a missing PyOpenCL, which the next import would only trip over.
    drivers.hardware_at(index)

    from targets.opencl.device import device_at

    return device_at(index)


@find_device.register("pyopencl", priority=-100)
def pyopencl_device(array: object) -> Device | None:
    from pyopencl.array import Array

    from targets.opencl.device import device_of

    return device_of(array) if isinstance(array, Array) else None
