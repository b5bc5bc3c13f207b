"""Takes a pipeline around a contraction through the cache a block at a time, where its stages would not fit."""

import functools
import itertools
import math
from collections.abc import Sequence

from genericfunc import GenericFunc
from schedules import analysis, dtypes
from schedules.analysis import Contraction, Cut, Pipeline, estimate, trip_count
from schedules.te import Axis, Read, Schedule, Stage
from targets import facts
from targets.cpu.injective import LARGEST_SQUARE
from targets.cpu.panels import panel_bytes
from targets.cpu.widths import lanes_for, last_cache, second_cache

_LENGTHS = sorted(odd << power for odd in (1, 3, 5) for power in range(11))
_MOST_TRIES = 4
_MOST_BLOCKS = 1 << 14  # Along one axis.
_MOST_BYTES = 7 << 18  # Of a task's 2 MB of stack.
# Cycles to write a byte and read it again: in the second cache, in the last, and in memory.
_NEAR, _FAR, _MEMORY = 0.03, 0.1, 0.5
_SHARED = 0.2  # The least, where one kernel writes it and the next, on any core, reads it.
_ROW_CYCLES, _SPARE_ROWS, _BLOCK_CYCLES = 60, 2, 2000


def arrange_blocks(s: Schedule, product: Stage) -> bool:
    """Whether it has arranged `product` and the stages around it."""
    if product.block_rank:
        return False
    for pipeline in itertools.islice(analysis.match_pipelines(s, product), _MOST_TRIES):
        if _stored_bytes(pipeline) <= second_cache(facts()) * facts().cores:
            break
        if lengths := _best_lengths(pipeline):
            _arrange(s, pipeline, lengths)
            return True
    return False


def _arrange(s: Schedule, pipeline: Pipeline, lengths: dict[Axis, int]) -> None:
    if pipeline.consumer.op.reduction is not None:
        pipeline = pipeline.with_copy()
    consumer, pattern = pipeline.consumer, analysis.access_pattern(s, pipeline.consumer)
    axes = pattern.in_memory_order(consumer.op.axis)
    cuts = [pipeline.cut(axis, lengths[axis]) for axis in axes if axis in lengths]
    blocks, stages = pipeline.block([cut for cut in cuts if cut])
    across = _along_producers(s, consumer, stages)
    inner = (loop for loop in consumer.leaf_iter_vars if loop not in set(blocks))
    within = dict(zip(consumer.op.axis, inner, strict=True))
    consumer.reorder(*blocks, *(within[axis] for axis in axes))
    if across is None or across is axes[-1]:
        consumer.vectorize(within[axes[-1]])
    else:
        _transpose(consumer, [within[axis] for axis in axes], within[across], within[across])
    consumer.parallel(task := consumer.fuse(*blocks))
    for stage in (stage for stage in stages if stage.op.reduction is None):
        pattern, own = analysis.access_pattern(s, stage), stage.op.axis[stage.block_rank :]
        if len(pattern.reads) == 1 and (across := pattern.crossing(own[-1], own[:-1])) is not None:
            _transpose(stage, own, across, own[-1])
    _attach(s, stages, consumer, task)


def _along_producers(s: Schedule, consumer: Stage, stages: Sequence[Stage]) -> Axis | None:
    """The consumer's axis that runs along the memory of the largest of `stages` that it reads."""
    sizes = {tensor: _points(stage) for stage in stages for tensor in stage.destinations}
    read = max(analysis.stored_reads(s, consumer), key=lambda read: sizes.get(read.tensor, 0))
    moving = (
        axis for index in reversed(read.operands) for axis in consumer.op.axis if axis in index.variables
    )
    return next((axis for axis in moving if trip_count([axis]) > 1), None)


def _transpose(stage: Stage, axes: Sequence[Axis], across: Axis, far: Axis) -> None:
    """In squares that registers hold. The large array jumps along `far`, so it is taken a few rows at a time."""
    side = min(lanes_for([stage.destinations[0].dtype], facts()), LARGEST_SQUARE)
    parts = {axis: stage.split(axis, side) for axis in (across, axes[-1])}
    order = sorted(axes, key=lambda axis: 0 if axis is far else 2 if axis in parts else 1)
    stage.reorder(*(parts.get(axis, [axis])[0] for axis in order), *(inner for _, inner in parts.values()))
    stage.vectorize(parts[axes[-1]][1])


