"""CUDA C, as NVRTC takes it: with no headers."""

from pathlib import Path

from targets.gpu.dialect import GpuDialect
from targets.printer.source import SCALAR_SNIPPETS
from targets.snippets import Snippets

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_TYPES = {f"i{bits}": name for bits, name in _INTEGERS.items()}
_TYPES |= {f"u{bits}": f"unsigned {name}" for bits, name in _INTEGERS.items()}
_TYPES |= {"i8": "signed char", "f32": "float", "f64": "double"}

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
