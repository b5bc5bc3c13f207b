"""Padding, cropping, triangles, and moving blocks between axes."""

import math
from collections.abc import Sequence
from typing import Any

import topi
from schedules import te
from schedules.te.tensor import Size, plain
from topi.core.shapes import written_alike
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.converters.shapes import given
from topi.onnx.operands import cropped, scalar
from topi.onnx.partial_eval import numbers
from topi.onnx.registry import register
from topi.onnx.tensors import dtype_of
from topi.onnx.windows import counts, explicit_ends
from topi.ops.declaring import axes_of, internal
from topi.ops.parameters import one_of
from topi.ops.precision import converted, widened
from topi.ops.views import flat_index, greater, made
from topi.ops.windows import windows_of


def padded_or_cropped(x: Value, sides: Sequence[tuple[Any, Any]], fill: Value | float | None = None) -> Value:
    """`x` with constant padding before and after each axis. A negative amount crops, even if it is symbolic."""
    widths = tuple((greater(before, 0), greater(after, 0)) for before, after in sides)
    padded = x
    if not all(written_alike(width, 0) for pair in widths for width in pair):
        padded = topi.pad(x, widths) if fill is None else topi.pad(x, widths, constant_values=fill)
    if all(all(map(written_alike, *pairs)) for pairs in zip(widths, sides, strict=True)):
        return padded
    shape = [length + before + after for length, (before, after) in zip(x.shape, sides, strict=True)]
    return cropped(padded, [greater(-before, 0) for before, _ in sides], shape)


@register("Pad", since=2)
def pad(
    x: Value,
    widths: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] | None = None,
    value: float = 0.0,
    opset: int,
) -> Value:
    one_of(mode, ("constant", "reflect", "edge", "wrap")[: 4 if opset >= 19 else 3], "mode")
    amounts, named = given(widths if pads is None else pads) or [], axes_of(given(axes), x.ndim)
    if len(amounts) != 2 * len(named):
        raise ShapeError(f"It takes two pads for each of {len(named)} axes, not {amounts}.")
    sides = [(0, 0)] * x.ndim
    for place, axis in enumerate(named):
        sides[axis] = (amounts[place], amounts[place + len(named)])
    shape = tuple(length + sum(pair) for length, pair in zip(x.shape, sides, strict=True))
    if any(length < 0 for length in shape):
        raise ShapeError(f"The pads {amounts} remove more than there is of the shape {x.shape}.")
    if not x.ndim:
        return x
    if mode == "constant":
        if fill is None or fill.size == 0:  # Some exporters write an empty one for "left out".
            return padded_or_cropped(x, sides, None if pads is None else value)
        single = scalar(fill, "constant_value")
        return padded_or_cropped(x, sides, single if fill.constant is None else fill.constant.item())
    kept = [length + min(a, 0) + min(b, 0) for length, (a, b) in zip(x.shape, sides, strict=True)]
    if any(length < 0 for length in kept):
        raise ShapeError(f"The pads {amounts} remove more than there is of the shape {x.shape}.")
    if any(amount < 0 for amount in amounts):
        x = cropped(x, [max(-before, 0) for before, _ in sides], kept)
    return topi.pad(x, tuple((max(before, 0), max(after, 0)) for before, after in sides), mode)


