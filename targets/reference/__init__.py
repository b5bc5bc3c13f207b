"""The reference back end: NumPy evaluates the definition, and the schedule is ignored."""

from genericfunc import Target
from targets import Compiler, Device, get_compiler, get_device
from targets.runtime import HOST


@get_compiler.register("reference", priority=-100)
def reference_compiler(target: Target) -> Compiler:
    from targets.reference.backend import Interpreter

    return Interpreter()


@get_device.register("reference", priority=-100)
def reference_device(target: Target) -> Device:
    return HOST
