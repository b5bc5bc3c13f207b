"""`interpolate`, with PyTorch's conventions for where the samples lie, or with ONNX's.

ONNX's keep a position as a fraction. Where both its parts are integers, no rounding can pick the wrong element.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from genericfunc import ArgumentError, InvalidValueError
from schedules import te
from schedules.ir import dtypes
from schedules.ir.operations import cast
from schedules.ir.promotion import as_index
from schedules.te.tensor import Size, plain
from topi.core.shapes import same_shape, written_alike
from topi.dispatch.inner_calls import stands_for
from topi.errors import ShapeError
from topi.ops.declaring import axes_of, builtin, tensor
from topi.ops.parameters import count, for_each_axis, is_integer, listed, one_of, real
from topi.ops.pooling import area_means
from topi.ops.stages import converted, floats, made, replaced, switch
from topi.ops.windows import inside

Fraction = tuple[te.Expr, te.Expr]
Scales = float | Sequence[float | tuple[Size, Size]] | None
_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}
_MODES = ("nearest", "nearest-exact", "area", *_RANKS)
_LONGEST = 2.0**62

_REPEATING = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}
"""With these coordinates and roundings, a whole scale repeats each element."""
SHARPNESS = -0.75  # Of Keys' cubic kernel, as in PyTorch and OpenCV.
_FINE = 2**14  # Below this, float32 resolves a thousandth of an element.
_FAR = 2.0**40


class Stretch(NamedTuple):
    """An axis, its sizes before and after, and its scale, which is `top` / `bottom`."""

    axis: int
    old: Size
    new: Size
    top: Any
    bottom: Any


def _half_pixel(i: te.Expr, s: Stretch, is_spread: te.Expr | bool = True) -> Fraction:
    return te.if_then_else(is_spread, (2 * i + 1) * s.bottom - s.top, 0), 2 * s.top


POSITIONS: dict[str, Callable[[te.Expr, Stretch], Fraction]] = {
    "half_pixel": _half_pixel,
    "pytorch_half_pixel": lambda i, s: _half_pixel(i, s, te.const(s.new) > 1),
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
    return _whole(te.if_then_else(point > -_FAR, te.minimum(point, _FAR), -_FAR))


def _whole(point: te.Expr, limit: Size | None = None) -> te.Expr:
    """Below a fixed `limit`, 32 bits are enough, and a vector holds twice as many of them."""
    is_short = type(limit) is int and limit < 2**30
    return as_index(te.floor(point).astype("int32" if is_short else "int64"), "A position")


def clamped(index: te.Expr, size: Size) -> te.Expr:
    return te.minimum(te.maximum(index, 0), size - 1)


def _near(distance: te.Expr, a: float = SHARPNESS) -> te.Expr:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def keys_cubic(distance: te.Expr, a: float) -> te.Expr:
    """The weight of a neighbour in Keys' cubic filter with the coefficient `a`."""
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return te.if_then_else(distance <= 1, _near(distance, a), te.if_then_else(distance >= 2, 0, far))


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
    return top // bottom if is_integer(top) and is_integer(bottom) else whole(top / bottom)


def _as_meant(top: te.Expr, bottom: te.Expr) -> Fraction:
    """Scales are float32, and only rounding to that makes 3 / 0.6 come to 5, and not just under it."""
    if is_integer(top) and is_integer(bottom):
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
        if self.roundings is not None:
            return self.extrapolated(self._picked(x), fill)
        result = x
        for row in range(len(self.stretches)):
            result = self._blended(result, row, working_type(x.dtype))
        result = self.extrapolated(result, fill)
        is_float = dtypes.is_float(x.dtype)
        return converted(result, x.dtype, "resize") if is_float else self._rounded(result, x.dtype)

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
            offset = (source(i, tap) * bottom - top).astype(dtype) / bottom.astype(dtype)
            distance, a = te.abs(offset) * narrowing, self.cubic_coefficient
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
            points = [_as_meant(*self._position(at[s.axis], row))[0] for row, s in enumerate(self.stretches)]
            pairs = zip(points, self.stretches, strict=True)
            is_inside = te.all(*(te.all(point >= 0, point <= s.old - 1) for point, s in pairs))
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

        def at_point(*at: te.Expr) -> te.Expr:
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
            above_low = te.if_then_else(value > low, value.astype(dtype), low)
            return te.if_then_else(value >= high, high, above_low)

        return made("resize", y.shape, saturated)


