"""Compiles the chosen implementation for a call, or finds a variant that serves it, and puts in the call's numbers."""

import functools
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
from schedules.ir.expr import ZERO, Expr, Var
from schedules.ir.promotion import convert
from schedules.ir.symbols import Symbol
from schedules.knobs import Settings, setting
from schedules.schedule.stage import Refusal
from schedules.te.tensor import Size
from targets.runtime.device import Spec, View
from targets.runtime.executable import Executable, Plan
from targets.runtime.memory import row_major
from topi.core.arguments import Arguments
from topi.core.operator import Operator, in_progress
from topi.dispatch import layouts
from topi.dispatch.choices import Choice, inner_choices
from topi.dispatch.implementations import Results, defined, implemented, scheduled
from topi.dispatch.kernels import lower_kernel, with_own_functions
from topi.dispatch.variants import NothingToGainError, Slots, SpecializationCache
from topi.state.tracking import GuardCheck

Knobs = Mapping[str, Any]


class Compiled(NamedTuple):
    """One variant of an operator."""

    results: Results
    outputs: Sequence[tuple[np.dtype[np.generic], int, Evaluator]]
    """The dtype and the rank of each, and what gives its offset, its sizes and any strides."""
    knobs: Settings
    sources: Sequence[int] = ()
    """If the outputs are views, the input that each is of."""
    executable: Executable | None = None
    in_place: frozenset[int] = frozenset()
    """The inputs that the output may be written over."""
    schedule: tuple[GenericCall, ...] = ()
    inner: tuple[Choice, ...] = ()
    """What runs each operator that its implementation calls."""
    refused: tuple[Refusal, ...] = ()

    @property
    def has_externs(self) -> bool:
        return self.executable is not None and self.executable.has_externs

    def specialized(self, values: Mapping[Var, object]) -> "Specialized":
        plan = None if self.executable is None else self.executable.plan(values)
        outputs, offsets = [], []
        for dtype, rank, evaluate in self.outputs:
            offset, *numbers = evaluate(values)
            outputs.append(Spec(tuple(numbers[:rank]), dtype, tuple(numbers[rank:]) or None))
            offsets.append(offset)
        return Specialized(self, outputs, offsets, plan)


class Specialized(NamedTuple):
    """A variant, with the numbers of one call."""

    compiled: Compiled
    outputs: Sequence[Spec]
    offsets: Sequence[int]
    plan: Plan | None
    """None if the outputs are views."""


