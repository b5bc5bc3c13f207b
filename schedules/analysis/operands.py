"""Gives a reduction its small operands, such as a filter's weights, in the layout that its vectors want."""

from schedules.analysis.access import access_pattern, step, trip_count
from schedules.analysis.axes import new_axis
from schedules.ir.expr import Axis, Expr, Read, rewrite
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, Tensor

_LEAST_REUSE = 8


def shared_reads(schedule: Schedule, stage: Stage, axis: Axis) -> list[Read]:
    """The reads that move with the terms of its reduction, and are the same all along `axis`."""
    reads = (read for read, _ in access_pattern(schedule, stage).reads)
    terms = stage.op.reduce_axis
    return [read for read in reads if axis not in read.variables and not read.variables.isdisjoint(terms)]


def pack_along(schedule: Schedule, stage: Stage, axis: Axis) -> None:
    """Has `stage` read transposed copies of the operands that it reuses, and that jump along `axis`.

    Call it before any directive. The copy of a module's constant is made once.
    """
    copies: dict[Tensor, tuple[Tensor, list[int]]] = {}
    for read, position in access_pattern(schedule, stage).reads:
        places = [place for place, index in enumerate(read.operands) if axis in index.variables]
        reuse = trip_count([other for other in stage.op.axis if other not in read.variables])
        moved, tensor = step(position, axis), read.tensor
        is_own = (
            tensor in stage.op.input_tensors
            and tensor not in copies
            and not any(i.reads for i in read.operands)
        )
        if is_own and len(places) == 1 and reuse >= _LEAST_REUSE and moved and moved.constant not in (0, 1):
            order = [place for place in range(tensor.ndim) if place not in places] + places
            axes = [new_axis(f"i{place}", size) for place, size in enumerate(tensor.shape)]
            laid_out = tuple(axes[place] for place in order)
            op = ComputeOp(name=f"{tensor.name}.packed", axis=laid_out, body=(Read(tensor, tuple(axes)),))
            copies[tensor] = schedule.insert(op.declared(), before=stage).destinations[0], order

    def redirect(node: Expr) -> Expr:
        if not isinstance(node, Read) or node.tensor not in copies:
            return node
        copy, order = copies[node.tensor]
        return Read(copy, tuple(node.operands[place] for place in order))

    if copies:
        schedule.replace(
            stage, stage.op.with_body(tuple(rewrite(value, redirect) for value in stage.op.body))
        )
