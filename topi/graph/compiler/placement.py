"""Finds where in a larger array a kernel can write: a part of a concatenation, or the elements of an assignment."""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence

from schedules import te
from schedules.ir.expr import Expr
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.te.tensor import Size
from topi.dispatch.layouts import StridedView, as_views
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.runtime.program import Operand
from topi.graph.transforms.binding import binding_of
from topi.graph.transforms.compounds import calls_of
from topi.graph.transforms.concats import joined_axis
from topi.ops.assignment import assign, through


class Placement:
    """`fresh` gives a value memory of its own, with its strides spelled out. Those `growing` get no kernel."""

    def __init__(self, graph: Graph, fresh: Callable[[Value], Operand], growing: Container[Node]) -> None:
        self.places: dict[Value, Operand] = {}
        """Where a value is to be computed, or else copied by the first concatenation that needs it."""
        self.parts: dict[Node, list[tuple[Value, Operand]]] = {}
        """For each concatenation that needs no kernel, where each of its parts has to be."""
        written = {node.outputs[0] for node in graph.nodes if writes_anywhere(node)}
        self._computed = written - graph.output_set
        """The values whose kernels can write to any place."""
        self._copied: set[Value] = set()
        for node in reversed(graph.nodes):
            axis = None if node.members else joined_axis(node, binding_of(node))
            if axis is None or (self._computed.isdisjoint(node.inputs) and node not in growing):
                continue
            (whole,), parts = node.outputs, node.arguments["arrays"]
            starts = [
                convert(start) for start in itertools.accumulate((p.shape[axis] for p in parts), initial=0)
            ][:-1]
            # A later, longer concatenation may hold these parts side by side already, as in a densely connected net.
            first = self.places.get(parts[0]) if whole in self._computed else None
            if first is None or not all(
                map(is_same_place, map(self.places.get, parts), _slices(first, axis, starts))
            ):
                first = fresh(whole)
            home = self.places.setdefault(whole, first)
            self.parts[node] = list(zip(parts, _slices(home, axis, starts), strict=True))
            for part, place in self.parts[node]:
                if part not in graph.output_set:
                    self.places.setdefault(part, place)

    def written(self, node: Node) -> Operand | None:
        """Where the node's kernel is to write its one output; None for memory of its own."""
        return self.places.get(node.outputs[0]) if node.outputs[0] in self._computed else None

    def missing(self, node: Node) -> Iterator[tuple[Value, Operand]]:
        """The parts that a concatenation has to copy. Ask in the order in which they run."""
        for part, place in self.parts[node]:
            is_home = is_same_place(self.places.get(part), place)
            if not is_home or not (part in self._computed or part in self._copied):
                self._copied.update([part] if is_home else [])
                yield part, place


def box_of(node: Node, strides: Sequence[Size] | None) -> StridedView | None:
    """Where an assignment writes in an array with these strides; None unless that is at fixed steps."""
    if node.operator is not assign or (call := node.arguments)["indices"] or binding_of(node).is_overridden:
        return None
    whole = te.placeholder(call["x"].shape, call["x"].dtype, strides=strides)
    return next(iter(as_views([through(whole, call["views"])], [whole]) or ()), None)


def direct_writes(graph: Graph) -> dict[Node, Node]:
    """For each node whose one result is at once assigned, and has no other use, that assignment."""
    found = {}
    for node, after in itertools.pairwise(graph.nodes):
        is_assigned = after.operator is assign and after.inputs[1:2] and after.inputs[1] is node.outputs[0]
        if is_assigned and after.inputs[0] is not (value := node.outputs[0]) and writes_anywhere(node):
            found[node] = after if graph.readers[value] == [after] and value not in graph.output_set else None
    return {node: after for node, after in found.items() if after}


def is_same_place(first: Operand | None, second: Operand) -> bool:
    if (
        first is None
        or first.storage is not second.storage
        or first.strides is None
        or second.strides is None
        or len(first.strides) != len(second.strides)
    ):
        return False
    pairs = zip((first.offset, *first.strides), (second.offset, *second.strides), strict=True)
    return all(Polynomial.of(convert(a)) == Polynomial.of(convert(b)) for a, b in pairs)


def _slices(whole: Operand, axis: int, starts: Sequence[Expr]) -> list[Operand]:
    assert whole.strides is not None
    return [whole._replace(offset=whole.offset + start * whole.strides[axis]) for start in starts]


def writes_anywhere(node: Node) -> bool:
    """Whether generated code writes its one output, at whatever strides."""
    bindings = [binding_of(call) for call in calls_of(node)]
    is_view = len(bindings) == 1 and bindings[0].is_view
    return len(node.outputs) == 1 and not is_view and all(binding.stages for binding in bindings)
