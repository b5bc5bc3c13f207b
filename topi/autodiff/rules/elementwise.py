"""The rules of elementwise operators and activations."""

import math
from collections.abc import Callable

from schedules import te
from topi.autodiff.rules.reductions import of_shares
from topi.autodiff.rules.table import RULES, Gradients, Rule, internal, ops, passes_nothing, rule, work_wide
from topi.methods import Methods
from topi.ops.declaring import Axes, elementwise
from topi.ops.stages import widened

_Operand = Methods | float
_Part = Callable[..., Methods | None]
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


def _polar(g: Methods, a: _Operand, b: _Operand) -> tuple[Methods, ...]:
    """A vector in a unit in which nothing overflows, its length there (1 at the origin), and that unit."""
    a, b = _beside(g, a), _beside(g, b)
    unit = _magnitude(a, b)
    a, b = (ops.where(ops.isinf(side), ops.sign(side), side / unit) for side in (a, b))
    length = ops.hypot(a, b)
    return a, b, ops.where(length == 0, 1, length), unit


def _of_side(g: Methods, y: Methods, side: _Operand, other: _Operand) -> Methods:
    side, _, length, _ = _polar(g, side, other)
    return g * (side / length)


def _of_angle(g: Methods, y: Methods, a: _Operand, b: _Operand) -> Methods:
    """The gradient of ``atan2(a, b)`` with respect to `a`."""
    _, b, length, unit = _polar(g, a, b)
    return g * (b / (length * length)) / unit


def _of_logarithm(g: Methods, y: Methods, own: _Operand, other: _Operand) -> Methods:
    """The gradient of `logaddexp`. Equal infinities share it evenly, and ``-inf`` gets none."""
    own, other = _beside(g, own), _beside(g, other)
    is_tie = ops.logical_and(own == other, ops.isinf(own))
    return g * ops.sigmoid(ops.where(is_tie, ops.where(own > 0, 0, own), own - other))


def _bell(x: Methods) -> Methods:
    return ops.exp(x * x * -0.5) * math.pow(2 * math.pi, -0.5)


def _beside(g: Methods, x: _Operand) -> Methods:
    """An operand, which may be a scalar or hold integers, as an array of floats on the device of `g`."""
    return ops.astype(x, g.dtype.name, copy=False) if isinstance(x, Methods) else ops.full_like(g, x)


def _shared(g: Methods, loses: object, ties: object) -> Methods:
    return ops.where(ties, g * 0.5, ops.where(loses, 0, g))


def _of_base(g: Methods, y: Methods, a: _Operand, b: _Operand) -> Methods | None:
    if not isinstance(b, Methods):
        return None if b == 0 else g * (b * a ** (b - 1))
    b = _beside(g, b)
    is_flat = ops.logical_and(b == 0, ops.logical_not(ops.isfinite(1 / _beside(g, a))))
    power = ops.where(is_flat, 1, _beside(g, a)) ** (b - 1)
    # A huge exponent is even, and so is what one less than it rounds to.
    lost_sign = ops.logical_and(ops.less(a, 0), b % 2 + (b - 1) % 2 == 0)
    return g * (b * ops.where(lost_sign, -power, power))


def _of_exponent(g: Methods, y: Methods, a: _Operand, b: _Operand) -> Methods:
    a = _beside(g, a)
    is_flat = ops.where(ops.less(b, 0), a == math.inf, a == 0)
    return g * (y * ops.log(ops.where(is_flat, 1, a)))


def _silu(g: Methods, y: Methods, x: Methods) -> Methods:
    x = ops.clip(x, -_SATURATED, _SATURATED)
    return g * (ops.sigmoid(x) + x * _logistic_slope(x))


RULES |= {
    ops.negative: lambda g, y, x: -g,
    ops.positive: lambda g, y, x: g,
    ops.astype: lambda g, *_, **__: g,
    ops.abs: lambda g, y, x: g * ops.sign(x),
    ops.square: lambda g, y, x: g * x * 2,
    ops.reciprocal: lambda g, y, x: -g * y * y,
    ops.sqrt: lambda g, y, x: g / (y * 2),
    ops.exp: lambda g, y, x: g * y,
    ops.expm1: lambda g, y, x: g * ops.exp(x),
    ops.log: lambda g, y, x: g / x,
    ops.log1p: lambda g, y, x: g / (x + 1),
    ops.log2: lambda g, y, x: g / math.log(2) / x,
    ops.log10: lambda g, y, x: g / math.log(10) / x,
    ops.sin: lambda g, y, x: g * ops.cos(x),
    ops.cos: lambda g, y, x: -g * ops.sin(x),
    ops.tan: lambda g, y, x: g * (1 + y * y),
    ops.asin: lambda g, y, x: g / ops.sqrt((1 - x) * (1 + x)),
    ops.acos: lambda g, y, x: -g / ops.sqrt((1 - x) * (1 + x)),
    ops.atan: lambda g, y, x: g / (1 + x * x),
    ops.sinh: lambda g, y, x: g * ops.cosh(x),
    ops.cosh: lambda g, y, x: g * ops.sinh(x),
    ops.tanh: lambda g, y, x: g * (_logistic_slope(x * 2) * 4),
    ops.asinh: lambda g, y, x: g / ops.hypot(x, 1),
    ops.acosh: lambda g, y, x: g / (ops.sqrt(x - 1) * ops.sqrt(x + 1)),
    ops.atanh: lambda g, y, x: g / ((1 - x) * (1 + x)),
    ops.relu: lambda g, y, x: ops.where(y <= 0, 0, g),
    ops.leaky_relu: lambda g, y, x, slope: ops.where(x > 0, g, g * slope),
    ops.sigmoid: lambda g, y, x: g * _logistic_slope(x),
    ops.silu: _silu,
    ops.softplus: lambda g, y, x, beta, most: ops.where(x * beta > most, g, g * ops.sigmoid(x * beta)),
    ops.softmax: lambda g, y, x, axis, **_: of_shares(g, y, x, axis if y.ndim else None),
    _normal_share: lambda g, y, x: g * _bell(x),
    _logistic_slope: lambda g, y, x: -g * y * ops.tanh(x * 0.5),
}


