"""Recognises a contraction, and the stage that is to store its tiles.

A contraction is a reduction with two groups of output axes such that no read uses both. What is computed from
one group alone is an operand, and is worked out once for each element instead of once for each term.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import attrs

from schedules.analysis.access import AccessPattern, access_pattern, expanded, trip_count
from schedules.analysis.constants import constant_tensors, is_constant
from schedules.analysis.reduction import has_fixed_ranges, is_unscheduled, readers_of, stored_reads
from schedules.ir.cost import estimate
from schedules.ir.expr import ONE, TRUE, ZERO, Axis, Call, Expr, Read, Reduce, Var, substitute, walk
from schedules.ir.operations import constant, select
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.ir.symbols import is_known, number
from schedules.lowering.bounds import within_axes
from schedules.lowering.program import buffer_for
from schedules.schedule.relations import Split, flattened, unflattened
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, plain


@attrs.frozen(eq=False)
class Epilogue:
    """The stage that stores a contraction's tiles: its one elementwise reader, or else the contraction's own."""

    stage: Stage
    """The stage, whose loops a hook arranges."""
    loops: dict[Axis, Axis]
    """Its loop for each axis of the contraction that is longer than 1, in the order of the output's layout."""
    rows: list[Axis]
    """The side of the contraction along which the output moves more slowly, in that order."""
    columns: list[Axis]
    """The other side."""
    pattern: AccessPattern
    """How the stage moves through memory."""


@attrs.frozen(eq=False)
class Contraction:
    """A reduction with two groups of output axes such that no read uses both. `match_contraction` makes it."""

    schedule: Schedule
    """The schedule that it is in."""
    stage: Stage
    """The stage that computes it."""
    sides: tuple[tuple[Axis, ...], tuple[Axis, ...]]
    """The two groups of axes, such as a matrix product's rows and its columns. Other axes are the batch."""
    sources: tuple[Expr, ...]
    """The reduction's terms, with inlined stages written out."""

    @property
    def reduction(self) -> Reduce:
        """The reduction, with its `axes` and its `combiner`."""
        found: Reduce = self.stage.op.reduction
        return found

    def operands(self, side: Sequence[Axis], other: Sequence[Axis]) -> list[Expr]:
        """The largest parts of the sources that read tensors along `side`, and do not depend on `other`."""
        found: dict[Expr, None] = {}

        def is_settled(node: Expr) -> bool:
            if node.reads and node.variables.isdisjoint(other) and not node.variables.isdisjoint(side):
                found[node] = None
            return not node.reads or node.variables.isdisjoint(other)

        list(walk(*self.sources, skip=is_settled))
        return list(found)

    def add(
        self, name: str, axes: Sequence[Axis], values: Sequence[Expr], reduced: Sequence[Axis] = ()
    ) -> Stage:
        """Internal: a new stage before this one, whose reads are safe because the contraction's are."""
        op = ComputeOp(name=name, axis=tuple(axes), reduce_axis=tuple(reduced), body=tuple(values))
        op.declare(
            [tuple(plain(axis.extent) for axis in axes)] * len(values), [value.dtype for value in values]
        )
        stage = self.schedule.insert(op, before=self.stage)
        stage.is_derived = True
        return stage

    def is_constant(self, operands: Sequence[Expr]) -> bool:
        """Whether these come from a model's weights alone, so that a stage which packs them runs only once."""
        return is_constant(operands, constant_tensors(self.schedule))

    def epilogue(self) -> Epilogue:
        """Finds the stage that is to store the tiles. It may split that stage's loops, so call it once."""
        stage, loops = _consumer(self)
        pattern = access_pattern(self.schedule, stage)
        if stage is self.stage:  # Its reads move to the tile.
            pattern = attrs.evolve(pattern, reads=(), tested=frozenset())
        ranks = {axis: (place, 0) for place, axis in enumerate(pattern.in_memory_order(stage.op.axis))}
        for split in stage.relations:
            if isinstance(split, Split):
                place = ranks[split.parent][0]
                ranks[split.outer], ranks[split.inner] = (place, 0), (place, 1)
        order = sorted(loops, key=lambda axis: ranks[loops[axis]])
        sides = ([axis for axis in order if axis in set(side)] for side in self.sides)
        rows, columns = sorted(sides, key=lambda side: ranks[loops[side[-1]]])
        return Epilogue(stage, {axis: loops[axis] for axis in order}, rows, columns, pattern)

    def absorb_inputs(self, side: Sequence[Axis], other: Sequence[Axis]) -> "Contraction":
        """Inlines the elementwise stages that only these operands read, since packing reads each element once."""
        readers = readers_of(self.schedule)
        mine = {node for node in walk(*self.operands(side, other)) if isinstance(node, Read)}
        for stage, uses in readers.items():
            if (
                is_unscheduled(stage)
                and stage.inlining_obstacle() is None
                and len(uses) == 1
                and uses[0][1] in mine
            ):
                is_once = all(not index.operands for index in uses[0][1].operands)
                if is_once and not any(
                    index.reads for read in stored_reads(self.schedule, stage) for index in read.operands
                ):
                    stage.compute_inline()
        return attrs.evolve(self, sources=tuple(expanded(self.schedule, self.reduction.sources)))


