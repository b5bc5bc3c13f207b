"""The CUDA back end. Importing it registers it; CuPy loads only when a card or the compiler is asked for."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from genericfunc import Target
from targets import (
    Compiler,
    Device,
    Facts,
    View,
    find_device,
    get_compiler,
    get_device,
    get_facts,
    import_cuda_interface,
    import_dlpack,
    use_stream,
)
from targets.cuda import cards, compiler
from targets.gpu import dot_instruction, has_atomics, matrix_instruction

if TYPE_CHECKING:
    from schedules.te import Intrinsic


@get_facts.register("cuda", priority=-100)
def cuda_facts(target: Target) -> Facts:
    return cards.facts(target)


@get_compiler.register("cuda", priority=-100)
def cuda_compiler(target: Target) -> Compiler:
    return compiler.CudaCompiler(target)


@get_device.register("cuda", priority=-100)
def cuda_device(target: Target) -> Device:
    index = target.index or 0
    cards.card_at(index)

    from targets.cuda.device import device_at

    return device_at(index)


@find_device.register("cupy", priority=-100)
def cupy_device(array: object) -> Device | None:
    import cupy

    from targets.cuda.device import device_of

    return device_of(array) if isinstance(array, cupy.ndarray) else None


@import_dlpack.register("cuda", priority=-100)
def cuda_dlpack(array: object) -> View:
    taken = cards.load_cupy().from_dlpack(array)

    from targets.cuda.device import device_of

    view = device_of(taken).unwrap(taken)
    assert view is not None
    return view


@import_cuda_interface.register("cuda", priority=-100)
def cuda_interface(array: object, interface: Mapping[str, Any]) -> View:
    cards.card_at(0)

    from targets.cuda import exchange

    return exchange.take(array, interface)


@use_stream.register("cuda", priority=-100)
def cuda_stream(target: Target, stream: object) -> AbstractContextManager[object]:
    from targets.cuda import exchange

    return exchange.using(target.index or 0, stream)


@has_atomics.register("cuda", priority=-100)
def cuda_has_atomics() -> bool:
    return True


@matrix_instruction.register("cuda", priority=-100)
def cuda_matrix_instruction(dtype: str) -> "Intrinsic | None":
    from targets.cuda.tensor_cores import mma

    return mma(dtype) if _capability() >= 80 else None


@dot_instruction.register("cuda", priority=-100)
def cuda_dot_instruction(first: str, second: str) -> str | None:
    if _capability() < 61:
        return None
    signs = ".".join("u32" if dtype == "uint8" else "s32" for dtype in (first, second))
    return f'asm("dp4a.{signs} %0, %1, %2, %0;" : "+r"({{sum}}) : "r"({{a}}), "r"({{b}}));'


def _capability() -> int:
    return cards.capability(Target.current(allow_none=False))
