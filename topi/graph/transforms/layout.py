"""Chooses the order in which each value's axes lie in memory.

A layout is only strides, and every kernel reads any. So no conversion is a kernel of its own: the first
convolution reads the input as it lies, and the last kernel writes the output row-major.
"""

import functools
from collections.abc import Mapping

import attrs

from schedules import knob, te
from schedules.ir.cost import estimate
from targets.backend import facts
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Order, Value, type_text, variables_of
from topi.graph.transforms.binding import Binding, binding_of
from topi.graph.transforms.compounds import calls_of
from topi.graph.transforms.pipelines import bytes_of
from topi.ops import views

_MOST_SHRINKING = 32  # To transpose an output that is smaller still costs little.


def choose_layouts(graph: Graph) -> Graph:
    """Puts a convolution's channels last where vectors can run along them, and passes that on to its readers."""
    bindings = {member: binding_of(member) for node in graph.nodes for member in calls_of(node)}
    flat, moves = attrs.evolve(graph, nodes=tuple(bindings)), functools.cache(_moves)
    has_vectors = facts().vector_bytes > 0 or facts().max_num_threads > 1  # A GPU's are its wide loads.
    orders = {value: _order(value) for value in graph.inputs if value.strides is not None}
    row_major = _bound_for_outputs(flat, bindings)
    for node, binding in bindings.items():
        value, *others = node.outputs
        if others or value in graph.output_set or not binding.stages or binding.is_view:
            continue
        readers = [bindings[reader] for reader in flat.readers[value]]
        anchors = [stage for stage in binding.stages if stage.is_anchor]
        space = max((stage.window_axes for stage in anchors if len(stage.reads) > 1), default=0)
        order, are_views = None, all(reader.is_view for reader in readers)
        if readers and (are_views or not all(reader.stages for reader in readers)):
            order = _for_permutation(flat, value)
        elif anchors and len(node.inputs) > 1 and value in row_major:
            continue
        elif (declared := binding.outputs[0]).op.strides is not None:
            order = _order(declared)
        elif has_vectors and 0 < space < value.ndim and _wants_channels_last(value):
            channels = value.ndim - space - 1
            order = (*range(channels), *range(channels + 1, value.ndim), channels)
        elif not anchors or len(node.inputs) == 1:
            for place, source in enumerate(node.inputs):
                if source in orders and source.ndim == value.ndim:
                    order = tuple(moves(binding, place)[axis] for axis in orders[source])
                    break
        if order is not None and order != tuple(range(value.ndim)):
            orders[value] = order
    return attrs.evolve(graph, orders=orders)


def _wants_channels_last(value: Value) -> bool:
    """Values of one type share the knob, since those are often added to each other."""
    return knob(f"channels last in {type_text(value.dtype, value.shape)}", (True, False))


def _bound_for_outputs(graph: Graph, bindings: Mapping[Node, Binding]) -> set[Value]:
    """The outputs, and what reaches a large one with no contraction on the way, which could change layouts for free."""
    sizes = {value: bytes_of(value) for value in graph.outputs}
    for node, binding in reversed(list(bindings.items())):
        size = max(sizes.get(value, 0) for value in node.outputs)
        if size and binding.stages and not binding.is_view and not any(s.contraction for s in binding.stages):
            sizes.update((value, size) for value in node.inputs if bytes_of(value) <= _MOST_SHRINKING * size)
    return set(sizes)


def _order(value: Value | te.Tensor) -> Order:
    strides = value.strides or ()
    return tuple(sorted(range(value.ndim), key=lambda axis: -estimate(te.const(strides[axis]))))


def _moves(binding: Binding, place: int) -> list[int]:
    """The output's axis for each axis of an input of the same rank. Those that follow no one axis keep their order."""
    (output,) = binding.outputs
    follows = {output: [{axis} for axis in range(output.ndim)]}
    for stage in reversed(binding.stages):
        known = next(filter(None, map(follows.get, stage.destinations)), ())
        own = dict(zip(stage.op.axis, known, strict=False))
        for tensor, reads in stage.reads.items():
            for axis, found in enumerate(follows.setdefault(tensor, [set() for _ in tensor.shape])):
                variables = variables_of(read.operands[axis] for read in reads)
                found.update(*(own[variable] for variable in variables & own.keys()))
    followed = enumerate(follows.get(binding.inputs[place], ()))
    sources = {min(found): axis for axis, found in followed if len(found) == 1}
    moved = {axis: to for to, axis in sources.items()}
    left = (axis for axis in range(output.ndim) if axis not in sources)
    return [moved[axis] if axis in moved else next(left) for axis in range(output.ndim)]


def _for_permutation(graph: Graph, value: Value) -> Order | None:
    """The order in which the value's one reader, a permutation that must end up row-major, copies nothing."""
    reader, *others = graph.readers[value]
    if others or reader.operator is not views.permute_dims or reader.call.has_symbols:
        return None
    (permuted,), axes = reader.outputs, reader.arguments["axes"]
    is_reshaped = any(node.operator is views.reshape for node in graph.readers[permuted])
    if permuted not in graph.output_set and not is_reshaped:
        return None
    order = tuple(int(axis) % value.ndim for axis in (range(value.ndim)[::-1] if axes is None else axes))
    return order if order[-1:] == (value.ndim - 1,) else None
