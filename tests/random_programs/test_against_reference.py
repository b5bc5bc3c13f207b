"""Random definitions under random schedules. ``RANDOM_PROGRAMS=2000`` asks for a longer run."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import require
from tests.random_programs.arrangements import check

COUNT = int(os.environ.get("RANDOM_PROGRAMS", "60"))
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("seed", range(COUNT))
def test_on_the_cpu(seed):
    is_narrow = seed % 3 == 0 and platform.machine() == "x86_64"
    check(seed, f"cpu -mattr=-{'avx512f' if seed % 2 else 'avx'}" if is_narrow else "cpu")


@pytest.mark.opencl
@pytest.mark.parametrize("seed", range(COUNT, COUNT + COUNT // 2))
def test_on_opencl(seed):
    check(seed, "opencl")


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(COUNT, 2 * COUNT))
def test_on_cuda(seed):
    check(seed, "cuda")


@pytest.mark.opencl
def test_the_simulator_finds_no_stray_access_and_no_race(oclgrind):
    script = "from tests.random_programs.arrangements import check\n"
    assert (
        oclgrind(script + f"for seed in range(5000, {5000 + COUNT // 3}): check(seed, 'opencl', 200_000)")
        == ""
    )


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
    """Runs a script whose kernels end the process at their first stray access."""
    library = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    require(None if Path(library).is_absolute() else "gcc has no address sanitizer.", in_ci=True)
    settings = {"CC": "gcc -fsanitize=address", "LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0"}
    return lambda source: python(source, PYTHONPATH=str(ROOT), **settings)


needs_gcc = pytest.mark.skipif(
    platform.system() != "Linux" or not shutil.which("gcc"), reason="No GNU C here."
)


@needs_gcc
def test_the_address_sanitizer_finds_no_stray_access(sanitized):
    sanitized(f"""
        from tests.random_programs.arrangements import check
        from tests.schedules.generic.test_by_structure import check_case
        for seed in range(7000, {7000 + COUNT // 10}):
            check(seed, "cpu")
        for case in ("distances", "rms_norm"):
            check_case(case, "cpu")
    """)


@needs_gcc
def test_the_address_sanitizer_would_report_a_stray_access(sanitized):
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        sanitized("""
            import numpy as np, targets
            from schedules import te
            x = te.placeholder((1000,), name="x")
            y = te.compute((1000,), lambda i: x[i] + 1, "y")
            s = te.create_schedule(y)
            s[y].tensorize(y.op.axis[0], te.intrinsic(y, "y[0] = x[1000];"))
            targets.build(s, [x, y], "cpu")(np.ones(1000, "float32"), np.ones(1000, "float32"))
        """)
