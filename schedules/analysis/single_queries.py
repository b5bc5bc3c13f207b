"""Writes out what one row goes through between two contractions, for a kernel that takes each row by itself."""

from collections.abc import Mapping, Sequence

import attrs

from schedules.analysis.access import expanded
from schedules.analysis.axes import new_axis, point_at, strides_along
from schedules.analysis.contraction import Contraction, Epilogue, gathers_in
from schedules.analysis.factors import factors_of, product_of
from schedules.analysis.gemm import Gemm
from schedules.analysis.online_softmax import RowReduction
from schedules.analysis.reduction import is_unscheduled, needs_order
from schedules.analysis.strips import dependents_of
from schedules.ir.expr import ONE, TRUE, ZERO, Axis, Const, Expr, Read, Var, reads_in, substitute
from schedules.ir.promotion import convert
from schedules.schedule.expansion import written_out
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp


@attrs.frozen(eq=False)
class SingleQuery:
    """Expressions of these axes, of the stand-ins here, and of tensors that do not depend on the scores."""

    rows: Sequence[Axis]
    """The axes that pick a row: the batch's, and last the rows' own."""
    feature: Axis
    """That over which a score is summed."""
    key: Axis
    """That of the scores."""
    column: Axis
    """That of the results."""
    score_factors: tuple[Expr, Expr]
    """The row's and the key's, which lies along `feature`."""
    score: Var
    """What stands for the sum of their products."""
    statistics: Sequence[RowReduction]
    """The reductions over the keys, each after those that it reads."""
    result_factors: tuple[Expr, Expr]
    """The key's weight, and its value, which lies along `column`."""
    mixed: Var
    """What stands for the sum of their products."""
    results: Sequence[Expr]
    """The elements of the epilogue."""
    point: Mapping[Expr, Expr]
    """The value of each of the epilogue's axes."""


def match_single_query(
    first: Contraction, last: Contraction, epilogue: Epilogue, row: Axis
) -> SingleQuery | None:
    """For two contractions that `match_strips` has found, whose stages have no loops arranged yet."""
    schedule, gemm = first.schedule, Gemm(last, epilogue, [row], _columns(last, row))
    inside = [first.stage, *dependents_of(schedule, first.stage)]
    inside = inside[: inside.index(epilogue.stage) + 1]
    earlier = schedule.stages[: schedule.stages.index(epilogue.stage)]
    # A hook may yet attach such a reduction to its reader, where no other kernel can find it.
    if any(is_unscheduled(stage) and stage.op.reduction is not None for stage in set(earlier) - set(inside)):
        return None
    if schedule.constants:  # A scan's step is repeated inside one kernel.
        return None
    if len(gemm.columns) > 1 or gemm.n.variables or not all(map(_is_plain_sum, (first.stage, last.stage))):
        return None
    if any(type(stage.op) is not ComputeOp or gathers_in(*stage.op.expressions) for stage in inside):
        return None
    rows = [new_axis(axis.name, axis.extent) for axis in (*gemm.batch, row)]
    feature, key = (new_axis("term", stage.op.reduce_axis[0].extent) for stage in (first.stage, last.stage))
    column = new_axis("column", gemm.n)
    point = gemm.epilogue_point([*rows, column])
    elementwise = {
        tensor: (stage.op.axis, value)
        for stage in inside
        if stage.op.reduction is None
        for tensor, value in zip(stage.destinations, stage.op.body, strict=True)
    }
    reductions = {x: stage for stage in inside if stage.op.reduction is not None for x in stage.destinations}
    places: dict[Stage, tuple[Expr, ...]] = {}
    names = {tensor: Var(tensor.name, tensor.dtype) for tensor in reductions}
    is_one_row = True

    def at(values: Sequence[Expr], indices: Mapping[Expr, Expr]) -> list[Expr]:
        nonlocal is_one_row
        found = expanded(schedule, written_out([substitute(value, indices) for value in values], elementwise))
        reads = [read for read in reads_in(*found) if read.tensor in reductions]
        for read in reads:
            own = _long_indices(read)
            is_one_row &= list(map(id, places.setdefault(reductions[read.tensor], own))) == list(map(id, own))
        return [substitute(value, {read: names[read.tensor] for read in reads}) for value in found]

    def terms_of(stage: Stage, along: Axis) -> list[Expr]:
        reduction = stage.op.reduction
        indices = dict(zip(stage.op.axis, places[stage], strict=True)) | point_at(reduction.axes, along)
        return at([*reduction.sources, reduction.where], indices)

    if epilogue.stage is last.stage:
        results = at([Read(last.stage.destinations[0], last.stage.op.axis)], point)
    else:
        results = at(epilogue.stage.op.body, point)
    weighted, statistics = terms_of(last.stage, key)[0], list[RowReduction]()
    for stage in reversed(inside[1:]):
        if stage not in places or stage is last.stage:
            continue
        reduction = stage.op.reduction
        is_along_keys = [axis.extent is key.extent for axis in reduction.axes if axis.extent is not ONE] == [
            True
        ]
        is_shared = all(index.variables.isdisjoint([key, column]) for index in places[stage])
        if not (is_along_keys and is_shared and all(isinstance(x, Const) for x in reduction.initial)):
            return None
        if needs_order(stage):
            return None
        *terms, where = terms_of(stage, key)
        own = tuple(names[tensor] for tensor in stage.destinations)
        statistics.insert(0, RowReduction(own, reduction.combiner, tuple(terms), where, reduction.initial))
    score, mixed = (names[stage.destinations[0]] for stage in (first.stage, last.stage))
    if first.stage not in places or not is_one_row or feature.extent.variables:
        return None
    scoring, mixing = _parted(terms_of(first.stage, feature)[0], key), _parted(weighted, column)
    are_rows = all(
        factor.reads and not first.is_constant([factor]) and set(strides_along(factor, [along])) <= {0, 1}
        for factor, along in ((scoring[1], feature), (mixing[1], column))
    )
    is_late = any(score in value.variables for value in results) or column in scoring[1].variables
    if not are_rows or is_late or not mixing[1].variables.isdisjoint(names.values()):
        return None
    return SingleQuery(rows, feature, key, column, scoring, score, statistics, mixing, mixed, results, point)


def _columns(last: Contraction, row: Axis) -> Sequence[Axis]:
    return next(side for side in last.sides if row not in set(side))


def _long_indices(read: Read) -> tuple[Expr, ...]:
    """With 0 for each axis of length 1, however that is spelled."""
    pairs = zip(read.tensor.shape, read.operands, strict=True)
    return tuple(ZERO if convert(size) is ONE else index for size, index in pairs)


def _is_plain_sum(stage: Stage) -> bool:
    reduction = stage.op.reduction
    return (
        reduction.combiner.is_sum
        and [value.dtype for value in (*reduction.sources, *stage.op.body)] == ["float32"] * 2
        and reduction.initial[0] is reduction.combiner.identities[0]
        and reduction.where is TRUE
        and len(reduction.axes) == 1
    )


def _parted(term: Expr, axis: Axis) -> tuple[Expr, Expr]:
    """The factors that do not change along `axis`, and the others."""
    factors = factors_of(term)
    fixed, moving = (
        product_of((factor for factor in factors if (axis in factor.value.variables) == moves), term.dtype)
        for moves in (False, True)
    )
    return fixed, moving
