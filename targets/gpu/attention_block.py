"""One block of streamed attention, in which each warp has whole rows.

A warp multiplies its rows by a step's keys, updates their reductions, and multiplies the weights by the step's values.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs

from schedules import te
from schedules.analysis import Gemm, KeyPass, RowReduction, Stream, ceil_div, point_at, total_extent
from schedules.loops import (
    TRUE,
    ZERO,
    Array,
    Call,
    Const,
    Expr,
    Load,
    StageBuilder,
    Var,
    cast,
    constant,
    select,
    substitute,
)
from targets import facts
from targets.gpu import tiles
from targets.gpu.mask_edges import tests_of_positions
from targets.gpu.multipliers import Fragments, Multiplier, Scalars, Terms
from targets.gpu.panels import Panel
from targets.gpu.tiles import Accumulators, Staging, Warp, accumulators
from targets.gpu.tiling import cores
from targets.gpu.warpgroups import Warpgroups
from targets.gpu.wide_access import itemsize

Known = Mapping[Var, Expr]
_BAND = 6  # Blocks for each multiprocessor.


@attrs.frozen(eq=False)
class Attention:
    """A stream whose two contractions have been rewritten as products of matrices."""

    stream: Stream
    gemm: Gemm
    """That of the second."""
    first: Multiplier
    last: Multiplier
    features: int
    """The terms of the first, with their padding."""

    def __attrs_post_init__(self) -> None:
        if isinstance(self.last, Scalars):
            # The block writes the weights itself. They lie as the rows do, so that a thread has the same rows in both.
            sides = self.last.sides
            sides[0] = attrs.evolve(sides[0], by_terms=self.first.sides[0].by_terms, run=1)

    def totals(self, b: StageBuilder, own: KeyPass, reduction: RowReduction, *shape: int) -> Accumulators:
        """New accumulators for one of a pass's reductions."""
        starts = tiles.identities(reduction.combiner)
        starts = [cast(reduction.initial[0], starts[0].dtype)] if reduction is own.maximum else starts
        is_long = isinstance(self.last, Scalars) and tiles.is_long_sum(reduction.combiner, self.gemm.k)
        return Accumulators(b, reduction.results[0].name, starts, *shape, is_long=is_long)

    def finish(self, b: StageBuilder, at: Sequence[Expr], totals: Known) -> None:
        """Stores one result, given the last pass's totals and the results of those before it."""
        stream = self.stream
        known = {**totals, **_results(stream.passes[-1], totals)}
        held = {tensor: known[name] for tensor, name in stream.statistics.items()}
        mixed = tiles.results_of(self.last.product, [known[stream.product.results[0]]])
        tiles.finish(b, self.gemm, at, held | mixed)


def finite(greatest: Expr) -> Expr:
    return select(greatest == -math.inf, constant(0, greatest.dtype), greatest)


def _quick_exp(x: Expr) -> Expr:
    return Call("quick_exp2", "float32", (x * math.log2(math.e),))


def _results(own: KeyPass, totals: Known) -> dict[Var, Expr]:
    """Those of a pass's reductions. Only the maximum has started from its initial value."""
    known: dict[Var, Expr] = {}
    for reduction in own.with_maximum:
        found: Sequence[Expr] = [totals[name] for name in reduction.results]
        if reduction.rides:
            found = [
                select(substitute(reduction.is_void, known), constant(math.nan, found[0].dtype), found[0])
            ]
        if reduction is not own.maximum:
            found = tiles.from_initial(reduction.combiner, reduction.initial, found)
        known |= {name: cast(value, name.dtype) for name, value in zip(reduction.results, found, strict=True)}
    return known


