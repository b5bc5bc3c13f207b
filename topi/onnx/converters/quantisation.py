"""Quantising, and the products of quantised tensors. ONNX allows any scale, so no call is strict."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from genericfunc import InvalidValueError
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Size
from topi.core.shapes import same_shape
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.converters.casts import converted
from topi.onnx.converters.convolutions import conv_geometry
from topi.onnx.errors import InferenceError
from topi.onnx.operands import as_dtype, computable, is_float, ops, wide
from topi.onnx.registry import Outputs, register
from topi.onnx.tensors import dtype_of
from topi.onnx.windows import even, operator_over
from topi.ops import quantised, scales
from topi.ops.declaring import internal
from topi.ops.stages import made


def _scale(value: Value) -> Value:
    return as_dtype(value, "float64") if value.dtype == "int32" else computable(value)


def _zero(value: Value | None) -> Value | None:
    is_zero = value is None or (value.constant is not None and not value.constant.any())
    return None if value is None or is_zero else computable(value)


def _granularity(scale: Value, axis: int, block_size: int, opset: int) -> dict[str, Any]:
    if block_size < 0:
        raise InvalidValueError(f"'block_size' cannot be negative, and is {block_size}.")
    if opset < 13 and scale.ndim and not same_shape(scale.shape, [1]):
        raise ShapeError(f"Before opset 13 the scale is a scalar, not of the shape {scale.shape}.")
    return {"axis": axis, "block_size": block_size or None}


@internal
def _divided(x: te.Tensor, scale: te.Tensor, axis: int, block_size: int | None) -> te.Tensor:
    """``x / scale`` in the type of `x`. `quantize` would keep a half type in float32, and gives only integers."""
    step = scales.lookup(
        scales.scale_of(scale, "scale", "float32", strict=False), "scale", x.shape, axis, block_size
    )
    return made("divided", x.shape, lambda *at: (x(*at).astype("float32") / step(at)).astype(x.dtype))


@internal
def _spread(
    values: te.Tensor, name: str, shape: Sequence[Size], axis: int, block_size: int | None
) -> te.Tensor:
    """The scale or the zero point of each element."""
    found = scales.lookup(values, name, shape, axis, block_size)
    return made("spread", shape, lambda *at: found(at))


@register("QuantizeLinear")
def quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    opset: int,
) -> Value:
    own = None if zero_point is None else zero_point.dtype
    dtype = dtype_of(output_dtype) if output_dtype else np.dtype("uint8") if own is None else own
    if own is not None and own != dtype:
        raise InferenceError(f"'output_dtype' is {dtype}, and the zero point holds {own}.")
    layout, scale = _granularity(scale, axis, block_size, opset), _scale(scale)
    working = dtype_of(precision) if precision else scale.dtype
    x, scale = as_dtype(x, working), as_dtype(scale, working)
    zero, is_divided = _zero(zero_point), working.itemsize < 4 or dtypes.is_float(dtype.name)
    if is_divided:
        x = wide(_divided(x, scale, **layout))
    if dtypes.is_float(dtype.name):
        if dtype.name not in dtypes.NARROW:
            raise InferenceError(f"'output_dtype' is an integer or a float of 8 bits or fewer, not {dtype}.")
        x = x if zero is None else x + _spread(zero, "zero_point", x.shape, **layout)
        return converted(x, dtype, saturate, opset)
    step = 1.0 if is_divided else scale
    if dtype.name not in dtypes.NARROW:
        return ops.quantize(x, step, zero, dtype=dtype.name, strict=False, **layout)
    holder = "uint8" if dtypes.is_unsigned(dtype.name) else "int8"
    y = ops.quantize(x, step, zero, dtype=holder, strict=False, **layout)
    return ops.astype(ops.clip(y, *dtypes.limits(dtype.name)), dtype)


@register("DequantizeLinear")
def dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    opset: int,
) -> Value:
    x, scale, zero = computable(x), _scale(scale), _zero(zero_point)
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    layout = _granularity(scale, axis, block_size, opset)
    if not is_float(x):
        return ops.dequantize(x, scale, zero, dtype=dtype.name, strict=False, **layout)
    steps = x if zero is None else x - _spread(zero, "zero_point", x.shape, **layout)
    return as_dtype(steps * _spread(scale, "scale", x.shape, **layout), scales.float_dtype(dtype))


@internal
def _fitted(x: te.Tensor) -> tuple[te.Tensor, te.Tensor]:
    """The scale and the zero point that spread a range, widened to hold 0, over uint8."""
    zero, inner = te.const(0, x.dtype), [te.reduce_axis((0, size), "k") for size in x.shape]
    ends = te.comm_reducer(
        lambda a, b: (te.minimum(a[0], b[0]), te.maximum(a[1], b[1])), lambda *dtypes: (zero, zero)
    )
    if inner:
        least, most = te.compute((), lambda: ends((x(*inner), x(*inner)), axis=inner), "range")
    else:
        least, most = te.compute((), lambda: (te.minimum(x(), zero), te.maximum(x(), zero)), "range")
    return tuple(te.compute((), lambda: scales.spanning(least(), most()), "fitted"))


@register("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> Outputs:
    scale, zero_point = _fitted(x)
    return ops.quantize(x, scale, zero_point, strict=False), scale, zero_point


@register("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> Value:
    return ops.quantized_matmul(a, b, a_zero_point=_zero(a_zero_point), b_zero_point=_zero(b_zero_point))


def _requantising(inputs: Sequence[Value], first: str, second: str) -> dict[str, object]:
    """In a QLinear operator, a scale and a zero point follow each of two operands. Then come the result's."""
    options: dict[str, object] = {"dtype": inputs[7].dtype.name, "strict": False}
    for name, at in ((first, 1), (second, 4), ("out", 6)):
        options |= {f"{name}_scale": _scale(inputs[at]), f"{name}_zero_point": _zero(inputs[at + 1])}
    return options


