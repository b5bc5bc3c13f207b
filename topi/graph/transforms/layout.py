"""Chooses the order in which each value's axes lie in memory.

A layout is only strides, and every kernel reads any. So no conversion is a kernel of its own: the first
convolution reads the input as it lies, and the last kernel writes the output row-major.
"""

import attrs

from schedules.ir.cost import estimate
from targets.machine import facts
from topi.graph.ir.nodes import Graph, Node, Order, Value
from topi.graph.transforms.binding import OpPattern, binding_of
from topi.graph.transforms.compounds import is_claimed
from topi.ops import views


def choose_layouts(graph: Graph) -> Graph:
    """Puts a convolution's channels last where vectors can run along them, and passes that on to its readers."""
    nodes = [
        each
        for node in graph.nodes
        for each in (node.members if node.members and not is_claimed(node) else [node])
    ]
    flat = attrs.evolve(graph, nodes=tuple(nodes))
    has_vectors, outputs = facts().vector_bytes > 0, graph.output_set
    orders: dict[Value, Order] = {each: _order(each) for each in graph.inputs if each.strides is not None}
    for node in nodes:
        binding, (value, *others) = binding_of(node), node.outputs
        if others or value in outputs or binding.role in (OpPattern.OPAQUE, OpPattern.VIEW):
            continue
        roles = {binding_of(reader).role for reader in flat.readers[value]}
        if OpPattern.OPAQUE in roles or roles == {OpPattern.VIEW}:
            order = _for_permutation(flat, value)
        elif has_vectors and 0 < binding.window_axes < value.ndim:
            channels = value.ndim - binding.window_axes - 1
            order = (*range(channels), *range(channels + 1, value.ndim), channels)
        elif binding.role is OpPattern.CONTRACTION and len(node.inputs) > 1:
            order = None
        else:
            order = next(
                (orders[each] for each in node.inputs if each in orders and each.ndim == value.ndim), None
            )
        if order is not None and order != tuple(range(value.ndim)):
            orders[value] = order
    return attrs.evolve(graph, orders=orders)


def _order(value: Value) -> Order:
    strides = value.strides or ()
    return tuple(sorted(range(value.ndim), key=lambda axis: -estimate(strides[axis])))


def _for_permutation(graph: Graph, value: Value) -> Order | None:
    """The order in which the value's one reader, a permutation that must end up row-major, copies nothing."""
    reader: Node
    reader, *others = graph.readers[value]
    if others or reader.operator is not views.permute_dims or reader.call.has_symbols:
        return None
    (permuted,), axes = reader.outputs, reader.arguments["axes"]
    if permuted not in graph.output_set and not any(
        each.operator is views.reshape for each in graph.readers[permuted]
    ):
        return None
    order = tuple(int(axis) % value.ndim for axis in (range(value.ndim)[::-1] if axes is None else axes))
    return order if order[-1:] == (value.ndim - 1,) else None
