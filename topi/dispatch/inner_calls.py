"""An operator that is called on tensors, as it is inside another's definition.

The call gives the definition's tensors at once. What implements it is chosen only when those tensors are scheduled,
because the target need not be known before then.
"""

from collections.abc import Callable, Sequence

from genericfunc import Target
from genericfunc.registry import Registration
from genericfunc.tracing import GenericCall, record
from schedules import knobs, te
from schedules.schedule.nested import ScheduledOp
from schedules.te.inner_calls import results_of_call
from topi.core.arguments import Arguments
from topi.core.operator import Operator
from topi.dispatch.choices import InnerCall, Resolved, choice_of, inner_choices
from topi.dispatch.implementations import Results, defined, implemented, scheduled
from topi.dispatch.select import Candidates, select

Operands = Callable[[], Sequence[object]]
Finish = Callable[[te.Tensor], te.Tensor]


def call_on_tensors(operator: Operator, arguments: Arguments) -> object:
    """The definition's tensors. Scheduling them puts the target's implementation in their place."""
    meaning = defined(operator, arguments.args, arguments.kwargs)
    return meaning.packed(results_of_call(_WrittenCall(operator, arguments, meaning), meaning.tensors))


def stands_for(
    stage: te.Tensor, operator: Operator, operands: Operands, finish: Finish = lambda result: result
) -> te.Tensor:
    """Declares that `stage` means ``finish(operator(*operands()))``, so that an override of `operator` computes it.

    Where nothing overrides `operator`, `stage` is kept. It can be better than the call, since it need not reshape
    the operands, nor round them and the result to a half type.
    """
    return results_of_call(_ImpliedCall(operator, stage, operands, finish), [stage])[0]


class _WrittenCall(InnerCall):
    """A call that a definition makes."""

    def __init__(self, operator: Operator, arguments: Arguments, meaning: Results) -> None:
        super().__init__(operator)
        self._arguments, self._meaning = arguments, meaning

    def _resolve(self, target: Target) -> Resolved:
        operator, arguments = self._operator, self._arguments
        selection = select(operator, target, arguments.args, arguments.kwargs)
        chosen, scheduler = selection.implementation, selection.scheduler
        record(GenericCall(operator.name, target, chosen.key, chosen.function))
        # Inside one of the operator's own overrides, its schedule is already at work.
        if scheduler.key is not None and not set(self._around).isdisjoint(operator._chain(target)):
            scheduler = operator.candidates(target)[1][-1]
        if scheduler.key is None:
            results = implemented(operator, chosen, self._meaning, arguments.args, arguments.kwargs).tensors
            tensors = None if chosen.key is None else results
        else:
            record(GenericCall(f"{operator.name}.schedule", target, scheduler.key, scheduler.function))
            with knobs.setting(selection.knobs):
                op = self._under_own_schedule(chosen, scheduler)
            results, tensors = op.results, tuple(op.outputs)
        inner = inner_choices(target, results, arguments.arrays)
        choice = choice_of(operator, target, chosen, scheduler, selection.record is not None, inner)
        return Resolved(tensors, choice, arguments.arrays)

    def _under_own_schedule(self, chosen: Registration, scheduler: Registration) -> ScheduledOp:
        """The schedule is given the operator alone, on placeholders, as it is in an eager call."""
        operator, inputs = self._operator, self._arguments.arrays
        placeholders = [te.placeholder(x.shape, x.dtype, x.name, strides=x.op.strides) for x in inputs]
        args, kwargs = self._arguments.rebuilt(placeholders)
        results = implemented(operator, chosen, defined(operator, args, kwargs), args, kwargs).tensors
        op = ScheduledOp(
            name=operator.__name__,
            schedule=scheduled(scheduler, results),
            arguments=dict(zip(placeholders, inputs, strict=True)),
            results=results,
        )
        op.declare([tensor.shape for tensor in results], [tensor.dtype for tensor in results])
        return op


class _ImpliedCall(InnerCall):
    """A call that a stage stands for. It is made only if the operator is overridden on the target, or redefined."""

    def __init__(self, operator: Operator, stage: te.Tensor, operands: Operands, finish: Finish) -> None:
        super().__init__(operator)
        self._stage, self._operands, self._finish = stage, operands, finish

    def _resolve(self, target: Target) -> Resolved:
        operator, operands = self._operator, self._operands()
        candidates = Candidates(operator, target, operands, {})
        chosen, scheduler = candidates.rivals[0], candidates.scheduler
        is_redefined = operator.is_redefined and chosen not in self._around
        if chosen.key is None and scheduler.key is None and not is_redefined:
            return Resolved(None, choice_of(operator, target, chosen, scheduler), [self._stage])
        meaning = defined(operator, operands, {})
        results, choice, _ = _WrittenCall(operator, Arguments(operands, {}), meaning).on(target)
        results = results or (meaning.tensors if is_redefined else None)
        return Resolved(results and [self._finish(results[0])], choice, [self._stage])
