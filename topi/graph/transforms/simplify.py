"""Passes that leave a graph with less to compute."""

import math
from collections.abc import Hashable
from typing import Any

import attrs
import numpy as np

from genericfunc import Target
from topi.core.arguments import Arguments
from topi.core.tracer import intercepted_by
from topi.dispatch.select import unseen
from topi.graph.ir.graph import Graph
from topi.graph.ir.interpreter import called
from topi.graph.ir.nodes import Node, Value
from topi.graph.ir.trace import constant
from topi.graph.transforms.binding import binding_of
from topi.graph.transforms.budget import Allowance
from topi.graph.transforms.matching import Matcher
from topi.ops import convolution, elementwise, normalisation, reductions

_LARGEST_GROWTH = 1 << 20  # Bytes that folding may add, beyond widening its inputs four times.
_CONVOLUTIONS = (convolution.conv1d, convolution.conv2d, convolution.conv3d)


def remove_dead_code(graph: Graph) -> Graph:
    """Drops the nodes on which no output depends."""
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return attrs.evolve(graph, nodes=tuple(reversed(kept)))


def share_common_subexpressions(graph: Graph) -> Graph:
    """Makes each call once."""
    seen: dict[Hashable, Node] = {}

    def rule(node: Node) -> Any:
        first = seen.setdefault((node.attributes, *map(id, node.inputs)), node)
        return None if first is node else first.outputs

    return graph.rewritten(rule)


def fold_constants(graph: Graph) -> Graph:
    """Computes now what depends on no input, unless it is overridden or much larger than what it is made from."""
    allowance = Allowance(sum(_nbytes(each) for each in graph.readers if each.constant is not None))

    def rule(node: Node) -> Any:
        if node.call.has_symbols or any(each.constant is None for each in node.inputs):
            return None
        binding = binding_of(node)
        if binding.is_overridden or not all(each.needs_host for each in binding.externs):
            return None
        allowed = 4 * sum(map(_nbytes, node.inputs)) + _LARGEST_GROWTH
        return folded(node) if sum(map(_nbytes, node.outputs)) <= allowed and allowance.covers(node) else None

    return graph.rewritten(rule)


def folded(node: Node) -> list[Value]:
    """The outputs of a node whose inputs are constants. NumPy evaluates it, so no device is needed."""
    with Target("reference"), unseen(), intercepted_by(()):
        arrays = called(node, [each.constant for each in node.inputs], {})
    return [
        constant(value.name, array, value.strides) for value, array in zip(node.outputs, arrays, strict=True)
    ]


def _nbytes(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def fold_batch_norms(graph: Graph) -> Graph:
    """Scales a convolution's constant weights, in place of normalising what it gives."""
    matcher = Matcher(graph)

    def rule(node: Node) -> Any:
        matcher.see(node)
        norm = matcher.call(node.outputs[0], normalisation.batch_norm)
        conv = matcher.writer(norm.get("input"), *_CONVOLUTIONS)
        if conv is None or norm["training"] or not matcher.is_read_once(norm["input"]):
            return None
        call = conv.arguments
        x, weight = call["input"], call["weight"]
        if (
            any(
                each.constant is None
                for each in (*conv.inputs, *node.inputs)
                if each is not x and each is not norm["input"]
            )
            or weight.constant is None
            or weight.ndim != x.ndim
            or weight.dtype != norm["input"].dtype
            or weight.dtype.itemsize < 4  # Half weights would be rounded again.
            or node.call.has_symbols
        ):
            return None

        def data(value: Value | None, default: float) -> Any:
            return default if value is None else np.asarray(value.constant, np.float64)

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

    return remove_dead_code(graph.rewritten(rule))


def keep_digits_of_logarithms(graph: Graph) -> Graph:
    """In ``log(sum(exp(x - max(x))))`` one term is 1, which would round the others away. They go to log1p instead."""
    matcher = Matcher(graph)

    def rule(node: Node) -> Any:
        matcher.see(node)
        total = matcher.call(matcher.call(node.outputs[0], elementwise.log).get("x"), reductions.sum)
        shifted = matcher.call(total.get("x"), elementwise.exp).get("x")
        difference = matcher.call(shifted, elementwise.subtract)
        peak = matcher.call(difference.get("x2"), reductions.max)
        if (
            not peak
            or peak["x"] is not difference["x1"]
            or not peak["keepdims"]
            or peak["axis"] != total["axis"]
        ):
            return None
        is_peak, along = elementwise.equal(shifted, 0), {"axis": total["axis"], "keepdims": total["keepdims"]}
        dtype = node.outputs[0].dtype
        others = reductions.sum(elementwise.where(is_peak, 0, total["x"]), dtype=dtype, **along)
        return elementwise.log1p(others + (reductions.sum(is_peak, dtype=dtype, **along) - 1))

    return remove_dead_code(graph.rewritten(rule))
