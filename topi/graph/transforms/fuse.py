"""Groups nodes by their structure, so that the generic schedules can make one kernel of each group.

Only a group's last node has outputs that are read outside it, so no group can form a cycle.
"""

from collections.abc import Hashable

import attrs

from targets.machine import facts
from topi.graph.ir.nodes import Graph, Node, key_of
from topi.graph.transforms.binding import OpPattern, binding_of
from topi.graph.transforms.compounds import fused, with_groups

_MOST_NODES = 40
_MOST_INPUTS = 24  # Well inside the parameters that a GPU's kernel may have.


@attrs.define(eq=False)
class _Group:
    members: list[Node]
    inputs: int
    has_contraction: bool = False
    rows: Hashable = None
    """The shape that its reductions read."""


def fuse(graph: Graph) -> Graph:
    """Fuses epilogues into contractions, and then injective nodes and reductions into their one reader."""
    places, outputs = {node: place for place, node in enumerate(graph.nodes)}, graph.output_set
    roles = {node: OpPattern.OPAQUE if node.members else binding_of(node).role for node in graph.nodes}
    groups: dict[Node, _Group] = {}
    for node in reversed(graph.nodes):
        if roles[node] is OpPattern.CONTRACTION:
            members = _with_epilogue(node, graph, places, groups, roles)
            group = _Group(members, sum(len(each.inputs) for each in members) - len(members) + 1, True)
            groups.update(dict.fromkeys(members, group))

    def is_leaf(node: Node) -> bool:
        writers = (graph.writers[each] for each in node.inputs if each in graph.writers)
        return all(roles[each] in (OpPattern.OPAQUE, OpPattern.VIEW) or each in groups for each in writers)

    for node in reversed(graph.nodes):
        role = roles[node]
        if node in groups or role is OpPattern.OPAQUE:
            continue
        rows = ("rows", key_of(node.inputs[0].shape)) if role is OpPattern.REDUCTION and node.inputs else None
        readers = {groups.get(reader) for value in node.outputs for reader in graph.readers[value]}
        host = readers.pop() if len(readers) == 1 and outputs.isdisjoint(node.outputs) else None
        if (
            host is not None
            and len(host.members) < _MOST_NODES
            and host.inputs + len(node.inputs) <= _MOST_INPUTS
            # The end of a chain saves more by staying with that chain than by joining a contraction.
            and (not host.has_contraction or (role is not OpPattern.REDUCTION and is_leaf(node)))
            and (rows is None or host.rows in (None, rows))
        ):
            host.members.append(node)
            host.inputs += len(node.inputs) - 1
            host.rows = host.rows or rows
            groups[node] = host
        elif role is not OpPattern.VIEW or (
            node.outputs[0] in outputs and node.outputs[0].strides is not None
        ):
            groups[node] = _Group([node], len(node.inputs), rows=rows)
    if facts().vector_bytes:
        _join_products(graph, groups, places)
    made = {}
    for group in dict.fromkeys(groups.values()):
        if len(members := _without_free_views(sorted(group.members, key=places.__getitem__), roles)) > 1:
            made.update(dict.fromkeys(members, fused(members)))
    return with_groups(graph, made)


def _join_products(graph: Graph, groups: dict[Node, _Group], places: dict[Node, int]) -> None:
    """Joins two products of computed arrays with the reductions between them, which the CPU takes in strips."""

    def only_reader(group: _Group) -> _Group | None:
        last = max(group.members, key=places.__getitem__)
        readers = {groups.get(reader) for value in last.outputs for reader in graph.readers[value]}
        return readers.pop() if len(readers) == 1 and graph.output_set.isdisjoint(last.outputs) else None

    def is_batched(group: _Group) -> bool:
        anchor = group.members[0]
        return group.has_contraction and all(
            each.constant is None and each.ndim > 2 for each in anchor.inputs
        )

    for first in list(filter(is_batched, dict.fromkeys(groups.values()))):
        middle = only_reader(first) if groups[first.members[0]] is first else None
        if (
            middle is None
            or middle.has_contraction
            or middle.rows != ("rows", key_of(first.members[0].outputs[0].shape))
        ):
            continue
        last = only_reader(middle)
        if (
            last is not None
            and is_batched(last)
            and first.inputs + middle.inputs + last.inputs <= _MOST_INPUTS
        ):
            joined = _Group([*first.members, *middle.members, *last.members], _MOST_INPUTS, True)
            groups.update(dict.fromkeys(joined.members, joined))


def _with_epilogue(
    anchor: Node,
    graph: Graph,
    places: dict[Node, int],
    taken: dict[Node, _Group],
    roles: dict[Node, OpPattern],
) -> list[Node]:
    """The longest run of elementwise readers after which nothing but the last one's output is needed."""
    members, length, inputs = [anchor], 1, len(anchor.inputs)
    inside = set(anchor.outputs)
    waiting = sorted({places[reader] for value in anchor.outputs for reader in graph.readers[value]})
    while waiting and len(members) < _MOST_NODES and graph.output_set.isdisjoint(members[-1].outputs):
        node = graph.nodes[waiting.pop(0)]
        read = {place for place, value in enumerate(node.inputs) if value in inside}
        inputs += len(node.inputs) - len(read)
        if node in taken or roles[node] is not OpPattern.INJECTIVE or not read <= binding_of(node).pointwise:
            break
        if inputs > _MOST_INPUTS:
            break
        members.append(node)
        inside.update(node.outputs)
        length = length if waiting else len(members)
        waiting = sorted({*waiting, *(places[reader] for reader in graph.readers[node.outputs[0]])})
    return members[:length]


def _without_free_views(members: list[Node], roles: dict[Node, OpPattern]) -> list[Node]:
    """A view of what is stored anyway needs no kernel, and leaves the group with simpler indices."""
    kept, inside = [], set()  # type: ignore[var-annotated]
    for node in members:
        if roles[node] is not OpPattern.VIEW or not inside.isdisjoint(node.inputs):
            kept.append(node)
            inside.update(node.outputs)
    return kept
