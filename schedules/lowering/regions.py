"""Finds the region of a tensor that some loops read: along each axis a start, and a length that does not vary.

Keeping the tensor's own bounds apart, as guards, lets a region of constant size survive symbolic shapes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence, Set

import attrs

from schedules.ir.cost import estimate
from schedules.ir.dtypes import INDEX
from schedules.ir.expr import ONE, ZERO, Call, Const, Expr, Read, Var, reads_in, rewrite
from schedules.ir.loops import Block, For, If, flattened
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import apply, convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.lowering.work import most_trips
from schedules.schedule.stage import Stage
from schedules.te.tensor import Tensor

_DISTANCES = (0, 1, 2, 3, 4, 6, 8, 16, 32, 64)
_Span = tuple[Polynomial, Polynomial]
"""The least value of an index, and how far above that it can be."""
Moving = Mapping[Var, Expr | None]
"""The loops that a region spans, each with a bound on its length."""
KnownSpans = Mapping[int, tuple[Expr, int]]
"""By an axis's place, a start and a length that hold all that is read."""


@attrs.frozen(eq=False)
class Region:
    starts: tuple[Expr, ...]
    extents: tuple[Expr, ...]
    offsets: Mapping[Read, tuple[Expr, ...]]
    """The indices of each read, counted from the starts."""
    whole: tuple[bool, ...]
    """The axes that are taken whole, where a guarded read may be outside the region."""
    is_flat: bool = False
    """Whether it has one axis, which runs through the tensor in row-major order."""


def region_of(
    producer: Stage,
    block: Block,
    ranges: Ranges,
    spanned: Moving,
    sizes: Set[Var],
    *,
    may_flatten: bool,
    known: KnownSpans,
) -> Region | None:
    """What `block` reads of `producer`, over its own loops and those of `spanned`. None if it reads nothing."""
    uses = list(_uses(set(producer.destinations), block, _Spans(Simplifier(ranges), spanned, sizes)))
    if not uses:
        return None
    shape = [convert(size) for size in producer.destinations[0].shape]
    # A region of tiles is not cut down to its tensor's size, so that the tiles stay whole.
    may_overhang = not known and (producer.is_derived or bool(producer.op.reduce_axis))
    rank = producer.block_rank
    if rank and producer.attachment is not None and not producer.attachment[0].block_rank:
        picked = _region(uses, lambda read: read.operands[:rank], shape[:rank], ranges, may_overhang, {})
        rest = len(shape) - rank
        offsets = {read: (*at, *read.operands[rank:]) for read, at in picked.offsets.items()}
        starts, whole = (*picked.starts, *[ZERO] * rest), (*picked.whole, *[True] * rest)
        return Region(starts, (*picked.extents, *shape[rank:]), offsets, whole)
    box = _region(uses, lambda read: read.operands, shape, ranges, may_overhang, known)
    if not may_flatten or len(shape) < 2 or not any(box.whole):
        return box
    # A tile of fused axes is a short run of elements, whose box may be whole rows.
    total = Simplifier(ranges)(math.prod(shape, start=ONE))
    flat = _region(uses, lambda read: [flattened(read.operands, shape)], [total], ranges, False, {})
    is_smaller = not flat.whole[0] and 3 * estimate(flat.extents[0]) <= 2 * math.prod(
        map(estimate, box.extents)
    )
    return attrs.evolve(flat, is_flat=True) if is_smaller else box


def _uses(tensors: set[Tensor], block: Block, spans: _Spans) -> Iterator[tuple[Read, _Spans]]:
    for statement in block:
        yield from ((read, spans) for read in reads_in(*statement.expressions) if read.tensor in tensors)
        ranges, moving = spans.simplify.ranges, spans.moving
        if isinstance(statement, For):
            trips = most_trips(statement.stop, spans.sizes)
            ranges = ranges.within(statement.variable, ZERO, statement.stop if trips is None else trips)
            moving = {**moving, statement.variable: trips}
        elif isinstance(statement, If) and not statement.condition.reads:
            # Only under its guard does the index of a split axis come apart again, as in a convolution's groups.
            ranges = ranges.assuming(statement.condition, spans.simplify(statement.condition))
        for place, nested in enumerate(statement.blocks):
            yield from _uses(
                tensors, nested, spans if place else _Spans(Simplifier(ranges), moving, spans.sizes)
            )


