"""Tells whether a definition computes the same on a block as it does on the whole."""

import functools
from collections.abc import Mapping, Sequence

from schedules import te
from schedules.ir.expr import Expr, Read, Var, rewrite
from schedules.te.tensor import Operation, operations_behind


def twin_stages(
    first: Sequence[te.Tensor], second: Sequence[te.Tensor], inputs: Mapping[te.Tensor, te.Tensor]
) -> dict[Operation, Operation] | None:
    """If two definitions differ only in their shapes, the second's stage for each of the first's; else None."""
    ones, others = (operations_behind(output.op for output in outputs) for outputs in (first, second))
    if len(ones) != len(others):
        return None
    twins: dict[te.Tensor, te.Tensor] = dict(inputs)

    def relocated(node: Expr) -> Expr:
        return Read(twins[node.tensor], node.operands) if isinstance(node, Read) else node

    for one, other in zip(ones, others, strict=True):
        if isinstance(one, te.PlaceholderOp):
            if twins[one.output(0)].op is not other:
                return None
            continue
        if type(other) is not te.ComputeOp or not isinstance(one, te.ComputeOp) or _kind(one) != _kind(other):
            return None
        done: dict[Expr, Expr] = dict(
            zip((*one.axis, *one.reduce_axis), (*other.axis, *other.reduce_axis), strict=True)
        )
        if any(rewrite(a, relocated, done) is not b for a, b in zip(_terms(one), _terms(other), strict=True)):
            return None
        twins.update(zip(one.outputs, other.outputs, strict=True))
    if [twins[tensor] for tensor in first] != list(second):
        return None
    return dict(zip(ones, others, strict=True))


def _kind(op: te.ComputeOp) -> tuple[int, ...]:
    return len(op.axis), len(op.reduce_axis), len(op.body), op.reduction is None


def _terms(op: te.ComputeOp) -> list[Expr]:
    if (reduction := op.reduction) is None:
        return list(op.body)
    # Two tracings may each make a combiner of their own, so it is compared by what it does.
    joined = reduction.combiner.join(
        *([_probe(side, at, left.dtype) for at, left in enumerate(reduction.combiner.left)] for side in "ab")
    )
    bounds = [bound for axis in op.reduce_axis for bound in (axis.start, axis.extent)]
    return [*reduction.operands, *bounds, *joined]


@functools.cache
def _probe(side: str, place: int, dtype: str) -> Expr:
    return Var(f"{side}{place}", dtype)
