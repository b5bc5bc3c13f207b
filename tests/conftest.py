"""What all tests share: a private kernel cache, the targets to run on, and with no card the CUDA simulator."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import zlib
from pathlib import Path

import pytest

from genericfunc import Error, Target
from tests import simulator
from tests.simulator import hooks

# PoCL has far more shared memory than a card, and would get tiles that no card does.
CARD_SIZED_OPENCL = "opencl -max_shared_memory_per_block=49152"
GPUS = [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("opencl", "cuda")]

if not (os.environ.get("CI") or importlib.util.find_spec("dask")):
    collect_ignore = ["topi/cluster", "topi/test_chunked_operands.py"]


def pytest_addoption(parser):
    parser.addoption(
        "--one-in",
        type=int,
        default=1,
        metavar="N",
        help="run only a fixed sample of the tests that are marked long, and on the simulator of those marked cuda",
    )


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="genericfunc-tests-")
    config.add_cleanup(folder.cleanup)
    if not (simulator.is_on() or simulator.has_a_driver() or simulator.obstacle()):
        os.environ.update(simulator.settings(folder.name))
        hooks.install()
    os.environ["GENERICFUNC_CACHE_DIR"] = folder.name
    os.environ["GENERICFUNC_TUNING_DIR"] = os.path.join(folder.name, "tuning")
    os.environ.pop("GENERICFUNC_AUTOTUNE", None)


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        is_slow = item.get_closest_marker("long") or (simulator.is_on() and item.get_closest_marker("cuda"))
        return is_slow and zlib.crc32(item.nodeid.encode()) % step

    if (step := config.getoption("one_in")) > 1:
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]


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
    """A marked test skips, with the reason, where it cannot run. In CI it fails instead."""
    if item.get_closest_marker("simulator") and not simulator.is_on():
        with_a_card = "A card is in use. `python -m tests.simulator pytest` runs this on the simulator."
        require(simulator.obstacle() or with_a_card, in_ci=not simulator.has_a_driver())
    for kind in ("opencl", "cuda"):
        if item.get_closest_marker(kind):
            require(obstacle(kind), in_ci=True)
    if item.get_closest_marker("nvrtc"):
        require(nvrtc_obstacle(), in_ci=True)


@pytest.fixture(params=["cpu", "reference", *GPUS])
def target(request):
    """Each target in turn, entered."""
    with Target(request.param) as entered:
        yield entered


@pytest.fixture(autouse=True)
def no_fault_left_behind(request):
    """A kernel that nothing waited for still runs, and its fault fails the test that launched it."""
    yield
    if any(map(request.node.get_closest_marker, ("cuda", "simulator"))):
        import targets

        try:
            targets.synchronize("cuda")
        except targets.DeviceError:
            if "PYTEST_XDIST_WORKER" in os.environ and not simulator.is_on():
                os._exit(1)  # A fault ruins a real card for the process, and xdist starts another.
            raise


@pytest.fixture
def python(tmp_path):
    """Run a script in a new process that can import from `tmp_path`, and return the lines that it printed."""

    def run(source, *, under=(), **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        command = [*under, sys.executable, script]
        if "PYTHONPATH" in environment.keys() & os.environ.keys():
            environment["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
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