def _region(
    uses: list[tuple[Read, _Spans]],
    indices_of: Callable[[Read], Sequence[Expr]],
    shape: Sequence[Expr],
    ranges: Ranges,
    may_overhang: bool,
    known: KnownSpans,
) -> Region:
    places = [(read, around, list(map(around.simplified, indices_of(read)))) for read, around in uses]
    simplify = Simplifier(ranges)
    starts, extents, whole = [], [], []
    for axis, size in enumerate(shape):
        hull: _Span | None
        if axis in known:
            hull = Polynomial.of(known[axis][0]), Polynomial.of(known[axis][1] - 1)
        else:
            spans = [around.of(place[axis]) for _, around, place in places]
            hull = (
                None if None in spans else _hull(list(dict.fromkeys(span for span in spans if span)), ranges)
            )
            if hull is not None and not may_overhang and ranges.is_nonnegative(hull[1] + 1 - size):
                hull = None
        starts.append(ZERO if hull is None else simplify(hull[0].expr()))
        extents.append(size if hull is None else simplify((hull[1] + 1).expr()))
        whole.append(hull is None)
    offsets = {read: tuple(map(operator.sub, place, starts)) for read, _, place in places}
    return Region(tuple(starts), tuple(extents), offsets, tuple(whole))


def _hull(spans: list[_Span], ranges: Ranges) -> _Span | None:
    base = min((low for low, _ in spans), key=lambda low: max((atom.depth for atom in low.atoms), default=0))
    before, after = 0, []
    for low, width in spans:
        least, most = _at_most(base - low, ranges), _at_most(low - base, ranges)
        if least is None or most is None:
            return None
        before = max(before, least)
        after.append(width + most)
    return base - before, _widest(after, ranges) + before


def _at_most(value: Polynomial, ranges: Ranges) -> int | None:
    if value.constant is not None:
        return value.constant
    return next((distance for distance in _DISTANCES if ranges.is_nonnegative(-value + distance)), None)


def _widest(widths: Sequence[Polynomial], ranges: Ranges) -> Polynomial:
    widest = widths[0].expr()
    for width in widths[1:]:
        widest = Simplifier(ranges)(apply("maximum", widest, width.expr()))
    return Polynomial.of(widest)


@attrs.frozen(eq=False)
class _Spans:
    """Finds the spans of indices at one place in the loops."""

    simplify: Simplifier
    moving: Moving
    sizes: Set[Var]

    def simplified(self, index: Expr) -> Expr:
        return index if index.reads else self.simplify(rewrite(index, self._unsplit))

    def _unsplit(self, node: Expr) -> Expr:
        """``(outer * d + inner) // d`` is `outer` where a guard keeps `inner` below `d`.

        The normal form would move the multiples of `d` out of `inner` too, and so lose what the guard says of it.
        """
        match node:
            case Call("floor_divide" | "remainder", (Call("add", (scaled, inner)), d)) if node.dtype == INDEX:
                size, holds = Polynomial.of(self.simplify(d)), self.simplify.ranges.is_nonnegative
                outer, rest = Polynomial.of(scaled).divided(size)
                if rest.terms or not holds(plain := self.simplify(inner)):
                    return node
                # Simplifying can take out of it a loop that the guard speaks of.
                if holds(size - 1 - inner) or holds(size - 1 - plain):
                    return inner if node.op == "remainder" else outer.expr()
        return node

    def of(self, index: Expr) -> _Span | None:
        if index.reads:
            return None
        low, width = Polynomial(), Polynomial()
        for monomial, coefficient in Polynomial.of(index):
            moving = [atom for atom in monomial if not atom.variables.isdisjoint(self.moving)]
            fixed = Polynomial([(tuple(atom for atom in monomial if atom not in set(moving)), 1)])
            if not moving:
                low += fixed * coefficient
                continue
            is_scale = fixed.variables <= self.sizes and self.simplify.ranges.is_nonnegative(fixed)
            if len(moving) > 1 or not is_scale or (span := self._of_atom(moving[0])) is None:
                return None
            low += (span[0] if coefficient > 0 else span[0] + span[1]) * fixed * coefficient
            width += span[1] * fixed * abs(coefficient)
        return low, width

    def _of_atom(self, atom: Expr) -> _Span | None:
        match atom:
            case Var():
                trips = self.moving[atom]
                return None if trips is None else (Polynomial(), Polynomial.of(trips) - 1)
            case Call("remainder", (_, divisor)) if self._is_size(divisor):
                return Polynomial(), Polynomial.of(divisor) - 1
            case Call("floor_divide", (x, divisor)) if self._is_size(divisor) and (span := self.of(x)):
                is_aligned = not span[0].divided(Polynomial.of(divisor))[1].terms
                reach = span[1] if is_aligned else span[1] + divisor - 1
                width = self.simplify(reach.expr() // divisor)
                if not isinstance(width, Const) and reach.degree <= 1 and span[1].constant is not None:
                    width = convert(span[1].constant)
                return Polynomial.of(self.simplify(span[0].expr() // divisor)), Polynomial.of(width)
            case Call("minimum" | "maximum" as op, (a, b)) if (left := self.of(a)) and (right := self.of(b)):
                low = self.simplify(apply(op, left[0].expr(), right[0].expr()))
                return Polynomial.of(low), _widest([left[1], right[1]], self.simplify.ranges)
        return None

    def _is_size(self, value: Expr) -> bool:
        return value.variables <= self.sizes and self.simplify.ranges.is_nonnegative(Polynomial.of(value) - 1)
