"""A call through C++, and what installed plugins cost a program that does not use them."""

import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.dispatch import CALLS, _repeat, plain
from benchmarks.harness import ROUNDS, Case, Figure, spelled
from genericfunc import Target, generic_func, get_include

UNUSED = 50
SCRIPT = """
import sys, time
start = time.perf_counter()
import genericfunc
light = time.perf_counter()
import topi
imported = time.perf_counter()
genericfunc.Target("cpu")
done = time.perf_counter()
print(light - start, imported - start, done - imported, sum(name.startswith("unused") for name in sys.modules))
"""


def cases() -> Iterator[Case | Figure]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _through_cpp(Path(folder))
        yield from _unused_plugins(Path(folder))


def _through_cpp(folder: Path) -> Iterator[Case | Figure]:
    if shutil.which("c++") is None:
        yield Figure("Python, C++, Python override", "needs a C++ compiler")
        return
    hook = generic_func("relay.hook")(lambda x: None)
    hook.register("cpu", plain)
    flags = ["-std=c++17", "-O2", "-DNDEBUG", "-shared", "-fPIC", f"-I{get_include()}"]
    flags += [f"-I{sysconfig.get_path('include')}"]
    flags += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    subprocess.run(
        ["c++", *flags, Path(__file__).with_name("relay.cpp"), "-o", folder / "relay.so"], check=True
    )
    spec = importlib.util.spec_from_file_location("relay", folder / "relay.so")
    relay = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(relay)
    for name, function in (("found by name", relay.by_name), ("kept", relay.kept)):
        with Target("cpu"):
            assert function(1) == 1
        peers = {"without C++": _on_cpu(hook)}
        yield Case(f"Python, C++, Python override: {name}", _on_cpu(function), peers, calls=CALLS)


def _on_cpu(function):
    run = _repeat(function)

    def entered():
        with Target("cpu"):
            run()

    return entered


def _unused_plugins(folder: Path) -> Iterator[Figure]:
    sites = [_site(folder / f"site{count}", count) for count in (0, UNUSED)]
    # The two take turns, so that a noisy spell falls on both.
    none, many = zip(*([_start(site) for site in sites] for _ in range(ROUNDS)), strict=True)
    for column, name in enumerate(("import genericfunc", "import topi", "first target")):
        without, with_all = (statistics.median(run[column] for run in runs) for runs in (none, many))
        text = f"{spelled(with_all):10}with none {spelled(without)} ({without / with_all:.2f} x)"
        yield Figure(f"{name}, {UNUSED} unused plugins", text)
    yield Figure("unused plugins that were loaded", f"{max(run[-1] for run in many):.0f}")


def _site(folder: Path, count: int) -> Path:
    folder.mkdir()
    for name in (f"unused{number}" for number in range(count)):
        (folder / f"{name}.py").write_text(f"import genericfunc\ngenericfunc.register_kind({name!r})\n")
        metadata = folder / f"{name}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[genericfunc.plugins]\n{name} = {name}\n")
    return folder


def _start(site: Path) -> list[float]:
    # An installed package has its bytecode.
    settings = os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": ""}
    return list(map(float, subprocess.check_output([sys.executable, "-c", SCRIPT], env=settings).split()))
