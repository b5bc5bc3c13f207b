"""The three things that a back end registers: its facts, its compiler and its device."""

import abc
from typing import TYPE_CHECKING, Any

import attrs

from genericfunc import Target, UnavailableError, generic_func
from targets.device import Device, View

if TYPE_CHECKING:
    from collections.abc import Sequence

    from schedules.lowering.loops import Program
    from schedules.te import Schedule, Tensor, Var


@attrs.frozen(kw_only=True)
class Facts:
    """What schedules and printers may know about the hardware behind a target."""

    model: str = ""
    cores: int = 1
    """Threads that a CPU kernel may use, or a device's compute units."""
    vector_bytes: int = 0
    """The width of explicit vectors; 0 where generated code has none."""
    cache_bytes: tuple[int, ...] = ()
    """The data caches, nearest first."""
    features: frozenset[str] = frozenset()
    """Optional abilities in lower case, such as ``avx2`` or ``fp64``."""
    max_num_threads: int = 1
    thread_warp_size: int = 1
    max_shared_memory_per_block: int = 0


class Compiler(abc.ABC):
    """Turns loops into source, and source into bytes that a device can load. It needs no device."""

    identity: str
    """All that the bytes depend on beside the source: the compiler's version, its flags, the hardware."""
    requires: tuple[str, ...] = ()
    """What the bytes need of the hardware, in words that the same back end's `Device.lacks` knows."""

    def lower(
        self, schedule: "Schedule", args: "Sequence[Tensor | Var]", name: str, facts: Facts
    ) -> "Program":
        """The loops that `generate` is given."""
        from schedules import lower  # Making a target loads this module, and must stay quick.

        warp_size = facts.thread_warp_size if "shuffle" in facts.features else 1
        return lower(schedule, args, name, vector_bytes=facts.vector_bytes, warp_size=warp_size)

    @abc.abstractmethod
    def generate(self, program: "Program") -> str:
        """Source with one entry point for each of the program's kernels, under that kernel's name."""

    @abc.abstractmethod
    def compile(self, source: str) -> bytes: ...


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
def find_device(array: Any) -> Device | None:
    """The device of one of a library's own arrays. Its override, and its entry point, bear the library's name."""
    return None


@generic_func("targets.import_dlpack")
def import_dlpack(array: Any) -> View:
    """The view of a DLPack array that is not on the host. The key is that of the kind whose device holds it."""
    raise BufferError(f"no back end takes arrays from the DLPack device {array.__dlpack_device__()}.")


def ask(function: Any, target: Target, *arguments: Any) -> Any:
    """Calls a back end's function. The kind chooses it, so that ``-keys=`` never changes the back end."""
    return function.resolve(Target(target.kind.name))(target, *arguments)
