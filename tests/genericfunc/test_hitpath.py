import gc
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from genericfunc import GenericFunc, Target, generic_func, hitpath, trace
from genericfunc.tracing import is_tracing

compiled_only = pytest.mark.skipif(not hitpath.COMPILED, reason="the C hit path is not in use")


class Counting(GenericFunc):
    binds = 0
    during_bind = None

    def _bind(self):
        self.binds += 1
        bound = super()._bind()
        if self.during_bind:
            vars(self).pop("during_bind")()
        return bound


def test_equal_choices_bind_once():
    first, second = Target("cpu"), Target({"kind": "llvm"})
    f = Counting(lambda: None)
    for target in (first, second, first):
        with target:
            f(), f()
    assert f.binds == 1


def test_a_change_to_any_function_rebinds_every_function(f):
    other = Counting(lambda: None)
    with Target("cpu"):
        other()
        f.register("gpu", len)
        other()
        with f.scoped("gpu", len):
            other(), other()
        other()
    assert other.binds == 3


def test_tracing_is_a_choice_of_its_own():
    class Telling(GenericFunc):
        def _bind(self):
            return is_tracing().__bool__

    f = Telling(lambda: None)
    seen = [f()]
    with trace():
        seen.append(f())
    assert [*seen, f()] == [False, True, False]


def test_an_answer_overtaken_by_a_registration_is_not_kept():
    f = Counting(lambda: "old")
    f.during_bind = lambda: f.register("cpu", lambda: "new")
    with Target("cpu"):
        assert [f(), f()] == ["old", "new"]


def test_an_override_may_unregister_itself_while_it_runs(f):
    def make():
        def override(stop):
            if stop:
                f.unregister("cpu")
                gc.collect()
            return "override"

        return override

    f.register("cpu", make())
    with Target("cpu"):
        assert [f(False), f(False), f(True), f(False)] == ["override"] * 3 + ["default"]


def test_warm_calls_leak_no_references(f):
    argument = object()
    override = f.register("cpu", lambda x: x)
    with Target("cpu"):
        f(argument)
        before = sys.getrefcount(argument), sys.getrefcount(override)
        for _ in range(100):
            f(x=argument)
        assert (sys.getrefcount(argument), sys.getrefcount(override)) == before


def test_a_function_that_overrides_itself_raises_instead_of_crashing():
    f = generic_func(lambda: None)
    f.register("cpu", f)
    with Target("cpu"), pytest.raises(RecursionError):
        f()


def test_a_subclass_may_still_wrap_the_call():
    class Wrapping(GenericFunc):
        def __call__(self):
            return [super().__call__()]

    assert Wrapping(lambda: 1)() == [1]


@compiled_only
def test_subclasses_keep_vectorcall():
    have_vectorcall = 1 << 11
    assert GenericFunc.__flags__ & Counting.__flags__ & have_vectorcall


@pytest.mark.parametrize("pure", ["0", "1"])
def test_the_environment_can_force_the_python_hit_path(python, pure):
    built = importlib.util.find_spec("genericfunc._hitpath") is not None
    printed = python("from genericfunc import hitpath; print(hitpath.COMPILED)", GENERICFUNC_PURE_PYTHON=pure)
    assert printed == [str(built and pure == "0")]


@compiled_only
def test_the_python_hit_path_passes_the_same_tests():
    names = ("explanation", "function", "hitpath", "pickling", "registry", "scope", "tracing")
    files = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files],
        capture_output=True,
        text=True,
        env=os.environ | {"GENERICFUNC_PURE_PYTHON": "1"},
    )
    assert done.returncode == 0, done.stdout
