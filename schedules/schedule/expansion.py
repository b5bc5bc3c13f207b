"""Writes inlined stages out where they are read."""

from collections.abc import Mapping, Sequence

from schedules.ir.expr import Expr, Read, rebuilt, substitute
from schedules.schedule.stage import Stage
from schedules.te.tensor import Tensor

Definition = tuple[Sequence[Expr], Expr]
"""The indices of an inlined tensor, and its element there."""


def written_out(roots: Sequence[Expr], definitions: Mapping[Tensor, Definition]) -> list[Expr]:
    """`roots` with no read left of a tensor that has a definition.

    It works from the readers down. Writing out each stage in turn would copy all the stages before it.
    """
    done: dict[Expr, Expr] = {}
    elements: dict[Expr, Expr] = {}
    pending = list(roots)
    while pending:
        node = pending[-1]
        if node in done or not node.reads:
            pending.pop()
        elif node in elements:
            done[node] = done.get(elements[node], elements[node])
        elif waiting := [operand for operand in node.operands if operand.reads and operand not in done]:
            pending += waiting
        else:
            value = rebuilt(node, done)
            if isinstance(value, Read) and value.tensor in definitions:
                indices, body = definitions[value.tensor]
                elements[node] = substitute(body, dict(zip(indices, value.operands, strict=True)))
                pending.append(elements[node])
            else:
                done[node] = value
    return [done.get(root, root) for root in roots]


def inlined_definitions(stages: Sequence[Stage]) -> dict[Tensor, Definition]:
    """What stands for the elements of the stages that are inlined at present."""
    return {
        tensor: (stage.op.indices, element)
        for stage in stages
        if stage.is_inlined
        for tensor, element in zip(stage.destinations, stage.op.body, strict=True)
    }
