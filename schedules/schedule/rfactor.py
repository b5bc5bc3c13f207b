"""Parts one reduction into two, so that the first has a spatial axis more."""

from schedules.errors import ScheduleError
from schedules.ir.expr import FALSE, TRUE, ZERO, Axis, Read, substituter, varies
from schedules.ir.operations import cast, conjunction, select
from schedules.schedule.relations import offsets
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, Operation


def factor_reduction(stage: Stage, axis: Axis, factor_axis: int) -> tuple[Operation, Operation]:
    """The operation that gives partial results along `axis`, and the one that joins them."""
    op = stage.op
    reduction = op.reduction if type(op) is ComputeOp else None
    leaves = [leaf for leaf in stage.leaf_iter_vars if leaf.kind == "reduce"]
    if reduction is None or not any(leaf is axis for leaf in leaves):
        legal = ", ".join(leaf.name for leaf in leaves) if reduction is not None else "none"
        raise ScheduleError(f"rfactor takes a reduction loop of {op.name!r} ({legal}), not {axis!r}.")
    if varies(axis.extent):
        raise ScheduleError(f"rfactor needs a fixed length, not `{axis.extent}`. Split {axis.name!r} first.")
    if factor_axis not in range(-len(op.axis) - 1, len(op.axis) + 1):
        raise ScheduleError(f"factor_axis must be between {-len(op.axis) - 1} and {len(op.axis)}.")
    place = int(factor_axis) % (len(op.axis) + 1)
    if any(set(reduction.axes) & (root.start + root.extent).variables for root in reduction.axes):
        raise ScheduleError(
            f"rfactor cannot part {op.name!r}: one of its ranges depends on another. Use where=."
        )

    factored = Axis(axis.name, ZERO, axis.extent, "spatial")
    fresh = {
        leaf: factored if leaf is axis else Axis(leaf.name, ZERO, leaf.extent, "reduce") for leaf in leaves
    }
    found, guards = offsets(stage.relations, fresh)
    moved = substituter({root: root.start + found[root] for root in reduction.axes})
    combiner, where = reduction.combiner, moved(reduction.where)
    # Partial results stay as wide as the accumulator.
    sources = [cast(moved(x), a.dtype) for x, a in zip(reduction.sources, combiner.left, strict=True)]
    if where.reads:  # Both sides of an `and` are evaluated, and this one must not be in a split's overrun.
        where = select(conjunction(guards), where, FALSE)
    remaining = tuple(loop for loop in fresh.values() if loop is not factored)
    body = combiner.over(remaining, (*sources, *combiner.identities, conjunction([*guards, where])))
    axes = (*op.axis[:place], factored, *op.axis[place:])
    partial = ComputeOp(name=f"{op.name}.rf", axis=axes, reduce_axis=remaining, body=body).declared()

    across = Axis(f"{axis.name}.v", ZERO, axis.extent, "reduce")
    reads = [Read(part, (*op.axis[:place], across, *op.axis[place:])) for part in partial.outputs]
    return partial, op.with_body(combiner.over((across,), (*reads, *reduction.initial, TRUE)))
