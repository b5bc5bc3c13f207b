"""Resizes the spatial axes of an array, with PyTorch's conventions for where the samples lie, or with ONNX's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from genericfunc import ArgumentError, InvalidValueError
from schedules import te
from schedules.ir import dtypes
from schedules.ir.promotion import as_index
from schedules.te.tensor import Size, plain
from topi.core.shapes import same_shape, written_alike
from topi.dispatch.inner_calls import stands_for
from topi.errors import ShapeError
from topi.ops.declaring import axes_of, builtin, tensor
from topi.ops.parameters import count, for_each_axis, listed, one_of, real
from topi.ops.pooling import adaptive_avg_pool
from topi.ops.precision import converted, floats, widened
from topi.ops.resizing import CROP, POSITIONS, ROUNDINGS, SHARPNESS, Resize, Stretch, clamped, weighted
from topi.ops.views import made, replaced

Scales = float | Sequence[float | tuple[Size, Size]] | None
Filter = Callable[[te.Expr], list[tuple[int, Any]]]
"""From how far a point lies past a sample, to the offsets of the samples around it and their weights."""
Samples = Callable[[te.Expr], list[tuple[te.Expr, Any]]]
"""From a place along an axis of the result, to the places in the input that make it up and their weights."""

_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}
_MODES = ("nearest", "nearest-exact", "area", *_RANKS)
_REPEATING = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}
"""With these coordinates and roundings, a whole scale repeats each element."""
_LONGEST = 2.0**62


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
    x, arguments = (
        tensor(input, "input"),
        (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias),
    )
    if coordinates is not None:
        options = coordinates, axes, rounding, cubic_coefficient, exclude_outside, roi
        resize = checked_resize(x, *arguments, *options)
        result, usual = resize.applied(x, real(fill_value, "fill_value")), _as_in_pytorch(x, resize)
        return result if usual is None else stands_for(result, interpolate, lambda: usual, lambda y: y)
    if (
        exclude_outside
        or fill_value
        or any(option is not None for option in (axes, rounding, cubic_coefficient, roi))
    ):
        raise ArgumentError(
            "The keyword-only options of interpolate need 'coordinates', such as \"half_pixel\"."
        )
    space = samples_of(x, *arguments)
    sizes = [new for new, _ in space]
    if mode == "area":
        return adaptive_avg_pool(x, sizes)
    if mode not in _RANKS:

        def picked(n: te.Expr, c: te.Expr, *at: te.Expr) -> Any:
            return x(
                n, c, *(samples(i)[0][0] if samples else i for i, (_, samples) in zip(at, space, strict=True))
            )

        return made("interpolate", (*x.shape[:2], *sizes), picked)
    result = floats(x, "input")
    for axis, (new, samples) in enumerate(space, 2):
        result = result if samples is None else _blended(result, axis, new, samples)
    return converted(result, x.dtype, "interpolate")


def _surely(condition: te.Expr | bool) -> bool:
    """Whether a condition on sizes is known to hold. It leaves no guard on a graph's symbolic sizes."""
    return not isinstance(condition, te.Expr) and bool(condition)


def _is_ratio(s: Stretch) -> bool:
    """Whether the scale is the ratio of the sizes, as PyTorch takes it to be."""
    is_by_size = written_alike(s.old, s.bottom) and written_alike(s.new, s.top)
    return is_by_size or written_alike(s.new * s.bottom, s.old * s.top)


def _as_in_pytorch(x: te.Tensor, resize: Resize) -> tuple[object, ...] | None:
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
    x: te.Tensor, size: Size | Sequence[Size] | None, scale_factor: Scales, mode: str, align_corners: bool | None,
    recompute_scale_factor: bool | None, antialias: bool, coordinates: str, axes: Sequence[int] | None,
    rounding: str | Sequence[str] | None, cubic_coefficient: float | None, exclude_outside: bool, roi: te.Tensor | None,
) -> Resize:  # fmt: skip
    """From the arguments of an `interpolate` that has `coordinates`."""
    one_of(coordinates, (*POSITIONS, CROP), "coordinates")
    one_of(mode, ("nearest", "linear", "cubic"), "mode")
    named = axes_of(list(range(2, x.ndim)) if axes is None else axes, x.ndim)
    if (
        not named
        or (size is None and scale_factor is None)
        or align_corners is not None
        or recompute_scale_factor
    ):
        raise ArgumentError(
            "With 'coordinates', interpolate needs an axis and a 'size' or a 'scale_factor', and takes neither "
            "'align_corners' nor 'recompute_scale_factor'."
        )
    if (roi is None) == (coordinates == CROP) or (
        roi is not None and not same_shape(floats(roi, "roi").shape, [2 * len(named)])
    ):
        raise ShapeError(
            f"{CROP} alone takes 'roi', which has a start and an end for each of {len(named)} axes."
        )
    if (rounding is not None and mode != "nearest") or (cubic_coefficient is not None and mode != "cubic"):
        raise ArgumentError(
            f"'rounding' is for the mode 'nearest' and 'cubic_coefficient' for 'cubic', not {mode!r}."
        )
    if x.dtype == "bool" and mode != "nearest":
        raise ArgumentError("Booleans can be resized only in the mode 'nearest'.")
    sizes, scales = (
        for_each_axis(size, len(named), "size"),
        for_each_axis(scale_factor, len(named), "scale_factor"),
    )
    stretches = [
        _stretch(axis, x.shape[axis], *pair) for axis, *pair in zip(named, sizes, scales, strict=True)
    ]
    names = for_each_axis(rounding or "round_prefer_floor", len(named), "rounding")
    roundings = [one_of(name, tuple(ROUNDINGS), "rounding") for name in names] if mode == "nearest" else None
    if mode == "cubic":
        cubic_coefficient = (
            SHARPNESS if cubic_coefficient is None else real(cubic_coefficient, "cubic_coefficient")
        )
    return Resize(stretches, coordinates, roundings, cubic_coefficient, antialias, exclude_outside, roi)


