"""Conversions to and from the narrow types, written out on their bits.

So no analysis and no back end knows more of such a type than that it fills a byte. The results are those of
``ml_dtypes``: floats round to nearest even and do not saturate, integers wrap, and a float that is outside an
integer type gives 0.
"""

from typing import Literal

import attrs

from schedules.ir import dtypes
from schedules.ir.expr import Const, Expr, rules

POWERS = "float8_e8m0fnu"
"""The type that is an exponent alone: it has no sign and no zero."""
_WIDE = {"float32": (23, 127), "float64": (52, 1023)}  # The mantissa's bits, and the exponent's bias.
_INFINITY, _NAN = 0x7F800000, 0x7FC00000


@attrs.frozen
class _Float:
    exponent: int
    mantissa: int
    bias: int
    ends: Literal["infinity", "nan", "unsigned zero", "finite"]
    """What its last codes stand for. With an unsigned zero they are numbers, and the code of -0 is NaN."""

    @property
    def sign(self) -> int:
        return 1 << self.exponent + self.mantissa

    @property
    def greatest(self) -> int:
        """The code of the greatest finite number."""
        return self.sign - 1 - {"infinity": 1 << self.mantissa, "nan": 1}.get(self.ends, 0)

    @property
    def step(self) -> float:
        """The distance between denormals."""
        return 2.0 ** (1 - self.bias - self.mantissa)


_FLOATS = {
    "float8_e4m3fn": _Float(4, 3, 7, "nan"),
    "float8_e4m3fnuz": _Float(4, 3, 8, "unsigned zero"),
    "float8_e5m2": _Float(5, 2, 15, "infinity"),
    "float8_e5m2fnuz": _Float(5, 2, 16, "unsigned zero"),
    "float6_e2m3fn": _Float(2, 3, 1, "finite"),
    "float6_e3m2fn": _Float(3, 2, 3, "finite"),
    "float4_e2m1fn": _Float(2, 1, 1, "finite"),
}


def decoded(value: Expr) -> Expr:
    """A narrow float as a float32, and a narrow integer as an int32. Both are exact."""
    byte = _as_bits("uint8", value).astype("int32")
    if dtypes.is_integer(value.dtype):
        least, greatest = map(int, dtypes.limits(value.dtype))
        return (byte - least & greatest - least) + least
    if value.dtype == POWERS:
        return _as_bits("float32", _select(byte == 0, 1 << 22, _select(byte == 255, _NAN, byte << 23)))
    form = _FLOATS[value.dtype]
    code = byte & form.sign - 1
    normal = (code << 23 - form.mantissa) + (127 - form.bias << 23)
    bits = _select(code < 1 << form.mantissa, _as_bits("int32", code.astype("float32") * form.step), normal)
    if form.ends == "unsigned zero":
        bits = _select(byte == form.sign, _NAN, bits)
    elif form.ends != "finite":
        bits = _select(code > form.greatest, _NAN, bits)
    if form.ends == "infinity":
        bits = _select(code == form.greatest + 1, _INFINITY, bits)
    return _as_bits("float32", bits | (byte & form.sign) << 31 - form.exponent - form.mantissa)


def encoded(value: Expr, dtype: str) -> Expr:
    """`value`, which is of no narrow type, in the narrow `dtype`."""
    wide = value.astype("float64" if value.dtype == "float64" or isinstance(value, Const) else "float32")
    if dtypes.is_integer(dtype):
        if dtypes.is_float(value.dtype):
            least, greatest = dtypes.limits(dtype)
            value = _select((wide > least - 1) & (wide < greatest + 1), wide.astype("int32"), 0)
        code = value.astype("int32") & (1 << dtypes.NARROW[dtype]) - 1
    else:
        code = _nearest_power(wide) if dtype == POWERS else _float_code(wide, _FLOATS[dtype])
    return _as_bits(dtype, code.astype("uint8"))


def _float_code(value: Expr, form: _Float) -> Expr:
    (mantissa, bias), width = _WIDE[value.dtype], dtypes.bits(value.dtype)
    bits, dropped = _as_bits(f"int{width}", value), mantissa - form.mantissa
    size, lowered = bits & (1 << width - 1) - 1, bias - form.bias << mantissa
    normal = size - lowered + ((1 << dropped - 1) - 1) + (size >> dropped & 1) >> dropped
    # The last place of this number is a denormal's, so adding it does the rounding.
    rounder = Const(form.step * 2.0**mantissa, value.dtype)
    denormal = _as_bits(bits.dtype, _as_bits(value.dtype, size) + rounder) - _as_bits(bits.dtype, rounder)
    code = _select(size < lowered + (1 << mantissa), denormal, normal)
    code = _select(code > form.greatest, form.greatest + (form.ends != "finite"), code)
    sign = bits >> width - 1 & form.sign
    if form.ends == "unsigned zero":
        return _select(code == 0, 0, code | sign)
    if form.ends == "finite":
        return _select(value != value, sign ^ form.sign, code | sign)
    return _select(value != value, form.greatest + 1 | 2, code) | sign


def power_code(value: Expr, rounding: str) -> Expr:
    """The biased exponent of the power of two that the size of a float32 or float64 is rounded to.

    `rounding` is ``up``, ``down`` or ``nearest``, with ties up. The result is 0 for all that is less than the least
    such power, and over 254 for what overflows.
    """
    (mantissa, bias), width = _WIDE[value.dtype], dtypes.bits(value.dtype)
    size, one = _as_bits(f"uint{width}", value) & (1 << width - 1) - 1, 1 << mantissa
    if value.dtype == "float32":  # The least power is a denormal, whose leading bit is in the mantissa.
        size = _select(size >= one, size, _select(size > one // 2, size * 2 - one, 0))
    added = {"up": one - 1, "down": 0, "nearest": one // 2}[rounding]
    code = (size + added >> mantissa).astype("int32") - (bias - 127)
    return _select(code < 0, 0, code)


def _nearest_power(value: Expr) -> Expr:
    code, is_positive = power_code(value, "nearest"), _as_bits(f"int{dtypes.bits(value.dtype)}", value) > 0
    return _select(is_positive & (code < 255), code, 255)


def _as_bits(dtype: str, value: Expr) -> Expr:
    return rules.call("reinterpret", dtype, value)


def _select(condition: Expr, *sides: Expr | int) -> Expr:
    dtype = next(side.dtype for side in sides if isinstance(side, Expr))
    return rules.call(
        "select", dtype, condition, *(x if isinstance(x, Expr) else Const(x, dtype) for x in sides)
    )
