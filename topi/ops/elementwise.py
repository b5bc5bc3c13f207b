"""Operators that work on each element alone. Operands broadcast, and any of them may be a scalar."""

import math
import operator
from collections.abc import Callable
from typing import cast

from numpy.typing import DTypeLike

from genericfunc import ArgumentError, InvalidValueError
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import redeclared
from topi.core.operator import Operator
from topi.dispatch.layouts import NEVER_A_VIEW
from topi.ops.declaring import Operand, builtin, builtin_named, builtin_view, elementwise
from topi.ops.parameters import is_integer


def _unary(name: str, formula: Callable[[te.Expr], te.Expr], meaning: str) -> Operator:
    return builtin_named(name, lambda x: elementwise(name, formula, x), meaning)


def _binary(name: str, formula: Callable[[te.Expr, te.Expr], te.Expr], meaning: str) -> Operator:
    return builtin_named(name, lambda x1, x2: elementwise(name, formula, x1, x2), meaning)


def _number(x: te.Expr) -> te.Expr:
    if x.dtype == "bool":
        raise ArgumentError("Booleans have no sign. Convert them with astype.")
    return x


def _sign(x: te.Expr) -> te.Expr:
    below = x if dtypes.is_unsigned(x.dtype) else te.if_then_else(x < 0, -1, te.abs(_number(x)))
    return te.if_then_else(x > 0, 1, below)


def _signbit(x: te.Expr) -> te.Expr:
    return (te.copysign(1, x) if dtypes.is_float(x.dtype) else x) < 0


def _reciprocal(x: te.Expr) -> te.Expr:
    return 1 / x if dtypes.is_float(x.dtype) else te.truncdiv(True, x)


def _square(x: te.Expr) -> te.Expr:
    return x.astype("int8") if x.dtype == "bool" else x * x


def _logaddexp(a: te.Expr, b: te.Expr) -> te.Expr:
    dtype = dtypes.strong(te.hypot(a, b).dtype)
    a, b = (operand.astype(dtype).astype(dtypes.widened(dtype)) for operand in (a, b))
    # Equal infinities have no difference.
    excess = te.if_then_else(a == b, math.log(2), te.log1p(te.exp(-te.abs(a - b))))
    return (te.maximum(a, b) + excess).astype(dtype)


def _on_truths(formula: Callable[..., te.Expr]) -> Callable[..., te.Expr]:
    return lambda *values: formula(*(value.astype("bool") for value in values))


add = _binary("add", operator.add, "``x1 + x2``.")
subtract = _binary("subtract", operator.sub, "``x1 - x2``.")
multiply = _binary("multiply", operator.mul, "``x1 * x2``.")
divide = _binary("divide", operator.truediv, "``x1 / x2``; integers give float64.")
floor_divide = _binary("floor_divide", te.floordiv, "``x1 // x2``; integers give 0 for a zero divisor.")
remainder = _binary("remainder", te.floormod, "``x1 % x2``, which has the sign of `x2`.")
maximum = _binary("maximum", te.maximum, "The greater of each pair, or NaN if either is.")
minimum = _binary("minimum", te.minimum, "The lesser of each pair, or NaN if either is.")
negative = _unary("negative", operator.neg, "``-x``.")
positive = _unary("positive", _number, "``+x``: a copy.")
abs = _unary("abs", te.abs, "The absolute value.")
square = _unary("square", _square, "``x * x``.")
reciprocal = _unary("reciprocal", _reciprocal, "``1 / x``; integers stay integers, rounded toward zero.")
sign = _unary("sign", _sign, "-1, 0 or 1; NaN stays NaN.")
signbit = _unary("signbit", _signbit, "Whether the sign bit is set, as it is in -0.0.")
copysign = _binary("copysign", te.copysign, "The magnitude of `x1` with the sign of `x2`.")
nextafter = _binary("nextafter", te.nextafter, "The next float after `x1`, toward `x2`.")

ceil = _unary("ceil", te.ceil, "Rounds up.")
floor = _unary("floor", te.floor, "Rounds down.")
trunc = _unary("trunc", te.trunc, "Rounds toward zero.")
round = _unary("round", te.round, "Rounds to the nearest integer, and halves to the even one.")

sqrt = _unary("sqrt", te.sqrt, "The square root.")
hypot = _binary("hypot", te.hypot, "``sqrt(x1**2 + x2**2)``, with no overflow on the way.")
exp = _unary("exp", te.exp, "The exponential.")
expm1 = _unary("expm1", te.expm1, "``exp(x) - 1``, which keeps its digits near 0.")
log = _unary("log", te.log, "The natural logarithm.")
log1p = _unary("log1p", te.log1p, "``log(1 + x)``, which keeps its digits near 0.")
log2 = _unary("log2", te.log2, "The logarithm to base 2.")
log10 = _unary("log10", te.log10, "The logarithm to base 10.")
logaddexp = _binary("logaddexp", _logaddexp, "``log(exp(x1) + exp(x2))``, with no overflow on the way.")

