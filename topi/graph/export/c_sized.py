"""The files of an exported module whose sizes are arguments, or come from data. Its launches are its host code."""

import itertools
from collections.abc import Mapping, Sequence

import attrs

from schedules import te
from schedules.ir.expr import Expr, Var
from schedules.ir.promotion import convert
from schedules.lowering.faults import fault_message
from targets.codegen.names import Identifiers
from topi.graph.export.c_source import CSources
from topi.graph.export.c_text import c_type, comment, literal
from topi.graph.export.host_code import ARENA_HEADER, host_source, variables_of_program
from topi.graph.ir.nodes import type_text
from topi.graph.runtime.plan import ExecutionPlan
from topi.graph.runtime.program import Assign, Compute, ExecutionProgram, ProgramStep, Require

_RESUME = """
/* As `run`, for a caller who keeps these outputs and gives them again as the inputs that they grew from:
 *
{pairs}
 *
 * Each holds its input already, so nothing is copied. It lies as if that axis were as long as its capacity. */
int {prefix}_resume({parameters});
"""


@attrs.frozen(eq=False)
class SizedModule:
    program: ExecutionProgram
    fixed: Mapping[Var, int]
    """The sizes that are no arguments."""
    arguments: Sequence[Var]


class SizedSources(CSources):
    """`plan` is for sizes that the module takes, which the example then uses."""

    def __init__(self, module: SizedModule, plan: ExecutionPlan, prefix: str, origin: str) -> None:
        super().__init__(plan, prefix, origin)
        program, self._sizes, supply = module.program, module.arguments, Identifiers()
        self._growing = [carry for carry in program.carries if carry.capacity is not None]
        self._capacities = list(
            dict.fromkeys(carry.capacity for carry in self._growing if carry.capacity is not None)
        )
        for word in ("array", "shape", "workspace", "errno", "stdin", "stdout", "stderr"):
            supply.fresh(word)
        self._names = [supply.fresh(label) for label in self._labels]
        self._size_names = {size: supply.fresh(size.name) for size in (*self._sizes, *self._capacities)}
        self._shape_names = {at: supply.fresh(f"{self._names[at]} shape") for at in program.late_outputs}
        fixed = [_step(Assign, "the sizes", {size: convert(value) for size, value in module.fixed.items()})]
        checks = [_step(Require, size.name, size >= 0) for size in self._sizes]
        checks += [Require(name, (), (), 0, guard) for guard, name in program.requirements.items()]
        lengths = {size: program.defaults[size] for size in self._capacities}
        # Only `resume` gives capacities, and `run` leaves them -1.
        checks += [
            _step(
                Assign,
                "the capacities",
                {size: _unless_negative(size, length) for size, length in lengths.items()},
            )
        ]
        checks += [_step(Require, size.name, length <= size) for size, length in lengths.items()]
        self._ends = {at: [Var("length") for _ in program.ports[at].shape] for at in program.late_outputs}
        ends = {
            new: old
            for at, sizes in self._ends.items()
            for new, old in zip(sizes, program.ports[at].shape, strict=True)
        }
        self._program = attrs.evolve(
            program, steps=[*fixed, *checks, *program.steps, _step(Assign, "the shapes", ends)]
        )
        self._variables = list(dict.fromkeys([*self._sizes, *variables_of_program(self._program)]))
        early = [() if at in program.late_outputs else port.shape for at, port in enumerate(program.ports)]
        self._firsts = list(itertools.accumulate(map(len, early), initial=len(self._sizes)))
        axes = {Var("length"): size for shape in early for size in shape}
        self._shapes = attrs.evolve(
            program, inputs={}, outputs={}, steps=[*fixed, _step(Assign, "the shapes", axes)]
        )
        self._shape_variables = [*self._sizes, *axes, *module.fixed]

    def _declared(self, sizes: Sequence[Var], arrays: Sequence[int], *, is_private: bool) -> str:
        """A function's parameters. In its definition they are numbered, since a user's name could hide one of ours."""
        declared = [
            f"int64_t {f'size{at}' if is_private else self._size_names[size]}"
            for at, size in enumerate(sizes)
        ]
        for at in arrays:
            element, name = (
                c_type(self._program.ports[at].dtype),
                f"array{at}" if is_private else self._names[at],
            )
            if at in self._ends:
                declared += [
                    f"const {element} **{name}",
                    f"int64_t *{f'shape{at}' if is_private else self._shape_names[at]}",
                ]
            else:
                declared.append(f"{'const ' * self._is_read_only(at)}{element} *{name}")
        return ", ".join([*declared, f"{self._prefix}_workspace *workspace"])

    def _shape_parameters(self, *, is_private: bool) -> str:
        names = (f"size{at}" if is_private else self._size_names[size] for at, size in enumerate(self._sizes))
        return ", ".join(["int array", *(f"int64_t {name}" for name in names), "int64_t *shape"])

    @property
    def _uncarried(self) -> list[int]:
        carried = {carry.input for carry in self._growing}
        return [at for at, label in enumerate(self._labels) if at >= self._count or label not in carried]

    def _header(self) -> str:
        program, lines, resume = self._program, [], ""
        for at, (name, label, port) in enumerate(zip(self._names, self._labels, program.ports, strict=True)):
            text = (
                f"{port.dtype} with {len(port.shape)} axes"
                if at in self._ends
                else type_text(port.dtype, port.shape)
            )
            strides = "" if port.strides is None else f", with the strides {list(port.strides)}"
            lines.append(self._described(at, name, label, comment(text + strides)))
        if self._growing:
            pairs = [
                comment(
                    f"     {carry.output} from {carry.input}, axis {carry.axis}: {self._size_names[carry.capacity]}"
                )
                for carry in self._growing
                if carry.capacity is not None
            ]
            parameters = self._declared([*self._sizes, *self._capacities], self._uncarried, is_private=False)
            resume = _RESUME.format(
                pairs="\n".join(f" *{pair}" for pair in pairs), prefix=self._prefix, parameters=parameters
            )
        return self._filled(
            "sized_module.h",
            **self._titles(),
            numbers=", ".join(f"{self._prefix.upper()}_{name}" for name in self._names),
            shape_parameters=self._shape_parameters(is_private=False),
            arrays="\n".join(lines),
            parameters=self._declared(self._sizes, range(len(self._names)), is_private=False),
            resume=resume,
        )

    def _entry(
        self, name: str, sizes: Sequence[Var], arrays: Sequence[int], others: Mapping[Var, int]
    ) -> str:
        slots = {size: at for at, size in enumerate(self._variables)}
        given = {**others, **{size: f"size{at}" for at, size in enumerate(sizes)}}
        values = ", ".join(f"[{slots[size]}].integer = {value}" for size, value in given.items()) or "{0}"
        pointers = [
            f"(void *)array{at}" if at in arrays and at not in self._ends else "NULL"
            for at in range(len(self._names))
        ]
        lines = [
            f"argument values[{len(slots) + 1}] = {{{values}}};",
            f"void *arrays[] = {{{', '.join(pointers)}}};",
            "int fault = run_steps(workspace, values, arrays);",
        ]
        for at, ends in self._ends.items():
            lines.append(f"*array{at} = arrays[{at}], (void)shape{at};")
            lines += [f"shape{at}[{axis}] = values[{slots[size]}].integer;" for axis, size in enumerate(ends)]
        head = f"int {self._prefix}_{name}({self._declared(sizes, arrays, is_private=True)}) {{"
        return "\n    ".join([head, *lines, "return fault;"]) + "\n}"

    def _module(self) -> str:
        program, messages = self._program, {}
        for number, step in enumerate(program.all_steps, 1):
            if isinstance(step, Require):
                messages[2 * number] = (
                    f"{program.name} cannot run with these sizes: {step.name!r} needs {step.condition}."
                )
            elif step.outputs:
                messages[2 * number] = (
                    f"The node {step.name!r} does not take these sizes, or has no memory for them."
                )
            if isinstance(step, Compute) and (faults := step.executable.program.faults):
                told = (
                    fault_message(step.executable.program, status + 1, {}) for status in range(len(faults))
                )
                messages[2 * number + 1] = f"In the node {step.name!r}: {' Or: '.join(told)}"
        entries = [
            self._entry("run", self._sizes, range(len(self._names)), dict.fromkeys(self._capacities, -1))
        ]
        if self._growing:
            flags = {carry.flag: 1 for carry in self._growing}
            entries.append(self._entry("resume", [*self._sizes, *self._capacities], self._uncarried, flags))
        kernels = [
            f"{self._units[executable.source][0]}_{at}"
            for executable in program.executables
            for at in range(len(executable.program.kernels))
        ]
        functions = [
            (program, self._variables, "static int64_t all_steps"),
            (self._shapes, self._shape_variables, "static int64_t all_shapes"),
        ]
        return self._filled(
            "sized_module.c",
            host_code=host_source(functions),
            arena=ARENA_HEADER.read_text(encoding="utf-8"),
            declarations=self._declarations(),
            kernels=", ".join([*kernels, "NULL"]),
            weights=", ".join(
                [
                    *(self._weights[storage] for storage in program.storages if storage.data is not None),
                    "NULL",
                ]
            ),
            check="".join(f"    {line}\n" for line in self._cpu_check()),
            faults=self._cases(messages),
            shape_parameters=self._shape_parameters(is_private=True),
            firsts=", ".join(map(str, self._firsts)),
            lates=", ".join(str(int(at in self._ends)) for at in range(len(self._names))),
            shape_values=len(self._shape_variables) + 1,
            given=", ".join(f"{{.integer = size{at}}}" for at in range(len(self._sizes))) or "{0}",
            count=len(self._names),
            entries="\n\n".join(entries),
        )

    def _example_calls(self) -> dict[str, str]:
        prefix, sizes = self._prefix, [f"sizes[{at}].value" for at in range(len(self._sizes))]
        arrays = [
            f"(void *)&arrays[{at}].data, arrays[{at}].shape"
            if at in self._ends
            else f"(void *)arrays[{at}].data"
            for at in range(len(self._names))
        ]
        return {
            "sizes": "".join(
                f"{{{literal(size.name)}, {self._plan.values[size]}}}, " for size in self._sizes
            ),
            "count": f"{prefix}_shape({', '.join(['at', *sizes, 'arrays[at].shape'])})",
            "create": f"{prefix}_workspace *workspace = {prefix}_create();\n"
            f'    if (!workspace) fail("{prefix}_create", "out of memory");',
            "arguments": ", ".join([*sizes, *arrays, "workspace"]),
            "destroy": f"{prefix}_destroy(workspace);",
        }

    def _is_late(self, at: int) -> bool:
        return at in self._ends


def _step(kind: type, name: str, field: object) -> ProgramStep:
    return kind(name, (), (), 0, field)  # type: ignore[no-any-return]


def _unless_negative(size: Var, otherwise: Expr) -> Expr:
    return te.if_then_else(size < 0, otherwise, size)
