"""Rewrites the stages behind a consumer so that they can be computed one block of it at a time, in the cache.

Each stage gains leading axes that pick a block, and keeps along its own axes only the window that this block needs.
Windows overlap where a reader slides over its input, and that part is computed twice. The last window is moved
inward, so all have one size and no stage but the consumer has a tail.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np
import numpy.typing as npt

from schedules.analysis.access import access_pattern, expanded, trip_count
from schedules.analysis.axes import ceil_div, new_axis
from schedules.analysis.constants import Floats, constant_tensors
from schedules.analysis.contraction import match_contraction
from schedules.analysis.reduction import (
    distance_along,
    has_fixed_ranges,
    is_unscheduled,
    readers_of,
    stored_reads,
)
from schedules.ir.cost import estimate
from schedules.ir.expr import Axis, Call, Const, Expr, Read, reads_in, rewrite, substitute, substituter
from schedules.ir.operations import constant
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import apply, convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.lowering.bounds import within_axes
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, Tensor

_SMALL = 4  # A stage that is so many times smaller than the consumer costs little to keep whole.

Integers = npt.NDArray[np.int64]


class Window(NamedTuple):
    """What each block needs of one axis."""

    starts: Integers
    length: int


@attrs.frozen(eq=False)
class Cut:
    """One axis of a pipeline's consumer, cut into blocks of `length`."""

    axis: Axis
    length: int
    windows: Mapping[tuple[Stage, Axis], Window]
    """The axes of producers, of which a block needs only a part."""


class _Index(NamedTuple):
    """Indices from ``base + least`` to ``base + most``, in a reader whose axes have these `ranges`."""

    reader: Stage
    ranges: Ranges
    base: Polynomial
    least: int
    most: int


