"""A program: kernels and library calls in order, and how it is printed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

import attrs

from schedules.ir.cse import name_values
from schedules.ir.expr import TRUE, ZERO, Expr, Var
from schedules.ir.loops import Allocate, Block, Buffer, Evaluate, For, If, Kernel, Let, Store
from schedules.ir.text import Named, show

if TYPE_CHECKING:
    from schedules.lowering.bounds import Access


@attrs.frozen(eq=False)
class Extern:
    """A step of a program that calls Python instead of launching a kernel."""

    label: str
    """The user's name for what it computes."""
    function: Callable[..., object]
    """Takes a list of arrays for `inputs`, one for `outputs`, and then the value of each of `scalars`."""
    inputs: tuple[Buffer, ...]
    """The buffers that it reads."""
    outputs: tuple[Buffer, ...]
    """The buffers that it fills."""
    scalars: tuple[Var, ...] = ()
    """The variables whose values it takes."""
    needs_host: bool = False
    """Whether `function` takes nothing but NumPy's arrays."""


@attrs.frozen(eq=False)
class Repeat:
    """Launches `kernels` in turn for each value of `variable`. A GPU needs it where a scan's points wait for others."""

    variable: Var
    start: Expr
    stop: Expr
    kernels: tuple[Kernel, ...]


Step: TypeAlias = Kernel | Extern | Repeat


@attrs.frozen(eq=False, repr=False)
class Program:
    """What a schedule lowers to. Print it to see the loops."""

    name: str
    """As given to `lower` or `targets.build`."""
    parameters: tuple[Buffer | Var, ...]
    """A buffer or a variable for each argument."""
    temporaries: tuple[Buffer, ...]
    """The buffers that the launcher allocates."""
    steps: tuple[Step, ...]
    """Internal: its kernels, Python externs and repeated launches, in order."""
    status: Buffer
    """Internal: one int32, which a kernel sets to the position of one of `faults`, counted from 1."""
    faults: tuple[str, ...] = ()
    """Internal: the messages that `faults.fault_message` completes."""
    accesses: tuple[Access, ...] = ()
    """Internal: reads that must be checked for each new set of sizes."""
    limits: tuple[Expr, ...] = ()
    """Internal: the conditions on its sizes under which no ``index`` overflows."""

    @property
    def kernels(self) -> list[Kernel]:
        """All that a back end has to compile."""
        nested = (step.kernels if isinstance(step, Repeat) else [step] for step in self.steps)
        return [step for steps in nested for step in steps if isinstance(step, Kernel)]

    def map_kernels(self, change: Callable[[Kernel], Kernel]) -> Program:
        """Internal: the program with `change` applied to each kernel."""

        def changed(step: Step) -> Step:
            if isinstance(step, Repeat):
                return attrs.evolve(step, kernels=tuple(map(change, step.kernels)))
            return change(step) if isinstance(step, Kernel) else step

        return attrs.evolve(self, steps=tuple(map(changed, self.steps)))

    def __repr__(self) -> str:
        return _listing(self)


def _listing(program: Program) -> str:
    names: dict[object, str] = {}
    taken: dict[str, int] = {}

    def name_of(named: Named) -> str:
        if named not in names:
            taken[named.name] = count = taken.get(named.name, 0) + 1
            names[named] = named.name if count == 1 else f"{named.name}#{count}"
        return names[named]

    def text(value: Expr) -> str:
        return show(value, name_of)

    def declare(buffer: Buffer) -> str:
        strides = "" if buffer.strides is None else f" strides ({', '.join(map(text, buffer.strides))})"
        return f"{name_of(buffer)}: {buffer.dtype}[{', '.join(map(text, buffer.shape))}]{strides}"

    def indented(lines: Iterator[str]) -> Iterator[str]:
        return (f"    {line}" for line in lines)

    def block_lines(block: Block) -> Iterator[str]:
        for statement in block:
            match statement:
                case Store(buffer, index, value, mask):
                    condition = "" if mask is TRUE else f" if {text(mask)}"
                    yield f"{name_of(buffer)}[{text(index)}{condition}] = {text(value)}"
                case Evaluate(value):
                    yield text(value)
                case Let(variable, value):
                    yield f"{name_of(variable)} = {text(value)}"
                case Allocate(buffer):
                    yield f"{buffer.scope} {declare(buffer)}"
                case If(condition, then, otherwise):
                    yield f"if {text(condition)}:"
                    yield from indented(block_lines(then))
                    yield from ["else:", *indented(block_lines(otherwise))] if otherwise else []
                case For(variable, start, stop, body, kind):
                    span = text(stop) if start is ZERO else f"{text(start)}, {text(stop)}"
                    yield f"for {name_of(variable)} in {'range' if kind == 'serial' else kind}({span}):"
                    yield from indented(block_lines(body))

    def step_lines(step: Step) -> Iterator[str]:
        if isinstance(step, Extern):
            inputs, outputs = (", ".join(map(name_of, buffers)) for buffers in (step.inputs, step.outputs))
            yield f"{outputs} = extern({inputs})"
        elif isinstance(step, Repeat):
            yield f"for {name_of(step.variable)} in range({text(step.start)}, {text(step.stop)}):"
            yield from indented(line for kernel in step.kernels for line in step_lines(kernel))
        else:
            yield from (f"{name_of(variable)} = {text(value)}" for variable, value in step.derived.items())
            yield from block_lines(name_values(step).body)

    parameters = [
        declare(parameter) if isinstance(parameter, Buffer) else name_of(parameter)
        for parameter in program.parameters
    ]
    lines = [f"temporary {declare(buffer)}" for buffer in program.temporaries]
    lines += [line for step in program.steps for line in step_lines(step)]
    return "\n".join([f"def {program.name}({', '.join(parameters)}):", *indented(iter(lines))])