def _real(inputs: Sequence[Value], axis: int, opset: int) -> Value:
    """An operand of a product, in float32. A vector of scales lies along `axis`, and any other array broadcasts."""
    x, scale, zero_point = inputs
    if scale.ndim < 2:
        return dequantize_linear(x, wide(scale), zero_point, axis=axis, opset=opset)
    return ops.multiply(as_dtype(x, "float32") - as_dtype(zero_point, "float32"), scale)


@register("QLinearMatMul")
def qlinear_matmul(*inputs: Value, opset: int) -> Value:
    if any(is_float(inputs[at]) for at in (0, 3, 7)):
        a, b = _real(inputs[:3], -2, opset), _real(inputs[3:6], -1, opset)
        return quantize_linear(ops.matmul(a, b), wide(inputs[6]), inputs[7], opset=opset)
    return ops.quantized_matmul(inputs[0], inputs[3], **_requantising(inputs, "a", "b"))


def _convolved(
    x: Value, w: Value, bias: Value | None, quantising: dict[str, Any], *, group: int = 1, **window: Any
) -> Value:
    steps, gaps, ends = conv_geometry(x, w, **window)
    operator = operator_over(len(steps), "quantized_conv", quantised.convolution_of)
    return operator(x, w, bias, steps, even(ends) or ends, gaps, group, **quantising)


@register("ConvInteger")
def conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    zeros = {"input_zero_point": _zero(x_zero), "weight_zero_point": _zero(w_zero)}
    return _convolved(x, w, None, zeros, **attributes)


@register("QLinearConv")
def qlinear_conv(*inputs: Value, **attributes: Any) -> Value:
    bias = inputs[8] if len(inputs) > 8 else None
    return _convolved(inputs[0], inputs[3], bias, _requantising(inputs, "input", "weight"), **attributes)
