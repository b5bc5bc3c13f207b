"""Brings the many spellings of a contraction to one form, which `match_contraction` and every target's hook take.

In that form the ranges are fixed, the terms start from nothing, gathered indices have been checked, and a product
has one factor for each side. What was taken out of the reduction is an elementwise epilogue.
"""

import functools
import itertools
from collections.abc import Sequence

from schedules.analysis.access import expanded, is_heavy, trip_count
from schedules.analysis.contraction import Sides, gathers_in, sides_of
from schedules.analysis.factors import Factor, factors_of, product_of, unmasked, zeroed
from schedules.analysis.masks import Tables, in_bounds
from schedules.analysis.reduction import has_fixed_ranges, is_unscheduled, long_axes
from schedules.generic.gathers import with_checked_gathers
from schedules.generic.ranges import fixed_ranges
from schedules.ir import dtypes
from schedules.ir.cost import estimate
from schedules.ir.expr import (
    TRUE,
    ZERO,
    Axis,
    Expr,
    axes_in,
    reads_in,
    substitute,
    variables_in,
    varies,
)
from schedules.ir.operations import cast, conjunction, conjuncts, select
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage

_LEAST_REUSE = 16


def normalize(schedule: Schedule) -> Schedule:
    """Rewrites each reduction that is a contraction in disguise. It leaves all else as it is."""
    seen: set[Stage] = set()
    while pending := [stage for stage in schedule.stages if stage not in seen]:  # A rewrite adds stages.
        seen.update(pending)
        for stage in pending:
            is_free = is_unscheduled(stage) and stage.op.reduce_axis and stage.mask is None
            if is_free and all(axis.extent is not ZERO for axis in (*stage.op.axis, *stage.op.reduce_axis)):
                _Reduction(schedule, stage).normalize()
    return schedule


