import importlib.util
import shutil
import sys

import numpy as np
import pytest

import genericfunc
from genericfunc import Target
from targets.cpu import toolchain
from targets.cpu.toolchain import CCompiler
from targets.errors import CompileError, NoCompilerError
from targets.runtime.host import HOST

on_x86 = pytest.mark.skipif(toolchain.architecture() != "x86_64", reason="needs an x86-64 machine")

LIBRARY_CALLS = """
void gamma_of(void *const *arguments, void *parallel_for) {
    double *x = arguments[0];
    x[0] = __builtin_tgamma(x[0]);
    __builtin_memset(x + 2, 0, 8 * (unsigned long)x[1]);
    x[1] = (double)(((__int128)x[0] << 64) / ((__int128)x[1] << 64));
}
"""


def use(monkeypatch, name):
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
    monkeypatch.setenv("CC", name)


def fake_compiler(folder, name, script):
    path = folder / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o700)
    return path


@pytest.mark.parametrize("name", ["gcc", "clang"])
def test_a_kernel_finds_libm_libc_and_the_compilers_own_routines(monkeypatch, name):
    use(monkeypatch, name)
    (kernel,) = HOST.load(CCompiler(Target("cpu")).compile(LIBRARY_CALLS), ["gamma_of"])
    x = np.array([5.0, 2.0, 7.0, 7.0])
    HOST.launch(kernel, [HOST.unwrap(x)])
    assert x.tolist() == [24, 12, 0, 0]


def test_a_compile_error_carries_the_compilers_message():
    with pytest.raises(CompileError, match=r"kernel\.c:1.*undeclared") as caught:
        CCompiler(Target("cpu")).compile("int f(void) { return nowhere; }")
    assert "genericfunc-" not in str(caught.value)


