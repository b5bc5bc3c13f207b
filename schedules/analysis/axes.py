"""Arithmetic on groups of axes, for the stages that a hook adds."""

import math
from collections.abc import Mapping, Sequence

from schedules.ir.cost import estimate
from schedules.ir.expr import ONE, ZERO, Axis, Expr, Var, axes_in, reads_in, substitute
from schedules.ir.loops import flattened
from schedules.ir.operations import constant, select
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.ir.symbols import is_known, number
from schedules.lowering.bounds import within_axes
from schedules.lowering.program import buffer_for
from schedules.schedule.relations import unflattened


def total_extent(axes: Sequence[Axis]) -> Expr:
    """The number of points that `axes` span, as an expression."""
    return Simplifier()(math.prod((axis.extent for axis in axes), start=ONE))


def flat_position(axes: Sequence[Axis]) -> Expr:
    """The position of the point `axes` among all their points, in row-major order."""
    return flattened([axis - axis.start for axis in axes], [axis.extent for axis in axes])


def point_at(axes: Sequence[Axis], position: Expr) -> dict[Expr, Expr]:
    """The value of each of `axes` at a row-major `position`. It undoes `flat_position`."""
    indices = unflattened(position, [axis.extent for axis in axes])
    return {axis: axis.start + index for axis, index in zip(axes, indices, strict=True)}


def padded(value: Expr, point: Mapping[Expr, Expr], is_inside: Expr) -> Expr:
    """`value` at `point`, and zero past the edge."""
    return select(is_inside, substitute(value, point), constant(0, value.dtype))


def new_axis(name: str, extent: Expr | int, *, reduces: bool = False) -> Axis:
    """An axis from 0 to `extent`, for a stage that a hook adds."""
    return Axis(name, ZERO, Simplifier()(convert(extent)), "reduce" if reduces else "spatial")


def ceil_div(size: Expr | int, length: Expr | int) -> Expr:
    """The number of blocks of `length` that cover `size`."""
    return Simplifier()((convert(size) + (length - 1)) // length)


def name_of(operand: Expr) -> str:
    return reads_in(operand)[0].tensor.name


def may_exceed(size: Expr, limit: int) -> bool:
    """Whether `size` is above `limit`, or has no value yet. For a size that varies, the answer becomes a guard."""
    return not is_known(size) or bool(number(size) > limit)


def strides_along(operand: Expr, axes: Sequence[Axis]) -> list[int | None]:
    """How far each of the operand's reads moves along these axes when they are fused; None if that varies."""
    fused = Var("fused")
    others = [axis for axis in axes_in(operand) if axis not in set(axes)]
    simplify = Simplifier(within_axes(Ranges(), others).within(fused, 0, total_extent(axes)))
    steps = []
    for read in reads_in(operand):
        position = substitute(buffer_for(read.tensor).flat_index(read.operands), point_at(axes, fused))
        line = Polynomial.of(simplify(position)).linear_in(fused)
        steps.append(None if line is None else estimate(line[0].expr()))
    return steps
