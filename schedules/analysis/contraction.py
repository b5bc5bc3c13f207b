"""Recognises a contraction, and the stage that is to store its tiles.

A contraction is a reduction with two groups of output axes such that no read uses both. What is computed from
one group alone is an operand, and is worked out once for each element instead of once for each term.
"""

import itertools
from collections.abc import Sequence

import attrs

from schedules.analysis.access import AccessPattern, access_pattern, expanded, trip_count
from schedules.analysis.constants import constant_tensors, is_constant, widens_bytes
from schedules.analysis.factors import Factor, factors_of, product_of
from schedules.analysis.masks import in_bounds
from schedules.analysis.reduction import has_fixed_ranges, is_unscheduled, long_axes, readers_of, stored_reads
from schedules.ir.expr import ONE, TRUE, ZERO, Axis, Call, Expr, Read, Reduce, reads_in, substitute, walk
from schedules.ir.operations import conjunction, select
from schedules.schedule.relations import Split
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp

Sides = tuple[tuple[Axis, ...], tuple[Axis, ...]]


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
    sides: Sides
    """The two groups of axes, such as a matrix product's rows and its columns. Other axes are the batch."""
    sources: tuple[Expr, ...]
    """The reduction's terms, with inlined stages written out."""
    scale: tuple[Factor, ...] = attrs.field(default=(), kw_only=True)
    """Internal: the factors that `without_invariants` has taken out of the terms."""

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

    def add(self, name: str, axes: Sequence[Axis], values: Sequence[Expr]) -> Stage:
        """Internal: a new stage before this one, whose reads are safe because the contraction's are."""
        reduced = values[0].axes if isinstance(values[0], Reduce) else ()
        op = ComputeOp(name=name, axis=tuple(axes), reduce_axis=reduced, body=tuple(values))
        stage = self.schedule.insert(op.declared(), before=self.stage)
        stage.is_derived = True
        return stage

    def is_constant(self, operands: Sequence[Expr]) -> bool:
        """Whether these come from a model's weights alone, so that a stage which packs them runs only once."""
        return is_constant(operands, constant_tensors(self.schedule)) and not widens_bytes(operands)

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
        rows, columns = sorted(sides, key=lambda side: ranks[loops[side[-1]]] if side else (-1, 0))
        return Epilogue(stage, {axis: loops[axis] for axis in order}, rows, columns, pattern)

    def absorb_inputs(self, side: Sequence[Axis], other: Sequence[Axis]) -> "Contraction":
        """Inlines the elementwise stages that only these operands read, since packing reads each element once."""
        mine = set(reads_in(*self.operands(side, other)))
        for stage, uses in readers_of(self.schedule).items():
            read = uses[0][1] if len(uses) == 1 else None
            is_once = read is not None and read in mine and not any(index.operands for index in read.operands)
            is_free = is_once and is_unscheduled(stage) and stage.inlining_obstacle() is None
            if is_free and not gathers_in(*stored_reads(self.schedule, stage)):
                stage.compute_inline()
        return attrs.evolve(self, sources=tuple(expanded(self.schedule, self.sources)))

    def without_invariants(self, *, numbers_too: bool = False) -> "Contraction":
        """Takes the factors that are the same for all terms out of a product's operands, for `Gemm` to apply last.

        If those are mere numbers it leaves them, unless `numbers_too`.
        """
        reduction, (term, *_) = self.reduction, self.sources
        is_plain = reduction.combiner.is_sum and reduction.initial[0] is reduction.combiner.identities[0]
        if (
            not is_plain
            or reduction.where is not TRUE
            or not (isinstance(term, Call) and term.op == "multiply")
        ):
            return self
        scale, operands = [], []
        for factors in map(factors_of, term.operands):
            scale += [factor for factor in factors if factor.value.variables.isdisjoint(reduction.axes)]
            kept = (factor for factor in factors if not factor.value.variables.isdisjoint(reduction.axes))
            operands.append(product_of(kept, term.dtype))
        if not any(numbers_too or factor.value.reads for factor in scale):
            return self
        return attrs.evolve(self, sources=(operands[0] * operands[1],), scale=tuple(scale))

    def scaled(self, total: Expr) -> Expr:
        """Internal: the result, given the total of the `sources`. With no terms, the factors are not used."""
        if not self.scale:
            return total
        has_terms = conjunction(axis.extent > 0 for axis in self.reduction.axes)
        return select(has_terms, product_of([Factor(total), *self.scale], total.dtype), total)


