import os
import random
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import topi
from topi.testing import check
from topi.testing.examples import EXAMPLES


def sample(kind, count):
    # Windows over two or three axes take several seconds each to compile, and are left to the whole suite.
    quick = [name for name in EXAMPLES if not name.endswith(("2d", "3d"))]
    names = random.Random(f"{os.environ.get('SWEEP_SEED', '0')} {kind}").sample(quick, count)
    return [
        pytest.param(kind, name, marks=getattr(pytest.mark, kind) if kind != "cpu" else ()) for name in names
    ]


def test_every_operator_has_examples():
    assert set(EXAMPLES) == {name for name in topi.__all__ if isinstance(getattr(topi, name), topi.Operator)}


@pytest.mark.parametrize(("kind", "name"), [*sample("cpu", 3), *sample("opencl", 1), *sample("cuda", 8)])
def test_our_back_ends_pass(kind, name):
    args, kwargs = EXAMPLES[name][0].of("int32" if name.startswith("bitwise") else "float32")
    check(getattr(topi, name), args, target=kind, **kwargs)


def run_pytest(folder, *words):
    command = [sys.executable, "-m", "pytest", "-q", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def test_the_suite_prints_what_is_native_what_falls_back_and_what_is_wrong(tmp_path):
    plugin = """\
        import genericfunc, targets, topi

        genericfunc.register_kind("acme", parent="cpu")
        topi.relu.register_kernel("acme", lambda x: x * (x > 0), dtype="int8", name="masking")
        topi.relu.register_kernel("acme", lambda x: x, dtype="float32", name="identity")

        @topi.relu.register("acme", dtype="uint8")
        def refusing(x):
            raise targets.UnsupportedError("It has signs.")
    """
    (tmp_path / "acme.py").write_text(textwrap.dedent(plugin))
    done = run_pytest(tmp_path, "-p", "acme", "-p", "topi.testing.suite", "--target=acme", "-k", "[relu-")
    rows = [" ".join(line.split()) for line in done.stdout.splitlines() if line.startswith("relu ")]
    assert done.returncode == 1 and "native: 1, falls back: 1, wrong: 1" in done.stdout, done.stdout
    assert rows[0].startswith("relu int8 native masking")
    assert rows[1].startswith("relu uint8 falls back It has signs.")
    assert rows[2].startswith(f"relu float32 wrong identity at {tmp_path / 'acme.py'}:5")


def test_the_suite_refuses_an_unknown_target_at_once(tmp_path):
    done = run_pytest(tmp_path, "-p", "topi.testing.suite", "--target=opnecl")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "'opencl'" in done.stderr


def test_attention_is_stable_for_great_scores(target):
    query = np.ones((1, 1, 17), "float32")
    query[..., 15] = 1e5
    assert topi.scaled_dot_product_attention(query, query, np.ones((1, 1, 1), "float32")) == 1
