"""Resizing, and sampling on grids and in regions of interest."""

from collections.abc import Sequence
from typing import Any

import topi
from genericfunc import InvalidValueError
from schedules import te
from schedules.ir.promotion import as_index
from schedules.te.tensor import plain
from topi.core.shapes import same_shape, same_size, written_alike
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx import sampling
from topi.onnx.converters.shapes import given
from topi.onnx.errors import MissingKernelError
from topi.onnx.operands import is_float, is_overridden
from topi.onnx.partial_eval import constant, numbers
from topi.onnx.registry import register
from topi.ops.declaring import axes_of
from topi.ops.parameters import one_of, sizes
from topi.ops.resizing import CROP, POSITIONS, ROUNDINGS, Stretch

_LONGEST = 2.0**62
_FLOAT32_EXACT = 2**22
"""Below this size, the float32 positions of PyTorch's nearest modes pick the right elements for a whole scale."""
_REPEATING = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}
"""With these coordinates and roundings, a whole scale repeats each element."""
_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def _ratio(scale: Any) -> tuple[Any, Any]:
    """As two small integers where it is that, so that sizes and indices stay exact and simple."""
    if scale <= 0 or scale != scale or scale > _LONGEST:
        raise InvalidValueError(f"A scale must be positive and finite, not {scale}.")
    if type(scale) is float and (ratio := scale.as_integer_ratio())[1] <= 64:
        return ratio
    return scale, 1


