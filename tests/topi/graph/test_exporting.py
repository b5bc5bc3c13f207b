import ctypes
import os
import platform
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest

import targets
import topi
from schedules import te
from targets.cpu import hardware
from topi.errors import ModuleFileError
from topi.graph import SubgraphDelegate
from topi.graph.export import cpu_features

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((48, 64), "f").T
X = RANDOM.standard_normal((300, 64), "f")
ONES = np.ones(3, "f")
ROWS = np.array([299, 0, -2])
COMPILERS = [
    pytest.param(each, marks=pytest.mark.skipif(not shutil.which(each), reason=f"{each} is not installed"))
    for each in ("gcc", "clang")
]


def network(x, rows):
    hidden = topi.softmax(topi.matmul(x, W))
    return {"hidden": hidden, "picked": topi.take(hidden, rows, axis=0)}


@pytest.fixture(scope="module")
def module():
    return topi.compile(topi.capture(network, te.placeholder((te.var("n"), 64)), ROWS), "cpu")


@pytest.fixture(scope="module")
def folder(module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "made" / "here"
    module.export_c(folder, {"n": len(X)})
    build(folder, "-Wall", "-Werror")
    return folder


def build(folder, *flags, compiler="cc", output="example"):
    command = [compiler, "-O2", *flags, *sorted(each.name for each in folder.glob("*.c"))]
    done = subprocess.run([*command, "-lm", "-pthread", "-o", output], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def example(folder, *words):
    return subprocess.run([folder / "example", *words], capture_output=True, text=True, timeout=60)


def files_of(folder, arrays):
    paths = [folder / f"input{at}.bin" for at in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        path.write_bytes(array.tobytes())
    return paths


def assert_agrees(folder, module, *arrays, sizes=()):
    expected = module(*arrays)
    expected = expected if type(expected) is tuple else (expected,)
    paths = [folder / f"output{at}.bin" for at in range(len(expected))]
    done = example(folder, *sizes, *files_of(folder, arrays), *paths)
    assert done.returncode == 0, done.stderr
    for path, wanted in zip(paths, expected, strict=True):
        found = np.fromfile(path, wanted.dtype).reshape(wanted.shape)
        np.testing.assert_allclose(found.astype("d"), wanted.astype("d"), rtol=1e-5, atol=1e-7)
    return done.stdout


def test_the_example_gives_the_modules_results(folder, module):
    assert_agrees(folder, module, X, ROWS)


def test_the_example_makes_up_its_own_inputs(folder, module):
    hidden, picked = example(folder).stdout.splitlines()
    assert hidden.startswith("hidden: float32[300, 48] = [") and picked.startswith("picked: float32[3, 48]")
    expected = module(np.resize(np.arange(1, 8, dtype="f") / 8, X.shape), 0 * ROWS)[0][0, :6]
    np.testing.assert_allclose(np.array(hidden.split("= [")[1].split(",")[:6], "f"), expected, rtol=1e-4)


def test_a_bad_index_is_a_fault_with_the_modules_message(folder, module):
    with pytest.raises(IndexError) as raised:
        module(X, ROWS + 1)
    done = example(folder, *files_of(folder, [X, ROWS + 1]))
    assert (done.returncode, done.stderr.strip()) == (1, str(raised.value))


def test_the_example_refuses_files_that_do_not_fit(folder):
    for rows in (X[1:], np.concatenate([X, X])):
        done = example(folder, *files_of(folder, [rows, ROWS]))
        assert done.returncode == 2 and "float32[300, 64], which takes 76800 bytes" in done.stderr
    assert "input rows: int64[3]" in example(folder, "one").stderr


def test_the_arena_may_lie_anywhere_and_is_not_overrun(folder, module):
    build(folder, "-shared", "-fPIC", output="library.so")
    library = ctypes.CDLL(str(folder / "library.so"))
    size = int((folder / "network_module.h").read_text().split("ARENA_BYTES ((size_t)")[1].split(")")[0])
    room, outputs = np.full(size + 200, 7, "u1"), [np.empty((rows, 48), "f") for rows in (300, 3)]
    start = 65 - room.ctypes.data % 64
    arrays = X, ROWS, *outputs, room[start:]
    assert library.network_run(*[ctypes.c_void_p(each.ctypes.data) for each in arrays]) == 0
    np.testing.assert_allclose(outputs[1], module(X, ROWS)[1], rtol=1e-5)
    assert size and (room[:start] == 7).all() and (room[start + size :] == 7).all()


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_the_makefile_builds_it(module, tmp_path):
    module.export_c(tmp_path, {"n": 300})
    subprocess.run(["make", "-C", tmp_path], check=True, capture_output=True)
    assert "-fwrapv" in (tmp_path / "Makefile").read_text()
    assert_agrees(tmp_path, module, X, ROWS)


def test_the_makefile_has_the_path_of_a_compiler_only_if_its_name_would_not_find_it(
    module, tmp_path, monkeypatch
):
    (hidden := tmp_path / "cc").symlink_to(shutil.which("cc"))
    for compiler in ("cc", str(hidden)):
        monkeypatch.setenv("CC", compiler)
        module.export_c(tmp_path / "exported", {"n": 300})
        assert (tmp_path / "exported" / "Makefile").read_text().startswith(f"CC = {compiler}\n")


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_loaded_module_exports_with_no_compiler(module, tmp_path, python, compiler):
    module.save(tmp_path / "m.topi")
    script = f"import topi; topi.load('{tmp_path}/m.topi').export_c('{tmp_path}/c', {{'n': 300}})"
    python(script, PATH="", CC="no-such-compiler")
    build(tmp_path / "c", compiler=compiler)
    assert_agrees(tmp_path / "c", module, X, ROWS)


def test_any_names_dtypes_and_layouts_build(tmp_path):
    def function(int, größe, grosse, arena, empty):
        return {
            "a*/b": topi.add(int, 1),
            "a/*b": größe,
            'q"??/\\': grosse,
            "arena": arena,
            "\n%s$": empty,
            "wraps": topi.greater(topi.add(int, 1), int),
        }

    function.__name__ = function.__qualname__ = "*/ int"
    arrays = (
        np.array([[1, 2, 2**31 - 1], [4, 5, 6]], "i4").T,
        np.array([-1.5, 2**-24, np.inf], "f2"),
        np.array(-3.25, ml_dtypes.bfloat16),
        np.array([2**64 - 1], "u8"),
        np.zeros((0, 3)),
    )
    module = topi.compile(topi.capture(function, *arrays), "cpu")
    module.export_c(tmp_path)
    build(tmp_path, "-Wall", "-Werror")
    printed = assert_agrees(tmp_path, module, *arrays)
    assert "a*/b: int32[3, 2] = [2, 5, 3, 6, -2147483648, 7]" in printed
    assert "a/*b: float16[3] = [-1.5, 5.96046e-08, inf]" in printed
    assert 'q"??/\\: bfloat16[] = [-3.25]' in printed and f"[{2**64 - 1}]" in printed
    assert "with the strides [1, 3]" in next(tmp_path.glob("*.h")).read_text()


@topi.operator
def paths(x):
    columns, state = x.shape[1], te.placeholder(x.shape)
    first = te.compute((1, columns), lambda t, j: x[0, j])
    step = te.compute(
        x.shape, lambda t, j: te.maximum(state[t - 1, j], state[t - 1, (j + 1) % columns]) + x[t, j]
    )
    return te.scan(first, step, state)


def test_sorts_need_no_python(tmp_path):
    x = RANDOM.standard_normal((3, 700), "f")
    module = topi.compile(topi.capture(lambda x: (topi.sort(x), *topi.topk(x, 5)), x), "cpu")
    module.export_c(tmp_path)
    build(tmp_path, "-Wall", "-Werror")
    assert_agrees(tmp_path, module, x)


def test_a_scan_is_a_loop_inside_its_kernel(tmp_path):
    x = RANDOM.standard_normal((2000, 5), "f")
    module = topi.compile(topi.capture(paths, x), "cpu")
    module.export_c(tmp_path)
    source = next(tmp_path.glob("*_module.c")).read_text()
    assert source.count("gf_parallel_for); }") == 2 and len(source) < 3000
    build(tmp_path)
    assert_agrees(tmp_path, module, x)


@topi.operator
def fading(x):
    state = te.placeholder(x.shape)
    first = te.compute((1, 3), lambda t, j: x[0, j])
    step = te.compute(x.shape, lambda t, j: state[t - 1, 2 - j] + x[t, j] * (0.5 / (t * t)))
    return te.scan(first, step, state)


def test_a_scan_whose_scalars_follow_the_step_is_a_loop_too(tmp_path):
    x = RANDOM.standard_normal((50, 3), "f")
    module = topi.compile(topi.capture(fading, x), "cpu")
    module.export_c(tmp_path)
    source = next(tmp_path.glob("*_module.c")).read_text()
    assert source.count("gf_parallel_for); }") == 2
    build(tmp_path)
    assert_agrees(tmp_path, module, x)


def scaled_by(by):
    def scaled(x):
        return x * np.full(3, by, "f") if by > 1 else topi.negative(x)

    return topi.compile(topi.capture(scaled, ONES), "cpu")


def visible(folder):
    """What a compiler sees: an empty file adds nothing to a build."""
    files = {
        each.name: each.read_bytes() for each in folder.glob("[!.]*") if each.exists() or each.suffix == ".c"
    }
    return {name: content for name, content in files.items() if content}


def test_two_modules_in_a_folder_both_build_and_link(tmp_path):
    first, second = scaled_by(2), topi.compile(topi.capture(topi.abs, ONES), "cpu")
    first.export_c(tmp_path)
    own = {name: content for name, content in visible(tmp_path).items() if name.startswith("scaled")}
    second.export_c(tmp_path)
    assert own.items() <= visible(tmp_path).items()
    build(tmp_path)
    assert_agrees(tmp_path, second, -ONES)
    subprocess.run(["make", "-s", "scaled_example"], cwd=tmp_path, check=True)
    (tmp_path / "scaled_example").replace(tmp_path / "example")
    assert_agrees(tmp_path, first, ONES)


def test_another_module_of_the_same_name_destroys_nothing(tmp_path):
    def scaled(x):
        return topi.negative(x)

    scaled_by(2).export_c(tmp_path)
    before, other = visible(tmp_path), topi.compile(topi.capture(scaled, ONES), "cpu")
    other.save(tmp_path / ".other.topi")
    for each in (other, topi.load(tmp_path / ".other.topi")):
        with pytest.raises(ModuleFileError, match=r"another module named scaled.*name="):
            each.export_c(tmp_path)
    with pytest.raises(ModuleFileError, match="macros"):
        other.export_c(tmp_path, name="Scaled")
    with pytest.raises(ValueError, match="a letter"):
        other.export_c(tmp_path, name="../x")
    assert visible(tmp_path) == before
    other.export_c(tmp_path, name="negated")
    assert visible(tmp_path)["scaled_weights.c"] and b"negated_run" in visible(tmp_path)["negated_module.h"]
    other.export_c(tmp_path, name="scaled")
    assert "scaled_weights.c" not in visible(tmp_path)


def test_each_lambda_in_a_folder_gets_a_name_of_its_own(tmp_path):
    first, second = (topi.compile(topi.capture(lambda x, w=ONES * by: x * w, ONES), "cpu") for by in (2, 3))
    first.export_c(tmp_path)
    weights = visible(tmp_path)["lambda_weights.c"]
    for _ in range(2):
        with pytest.warns(UserWarning, match="exported as lambda_2"):
            second.export_c(tmp_path)
        first.export_c(tmp_path)
    assert visible(tmp_path)["lambda_weights.c"] == weights != visible(tmp_path)["lambda_2_weights.c"]
    assert len([*tmp_path.glob("*.h")]) == 2


@pytest.mark.parametrize(("old", "new"), [(None, 2), (1, 2), (2, 1)], ids=["first", "more files", "fewer"])
def test_an_export_is_all_or_nothing_at_every_step(tmp_path, monkeypatch, old, new):
    """A kill leaves what the folder holds between two calls of the system, so each such state is kept."""
    home, module, states = tmp_path / "c", scaled_by(new), []
    if old:
        scaled_by(old).export_c(home)
    before = visible(home)

    def watched(function):
        def call(*args, **kwargs):
            if not copying and home.exists():
                copying.append(True)
                states.append(shutil.copytree(home, tmp_path / f"{len(states)}", symlinks=True))
                copying.clear()
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        copying = []
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        module.export_c(home)
    after = visible(home)
    assert before != after and sorted(os.listdir(home)) == sorted(after) and len(states) > 10
    assert all(visible(each) in (before, after) for each in states)
    for each in states[::5]:
        module.export_c(each)
        assert visible(each) == after and sorted(os.listdir(each)) == sorted(after)


def test_an_export_needs_no_links(tmp_path, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    scaled_by(1).export_c(tmp_path / "fresh")
    scaled_by(2).export_c(tmp_path / "c")
    monkeypatch.setattr(os, "symlink", refuse)
    scaled_by(1).export_c(tmp_path / "c")
    assert visible(tmp_path / "c") == visible(tmp_path / "fresh")


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="it needs x86 and qemu-user"
)
@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_cpu_without_the_instructions_gets_a_fault(tmp_path, compiler):
    topi.compile(topi.capture(topi.tanh, X), "cpu -mcpu=haswell").export_c(tmp_path)
    subprocess.run(["make", "-s", f"CC={compiler}"], cwd=tmp_path, check=True)
    for cpu in ("Haswell", "qemu64", "IvyBridge", "Haswell,-fma", "Haswell,-xsave"):
        done = subprocess.run(
            ["qemu-x86_64", "-cpu", cpu, tmp_path / "example"], capture_output=True, text=True
        )
        assert (done.returncode, "lacks instructions" in done.stderr) == (cpu != "Haswell",) * 2, cpu


def test_every_x86_set_that_a_kernel_can_require_is_checked():
    assert {name for bits in cpu_features._CPUID.values() for name in bits} == set(hardware._X86_SETS)


def test_an_export_replaces_its_earlier_version_and_nothing_else(module, tmp_path):
    scaled_by(2).export_c(tmp_path)
    shutil.copy(tmp_path / "scaled_module.h", tmp_path / "kept.h")
    (tmp_path / "notes.txt").write_text("mine")
    scaled_by(1).export_c(tmp_path)
    assert not (tmp_path / "scaled_weights.c").exists() and (tmp_path / "kept.h").exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"

    edited = tmp_path / "example.c"
    edited.write_text("// mine\n" + edited.read_text())
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    with pytest.raises(ModuleFileError, match=r"would replace example\.c"):
        module.export_c(tmp_path, {"n": 4})
    assert before == {each: each.read_bytes() for each in tmp_path.iterdir()}
    with pytest.raises(ModuleFileError, match="cannot be written"):
        module.export_c(edited, {"n": 4})


@topi.operator
def by_hand(x):
    return te.compute(x.shape, lambda *at: x[at])


@by_hand.register_kernel("cpu")
def copy(x):
    return x.copy()


class Opaque(SubgraphDelegate):
    def compile(self, graph):
        return b"its own"

    def load(self, compiled):
        return lambda inputs, outputs: np.negative(*inputs, out=outputs[0])


@pytest.mark.parametrize(
    ("operator", "options", "message"),
    [
        (by_hand, {"target": "cpu"}, "'by_hand' calls the Python function"),
        (topi.negative, {"target": "reference"}, "'negative' runs on 'reference'"),
        pytest.param(
            topi.negative, {"target": "opencl"}, "'negative' runs on 'opencl'", marks=pytest.mark.opencl
        ),
        (
            topi.negative,
            {"target": "cpu", "delegates": [Opaque("reference")], "pin": {"negative": "reference"}},
            "'negative' is a subgraph",
        ),
    ],
)
def test_what_is_not_c_is_refused_before_anything_is_written(operator, options, message, tmp_path):
    module = topi.compile(topi.capture(operator, X), **options)
    with pytest.raises(targets.UnsupportedError, match=message):
        module.export_c(tmp_path / "c")
    assert not (tmp_path / "c").exists()


def test_a_symbolic_size_is_an_argument(module, tmp_path):
    module.export_c(tmp_path)
    build(tmp_path, "-Wall", "-Werror")
    assert "int network_run(int64_t n, const float *x," in (tmp_path / "network_module.h").read_text()
    for count in (300, 7):
        assert_agrees(tmp_path, module, X[:count], np.array([6, 0, -2]), sizes=[f"n={count}"])
    done = example(tmp_path, "n=7", *files_of(tmp_path, [X[:7], ROWS]))
    assert done.returncode == 1 and "an index that comes from data is outside" in done.stderr
    assert example(tmp_path, "n=-1").returncode == 2


def test_loops_and_sizes_from_data_are_exported(tmp_path):
    from tests.topi.onnx.test_control import HALVING, compiled

    module = compiled(HALVING, "cpu")
    module.export_c(tmp_path)
    build(tmp_path, "-Wall", "-Werror", "-fsanitize=address")
    printed = assert_agrees(
        tmp_path, module, np.float32([1, 1e30]), np.array(900), np.array(True), sizes=["n=2"]
    )
    assert "peaks: float32[100]" in printed


def test_exported_state_grows_in_place(tmp_path):
    def decoder(x, past):
        present = topi.concat([past, x * 2], axis=1)
        return {"total": topi.sum(present, axis=1), "present": present}

    types = te.placeholder((2, 1)), te.placeholder((2, te.var("length")))
    topi.compile(topi.capture(decoder, *types), "cpu").export_c(tmp_path)
    (tmp_path / "example.c").write_text("""
        #include <stdio.h>
        #include "decoder_module.h"
        int main(void) {
            float cache[2][3], total[2], x[] = {1, 10};
            decoder_workspace *workspace = decoder_create();
            for (int length = 0; length < 4; length++) {
                int fault = decoder_resume(length, 3, x, total, cache[0], workspace);
                fault ? puts(decoder_fault(fault)) : printf("%g %g, ", total[0], total[1]);
            }
            decoder_destroy(workspace);
        }
    """)
    build(tmp_path, "-Wall", "-Werror")
    assert example(tmp_path).stdout.startswith(
        "2 20, 4 40, 6 60, decoder cannot run with these sizes: 'capacity'"
    )
