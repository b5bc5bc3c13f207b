"""`Graph`: calls of operators on typed values, each call after those that it reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from genericfunc import ArgumentError
from schedules.ir.expr import Expr, Var
from schedules.ir.speculation import speculating
from schedules.schedule.stage import Refusal
from schedules.te.tensor import Size
from targets.errors import UnsupportedError
from targets.runtime import transfers
from targets.runtime.device import View
from topi.array import Array
from topi.core.shapes import same_shape
from topi.graph.ir.nodes import Node, Order, Value, tracing_once, variables_of
from topi.graph.ir.printing import drawing, listing
from topi.graph.ir.signature import InputSignature, checked_view, type_of
from topi.graph.ir.trace import Recorder
from topi.graph.ir.variants import GraphSource, HasVariants, Variants

Apply = Callable[[Node, Sequence[object], Mapping[Var, Size]], Sequence[object]]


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
        return InputSignature(self.name, {value.name: value for value in self.inputs}, self.guards)

    @property
    def variables(self) -> frozenset[Var]:
        """Internal: the symbolic sizes of its inputs."""
        return variables_of(size for value in self.inputs for size in value.shape)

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

    def replayed(self, inputs: Sequence[Value]) -> Graph:
        """Internal: the same calls, on inputs of other sizes that pass its guards."""
        sizes, values = self.signature.sizes(inputs), dict(zip(self.inputs, inputs, strict=True))
        with tracing_once(), Recorder(inputs).active() as recorder:
            for node in self.nodes:
                recorder.standing_for = node.names
                results = node.apply([values.get(value, value) for value in node.inputs], sizes)
                values.update(zip(node.outputs, results, strict=True))
        outputs = dict(zip(self.output_names, map(values.get, self.outputs, self.outputs), strict=True))
        return Graph.recorded(recorder, self.name, outputs, self.is_single)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.with_variant(
            lambda graph: graph.run(graph.signature.in_order(args, kwargs)), args, kwargs
        )

    @functools.cached_property
    def _variants(self) -> Variants[Graph] | None:  # type: ignore[override]
        return None if self.source is None else Variants(self.source, lambda graph: graph)

    def run(self, given: Sequence[object], apply: Apply = Node.apply) -> object:
        """Internal: runs the nodes one at a time, and holds each array until its last reader has run."""
        types = list(map(type_of, self.signature.inputs, given))
        sizes, arrays = self.signature.sizes(types), dict(zip(self.inputs, given, strict=True))
        devices = [typed.device for typed in types if isinstance(typed, View) and not typed.device.is_host]

        def placed(array: object) -> object:
            is_misplaced = devices and isinstance(array, np.ndarray)
            return Array(transfers.moved(checked_view("", array), devices[0])) if is_misplaced else array

        for node in self.nodes:
            arrays |= {value: placed(value.constant) for value in node.inputs if value not in arrays}
            results = apply(node, [arrays[value] for value in node.inputs], sizes)
            arrays.update(zip(node.outputs, map(placed, results), strict=True))
            for value in set(node.inputs) - self.output_set:
                if self.readers[value][-1] is node:
                    del arrays[value]
        constants = (value for value in self.outputs if value.constant is not None)
        arrays |= {value: placed(np.array(value.constant)) for value in constants}
        outputs = [arrays[value] for value in self.outputs]
        return outputs[0] if self.is_single else tuple(outputs)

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
        returned = ", ".join(value.name for value in self.outputs)
        return "\n    ".join([heading, *lines, *listing(self.nodes, self.orders), f"return {returned}"])


def _has_type_of(new: Value, old: Value) -> bool:
    return new.dtype == old.dtype and same_shape(new.shape, old.shape)


def checked_graph(graph: object) -> Graph:
    if not isinstance(graph, Graph):
        raise ArgumentError(f"Expected a graph, such as topi.capture gives, not {graph!r}.")
    return graph
