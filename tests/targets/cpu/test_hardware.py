import os

import pytest

from genericfunc import Target, UnavailableError
from targets.backend import ask, get_device, get_facts
from targets.cpu import hardware, toolchain
from targets.runtime.host import HOST

on_x86 = pytest.mark.skipif(toolchain.architecture() != "x86_64", reason="needs an x86-64 machine")
on_linux = pytest.mark.skipif(not os.path.exists("/proc/cpuinfo"), reason="needs Linux")

HASWELL = {"sse4_1", "avx", "avx2", "fma", "f16c"}


def facts(options=""):
    return ask(get_facts, Target(f"cpu {options}"))


@pytest.mark.parametrize(
    ("options", "features", "vector_bytes"),
    [
        ("-mcpu=x86-64", set(), 16),
        ("-mcpu=core-avx2", HASWELL, 32),
        ("-mcpu=core-avx2 -mattr=-fma", HASWELL - {"fma"}, 32),
        ("-mcpu=skylake-avx512", HASWELL | {"avx512f", "avx512vl", "avx512bw", "avx512dq"}, 64),
    ],
)
@on_x86
def test_features_and_width_follow_the_options(options, features, vector_bytes):
    assert (facts(options).features, facts(options).vector_bytes) == (features, vector_bytes)


@on_linux
def test_with_no_compiler_the_facts_and_the_device_are_still_there(monkeypatch):
    with_compiler = facts()
    monkeypatch.setenv("CC", "no-such-compiler")
    assert facts() == with_compiler
    assert facts().model and len(facts().cache_bytes) >= 2
    assert facts("-mtriple=aarch64-linux-gnu").features == {"neon"}
    assert ask(get_device, Target("cpu")) is HOST


def test_cores_come_from_the_option_then_the_variable_then_affinity_and_quota(monkeypatch):
    monkeypatch.setenv("GENERICFUNC_NUM_THREADS", "5")
    assert (facts("-num-cores=3").cores, facts().cores) == (3, 5)
    monkeypatch.delenv("GENERICFUNC_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(6)), raising=False)
    for quota, cores in [(None, 6), (4, 4), (8, 6)]:
        monkeypatch.setattr(hardware, "container_cores", lambda quota=quota: quota)
        assert facts().cores == cores


V1 = {"cpu.cfs_quota_us": "300000\n", "cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("group", "root", "system", "files", "cores"),
    [
        ("0::/", "/", "cgroup2 none rw", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", "/", "cgroup2 none rw", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", "/", "cgroup2 none rw", {"a/cpu.max": "50 100\n", "a/b/cpu.max": "400 100\n"}, 1),
        ("2:cpuset:/x\n1:cpu,cpuacct:/docker/1", "/docker/1", "cgroup cgroup rw,cpu,cpuacct", V1, 3),
        ("1:cpu:/", "/", "cgroup cgroup rw,cpu", V1 | {"cpu.cfs_quota_us": "-1\n"}, None),
    ],
)
def test_a_containers_quota_is_read_from_either_version(tmp_path, group, root, system, files, cores):
    mount = tmp_path / "mount"
    (tmp_path / "cgroup").write_text(f"{group}\n")
    (tmp_path / "mountinfo").write_text(f"30 20 0:26 {root} {mount} rw shared:4 - {system}\n")
    for name, text in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(text)
    assert hardware.container_cores(tmp_path) == cores


def cores_of(folder, group, mounts, quotas):
    """`mounts` are (root, mount point) as the system spells them, and `quotas` are in cores, by folder."""
    lines = [f"30 20 0:26 {root} {folder}/{point} rw - cgroup2  rw\n" for root, point in mounts]
    (folder / "mountinfo").write_bytes(os.fsencode("".join(lines)))
    (folder / "cgroup").write_bytes(os.fsencode(f"0::{group}\n"))
    for name, cores in quotas.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "cpu.max").write_text(f"{cores}00 100\n")
    return hardware.container_cores(folder)


@on_linux
@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        ("a b", r"a\040b"),
        (r"a\x2db", r"a\134x2db"),
        (r"\040", r"\134040"),
        ("a\xa0\r\udcff", "a\xa0\r\udcff"),
    ],
    ids=["space", "backslash", "escaped escape", "any bytes"],
)
def test_the_paths_of_a_mount_are_unescaped(tmp_path, name, spelled):
    quotas = {name: 5, f"{name}/job": 3}
    assert cores_of(tmp_path, f"/{name}/job", [(f"/{spelled}", spelled)], quotas) == 3


