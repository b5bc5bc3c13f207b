"""The CUDA back end. Importing it registers it; CuPy loads only when a card or the compiler is asked for."""

from genericfunc import Target
from targets.backend import Compiler, Facts, get_compiler, get_device, get_facts
from targets.cuda import cards, compiler
from targets.device import Device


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
