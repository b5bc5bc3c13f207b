"""What all tests share: a private kernel cache, the targets to run on, and NVRTC for what no card can run."""

import functools
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from genericfunc import Error, Target

# PoCL has more shared memory than a card, and each program's twin for CUDA has to fit too.
CARD_SIZED_OPENCL = "opencl -max_shared_memory_per_block=49152"


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="genericfunc-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["GENERICFUNC_CACHE_DIR"] = folder.name
    os.environ["GENERICFUNC_TUNING_DIR"] = os.path.join(folder.name, "tuning")
    os.environ.pop("GENERICFUNC_AUTOTUNE", None)


@functools.cache
def obstacle(kind):
    from targets.machine import why_unavailable

    return why_unavailable(kind)


@functools.cache
def nvrtc_obstacle():
    from targets.backend import ask, get_compiler

    try:
        ask(get_compiler, Target("cuda")).compile("__global__ void nothing() {}")
    except Error as error:
        return error
    return None


def require(problem, *, in_ci):
    if problem is not None and in_ci and os.environ.get("CI"):
        pytest.fail(str(problem))
    if problem is not None:
        pytest.skip(str(problem))


def require_torch():
    """Skips where PyTorch is missing, except in CI."""
    return importlib.import_module("torch") if os.environ.get("CI") else pytest.importorskip("torch")


def pytest_runtest_setup(item):
    """A marked test skips, with the reason, where it cannot run. In CI only a card may be missing."""
    for kind in ("opencl", "cuda"):
        if item.get_closest_marker(kind):
            require(obstacle(kind), in_ci=kind == "opencl")
    if item.get_closest_marker("nvrtc"):
        require(nvrtc_obstacle(), in_ci=True)


@pytest.fixture(
    params=[
        "cpu",
        "reference",
        pytest.param("opencl", marks=pytest.mark.opencl),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ]
)
def target(request):
    """Each target in turn, entered."""
    with Target(request.param) as entered:
        yield entered


@pytest.fixture(autouse=True)
def cuda_twins(monkeypatch):
    """With no card, each program that a test makes for OpenCL is also printed as CUDA and compiled to a cubin.

    The two share every schedule, so these are the kernels that the skipped CUDA tests would have run.
    """
    from targets.opencl.compiler import OpenCLCompiler

    programs, generate = [], OpenCLCompiler.generate

    def noting(self, program):
        source = generate(self, program)
        programs.append(program)
        return source

    monkeypatch.setattr(OpenCLCompiler, "generate", noting)
    yield
    if programs and nvrtc_obstacle() is None and obstacle("cuda") is not None:
        from targets import cache
        from targets.backend import ask, get_compiler

        compiler = ask(get_compiler, Target("cuda -max_num_threads=4096"))
        for program in (each for each in programs if each.kernels):
            assert cache.compiled(compiler, compiler.generate(program), counted=False).startswith(b"\x7fELF")


@pytest.fixture
def python(tmp_path):
    """Run a script in a new process that can import from `tmp_path`, and return the lines that it printed."""

    def run(source, *, under=(), **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        command = [*under, sys.executable, script]
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=300, env=os.environ | environment
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


@pytest.fixture
def oclgrind(python, tmp_path):
    """Runs a script on the simulator, and gives its log: a fault there neither raises nor sets the exit status."""
    require(None if shutil.which("oclgrind") else "Oclgrind is not installed.", in_ci=True)

    def run(source):
        log = tmp_path / "oclgrind.log"
        preface = "import targets\nassert 'Oclgrind' in targets.facts('opencl').model\n"
        # It lacks some of the operations that optimising brings in.
        command = ["oclgrind", "--data-races", "--build-options", "-cl-opt-disable", "--log", log]
        python(preface + source, under=command, PYTHONPATH=str(Path(__file__).parents[1]))
        return log.read_text()

    return run