def _by_scale(axis: int, old: Any, scale: Any, share: Any = None) -> Stretch:
    """`share` is the part of the axis that is cropped out."""
    top, bottom = _ratio(scale)
    if isinstance(top, int) and share is None:
        return Stretch(axis, old, old * top // bottom, top, bottom)
    # In float32, as the scale is: ten elements at 0.7 are seven.
    length = te.const(old * (1 if share is None else share) * scale).astype("float32")
    return Stretch(axis, old, plain(as_index(te.floor(length).astype("int64"), "A size")), top, bottom)


def _by_sizes(axes: Sequence[int], shape: Sequence[Any], wanted: Sequence[Any], policy: str) -> list[Stretch]:
    pairs = [(new, shape[axis]) for axis, new in zip(axes, sizes(wanted, "sizes"), strict=True)]
    if one_of(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy") == "stretch":
        return [Stretch(axis, old, new, new, old) for axis, (new, old) in zip(axes, pairs, strict=True)]
    top, bottom = pairs[0]
    for new, old in pairs[1:]:
        excess = te.const(new * bottom - top * old)
        wins = excess < 0 if policy == "not_larger" else excess > 0
        top, bottom = plain(te.if_then_else(wins, new, top)), plain(te.if_then_else(wins, old, bottom))
    return [
        Stretch(axis, shape[axis], (2 * top * shape[axis] + bottom) // (2 * bottom), top, bottom)
        for axis in axes
    ]


def _one_for_each(values: Any, axes: Sequence[int], name: str) -> Any:
    if len(values) != len(axes):
        raise ShapeError(f"{name!r} takes a number for each of {len(axes)} axes, not {values}.")
    return values


def _is_known(condition: te.Expr | bool) -> bool:
    """Whether a condition on sizes is sure to hold. It leaves no guard on a graph's symbolic sizes."""
    return not isinstance(condition, te.Expr) and bool(condition)


def _as_in_pytorch(
    x: Value, stretches: Sequence[Stretch], mode: str, coordinates: str, rounding: str
) -> Value | None:
    """The resizing in the arguments that `interpolate` shares with PyTorch, if they can express it.

    An override that was written for those arguments then serves the models that PyTorch exports. With no override,
    `coordinates` is the better spelling, since its integer positions are exact and several times faster.
    """
    changed, rank = {s.axis: s for s in stretches}, x.ndim - 2
    space = [changed.get(axis, Stretch(axis, size, size, 1, 1)) for axis, size in enumerate(x.shape)][2:]
    if rank not in _LINEAR or min(changed) < 2 or any(s.old < 1 or s.new < 1 for s in space):
        return None
    is_whole = all(isinstance(s.top, int) and _is_known(s.top % s.bottom == 0) for s in space)
    scales = tuple(s.top // s.bottom for s in space) if is_whole else None
    if coordinates == "pytorch_half_pixel" and all(s.new > 1 for s in stretches):
        coordinates = "half_pixel"
    if mode == "nearest":
        if (
            not scales
            or (coordinates, rounding) not in _REPEATING
            or any(s.new >= _FLOAT32_EXACT for s in space)
        ):
            return None
        is_binary = all(scale in (1, 2, 4, 8, 16, 32) for scale in scales)
        return topi.interpolate(x, scale_factor=scales, mode="nearest" if is_binary else "nearest-exact")
    name = _LINEAR[rank] if mode == "linear" else "bicubic" if rank == 2 else None
    # PyTorch takes the scale to be the ratio of the sizes.
    is_ratio = all(
        (written_alike(s.old, s.bottom) and written_alike(s.new, s.top))
        or _is_known(s.new * s.bottom == s.old * s.top)
        for s in stretches
    )
    if (
        name is None
        or not is_float(x)
        or coordinates not in ("half_pixel", "align_corners")
        or not (is_whole or is_ratio)
    ):
        return None
    size = None if is_whole else tuple(s.new for s in space)
    return topi.interpolate(x, size, scales, name, coordinates == "align_corners")


def _resized(
    x: Value,
    stretches: Sequence[Stretch],
    mode: str,
    coordinates: str,
    roundings: Sequence[str],
    **options: Any,
) -> Value:
    """`options` holds only those of `interpolate` that differ from their defaults."""
    roi, count = options.get("roi"), len(stretches)

    def is_kept(row: int) -> bool:
        is_whole = roi is None or (roi.constant is not None and list(roi.constant[row::count]) == [0, 1])
        return is_whole and written_alike(stretches[row].top, stretches[row].bottom)

    if not (rows := [row for row in range(count) if not is_kept(row)]):
        return x
    if x.dtype == bool and mode != "nearest":
        raise MissingKernelError("Booleans can be resized only in the mode 'nearest'.")
    changing, roundings = [stretches[row] for row in rows], tuple(roundings[row] for row in rows)
    is_plain = not options and len(set(roundings)) == 1 and is_overridden(topi.interpolate)
    if is_plain and (y := _as_in_pytorch(x, changing, mode, coordinates, roundings[0])) is not None:
        return y
    if roi is not None and len(rows) < count:
        options["roi"] = topi.take(roi, constant([*rows, *(row + count for row in rows)]))
    if mode == "nearest":
        options["rounding"] = roundings
    axes, _, new, tops, bottoms = zip(*changing, strict=True)
    scales = tuple(zip(tops, bottoms, strict=True))
    return topi.interpolate(x, new, scales, mode, coordinates=coordinates, axes=axes, **options)


@register("Upsample", since=7)
@register("Resize", since=10)
def upsample(x: Value, factors: Value | None = None, *, mode: str = "nearest", scales: Any = None) -> Value:
    """These leave the positions unsaid. They are those of the standard's cases of the time."""
    listed = _one_for_each(given(factors if scales is None else scales), range(x.ndim), "scales")
    stretches = [_by_scale(axis, x.shape[axis], scale) for axis, scale in enumerate(listed)]
    roundings = ["ceil" if scale < 1 else "floor" for scale in listed]
    return _resized(x, stretches, one_of(mode, ("nearest", "linear"), "mode"), "asymmetric", roundings)


@register("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    shape: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Value:
    absent = {"tf_half_pixel_for_nn": opset >= 13, "half_pixel_symmetric": opset < 19}
    transforms = [name for name in (*POSITIONS, CROP) if not absent.get(name)]
    transform = one_of(coordinate_transformation_mode, transforms, "coordinate_transformation_mode")
    one_of(mode, ("nearest", "linear", "cubic"), "mode")
    named = axes_of(axes, x.ndim)
    factors, wanted = (
        [] if given_list is None or given_list.size == 0 else numbers(given_list)
        for given_list in (scales, shape)
    )
    if bool(factors) == bool(wanted):
        raise ShapeError("It takes exactly one of 'scales' and 'sizes'.")
    if transform != CROP:
        roi = None
    elif roi is None or not same_shape(roi.shape, (2 * len(named),)):
        raise ShapeError(f"To crop, 'roi' must have a start and an end for each of {len(named)} axes.")
    if wanted:
        stretches = _by_sizes(named, x.shape, _one_for_each(wanted, named, "sizes"), keep_aspect_ratio_policy)
    else:
        _one_for_each(factors, named, "scales")
        ends = [] if roi is None else numbers(roi)
        shares = [ends[row + len(named)] - ends[row] if ends else None for row in range(len(named))]
        stretches = [
            _by_scale(axis, x.shape[axis], factors[row], shares[row]) for row, axis in enumerate(named)
        ]
    options: dict[str, Any] = {} if roi is None else {"roi": roi, "fill_value": extrapolation_value}
    if mode == "nearest":
        one_of(nearest_mode, tuple(ROUNDINGS), "nearest_mode")
    else:
        options |= {"antialias": True} if antialias else {}
        options |= {"exclude_outside": True} if exclude_outside else {}
        options |= {"cubic_coefficient": cubic_coeff_a} if mode == "cubic" and cubic_coeff_a != -0.75 else {}
    return _resized(x, stretches, mode, transform, [nearest_mode] * len(named), **options)


def _check_image(x: Value) -> None:
    if any(length == 0 for length in x.shape[2:]):
        raise ShapeError(f"An image of shape {x.shape} has nothing to sample.")


@register("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str | None = None,
    padding_mode: str = "zeros",
    opset: int,
) -> Value:
    modes = ("linear", "nearest", "cubic") if opset >= 20 else ("bilinear", "nearest", "bicubic")
    mode = one_of(modes[0] if mode is None else mode, modes, "mode").removeprefix("bi")
    one_of(padding_mode, ("zeros", "border", "reflection"), "padding_mode")
    if (
        x.ndim < 3
        or grid.ndim != x.ndim
        or not same_size(x.shape[0], grid.shape[0])
        or grid.shape[-1] != x.ndim - 2
    ):
        raise ShapeError(
            f"It takes (N, C, r sizes) and a grid (N, r sizes, r), not {x.shape} and {grid.shape}."
        )
    _check_image(x)
    return sampling.sample_grid(x, grid, mode, padding_mode, bool(align_corners))


@register("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    shape = sizes(numbers(size), "size")
    rank = len(shape) - 2
    if (
        rank not in (2, 3)
        or theta.ndim != 3
        or theta.shape[0] != shape[0]
        or not same_shape(theta.shape[1:], (rank, rank + 1))
    ):
        raise ShapeError(f"It takes (N, 2, 3) for 4 sizes or (N, 3, 4) for 5, not {theta.shape} for {shape}.")
    return sampling.transformed_grid(theta, shape[2:], bool(align_corners))


def _check_regions(x: Value, rois: Value, columns: int, bins: Sequence[int]) -> None:
    if x.ndim != 4 or rois.ndim != 2 or rois.shape[1] != columns:
        raise ShapeError(f"It takes (N, C, H, W) and regions (n, {columns}), not {x.shape} and {rois.shape}.")
    if len(bins) != 2 or min(bins) < 1:
        raise ShapeError(f"Each region becomes a height and a width of at least 1, not {bins}.")
    _check_image(x)


@register("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    batches: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Value:
    _check_regions(x, rois, 4, bins := (output_height, output_width))
    if not same_shape(batches.shape, rois.shape[:1]):
        raise ShapeError(f"The batch indices must have the shape {rois.shape[:1]}, not {batches.shape}.")
    if sampling_ratio < 0:
        raise InvalidValueError(f"'sampling_ratio' cannot be negative, and is {sampling_ratio}.")
    shift = one_of(
        coordinate_transformation_mode, ("half_pixel", "output_half_pixel"), "coordinate_transformation_mode"
    )
    half_pixel, is_max = opset >= 16 and shift == "half_pixel", one_of(mode, ("avg", "max"), "mode") == "max"
    return sampling.align_regions(
        x, rois, batches, bins, sampling_ratio, spatial_scale, half_pixel=half_pixel, is_max=is_max
    )


@register("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Value:
    _check_regions(x, rois, 5, pooled_shape)
    return sampling.pool_regions(x, rois, pooled_shape, spatial_scale)
