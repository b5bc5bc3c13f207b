"""Finds the region of a tensor that some loops read: along each axis a start, and a length that does not vary.

Keeping the tensor's own bounds apart, as guards, lets a region of constant size survive symbolic shapes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence, Set

import attrs

from schedules.ir.cost import estimate
from schedules.ir.dtypes import INDEX
from schedules.ir.expr import ONE, ZERO, Call, Const, Expr, Read, Var, rewrite, walk
from schedules.ir.loops import Block, For, If
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import apply, convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.lowering.work import most_trips
from schedules.schedule.relations import flattened
from schedules.te.tensor import Tensor

_DISTANCES = (0, 1, 2, 3, 4, 6, 8, 16, 32, 64)
_Span = tuple[Polynomial, Polynomial]
"""The least value of an index, and how far above that it can be."""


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

    @property
    def size(self) -> int:
        return math.prod(map(estimate, self.extents))


@attrs.frozen(eq=False)
class _Use:
    read: Read
    simplify: Simplifier
    moving: Mapping[Var, Expr | None]
    """The loops that the region spans, each with a bound on its length."""


def region_of(
    tensors: Sequence[Tensor],
    block: Block,
    ranges: Ranges,
    spanned: Mapping[Var, Expr],
    sizes: Set[Var],
    *,
    may_flatten: bool,
    may_overhang: bool,
) -> Region | None:
    """What `block` reads of `tensors`, over its own loops and those of `spanned`. None if it reads nothing.

    With `may_overhang`, a region that is longer than its tensor is not cut down, so that its tiles are whole.
    """
    uses = list(_uses(set(tensors), block, ranges, dict(spanned), sizes))
    if not uses:
        return None
    shape = [convert(size) for size in tensors[0].shape]
    box = _region(uses, [use.read.operands for use in uses], shape, ranges, sizes, may_overhang)
    if not may_flatten or len(shape) < 2 or not any(box.whole):
        return box
    # A tile of fused axes is a short run of elements, whose box may be whole rows.
    total = Simplifier(ranges)(math.prod(shape, start=ONE))
    flat = _region(
        uses, [(flattened(use.read.operands, shape),) for use in uses], [total], ranges, sizes, False
    )
    return attrs.evolve(flat, is_flat=True) if not flat.whole[0] and 3 * flat.size <= 2 * box.size else box


def _uses(
    tensors: set[Tensor], block: Block, ranges: Ranges, moving: dict[Var, Expr | None], sizes: Set[Var]
) -> Iterator[_Use]:
    simplify = Simplifier(ranges)
    for statement in block:
        for node in walk(*statement.expressions, skip=lambda node: not node.reads):
            if isinstance(node, Read) and node.tensor in tensors:
                yield _Use(node, simplify, moving)
        if isinstance(statement, For):
            trips = most_trips(statement.stop, sizes)
            inner = ranges.within(statement.variable, ZERO, statement.stop if trips is None else trips)
            yield from _uses(tensors, statement.body, inner, {**moving, statement.variable: trips}, sizes)
        elif isinstance(statement, If) and not statement.condition.reads:
            # Only under its guard does the index of a split axis come apart again, as in a convolution's groups.
            guarded = ranges.assuming(statement.condition, simplify(statement.condition))
            yield from _uses(tensors, statement.then, guarded, moving, sizes)
            yield from _uses(tensors, statement.otherwise, ranges, moving, sizes)
        else:
            for nested in statement.blocks:
                yield from _uses(tensors, nested, ranges, moving, sizes)


def _region(
    uses: list[_Use],
    indices: Sequence[Sequence[Expr]],
    shape: Sequence[Expr],
    ranges: Ranges,
    sizes: Set[Var],
    may_overhang: bool,
) -> Region:
    simplified = [
        [index if index.reads else use.simplify(_unsplit(index, use.simplify)) for index in place]
        for use, place in zip(uses, indices, strict=True)
    ]
    simplify = Simplifier(ranges)
    starts, extents, whole = [], [], []
    for axis, size in enumerate(shape):
        spans = [_Spans(use, sizes).of(place[axis]) for use, place in zip(uses, simplified, strict=True)]
        hull = None if None in spans else _hull(list(dict.fromkeys(span for span in spans if span)), ranges)
        if hull is not None and not may_overhang and ranges.is_nonnegative(hull[1] + 1 - size):
            hull = None
        starts.append(ZERO if hull is None else simplify(hull[0].expr()))
        extents.append(size if hull is None else simplify((hull[1] + 1).expr()))
        whole.append(hull is None)
    offsets = {
        use.read: tuple(index - start for index, start in zip(place, starts, strict=True))
        for use, place in zip(uses, simplified, strict=True)
    }
    return Region(tuple(starts), tuple(extents), offsets, tuple(whole))


def _unsplit(index: Expr, simplify: Simplifier) -> Expr:
    """``(outer * d + inner) // d`` is `outer` where a guard keeps `inner` below `d`.

    The normal form would move the multiples of `d` out of `inner` too, and so lose what the guard says of it.
    """

    def apart(node: Expr) -> Expr:
        match node:
            case Call("floor_divide" | "remainder" as op, (Call("add", (scaled, inner)), divisor)):
                size, holds = Polynomial.of(simplify(divisor)), simplify.ranges.is_nonnegative
                outer, rest = Polynomial.of(scaled).divided(size)
                if rest.terms or not holds(plain := simplify(inner)):
                    return node
                # Simplifying can take out of it a loop that the guard speaks of.
                if holds(size - 1 - inner) or holds(size - 1 - plain):
                    return inner if op == "remainder" else outer.expr()
        return node

    return rewrite(index, lambda node: apart(node) if node.dtype == INDEX else node)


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


class _Spans:
    def __init__(self, use: _Use, sizes: Set[Var]) -> None:
        self._moving, self._sizes = use.moving, sizes
        self._simplify, self._ranges = use.simplify, use.simplify.ranges

    def of(self, index: Expr) -> _Span | None:
        if index.reads:
            return None
        low, width = Polynomial(), Polynomial()
        for monomial, coefficient in Polynomial.of(index):
            moving = [atom for atom in monomial if not atom.variables.isdisjoint(self._moving)]
            fixed = Polynomial(
                [(tuple(atom for atom in monomial if atom.variables.isdisjoint(self._moving)), 1)]
            )
            if not moving:
                low += fixed * coefficient
                continue
            is_scale = fixed.variables <= self._sizes and self._ranges.is_nonnegative(fixed)
            if len(moving) > 1 or not is_scale or (span := self._of_atom(moving[0])) is None:
                return None
            low += (span[0] if coefficient > 0 else span[0] + span[1]) * fixed * coefficient
            width += span[1] * fixed * abs(coefficient)
        return low, width

    def _of_atom(self, atom: Expr) -> _Span | None:
        match atom:
            case Var():
                trips = self._moving[atom]
                return None if trips is None else (Polynomial(), Polynomial.of(trips) - 1)
            case Call("remainder", (_, divisor)) if self._is_size(divisor):
                return Polynomial(), Polynomial.of(divisor) - 1
            case Call("floor_divide", (value, divisor)) if self._is_size(divisor) and (
                span := self.of(value)
            ):
                is_aligned = not span[0].divided(Polynomial.of(divisor))[1].terms
                reach = span[1] if is_aligned else span[1] + divisor - 1
                width = self._simplify(reach.expr() // divisor)
                if not isinstance(width, Const) and reach.degree <= 1 and span[1].constant is not None:
                    width = convert(span[1].constant)
                return Polynomial.of(self._simplify(span[0].expr() // divisor)), Polynomial.of(width)
            case Call("minimum" | "maximum" as op, (a, b)) if (first := self.of(a)) and (
                second := self.of(b)
            ):
                low = self._simplify(apply(op, first[0].expr(), second[0].expr()))
                return Polynomial.of(low), _widest([first[1], second[1]], self._ranges)
        return None

    def _is_size(self, value: Expr) -> bool:
        return value.variables <= self._sizes and self._ranges.is_nonnegative(Polynomial.of(value) - 1)
