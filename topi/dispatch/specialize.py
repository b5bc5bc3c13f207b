"""From a call to what runs: the choice of an implementation, its schedule, and the compiled result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from genericfunc import Target, scope, trace
from genericfunc.registry import Registration
from genericfunc.tracing import GenericCall, record
from schedules import te
from schedules.ir import dtypes
from schedules.ir.evaluation import Evaluator, evaluator
from schedules.ir.expr import Expr
from schedules.ir.promotion import convert
from schedules.ir.symbols import Symbol
from schedules.knobs import Settings, setting
from targets.runtime.device import Spec
from targets.runtime.executable import Executable, Plan
from topi.core.arguments import Arguments
from topi.core.calling import names_of
from topi.core.operator import Operator, in_progress
from topi.dispatch import layouts
from topi.dispatch.choices import Choice, inner_choices
from topi.dispatch.implementations import Results, defined, implemented, scheduled
from topi.dispatch.kernels import lower_kernel, with_own_functions
from topi.dispatch.slots import Slots
from topi.dispatch.variants import NothingToGainError, SpecializationCache
from topi.state.tracking import GuardCheck


@attrs.frozen(eq=False)
class Compiled:
    """One variant of an operator."""

    results: Results
    numbers: Evaluator
    """The outputs' sizes and strides in turn; for views, each also has its offset."""
    executable: Executable | None = None
    """None if the outputs are views."""
    sources: tuple[int, ...] = ()
    """For views, the input that each is of."""
    refuses_copies: bool = False
    """Whether they must be views of the caller's own memory."""
    schedule: tuple[GenericCall, ...] = ()
    inner: tuple[Choice, ...] = ()
    """What runs each operator that its implementation calls."""
    in_place: frozenset[int] = frozenset()
    """The inputs that the output may be written over."""
    has_externs: bool = False
    knobs: Settings = attrs.field(factory=lambda: Settings({}))
    outputs: tuple[tuple[np.dtype[Any], int, bool], ...] = attrs.field(init=False)
    """The dtype and the rank of each, and whether it has strides of its own."""

    @outputs.default
    def _outputs(self) -> tuple[tuple[np.dtype[Any], int, bool], ...]:
        return tuple(
            (
                dtypes.to_numpy(tensor.dtype),
                tensor.ndim,
                self.executable is None or tensor.op.strides is not None,
            )
            for tensor in self.results.tensors
        )


class Specialized(NamedTuple):
    """A variant, with the numbers of one call."""

    compiled: Compiled
    outputs: tuple[Spec, ...]
    offsets: tuple[int, ...]
    plan: Plan | None
    check: GuardCheck | None = None
    """Whether all that was read from outside is still as it was."""


