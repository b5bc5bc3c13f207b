"""Our C extensions, built with each sanitizer and called from many threads, and counted for leaks."""

import os
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from tests.random_programs.sanitizers import needs_gcc, settings_for

ROOT = Path(__file__).parents[2]
IS_LONG = bool(os.environ.get("STRESS"))
SOURCES = {
    "genericfunc._hitpath": ["genericfunc/_hitpath.c"],
    "genericfunc._capi": ["genericfunc/_capi.c"],
    "targets.runtime._launcher": ["targets/runtime/_launcher.c"],
    "targets.cpu._pool": ["targets/cpu/pool.c", "targets/cpu/pool_module.c"],
    "plain": ["tests/genericfunc/plain.c"],
}
PREFACE = """
import importlib.util, pathlib, sys

class Rebuilt:
    def find_spec(name, path, target=None):
        file = pathlib.Path(__file__).with_name(f"{name}.so")
        return importlib.util.spec_from_file_location(name, file) if file.exists() else None

sys.meta_path.insert(0, Rebuilt)
from tests.stress import warm_calls
"""


def build(folder, names, *flags):
    headers = sysconfig.get_path("include"), np.get_include(), ROOT / "genericfunc" / "include"
    command = ["gcc", "-shared", "-fPIC", "-g", "-pthread", *flags, *(f"-I{each}" for each in headers)]
    for name in names:
        subprocess.run([*command, *SOURCES[name], "-o", folder / f"{name}.so", "-lm"], cwd=ROOT, check=True)


@needs_gcc
@pytest.mark.skipif(not IS_LONG, reason="STRESS=1 runs it.")
@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_a_sanitizer_finds_no_fault_in_calls_from_many_threads(python, tmp_path, sanitizer):
    build(tmp_path, SOURCES, "-O1", f"-fsanitize={sanitizer}")
    script = f"""
warm_calls.from_threads(rounds=20)
print(*(sys.modules[name].__file__ for name in {list(SOURCES)}), sep="\\n")
"""
    settings = settings_for(sanitizer, level=0) | {"GENERICFUNC_NUM_THREADS": "3", "PYTHONMALLOC": "malloc"}
    loaded = python(PREFACE + script, PYTHONPATH=str(ROOT), **settings)
    assert loaded == [str(tmp_path / f"{name}.so") for name in SOURCES]


@needs_gcc
def test_calls_leak_no_reference_and_no_memory(python, tmp_path):
    build(tmp_path, ["plain"])
    script = f"print(*warm_calls.leaking(rounds={500 if IS_LONG else 100}), sep=', ')"
    assert python(PREFACE + script, PYTHONPATH=str(ROOT), PYTHONMALLOC="debug") == ["leak"]
