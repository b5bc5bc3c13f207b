"""Has reductions that share costly terms share a loop, as the three components of a force between pairs do.

Values for all pairs of points are recomputed and never stored. Then the reductions that have such work in common
become one reduction of a tuple, and so do the few results along a short axis of one reduction.
"""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Sequence

from schedules.analysis.access import expanded, trip_count
from schedules.analysis.contraction import gathers_in, sides_of
from schedules.analysis.factors import Factor, factors_of, product_of
from schedules.analysis.reduction import (
    SHORT,
    has_fixed_ranges,
    is_all_pairs,
    is_short,
    is_unscheduled,
    long_axes,
    reduces_all_pairs,
)
from schedules.ir.cost import cost, estimate, operation_cost
from schedules.ir.expr import (
    TRUE,
    ZERO,
    Axis,
    Combiner,
    Const,
    Expr,
    Read,
    Reduce,
    Var,
    reads_in,
    substitute,
    walk,
)
from schedules.ir.operations import cast, select
from schedules.schedule.expansion import Definition, written_out
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, Tensor

_COSTLY = 12  # Additions, as in a root and a division.
_MOST_RESULTS = 8  # Each needs registers of its own.
_MOST_RECOMPUTED = 200
_GROWTH = 16  # A tensor with so many times the elements of its inputs has one for each pair of them.
_FEWEST_PAIRS = 1 << 12


def share_loops(schedule: Schedule) -> Schedule:
    if any(map(_can_share, schedule.stages)):
        _merge_copies(schedule)
        _inline_pairs(schedule)
        for stage in list(schedule.stages):
            if _can_share(stage) and not _unroll_short_axis(schedule, stage):
                _merge_siblings(schedule, stage)
        for stage in schedule.stages:
            if is_unscheduled(stage) and stage.op.reduce_axis and reduces_all_pairs(schedule, stage):
                _choose_terms(schedule, stage)
    return schedule


def _can_share(stage: Stage) -> bool:
    is_single = is_unscheduled(stage) and bool(stage.op.reduce_axis) and len(stage.op.body) == 1
    return is_single and not stage.is_derived and has_fixed_ranges(stage)


def _merge_copies(schedule: Schedule) -> None:
    """Computes once a reduction that is written several times, as a score is inside a maximum and inside a sum."""
    standard: dict[tuple[object, ...], Var] = {}
    first: dict[tuple[object, ...], tuple[Tensor, list[int]]] = {}
    views: dict[Tensor, Definition] = {}
    for stage in list(schedule.stages):
        if not is_unscheduled(stage):
            continue
        if not views.keys().isdisjoint(stage.op.input_tensors):
            schedule.replace(stage, stage.op.with_body(tuple(written_out(stage.op.body, views))))
        if not _can_share(stage) or stage.is_output:
            continue
        op = stage.op
        if not all(is_unscheduled(other) and has_fixed_ranges(other) for other in _readers(schedule, stage)):
            continue
        # Axes are numbered as the terms meet them, so that neither their names nor their order matters.
        used = (node for node in walk(*op.reduction.operands) if isinstance(node, Axis))
        axes = list(dict.fromkeys([*used, *op.axis, *op.reduce_axis]))
        ranges = list(enumerate(_ranges(axes)))
        point = {
            axis: standard.setdefault(place, Var("axis")) for axis, place in zip(axes, ranges, strict=True)
        }
        key = (*ranges, op.reduction.combiner, *(substitute(value, point) for value in op.reduction.operands))
        numbers = {axis: number for number, axis in enumerate(axes)}
        original, order = first.setdefault(key, (stage.destinations[0], [numbers[axis] for axis in op.axis]))
        if original is not stage.destinations[0]:
            views[stage.destinations[0]] = op.axis, Read(original, tuple(axes[number] for number in order))
            schedule.stages.remove(stage)


