"""Records the calls that depend on an argument, and walks them backward."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from genericfunc import scope
from schedules.ir import dtypes
from targets.runtime import memory, transfers
from targets.runtime.arrays import like, view_of
from targets.runtime.device import View
from topi.array import Array
from topi.autodiff.vjp import is_float, own, pulled_back
from topi.core.aliasing import Aliases, WriteError
from topi.core.arguments import Arguments
from topi.core.operator import Operator
from topi.core.tracer import Interceptor, Tracer, innermost_capture, interceptors, latest
from topi.dispatch.explanation import OperatorCall, OperatorExplanation
from topi.errors import GradientError
from topi.methods import Traced
from topi.ops import elementwise, quantised
from topi.ops.creation import ones_like, zeros_like
from topi.ops.parameters import dtype_of
from topi.state.proxy import Proxy, exposed, has_elements, is_read_only

_OF_PYTHON = {
    elementwise.abs, elementwise.add, elementwise.divide, elementwise.floor_divide, elementwise.multiply,
    elementwise.negative, elementwise.positive, elementwise.pow, elementwise.remainder, elementwise.subtract,
}  # fmt: skip
"""The operators behind Python's arithmetic, which on Python's floats would give a Python float."""
_SCALING = {
    quantised.dequantize, quantised.quantized_matmul,
    quantised.quantized_conv1d, quantised.quantized_conv2d, quantised.quantized_conv3d,
}  # fmt: skip
"""Operators whose only floats may be scales. With a number as the scale, they give float32 by default."""


class Recorded(Traced):
    """An array whose gradient is wanted. Its `primal` is a real array, a graph's value or an outer tape's tracer."""

    __slots__ = ("dtype", "is_weak", "primal", "slot", "tape")

    def __init__(self, tape: Tape, slot: int, primal: Any, is_weak: bool) -> None:
        self.tape, self.slot, self.primal = tape, slot, primal
        self.is_weak = is_weak
        """Whether it stands for a Python float, and so takes the dtype of the floats that it meets."""
        typed = own(primal)
        self._shape = typed.shape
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
    strong = [own(value) for value in (*arguments.arrays, *arguments.numbers) if not is_weak(value)]
    floats = [value.dtype.name for value in strong if is_float(value)]
    if operator in _SCALING:
        asked = dtype_of(arguments.kwargs.get("dtype"), "float32")
        floats.append(asked if asked == "float64" else "float32")
    if not floats or (dtype := functools.reduce(dtypes.promote, floats)) == "float64":
        return arguments
    return _mapped(lambda array: elementwise.astype(array, dtype) if is_weak(array) else array, arguments)


def _added(total: Any, part: Any) -> Any:
    """Adds half types in float32, since their sum of many parts would stall."""
    is_half = total.dtype.name in dtypes.HALVES
    return elementwise.add(elementwise.astype(total, "float32") if is_half else total, part)


def _taken(totals: dict[int, Any], array: Recorded) -> Any:
    """Removes the gradient of `array` from `totals`, and returns it in the array's dtype."""
    if (total := totals.pop(array.slot, None)) is None:
        return zeros_like(array.primal)
    return total if own(total).dtype == array.dtype else elementwise.astype(total, array.dtype.name)


def _mapped(function: Callable[[Any], object], arguments: Arguments) -> Arguments:
    return Arguments(*arguments.rebuilt(map(function, arguments.arrays)))


