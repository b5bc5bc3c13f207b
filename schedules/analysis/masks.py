"""Conditions under which terms count: solved for the range of an axis, or tabulated in small stages."""

import math
from collections.abc import Sequence, Set

import attrs

from schedules import te
from schedules.analysis.axes import ceil_div, name_of, new_axis, point_at, total_extent
from schedules.ir import dtypes
from schedules.ir.expr import ONE, TRUE, Axis, Const, Expr, Read, Reduce, axes_in, rewrite, substitute
from schedules.ir.operations import cast, conjunction, conjuncts, constant, select
from schedules.ir.promotion import apply, as_index
from schedules.ir.ranges import Ranges, slack
from schedules.ir.simplifier import Simplifier
from schedules.lowering.bounds import within_axes
from schedules.lowering.elements import inside
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp

_hull = te.comm_reducer(
    lambda a, b: (te.minimum(a[0], b[0]), te.maximum(a[1], b[1])),
    lambda start, stop: (te.max_value(start), te.min_value(stop)),
    "hull",
)


def solved(condition: Expr, axis: Axis) -> tuple[Expr, Expr, Expr]:
    """`start`, `stop` and `rest`, such that `condition` is ``start <= axis < stop`` and `rest`."""
    start, stop, rest = axis.start, axis.start + axis.extent, []
    for part in conjuncts(condition):
        room = slack(part)
        line = None if room is None else room.linear_in(axis)
        if line is None or not (step := line[0].constant):
            rest.append(part)
        elif step > 0:
            start = apply("maximum", start, (-line[1] + (step - 1)).expr() // step)
        else:
            stop = apply("minimum", stop, (line[1] - step).expr() // -step)
    return start, stop, conjunction(rest)


def in_bounds(values: Sequence[Expr], axes: Sequence[Axis], among: Set[Expr] | None = None) -> list[Expr]:
    """`values`, made safe at every point of `axes`: a read that may leave its tensor gives 0 there."""
    simplify = Simplifier(within_axes(Ranges(), axes))

    def guarded(node: Expr) -> Expr:
        if not isinstance(node, Read) or not (among is None or node in among):
            return node
        return select(simplify(inside(node)), node, constant(0, node.dtype))

    done: dict[Expr, Expr] = {}
    return [rewrite(value, guarded, done) for value in values]


@attrs.frozen(eq=False)
class Tables:
    """Adds stages before `stage`, each over the axes that its values use, and gives reads in place of the values."""

    schedule: Schedule
    stage: Stage

    def add(
        self,
        name: str,
        values: Sequence[Expr],
        *,
        order: Sequence[Axis] = (),
        tag: str = "",
        is_checked: bool = False,
    ) -> list[Expr]:
        """The new axes lie in `order`, by default that of the stage's own. Reads must be safe unless `is_checked`."""
        places = {axis: at for at, axis in enumerate(order or self.stage.op.axis)}
        used = sorted(axes_in(*values), key=lambda axis: places.get(axis, len(places)))
        fresh = [new_axis(axis.name, axis.extent) for axis in used]
        moved = {old: old.start + new for old, new in zip(used, fresh, strict=True)}
        body = tuple(substitute(value, moved) for value in values)
        reduced = body[0].axes if isinstance(body[0], Reduce) else ()
        op = ComputeOp(name=name, tag=tag, axis=tuple(fresh), reduce_axis=reduced, body=body).declared()
        self.schedule.insert(op, before=self.stage).is_derived = not is_checked
        return [Read(tensor, tuple(axis - axis.start for axis in used)) for tensor in op.outputs]

    def exists(self, condition: Expr, over: Sequence[Axis]) -> Expr:
        """Whether `condition` holds at some point of the axes `over`."""
        left: list[Axis] = []
        for axis in reversed(over):
            start, stop, rest = solved(condition, axis)
            if axis in rest.variables:
                left.insert(0, axis)
            else:
                condition = rest & (start < stop)
        condition = Simplifier(within_axes(Ranges(), axes_in(condition)))(condition)
        if not left and not condition.reads:
            return condition
        (safe,) = in_bounds([condition], axes_in(condition))
        (found,) = self.add(f"{self.stage.op.name}.any", [_greatest(cast(safe, "uint8"), left)])
        return found > 0

    def is_bounded(self, value: Expr, limit: float = math.inf) -> Expr:
        """Whether `value` is below `limit` in magnitude, and no NaN, at every point of its axes."""
        if not dtypes.is_float(value.dtype):
            return TRUE
        size = abs(cast(value, dtypes.widened(value.dtype)))
        if not size.reads:
            return ~self.exists(~(size < limit), axes_in(size))
        (largest,) = self.add(f"{name_of(value)}.largest", [_greatest(size, axes_in(value))])
        return largest < limit

    def span(
        self, condition: Expr, axis: Axis, side: Sequence[Axis], size: int, block: Axis
    ) -> tuple[Expr, Expr]:
        """The least range of `axis` outside which `condition` fails, for all `size` points in a `block` of `side`."""
        within = new_axis("line", size, reduces=True)
        position = apply("minimum", block * size + within, total_extent(side) - 1)
        along = Axis(axis.name, axis.start, axis.extent, "reduce")
        (condition,) = in_bounds([condition], axes_in(condition))
        condition = substitute(condition, {**point_at(side, position), axis: along})
        start, stop, rest = solved(condition, along)
        reduced = [within]
        if along in rest.variables:
            start, stop, rest, reduced = along, along + 1, condition, [within, along]
        end = Simplifier()(axis.start + axis.extent)
        dtype = narrowest_index(end)
        is_live = rest & Simplifier()(start < stop)
        empty = cast(end, dtype), cast(axis.start, dtype)
        ends = [
            select(is_live, cast(own, dtype), other) for own, other in zip((start, stop), empty, strict=True)
        ]
        first, last = self.add(f"{self.stage.op.name}.span", _hull(ends, reduced))
        if dtype == "int32":  # Clamping changes nothing, and proves that a GPU's indices fit in 32 bits.
            first, last = (
                apply("minimum", apply("maximum", own, empty[1]), empty[0]) for own in (first, last)
            )
        return as_index(first, "A span"), as_index(last, "A span")


def narrowest_index(*sizes: Expr) -> str:
    """A type in which to store indices up to these sizes."""
    return "int32" if all(isinstance(size, Const) and size.value < 2**31 for size in sizes) else "int64"


def _greatest(value: Expr, axes: Sequence[Axis]) -> Expr:
    """Over axes of either kind."""
    reduced = {axis: Axis(axis.name, axis.start, axis.extent, "reduce") for axis in axes}
    return te.max(substitute(value, reduced), list(reduced.values()))


def blocks_of(side: Sequence[Axis], size: int) -> Axis:
    """An axis that counts blocks of `size` points of `side`."""
    return new_axis("block", ceil_div(total_extent(side), size) if side else ONE)
