"""Random definitions under random schedules. ``RANDOM_PROGRAMS=2000`` asks for a longer run."""

import os
import platform
import shutil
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


@pytest.fixture
def oclgrind(python, tmp_path):
    """Runs a script on the simulator, and gives its log: a fault there neither raises nor sets the exit status."""
    require(None if shutil.which("oclgrind") else "Oclgrind is not installed.", in_ci=True)

    def run(source):
        log = tmp_path / "oclgrind.log"
        preface = "import targets\nassert 'Oclgrind' in targets.facts('opencl').model\n"
        # It lacks some of the operations that optimising brings in.
        command = ["oclgrind", "--data-races", "--build-options", "-cl-opt-disable", "--log", log]
        python(preface + source, under=command, PYTHONPATH=str(ROOT))
        return log.read_text()

    return run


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
