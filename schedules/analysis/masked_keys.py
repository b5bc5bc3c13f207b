"""Finds the keys that a strip of rows can skip, because a mask keeps them from adding to any reduction.

A mask may be a ``where=``, a choice of ``-inf`` or of a very negative score, or an added ``-inf``. Skipping must
not hide a NaN. So where the proof needs an input to be finite or modest, the program checks that when it runs, and
otherwise takes all keys.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from schedules.analysis.access import expanded, trip_count
from schedules.analysis.axes import ceil_div
from schedules.analysis.contraction import Contraction, gathers_in
from schedules.analysis.intervals import Interval, interval_of
from schedules.analysis.masks import Tables, blocks_of, in_bounds
from schedules.analysis.reduction import long_axes
from schedules.analysis.strips import Strips, dependents_of
from schedules.ir import dtypes
from schedules.ir.expr import (
    FALSE,
    TRUE,
    Axis,
    Call,
    Const,
    Expr,
    Read,
    Reduce,
    axes_in,
    reads_in,
    substitute,
    walk,
)
from schedules.ir.operations import conjunction, conjuncts, constant, select
from schedules.ir.promotion import apply
from schedules.schedule.expansion import inlined_definitions, written_out
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, Tensor

_FEWEST_KEYS = 128
# Bounds to try on the inputs, the loosest first. The last is tight enough to tell real scores from -1e9.
_LIMITS = (2.0**127, 2.0**24, 2.0**9)


class _Mask(NamedTuple):
    live: Expr
    dead: Mapping[Expr, Expr]
    """What nodes come to where `live` fails."""


@attrs.frozen(eq=False)
class LiveKeys:
    """For each strip, the range of keys outside which all of its rows are masked. `live_keys` makes it."""

    axes: Mapping[Stage, Mapping[Axis, Expr]]
    """For each stage that walks the keys, its own index for each axis of the first contraction."""
    _row: Axis
    _key: Axis
    _height: int
    _block: Axis
    _ends: tuple[Expr, Expr]

    def span(self, stage: Stage, multiple: int) -> tuple[Axis, Expr, Expr]:
        """The stage's axis over the keys, and the range of it that is needed, widened to a `multiple`."""
        own = self.axes[stage]
        point = {**own, self._block: own[self._row] // self._height}
        start, stop = (substitute(end, point) for end in self._ends)
        (key,) = axes_in(own[self._key])
        return key, start // multiple * multiple, ceil_div(stop, multiple) * multiple


def live_keys(first: Contraction, strips: Strips, last: Contraction, height: int) -> LiveKeys | None:
    """For strips of `height` rows; None if there is no mask. `last` is `strips.last` as it is to be computed."""
    keys = next(side for side in first.sides if strips.first_rows not in set(side))
    if len(keys) != 1 or trip_count(keys) < _FEWEST_KEYS:
        return None
    proof = _Proof(first, last, keys[0])
    if not proof.trace():
        return None
    found = proof.masks()
    attempts = ((limit, [mask for mask in found if proof.adds_nothing(mask, limit)]) for limit in _LIMITS)
    limit, masks = max(attempts, key=lambda attempt: len(attempt[1]))
    if not masks:
        if choices := [mask.live for mask in found if all(x.dtype == "bool" for x in mask.dead)]:
            first.stage.refuse(
                "skipping of masked keys",
                f"a key for which `{choices[0]}` fails may still have some weight",
                "Give masked scores -inf just before the softmax, or put the mask in where=.",
            )
        return None
    proof.inputs.clear()
    for mask in masks:
        proof.adds_nothing(mask, limit)

    # What the tables read must come before them, and they before the strips.
    schedule, (key,), row = first.schedule, keys, strips.first_rows
    late = {first.stage, *dependents_of(schedule, first.stage)}
    before = schedule.stages.index(last.stage)
    schedule.stages[:before] = sorted(schedule.stages[:before], key=late.__contains__)
    tables, block = Tables(schedule, first.stage), blocks_of([row], height)
    live = conjunction(mask.live for mask in masks)
    is_exact = conjunction(tables.is_bounded(in_bounds([x], axes_in(x))[0], limit) for x in proof.inputs)
    if limit == _LIMITS[-1]:  # In a row with no live key, the masked ones share the weight.
        is_exact &= ~tables.exists(
            ~tables.exists(live, [key]), [axis for axis in axes_in(live) if axis is not key]
        )
    start, stop = tables.span(live, key, [row], height, block)
    # One masked key is kept on each side: if a row's statistics make NaN of its term, they do of all.
    start = select(is_exact, apply("maximum", apply("minimum", start, stop) - 1, 0), key.start)
    return LiveKeys(proof.axes, row, key, height, block, (start, select(is_exact, stop + 1, key.extent)))


class _Proof:
    """The reductions over the keys, written in the axes of the first contraction and down to its result."""

    def __init__(self, first: Contraction, last: Contraction, key: Axis) -> None:
        self._first, self._last, self._key, schedule = first, last, key, first.schedule
        self._after = {last.stage, *dependents_of(schedule, last.stage)}
        self._between = [stage for stage in dependents_of(schedule, first.stage) if stage not in self._after]
        self._definitions = inlined_definitions(schedule.stages) | {
            tensor: (stage.op.axis, value)
            for stage in self._between
            if stage.op.reduction is None
            for tensor, value in zip(stage.destinations, stage.op.body, strict=True)
        }
        self._own = {tensor for stage in (first.stage, *self._between) for tensor in stage.destinations}
        self._reductions: dict[Tensor, tuple[Reduce, Expr, Expr]] = {}
        """Each with its term and its mask."""
        self.axes: dict[Stage, Mapping[Axis, Expr]] = {
            first.stage: {axis: axis for axis in first.stage.op.axis}
        }
        self.inputs: dict[Expr, None] = {}
        """The values from outside that have been taken to be within the limit."""

    def trace(self) -> bool:
        """Whether every stage that walks the keys takes each score at its own key."""
        # What comes after the reductions would find no score at a key that was skipped.
        readers = (stage.op for stage in self._after - {self._last.stage} if isinstance(stage.op, ComputeOp))
        late = [value for op in readers for value in op.expressions]
        late += [factor.value for factor in self._last.scale]
        if self._scores_in(written_out(late, self._definitions)):
            return False
        return all(map(self._trace, (*self._between, self._last.stage))) and self._last.stage in self.axes

    def _trace(self, stage: Stage) -> bool:
        reduction, scores = stage.op.reduction, self._first.stage
        values = stage.op.body
        if reduction is not None:
            terms = self._last.sources if stage is self._last.stage else reduction.sources
            values = (*terms, *reduction.initial, reduction.where if stage.mask is None else stage.mask)
        values = written_out(values, self._definitions)
        if not (reads := self._scores_in(values)):
            return True
        own = self.axes[stage] = dict(zip(scores.op.axis, reads[0].operands, strict=True))
        back = {own[axis]: axis for axis in long_axes(scores) if isinstance(own[axis], Axis)}
        if len(reads) > 1 or len(back) < len(long_axes(scores)):
            return False
        if reduction is None:
            return True
        term, mask = substitute(values[0], back), substitute(values[-1], back)
        self._reductions[stage.destinations[0]] = reduction, term, mask
        return len(reduction.sources) == 1 and set(reduction.axes) == {own[self._key]}

    def _scores_in(self, values: Sequence[Expr]) -> list[Read]:
        return [read for read in reads_in(*values) if read.tensor in self._first.stage.destinations]

    def masks(self) -> list[_Mask]:
        """The conditions on the keys that need no score."""
        found = {
            mask.live: mask
            for _, term, where in self._reductions.values()
            for mask in self._masks(term, where)
        }
        return [
            mask
            for live, mask in found.items()
            if self._key in live.variables and self._is_input(live) and not gathers_in(live)
        ]

    def _masks(self, term: Expr, where: Expr) -> Iterator[_Mask]:
        yield _Mask(where, {where: FALSE})
        for node in walk(term, skip=lambda node: isinstance(node, Read)):
            match node:
                case Call("select", (condition, chosen, otherwise)):
                    if isinstance(otherwise, Const):
                        yield _Mask(condition, {condition: FALSE})
                    if isinstance(chosen, Const):
                        yield _Mask(~condition, {condition: TRUE})
                case Call("add", pair) if not self._is_input(node):
                    for bias in pair:
                        if isinstance(bias, Read) and dtypes.is_float(bias.dtype):
                            yield _Mask(bias != -math.inf, {bias: constant(-math.inf, bias.dtype)})

    def adds_nothing(self, mask: _Mask, limit: float) -> bool:
        """Whether no reduction changes where `mask` fails, if the `inputs` are within `limit`."""
        floors: dict[Tensor, float] = {}
        live = {node: ~value for node, value in mask.dead.items() if value.dtype == "bool"}
        for tensor, (reduction, term, where) in self._reductions.items():
            if set(conjuncts(mask.live)) <= set(conjuncts(where)):
                continue
            if (dead := self._interval(substitute(term, mask.dead), limit, floors)) is None:
                return False
            combiner, nothing = reduction.combiner, reduction.combiner.identities[0]
            if isinstance(nothing, Const) and dead.low == dead.high == nothing.value:
                continue
            is_maximum = combiner.results[0] is apply("maximum", combiner.left[0], combiner.right[0])
            if limit != _LIMITS[-1] or not is_maximum or where is not TRUE:
                return False
            kept = self._interval(substitute(term, live), limit, floors)
            if kept is None or kept.low < dead.high:
                return False
            floors[tensor] = kept.low
        return True

    def _interval(self, value: Expr, limit: float, floors: Mapping[Tensor, float]) -> Interval | None:
        """`floors` has the least that some of a row's statistics can be."""

        def given(node: Expr) -> Interval | None:
            is_uniform = self._key not in node.variables
            if isinstance(node, Read) and node.tensor in self._first.stage.destinations:
                return self._score_interval(limit)
            if isinstance(node, Read) and node.tensor in self._own:
                return Interval(floors.get(node.tensor, -math.inf))
            if self._is_input(node) and not dtypes.is_float(node.dtype):
                return Interval(is_uniform=is_uniform)
            if not self._is_input(node) or _is_arithmetic(node) or gathers_in(node):
                return None
            self.inputs[node] = None
            return Interval(-limit, limit, is_uniform)

        return interval_of(value, self._key, given)

    def _score_interval(self, limit: float) -> Interval | None:
        first, reduction = self._first, self._first.reduction
        start = reduction.initial[0]
        if not (reduction.combiner.is_sum and reduction.where is TRUE and isinstance(start, Const)):
            return None
        if (term := self._interval(expanded(first.schedule, first.sources)[0], limit, {})) is None:
            return None
        total = max(-term.low, term.high) * _most_terms(reduction.axes) + abs(start.value)
        most = 2 * total  # With room for rounding.
        return Interval(-most, most, is_uniform=False) if most < _LIMITS[0] else None

    def _is_input(self, node: Expr) -> bool:
        return not any(read.tensor in self._own for read in reads_in(node))


def _is_arithmetic(node: Expr) -> bool:
    """Whether to bound its operands instead, which span fewer points than it does."""
    return (
        isinstance(node, Call) and node.op in ("add", "subtract", "multiply") and dtypes.is_float(node.dtype)
    )


def _most_terms(axes: Sequence[Axis]) -> float:
    return math.prod(axis.extent.value if isinstance(axis.extent, Const) else 2.0**40 for axis in axes)
