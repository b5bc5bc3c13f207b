"""Activation functions. Half types are worked in float32, and rounded once."""

import math
from typing import Any

import topi
from genericfunc import InvalidValueError
from schedules import te
from topi.core.shapes import same_shape
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.operands import as_dtype, iota, is_overridden, wide
from topi.onnx.registry import register
from topi.ops.declaring import axis_of
from topi.ops.parameters import fits_within


@register("LeakyRelu", since=6)
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return topi.leaky_relu(x, alpha)


@register("PRelu", since=7)
def prelu(x: Value, slope: Value) -> Value:
    if not fits_within(slope.shape, x.shape):
        raise ShapeError(f"A slope of shape {slope.shape} does not broadcast to the input's {x.shape}.")
    return topi.where(topi.less(x, 0), x * slope, x)


@register("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return topi.where(topi.greater(wide(x), alpha), x, 0)


@register("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    value = as_dtype(x, "float64") if x.dtype.kind in "iu" else wide(x)
    above = topi.where(topi.greater(value, lambd), value - bias, 0)
    return as_dtype(topi.where(topi.less(value, -lambd), value + bias, above), x.dtype)


def _exponential_unit(x: Value, alpha: float, gamma: float, width: float) -> Value:
    value = wide(x)
    return as_dtype(gamma * topi.where(value < 0, alpha * topi.expm1(value / width), value), x.dtype)


@register("Elu", since=6)
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return _exponential_unit(x, alpha, 1.0, 1.0)


@register("Selu", since=6)
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return _exponential_unit(x, alpha, gamma, 1.0)


@register("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    if not alpha:
        raise InvalidValueError("'alpha' is a divisor, and cannot be 0.")
    return _exponential_unit(x, alpha, 1.0, alpha)


@register("HardSigmoid", since=6)
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return as_dtype(topi.clip(wide(x) * alpha + beta, 0, 1), x.dtype)


@register("HardSwish")
def hard_swish(x: Value) -> Value:
    value = wide(x)
    return as_dtype(value * hard_sigmoid(value, alpha=1 / 6), x.dtype)


@register("Softplus")
def softplus(x: Value) -> Value:
    return topi.softplus(x, threshold=40.0)  # Past this, even float64 cannot tell the result from x.


@register("Softsign")
def softsign(x: Value) -> Value:
    value = wide(x)
    return as_dtype(value / (topi.abs(value) + 1), x.dtype)


@register("Mish")
def mish(x: Value) -> Value:
    value = wide(x)
    return as_dtype(value * topi.tanh(softplus(value)), x.dtype)


@register("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return topi.gelu(x, approximate)


@register("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return topi.silu(x)
    value = wide(x)
    return as_dtype(value * topi.sigmoid(value * alpha), x.dtype)


def _gated(gate: Value, x: Value) -> Value:
    if not same_shape(gate.shape, x.shape):
        raise ShapeError(f"Its inputs must have one shape, not {gate.shape} and {x.shape}.")
    return as_dtype(gate * wide(x), x.dtype)


@register("SwiGLU")
def swiglu(a: Value, b: Value, *, alpha: float = 1.0) -> Value:
    return _gated(swish(wide(a), alpha=alpha), b)


@register("GeGLU")
def geglu(a: Value, b: Value, *, approximate: str = "none") -> Value:
    return _gated(topi.gelu(wide(a), approximate), b)


def _hardmax(x: Value, axis: int) -> Value:
    if x.shape[axis] == 0:
        return x
    return as_dtype(
        topi.equal(topi.argmax(x, axis, keepdims=True), iota(x.shape[axis], axis, x.ndim)), x.dtype
    )


def _register_along(name: str, function: Any) -> None:
    @register(name)
    def over_the_last_axes(x: Value, *, axis: int = 1) -> Value:
        """Before opset 13, a row is all the axes from `axis` on."""
        axis = axis_of(axis, x.ndim)
        if axis == x.ndim - 1:
            return function(x, axis)
        rows = topi.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
        return topi.reshape(function(rows, axis), x.shape)

    @register(name, since=13)
    def over_one_axis(x: Value, *, axis: int = -1) -> Value:
        return function(x, axis_of(axis, x.ndim))


def _softmax(x: Value, axis: int) -> Value:
    """The standard defines it in steps that each round to the input's type, and its cases for half types show that."""
    length = x.shape[axis]
    might_overflow = isinstance(length, te.Expr) or not 0 < length < 1 << 15
    if x.dtype.itemsize > 2 or might_overflow or is_overridden(topi.softmax):
        return topi.softmax(x, axis)
    powers = topi.exp(x - topi.max(x, axis, keepdims=True))
    return powers / topi.sum(powers, axis, keepdims=True)


_register_along("Softmax", _softmax)
_register_along("LogSoftmax", topi.log_softmax)
_register_along("Hardmax", _hardmax)