@pytest.mark.parametrize(
    ("group", "root"), [("/../x", "/"), ("/mine", "/other"), ("/../../x", "/.."), ("/", "/../x")]
)
def test_the_quota_of_a_mount_that_does_not_hold_the_group_is_not_taken(tmp_path, group, root):
    assert cores_of(tmp_path, group, [(root, "mount")], {"mount": 2, "x": 1}) is None


def test_a_mount_that_another_hides_is_passed_over(tmp_path):
    mounts = [("/", "mount"), ("/job", "mount")]
    assert cores_of(tmp_path, "/job", mounts, {"mount": 4, "mount/job": 1}) == 4


@pytest.mark.parametrize(
    ("group", "root"), [("/job", "/../.."), ("/../b/job", "/../.."), ("/../a/b/job", "/..")]
)
def test_a_group_is_found_in_a_mount_from_above_its_namespace(tmp_path, group, root):
    for name, process in (("a/b/job", os.getpid()), ("a/c/job", os.getpid() + 1)):
        (tmp_path / "mount" / name).mkdir(parents=True)
        (tmp_path / "mount" / name / "cgroup.procs").write_text(f"{process}\n")
    quotas = {"mount": 8, "mount/a/b": 3, "mount/a/c/job": 1}
    assert cores_of(tmp_path, group, [(root, "mount")], quotas) == 3


@on_x86
def test_instructions_that_this_cpu_lacks_are_refused_before_anything_runs(monkeypatch):
    assert ask(get_device, Target("cpu -mcpu=x86-64")) is HOST
    # No processor has both AMD's XOP and AVX-512.
    with pytest.raises(UnavailableError, match=r"this CPU lacks .*(xop|avx512f)"):
        ask(get_device, Target("cpu -mattr=+xop,+avx512f"))
    monkeypatch.setenv("CC", f"{' '.join(toolchain.find_compiler())} -mxop -mavx512f")
    with pytest.raises(UnavailableError, match="this CPU lacks"):
        ask(get_device, Target("cpu"))


@pytest.mark.parametrize(
    ("options", "cause"), [("-mtriple=s390x-linux-gnu", "this machine is"), ("-index=1", "one device")]
)
def test_another_machine_is_refused(options, cause):
    with pytest.raises(UnavailableError, match=cause):
        ask(get_device, Target(f"cpu {options}"))


def requires(options=""):
    return toolchain.CCompiler(Target(f"cpu {options}")).requires


def report(monkeypatch, flags):
    monkeypatch.setattr(hardware, "_description", lambda: {"flags": flags} if flags else {})


@on_x86
def test_code_requires_its_architecture_and_the_sets_that_it_could_hold(monkeypatch):
    report(monkeypatch, "")
    assert requires("-mcpu=x86-64") == ("x86_64",)
    needed = requires("-mcpu=core-avx2")
    assert set(needed) >= HASWELL | {"bmi", "lzcnt"} and "avx512f" not in needed
    monkeypatch.setenv("CC", "no-such-compiler")
    report(monkeypatch, "pni ssse3 sse4_1 sse4_2 popcnt avx f16c abm bmi1 bmi2 movbe")
    assert HOST.lacks(needed) == ["avx2", "fma"]


@pytest.mark.parametrize("flags", [None, "", "fpu sse sse2 fp asimd"], ids=["real", "absent", "old"])
def test_native_code_runs_where_it_was_built_whatever_the_system_reports(monkeypatch, flags):
    if flags is not None:
        report(monkeypatch, flags)
    assert HOST.lacks(requires()) == []


@on_x86
@on_linux
def test_sets_that_were_asked_for_are_required_though_this_cpu_lacks_them():
    assert {"xop", "avx512f"} & set(HOST.lacks(requires("-mattr=+xop,+avx512f")))


def test_with_no_report_the_architecture_is_still_checked(monkeypatch):
    report(monkeypatch, "")
    assert HOST.lacks(["s390x", toolchain.architecture(), "avx2", "sve"]) == ["s390x"]


def test_arm_sets_are_named_from_their_macros_and_found_under_the_systems_names(monkeypatch):
    needed = toolchain.requirements("arm", {"__ARM_FEATURE_DOTPROD": "1", "__ARM_FEATURE_SVE": "1"})
    monkeypatch.setattr(hardware, "_description", lambda: {"Features": "fp asimd asimddp"})
    assert needed == ("arm", "dotprod", "sve") and HOST.lacks(needed[1:]) == ["sve"]
