import gc
import importlib.util
import inspect
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import genericfunc
from genericfunc import (
    ArgumentError,
    GenericFunc,
    RegistrationError,
    Target,
    TargetError,
    UnknownNameError,
    generic_func,
    get_include,
    trace,
)

HERE = Path(__file__).parent


def build(source, folder, include=None):
    is_c = source.endswith(".c")
    compiler = ["cc", "-std=c99"] if is_c else ["c++", "-std=c++17", "-Wextra", "-Wpedantic"]
    library = folder / f"{Path(source).stem}.so"
    linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    folders = ["-isystem", sysconfig.get_path("include"), "-I", include or get_include()]
    flags = ["-Wall", "-Werror", "-shared", "-fPIC", *linking, *folders]
    done = subprocess.run([*compiler, *flags, HERE / source, "-o", library], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return library


def declare(folder, entry, module):
    metadata = folder / f"{module}-1.0.dist-info"
    metadata.mkdir()
    (metadata / "entry_points.txt").write_text(f"[genericfunc.plugins]\n{entry} = {module}\n")


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return build("probe.cpp", tmp_path_factory.mktemp("probe"))


@pytest.fixture(scope="session")
def probe(library):
    spec = importlib.util.spec_from_file_location("probe", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_both_languages_get_one_object_by_name(probe, f):
    assert probe.get(f.name) is f
    assert probe.get("probe.width") is GenericFunc.get("probe.width")
    with pytest.raises(UnknownNameError, match=r"Did you mean 'probe\.width'"):
        probe.get("probe.widht")


def test_an_override_from_either_language_is_the_one_that_both_see(probe):
    width = GenericFunc.get("probe.width")
    assert width(1) == probe.call(width, 1) == 2
    with Target("cuda"):
        assert width(1) == probe.call(width, 1) == 256
        with width.scoped("cuda", lambda n: "scoped"):
            assert probe.forward(n=1) == "scoped"
        width.register("cuda", lambda n: "late")
        assert width(1) == probe.call(width, 1) == "late"
        width.unregister("cuda")
        assert probe.call(width, 1) == 256


def test_explain_and_trace_show_the_cpp_file_and_line(probe):
    lines = (HERE / "probe.cpp").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.endswith("[width]"))
    width = GenericFunc.get("probe.width")
    with Target("opencl"), trace() as calls:
        explanation = width.explain(1)
        probe.call(width, 1)
    for candidate in (explanation.chosen, *explanation.rejected):
        assert str(candidate.location) == f"{HERE / 'probe.cpp'}:{line} (probe)"
    assert [(call.key, call.implementation) for call in calls] == [("gpu", explanation.chosen.function)]
    assert f"probe.cpp:{line}" in repr(calls[0].implementation)
    assert str(inspect.signature(width)) == "(*args, **kwargs)"


def test_cpp_sets_a_default(probe, f):
    probe.set_default(f)
    assert f() == "C++ default"


def test_cpp_registers_with_a_condition_a_priority_and_a_name(probe, f):
    f.register("cpu", lambda n: "python", priority=2)
    for _ in range(2):
        probe.override_with_options(f)
    with Target("cpu"):
        assert [f(1), f(1), f(10)] == [1, 2, "python"]
        assert [each.name for each in f.explain(10).rejected].count("small") == 1
        assert f.explain(1).chosen.priority == 3


def test_cpp_registers_by_name_before_the_definition(probe, unique):
    probe.override(unique, "llvm", "early")
    with Target("cpu"):
        assert generic_func(unique)(len)() == "early"


def test_a_clash_between_the_languages_names_both_places(probe, f):
    f.register("cpu", lambda: None)
    with pytest.raises(RegistrationError, match=r"(?s)test_native\.py:\d+.*probe\.cpp:\d+ \(probe\)"):
        probe.override(f, "cpu", None)


@pytest.mark.parametrize("value", [(1, 2), [1], {}, None, len, int, 2**80, "text", Target("cpu")])
def test_objects_keep_their_identity(probe, f, value):
    probe.override(f, "cpu", value)
    with Target("cpu"):
        assert f() is value
    assert probe.call(generic_func(lambda x: x), value) is value


def test_values_convert_both_ways(probe):
    values = [True, -3, 2**64 - 1, 0.5, "grö\0ße", [1, 2]]
    assert repr(probe.convert(*values)) == repr(values)
    received = probe.call_with_values(lambda *args, **kwargs: (args, kwargs))
    assert repr(received) == repr(((True, -1, 2.5, "text", None), {"axis": 0}))
    assert (probe.pick("a", "b"), probe.pick("a", "b", größe=1)) == (["b", 7, 2], ["b", 1, 2])


@pytest.mark.parametrize(
    ("position", "value", "error"),
    [
        (1, 2**15, OverflowError),
        (1, 1.5, TypeError),
        (2, -1, OverflowError),
        (3, "1", TypeError),
        (4, b"bytes", ArgumentError),
        (5, 1, TypeError),
        (5, [None], TypeError),
    ],
)
def test_a_value_that_does_not_fit_its_parameter_is_refused(probe, position, value, error):
    values = [True, 0, 0, 0.0, "", []]
    values[position] = value
    with pytest.raises(error):
        probe.convert(*values)


def test_wrong_arguments_are_refused(probe):
    for mistake, message in [
        (lambda: probe.get(), "get takes 1 positional argument, not 0"),
        (lambda: probe.get(name="f"), "get takes no keyword arguments"),
        (lambda: probe.pick(1), "argument 2 is missing"),
        (lambda: probe.call(len, 1), "A generic function is needed"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            mistake()


def test_cpp_reads_the_target_of_its_own_thread(probe):
    assert probe.current() is None
    with Target("cuda") as target, ThreadPoolExecutor(1) as pool:
        assert probe.current() == [target, "cuda", ["cuda", "gpu"]]
        assert probe.current()[0] is target
        assert pool.submit(probe.current).result() is None


def test_cpp_enters_a_target_and_leaves_it_even_by_an_exception(probe):
    with Target("cpu") as outer:
        assert probe.on_cuda(Target.current) == Target("cuda -arch=sm_90")
        with pytest.raises(ZeroDivisionError):
            probe.within("opencl", lambda: 1 / 0)
        with pytest.raises(TargetError, match="Did you mean 'cuda'"):
            probe.within("cdua", Target.current)
        assert Target.current() is outer


@pytest.mark.parametrize("base", [Exception, KeyboardInterrupt])
def test_a_python_exception_crosses_cpp_as_the_same_object(probe, base):
    error = type("Mine", (base,), {})("why")

    def failing():
        raise error

    with pytest.raises(base) as caught:
        probe.on_cuda(lambda: probe.on_cuda(failing))
    assert caught.value is error
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][1:] == ["<lambda>", "failing"]
    assert probe.catching(failing) == [error, "Mine: why"]


@pytest.mark.parametrize(
    ("thrown", "raised", "message"),
    [
        ("invalid_argument", ValueError, "invalid_argument"),
        ("domain_error", ValueError, "domain_error"),
        ("out_of_range", IndexError, "out_of_range"),
        ("overflow_error", OverflowError, "overflow_error"),
        ("bad_alloc", MemoryError, None),
        ("logic_error", RuntimeError, "logic_error"),
        ("bytes", RuntimeError, "bytes \ufffd %s"),
        ("int", RuntimeError, "no std::exception"),
    ],
)
def test_a_cpp_exception_becomes_a_python_one(probe, thrown, raised, message):
    with pytest.raises(raised, match=message):
        probe.throwing(thrown)


def test_endless_recursion_in_cpp_raises(probe):
    with pytest.raises(RecursionError):
        probe.apply_to_itself(probe.apply_to_itself)


def test_calls_and_exceptions_leak_no_references(probe):
    value, error, identity = object(), ValueError(), generic_func(lambda x: x)

    def failing():
        raise error

    def counts():
        probe.call(identity, value), probe.pick(value, value, größe=value), probe.get(identity.name)
        probe.catching(lambda: probe.on_cuda(failing))
        error.__traceback__ = None
        gc.collect(0)
        return [sys.getrefcount(each) for each in (value, error, identity, failing)]

    assert counts() == [counts() for _ in range(20)][-1]


def test_an_unregistered_lambda_releases_what_it_captured(probe, f):
    held = set()
    alive = weakref.ref(held)
    probe.override(f, "cpu", held)
    f.unregister("cpu")
    del held
    assert alive() is None


def test_a_function_defined_in_cpp_is_pickled_by_reference(probe, library, python):
    pickled = pickle.dumps(GenericFunc.get("probe.width"))
    script = f"import pickle; print(pickle.loads({pickled!r})(4))"
    assert python(script, PYTHONPATH=str(library.parent)) == ["8"]


@pytest.mark.parametrize("pure", ["0", "1"])
def test_either_hit_path_serves_cpp_and_exits_cleanly_with_a_thread_inside_it(library, python, pure):
    script = """
        import threading, time, probe
        from genericfunc import GenericFunc, Target, hitpath
        width = GenericFunc.get("probe.width")
        width.register("cpu", lambda n: "python")
        print(hitpath.COMPILED, [probe.within(kind, lambda: probe.forward(1)) for kind in ("cpu", "cuda")])

        def spin():
            while True:
                probe.on_cuda(lambda: time.sleep(0))

        threading.Thread(target=spin, daemon=True).start()
    """
    printed = python(script, PYTHONPATH=str(library.parent), GENERICFUNC_PURE_PYTHON=pure)
    assert printed == [f"{pure == '0'} ['python', 256]"]


def test_a_compiled_plugin_that_fails_leaves_nothing_registered(library, tmp_path, python):
    shutil.copy(library, tmp_path / "half_done.so")
    declare(tmp_path, "acme", "half_done")
    assert python("""
        from genericfunc import *
        f = generic_func("f")(lambda: None)
        for find, name in ((Target, "acme"), (GenericFunc.get, "g")):
            try:
                find(name)
            except Error as error:
                print(type(error).__name__, repr(error.__cause__), dict(f.dispatch_dict))
    """) == ["PluginError RuntimeError('no driver') {}", "UnknownNameError None {}"]


def test_a_plugin_in_plain_c_registers_and_keeps_an_exception_while_it_leaves_a_target(tmp_path, python):
    build("plain.c", tmp_path)
    declare(tmp_path, "npu", "plain")
    assert python("""
        from genericfunc import *
        f = generic_func("f")(lambda action: None)
        with Target("cpu -keys=npu"):
            try:
                print(f(Target.current), f.explain().chosen.name)
                f(lambda: 1 / 0)
            except ZeroDivisionError:
                print(Target.current())
    """) == ["reference on_reference", "cpu -keys=npu"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ABI_VERSION 1", "ABI_VERSION 99", "plain was built for version 99 of genericfunc's C interface"),
        ("} GenericFuncAPI;", "void *more; } GenericFuncAPI;", "plain was built against a newer genericfunc"),
    ],
)
def test_a_plugin_built_for_another_abi_is_refused(tmp_path, python, old, new, message):
    (tmp_path / "genericfunc.h").write_text(
        Path(get_include(), "genericfunc.h").read_text().replace(old, new)
    )
    build("plain.c", tmp_path, include=tmp_path)
    declare(tmp_path, "npu", "plain")
    printed = python("""
        from genericfunc import Target
        for attempt in (lambda: __import__("plain"), lambda: Target("npu")):
            try:
                attempt()
            except ImportError as error:
                print(error)
    """)
    assert len(printed) == 2
    assert all(message in line and get_include() in line for line in printed)


def test_an_install_without_the_extension_says_how_to_get_it(library, python):
    script = """
        import sys
        sys.modules["genericfunc._capi"] = None
        try:
            import probe
        except ImportError as error:
            print(error)
    """
    assert "then reinstall genericfunc" in python(script, PYTHONPATH=str(library.parent))[0]


def test_the_headers_are_in_the_sdist_and_in_the_wheel_that_is_made_from_it(tmp_path):
    root, source = Path(genericfunc.__file__).parents[1], tmp_path / "source"
    shutil.copytree(root / "genericfunc", source / "genericfunc", ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(root / name, source)
    script = """if True:
        import os, shutil, zipfile
        from setuptools import build_meta
        archive = build_meta.build_sdist("..")
        shutil.unpack_archive(f"../{archive}", "..")
        os.chdir(f"../{archive.removesuffix('.tar.gz')}")
        print(*zipfile.ZipFile(build_meta.build_wheel(".")).namelist())
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    headers = {f"genericfunc/include/{name}" for name in os.listdir(get_include())}
    assert "genericfunc/include/genericfunc.hpp" in headers
    assert headers <= set(done.stdout.splitlines()[-1].split())