def _attach(s: Schedule, stages: Sequence[Stage], consumer: Stage, loop: Axis) -> None:
    """Hands `stages` to the hooks, and attaches them, with any that those add behind them, to a loop of a task."""
    for stage in stages:
        if analysis.match_contraction(s, stage):
            GenericFunc.get("schedule_contraction_from_existing")(s, stage.op.output(0))
    for stage in reversed(stages):
        if analysis.is_unscheduled(stage) and analysis.match_chain(s, stage).reductions:
            GenericFunc.get("schedule_reduce_from_existing")(s, stage.op.output(0))
    inside = {*stages, *(later for stage in stages for later in analysis.dependents_of(s, stage))}
    for stage in s.stages[: s.stages.index(consumer)]:
        if stage in inside and analysis.is_unscheduled(stage):
            GenericFunc.get("schedule_injective_from_existing")(s, stage.op.output(0))
        if stage in inside and not stage.is_inlined and stage.attachment is None:
            stage.marks = {axis: mark for axis, mark in stage.marks.items() if mark != "parallel"}
            stage.compute_at(consumer, loop)


def _stored_bytes(pipeline: Pipeline) -> int:
    """What the producers would write without blocks. A reduction that has an epilogue writes nothing."""
    stored = (stage for stage in pipeline.producers if _epilogue(pipeline, stage) is None)
    return sum(_points(stage) * _element_bytes(stage) for stage in stored)


def _epilogue(pipeline: Pipeline, stage: Stage) -> Stage | None:
    (reader, _), *others = pipeline.producers[stage]
    is_alike = (
        stage.op.reduction is not None and reader.op.reduction is None and _points(reader) == _points(stage)
    )
    return reader if is_alike and not others else None


def _points(stage: Stage) -> int:
    return math.prod(map(_length, stage.op.axis))


def _fastest_axis(stage: Stage) -> Axis:
    """The one that runs along the memory of its result."""
    strides = stage.destinations[0].strides
    places = sorted(
        range(len(strides)), key=lambda at: (trip_count([stage.op.axis[at]]) == 1, estimate(strides[at]))
    )
    fastest: Axis = stage.op.axis[places[0]]
    return fastest


def _length(axis: Axis) -> int:
    """A batch of any size may be one sample, which must keep the threads busy too."""
    return 1 if axis.extent.variables else estimate(axis.extent)


def _element_bytes(stage: Stage) -> int:
    return sum(dtypes.bits(tensor.dtype) for tensor in stage.destinations) // 8