def test_no_compiler_is_an_error_with_the_cure(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(NoCompilerError, match=r"pip install 'ziglang") as caught:
        CCompiler(Target("cpu"))
    assert isinstance(caught.value, genericfunc.UnavailableError)


def test_ziglang_is_the_last_resort(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "ziglang")
    assert toolchain.find_compiler() == (sys.executable, "-m", "ziglang", "cc")


@pytest.mark.parametrize("name", ["no-such-compiler", "false", "true"])
def test_a_cc_that_is_no_compiler_is_named(monkeypatch, name):
    monkeypatch.setenv("CC", name)
    with pytest.raises(NoCompilerError, match=name):
        CCompiler(Target("cpu"))


def test_the_compiler_is_probed_once(monkeypatch, tmp_path):
    log = tmp_path / "log"
    monkeypatch.setenv("CC", str(fake_compiler(tmp_path, "cc", f"echo >> {log}; echo '#define __GNUC__ 9'")))
    assert CCompiler(Target("cpu")).identity == CCompiler(Target("cpu -num-cores=1")).identity
    assert log.read_text() == "\n"


def test_a_new_version_of_the_compiler_has_another_identity(monkeypatch, tmp_path):
    identities = set()
    for version in (9, 10):
        monkeypatch.setenv("CC", str(fake_compiler(tmp_path, "cc", f"echo '#define __GNUC__ {version}'")))
        identities.add(CCompiler(Target("cpu")).identity)
        toolchain.predefined_macros.cache_clear()
        toolchain._fingerprint.cache_clear()
    assert len(identities) == 2


def test_arguments_in_cc_reach_the_compiler_and_the_identity(monkeypatch):
    plain = CCompiler(Target("cpu"))
    monkeypatch.setenv("CC", f"{' '.join(plain.command)} -DANSWER=42")
    compiler = CCompiler(Target("cpu"))
    assert compiler.macros["ANSWER"] == "42"
    assert compiler.identity != plain.identity


@pytest.mark.parametrize(
    ("name", "options", "flags"),
    [
        ("cc", "-mcpu=core-avx2 -mattr=+sse4_1,-fma", "-march=haswell -msse4.1 -mno-fma"),
        (
            "cc",
            "-mtriple=aarch64-linux-gnu -mcpu=cortex-a76 -mattr=+neon,-sve",
            "-mcpu=cortex-a76+simd+nosve",
        ),
        ("cc", "-mtriple=aarch64-linux-gnu -mattr=+v8.2a,+dotprod", "-march=armv8.2-a+dotprod"),
        ("cc", "-mtriple=aarch64-linux-gnu -mattr=+dotprod", "-march=armv8.2-a+dotprod"),
        ("cc", "-mtriple=aarch64-linux-gnu -mcpu=generic -mattr=+i8mm", "-march=armv8.2-a+i8mm"),
        ("cc", "-mtriple=aarch64-linux-gnu -mattr=+v8.6a,+i8mm", "-march=armv8.6-a+i8mm"),
        ("cc", "-mtriple=aarch64-linux-gnu -mattr=-dotprod", "-march=armv8-a+nodotprod"),
        ("zig", "-mcpu=skylake-avx512 -mattr=-sse4.1", "-mcpu=skylake_avx512-sse4_1"),
        ("zig", "-mtriple=aarch64-unknown-linux-gnu", "-target aarch64-linux-gnu -mcpu=baseline"),
    ],
)
@on_x86
def test_llvm_names_are_spelled_as_each_compiler_wants(monkeypatch, tmp_path, name, options, flags):
    script = "echo '#define __GNUC__ 9'; echo '#define __aarch64__ 1'; echo '#define __linux__ 1'"
    monkeypatch.setenv("CC", str(fake_compiler(tmp_path, name, script)))
    assert " ".join(CCompiler(Target(f"cpu {options}")).machine_flags) == flags


@pytest.mark.parametrize("options", ["-mcpu=abacus", "-mattr=+telepathy", "-mattr=+32"])
def test_an_unknown_cpu_or_feature_is_an_error_that_names_the_option(options):
    with pytest.raises(CompileError, match=options.partition("=")[0]):
        CCompiler(Target(f"cpu {options}"))


@on_x86
def test_clang_takes_a_foreign_triple_and_gcc_says_why_it_cannot(monkeypatch):
    target = Target("cpu -mtriple=aarch64-linux-gnu")
    use(monkeypatch, "clang")
    assert "__aarch64__" in CCompiler(target).macros
    use(monkeypatch, "gcc")
    with pytest.raises(CompileError, match="aarch64-linux-gnu-gcc"):
        CCompiler(target)


@pytest.mark.parametrize("triple", ["aarch64-linux-gnu", "aarch64-unknown-linux-gnu"])
def test_a_foreign_triple_finds_its_cross_gcc_unless_cc_is_set(monkeypatch, tmp_path, triple):
    macros = "echo '#define __GNUC__ 9'; echo '#define __linux__ 1'; echo '#define __{}__ 1'"
    usual = fake_compiler(tmp_path, "cc", macros.format("x86_64"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    target = Target(f"cpu -mtriple={triple} -mcpu=generic")
    with pytest.raises(CompileError, match="Install a cross compiler"):
        CCompiler(target)
    cross = fake_compiler(tmp_path, "aarch64-linux-gnu-gcc", macros.format("aarch64"))
    assert CCompiler(target).command == (str(cross),)
    monkeypatch.setenv("CC", str(usual))
    with pytest.raises(CompileError, match="unset CC"):
        CCompiler(target)


@pytest.mark.skipif(toolchain.architecture() != "x86_64", reason="needs an x86-64 machine")
def test_flags_describe_the_code_and_the_machine_but_not_the_kind_of_file(monkeypatch):
    command = toolchain.find_compiler()
    monkeypatch.setenv("CC", f"{' '.join(command)} -mbmi2")
    flags = toolchain.CCompiler(Target("cpu -mcpu=x86-64 -mattr=+avx2")).flags
    assert {"-O2", "-fwrapv", "-ffp-contract=off"} <= set(flags)
    assert not {"-shared", "-fPIC", "-pipe", "-lm"} & set(flags)
    assert {"__AVX2__", "__BMI2__"} <= toolchain.predefined_macros(command, flags).keys()
