"""Decides which place runs each node, and groups the nodes into partitions that form no cycle."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from genericfunc import InvalidValueError, Target, UnknownNameError
from genericfunc.errors import close_names
from genericfunc.target import TargetLike
from schedules.ir.cost import estimate
from targets.backend import facts
from targets.cost import estimate_definition, spelled
from targets.errors import UnsupportedError
from topi.core.operator import Operator
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.runtime.delegates import Delegate, SubgraphDelegate
from topi.graph.runtime.scratch import ScratchMemory
from topi.graph.transforms.binding import binding_of

Selector = str | Operator
"""A node's name, or an operator for all its nodes."""


@attrs.frozen(eq=False)
class CompileOptions:
    """What `topi.compile` was given. All variants of a module are compiled with it, and share its `spares`."""

    target: Target
    delegates: Sequence[Delegate] = ()
    pin: Sequence[tuple[Selector, TargetLike]] = ()
    split: bool = True
    spares: list[ScratchMemory] = attrs.field(factory=list)


class PlacedGraph(NamedTuple):
    place: Delegate
    graph: Graph
    reason: str


class Placement:
    """`main` is the module's own target. What it cannot run goes to the first of `fallbacks` that can."""

    def __init__(self, graph: Graph, options: CompileOptions) -> None:
        self.main, self.delegates, self._split = Delegate(options.target), options.delegates, options.split
        self.fallbacks = [Delegate(name) for name in ("cpu", "reference") if Target(name) != options.target]
        self.failures: dict[tuple[str, Target], str] = {}
        """By a node's name, what a target's compiler said of it."""
        self.reasons: dict[str, dict[str, str]] = {}
        """By a node's name, why each target that it was offered to does not run it."""
        self._pinned: dict[str, Delegate] = {}
        self._places: dict[Node, Delegate] = {}
        places = {delegate.target: delegate for delegate in (*self.delegates, self.main)}
        for selector, target in options.pin:
            if Target(target) not in places:
                listed = ", ".join(f"'{known}'" for known in places)
                raise InvalidValueError(f"A node can be pinned to {listed}, not to '{target}'.")
            place = places[Target(target)]
            for name in _selected(graph, selector):
                if (other := self._pinned.setdefault(name, place)) is not place:
                    raise InvalidValueError(
                        f"pin= and exclude= put {name!r} on both '{other.target}' and '{place.target}'."
                    )

    def subgraphs(self, graph: Graph) -> list[PlacedGraph]:
        """The partitions, in an order in which they can run."""
        for node in graph.nodes:
            self.reasons.pop(node.name, None)
        self._places = places = {node: self._place(node, self.delegates) for node in graph.nodes}
        for delegate in () if self._split else self.delegates:
            if left := next((node for node in graph.nodes if places[node] is not delegate), None):
                reason = f"it does not take {left.name!r}, and with split=False it takes all or nothing"
                self._take_back([node for node in graph.nodes if places[node] is delegate], reason)
        while True:
            phases = _phases(graph, places, [self.main, *self.fallbacks, *self.delegates])
            # One delegate at a time, since what it gives up may make the next one's pieces worth their copies.
            if not any(self._declines(graph, phases, delegate) for delegate in self.delegates):
                break
        if len(phases) <= 1:
            return [self._explained(graph, graph)]
        return [self._explained(graph, _subgraph(graph, phase, at)) for at, phase in enumerate(phases)]

    def _declines(self, graph: Graph, phases: Sequence[Sequence[Node]], delegate: Delegate) -> bool:
        """Takes back each connected piece that does not repay its copies, and says whether there was one."""
        own, is_changed = [phase for phase in phases if self._places[phase[0]] is delegate], False
        for piece in (piece for phase in own for piece in _connected(graph, phase)):
            copies, saving = self._weigh(graph, piece)
            if copies > saving and not self._is_held(piece):
                self._take_back(piece, f"the copies would take {spelled(copies)}, and save {spelled(saving)}")
                is_changed = True
        return is_changed

    def _pin(self, node: Node) -> Delegate | None:
        return next((self._pinned[name] for name in node.names if name in self._pinned), None)

    def _is_held(self, piece: Sequence[Node]) -> bool:
        return not self._split or any(map(self._pin, piece))

    def _place(self, node: Node, delegates: Sequence[Delegate]) -> Delegate:
        if node.control:  # The nodes of its bodies are placed in their turn.
            return self.main
        pinned = self._pin(node)
        for place in (*delegates, self.main, *self.fallbacks):
            is_kept_off = place in delegates and pinned not in (None, place)
            if (reason := "it is pinned or excluded" if is_kept_off else self._refusal(node, place)) is None:
                return place
            self._note(node, place, reason)
        raise UnsupportedError(f"{node.name!r} cannot run on any target: {reason}")

    def _refusal(self, node: Node, place: Delegate) -> str | None:
        failures = filter(None, (self.failures.get((name, place.target)) for name in node.names))
        with place.target:
            reason = next(failures, None) or place.refusal(node)
            return reason or (None if isinstance(place, SubgraphDelegate) else binding_of(node).refusal)

    def _note(self, node: Node, place: Delegate, reason: str) -> None:
        if place is not self.main and place is self._pin(node):
            raise UnsupportedError(f"{node.name!r} is pinned to '{place.target}', which refuses it: {reason}")
        self.reasons.setdefault(node.name, {}).setdefault(str(place.target), reason)

    def _take_back(self, nodes: Iterable[Node], reason: str) -> None:
        for node in nodes:
            self._note(node, place := self._places[node], reason)
            self._places[node] = self._place(node, self.delegates[self.delegates.index(place) + 1 :])

    def _weigh(self, graph: Graph, nodes: Sequence[Node]) -> tuple[float, float]:
        """The seconds that the copies take, and those that the delegate saves."""
        delegate, own, (inputs, outputs) = (
            self._places[nodes[0]],
            facts(self.main.target),
            _edges(graph, nodes),
        )
        copies = sum(delegate.latency + _nbytes(value) / delegate.bandwidth for value in (*inputs, *outputs))
        with self.main.target:
            working = (node for node in nodes if not binding_of(node).is_view)
            seconds = sum(estimate_definition(binding_of(node).meaning, own) for node in working)
        return copies, seconds * (1 - 1 / delegate.speedup)

    def _explained(self, whole: Graph, part: Graph) -> PlacedGraph:
        place = self._places[part.nodes[0]] if part.nodes else self.main
        if place is self.main:
            reason = "no delegate takes these" if self.delegates else "it is the module's target"
        elif place in self.fallbacks:
            reason = f"'{self.main.target}' cannot run these"
        elif self._is_held(part.nodes):
            reason = "some are pinned to it" if self._split else "it takes every node"
        else:
            copies, saving = self._weigh(whole, part.nodes)
            reason = f"it saves about {spelled(saving)}, for {spelled(copies)} of copies"
        return PlacedGraph(place, part, reason)