sin = _unary("sin", te.sin, "The sine of radians.")
cos = _unary("cos", te.cos, "The cosine of radians.")
tan = _unary("tan", te.tan, "The tangent of radians.")
asin = _unary("asin", te.asin, "The inverse sine.")
acos = _unary("acos", te.acos, "The inverse cosine.")
atan = _unary("atan", te.atan, "The inverse tangent.")
atan2 = _binary("atan2", te.atan2, "The inverse tangent of ``x1 / x2``, in the right quadrant.")
sinh = _unary("sinh", te.sinh, "The hyperbolic sine.")
cosh = _unary("cosh", te.cosh, "The hyperbolic cosine.")
tanh = _unary("tanh", te.tanh, "The hyperbolic tangent.")
asinh = _unary("asinh", te.asinh, "The inverse hyperbolic sine.")
acosh = _unary("acosh", te.acosh, "The inverse hyperbolic cosine.")
atanh = _unary("atanh", te.atanh, "The inverse hyperbolic tangent.")

equal = _binary("equal", operator.eq, "``x1 == x2``.")
not_equal = _binary("not_equal", operator.ne, "``x1 != x2``.")
less = _binary("less", operator.lt, "``x1 < x2``.")
less_equal = _binary("less_equal", operator.le, "``x1 <= x2``.")
greater = _binary("greater", operator.gt, "``x1 > x2``.")
greater_equal = _binary("greater_equal", operator.ge, "``x1 >= x2``.")
isnan = _unary("isnan", te.isnan, "Whether each element is NaN.")
isinf = _unary("isinf", te.isinf, "Whether each element is infinite.")
isfinite = _unary("isfinite", te.isfinite, "Whether each element is neither infinite nor NaN.")

logical_and = _binary("logical_and", _on_truths(operator.and_), "Whether both are nonzero.")
logical_or = _binary("logical_or", _on_truths(operator.or_), "Whether either is nonzero.")
logical_xor = _binary("logical_xor", _on_truths(operator.xor), "Whether exactly one is nonzero.")
logical_not = _unary("logical_not", _on_truths(operator.invert), "Whether each element is zero.")
bitwise_and = _binary("bitwise_and", operator.and_, "``x1 & x2``.")
bitwise_or = _binary("bitwise_or", operator.or_, "``x1 | x2``.")
bitwise_xor = _binary("bitwise_xor", operator.xor, "``x1 ^ x2``.")
bitwise_invert = _unary("bitwise_invert", operator.invert, "``~x``.")
bitwise_left_shift = _binary("bitwise_left_shift", operator.lshift, "``x1 << x2``.")
bitwise_right_shift = _binary("bitwise_right_shift", operator.rshift, "``x1 >> x2``, which keeps the sign.")


@builtin
def pow(x1: Operand, x2: Operand) -> te.Tensor:
    """``x1 ** x2``. Where an array of integers holds a negative exponent, the result is rounded toward zero."""
    if isinstance(x1, te.Tensor) and not dtypes.is_float(x1.dtype) and is_integer(x2) and cast(int, x2) < 0:
        raise InvalidValueError(f"{x1.dtype} cannot be raised to the power {x2}. Convert it with astype.")
    return elementwise("pow", te.power, x1, x2)


@builtin
def where(condition: Operand, x1: Operand, x2: Operand) -> te.Tensor:
    """`x1` where `condition` holds, else `x2`."""
    return elementwise("where", te.if_then_else, condition, x1, x2)


@builtin
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> te.Tensor:
    """`x`, raised to `min` and then lowered to `max`; either may be None."""
    if isinstance(x, te.Tensor) and dtypes.is_integer(x.dtype):
        # A bound beyond the dtype's range clips nothing, and would not convert.
        least, most = dtypes.limits(x.dtype)
        min = None if isinstance(min, int) and min < least else min
        max = None if isinstance(max, int) and max > most else max
    steps = [(limit, bound) for limit, bound in ((te.maximum, min), (te.minimum, max)) if bound is not None]

    def clipped(value: te.Expr, *bounds: te.Expr) -> te.Expr:
        for (limit, _), bound in zip(steps, bounds, strict=True):
            value = limit(value, bound)
        return value

    return elementwise("clip", clipped, x, *(bound for _, bound in steps))


@builtin_view
def astype(x: Operand, dtype: DTypeLike | None, *, copy: bool = True) -> te.Tensor:
    """`x` converted to `dtype`. With ``copy=False``, an array that has it already is not copied."""
    result = elementwise("astype", lambda value: value.astype(dtype), x)
    return redeclared(result.op, tag=NEVER_A_VIEW)[0] if copy else result