class Tape(Interceptor):
    def __init__(self) -> None:
        self.level = 1 + max((outer.level for outer in interceptors.get()), default=0)
        self.is_finished = False
        self._entries: list[tuple[Operator, Arguments, Arguments]] = []
        """Each call's operator, arguments and results, with the tracers still among them."""
        self._slots = itertools.count()
        self._copies: dict[int, tuple[weakref.ref[Any], Any]] = {}
        self._frozen: list[tuple[Aliases, Any]] = []
        self._overwritten: list[tuple[Array, View]] = []

    def watch(self, primal: Any, is_weak: bool) -> Recorded:
        watched = Recorded(self, next(self._slots), primal, is_weak)
        if is_weak:
            self.aliases.scalars.add(watched)
        return watched

    def watch_input(self, array: Any, is_weak: bool) -> Recorded:
        watched = self.watch(self._kept(latest(array)), is_weak)
        self.aliases.frozen[watched] += 1
        return watched

    def written_to(self, array: Any, tracer: Any) -> Any:
        if isinstance(tracer.primal, Tracer):
            return super().written_to(array, tracer)
        array[...] = tracer.primal
        self._overwritten.append((array, view := array._view))

        def withheld() -> Any:
            if self in interceptors.get():  # Its elements would pass for a constant.
                _refuse_other_name(tracer)
            return view

        array._withheld = withheld
        del array._view
        vars(array).pop("_numpy", None)
        return tracer

    def _kept(self, array: Any) -> Any:
        """What the backward pass is to read, whatever is written to `array` meanwhile."""
        if self.holds(array):
            return array
        if type(array) is Proxy:
            array = capture.value_of(array) if (capture := innermost_capture()) else exposed(array)
        if isinstance(array, Tracer):
            aliases = array._interceptor().aliases
            self._frozen.append((aliases, aliases.base_of(array)))
            aliases.frozen[aliases.base_of(array)] += 1
            return array
        if is_read_only(array) or (view := view_of(array)) is None:
            return array
        known = self._copies.get(id(array)) if type(array) is np.ndarray else None
        if known is not None and known[0]() is array and has_elements(array, known[1]):
            return known[1]
        copy = _copy_of(array, view)
        if type(array) is np.ndarray:  # A loop may read one array many times.
            self._copies[id(array)] = weakref.ref(array), copy
        return copy

    def holds(self, value: Any) -> bool:
        return type(value) is Recorded and value.tape is self

    def primal_of(self, value: Any) -> Any:
        return value.primal if self.holds(value) else value

    def intercept(self, operator: Operator, arguments: Arguments) -> Any:
        if any(memory.overlap(view, written) for view in arguments.views for _, written in self._overwritten):
            _refuse_other_name(next(filter(self.holds, arguments.arrays)))
        arguments = _with_weak_converted(operator, arguments)
        stays_weak = operator in _OF_PYTHON and all(map(is_weak, (*arguments.arrays, *arguments.numbers)))
        args, kwargs = arguments.rebuilt(map(self.primal_of, arguments.arrays))
        traces = [(calls, len(calls)) for calls in scope.active_traces()]
        made = Arguments([operator(*args, **kwargs)], {})
        for calls, start in traces:
            for at, call in enumerate(calls[start:], start):
                if isinstance(call, OperatorCall) and call.name == operator.name:
                    calls[at] = attrs.evolve(call, explanation=_as_recorded(call.explanation))
        results = [self.watch(array, stays_weak) if is_float(own(array)) else array for array in made.arrays]
        if any(map(self.holds, results)):
            # Both are rebuilt, because the caller may change a list that it gave or got.
            given, kept = _mapped(self._kept, arguments), Arguments(*made.rebuilt(map(self._kept, results)))
            self._entries.append((operator, given, kept))
            if operator.gives_views and _is_view(made.arrays[0], Arguments(args, kwargs)):
                self.aliases.note_views(results, list(filter(self.holds, arguments.arrays)))
        return made.rebuilt(results)[0][0]

    def explain(self, operator: Operator, arguments: Arguments) -> OperatorExplanation:
        args, kwargs = arguments.rebuilt(map(self.primal_of, arguments.arrays))
        return _as_recorded(operator.explain(*args, **kwargs))

    def gradients(self, result: Any, inputs: Sequence[Recorded]) -> list[Any]:
        """Returns the gradient of `result` for each input. It frees arrays as it goes."""
        found = {result.slot: ones_like(result.primal)} if self.holds(result) else {}
        self.aliases = Aliases()
        while self._entries:
            operator, call, made = self._entries.pop()
            if not any(self.holds(array) and array.slot in found for array in made.arrays):
                continue
            arriving = [own(_taken(found, array)) if self.holds(array) else None for array in made.arrays]
            bound = operator.bound(call.args, call.kwargs)
            bound.apply_defaults()
            call = Arguments(bound.args, bound.kwargs)
            gradient, wanted = made.rebuilt(arriving)[0][0], list(map(self.holds, call.arrays))
            leaving = pulled_back(
                operator, gradient, self._for_rule(made).args[0], self._for_rule(call), wanted
            )
            for array, part in zip(call.arrays, leaving, strict=True):
                if part is not None:
                    found[array.slot] = _added(found[array.slot], part) if array.slot in found else part
        return [_taken(found, array) for array in inputs]

    def finish(self) -> None:
        self.is_finished = True
        self._entries.clear()
        self._copies.clear()
        while self._overwritten:
            array, view = self._overwritten.pop()
            array._view = view
            del vars(array)["_withheld"]
        self.aliases = Aliases()
        while self._frozen:
            aliases, base = self._frozen.pop()
            aliases.frozen[base] -= 1

    def _for_rule(self, arguments: Arguments) -> Arguments:
        return _mapped(lambda array: own(self.primal_of(array)), arguments)


def _refuse_other_name(tracer: Recorded) -> None:
    what = "an array that was changed in place with it cannot be used under another name"
    tracer._refuse(what, "Write y = y + x there.", WriteError)


def _copy_of(array: Any, view: View) -> Any:
    """Copies in the same layout if that has no gaps, keeping one element along each broadcast axis."""
    shape = tuple(size if step else min(size, 1) for size, step in zip(view.shape, view.strides, strict=True))
    copy = transfers.moved(
        attrs.evolve(view, shape=shape), view.device, view.strides if view.is_dense else None
    )
    steps = tuple(new if old else 0 for new, old in zip(copy.strides, view.strides, strict=True))
    copy = attrs.evolve(copy, shape=view.shape, strides=steps)
    with view.device.ordered([view, copy]):
        return like(array, copy)


def _is_view(result: Any, call: Arguments) -> bool:
    if isinstance(result, Tracer):
        aliases = result._interceptor().aliases
        return aliases.base_of(result) is not result or bool(aliases.frozen[result])
    view = view_of(result)
    return view is not None and any(memory.overlap(view, given) for given in call.views)


def _as_recorded(told: OperatorExplanation) -> OperatorExplanation:
    return attrs.evolve(told, dispatch_key=attrs.evolve(told.dispatch_key, recorded=True))
