"""Resizing, by `interpolate`."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from genericfunc import InvalidValueError
from schedules import te
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import as_index
from schedules.te.tensor import Size, plain
from topi.core.shapes import holds, same_shape, written_alike
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.converters.shapes import Listed, given
from topi.onnx.errors import MissingKernelError
from topi.onnx.operands import ops
from topi.onnx.partial_eval import constant, numbers
from topi.onnx.registry import register
from topi.ops.declaring import axes_of
from topi.ops.parameters import one_of, sizes
from topi.ops.resizing import CROP, POSITIONS, ROUNDINGS, Stretch

_LONGEST = 2.0**62


def _by_scale(axis: int, old: Size, scale: Any, share: Any = None) -> Stretch:
    """`share` is the part of the axis that is cropped out."""
    if scale <= 0 or scale != scale or scale > _LONGEST:
        raise InvalidValueError(f"A scale must be positive and finite, not {scale}.")
    # As two small integers where it is that, so that sizes and indices stay exact and simple.
    is_simple = type(scale) is float and (64 * scale).is_integer()
    top, bottom = scale.as_integer_ratio() if is_simple else (scale, 1)
    if isinstance(top, int) and share is None:
        return Stretch(axis, old, old * top // bottom, top, bottom)
    # In float32, as the scale is: ten elements at 0.7 are seven.
    length = te.const(old * (1 if share is None else share) * scale).astype("float32")
    new = plain(as_index(te.floor(length).astype("int64"), "A size"))
    return Stretch(axis, old, new if share is not None else _as_multiple(new, old, scale), top, bottom)


def _as_multiple(new: Size, old: Size, scale: Any) -> Size:
    """``600 * n`` elements at the float nearest 1 / 300 are ``2 * n``, and a guard checks that they round so."""
    if not isinstance(old, te.Expr) or type(scale) is not float:
        return new
    ratio = Fraction(scale).limit_denominator(Polynomial.of(old).content())
    whole, left = (Polynomial.of(old) * ratio.numerator).divided(Polynomial.of(ratio.denominator))
    is_meant = (
        not left.terms and np.float32(float(ratio)) == scale >= ratio
    )  # A lower scale may lose an element.
    return plain(whole.expr()) if is_meant and holds(new == whole.expr()) else new


def _by_sizes(
    axes: Sequence[int], shape: Sequence[Size], wanted: Sequence[Size], policy: str
) -> list[Stretch]:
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


def _one_for_each(values: list[Any], axes: Sequence[int], name: str) -> list[Any]:
    if len(values) != len(axes):
        raise ShapeError(f"{name!r} takes a number for each of {len(axes)} axes, not {values}.")
    return values


def _resized(
    x: Value, stretches: list[Stretch], mode: str, coordinates: str, roundings: Sequence[str], **options: Any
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
    if roi is not None and len(rows) < count:
        options["roi"] = ops.take(roi, constant([*rows, *(row + count for row in rows)]))
    if mode == "nearest":
        options["rounding"] = roundings
    axes, _, new, tops, bottoms = zip(*changing, strict=True)
    scales = tuple(zip(tops, bottoms, strict=True))
    return ops.interpolate(x, new, scales, mode, coordinates=coordinates, axes=axes, **options)


@register("Upsample")
@register("Resize", since=10)
def upsample(x: Value, scales: Listed, *, mode: str = "nearest") -> Value:
    """These leave the positions unsaid. They are those of the standard's cases of the time."""
    listed = _one_for_each(given(scales), range(x.ndim), "scales")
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
    factors = [] if scales is None or scales.size == 0 else numbers(scales)
    wanted = [] if shape is None or shape.size == 0 else numbers(shape)
    if bool(factors) == bool(wanted):
        raise ShapeError("It takes exactly one of 'scales' and 'sizes'.")
    if transform != CROP:
        roi = None
    elif roi is None or not same_shape(roi.shape, (2 * len(named),)):
        raise ShapeError(f"To crop, 'roi' must have a start and an end for each of {len(named)} axes.")
    if wanted:
        stretches = _by_sizes(named, x.shape, _one_for_each(wanted, named, "sizes"), keep_aspect_ratio_policy)
    else:
        ends = [] if roi is None else numbers(roi)
        shares = [ends[row + len(named)] - ends[row] if ends else None for row in range(len(named))]
        olds = [x.shape[axis] for axis in named]
        stretches = list(map(_by_scale, named, olds, _one_for_each(factors, named, "scales"), shares))
    options: dict[str, Any] = {} if roi is None else {"roi": roi, "fill_value": extrapolation_value}
    if mode == "nearest":
        one_of(nearest_mode, tuple(ROUNDINGS), "nearest_mode")
    else:
        options |= {"antialias": True} if antialias else {}
        options |= {"exclude_outside": True} if exclude_outside else {}
        options |= {"cubic_coefficient": cubic_coeff_a} if mode == "cubic" and cubic_coeff_a != -0.75 else {}
    return _resized(x, stretches, mode, transform, [nearest_mode] * len(named), **options)
