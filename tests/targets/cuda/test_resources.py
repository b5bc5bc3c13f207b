"""ptxas's figures, and the occupancy that follows from them."""

import pytest

from genericfunc import Target
from targets import Resources
from targets.backend import ask, get_compiler
from targets.cuda import shared_memory
from targets.cuda.resources import occupancy, recorded_in

SOURCE = f"""
extern "C" __global__ void staged(float *x) {{
    __shared__ float s[1000];
    s[threadIdx.x] = x[threadIdx.x]; __syncthreads(); x[threadIdx.x] = s[999 - threadIdx.x];
}}
extern "C" __global__ void {shared_memory.symbol("indexed", 60000)}(int *x) {{
    volatile int own[64];
    own[x[0]] = 1; x[1] = own[x[2]];
}}
extern "C" __global__ void __launch_bounds__(1024) crowded(volatile float *x) {{
    float own[100];
    _Pragma("unroll") for (int at = 0; at < 100; at++) own[at] = x[at];
    _Pragma("unroll") for (int at = 0; at < 100; at++) x[at] = own[99 - at];
}}
"""


@pytest.mark.nvrtc
@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_each_kernel_has_its_own_figures(arch):
    compiler = ask(get_compiler, Target(f"cuda -arch={arch}"))
    crowded, staged, indexed = compiler.resources(compiler.compile(SOURCE), ["crowded", "staged", "indexed"])
    assert (staged.shared_bytes, staged.stack_bytes, staged.spill_bytes) == (4000, 0, 0)
    assert (indexed.shared_bytes, indexed.stack_bytes, indexed.spill_bytes) == (60000, 256, 0)
    assert staged.registers < crowded.registers <= 64 and crowded.spill_bytes > 0


def test_a_cubin_without_a_report_tells_nothing():
    assert recorded_in(b"\x7fELF", ["old"]) == [Resources()]
    assert occupancy("sm_90", Resources(), 128) is None


@pytest.mark.parametrize(
    ("arch", "registers", "shared", "threads", "expected"),
    [
        ("sm_90", 32, 0, 256, (8, 1, "threads")),
        ("sm_90", 33, 0, 256, (6, 0.75, "registers")),
        ("sm_90", 168, 0, 96, (4, 0.1875, "registers")),
        ("sm_90a", 32, 0, 32, (32, 0.5, "blocks")),
        ("sm_90", 32, 57 << 10, 128, (3, 0.1875, "shared memory")),
        ("sm_89", 32, 48 << 10, 384, (2, 0.5, "shared memory")),
        ("sm_75", 32, 32 << 10, 256, (2, 0.5, "shared memory")),
    ],
)
def test_occupancy_is_set_by_the_scarcest_resource(arch, registers, shared, threads, expected):
    found = occupancy(arch, Resources(registers=registers, shared_bytes=shared), threads)
    assert (found.blocks, found.fraction, found.limit) == expected
