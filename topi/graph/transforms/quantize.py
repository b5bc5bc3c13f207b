"""Passes that put integer operators in the place of products of dequantised arrays."""

import math
from typing import Any, NamedTuple

import attrs
import numpy as np

from schedules.te.tensor import Shape
from topi.core.arguments import Arguments
from topi.core.shapes import same_shape
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.ir.trace import constant
from topi.graph.transforms.binding import binding_of
from topi.graph.transforms.peephole import Matcher, calls_any
from topi.ops import activations, convolution, elementwise, linalg, quantised, scales, views
from topi.ops.parameters import fits_within

_CONVOLUTIONS = {
    convolution.conv1d: quantised.quantized_conv1d,
    convolution.conv2d: quantised.quantized_conv2d,
    convolution.conv3d: quantised.quantized_conv3d,
}
_INTEGER = (quantised.quantized_matmul, *_CONVOLUTIONS.values())
_SCALED = (quantised.quantize, quantised.dequantize, quantised.int4_matmul, quantised.int8_matmul, *_INTEGER)
_MOST_TERMS = (1 << 31) // 255**2  # A longer sum might overflow int32, as the float product would not.


class _Quantised(NamedTuple):
    values: Value
    scale: Value | float
    zero_point: Value | int | None
    axis: int | None
    """None if one scale serves all."""
    block_size: int | None
    strict: bool

    def transposed(self) -> "_Quantised":
        """The same matrix with its axes swapped."""
        values, scale, zero_point = map(_transposed, self[:3])
        axis = None if self.axis is None else 1 - self.axis
        return self._replace(values=values, scale=scale, zero_point=zero_point, axis=axis)

    def multiplies(self, other: "_Quantised", rows: int | None, columns: int, summed: Shape) -> bool:
        """Whether an integer operator takes both. Their scales may vary only along `rows` and along `columns`."""
        is_short = all(type(size) is int for size in summed) and math.prod(summed) <= _MOST_TERMS
        are_bytes = all(
            side.values.dtype.itemsize == 1 and side.block_size is None and side.axis in (None, axis)
            for side, axis in ((self, rows), (other, columns))
        )
        return bool(is_short and are_bytes and self.strict == other.strict)

    def named(self, side: str) -> dict[str, object]:
        return {f"{side}_scale": self.scale, f"{side}_zero_point": self.zero_point}


def _transposed(matrix: object) -> Any:
    if not isinstance(matrix, Value) or matrix.ndim != 2:
        return matrix
    if matrix.constant is None:
        return views.matrix_transpose(matrix)
    return constant(matrix.name, matrix.constant.T)


def _is_single(value: object) -> bool:
    return not isinstance(value, Value) or all(type(size) is int and size == 1 for size in value.shape)


def _dequantised(matcher: Matcher, value: Value) -> _Quantised | None:
    if (flipped := matcher.writer(value, views.matrix_transpose)) is not None and value.ndim == 2:
        found = _dequantised(matcher, flipped.inputs[0])
        return found and found.transposed()
    if not (call := matcher.call(value, quantised.dequantize)):
        return None
    x, *others = parts = call["x"], call["scale"], call["zero_point"]
    if all(map(_is_single, others)):
        return _Quantised(*parts, None, None, call["strict"])
    if call["axis"] is None:
        return None
    block_size = call["block_size"] and int(call["block_size"])
    return _Quantised(*parts, int(call["axis"]) % x.ndim, block_size, call["strict"])


def _has_one_type(node: Node) -> bool:
    return len({value.dtype for value in (*node.inputs, *node.outputs)}) == 1


def multiply_as_integers(graph: Graph) -> Graph:
    """Makes one operator of dequantising, a product, and any bias, ReLU and quantising that follow it."""
    if not calls_any(graph, quantised.dequantize):
        return graph
    matcher = Matcher(graph)

    def rule(node: Node) -> object:
        if matcher.writer(node.outputs[0], linalg.matmul, linalg.linear):
            return _matrix_product(matcher, node)
        if matcher.writer(node.outputs[0], *_CONVOLUTIONS):
            return _convolution(matcher, node)
        follows = matcher.writer(node.outputs[0], elementwise.add, activations.relu, quantised.quantize)
        return follows and _absorbed(matcher, node)

    return matcher.rewritten(rule)


