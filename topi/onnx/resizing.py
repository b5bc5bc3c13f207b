"""The tensor expressions of Resize, which works on one axis at a time.

A sample's position is kept as a fraction. Where both its parts are integers, no rounding can pick the wrong element.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from schedules import te
from schedules.ir import dtypes
from schedules.ir.operations import cast
from schedules.ir.promotion import as_index
from topi.onnx.errors import MissingKernelError
from topi.onnx.limits import MOST_NEIGHBOURS
from topi.ops.declaring import internal
from topi.ops.precision import converted
from topi.ops.views import made, replaced

Fraction = tuple[Any, Any]
Kernel = Callable[[te.Expr], te.Expr]
"""From a distance to a weight."""

_FINE = 2**14  # Below this, float32 resolves a thousandth of an element.
_FAR = 2.0**40


class Stretch(NamedTuple):
    """An axis, its sizes before and after, and its scale, which is `top` / `bottom`."""

    axis: int
    old: Any
    new: Any
    top: Any
    bottom: Any
    row: int
    """Its place among the starts of the region of interest."""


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
ROUNDINGS: dict[str, Callable[[Any, Any], te.Expr]] = {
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


def clamped(index: Any, size: Any) -> te.Expr:
    return te.minimum(te.maximum(index, 0), size - 1)


def inside(index: Any, size: Any) -> te.Expr:
    return te.all(index >= 0, index < size)


def triangle(distance: te.Expr) -> te.Expr:
    return te.maximum(1 - distance, 0)


def keys_cubic(sharpness: Any) -> Kernel:
    def weight(d: te.Expr) -> te.Expr:
        near, far = (
            ((sharpness + 2) * d - (sharpness + 3)) * d * d + 1,
            sharpness * (d - 1) * (d - 2) * (d - 2),
        )
        return te.if_then_else(d <= 1, near, te.if_then_else(d >= 2, 0, far))

    return weight


def check_neighbours(taps: int, axes: int) -> None:
    if taps**axes > MOST_NEIGHBOURS:
        raise MissingKernelError(
            f"Over {axes} axes a sample has {taps**axes:,} neighbours, and the limit is {MOST_NEIGHBOURS}."
        )


def weighted(weight: Any, element: te.Expr) -> te.Expr:
    """A neighbour with no weight is no part of a sample, even if it is infinite."""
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
    return all(dtypes.is_integer(each.dtype) for each in parts)


def _position(i: te.Expr, s: Stretch, transform: str, roi: te.Tensor | None) -> Fraction:
    if roi is None:
        top, bottom = POSITIONS[transform](i, s)
        return te.const(top), te.const(bottom)
    start, end = (cast(roi(s.row + half), dtypes.REAL) for half in (0, roi.shape[0] // 2))
    spread = start * (s.old - 1) + i * (end - start) * (s.old - 1) / te.maximum(s.new - 1, 1)
    return te.if_then_else(te.const(s.new) > 1, spread, (start + end) * (s.old - 1) / 2), te.const(1)


def _as_meant(top: te.Expr, bottom: te.Expr) -> Fraction:
    """Scales are float32, and only rounding to that makes 3 / 0.6 come to 5, and not just under it."""
    if _are_whole(top, bottom):
        return top, bottom
    point = top / bottom
    return te.if_then_else(
        te.abs(point) < _FINE, cast(point.astype("float32"), dtypes.REAL), point
    ), te.const(1)


def _extrapolated(x: te.Tensor, roi: te.Tensor | None, stretches: Sequence[Stretch], fill: Any) -> te.Tensor:
    if roi is None:
        return x

    def at_point(*at: Any) -> Any:
        points = [(_as_meant(*_position(at[s.axis], s, CROP, roi))[0], s.old - 1) for s in stretches]
        is_inside = te.all(*(te.all(point >= 0, point <= last) for point, last in points))
        return te.if_then_else(is_inside, x(*at), te.const(fill).astype(x.dtype))

    return made("extrapolated", x.shape, at_point)


def _stretches(rows: Sequence[Sequence[Any]]) -> list[Stretch]:
    return [Stretch(int(axis), old, new, top, bottom, int(row)) for axis, old, new, top, bottom, row in rows]


@internal
def resize_nearest(
    x: te.Tensor,
    roi: te.Tensor | None,
    axes: Sequence[Any],
    transform: str,
    roundings: Sequence[str],
    fill: Any,
) -> te.Tensor:
    """`axes` has the fields of a `Stretch` for each, and `roi` is given only for cropping."""
    stretches = _stretches(axes)
    sizes = {s.axis: s.new for s in stretches}

    def at_point(*at: Any) -> Any:
        place = list(at)
        for s, rounding in zip(stretches, roundings, strict=True):
            place[s.axis] = clamped(
                ROUNDINGS[rounding](*_as_meant(*_position(at[s.axis], s, transform, roi))), s.old
            )
        return x(*place)

    shape = [sizes.get(axis, size) for axis, size in enumerate(x.shape)]
    return _extrapolated(made("resize", shape, at_point), roi, stretches, fill)


def _blended(
    x: te.Tensor, s: Stretch, position: Callable[[te.Expr], Fraction], kernel: Kernel, radius: int,
    *, antialias: bool, exclude_outside: bool,
) -> te.Tensor:  # fmt: skip
    wide, name = working_type(x.dtype), f"axis{s.axis}"
    reach = te.maximum(-_floor(-radius * s.bottom, s.top), radius) if antialias else radius
    narrowing = te.minimum(te.const(s.top) / s.bottom, 1.0).astype(wide) if antialias else 1

    def source(i: te.Expr, tap: Any) -> Any:
        return _floor(*position(i)) + (tap + 1 - reach)

    def weight(i: te.Expr, tap: te.Expr) -> te.Expr:
        top, bottom = position(i)
        found = kernel(te.abs((source(i, tap) * bottom - top).astype(wide) / bottom.astype(wide)) * narrowing)
        return te.if_then_else(inside(source(i, tap), s.old), found, 0) if exclude_outside else found

    weights = raw = made(f"{name}.weights", (s.new, 2 * reach), weight)
    if antialias or exclude_outside:
        each = te.reduce_axis((0, 2 * reach), "tap")
        totals = made(f"{name}.totals", (s.new,), lambda i: te.sum(raw(i, each), each))
        weights = made(f"{name}.shares", raw.shape, lambda i, tap: raw(i, tap) / totals(i))

    def at_point(*at: Any) -> Any:
        def term(tap: Any) -> Any:
            element = x(*replaced(at, s.axis, clamped(source(at[s.axis], tap), s.old)))
            return weighted(weights(at[s.axis], tap), element.astype(wide))

        if antialias:
            tap = te.reduce_axis((0, 2 * reach), "tap")
            return te.sum(term(tap), tap)
        return sum(map(term, range(1, 2 * radius)), term(0))

    return made(f"{name}.resized", replaced(x.shape, s.axis, s.new), at_point)


@internal
def resize_blending(
    x: te.Tensor, roi: te.Tensor | None, axes: Sequence[Any], transform: str, sharpness: float | None, fill: Any,
    *, antialias: bool, exclude_outside: bool,
) -> te.Tensor:  # fmt: skip
    """Linear, or with a `sharpness` cubic. Integers saturate, and are rounded as in ONNX Runtime."""
    kernel, radius = (triangle, 1) if sharpness is None else (keys_cubic(sharpness), 2)
    result, stretches = x, _stretches(axes)
    for s in stretches:

        def position(i: te.Expr, s: Stretch = s) -> Fraction:
            return _position(i, s, transform, roi)

        result = _blended(
            result, s, position, kernel, radius, antialias=antialias, exclude_outside=exclude_outside
        )
    result = _extrapolated(result, roi, stretches, fill)
    if dtypes.is_float(x.dtype):
        return converted(result, x.dtype, "resize")
    low, high = te.min_value(x.dtype), te.max_value(x.dtype)

    def saturated(*at: Any) -> Any:
        value = result(*at)
        # A plain linear blend is cut toward zero, with slack for the rounding of what should be a whole number.
        slack = te.minimum(te.abs(value) * 4 * float(np.finfo(value.dtype).eps), 0.25)
        value = te.trunc(value + te.copysign(slack if sharpness is None and not antialias else 0.5, value))
        return te.if_then_else(value >= high, high, te.if_then_else(value > low, value.astype(x.dtype), low))

    return made("resize", result.shape, saturated)
