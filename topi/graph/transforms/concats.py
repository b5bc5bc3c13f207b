"""Finds the concatenations whose parts can be computed where they belong, so that joining them copies nothing."""

from collections.abc import Mapping, Set

from schedules import te
from schedules.ir.cost import estimate
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.transforms.binding import Binding, binding_of
from topi.ops.manipulation import concat


def joined_axis(node: Node, binding: Binding) -> int | None:
    """The axis along which `node` lays its inputs end to end, unchanged. None if it does anything else."""
    if node.operator is not concat or binding.is_overridden or node.arguments["axis"] is None:
        return None
    (whole,), parts = node.outputs, node.arguments["arrays"]
    is_plain = all(isinstance(part, Value) and part.dtype == whole.dtype for part in parts)
    return int(node.arguments["axis"]) % whole.ndim if is_plain else None


def growing_concats(graph: Graph) -> dict[Node, int]:
    """The axis of each concatenation that gives an output by adding to an input, as a decoder does to its keys."""
    found = {}
    for node in (graph.writers.get(value) for value in graph.outputs if not graph.sizes):
        if node is None or node.members or node.operator is not concat or len(node.inputs) < 2:
            continue
        first, axis = node.inputs[0], joined_axis(node, binding_of(node))
        if (
            axis is not None
            and first.constant is None
            and first not in graph.writers
            and first.strides is None
        ):
            is_alone = graph.readers[first] == [node] and sum(value is first for value in node.inputs) == 1
            if is_alone and isinstance(first.shape[axis], te.Var):
                found[node] = axis
    return found


def free_concats(bindings: Mapping[Node, Binding], stored: Set[Value]) -> list[Node]:
    """Those that are mostly made of `stored` values. Any other is better fused with its neighbours."""
    found, stored = [], set(stored)
    for node, binding in bindings.items():
        if (axis := joined_axis(node, binding)) is not None:
            lengths = [(part, estimate(te.const(part.shape[axis]))) for part in node.arguments["arrays"]]
            if sum(length if part in stored else -length for part, length in lengths) >= 0:
                found.append(node)
                stored.update(node.outputs)
    return found