def _dealt(b: StageBuilder, attention: Attention, number: Expr, down: Expr) -> tuple[Expr, Expr]:
    """The batch and the strip of rows for a block.

    A causal mask leaves the last rows the most work, and the card would end up waiting for any that started late. So
    a band of batches, whose keys the cache can hold, starts all of its longest strips first.
    """
    if not attention.last.product.stage.op.spans:
        return number // down, down - 1 - number % down
    batches = te.maximum(total_extent(attention.gemm.batch), 1)
    bands = te.maximum(batches * down // (_BAND * cores()), 1)
    band = b.size("band", (batches + bands - 1) // bands, 1)
    first, within = number // (band * down) * band, number % (band * down)
    own = te.maximum(te.minimum(band, batches - first), 1)
    return te.minimum(first + within % own, batches - 1), te.maximum(down - 1 - within // own, 0)


@attrs.frozen(eq=False)
class _Step:
    """What a thread holds of one step's keys."""

    start: Expr
    slot: Expr
    scores: Array
    decided: Mapping[Expr, Expr] | None = None
    """If all its keys are there and no position masks one, what the tests of those positions come to."""
    powers: dict[Var, Array] = attrs.field(factory=dict)


class AttentionBlock:
    def __init__(self, attention: Attention, b: StageBuilder, warp: Warp, block: Expr, parts: Expr) -> None:
        self._attention, self._b, self._warp, self._parts, tile = attention, b, warp, parts, warp.tile
        self._stream, self._first, self._last = attention.stream, attention.first, attention.last
        if tile.by_warpgroups:
            self._first, self._last = Warpgroups(attention.first), Warpgroups(attention.last)
        self._scoring = Warp(attrs.evolve(tile, width=tile.depth), warp.thread)
        self._rows, self._keys = self._first.count(0, warp.lines(0)), self._first.count(1, tile.depth)
        down = b.size("tiles", ceil_div(attention.gemm.m, tile.height), 1)
        self._part = block % parts
        self._batch, strip = _dealt(b, attention, block // parts, down)
        self._top = strip * tile.height
        self._known: dict[Var, Array] = {}
        """For each of the thread's rows, the results of the passes so far."""
        self._panels = [
            Panel(b, side, lines, depth, stages, tile.threads)
            for side, lines, depth, stages in (
                (self._first.sides[0], tile.height, attention.features, 1),
                (self._first.sides[1], tile.depth, attention.features, tile.stages),
                (self._last.sides[1], tile.width, tile.depth, tile.stages),
            )
        ]

    def write(self, partials: Mapping[Var, Array], room: int) -> None:
        """`partials` take the totals if there are several parts. `room` is the bytes of the panels."""
        b, warp, (*earlier, last) = self._b, self._warp, self._stream.passes
        with self._panels[0].filling(warp.thread, ZERO, self._corner(self._first, ZERO, ZERO), TRUE):
            tiles.commit_copies(b)
        for own in earlier:
            totals = self._take_pass(own)
            self._known |= {name: b.local(name.name, name.dtype, self._rows) for name in totals}
            with b.unrolled(i=self._rows) as (i,):
                for name, value in _results(own, {name: array[i] for name, array in totals.items()}).items():
                    self._known[name][i] = value
        totals, (mixed,) = self._take_pass(last), self._stream.product.results
        sums, by_row = totals.pop(mixed), dict[Var, Array]()
        for name, array in (totals | self._known).items():
            by_row[name] = b.shared(f"{name.name}.rows", array.dtype, warp.tile.height)
            with b.when(self._first.lane(1, warp.thread) == 0), b.unrolled(i=self._rows) as (i,):
                by_row[name][warp.line(self._first, 0, i)] = array[i]
        corner, staging = (
            self._corner(self._last, ZERO, ZERO),
            Staging(b, self._attention.gemm, self._last, warp, room),
        )
        batch = [corner[axis] for axis in self._last.product.stage.op.axis[:-2]]
        with staging.passes([sums]) as top:
            with b.when(self._parts == 1), staging.results(corner, top) as (row, column, (total,)):
                found = {name: array[row - self._top] for name, array in by_row.items()}
                self._attention.finish(b, [*batch, row, column], {**found, mixed: total})
            if partials:
                with b.when(self._parts > 1), staging.results(corner, top) as (row, column, (total,)):
                    partials[mixed][self._part, self._batch, row, column] = total
                    with b.when(column == 0):
                        for name, array in by_row.items():
                            partials[name][self._part, self._batch, row, 0] = array[row - self._top]

    def _corner(self, multiplier: Multiplier, column: Expr, term: Expr) -> dict[Expr, Expr]:
        op = multiplier.product.stage.op
        *outer, rows, columns = op.axis
        return {**point_at(outer, self._batch), rows: self._top, columns: column, op.reduce_axis[0]: term}

    def _take_pass(self, own: KeyPass) -> dict[Var, Array]:
        """Gives the totals of each of the thread's rows, and in the last pass its part of the second product."""
        b, warp, first, last, product = self._b, self._warp, self._first, self._last, self._stream.product
        (rows, keys, values), totals = self._panels, dict[RowReduction, Accumulators]()
        for each in own.with_maximum:
            shape = [self._rows, last.count(1, warp.tile.width)] if each is product else [self._rows]
            totals[each] = self._attention.totals(b, own, each, *shape)
        of_rows = [reduction for reduction in own.reductions if reduction is not product]
        has_product = len(of_rows) < len(own.reductions)
        corners = {keys: functools.partial(self._corner, first, term=ZERO)}
        corners |= {values: functools.partial(self._corner, last, ZERO)} if has_product else {}
        start = self._corner(last, ZERO, ZERO)
        span = tiles.live_steps(b, last.product.stage, start, warp.tile.depth, self._part, self._parts)
        with tiles.pipeline(b, warp, corners, *span) as (key, slot):
            nothing = tiles.identities(first.product.reduction.combiner)
            step = _Step(key, slot, accumulators(b, "scores", nothing, self._rows, self._keys)[0])
            shares = warp.share(0, rows, ZERO), self._scoring.share(1, keys, slot)
            terms = Terms(ZERO, self._attention.features, self._corner(first, key, ZERO))
            first.multiply(b, warp.thread, [step.scores], *shares, terms)
            if has_product and isinstance(last, Fragments):
                weights = b.local("weights", "float32", self._rows, self._keys)
                for holds, version in self._versions(own, step):
                    with b.when(holds):
                        self._reduce_rows(own, version, totals)
                        with self._scores(version, product.terms) as (i, j, is_key, (weight,)):
                            weights[i, j] = select(is_key, cast(weight, "float32"), constant(0, "float32"))
                (mixed,) = totals[product].arrays
                last.multiply_registers(b, warp.thread, mixed, weights, warp.share(1, values, slot))
            else:
                self._reduce_rows(own, step, totals)
                if has_product:
                    with totals[product].step() as (mixed,):
                        self._mix(step, mixed)
        for each in of_rows:
            self._join_lanes(totals[each].arrays, each.combiner)
        return {name: x for each in totals for name, x in zip(each.results, totals[each].arrays, strict=True)}

    def _versions(self, own: KeyPass, step: _Step) -> list[tuple[Expr, _Step]]:
        """Most steps lie clear of a mask's edge, and testing their keys would take longer than their products."""
        gemm, tile, key = self._attention.gemm, self._warp.tile, self._stream.key
        spans = {key: (step.start, tile.depth)}
        if len(gemm.rows) == 1:
            spans[gemm.rows[0]] = self._top, tile.height
        decided, is_clear = tests_of_positions(own, key, spans)
        if not (isinstance(gemm.k, Const) and gemm.k.value % tile.depth == 0):
            is_clear &= step.start + tile.depth <= gemm.k
        clear = attrs.evolve(step, decided=decided, powers={})
        return [(TRUE, clear)] if is_clear is TRUE else [(is_clear, clear), (~is_clear, step)]

    def _reduce_rows(self, own: KeyPass, step: _Step, totals: Mapping[RowReduction, Accumulators]) -> None:
        self._raise_maximum(own, step, totals)
        for each in (reduction for reduction in own.reductions if reduction is not self._stream.product):
            with totals[each].step() as sums, self._scores(step, [*each.terms, each.where]) as score:
                i, _, is_key, (*found, holds) = score
                self._join([array[i] for array in sums], each, found, is_key & holds)

    @contextlib.contextmanager
    def _scores(self, step: _Step, values: Sequence[Expr]) -> Iterator[tuple[Expr, Expr, Expr, list[Expr]]]:
        """Gives the two indices of each of the thread's scores, whether it has a key, and `values` there."""
        b, stream, gemm, first = self._b, self._stream, self._attention.gemm, self._first
        run, stage = first.run(1, self._scoring.lines(1)), stream.first.stage
        with b.unrolled(i=self._rows, j=self._keys // run, lane=run) as (i, j, lane):
            j = j * run + lane
            row, key = self._top + self._warp.line(first, 0, i), step.start + self._scoring.line(first, 1, j)
            point = point_at(gemm.batch, self._batch) | point_at(gemm.rows, row) | {stream.key: key}
            own = {axis: point[stream.axes[axis]] if axis in stream.axes else ZERO for axis in stage.op.axis}
            is_key = key < gemm.k if step.decided is None else TRUE
            is_inside, held = (row < gemm.m) & is_key, tiles.results_of(first.product, [step.scores[i, j]])
            (point[stream.score],) = b.evaluate(stage, stage.op.body, own, where=is_inside, held=held)
            point |= {name: array[i] for name, array in self._known.items()}
            point |= {name: array[i, j] for name, array in step.powers.items()}
            values = [substitute(value, step.decided or {}) for value in values]
            yield i, j, is_key, b.evaluate(stream.last.stage, values, point, where=is_inside)

    def _join(
        self, totals: Sequence[Load], reduction: RowReduction, values: Sequence[Expr], holds: Expr
    ) -> None:
        pairs = zip(values, tiles.identities(reduction.combiner), strict=True)
        self._b.accumulate(
            totals, reduction.combiner, [select(holds, cast(x, none.dtype), none) for x, none in pairs]
        )

    def _raise_maximum(self, own: KeyPass, step: _Step, totals: Mapping[RowReduction, Accumulators]) -> None:
        """Takes in the step's scores, scales down what rides on the maximum, and finds the step's powers."""
        if (maximum := own.maximum) is None or own.power is None:
            return
        b, (greatest,) = self._b, totals[maximum].arrays
        riders = [totals[each] for each in own.reductions if each.rides]
        exp: Callable[[Expr], Expr] = te.exp
        if isinstance(self._last, Fragments) and greatest.dtype == "float32":
            # Beside the matrix instruction these are most of the work, and halves cannot tell the quick ones' errors.
            larger = Call("quick_maximum", "float32", (*maximum.combiner.left, *maximum.combiner.right))
            maximum, exp = (
                attrs.evolve(maximum, combiner=attrs.evolve(maximum.combiner, results=(larger,))),
                _quick_exp,
            )
        before = b.local("before", greatest.dtype, self._rows)
        powers = b.local("powers", greatest.dtype, self._rows, self._keys)
        with b.unrolled(i=self._rows) as (i,):
            before[i] = greatest[i]
        with self._scores(step, [*maximum.terms, maximum.where]) as (i, j, is_key, (value, holds)):
            powers[i, j] = value
            self._join([greatest[i]], maximum, [powers[i, j]], is_key & holds)
        self._join_lanes([greatest], maximum.combiner)
        with b.unrolled(i=self._rows) as (i,):
            base = b.let("base", finite(greatest[i]))
            scale = b.let("scale", exp(before[i] - base))
            for array in (array for rider in riders for array in (*rider.arrays, *rider.lost)):
                with b.unrolled(j=int(array.merged(0).shape[0]) // self._rows) as (j,):
                    at = (i, j)[: len(array.shape)]
                    array[at] = array[at] * scale
            with b.unrolled(j=self._keys) as (j,):
                powers[i, j] = exp(powers[i, j] - base)
        step.powers[own.power] = powers

    def _mix(self, step: _Step, sums: Array) -> None:
        """Adds the step's values by their weights, which scalars take from shared memory."""
        b, warp, last, tile = self._b, self._warp, self._last, self._warp.tile
        values, terms = warp.share(1, self._panels[2], step.slot), self._stream.product.terms
        panel = Panel(b, last.sides[0], tile.height, tile.depth, 1, tile.threads)
        with self._scores(step, terms) as (i, j, is_key, (weight,)):
            (array,), at = (
                panel.arrays,
                panel.at(ZERO, warp.line(self._first, 0, i), self._scoring.line(self._first, 1, j)),
            )
            array[at] = select(is_key, cast(weight, array.dtype), constant(0, array.dtype))
        b.barrier()
        corner = self._corner(last, ZERO, step.start)
        last.multiply(
            b, warp.thread, [sums], warp.share(0, panel, ZERO), values, Terms(ZERO, tile.depth, corner)
        )

    def _join_lanes(self, arrays: Sequence[Array], combiner: te.Combiner) -> None:
        """Leaves each thread with the totals of all that share its rows."""
        b, thread, across = self._b, self._warp.thread, self._first.lanes[1]
        if "shuffle" in facts().features and all(itemsize(array.dtype) >= 4 for array in arrays):
            with b.unrolled(i=self._rows) as (i,):
                for distance in (1 << shift for shift in range(across.bit_length() - 1)):
                    b.accumulate(
                        [x[i] for x in arrays], combiner, [b.shuffle(x[i], distance) for x in arrays]
                    )
            return
        posted = [b.shared("lanes", x.dtype, self._rows, self._warp.tile.threads, phase=1) for x in arrays]
        first = thread // across * across
        with b.unrolled(i=self._rows) as (i,):
            for array, own in zip(posted, arrays, strict=True):
                array[i, thread] = own[i]
        b.barrier()
        with b.unrolled(i=self._rows) as (i,):
            for array, own in zip(posted, arrays, strict=True):
                own[i] = array[i, first]
            with b.loop("lane", across, "unrolled", start=1) as lane:
                b.accumulate([x[i] for x in arrays], combiner, [x[i, first + lane] for x in posted])