def _best_lengths(pipeline: Pipeline) -> dict[Axis, int]:
    """The block's length along each axis that is cut. Empty if whole stages are estimated to be as fast."""
    options: list[list[Cut | None]] = []
    for axis in pipeline.consumer.op.axis:
        size = estimate(axis.extent)
        even = (-(-size // (parts * unit)) * unit for parts in (2, 3) for unit in (1, 4))
        lengths = sorted(length for length in {*_LENGTHS, *even} if size // _MOST_BLOCKS <= length < size)
        cuts = [cut for length in lengths if (cut := pipeline.cut(axis, length))]
        options.append([*cuts] if axis.extent.variables else [*cuts, None])
    if not all(options):
        return {}
    model = _Model(pipeline)

    @functools.cache
    def cycles(places: tuple[int, ...]) -> float:
        return model.cycles([cuts[place] for cuts, place in zip(options, places, strict=True)])

    def moved(places: tuple[int, ...], axis: int, place: int) -> tuple[int, ...]:
        return (*places[:axis], place, *places[axis + 1 :])

    # The smallest block grows along whichever axis is best, until it has no room. Then each axis is tried afresh.
    best = grown = (0,) * len(options)
    while larger := [
        moved(grown, axis, at + 1) for axis, at in enumerate(grown) if at + 1 < len(options[axis])
    ]:
        best = min(best, grown := min(larger, key=cycles), key=cycles)
    for axis in [*range(len(options))] * 2:
        best = min((moved(best, axis, place) for place in range(len(options[axis]))), key=cycles)
    chosen = (cuts[place] for cuts, place in zip(options, best, strict=True))
    return {cut.axis: cut.length for cut in chosen if cut} if cycles(best) < model.unblocked() else {}


class _Model:
    """Estimates the cycles of a pipeline: its arithmetic, its short loops, and the bytes that it moves."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._facts = pipeline, facts()
        self._stages = [pipeline.consumer, *pipeline.producers]
        self._products = {
            stage: analysis.match_contraction(pipeline.schedule, stage) for stage in self._stages
        }
        self._lanes = lanes_for([pipeline.consumer.destinations[0].dtype], self._facts)
        self._room = _MOST_BYTES - sum(map(panel_bytes, filter(None, self._products.values())))
        self._inner = {tensor for stage in pipeline.producers for tensor in stage.destinations}
        self._stored = {
            stage for stage in pipeline.producers if _epilogue(pipeline, stage) in (None, pipeline.consumer)
        }
        self._stored.update([pipeline.consumer] if pipeline.consumer.op.reduction is not None else [])
        self._reads: dict[Stage, list[Read]] = {}
        self._last: dict[Stage, Axis] = {}
        self._outside: dict[Stage, Axis] = {}
        """For a stage that moves data in or out, the axis that runs along the large array."""
        self._work: dict[Stage, float] = {}
        for stage in self._stages:
            self._reads[stage] = analysis.stored_reads(pipeline.schedule, stage)
            self._last[stage] = last = _fastest_axis(stage)
            if stage is pipeline.consumer:
                self._outside[stage] = last
            elif not self._products[stage] and self._inner.isdisjoint(
                read.tensor for read in self._reads[stage]
            ):
                others = [axis for axis in stage.op.axis if axis is not last]
                across = analysis.access_pattern(pipeline.schedule, stage).crossing(last, others)
                self._outside[stage] = last if across is None else across
            terms = trip_count(stage.op.reduce_axis) if analysis.has_fixed_ranges(stage) else 0
            additions = terms if self._products[stage] else terms * 2 + 4
            self._work[stage] = analysis.arithmetic_cycles(additions, self._lanes)

    def unblocked(self) -> float:
        stored = _stored_bytes(self._pipeline)
        whole = ({axis: _length(axis) for axis in stage.op.axis} for stage in self._stages)
        return sum(map(self._stage_cycles, self._stages, whole)) + stored * max(self._rate(stored), _SHARED)

    def cycles(self, choices: Sequence[Cut | None]) -> float:
        cuts, consumer = [cut for cut in choices if cut], self._pipeline.consumer
        lengths = {(consumer, cut.axis): cut.length for cut in cuts}
        lengths |= {key: window.length for cut in cuts for key, window in cut.windows.items()}
        if not cuts or len(lengths) < sum(len(cut.windows) + 1 for cut in cuts):  # Two cuts share an axis.
            return math.inf
        cycles, stored = float(_BLOCK_CYCLES), 0
        for stage in self._stages:
            if any(axis.extent.variables and (stage, axis) not in lengths for axis in stage.op.axis):
                return math.inf
            own = {axis: lengths.get((stage, axis)) or estimate(axis.extent) for axis in stage.op.axis}
            cycles += self._stage_cycles(stage, own)
            if stage in self._stored:
                stored += math.prod(own.values()) * _element_bytes(stage)
        cycles += stored * self._rate(stored)
        blocks = math.prod(-(-_length(cut.axis) // cut.length) for cut in cuts)
        # The threads wait for whichever takes the last block. Too large a block is bad, but may be on the way.
        return cycles * (blocks + self._facts.cores - 1) * (1 if stored <= self._room else stored)

    def _stage_cycles(self, stage: Stage, lengths: dict[Axis, int]) -> float:
        points, row = math.prod(lengths.values()), max(lengths[self._last[stage]], 1)
        cycles = points / row * (row + -row % self._lanes) * self._work[stage]
        if stage in self._outside:
            cycles += points / max(lengths[self._outside[stage]], 1) * _ROW_CYCLES
        if (product := self._products[stage]) is not None:
            cycles += self._fetching(product, lengths, points)
        return cycles

    def _fetching(self, product: Contraction, lengths: dict[Axis, int], points: int) -> float:
        """Each block fetches or packs both operands again, which a short side does not repay."""
        terms, size = product.reduction.axes, _element_bytes(product.stage)
        cycles = 0.0
        for side, other in (product.sides, product.sides[::-1]):
            elements = points / max(math.prod(lengths[axis] for axis in side), 1)
            cycles += elements * (_SPARE_ROWS * self._work[product.stage] + trip_count(terms) * size * _NEAR)
            for read in self._reads[product.stage]:
                if read.tensor not in self._inner and not read.variables.isdisjoint(other):
                    whole = math.prod(length for length in read.tensor.shape if type(length) is int)
                    part = whole * elements / max(_points(product.stage) / math.prod(map(_length, side)), 1)
                    cycles += part * size * self._rate(whole * size) / 2
        return cycles

    def _rate(self, size: int) -> float:
        """For data of so many bytes."""
        if size <= second_cache(self._facts) * 3 // 4:
            return _NEAR
        return _FAR if size <= last_cache(self._facts) // 4 else _MEMORY
