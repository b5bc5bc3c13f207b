"""Finds the terms that a tile of a contraction can skip: those that a mask rules out for the whole tile."""

from collections.abc import Sequence

import attrs

from schedules.analysis.access import expanded, trip_count
from schedules.analysis.contraction import Contraction, Epilogue
from schedules.analysis.factors import factors_of, unmasked
from schedules.analysis.masks import Tables, blocks_of
from schedules.ir import dtypes
from schedules.ir.expr import (
    ONE,
    TRUE,
    Axis,
    Call,
    Expr,
    Read,
    axes_in,
    reads_in,
    substitute,
)
from schedules.ir.operations import conjunction, conjuncts, constant, select
from schedules.ir.promotion import apply
from schedules.lowering.bounds import paths_to
from schedules.te.tensor import ComputeOp

_FEWEST_TERMS = 32  # Shorter loops do not repay looking up their bounds.


@attrs.frozen(eq=False)
class TileSide:
    axes: Sequence[Axis]
    size: int
    """How many of their points a tile has."""
    position: Expr
    """Where the tile's stage is among those points."""


def live_terms(
    product: Contraction, epilogue: Epilogue, rows: TileSide, columns: TileSide
) -> tuple[Axis, Expr, Expr] | None:
    """The reduced axis, and the range of it that a tile needs. None if that is always all of it."""
    long = [axis for axis in product.reduction.axes if axis.extent is not ONE]
    if len(long) != 1 or trip_count(long) < _FEWEST_TERMS:
        return None
    (term,), tables = long, Tables(product.schedule, product.stage)
    start, stop = whole = term.start, term.start + term.extent

    def span(condition: Expr, axis: Axis, side: TileSide) -> list[Expr]:
        block = blocks_of(side.axes, side.size)
        ends = tables.span(condition, axis, side.axes, side.size, block)
        return [substitute(end, {block: side.position // side.size}) for end in ends]

    mask, is_exact = _mask(product, tables, term)
    parts = [part for part in conjuncts(mask) if term in part.variables]
    for side, other in ((rows, columns), (columns, rows)):
        if own := [part for part in parts if part.variables.isdisjoint(other.axes)]:
            first, end = span(conjunction(own), term, side)
            start, stop = apply("maximum", start, first), apply("minimum", stop, end)
            parts = [part for part in parts if part not in set(own)]
    start, stop = select(is_exact, start, whole[0]), select(is_exact, stop, whole[1])

    wanted = _wanted(product, epilogue)
    for side, other in ((rows, columns), (columns, rows)):
        if len(other.axes) == 1 and not any(wanted.variables.isdisjoint(each.axes) for each in (side, other)):
            first, end = span(wanted, other.axes[0], side)
            corner = other.position // other.size * other.size
            stop = select((first < corner + other.size) & (corner < end), stop, whole[0])
            break
    return None if start is whole[0] and stop is whole[1] else (term, start, stop)


def _mask(product: Contraction, tables: Tables, term: Axis) -> tuple[Expr, Expr]:
    """A condition outside which terms change nothing, provided that the second condition holds."""
    if product.stage.mask is not None and product.stage.mask is not TRUE:
        return product.stage.mask, TRUE
    factors = factors_of(product.sources[0], lambda node: node is product.sources[0])
    if product.reduction.combiner.is_sum and len(factors) == 2 and not factors[1].divides:
        for (factor, _), (other, _) in (factors, factors[::-1]):
            parts = conjuncts(unmasked(_definition(product, factor), constant(0, factor.dtype))[0])
            # Zeros that depend on the data, as after a ReLU, seldom lie together.
            shaped = conjunction(part for part in parts if not part.reads and term in part.variables)
            is_operand = any(map(other.variables.isdisjoint, product.sides))
            if is_operand and not shaped.variables.isdisjoint(product.stage.op.axis):
                return shaped, tables.is_bounded(other)
    return TRUE, TRUE


def _definition(product: Contraction, value: Expr) -> Expr:
    """What a read of an elementwise stage stands for, apart from casts."""
    while isinstance(value, Call) and value.op == "cast":
        value = value.operands[0]
    for stage in product.schedule.stages:
        op = stage.op
        if (
            isinstance(value, Read)
            and value.tensor in stage.destinations
            and type(op) is ComputeOp
            and op.reduction is None
        ):
            return substitute(
                op.body[value.tensor.value_index], dict(zip(op.axis, value.operands, strict=True))
            )
    return value


def _wanted(product: Contraction, epilogue: Epilogue) -> Expr:
    """A condition on the contraction's axes, outside which its epilogue has no use for the result."""
    stage = product.stage
    if epilogue.stage is stage:
        return TRUE
    values = expanded(product.schedule, epilogue.stage.op.body)
    paths = paths_to(values)
    uses = [read for read in reads_in(*values) if read.tensor in stage.destinations]
    pairs = zip(uses[0].operands, stage.op.axis, strict=True)
    own = {index: axis for index, axis in pairs if isinstance(index, Axis)}
    first, *others = (path for read in uses for path in paths[read])
    common = [part for part in first if all(part in set(path) for path in others)]
    return conjunction(
        substitute(part, own)
        for part in common
        if own.keys() >= set(axes_in(part))
        and not any(
            dtypes.is_float(read.dtype) or read.tensor in stage.destinations for read in reads_in(part)
        )
    )