def _stretch(axis: int, old: Size, size: Size | None, scale: Any) -> Stretch:
    new = None if size is None else count(size, "size", 0)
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


def samples_of(
    x: te.Tensor,
    size: Size | Sequence[Size] | None,
    scale_factor: Scales,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    antialias: bool,
) -> list[tuple[Any, Samples | None]]:
    """The new size of each spatial axis, and its samples. It has none if it is left as it is, or pooled."""
    rank = _checked_rank(x, one_of(mode, _MODES, "mode"), align_corners)
    if antialias:
        raise InvalidValueError(
            'antialias=True is not supported without coordinates=. Pass that, or use mode="area".'
        )
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate takes exactly one of 'size' and 'scale_factor'.")
    if size is None:
        factors = [
            real(factor, "scale_factor") for factor in for_each_axis(scale_factor, rank, "scale_factor")
        ]
        sizes = list(map(_scaled, x.shape[2:], factors))
    else:
        sizes = [count(length, "size", 1) for length in for_each_axis(size, rank, "size")]
    if any(length < 1 for length in (*x.shape[2:], *sizes)):
        raise ShapeError(f"Spatial sizes must be at least 1, and {x.shape[2:]} is to become {tuple(sizes)}.")
    if mode == "area":
        return [(new, None) for new in sizes]
    if align_corners:
        steps = [(old - 1) / te.maximum(new - 1, 1) for old, new in zip(x.shape[2:], sizes, strict=True)]
    elif size is None and not recompute_scale_factor:
        steps = [1 / te.const(factor) for factor in factors]
    else:
        steps = [old / te.const(new) for old, new in zip(x.shape[2:], sizes, strict=True)]
    centre = 0 if align_corners or mode == "nearest" else 0.5
    taps, wide = _cubic if mode == "bicubic" else _linear, dtypes.widened(x.dtype)

    def samples(old: Any, new: Any, step: te.Expr) -> Samples | None:
        if mode not in _RANKS:
            return functools.partial(_nearest, old, step, centre)
        is_kept = taps is _linear and written_alike(new, old)
        return None if is_kept else functools.partial(_around, old, step, centre, taps, wide)

    return list(zip(sizes, map(samples, x.shape[2:], sizes, steps), strict=True))


def _nearest(size: Any, step: Any, centre: float, index: Any) -> list[tuple[te.Expr, Any]]:
    # PyTorch works in float32 here, and exact arithmetic would now and then pick the next sample.
    point = (index.astype("float32") + centre) * step.astype("float32")
    return [(clamped(_whole(point), size), 1)]


def _around(
    size: Any, step: Any, centre: float, taps: Filter, dtype: str, index: Any
) -> list[tuple[te.Expr, Any]]:
    """A sample lies `centre` into its cell."""
    point = (index.astype(dtype) + centre) * step.astype(dtype) - centre
    point = te.maximum(point, 0) if taps is _linear else point
    return [
        (clamped(_whole(point) + offset, size), weight) for offset, weight in taps(point - te.floor(point))
    ]


def _blended(x: te.Tensor, axis: int, size: Any, samples: Samples) -> te.Tensor:
    """`x`, resized along one axis."""

    def at_point(*at: te.Expr) -> Any:
        first, *others = (
            weighted(weight, widened(x(*replaced(at, axis, place)))) for place, weight in samples(at[axis])
        )
        return sum(others, first)

    return made(f"resized{axis}", replaced(x.shape, axis, size), at_point)


def _linear(past: te.Expr) -> list[tuple[int, Any]]:
    return [(0, 1 - past), (1, past)]


def _cubic(past: te.Expr) -> list[tuple[int, Any]]:
    def near(distance: Any) -> Any:
        return ((SHARPNESS + 2) * distance - (SHARPNESS + 3)) * distance * distance + 1

    def far(beyond_one: Any) -> Any:
        return SHARPNESS * beyond_one * (1 - beyond_one) * (1 - beyond_one)

    return [(-1, far(past)), (0, near(past)), (1, near(1 - past)), (2, far(1 - past))]


def _whole(point: Any) -> te.Expr:
    return as_index(te.floor(point).astype("int64"), "A position")


def _scaled(size: Any, factor: Any) -> Any:
    if not 0 < factor < float("inf") or size * factor > _LONGEST:
        raise InvalidValueError(f"'scale_factor' must be positive and give a size that exists, not {factor}.")
    return size * factor if isinstance(factor, int) else plain(_whole(size * te.const(factor)))


def _checked_rank(x: te.Tensor, mode: str, align_corners: bool | None) -> int:
    rank = x.ndim - 2
    if not 1 <= rank <= 3:
        raise ShapeError(
            f"'input' must have a batch, channels and 1 to 3 spatial axes. Its shape is {x.shape}."
        )
    if _RANKS.get(mode, rank) != rank:
        fitting = " or ".join(repr(name) for name, axes in _RANKS.items() if axes == rank)
        raise ShapeError(
            f"The mode {mode!r} is for {_RANKS[mode]} spatial axes, and the shape {x.shape} has {rank}. Use {fitting}."
        )
    if align_corners is not None and mode not in _RANKS:
        raise InvalidValueError(f"'align_corners' is for the modes {', '.join(_RANKS)}, not for {mode!r}.")
    return rank
