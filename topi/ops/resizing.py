"""Resizing under ONNX's conventions for where samples lie, which `interpolate` uses when it is given `coordinates`.

A sample's position is kept as a fraction. Where both its parts are integers, no rounding can pick the wrong element.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from schedules import te
from schedules.ir import dtypes
from schedules.ir.operations import cast
from schedules.ir.promotion import as_index
from schedules.te.tensor import Size
from topi.ops.precision import converted
from topi.ops.views import made, replaced

Fraction = tuple[te.Expr, te.Expr]

SHARPNESS = -0.75  # Of Keys' cubic kernel, as in PyTorch and OpenCV.
_FINE = 2**14  # Below this, float32 resolves a thousandth of an element.
_FAR = 2.0**40


class Stretch(NamedTuple):
    """An axis, its sizes before and after, and its scale, which is `top` / `bottom`."""

    axis: int
    old: Any
    new: Any
    top: Any
    bottom: Any


def _half_pixel(i: te.Expr, s: Stretch) -> Fraction:
    return (2 * i + 1) * s.bottom - s.top, 2 * s.top


POSITIONS: dict[str, Callable[[te.Expr, Stretch], Fraction]] = {
    "half_pixel": _half_pixel,
    "pytorch_half_pixel": lambda i, s: (
        te.if_then_else(te.const(s.new) > 1, _half_pixel(i, s)[0], 0),
        2 * s.top,
    ),
    "half_pixel_symmetric": lambda i, s: ((2 * i + 1 - s.new) * s.bottom + (s.old - 1) * s.top, 2 * s.top),
    "tf_half_pixel_for_nn": lambda i, s: ((2 * i + 1) * s.bottom, 2 * s.top),
    "asymmetric": lambda i, s: (i * s.bottom, s.top),
    "align_corners": lambda i, s: (i * (s.old - 1), te.maximum(s.new - 1, 1)),
}
ROUNDINGS: dict[str, Callable[[te.Expr, te.Expr], te.Expr]] = {
    "round_prefer_floor": lambda a, b: -_floor(b - 2 * a, 2 * b),
    "round_prefer_ceil": lambda a, b: _floor(2 * a + b, 2 * b),
    "floor": lambda a, b: _floor(a, b),
    "ceil": lambda a, b: -_floor(-a, b),
}
CROP = "tf_crop_and_resize"


def whole(point: te.Expr) -> te.Expr:
    """The floor, as an index. NaN and the infinities give one that is far outside."""
    bounded = te.if_then_else(point > -_FAR, te.minimum(point, _FAR), -_FAR)
    return as_index(te.floor(bounded).astype("int64"), "A position")


def clamped(index: te.Expr, size: Size) -> te.Expr:
    return te.minimum(te.maximum(index, 0), size - 1)


def inside(index: te.Expr, size: Size) -> te.Expr:
    return te.all(index >= 0, index < size)


def keys_cubic(distance: te.Expr, a: float) -> te.Expr:
    """The weight of a neighbour in Keys' cubic filter with the coefficient `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return te.if_then_else(distance <= 1, near, te.if_then_else(distance >= 2, 0, far))


def weighted(weight: Any, element: te.Expr) -> te.Expr:
    """A neighbour with no weight is no part of a sample, even if it is infinite or NaN."""
    return te.if_then_else(weight == 0, 0, weight * element)


def working_type(dtype: str) -> str:
    """The float in which elements are blended."""
    if dtypes.is_float(dtype):
        return dtypes.widened(dtype)
    return "float32" if dtypes.to_numpy(dtype).itemsize < 4 else "float64"


def _floor(top: Any, bottom: Any) -> te.Expr:
    top, bottom = te.const(top), te.const(bottom)
    return top // bottom if _are_whole(top, bottom) else whole(top / bottom)


def _are_whole(*parts: te.Expr) -> bool:
    return all(dtypes.is_integer(part.dtype) for part in parts)


def _as_meant(top: te.Expr, bottom: te.Expr) -> Fraction:
    """Scales are float32, and only rounding to that makes 3 / 0.6 come to 5, and not just under it."""
    if _are_whole(top, bottom):
        return top, bottom
    point = top / bottom
    rounded = cast(point.astype("float32"), dtypes.REAL)
    return te.if_then_else(te.abs(point) < _FINE, rounded, point), te.const(1)


class Taps(NamedTuple):
    """Along one axis, how many elements make up a sample, and for a sample and a tap, its index and its weight."""

    number: Size
    at: Callable[[te.Expr, Any], tuple[te.Expr, Any]]


