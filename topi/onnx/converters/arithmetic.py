"""Arithmetic, comparisons and logic on each element."""

import functools
import math

import numpy as np

from schedules import te
from schedules.te.tensor import Size
from topi.graph.ir.nodes import Value
from topi.onnx.errors import InferenceError
from topi.onnx.operands import as_dtype, computable, is_float, ops, scalar, wide
from topi.onnx.registry import register
from topi.ops.declaring import elementwise, internal
from topi.ops.parameters import one_of

_OPERATORS = {
    "Abs": ops.abs, "Acos": ops.acos, "Acosh": ops.acosh, "Add": ops.add, "And": ops.logical_and,
    "Asin": ops.asin, "Asinh": ops.asinh, "Atan": ops.atan, "Atanh": ops.atanh,
    "BitwiseAnd": ops.bitwise_and, "BitwiseNot": ops.bitwise_invert, "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor, "Ceil": ops.ceil, "Cos": ops.cos, "Cosh": ops.cosh,
    "Equal": ops.equal, "Exp": ops.exp, "Expm1": ops.expm1, "Floor": ops.floor, "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal, "Less": ops.less,
    "LessOrEqual": ops.less_equal, "Log": ops.log, "Log1p": ops.log1p, "MatMul": ops.matmul,
    "Mul": ops.multiply, "Neg": ops.negative, "Not": ops.logical_not, "Or": ops.logical_or,
    "Reciprocal": ops.reciprocal, "Relu": ops.relu, "Round": ops.round, "Sigmoid": ops.sigmoid,
    "Sign": ops.sign, "Sin": ops.sin, "Sinh": ops.sinh, "Sqrt": ops.sqrt, "Sub": ops.subtract,
    "Tan": ops.tan, "Tanh": ops.tanh, "Xor": ops.logical_xor,
}  # fmt: skip
for _name, _operator in _OPERATORS.items():
    register(_name)(_operator)
register("Max")(lambda *parts: functools.reduce(ops.maximum, parts))
register("Min")(lambda *parts: functools.reduce(ops.minimum, parts))


@register("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    """A constant fill is written into the kernel, where a schedule can see that it is a mask's ``-inf``."""

    def written(fill: Value) -> object:
        is_number = fill.constant is not None and fill.size == 1 and fill.ndim <= condition.ndim
        return np.asarray(fill.constant).flat[0] if is_number and is_float(fill) else fill

    return ops.where(condition, written(x), written(y))


@internal
def _truncating_divide(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return elementwise("divide", te.truncdiv, a, b)


@register("Div")
def div(a: Value, b: Value | Size) -> Value:
    return ops.divide(a, b) if is_float(a) else _truncating_divide(a, b)


@internal
def _fmod(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return elementwise("fmod", te.truncmod, a, b)


@register("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0, opset: int) -> Value:
    if fmod not in (0, 1):
        raise InferenceError(f"Its attribute 'fmod' is 0 or 1, not {fmod}.")
    if not fmod and is_float(a) and opset < 28:
        raise InferenceError("Before opset 28, floats need fmod=1.")
    return _fmod(a, b) if fmod else ops.remainder(a, b)


def _integer_power(x: Value, y: Value) -> Value:
    """Whole exponents stay in integers: a float just short of the result would be cut to the integer below."""
    exact = as_dtype(ops.pow(as_dtype(x, "int64"), as_dtype(y, "int64")), x.dtype)
    if not is_float(y):
        return exact
    is_whole = ops.equal(y, ops.floor(y)) & (ops.abs(as_dtype(y, "float64")) < 2.0**62)
    return ops.where(is_whole, exact, as_dtype(ops.pow(as_dtype(x, "float64"), y), x.dtype))


@register("Pow")
def pow_(x: Value, y: Value) -> Value:
    exponent = math.nan
    if y.constant is not None and y.constant.size == 1 and y.ndim <= x.ndim:
        exponent = float(y.constant.reshape(()))
    if exponent in (1, 2, 3):  # These become products.
        return as_dtype(ops.pow(wide(x), int(exponent)), x.dtype)
    if not is_float(x):
        return _integer_power(x, y)
    if exponent == 0.5:  # This becomes a square root, which differs from C's `pow` at -0 and -inf.
        return ops.abs(ops.where(ops.equal(x, -math.inf), x, ops.pow(x, 0.5)))
    if float(np.float32(exponent)) == exponent:  # Its type need not widen the work.
        return as_dtype(ops.pow(wide(x), exponent), x.dtype)
    return as_dtype(ops.pow(x, y) if x.dtype == y.dtype else ops.pow(wide(x), y), x.dtype)


@register("Erf")
@internal
def _erf(x: te.Tensor) -> te.Tensor:
    return elementwise("erf", lambda value: te.erf(value).astype(x.dtype), x)


register("IsNaN")(lambda x: ops.isnan(computable(x)))


@register("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = computable(x)
    if detect_negative and detect_positive:
        return ops.isinf(x)
    if detect_negative or detect_positive:
        return ops.equal(x, np.inf if detect_positive else -np.inf)
    return ops.full(x.shape, False, "bool")


@register("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    is_left = one_of(direction, ("LEFT", "RIGHT"), "direction") == "LEFT"
    return (ops.bitwise_left_shift if is_left else ops.bitwise_right_shift)(x, y)


def _bound(given: Value | None, x: Value, name: str, sign: int) -> Value | float | None:
    """One that is left out is the type's last finite number, and one that is NaN clips nothing."""
    if given is None:
        return sign * float(np.nextafter(x.dtype.type(np.inf), x.dtype.type(0))) if is_float(x) else None
    bound = scalar(given, name)
    if not is_float(x) or (given.constant is not None and not np.isnan(given.constant).any()):
        return bound
    return ops.where(ops.isnan(bound), sign * np.inf, bound)


@register("Clip")
@register("Clip", since=11)
def clip(
    x: Value, low: Value | None = None, high: Value | None = None, *, opset: int, **limits: float
) -> Value:
    if opset < 11:  # The limits are attributes, and their defaults are those of float32.
        greatest = float(np.finfo(np.float32).max)
        with np.errstate(over="ignore"):
            ends = np.array([limits.get("min", -greatest), limits.get("max", greatest)], x.dtype)
        return ops.clip(x, *ends.tolist())
    least, most = _bound(low, x, "min", -1), _bound(high, x, "max", 1)
    return x if least is None and most is None else ops.clip(x, least, most)


@register("Sum")
def sum_(*parts: Value) -> Value:
    if len(parts) <= 2:
        return functools.reduce(ops.add, parts)
    return as_dtype(functools.reduce(ops.add, map(wide, parts)), parts[0].dtype)


@register("Mean")
def mean(*parts: Value) -> Value:
    return as_dtype(functools.reduce(ops.add, map(wide, parts)) / len(parts), parts[0].dtype)