def _selected(graph: Graph, selector: Selector) -> list[str]:
    nodes = list(graph.nodes)
    for node in nodes:
        nodes += [inner for body in node.bodies for inner in body.nodes]
    names = [name for node in nodes for name in node.names]
    if isinstance(selector, Operator):
        return [name for node in nodes if node.operator is selector for name in node.names]
    if selector not in names:
        raise UnknownNameError(f"{graph.name} has no node named {selector!r}. {close_names(selector, names)}")
    return [selector]


def _phases(graph: Graph, places: Mapping[Node, Delegate], order: Sequence[Delegate]) -> list[list[Node]]:
    """Each place in turn runs all that it can. So two phases of a delegate are apart only if one must wait."""
    phase_of: dict[Node, int] = {}
    phases: list[list[Node]] = []
    followers: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    waits, producer = {}, None
    for node in graph.nodes:  # Any node may use the sizes that were produced before it.
        waits[node] = len(earlier := [*filter(None, {*map(graph.writers.get, node.inputs), producer})])
        for other in earlier:
            followers[other].append(node)
        producer = node if node.control and node.control.sizes else producer
    ready = {
        place: [node for node in graph.nodes if places[node] is place and not waits[node]] for place in order
    }
    while queue := next(filter(None, ready.values()), None):
        while queue:
            phase_of[node := queue.pop()] = len(phases)
            for reader in followers[node]:
                waits[reader] -= 1
                if not waits[reader]:
                    ready[places[reader]].append(reader)
        phases.append([])
    for node in graph.nodes:
        phases[phase_of[node]].append(node)
    return phases


def _connected(graph: Graph, nodes: Sequence[Node]) -> Iterator[list[Node]]:
    left = set(nodes)
    for first in nodes:
        piece = [first] if first in left else []
        left.discard(first)
        for node in piece:
            near = [graph.writers.get(value) for value in node.inputs]
            near += [reader for value in node.outputs for reader in graph.readers[value]]
            piece += [neighbour for neighbour in dict.fromkeys(near) if neighbour in left]
            left.difference_update(near)
        if piece:
            yield piece


def _edges(graph: Graph, nodes: Sequence[Node]) -> tuple[list[Value], list[Value]]:
    """The values that go in, without the constants, and those that come out."""
    inside = set(nodes)
    read = dict.fromkeys(value for node in nodes for value in node.inputs)
    written = [value for node in nodes for value in node.outputs]
    inputs = [value for value in read if value.constant is None and graph.writers.get(value) not in inside]
    outputs = [
        value for value in written if value in graph.output_set or not inside.issuperset(graph.readers[value])
    ]
    return inputs, outputs


def _subgraph(graph: Graph, nodes: Sequence[Node], number: int) -> Graph:
    inputs, outputs = _edges(graph, nodes)
    names = tuple(value.name for value in outputs)
    return Graph(
        f"{graph.name}.{number}", tuple(inputs), tuple(nodes), tuple(outputs), names, sizes=graph.variables
    )


def _nbytes(value: Value) -> int:
    return math.prod(map(estimate, value.shape)) * value.dtype.itemsize
