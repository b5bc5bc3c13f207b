"""Writes inlined stages out where they are read."""

from collections.abc import Callable, Sequence

from schedules.ir.expr import Expr, Read, rebuilt, substitute
from schedules.schedule.stage import Stage
from schedules.te.tensor import Tensor

Definition = tuple[Sequence[Expr], Expr]
"""The indices of an inlined tensor, and its element there."""


def written_out(roots: Sequence[Expr], definition_of: Callable[[Tensor], Definition | None]) -> list[Expr]:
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
            if isinstance(value, Read) and (definition := definition_of(value.tensor)) is not None:
                indices, body = definition
                elements[node] = substitute(body, dict(zip(indices, value.operands, strict=True)))
                pending.append(elements[node])
            else:
                done[node] = value
    return [done.get(root, root) for root in roots]


def stored_readers(stages: Sequence[Stage]) -> dict[Stage, list[Stage]]:
    """For each stage, the later ones that read it and are not inlined, if only through some that are."""
    by_tensor: dict[Tensor, dict[Stage, None]] = {}
    found: dict[Stage, list[Stage]] = {}
    for stage in reversed(stages):
        readers = {reader: None for tensor in stage.destinations for reader in by_tensor.get(tensor, ())}
        found[stage] = list(readers)
        for tensor in stage.op.input_tensors:
            by_tensor.setdefault(tensor, {}).update(readers if stage.is_inlined else {stage: None})
    return found


class Inlined:
    """What stands for the elements of the stages that are inlined at present."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._writers = {
            tensor: stage for stage in stages if stage.is_inlined for tensor in stage.destinations
        }

    def definition_of(self, tensor: Tensor) -> Definition | None:
        if (stage := self._writers.get(tensor)) is None:
            return None
        return stage.op.indices, stage.op.body[stage.destinations.index(tensor)]
