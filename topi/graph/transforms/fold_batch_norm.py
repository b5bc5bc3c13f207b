"""Folds a batch norm into the convolution before it."""

import numpy as np
import numpy.typing as npt

from topi.core.arguments import Arguments
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.ir.trace import constant
from topi.graph.transforms.dce import remove_dead_code
from topi.graph.transforms.matching import Matcher
from topi.ops import convolution, normalisation

_CONVOLUTIONS = (convolution.conv1d, convolution.conv2d, convolution.conv3d)


def fold_batch_norms(graph: Graph) -> Graph:
    """Scales a convolution's constant weights, in place of normalising what it gives."""
    matcher = Matcher(graph)

    def rule(node: Node) -> object:
        matcher.see(node)
        norm = matcher.call(node.outputs[0], normalisation.batch_norm)
        conv = matcher.writer(norm.get("input"), *_CONVOLUTIONS)
        if conv is None or norm["training"] or not matcher.is_read_once(norm["input"]):
            return None
        call = conv.arguments
        x, weight = call["input"], call["weight"]
        if (
            any(
                value.constant is None
                for value in (*conv.inputs, *node.inputs)
                if value is not x and value is not norm["input"]
            )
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

    return remove_dead_code(graph.rewritten(rule))
