"""The rules of elementwise operators and activations."""

import functools
import math
from typing import Any

import topi
from schedules import te
from topi.autodiff.rules.precision import work_wide
from topi.autodiff.rules.table import RULES, Gradients, Rule, passes_nothing, rule
from topi.methods import Methods
from topi.ops.declaring import elementwise, internal
from topi.ops.precision import widened

_SATURATED = 1000  # Beyond it an activation's slope is 0 or 1 in any type, and an infinity would make it NaN.


@internal
def _normal_share(x: te.Tensor) -> te.Tensor:
    """The normal distribution function."""
    return elementwise("share", lambda v: (0.5 + 0.5 * te.erf(widened(v) * 0.5**0.5)).astype(v.dtype), x)


@internal
def _logistic_slope(x: te.Tensor) -> te.Tensor:
    """The derivative of `sigmoid`. The usual ``y * (1 - y)`` loses every digit once `y` is near 1."""

    def slope(value: te.Expr) -> te.Expr:
        small = te.exp(-abs(value))
        return small / ((1 + small) * (1 + small))

    return elementwise("slope", slope, x)


@internal
def _magnitude(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """The greater of two, or 1 for zeros. It is a unit that cancels, so no gradient passes through it."""

    def greater(x: te.Expr, y: te.Expr) -> te.Expr:
        found = te.maximum(abs(x), abs(y))
        return te.if_then_else(found == 0, 1, found)

    return elementwise("magnitude", greater, a, b)


def _polar(g: Methods, a: Any, b: Any) -> tuple[Any, Any, Any, Any]:
    """A vector in a unit in which nothing overflows, its length there (1 at the origin), and that unit."""
    a, b = _beside(g, a), _beside(g, b)
    unit = _magnitude(a, b)
    a, b = (topi.where(topi.isinf(side), topi.sign(side), side / unit) for side in (a, b))
    length = topi.hypot(a, b)
    return a, b, topi.where(length == 0, 1, length), unit


def _of_side(g: Methods, y: Methods, side: Any, other: Any) -> Methods:
    side, _, length, _ = _polar(g, side, other)
    return g * (side / length)


def _of_angle(g: Methods, a: Any, b: Any) -> Methods:
    """The gradient of ``atan2(a, b)`` with respect to `a`."""
    _, b, length, unit = _polar(g, a, b)
    return g * (b / (length * length)) / unit


def _of_logarithm(g: Methods, own: Any, other: Any) -> Methods:
    """The gradient of `logaddexp`. Equal infinities share it evenly, and ``-inf`` gets none."""
    own, other = _beside(g, own), _beside(g, other)
    is_tie = topi.logical_and(own == other, topi.isinf(own))
    return g * topi.sigmoid(topi.where(is_tie, topi.where(own > 0, 0, own), own - other))


def _bell(x: Methods) -> Methods:
    return topi.exp(x * x * -0.5) * (2 * math.pi) ** -0.5


def _beside(g: Methods, x: Methods) -> Methods:
    """An operand, which may be a scalar or hold integers, as an array of floats on the device of `g`."""
    return topi.astype(x, g.dtype.name, copy=False) if isinstance(x, Methods) else topi.full_like(g, x)


def _shared(g: Methods, loses: Any, ties: Any) -> Methods:
    return topi.where(ties, g * 0.5, topi.where(loses, 0, g))


def _of_base(g: Methods, y: Methods, a: Any, b: Any) -> Methods | None:
    if not isinstance(b, Methods):
        return None if b == 0 else g * (b * a ** (b - 1))
    b = _beside(g, b)
    is_flat = topi.logical_and(b == 0, topi.logical_not(topi.isfinite(1 / _beside(g, a))))
    power = topi.where(is_flat, 1, _beside(g, a)) ** (b - 1)
    # A huge exponent is even, and so is what one less than it rounds to.
    lost_sign = topi.logical_and(topi.less(a, 0), b % 2 + (b - 1) % 2 == 0)
    return g * (b * topi.where(lost_sign, -power, power))


def _of_exponent(g: Methods, y: Methods, a: Any, b: Any) -> Methods:
    a = _beside(g, a)
    is_flat = topi.where(topi.less(b, 0), a == math.inf, a == 0)
    return g * (y * topi.log(topi.where(is_flat, 1, a)))


def _silu(g: Methods, y: Methods, x: Methods) -> Methods:
    x = topi.clip(x, -_SATURATED, _SATURATED)
    return g * (topi.sigmoid(x) + x * _logistic_slope(x))


RULES |= {
    topi.negative: lambda g, y, x: -g,
    topi.positive: lambda g, y, x: g,
    topi.astype: lambda g, *_, **__: g,
    topi.abs: lambda g, y, x: g * topi.sign(x),
    topi.square: lambda g, y, x: g * x * 2,
    topi.reciprocal: lambda g, y, x: -g * y * y,
    topi.sqrt: lambda g, y, x: g / (y * 2),
    topi.exp: lambda g, y, x: g * y,
    topi.expm1: lambda g, y, x: g * topi.exp(x),
    topi.log: lambda g, y, x: g / x,
    topi.log1p: lambda g, y, x: g / (x + 1),
    topi.log2: lambda g, y, x: g / math.log(2) / x,
    topi.log10: lambda g, y, x: g / math.log(10) / x,
    topi.sin: lambda g, y, x: g * topi.cos(x),
    topi.cos: lambda g, y, x: -g * topi.sin(x),
    topi.tan: lambda g, y, x: g * (1 + y * y),
    topi.asin: lambda g, y, x: g / topi.sqrt((1 - x) * (1 + x)),
    topi.acos: lambda g, y, x: -g / topi.sqrt((1 - x) * (1 + x)),
    topi.atan: lambda g, y, x: g / (1 + x * x),
    topi.sinh: lambda g, y, x: g * topi.cosh(x),
    topi.cosh: lambda g, y, x: g * topi.sinh(x),
    topi.tanh: lambda g, y, x: g * (_logistic_slope(x * 2) * 4),
    topi.asinh: lambda g, y, x: g / topi.hypot(x, 1),
    topi.acosh: lambda g, y, x: g / (topi.sqrt(x - 1) * topi.sqrt(x + 1)),
    topi.atanh: lambda g, y, x: g / ((1 - x) * (1 + x)),
    topi.relu: lambda g, y, x: topi.where(y <= 0, 0, g),
    topi.leaky_relu: lambda g, y, x, slope: topi.where(x > 0, g, g * slope),
    topi.sigmoid: lambda g, y, x: g * _logistic_slope(x),
    topi.silu: _silu,
    topi.softplus: lambda g, y, x, beta, most: topi.where(x * beta > most, g, g * topi.sigmoid(x * beta)),
    _normal_share: lambda g, y, x: g * _bell(x),
    _logistic_slope: lambda g, y, x: -g * y * topi.tanh(x * 0.5),
}

_PAIRS: dict[topi.Operator, tuple[Rule, Rule]] = {
    topi.add: (lambda g, y, a, b: g, lambda g, y, a, b: g),
    topi.subtract: (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    topi.multiply: (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    topi.divide: (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    topi.remainder: (lambda g, y, a, b: g, lambda g, y, a, b: -g * topi.floor_divide(a, b)),
    topi.pow: (_of_base, _of_exponent),
    topi.maximum: (
        lambda g, y, a, b: _shared(g, a < b, a == b),
        lambda g, y, a, b: _shared(g, b < a, b == a),
    ),
    topi.minimum: (
        lambda g, y, a, b: _shared(g, a > b, a == b),
        lambda g, y, a, b: _shared(g, b > a, b == a),
    ),
    topi.copysign: (lambda g, y, a, b: g * topi.sign(a) * topi.sign(y), passes_nothing),
    topi.nextafter: (lambda g, y, a, b: g, passes_nothing),
    topi.hypot: (_of_side, lambda g, y, a, b: _of_side(g, y, b, a)),
    topi.logaddexp: (
        lambda g, y, a, b: _of_logarithm(g, a, b),
        lambda g, y, a, b: _of_logarithm(g, b, a),
    ),
    topi.atan2: (
        lambda g, y, a, b: _of_angle(g, a, b),
        lambda g, y, a, b: -_of_angle(g, b, a),
    ),
}


def _of_pair(first: Rule, second: Rule, *call: Any) -> Gradients:
    return {"x1": lambda: first(*call), "x2": lambda: second(*call)}


RULES |= {operator: functools.partial(_of_pair, *pair) for operator, pair in _PAIRS.items()}
rule(topi.ceil, topi.floor, topi.trunc, topi.round, topi.sign, topi.floor_divide, _magnitude)(passes_nothing)


@rule(topi.where)
def _where(g: Methods, y: Methods, condition: Any, a: Any, b: Any) -> Gradients:
    return {
        "condition": None,
        "x1": lambda: topi.where(condition, g, 0),
        "x2": lambda: topi.where(condition, 0, g),
    }


@rule(topi.clip)
def _clip(g: Methods, y: Methods, x: Methods, least: Any, most: Any) -> Gradients:
    x = x if isinstance(x, Methods) else _beside(g, x)
    raised = x if least is None else topi.maximum(x, least)
    kept = g if most is None else topi.where(raised > most, 0, g)
    return {
        "x": lambda: kept if least is None else topi.where(x < least, 0, kept),
        "min": lambda: topi.where(x < least, kept, 0),
        "max": lambda: topi.where(raised > most, g, 0),
    }


@rule(topi.gelu)
def _gelu(g: Methods, y: Methods, x: Methods, approximate: str) -> Gradients:
    x = topi.clip(x, -_SATURATED, _SATURATED)
    if approximate == "none":
        return g * (_normal_share(x) + x * _bell(x))
    factor = 2 * math.sqrt(2 / math.pi)
    inner = x * (factor + x * x * (factor * 0.044715))
    return g * (topi.sigmoid(inner) + _logistic_slope(inner) * x * (factor + x * x * (3 * factor * 0.044715)))


@rule(topi.softmax)
def _softmax(g: Methods, y: Methods, x: Methods, axis: Any, **_: object) -> Gradients:
    return y * (g - topi.sum(g * y, axis if y.ndim else None, keepdims=True))


@rule(topi.log_softmax)
def _log_softmax(g: Methods, y: Methods, x: Methods, axis: Any, **_: object) -> Gradients:
    return g - topi.exp(y) * topi.sum(g, axis if y.ndim else None, keepdims=True)


work_wide(
    topi.acos, topi.acosh, topi.asin, topi.asinh, topi.atan, topi.atan2, topi.atanh, topi.cosh, topi.divide,
    topi.exp, topi.expm1, topi.gelu, topi.hypot, topi.log1p, topi.log2, topi.log10, topi.log_softmax,
    topi.logaddexp, topi.pow, topi.reciprocal, topi.remainder, topi.sigmoid, topi.silu, topi.sinh, topi.softmax,
    topi.softplus, topi.tan, topi.tanh,
)  # fmt: skip
