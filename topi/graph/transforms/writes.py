"""Keeps the reads of an array before the assignment that changes it, so that the assignment need not copy it."""

import math
from collections.abc import Iterator

from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.transforms.binding import binding_of
from topi.ops.assignment import assign
from topi.ops.elementwise import astype


def outliving(graph: Graph) -> Iterator[Value]:
    """Each value that is made from an array and still needed once that is overwritten.

    Fusing it into its readers, or leaving it a view, would read the old array after the write.
    """
    places = {node: at for at, node in enumerate(graph.nodes)}
    deadlines = {node.inputs[0]: at for node, at in reversed(places.items()) if node.operator is assign}
    for node, at in places.items() if deadlines else ():
        deadline = min((deadlines.get(value, math.inf) for value in node.inputs), default=math.inf)
        for value in node.outputs if at < deadline < math.inf else ():
            if value in graph.output_set or any(
                places[reader] >= deadline for reader in graph.readers[value]
            ):
                yield value
            else:
                deadlines[value] = int(min(deadline, deadlines.get(value, deadline)))


def skip_copies_before_writes(graph: Graph) -> Graph:
    """An assignment copies an array that is still needed, so ``y = copy(x); y[i] = v`` needs no other copy."""
    written = {node.inputs[0] for node in graph.nodes if node.operator is assign}

    def rule(node: Node) -> object:
        is_copy = node.operator is astype and node.inputs and node.inputs[0].dtype == node.outputs[0].dtype
        is_skipped = is_copy and node.outputs[0] in written and not binding_of(node).is_overridden
        return node.inputs[0] if is_skipped and node.outputs[0] not in graph.output_set else None

    return graph.rewritten(rule) if written else graph


def copy_outliving_views(graph: Graph) -> Graph:
    """Copies the views that `outliving` finds. They are then values like any other, which the fuser stores."""
    views = {graph.writers[value] for value in outliving(graph)}
    views = {node for node in views if not node.members and binding_of(node).is_view}
    if not views:
        return graph
    places = iter(graph.nodes)

    def rule(node: Node) -> object:
        if next(places) not in views:
            return None
        return [astype(view, view.dtype.name) for view in node.apply(node.inputs, {})]

    return graph.rewritten(rule)
