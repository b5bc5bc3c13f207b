"""Compound operators: several calls as one entry of the dispatch table, which a vendor can claim."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from genericfunc import ArgumentError, registry
from genericfunc.locking import LOCK
from targets.backend import or_current
from topi.core.arguments import Arguments
from topi.core.operator import Operator
from topi.core.pytree import tree_map
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.transforms.binding import binding_of

_JOINT = "+"


@attrs.frozen
class Earlier:
    """Among a step's arguments, an output of an earlier step."""

    step: int
    """Its place among the steps."""
    output: int = 0
    """Which of that step's outputs."""


class Step(NamedTuple):
    """One call in a compound operator. `arguments` has every parameter by name."""

    operator: Operator
    arguments: dict[str, Any]


def _in_turn(*steps: Step) -> object:
    """Calls each step's operator, and gives what the last one does."""
    done: list[Sequence[object]] = []

    def filled(value: object) -> object:
        return done[value.step][value.output] if isinstance(value, Earlier) else value

    result = None
    for operator, arguments in steps:
        bound = inspect.BoundArguments(operator.signature, tree_map(filled, arguments))
        result = operator(*bound.args, **bound.kwargs)
        done.append(result if isinstance(result, tuple | list) else [result])
    return result


def compound(*operators: Operator) -> Operator:
    """The operator that stands for calls of these in turn, such as ``topi.conv2d+topi.batch_norm+topi.relu``.

    Its implementations take a `Step` for each call. Registering one claims every such chain in a graph.
    """
    if len(operators) < 2 or not all(isinstance(operator, Operator) for operator in operators):
        raise ArgumentError(f"A compound is made of two or more operators, not {operators!r}.")
    return _named(_JOINT.join(operator.name for operator in operators))


def _named(name: str) -> Operator:
    with LOCK:
        found: Operator = registry.functions.get(name) or Operator(_in_turn, name)
        return found


def fused(members: Sequence[Node]) -> Node:
    """One node for these, of which only the last has outputs that others read."""
    earlier: dict[Value, Earlier] = {}
    steps = []
    for place, node in enumerate(members):
        bound = node.operator.bound(*node.call.rebuilt([earlier.get(value, value) for value in node.inputs]))
        bound.apply_defaults()
        steps.append(Step(node.operator, dict(bound.arguments)))
        earlier.update((value, Earlier(place, at)) for at, value in enumerate(node.outputs))
    names = tuple(dict.fromkeys(name for node in members for name in node.names))
    operator = compound(*(node.operator for node in members))
    return Node(names, operator, Arguments(steps, {}), members[-1].outputs, tuple(members))


def with_groups(graph: Graph, groups: Mapping[Node, Node]) -> Graph:
    """`groups` has the fused node for each of its members."""
    kept = (node for node in graph.nodes if node not in groups or groups[node].members[-1] is node)
    return attrs.evolve(graph, nodes=tuple(groups.get(node, node) for node in kept))


def is_claimed(node: Node) -> bool:
    """Whether a fused node runs an override of its compound operator, and not its members."""
    return _has_overrides(node.operator) and binding_of(node).is_overridden


def calls_of(node: Node) -> Sequence[Node]:
    """The calls that run for a node: its members, unless it has none or an override claims them."""
    return node.members if node.members and not is_claimed(node) else [node]


def _has_overrides(operator: Operator) -> bool:
    return any(len(chain) > 1 for chain in operator.candidates(or_current(None)))


def claim_compounds(graph: Graph) -> Graph:
    """Fuses each chain whose compound operator has an override that takes it, the longest first."""
    patterns = [
        name.split(_JOINT)
        for name in list(registry.tables)
        if _JOINT in name and _named(name).fdefault is _in_turn and _has_overrides(_named(name))
    ]
    groups: dict[Node, Node] = {}
    outputs = graph.output_set

    def chain_from(node: Node, pattern: Sequence[str]) -> list[Node]:
        chain = []
        for name in pattern:
            if node in groups or node.members or node.operator.name != name:
                return []
            chain.append(node)
            if len(chain) < len(pattern):
                readers = {reader for value in node.outputs for reader in graph.readers[value]}
                if len(readers) != 1 or not outputs.isdisjoint(node.outputs):
                    return []
                (node,) = readers
        return chain

    for pattern in sorted(patterns, key=len, reverse=True):
        for node in graph.nodes:
            chain = chain_from(node, pattern)
            if chain and is_claimed(group := fused(chain)) and binding_of(group).refusal is None:
                groups.update(dict.fromkeys(chain, group))
    return with_groups(graph, groups)
