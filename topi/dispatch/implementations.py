"""Gives the tensors that a registration computes, held to what the operator's definition says."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import attrs
import numpy as np

from genericfunc import Target, scope, signatures
from genericfunc.registry import Registration
from schedules import DefinitionError, ScheduleError, te
from schedules.ir.promotion import convert
from schedules.ir.speculation import without_guards
from schedules.ir.symbols import as_expression, as_number, sizes_as_numbers
from schedules.te.declaration import copy_of
from schedules.te.tensor import operations_behind
from targets.runtime import transfers
from targets.runtime.arrays import view_of
from targets.runtime.device import View
from targets.runtime.externs import check_filled
from topi.core.arguments import Arguments
from topi.core.calling import as_taken_by, takes_options
from topi.core.code import is_followed, is_ours, writes_message
from topi.core.csr import LAYOUT, holds_sparse
from topi.core.keys import Filter, deciders_of
from topi.core.operator import Operator, in_progress, within
from topi.core.pytree import tree_map
from topi.core.shapes import same_shape
from topi.dispatch import hooks
from topi.state.tracking import follow, hold_numbers, to_trace

is_defining: ContextVar[bool] = ContextVar("topi.is_defining", default=False)
"""Inside a definition, an operator that takes no array gives a tensor too."""


@attrs.frozen
class Results:
    """An operator's outputs, and whether it gives them as one array, a tuple or a list."""

    tensors: tuple[te.Tensor, ...]
    container: type | None

    def packed(self, values: Sequence[object]) -> Any:
        return pack(self.container, values)


def pack(container: type | None, values: Sequence[object]) -> Any:
    if container is None:
        return values[0]
    return container(*values) if hasattr(container, "_fields") else container(values)


def candidates_for(
    operator: Operator, target: Target | None, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[Registration], list[Registration]]:
    """As `Operator.candidates`. An option, or a sparse matrix, is handed only to what has asked for it."""
    implementations, schedules = operator.candidates(target)
    if kwargs:
        takes = functools.partial(takes_options, operator.signature, kwargs)
        overrides = [entry for entry in implementations[:-1] if takes(entry.function, *deciders_of(entry))]
        implementations = [*overrides, implementations[-1]]
        schedules = [entry for entry in schedules if takes(*deciders_of(entry))]
    if not holds_sparse((args, kwargs)):
        return implementations, schedules
    definition = hooks.sparse_definition(operator, args, kwargs) or implementations[-1]
    schedules = [*filter(_asks_for_csr, schedules), schedules[-1]]
    return [*filter(_asks_for_csr, implementations), definition], schedules


def _asks_for_csr(registration: Registration) -> bool:
    return isinstance(registration.when, Filter) and LAYOUT in registration.when.layouts


