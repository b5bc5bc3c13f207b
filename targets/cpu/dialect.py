"""The CPU's C: GNU vectors, and parallel loops as functions that the thread pool calls."""

from collections.abc import Sequence
from pathlib import Path

import attrs

from schedules import ScheduleError, dtypes, loops
from schedules.loops import ZERO, Address, Buffer, Call, Var
from targets import Facts, codegen
from targets.codegen import Dialect, Printer, Snippets, braced, signature
from targets.cpu.nontemporal import stream_large_outputs
from targets.cpu.prefetch import prefetch_arrays
from targets.cpu.registers import blended_registers, declare_vectors, pad_short_arrays
from targets.cpu.short_circuit import skip_unused_functions
from targets.cpu.transpose import transpose_tiles
from targets.cpu.unroll_and_jam import interleave_vectors
from targets.cpu.vectorize import vectorize

_FILES = (*sorted(Path(__file__).with_name("snippets").glob("*.h")), codegen.SCALAR_SNIPPETS)
_TYPES = {f"{sign or 'i'}{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_TYPES |= {"f32": "float", "f64": "double"}
_MOST_STACK = 2 << 20  # pool.c finds room for this much, for whatever runs as one of its tasks.
_MOST_CALLERS_STACK = 4 << 10
_PRELUDE = """#include <stdint.h>

typedef union { void *pointer; int64_t integer; double real; } argument;
typedef void parallel_for_t(void task(const void *closure, int64_t begin, int64_t end), const void *closure,
                            int64_t trips, int64_t cycles_a_trip, int32_t max_threads);"""


def dialect_of(facts: Facts) -> Dialect:
    return Dialect(
        snippets=Snippets(
            _FILES,
            _TYPES,
            features=facts.features,
            library=("__builtin_{}f", "__builtin_{}"),
            register_bytes=facts.vector_bytes,
        ),
        boolean="_Bool",
        infinity="__builtin_inff()",
        nan='__builtin_nanf("")',
        unroll="#pragma GCC unroll {trips}",
        most_unrolled=2048,  # gcc's time grows much faster than the code: ten times this has taken it minutes.
        arrays={"local": f"_Alignas({facts.vector_bytes}) {{}}"},
        prelude=(_PRELUDE,),
    )


def generate(program: loops.Program, facts: Facts, max_threads: int) -> str:
    dialect, functions = dialect_of(facts), []
    for kernel in program.kernels:
        if kernel.threads:
            raise ScheduleError(
                f"{kernel.label!r} binds {', '.join(kernel.threads)}, which a CPU lacks. Use parallel instead."
            )
        codegen.check_memory(kernel.label, "stack", _stack_bytes(kernel), _MOST_STACK)
        legal = codegen.legalize_kernel(kernel, is_x86="sse4_1" in facts.features)
        vectors = declare_vectors(vectorize(pad_short_arrays(transpose_tiles(legal)), dialect.snippets))
        streamed = prefetch_arrays(stream_large_outputs(vectors, facts, dialect.snippets), facts)
        ready = interleave_vectors(skip_unused_functions(loops.name_values(streamed)))
        functions += _KernelPrinter(dialect, ready, max_threads, blended_registers(vectors)).functions()
    return codegen.translation_unit(dialect, functions)


class _KernelPrinter(Printer):
    """Loops stand in functions with typed parameters, the only place where compilers heed ``restrict``."""

    def __init__(self, dialect: Dialect, kernel: loops.Kernel, max_threads: int, zeroed: set[Buffer]) -> None:
        super().__init__(dialect)
        self._zeroed = zeroed
        self._kernel, self._max_threads, self._written = kernel, max_threads, kernel.written
        self._functions: list[list[str]] = []
        self._is_in_task = False
        calls = (node.value for node in loops.statements(kernel.body) if isinstance(node, loops.Evaluate))
        streams = any(isinstance(call, Call) and call.op.startswith("stream") for call in calls)
        self._fence = ['__asm__ volatile("sfence" ::: "memory");'] if streams else []

    def functions(self) -> list[str]:
        name, parameters = self._kernel.name, self._kernel.parameters
        if any(map(_is_parallel, loops.statements(self._kernel.body))):
            pairs = zip(parameters, _unpacked(parameters), strict=True)
            body = [f"{self._declared(parameter, '')} = {value};" for parameter, value in pairs]
            body += self.block(self._kernel.body)
        else:
            head = signature(f"static inline void {name}_loops", map(self._declared, parameters))
            self._functions.append(braced(head, self.block(self._kernel.body)))
            body = [f"{name}_loops({', '.join(_unpacked(parameters))});"]
        body += self._fence
        if _bytes_outside_tasks(self._kernel.body) > _MOST_CALLERS_STACK:
            head = f"static void {name}_whole(const void *closure, int64_t begin, int64_t end)"
            unpacked = [
                "const argument *arguments = ((const argument *)closure)[0].pointer;",
                "parallel_for_t *parallel_for = (parallel_for_t *)((const argument *)closure)[1].pointer;",
            ]
            self._functions.append(braced(head, [*unpacked, *body]))
            closure = "(argument[]){{(void *)arguments}, {(void *)parallel_for}}"
            body = [f"parallel_for({name}_whole, {closure}, 1, 1, 1);"]
        entry = braced(f"void {name}(const argument *arguments, parallel_for_t *parallel_for)", body)
        return [*self.routines] + ["\n".join(lines) for lines in (*self._functions, entry)]

    def statement(self, statement: loops.Statement) -> list[str]:
        lines = super().statement(statement)
        if isinstance(statement, loops.Allocate) and statement.buffer in self._zeroed:
            return [lines[0].removesuffix(";") + " = {0};"]
        return lines

    def loop(self, loop: loops.For) -> list[str]:
        if loop.kind != "parallel" or self._is_in_task:
            return super().loop(loop)
        assert loop.start is ZERO
        name = f"{self._kernel.name}_part{len(self._functions) // 2 or ''}"
        captured = [named for named in loops.free_names(loop.body) if named is not loop.variable]
        head = signature(
            f"static inline void {name}", [*map(self._declared, captured), "int64_t begin", "int64_t end"]
        )
        self._is_in_task, scalars, self.scalars = True, self.scalars, set()
        self._functions.append(braced(head, self.counted(loop, "begin", "end")))
        self._is_in_task, self.scalars = False, scalars
        handed = f"{name}({', '.join([*_unpacked(captured), 'begin', 'end'])});"
        head = f"static void {name}_task(const void *closure, int64_t begin, int64_t end)"
        self._functions.append(braced(head, ["const argument *arguments = closure;", handed, *self._fence]))

        closure = "arguments"
        if tuple(map(id, captured)) != tuple(map(id, self._kernel.parameters[: len(captured)])):
            packed = (f"{{.{_field(named)} = {self._packed(named)}}}" for named in captured)
            closure = f"(argument[]){{{', '.join(packed)}}}"
        sizes = f"{self.text(loop.stop)}, {self.text(loop.work)}, {self._max_threads}"
        return [f"parallel_for({name}_task, {closure}, {sizes});"]

    def _declared(self, named: Buffer | Var, qualifier: str = "restrict ") -> str:
        if isinstance(named, Var):
            return f"{self.type(named.dtype)} {self.names(named)}"
        return f"{self.pointer(named, is_written=named in self._written)}{qualifier}{self.names(named)}"

    def _packed(self, named: Buffer | Var) -> str:
        return self.names(named) if isinstance(named, Var) else f"(void *){self.text(Address(named, ZERO))}"


def _is_parallel(statement: loops.Statement) -> bool:
    return isinstance(statement, loops.For) and statement.kind == "parallel"


def _stack_bytes(kernel: loops.Kernel) -> int:
    """Parallel loops that follow each other, as in a scan's step, are functions that use the same stack in turn."""
    tasks = [loop.blocks[0] for loop in loops.statements(kernel.body) if _is_parallel(loop)]
    largest = max((codegen.bytes_in(attrs.evolve(kernel, body=body), "local") for body in tasks), default=0)
    return min(_bytes_outside_tasks(kernel.body) + largest, codegen.bytes_in(kernel, "local"))


def _bytes_outside_tasks(block: loops.Block) -> int:
    """The total size of the buffers that are declared outside every parallel loop."""
    total = 0
    for statement in block:
        if isinstance(statement, loops.Allocate):
            total += codegen.bytes_of(statement.buffer)
        elif not _is_parallel(statement):
            total += sum(map(_bytes_outside_tasks, statement.blocks))
    return total


def _field(named: Buffer | Var) -> str:
    return "pointer" if isinstance(named, Buffer) else "real" if dtypes.is_float(named.dtype) else "integer"


def _unpacked(names: Sequence[Buffer | Var]) -> list[str]:
    return [f"arguments[{place}].{_field(named)}" for place, named in enumerate(names)]
