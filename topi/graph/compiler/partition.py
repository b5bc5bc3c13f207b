"""Decides which place runs each node, and groups the nodes into partitions that form no cycle."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from genericfunc import ArgumentError, InvalidValueError, Target, UnknownNameError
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
from topi.graph.transforms.binding import binding_of

Selector = str | Operator
"""A node's name, or an operator for all its nodes."""


@attrs.frozen(eq=False)
class Part:
    place: Delegate
    graph: Graph
    reason: str


class Placement:
    """`main` is the module's own target. What it cannot run goes to the first of `fallbacks` that can."""

    def __init__(
        self,
        graph: Graph,
        main: Target,
        delegates: Sequence[Delegate],
        *,
        pin: Mapping[Selector, TargetLike],
        exclude: Iterable[Selector],
        split: bool,
    ) -> None:
        self.main, self.delegates, self._split = Delegate(main), delegates, split
        self.fallbacks = [Delegate(name) for name in ("cpu", "reference") if Target(name) != main]
        self.failures: dict[tuple[str, Target], str] = {}
        """By a node's name, what a target's compiler said of it."""
        self.reasons: dict[str, dict[str, str]] = {}
        """By a node's name, why each target that it was offered to does not run it."""
        self._pinned: dict[str, Delegate] = {}
        if isinstance(exclude, str) or not isinstance(exclude, Iterable) or not isinstance(pin, Mapping):
            raise ArgumentError("pin= is a dict from nodes to targets, and exclude= a list of nodes.")
        places = {delegate.target: delegate for delegate in (*delegates, self.main)}
        for selector, target in (*pin.items(), *((excluded, main) for excluded in exclude)):
            if Target(target) not in places:
                listed = ", ".join(f"'{known}'" for known in places)
                raise InvalidValueError(f"A node can be pinned to {listed}, not to '{target}'.")
            place = places[Target(target)]
            for name in _selected(graph, selector):
                if (other := self._pinned.setdefault(name, place)) is not place:
                    raise InvalidValueError(
                        f"pin= and exclude= put {name!r} on both '{other.target}' and '{place.target}'."
                    )

    def parts(self, graph: Graph) -> list[Part]:
        """In an order in which they can run."""
        self.reasons = {}
        places = {node: self._place(node, self.delegates) for node in graph.nodes}
        for delegate in () if self._split else self.delegates:
            if left := next((node for node in graph.nodes if places[node] is not delegate), None):
                reason = f"it does not take {left.name!r}, and with split=False it takes all or nothing"
                self._take_back([node for node in graph.nodes if places[node] is delegate], reason, places)
        while True:
            phases = _phases(graph, places, [self.main, *self.fallbacks, *self.delegates])
            weighed = [
                (piece, self._weigh(graph, piece, places))
                for phase in phases
                if places[phase[0]] in self.delegates
                for piece in _connected(graph, phase)
            ]
            declined = [
                (piece, costs) for piece, costs in weighed if costs[0] > costs[1] and not self._is_held(piece)
            ]
            if not declined:
                break
            # One delegate at a time, since what it gives up may make the next one's pieces worth their copies.
            first = min((places[piece[0]] for piece, _ in declined), key=self.delegates.index)
            for piece, (copies, saving) in [pair for pair in declined if places[pair[0][0]] is first]:
                self._take_back(
                    piece, f"the copies would take {spelled(copies)}, and save {spelled(saving)}", places
                )
        if len(phases) <= 1:
            place = places[phases[0][0]] if phases else self.main
            return [Part(place, graph, self._reason(graph, graph.nodes, place, places))]
        return [
            Part(
                places[phase[0]],
                _subgraph(graph, phase, at),
                self._reason(graph, phase, places[phase[0]], places),
            )
            for at, phase in enumerate(phases)
        ]

    def _pin(self, node: Node) -> Delegate | None:
        return next((self._pinned[name] for name in node.names if name in self._pinned), None)

    def _is_held(self, piece: Sequence[Node]) -> bool:
        return not self._split or any(map(self._pin, piece))

    def _place(self, node: Node, delegates: Sequence[Delegate]) -> Delegate:
        pinned = self._pin(node)
        for delegate in delegates:
            reason = (
                self._refusal(node, delegate) if pinned in (None, delegate) else "it is pinned or excluded"
            )
            if reason is None:
                return delegate
            self._note(node, delegate, reason)
        return self._at_home(node)

    def _at_home(self, node: Node) -> Delegate:
        for place in (self.main, *self.fallbacks):
            if (reason := self._refusal(node, place)) is None:
                return place
            self._note(node, place, reason)
        raise UnsupportedError(f"{node.name!r} cannot run on any target: {reason}")

    def _refusal(self, node: Node, place: Delegate) -> str | None:
        with place.target:
            failure = next(
                filter(None, (self.failures.get((name, place.target)) for name in node.names)), None
            )
            reason = failure or place.refusal(node)
            return reason or (None if isinstance(place, SubgraphDelegate) else binding_of(node).refusal)

    def _note(self, node: Node, place: Delegate, reason: str) -> None:
        if place is not self.main and place is self._pin(node):
            raise UnsupportedError(f"{node.name!r} is pinned to '{place.target}', which refuses it: {reason}")
        self.reasons.setdefault(node.name, {}).setdefault(str(place.target), reason)

    def _take_back(self, nodes: Iterable[Node], reason: str, places: dict[Node, Delegate]) -> None:
        for node in nodes:
            self._note(node, places[node], reason)
            places[node] = self._place(node, self.delegates[self.delegates.index(places[node]) + 1 :])

    def _weigh(
        self, graph: Graph, nodes: Sequence[Node], places: Mapping[Node, Delegate]
    ) -> tuple[float, float]:
        """The seconds that the copies take, and those that the delegate saves."""
        delegate, own = places[nodes[0]], facts(self.main.target)
        copies = sum(
            delegate.latency + _nbytes(value) / delegate.bandwidth
            for side in _edges(graph, nodes)
            for value in side
        )
        with self.main.target:
            working = (node for node in nodes if not binding_of(node).is_view)
            seconds = sum(estimate_definition(binding_of(node).meaning, own) for node in working)
        return copies, seconds * (1 - 1 / delegate.speedup)

    def _reason(
        self, graph: Graph, nodes: Sequence[Node], place: Delegate, places: Mapping[Node, Delegate]
    ) -> str:
        if place is self.main:
            return "no delegate takes these" if self.delegates else "it is the module's target"
        if place in self.fallbacks:
            return f"'{self.main.target}' cannot run these"
        if self._is_held(nodes):
            return "some are pinned to it" if self._split else "it takes every node"
        copies, saving = self._weigh(graph, nodes, places)
        return f"it saves about {spelled(saving)}, for {spelled(copies)} of copies"