def _inline_pairs(schedule: Schedule) -> None:
    """Inlines the stages that are far larger than their inputs, if only reductions come of them."""
    sources: dict[Tensor, int] = {}  # For each tensor of pairs, the size of the largest input behind it.
    pairs = []
    for stage in (stage for stage in schedule.stages if is_unscheduled(stage) and stage.op.input_tensors):
        largest = max(sources.get(tensor) or estimate(tensor.size) for tensor in stage.op.input_tensors)
        is_large = trip_count(stage.op.axis) >= max(_GROWTH * largest, _FEWEST_PAIRS)
        if is_large and (stage.op.reduction is None or is_short(stage)) and not gathers_in(*stage.op.body):
            sources.update(dict.fromkeys(stage.destinations, largest))
            pairs.append(stage)
    chosen: list[Stage] = []
    for stage in reversed(pairs):
        readers = _readers(schedule, stage)
        if not stage.is_output and all(other in chosen or _reduces_pairs(other, stage) for other in readers):
            chosen.append(stage)
    if cost(value for stage in chosen for value in stage.op.body) <= _MOST_RECOMPUTED:
        for stage in chosen:
            if stage.op.reduction is not None:
                schedule.replace(stage, stage.op.with_body(_unrolled(stage.op.body)))
            stage.compute_inline()


def _unrolled(results: Sequence[Reduce]) -> tuple[Expr, ...]:
    reduction = results[0]
    types = [variable.dtype for variable in reduction.combiner.left]
    totals = list(map(cast, reduction.initial, types))
    for point in _points(reduction.axes):
        terms = (substitute(source, point) for source in reduction.sources)
        totals = reduction.combiner.join(totals, map(cast, terms, types))
    return tuple(cast(total, result.dtype) for total, result in zip(totals, results, strict=True))


def _reduces_pairs(reader: Stage, stage: Stage) -> bool:
    """Whether it is a reduction that takes each element a few times at most."""
    if not is_unscheduled(reader) or reader.op.reduction is None or is_short(reader):
        return False
    reads = [read for read in reads_in(*reader.op.body) if read.tensor in stage.destinations]
    points = len(reads) * trip_count([*reader.op.axis, *reader.op.reduce_axis])
    repeats = (trip_count([axis for axis in reader.op.axis if axis not in read.variables]) for read in reads)
    return points <= SHORT**2 * trip_count(stage.op.axis) and max(repeats, default=1) <= SHORT


def _readers(schedule: Schedule, stage: Stage) -> list[Stage]:
    own = set(stage.destinations)
    return [other for other in schedule.stages if not own.isdisjoint(other.op.input_tensors)]


def _unroll_short_axis(schedule: Schedule, stage: Stage) -> bool:
    op, reduction = stage.op, stage.op.reduction
    where, term = expanded(schedule, [reduction.where, *reduction.sources])
    for axis in reversed(long_axes(stage)):
        is_few = isinstance(axis.extent, Const) and 1 < axis.extent.value <= _MOST_RESULTS
        if not is_few or axis in where.variables:
            continue
        others, points = [other for other in op.axis if other is not axis], _points([axis])
        if _shared_cost([substitute(term, point) for point in points[:2]], op.reduce_axis) < _COSTLY:
            continue
        # A contraction does the shared work once too, but stores it.
        is_product = sides_of(long_axes(stage), op.reduce_axis, [term]) is not None
        if not is_product or is_all_pairs(others, op.reduce_axis, [term]):
            parts = [[substitute(value, point) for value in reduction.operands[:2]] for point in points]
            first, *rest = _reduce_together(schedule, stage, others, parts)
            for place, result in enumerate(rest, 1):
                first = select(axis < place, first, result)
            _replace(schedule, stage, first)
            return True
    return False


