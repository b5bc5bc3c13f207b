"""Finds stages that read each other through small windows, as the steps of an image pipeline do."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from schedules.analysis.access import in_the_interior, trip_count
from schedules.analysis.reduction import has_fixed_ranges, is_unscheduled, stored_reads
from schedules.ir.expr import (
    ONE,
    TRUE,
    Axis,
    Call,
    Combiner,
    Const,
    Expr,
    Read,
    axes_in,
    reads_in,
    rewrite,
    substituter,
    variables_in,
    walk,
)
from schedules.ir.operations import call, cast, select
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.ir.ranges import Ranges
from schedules.lowering.bounds import on_arrays, paths_to, within_axes
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, Tensor

_MOST_CHANNELS, _SHORTEST_ROW = 4, 16
_WIDEST_WINDOW = 48  # Past this, the overlap between tiles costs more than storing a stage does.
_DEEPEST = (
    10  # Members with windows. More would save little memory traffic, and make a kernel slow to compile.
)
_MOST_TRIED = 1 << 16
_LONGEST_CHAIN = 8  # Of terms that are joined one after another, each waiting for the last.


@attrs.frozen
class Window:
    """What index `i` of an axis needs of another stage: from ``stride * i + low`` to ``stride * i + high``."""

    stride: int
    low: int
    high: int

    def length(self, points: int) -> int:
        """How many elements so many neighbouring indices need."""
        return self.stride * (points - 1) + self.high - self.low + 1


@attrs.frozen(eq=False)
class Stencil:
    """A stage with those that only it needs, each near its own position. `match_stencil` makes it."""

    consumer: Stage
    """The stage whose loops are to hold the others."""
    row_axis: int
    """The place of the axis along which rows run: the last, or the one before a pixel's few channels."""
    members: dict[Stage, list[Window | None]]
    """The other stages, inlined or not, readers first.

    Each has a window for each of the consumer's axes up to `row_axis`. Only the last may be None, for whole rows.
    """
    stored: frozenset[Stage]
    """Members not to inline. A condition protects them from points outside, where their own windows may not hold."""

    def attach(self, member: Stage, loop: Axis, blocks: Sequence[tuple[Expr, int]]) -> None:
        """Computes `member` in each trip of the consumer's `loop`, for the points that the trip covers.

        `blocks` has the first of those, and their number, along each of the leading axes that has a window.
        """
        member.compute_at(self.consumer, loop)
        for place, (window, (first, count)) in enumerate(zip(self.members[member], blocks, strict=False)):
            if window is not None:
                member.known_spans[place] = window.stride * first + window.low, window.length(count)


def has_windows(schedule: Schedule) -> bool:
    """A quick test that some stage of `schedule` may belong to a stencil."""
    free = [stage for stage in schedule.stages if _is_free(stage)]
    readers = Counter(tensor for stage in free for tensor in stage.op.input_tensors)
    if any(map(_reads_a_window, free)):
        return True
    return max(readers.values(), default=0) > 1 and any(_slices_a_window(schedule, stage) for stage in free)


def match_stencil(schedule: Schedule, consumer: Stage) -> Stencil | None:
    """The stencil that ends in `consumer`, whether its stages reduce over their windows or write them out."""
    if consumer.is_inlined or not _is_free(consumer) or not consumer.op.axis:
        return None
    axes = consumer.op.axis
    has_channels = len(axes) > 1 and _is_few(axes[-1]) and trip_count([axes[-2]]) >= _SHORTEST_ROW
    row_axis = len(axes) - 1 - has_channels
    windows: dict[Stage, list[Window | None]] = {consumer: [Window(1, 0, 0)] * (row_axis + 1)}
    users: dict[Tensor, list[Stage]] = defaultdict(list)
    depth = 0
    for stage in reversed(schedule.stages):
        for tensor in stage.op.input_tensors:
            users[tensor].append(stage)
        readers = [reader for tensor in stage.destinations for reader in users[tensor]]
        is_private = readers and all(reader in windows for reader in readers) and not stage.is_output
        if is_private and _is_free(stage) and len(stage.op.axis) > row_axis and depth < _DEEPEST:
            found = [_window(stage, readers, windows, place) for place in range(row_axis + 1)]
            if all(found[: max(row_axis, 1)]):
                windows[stage] = found
                depth += _reads_a_window(stage) or _slices_a_window(schedule, stage)
    sliding = [stage for stage in windows if _reads_a_window(stage) or _slices_a_window(schedule, stage)]
    if not sliding:
        return None
    if len(sliding) == 1:
        # A pool or a depthwise convolution is a reduction like any other, and one plain stage needs no more either.
        is_image = (has_channels and axes[-1].extent is not ONE) or any(map(has_edges, windows))
        if not (len(windows) > 1 if sliding[0].op.reduction is None else is_image):
            return None
    del windows[consumer]
    return Stencil(
        consumer, row_axis, windows, frozenset(filter(has_edges, _protected([consumer, *windows])))
    )


