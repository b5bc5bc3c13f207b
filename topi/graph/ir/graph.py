"""`Graph`: calls of operators on typed values, each call after those that it reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from genericfunc import ArgumentError
from schedules.ir.expr import FALSE, Expr, Var
from schedules.ir.speculation import speculating
from schedules.schedule.stage import Refusal
from targets.errors import UnsupportedError
from targets.runtime import transfers
from targets.runtime.device import View
from topi.array import Array, asarray
from topi.core.shapes import holds, same_shape
from topi.core.tracer import Tracer
from topi.errors import GuardError
from topi.graph.ir.nodes import Apply, Node, Order, Sizes, Value, bind_sizes, tracing_once, variables_of
from topi.graph.ir.printing import drawing, listing
from topi.graph.ir.results import Group, packed
from topi.graph.ir.signature import InputSignature, checked_view, guard_error, type_of
from topi.graph.ir.trace import Recorder
from topi.graph.ir.variants import GraphSource, HasVariants, Variants
from topi.ops.elementwise import astype


@attrs.frozen(eq=False, repr=False)
class Graph(HasVariants):
    """Made by `topi.capture`. Print it for a listing, and call it to run its operators one at a time."""

    name: str
    """The name of the function or the model that it came from."""
    inputs: tuple[Value, ...]
    """Its inputs, in the order in which a call takes them."""
    nodes: tuple[Node, ...]
    """Its nodes, each after those that it reads."""
    outputs: tuple[Value, ...]
    """Its outputs, in the order in which a call gives them."""
    output_names: tuple[str, ...]
    """A name for each output."""
    is_single: bool = False
    """Whether a call gives its one output, and not a tuple."""
    guards: Mapping[Expr, str] = attrs.field(factory=dict)
    """Internal: what it relies on of its symbolic sizes, each with the name of the call that does."""
    orders: Mapping[Value, Order] = attrs.field(factory=dict)
    """Internal: the order of each value that is not to be stored row-major."""
    refused: Mapping[Value, Refusal] = attrs.field(factory=dict)
    """Internal: why the nodes that make these values were not fused with those that read them."""
    origin: str = ""
    """Internal: the ``module:qualname`` of the function that it was captured from."""
    deferral: str = ""
    """Internal: why it has no nodes, and is traced only when it is called."""
    sizes: frozenset[Var] = frozenset()
    """Internal: the symbolic sizes of the graphs around it, which it may use."""
    updates: tuple[int, ...] = ()
    """Internal: the places of the inputs that it changes. Its last outputs are their new contents, and no results.

    Such an input among the other outputs stands for the caller's own array.
    """
    groups: tuple[Group, ...] = ()
    """Internal: empty if each result of a call is one output."""
    unfinished: str = ""
    """Internal: why it only finds the sizes that come from data, for a trace that knows them."""
    source: GraphSource | None = attrs.field(init=False, default=None)
    """Internal: what serves other calls. A rewritten graph has none, since its variants would lack the rewrite."""

    @classmethod
    def recorded(cls, recorder: Recorder, name: str, outputs: Mapping[str, object], is_single: bool) -> Self:
        """Internal: the graph of all that `recorder` has recorded."""
        values = tuple(map(recorder.value_of, outputs.values()))
        return cls(name, recorder.inputs, tuple(recorder.nodes), values, tuple(outputs), is_single)

    def with_source(self, source: GraphSource | None) -> Self:
        """Internal: for the front end that has just made it."""
        object.__setattr__(self, "source", source)
        return self

    @functools.cached_property
    def signature(self) -> InputSignature:
        """Internal: checks a call against its inputs and its guards."""
        if self.source and self.source.is_deferred:
            return self.source.signature
        guards = {
            guard: name for guard, name in self.guards.items() if self.produced.isdisjoint(guard.variables)
        }
        return InputSignature(self.name, {value.name: value for value in self.inputs}, guards)

    @property
    def variables(self) -> frozenset[Var]:
        """Internal: all the symbolic sizes that it may use."""
        return (
            variables_of(size for value in self.inputs for size in value.shape) | self.sizes | self.produced
        )

    @functools.cached_property
    def produced(self) -> frozenset[Var]:
        """Internal: the sizes that its own nodes produce."""
        return frozenset(size for node in self.nodes if node.control for size in node.control.sizes)

    @property
    def has_control(self) -> bool:
        """Internal: whether a node holds graphs or produces sizes."""
        return any(node.control for node in self.nodes)

    @property
    def result_names(self) -> tuple[str, ...]:
        """Internal: a name for each result of a call."""
        own = self.output_names[: len(self.output_names) - len(self.updates)]
        return tuple(group.name for group in self.groups) or own

    @functools.cached_property
    def readers(self) -> Mapping[Value, Sequence[Node]]:
        """For every value, each node that reads it, once."""
        found: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                found.setdefault(value, []).append(node)
            found.update((value, []) for value in node.outputs)
        return found

    @functools.cached_property
    def writers(self) -> Mapping[Value, Node]:
        """For every value that is no input and no constant, the node that gives it."""
        return {value: node for node in self.nodes for value in node.outputs}

    @functools.cached_property
    def output_set(self) -> frozenset[Value]:
        """Internal: `outputs`, to look values up in."""
        return frozenset(self.outputs)

    def rewritten(self, rule: Callable[[Node], Any]) -> Graph:
        """A copy with what `rule` gives in place of each node's outputs. It may call operators; None keeps the node."""
        if self.deferral:
            raise UnsupportedError(f"{self.name} has no nodes to rewrite, since {self.deferral}.")
        others: dict[Value, Value] = {}
        recorder = Recorder(self.inputs)
        recorder.has_memory = False
        with speculating(self.variables, self.guards) as speculation, recorder.active():
            for node in self.nodes:
                node, recorder.standing_for, speculation.owner = node.reading(others), node.names, node.name
                result = rule(node)
                if result is None or isinstance(result, Node):
                    recorder.keep(result or node)
                    continue
                made = list(map(recorder.value_of, result if isinstance(result, tuple | list) else [result]))
                if len(made) != len(node.outputs) or not all(map(_has_type_of, made, node.outputs)):
                    raise ArgumentError(
                        f"A pass replaced {list(node.outputs)} with {made}. The types must be the same."
                    )
                others.update(zip(node.outputs, made, strict=True))
        outputs = tuple(others.get(value, value) for value in self.outputs)
        return attrs.evolve(self, nodes=tuple(recorder.nodes), outputs=outputs, guards=speculation.guards)

    def replayed(self, inputs: Sequence[Value], hints: object = None) -> Graph:
        """Internal: the same calls, on inputs of other sizes that pass its guards."""
        sizes, values = dict(self.signature.sizes(inputs)), dict(zip(self.inputs, inputs, strict=True))
        with tracing_once(), Recorder(inputs).active() as recorder:
            for node in self.nodes:
                recorder.standing_for = node.names
                results = node.apply([values.get(value, value) for value in node.inputs], sizes)
                values.update(zip(node.outputs, results, strict=True))
        outputs = dict(zip(self.output_names, map(values.get, self.outputs, self.outputs), strict=True))
        made = Graph.recorded(recorder, self.name, outputs, self.is_single)
        return attrs.evolve(made, updates=self.updates, groups=self.groups)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.with_variant(Graph.run, args, kwargs)

    @functools.cached_property
    def _variants(self) -> Variants[Graph] | None:  # type: ignore[override]
        return None if self.source is None else Variants(self.source, lambda graph: graph)

    def run(self, given: Sequence[object], apply: Apply = Node.apply) -> object:
        """Internal: what a call gives."""
        sizes = dict(self.signature.sizes(list(map(type_of, self.signature.inputs, given))))
        outputs, count = self.evaluated(given, sizes, apply), len(self.outputs) - len(self.updates)
        results = outputs[:count]
        if self.updates:  # A result may be a view of what is about to change.
            own = {self.inputs[at] for at in self.updates}
            pairs = zip(self.outputs, results, strict=False)
            results = [array if value in own else astype(array, array.dtype) for value, array in pairs]
        for at, contents in zip(self.updates, outputs[count:], strict=True):
            (given[at] if isinstance(given[at], Tracer) else asarray(given[at]))[...] = contents  # type: ignore[index]
        return packed(results, self.groups, self.is_single)

    def evaluated(self, given: Sequence[object], sizes: Sizes, apply: Apply) -> list[Any]:
        """Internal: its outputs. It runs one node at a time, and holds each array until its last reader has run."""
        arrays, measured = dict(zip(self.inputs, given, strict=True)), dict[str, tuple[Any, ...]]()
        types = [type_of(value.name, array) for value, array in arrays.items()]
        devices = [typed.device for typed in types if isinstance(typed, View) and not typed.device.is_host]
        unchecked, missing = dict(self.guards), set(self.produced)

        def check_guards() -> None:
            for guard in [guard for guard in unchecked if missing.isdisjoint(guard.variables)]:
                if not holds(bind_sizes(guard, sizes)):
                    raise guard_error(self.name, guard, unchecked[guard], sizes, measured)
                del unchecked[guard]

        def placed(array: object) -> object:
            is_misplaced = devices and isinstance(array, np.ndarray)
            return Array(transfers.moved(checked_view("", array), devices[0])) if is_misplaced else array

        check_guards()
        for node in self.nodes:
            arrays |= {value: placed(value.constant) for value in node.inputs if value not in arrays}
            inputs, control = [arrays[value] for value in node.inputs], node.control
            try:
                results = control.apply(inputs, sizes, apply) if control else apply(node, inputs, sizes)
            except GuardError as error:
                error.measured = measured
                raise
            if control and control.sizes:
                missing.difference_update(control.sizes)
                if key := getattr(control, "key", ""):
                    measured[key] = tuple(sizes[size] for size in control.sizes)
                check_guards()
            arrays.update(zip(node.outputs, map(placed, results), strict=True))
            for value in set(node.inputs) - self.output_set:
                if self.readers[value][-1] is node:
                    del arrays[value]
        if self.unfinished:
            raise guard_error(self.name, FALSE, self.unfinished, sizes, measured)
        constants = (value for value in self.outputs if value.constant is not None)
        arrays |= {value: placed(np.array(value.constant)) for value in constants}
        return [arrays[value] for value in self.outputs]

    def dot(self) -> str:
        """The graph in Graphviz's language."""
        return drawing(self.name, self.nodes, zip(self.output_names, self.outputs, strict=False))

    def __repr__(self) -> str:
        heading = f"graph {self.name}({', '.join(map(repr, self.inputs))}):"
        if self.deferral:
            return f"{heading} traced when it is called, since {self.deferral}"
        values = dict.fromkeys([*self.readers, *self.outputs])
        lines = [f"{value!r} = constant" for value in values if value.constant is not None]
        lines += [f"require {guard}  # {name}" for guard, name in self.guards.items()]
        names, count = [value.name for value in self.outputs], len(self.outputs) - len(self.updates)
        lines += listing(self.nodes, self.orders)
        lines += [
            f"{self.inputs[at].name}[...] = {name}"
            for at, name in zip(self.updates, names[count:], strict=True)
        ]
        return "\n    ".join([heading, *lines, f"return {', '.join(names[:count])}"])


def _has_type_of(new: Value, old: Value) -> bool:
    return new.dtype == old.dtype and same_shape(new.shape, old.shape)


def checked_graph(graph: object) -> Graph:
    if not isinstance(graph, Graph):
        raise ArgumentError(f"Expected a graph, such as topi.capture gives, not {graph!r}.")
    return graph
