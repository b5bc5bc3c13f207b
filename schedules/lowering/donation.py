"""Finds the copies into or out of a scatter whose source is read no more, so that the two can share their memory."""

from collections.abc import Mapping, Sequence, Set

from schedules.ir.expr import Read
from schedules.ir.polynomial import Polynomial
from schedules.schedule.expansion import Definition, inlined_definitions, written_out
from schedules.schedule.stage import Stage, with_producers
from schedules.te.recurrence import OrderedOp
from schedules.te.tensor import ComputeOp, Tensor, WriteOp, tensors_read


def copied_by(stage: Stage, inlined: Mapping[Tensor, Definition]) -> Tensor | None:
    """The tensor that `stage` copies whole, if the two lie alike, and a scatter or a scan writes either."""
    op = stage.op
    is_plain = isinstance(op, ComputeOp) and not op.reduce_axis and len(op.body) == 1 and op.time is None
    if not is_plain or stage.is_inlined or not isinstance(op.body[0], Read):
        return None
    (read,), (copy,) = written_out(op.body, inlined), stage.destinations
    if not isinstance(read, Read) or not any(isinstance(own.op, OrderedOp) for own in (read.tensor, copy)):
        return None
    if not list(map(id, read.operands)) == list(map(id, op.indices)) == list(map(id, op.axis)):
        return None
    shapes = [list(map(Polynomial.of, tensor.shape)) for tensor in (read.tensor, copy)]
    is_whole = shapes[0] == shapes[1] == [Polynomial.of(axis.extent) for axis in op.axis]
    return read.tensor if is_whole and read.tensor.op.strides is copy.op.strides is None else None


def donations(stages: Sequence[Stage], kept: Set[Tensor]) -> dict[Stage, Tensor]:
    """Each such copy that is the last to read its base, with that base, the latest first. `kept` cannot be given up."""
    if not any(isinstance(stage.op, WriteOp) for stage in stages):
        return {}
    inlined, later, found = inlined_definitions(stages), set[Tensor](), {}
    for stage in reversed(stages):
        if stage.is_inlined or stage.attachment is not None:
            continue
        base = None if stage.producers else copied_by(stage, inlined)
        if base is not None and base not in later and base not in kept:
            found[stage] = base
        for op in (member.op for member in with_producers(stage)):
            is_written = isinstance(op, ComputeOp)
            later.update(
                tensors_read(written_out(op.expressions, inlined)) if is_written else op.input_tensors
            )
    return found
