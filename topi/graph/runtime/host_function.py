"""Calls a program's host function: compiled code that works out the sizes and launches every kernel itself."""

import array
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from schedules import BoundsError, RangeError
from schedules.ir import dtypes
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import evaluate
from schedules.lowering.faults import fault_message
from targets.errors import OutOfMemoryError
from targets.runtime import native, transfers
from targets.runtime.device import Spec, View
from targets.runtime.host import HOST, first_element
from topi.graph.runtime.interpreter import Values, failed_guard
from topi.graph.runtime.plan import check_shape, in_node
from topi.graph.runtime.program import Compute, ExecutionProgram, Require

ENTRY = "host_function"


class HostFunction:
    def __init__(self, program: ExecutionProgram, function: Callable[..., Any]) -> None:
        assert program.host_code is not None
        self._program, self._function, self._variables = program, function, program.host_code.variables
        self._words = struct.Struct(
            "".join("d" if dtypes.is_float(size.dtype) else "q" for size in self._variables)
        )
        self._late = [(at, evaluator(program.ports[at].shape)) for at in program.late_outputs]

    @classmethod
    def of(cls, program: ExecutionProgram) -> "HostFunction | None":
        """None if the program has no host code, or the install has no way to call it."""
        if program.host_code is None:
            return None
        (entry,) = HOST.load(program.host_code.binary, [ENTRY])
        kernels = [kernel for executable in program.executables for kernel in executable.kernels_on(HOST)]
        weights = [storage.data for storage in program.storages if storage.data is not None]
        function = native.host_function(entry, kernels, weights)
        return function and cls(program, function)

    def run(self, ports: list[Any], values: Values, addresses: Sequence[int] | None = None) -> None:
        """As `Interpreter.run`. `addresses` are those of the ports, if the caller has them at hand."""
        try:
            words = bytearray(self._words.pack(*[values.get(variable, 0) for variable in self._variables]))
        except struct.error:
            raise RangeError(
                f"A number that {self._program.name} was called with does not fit in 64 bits."
            ) from None
        pointers = array.array("Q", addresses or [first_element(view) if view else 0 for view in ports])

        def finish(stop: int, status: int) -> None:
            if stop or self._late:
                values.update(zip(self._variables, self._words.unpack(words), strict=True))
            if stop:
                raise self._error(stop, status, values)
            for at, shape in self._late:
                spec = Spec(tuple(shape(values)), self._program.ports[at].dtype)
                ports[at] = transfers.moved(
                    View(HOST, pointers[at], spec.shape, spec.dtype, spec.steps), HOST
                )

        self._function(words, pointers, finish)

    def _error(self, stop: int, status: int, values: Values) -> Exception:
        """C says only where it stopped. The same checks in Python then find the cause."""
        program = self._program
        step = program.all_steps[stop - 1]
        if isinstance(step, Require):
            return failed_guard(program, step, values)
        if isinstance(step, Compute) and status:
            return in_node(step, BoundsError(fault_message(step.executable.program, status, values)))
        nbytes = 0
        for storage in (operand.storage for operand in step.outputs):
            check_shape(program, storage, shape := tuple(evaluate(size, values) for size in storage.shape))
            nbytes += math.prod(shape) * storage.dtype.itemsize
        if isinstance(step, Compute):
            step.executable.plan(values)
        return OutOfMemoryError(
            f"The host has no room for {step.name!r} in {program.name}, whose result has {nbytes:,} bytes."
        )
