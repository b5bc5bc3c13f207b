"""Has an attached stage compute only what the trip before did not, into a circular buffer."""

from collections.abc import Mapping

import attrs

from schedules.ir.expr import ZERO, Axis, Const, Expr, Var, substitute
from schedules.ir.loops import Block, For, Statement
from schedules.ir.operations import select
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import apply
from schedules.ir.ranges import Ranges
from schedules.lowering.regions import Region
from schedules.schedule.stage import Stage


@attrs.frozen(eq=False)
class SlidingWindow:
    axis: Axis
    """The producer's axis along which its region moves."""
    held: Expr
    """How many of the region's first elements along it are there already."""
    rotation: tuple[int, Expr, Expr]
    """For the producer's `Allocation`."""

    def new_part(self, fill: Block, variables: Mapping[Axis, Var]) -> Block:
        """`fill`, without the elements that are held."""

        def shortened(statement: Statement) -> Statement:
            if isinstance(statement, For) and statement.variable is variables[self.axis]:
                return attrs.evolve(statement, start=apply("maximum", statement.start, self.held))
            return statement.with_blocks(lambda block: tuple(map(shortened, block)))

        return tuple(map(shortened, fill))


def sliding_window(
    producer: Stage, region: Region, trip: Var, guard: Expr, ranges: Ranges
) -> SlidingWindow | None:
    """None unless `region` moves forward along one axis. Only the trips in which `guard` holds compute it."""
    moving = [place for place, start in enumerate(region.starts) if trip in start.variables]
    if len(moving) != 1 or guard.reads:
        return None
    axis, start, length = producer.op.axis[moving[0]], region.starts[moving[0]], region.extents[moving[0]]
    # The loop must stand outside the accumulators and the attached stages, which cover the whole of it.
    outer = producer.leaf_iter_vars[: moving[0] + 1]
    is_plain = outer and outer[-1] is axis and axis not in producer.marks and not producer.producers
    if not is_plain or any(leaf.kind == "reduce" for leaf in outer) or not isinstance(length, Const):
        return None
    step = Polynomial.of(start) - substitute(start, {trip: trip - 1})
    if length.value < 2 or not ranges.is_nonnegative(step):
        return None
    follows = substitute(guard, {trip: trip - 1})
    held = select(follows, apply("maximum", length - step.expr(), 0), ZERO)
    return SlidingWindow(axis, held, (moving[0], start - substitute(start, {trip: ZERO}), length))