@register("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    named, wanted = axes_of(axes, x.ndim), numbers(shape)
    if len(wanted) != len(named) or any(length < 0 for length in wanted):
        raise ShapeError(f"It takes a size for each of {len(named)} axes, not {wanted}.")
    sides: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    for axis, new in zip(named, wanted, strict=True):
        growth = new - x.shape[axis]
        before = plain(te.truncdiv(te.const(growth), 2))
        sides[axis] = before, growth - before
    return padded_or_cropped(x, sides)


@register("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    triangle = topi.triu if upper else topi.tril
    if k is None:
        return triangle(x, 0)
    diagonal = scalar(k, "k")
    return triangle(x, 0, offset=diagonal) if k.constant is None else triangle(x, k.constant.item())


@register("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    if x.ndim != 2:
        raise ShapeError(f"It takes a matrix, not the shape {x.shape}.")
    return topi.eye(*x.shape, k, x.dtype if dtype is None else dtype_of(dtype))


def _is_depth_first(x: Value, blocksize: int, mode: str) -> bool:
    if x.ndim != 4 or blocksize < 1:
        raise ShapeError(
            f"It takes 4 axes and a positive block size, not the shape {x.shape} and {blocksize}."
        )
    return one_of(mode, ("DCR", "CRD"), "mode") == "DCR"


@register("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    is_dcr, side = _is_depth_first(x, blocksize, mode), blocksize
    batch, channels, height, width = x.shape
    if channels % side**2 != 0:
        raise ShapeError(f"{channels} channels do not make blocks of {side} by {side}.")
    depth = channels // side**2
    parts, order = (
        ((side, side, depth), (0, 3, 4, 1, 5, 2)) if is_dcr else ((depth, side, side), (0, 1, 4, 2, 5, 3))
    )
    moved = topi.permute_dims(topi.reshape(x, (batch, *parts, height, width)), order)
    return topi.reshape(moved, (batch, depth, height * side, width * side))


@register("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    is_dcr, side = _is_depth_first(x, blocksize, mode), blocksize
    batch, channels, height, width = x.shape
    if height % side != 0 or width % side != 0:
        raise ShapeError(f"An image of {height} by {width} does not make blocks of {side} by {side}.")
    blocks = topi.reshape(x, (batch, channels, height // side, side, width // side, side))
    moved = topi.permute_dims(blocks, (0, 3, 5, 1, 2, 4) if is_dcr else (0, 1, 3, 5, 2, 4))
    return topi.reshape(moved, (batch, channels * side**2, height // side, width // side))


@internal
def _fold(x: te.Tensor, axes: Sequence[tuple[Any, ...]]) -> te.Tensor:
    """For each spatial axis: the image's size, the block's, the count of blocks, the stride, dilation and first pad."""
    image, block, blocks, strides, dilations, pads = zip(*axes, strict=True)
    offsets = [te.reduce_axis((0, length), f"offset{axis}") for axis, length in enumerate(block)]

    def at_point(batch: te.Expr, channel: te.Expr, *at: te.Expr) -> te.Expr:
        corners = [
            i + pad - offset * step for i, pad, offset, step in zip(at, pads, offsets, dilations, strict=True)
        ]
        which = [corner // stride for corner, stride in zip(corners, strides, strict=True)]
        exists = te.all(
            *(
                te.all(c % s == 0, w >= 0, w < n)
                for c, s, w, n in zip(corners, strides, which, blocks, strict=True)
            )
        )
        row = channel * math.prod(block) + flat_index(block, offsets)
        term = widened(x(batch, row, flat_index(blocks, which)))
        total = te.max if x.dtype == "bool" else te.sum
        return total(te.if_then_else(exists, term, te.const(0, term.dtype)), offsets)

    sums = made("col2im", (x.shape[0], x.shape[1] // math.prod(block), *image), at_point)
    return converted(sums, x.dtype, "image")


@register("Col2Im")
def col2im(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    image, block = numbers(image_shape), numbers(block_shape)
    if x.ndim != 3 or len(block) != (rank := len(image)) or any(length < 1 for length in block):
        raise ShapeError(f"It takes 3 axes, and a block size of at least 1 for each size in {image}.")
    steps, gaps = counts(strides, rank, "strides", 1), counts(dilations, rank, "dilations", 1)
    windows = windows_of(block, steps, gaps, explicit_ends(pads, rank))
    blocks = [
        (size + w.before + w.after - w.span) // w.stride + 1 for size, w in zip(image, windows, strict=True)
    ]
    if (
        any(count < 1 for count in blocks)
        or x.shape[1] % math.prod(block) != 0
        or x.shape[2] != math.prod(blocks)
    ):
        raise ShapeError(f"The shape {x.shape} is not that of {blocks} blocks of {block}.")
    return _fold(x, tuple(zip(image, block, blocks, steps, gaps, [w.before for w in windows], strict=True)))
