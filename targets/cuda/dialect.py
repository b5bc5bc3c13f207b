"""CUDA C, as NVRTC takes it: with no headers."""

from pathlib import Path

import attrs

from schedules.loops import Allocate, Call, Evaluate, Kernel, Statement
from targets.codegen import SCALAR_SNIPPETS, Snippets
from targets.cuda import shared_memory, warpgroups
from targets.gpu import GpuDialect, KernelPrinter

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_TYPES = {f"i{bits}": name for bits, name in _INTEGERS.items()}
_TYPES |= {f"u{bits}": f"unsigned {name}" for bits, name in _INTEGERS.items()}
_TYPES |= {"i8": "signed char", "f32": "float", "f64": "double"}
_SMALL_BLOCK = 128  # Two of these can each have all the registers that a thread may.

CUDA = GpuDialect(
    snippets=Snippets(
        (Path(__file__).with_name("snippets.h"), SCALAR_SNIPPETS), _TYPES, "static __device__ inline"
    ),
    infinity="__int_as_float(0x7f800000)",
    nan="__int_as_float(0x7fc00000)",
    arrays={
        "shared": "__shared__ __attribute__((aligned(16))) {}",
        "local": "__attribute__((aligned(16))) {}",
    },
    words={4: "unsigned", 8: "uint2", 16: "uint4"},
    barrier="__syncthreads()",
    restrict="__restrict__",
    entry='extern "C" __global__ void __launch_bounds__({threads})',
    open_entry='extern "C" __global__ void',
    indices={
        f"{name}.{axis}": f"{name}.{axis}" for name in ("threadIdx", "blockIdx", "gridDim") for axis in "xyz"
    },
)


class CudaPrinter(KernelPrinter):
    """Carves the shared arrays out of dynamic shared memory if they are too large to declare."""

    def __init__(self, dialect: GpuDialect, kernel: Kernel, index_type: str) -> None:
        super().__init__(dialect, kernel, index_type)
        if self.is_pooled and int(kernel.threads["threadIdx.x"]) <= _SMALL_BLOCK:
            # Shared memory limits such blocks. Unless it is told so, ptxas spills registers to fit more of them.
            self.dialect = attrs.evolve(dialect, entry=dialect.entry.replace("{threads}", "{threads}, 2"))
        self.is_pooled |= self.shared_bytes > shared_memory.MOST_STATIC

    def pool(self) -> str:
        if self.shared_bytes <= shared_memory.MOST_STATIC:
            alignment = max(x.alignment for x in self.kernel.body if isinstance(x, Allocate))
            return f"__shared__ __attribute__((aligned({alignment}))) char SHARED_POOL[{self.shared_bytes}];"
        name = self.kernel.name
        self.routines[f"#define {name} {shared_memory.symbol(name, self.shared_bytes)}"] = None
        # All the kernels of a file declare the same array, so it has the strictest alignment that any may need.
        return "extern __shared__ __attribute__((aligned(1024))) char SHARED_POOL[];"

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case Evaluate(Call(name, operands)) if definition := warpgroups.definition(name):
                self.routines[definition] = None
                return [f"{name}_u32({', '.join(map(self.text, operands))});"]
        return super().statement(statement)
