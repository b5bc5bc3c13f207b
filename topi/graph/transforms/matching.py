"""Lets a pass look back from a value to the calls that made it."""

from typing import Any

from topi.core.operator import Operator
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.transforms.binding import binding_of


class Matcher:
    """A rule of `Graph.rewritten` shows it each node. A call that has an override never matches."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._writers: dict[Value, Node] = {}

    def see(self, node: Node) -> None:
        self._writers.update(dict.fromkeys(node.outputs, node))

    def writer(self, value: object, *operators: Operator) -> Node | None:
        node = self._writers.get(value) if isinstance(value, Value) else None
        return node if node and node.operator in operators and not binding_of(node).is_overridden else None

    def call(self, value: object, operator: Operator) -> dict[str, Any]:
        """The arguments with which `operator` made `value`; empty if it did not."""
        node = self.writer(value, operator)
        return {} if node is None else node.arguments

    def is_read_once(self, value: Value) -> bool:
        return value not in self._graph.output_set and len(self._graph.readers.get(value, ())) == 1
