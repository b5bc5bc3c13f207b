"""The rules of elementwise operators and activations."""

import functools
import math
from typing import Any

import topi
from schedules import te
from topi.autograd.rules.table import RULES, Rule, passes_nothing, rule
from topi.methods import Methods
from topi.ops.declaring import elementwise, internal
from topi.ops.precision import widened


@internal
def _normal_share(x: Any) -> te.Tensor:
    """The normal distribution function."""
    return elementwise("share", lambda v: (0.5 + 0.5 * te.erf(widened(v) * 0.5**0.5)).astype(v.dtype), x)


def _bell(x: Any) -> Any:
    return topi.exp(x * x * -0.5) * (2 * math.pi) ** -0.5


def _beside(g: Any, x: Any) -> Any:
    """An operand, which may be a scalar or hold integers, as an array of floats on the device of `g`."""
    return topi.astype(x, g.dtype.name, copy=False) if isinstance(x, Methods) else topi.full_like(g, x)


def _shared(g: Any, wins: Any, ties: Any) -> Any:
    return topi.where(ties, g * 0.5, topi.where(wins, g, 0))


def _of_base(g: Any, y: Any, a: Any, b: Any) -> Any:
    if not isinstance(b, Methods):
        return None if b == 0 else g * b * a ** (b - 1)
    b = _beside(g, b)
    return g * b * a ** topi.where(topi.logical_and(b == 0, a == 0), 1, b - 1)


def _of_exponent(g: Any, y: Any, a: Any, b: Any) -> Any:
    a = _beside(g, a)
    return g * y * topi.log(topi.where(a == 0, 1, a))


def _silu(g: Any, y: Any, x: Any) -> Any:
    share = topi.sigmoid(x)
    return g * share * (1 + x * (1 - share))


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
    topi.log2: lambda g, y, x: g / (x * math.log(2)),
    topi.log10: lambda g, y, x: g / (x * math.log(10)),
    topi.sin: lambda g, y, x: g * topi.cos(x),
    topi.cos: lambda g, y, x: -g * topi.sin(x),
    topi.tan: lambda g, y, x: g * (1 + y * y),
    topi.asin: lambda g, y, x: g / topi.sqrt((1 - x) * (1 + x)),
    topi.acos: lambda g, y, x: -g / topi.sqrt((1 - x) * (1 + x)),
    topi.atan: lambda g, y, x: g / (1 + x * x),
    topi.sinh: lambda g, y, x: g * topi.cosh(x),
    topi.cosh: lambda g, y, x: g * topi.sinh(x),
    topi.tanh: lambda g, y, x: g * (1 - y * y),
    topi.asinh: lambda g, y, x: g / topi.hypot(x, 1),
    topi.acosh: lambda g, y, x: g / (topi.sqrt(x - 1) * topi.sqrt(x + 1)),
    topi.atanh: lambda g, y, x: g / ((1 - x) * (1 + x)),
    topi.relu: lambda g, y, x: topi.where(y > 0, g, 0),
    topi.leaky_relu: lambda g, y, x, slope: topi.where(x > 0, g, g * slope),
    topi.sigmoid: lambda g, y, x: g * y * (1 - y),
    topi.silu: _silu,
    topi.softplus: lambda g, y, x, beta, most: topi.where(x * beta > most, g, g * topi.sigmoid(x * beta)),
    _normal_share: lambda g, y, x: g * _bell(x),
}

_PAIRS: dict[topi.Operator, tuple[Rule, Rule]] = {
    topi.add: (lambda g, y, a, b: g, lambda g, y, a, b: g),
    topi.subtract: (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    topi.multiply: (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    topi.divide: (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    topi.remainder: (lambda g, y, a, b: g, lambda g, y, a, b: -g * topi.floor_divide(a, b)),
    topi.pow: (_of_base, _of_exponent),
    topi.maximum: (
        lambda g, y, a, b: _shared(g, a > b, a == b),
        lambda g, y, a, b: _shared(g, b > a, b == a),
    ),
    topi.minimum: (
        lambda g, y, a, b: _shared(g, a < b, a == b),
        lambda g, y, a, b: _shared(g, b < a, b == a),
    ),
    topi.copysign: (lambda g, y, a, b: g * topi.sign(a) * topi.sign(y), passes_nothing),
    topi.nextafter: (lambda g, y, a, b: g, passes_nothing),
    topi.hypot: (lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y),
    topi.logaddexp: (
        lambda g, y, a, b: g * topi.sigmoid(a - b),
        lambda g, y, a, b: g * topi.sigmoid(b - a),
    ),
    topi.atan2: (
        lambda g, y, a, b: g * b / topi.square(topi.hypot(a, b)),
        lambda g, y, a, b: -g * a / topi.square(topi.hypot(a, b)),
    ),
}


def _of_pair(first: Rule, second: Rule, *call: Any) -> Any:
    return {"x1": lambda: first(*call), "x2": lambda: second(*call)}


RULES |= {operator: functools.partial(_of_pair, *pair) for operator, pair in _PAIRS.items()}
rule(topi.ceil, topi.floor, topi.trunc, topi.round, topi.sign, topi.floor_divide)(passes_nothing)


@rule(topi.where)
def _where(g: Any, y: Any, condition: Any, a: Any, b: Any) -> Any:
    return {
        "condition": None,
        "x1": lambda: topi.where(condition, g, 0),
        "x2": lambda: topi.where(condition, 0, g),
    }


@rule(topi.clip)
def _clip(g: Any, y: Any, x: Any, least: Any, most: Any) -> Any:
    x = x if isinstance(x, Methods) else _beside(g, x)
    raised = x if least is None else topi.maximum(x, least)
    kept = g if most is None else topi.where(raised > most, 0, g)
    return {
        "x": lambda: kept if least is None else topi.where(x < least, 0, kept),
        "min": lambda: topi.where(x < least, kept, 0),
        "max": lambda: topi.where(raised > most, g, 0),
    }


@rule(topi.gelu)
def _gelu(g: Any, y: Any, x: Any, approximate: str) -> Any:
    if approximate == "none":
        return g * (_normal_share(x) + x * _bell(x))
    factor = 2 * math.sqrt(2 / math.pi)
    x = topi.clip(x, -30, 30)  # The slope is 0 or 1 out there, and the cube would overflow a half type.
    share = topi.sigmoid(x * (factor + x * x * (factor * 0.044715)))
    return g * (share + share * (1 - share) * x * (factor + x * x * (3 * factor * 0.044715)))


@rule(topi.softmax)
def _softmax(g: Any, y: Any, x: Any, axis: Any, **_: Any) -> Any:
    return y * (g - topi.sum(g * y, axis if y.ndim else None, keepdims=True))


@rule(topi.log_softmax)
def _log_softmax(g: Any, y: Any, x: Any, axis: Any, **_: Any) -> Any:
    return g - topi.exp(y) * topi.sum(g, axis if y.ndim else None, keepdims=True)
