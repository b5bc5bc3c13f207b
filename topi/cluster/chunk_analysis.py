"""Reads from a definition how its inputs' chunks carry over to each stage, and what a block of a stage reads.

The cuts only decide how the work is parted. What a block reads is inferred from its own indices, so any cuts
give the right result.
"""

import bisect
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NoReturn

from schedules import te
from schedules.ir.expr import Axis, Call, Const, Expr, Read, Var, evaluate, walk
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.te.tensor import Operation, operations_behind
from topi.cluster.chunks import Box, ChunkError, Cuts, Span, spans_of

_Origins = frozenset[tuple[str, int]]
"""The chunked axes of inputs that some cuts come from."""
_FAR = 2**62
_MOST_HALVINGS = 160


def range_of(axis: Axis) -> Span | None:
    """Returns its range, or None if that depends on another axis or on data."""
    if isinstance(axis.start, Const) and isinstance(axis.extent, Const):
        return axis.start.value, axis.start.value + axis.extent.value
    return None


class ChunkAnalysis:
    """The chunks of every stage. A spatial axis that is cut may need a halo; a reduced one is reduced in parts."""

    def __init__(self, name: str, inputs: Mapping[te.Tensor, Sequence[Cuts]], outputs: Sequence[te.Tensor]):
        self._name = name
        self.operations = operations_behind(output.op for output in outputs)
        self.cuts = {tensor: tuple(cuts) for tensor, cuts in inputs.items()}
        self.parts: dict[Operation, dict[Axis, Cuts]] = {}
        """For each stage that reduces across chunks, the cuts of those axes."""
        self.picks: set[Operation] = set()
        """The stages that read a chunked axis only at fixed places, which the blocks along it then share."""
        self._origins: dict[te.Tensor, list[_Origins]] = {
            tensor: [frozenset([(tensor.name, at)] if along else []) for at, along in enumerate(cuts)]
            for tensor, cuts in inputs.items()
        }
        self._reads: dict[Operation, list[Read]] = {}
        self._hull = functools.cache(_hull)
        for op in self.operations:
            if type(op) is te.ComputeOp:
                self._follow(op)
            elif not isinstance(op, te.PlaceholderOp):
                self._refuse(
                    f"its step {op.name!r} is a scan, a scatter or a library call, which needs whole arrays",
                    frozenset().union(*(origin for tensor in inputs for origin in self._origins[tensor])),
                )

    def regions(
        self, wanted: Mapping[Operation, Box], given: Collection[Operation], part: Mapping[Axis, Span]
    ) -> dict[Operation, Box]:
        """The box of each stage that `wanted` needs, down to those that are `given`. `part` limits its reduction."""
        boxes = dict(wanted)
        points: Counter[tuple[te.Tensor, int]] = Counter()
        for op in reversed(self.operations):
            if op not in boxes or op in given:
                continue
            assert isinstance(op, te.ComputeOp)
            spans: dict[Var, Span | None] = dict(zip(op.axis, boxes[op], strict=True))
            for axis in op.reduce_axis:
                spans[axis] = part[axis] if op in wanted and axis in part else range_of(axis)
            for read in self._reads[op]:
                pairs = zip(read.operands, read.tensor.shape, strict=True)
                box = tuple([_clamped(self._span(index, spans), int(size)) for index, size in pairs])
                others = zip(box, boxes.get(read.tensor.op, box), strict=True)
                boxes[read.tensor.op] = tuple([(min(a[0], b[0]), max(a[1], b[1])) for a, b in others])
                for at, index in enumerate(read.operands):
                    if len(self.cuts[read.tensor][at]) > 1:
                        taken = (spans[var] or (0, 0) for var in index.variables)
                        points[read.tensor, at] += math.prod(stop - start for start, stop in taken)
        for (tensor, at), count in points.items():
            # A box from end to end for the sake of a few elements would take the memory that chunks are to save.
            if boxes[tensor.op][at] == (0, tensor.shape[at]) and 0 < 2 * count < tensor.shape[at]:
                self._refuse(f"one block reads both ends of {tensor.name!r}", self._origins[tensor][at])
        return boxes

    def links(self) -> list[tuple[Operation, int, Operation, int]] | None:
        """Each cut axis of a stage, with one that it indexes; None unless that is all that cut axes ever do."""
        found: list[tuple[Operation, int, Operation, int]] = []
        for op, reads in self._reads.items():
            assert isinstance(op, te.ComputeOp)
            cuts = zip(op.axis, self.cuts[op.output(0)], strict=True)
            cut: dict[Expr, int] = {axis: at for at, (axis, along) in enumerate(cuts) if along}
            values = [*op.body, *(bound for axis in op.reduce_axis for bound in (axis.start, axis.extent))]
            if op in self.parts or any(node in cut for node in _outside_reads(values)):
                return None
            for read in reads:
                for at, index in enumerate(read.operands):
                    if index in cut:
                        found.append((op, cut[index], read.tensor.op, at))
                    elif self.cuts[read.tensor][at] or any(node in cut for node in _outside_reads([index])):
                        return None
        return found

    def _follow(self, op: te.ComputeOp) -> None:
        self._reads[op] = reads = [node for node in walk(*op.expressions) if isinstance(node, Read)]
        offers: dict[Axis, dict[tuple[te.Tensor, int], list[Cuts]]] = defaultdict(lambda: defaultdict(list))
        exact: dict[Axis, set[int]] = defaultdict(set)
        for read in reads:
            for at, (index, cuts) in enumerate(zip(read.operands, self.cuts[read.tensor], strict=True)):
                if cuts and (index.variables or index.reads):
                    axis, moved = self._carried(index, cuts, read.tensor, at)
                    offers[axis][read.tensor, at].append(moved)
                    exact[axis].update(moved if index is axis else ())
        read_cut = {(x, at) for x in op.input_tensors for at, cuts in enumerate(self.cuts[x]) if cuts}
        if read_cut.difference(*offers.values()):
            self.picks.add(op)
        chosen: dict[Axis, Cuts] = {}
        origins: dict[Axis, _Origins] = {}
        for axis, offered in offers.items():
            middles = [_middle(shifted, self.cuts[tensor][at]) for (tensor, at), shifted in offered.items()]
            chosen[axis] = _merged(exact[axis], middles, axis)
            origins[axis] = frozenset().union(*(self._origins[tensor][at] for tensor, at in offered))
        for tensor in op.outputs:
            self.cuts[tensor] = tuple(chosen.get(axis, ()) for axis in op.axis)
            self._origins[tensor] = [origins.get(axis, frozenset()) for axis in op.axis]
        if parts := {axis: chosen[axis] for axis in op.reduce_axis if chosen.get(axis)}:
            self.parts[op] = parts

    def _carried(self, index: Expr, cuts: Cuts, tensor: te.Tensor, at: int) -> tuple[Axis, Cuts]:
        """The axis that moves `index` furthest, and where along it the index crosses `cuts`."""
        origins = self._origins[tensor][at]
        if index.reads:
            self._refuse(f"it reads {tensor.name!r} at places that come from data", origins)
        spans: dict[Var, Span] = {}
        for axis in sorted(index.variables, key=lambda var: var.serial):
            if not isinstance(axis, Axis) or (span := range_of(axis)) is None:
                self._refuse(f"it reduces {tensor.name!r} over a range that varies", origins)
            spans[axis] = span
        index = Simplifier(_ranges(spans))(index)
        wraps = f"its indices wrap around {tensor.name!r}"
        always = walk(index, skip=_is_choice)  # A reflected border has its remainders under a condition.
        if any(isinstance(node, Call) and node.op in ("remainder", "fmod") for node in always):
            self._refuse(wraps, origins)
        middle = {axis: (start + stop - 1) // 2 for axis, (start, stop) in spans.items()}

        def reach(axis: Var) -> int:
            only = {other: (value, value + 1) for other, value in middle.items()} | {axis: spans[axis]}
            low, high = _clamped(self._span(index, only), int(tensor.shape[at]))
            return high - low

        driver = max(spans, key=lambda var: (reach(var), isinstance(var, Axis) and var.kind == "spatial"))
        assert isinstance(driver, Axis)
        steps = range(*spans[driver])

        def value(step: int) -> int:
            return int(evaluate(index, middle | {driver: step}))

        if index is driver or not steps:
            return driver, tuple(cut for cut in cuts if steps.start < cut < steps.stop)
        rise, centre = value(steps[-1]) - value(steps[0]), steps[(len(steps) - 1) // 2]
        slope = value(min(centre + 1, steps[-1])) - value(centre)
        if 2 * abs(rise) + 2 < reach(driver) or rise * slope < 0:  # Its ends are not where its course leads.
            self._refuse(wraps, origins)
        if rise >= 0:
            moved = (steps.start + bisect.bisect_left(steps, cut, key=value) for cut in cuts)
        else:
            moved = (steps.start + bisect.bisect_right(steps, -cut, key=lambda i: -value(i)) for cut in cuts)
        return driver, tuple(sorted({cut for cut in moved if steps.start < cut < steps.stop}))

    def _span(self, index: Expr, spans: Mapping[Var, Span | None]) -> Span:
        """Returns a range that holds every value of `index`."""
        if isinstance(index, Var) and (span := spans[index]):
            return span
        known = {var: span for var in index.variables if (span := spans[var])}
        if index.reads or len(known) < len(index.variables):
            return -_FAR, _FAR
        return self._hull(index, *known.items())

    def _refuse(self, reason: str, origins: _Origins) -> NoReturn:
        by_input: dict[str, dict[int, int]] = defaultdict(dict)
        for name, axis in sorted(origins):
            by_input[name][axis] = -1
        advice = " and ".join(f"{name}.rechunk({axes})" for name, axes in by_input.items())
        raise ChunkError(f"{self._name} cannot work chunk by chunk: {reason}. Pass {advice}.")


def _outside_reads(values: Iterable[Expr]) -> Iterable[Expr]:
    return walk(*values, skip=lambda node: isinstance(node, Read))


def _ranges(spans: Mapping[Var, Span]) -> Ranges:
    ranges = Ranges()
    for axis, (start, stop) in spans.items():
        ranges = ranges.within(axis, start, max(stop, start + 1))
    return ranges


def _hull(whole: Expr, *within: tuple[Var, Span]) -> Span:
    """Bounds an index. An interval covers both branches of a condition, so ranges are halved until each takes one."""
    pending = [(whole, dict(within))]
    found: list[float] = []
    for halvings, (index, spans) in enumerate(pending):  # It grows meanwhile.
        ranges = _ranges(spans)
        index = Simplifier(ranges)(index)
        if halvings < _MOST_HALVINGS and index.variables and any(map(_is_choice, walk(index))):
            axis = max(index.variables, key=lambda var: (spans[var][1] - spans[var][0], var.serial))
            start, stop = spans[axis]
            if stop - start > 1:
                halves = spans_of(((start + stop) // 2,), start, stop)
                pending.extend((index, {**spans, axis: half}) for half in halves)
                continue
        found += ranges.interval(index)
    return int(max(min(found), -_FAR)), int(min(max(found), _FAR)) + 1


def _is_choice(node: Expr) -> bool:
    return isinstance(node, Call) and node.op == "select"


def _clamped(span: Span, size: int) -> Span:
    """Clips a span to its axis, as reads outside are masked. One element stays, so that no kernel is empty."""
    start = max(min(span[0], size - 1), 0)
    return start, min(max(span[1], start + 1), size)


def _middle(offers: Sequence[Cuts], own: Cuts) -> Cuts:
    """The taps of a stencil offer a tensor's `own` cuts, each a little moved. One set stands for all."""
    return own if min(offers) <= own <= max(offers) else sorted(offers)[len(offers) // 2]


def _merged(exact: Collection[int], others: Iterable[Cuts], axis: Axis) -> Cuts:
    """Keeps all of `exact`, as Dask unifies chunks, and adds those other cuts that make no tiny chunk."""
    merged, (start, stop) = sorted(exact), range_of(axis) or (0, 0)
    for cuts in others:
        room = (stop - start) // (len(cuts) + 1) // 4
        before = merged.copy()
        for cut in cuts:
            place = bisect.bisect_left(before, cut - room)
            if place == len(before) or before[place] > cut + room:
                bisect.insort(merged, cut)
    return tuple(merged)