def match_contraction(schedule: Schedule, stage: Stage) -> Contraction | None:
    """The contraction that `stage` computes; None if it is not one, or has been given a directive."""
    reduction = stage.op.reduction if is_unscheduled(stage) else None
    if reduction is None or reduction.where is not TRUE or not reduction.axes or not has_fixed_ranges(stage):
        return None
    if any(axis.extent is ZERO for axis in (*stage.op.axis, *reduction.axes)):
        return None
    if any(start.reads or not start.variables.isdisjoint(stage.op.axis) for start in reduction.initial):
        return None
    sources = tuple(expanded(schedule, reduction.sources))
    reads = [node for node in walk(*sources) if isinstance(node, Read)]
    if any(
        index.reads
        for node in walk(*reduction.sources, *sources)
        if isinstance(node, Read)
        for index in node.operands
    ):
        return None
    groups: dict[frozenset[Read], list[Axis]] = {}
    for axis in (axis for axis in stage.op.axis if axis.extent is not ONE):
        groups.setdefault(frozenset(read for read in reads if axis in read.variables), []).append(axis)
    pairs = [
        (groups[a], groups[b]) for a, b in itertools.combinations(groups, 2) if a and b and a.isdisjoint(b)
    ]
    if not pairs:
        return None
    first, second = max(pairs, key=lambda pair: trip_count([*pair[0], *pair[1]]))
    # An operand is computed for every point, so no condition outside it may be what keeps it in bounds.
    for node in (node for node in walk(*sources) if isinstance(node, Call) and node.op == "select"):
        is_mixed = not node.variables.isdisjoint(first) and not node.variables.isdisjoint(second)
        if is_mixed and not all(
            _is_whole(read) for read in walk(*node.operands[1:]) if isinstance(read, Read)
        ):
            return None
    return Contraction(schedule, stage, (tuple(first), tuple(second)), sources)


def _is_whole(read: Read) -> bool:
    sizes = map(convert, read.tensor.shape)
    return all(
        index is ZERO or (isinstance(index, Axis) and index.start is ZERO and index.extent is size)
        for index, size in zip(read.operands, sizes, strict=True)
    )


def _consumer(product: Contraction) -> tuple[Stage, dict[Axis, Axis]]:
    """The stage whose loops are to hold the tiles, and its loop for each of the contraction's long axes.

    That is the one elementwise reader, if it takes each element once; else the contraction's own stage.
    """
    stage = product.stage
    axes = [axis for axis in stage.op.axis if axis.extent is not ONE]
    own = stage, {axis: axis for axis in axes}
    uses = readers_of(product.schedule)[stage]
    if (
        stage.is_output
        or not uses
        or any(consumer is not uses[0][0] or read is None for consumer, read in uses)
    ):
        return own
    consumer, reads = uses[0][0], [read for _, read in uses if read is not None]
    if (
        not is_unscheduled(consumer)
        or consumer.op.reduction is not None
        or len({tuple(map(id, read.operands)) for read in reads}) > 1
    ):
        return own
    wanted = {
        axis: index
        for axis, index in zip(stage.op.axis, reads[0].operands, strict=True)
        if axis.extent is not ONE
    }
    left = {index: axis for axis, index in wanted.items()}
    loops: dict[Axis, Axis] = {}
    splits = []
    for loop in (axis for axis in consumer.op.axis if axis.extent is not ONE):
        inner = next((axis for index, axis in left.items() if index is loop % axis.extent), None)
        if loop in left and left[loop].extent is loop.extent:
            loops[left.pop(loop)] = loop
        elif inner is not None and loop // inner.extent in left:  # As the groups of a convolution are merged.
            splits.append((loop, left.pop(loop // inner.extent), left.pop(loop % inner.extent)))
        else:
            return own
    if left or len(loops) + 2 * len(splits) < len(axes):
        return own
    for loop, outer, inner in splits:
        loops[outer], loops[inner] = consumer.split(loop, inner.extent)
    return consumer, loops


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


def ceil_div(size: Expr, length: int) -> Expr:
    """The number of blocks of `length` that cover `size`."""
    return Simplifier()((size + (length - 1)) // length)


def name_of(operand: Expr) -> str:
    return next(node.tensor.name for node in walk(operand) if isinstance(node, Read))


def may_exceed(size: Expr, limit: int) -> bool:
    """Whether `size` is above `limit`, or has no value yet. For a size that varies, the answer becomes a guard."""
    return not is_known(size) or bool(number(size) > limit)


def strides_along(operand: Expr, axes: Sequence[Axis]) -> list[int | None]:
    """How far each of the operand's reads moves along these axes when they are fused; None if that varies."""
    fused = Var("fused")
    others = [
        variable for variable in operand.variables if isinstance(variable, Axis) and variable not in set(axes)
    ]
    simplify = Simplifier(within_axes(Ranges(), others).within(fused, 0, total_extent(axes)))
    steps = []
    for read in (node for node in walk(operand) if isinstance(node, Read)):
        position = simplify(
            substitute(buffer_for(read.tensor).flat_index(read.operands), point_at(axes, fused))
        )
        line = Polynomial.of(position).linear_in(fused)
        steps.append(None if line is None else estimate(line[0].expr()))
    return steps