def defined(operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> Results:
    """What the operator means, for these tensors and attributes."""
    bound, function = operator.bound(args, kwargs), operator.fdefault
    if holds_sparse((args, kwargs)):
        function = candidates_for(operator, None, args, kwargs)[0][-1].function
    elif operator.shapes is not None:
        bound.apply_defaults()
        operator.shapes.check(operator.name, bound.arguments)
    # A new definition of `matmul` may call `einsum`, which must not then reach for that definition in turn.
    with within((*in_progress.get(), operator._default)) if operator.is_redefined else nullcontext():
        return results_of(operator.name, function, args, kwargs)


def results_of(
    name: str, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> Results:
    """Each output is a computed tensor of its own, even if an input or another output was returned."""
    if holds_sparse((args, kwargs)):
        args, kwargs = hooks.check_sparse((args, kwargs))
    with scope.assigned(is_defining, True):
        if is_ours(getattr(function, "__module__", None)):
            args, kwargs = tree_map(as_expression, (args, kwargs))
            returned = without_guards(functools.partial(to_trace(function), *args, **kwargs))
        else:
            with sizes_as_numbers(writes_message):
                function = to_trace(function)
                args, kwargs = tree_map(as_number, (args, kwargs))
                returned = function(*args, **kwargs)
    several = isinstance(returned, tuple | list)
    tensors: dict[te.Tensor, None] = {}
    for value in returned if several else [returned]:
        if not isinstance(value, te.Tensor | te.Expr | int | float | np.generic):
            raise DefinitionError(
                f"{name} must return a tensor from te.compute or te.extern, or a tuple of them, "
                f"not {type(value).__name__}."
            )
        if not isinstance(value, te.Tensor):
            value = te.compute((), lambda value=value: convert(value), name.rpartition(".")[2])
        elif isinstance(value.op, te.PlaceholderOp) or value in tensors:
            value = copy_of(value, f"{value.name}.copy")
        tensors[value] = None
    if not tensors:
        raise DefinitionError(f"{name} returned no tensor.")
    if is_followed(function):
        ops = operations_behind(tensor.op for tensor in tensors)
        if any(isinstance(op, te.ExternOp) and is_followed(op.function) for op in ops):
            hold_numbers()
    return Results(tuple(tensors), type(returned) if several else None)


def implemented(
    operator: Operator,
    chosen: Registration,
    meaning: Results,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Results:
    if chosen.key is None:
        return meaning
    args, kwargs = as_taken_by(chosen.function, operator.signature, args, kwargs)
    with within((*in_progress.get(), chosen)):
        if chosen.extra.get("takes_arrays"):
            return as_extern(chosen.name, chosen.function, meaning, args, kwargs)
        found = results_of(chosen.name, chosen.function, args, kwargs)
    pairs = zip(found.tensors, meaning.tensors, strict=False)
    if len(found.tensors) != len(meaning.tensors) or not all(
        a.dtype == b.dtype and same_shape(a.shape, b.shape) for a, b in pairs
    ):
        raise DefinitionError(
            f"{chosen.name} at {chosen.location} gives {_described(found.tensors)}, where {operator.name} is "
            f"defined to give {_described(meaning.tensors)}. An override changes how, never what."
        )
    return Results(found.tensors, meaning.container)


def scheduled(scheduler: Registration, outputs: Sequence[te.Tensor]) -> te.Schedule:
    follow(scheduler.function)
    schedule = scheduler.function(list(outputs))
    if not isinstance(schedule, te.Schedule):
        raise ScheduleError(
            f"{scheduler.name} at {scheduler.location} must return a schedule, not {schedule!r}."
        )
    return schedule


def as_extern(
    name: str,
    function: Callable[..., object],
    meaning: Results,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Results:
    """`function` takes the call's arguments, with arrays. It returns the result, or fills ``out=`` if it has that."""
    arguments, fills, around = Arguments(args, kwargs), _takes_out(function), in_progress.get()
    container = meaning.container

    def run(ins: list[object], outs: list[object]) -> None:
        positional, keywords = arguments.rebuilt(ins)
        follow(function, is_traced=False)  # A function that is being traced may keep the result.
        with within(around):
            returned = function(*positional, **keywords, **({"out": pack(container, outs)} if fills else {}))
        if fills:
            check_filled(name, returned, outs)
            return
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(results) != len(outs):
            raise DefinitionError(
                f"{name} returned {len(results)} arrays, and the operator has {len(outs)} outputs."
            )
        pairs = [_checked(name, view_of(out), result) for out, result in zip(outs, results, strict=True)]
        for out, result in pairs:
            transfers.copy(out, result)

    shapes, types = [tensor.shape for tensor in meaning.tensors], [tensor.dtype for tensor in meaning.tensors]
    made = te.extern(shapes, arguments.arrays, run, name, types)
    return Results(made if isinstance(made, tuple) else (made,), meaning.container)


def _takes_out(function: Callable[..., object]) -> bool:
    try:
        return isinstance(function, Operator) or "out" in signatures.of(function).parameters
    except (TypeError, ValueError):
        return False


def _checked(name: str, out: View | None, result: object) -> tuple[View, View]:
    assert out is not None
    if isinstance(result, np.ndarray | np.generic | int | float):
        result = np.asanyarray(result)  # A masked array stays one, and is refused.
        if np.can_cast(result.dtype, out.dtype, "same_kind"):
            result = result.astype(out.dtype, copy=False)
    view = view_of(result)
    if view is None or view.shape != out.shape or view.dtype != out.dtype:
        found = type(result).__name__ if view is None else f"{view.dtype}{list(view.shape)}"
        raise DefinitionError(
            f"{name} returned {found}, where the operator gives {out.dtype}{list(out.shape)}."
        )
    return out, view


def _described(tensors: Sequence[te.Tensor]) -> str:
    return ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors)
