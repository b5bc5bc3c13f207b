"""Shortens a stage's loops to the spans of its axes, so that masked tiles are never visited."""

from __future__ import annotations

from typing import TYPE_CHECKING

from schedules.ir.expr import ONE, ZERO, Axis, Expr, substitute
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import apply
from schedules.ir.simplifier import Simplifier
from schedules.lowering.bounds import loop_axes
from schedules.lowering.storage import Loop

if TYPE_CHECKING:
    from schedules.lowering.nest import Nest


class Spans:
    """Each serial or vectorized loop that walks an axis takes only the trips that reach into its span."""

    def __init__(self, nest: Nest) -> None:
        self._limits: dict[Axis, list[tuple[Expr, Expr]]] = {}
        self.guards: list[Expr] = []
        """They keep a reduction to its span where whole trips overshoot it. Extra results do no harm."""
        for axis, *ends in nest.op.spans:
            simplify = Simplifier(nest.inside(nest.leaves).ranges)
            _, lowered = nest.lower(ends, loop_axes(nest.op), check=False)
            once = {nest.variables[leaf]: ZERO for leaf in nest.leaves if nest.extents[leaf] is ONE}
            position, start, stop = (
                simplify(substitute(value, once)) for value in (nest.bound(axis), *lowered)
            )
            if not self._limit(nest, position, start, stop) and axis.kind == "reduce":
                self.guards += [start <= position, position < stop]

    def trips(self, leaf: Axis, stop: Expr) -> tuple[Expr, Expr]:
        """The range of a loop that would otherwise run from 0 to `stop`."""
        start: Expr = ZERO
        for first, end in self._limits.get(leaf, ()):
            start, stop = apply("maximum", start, first), apply("minimum", stop, end)
        return start, stop

    def _limit(self, nest: Nest, position: Expr, start: Expr, stop: Expr) -> bool:
        """Whether the limits that it records leave just the positions from `start` to `stop`."""
        is_exact = False
        # From the innermost loop out, `position` is `outer` plus something from 0 to `reach`.
        outer, reach = Polynomial.of(position), Polynomial()
        for leaf in reversed(nest.leaves):
            loop = nest.loop(leaf)
            if loop.variable in start.variables | stop.variables:
                break
            if (line := outer.linear_in(loop.variable)) is None or (step := line[0].constant) is None:
                break
            if not step:
                continue
            outer, ends = line[1], [Polynomial.of(end) - line[1] for end in (start, stop)]
            if step < 0 or not _are_outside(nest, leaf, ends):
                break
            if _can_shorten(nest, leaf, loop):
                first, end = (
                    (ends[0] - reach + (step - 1)).expr() // step,
                    (ends[1] + (step - 1)).expr() // step,
                )
                self._limits.setdefault(leaf, []).append((first, end))
                is_aligned = not any(end.divided(line[0])[1].terms for end in ends)
                is_exact |= is_aligned and reach.constant is not None and reach.constant < step
            reach += (Polynomial.of(loop.extent) - 1) * step
        return is_exact


def _are_outside(nest: Nest, leaf: Axis, ends: list[Polynomial]) -> bool:
    """Whether `ends` are known before the loop starts."""
    place = next(at for at, other in enumerate(nest.leaves) if other is leaf)
    inner = {nest.variables[other] for other in nest.leaves[place:]}
    return all(end.variables.isdisjoint(inner) for end in ends)


def _can_shorten(nest: Nest, leaf: Axis, loop: Loop) -> bool:
    is_free = loop.kind in ("serial", "vectorized") and nest.marks.get(leaf) != "spread"
    return is_free and not nest.is_tensorized(leaf)
