"""``a * b + c`` with one rounding, which NumPy lacks."""

import math
from fractions import Fraction
from typing import Any

import numpy as np


def fma(a: Any, b: Any, c: Any) -> Any:
    """The operands are float32 or float64 arrays."""
    if np.result_type(a, b, c) == np.float64:
        return np.vectorize(_of_doubles, otypes=[np.float64])(a, b, c)
    # The product is exact in float64. An inexact sum is rounded to odd, so that rounding it again is right.
    product, addend = np.asarray(a, np.float64) * b, np.asarray(c, np.float64)
    total = np.asarray(product + addend)
    added = total - product
    lost = (product - (total - added)) + (addend - added)
    is_even = total.view(np.int64) & 1 == 0
    odd = np.nextafter(total, np.copysign(np.inf, lost))
    return np.where((abs(lost) > 0) & is_even, odd, total).astype(np.float32)


def _of_doubles(a: float, b: float, c: float) -> float:
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