def _selected(graph: Graph, selector: Selector) -> list[str]:
    names = [name for node in graph.nodes for name in node.names]
    if isinstance(selector, Operator):
        return [name for node in graph.nodes if node.operator is selector for name in node.names]
    if selector not in names:
        raise UnknownNameError(f"{graph.name} has no node named {selector!r}. {close_names(selector, names)}")
    return [selector]


def _phases(graph: Graph, places: Mapping[Node, Delegate], order: Sequence[Delegate]) -> list[list[Node]]:
    """Each place in turn runs all that it can. So two phases of a delegate are apart only if one must wait."""
    waits = {
        node: len({graph.writers[value] for value in node.inputs if value in graph.writers})
        for node in graph.nodes
    }
    ready = {place: collections.deque[Node]() for place in order}
    for node in (node for node, count in waits.items() if not count):
        ready[places[node]].append(node)
    phase_of: dict[Node, int] = {}
    count = 0
    while queue := next(filter(None, ready.values()), None):
        while queue:
            phase_of[node := queue.popleft()] = count
            for reader in dict.fromkeys(reader for value in node.outputs for reader in graph.readers[value]):
                waits[reader] -= 1
                if not waits[reader]:
                    ready[places[reader]].append(reader)
        count += 1
    phases: list[list[Node]] = [[] for _ in range(count)]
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
    return Graph(f"{graph.name}.{number}", tuple(inputs), tuple(nodes), tuple(outputs), names)


def _nbytes(value: Value) -> int:
    return math.prod(map(estimate, value.shape)) * value.dtype.itemsize
