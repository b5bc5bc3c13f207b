"""Turns random integers into floats of a distribution, with the same bits on every target.

Targets differ in their logarithms and sines, and some in their divisions and roots. They agree on sums and products,
so these functions use nothing else, and meet no denormal. A uint32 gives a float32, and a uint64 a float64.
"""

import math
from collections.abc import Sequence

import attrs

from schedules import te
from schedules.ir import dtypes


@attrs.frozen
class _Precision:
    mantissa: int
    logarithm_terms: int
    sine_terms: int
    newton_steps: int


_PRECISIONS = {32: _Precision(23, 5, 5, 3), 64: _Precision(52, 11, 9, 4)}
_LN_2, _ROOT_HALF = 0.6931471805599453, 0.7071067811865476


def exponential(word: te.Expr) -> te.Expr:
    """``-log(u)``, which is never 0. Where `u` is near 1, its distance from 1 keeps the digits that it would lose."""
    exponent, excess = _factored(_fraction(word))
    rest = _fraction(~word)
    is_near = rest < 0.25
    return -_logarithm(te.if_then_else(is_near, 0, exponent), te.if_then_else(is_near, -rest, excess))


def gumbel(word: te.Expr) -> te.Expr:
    return -_logarithm(*_factored(exponential(word)))


def normals(words: Sequence[te.Expr]) -> list[te.Expr]:
    """Box and Muller's method: each pair of words is a point's distance from the origin, and its angle."""
    found = []
    for first, second in zip(words[::2], words[1::2], strict=True):
        radius = _root(2 * exponential(first))
        found += [radius * side for side in _direction(second)]
    return found


def _typed(kind: str, like: te.Expr) -> str:
    return f"{kind}{dtypes.bits(like.dtype)}"


def _precision(like: te.Expr) -> _Precision:
    return _PRECISIONS[dtypes.bits(like.dtype)]


def _fraction(word: te.Expr) -> te.Expr:
    """In (0, 1]. The integer is signed, because not every vector unit converts an unsigned one."""
    odd = (word >> 1 | 1).astype(_typed("int", word))
    return odd.astype(_typed("float", word)) * 2.0 ** (1 - dtypes.bits(word.dtype))


def _series(x: te.Expr, coefficients: Sequence[float]) -> te.Expr:
    total = te.const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _factored(x: te.Expr) -> tuple[te.Expr, te.Expr]:
    """`e` and `f` such that a positive `x` is ``2**e * (1 + f)``, where ``1 + f`` is within a factor of √2 of 1."""
    whole, mantissa = _typed("int", x), _precision(x).mantissa
    bits = te.reinterpret(whole, x)
    exponent = (bits - te.reinterpret(whole, te.const(_ROOT_HALF, x.dtype))) >> mantissa
    return exponent.astype(x.dtype), te.reinterpret(x.dtype, bits - exponent * (1 << mantissa)) - 1


def _logarithm(exponent: te.Expr, excess: te.Expr) -> te.Expr:
    """``log(1 + f)`` is ``2 * atanh(f / (2 + f))``."""
    precision, divisor = _precision(excess), excess + 2
    inverse = 0.9926 - 0.2409 * divisor  # Within 1.8%, and each step squares the error.
    for _ in range(precision.newton_steps):
        inverse = inverse * (2 - divisor * inverse)
    ratio = excess * inverse
    terms = [2 / (2 * power + 1) for power in range(precision.logarithm_terms)]
    return exponent * _LN_2 + ratio * _series(ratio * ratio, terms)


def _root(x: te.Expr) -> te.Expr:
    """Newton's steps toward ``1 / sqrt(x)``, from a guess within 4% that halves and negates the exponent."""
    whole, precision = _typed("int", x), _precision(x)
    one = te.reinterpret(whole, te.const(1, x.dtype))
    start = one + (one >> 1) - (35 << precision.mantissa - 9)
    inverse, half = te.reinterpret(x.dtype, start - (te.reinterpret(whole, x) >> 1)), x * 0.5
    for _ in range(precision.newton_steps):
        inverse = inverse * (1.5 - half * inverse * inverse)
    return x * inverse


def _direction(word: te.Expr) -> tuple[te.Expr, te.Expr]:
    """A point on the unit circle. It starts within 45° of an axis, and the two low bits turn it to any of the four."""
    odd = (word & ~te.const(3, word.dtype) | 2).astype(_typed("int", word))
    angle = odd.astype(_typed("float", word)) * (math.pi / 2 * 2.0 ** -dtypes.bits(word.dtype))
    square, powers = angle * angle, range(_precision(word).sine_terms)
    cosine = _series(square, [(-1) ** power / math.factorial(2 * power) for power in powers])
    sine = angle * _series(square, [(-1) ** power / math.factorial(2 * power + 1) for power in powers])
    cosine, is_swapped = te.if_then_else(word & 1 != 0, -cosine, cosine), word & 2 != 0
    return te.if_then_else(is_swapped, sine, cosine), te.if_then_else(is_swapped, cosine, sine)
