"""Cuts a graph into groups of nodes where the fuser in `schedules` stores a value.

Only a group's last node has outputs that are read outside it, so no group can form a cycle.
"""

from collections.abc import Mapping, Sequence

import attrs

from schedules.analysis.dataflow import StageGraph, Vertex
from schedules.generic.fusion import stored_vertices
from schedules.schedule.stage import Refusal
from topi.core.shapes import written_alike
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.transforms import pipelines
from topi.graph.transforms.binding import Binding, binding_of
from topi.graph.transforms.compounds import fused, with_groups
from topi.graph.transforms.concats import free_concats, growing_concats
from topi.graph.transforms.writes import outliving
from topi.ops import views
from topi.ops.assignment import assign

_MOST_NODES = 40
_MOST_INPUTS = 24  # Well inside the parameters that a GPU's kernel may have.


@attrs.define(eq=False)
class _Group:
    members: list[Node]
    """Consumers come first."""
    inputs: set[Value]


def fuse(graph: Graph) -> Graph:
    """Fuses each node into the group that reads it, unless its result is stored or other groups read it too."""
    apart = growing_concats(graph)
    free = (node for node in graph.nodes if not (node.members or node.operator is assign or node in apart))
    bindings = {node: binding_of(node) for node in free}
    bindings = {node: binding for node, binding in bindings.items() if binding.stages or binding.is_ordered}
    stored, refused = _stored_values(graph, bindings)
    if joins := free_concats(bindings, stored):
        bindings = {node: binding for node, binding in bindings.items() if node not in joins}
        stored, refused = _stored_values(graph, bindings)
    groups: dict[Node, _Group] = {}
    for node, binding in reversed(bindings.items()):
        readers = {groups.get(reader) for value in node.outputs for reader in graph.readers[value]}
        group = readers.pop() if len(readers) == 1 and stored.isdisjoint(node.outputs) else None
        if group is not None and binding.is_ordered and _has_anchor(group, bindings):
            group = None
        if group is not None and len(group.members) < _MOST_NODES:
            inputs = group.inputs.difference(node.outputs).union(node.inputs)
            if len(inputs) <= _MOST_INPUTS:
                group.members.append(node)
                group.inputs, groups[node] = inputs, group
                continue
        # A view needs no kernel, unless it is an output that must be copied to row-major order.
        is_copied = node.outputs[0] in graph.output_set and node.outputs[0].strides is not None
        if not binding.is_view or is_copied:
            groups[node] = _Group([node], set(node.inputs))
    if not list(outliving(graph)):
        _merge_pipelines(graph, groups, bindings)
    made = {}
    for group in dict.fromkeys(groups.values()):
        if len(members := _without_free_views(group.members[::-1], bindings)) > 1:
            made.update(dict.fromkeys(members, fused(members)))
    return attrs.evolve(with_groups(graph, made), refused=refused)


def _merge_pipelines(graph: Graph, groups: dict[Node, _Group], bindings: Mapping[Node, Binding]) -> None:
    """Joins groups across the largest values, which their one kernel then computes a block at a time."""
    last = (group.members[0] for group in dict.fromkeys(groups.values()))
    large = [node for node in last if len(node.outputs) == 1 and pipelines.is_large(node.outputs[0])]
    for node in sorted(large, key=lambda node: -pipelines.bytes_of(node.outputs[0])):
        (value,), producer = node.outputs, groups[node]
        consumer, *others = {groups.get(reader) for reader in graph.readers[value]} or [None]
        if consumer is None or others or value in graph.output_set:
            continue
        # A view is free only of what is stored.
        if any(bindings[reader].is_view for reader in graph.readers[value]):
            continue
        inputs = consumer.inputs - {value} | producer.inputs
        has_room = (
            len(consumer.members) + len(producer.members) <= _MOST_NODES and len(inputs) <= _MOST_INPUTS
        )
        if has_room and pipelines.can_stream(producer.members, consumer.members, bindings):
            consumer.members, consumer.inputs = consumer.members + producer.members, inputs
            groups.update(dict.fromkeys(producer.members, consumer))


def _has_anchor(group: _Group, bindings: Mapping[Node, Binding]) -> bool:
    """Such a group reads a scan's or a scatter's result from memory in any case."""
    return any(stage.is_anchor for node in group.members for stage in bindings[node].stages)


def _stored_values(graph: Graph, bindings: Mapping[Node, Binding]) -> tuple[set[Value], dict[Value, Refusal]]:
    """Links the stages of the nodes that can fuse into one graph, and asks the fuser about it."""
    stages = StageGraph()
    vertices: dict[Value, Vertex] = {}
    for node, binding in bindings.items():
        pairs = zip(binding.inputs, node.inputs, strict=True)
        inputs = {tensor: vertices[value] for tensor, value in pairs if value in vertices}
        if binding.is_ordered:
            for vertex in inputs.values():
                vertex.is_output = True
            continue
        writers = stages.add_call(binding.stages, inputs)
        for tensor, value in zip(binding.outputs, node.outputs, strict=True):
            vertices[value] = writers[tensor]
    needed = set(graph.outputs).union(*(node.inputs for node in graph.nodes if node not in bindings))
    needed.update(outliving(graph))
    for value in needed & vertices.keys():
        vertices[value].is_output = True
    stored = stored_vertices(stages)
    refused = {value: vertex.refusal for value, vertex in vertices.items() if vertex.refusal}
    return needed | {value for value, vertex in vertices.items() if vertex in stored}, refused


def _repeats(node: Node) -> bool:
    """Whether it reshapes a broadcast, as where heads share their keys. No strides say that, so it would be a copy."""
    strides = node.inputs[0].strides if node.operator is views.reshape else None
    return strides is not None and any(written_alike(stride, 0) for stride in strides)


def _without_free_views(members: Sequence[Node], bindings: Mapping[Node, Binding]) -> list[Node]:
    """A view of what is stored anyway needs no kernel, and leaves the group with simpler indices."""
    kept, inside = [], set[Value]()
    for node in members:
        if not bindings[node].is_view or _repeats(node) or not inside.isdisjoint(node.inputs):
            kept.append(node)
            inside.update(node.outputs)
    return kept
