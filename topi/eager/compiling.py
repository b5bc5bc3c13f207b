"""From a call to what runs: the choice of an implementation, its schedule, and the compiled result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from genericfunc import Target, resolution, scope, trace
from genericfunc.registry import Registration
from genericfunc.tracing import Call, record
from schedules import ScheduleError, te
from schedules.ir import dtypes
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import Expr, Var
from schedules.ir.promotion import convert
from schedules.lowering.loops import Extern
from targets.device import contiguous_strides
from targets.executable import Executable, Plan
from topi.eager import layouts
from topi.operators.arguments import Arguments
from topi.operators.implementations import Results

if TYPE_CHECKING:
    from topi.operators.definition import Operator


@attrs.frozen
class Spec:
    """An array without its data."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None = None
    """None for row-major."""

    @property
    def steps(self) -> tuple[int, ...]:
        return contiguous_strides(self.shape) if self.strides is None else self.strides


@attrs.frozen(eq=False)
class Compiled:
    """One variant of an operator."""

    results: Results
    numbers: Callable[[Mapping[Var, Any]], list[Any]]
    """The outputs' sizes and strides in turn; for views, each also has its offset."""
    executable: Executable | None = None
    """None if the outputs are views."""
    sources: tuple[int, ...] = ()
    """For views, the input that each is of."""
    schedule: tuple[Call, ...] = ()
    in_place: frozenset[int] = frozenset()
    """The inputs that the output may be written over."""


@attrs.frozen(eq=False)
class Specialised:
    """A variant, with the numbers of one call."""

    compiled: Compiled
    outputs: tuple[Spec, ...]
    offsets: tuple[int, ...]
    plan: Plan | None