def unroll_reduction(schedule: Schedule, stage: Stage, *, has_fma: bool) -> None:
    """Writes out a reduction whose ranges are constant, which makes its stage elementwise.

    With `has_fma`, a product joins a sum with one rounding, as it would in an accumulator.
    """
    reduction, combiner = stage.op.reduction, stage.op.reduction.combiner
    types = [variable.dtype for variable in combiner.left]
    terms = [
        [
            select(counts, value, identity)
            for value, identity in zip(map(cast, sources, types), combiner.identities, strict=True)
        ]
        for counts, *sources in _at_each_point(reduction.axes, [reduction.where, *reduction.sources])
    ]
    terms.insert(0, list(map(cast, reduction.initial, types)))
    chains = [terms[at : at + _LONGEST_CHAIN] for at in range(0, len(terms), _LONGEST_CHAIN)]
    totals = _joined(combiner, [_joined(combiner, chain, has_fma) for chain in chains], has_fma)
    body = tuple(cast(total, value.dtype) for total, value in zip(totals, stage.op.body, strict=True))
    schedule.replace(stage, stage.op.with_body(body))


def _joined(combiner: Combiner, terms: Sequence[list[Expr]], has_fma: bool) -> list[Expr]:
    totals, *others = terms
    for term in others:
        match term:
            case [Call("multiply", factors) as product] if (
                has_fma and combiner.is_sum and "float" in product.dtype
            ):
                totals = [call("fma", product.dtype, *factors, totals[0])]
            case _:
                totals = combiner.join(totals, term)
    return totals


def _is_few(axis: Axis) -> bool:
    return isinstance(axis.extent, Const) and axis.extent.value <= _MOST_CHANNELS


def _is_free(stage: Stage) -> bool:
    """Whether it is elementwise or reduces over a window, lies in row-major order, and has no loops arranged."""
    if type(stage.op) is not ComputeOp or stage.op.strides is not None or stage.op.time is not None:
        return False
    if stage.mask is not None or stage.block_rank:  # A contraction's normal form, or a part of one's kernel.
        return False
    is_window = stage.op.reduction is None or (
        has_fixed_ranges(stage) and _reads_a_window(stage) and _is_local(stage)
    )
    return (stage.is_inlined or is_unscheduled(stage)) and is_window


def _is_local(stage: Stage) -> bool:
    """Whether its reduction sweeps no long axis whole, as the statistics of a group of channels do."""
    indices = (index for read in reads_in(*stage.op.body) for index in read.operands)
    sliding = variables_in(*(index for index in indices if not index.variables.isdisjoint(stage.op.axis)))
    return all(_is_few(axis) for axis in stage.op.reduce_axis if axis not in sliding)


def _slices_a_window(schedule: Schedule, stage: Stage) -> bool:
    """Whether it reads one through inlined stages, as a sum of shifted slices does."""
    is_elementwise = not stage.is_inlined and stage.op.reduction is None
    return is_elementwise and _reads_a_window(stage, stored_reads(schedule, stage))


def _reads_a_window(stage: Stage, reads: Sequence[Read] = ()) -> bool:
    """Whether one point reads several elements of a tensor that lie along one of the stage's own axes."""
    indices: dict[object, set[Expr]] = defaultdict(set)
    for read in reads or reads_in(*stage.op.body):
        for place, index in enumerate(read.operands):
            spatial = index.variables.intersection(stage.op.axis)
            if len(spatial) == 1 and not index.reads:
                if not index.variables.isdisjoint(stage.op.reduce_axis):
                    return True
                indices[read.tensor, place, spatial].add(index)
    return any(len(found) > 1 for found in indices.values())


