"""Conditionals and functions of elements. Results and their types are NumPy's."""

import functools
from collections.abc import Callable

from numpy.typing import DTypeLike

from schedules.errors import ExpressionTypeError
from schedules.ir import dtypes
from schedules.ir.expr import FALSE, Expr, Value
from schedules.ir.operations import call, cast, conjunction, select
from schedules.ir.promotion import apply, as_condition, coerce, convert

__all__ = [
    "abs",
    "acos",
    "acosh",
    "all",
    "any",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "ceil",
    "copysign",
    "cos",
    "cosh",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "floordiv",
    "floormod",
    "fma",
    "fmod",
    "hypot",
    "if_then_else",
    "indexdiv",
    "indexmod",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "log2",
    "log10",
    "maximum",
    "minimum",
    "nearbyint",
    "nextafter",
    "power",
    "reinterpret",
    "round",
    "rsqrt",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "truncdiv",
    "truncmod",
]


def _unary(op: str, meaning: str = "") -> Callable[[Value], Expr]:
    def function(x: Value) -> Expr:
        return apply(op, x)

    function.__name__ = function.__qualname__ = op
    function.__doc__ = meaning or f"As NumPy's ``{op}``."
    return function


def _binary(name: str, op: str = "", meaning: str = "") -> Callable[[Value, Value], Expr]:
    def function(a: Value, b: Value) -> Expr:
        return apply(op or name, a, b)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning or f"As NumPy's ``{name}``."
    return function


exp, exp2, expm1 = map(_unary, ("exp", "exp2", "expm1"))
log, log2, log10, log1p = map(_unary, ("log", "log2", "log10", "log1p"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
sqrt, abs, floor, ceil, trunc = map(_unary, ("sqrt", "abs", "floor", "ceil", "trunc"))
erf = _unary("erf", "The error function.")
atan2, hypot, copysign, nextafter = map(_binary, ("atan2", "hypot", "copysign", "nextafter"))
minimum, maximum, fmod = map(_binary, ("minimum", "maximum", "fmod"))
power = _binary("power", "pow")
floordiv = _binary("floordiv", "floor_divide", "``a // b``: rounds down. Integers give 0 for a zero divisor.")
floormod = _binary("floormod", "remainder", "``a % b``, with the sign of `b`. Integers give 0 for ``a % 0``.")
indexdiv = _binary("indexdiv", "floor_divide", "TVM's name for `floordiv` of indices.")
indexmod = _binary("indexmod", "remainder", "TVM's name for `floormod` of indices.")
truncdiv = _binary("truncdiv", "trunc_divide", "Divides toward zero. Integers give 0 for a zero divisor.")
truncmod = _binary("truncmod", "fmod", "The remainder of `truncdiv`, with the sign of `a`.")


def if_then_else(cond: Value, t: Value, f: Value) -> Expr:
    """`t` where `cond` holds, else `f`. Only the chosen side has to be within its tensors."""
    a, b = convert(t), convert(f)
    dtype = dtypes.promote(a.dtype, b.dtype)
    return select(as_condition(cond), coerce(a, dtype), coerce(b, dtype))


def all(*conditions: Value) -> Expr:
    """Whether every condition holds."""
    return conjunction(map(as_condition, conditions))


def any(*conditions: Value) -> Expr:
    """Whether some condition holds."""
    start: Expr = FALSE
    return functools.reduce(lambda a, b: a | b, map(as_condition, conditions), start)


def round(x: Value) -> Expr:
    """To the nearest integer, and halves to the even one."""
    value = convert(x)
    return apply("rint", value) if dtypes.is_float(value.dtype) else value


def nearbyint(x: Value) -> Expr:
    """TVM's other name for `round`."""
    return round(x)


def fma(a: Value, b: Value, c: Value) -> Expr:
    """``a * b + c``, rounded once. Written with ``*`` and ``+``, it is rounded twice."""
    x, y, z = map(convert, (a, b, c))
    dtype = (plain := x * y + z).dtype
    if not dtypes.is_float(dtype):
        return plain
    return call("fma", dtype, *(cast(operand, dtype) for operand in (x, y, z)))


def rsqrt(x: Value) -> Expr:
    """``1 / sqrt(x)``."""
    return 1 / sqrt(x)


def sigmoid(x: Value) -> Expr:
    """``1 / (1 + exp(-x))``, in a form that keeps its digits for very negative `x`."""
    value = convert(x)
    value = cast(value, dtypes.floating(value.dtype))
    small = exp(-abs(value))
    return select(value < 0, small, cast(convert(1), value.dtype)) / (1 + small)


def isnan(x: Value) -> Expr:
    """Whether `x` is NaN."""
    value = convert(x)
    return value != value if dtypes.is_float(value.dtype) else FALSE


def isinf(x: Value) -> Expr:
    """Whether `x` is infinite."""
    value = convert(x)
    return abs(value) == float("inf") if dtypes.is_float(value.dtype) else FALSE


def isfinite(x: Value) -> Expr:
    """Whether `x` is neither infinite nor NaN."""
    value = convert(x)
    return abs(value) < float("inf") if dtypes.is_float(value.dtype) else ~FALSE


def reinterpret(dtype: DTypeLike, x: Value) -> Expr:
    """The value of `dtype` that has the bits of `x`."""
    value, name = convert(x), dtypes.named(dtype)
    source = dtypes.strong(value.dtype)
    if dtypes.bits(name) != dtypes.bits(source) or "bool" in (name, source):
        raise ExpressionTypeError(f"{source} cannot be reinterpreted as {name}: use numbers of one width.")
    return call("reinterpret", name, cast(value, source))
