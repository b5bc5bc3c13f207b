"""Prints a program's loops in the manner of Python."""

from collections.abc import Iterator
from typing import Any

from schedules.ir.expr import TRUE, ZERO, Expr
from schedules.ir.text import show
from schedules.lowering.cse import name_values
from schedules.lowering.loops import (
    Allocate,
    Block,
    Buffer,
    Evaluate,
    Extern,
    For,
    If,
    Let,
    Program,
    Repeat,
    Step,
    Store,
)


def listing(program: Program) -> str:
    names: dict[object, str] = {}
    taken: dict[str, int] = {}

    def name_of(named: Any) -> str:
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
            inputs, outputs = (", ".join(map(name_of, each)) for each in (step.inputs, step.outputs))
            yield f"{outputs} = extern({inputs})"
        elif isinstance(step, Repeat):
            yield f"for {name_of(step.variable)} in range({text(step.start)}, {text(step.stop)}):"
            yield from indented(line for kernel in step.kernels for line in step_lines(kernel))
        else:
            yield from (f"{name_of(variable)} = {text(value)}" for variable, value in step.derived.items())
            yield from block_lines(name_values(step).body)

    parameters = [declare(each) if isinstance(each, Buffer) else name_of(each) for each in program.parameters]
    lines = [f"temporary {declare(buffer)}" for buffer in program.temporaries]
    lines += [line for step in program.steps for line in step_lines(step)]
    return "\n".join([f"def {program.name}({', '.join(parameters)}):", *indented(iter(lines))])
