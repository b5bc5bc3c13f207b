"""Random definitions under random schedules. ``STRESS=1`` runs more, and ``RANDOM_PROGRAMS=2000`` so many."""

import os
import platform
from pathlib import Path

import pytest

from tests.conftest import CARD_SIZED_OPENCL
from tests.random_programs.arrangements import check
from tests.random_programs.overrides import check_override
from tests.random_programs.pipelines import check_pipeline
from tests.random_programs.recurrences import Recurrence
from tests.random_programs.sanitizers import needs_gcc, settings_for

pytestmark = pytest.mark.long

COUNT = int(os.environ.get("RANDOM_PROGRAMS", "200" if os.environ.get("STRESS") else "60"))
BRANCH_AFTER_BARRIERS = 219  # A seed whose kernel PoCL miscompiles without our workaround.
WIDER_THAN_A_REGISTER = 10155, 10659  # Seeds with vectors that no single instruction takes.
BLENDS_A_NEW_REGISTER = 10443  # One that gcc gets wrong unless the register starts out defined.
SPECS = [
    "cpu",
    pytest.param(CARD_SIZED_OPENCL, marks=pytest.mark.opencl, id="opencl"),
    pytest.param("cuda", marks=pytest.mark.cuda),
]
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("seed", sorted({*range(COUNT), *WIDER_THAN_A_REGISTER, BLENDS_A_NEW_REGISTER}))
def test_on_the_cpu(seed):
    is_narrow = seed % 3 == 0 and platform.machine() == "x86_64"
    check(seed, f"cpu -mattr=-{'avx512f' if seed % 2 else 'avx'}" if is_narrow else "cpu")


@pytest.mark.opencl
@pytest.mark.parametrize("seed", sorted({*range(COUNT, COUNT + COUNT // 2), BRANCH_AFTER_BARRIERS}))
def test_on_opencl(seed):
    check(seed, CARD_SIZED_OPENCL)


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(COUNT, 2 * COUNT))
def test_on_cuda(seed):
    check(seed, "cuda")


@pytest.mark.parametrize("seed", range(COUNT // 6))
@pytest.mark.parametrize("spec", SPECS)
def test_scans_and_scatters(spec, seed):
    check(seed, spec, kind=Recurrence)


@pytest.mark.parametrize("seed", range(COUNT // 10))
@pytest.mark.parametrize("spec", SPECS)
def test_image_pipelines(spec, seed):
    check_pipeline(seed, spec)


@pytest.mark.parametrize("seed", range(COUNT // 7))
@pytest.mark.parametrize("spec", SPECS)
def test_the_override_that_ranks_first_is_reached(spec, seed):
    check_override(seed, spec)


@pytest.mark.opencl
def test_the_simulator_finds_no_stray_access_and_no_race(oclgrind):
    script = f"""
from tests.random_programs.arrangements import check
from tests.random_programs.recurrences import Recurrence
for seed in range(5000, {5000 + COUNT // 3}):
    check(seed, "opencl", 200_000)
for seed in range(5000, {5000 + COUNT // 20}):
    check(seed, "opencl", 200_000, Recurrence)
"""
    assert oclgrind(script) == ""


@pytest.mark.opencl
def test_the_simulator_would_report_a_stray_access(oclgrind):
    script = """
import pyopencl as cl
context = cl.create_some_context(interactive=False)
program = cl.Program(context, "__kernel void stray(__global int *x) { x[5] = 1; }").build()
program.stray(cl.CommandQueue(context), (1,), None, cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)).wait()
"""
    assert "Invalid write" in oclgrind(script)


@pytest.mark.opencl
def test_the_simulator_finds_no_fault_in_the_generic_schedules(oclgrind):
    script = """
from tests.schedules.generic.test_by_structure import check_case
for case in ("distances", "nearest", "grouped", "rms_norm", "argmax", "column_norms"):
    check_case(case, "opencl")
"""
    assert oclgrind(script) == ""


@pytest.fixture
def sanitized(python):
    """Runs a script whose kernels end the process at their first stray access or undefined operation."""
    return lambda source: python(source, PYTHONPATH=str(ROOT), **settings_for("address,undefined"))


@needs_gcc
def test_the_sanitizers_find_no_stray_access_and_nothing_undefined(sanitized):
    sanitized(f"""
        from tests.random_programs.arrangements import check
        from tests.random_programs.pipelines import check_pipeline
        from tests.random_programs.recurrences import Recurrence
        from tests.schedules.generic.test_by_structure import check_case
        for seed in range(7000, {7000 + COUNT // 10}):
            check(seed, "cpu")
        for seed in range(7000, {7000 + COUNT // 30}):
            check(seed, "cpu", kind=Recurrence)
            check_pipeline(seed, "cpu")
        for case in ("distances", "rms_norm"):
            check_case(case, "cpu")
    """)


@needs_gcc
@pytest.mark.parametrize(
    ("statement", "finding"),
    [("y[0] = x[1000];", "heap-buffer-overflow"), ("y[0] = 1 << (int)(99 * x[0]);", "shift exponent")],
)
def test_the_sanitizers_would_report_a_fault(sanitized, statement, finding):
    with pytest.raises(AssertionError, match=finding):
        sanitized(f"""
            import numpy as np, targets
            from schedules import te
            x = te.placeholder((1000,), name="x")
            y = te.compute((1000,), lambda i: x[i] + 1, "y")
            s = te.create_schedule(y)
            s[y].tensorize(y.op.axis[0], te.intrinsic(y, "{statement}"))
            targets.build(s, [x, y], "cpu")(np.ones(1000, "float32"), np.ones(1000, "float32"))
        """)
