"""Kernels whose sectors and bank conflicts are known."""

import numpy as np
import pytest

import topi
from benchmarks import launches
from genericfunc import Target
from targets.backend import ask, get_compiler
from tests.simulator.counting import count
from tests.simulator.test_kernels import copy, step

pytestmark = pytest.mark.simulator


def counted(body, *, grid=(1,), helpers="", whole=False):
    """One warp in each block. `n` is 4, and `x` is all zeros."""
    import cupy

    source = f"""{helpers}
        extern "C" __global__ void run(int *x, int *y, int n) {{
            __shared__ __align__(16) int s[2048];
            unsigned start = __cvta_generic_to_shared(s);
            int i = threadIdx.x;
            {body}
        }}"""
    module = cupy.cuda.Module()
    module.load(ask(get_compiler, Target("cuda")).compile(source))
    x, y = cupy.asarray(np.zeros((2, 8192), "int32"))
    (launch,) = count(
        lambda: module.get_function("run")(grid, (32,), (x, y, np.int32(4))), whole=whole
    ).launches
    return launch, y.get()


def costs(body, kind, **options):
    traffic = counted(body, **options)[0].traffic[kind]
    return traffic.spent, traffic.least


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        ("x[i]", (4, 4)),
        ("x[i + 1]", (5, 4)),
        ("x[8 * i]", (32, 4)),
        ("x[i / 16]", (1, 1)),
        ("((char *)x)[32 * i]", (32, 1)),
    ],
)
def test_a_request_moves_each_sector_that_it_touches(read, expected):
    assert costs(f"y[i] = {read};", "ld.global") == expected


@pytest.mark.parametrize(
    ("vector", "index", "expected"),
    [
        ("int", "i", (1, 1)),
        ("int", "2 * i", (2, 1)),
        ("int", "32 * i", (32, 1)),
        ("int", "33 * i", (1, 1)),
        ("int", "i / 16 * 32", (2, 1)),  # Lanes that want the same word share a pass.
        ("short", "i", (1, 1)),
        ("int2", "i", (2, 2)),
        ("int2", "i % 2 * 16 + i / 2", (4, 2)),  # The warp fills every bank twice, but each half only some.
        ("int4", "i", (4, 4)),
        ("int4", "i % 4 * 8 + i / 4", (16, 4)),
        ("int4", "8 * i", (32, 4)),
    ],
)
def test_wide_accesses_conflict_within_a_half_or_a_quarter_of_the_warp(vector, index, expected):
    body = f"(({vector} *)s)[{index}] = (({vector} *)x)[i]; __syncthreads(); y[i] = s[n];"
    assert costs(body, "st.shared") == expected


@pytest.mark.parametrize(
    ("matrices", "pitch", "expected"), [(4, 128, (32, 4)), (4, 144, (4, 4)), (1, 64, (4, 1))]
)
def test_ldmatrix_counts_by_its_matrices(matrices, pitch, expected):
    body = f"""asm volatile("ldmatrix.sync.aligned.m8n8.x{matrices}.shared.b16 "
        "{{{", ".join(f"%{at}" for at in range(matrices))}}}, [%{matrices}];"
        : {", ".join(f'"=r"(y[{at}])' for at in range(matrices))} : "r"(start + {pitch} * i));"""
    assert costs(body, "ldmatrix.shared") == expected


def test_an_asynchronous_copy_counts_on_both_sides_and_its_zeros_on_one():
    launch, _ = counted(copy("8 * i", "x + 8 * i", 16, "i < 16 ? 16 : 0") + step("wait_all"))
    assert (launch.sectors.spent, launch.sectors.least, launch.sectors.widths) == (16, 8, {16})
    assert (launch.passes.spent, launch.passes.least) == (8, 4)
    assert launch.instructions == {"cp.async"}


ROLLED = '_Pragma("unroll 1") for'
STORE = "__device__ __noinline__ void store(int *p) { *p = 1; }"


@pytest.mark.parametrize(
    "body",
    [
        # In each trip a different quarter of the lanes fills one sector. By their visits, all would be in one request.
        f"{ROLLED} (int t = 0; t < n; t++) if (i % 4 == t) y[64 * t + i / 4] = 1;",
        f"{ROLLED} (int t = 0; t < n; t++) if (i % 4 == t) store(y + 64 * t + i / 4);",
    ],
)
def test_lanes_that_skip_a_trip_are_not_in_its_request(body):
    assert costs(body, "st.global", helpers=STORE) == (4, 4)
    assert costs(body.replace("i / 4", "i / 4 % 2"), "st.global", helpers=STORE) == (4, 4)


def test_lanes_meet_again_after_loops_of_different_lengths():
    body = f"{ROLLED} (int t = 0; t < n; t++) {ROLLED} (int u = 0; u <= i / 16; u++) y[64 * t + 32 * u + i % 16] = 1;"
    assert costs(body, "st.global") == (16, 16)


def test_only_the_middle_block_runs_unless_all_are_asked_for_or_they_are_few():
    body = "y[blockIdx.y * 81 + blockIdx.x] = __shfl_xor_sync(~0u, 1, 1); if (n < 0) atomicAdd(y, 1);"
    launch, y = counted(body, grid=(81, 29))
    assert np.flatnonzero(y).tolist() == [14 * 81 + 40]
    assert (launch.blocks, launch.block, launch.instructions) == (81 * 29, (32, 1, 1), {"shfl"})
    whole, y = counted(body, grid=(81, 29), whole=True)
    assert y.sum() == 81 * 29 and whole == launch
    assert counted(body, grid=(5, 3))[1].sum() == 15


def test_a_fault_says_how_to_count_such_work():
    with pytest.raises(RuntimeError, match="whole=True"):
        counted("y[i - 1000000] = 1;")


def test_a_call_has_the_resources_that_explain_shows():
    import cupy

    x = cupy.asarray(np.ones((64, 64), "float32"))
    counts = count(lambda: topi.exp(x))
    ((launch,), (told,)) = counts.launches, topi.exp.explain(x).launches
    assert (launch.name, launch.grid, launch.resources) == (told.kernel, told.grid, told.resources)
    assert launch.resources.registers > 0 and counts.calls["launches"] == 1


def test_the_benchmark_names_the_floors_that_a_case_misses(monkeypatch, capsys, tmp_path):
    case = launches.Case(launches.on(topi.negative, (64, 64)), instructions=["mma"])
    monkeypatch.setattr(launches, "CASES", {"negative": case})
    launches.main(["neg", "--save", str(tmp_path)])
    assert capsys.readouterr().out.endswith("floors missed: no mma\n")
    assert "__global__" in (tmp_path / "negative.0.cu").read_text()
    assert ".entry" in (tmp_path / "negative.0.ptx").read_text()
