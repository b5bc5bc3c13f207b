"""Activation functions. Half types are worked in float32, and rounded once."""

import math
from collections.abc import Callable
from typing import Any

import topi
from genericfunc import InvalidValueError
from schedules import te
from topi.core.shapes import same_shape
from topi.errors import ShapeError
from topi.onnx.converters.arithmetic import as_type, wide
from topi.onnx.table import register
from topi.ops.attributes import fits_within, real
from topi.ops.declaring import axis_of, elementwise, internal
from topi.ops.precision import widened
from topi.ops.views import made, replaced


def _applied(name: str, formula: Callable[..., Any], x: te.Tensor, *attributes: Any) -> te.Tensor:
    def at_element(value: te.Expr) -> Any:
        value = widened(value)
        return formula(value, *(real(each, name, value.dtype) for each in attributes)).astype(x.dtype)

    return elementwise(name, at_element, x)


@register("Relu", since=6)
def relu(x: Any) -> Any:
    return topi.relu(x)


@register("LeakyRelu", since=6)
def leaky_relu(x: Any, *, alpha: float = 0.01) -> Any:
    return topi.leaky_relu(x, alpha)


@register("PRelu", since=7)
def prelu(x: Any, slope: Any) -> Any:
    if not fits_within(slope.shape, x.shape):
        raise ShapeError(f"A slope of shape {slope.shape} does not broadcast to the input's {x.shape}.")
    return topi.where(topi.less(x, 0), x * slope, x)


@register("ThresholdedRelu")
def thresholded_relu(x: Any, *, alpha: float = 1.0) -> Any:
    return topi.where(topi.greater(wide(x), alpha), x, 0)


@register("Shrink")
def shrink(x: Any, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    value = as_type(x, "float64") if x.dtype.kind in "iu" else wide(x)
    above = topi.where(topi.greater(value, lambd), value - bias, 0)
    return as_type(topi.where(topi.less(value, -lambd), value + bias, above), x.dtype)


@internal
def _exponential_unit(x: te.Tensor, alpha: Any, gamma: Any, width: Any) -> te.Tensor:
    def formula(value: Any, alpha: Any, gamma: Any, width: Any) -> Any:
        return gamma * te.if_then_else(value < 0, alpha * te.expm1(value / width), value)

    return _applied("elu", formula, x, alpha, gamma, width)


@register("Elu", since=6)
def elu(x: Any, *, alpha: float = 1.0) -> Any:
    return _exponential_unit(x, alpha, 1.0, 1.0)


@register("Selu", since=6)
def selu(x: Any, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return _exponential_unit(x, alpha, gamma, 1.0)


@register("Celu")
def celu(x: Any, *, alpha: float = 1.0) -> Any:
    if not alpha:
        raise InvalidValueError("'alpha' is a divisor, and cannot be 0.")
    return _exponential_unit(x, alpha, 1.0, alpha)


@register("Sigmoid", since=6)
def sigmoid(x: Any) -> Any:
    return topi.sigmoid(x)


@register("HardSigmoid", since=6)
def hard_sigmoid(x: Any, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return as_type(topi.clip(wide(x) * alpha + beta, 0, 1), x.dtype)


@register("HardSwish")
def hard_swish(x: Any) -> Any:
    value = wide(x)
    return as_type(value * hard_sigmoid(value, alpha=1 / 6), x.dtype)


@register("Softplus")
def softplus(x: Any) -> Any:
    return topi.softplus(x, threshold=40.0)  # Past this, even float64 cannot tell the result from x.


@register("Softsign")
def softsign(x: Any) -> Any:
    value = wide(x)
    return as_type(value / (topi.abs(value) + 1), x.dtype)


@register("Mish")
def mish(x: Any) -> Any:
    value = wide(x)
    return as_type(value * topi.tanh(softplus(value)), x.dtype)


@register("Gelu")
def gelu(x: Any, *, approximate: str = "none") -> Any:
    return topi.gelu(x, approximate)


@register("Swish")
def swish(x: Any, *, alpha: float = 1.0) -> Any:
    if alpha == 1:
        return topi.silu(x)
    value = wide(x)
    return as_type(value * topi.sigmoid(value * alpha), x.dtype)


def _gated(gate: Any, x: Any) -> Any:
    if not same_shape(gate.shape, x.shape):
        raise ShapeError(f"Its inputs must have one shape, not {gate.shape} and {x.shape}.")
    return as_type(gate * wide(x), x.dtype)


@register("SwiGLU")
def swiglu(a: Any, b: Any, *, alpha: float = 1.0) -> Any:
    return _gated(swish(wide(a), alpha=alpha), b)


@register("GeGLU")
def geglu(a: Any, b: Any, *, approximate: str = "none") -> Any:
    return _gated(topi.gelu(wide(a), approximate), b)


@internal
def _marked(x: te.Tensor, places: te.Tensor, axis: int) -> te.Tensor:
    """Like `x`, with a 1 at each of `places` along `axis`."""
    axis = axis_of(axis, x.ndim)
    return made("hardmax", x.shape, lambda *at: (places(*replaced(at, axis)) == at[axis]).astype(x.dtype))


def _hardmax(x: Any, axis: int) -> Any:
    return x if x.shape[axis] == 0 else _marked(x, topi.argmax(x, axis), axis)


def _register_along(name: str, function: Any) -> None:
    @register(name)
    def over_the_last_axes(x: Any, *, axis: int = 1) -> Any:
        """Before opset 13, a row is all the axes from `axis` on."""
        axis = axis_of(axis, x.ndim)
        if axis == x.ndim - 1:
            return function(x, axis)
        rows = topi.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
        return topi.reshape(function(rows, axis), x.shape)

    @register(name, since=13)
    def over_one_axis(x: Any, *, axis: int = -1) -> Any:
        return function(x, axis_of(axis, x.ndim))


def _softmax(x: Any, axis: int) -> Any:
    """The standard defines it in steps that each round to the input's type, which shows in half types."""
    length = x.shape[axis]
    if (
        x.dtype.itemsize > 2 or isinstance(length, te.Expr) or not 0 < length < 1 << 15
    ):  # Or the sum might overflow.
        return topi.softmax(x, axis)
    powers = topi.exp(x - topi.max(x, axis, keepdims=True))
    return powers / topi.sum(powers, axis, keepdims=True)


_register_along("Softmax", _softmax)
_register_along("LogSoftmax", topi.log_softmax)
_register_along("Hardmax", _hardmax)
