"""Stands the evaluator where a compiler would be: a whole definition becomes one call of Python."""

from collections.abc import Sequence

import numpy as np

from schedules.loops import ONE, Buffer, Expr, Extern, Program, Var, buffer_for, check_arguments
from schedules.te import Axis, ComputeOp, PlaceholderOp, Schedule, ScheduledOp, Tensor, const, create_schedule
from targets import Compiler, Facts
from targets.reference.evaluator import evaluate
from targets.reference.formula import Array


class Interpreter(Compiler):
    identity = "NumPy"

    def lower(self, schedule: Schedule, args: Sequence[Tensor | Var], name: str, facts: Facts) -> Program:
        check_arguments(schedule, args)
        buffers = {argument: buffer_for(argument) for argument in args if isinstance(argument, Tensor)}
        inputs = [tensor for tensor in buffers if isinstance(tensor.op, PlaceholderOp)]
        outputs = [tensor for tensor in buffers if not isinstance(tensor.op, PlaceholderOp)]
        values: list[Expr] = [size for buffer in buffers.values() for size in buffer.shape]
        # Directives are ignored, but not what operators have registered for this target.
        plain = create_schedule(outputs).stages
        for stage in plain:  # It grows meanwhile.
            plain += create_schedule(stage.op.results).stages if isinstance(stage.op, ScheduledOp) else []
        chosen = {stage.origin_op: stage.op for stage in plain}
        for op in chosen.values():
            values += [const(size) for tensor in op.outputs for size in tensor.shape]
            values += op.expressions if isinstance(op, ComputeOp) else []
        scalars = tuple(
            {variable for value in values for variable in value.variables if not isinstance(variable, Axis)}
        )

        def run(ins: list[Array], outs: list[Array], *numbers: float) -> None:
            arrays, known = dict(zip(inputs, ins, strict=True)), dict(zip(scalars, numbers, strict=True))
            results = evaluate(outputs, arrays, known, lambda op: chosen.get(op, op))
            for out, result in zip(outs, results, strict=True):
                np.copyto(out, result)

        read, written = (tuple(buffers[tensor] for tensor in side) for side in (inputs, outputs))
        step = Extern(name, run, read, written, scalars)
        parameters = tuple(
            buffers[argument] if isinstance(argument, Tensor) else argument for argument in args
        )
        return Program(name, parameters, (), (step,), Buffer("status", "int32", (ONE,)))

    def generate(self, program: Program) -> str:
        return f"# NumPy evaluates the definition of {program.name!r}; no code is generated.\n"

    def compile(self, source: str) -> bytes:
        return source.encode()
