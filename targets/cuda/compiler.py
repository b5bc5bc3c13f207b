"""Compiles CUDA source to a cubin with NVRTC, which needs neither a card nor a driver."""

import functools
import re
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from genericfunc import Target, UnavailableError
from targets import CompileError, Compiler, Occupancy, Resources, facts
from targets.cuda import cards
from targets.cuda.resources import occupancy, recorded_in, with_report

if TYPE_CHECKING:
    from schedules.loops import Program

# NVRTC's defaults, spelled out because right answers depend on them. CuPy's own RawModule is no use here:
# it needs a driver, and it flushes denormals whatever it is told.
_OPTIONS = ("--std=c++17", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--fmad=false")
_FIRST_WITH_A_CACHE = (12, 9)


class CudaCompiler(Compiler):
    def __init__(self, target: Target) -> None:
        self._target = target
        self.arch = cards.arch(target)
        self.requires = (self.arch,)
        self.options = [f"--gpu-architecture={self.arch}", *_OPTIONS, "--ptxas-options=-v"]
        try:
            _, version, supported = _load_nvrtc()
        except UnavailableError:
            version = "missing"  # `explain` needs only the source, and `compile` says what to install.
        else:
            self._check_arch(version, supported)
            if tuple(map(int, version.split("."))) >= _FIRST_WITH_A_CACHE:
                # A hit in NVRTC's own cache runs no ptxas, and has no report.
                self.options.append("--no-cache")
        self.identity = " ".join([f"NVRTC {version}", *self.options])

    def _check_arch(self, version: str, supported: tuple[int, ...]) -> None:
        spelled = re.fullmatch(r"sm_(\d+)[af]?", self.arch)
        if not spelled or int(spelled[1]) not in supported:
            problem = f"NVRTC {version} cannot compile for {self.arch!r}."
            choices = ", ".join(f"sm_{number}" for number in supported)
            if "arch" in self._target.options:
                raise CompileError(f"{problem} Give -arch one of: {choices}.")
            raise UnavailableError(
                f"{problem} It knows {choices}. Cards before sm_75 need CUDA 12, and the newest need the "
                f"newest NVRTC. {cards.INSTALL_CUPY}"
            )

    def generate(self, program: "Program") -> str:
        from targets.cuda.dialect import CUDA, CudaPrinter
        from targets.gpu import generate

        return generate(program, facts(self._target), CUDA, CudaPrinter)

    def compile(self, source: str) -> bytes:
        nvrtc, _, _ = _load_nvrtc()
        program = nvrtc.createProgram(source, "kernel.cu", [], [])
        try:
            nvrtc.compileProgram(program, self.options)
            # CuPy takes the file's last byte, a zero, for the end of a string, and drops it.
            return with_report(bytes(nvrtc.getCUBIN(program)) + b"\0", nvrtc.getProgramLog(program))
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program).strip()
            raise CompileError(f"NVRTC could not compile for {self.arch}:\n{log or error}") from None
        finally:
            nvrtc.destroyProgram(program)

    def resources(self, binary: bytes, names: Sequence[str]) -> Sequence[Resources]:
        return recorded_in(binary, names)

    def occupancy(self, resources: Resources, threads: int) -> Occupancy | None:
        return occupancy(self.arch, resources, threads)


@functools.cache
def _load_nvrtc() -> tuple[ModuleType, str, tuple[int, ...]]:
    """CuPy's binding, NVRTC's version, and the architectures that it knows."""
    cards.load_cupy()
    try:
        from cupy_backends.cuda.libs import nvrtc

        major, minor = nvrtc.getVersion()
        return nvrtc, f"{major}.{minor}", tuple(nvrtc.getSupportedArchs())
    except (ImportError, OSError, RuntimeError) as error:
        raise UnavailableError(
            f"The cuda target needs NVRTC, which did not load ({error}). {cards.INSTALL_CUPY}"
        ) from error
