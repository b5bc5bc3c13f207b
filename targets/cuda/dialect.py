"""CUDA C, as NVRTC takes it: with no headers."""

from pathlib import Path

from schedules import dtypes
from schedules.loops import Allocate, Buffer, Kernel, Statement
from targets.codegen import SCALAR_SNIPPETS, Snippets
from targets.cuda import shared_memory
from targets.gpu import GpuDialect, KernelPrinter

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_TYPES = {f"i{bits}": name for bits, name in _INTEGERS.items()}
_TYPES |= {f"u{bits}": f"unsigned {name}" for bits, name in _INTEGERS.items()}
_TYPES |= {"i8": "signed char", "f32": "float", "f64": "double"}
_POOL = "DYNAMIC_SHARED"  # No variable of a user's is given a name like a macro's.

CUDA = GpuDialect(
    snippets=Snippets(
        (Path(__file__).with_name("snippets.h"), SCALAR_SNIPPETS), _TYPES, "static __device__ inline"
    ),
    infinity="__int_as_float(0x7f800000)",
    nan="__int_as_float(0x7fc00000)",
    arrays={"shared": "__shared__ __attribute__((aligned(16))) {}"},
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
        declared = (statement.buffer for statement in kernel.body if isinstance(statement, Allocate))
        self._offsets, self._total = dict[Buffer, int](), 0
        for buffer in (buffer for buffer in declared if buffer.scope == "shared"):
            self._offsets[buffer] = self._total
            self._total += -(-max(buffer.length, 1) * dtypes.bits(buffer.dtype) // 128) * 16
        self._is_dynamic = self._total > shared_memory.MOST_STATIC

    def body(self) -> list[str]:
        if not self._is_dynamic:
            return super().body()
        name = self.kernel.name
        self.routines[f"#define {name} {shared_memory.symbol(name, self._total)}"] = None
        return [f"extern __shared__ __attribute__((aligned(16))) char {_POOL}[];", *super().body()]

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case Allocate(buffer) if self._is_dynamic and buffer in self._offsets:
                pointer = self.pointer(buffer, is_written=True)
                return [
                    f"{pointer}{self.names.declare(buffer)} = ({pointer})({_POOL} + {self._offsets[buffer]});"
                ]
        return super().statement(statement)
