"""Dead code elimination."""

import attrs

from topi.graph.ir.graph import Graph


def remove_dead_code(graph: Graph) -> Graph:
    """Drops the nodes on which no output depends."""
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return attrs.evolve(graph, nodes=tuple(reversed(kept)))
