"""The OpenCL compiler, which stops at source: only a device's own driver can take it further."""

from typing import TYPE_CHECKING

from genericfunc import Target
from targets import Compiler, facts
from targets.opencl.drivers import WITHOUT_WORKAROUND

if TYPE_CHECKING:
    from schedules.loops import Program


class OpenCLCompiler(Compiler):
    identity = "OpenCL C 1.2 source"

    def __init__(self, target: Target) -> None:
        self._facts = facts(target)
        needs = WITHOUT_WORKAROUND.items()
        self.requires = tuple(need for feature, need in needs if feature not in self._facts.features)

    def generate(self, program: "Program") -> str:
        from targets.gpu import generate
        from targets.opencl import pocl
        from targets.opencl.dialect import dialect_for

        printer_for = pocl.printer_for if "pocl" in self._facts.features else None
        return generate(program, self._facts, dialect_for(self._facts), printer_for)

    def compile(self, source: str) -> bytes:
        return source.encode()
