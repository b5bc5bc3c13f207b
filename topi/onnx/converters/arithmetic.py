"""Arithmetic, comparisons and logic on each element."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

import topi
from schedules import te
from topi.graph.ir.nodes import Value
from topi.onnx.errors import InferenceError
from topi.onnx.operands import as_dtype, is_float, scalar, wide
from topi.onnx.registry import register
from topi.onnx.tensors import dtype_of
from topi.ops.declaring import elementwise, internal
from topi.ops.parameters import one_of

_DIRECT = {
    "Abs": topi.abs, "Acos": topi.acos, "Acosh": topi.acosh, "Asin": topi.asin, "Asinh": topi.asinh,
    "Atan": topi.atan, "Atanh": topi.atanh, "BitwiseNot": topi.bitwise_invert, "Ceil": topi.ceil,
    "Cos": topi.cos, "Cosh": topi.cosh, "Exp": topi.exp, "Expm1": topi.expm1, "Floor": topi.floor,
    "IsNaN": topi.isnan, "Log": topi.log, "Log1p": topi.log1p, "Neg": topi.negative, "Not": topi.logical_not,
    "Reciprocal": topi.reciprocal, "Round": topi.round, "Sign": topi.sign, "Sin": topi.sin, "Sinh": topi.sinh,
    "Sqrt": topi.sqrt, "Tan": topi.tan, "Tanh": topi.tanh, "MatMul": topi.matmul, "Where": topi.where,
}  # fmt: skip
_BINARY = {
    "Add": topi.add, "And": topi.logical_and, "BitwiseAnd": topi.bitwise_and, "BitwiseOr": topi.bitwise_or,
    "BitwiseXor": topi.bitwise_xor, "Equal": topi.equal, "Greater": topi.greater,
    "GreaterOrEqual": topi.greater_equal, "Less": topi.less, "LessOrEqual": topi.less_equal,
    "Mul": topi.multiply, "Or": topi.logical_or, "Sub": topi.subtract, "Xor": topi.logical_xor,
}  # fmt: skip


def _forwarding(function: topi.Operator) -> Callable[..., Value]:
    """The schema has checked the number of inputs."""
    return lambda *inputs: function(*inputs)


for _since, _operators in ((1, _DIRECT), (6, {"Relu": topi.relu, "Sigmoid": topi.sigmoid}), (7, _BINARY)):
    for _name, _operator in _operators.items():
        register(_name, since=_since)(_forwarding(_operator))


@internal
def _truncating_divide(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return elementwise("divide", te.truncdiv, a, b)


@register("Div", since=7)
def div(a: Value, b: Value) -> Value:
    return topi.divide(a, b) if is_float(a) else _truncating_divide(a, b)


@internal
def _fmod(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return elementwise("fmod", te.truncmod, a, b)


@register("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0, opset: int) -> Value:
    if fmod not in (0, 1):
        raise InferenceError(f"Its attribute 'fmod' is 0 or 1, not {fmod}.")
    if not fmod and is_float(a) and opset < 28:
        raise InferenceError("Before opset 28, floats need fmod=1.")
    return _fmod(a, b) if fmod else topi.remainder(a, b)


def _integer_power(x: Value, y: Value) -> Value:
    """Whole exponents stay in integers: a float just short of the result would be cut to the integer below."""
    exact = as_dtype(topi.pow(as_dtype(x, "int64"), as_dtype(y, "int64")), x.dtype)
    if not is_float(y):
        return exact
    is_whole = topi.equal(y, topi.floor(y)) & (topi.abs(as_dtype(y, "float64")) < 2.0**62)
    return topi.where(is_whole, exact, as_dtype(topi.pow(as_dtype(x, "float64"), y), x.dtype))


@register("Pow", since=7)
def pow_(x: Value, y: Value) -> Value:
    exponent = math.nan
    if y.constant is not None and y.constant.size == 1 and y.ndim <= x.ndim:
        exponent = float(y.constant.reshape(()))
    if exponent in (1, 2, 3):  # These become products.
        return as_dtype(topi.pow(wide(x), int(exponent)), x.dtype)
    if not is_float(x):
        return _integer_power(x, y)
    if exponent == 0.5:  # This becomes a square root, which differs from C's `pow` at -0 and -inf.
        return topi.abs(topi.where(topi.equal(x, -math.inf), x, topi.pow(x, 0.5)))
    if float(np.float32(exponent)) == exponent:  # Its type need not widen the work.
        return as_dtype(topi.pow(wide(x), exponent), x.dtype)
    return as_dtype(topi.pow(x, y) if x.dtype == y.dtype else topi.pow(wide(x), y), x.dtype)


@internal
def _erf(x: te.Tensor) -> te.Tensor:
    return elementwise("erf", lambda value: te.erf(value).astype(x.dtype), x)


register("Erf")(_forwarding(_erf))


@register("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return topi.isinf(x)
    if detect_negative or detect_positive:
        return topi.equal(x, np.inf if detect_positive else -np.inf)
    return topi.full(x.shape, False, "bool")


@register("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    is_left = one_of(direction, ("LEFT", "RIGHT"), "direction") == "LEFT"
    return (topi.bitwise_left_shift if is_left else topi.bitwise_right_shift)(x, y)


@register("Clip", since=6)
def clip_by_attributes(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    greatest = float(np.finfo(np.float32).max)
    with np.errstate(over="ignore"):
        low = x.dtype.type(-greatest if min is None else min)
        high = x.dtype.type(greatest if max is None else max)
    return topi.clip(x, float(low), float(high))


def _bound(given: Value | None, x: Value, name: str, sign: int) -> Value | float | None:
    """One that is left out is the type's last finite number, and one that is NaN clips nothing."""
    if not is_float(x):
        return None if given is None else scalar(given, name)
    if given is None:
        return sign * float(np.nextafter(x.dtype.type(np.inf), x.dtype.type(0)))
    bound = scalar(given, name)
    if given.constant is not None and not np.isnan(given.constant).any():
        return bound
    return topi.where(topi.isnan(bound), sign * np.inf, bound)


@register("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    least, most = _bound(low, x, "min", -1), _bound(high, x, "max", 1)
    return x if least is None and most is None else topi.clip(x, least, most)


@register("Max", since=6)
def max_(*parts: Value) -> Value:
    return functools.reduce(topi.maximum, parts)


@register("Min", since=6)
def min_(*parts: Value) -> Value:
    return functools.reduce(topi.minimum, parts)


@register("Sum", since=6)
def sum_(*parts: Value) -> Value:
    if len(parts) <= 2:
        return functools.reduce(operator.add, parts)
    return as_dtype(functools.reduce(operator.add, map(wide, parts)), parts[0].dtype)


@register("Mean", since=6)
def mean(*parts: Value) -> Value:
    return as_dtype(functools.reduce(operator.add, map(wide, parts)) / len(parts), parts[0].dtype)


@register("Cast", since=6)
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """The other attributes concern 8-bit floats alone."""
    return as_dtype(x, dtype_of(to))


@register("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return as_dtype(x, like.dtype)


@internal
def _reinterpret(x: te.Tensor, dtype: str) -> te.Tensor:
    def formula(value: te.Expr) -> te.Expr:
        return value.astype(dtype) if "bool" in (x.dtype, dtype) else te.reinterpret(dtype, value)

    return elementwise("reinterpret", formula, x)


@register("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    if (dtype := dtype_of(to)).itemsize != x.dtype.itemsize:
        raise InferenceError(f"{x.dtype} and {dtype} do not have the same number of bits.")
    return x if dtype == x.dtype else _reinterpret(x, dtype.name)
