"""What `explain` and a module's report tell of launches."""

import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import te
from targets import Resources, cache
from topi.cli import main

X = np.ones((100, 300), "float32")


@pytest.fixture
def scaled(tmp_path, monkeypatch):
    """An operator that nothing has compiled, with 96 threads in a block."""
    monkeypatch.setenv("GENERICFUNC_CACHE_DIR", str(tmp_path))

    @topi.operator
    def scaled(x):
        return te.compute(x.shape, lambda i, j: x[i, j] * 3, name="y")

    @scaled.register_schedule("gpu")
    def by_rows(outputs):
        (y,), schedule = outputs, te.create_schedule(outputs)
        outer, inner = schedule[y].split(y.op.axis[1], 96)
        for axis, tag in ((outer, "blockIdx.x"), (y.op.axis[0], "blockIdx.y"), (inner, "threadIdx.x")):
            schedule[y].bind(axis, te.thread_axis(tag))
        return schedule

    return scaled


@pytest.mark.nvrtc
def test_printing_compiles_nothing_and_the_launches_need_no_card(scaled):
    before = targets.stats().compiles
    with Target("cuda -arch=sm_75"):
        told = scaled.explain(X)
        assert "grid 4 x 100, block 96\n" in f"{told}\n" and targets.stats().compiles == before
        (launch,) = told.launches
        assert (launch.grid, launch.block) == ((4, 100, 1), (96, 1, 1)) and launch.kernel in told.source
        assert launch.resources.registers > 0 and launch.resources.spill_bytes == 0
        assert (launch.occupancy.blocks, launch.occupancy.limit) == (10, "threads")
        assert "0 B spilled; occupancy 94%, limited by threads" in str(scaled.explain(X))


@pytest.mark.nvrtc
def test_the_disk_cache_keeps_the_resources(scaled):
    with Target("cuda -arch=sm_90"):
        told = scaled.explain(X)
        first, compiler = told.launches[0], targets.get_compiler(Target.current())
    cache._binaries.clear()
    before = targets.stats().compiles
    assert compiler.resources(cache.compiled(compiler, told.source), [first.kernel]) == [first.resources]
    assert targets.stats().compiles == before


@pytest.mark.opencl
def test_opencl_has_what_its_driver_tells():
    with Target("opencl"):
        launches = topi.matmul.explain(X, X.T).launches
    assert max(launch.resources.shared_bytes for launch in launches) > 0
    assert all(launch.resources.registers is None and launch.occupancy is None for launch in launches)


def test_opencl_without_the_device_still_has_the_grid(scaled):
    with Target("opencl -index=99"):
        (launch,) = scaled.explain(X).launches
    assert launch.grid == (4, 100, 1) and launch.resources == Resources()


def test_the_cpu_has_no_launches():
    told = topi.exp.explain(X)
    assert told.launches == () and "launches" not in str(told)


def test_the_steps_of_a_scan_are_told_once():
    @topi.operator
    def smoothed(x):
        state = te.placeholder(x.shape, x.dtype)
        first = te.compute((1, 300), lambda t, i: x[0, i])
        step = te.compute(x.shape, lambda t, i: state[t - 1, (i + 1) % 300] + x[t, i])
        return te.scan(first, step, state)

    with Target("cuda -arch=sm_80"):
        assert str(smoothed.explain(X)).count("99 times") == 1


@pytest.mark.cuda
def test_a_report_has_the_launches_for_its_sizes(tmp_path):
    module = topi.compile(topi.capture(topi.exp, te.placeholder((te.var("n"),), "float32")), "cuda")
    module.save(tmp_path / "exp.topi")
    (few,), (many,) = (module.report({"n": n}).launches for n in (10, 10**6))
    assert few.grid < many.grid and many.resources.registers > 0
    assert str(many) in str(topi.load(tmp_path / "exp.topi").report({"n": 10**6}))


@pytest.mark.nvrtc
def test_the_command_compiles_for_the_launches(capsys):
    assert main(["explain", "sinh", "float32[77]", "--target", "cuda -arch=sm_86", "--launches"]) == 0
    assert "registers" in capsys.readouterr().out.splitlines()[-1]