class Request:
    """A call as its target sees it."""

    def __init__(
        self, operator: Operator, arguments: Arguments, inputs: Sequence[Spec], target: Target
    ) -> None:
        self.operator, self.arguments, self.inputs, self.target = operator, arguments, inputs, target
        self._may_view = self._any_order = False
        self.knobs = Settings({})
        """Those that were asked for, and met, when it was last compiled."""
        self.slots = Slots(operator.signature, arguments, inputs)

    def stand_ins(
        self, values: Sequence[object] | None = None
    ) -> tuple[list[te.Tensor], list[Any], dict[str, Any]]:
        """A placeholder for each input, and the arguments for the definition. `values` replace the slots' own."""
        shapes, strides, scalars = self.slots.split(self.slots.values if values is None else values)
        described = zip(shapes, self.inputs, self.slots.input_names(), strides, strict=True)
        tensors = [
            te.placeholder(shape, spec.dtype, name, strides=steps) for shape, spec, name, steps in described
        ]
        return tensors, *self.arguments.rebuilt(tensors, scalars)

    def specialize(
        self,
        chosen: Registration,
        scheduler: Registration,
        *,
        may_view: bool,
        any_order: bool,
        knobs: Mapping[str, Any] | None = None,
    ) -> Specialized:
        self._may_view, self._any_order, self.knobs = may_view, any_order, Settings(knobs or {})
        choices = self.target, scope.choices(), in_progress.get(), chosen, scheduler, repr(knobs or None)
        compiled, values, guard, reading = _specializations(self.operator).get(
            (choices, may_view, any_order), self.slots, lambda slots: self._compile(slots, chosen, scheduler)
        )
        plan = None if compiled.executable is None else compiled.executable.plan(values)
        if plan is not None and values and compiled.has_externs:
            # Python's functions hold the numbers of the call in which they were made.
            with self.target, setting(self.knobs.wanted):
                plan = with_own_functions(plan, self._results(self.slots.values, chosen)[1].tensors)
            if plan is None:
                compiled, values = self._compile(self.slots.values, chosen, scheduler), {}
                plan = None if compiled.executable is None else compiled.executable.plan(values)
        work = _specialized(compiled, compiled.numbers(values), plan)
        return work if guard is None else work._replace(check=GuardCheck(guard, reading[0]))

    def alone(self, chosen: Registration, scheduler: Registration, knobs: Mapping[str, Any]) -> Specialized:
        """For exactly these numbers, and leaving no mark on the operator's variants."""
        self._may_view, self._any_order, self.knobs = False, True, Settings(knobs)
        compiled = self._compile(self.slots.values, chosen, scheduler)
        assert compiled.executable is not None
        return _specialized(compiled, compiled.numbers({}), compiled.executable.plan({}))

    def _results(self, slots: Sequence[Any], chosen: Registration) -> tuple[list[te.Tensor], Results]:
        tensors, args, kwargs = self.stand_ins(slots)
        return tensors, implemented(self.operator, chosen, defined(self.operator, args, kwargs), args, kwargs)

    def _compile(self, slots: Sequence[Any], chosen: Registration, scheduler: Registration) -> Compiled:
        with self.target, setting(self.knobs.wanted) as self.knobs:
            with trace() as calls:
                inputs, results = self._results(slots, chosen)
                may_view = self._may_view and chosen.key is None and scheduler.key is None
                if may_view and (views := layouts.as_views(results.tensors, inputs)):
                    return _viewing(results, views)
                if self._any_order and scheduler.key is None:
                    results = attrs.evolve(results, tensors=layouts.in_order_of(results.tensors, inputs))
                schedule = self._schedule(results, scheduler)
                inner = inner_choices(self.target, results.tensors)
            kernel = lower_kernel(schedule, inputs, results.tensors, self.target, self.operator.__name__)
        if any(type(slot) is Symbol for slot in slots) and not kernel.executable.program.kernels:
            raise NothingToGainError("There is no kernel to compile.")
        numbers = [
            number for tensor in results.tensors for number in (*tensor.shape, *(tensor.op.strides or ()))
        ]
        if self.arguments.objects:  # The operations of an inner operator hold its arguments.
            types = (te.placeholder(x.shape, x.dtype, x.name, strides=x.op.strides) for x in results.tensors)
            results = Results(tuple(types), results.container)
        return Compiled(
            results,
            _evaluator(numbers),
            kernel.executable,
            schedule=tuple(calls),
            inner=inner,
            in_place=kernel.in_place,
            has_externs=kernel.has_externs,
            knobs=self.knobs,
        )

    def _schedule(self, results: Results, scheduler: Registration) -> te.Schedule:
        if scheduler.key is not None:
            record(
                GenericCall(f"{self.operator.name}.schedule", self.target, scheduler.key, scheduler.function)
            )
        return scheduled(scheduler, results.tensors)


def _specializations(operator: Operator) -> SpecializationCache:
    """The operator holds it, so that the two go together."""
    state = vars(operator)
    cache: SpecializationCache = state.get("_specializations") or state.setdefault(
        "_specializations", SpecializationCache()
    )
    return cache


def input_names(operator: Operator, arguments: Arguments) -> list[str]:
    return names_of(operator.signature, arguments.owners_of_arrays())


def _evaluator(numbers: Sequence[Expr | int]) -> Evaluator:
    return evaluator([convert(number) for number in numbers])


def _viewing(results: Results, views: Sequence[layouts.StridedView]) -> Compiled:
    pairs = zip(results.tensors, views, strict=True)
    numbers = [number for tensor, view in pairs for number in (*tensor.shape, *view.strides, view.offset)]
    return Compiled(
        results,
        _evaluator(numbers),
        sources=tuple(view.source for view in views),
        refuses_copies=any(tensor.op.tag == layouts.NEVER_A_COPY for tensor in results.tensors),
    )


def _specialized(compiled: Compiled, numbers: list[int], plan: Plan | None) -> Specialized:
    outputs, offsets, at = [], [], 0
    for dtype, rank, has_strides in compiled.outputs:
        shape, strides = tuple(numbers[at : (at := at + rank)]), None
        if has_strides:
            strides = tuple(numbers[at : (at := at + rank)])
        outputs.append(Spec(shape, dtype, strides))
        if plan is None:
            offsets += numbers[at : (at := at + 1)]
    return Specialized(compiled, tuple(outputs), tuple(offsets), plan)
