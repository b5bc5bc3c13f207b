"""Common subexpression elimination."""

from collections.abc import Hashable

from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node


def share_common_subexpressions(graph: Graph) -> Graph:
    """Makes each call once."""
    seen: dict[Hashable, Node] = {}

    def rule(node: Node) -> object:
        first = seen.setdefault((node.attributes, *map(id, node.inputs)), node)
        return None if first is node else first.outputs

    return graph.rewritten(rule)