class _Reduction:
    """A stage's reduction, while it is being rewritten."""

    def __init__(self, schedule: Schedule, stage: Stage) -> None:
        self.schedule, self.stage, self.tables = schedule, stage, Tables(schedule, stage)
        self.written = stage.op.reduction
        self.combiner, self.axes = self.written.combiner, self.written.axes
        self.where, *self.sources = expanded(schedule, [self.written.where, *self.written.sources])
        self.in_range: Expr = TRUE
        """What is left of ranges that depended on an output's index."""
        self.scale: list[Factor] = []
        """The factors that are the same for all terms."""

    def normalize(self) -> None:
        stage, before = self.stage, (self.where, *self.sources)
        inlined = set(gathers_in(*before)) - set(gathers_in(self.written.where, *self.written.sources))
        if inlined:  # Their checks belong to the stages that they came from.
            return
        if not has_fixed_ranges(stage) and not self._fix_ranges():
            return
        if len(self.sources) == 1:
            mask, kept = unmasked(self.sources[0], self.combiner.identities[0])
            if self.where is TRUE or not mask.reads:
                self.where, self.sources = self.where & mask, [kept]
        while self._sum_a_part_first():
            pass
        sides = sides_of(long_axes(stage), self.axes, self.sources)
        sides = sides or sides_of(
            long_axes(stage), self.axes, [*self.sources, self.where]
        )  # A mask as an operand.
        if sides is None:
            if self.axes is not self.written.axes:
                self._check_gathers()
                self.where = self.in_range & in_bounds([self.where], self._every_axis)[0]
                self._replace(TRUE, None)
            else:
                self._tell_of_mixed_reads()
            return
        self._check_gathers()
        self._group(sides)
        is_same = all(a is b for a, b in zip(before, (self.where, *self.sources), strict=True))
        is_plain = is_same and self.where is TRUE and self.axes is self.written.axes
        if not is_plain or any(map(varies, self.written.initial)):
            self._mask_and_replace(sides)

    @property
    def _every_axis(self) -> list[Axis]:
        return [*self.stage.op.axis, *self.axes]

    @property
    def _is_sum(self) -> bool:
        return self.combiner.is_sum and self.sources[0].dtype != "bool"

    def _fix_ranges(self) -> bool:
        if (fixed := fixed_ranges(self.schedule, self.stage, self.sources)) is None:
            return False
        self.axes, self.in_range = fixed.axes, fixed.condition
        self.where, *self.sources = (substitute(value, fixed.point) for value in (self.where, *self.sources))
        return True

    def _sum_a_part_first(self) -> bool:
        """Sums over the axes that only some factors use, where that is a contraction with a modest result."""
        factors = factors_of(self.sources[0]) if self._is_sum and len(self.axes) > 1 else []
        if sum(factor.value.reads for factor in factors) < 3 or gathers_in(self.sources[0]):
            return False
        if self.where is not TRUE or self.in_range is not TRUE:
            return False
        tensors = [*self.stage.destinations, *(read.tensor for read in reads_in(*self.sources))]
        room, options = 2 * max(estimate(tensor.size) for tensor in tensors), []
        for axis in self.axes:
            part = [factor for factor in factors if axis in factor.value.variables]
            rest = [factor for factor in factors if axis not in factor.value.variables]
            values = [factor.value for factor in part]
            shared = variables_in(*(factor.value for factor in rest))
            own = [other for other in self.axes if other not in shared and other in variables_in(*values)]
            kept = [other for other in axes_in(*values) if other not in set(own)]
            if len(own) < len(self.axes) and trip_count(kept) <= room and sides_of(kept, own, values):
                options.append((trip_count([*kept, *own]), part, rest, own))
        if not options:
            return False
        _, part, rest, own = min(options, key=lambda option: option[0])
        dtype = self.sources[0].dtype
        total = self._summed(f"{self.stage.op.name}.part", own, [product_of(part, dtype)], TRUE)[0]
        wide = [Factor(cast(value, total.dtype), divides) for value, divides in rest]
        self.sources = [product_of([Factor(total), *wide], total.dtype)]
        self.axes = tuple(axis for axis in self.axes if axis not in set(own))
        self.where = self.tables.exists(TRUE, own)
        return True

    def _check_gathers(self) -> None:
        check = functools.partial(with_checked_gathers, self.tables, self._every_axis)
        (self.where,) = check([self.where], self.in_range)
        self.sources = check(self.sources, self.in_range & self.where)

    def _group(self, sides: Sides) -> None:
        """Leaves one multiplication between the sides, and takes out the factors that no term changes."""
        if self._is_sum and len(factors := self._factors(sides)) > 2:
            groups: dict[tuple[bool, ...], list[Factor]] = {}
            for factor in factors:
                uses = tuple(not factor.value.variables.isdisjoint(side) for side in sides)
                if factor.value.variables.isdisjoint(self.axes):
                    self.scale.append(factor)
                else:  # The second side is most often the one that is packed, which does this work for free.
                    groups.setdefault(uses if any(uses) else (False, True), []).append(factor)
            dtype = self.sources[0].dtype
            self.sources = [
                product_of((Factor(product_of(group, dtype)) for group in groups.values()), dtype)
            ]

    def _factors(self, sides: Sides) -> list[Factor]:
        return factors_of(self.sources[0], lambda node: not any(map(node.variables.isdisjoint, sides)))

    def _mask_and_replace(self, sides: Sides) -> None:
        if self.where is not TRUE or self.in_range is not TRUE:
            self.where, *self.sources = in_bounds([self.where, *self.sources], self._every_axis)
        parts = conjuncts(self.in_range & self.where)
        mask = conjunction(part for part in parts if not part.variables.isdisjoint(self.axes))
        has_terms = conjunction(part for part in parts if part.variables.isdisjoint(self.axes))
        if self.scale and dtypes.is_float(self.sources[0].dtype):  # No terms make 0, whatever the factor.
            has_terms &= self.tables.exists(mask, self.axes)
        self.where = mask
        if mask is not TRUE and not self._zero_operands(sides):
            # A choice between numbers needs no branch, which data would make hard to predict.
            chosen = conjunction(part for part in conjuncts(mask) if part.reads)
            self.where = conjunction(part for part in conjuncts(mask) if not part.reads)
            pairs = zip(self.sources, self.combiner.identities, strict=True)
            self.sources = [
                select(chosen, cast(x, nothing.dtype), nothing) if chosen.reads else x for x, nothing in pairs
            ]
        self._replace(has_terms, mask)

    def _zero_operands(self, sides: Sides) -> bool:
        """Masks a product by zeroing its factors. Zero times infinity is NaN, so only then does each term test."""
        factors = self._factors(sides) if self._is_sum else []
        if len(factors) != 2 or any(factor.divides for factor in factors):
            return False
        values = [factor.value for factor in factors]
        for a, b in (values, values[::-1]):
            if a.variables.isdisjoint(sides[1]) and b.variables.isdisjoint(sides[0]):
                break
        else:
            return False
        parts = conjuncts(self.where)
        masks = [
            conjunction(part for part in parts if part.variables.isdisjoint(side)) for side in sides[::-1]
        ]
        a, b = zeroed(a, masks[0]), zeroed(b, masks[1])
        is_exact = conjunction(
            self.tables.is_bounded(other)
            for mask, side, other in zip(masks, sides, (b, a), strict=True)
            if not mask.variables.isdisjoint(side)
        )
        mixed = conjunction(part for part in parts if not any(map(part.variables.isdisjoint, sides)))
        self.sources, self.where = [a * b], mixed & (is_exact | (masks[0] & masks[1]))
        return True

    def _summed(self, name: str, axes: Sequence[Axis], sources: Sequence[Expr], where: Expr) -> list[Expr]:
        """Reads of a new stage that reduces, whose results stay as wide as its accumulators."""
        identities = self.combiner.identities
        wide = (cast(source, nothing.dtype) for source, nothing in zip(sources, identities, strict=True))
        body = self.combiner.over(tuple(axes), (*wide, *identities, where))
        return self.tables.add(name, body, order=self._every_axis)

    def _replace(self, has_terms: Expr, mask: Expr | None) -> None:
        """The stage keeps its tensors: it becomes the reduction, or else the epilogue of a new stage that is."""
        stage, op, initial = self.stage, self.stage.op, self.written.initial
        is_narrowed = any(a.dtype != b.dtype for a, b in zip(self.sources, op.body, strict=True))
        stage.replaced = stage.replaced or (None if stage.is_derived else op)
        if has_terms is TRUE and not (self.scale or is_narrowed or any(map(varies, initial))):
            body = self.combiner.over(self.axes, (*self.sources, *initial, self.where))
            self.schedule.replace(stage, op.with_body(body))
            stage.is_derived, stage.mask = True, mask
            return
        totals = self._summed(f"{op.name}.{self.combiner.name}", self.axes, self.sources, self.where)
        (read,) = reads_in(totals[0])[-1:]
        inner = self.schedule[read.tensor]
        if mask is not None:
            inner.mask = substitute(mask, dict(zip(read.operands, inner.op.axis, strict=True)))
        dtype = totals[0].dtype
        totals[0] = product_of(
            [Factor(totals[0]), *(Factor(cast(x, dtype), by) for x, by in self.scale)], dtype
        )
        totals = list(map(select, itertools.repeat(has_terms), totals, self.combiner.identities))
        starts = [cast(start, total.dtype) for start, total in zip(initial, totals, strict=True)]
        if any(start is not nothing for start, nothing in zip(starts, self.combiner.identities, strict=True)):
            totals = self.combiner.join(starts, totals)
        body = tuple(cast(total, old.dtype) for total, old in zip(totals, op.body, strict=True))
        self.schedule.replace(stage, op.with_body(body))

    def _tell_of_mixed_reads(self) -> None:
        reads = reads_in(*self.sources)
        if len(reads) < 3 or len(reads) > 8 or not is_heavy(self.stage):
            return
        points = trip_count(self._every_axis)
        # A tensor with an element for each term has to be fetched once in any case.
        for read in (read for read in reads if _LEAST_REUSE * estimate(read.tensor.size) <= points):
            others = [other for other in reads if other is not read]
            if sides := sides_of(long_axes(self.stage), self.axes, others):
                first, second = (side[-1].name for side in sides)
                self.stage.refuse(
                    "tiling",
                    f"`{read}` moves with both {first!r} and {second!r}, so the results of a tile share no operand",
                    "Write it as a factor along each of the two, or take it out of the reduction.",
                )
