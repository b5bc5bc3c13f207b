"""Adds a stage that holds a copy of what another reads, or of what it writes."""

from collections.abc import Mapping

import attrs

from schedules.errors import ScheduleError
from schedules.ir.expr import ZERO, Axis, Expr, Read, substitute
from schedules.schedule.relations import Split
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, Tensor, WriteOp, redeclared, redirected


def reading(op: ComputeOp, others: Mapping[Tensor, Tensor]) -> ComputeOp:
    """`op`, with the same axes, reading `others` in place of their keys."""
    changed = redeclared(op, body=redirected(op.body, others), calls=())[0].op
    assert isinstance(changed, ComputeOp)
    return changed


def write_through(stage: Stage, scope: str) -> tuple[ComputeOp, ComputeOp]:
    """The operation that does the stage's work, and the one, with its axes, that copies the result."""
    op = stage.op
    if not isinstance(op, ComputeOp) or isinstance(op, WriteOp):
        raise ScheduleError(f"cache_write takes a te.compute, which {op.name!r} is not.")
    changed = [
        relation.parent if isinstance(relation, Split) else relation.fused for relation in stage.relations
    ]
    if any(axis.kind == "reduce" for axis in (*changed, *stage.marks)):
        raise ScheduleError(
            f"Call cache_write on {op.name!r} before arranging its reduction, which then moves."
        )
    fresh = {axis: Axis(f"{axis.name}.c", ZERO, axis.extent, "spatial") for axis in op.axis}
    if any(not (axis.start + axis.extent).variables.isdisjoint(fresh) for axis in op.reduce_axis):
        fresh = {axis: axis for axis in op.axis}  # The ranges of its reduction refer to these.
    body = tuple(substitute(value, fresh) for value in op.body)
    cache = ComputeOp(
        name=f"{op.name}.{scope}", axis=tuple(fresh.values()), reduce_axis=op.reduce_axis, body=body
    )
    tensors = cache.declare([tensor.shape for tensor in op.outputs], [tensor.dtype for tensor in op.outputs])
    return cache, copying(op, tuple(Read(tensor, op.axis) for tensor in tensors))


def copying(op: ComputeOp, values: tuple[Expr, ...]) -> ComputeOp:
    """An operation with the outputs and the spatial axes of `op`, that gives `values`."""
    copy = attrs.evolve(op, body=values, reduce_axis=(), calls=())
    copy.declare([tensor.shape for tensor in op.outputs], [tensor.dtype for tensor in op.outputs])
    return copy