@attrs.frozen(eq=False)
class Resize:
    """The checked arguments of one call. It picks the nearest element if it has `roundings`, and else blends."""

    stretches: Sequence[Stretch]
    coordinates: str
    roundings: Sequence[str] | None = None
    cubic_coefficient: float | None = None
    antialias: bool = False
    exclude_outside: bool = False
    roi: te.Tensor | None = None

    def applied(self, x: te.Tensor, fill: float = 0.0) -> te.Tensor:
        rows, wide = range(len(self.stretches)), working_type(x.dtype)
        if self.roundings is not None:
            return self.extrapolated(self._picked(x), fill)
        result = x
        for row in rows:
            result = self._blended(result, row, wide)
        result = self.extrapolated(result, fill)
        return (
            converted(result, x.dtype, "resize")
            if dtypes.is_float(x.dtype)
            else self._rounded(result, x.dtype)
        )

    def taps(self, row: int, dtype: str) -> Taps:
        """Of the axis ``stretches[row]``, with weights of `dtype`."""
        s, radius = self.stretches[row], 1 if self.cubic_coefficient is None else 2
        if self.roundings is not None:
            rounded = ROUNDINGS[self.roundings[row]]
            return Taps(1, lambda i, _: (clamped(rounded(*_as_meant(*self._position(i, row))), s.old), 1))
        reach = te.maximum(-_floor(-radius * s.bottom, s.top), radius) if self.antialias else radius
        narrowing = te.minimum(te.const(s.top) / s.bottom, 1.0).astype(dtype) if self.antialias else 1

        def source(i: te.Expr, tap: Size) -> te.Expr:
            return _floor(*self._position(i, row)) + (tap + 1 - reach)

        def weight(i: te.Expr, tap: te.Expr) -> te.Expr:
            top, bottom = self._position(i, row)
            distance = (
                te.abs((source(i, tap) * bottom - top).astype(dtype) / bottom.astype(dtype)) * narrowing
            )
            a = self.cubic_coefficient
            found = te.maximum(1 - distance, 0) if a is None else keys_cubic(distance, a)
            return te.if_then_else(inside(source(i, tap), s.old), found, 0) if self.exclude_outside else found

        weights = raw = made(f"axis{s.axis}.weights", (s.new, 2 * reach), weight)
        if self.antialias or self.exclude_outside:
            k = te.reduce_axis((0, 2 * reach), "tap")
            totals = made(f"axis{s.axis}.totals", (s.new,), lambda i: te.sum(raw(i, k), k))
            weights = made(f"axis{s.axis}.shares", raw.shape, lambda i, tap: raw(i, tap) / totals(i))
        return Taps(2 * reach, lambda i, tap: (clamped(source(i, tap), s.old), weights(i, tap)))

    def extrapolated(self, y: te.Tensor, fill: float) -> te.Tensor:
        """`y`, with `fill` wherever the region of interest leaves the input."""
        if self.roi is None:
            return y

        def at_point(*at: te.Expr) -> te.Expr:
            points = [
                (_as_meant(*self._position(at[s.axis], row))[0], s.old - 1)
                for row, s in enumerate(self.stretches)
            ]
            is_inside = te.all(*(te.all(point >= 0, point <= last) for point, last in points))
            return te.if_then_else(is_inside, y(*at), te.const(fill).astype(y.dtype))

        return made("extrapolated", y.shape, at_point)

    def _position(self, i: te.Expr, row: int) -> Fraction:
        s = self.stretches[row]
        if self.roi is None:
            top, bottom = POSITIONS[self.coordinates](i, s)
            return te.const(top), te.const(bottom)
        start, end = (cast(self.roi(row + half), dtypes.REAL) for half in (0, len(self.stretches)))
        spread = start * (s.old - 1) + i * (end - start) * (s.old - 1) / te.maximum(s.new - 1, 1)
        return te.if_then_else(te.const(s.new) > 1, spread, (start + end) * (s.old - 1) / 2), te.const(1)

    def _picked(self, x: te.Tensor) -> te.Tensor:
        sizes = {s.axis: s.new for s in self.stretches}
        taps = {s.axis: self.taps(row, x.dtype) for row, s in enumerate(self.stretches)}

        def at_point(*at: te.Expr) -> object:
            return x(*(taps[axis].at(i, 0)[0] if axis in taps else i for axis, i in enumerate(at)))

        return made("resize", [sizes.get(axis, size) for axis, size in enumerate(x.shape)], at_point)

    def _blended(self, x: te.Tensor, row: int, dtype: str) -> te.Tensor:
        s, taps = self.stretches[row], self.taps(row, dtype)

        def at_point(*at: te.Expr) -> object:
            def term(tap: Size) -> te.Expr:
                index, weight = taps.at(at[s.axis], tap)
                return weighted(weight, x(*replaced(at, s.axis, index)).astype(dtype))

            if not self.antialias:
                return sum(map(term, range(1, taps.number)), term(0))
            tap = te.reduce_axis((0, taps.number), "tap")
            return te.sum(term(tap), tap)

        return made(f"axis{s.axis}.resized", replaced(x.shape, s.axis, s.new), at_point)

    def _rounded(self, y: te.Tensor, dtype: str) -> te.Tensor:
        """Integers saturate, and are rounded as in ONNX Runtime."""
        low, high = te.min_value(dtype), te.max_value(dtype)
        is_cut = self.cubic_coefficient is None and not self.antialias

        def saturated(*at: te.Expr) -> te.Expr:
            value = y(*at)
            # A plain linear blend is cut toward zero, with slack for the rounding of what should be a whole number.
            slack = te.minimum(te.abs(value) * 4 * float(np.finfo(value.dtype).eps), 0.25)
            value = te.trunc(value + te.copysign(slack if is_cut else 0.5, value))
            return te.if_then_else(
                value >= high, high, te.if_then_else(value > low, value.astype(dtype), low)
            )

        return made("resize", y.shape, saturated)