@attrs.frozen(eq=False)
class Pipeline:
    """A consumer, with the stored stages that serve nothing else. `match_pipelines` makes it."""

    schedule: Schedule
    """The schedule that it is in."""
    consumer: Stage
    """The last stage."""
    producers: Mapping[Stage, Sequence[tuple[Stage, Read]]]
    """Each with its readers and their reads. Readers come first."""

    def cut(self, axis: Axis, length: int) -> Cut | None:
        """The windows of blocks of this length; None unless every producer has some, at even steps."""
        size = estimate(axis.extent)
        if length >= size or (axis.extent.variables and length > 1):
            return None
        starts = np.arange(0, size, length)
        spans = {self.consumer: {axis: (starts, np.minimum(starts + length, size) - 1)}}
        windows = {}
        for stage in self.producers:
            spans[stage] = {}
            for own in stage.op.axis:
                if (window := _window(own, axis, self._indices[stage, own], spans)) is not None:
                    windows[stage, own] = window
                    spans[stage][own] = window.starts, window.starts + window.length - 1
            if not spans[stage]:
                return None
        return Cut(axis, length, windows)

    @functools.cached_property
    def _indices(self) -> dict[tuple[Stage, Axis], list[_Index]]:
        """How each axis of each producer is read. Of indices that differ by a constant, the extremes will do."""
        found = {}
        ranges = {
            stage: within_axes(Ranges(), [*stage.op.axis, *stage.op.reduce_axis])
            for stage in (self.consumer, *self.producers)
        }
        for stage, uses in self.producers.items():
            for place, axis in enumerate(stage.op.axis):
                offsets = defaultdict(set)
                for reader, index in {(reader, read.operands[place]) for reader, read in uses}:
                    offset = (position := Polynomial.of(index)).terms.get((), 0)
                    offsets[reader, position - offset].add(offset)
                found[stage, axis] = [
                    _Index(reader, ranges[reader], base, min(some), max(some))
                    for (reader, base), some in offsets.items()
                ]
        return found

    def with_copy(self) -> Pipeline:
        """Moves the consumer's work to a new producer, which leaves its own loops free to hold the others."""
        op = self.consumer.op
        axes = [new_axis(axis.name, axis.extent) for axis in op.axis]
        worked = _moved(op, f"{op.name}.block", axes, op.body, dict(zip(op.axis, axes, strict=True)))
        worked = attrs.evolve(worked, strides=op.strides).declared()
        self.schedule.insert(worked, before=self.consumer)
        copy = op.with_body(tuple(Read(tensor, op.axis) for tensor in worked.outputs))
        self.schedule.replace(self.consumer, copy)
        return _pipeline(self.schedule, self.consumer)

    def block(self, cuts: Sequence[Cut]) -> tuple[list[Axis], list[Stage]]:
        """Rewrites the stages. Gives the consumer's loops over blocks, and the new producers in order.

        Arrange those as any others, and then attach them inside the loops.
        """
        blocked: dict[Tensor, _Blocked] = {}
        made = []
        for stage in reversed(list(self.producers)):
            made.append(self._blocked(stage, cuts, blocked))
        consumer = self.consumer
        block = [cut.axis // cut.length for cut in cuts]
        body = _reading(expanded(self.schedule, consumer.op.body), blocked, block)
        _retire(self.schedule, consumer, body)
        for stage in self.producers:  # What is left of each checks its reads, and nothing reads it.
            _retire(self.schedule, stage, [constant(0, tensor.dtype) for tensor in stage.destinations])
            stage.compute_inline()
        return [consumer.split(cut.axis, cut.length)[0] for cut in cuts], made

    def _memory_order(self, stage: Stage) -> list[int]:
        """The places of its axes, the slowest first. A reduction with no layout of its own suits its neighbours."""
        op, places = stage.op, list(range(len(stage.op.axis)))
        if op.strides is not None:
            return sorted(places, key=lambda place: -estimate(convert(op.strides[place])))
        if op.reduction is None or not has_fixed_ranges(stage):
            return places
        if match_contraction(self.schedule, stage) is None:  # Vectors must run along its input.
            pattern = access_pattern(self.schedule, stage)
            return sorted(
                places, key=lambda place: -distance_along(pattern, op.axis[place]) if pattern.reads else 0
            )
        reader, read = self.producers[stage][0]
        if reader is self.consumer:  # That transposes well.
            return places
        fastest = reader.op.axis[self._memory_order(reader)[-1]]
        return sorted(places, key=lambda place: fastest in read.operands[place].variables)

    def _blocked(self, stage: Stage, cuts: Sequence[Cut], blocked: dict[Tensor, _Blocked]) -> Stage:
        op = stage.op
        block = [new_axis(f"{cut.axis.name}.block", ceil_div(cut.axis.extent, cut.length)) for cut in cuts]
        windows = {
            place: (at, cut.windows[stage, axis])
            for at, cut in enumerate(cuts)
            for place, axis in enumerate(op.axis)
            if (stage, axis) in cut.windows
        }
        order = self._memory_order(stage)
        axes, point = [], dict[Expr, Expr]()
        for place in order:
            axis = op.axis[place]
            axes.append(new_axis(axis.name, windows[place][1].length if place in windows else axis.extent))
            point[axis] = axes[-1]
            if place in windows:
                point[axis] += _start(windows[place][1], block[windows[place][0]])
        body = expanded(self.schedule, op.body)
        moved = _moved(
            op, op.name, [*block, *axes], body, point, lambda values: _reading(values, blocked, block)
        )
        new = self.schedule.insert(moved.declared(), before=stage, scope="local")
        new.is_derived, new.block_rank = True, len(block)
        for old, tensor in zip(stage.destinations, new.destinations, strict=True):
            blocked[old] = _Blocked(tensor, order, windows)
        return new


def match_pipelines(schedule: Schedule, producer: Stage) -> Iterator[Pipeline]:
    """The pipelines that `producer` is in, the longest first. No stage of them has been given a directive."""
    for consumer in reversed(schedule.stages[schedule.stages.index(producer) :]):
        is_free = is_unscheduled(consumer) and not consumer.block_rank and consumer.op.axis
        is_last = consumer.is_output or (
            is_free and consumer.op.reduction is None
        )  # Else it has an epilogue.
        if is_free and is_last and _can_move(schedule, consumer):
            pipeline = _pipeline(schedule, consumer)
            if pipeline.producers and producer in (consumer, *pipeline.producers):
                yield pipeline


def _pipeline(schedule: Schedule, consumer: Stage) -> Pipeline:
    """A constant, or a small table that comes straight from the inputs, stays whole and is left out."""
    readers, constants = readers_of(schedule), constant_tensors(schedule)
    stored = {tensor for stage in schedule.stages if not stage.is_inlined for tensor in stage.destinations}
    producers: dict[Stage, list[tuple[Stage, Read]]] = {}
    for stage in reversed(schedule.stages[: schedule.stages.index(consumer)]):
        uses = [(reader, read) for reader, read in readers[stage] if read is not None]
        is_inside = all(reader is consumer or reader in producers for reader, _ in uses)
        is_free = is_unscheduled(stage) and not stage.is_output and not stage.block_rank
        is_small = trip_count([*stage.op.axis, *stage.op.reduce_axis]) * _SMALL <= trip_count(
            consumer.op.axis
        )
        is_table = is_small and stored.isdisjoint(read.tensor for read in stored_reads(schedule, stage))
        is_whole = is_table or not stage.op.axis or constants.issuperset(stage.destinations)
        is_inside = is_inside and 0 < len(uses) == len(readers[stage])
        if is_inside and is_free and not is_whole and _can_move(schedule, stage):
            producers[stage] = uses
    return Pipeline(schedule, consumer, producers)


def _can_move(schedule: Schedule, stage: Stage) -> bool:
    """An index from data is checked by the stage that was declared with it."""
    reads = reads_in(*stage.op.expressions, *expanded(schedule, stage.op.expressions))
    ranges = [end for axis in stage.op.reduce_axis for end in (axis.start, axis.extent)]
    is_plain = all(a is b for a, b in zip(ranges, expanded(schedule, ranges), strict=True))
    is_plain = is_plain and stage.mask is None
    return is_plain and not any(index.reads for read in reads for index in read.operands)


_Spans = Mapping[Axis, tuple[Integers, Integers]]
"""The first and the last value that some axes take in each block."""


def _window(axis: Axis, cut: Axis, indices: Sequence[_Index], spans: Mapping[Stage, _Spans]) -> Window | None:
    """None if a block needs all of `axis`, or if where it starts has no simple formula."""
    if any(index.base.variables.isdisjoint(spans[index.reader]) for index in indices):
        return None
    is_alike = axis.extent is cut.extent and all(
        isinstance((index.base + index.least).expr(), Axis) and not index.most for index in indices
    )
    if (axis.extent.variables or cut.extent.variables) and not is_alike:  # The numbers are only estimates.
        return None
    size, firsts, lasts = estimate(axis.extent), [], []
    for index in indices:
        first, last = _reach(index.base, spans[index.reader], index.ranges)
        firsts.append(first + index.least)
        lasts.append(last + index.most)
    ends = functools.reduce(np.minimum, firsts), functools.reduce(np.maximum, lasts)
    first, last = np.clip(ends, 0, size - 1).astype(np.int64)
    length = int((last - first).max()) + 1
    window = Window(np.minimum(first, size - length), length)
    step, offset = _line(window)
    evenly = np.clip(np.arange(len(first)) * step + offset, window.starts[0], window.starts[-1])
    return window if length < size and np.array_equal(evenly, window.starts) else None


def _reach(index: Expr | Polynomial, spans: _Spans, ranges: Ranges) -> tuple[Floats, Floats]:
    """Bounds on `index` in each block. They are floats, since they may be infinite."""
    blocks = len(next(iter(spans.values()))[0])
    low, high = np.zeros(blocks), np.zeros(blocks)
    for monomial, coefficient in Polynomial.of(index):
        ends: Sequence[npt.ArrayLike]
        match monomial:
            case (Axis() as axis,) if axis in spans:
                ends = spans[axis]
            case (Call("floor_divide", (dividend, Const(divisor))),) if divisor > 0:
                ends = [np.floor(np.divide(end, divisor)) for end in _reach(dividend, spans, ranges)]
            case _:
                ends = ranges.interval(Polynomial([(monomial, 1)]))
        least, most = (np.multiply(end, float(coefficient)) for end in ends[:: 1 if coefficient > 0 else -1])
        low, high = low + least, high + most
    return low, high


def _line(window: Window) -> tuple[int, int]:
    """The step from one block's start to the next, and where the first would start were it not moved inward."""
    steps = window.starts[1:] - window.starts[:-1]
    at = int(steps.argmax())
    return int(steps[at]), int(window.starts[at] - steps[at] * at)


def _start(window: Window, block: Expr) -> Expr:
    """The common factor stands outside the clamps, so that a reader's start cancels against its producer's."""
    (step, offset), first, last = _line(window), int(window.starts[0]), int(window.starts[-1])
    unit = math.gcd(step, offset - first, last - first) or 1
    start = block * (step // unit) + (offset - first) // unit
    if offset < first:
        start = apply("maximum", start, 0)
    if step * (len(window.starts) - 1) + offset > last:
        start = apply("minimum", start, (last - first) // unit)
    return start * unit + first


class _Blocked(NamedTuple):
    """What replaces a producer's tensor."""

    tensor: Tensor
    order: Sequence[int]
    """The old axis behind each new one, after those of the block."""
    windows: Mapping[int, tuple[int, Window]]
    """By old axis, the cut that narrows it."""


def _reading(values: Sequence[Expr], blocked: Mapping[Tensor, _Blocked], block: Sequence[Expr]) -> list[Expr]:
    def redirect(node: Expr) -> Expr:
        if not isinstance(node, Read) or node.tensor not in blocked:
            return node
        tensor, order, windows = blocked[node.tensor]
        indices = list(node.operands)
        for place, (at, window) in windows.items():
            indices[place] = Simplifier()(indices[place] - _start(window, block[at]))
        return Read(tensor, (*block, *(indices[place] for place in order)))

    done: dict[Expr, Expr] = {}
    return [rewrite(value, redirect, done) for value in values]


def _moved(
    op: ComputeOp,
    name: str,
    axes: Sequence[Axis],
    body: Sequence[Expr],
    point: Mapping[Expr, Expr],
    finish: Callable[[Sequence[Expr]], Sequence[Expr]] = list,
) -> ComputeOp:
    """`body` at `point`, over new `axes`. The ranges of a reduction move too, since they may depend on the point."""
    values = dict(point)
    reduced = []
    for axis in op.reduce_axis:
        start, extent = map(
            Simplifier(), finish([substitute(end, values) for end in (axis.start, axis.extent)])
        )
        reduced.append(Axis(axis.name, start, extent, "reduce"))
        values[axis] = reduced[-1]
    if op.reduction is None:
        body = finish(list(map(substituter(values), body)))
    else:
        operands = finish(list(map(substituter(values), body[0].operands)))
        body = op.reduction.combiner.over(tuple(reduced), tuple(operands))
    return ComputeOp(name=name, tag=op.tag, axis=tuple(axes), reduce_axis=tuple(reduced), body=tuple(body))


def _retire(schedule: Schedule, stage: Stage, body: Sequence[Expr]) -> None:
    """Gives `stage` another body. The reads of the one that it was declared with are what is checked."""
    stage.replaced, stage.is_derived = stage.replaced if stage.is_derived else stage.op, True
    schedule.replace(stage, stage.op.with_body(tuple(body)))