def _matrix_product(matcher: Matcher, node: Node) -> object:
    (left, right, *_), bias, (result,) = node.arguments.values(), node.arguments.get("bias"), node.outputs
    a, b = _dequantised(matcher, left), _dequantised(matcher, right)
    if b is None or right.ndim < 2 or not _has_one_type(node):
        return None
    b = b.transposed() if node.operator is linalg.linear else b
    if a and a.multiplies(b, left.ndim - 2, right.ndim - 1, b.values.shape[-2:-1]):
        call = {**a.named("a"), **b.named("b"), "dtype": result.dtype.name, "strict": b.strict}
        arguments = Arguments((a.values, b.values, bias), call)
        return Node(node.names, quantised.quantized_matmul, arguments, node.outputs)
    data = b.values.constant
    if data is None or data.itemsize > 1 or data.ndim != 2 or not data.size or (b.block_size and b.axis):
        return None
    operator, weight = quantised.int8_matmul, b.values
    zero = 0 if isinstance(b.zero_point, Value) else b.zero_point or 0
    least, most = quantised.LIMITS[data.dtype.name]
    if all(least <= end <= most for end in (data.min(), data.max(), zero)):
        operator, weight = quantised.int4_matmul, quantised.pack_int4(weight)
    if b.block_size is None and b.axis == 0:
        b = b._replace(scale=_column(b.scale), zero_point=_column(b.zero_point))
    product = operator(left, weight, b.scale, b.zero_point, block_size=b.block_size, strict=b.strict)
    return product if bias is None else product + bias


def _column(value: object) -> Any:
    return value if _is_single(value) else views.expand_dims(value, axis=1)


def _convolution(matcher: Matcher, node: Node) -> Node | None:
    call, (result,) = node.arguments, node.outputs
    x, w = _dequantised(matcher, call["input"]), _dequantised(matcher, call["weight"])
    if not (x and w and x.multiplies(w, None, 0, w.values.shape[1:]) and _has_one_type(node)):
        return None
    call |= {"input": x.values, "weight": w.values}
    call |= {**x.named("input"), **w.named("weight"), "dtype": result.dtype.name, "strict": w.strict}
    return Node(node.names, _CONVOLUTIONS[node.operator], Arguments((), call), node.outputs)


def _absorbed(matcher: Matcher, node: Node) -> Node | None:
    """The integer operator whose result this node alone reads, with the node's work as its own."""
    own = node.arguments
    first = next(iter(own.values()))
    for value in node.inputs if node.operator is elementwise.add else [first]:
        product = matcher.writer(value, *_INTEGER)
        # A half result would be rounded in between.
        if product is None or value.dtype != np.float32 or not matcher.is_read_once(value):
            continue
        call, (result,) = product.arguments, node.outputs
        if node.operator is quantised.quantize:
            scale, zero = own["scale"], own["zero_point"]
            if not (_is_single(scale) and _is_single(zero)) or own["strict"] != call["strict"]:
                continue
            call |= {"out_scale": scale, "out_zero_point": zero, "dtype": result.dtype.name}
        elif call["activation"] is not None:
            continue
        elif node.operator is activations.relu:
            call["activation"] = "relu"
        else:
            others = [operand for operand in node.inputs if operand is not value]
            if (
                product.operator is not quantised.quantized_matmul
                or call["bias"] is not None
                or [other.dtype for other in others] != [value.dtype]
                or not (fits_within(others[0].shape, value.shape) and same_shape(result.shape, value.shape))
            ):
                continue
            call["bias"] = others[0]
        return Node((*product.names, *node.names), product.operator, Arguments((), call), node.outputs)
    return None


def settle_scales(graph: Graph) -> Graph:
    """Checks the constant scales of strict calls, and drops the zero points that are constant zeros."""

    def rule(node: Node) -> object:
        if node.operator not in _SCALED:
            return None
        call = node.arguments
        known = {name: value.constant for name, value in call.items() if isinstance(value, Value)}
        zeros = []
        for name, data in ((name, data) for name, data in known.items() if data is not None):
            if name.endswith("scale") and call["strict"]:
                scales.check_known(data, name)
            elif name.endswith("zero_point") and not data.any():
                zeros.append(name)
        if not zeros or binding_of(node).is_overridden:
            return None
        call |= dict.fromkeys(zeros) | ({"dtype": node.outputs[0].dtype.name} if "dtype" in call else {})
        return attrs.evolve(node, call=Arguments((), call))

    return graph.rewritten(rule) if calls_any(graph, *_SCALED) else graph
