"""Resizing, and sampling on grids and in regions of interest."""

from collections.abc import Sequence
from typing import Any

from genericfunc import InvalidValueError
from schedules import te
from schedules.ir.promotion import as_index
from schedules.te.tensor import plain
from topi.core.shapes import same_shape, same_size, written_alike
from topi.errors import ShapeError
from topi.onnx import resizing, sampling
from topi.onnx.converters.shapes import given
from topi.onnx.errors import MissingKernelError
from topi.onnx.partial_eval import numbers
from topi.onnx.resizing import CROP, Stretch
from topi.onnx.table import register
from topi.ops.declaring import axes_of
from topi.ops.parameters import one_of, sizes

_LONGEST = 2.0**62


def _ratio(scale: Any) -> tuple[Any, Any]:
    """As two small integers where it is that, so that sizes and indices stay exact and simple."""
    if scale <= 0 or scale != scale or scale > _LONGEST:
        raise InvalidValueError(f"A scale must be positive and finite, not {scale}.")
    if type(scale) is float and (ratio := scale.as_integer_ratio())[1] <= 64:
        return ratio
    return scale, 1


def _by_scale(axis: int, old: Any, scale: Any, row: int, share: Any = None) -> Stretch:
    """`share` is the part of the axis that is cropped out."""
    top, bottom = _ratio(scale)
    if isinstance(top, int) and share is None:
        return Stretch(axis, old, old * top // bottom, top, bottom, row)
    # In float32, as the scale is: ten elements at 0.7 are seven.
    length = te.const(old * (1 if share is None else share) * scale).astype("float32")
    return Stretch(axis, old, plain(as_index(te.floor(length).astype("int64"), "A size")), top, bottom, row)


def _by_sizes(axes: Sequence[int], shape: Sequence[Any], wanted: Sequence[Any], policy: str) -> list[Stretch]:
    pairs = [(new, shape[axis]) for axis, new in zip(axes, sizes(wanted, "sizes"), strict=True)]
    if one_of(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy") == "stretch":
        return [Stretch(axes[row], old, new, new, old, row) for row, (new, old) in enumerate(pairs)]
    top, bottom = pairs[0]
    for new, old in pairs[1:]:
        excess = te.const(new * bottom - top * old)
        wins = excess < 0 if policy == "not_larger" else excess > 0
        top, bottom = plain(te.if_then_else(wins, new, top)), plain(te.if_then_else(wins, old, bottom))
    return [
        Stretch(axes[row], old, (2 * top * old + bottom) // (2 * bottom), top, bottom, row)
        for row, (_, old) in enumerate(pairs)
    ]


def _changing(stretches: Sequence[Stretch], roi: Any = None) -> tuple[tuple[Any, ...], ...]:
    def is_whole(s: Stretch) -> bool:
        return roi is None or (
            roi.constant is not None and list(roi.constant[s.row :: len(stretches)]) == [0, 1]
        )

    found = [s for s in stretches if not (written_alike(s.top, s.bottom) and is_whole(s))]
    for s in found:
        if s.new < 0 or (s.old == 0 and s.new != 0):
            raise ShapeError(f"The axis {s.axis}, of size {s.old}, cannot take the size {s.new}.")
    return tuple(map(tuple, found))


def _one_for_each(values: Any, axes: Sequence[int], name: str) -> Any:
    if len(values) != len(axes):
        raise ShapeError(f"{name!r} takes a number for each of {len(axes)} axes, not {values}.")
    return values


def _blended(x: Any, *arguments: Any, antialias: int = 0, exclude_outside: int = 0) -> Any:
    if x.dtype == bool:
        raise MissingKernelError("Booleans can be resized only in the mode 'nearest'.")
    return resizing.resize_blending(
        x, *arguments, antialias=bool(antialias), exclude_outside=bool(exclude_outside)
    )


@register("Upsample", since=7)
@register("Resize", since=10)
def upsample(x: Any, factors: Any = None, *, mode: str = "nearest", scales: Any = None) -> Any:
    """These leave the positions unsaid. They are those of the standard's cases of the time."""
    listed = _one_for_each(given(factors if scales is None else scales), range(x.ndim), "scales")
    stretches = _changing([_by_scale(axis, x.shape[axis], scale, axis) for axis, scale in enumerate(listed)])
    if one_of(mode, ("nearest", "linear"), "mode") == "linear":
        return _blended(x, None, stretches, "asymmetric", None, 0.0) if stretches else x
    roundings = tuple("ceil" if listed[axis] < 1 else "floor" for axis, *_ in stretches)
    return resizing.resize_nearest(x, None, stretches, "asymmetric", roundings, 0.0)


@register("Resize", since=11)
def resize(
    x: Any,
    roi: Any = None,
    scales: Any = None,
    shape: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Any:
    absent = {"tf_half_pixel_for_nn": opset >= 13, "half_pixel_symmetric": opset < 19}
    transforms = [each for each in (*resizing.POSITIONS, CROP) if not absent.get(each)]
    transform = one_of(coordinate_transformation_mode, transforms, "coordinate_transformation_mode")
    one_of(mode, ("nearest", "linear", "cubic"), "mode")
    named = axes_of(axes, x.ndim)
    factors, wanted = ([] if each is None or each.size == 0 else numbers(each) for each in (scales, shape))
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
            _by_scale(axis, x.shape[axis], factors[row], row, shares[row]) for row, axis in enumerate(named)
        ]
    if not (changing := _changing(stretches, roi)):
        return x
    if mode == "nearest":
        roundings = (one_of(nearest_mode, tuple(resizing.ROUNDINGS), "nearest_mode"),) * len(changing)
        return resizing.resize_nearest(x, roi, changing, transform, roundings, extrapolation_value)
    arguments = roi, changing, transform, cubic_coeff_a if mode == "cubic" else None, extrapolation_value
    return _blended(x, *arguments, antialias=antialias, exclude_outside=exclude_outside)


def _check_image(x: Any) -> None:
    if any(each == 0 for each in x.shape[2:]):
        raise ShapeError(f"An image of shape {x.shape} has nothing to sample.")


@register("GridSample")
def grid_sample(
    x: Any,
    grid: Any,
    *,
    align_corners: int = 0,
    mode: str | None = None,
    padding_mode: str = "zeros",
    opset: int,
) -> Any:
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
def affine_grid(theta: Any, size: Any, *, align_corners: int = 0) -> Any:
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


def _check_regions(x: Any, rois: Any, columns: int, bins: Sequence[int]) -> None:
    if x.ndim != 4 or rois.ndim != 2 or rois.shape[1] != columns:
        raise ShapeError(f"It takes (N, C, H, W) and regions (n, {columns}), not {x.shape} and {rois.shape}.")
    if len(bins) != 2 or min(bins) < 1:
        raise ShapeError(f"Each region becomes a height and a width of at least 1, not {bins}.")
    _check_image(x)


@register("RoiAlign")
def roi_align(
    x: Any,
    rois: Any,
    batches: Any,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Any:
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
def max_roi_pool(x: Any, rois: Any, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Any:
    _check_regions(x, rois, 5, pooled_shape)
    return sampling.pool_regions(x, rois, pooled_shape, spatial_scale)