class Request(Slots):
    """A call as its target sees it."""

    knobs: Settings
    """Those that were asked for, and met, when it was last compiled."""

    def __init__(
        self, operator: Operator, arguments: Arguments, inputs: Sequence[Spec], target: Target
    ) -> None:
        Slots.__init__(self, operator.signature, arguments, inputs)
        self.operator, self.inputs, self.target = operator, inputs, target

    def stand_ins(self, values: Sequence[object] = ()) -> tuple[list[te.Tensor], list[Any], dict[str, Any]]:
        """A placeholder for each input, and the arguments for the definition. `values` replace the slots' own."""
        shapes, strides, scalars = self.split(values or self.values)
        described = zip(
            shapes, self.inputs, self.arguments.array_names(self._signature), strides, strict=True
        )
        tensors = [
            te.placeholder(shape, spec.dtype, name, strides=steps) for shape, spec, name, steps in described
        ]
        return tensors, *self.arguments.rebuilt(tensors, scalars)

    def specialize(
        self,
        chosen: Registration,
        scheduler: Registration,
        knobs: Knobs,
        *,
        may_view: bool = False,
        any_order: bool = True,
    ) -> tuple[Specialized, GuardCheck | None]:
        """With a check of whether all that was read from outside is still as it was."""
        state = vars(self.operator)  # The operator holds its variants, so that they go together.
        variants = state.get("_variants") or state.setdefault("_variants", SpecializationCache())
        key = (
            self.target,
            scope.choices(),
            in_progress.get(),
            chosen,
            scheduler,
            repr(knobs),
            may_view,
            any_order,
        )
        make = functools.partial(self._compile, chosen, scheduler, knobs, may_view, any_order)
        compiled, values, guard, (numbers, _), _ = variants.get(key, self, make)
        work = compiled.specialized(values)
        if values and work.plan and work.plan.executable.has_externs:
            # Python's functions hold the numbers of the call in which they were made.
            with self.target, setting(knobs):
                plan = with_own_functions(work.plan, self._results(chosen, self.values)[1].tensors)
            work = make(self.values).specialized({}) if plan is None else work._replace(plan=plan)
        return work, guard and GuardCheck(guard, numbers)

    def alone(self, chosen: Registration, scheduler: Registration, knobs: Knobs) -> Specialized:
        """For exactly these numbers, and leaving no mark on the operator's variants."""
        return self._compile(chosen, scheduler, knobs, False, True, self.values).specialized({})

    def _results(self, chosen: Registration, values: Sequence[object]) -> tuple[list[te.Tensor], Results]:
        tensors, args, kwargs = self.stand_ins(values)
        return tensors, implemented(self.operator, chosen, defined(self.operator, args, kwargs), args, kwargs)

    def _compile(
        self,
        chosen: Registration,
        scheduler: Registration,
        knobs: Knobs,
        may_view: bool,
        any_order: bool,
        values: Sequence[object],
    ) -> Compiled:
        operator, target, is_automatic = self.operator, self.target, scheduler.key is None
        with target, setting(knobs) as self.knobs:
            with trace() as calls:
                inputs, results = self._results(chosen, values)
                may_view = may_view and is_automatic and chosen.key is None
                if may_view and (windows := layouts.as_views(results.tensors, inputs)):
                    pairs = zip(results.tensors, windows, strict=True)
                    outputs = [_output(tensor, window.strides, window.offset) for tensor, window in pairs]
                    return Compiled(results, outputs, self.knobs, [window.source for window in windows])
                if not is_automatic:
                    record(
                        GenericCall(f"{operator.name}.schedule", target, scheduler.key, scheduler.function)
                    )
                elif any_order:
                    results = attrs.evolve(results, tensors=layouts.in_order_of(results.tensors, inputs))
                schedule = scheduled(scheduler, results.tensors)
                inner = inner_choices(target, results.tensors)
            kernel = lower_kernel(schedule, inputs, results.tensors, target, operator.__name__)
        if Symbol in map(type, values) and not kernel.executable.program.kernels:
            raise NothingToGainError("There is no kernel to compile.")
        outputs = [_output(tensor, tensor.op.strides or ()) for tensor in results.tensors]
        if self.arguments.objects:  # The operations of an inner operator hold its arguments.
            types = (te.placeholder(x.shape, x.dtype, x.name, strides=x.op.strides) for x in results.tensors)
            results = Results(tuple(types), results.container)
        return Compiled(
            results,
            outputs,
            self.knobs,
            (),
            kernel.executable,
            # A bad index must leave the caller's input as it was.
            frozenset() if kernel.executable.program.faults else kernel.in_place,
            tuple(calls),
            inner,
            kernel.refused,
        )


def request_for(operator: Operator, arguments: Arguments, target: Target) -> Request:
    """For the call's arrays as they lie."""
    return Request(operator, arguments, list(map(_spec_of, arguments.views)), target)


def _spec_of(view: View) -> Spec:
    shape, strides = view.shape, view.strides
    if strides == row_major(shape) or view.is_contiguous:
        return Spec(shape, view.dtype)
    steps = [0 if size == 1 else step for size, step in zip(shape, strides, strict=True)]
    return Spec(shape, view.dtype, tuple(steps))


def _output(
    tensor: te.Tensor, strides: Sequence[Size], offset: Expr = ZERO
) -> tuple[np.dtype[np.generic], int, Evaluator]:
    numbers = [convert(number) for number in (offset, *tensor.shape, *strides)]
    return dtypes.to_numpy(tensor.dtype), tensor.ndim, evaluator(numbers)