@builtin
def interpolate(
    input: te.Tensor,
    size: Size | Sequence[Size] | None = None,
    scale_factor: Scales = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    coordinates: str | None = None,
    axes: Sequence[int] | None = None,
    rounding: str | Sequence[str] | None = None,
    cubic_coefficient: float | None = None,
    exclude_outside: bool = False,
    roi: te.Tensor | None = None,
    fill_value: float = 0.0,
) -> te.Tensor:
    """Resizes the axes after (batch, channels) to `size`, or by `scale_factor`.

    `mode` is nearest, nearest-exact, area, linear, bilinear, trilinear or bicubic. `align_corners` puts the
    first and last samples on the input's own; otherwise the outer edges of their cells coincide.

    `coordinates` places the samples as ONNX's Resize does, in exact arithmetic: half_pixel, pytorch_half_pixel,
    half_pixel_symmetric, tf_half_pixel_for_nn, asymmetric, align_corners or tf_crop_and_resize. `mode` is then
    nearest, linear or cubic, over any `axes` and for integers too. A scale may be a (numerator, denominator) pair,
    and may be given together with `size`. The remaining options need `coordinates`:

    - `rounding` picks the nearest element: round_prefer_floor (the default), round_prefer_ceil, floor or ceil.
    - `cubic_coefficient` shapes the cubic filter. The default is -0.75.
    - `antialias` widens the filter when shrinking, and `exclude_outside` gives no weight to places past an edge.
    - `roi` is the region for tf_crop_and_resize: the starts and then the ends, as fractions of each axis. Samples
      that lie outside the input get `fill_value`.
    """
    x, usual = tensor(input, "input"), (size, scale_factor, mode, align_corners, recompute_scale_factor)
    options = axes, rounding, cubic_coefficient, exclude_outside or None, roi
    if coordinates is None and (fill_value or any(option is not None for option in options)):
        raise ArgumentError("The keyword-only options of interpolate need 'coordinates', such as half_pixel.")
    resize = checked_resize(x, *usual, antialias, coordinates, *options)
    if mode == "area":
        return area_means(x, [stretch.new for stretch in resize.stretches])
    result = resize.applied(x, real(fill_value, "fill_value"))
    plainly = None if coordinates is None else _in_pytorchs_arguments(x, resize)
    return result if plainly is None else stands_for(result, interpolate, lambda: plainly)


def _surely(condition: te.Expr | bool) -> bool:
    """Whether a condition on sizes is known to hold. It leaves no guard on a graph's symbolic sizes."""
    return not isinstance(condition, te.Expr) and bool(condition)


def _is_ratio(s: Stretch) -> bool:
    """Whether the scale is the ratio of the sizes, as PyTorch takes it to be."""
    is_by_size = written_alike(s.old, s.bottom) and written_alike(s.new, s.top)
    return is_by_size or written_alike(s.new * s.bottom, s.old * s.top)