class Request:
    """A call as its target sees it."""

    def __init__(
        self,
        operator: Operator,
        arguments: Arguments,
        inputs: Sequence[Spec],
        target: Target,
        *,
        has_out: bool,
        any_order: bool,
    ) -> None:
        self.operator, self.arguments, self.inputs, self.target = operator, arguments, inputs, target
        self._may_view, self._any_order = operator.gives_views and not has_out, any_order
        # A stride of 0 or 1 changes the kind of code, so it is no slot.
        self._units = tuple(
            [
                None if each.strides is None else tuple([s if 0 <= s <= 1 else None for s in each.strides])
                for each in inputs
            ]
        )
        self.slots = [size for each in inputs for size in each.shape]
        self.slots += [stride for each in inputs for stride in each.strides or () if not 0 <= stride <= 1]
        self.slots += arguments.numbers

    def stand_ins(self, slots: Sequence[Any]) -> tuple[list[te.Tensor], list[Any], dict[str, Any]]:
        """A placeholder for each input, and the arguments for the definition."""
        supply = iter(slots)
        shapes = [[next(supply) for _ in each.shape] for each in self.inputs]
        tensors = []
        for name, shape, each, units in zip(
            self.input_names(), shapes, self.inputs, self._units, strict=True
        ):
            strides = None if units is None else [next(supply) if unit is None else unit for unit in units]
            tensors.append(te.placeholder(shape, each.dtype, name, strides=strides))
        return tensors, *self.arguments.rebuilt(tensors, supply)

    def input_names(self) -> list[str]:
        return input_names(self.operator, self.arguments)

    def specialise(self) -> Specialised:
        """Call it with the target entered."""
        operator = self.operator
        chains = operator._chain(self.target), operator.schedules_for(self.target)
        chosen, schedule = chains[0][0], chains[1][0]
        if chosen.when is not None or schedule.when is not None:
            _, args, kwargs = self.stand_ins(self.slots)
            operator.bound(args, kwargs)
            chosen, schedule = (resolution.first_accepting(chain, args, kwargs) for chain in chains)
        kinds = tuple([(len(each.shape), each.dtype) for each in self.inputs])
        key = (
            self.target,
            scope.choices(),
            chosen,
            schedule,
            self.arguments.form,
            kinds,
            self._units,
            self._may_view,
            self._any_order,
        )
        family = operator.histories.family(key)
        compiled, values = family.find(
            self.slots, self._slot_names, lambda slots: self._compile(slots, chosen, schedule)
        )
        plan = None if compiled.executable is None else compiled.executable.plan(values)
        if plan is not None and values and any(isinstance(step, Extern) for step in plan.steps):
            # Python's functions hold the numbers of the call in which they were made.
            plan = self._with_own_functions(plan, chosen)
            if plan is None:
                compiled, values = self._compile(self.slots, chosen, schedule), {}
                plan = compiled.executable and compiled.executable.plan(values)
        return _specialised(compiled, compiled.numbers(values), plan)

    def _results(self, slots: Sequence[Any], chosen: Registration) -> tuple[list[te.Tensor], Results]:
        tensors, args, kwargs = self.stand_ins(slots)
        return tensors, self.operator.implemented(chosen, self.operator.defined(args, kwargs), args, kwargs)

    def _compile(self, slots: Sequence[Any], chosen: Registration, scheduler: Registration) -> Compiled:
        inputs, results = self._results(slots, chosen)
        if self._may_view and chosen.key is None and (views := layouts.as_views(results.tensors, inputs)):
            pairs = zip(results.tensors, views, strict=True)
            numbers = [each for tensor, view in pairs for each in (*tensor.shape, *view.strides, view.offset)]
            return Compiled(results, _evaluator(numbers), sources=tuple(view.source for view in views))
        if self._any_order and scheduler.key is None:
            results = attrs.evolve(results, tensors=layouts.in_order_of(results.tensors, inputs))
        with trace() as calls:
            if scheduler.key is not None:
                record(Call(f"{self.operator.name}.schedule", self.target, scheduler.key, scheduler.function))
            schedule = scheduler.function(list(results.tensors))
        if not isinstance(schedule, te.Schedule):
            raise ScheduleError(
                f"{scheduler.name} at {scheduler.location} must return a schedule, not {schedule!r}."
            )
        executable = Executable(schedule, [*inputs, *results.tensors], self.target, self.operator.__name__)
        if slots is not self.slots and not executable.program.kernels:
            raise ScheduleError("With nothing to compile, there is nothing to gain from symbols.")
        numbers = [each for tensor in results.tensors for each in (*tensor.shape, *(tensor.op.strides or ()))]
        in_place = layouts.safe_in_place(executable.program, len(inputs))
        return Compiled(results, _evaluator(numbers), executable, schedule=tuple(calls), in_place=in_place)

    def _with_own_functions(self, plan: Plan, chosen: Registration) -> Plan | None:
        stages = te.create_schedule(self._results(self.slots, chosen)[1].tensors).stages
        own = [stage.op for stage in stages if isinstance(stage.op, te.ExternOp)]
        if [op.name for op in own] != [step.label for step in plan.steps if isinstance(step, Extern)]:
            return None
        functions = (op.function for op in own)
        steps = [
            attrs.evolve(s, function=next(functions)) if isinstance(s, Extern) else s for s in plan.steps
        ]
        return attrs.evolve(plan, steps=tuple(steps))

    def _slot_names(self) -> list[str]:
        inputs = list(zip(self.input_names(), self.inputs, self._units, strict=True))
        names = [f"{name}.size{axis}" for name, each, _ in inputs for axis in range(len(each.shape))]
        names += [
            f"{name}.stride{axis}"
            for name, _, units in inputs
            for axis, unit in enumerate(units or ())
            if unit is None
        ]
        return names + [self.operator.name_of(place) for place in self.arguments.owners[1]]


def input_names(operator: Operator, arguments: Arguments) -> list[str]:
    names = [operator.name_of(place) for place in arguments.owners[0]]
    return [
        name if names.count(name) == 1 else f"{name}[{names[:at].count(name)}]"
        for at, name in enumerate(names)
    ]


def _evaluator(numbers: Sequence[Expr | int]) -> Callable[[Mapping[Var, Any]], list[Any]]:
    return evaluator([convert(each) for each in numbers])


def _specialised(compiled: Compiled, numbers: list[int], plan: Plan | None) -> Specialised:
    supply = iter(numbers)
    outputs, offsets = [], []
    for tensor in compiled.results.tensors:
        shape = tuple([next(supply) for _ in tensor.shape])
        strides = (
            tuple([next(supply) for _ in shape]) if plan is None or tensor.op.strides is not None else None
        )
        outputs.append(Spec(shape, dtypes.to_numpy(tensor.dtype), strides))
        offsets += [next(supply)] if plan is None else []
    return Specialised(compiled, tuple(outputs), tuple(offsets), plan)
