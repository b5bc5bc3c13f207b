"""Rewrites a reduction over a window, such as a depthwise convolution or a pool, to suit the axis of its vectors."""

from schedules.analysis.access import access_pattern, step, trip_count
from schedules.analysis.axes import new_axis
from schedules.analysis.reduction import needs_order, stored_reads
from schedules.ir.dtypes import HALVES
from schedules.ir.expr import TRUE, Axis, Expr, Read, axes_in, reads_in, rewrite, substitute, variables_in
from schedules.ir.operations import cast, constant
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


def sliding_taps(schedule: Schedule, stage: Stage, axis: Axis) -> list[Axis]:
    """The reduced axes that share an index with `axis`, as the taps of a window do."""
    indices = [index for read in stored_reads(schedule, stage) for index in read.operands]
    return [tap for tap in stage.op.reduce_axis if any({tap, axis} <= index.variables for index in indices)]


def is_separable(stage: Stage, axis: Axis) -> bool:
    """Whether it is a plain window, such as a pool, with taps both along `axis` and across it."""
    op, reduction = stage.op, stage.op.reduction
    reads = reads_in(*reduction.sources)
    if len(op.body) > 1 or len(reads) != 1 or reduction.where is not TRUE or needs_order(stage):
        return False
    (read,), (source,) = reads, reduction.sources
    indices = [index for index in read.operands if axis in index.variables]
    is_plain = not axes_in(substitute(source, {read: constant(0, read.dtype)})) and source.dtype not in HALVES
    if len(indices) != 1 or not is_plain:
        return False
    (index,) = indices
    taps = [tap for tap in op.reduce_axis if tap in index.variables]
    others = [tap for tap in op.reduce_axis if tap not in index.variables]
    elsewhere = variables_in(*(other for other in read.operands if other is not index))
    is_apart = index.variables.isdisjoint(elsewhere) and set(axes_in(index)) == {axis, *taps}
    return is_apart and not index.reads and min(trip_count(taps), trip_count(others)) >= 2


def separate_window(schedule: Schedule, stage: Stage, axis: Axis) -> Stage | None:
    """Has a new stage reduce whole rows of the input along a window's other axes, which leaves `stage` the taps of
    `axis`. Gives that stage, if `stage` `is_separable`. Call it before any directive."""
    if not is_separable(stage, axis):
        return None
    op, reduction = stage.op, stage.op.reduction
    (read,), (source,) = reads_in(*reduction.sources), reduction.sources
    sized = zip(read.operands, read.tensor.shape, strict=True)
    index, length = next((index, length) for index, length in sized if axis in index.variables)
    taps = [tap for tap in op.reduce_axis if tap in index.variables]
    others = [tap for tap in op.reduce_axis if tap not in index.variables]
    fresh = {own: new_axis(own.name, own.extent) for own in op.axis}
    fresh[axis] = new_axis(axis.name, length)
    place = [fresh[axis] if own is index else substitute(own, fresh) for own in read.operands]
    term, (identity,) = (
        substitute(source, {read: Read(read.tensor, tuple(place))}),
        reduction.combiner.identities,
    )
    body = reduction.combiner.over(tuple(others), (term, cast(identity, term.dtype), TRUE))
    rows = ComputeOp(name=f"{op.name}.rows", axis=tuple(fresh.values()), reduce_axis=tuple(others), body=body)
    made = schedule.insert(rows.declared(), before=stage)
    joined = Read(made.destinations[0], tuple(index if own is axis else own for own in op.axis))
    schedule.replace(
        stage, op.with_body(reduction.combiner.over(tuple(taps), (joined, *reduction.initial, TRUE)))
    )
    return made
