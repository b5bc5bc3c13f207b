"""Records the calls that depend on an argument, and walks them backward."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from genericfunc import scope
from schedules.ir import dtypes
from topi.array import Array
from topi.autograd.pulling import is_float, own, pulled_back
from topi.eager.records import OperatorCall, OperatorExplanation
from topi.errors import GradientError
from topi.methods import Traced
from topi.operators.arguments import Arguments
from topi.operators.definition import Operator
from topi.operators.tracers import Interceptor, interceptors
from topi.ops import elementwise, quantised
from topi.ops.creation import zeros_like
from topi.ops.parameters import dtype_of

_OF_PYTHON = {
    elementwise.abs, elementwise.add, elementwise.divide, elementwise.floor_divide, elementwise.multiply,
    elementwise.negative, elementwise.positive, elementwise.pow, elementwise.remainder, elementwise.subtract,
}  # fmt: skip
"""What Python's own operators call. On Python's floats, those would give one."""
_SCALING = {
    quantised.dequantize, quantised.quantized_matmul,
    quantised.quantized_conv1d, quantised.quantized_conv2d, quantised.quantized_conv3d,
}  # fmt: skip
"""Their only floats may be scales, and for one that is a number they give float32 unless told otherwise."""


class Recorded(Traced):
    """An array whose gradient is wanted. Its `primal` is a real array, a graph's value or an outer tape's tracer."""

    __slots__ = ("dtype", "is_weak", "primal", "shape", "slot", "tape")

    def __init__(self, tape: Tape, slot: int, primal: Any, is_weak: bool) -> None:
        self.tape, self.slot, self.primal = tape, slot, primal
        self.is_weak = is_weak
        """Whether it stands for a Python float, and so takes the dtype of the floats that it meets."""
        typed = own(primal)
        self.shape: tuple[Any, ...] = typed.shape
        self.dtype: Any = typed.dtype

    @property
    def device(self) -> Any:
        return own(self.primal).device

    def _operand(self, value: Any) -> Any:
        if isinstance(value, list | tuple) and isinstance(self.primal, Array | Recorded):
            return self.primal._operand(value)  # It goes to the same device.
        return super()._operand(value)

    def _interceptor(self) -> Interceptor:
        if self.tape.is_finished:
            raise GradientError(f"{self!r} belongs to a gradient that is already taken. Return it instead.")
        return self.tape

    def __repr__(self) -> str:
        return f"Recorded({self.dtype}, {self.ndim} axes)"  # Printing a size would pin it under jit.


def is_weak(value: Any) -> bool:
    if type(value) is Recorded:
        return value.is_weak
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def _with_weak_converted(operator: Operator, arguments: Arguments) -> Arguments:
    if not any(map(is_weak, arguments.arrays)):
        return arguments
    strong = [own(each) for each in (*arguments.arrays, *arguments.numbers) if not is_weak(each)]
    floats = [each.dtype.name for each in strong if is_float(each)]
    if operator in _SCALING:
        asked = dtype_of(arguments.kwargs.get("dtype"), "float32")
        floats.append(asked if asked == "float64" else "float32")
    if not floats or (dtype := functools.reduce(dtypes.promote, floats)) == "float64":
        return arguments
    return Arguments(
        *arguments.rebuilt(
            elementwise.astype(each, dtype) if is_weak(each) else each for each in arguments.arrays
        )
    )


class _Entry(NamedTuple):
    operator: Operator
    call: Arguments
    """With the tracers still in it."""
    result: Arguments


class Tape(Interceptor):
    def __init__(self) -> None:
        self.level = 1 + max((each.level for each in interceptors.get()), default=0)
        self.is_finished = False
        self._entries: list[_Entry] = []
        self._slots = itertools.count()

    def watch(self, primal: Any, is_weak: bool) -> Recorded:
        return Recorded(self, next(self._slots), primal, is_weak)

    def holds(self, value: Any) -> bool:
        return type(value) is Recorded and value.tape is self

    def primal_of(self, value: Any) -> Any:
        return value.primal if self.holds(value) else value

    def intercept(self, operator: Operator, arguments: Arguments) -> Any:
        arguments = _with_weak_converted(operator, arguments)
        stays_weak = operator in _OF_PYTHON and all(map(is_weak, (*arguments.arrays, *arguments.numbers)))
        args, kwargs = arguments.rebuilt(map(self.primal_of, arguments.arrays))
        traces = [(calls, len(calls)) for calls in scope.active_traces()]
        made = Arguments([operator(*args, **kwargs)], {})
        for calls, start in traces:
            for at, call in enumerate(calls[start:], start):
                if isinstance(call, OperatorCall) and call.name == operator.name:
                    calls[at] = attrs.evolve(call, explanation=_as_recorded(call.explanation))
        results = [self.watch(each, stays_weak) if is_float(own(each)) else each for each in made.arrays]
        if any(map(self.holds, results)):
            # Both are rebuilt, because the caller may change a list that it gave or got.
            given = Arguments(*arguments.rebuilt(arguments.arrays))
            self._entries.append(_Entry(operator, given, Arguments(*made.rebuilt(results))))
        return made.rebuilt(results)[0][0]

    def explain(self, operator: Operator, arguments: Arguments) -> OperatorExplanation:
        args, kwargs = arguments.rebuilt(map(self.primal_of, arguments.arrays))
        return _as_recorded(operator.explain(*args, **kwargs))

    def gradients(self, result: Recorded, seed: Any, inputs: Sequence[Recorded]) -> list[Any]:
        """For each input; None if `result` does not depend on it. Each call's arrays are let go once it is passed."""
        found = {result.slot: seed}
        while self._entries:
            operator, call, made = self._entries.pop()
            if not any(self.holds(each) and each.slot in found for each in made.arrays):
                continue
            arriving = [self._arriving(each, found) for each in made.arrays]
            bound = operator.bound(call.args, call.kwargs)
            bound.apply_defaults()
            call = Arguments(bound.args, bound.kwargs)
            leaving = pulled_back(
                operator,
                made.rebuilt(arriving)[0][0],
                self._for_rule(made).args[0],
                self._for_rule(call),
                list(map(self.holds, call.arrays)),
            )
            for each, part in zip(call.arrays, leaving, strict=True):
                if part is not None:
                    found[each.slot] = elementwise.add(found[each.slot], part) if each.slot in found else part
        return [found.get(each.slot) for each in inputs]

    def finish(self) -> None:
        self.is_finished = True
        self._entries.clear()

    def _arriving(self, result: Any, found: dict[int, Any]) -> Any:
        if not self.holds(result):
            return None
        return own(found.pop(result.slot) if result.slot in found else zeros_like(result.primal))

    def _for_rule(self, arguments: Arguments) -> Arguments:
        return Arguments(*arguments.rebuilt(own(self.primal_of(each)) for each in arguments.arrays))


def _as_recorded(told: OperatorExplanation) -> OperatorExplanation:
    return attrs.evolve(told, dispatch_key=attrs.evolve(told.dispatch_key, recorded=True))