def _merge_siblings(schedule: Schedule, stage: Stage) -> None:
    """Takes in the later reductions over the same points that read nothing but what comes before `stage`."""
    op, reduction, place = stage.op, stage.op.reduction, schedule.stages.index(stage)
    later = {tensor for other in schedule.stages[place:] for tensor in other.destinations}
    own = [*long_axes(stage), *op.reduce_axis]
    siblings, parts = {stage: list(long_axes(stage))}, [list(reduction.operands[:2])]
    for other in filter(_can_share, schedule.stages[place + 1 :]):
        axes = [*long_axes(other), *other.op.reduce_axis]
        if other.op.reduction.combiner is not reduction.combiner or _ranges(axes) != _ranges(own):
            continue
        point = dict.fromkeys(other.op.axis, ZERO) | dict(zip(axes, own, strict=True))
        operands = [substitute(value, point) for value in other.op.reduction.operands]
        term, *theirs, where = expanded(schedule, operands)
        mine, mask = expanded(schedule, [reduction.sources[0], reduction.where])
        is_free = later.isdisjoint(read.tensor for read in reads_in(term, *theirs)) and not gathers_in(term)
        has_room = is_free and where is mask and len(parts) < _MOST_RESULTS
        if has_room and _shared_cost([mine, term], op.reduce_axis) >= _COSTLY:
            siblings[other] = list(long_axes(other))
            parts.append([term, *theirs])
    if len(parts) > 1:
        results = _reduce_together(schedule, stage, op.axis, parts)
        for (sibling, axes), result in zip(siblings.items(), results, strict=True):
            point = dict.fromkeys(op.axis, ZERO) | dict(zip(own, axes, strict=False))
            _replace(schedule, sibling, substitute(result, point))


def _choose_terms(schedule: Schedule, stage: Stage) -> None:
    """Puts a ``where=`` into the terms. Under a branch, each lane's own point would be loaded again for each."""
    reduction = stage.op.reduction
    if reduction.where is not TRUE:
        pairs = zip(reduction.sources, reduction.combiner.identities, strict=True)
        terms = [select(reduction.where, term, cast(nothing, term.dtype)) for term, nothing in pairs]
        body = reduction.combiner.over(reduction.axes, (*terms, *reduction.initial, TRUE))
        schedule.replace(stage, stage.op.with_body(body))


def _reduce_together(
    schedule: Schedule, stage: Stage, axes: Sequence[Axis], parts: Sequence[Sequence[Expr]]
) -> list[Expr]:
    """Adds one reduction, like the stage's, of each term and initial value in `parts`. Gives its results."""
    reduction = stage.op.reduction
    terms, starts = zip(*parts, strict=True)
    terms = _with_common_factor(terms) if reduction.combiner.is_sum else terms
    body = _side_by_side(reduction.combiner, len(parts)).over(
        reduction.axes, (*terms, *starts, reduction.where)
    )
    op = ComputeOp(name=stage.op.name, axis=tuple(axes), reduce_axis=reduction.axes, body=body).declared()
    schedule.insert(op, before=stage)
    return [Read(tensor, op.axis) for tensor in op.outputs]


def _with_common_factor(terms: Sequence[Expr]) -> tuple[Expr, ...]:
    """Products in which the factors that all have are multiplied together first, and so only once."""
    whole = _shared(terms)
    counts = [Counter(factors_of(term, lambda node: node not in whole)) for term in terms]
    common, dtype = functools.reduce(operator.and_, counts), terms[0].dtype
    shared = Factor(product_of(common.elements(), dtype))
    return tuple(product_of([shared, *(own - common).elements()], dtype) for own in counts)


def _replace(schedule: Schedule, stage: Stage, value: Expr) -> None:
    stage.replaced, stage.is_derived = stage.op, True
    schedule.replace(stage, stage.op.with_body((value,)))


@functools.lru_cache(maxsize=64)
def _side_by_side(single: Combiner, count: int) -> Combiner:
    left, right = (tuple(Var(side, single.left[0].dtype) for _ in range(count)) for side in "ab")
    results = tuple(single.join([a], [b])[0] for a, b in zip(left, right, strict=True))
    return Combiner(single.name, left, right, results, single.identities * count)


def _shared(terms: Sequence[Expr]) -> set[Expr]:
    return functools.reduce(operator.and_, (set(walk(term)) for term in terms))


def _shared_cost(terms: Sequence[Expr], reduced: Sequence[Axis]) -> int:
    """Of the arithmetic that all `terms` have in common, and that differs from one to the next."""
    changing = (node for node in _shared(terms) if node.reads and not node.variables.isdisjoint(reduced))
    return sum(operation_cost(node) for node in changing if not isinstance(node, Read))


def _points(axes: Sequence[Axis]) -> list[dict[Axis, Expr]]:
    values = ([axis.start + step for step in range(int(axis.extent))] for axis in axes)
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*values)]


def _ranges(axes: Sequence[Axis]) -> list[tuple[str, int, int]]:
    return [(axis.kind, id(axis.start), id(axis.extent)) for axis in axes]
