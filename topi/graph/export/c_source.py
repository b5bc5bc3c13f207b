"""The text of each file that a module is exported as."""

import contextlib
import math
import os
import re
import shlex
import shutil
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt

from genericfunc import Error
from schedules.ir import dtypes
from targets.backend import ask, get_compiler
from targets.codegen.names import Identifiers
from targets.cpu.threads import POOL_SOURCE
from targets.cpu.toolchain import CCompiler, is_zig
from targets.runtime.executable import Executable, Launch
from targets.runtime.host import ALIGNMENT
from topi.graph.export import cpu_features
from topi.graph.export.c_text import c_type, comment, encoded, literal
from topi.graph.ir.nodes import type_text
from topi.graph.runtime.plan import ArrayLocation, ExecutionPlan, ScratchRegion
from topi.graph.runtime.program import ArrayStorage, Compute

_SAMPLES = 7
_LINE_BYTES, _CHUNK_BYTES = 256, 1 << 20
_OCTAL = np.array([b"\\%03o" % byte for byte in range(256)], "S4")
_PLAIN_FLAGS = ("-O2", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing")
_GCC_ONLY = "no-tree-loop-if-convert"
# All but those that say how code is called or tuned.
_CHOOSES_INSTRUCTIONS = re.compile(r"-m(?!(32|64|llvm|abi=.*|tune=.*|.*version-min=.*|)$)")
_LACKING_CPU = -1

_MAKEFILE = """CC = {command}
CFLAGS = {flags}
OBJECTS = {objects}

example: example.o $(OBJECTS)
\t$(CC) $(CFLAGS) $(LDFLAGS) -o $@ example.o $(OBJECTS) -lm -pthread

example.o {prefix}_module.o: {prefix}_module.h
{others}
clean:
\trm -f example example.o $(OBJECTS){made}

.PHONY: clean
"""
_LINK = "\t$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ -lm -pthread"


class CSources:
    def __init__(self, plan: ExecutionPlan, prefix: str, origin: str) -> None:
        self._plan, program = plan, plan.program
        self._prefix, self._origin = prefix, origin
        self._steps = [step for step in program.steps if isinstance(step, Compute)]
        self._labels = [*program.inputs, *program.outputs]
        self._count = len(program.inputs)
        executables = (step.executable for step in self._steps)
        units = {executable.source: executable for executable in executables if executable.program.kernels}
        self._units = {unit.source: (f"{prefix}_kernels{at}", unit) for at, unit in enumerate(units.values())}
        needs = [unit.requires for unit in units.values() if unit.requires]
        self._family = needs[0][0] if needs else ""
        self._sets = sorted({name for need in needs for name in need[1:]})
        self._needed = cpu_features.spelled(self._family, self._sets)
        constants = (storage for storage in program.storages if storage.data is not None)
        self._weights = {storage: f"{prefix}_weight{at}" for at, storage in enumerate(constants)}

    def files(self, others: Mapping[str, Sequence[str]]) -> dict[str, Iterable[bytes]]:
        """`others` has the objects of each other module's example, which the Makefile goes on building."""
        prefix = self._prefix
        check = cpu_features.check(f"{prefix}_can_run", self._family, self._sets) if self._needed else ""
        texts = {f"{prefix}_module.h": self._header(), f"{prefix}_module.c": self._module()}
        for at, (name, unit) in enumerate(self._units.values()):
            texts[f"{name}.c"] = _unit(name, unit, "" if at else check)
        texts["pool.c"] = POOL_SOURCE.read_text(encoding="utf-8")
        files: dict[str, Iterable[bytes]] = {name: [encoded(text)] for name, text in texts.items()}
        if self._weights:
            files[f"{prefix}_weights.c"] = _embedded(self._weights)
        objects = [f"{name[:-2]}.o" for name in files if name.endswith(".c")]
        files["example.c"] = [encoded(self._example())]
        files["Makefile"] = [os.fsencode(self._makefile(objects, others))]
        return files

    def _filled(self, template: str, **fields: object) -> str:
        text = Path(__file__).with_name(f"exported_{template}").read_text(encoding="utf-8")
        return string.Template(text).substitute(fields, prefix=self._prefix, PREFIX=self._prefix.upper())

    def _parameters(self, names: Sequence[str]) -> str:
        declared = [
            f"{'const ' * self._is_read_only(at)}{c_type(spec.dtype)} *{name}"
            for at, (name, spec) in enumerate(zip(names, self._plan.specs, strict=True))
        ]
        return ", ".join([*declared, "void *arena"])

    def _is_read_only(self, at: int) -> bool:
        return at < self._count and at not in self._plan.program.written_inputs

    def _is_late(self, at: int) -> bool:
        """Whether the shape of this array depends on data."""
        return False

    def _described(self, at: int, name: str, label: str, typed: str) -> str:
        role = "input" if self._is_read_only(at) else "input and output" if at < self._count else "output"
        return f" *     {name}: {role} {typed}{'' if name == label else f', named {comment(label)}'}"

    def _titles(self) -> dict[str, str]:
        program = self._plan.program
        return {
            "name": comment(program.name),
            "target": comment(str(program.target)),
            "origin": comment(self._origin),
        }

    def _header(self) -> str:
        plan, supply = self._plan, Identifiers()
        for word in ("arena", "errno", "stdin", "stdout", "stderr"):
            supply.fresh(word)
        names, lines, counts = [supply.fresh(label) for label in self._labels], [], []
        for at, (name, label, spec) in enumerate(zip(names, self._labels, plan.specs, strict=True)):
            strides = "" if spec.strides is None else f", with the strides {list(spec.strides)}"
            lines.append(self._described(at, name, label, f"{type_text(spec.dtype, spec.shape)}{strides}"))
            counts.append(f"#define {self._prefix.upper()}_{name}_COUNT ((size_t){math.prod(spec.shape)})")
        arena = plan.regions.get(ScratchRegion(None), 0)
        return self._filled(
            "module.h",
            **self._titles(),
            arena=arena and arena + ALIGNMENT - 1,
            counts="\n".join(counts),
            arrays="\n".join(lines),
            parameters=self._parameters(names),
        )

    def _module(self) -> str:
        plan, faults, body = self._plan, list[str](), []
        for step in self._steps:
            body += ["", f"/* {comment(step.name)} */", *self._launches(step, len(faults))]
            count = len(step.executable.program.faults)
            faults += [str(plan.fault(step, status)) for status in range(1, count + 1)]
        return self._filled(
            "module.c",
            declarations=self._declarations(),
            faults=self._cases(dict(enumerate(faults, 1))),
            # The user's names could hide a kernel's.
            parameters=self._parameters([f"array{at}" for at in range(len(self._labels))]),
            slack=ALIGNMENT - 1,
            body="\n".join(f"    {line}".rstrip() for line in (*self._cpu_check(), *body)),
        )

    def _declarations(self) -> str:
        lines = [
            f"entry_t {name}_{at};"
            for name, unit in self._units.values()
            for at in range(len(unit.program.kernels))
        ]
        lines += [f"extern const unsigned char {name}[];" for name in self._weights.values()]
        return "\n".join([*lines, *[f"int {self._prefix}_can_run(void);"] * bool(self._needed)])

    def _cpu_check(self) -> list[str]:
        return [f"if (!{self._prefix}_can_run()) return {_LACKING_CPU};"] if self._needed else []

    def _cases(self, messages: dict[int, str]) -> str:
        if self._needed:
            messages[_LACKING_CPU] = (
                f"This CPU lacks instructions that {self._prefix} was compiled for. It needs all of "
                f"{', '.join(self._needed)}. Compile the module with an -mcpu that this machine has."
            )
        return "".join(f"    case {at}: return {literal(text)};\n" for at, text in messages.items())

    def _launches(self, step: Compute, earlier_faults: int) -> Iterator[str]:
        kernels, places = self._plan.plans[step], [*map(self._address, self._plan.places(step)), "&status"]

        for launch in (planned for planned in kernels.unrolled() if isinstance(planned, Launch)):
            arguments = [
                f"{{.pointer = {places[value]}}}" if isinstance(value, int) else _scalar(value)
                for value in launch.arguments
            ]
            entry = f"{self._units[step.executable.source][0]}_{launch.kernel}"
            # In a block of their own, all launches' arguments share a little of the stack.
            yield f"{{ {entry}((argument[]){{{', '.join(arguments) or '{0}'}}}, gf_parallel_for); }}"
            if launch.may_fault:
                yield f"if (status) return {earlier_faults} + status;"

    def _address(self, place: ArrayLocation) -> str:
        base, offset, _ = place
        if isinstance(base, ScratchRegion):
            start = "scratch"
        else:
            start = f"(char *){self._weights[base] if isinstance(base, ArrayStorage) else f'array{base}'}"
        return f"{start} + {offset}" if offset else start

    def _example(self) -> str:
        plan, rows = self._plan, []
        may_fault = any(step.executable.program.faults for step in self._steps)
        for at, (label, spec) in enumerate(zip(self._labels, plan.specs, strict=True)):
            samples: npt.NDArray[np.number] = np.arange(1, _SAMPLES + 1) / 8
            if spec.dtype.kind in "biu":  # Integers may be indices, of which 0 is the safest.
                samples = np.arange(_SAMPLES) * (not may_fault)
            fields = [
                literal(label),
                literal(spec.dtype.name),
                "UINT8" if spec.dtype.name in dtypes.NARROW else spec.dtype.name.upper(),
                spec.dtype.itemsize,
                int(self._is_late(at)),
                len(spec.shape),
                _numbers(spec.shape),
                "NULL" if spec.strides is None else _numbers(spec.strides),
            ]
            data = _octal(samples.astype(spec.dtype).view(np.uint8)).decode()
            rows.append(f'    {{{", ".join(map(str, fields))},\n     "{data}", NULL}},')
        return self._filled(
            "example.c",
            inputs=self._count,
            arrays=len(rows),
            samples=_SAMPLES,
            table="\n".join(rows),
            **self._example_calls(),
        )

    def _example_calls(self) -> dict[str, str]:
        arrays = (f"(void *)arrays[{at}].data" for at in range(len(self._labels)))
        return {
            "sizes": "",
            "count": "(int64_t)count_of(&arrays[at])",
            "create": f"void *arena = allocate({self._prefix.upper()}_ARENA_BYTES);",
            "arguments": ", ".join([*arrays, "arena"]),
            "destroy": "free(arena);",
        }

    def _makefile(self, objects: Sequence[str], others: Mapping[str, Sequence[str]]) -> str:
        command, flags = ["cc"], list(_PLAIN_FLAGS)
        with contextlib.suppress(Error):
            if isinstance(compiler := ask(get_compiler, self._plan.program.target), CCompiler):
                command = list(compiler.command)
                # Its bare name serves other machines too, but here it may be another program, or none.
                if shutil.which(name := os.path.basename(command[0])) == command[0]:
                    command[0] = name
                flags = [flag for flag in compiler.flags if flag != f"-f{_GCC_ONLY}"]  # For `make CC=clang`.
                if compiler.requires[0] in cpu_features.FAMILIES:
                    # The pragmas name the sets, for the kernels alone: all else runs before the CPU is checked.
                    command = [word for word in command if not _CHOOSES_INSTRUCTIONS.match(word)]
                    flags = [flag for flag in flags if not _CHOOSES_INSTRUCTIONS.match(flag)]
                    flags += ["-mcpu=baseline"] * is_zig(command)
        examples = {f"{name}_example": " ".join(parts) for name, parts in others.items()}
        return _MAKEFILE.format(
            others="".join(f"\n{name}: {parts} pool.o\n{_LINK}\n" for name, parts in examples.items()),
            made="".join(f" {name} {parts}" for name, parts in examples.items()),
            command=_for_make(command),
            flags=_for_make(flags),
            objects=" ".join(objects),
            prefix=self._prefix,
        )


def _numbers(numbers: Sequence[int]) -> str:
    return f"(int64_t[]){{{', '.join(map(str, numbers)) or 0}}}"


def _for_make(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$").replace("#", "\\#")


def _scalar(value: np.generic) -> str:
    number = value.item()
    if isinstance(number, float):
        if math.isfinite(number):
            return f"{{.real = {number.hex()}}}"
        builtin = '__builtin_nan("")' if math.isnan(number) else "__builtin_inf()"
        return f"{{.real = {'-' * (math.copysign(1, number) < 0)}{builtin}}}"
    return f"{{.integer = {'INT64_MIN' if number == -(1 << 63) else number}}}"


def _unit(name: str, executable: Executable, check: str) -> str:
    """Returns its source, between pragmas that stand in for the compiler's flags."""
    family, *sets = executable.requires or [""]
    sets = cpu_features.spelled(family, sets)
    # Each of Arm's came with version 8.2 or later, and GNU's assembler refuses it in an earlier one.
    for_gcc = "+".join(["arch=armv8.2-a", *sets]) if family == "aarch64" else ",".join(sets)
    lines = []
    if family in cpu_features.FAMILIES:
        lines += [f"#ifndef __{family}__", f'#error "These kernels were generated for {family}."', "#endif"]
    lines += [check] if check else []
    push = f'#pragma clang attribute push(__attribute__((target("{",".join(sets)}"))), apply_to = function)'
    lines += [
        '#pragma GCC diagnostic ignored "-Wunused-variable"',
        "#ifdef __clang__",
        "#pragma clang fp contract(off)",
        *([push] if sets else []),
        "#else",
        f'#pragma GCC optimize("wrapv", "no-strict-aliasing", "fp-contract=off", "no-math-errno", "{_GCC_ONLY}")',
        *([f'#pragma GCC target("{for_gcc}")'] if sets else []),
        "#endif",
        "",
        *(f"#define {kernel.name} {name}_{at}" for at, kernel in enumerate(executable.program.kernels)),
        "",
        executable.source,
        *(["#ifdef __clang__", "#pragma clang attribute pop", "#endif"] if sets else []),
    ]
    return "\n".join([*lines, ""])


def _embedded(weights: Mapping[ArrayStorage, str]) -> Iterator[bytes]:
    """Writes the weights as strings, which compile many times faster than lists of numbers."""
    for storage, name in weights.items():
        assert storage.data is not None
        data = storage.data.reshape(-1).view(np.uint8)
        yield encoded(f"/* {comment(storage.name)}: {type_text(storage.dtype, storage.data.shape)} */\n")
        yield f'_Alignas({ALIGNMENT}) const unsigned char {name}[{data.size + 1}] = ""\n'.encode()
        for start in range(0, data.size, _CHUNK_BYTES):
            text, width = _octal(data[start : start + _CHUNK_BYTES]), _LINE_BYTES * _OCTAL.itemsize
            yield b"".join([b'"%s"\n' % text[at : at + width] for at in range(0, len(text), width)])
        yield b";\n"


def _octal(data: npt.NDArray[np.uint8]) -> bytes:
    return _OCTAL[data].tobytes()