def _in_pytorchs_arguments(x: te.Tensor, resize: Resize) -> tuple[object, ...] | None:
    """PyTorch's arguments for the same resizing, if there are any, for an override that knows only those."""
    changed, coordinates = {s.axis: s for s in resize.stretches}, resize.coordinates
    space = [changed.get(axis, Stretch(axis, size, size, 1, 1)) for axis, size in enumerate(x.shape)][2:]
    if resize.antialias or resize.exclude_outside or len(space) > 3 or min(changed) < 2:
        return None
    if any(_surely(s.new == 0) or not _is_ratio(s) for s in space):
        return None
    is_whole = all(isinstance(s.top, int) and _surely(s.top % s.bottom == 0) for s in space)
    if coordinates == "pytorch_half_pixel" and (is_whole or all(_surely(s.new > 1) for s in space)):
        coordinates = "half_pixel"
    if resize.roundings is not None:
        if not is_whole or any((coordinates, rounding) not in _REPEATING for rounding in resize.roundings):
            return None
        factors = tuple(s.top // s.bottom for s in space)
        is_exact = all(factor in (1, 2, 4, 8, 16, 32) for factor in factors)  # In float32 positions.
        return x, None, factors, "nearest" if is_exact else "nearest-exact"
    is_cubic = len(space) == 2 and _surely(resize.cubic_coefficient == SHARPNESS)
    mode = "bicubic" if is_cubic else ("linear", "bilinear", "trilinear")[len(space) - 1]
    if resize.cubic_coefficient is not None and not is_cubic:
        return None
    if not dtypes.is_float(x.dtype) or coordinates not in ("half_pixel", "align_corners"):
        return None
    return x, tuple(s.new for s in space), None, mode, coordinates == "align_corners"


def checked_resize(
    x: te.Tensor, size: object, scale_factor: object, mode: str, align_corners: bool | None,
    recompute_scale_factor: bool | None, antialias: bool, coordinates: str | None, axes: Sequence[int] | None,
    rounding: object, cubic_coefficient: float | None, exclude_outside: object, roi: te.Tensor | None,
) -> Resize:  # fmt: skip
    """From the arguments of `interpolate`."""
    if coordinates is None:
        if antialias:
            raise InvalidValueError('antialias=True is not supported without coordinates=. Try mode="area".')
        return _as_in_pytorch(x, size, scale_factor, mode, align_corners, recompute_scale_factor)
    one_of(coordinates, (*POSITIONS, CROP), "coordinates")
    one_of(mode, ("nearest", "linear", "cubic"), "mode")
    named = axes_of(list(range(2, x.ndim)) if axes is None else axes, x.ndim)
    is_sized = named and (size is not None or scale_factor is not None)
    if not is_sized or align_corners is not None or recompute_scale_factor:
        raise ArgumentError(
            "With 'coordinates', interpolate needs an axis and a 'size' or a 'scale_factor', and takes neither "
            "'align_corners' nor 'recompute_scale_factor'."
        )
    has_ends = roi is not None and same_shape(floats(roi, "roi").shape, [2 * len(named)])
    if not (has_ends if coordinates == CROP else roi is None):
        raise ShapeError(f"{CROP} alone takes 'roi', a start and an end for each of {len(named)} axes.")
    if (rounding is not None and mode != "nearest") or (cubic_coefficient is not None and mode != "cubic"):
        raise ArgumentError(
            f"'rounding' is for the mode 'nearest' and 'cubic_coefficient' for 'cubic', not {mode!r}."
        )
    if x.dtype == "bool" and mode != "nearest":
        raise ArgumentError("Booleans can be resized only in the mode 'nearest'.")
    sizes = for_each_axis(size, len(named), "size")
    scales = for_each_axis(scale_factor, len(named), "scale_factor")
    stretches = [_stretch(x, *parts) for parts in zip(named, sizes, scales, strict=True)]
    names = for_each_axis(rounding or "round_prefer_floor", len(named), "rounding")
    roundings = [one_of(name, tuple(ROUNDINGS), "rounding") for name in names] if mode == "nearest" else None
    sharpness = SHARPNESS if cubic_coefficient is None else real(cubic_coefficient, "cubic_coefficient")
    cubic = sharpness if mode == "cubic" else None
    return Resize(stretches, coordinates, roundings, cubic, antialias, bool(exclude_outside), roi)


def _stretch(x: te.Tensor, axis: int, size: Size | None, scale: object) -> Stretch:
    old, new = x.shape[axis], None if size is None else count(size, "size", 0)
    parts: list[Any] = [new, old] if scale is None else [real(part, "scale_factor") for part in listed(scale)]
    if len(parts) not in (1, 2):
        raise InvalidValueError(f"A scale is a number or a (numerator, denominator) pair, not {scale}.")
    top, bottom = [*parts, 1][:2]
    if new is None:
        new = _scaled(old, top) // count(bottom, "scale_factor", 1)
    if old == 0 and new != 0:
        raise ShapeError(f"The axis {axis}, of size {old}, cannot take the size {new}.")
    if not all(isinstance(part, te.Expr) or 0 < part < math.inf for part in parts) and new != 0:
        raise InvalidValueError(f"'scale_factor' must be positive and finite, not {scale}.")
    return Stretch(axis, old, new, top, bottom)


def _as_in_pytorch(
    x: te.Tensor, size: object, scale_factor: object, mode: str, align_corners: object, recompute: object
) -> Resize:
    olds, rank, mode = x.shape[2:], x.ndim - 2, one_of(mode, _MODES, "mode")
    if not 1 <= rank <= 3:
        raise ShapeError(f"'input' must have a batch, channels and 1 to 3 spatial axes, not {x.shape}.")
    if _RANKS.get(mode, rank) != rank:
        fitting = " or ".join(repr(name) for name, axes in _RANKS.items() if axes == rank)
        raise ShapeError(
            f"The mode {mode!r} is for {_RANKS[mode]} spatial axes, and the shape {x.shape} has {rank}. Use {fitting}."
        )
    if align_corners is not None and mode not in _RANKS:
        raise InvalidValueError(f"'align_corners' is for the modes {', '.join(_RANKS)}, not for {mode!r}.")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate takes exactly one of 'size' and 'scale_factor'.")
    if size is None:
        factors = [real(given, "scale_factor") for given in for_each_axis(scale_factor, rank, "scale_factor")]
        news = list(map(_scaled, olds, factors))
    else:
        news = [count(length, "size", 1) for length in for_each_axis(size, rank, "size")]
    if any(length < 1 for length in (*olds, *news)):
        raise ShapeError(f"Spatial sizes must be at least 1, and {olds} is to become {tuple(news)}.")
    stretches = list(map(Stretch, range(2, x.ndim), olds, news, news, olds))
    if align_corners:
        stretches = [s._replace(top=te.maximum(s.new - 1, 1), bottom=s.old - 1) for s in stretches]
    elif size is None and not recompute:
        stretches = [s._replace(top=factor, bottom=1) for s, factor in zip(stretches, factors, strict=True)]
    coordinates = "asymmetric" if align_corners or mode == "nearest" else "half_pixel"
    if mode not in _RANKS:
        return _ResizeInFloats(stretches, coordinates, ["floor"] * rank)
    floats(x, "input")
    if mode == "bicubic":
        return _ResizeInFloats(stretches, coordinates, cubic_coefficient=SHARPNESS)
    return _ResizeInFloats([s for s in stretches if not written_alike(s.new, s.old)], coordinates)


class _ResizeInFloats(Resize):
    """Works out positions as PyTorch does. Exact arithmetic would now and then pick the next element."""

    def taps(self, row: int, dtype: str) -> Taps:
        s, centre = self.stretches[row], 0.5 if self.coordinates == "half_pixel" else 0
        step: te.Expr = s.bottom / te.const(s.top)
        is_cubic = self.cubic_coefficient is not None

        def shifted(i: te.Expr, dtype: str) -> te.Expr:
            return (i.astype(dtype) + centre) * step.astype(dtype)

        def sample(i: te.Expr, tap: Size) -> tuple[te.Expr, te.Expr]:
            point = shifted(i, dtype) - centre if is_cubic else te.maximum(shifted(i, dtype) - centre, 0)
            past = point - te.floor(point)
            weights = [1 - past, past]
            if is_cubic:
                far = [SHARPNESS * beyond * (1 - beyond) * (1 - beyond) for beyond in (past, 1 - past)]
                weights = [far[0], _near(past), _near(1 - past), far[1]]
            return clamped(_whole(point, s.old) + (tap - int(is_cubic)), s.old), switch(tap, weights)

        if self.roundings is not None:
            return Taps(1, lambda i, _: (clamped(_whole(shifted(i, "float32"), s.old), s.old), 1))
        return Taps(4 if is_cubic else 2, sample)


def _scaled(size: Any, factor: Any) -> Any:
    if not 0 < factor < float("inf") or size * factor > _LONGEST:
        raise InvalidValueError(f"'scale_factor' must be positive and give a size that exists, not {factor}.")
    return size * factor if isinstance(factor, int) else plain(_whole(size * te.const(factor)))
