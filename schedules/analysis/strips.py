"""Finds two contractions with only work on rows between them, as in attention.

The first gives *scores*: for each row, one for each *key*. The second reduces over the keys. So a few rows at a
time can go through both, and the scores of all rows are never stored.
"""

from collections.abc import Mapping, Sequence, Set

import attrs

from schedules.analysis.access import trip_count
from schedules.analysis.axes import total_extent
from schedules.analysis.contraction import Contraction, match_contraction
from schedules.analysis.dataflow import StageGraph, Vertex, downstream
from schedules.analysis.reduction import RowAxes, has_fixed_ranges, is_unscheduled, long_axes, row_axes
from schedules.ir import dtypes
from schedules.ir.cost import low_estimate
from schedules.ir.expr import ONE, Axis
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Refusal, Stage

_SHALLOW = 256  # Multiplications for each value between the products. Beside more, storing it costs little.
_MANY_SCORES = 1 << 20

Axes = Sequence[Axis]


@attrs.frozen(eq=False)
class Strips:
    """A row of `last` needs just the same row of the first product, and nothing else reads what lies between."""

    last: Contraction
    """The second contraction."""
    first_rows: Axis
    """The axis of the first contraction that picks a row."""
    last_rows: Axis
    """The same axis of the second."""
    row_axes: Mapping[Stage, Set[Axis]]
    """For each stage that only the strips use, its axes that pick a row or a place in the batch."""
    vertices: Sequence[Vertex]
    """Internal: the stages from the first product to the one in which all that depends on it has met."""

    @property
    def end(self) -> Stage:
        """The stage in which all that depends on the first contraction has met: the second, or one of its epilogue."""
        return self.vertices[-1].pattern.stage

    @property
    def scores(self) -> Stage:
        """The last elementwise stage after the first contraction through which all of its result goes."""
        run, found = [self.vertices[0]], self.vertices[0]
        for vertex, is_all in downstream(found):
            inside = (tensor for tensor, producer in vertex.producers.items() if producer in run)
            if not vertex.pattern.pointwise.issuperset(inside):
                break
            run.append(vertex)
            found = vertex if is_all else found
        return found.pattern.stage


def dependents_of(schedule: Schedule, stage: Stage) -> list[Stage]:
    """The stages that depend on this one, in order."""
    reached, found = set(stage.destinations), []
    for later in schedule.stages:
        if not reached.isdisjoint(later.op.input_tensors):
            reached.update(later.destinations)
            found.append(later)
    return found


def match_strips(first: Contraction) -> Strips | None:
    """The later contraction that can take this one's result a few rows at a time, if there is one."""
    vertices = StageGraph.of(first.schedule).vertices
    found = strips_from(next(vertex for vertex in vertices if vertex.pattern.stage is first.stage))
    if isinstance(found, Refusal):
        first.stage.refuse(found.schedule, found.reason, found.advice)
        return None
    return found


def match_one_row(schedule: Schedule) -> tuple[Contraction, Strips] | None:
    """As `match_strips`, for the first pair of products that have a single row each, as for one query."""
    vertices = StageGraph.of(schedule).vertices
    thin = [
        vertex for vertex in vertices if vertex.pattern.is_reduction and vertex.pattern.contraction is None
    ]
    for pattern in (vertex.pattern for vertex in thin):
        pattern.contraction = match_contraction(schedule, pattern.stage, of_one_row=True)
    for vertex in thin:
        if (first := vertex.pattern.contraction) and isinstance(found := strips_from(vertex), Strips):
            return first, found
    return None


def strips_from(start: Vertex) -> Strips | Refusal | None:
    """A refusal, if the two contractions are there and much memory is at stake."""
    first, vertices, products, has_met = start.pattern.contraction, [start], list[Vertex](), False
    for vertex, is_all in downstream(start) if first else ():
        if vertex.pattern.contraction and products:
            break
        vertices.append(vertex)
        products += [vertex] if vertex.pattern.contraction else []
        if has_met := is_all and bool(products):
            break
    if first is None or not products or (last := products[0].pattern.contraction) is None:
        return None
    if not all(dtypes.is_float(product.reduction.dtype) for product in (first, last)):
        return None
    keys = low_estimate(total_extent(last.reduction.axes))
    depth = low_estimate(total_extent(first.reduction.axes))
    depth += min(low_estimate(total_extent(side)) for side in last.sides)
    is_large = keys >= 2 * depth and trip_count(long_axes(first.stage)) >= _MANY_SCORES
    reduces = any(vertex.pattern.is_reduction and not vertex.pattern.contraction for vertex in vertices)
    is_batched = _is_batched(last)
    # Unless each has operands of its own, they are more likely two layers, whose weights want more rows at once.
    if not reduces and not (is_large and (is_batched or keys >= 8 * depth)):
        return None
    found = _along_rows(first, last, vertices, products[0]) if has_met else None
    if found is not None:
        return found if is_large or _pays(first, found) else None
    return _refusal(first, vertices, has_met=has_met) if is_large and reduces else None


