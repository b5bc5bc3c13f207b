"""Reductions within a warp. With no card, the same loops run on a simulator, and exchange through shared memory."""

import attrs
import pytest

import targets
from genericfunc import Target
from schedules import lower, schedule_auto
from schedules.ir.expr import ZERO, Call, Var
from schedules.ir.loops import BARRIER, Allocate, Buffer, For, Let, Load, Store
from schedules.ir.promotion import convert
from targets.opencl.compiler import OpenCLCompiler
from tests.schedules.generic.test_by_structure import CASES, check_case

ROWS = ["rms_norm", "argmax", "short_rows", "long_rows"]


def through_shared_memory(kernel):
    """Every thread must reach the barriers, as every thread of a warp must reach a shuffle."""
    width, height = (kernel.threads.get(f"threadIdx.{axis}", convert(1)) for axis in "xy")

    def change(block):
        result = []
        for statement in block:
            match statement:
                case Let(variable, Call("shuffle", (value, distance))):
                    slots = Buffer("slots", value.dtype, (width * height,), scope="shared")
                    x, y, theirs = (
                        Var("x"),
                        Var("y"),
                        Buffer("theirs", value.dtype, (convert(1),), scope="local"),
                    )
                    own = y * width + x
                    other = own + distance - own // distance % 2 * 2 * distance
                    steps = (
                        Store(slots, own, value),
                        BARRIER,
                        Store(theirs, ZERO, Load(slots, other)),
                        BARRIER,
                    )
                    threads = For(
                        y, ZERO, height, (For(x, ZERO, width, steps, "threadIdx.x"),), "threadIdx.y"
                    )
                    result += [Allocate(slots), Allocate(theirs), threads, Let(variable, Load(theirs, ZERO))]
                case _:
                    result.append(statement.with_blocks(change))
        return tuple(result)

    changed = attrs.evolve(kernel, body=change(kernel.body))
    return attrs.evolve(changed, threads={**kernel.threads, "threadIdx.y": height})


def simulate():
    def lowered(self, schedule, args, name, *_):
        return lower(schedule, args, name, warp_size=32).map_kernels(through_shared_memory)

    OpenCLCompiler.lower = lowered
    for case in ROWS:
        assert "slots" in check_case(case, "opencl").source


@pytest.mark.opencl
def test_whole_warps_reach_each_shuffle_and_get_the_right_answer(oclgrind):
    assert oclgrind("from tests.targets.cuda.test_shuffles import simulate\nsimulate()") == ""


@pytest.mark.nvrtc
@pytest.mark.parametrize("case", ROWS)
def test_the_threads_of_a_row_join_by_shuffles(case):
    args = CASES[case]()
    with Target("cuda -arch=sm_80"):
        source = targets.build(schedule_auto(args[-1]), args).source
    assert "__shfl_xor_sync" in source
    assert case != "short_rows" or "__syncthreads" not in source


@pytest.mark.cuda
@pytest.mark.parametrize("case", ROWS)
def test_shuffles_are_right_on_a_card(case):
    assert "__shfl_xor_sync" in check_case(case, "cuda").source