def _of_pair(first: _Part, second: _Part | None = None) -> Rule:
    """From a rule for each operand. Without the second, the operator is symmetric."""
    other = second or (lambda g, y, a, b: first(g, y, b, a))
    return lambda *call: {"x1": lambda: first(*call), "x2": lambda: other(*call)}


RULES |= {
    ops.add: _of_pair(lambda g, y, a, b: g),
    ops.subtract: _of_pair(lambda g, y, a, b: g, lambda g, y, a, b: -g),
    ops.multiply: _of_pair(lambda g, y, a, b: g * b),
    ops.divide: _of_pair(lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    ops.remainder: _of_pair(lambda g, y, a, b: g, lambda g, y, a, b: -g * ops.floor_divide(a, b)),
    ops.pow: _of_pair(_of_base, _of_exponent),
    ops.maximum: _of_pair(lambda g, y, a, b: _shared(g, a < b, a == b)),
    ops.minimum: _of_pair(lambda g, y, a, b: _shared(g, a > b, a == b)),
    ops.copysign: _of_pair(lambda g, y, a, b: g * ops.sign(a) * ops.sign(y), passes_nothing),
    ops.nextafter: _of_pair(lambda g, y, a, b: g, passes_nothing),
    ops.hypot: _of_pair(_of_side),
    ops.logaddexp: _of_pair(_of_logarithm),
    ops.atan2: _of_pair(_of_angle, lambda g, y, a, b: -_of_angle(g, y, b, a)),
}
rule(ops.ceil, ops.floor, ops.trunc, ops.round, ops.sign, ops.floor_divide, _magnitude)(passes_nothing)


@rule(ops.where)
def _where(g: Methods, y: Methods, mask: object, *_: object) -> Gradients:
    return {"condition": None, "x1": lambda: ops.where(mask, g, 0), "x2": lambda: ops.where(mask, 0, g)}


@rule(ops.clip)
def _clip(g: Methods, y: Methods, x: Methods, least: object, most: object) -> Gradients:
    x = x if isinstance(x, Methods) else _beside(g, x)
    raised = x if least is None else ops.maximum(x, least)
    kept = g if most is None else ops.where(raised > most, 0, g)
    return {
        "x": lambda: kept if least is None else ops.where(x < least, 0, kept),
        "min": lambda: ops.where(x < least, kept, 0),
        "max": lambda: ops.where(raised > most, g, 0),
    }


@rule(ops.gelu)
def _gelu(g: Methods, y: Methods, x: Methods, approximate: str) -> Gradients:
    x = ops.clip(x, -_SATURATED, _SATURATED)
    if approximate == "none":
        return g * (_normal_share(x) + x * _bell(x))
    factor = 2 * math.sqrt(2 / math.pi)
    inner = x * (factor + x * x * (factor * 0.044715))
    return g * (ops.sigmoid(inner) + _logistic_slope(inner) * x * (factor + x * x * (3 * factor * 0.044715)))


@rule(ops.log_softmax)
def _log_softmax(g: Methods, y: Methods, x: Methods, axis: Axes, **_: object) -> Gradients:
    return g - ops.exp(y) * ops.sum(g, axis if y.ndim else None, keepdims=True)


work_wide(
    ops.acos, ops.acosh, ops.asin, ops.asinh, ops.atan, ops.atan2, ops.atanh, ops.cosh, ops.divide,
    ops.exp, ops.expm1, ops.gelu, ops.hypot, ops.log1p, ops.log2, ops.log10, ops.log_softmax,
    ops.logaddexp, ops.pow, ops.reciprocal, ops.remainder, ops.sigmoid, ops.silu, ops.sinh, ops.softmax,
    ops.softplus, ops.tan, ops.tanh,
)  # fmt: skip
