"""Activation functions. Half types are worked in float32, and rounded once."""

import functools
import math
from collections.abc import Callable

import topi
from genericfunc import InvalidValueError
from schedules import te
from topi.core.shapes import same_shape
from topi.dispatch.inner_calls import stands_for
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.operands import as_dtype, iota, ops, wide
from topi.onnx.registry import register
from topi.ops.declaring import axis_of, internal
from topi.ops.parameters import fits_within


@register("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.leaky_relu(x, alpha)


@register("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    if not fits_within(slope.shape, x.shape):
        raise ShapeError(f"A slope of shape {slope.shape} does not broadcast to the input's {x.shape}.")
    return ops.where(x < 0, x * slope, x)


@register("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    value = as_dtype(x, "float64") if x.dtype.kind in "iu" else wide(x)
    above = ops.where(value > lambd, value - bias, 0)
    return as_dtype(ops.where(value < -lambd, value + bias, above), x.dtype)


@register("Softplus")
def softplus(x: Value) -> Value:
    return ops.softplus(x, threshold=40.0)  # Past this, even float64 cannot tell the result from x.


@register("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return ops.gelu(x, approximate)


def _elu(x: Value, alpha: float = 1.0, width: float = 1.0) -> Value:
    if not width:
        raise InvalidValueError("'alpha' is a divisor, and cannot be 0.")
    return ops.where(x < 0, alpha * ops.expm1(x / width), x)


def swish(x: Value, alpha: float = 1.0) -> Value:
    return ops.silu(x) if alpha == 1 else ops.multiply(x, ops.sigmoid(x * alpha))


def _gated(gate: Value, x: Value) -> Value:
    if not same_shape(gate.shape, x.shape):
        raise ShapeError(f"Its inputs must have one shape, not {gate.shape} and {x.shape}.")
    return ops.multiply(gate, x)


def _register_in_float32(name: str, formula: Callable[..., Value]) -> None:
    @register(name)
    @functools.wraps(formula)
    def converter(*inputs: Value, **attributes: float | str) -> Value:
        return as_dtype(formula(*map(wide, inputs), **attributes), inputs[0].dtype)


_FORMULAS: dict[str, Callable[..., Value]] = {
    "Celu": lambda x, alpha=1.0: _elu(x, alpha, width=alpha),
    "Elu": _elu,
    "GeGLU": lambda a, b, approximate="none": _gated(ops.gelu(a, approximate), b),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: ops.clip(x * alpha + beta, 0, 1),
    "HardSwish": lambda x: x * ops.clip(x * (1 / 6) + 0.5, 0, 1),
    "Mish": lambda x: x * ops.tanh(softplus(x)),
    "Selu": lambda x, alpha=1.6732631921768188, gamma=1.0507010221481323: gamma * _elu(x, alpha),
    "Softsign": lambda x: x / (abs(x) + 1),
    "SwiGLU": lambda a, b, alpha=1.0: _gated(swish(a, alpha), b),
    "Swish": swish,
    "ThresholdedRelu": lambda x, alpha=1.0: ops.where(x > alpha, x, 0),
}
for _name, _formula in _FORMULAS.items():
    _register_in_float32(_name, _formula)


def _hardmax(x: Value, axis: int) -> Value:
    if x.shape[axis] == 0:
        return x
    return as_dtype(ops.argmax(x, axis, keepdims=True) == iota(x.shape[axis], axis, x.ndim), x.dtype)


@internal
def _stepwise_softmax(x: te.Tensor, axis: int) -> te.Tensor:
    """The standard rounds each step to the input's type, and its cases for half types show that."""

    def rounded(step: te.Tensor) -> te.Tensor:
        """A stage that is inlined would otherwise stay in float32."""
        made: te.Tensor = te.compute(step.shape, lambda *at: step[at].astype("float32").astype(step.dtype))
        return made

    powers = rounded(topi.exp(rounded(topi.subtract(x, topi.max(x, axis, keepdims=True)))))
    shares = topi.divide(powers, topi.sum(powers, axis, keepdims=True))
    return stands_for(shares, topi.softmax, lambda: (x, axis), lambda result: result)


def _softmax(x: Value, axis: int) -> Value:
    might_overflow = isinstance(x.shape[axis], te.Expr) or not 0 < x.shape[axis] < 1 << 15
    return ops.softmax(x, axis) if x.dtype.itemsize > 2 or might_overflow else _stepwise_softmax(x, axis)


def of_rows(function: Callable[..., Value], x: Value, *, axis: int | None = None, opset: int) -> Value:
    """Before opset 13, a row is all the axes from `axis` on."""
    default = 1 if opset < 13 else -1
    axis = axis_of(default if axis is None else axis, x.ndim)
    if opset >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    rows = ops.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return ops.reshape(function(rows, axis), x.shape)


for _name, _function in (("Softmax", _softmax), ("LogSoftmax", ops.log_softmax), ("Hardmax", _hardmax)):
    for _since in (1, 13):
        register(_name, since=_since)(functools.partial(of_rows, _function))
