"""An operator that is called on tensors, as it is inside another's definition."""

import functools
from collections.abc import Callable
from typing import Any

from genericfunc import Target, scope
from genericfunc.tracing import GenericCall, record
from schedules import te
from schedules.te.declaration import copy_of
from schedules.te.tensor import Operation, redeclared
from topi.core.arguments import Arguments
from topi.core.operator import Operator, in_progress, within
from topi.core.shapes import same_shape
from topi.dispatch.implementations import Results, as_extern, defined, implemented
from topi.dispatch.select import select


def call_on_tensors(operator: Operator, arguments: Arguments) -> Any:
    """The definition's tensors. Scheduling them puts the target's implementation in their place."""
    args, kwargs, around = arguments.args, arguments.kwargs, in_progress.get()
    meaning = defined(operator, args, kwargs)

    @functools.cache
    def results_on(target: Target, choices: object) -> Results | None:
        with within(around):
            selection = select(operator, target, args, kwargs)
            chosen = selection.implementation
            record(GenericCall(operator.name, target, chosen.key, chosen.function))
            # Inside one of the operator's own overrides, its schedule is already at work.
            if selection.scheduler.key is not None and not any(x in around for x in operator._chain(target)):
                return as_extern(operator.__name__, operator, meaning, args, kwargs)
            return None if chosen.key is None else implemented(operator, chosen, meaning, args, kwargs)

    def choose() -> Results | None:
        target = scope.current_target()
        return None if target is None else results_on(target, scope.choices())

    return meaning.packed(remembering(meaning, choose).tensors)


def remembering(meaning: Results, choose: Callable[[], Results | None]) -> Results:
    """`meaning`, whose operations ask `choose` for other results when they are scheduled."""
    first = meaning.tensors[0].op
    # Whatever computes them instead has to fit in one stage.
    is_one_stage = all(same_shape(each.shape, first.outputs[0].shape) for each in first.outputs)
    if tuple(first.outputs) == meaning.tensors and _stands_alone(first) and is_one_stage:
        tensors = redeclared(first, choose=lambda: _replacement(choose(), slice(None), first))
        return Results(tuple(tensors), meaning.container)
    each_alone = []
    for place, tensor in enumerate(meaning.tensors):
        op = (
            tensor.op
            if _stands_alone(tensor.op) and tensor.op.num_outputs == 1
            else copy_of(tensor, tensor.name).op
        )
        part = slice(place, place + 1)
        each_alone += redeclared(op, choose=lambda part=part, op=op: _replacement(choose(), part, op))
    return Results(tuple(each_alone), meaning.container)


def _stands_alone(op: Operation) -> bool:
    return type(op) in (te.ComputeOp, te.ExternOp)


def _replacement(found: Results | None, part: slice, meaning: Operation) -> Operation | None:
    if found is None:
        return meaning if meaning.choose is not None else None
    tensors = found.tensors[part]
    op = tensors[0].op
    if tuple(op.outputs) == tensors and _stands_alone(op):
        return op
    copies = te.compute(tensors[0].shape, lambda *at: tuple(each(*at) for each in tensors), tensors[0].name)
    copied: Operation = (copies[0] if isinstance(copies, tuple) else copies).op
    return copied
