"""`Graph`: calls of operators on typed values, each call after those that it reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import attrs
import numpy as np

from genericfunc import ArgumentError
from schedules.ir.expr import Expr, Var
from schedules.ir.speculation import speculating
from targets.errors import UnsupportedError
from topi.core.shapes import same_shape
from topi.graph.ir.interpreter import GraphInterpreter, called
from topi.graph.ir.nodes import Node, Order, Value, variables_of
from topi.graph.ir.printing import drawing, listing
from topi.graph.ir.signature import InputSignature
from topi.graph.ir.trace import Recorder
from topi.graph.ir.variants import GraphSource, Variants

Result = TypeVar("Result")


@attrs.frozen(eq=False, repr=False)
class Graph:
    """Made by `topi.capture`. Print it for a listing, and call it to run its operators one at a time."""

    name: str
    """Of the function or the model that it came from."""
    inputs: tuple[Value, ...]
    """In the order in which a call takes them."""
    nodes: tuple[Node, ...]
    """Each after those that it reads."""
    outputs: tuple[Value, ...]
    """In the order in which a call gives them."""
    output_names: tuple[str, ...]
    """One for each output."""
    is_single: bool = False
    """Whether a call gives its one output, and not a tuple."""
    guards: Mapping[Expr, str] = attrs.field(factory=dict)
    """Internal: what it relies on of its symbolic sizes, each with the name of the call that does."""
    orders: Mapping[Value, Order] = attrs.field(factory=dict)
    """Internal: the order of each value that is not to be stored row-major."""
    origin: str = ""
    """Internal: the ``module:qualname`` of the function that it was captured from."""
    deferral: str = ""
    """Internal: why it has no nodes, and is traced only when it is called."""
    source: GraphSource[Graph] | None = attrs.field(init=False, default=None)
    """Internal: what serves other calls. A rewritten graph has none, since its variants would lack the rewrite."""

    @classmethod
    def recorded(
        cls, recorder: Recorder, name: str, outputs: Mapping[str, object], *, is_single: bool
    ) -> Graph:
        """Internal: of all that `recorder` has recorded."""
        values = tuple(map(recorder.value_of, outputs.values()))
        return cls(name, recorder.inputs, tuple(recorder.nodes), values, tuple(outputs), is_single)

    def with_source(self, source: GraphSource[Graph] | None) -> Self:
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
        """With what `rule` gives in place of each node's outputs. It may call operators; None keeps the node."""
        if self.deferral:
            raise UnsupportedError(f"{self.name} has no nodes to rewrite, since {self.deferral}.")
        others: dict[Value, Value] = {}
        with (
            speculating(self.variables, self.guards) as speculation,
            Recorder(self.inputs).active() as recorder,
        ):
            recorder.has_memory = False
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
        with Recorder(inputs).active() as recorder:
            for node in self.nodes:
                recorder.standing_for = node.names
                results = called(node, [values.get(value, value) for value in node.inputs], sizes)
                values.update(zip(node.outputs, results, strict=True))
        outputs = {
            name: values.get(value, value)
            for name, value in zip(self.output_names, self.outputs, strict=True)
        }
        return Graph.recorded(recorder, self.name, outputs, is_single=self.is_single)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.with_variant(lambda graph: graph._run(args, kwargs), args, kwargs)

    def with_variant(
        self, action: Callable[[Graph], Result], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Result:
        """Internal: what `action` gives for this graph, or else for its variant that takes this call."""
        if self.source is None:
            return action(self)
        usual = None if self.deferral and self.source.trace else functools.partial(action, self)
        return self._variants.serve(
            usual, lambda graph: graph.with_variant(action, args, kwargs), args, kwargs
        )

    @functools.cached_property
    def _variants(self) -> Variants[Graph, Graph]:
        assert self.source is not None
        return Variants(self.source, lambda graph: graph)

    def interpreter(self, args: Sequence[object], kwargs: Mapping[str, object]) -> GraphInterpreter:
        """Internal: raises unless the call fits."""
        given = dict(zip(self.inputs, self.signature.in_order(args, kwargs), strict=True))
        return GraphInterpreter(self.nodes, self.output_set, given, self.signature)

    def _run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        arrays = self.interpreter(args, kwargs)
        for _ in arrays.steps(lambda node, inputs: called(node, inputs, arrays.sizes)):
            pass
        outputs = [
            np.array(value.constant) if arrays[value] is value.constant else arrays[value]
            for value in self.outputs
        ]
        return outputs[0] if self.is_single else tuple(outputs)

    def dot(self) -> str:
        """As Graphviz's language."""
        return drawing(self.name, self.nodes, zip(self.output_names, self.outputs, strict=False))

    def __repr__(self) -> str:
        heading = f"graph {self.name}({', '.join(map(repr, self.inputs))}):"
        if self.deferral:
            return f"{heading} traced when it is called, since {self.deferral}"
        values = dict.fromkeys([*self.readers, *self.outputs])
        lines = [f"{value!r} = constant" for value in values if value.constant is not None]
        lines += [f"require {guard}  # {name}" for guard, name in self.guards.items()]
        lines += [
            *listing(self.nodes, self.orders),
            f"return {', '.join(value.name for value in self.outputs)}",
        ]
        return "\n    ".join([heading, *lines])


def _has_type_of(new: Value, old: Value) -> bool:
    return new.dtype == old.dtype and same_shape(new.shape, old.shape)


def checked_graph(graph: object) -> Graph:
    if not isinstance(graph, Graph):
        raise ArgumentError(
            f"Expected a graph, such as topi.capture(function, *examples) gives, not {graph!r}."
        )
    return graph