def has_edges(stage: Stage) -> bool:
    """Whether it clamps, reflects or wraps an index."""
    nodes = walk(*(index for read in reads_in(*stage.op.body) for index in read.operands))
    return any(in_the_interior(node) is not node for node in nodes)


def _protected(stages: list[Stage]) -> list[Stage]:
    """Those of `stages`, which come readers first, that are needed only under some condition somewhere."""
    tensors: set[Tensor] = set()
    found = []
    for stage in stages:
        if is_protected := not tensors.isdisjoint(stage.destinations):
            found.append(stage)
        reduction, paths = stage.op.reduction, paths_to(stage.op.body)
        is_protected = is_protected or (reduction is not None and reduction.where is not TRUE)
        tensors.update(read.tensor for read in reads_in(*stage.op.body) if is_protected or any(paths[read]))
    return found


def _window(
    stage: Stage, readers: list[Stage], windows: dict[Stage, list[Window | None]], place: int
) -> Window | None:
    """What the consumer needs along one axis of `stage`, through all its readers."""
    found = []
    for reader in readers:
        if (outer := windows[reader][place]) is None:
            return None
        for read in (read for read in reads_in(*reader.op.body) if read.tensor in stage.destinations):
            if (own := _window_of(read, reader.op, place)) is None:
                return None
            ends = own.stride * outer.low + own.low, own.stride * outer.high + own.high
            found.append(Window(own.stride * outer.stride, *ends))
    if len({window.stride for window in found}) != 1:
        return None
    whole = Window(found[0].stride, min(each.low for each in found), max(each.high for each in found))
    return whole if whole.length(1) <= _WIDEST_WINDOW else None


def _window_of(read: Read, op: ComputeOp, place: int) -> Window | None:
    axis, index = op.axis[place], read.operands[place]
    if index is axis or (axis.extent is ONE and convert(read.tensor.shape[place]) is ONE):
        return Window(1, 0, 0)
    return None if index.reads else _window_along(index, axis)


@functools.lru_cache(maxsize=256)
def _window_along(index: Expr, axis: Axis) -> Window | None:
    reduced = [each for each in axes_in(index) if each is not axis]
    line = Polynomial.of(rewrite(index, in_the_interior)).linear_in(axis)
    if line is None or (stride := line[0].constant or 0) <= 0:
        return None
    if (
        not all(each.kind == "reduce" and _is_fixed(each) for each in reduced)
        or trip_count(reduced) > _WIDEST_WINDOW
    ):
        return None
    distances = [tap - stride * axis for (tap,) in _at_each_point(reduced, [index])]
    below, above = _most([-distance for distance in distances], axis), _most(distances, axis)
    return None if below is None or above is None else Window(stride, -below, above)


def _most(distances: list[Expr], axis: Axis) -> int | None:
    """A bound on them all over `axis`. Trying each index settles any edge, but a varying size needs a proof."""
    if variables_in(*distances) <= {axis} and _is_fixed(axis) and trip_count([axis]) <= _MOST_TRIED:
        points: dict[Expr, object] = {axis: np.arange(trip_count([axis]))}
        return max((int(on_arrays(distance, points).max()) for distance in distances), default=None)
    goals, holds = list(map(Polynomial.of, distances)), within_axes(Ranges(), [axis]).is_nonnegative
    inside = (Polynomial.of(rewrite(distance, in_the_interior)).constant for distance in distances)
    limits = range(max((each or 0 for each in inside), default=0), _WIDEST_WINDOW)
    return next((limit for limit in limits if all(holds(-goal + limit) for goal in goals)), None)


def _at_each_point(axes: Sequence[Axis], values: Sequence[Expr]) -> Iterator[list[Expr]]:
    for point in itertools.product(*(range(int(axis.start), int(axis.start + axis.extent)) for axis in axes)):
        yield list(map(substituter(dict(zip(axes, map(convert, point), strict=True))), values))


def _is_fixed(axis: Axis) -> bool:
    return isinstance(axis.start, Const) and isinstance(axis.extent, Const)
