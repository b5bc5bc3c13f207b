"""The three things that a back end registers: its facts, its compiler and its device.

These generic functions are for back ends to override. The framework chooses the override by the kind of the
target that it passes, whichever is in scope; to do the same, call ``get_device.resolve(target)(target)``.
"""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from genericfunc import GenericFunc, InvalidValueError, Target, UnavailableError, generic_func
from genericfunc.target import TargetLike

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from contextlib import AbstractContextManager

    from schedules.ir.program import Program
    from schedules.te import Schedule, Tensor, Var
    from targets.runtime.device import Device, View

_Result = TypeVar("_Result")


@attrs.frozen(kw_only=True)
class Facts:
    """What schedules and printers may know about the hardware behind a target. Every field has a default."""

    model: str = ""
    """The hardware's name, for people and for tuning records. No choice of code depends on it."""
    cores: int = 1
    """Threads that a CPU kernel may use, or a device's compute units."""
    vector_bytes: int = 0
    """The width of explicit vectors; 0 where generated code has none."""
    cache_bytes: tuple[int, ...] = ()
    """The sizes of the data caches, nearest first; empty if they are unknown."""
    features: frozenset[str] = frozenset()
    """Optional abilities in lower case, such as ``avx2`` or ``fp64``. With ``shuffle``, a warp's threads can
    exchange values without shared memory."""
    max_num_threads: int = 1
    """The most threads in a block."""
    thread_warp_size: int = 1
    """How many of a block's threads run in step."""
    max_shared_memory_per_block: int = 0
    """The bytes of shared memory that a block may use."""
    max_shared_memory_on_request: int = 0
    """The bytes that it may use if it asks for more, as a tiled product does; 0 if it cannot."""
    max_parameter_bytes: int | None = None
    """The most that one kernel's arguments may take up; None if there is no limit."""
    keeps_denormals: bool = True
    """False if float32 arithmetic may take a denormal number for zero."""
    rounds_division: bool = True
    """Whether the hardware's own float32 division and square root are correctly rounded."""


@attrs.frozen(kw_only=True)
class Resources:
    """What a compiled kernel needs of a GPU. A figure is None if the back end does not tell it."""

    registers: int | None = None
    """For each thread."""
    shared_bytes: int | None = None
    """For each block."""
    stack_bytes: int | None = None
    """Each thread's own memory outside registers: its spills, and the arrays that it indexes at run time."""
    spill_bytes: int | None = None
    """What the kernel's code stores for want of registers."""

    def __str__(self) -> str:
        figures = {
            "registers": self.registers,
            "B shared": self.shared_bytes,
            "B stack": self.stack_bytes,
            "B spilled": self.spill_bytes,
        }
        return ", ".join(f"{figure:,} {unit}" for unit, figure in figures.items() if figure is not None)


@attrs.frozen(kw_only=True)
class Occupancy:
    """How full a kernel can keep one of a GPU's multiprocessors, given enough blocks."""

    blocks: int
    """How many it holds at once."""
    fraction: float
    """Their share of the most warps that it can hold."""
    limit: str
    """What there is no room for more of: ``"threads"``, ``"blocks"``, ``"registers"`` or ``"shared memory"``."""

    def __str__(self) -> str:
        return f"occupancy {self.fraction:.0%}, limited by {self.limit}"


