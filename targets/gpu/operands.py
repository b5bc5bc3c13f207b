"""Orders a contraction's terms, and stores its operands anew where that lets whole runs of them be fetched.

An image with its channels first is the usual case. One transposition costs less than gathering each element once for
each tap and each tile, and a model's weights are transposed only when it is compiled.
"""

from collections.abc import Sequence

from schedules import te
from schedules.analysis import (
    Contraction,
    Epilogue,
    Gemm,
    expanded,
    is_unscheduled,
    new_axis,
    point_at,
    readers_of,
    total_extent,
    trip_count,
)
from schedules.loops import Const, Expr, substitute
from targets.gpu.panels import unpadded
from targets.gpu.wide_access import WIDEST, itemsize, position_of, reads_of, runs_along

_WORTH_A_PASS = 256  # The uses of each element.
_WORTH_A_LAUNCH = 1 << 24  # Products.


def inline_padding(s: te.Schedule, reader: te.Stage) -> None:
    """A padded image need not be stored: on a GPU, testing each tap costs less than another pass over memory."""
    for stage, uses in readers_of(s).items():
        is_own = {reader for reader, _ in uses} == {reader}
        if is_own and is_unscheduled(stage) and stage.inlining_obstacle() is None and len(stage.op.body) == 1:
            conditions, inner = unpadded(expanded(s, stage.op.body)[0])
            if conditions and isinstance(inner, te.Read) and not reads_of(*inner.operands):
                stage.compute_inline()


def arranged_operands(product: Contraction, epilogue: Epilogue) -> tuple[list[te.Axis], dict[Expr, Expr]]:
    """The reduced axes in their best order, and what to read in place of some operands."""
    sides, given = (epilogue.rows, epilogue.columns), list(product.reduction.axes)
    uses = [
        (operand, read, side)
        for side, other in (sides, sides[::-1])
        for operand in product.operands(side, other)
        for read in reads_of(operand)
        if not read.variables.isdisjoint(side) and not read.variables.isdisjoint(given)
    ]
    is_heavy = trip_count([*product.stage.op.axis, *given]) >= _WORTH_A_LAUNCH

    def may_move(read: te.Read, innermost: te.Axis) -> bool:
        points = trip_count([*product.stage.op.axis, *given]) // max(trip_count(_axes_over(read.tensor)), 1)
        pays = product.is_constant([read]) or (is_heavy and points >= _WORTH_A_PASS)
        length = innermost.extent
        is_whole = isinstance(length, Const) and length.value * itemsize(read.dtype) % WIDEST == 0
        return pays and is_whole and innermost in set(read.operands) and not reads_of(*read.operands)

    def costs(terms: Sequence[te.Axis]) -> list[int]:
        """For each read, 0 if it is fetched in runs, 1 if it can be stored so, and else more."""
        return [
            0 if _is_wide(product, read, side, terms) else 3 - 2 * may_move(read, terms[-1])
            for _, read, side in uses
        ]

    orders = [given, *([*(x for x in given if x is not axis), axis] for axis in given[:-1])]
    terms = min(orders, key=lambda terms: sum(costs(terms))) if len(orders) > 1 else given
    gemm, replaced = Gemm(product, epilogue), dict[Expr, Expr]()
    for (operand, read, _), cost in zip(uses, costs(terms), strict=True):
        if cost == 1:
            replaced[operand] = substitute(
                replaced.get(operand, operand), {read: gemm.transposed(read, terms)}
            )
    return terms, replaced


def _axes_over(tensor: te.Tensor) -> list[te.Axis]:
    return [new_axis("i", size) for size in tensor.shape]


def _is_wide(product: Contraction, read: te.Read, side: Sequence[te.Axis], terms: Sequence[te.Axis]) -> bool:
    line, term = new_axis("line", total_extent(side)), new_axis("term", total_extent(terms))
    position = substitute(position_of(read), point_at(side, line) | point_at(terms, term))
    axes, run = (*product.stage.op.axis, line, term), WIDEST // itemsize(read.dtype)
    return any(runs_along([position], axis, run, axes) for axis in (term, line))
