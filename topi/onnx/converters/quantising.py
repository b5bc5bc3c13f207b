"""Quantising, and the products of quantised tensors. ONNX allows any scale, so no call is strict."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import topi
from genericfunc import InvalidValueError
from schedules import te
from topi.core.shapes import same_shape
from topi.errors import ShapeError
from topi.onnx.converters.convolutions import kernel_of
from topi.onnx.errors import InferenceError
from topi.onnx.nibbles import HOLDERS, Nibbles, held
from topi.onnx.operands import as_dtype, wide
from topi.onnx.sliding import even, geometry
from topi.onnx.table import register
from topi.onnx.tensors import dtype_of, stored_dtype_of
from topi.ops import packed, quantised, scales
from topi.ops.declaring import internal
from topi.ops.views import made

_CONVOLUTIONS = {1: quantised.quantized_conv1d, 2: quantised.quantized_conv2d, 3: quantised.quantized_conv3d}
_ANY_CONVOLUTION = internal(quantised.convolution_of(None))


def _scale(value: Any) -> Any:
    return as_dtype(value, "float64") if value.dtype == "int32" else value


def _zero(value: Any) -> Any:
    return None if value is None or (value.constant is not None and not value.constant.any()) else value


def _granularity(scale: Any, axis: int, block_size: int, opset: int) -> dict[str, Any]:
    if block_size < 0:
        raise InvalidValueError(f"'block_size' cannot be negative, and is {block_size}.")
    if opset < 13 and scale.ndim and not same_shape(scale.shape, [1]):
        raise ShapeError(f"Before opset 13 the scale is a scalar, not of the shape {scale.shape}.")
    return {"axis": axis, "block_size": block_size or None}


@internal
def _divided(x: te.Tensor, scale: te.Tensor, axis: Any, block_size: Any) -> te.Tensor:
    """Rounded to the half type of `x`, where `quantize` would keep float32."""
    step = scales.lookup(
        scales.scale_of(scale, "scale", "float32", strict=False), "scale", x.shape, axis, block_size
    )
    return made("divided", x.shape, lambda *at: (x(*at).astype("float32") / step(at)).astype(x.dtype))


@register("QuantizeLinear", since=10)
def quantize_linear(
    x: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    opset: int,
) -> Any:
    """`saturate` concerns 8-bit floats alone."""
    own = None if zero_point is None else zero_point.dtype
    dtype = stored_dtype_of(output_dtype) if output_dtype else np.dtype("uint8") if own is None else own
    if own is not None and own != dtype:
        raise InferenceError(f"'output_dtype' is {dtype}, and the zero point holds {own}.")
    layout, scale = _granularity(scale, axis, block_size, opset), _scale(scale)
    working = dtype_of(precision) if precision else scale.dtype
    x, scale = as_dtype(x, working), as_dtype(scale, working)
    if working.itemsize < 4:
        x, scale = wide(_divided(x, scale, **layout)), 1.0
    holder = HOLDERS.get(dtype.name, dtype.name)
    y = topi.quantize(x, scale, _zero(held(zero_point)), dtype=holder, strict=False, **layout)
    return Nibbles(topi.clip(y, *packed.LIMITS[holder]), dtype) if dtype.name in HOLDERS else y


@register("DequantizeLinear", since=10)
def dequantize_linear(
    x: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    opset: int,
) -> Any:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    layout = _granularity(scale, axis, block_size, opset)
    return topi.dequantize(
        held(x), _scale(scale), _zero(held(zero_point)), dtype=dtype.name, strict=False, **layout
    )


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

    def both() -> Any:
        step = (most() - least()) / 255
        step = te.if_then_else(step == 0, 1, step)
        return step, scales.saturated(-least() / step, None, "uint8", strict=False)

    return tuple(te.compute((), both, "fitted"))


@register("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Any) -> Any:
    scale, zero_point = _fitted(x)
    return topi.quantize(x, scale, zero_point, strict=False), scale, zero_point


@register("MatMulInteger", since=10)
def matmul_integer(a: Any, b: Any, a_zero_point: Any = None, b_zero_point: Any = None) -> Any:
    return topi.quantized_matmul(a, b, a_zero_point=_zero(a_zero_point), b_zero_point=_zero(b_zero_point))


def _requantising(scale: Any, zero_point: Any) -> dict[str, Any]:
    return {
        "out_scale": _scale(scale),
        "out_zero_point": _zero(zero_point),
        "dtype": zero_point.dtype.name,
        "strict": False,
    }


@register("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Any, a_scale: Any, a_zero: Any, b: Any, b_scale: Any, b_zero: Any, y_scale: Any, y_zero: Any
) -> Any:
    return topi.quantized_matmul(
        a,
        b,
        a_scale=_scale(a_scale),
        a_zero_point=_zero(a_zero),
        b_scale=_scale(b_scale),
        b_zero_point=_zero(b_zero),
        **_requantising(y_scale, y_zero),
    )


def _convolved(
    x: Any,
    w: Any,
    bias: Any,
    quantising: dict[str, Any],
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Any:
    kernel = kernel_of(x, w, kernel_shape)
    steps, gaps, ends = geometry(
        x, kernel, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations
    )
    operator = _CONVOLUTIONS.get(len(kernel), _ANY_CONVOLUTION)
    return operator(x, w, bias, steps, even(ends) or ends, gaps, group, **quantising)


@register("ConvInteger", since=10)
def conv_integer(x: Any, w: Any, x_zero: Any = None, w_zero: Any = None, **attributes: Any) -> Any:
    zeros = {"input_zero_point": _zero(x_zero), "weight_zero_point": _zero(w_zero)}
    return _convolved(x, w, None, zeros, **attributes)


@register("QLinearConv", since=10)
def qlinear_conv(
    x: Any,
    x_scale: Any,
    x_zero: Any,
    w: Any,
    w_scale: Any,
    w_zero: Any,
    y_scale: Any,
    y_zero: Any,
    bias: Any = None,
    **attributes: Any,
) -> Any:
    quantising = {
        "input_scale": _scale(x_scale),
        "input_zero_point": _zero(x_zero),
        "weight_scale": _scale(w_scale),
        "weight_zero_point": _zero(w_zero),
        **_requantising(y_scale, y_zero),
    }
    return _convolved(x, w, bias, quantising, **attributes)
