"""Passes that put integer operators in the place of products of dequantised arrays."""

from typing import Any, NamedTuple

import attrs
import numpy as np

from topi.core.arguments import Arguments
from topi.core.shapes import same_shape
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.ir.trace import constant
from topi.graph.transforms.binding import binding_of
from topi.graph.transforms.dce import remove_dead_code
from topi.graph.transforms.matching import Matcher
from topi.ops import activations, convolution, elementwise, layers, linalg, packed, quantised, scales, views
from topi.ops.parameters import fits_within

_CONVOLUTIONS = {
    convolution.conv1d: quantised.quantized_conv1d,
    convolution.conv2d: quantised.quantized_conv2d,
    convolution.conv3d: quantised.quantized_conv3d,
}
_INTEGER = (quantised.quantized_matmul, *_CONVOLUTIONS.values())
_SCALED = (quantised.quantize, quantised.dequantize, packed.int4_matmul, *_INTEGER)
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

    def is_bytes_along(self, axis: int | None) -> bool:
        return self.values.dtype.itemsize == 1 and self.block_size is None and self.axis in (None, axis)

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
    return _Quantised(
        *parts, int(call["axis"]) % x.ndim, call["block_size"] and int(call["block_size"]), call["strict"]
    )


def _is_short(*sizes: int) -> bool:
    return all(type(size) is int for size in sizes) and int(np.prod(sizes)) <= _MOST_TERMS


def multiply_as_integers(graph: Graph) -> Graph:
    """Makes one operator of dequantising, a product, and any bias, ReLU and quantising that follow it."""
    if not any(node.operator is quantised.dequantize for node in graph.nodes):
        return graph
    matcher = Matcher(graph)

    def rule(node: Node) -> object:
        matcher.see(node)
        (value, *_), found = node.outputs, None
        if matcher.writer(value, linalg.matmul, layers.linear):
            found = _matrix_product(matcher, node)
        elif matcher.writer(value, *_CONVOLUTIONS):
            found = _convolution(matcher, node)
        elif matcher.writer(value, elementwise.add, activations.relu, quantised.quantize):
            found = _absorbed(matcher, node)
        if isinstance(found, Node):
            matcher.see(found)
        return found

    return remove_dead_code(graph.rewritten(rule))


def _matrix_product(matcher: Matcher, node: Node) -> object:
    (left, right, *rest), (result,) = node.inputs, node.outputs
    if node.operator is layers.linear:  # Its arguments may come by name, in any order.
        left, right = node.arguments["input"], node.arguments["weight"]
    bias = node.arguments["bias"] if rest else None
    a, b = _dequantised(matcher, left), _dequantised(matcher, right)
    if b is None or right.ndim < 2 or any(operand.dtype != result.dtype for operand in node.inputs):
        return None
    b = b.transposed() if node.operator is layers.linear else b
    if (
        a is not None
        and a.strict == b.strict
        and a.is_bytes_along(left.ndim - 2)
        and b.is_bytes_along(right.ndim - 1)
        and _is_short(b.values.shape[-2])
    ):
        call = {**a.named("a"), **b.named("b"), "dtype": result.dtype.name, "strict": b.strict}
        arguments = Arguments((a.values, b.values, bias), call)
        return Node(node.names, quantised.quantized_matmul, arguments, node.outputs)
    if (weight := _in_four_bits(b)) is None:
        return None
    if b.block_size is None and b.axis == 0:
        b = b._replace(scale=_column(b.scale), zero_point=_column(b.zero_point))
    product = packed.int4_matmul(
        left, weight, b.scale, b.zero_point, block_size=b.block_size, strict=b.strict
    )
    return product if bias is None else product + bias


def _column(value: object) -> Any:
    return value if _is_single(value) else views.expand_dims(value, axis=1)


def _in_four_bits(weight: _Quantised) -> object:
    """A constant matrix that loses nothing by it, packed; else None."""
    data, limits = weight.values.constant, packed.LIMITS.get(weight.values.dtype.name)
    if (
        data is None
        or limits is None
        or data.ndim != 2
        or not data.size
        or (weight.block_size and weight.axis)
    ):
        return None
    ends = [
        data.min(),
        data.max(),
        *([] if isinstance(weight.zero_point, Value) else [weight.zero_point or 0]),
    ]
    return packed.pack_int4(weight.values) if limits[0] <= min(ends) and max(ends) <= limits[1] else None


def _convolution(matcher: Matcher, node: Node) -> Node | None:
    call, (result,) = node.arguments, node.outputs
    x, w = _dequantised(matcher, call["input"]), _dequantised(matcher, call["weight"])
    if (
        x is None
        or w is None
        or x.strict != w.strict
        or not (x.is_bytes_along(None) and w.is_bytes_along(0) and _is_short(*w.values.shape[1:]))
        or any(operand.dtype != result.dtype for operand in node.inputs)
    ):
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
            if (
                not (_is_single(own["scale"]) and _is_single(own["zero_point"]))
                or own["strict"] != call["strict"]
            ):
                continue
            call |= {
                "out_scale": own["scale"],
                "out_zero_point": own["zero_point"],
                "dtype": result.dtype.name,
            }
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

    return graph.rewritten(rule) if any(node.operator in _SCALED for node in graph.nodes) else graph
