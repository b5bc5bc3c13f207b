"""How OpenCL devices are found and described, and what is said when there are none."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from types import SimpleNamespace
from unittest import mock

import attrs
import numpy as np
import pytest

import targets
import topi
from genericfunc import Target, UnavailableError
from targets.backend import ask, get_compiler, get_device, get_facts
from targets.errors import CompileError
from targets.opencl import drivers


def run(script, *prefix, **environment):
    command = [*prefix, sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def undiscovered(monkeypatch):
    monkeypatch.setattr(drivers, "_found", ())


@pytest.fixture
def machine(monkeypatch, undiscovered):
    """Lists made-up devices, one a platform; those named ``broken`` cannot build."""
    cl = pytest.importorskip("pyopencl")

    def probe(device):
        if "broken" in device.name:
            raise CompileError("unknown CPU")
        return 32 if "modest" in device.name else 512

    def install(**types):
        platforms = []
        for name, kind in types.items():
            device = SimpleNamespace(
                name=name,
                platform=SimpleNamespace(name=name),
                type=getattr(cl.device_type, kind),
                extensions="",
                max_compute_units=4,
                global_mem_cache_size=0,
                max_work_group_size=512,
                max_work_item_sizes=[128, 128, 64],
                local_mem_size=1024,
                max_parameter_size=4096,
                single_fp_config=0,
            )
            platforms.append(SimpleNamespace(get_devices=lambda device=device: [device]))
        monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
        monkeypatch.setattr(drivers, "probe", probe)

    return install


def test_making_a_target_does_not_import_pyopencl():
    script = "import sys, genericfunc; genericfunc.Target('opencl'); print(*sys.modules)"
    modules = run(script).split()
    assert "targets.opencl" in modules and "pyopencl" not in modules


def test_the_index_counts_working_devices_with_gpus_first_and_the_simulator_last(machine):
    machine(Oclgrind="ALL", host="CPU", broken="GPU", fpga="ACCELERATOR", card="GPU")
    models = [ask(get_facts, Target(f"opencl -index={index}")).model for index in range(4)]
    assert models == ["card", "fpga", "host", "Oclgrind"]


def test_a_bad_index_lists_the_devices(machine):
    machine(host="CPU", card="GPU")
    with pytest.raises(UnavailableError, match=r"(?s)-index=2.*-index=0: card.*-index=1: host"):
        ask(get_device, Target("opencl -index=2"))


def test_devices_that_cannot_build_give_their_cause(machine):
    machine(broken="CPU", broken_too="CPU")
    with pytest.raises(UnavailableError, match=r"(?s)pocl-opencl-icd.*unknown CPU"):
        ask(get_device, Target("opencl"))


def test_options_outrank_the_hardware_and_defaults_do_not(machine):
    machine(card="GPU")
    facts = ask(get_facts, Target("opencl -max_shared_memory_per_block=16384"))
    assert (facts.max_shared_memory_per_block, facts.max_num_threads) == (16384, 128)
    assert (facts.cores, facts.vector_bytes, facts.features) == (4, 0, frozenset())


def test_the_limit_on_threads_is_a_kernels_own_where_that_is_lower(machine):
    machine(modest="GPU")
    assert ask(get_facts, Target("opencl")).max_num_threads == 32


@pytest.mark.parametrize("platform", ["Portable Computing Language", "rusticl", "Intel(R) OpenCL"])
def test_each_faulty_driver_needs_what_source_for_another_lacks(machine, platform):
    machine(card="GPU", **{platform: "CPU"})
    (need,) = (drivers.WITHOUT_WORKAROUND[x] for x in drivers.workarounds(drivers.hardware_at(1).handle))
    others, own = (ask(get_compiler, Target(f"opencl -index={index}")).requires for index in (0, 1))
    assert need in others and need not in own


def test_what_opencl_leaves_optional_is_asked_of_the_device(machine):
    machine(card="GPU")
    facts = ask(get_facts, Target("opencl"))
    assert (facts.keeps_denormals, facts.rounds_division, facts.max_parameter_bytes) == (False, False, 2040)


@pytest.mark.parametrize("kind", ["CPU", "GPU"])
def test_pocl_on_a_cpu_is_known_by_its_platform_whatever_the_model_is_called(machine, kind):
    machine(**{"Portable Computing Language": kind})
    assert ("pocl" in ask(get_facts, Target("opencl -model=mine")).features) == (kind == "CPU")


def test_without_pyopencl_only_the_device_is_unavailable(monkeypatch, undiscovered):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    target = Target("opencl")
    facts = ask(get_facts, target)
    assert (facts.max_num_threads, facts.max_shared_memory_per_block) == (256, 16384)
    assert facts.features == {"fp64"}
    assert ask(get_compiler, target).compile("// größe") == "// größe".encode()
    with pytest.raises(UnavailableError, match=r"pip install 'pyopencl"):
        ask(get_device, target)


def test_a_missing_driver_names_the_system_package(machine, monkeypatch):
    import pyopencl as cl

    def no_platform():
        raise cl.LogicError("PLATFORM_NOT_FOUND_KHR")

    machine()
    with pytest.raises(UnavailableError, match="pocl-opencl-icd"):
        ask(get_device, Target("opencl"))
    monkeypatch.setattr(cl, "get_platforms", no_platform)
    with pytest.raises(UnavailableError, match=r"PLATFORM_NOT_FOUND_KHR.*pocl-opencl-icd"):
        ask(get_device, Target("opencl"))


@pytest.mark.opencl
def test_an_only_device_that_builds_nothing_is_unavailable(monkeypatch, undiscovered):
    monkeypatch.setattr("targets.opencl.kernels.build_options", lambda device: ["-no-such-option"])
    with pytest.raises(UnavailableError, match="pocl-opencl-icd"):
        ask(get_device, Target("opencl"))


@pytest.mark.opencl
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_only_if_the_parent_had_started():
    output = run("""
        import os, signal
        from genericfunc import Target, UnavailableError
        from targets.backend import ask, get_device, get_facts

        def in_child(action):
            if os.fork() == 0:
                signal.alarm(20)
                try:
                    action()
                    print("ran", flush=True)
                except UnavailableError as error:
                    print("spawn" in str(error), flush=True)
                os._exit(0)
            os.wait()

        target = Target("opencl")
        in_child(lambda: ask(get_device, target).synchronize())
        device = ask(get_device, target)
        in_child(lambda: ask(get_device, target))
        in_child(lambda: device.ordered([]).__enter__())
        in_child(lambda: ask(get_facts, target))
    """)
    assert output.split() == ["ran", "True", "True", "ran"]


@pytest.mark.opencl
@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs the oclgrind command")
def test_under_oclgrind_the_simulator_runs_our_calls_without_complaint(tmp_path):
    log = tmp_path / "log"
    script = """
        import numpy as np
        from genericfunc import Target
        from targets.backend import ask, get_device
        from targets.runtime.device import View

        device = ask(get_device, Target("opencl"))
        source = b"kernel void count(global int *y, long at) { y[at + get_global_id(0)] = get_global_id(0); }"
        view = View(device, device.allocate(20), (4,), np.dtype(np.int32), (1,), 1)
        with device.ordered([view]):
            device.launch(device.load(source, ["count"])[0], [view], grid=(2, 1, 1), block=(2, 1, 1))
        print(device.handle.platform.name, device.wrap(view).get())
    """
    assert run(script, "oclgrind", "--data-races", "--log", str(log)).strip() == "Oclgrind [0 1 2 3]"
    assert log.read_text() == ""


@pytest.mark.opencl
def test_a_module_without_this_drivers_workarounds_is_refused(tmp_path, monkeypatch):
    x, own = np.ones(8, "float32"), targets.facts("opencl")
    if own.features.isdisjoint(drivers.WITHOUT_WORKAROUND):
        pytest.skip("This driver needs none.")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(drivers, "facts", lambda target: attrs.evolve(own, features=frozenset()))
        topi.compile(topi.capture(topi.sum, x), "opencl -device=other").save(tmp_path / "other.topi")
    topi.compile(topi.capture(topi.sum, x), "opencl").save(tmp_path / "own.topi")
    assert topi.load(tmp_path / "own.topi")(x) == 8
    with pytest.raises(UnavailableError, match="compiled for a driver other than"):
        topi.load(tmp_path / "other.topi")(x)


@pytest.mark.opencl
@pytest.mark.parametrize("size", [0, 3])
def test_parameters_are_described_only_where_every_kernel_has_some(size):
    """NVIDIA's driver cannot build the description of a kernel that has none."""
    import pyopencl as cl

    from schedules import schedule_injective, te
    from targets.opencl import kernels

    x = te.placeholder((size,), name="x")
    y = te.compute(x.shape, lambda i: x[i] + 1, "y")
    with Target("opencl") as target:
        source, device = targets.build(schedule_injective(y), [x, y]).source, get_device(target)
    # Intel's runtime gives no program back from a kernel, so it is taken as the kernel is made.
    with mock.patch.object(kernels, "OpenCLKernel", wraps=kernels.OpenCLKernel) as making:
        device.load(source.encode(), re.findall(r"^__kernel .* (\w+)\(", source, re.MULTILINE))
    options = making.call_args.args[0].get_build_info(device.handle, cl.program_build_info.OPTIONS)
    assert ("-cl-kernel-arg-info" in options) == (size > 0)
