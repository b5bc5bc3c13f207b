"""The OpenCL compiler, which stops at source: only a device's own driver can take it further."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from genericfunc import Error, Target
from targets import Compiler, Resources, facts
from targets.opencl import drivers

if TYPE_CHECKING:
    from schedules.loops import Program


class OpenCLCompiler(Compiler):
    identity = "OpenCL C 1.2 source"

    def __init__(self, target: Target) -> None:
        self._target, self._facts = target, facts(target)
        needs = drivers.WITHOUT_WORKAROUND.items()
        self.requires = tuple(need for feature, need in needs if feature not in self._facts.features)

    def generate(self, program: "Program") -> str:
        from targets.gpu import generate
        from targets.opencl import pocl
        from targets.opencl.dialect import dialect_for

        printers = {"pocl": pocl.printer_for, "intel_cpu": pocl.printer_for_intel}
        printer_for = next((printers[name] for name in printers if name in self._facts.features), None)
        return generate(program, self._facts, dialect_for(self._facts), printer_for)

    def compile(self, source: str) -> bytes:
        return source.encode()

    def resources(self, binary: bytes, names: Sequence[str]) -> Sequence[Resources]:
        """Only a driver knows, once it has built the kernels. OpenCL has no word for registers or spills."""
        try:
            drivers.hardware_at(index := self._target.index or 0)  # It raises if PyOpenCL is missing.
            from targets.opencl.device import device_at
            from targets.opencl.kernels import already_built

            device = device_at(index)
            kernels = already_built(device.handle, binary.decode(), names) or device.load(binary, names)
        except Error:  # There is no driver, or the source is for another device.
            return super().resources(binary, names)
        return [kernel.resources for kernel in kernels]
