"""Gives the tensors that a registration computes, held to what the operator's definition says."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from genericfunc.registry import Registration
from schedules import DefinitionError, te
from schedules.ir.promotion import convert
from schedules.te.declaration import copy_of
from schedules.te.tensor import Operation, redeclared
from targets import transfers
from targets.arrays import view_of
from targets.device import View
from topi.operators.arguments import Arguments
from topi.operators.shapes import same_shape

if TYPE_CHECKING:
    from topi.operators.definition import Operator

is_defining: ContextVar[bool] = ContextVar("topi.is_defining", default=False)
"""Inside a definition, an operator that takes no array gives a tensor too."""


@attrs.frozen
class Results:
    """An operator's outputs, and whether it gives them as one array, a tuple or a list."""

    tensors: tuple[te.Tensor, ...]
    container: type | None

    def packed(self, values: Sequence[Any]) -> Any:
        return pack(self.container, values)


def pack(container: type | None, values: Sequence[Any]) -> Any:
    if container is None:
        return values[0]
    return container(*values) if hasattr(container, "_fields") else container(values)


def results_of(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Results:
    """Each output is a computed tensor of its own, even if an input or another output was returned."""
    token = is_defining.set(True)
    try:
        returned = function(*args, **kwargs)
    finally:
        is_defining.reset(token)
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
    return Results(tuple(tensors), type(returned) if several else None)


def implemented(
    operator: Operator, chosen: Registration, defined: Results, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Results:
    if chosen.key is None:
        return defined
    if chosen.extra.get("takes_arrays"):
        return as_extern(chosen.name, chosen.function, defined, args, kwargs)
    found = results_of(chosen.name, chosen.function, args, kwargs)
    pairs = zip(found.tensors, defined.tensors, strict=False)
    if len(found.tensors) != len(defined.tensors) or not all(
        a.dtype == b.dtype and same_shape(a.shape, b.shape) for a, b in pairs
    ):
        raise DefinitionError(
            f"{chosen.name} at {chosen.location} gives {_described(found.tensors)}, where {operator.name} is "
            f"defined to give {_described(defined.tensors)}. An override changes how, never what."
        )
    return Results(found.tensors, defined.container)


def as_extern(
    name: str, function: Callable[..., Any], defined: Results, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Results:
    """`function` takes the call's arguments, with arrays. It returns the result, or fills ``out=`` if it has that."""
    arguments, fills = Arguments(args, kwargs), _takes_out(function)

    def run(ins: list[Any], outs: list[Any]) -> None:
        positional, keywords = arguments.rebuilt(ins)
        if fills:
            function(*positional, **keywords, out=defined.packed(outs))
            return
        returned = function(*positional, **keywords)
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(results) != len(outs):
            raise DefinitionError(
                f"{name} returned {len(results)} arrays, and the operator has {len(outs)} outputs."
            )
        for out, result in zip(outs, results, strict=True):
            _deliver(name, view_of(out), result)

    shapes, types = [each.shape for each in defined.tensors], [each.dtype for each in defined.tensors]
    made = te.extern(shapes, arguments.arrays, run, name, types)
    return Results(made if isinstance(made, tuple) else (made,), defined.container)


def _takes_out(function: Callable[..., Any]) -> bool:
    try:
        return hasattr(function, "register_kernel") or "out" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def _deliver(name: str, out: View | None, result: Any) -> None:
    assert out is not None
    if isinstance(result, np.ndarray | np.generic | int | float):
        result = np.asarray(result)
        result = (
            result.astype(out.dtype, copy=False)
            if np.can_cast(result.dtype, out.dtype, "same_kind")
            else result
        )
    view = view_of(result)
    if view is None or view.shape != out.shape or view.dtype != out.dtype:
        found = type(result).__name__ if view is None else f"{view.dtype}{list(view.shape)}"
        raise DefinitionError(
            f"{name} returned {found}, where the operator gives {out.dtype}{list(out.shape)}."
        )
    transfers.copy(out, view)


def remembering(defined: Results, choose: Callable[[], Results | None]) -> Results:
    """`defined`, whose operations ask `choose` for other results when they are scheduled."""
    first = defined.tensors[0].op
    if tuple(first.outputs) == defined.tensors and _stands_alone(first):
        tensors = redeclared(first, choose=lambda: _replacement(choose(), slice(None), first))
        return Results(tuple(tensors), defined.container)
    each_alone = []
    for place, tensor in enumerate(defined.tensors):
        op = (
            tensor.op
            if _stands_alone(tensor.op) and tensor.op.num_outputs == 1
            else copy_of(tensor, tensor.name).op
        )
        part = slice(place, place + 1)
        each_alone += redeclared(op, choose=lambda part=part, op=op: _replacement(choose(), part, op))
    return Results(tuple(each_alone), defined.container)


def _stands_alone(op: Operation) -> bool:
    return type(op) in (te.ComputeOp, te.ExternOp)


def _replacement(found: Results | None, part: slice, defined: Operation) -> Operation | None:
    if found is None:
        return defined if defined.choose is not None else None
    tensors = found.tensors[part]
    op = tensors[0].op
    if tuple(op.outputs) == tensors and _stands_alone(op):
        return op
    copies = te.compute(tensors[0].shape, lambda *at: tuple(each(*at) for each in tensors), tensors[0].name)
    copied: Operation = (copies[0] if isinstance(copies, tuple) else copies).op
    return copied


def _described(tensors: Sequence[te.Tensor]) -> str:
    return ", ".join(f"{each.dtype}{list(each.shape)}" for each in tensors)
