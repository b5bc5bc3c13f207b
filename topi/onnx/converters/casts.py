"""Conversions between element types."""

import math

import ml_dtypes
import numpy as np

from schedules import te
from schedules.ir import dtypes, narrow
from topi.graph.ir.nodes import Value
from topi.onnx.errors import InferenceError
from topi.onnx.operands import as_dtype, ops
from topi.onnx.registry import register
from topi.onnx.tensors import dtype_of
from topi.ops.declaring import elementwise, internal
from topi.ops.parameters import one_of

_SATURATES_EVERY_INFINITY = 24  # Before this opset, an infinity becomes NaN in the types that have no -0.


@internal
def _power_of_two(x: te.Tensor, rounding: str, saturate: bool) -> te.Tensor:
    """The standard leaves a negative number open, and here it counts as its size."""

    def power(value: te.Expr) -> te.Expr:
        code = narrow.power_code(value, rounding)
        if saturate:
            code = te.if_then_else(te.isnan(value), 255, te.minimum(code, 254))
        else:
            bits = f"int{dtypes.bits(value.dtype)}"  # As floats, a device might take the least power for 0.
            least, greatest = (te.reinterpret(bits, te.const(2.0**n, value.dtype)) for n in (-127, 127))
            size = te.reinterpret(bits, value) & te.max_value(bits)
            code = te.if_then_else((size < least) | (size > greatest), 255, code)
        return te.reinterpret(narrow.POWERS, code.astype("uint8"))

    return elementwise("power_of_two", power, x)


def converted(
    x: Value, dtype: np.dtype[np.generic], saturate: int, opset: int, round_mode: str = "up"
) -> Value:
    """`saturate` concerns the 8-bit floats alone, and `round_mode` the one that is a power of two."""
    if x.dtype == dtype or not dtype.name.startswith("float8"):
        return as_dtype(x, dtype)
    x = x if x.dtype == "float64" else as_dtype(x, "float32")
    if dtype.name == narrow.POWERS:
        rounding = one_of(round_mode, ("up", "down", "nearest"), "round_mode")
        power: Value = _power_of_two(x, rounding, bool(saturate))
        return power
    if saturate:
        most = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        keeps_infinities = dtype.name.endswith("uz") and opset < _SATURATES_EVERY_INFINITY
        clipped = ops.clip(x, -most, most)
        x = ops.where(ops.isinf(x), math.nan, clipped) if keeps_infinities else clipped
    return ops.astype(x, dtype)


@register("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up", opset: int) -> Value:
    return converted(x, dtype_of(to), saturate, opset, round_mode)


@register("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up", opset: int) -> Value:
    return converted(x, like.dtype, saturate, opset, round_mode)


@register("BitCast")
@internal
def _bit_cast(x: te.Tensor, *, to: int) -> te.Tensor:
    dtype = dtype_of(to).name
    if len({dtypes.NARROW.get(name) or dtypes.bits(name) for name in (x.dtype, dtype)}) > 1:
        raise InferenceError(f"{x.dtype} and {dtype} do not have the same number of bits.")

    def same_bits(value: te.Expr) -> te.Expr:
        value = value.astype("uint8") if x.dtype == "bool" else value
        return (
            te.reinterpret("uint8", value).astype(dtype) if dtype == "bool" else te.reinterpret(dtype, value)
        )

    return elementwise("reinterpret", same_bits, x)
