"""Passes that look back from a value to the few calls that made it, and put better ones in their place."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from topi.core.arguments import Arguments
from topi.core.operator import Operator
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.ir.trace import constant
from topi.graph.transforms.binding import binding_of
from topi.graph.transforms.dce import remove_dead_code
from topi.ops import convolution, elementwise, normalisation, reductions

_CONVOLUTIONS = (convolution.conv1d, convolution.conv2d, convolution.conv3d)


def calls_any(graph: Graph, *operators: Operator) -> bool:
    return any(node.operator in operators for node in graph.nodes)


class Matcher:
    """Knows the nodes up to the one that is being rewritten. A call that has an override never matches."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._writers: dict[Value, Node] = {}

    def rewritten(self, rule: Callable[[Node], object], needs: Operator | None = None) -> Graph:
        """As `Graph.rewritten`, and without the calls that nothing reads afterwards.

        A graph that never calls `needs` is not shown to the rule.
        """
        if needs is not None and not calls_any(self._graph, needs):
            return remove_dead_code(self._graph)

        def visit(node: Node) -> object:
            self._writers.update(dict.fromkeys(node.outputs, node))
            if isinstance(found := rule(node), Node):
                self._writers.update(dict.fromkeys(found.outputs, found))
            return found

        return remove_dead_code(self._graph.rewritten(visit))

    def writer(self, value: object, *operators: Operator) -> Node | None:
        node = self._writers.get(value) if isinstance(value, Value) else None
        return node if node and node.operator in operators and not binding_of(node).is_overridden else None

    def call(self, value: object, operator: Operator) -> dict[str, Any]:
        """The arguments with which `operator` made `value`; empty if it did not."""
        node = self.writer(value, operator)
        return {} if node is None else node.arguments

    def is_read_once(self, value: Value) -> bool:
        return value not in self._graph.output_set and len(self._graph.readers.get(value, ())) == 1


def fold_batch_norms(graph: Graph) -> Graph:
    """Scales a convolution's constant weights, in place of normalising what it gives."""
    matcher = Matcher(graph)

    def rule(node: Node) -> object:
        norm = matcher.call(node.outputs[0], normalisation.batch_norm)
        conv = matcher.writer(norm.get("input"), *_CONVOLUTIONS)
        if conv is None or norm["training"] or not matcher.is_read_once(norm["input"]):
            return None
        call = conv.arguments
        x, weight = call["input"], call["weight"]
        parameters = {*conv.inputs, *node.inputs} - {x, norm["input"]}
        if (
            any(value.constant is None for value in parameters)
            or weight.constant is None
            or weight.ndim != x.ndim
            or weight.dtype != norm["input"].dtype
            or weight.dtype.itemsize < 4  # Half weights would be rounded again.
            or node.call.has_symbols
        ):
            return None

        def data(value: Value | None, default: float) -> npt.NDArray[np.float64]:
            return np.asarray(default if value is None else value.constant, np.float64)

        with np.errstate(all="ignore"):
            scale = data(norm["weight"], 1) / np.sqrt(data(norm["running_var"], 1) + norm["eps"])
            shift = (data(call["bias"], 0) - data(norm["running_mean"], 0)) * scale + data(norm["bias"], 0)
            scale = scale.astype(weight.dtype).reshape(-1, *[1] * (weight.ndim - 1))
            scaled, shift = weight.constant * scale, shift.astype(weight.dtype)
        # Scaled first, a weight could overflow or vanish where the scaled sum does not.
        vanishes = ((scaled == 0) & (weight.constant != 0) & (scale != 0)).any()
        if vanishes or not (np.isfinite(scaled).all() and np.isfinite(shift).all()):
            return None
        call["weight"] = constant(f"{weight.name}.scaled", scaled)
        call["bias"] = constant(f"{weight.name}.shift", shift)
        return Node((*conv.names, *node.names), conv.operator, Arguments((), call), node.outputs)

    return matcher.rewritten(rule, needs=normalisation.batch_norm)


def keep_digits_of_logarithms(graph: Graph) -> Graph:
    """In ``log(sum(exp(x - max(x))))`` one term is 1, which would round the others away. They go to log1p instead."""
    matcher = Matcher(graph)

    def rule(node: Node) -> object:
        total = matcher.call(matcher.call(node.outputs[0], elementwise.log).get("x"), reductions.sum)
        shifted = matcher.call(total.get("x"), elementwise.exp).get("x")
        difference = matcher.call(shifted, elementwise.subtract)
        peak = matcher.call(difference.get("x2"), reductions.max)
        is_own_peak = peak and peak["x"] is difference["x1"]
        if not (is_own_peak and peak["keepdims"] and peak["axis"] == total["axis"]):
            return None
        is_peak, along = elementwise.equal(shifted, 0), {"axis": total["axis"], "keepdims": total["keepdims"]}
        dtype = node.outputs[0].dtype
        others = reductions.sum(elementwise.where(is_peak, 0, total["x"]), dtype=dtype, **along)
        return elementwise.log1p(others + (reductions.sum(is_peak, dtype=dtype, **along) - 1))

    return matcher.rewritten(rule, needs=elementwise.log)
