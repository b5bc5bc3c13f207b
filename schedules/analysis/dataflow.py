"""The graph of stages on which fusion is decided. It may span one definition, or every node of a model."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping

import attrs

from schedules.analysis.contraction import Contraction, match_contraction
from schedules.analysis.reduction import long_axes
from schedules.ir.expr import ONE, ZERO, Read, reads_in
from schedules.ir.promotion import convert
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Refusal, Stage
from schedules.te.tensor import ComputeOp, Tensor

_FARTHEST = 128  # A search takes so many steps at most, which keeps fusion linear in the graph's size.
_PLACE = operator.attrgetter("place")


class StagePattern:
    """How one stage reads its inputs. It is worked out once, however often its definition is called."""

    def __init__(self, schedule: Schedule, stage: Stage) -> None:
        self._schedule, self.stage, self.op = schedule, stage, stage.op
        self.destinations = stage.destinations
        self.reads: dict[Tensor, list[Read]] = {tensor: [] for tensor in self.op.input_tensors}
        self.is_opaque = type(self.op) is not ComputeOp
        """Whether it is an extern, or a part of a scan or a scatter. Those fuse with nothing."""
        for read in () if self.is_opaque else reads_in(*self.op.expressions):
            self.reads[read.tensor].append(read)
        self.is_reduction = not self.is_opaque and self.op.reduction is not None
        self.is_view = not self.is_opaque and len(self.reads) == 1 and isinstance(self.op.body[0], Read)

    @functools.cached_property
    def contraction(self) -> Contraction | None:
        return match_contraction(self._schedule, self.stage)

    @functools.cached_property
    def window_axes(self) -> int:
        """How many of its last axes slide a window, as in a convolution or a pool."""
        # A statistic of groups of channels takes whole rows, where a window keeps a place along them.
        every = (read for reads in self.reads.values() for read in reads if read.operands)
        placed = (read for read in every if not read.operands[-1].variables.isdisjoint(self.op.axis))
        indices = [index for read in placed for index in read.operands]
        reduced = [index for index in indices if not index.variables.isdisjoint(self.op.reduce_axis)]
        slides = [any(axis in index.variables for index in reduced) for axis in reversed(self.op.axis)]
        return [*slides, False].index(False)

    @functools.cached_property
    def is_anchor(self) -> bool:
        """Whether a kernel is built around it: it is a contraction, or a reduction over windows."""
        return self.is_reduction and (self.window_axes > 0 or self.contraction is not None)

    @functools.cached_property
    def pointwise(self) -> set[Tensor]:
        """The inputs of which each element is read only for the result at the same indices."""

        def is_in_place(read: Read) -> bool:
            return read.tensor.ndim == len(self.op.axis) and all(
                convert(size) is axis.extent and (index is axis or (index is ZERO and axis.extent is ONE))
                for index, size, axis in zip(read.operands, read.tensor.shape, self.op.axis, strict=True)
            )

        inputs = () if self.is_reduction else self.reads.items()
        return {tensor for tensor, reads in inputs if all(map(is_in_place, reads))}

    @functools.cached_property
    def broadcast(self) -> set[Tensor]:
        """The inputs of which several results read the same element."""
        axes = set(long_axes(self.stage))
        return {read.tensor for reads in self.reads.values() for read in reads if not axes <= read.variables}


@attrs.define(eq=False)
class Vertex:
    """A stage in one call of its definition."""

    pattern: StagePattern
    place: int
    producers: dict[Tensor, Vertex]
    """The vertex behind each of the pattern's inputs that has one."""
    is_output: bool
    """Whether all of it is needed outside the graph, or by an opaque stage."""
    is_boundary: bool
    """Whether the graph's owner can cut it here. A model can be cut only between its nodes."""
    consumers: list[Vertex] = attrs.field(factory=list)
    refusal: Refusal | None = None
    """Why the fuser has stored it, if it nearly did not have to."""

    def reads_of(self, producer: Vertex) -> Iterator[Read]:
        for tensor, vertex in self.producers.items():
            if vertex is producer:
                yield from self.pattern.reads[tensor]


class StageGraph:
    """Vertices, each after its producers. Adding a call links patterns, and rewrites no expression."""

    def __init__(self) -> None:
        self.vertices: list[Vertex] = []

    @classmethod
    def of(cls, schedule: Schedule) -> StageGraph:
        graph = cls()
        graph.add_call(patterns_of(schedule), {})
        for vertex in graph.vertices:
            vertex.is_output |= vertex.pattern.stage.is_output
            vertex.is_boundary = True
        return graph

    def add_call(
        self, patterns: Iterable[StagePattern], inputs: Mapping[Tensor, Vertex]
    ) -> dict[Tensor, Vertex]:
        """Adds a definition whose placeholders stand for `inputs`, and gives the vertex of each tensor in it."""
        writers = dict(inputs)
        for pattern in patterns:
            producers = {tensor: writers[tensor] for tensor in pattern.reads if tensor in writers}
            if pattern.is_opaque:
                for producer in producers.values():
                    producer.is_output = True
                continue
            vertex = Vertex(pattern, len(self.vertices), producers, False, pattern.stage.is_output)
            self.vertices.append(vertex)
            for producer in set(producers.values()):
                producer.consumers.append(vertex)
            for tensor in pattern.destinations:
                writers[tensor] = vertex
        return writers


def patterns_of(schedule: Schedule) -> list[StagePattern]:
    return [StagePattern(schedule, stage) for stage in schedule.stages]


def downstream(start: Vertex) -> Iterator[tuple[Vertex, bool]]:
    """The nearest vertices that depend on `start`, in order.

    With each comes whether the paths from `start` have all met in it, so that no earlier value is needed again.
    """
    waiting = start.consumers
    for _ in range(_FARTHEST):
        if not waiting:
            return
        vertex, *others = waiting
        yield vertex, not others
        waiting = sorted({*others, *vertex.consumers}, key=_PLACE) if others else vertex.consumers
