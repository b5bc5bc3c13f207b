"""Finds the system's C compiler, spells a target's options for it, and runs it."""

import errno
import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from genericfunc import Target
from targets import CompileError, Compiler, DeviceError, NoCompilerError, OutOfMemoryError, facts
from targets.codegen import run_process, temporary_folder
from targets.cpu.hardware import SET_MACROS, architecture, lacks, reported_features
from targets.runtime import c_compiler

if TYPE_CHECKING:
    from schedules.loops import Program

_CODE_FLAGS = ("-O2", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing")
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-pipe", "-Werror=implicit-function-declaration")

_CURE = (
    "Install gcc or clang, or run `pip install 'ziglang>=0.14'`, which brings one; "
    "or set CC to a compiler that is not on the PATH."
)
_MESSAGE_LINES = 20
_NO_MEMORY = re.compile("memory exhausted|out of memory|Cannot allocate memory|failed to map segment")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*")
# LLVM's names, where gcc or zig knows only another.
_X86_CPUS = {
    "generic": "x86-64",
    "corei7": "nehalem",
    "corei7-avx": "sandybridge",
    "core-avx-i": "ivybridge",
    "core-avx2": "haswell",
    "skx": "skylake-avx512",
}
_X86_FEATURES = {"sse4_1": "sse4.1", "sse4_2": "sse4.2"}
_ARM_FEATURES = {"neon": "simd", "fullfp16": "fp16"}
_ARM_DOTS = ("dotprod", "i8mm")


class CCompiler(Compiler):
    """The C compiler of one ``cpu`` target. ``pthreads=True`` is for code that starts threads itself."""

    def __init__(self, target: Target, *, pthreads: bool = False) -> None:
        self.target = target
        self.command = _compiler_for(target)
        self.machine_flags = _machine_flags(self.command, target)
        self.macros = predefined_macros(self.command, self.machine_flags)
        # gcc 12 can turn a loop of conditional stores into one that reads and writes every element.
        # And by default it lets a short loop straddle two cache lines, which can cost a quarter of its speed.
        cures = () if "__clang__" in self.macros else ("-fno-tree-loop-if-convert", "-falign-loops=64")
        chosen = filter(_is_machine_option, self.command[1:])
        self.flags: tuple[str, ...] = (*_CODE_FLAGS, *cures, *chosen, *self.machine_flags)
        """What its source must be built with, into whatever kind of file; spelled for this compiler."""
        self._links = (("-pthread", "-lm"),) if pthreads else _links(self.command, self.macros)
        # The macros hold the compiler's version and the instruction sets that `native` stands for.
        fingerprint = _fingerprint(self.command, self.machine_flags)
        self.identity = shlex.join(
            (*self.command, *self.flags, *_LIBRARY_FLAGS, *self._links[0], fingerprint)
        )

    @functools.cached_property
    def requires(self) -> tuple[str, ...]:  # type: ignore[override]
        return requirements(architecture(self.target), self.macros)

    def generate(self, program: "Program") -> str:
        from targets.cpu.dialect import generate  # Making a target must stay quick.

        return generate(program, facts(self.target), self.target.attrs.get("num-cores") or 0)

    def compile(self, source: str) -> bytes:
        try:
            with temporary_folder() as folder:
                code, library = Path(folder, "kernel.c"), Path(folder, "kernel.so")
                code.write_bytes(source.encode(errors="backslashreplace"))
                for link in self._links:
                    arguments = (*self.flags, *_LIBRARY_FLAGS, str(code), "-o", str(library), *link)
                    result = _run(self.command, arguments, folder)
                    if result.returncode == 0:
                        return library.read_bytes()
                message = _message(result).replace(folder + os.sep, "")
        except OSError as error:
            raise CompileError(
                f"The C compiler's temporary files could not be made: {error}. "
                "Set TMPDIR to a writable folder with free space."
            ) from error
        raise CompileError(f"{shlex.join(self.command)} could not compile the kernel:\n{message}")


def find_compiler() -> tuple[str, ...]:
    """The command that compiles C: ``CC``, else the first of cc, gcc, clang and ziglang."""
    return _find_compiler(c_compiler(), tuple(os.get_exec_path()))


def _compiler_for(target: Target) -> tuple[str, ...]:
    """With no ``CC``, a triple that the usual compiler cannot serve goes to the cross gcc of that name."""
    command, triple = find_compiler(), target.attrs.get("mtriple")
    if not triple or c_compiler() or _serves(command, _checked("mtriple", triple), architecture(target)):
        return command
    names = triple, _without_vendor(triple, architecture(target))
    found = (shutil.which(f"{name}-gcc") for name in names)
    return next(((os.path.abspath(program),) for program in found if program), command)


@functools.cache
def _find_compiler(chosen: tuple[str, ...], folders: tuple[str, ...]) -> tuple[str, ...]:
    path = os.pathsep.join(folders)
    if chosen:
        if program := shutil.which(chosen[0], path=path):
            return (os.path.abspath(program), *chosen[1:])
        raise NoCompilerError(
            f"CC names {chosen[0]!r}, and there is no such program. "
            "Set CC to a C compiler, or unset it to use cc, gcc or clang."
        )
    for name in ("cc", "gcc", "clang"):
        if program := shutil.which(name, path=path):
            return (os.path.abspath(program),)
    if importlib.util.find_spec("ziglang"):
        return (sys.executable, "-m", "ziglang", "cc")
    raise NoCompilerError(f"CPU kernels need a C compiler, and cc, gcc and clang are all missing. {_CURE}")


@functools.cache
def predefined_macros(command: tuple[str, ...], flags: tuple[str, ...]) -> Mapping[str, str]:
    """What the compiler says of itself and of the machine that `flags` describe."""
    result = _run(command, (*flags, "-dM", "-E", "-x", "c", os.devnull))
    macros = dict(re.findall(r"^#define (\w+) (.*)$", result.stdout, re.MULTILINE))
    if result.returncode == 0 and "__GNUC__" in macros:
        return types.MappingProxyType(macros)
    if not flags:
        raise NoCompilerError(
            f"{shlex.join(command)} does not work as a C compiler of gcc's or clang's kind:\n"
            f"{_message(result)}\n{_CURE}"
        )
    predefined_macros(command, ())  # Blames the compiler, if it fails with no options too.
    raise CompileError(
        f"{shlex.join(command)} refuses {shlex.join(flags)}. "
        f"Check the target's -mcpu, -mattr and -mtriple.\n{_message(result)}"
    )


def native_macros() -> Mapping[str, str]:
    """The macros for this very CPU, whatever machine options ``CC`` itself holds."""
    command = tuple(word for word in find_compiler() if not _is_machine_option(word))
    macros = predefined_macros(command, _native_flags(command))
    # The system may know of instructions in an Arm core that is newer than the compiler.
    return {**macros, **predefined_macros(command, _machine_flags(command, Target("cpu")))}


def requirements(family: str, macros: Mapping[str, str]) -> tuple[str, ...]:
    """The architecture, and then the instruction sets that code compiled under `macros` could hold."""
    sets = {name for name, macro in SET_MACROS.items() if macro in macros}
    if family == architecture() and (unreported := lacks(list(sets))):
        # The compiler asks the CPU itself, and an old system does not name all that it finds there.
        # Such a set cannot count, or this machine would refuse its own code.
        native = native_macros()
        sets -= {name for name in unreported if SET_MACROS[name] in native}
    return (family, *sorted(sets))


def feature_switches(target: Target) -> list[tuple[str, bool]]:
    """The target's ``-mattr``: each feature, and whether it is turned on."""
    return [
        (_checked("mattr", word[1:] if word.startswith(("+", "-")) else word), not word.startswith("-"))
        for word in target.attrs.get("mattr") or ()
    ]


def _checked(option: str, name: str) -> str:
    if not _NAME.fullmatch(name):
        raise CompileError(
            f"-{option} holds {name!r}, which is not a name. Use letters, digits, '.', '_' and '-', as in "
            "-mcpu=skylake-avx512, -mattr=+avx2,-fma or -mtriple=aarch64-linux-gnu."
        )
    return name


def _is_machine_option(word: str) -> bool:
    # These two belong with the next word. The first is Python's, before `ziglang`.
    return word.startswith("-m") and word not in ("-m", "-mllvm")


def is_zig(command: Sequence[str]) -> bool:
    return any(os.path.basename(word) in ("zig", "ziglang") for word in command)


def _machine_flags(command: tuple[str, ...], target: Target) -> tuple[str, ...]:
    cpu, triple = (
        _checked(option, name) if (name := target.attrs.get(option)) else "" for option in ("mcpu", "mtriple")
    )
    switches = feature_switches(target)
    family = architecture(target)
    flags = _triple_flags(command, triple, family) if triple else ()
    is_native_arm = family == architecture() == "aarch64" and cpu in ("", "native") and not is_zig(command)
    # gcc's `native` takes no suffixes, and finds no features in a core that is newer than itself.
    if is_native_arm and (reported := reported_features()) is not None:
        switches = [*((name, True) for name in _ARM_DOTS if name in reported), *switches]
        return (*flags, *([_arm_flag("", switches)] if switches else _native_flags(command)))
    if not cpu and family == architecture():
        if not switches:
            return (*flags, *_native_flags(command))
        cpu = "native"
    if family == "x86_64":
        cpu = _X86_CPUS.get(cpu, cpu)
        switches = [(_X86_FEATURES.get(name, name), on) for name, on in switches]
    if is_zig(command):
        names = "".join(("+" if on else "-") + re.sub("[.-]", "_", name) for name, on in switches)
        return (*flags, f"-mcpu={cpu.replace('-', '_') or 'baseline'}{names}")
    if family == "aarch64":
        return (*flags, _arm_flag(cpu, switches))
    if cpu:
        flags = (*flags, f"-march={cpu}" if family == "x86_64" else f"-mcpu={cpu}")
    return (*flags, *(f"-m{name}" if on else f"-mno-{name}" for name, on in switches))


@functools.cache
def _native_flags(command: tuple[str, ...]) -> tuple[str, ...]:
    flags = ("-march=native" if architecture() == "x86_64" else "-mcpu=native",)
    try:
        predefined_macros(command, flags)
    except CompileError:
        return ()  # Some compilers cannot detect the CPU; their baseline still runs on it.
    return flags


def _arm_flag(cpu: str, switches: list[tuple[str, bool]]) -> str:
    """On Arm, features are suffixes of one flag, and LLVM counts the version (``v8.2a``) among them."""
    version, suffixes = "v8", ""
    for name, on in switches:
        if found := re.fullmatch(r"(v[\d.]+)a", name):
            version = found[1] if on else version
        else:
            suffixes += ("+" if on else "+no") + _ARM_FEATURES.get(name, name)
    if version in ("v8", "v8.1") and any(map(dict(switches).get, _ARM_DOTS)):
        version = "v8.2"  # GNU's assembler refuses these instructions in an earlier one.
    is_named = cpu and (cpu != "generic" or version == "v8")
    return (f"-mcpu={cpu}" if is_named else f"-march=arm{version}-a") + suffixes


def _without_vendor(triple: str, family: str) -> str:
    system = (part for part in triple.split("-")[1:] if part not in ("unknown", "pc", "apple"))
    return "-".join((family, *system))


def _serves(command: tuple[str, ...], triple: str, family: str) -> bool:
    if is_zig(command) or "__clang__" in (macros := predefined_macros(command, ())):
        return True
    return f"__{family}__" in macros and ("linux" in triple) == ("__linux__" in macros)


def _triple_flags(command: tuple[str, ...], triple: str, family: str) -> tuple[str, ...]:
    if not _serves(command, triple, family):
        raise CompileError(
            f"{shlex.join(command)} cannot compile for -mtriple={triple}: each gcc serves one kind of machine. "
            f"Install a cross compiler such as {triple}-gcc and unset CC, or set CC to that or to clang."
        )
    if is_zig(command):
        return ("-target", _without_vendor(triple, family).replace("darwin", "macos"))
    return (f"--target={triple}",) if "__clang__" in predefined_macros(command, ()) else ()


def _links(command: tuple[str, ...], macros: Mapping[str, str]) -> tuple[tuple[str, ...], ...]:
    """The ways to link, quickest first."""
    usual = ("-lm",)
    if "__linux__" not in macros or is_zig(command):
        return (usual,)
    # Reading libc and the start files is a third of a small compile. A kernel has nothing to start,
    # and the process that loads it supplies libc; but it may not have libm where kernels can see it.
    quick = ("-nostdlib", "-lm", "-lgcc")
    return (quick if "__clang__" in macros else (*quick, "-fno-use-linker-plugin"), usual)


@functools.cache
def _fingerprint(command: tuple[str, ...], flags: tuple[str, ...]) -> str:
    try:
        # A home folder may be shared with machines whose libm is older.
        libc = os.confstr("CS_GNU_LIBC_VERSION")
    except (ValueError, OSError):
        libc = None
    return hashlib.sha256(
        repr((libc, sorted(predefined_macros(command, flags).items()))).encode()
    ).hexdigest()


def _run(
    command: Sequence[str], arguments: Sequence[str], folder: str | None = None
) -> subprocess.CompletedProcess[str]:
    """A shortage passes, so it must not be taken for a missing compiler or a refused option: those are kept."""
    try:
        result = run_process((*command, *arguments), folder)
    except OSError as error:
        problem = f"{shlex.join(command)} could not be started: {error}."
        if error.errno == errno.ENOMEM:
            raise OutOfMemoryError(problem) from error
        if error.errno in (errno.EAGAIN, errno.EMFILE, errno.ENFILE):
            raise DeviceError(f"{problem} Raise the limit on processes or on open files.") from error
        raise NoCompilerError(f"{problem} {_CURE}") from error
    if result.returncode and _NO_MEMORY.search(result.stderr):
        raise OutOfMemoryError(f"{shlex.join(command)} ran out of memory:\n{_message(result)}")
    return result


def _message(result: subprocess.CompletedProcess[str]) -> str:
    lines = result.stderr.strip().splitlines() or [
        f"It printed no message; its status was {result.returncode}."
    ]
    # Warnings may come first, and must not push the error out of sight.
    first = next((number for number, line in enumerate(lines) if "error:" in line), 0)
    start = max(0, min(first, len(lines) - _MESSAGE_LINES))
    return "\n".join(lines[start : start + _MESSAGE_LINES])