def _is_batched(product: Contraction) -> bool:
    return not {*product.sides[0], *product.sides[1]}.issuperset(long_axes(product.stage))


def _along_rows(
    first: Contraction, last: Contraction, vertices: Sequence[Vertex], product: Vertex
) -> Strips | None:
    for rows, columns in (last.sides, last.sides[::-1]):
        kept = [axis for axis in long_axes(last.stage) if axis not in set(columns)]
        row = max(reversed(rows), key=lambda axis: trip_count([axis]))
        if (own := _traced(vertices, product, kept)) is None:
            continue
        found = own[vertices[0]]
        if row.extent is ONE:  # Broadcasting reads it at 0, so it cannot be traced.
            lone = [side for side in first.sides if total_extent(side) is ONE]
            found = {row: lone[0][-1], **found} if lone and len(found) == len(kept) else {row: row}
        picked = {*found.values(), *(axis for axis in first.stage.op.axis if axis.extent is ONE)}
        if any(found[row] in set(side) <= picked for side in first.sides):
            picking = {vertex.pattern.stage: set(axes.values()) for vertex, axes in own.items()}
            return Strips(last, found[row], row, picking, vertices)
    return None


def _traced(vertices: Sequence[Vertex], product: Vertex, kept: Axes) -> dict[Vertex, RowAxes] | None:
    """Each earlier stage's axis for each of `kept`, if every read on the way takes them as they are."""
    own = {product: {axis: axis for axis in kept}}
    places = [place for place, axis in enumerate(product.pattern.op.axis) if axis in set(kept)]
    for vertex in vertices[vertices.index(product) + 1 :]:  # The second product's epilogue.
        if inside := {tensor for tensor, producer in vertex.producers.items() if producer in own}:
            if not vertex.pattern.pointwise >= inside:
                return None
            own[vertex] = dict(zip(kept, (vertex.pattern.op.axis[place] for place in places), strict=True))
    after = set(own)
    for vertex in reversed(vertices[:-1]):
        stage = vertex.pattern.stage
        if vertex.is_output or not (stage.is_inlined or is_unscheduled(stage)) or not has_fixed_ranges(stage):
            return None
        if vertex not in own:
            uses = [
                (read, own.get(reader)) for reader in vertex.consumers for read in reader.reads_of(vertex)
            ]
            if (axes := row_axes(stage, uses)) is None:
                return None
            own[vertex] = axes
    return {vertex: axes for vertex, axes in own.items() if vertex not in after}


def _pays(first: Contraction, strips: Strips) -> bool:
    """Each strip goes past both of the other operands, which only many small ones repay when scores are few."""
    last = strips.last
    keys, columns = (
        next(side for side in product.sides if row not in set(side))
        for product, row in ((first, strips.first_rows), (last, strips.last_rows))
    )
    for product, side in ((first, keys), (last, columns)):
        operands = product.operands(side, product.sides[side is product.sides[0]])
        if operands and product.is_constant(operands):
            return False
    if _is_batched(last) or any(axis.extent.variables for axis in last.reduction.axes):
        return True
    depth = sum(low_estimate(total_extent(axes)) for axes in (first.reduction.axes, columns))
    return depth <= max(_SHALLOW, low_estimate(strips.last_rows.extent))


def _refusal(first: Contraction, vertices: Sequence[Vertex], *, has_met: bool) -> Refusal:
    stages = [vertex.pattern.stage for vertex in vertices]
    wanted = [vertex.pattern.op.name for vertex in vertices[:-1] if vertex.is_output]
    if wanted or not has_met:
        reason = f"{repr(wanted[0]) if wanted else 'what it gives'} is also needed outside the next product"
        advice = "Return and use only that product's result, so that the scores need not be stored."
    elif varying := [stage.op.name for stage in stages if not has_fixed_ranges(stage)]:
        reason = f"the range of {varying[0]!r} varies"
        advice = "Reduce over a fixed range, and put the bounds in where=."
    else:
        reason = "the stages before the next product mix or reshape its rows"
        advice = "Reduce only along the keys, and reshape before the first product or after the second."
    return Refusal(first.stage.origin_op.name, "streaming", reason, advice)
