"""Padding, cropping, triangles, and moving blocks between axes."""

import math
from collections.abc import Sequence
from typing import Any

from schedules import te
from schedules.te.tensor import Size, plain
from topi.core.shapes import written_alike
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.converters.shapes import Listed, given
from topi.onnx.operands import check_shapes, cropped, ops, scalar
from topi.onnx.partial_eval import numbers
from topi.onnx.registry import register
from topi.onnx.tensors import dtype_of
from topi.onnx.windows import Geometry, geometry
from topi.ops.declaring import axes_of, internal
from topi.ops.parameters import fixed_count, one_of, sizes
from topi.ops.stages import converted, flat_index, made, widened
from topi.ops.views import greater
from topi.ops.windows import taps, windows_of


def padded_or_cropped(
    x: Value, sides: Sequence[tuple[Size, Size]], fill: Value | float | None = None
) -> Value:
    """`x` with constant padding before and after each axis. A negative amount crops, even if it is symbolic."""
    widths = tuple((greater(before, 0), greater(after, 0)) for before, after in sides)
    padded = x
    if not all(written_alike(width, 0) for pair in widths for width in pair):
        padded = ops.pad(x, widths) if fill is None else ops.pad(x, widths, constant_values=fill)
    if all(all(map(written_alike, *pairs)) for pairs in zip(widths, sides, strict=True)):
        return padded
    shape = [length + before + after for length, (before, after) in zip(x.shape, sides, strict=True)]
    if any(length < 0 for length in shape):
        raise ShapeError(f"The pads {list(sides)} remove more than there is of the shape {x.shape}.")
    return cropped(padded, [greater(-before, 0) for before, _ in sides], shape)


@register("Pad")
def pad(
    x: Value,
    pads: Listed,
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    opset: int,
) -> Value:
    one_of(mode, ("constant", "reflect", "edge", "wrap")[: 4 if opset >= 19 else 3], "mode")
    amounts, named = given(pads), axes_of(None if axes is None else given(axes), x.ndim)
    if len(amounts) != 2 * len(named):
        raise ShapeError(f"It takes two pads for each of {len(named)} axes, not {amounts}.")
    sides = [(0, 0)] * x.ndim
    for place, axis in enumerate(named):
        sides[axis] = (amounts[place], amounts[place + len(named)])
    if mode != "constant" and x.ndim:  # What is cropped is not reflected or wrapped.
        x = padded_or_cropped(x, [(min(before, 0), min(after, 0)) for before, after in sides])
        return ops.pad(x, tuple((max(before, 0), max(after, 0)) for before, after in sides), mode)
    if isinstance(value, Value):  # Some exporters write an empty one for "left out".
        value = None if value.size == 0 else _number_or_scalar(value, "constant_value")
    return padded_or_cropped(x, sides, value)


def _number_or_scalar(x: Value, name: str) -> Value | float:
    single = scalar(x, name)
    return single if x.constant is None else x.constant.item()


@register("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    named, wanted = axes_of(axes, x.ndim), sizes(numbers(shape), "shape")
    if len(wanted) != len(named):
        raise ShapeError(f"It takes a size for each of {len(named)} axes, not {wanted}.")
    sides: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    for axis, new in zip(named, wanted, strict=True):
        before = plain(te.truncdiv(te.const(new - x.shape[axis]), 2))
        sides[axis] = before, new - x.shape[axis] - before
    return padded_or_cropped(x, sides)


@register("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    triangle, diagonal = ops.triu if upper else ops.tril, 0 if k is None else _number_or_scalar(k, "k")
    return triangle(x, 0, offset=diagonal) if isinstance(diagonal, Value) else triangle(x, diagonal)


@register("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    check_shapes("rows columns", input=x)
    return ops.eye(*x.shape, k, x.dtype if dtype is None else dtype_of(dtype))


def _is_depth_first(x: Value, blocksize: int, mode: str) -> bool:
    check_shapes("batch channels height width", input=x)
    fixed_count(blocksize, "blocksize", 1)
    return one_of(mode, ("DCR", "CRD"), "mode") == "DCR"


@register("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    is_dcr, side = _is_depth_first(x, blocksize, mode), blocksize
    batch, channels, height, width = x.shape
    if channels % side**2 != 0:
        raise ShapeError(f"{channels} channels do not make blocks of {side} by {side}.")
    depth = channels // side**2
    blocks = ops.reshape(x, (batch, *((side, side, depth) if is_dcr else (depth, side, side)), height, width))
    moved = ops.permute_dims(blocks, (0, 3, 4, 1, 5, 2) if is_dcr else (0, 1, 4, 2, 5, 3))
    return ops.reshape(moved, (batch, depth, height * side, width * side))


@register("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    is_dcr, side = _is_depth_first(x, blocksize, mode), blocksize
    batch, channels, height, width = x.shape
    if height % side != 0 or width % side != 0:
        raise ShapeError(f"An image of {height} by {width} does not make blocks of {side} by {side}.")
    blocks = ops.reshape(x, (batch, channels, height // side, side, width // side, side))
    moved = ops.permute_dims(blocks, (0, 3, 5, 1, 2, 4) if is_dcr else (0, 1, 3, 5, 2, 4))
    return ops.reshape(moved, (batch, channels * side**2, height // side, width // side))


@register("Col2Im")
def col2im(x: Value, image_shape: Value, block_shape: Value, **window: Any) -> Value:
    image, block = numbers(image_shape), numbers(block_shape)
    if x.ndim != 3 or len(block) != len(image) or any(length < 1 for length in block):
        raise ShapeError(f"It takes 3 axes, and a block size of at least 1 for each size in {image}.")
    folded: Value = _fold(x, tuple(image), tuple(block), geometry(image, block, **window))
    return folded


@internal
def _fold(x: te.Tensor, image: Sequence[Size], block: Sequence[Size], layout: Geometry) -> te.Tensor:
    """Each element of the image gathers from the blocks that cover it, which is much faster than a scatter."""
    windows = windows_of(block, *layout)
    blocks = [
        (size + w.before + w.after - w.span) // w.stride + 1 for size, w in zip(image, windows, strict=True)
    ]
    count, offsets = math.prod(block), taps(windows)
    if any(length < 1 for length in blocks) or x.shape[1] % count != 0 or x.shape[2] != math.prod(blocks):
        raise ShapeError(f"The shape {x.shape} is not that of {blocks} blocks of {block}.")

    def at_point(batch: te.Expr, channel: te.Expr, *at: te.Expr) -> te.Expr:
        which, exists = [], []
        for index, offset, window, length in zip(at, offsets, windows, blocks, strict=True):
            corner = index + window.before - offset * window.dilation
            which.append(corner // window.stride)
            exists += [corner % window.stride == 0, which[-1] >= 0, which[-1] < length]
        term = widened(x(batch, channel * count + flat_index(block, offsets), flat_index(blocks, which)))
        total = te.max if x.dtype == "bool" else te.sum
        return total(te.if_then_else(te.all(*exists), term, te.const(0, term.dtype)), offsets)

    return converted(made("col2im", (x.shape[0], x.shape[1] // count, *image), at_point), x.dtype, "image")
