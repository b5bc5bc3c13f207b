"""Evaluates a definition with NumPy, unscheduled. It shares no lowering with the compiler that it checks.

Weak types are 64 bits wide. Half types are computed in float32, and rounded at a cast to them and when a
stage is stored. Sums of floats accumulate in float64.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from genericfunc import ArgumentError, InvalidValueError
from schedules import DefinitionError, dtypes
from schedules.loops import Var
from schedules.te import (
    ComputeOp,
    ExternOp,
    Operation,
    OrderedOp,
    PlaceholderOp,
    ScheduledOp,
    Tensor,
    const,
    operations_behind,
)
from targets.reference.formula import Array, Formula, Points, scalar
from targets.reference.stages import prepare, run_as_total
from targets.runtime import check_filled


def evaluate(
    outputs: Sequence[Tensor],
    arrays: Mapping[Tensor, Array],
    scalars: Mapping[Var, int | float | bool],
    chosen: Callable[[Operation], Operation] = lambda op: op,
    *,
    into: Mapping[Tensor, Array] | None = None,
) -> list[Array]:
    """A new array for each of `outputs`, given the data of the placeholders and the value of each variable.

    `chosen` gives what computes an operation's outputs, for an operator that is overridden on this target.
    A plain stage's result is made in the array that `into` has for it, if any.
    Raises `schedules.BoundsError` if an element outside its tensor is needed.
    """
    with np.errstate(all="ignore"):
        variables = {variable: scalar(value, variable.dtype) for variable, value in scalars.items()}
    operations = operations_behind((tensor.op for tensor in outputs), chosen)
    last_use = {tensor: op for op in operations for tensor in (*op.outputs, *chosen(op).input_tensors)}
    wanted = set(outputs)
    held: dict[Tensor, Array] = {}
    for defined in operations:
        op = chosen(defined)
        points = Points(op.name, held, variables)
        if isinstance(op, PlaceholderOp):
            held[op.output(0)] = _given(op.output(0), arrays, points)
            continue
        rooms = into if into and type(op) is ComputeOp else {}
        held.update({each: rooms[each] if each in rooms else _allocate(each, points) for each in op.outputs})
        if isinstance(op, ScheduledOp):
            given = {placeholder: held[tensor] for placeholder, tensor in op.arguments.items()}
            held.update(zip(op.outputs, evaluate(op.results, given, scalars, chosen), strict=True))
        elif isinstance(op, ExternOp):
            filled = [held[tensor] for tensor in op.outputs]
            check_filled(
                op.name, op.function([_read_only(held[tensor]) for tensor in op.inputs], filled), filled
            )
        else:
            with np.errstate(all="ignore"):
                if isinstance(op, OrderedOp):
                    _run_in_order(op, points)
                else:
                    assert isinstance(op, ComputeOp)
                    prepare(op, points)(points)
        held.update(zip(defined.outputs, [held.pop(tensor) for tensor in op.outputs], strict=True))
        for tensor in (*defined.outputs, *op.input_tensors):
            if last_use[tensor] is defined and tensor not in wanted:
                held.pop(tensor, None)

    results: list[Array] = []
    for tensor in outputs:
        is_shared = isinstance(tensor.op, PlaceholderOp) or any(held[tensor] is result for result in results)
        results.append(held[tensor].astype(dtypes.to_numpy(tensor.dtype), order="C", copy=is_shared))
    return results


def _shape(tensor: Tensor, points: Points) -> tuple[int, ...]:
    with np.errstate(all="ignore"):
        shape = tuple(
            size if type(size) is int else int(Formula([const(size)])(points)[0]) for size in tensor.shape
        )
    if min(shape, default=0) < 0:
        raise DefinitionError(f"{tensor.name!r} cannot have the shape {tensor.shape}: it comes to {shape}.")
    return shape


def _allocate(tensor: Tensor, points: Points) -> Array:
    return np.zeros(_shape(tensor, points), dtypes.to_numpy(tensor.dtype))


def _given(tensor: Tensor, arrays: Mapping[Tensor, Array], points: Points) -> Array:
    if tensor not in arrays:
        raise ArgumentError(f"No array is given for the placeholder {tensor.name!r}.")
    array, shape = np.asarray(arrays[tensor]), _shape(tensor, points)
    if array.shape != shape or dtypes.named(array.dtype) != tensor.dtype:
        raise InvalidValueError(
            f"{tensor.name!r} must be {tensor.dtype} of shape {shape}, "
            f"not {array.dtype} of shape {array.shape}."
        )
    return array


def _read_only(array: Array) -> Array:
    view: Array = np.require(array, dtypes.to_numpy(dtypes.named(array.dtype)), ["C", "A"]).view()
    view.flags.writeable = False
    return view


def _run_in_order(op: OrderedOp, points: Points) -> None:
    """The writes one after another, where the steps of a scan go together."""
    inner = {tensor for write in op.writes for tensor in write.destinations}.difference(op.outputs)
    arrays = {**points.arrays, **{tensor: _allocate(tensor, points) for tensor in inner}}
    for _, group in itertools.groupby(op.writes, key=lambda write: id(write.time)):
        writes = list(group)
        places = [attrs.evolve(points, stage=write.name, arrays=arrays) for write in writes]
        steps = list(zip(map(prepare, writes, places), places, strict=True))
        if (time := writes[0].time) is None:
            for run, outside in steps:
                run(outside)
            continue
        if len(writes) == 1 and run_as_total(writes[0], places[0]):
            continue
        start, extent = map(int, Formula([time.start, time.extent])(points))
        for now in range(start, start + extent):
            for run, outside in steps:
                run(outside.binding({time: np.asarray(now, np.int64)}))
