"""Prints a program as one C function of its sizes, which modules run and `export_c` writes."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path

import attrs
import numpy as np

from schedules.ir import dtypes
from schedules.ir.dtypes import INDEX, REAL
from schedules.ir.expr import TRUE, ZERO, Call, Const, Expr, Var, variables_in, walk
from schedules.ir.loops import Buffer, Kernel, Let
from schedules.ir.operations import conjunction
from schedules.ir.program import Repeat
from schedules.ir.promotion import convert
from schedules.lowering.bounds import Access
from targets import Facts, runtime
from targets.codegen import Printer, legalize_kernel, translation_unit
from targets.cpu.dialect import dialect_of
from topi.dispatch.kinds import is_compiled_to_c
from topi.graph.export.c_text import c_type, comment
from topi.graph.runtime import program as steps
from topi.graph.runtime.lifetimes import Lifetimes
from topi.graph.runtime.program import Compute, ExecutionProgram, Operand, ProgramStep

CALL_HEADER, ARENA_HEADER = (Path(runtime.__file__).with_name(name) for name in ("host_call.h", "arena.h"))

_LAUNCHES_A_LOOK = 8
_MOST_OPTIMISED = 48  # Launches. Optimising more takes the compiler longer than it could ever save.
_LEAST, _MOST = dtypes.limits("int64")
_SATURATING = ("add", "subtract", "multiply", "bytes")
_ARITHMETIC = """/* Sizes saturate, so that one which is too large is refused and does not wrap. */
static inline int64_t gf_end(int is_negative) { return is_negative ? INT64_MIN : INT64_MAX; }
static inline int64_t gf_add(int64_t a, int64_t b) { return __builtin_add_overflow(a, b, &b) ? gf_end(a < 0) : b; }
static inline int64_t gf_subtract(int64_t a, int64_t b) { return __builtin_sub_overflow(a, b, &b) ? gf_end(a < 0) : b; }
static inline int64_t gf_multiply(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? gf_end((a < 0) != (b < 0)) : product;
}
static inline int64_t gf_bytes(int64_t a, int64_t b) { return a < 0 || b < 0 ? -1 : gf_multiply(a, b); }"""
_UNOPTIMISED = '#ifdef __clang__\n__attribute__((optnone))\n#else\n__attribute__((optimize("O0")))\n#endif\n'
_OWN_NAMES = ("call", "values", "arrays", "kernels", "weights", "given")


def can_be_host_code(program: ExecutionProgram) -> bool:
    """Whether all that it runs is generated kernels on the CPU."""
    is_elsewhere = any(isinstance(step, steps.Delegated) for step in program.all_steps)
    return not (is_elsewhere or any(storage.home for storage in program.storages)) and all(
        is_compiled_to_c(executable.target) and not executable.has_externs
        for executable in program.executables
    )


def variables_of_program(program: ExecutionProgram) -> list[Var]:
    used = [size for storage in program.storages for size in storage.shape]
    used += [size for port in program.ports for size in port.shape]
    used += [size for executable in program.executables for size in executable.variables]
    used += program.defaults
    used += [size for step in program.all_steps for size in (*step.expressions, *step.variables)]
    return sorted(variables_in(*used, *program.requirements), key=attrgetter("serial"))


def host_source(functions: Sequence[tuple[ExecutionProgram, Sequence[Var], str]]) -> str:
    """A translation unit. A function has its program, the variables in its `values`, and its head."""
    dialect = attrs.evolve(
        dialect_of(Facts()), prelude=(CALL_HEADER.read_text(encoding="utf-8"), _ARITHMETIC)
    )
    texts = []
    for program, variables, head in functions:
        body = (printer := _HostPrinter(program, variables, Printer(dialect))).function()
        attribute = _UNOPTIMISED * (printer.launches > _MOST_OPTIMISED)
        texts.append("\n".join([f"{attribute}{head}(gf_call *call) {{", *body, "}"]))
    return translation_unit(dialect, texts)


class _HostPrinter:
    def __init__(self, program: ExecutionProgram, variables: Sequence[Var], printer: Printer) -> None:
        self._program, self._printer, self._lifetimes = program, printer, Lifetimes(program)
        self._lines: list[str] = []
        self._depth, self.launches, self._most_arguments = 1, 0, 1
        for name in _OWN_NAMES:
            printer.names.fresh(name)
        self._slots = {size: f"values[{at}].{_field(size.dtype)}" for at, size in enumerate(variables)}
        self._locals = {size: Var(size.name, _legal(size.dtype)) for size in variables}
        self._known: dict[Expr, Expr] = dict(self._locals.items())
        """For each expression that is at hand here, the variable or the constant that holds it."""
        self._checked: dict[Expr | Access, frozenset[Var]] = {}
        """What has been checked on the way here, with the variables that it depends on."""
        self._numbers = {step: number for number, step in enumerate(program.all_steps, 1)}
        self._first_kernels, count = {}, 0
        for executable in program.executables:
            self._first_kernels[executable], count = count, count + len(executable.program.kernels)
        constants = (storage for storage in program.storages if storage.data is not None)
        owned = (storage for storage in program.storages if storage in self._lifetimes.owned)
        self._blocks: dict[object, str] = {storage: printer.names.fresh(storage.name) for storage in owned}
        self._starts: dict[object, str] = {
            **{
                port.storage: f"(char *)arrays[{at}]" for at, port in reversed(list(enumerate(program.ports)))
            },
            **{storage: f"(char *)weights[{at}]" for at, storage in enumerate(constants)},
            **{storage: f"{name}.data" for storage, name in self._blocks.items()},
        }

    def function(self) -> list[str]:
        for size, local in self._locals.items():
            self._add(
                f"{self._printer.type(local.dtype)} {self._printer.names(local)} = {self._slots[size]};"
            )
        self._add(
            "".join(f"(void){self._printer.names(local)}, " for local in self._locals.values()) + "(void)0;"
        )
        self._block(self._program.steps)
        for at in self._program.late_outputs:
            self._add(f"arrays[{at}] = {self._starts[self._program.ports[at].storage]};")
        declared = [
            f"argument *values = call->values, given[{self._most_arguments}];",
            "void **arrays = call->arrays;",
            "entry_t *const *kernels = call->kernels;",
            "const void *const *weights = call->weights;",
            "(void)values, (void)given, (void)arrays, (void)kernels, (void)weights;",
            *(f"gf_block {name} = {{0, 0}};" for name in self._blocks.values()),
        ]
        return [*(f"  {line}" for line in declared), *self._lines, "  return 0;"]

    def _add(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    @contextlib.contextmanager
    def _braced(self, head: str) -> Iterator[None]:
        """What is worked out inside is forgotten afterwards."""
        known, checked = set(self._known), set(self._checked)
        self._add(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self._add("}")
        self._known = {node: held for node, held in self._known.items() if node in known}
        self._checked = {check: sizes for check, sizes in self._checked.items() if check in checked}

    def _forget(self, changed: frozenset[Var]) -> None:
        self._known = {
            node: held
            for node, held in self._known.items()
            if node in self._locals or changed.isdisjoint(node.variables)
        }
        self._checked = {check: sizes for check, sizes in self._checked.items() if changed.isdisjoint(sizes)}

    def _held(self, root: Expr) -> Expr:
        for node in walk(root, skip=self._known.__contains__):
            if isinstance(node, Const):
                value = min(max(node.value, _LEAST), _MOST) if node.dtype == INDEX else node.value
                self._known[node] = Const(value, "float64" if node.dtype == REAL else node.dtype)
                continue
            assert isinstance(node, Call)
            operands = tuple(self._known[operand] for operand in node.operands)
            self._known[node] = made = Var("size" if node.dtype == INDEX else "value", _legal(node.dtype))
            if node.dtype == INDEX and node.op in _SATURATING:
                texts = ", ".join(map(self._printer.text, operands))
                self._add(f"int64_t {self._printer.names(made)} = gf_{node.op}({texts});")
            else:
                let = Let(made, Call(node.op, "float64" if node.dtype == REAL else node.dtype, operands))
                self._add(*self._printer.block(legalize_kernel(Kernel("", "", (let,))).body))
        return self._known[root]

    def _text(self, value: Expr) -> str:
        held = self._held(value)
        return self._printer.text(Const(held.value, _legal(held.dtype)) if isinstance(held, Const) else held)

    def _set(self, sizes: Sequence[Var], texts: Sequence[str]) -> None:
        for size, text in zip(sizes, texts, strict=True):
            self._add(f"{self._slots[size]} = {text};")
        for size in sizes:
            self._add(f"{self._printer.names(self._locals[size])} = {self._slots[size]};")
        self._forget(frozenset(sizes))

    def _address(self, operand: Operand) -> str:
        storage, offset, _ = operand
        start = self._starts[storage]
        return start if offset is ZERO else f"{start} + {storage.dtype.itemsize} * {self._text(offset)}"

    def _allocate(self, block: str, shape: Sequence[Expr], dtype: np.dtype[np.generic], stop: str) -> None:
        nbytes = functools.reduce(
            _times, sorted(shape, key=lambda size: bool(size.variables)), convert(dtype.itemsize)
        )
        self._add(f"if (!call->allocate(call, &{block}, {self._text(nbytes)})) {stop}")

    def _release(self, storage: object) -> None:
        self._add(f"call->release(call, &{self._blocks[storage]});")

    def _require(self, condition: Expr, stop: str) -> None:
        if condition not in self._checked:
            self._add(f"if (!{self._text(condition)}) {stop}")
            self._checked[condition] = condition.variables

    def _block(self, listed: Sequence[ProgramStep]) -> None:
        for step in listed:
            self._add(f"/* {comment(step.name)} */")
            stop, old = f"return {self._numbers[step]};", self._lifetimes.taken.get(step)
            for storage in self._lifetimes.fresh[step]:
                if (
                    isinstance(step, Compute) and step.is_copy
                ):  # It may still hold what it had in the last trip.
                    self._release(storage)
                if old is None:
                    self._allocate(self._blocks[storage], storage.shape, storage.dtype, stop)
                else:
                    self._add(f"{self._blocks[storage]} = {self._blocks[old]};")
            self._step(step, stop)
            if old is not None:
                self._add(f"{self._blocks[old]} = (gf_block){{0, 0}};")
            for storage in sorted(self._lifetimes.dead[step], key=self._blocks.__getitem__):
                self._release(storage)

    def _step(self, step: ProgramStep, stop: str) -> None:
        match step:
            case Compute():
                self._compute(step, stop)
            case steps.Assign():
                self._set(step.variables, list(map(self._text, step.values.values())))
            case steps.Measure(sizes=sizes, inputs=[source]):
                start = f"((const {c_type(source.storage.dtype)} *)({self._address(source)}))"
                self._set(sizes, [f"{start}[{at}]" for at in range(len(sizes))])
            case steps.Count(size=size):
                self._set([size], ["__atomic_fetch_add(call->count, 1, __ATOMIC_RELAXED) & INT32_MAX"])
            case steps.Require(condition=guard):
                self._require(guard, stop)
            case steps.Reserve(outputs=[(rows, _, _)]) if (
                rows in self._blocks and not self._lifetimes.fresh[step]
            ):
                self._allocate(self._blocks[rows], rows.shape, rows.dtype, stop)
            case steps.Branch(condition=condition):
                for head, block in zip((f"if ({self._text(condition)})", "else"), step.blocks, strict=True):
                    if block or head != "else":
                        with self._braced(head):
                            self._block(block)
            case steps.While(condition=condition, body=body):
                self._forget(frozenset(size for inner in steps.all_steps(body) for size in inner.variables))
                with self._braced("for (;;)"):
                    self._add(f"if (!{self._text(condition)}) break;")
                    self._add(f"if (call->is_interrupted(call)) {stop}")
                    self._block(body)

    def _compute(self, step: Compute, stop: str) -> None:
        executable, skipped = step.executable, None
        if step.is_resumed or step in self._lifetimes.taken:
            if step.is_copy:
                return
            skipped = executable.first_copy
        program, count = executable.program, len(executable.arrays)
        for (
            limit
        ) in program.limits:  # Each is at most the greatest int64, which a size that has saturated is too.
            self._require(limit.operands[0] < _MOST, stop)
        for access in program.accesses:
            self._check(access, stop)
        temporaries = dict(enumerate(program.temporaries, count))
        for place in temporaries.keys() - self._blocks.keys():
            self._blocks[place] = self._printer.names.fresh("temporary")
        places = [*map(self._address, step.operands), *(f"{self._blocks[at]}.data" for at in temporaries)]
        uses = {place: executable.uses[place] for place in temporaries if place in executable.uses}
        numbers = {kernel: at for at, kernel in enumerate(program.kernels, self._first_kernels[executable])}

        def launch(kernel: Kernel) -> None:
            arrays = [executable.places[name] for name in kernel.parameters if isinstance(name, Buffer)]
            self._launch(numbers[kernel], kernel, [(*places, "&call->status")[place] for place in arrays])
            if len(places) in arrays:
                self._add(f"if (call->status) {stop}")
            if self.launches % _LAUNCHES_A_LOOK == 0:
                self._add(f"if (call->is_interrupted(call)) {stop}")

        for at, part in enumerate(program.steps):
            for place, buffer in temporaries.items():
                if place in uses and uses[place][0] == at:
                    self._allocate(self._blocks[place], buffer.shape, dtypes.to_numpy(buffer.dtype), stop)
            if isinstance(part, Repeat):
                with self._counting(part.variable, part.start, part.stop):
                    for kernel in part.kernels:
                        launch(kernel)
            elif isinstance(part, Kernel) and part is not skipped:
                launch(part)
            for place in (place for place, (_, last) in uses.items() if last == at):
                self._release(place)

    @contextlib.contextmanager
    def _counting(self, variable: Var, start: Expr, stop: Expr) -> Iterator[None]:
        first, end, name = (
            self._text(start),
            self._text(stop),
            self._printer.names(counter := Var(variable.name)),
        )
        with self._braced(f"for (int64_t {name} = {first}; {name} < {end}; {name}++)"):
            self._known[variable] = counter
            yield

    def _launch(self, number: int, kernel: Kernel, pointers: Sequence[str]) -> None:
        scalars = [kernel.derived.get(name, name) for name in kernel.parameters if isinstance(name, Var)]
        fields = [f"pointer = {pointer}" for pointer in pointers]
        fields += [f"{_field(scalar.dtype)} = {self._text(scalar)}" for scalar in scalars]
        is_due = conjunction(extent > 0 for extent in kernel.extents)
        head = "" if is_due is TRUE else f"if ({self._text(is_due)}) "
        given = "".join(f"given[{at}].{field}, " for at, field in enumerate(fields))
        self._add(f"{head}{given}kernels[{number}](given, call->parallel_for);")
        self.launches, self._most_arguments = self.launches + 1, max(self._most_arguments, len(fields))

    def _check(self, access: Access, stop: str) -> None:
        """Tries every point of a read, unless the sizes are ones for which it is proved."""
        if access in self._checked:
            return
        axes, others, is_outside = access.search
        is_open = conjunction(
            [~access.sure_if(self._program.requirements), *(axis.extent > 0 for axis in others)]
        )
        with contextlib.ExitStack() as loops:
            loops.enter_context(self._braced(f"if ({self._text(is_open)})"))
            for axis in axes:
                loops.enter_context(self._counting(axis, axis.start, axis.start + axis.extent))
            self._add(f"if ({self._text(is_outside)}) {stop}")
        self._checked[access] = access.sizes


def _times(nbytes: Expr, size: Expr) -> Expr:
    is_fixed = isinstance(nbytes, Const) and isinstance(size, Const) and size.value >= 0
    return nbytes * size if is_fixed else Call("bytes", INDEX, (nbytes, size))


def _legal(dtype: str) -> str:
    return "float64" if dtype == REAL else dtypes.widened(dtype)


def _field(dtype: str) -> str:
    return "real" if dtypes.is_float(dtype) else "integer"