def match_contraction(schedule: Schedule, stage: Stage, *, of_one_row: bool = False) -> Contraction | None:
    """The contraction that `stage` computes; None if it is not one, or has been given a directive.

    The generic schedules first bring other spellings, such as masks and gathers, to the form that this takes.
    With `of_one_row`, a side may be axes of length 1.
    """
    reduction = stage.op.reduction if is_unscheduled(stage) else None
    if reduction is None or not reduction.axes or not has_fixed_ranges(stage):
        return None
    if any(axis.extent is ZERO for axis in (*stage.op.axis, *reduction.axes)):
        return None
    if any(start.reads or not start.variables.isdisjoint(stage.op.axis) for start in reduction.initial):
        return None
    sources, is_normal = expanded(schedule, reduction.sources), stage.mask is not None
    own = _indices_from_data(reduction.sources)
    if not is_normal and (own or reduction.where is not TRUE):
        return None
    if _indices_from_data(sources) - own:  # An inlined stage's checks would be lost.
        return None
    outputs = [axis for axis in stage.op.axis[stage.block_rank :] if of_one_row or axis.extent is not ONE]
    if (sides := sides_of(outputs, reduction.axes, sources)) is None:
        return None
    # An operand is computed for every point, so no condition outside it may be what keeps it in bounds.
    choices = (node for node in walk(*sources) if isinstance(node, Call) and node.op == "select")
    mixed = [node for node in choices if not any(map(node.variables.isdisjoint, sides))]
    if guarded := set(reads_in(*(value for node in mixed for value in node.operands[1:]))):
        sources = in_bounds(sources, [*stage.op.axis, *reduction.axes], guarded)
    return Contraction(schedule, stage, sides, tuple(sources))


def match_vector_product(schedule: Schedule, stage: Stage) -> Contraction | None:
    """`stage` as a contraction whose first side has no axes, if it is a plain reduction along fixed ranges."""
    reduction = stage.op.reduction if is_unscheduled(stage) else None
    if reduction is None or not reduction.axes or not has_fixed_ranges(stage) or not long_axes(stage):
        return None
    sources = expanded(schedule, reduction.sources)
    if gathers_in(*sources) or any(axis.extent is ZERO for axis in (*stage.op.axis, *reduction.axes)):
        return None
    short = dict.fromkeys((axis for axis in stage.op.axis if axis.extent is ONE), ZERO)
    sides = (), tuple(long_axes(stage))
    return Contraction(schedule, stage, sides, tuple(substitute(source, short) for source in sources))


def sides_of(outputs: Sequence[Axis], reduced: Sequence[Axis], sources: Sequence[Expr]) -> Sides | None:
    """The two largest groups of `outputs` such that no read uses both, except one that is the same for all terms."""
    every = reads_in(*sources)
    for reads in (every, [read for read in every if not read.variables.isdisjoint(reduced)]):
        groups: dict[frozenset[Read], list[Axis]] = {}
        for axis in outputs:
            groups.setdefault(frozenset(read for read in reads if axis in read.variables), []).append(axis)
        used = (reads for reads in groups if reads)
        if pairs := [(groups[a], groups[b]) for a, b in itertools.combinations(used, 2) if a.isdisjoint(b)]:
            first, second = max(pairs, key=lambda pair: trip_count([*pair[0], *pair[1]]))
            return tuple(first), tuple(second)
    return None


def gathers_in(*values: Expr) -> list[Read]:
    """The outermost reads that have an index from data."""
    found: dict[Read, None] = {}

    def is_settled(node: Expr) -> bool:
        if isinstance(node, Read) and any(index.reads for index in node.operands):
            found[node] = None
        return not node.reads or isinstance(node, Read)

    list(walk(*values, skip=is_settled))
    return list(found)


def _indices_from_data(values: Sequence[Expr]) -> set[Read]:
    return set(reads_in(*(index for read in gathers_in(*values) for index in read.operands)))


def _consumer(product: Contraction) -> tuple[Stage, dict[Axis, Axis]]:
    """The stage whose loops are to hold the tiles, and its loop for each of the contraction's long axes.

    That is the one elementwise reader, if it takes each element once; else the contraction's own stage.
    """
    stage = product.stage
    axes = long_axes(stage)
    own = stage, {axis: axis for axis in axes}
    uses = readers_of(product.schedule)[stage]
    places = {(reader, read.operands if read is not None else None) for reader, read in uses}
    if stage.is_output or len(places) != 1:
        return own
    ((consumer, indices),) = places
    if indices is None or not is_unscheduled(consumer) or consumer.op.reduction is not None:
        return own
    left = {index: axis for axis, index in zip(stage.op.axis, indices, strict=True) if axis.extent is not ONE}
    loops: dict[Axis, Axis] = {}
    splits = []
    for loop in long_axes(consumer):
        inner = next((axis for index, axis in left.items() if index is loop % axis.extent), None)
        whole = loop if loop in left else loop % loop.extent
        if whole in left and left[whole].extent is loop.extent:
            loops[left.pop(whole)] = loop
        elif inner is not None and loop // inner.extent in left:  # As the groups of a convolution are merged.
            splits.append((loop, left.pop(loop // inner.extent), left.pop(loop % inner.extent)))
        else:
            return own
    if left or len(loops) + 2 * len(splits) < len(axes):
        return own
    for loop, outer, inner in splits:
        loops[outer], loops[inner] = consumer.split(loop, inner.extent)
    return consumer, loops
