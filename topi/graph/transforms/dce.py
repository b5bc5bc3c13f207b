"""Dead code elimination."""

import attrs

from topi.graph.ir.graph import Graph


def remove_dead_code(graph: Graph) -> Graph:
    """Drops the nodes on which no output depends. Those that produce sizes stay, since guards may rest on them."""
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or (node.control and node.control.sizes):
            needed.update(node.inputs)
            kept.append(node)
    return attrs.evolve(graph, nodes=tuple(reversed(kept)))