class Compiler(abc.ABC):
    """Turns loops into source, and source into bytes that a device can load. It needs no device."""

    identity: str
    """All that the bytes depend on beside the source: the compiler's version, its flags, the hardware."""
    requires: tuple[str, ...] = ()
    """What the bytes need of the hardware, in words that the same back end's `Device.lacks` knows."""

    def lower(self, schedule: Schedule, args: Sequence[Tensor | Var], name: str, facts: Facts) -> Program:
        """The loops that `generate` is given."""
        from schedules import lower  # Making a target loads this module, and must stay quick.

        warp_size = facts.thread_warp_size if "shuffle" in facts.features else 1
        has_blocks = facts.max_num_threads > 1 or facts.max_shared_memory_per_block > 0
        threads = facts.max_num_threads if has_blocks else None
        return lower(
            schedule, args, name, vector_bytes=facts.vector_bytes, warp_size=warp_size, block_threads=threads
        )

    @abc.abstractmethod
    def generate(self, program: Program) -> str:
        """Source with one entry point for each of the program's kernels, under that kernel's name.

        Raises `UnsupportedError` for what the device cannot do, and an operator then falls back to the CPU.
        """

    @abc.abstractmethod
    def compile(self, source: str) -> bytes:
        """What `Device.load` takes; the kernel cache keeps it. Raises `CompileError` if the source is refused."""

    def resources(self, binary: bytes, names: Sequence[str]) -> Sequence[Resources]:
        """What each of these kernels in `binary` needs, for `explain`. By default nothing is known."""
        return [Resources() for _ in names]

    def occupancy(self, resources: Resources, threads: int) -> Occupancy | None:
        """That of a kernel with so many threads in a block; None, as by default, if it is not known."""
        return None


def _no_back_end(target: Target) -> UnavailableError:
    return UnavailableError(
        f"The kind {target.kind.name!r} has no back end, so it serves dispatch alone. Give it a parent that "
        "has one, or register overrides of targets.get_compiler and targets.get_device for it."
    )


@generic_func("targets.get_facts")
def get_facts(target: Target) -> Facts:
    """The target's facts: from its options, else from the hardware, else from its kind's defaults."""
    return Facts()


@generic_func("targets.get_compiler")
def get_compiler(target: Target) -> Compiler:
    """The target's compiler. Raises `UnavailableError`, with the cause and the cure, if there is none."""
    raise _no_back_end(target)


@generic_func("targets.get_device")
def get_device(target: Target) -> Device:
    """The target's device, the same object each time. Raises `UnavailableError` if it cannot start."""
    raise _no_back_end(target)


@generic_func("targets.find_device")
def find_device(array: object) -> Device | None:
    """The device of one of a library's own arrays. Its override, and its entry point, bear the library's name."""
    return None


@generic_func("targets.import_dlpack")
def import_dlpack(array: Any) -> View:
    """The view of a DLPack array that is not on the host.

    The key of an override, and its entry point, is DLPack's name for the type of device in lower case, such as
    ``cuda``, ``rocm``, ``metal``, ``oneapi`` or ``extdev``.
    """
    raise BufferError(f"no back end takes arrays from the DLPack device {array.__dlpack_device__()}.")


@generic_func("targets.import_cuda_interface")
def import_cuda_interface(array: object, interface: Mapping[str, Any]) -> View:
    """The view of an array that has only this ``__cuda_array_interface__``."""
    raise UnavailableError(f"No back end takes a {type(array).__name__}, which lies on a CUDA card.")


@generic_func("targets.use_stream")
def use_stream(target: Target, stream: object) -> AbstractContextManager[object]:
    """Inside, work on the target's device goes to a stream that a user has named."""
    raise InvalidValueError(f"'{target}' has no streams to choose from, so stream= must be None.")


def ask(function: GenericFunc[..., _Result], target: Target, *more: object) -> _Result:
    """Calls a back end's function. The kind chooses it, so that ``-keys=`` never changes the back end."""
    return function.resolve(Target(target.kind.name))(target, *more)


def or_current(target: TargetLike | None) -> Target:
    """`target`, else the current one, else the CPU."""
    return Target(target) if target is not None else Target.current() or Target("cpu")


def facts(target: TargetLike | None = None) -> Facts:
    """Vector width, caches, cores and limits: from the target's options, else from the real hardware."""
    return ask(get_facts, or_current(target))


def for_key(function: GenericFunc[..., _Result], key: str) -> Callable[..., _Result]:
    """The override for one key, which need not be any kind's, with that key's plugins loaded."""
    return function.resolve(Target({"kind": "reference", "keys": [key]}))
