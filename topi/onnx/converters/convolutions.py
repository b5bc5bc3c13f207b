"""Convolutions."""

from collections.abc import Sequence
from typing import Any

import topi
from genericfunc import InvalidValueError
from schedules import te
from topi.errors import ShapeError
from topi.onnx.sliding import counts, even, explicit_ends, geometry, halves, space_of
from topi.onnx.table import register
from topi.operators.shapes import same_shape
from topi.ops import convolution
from topi.ops.attributes import fixed_count
from topi.ops.declaring import internal

_FORWARD = {1: topi.conv1d, 2: topi.conv2d, 3: topi.conv3d}
_TRANSPOSED = {1: topi.conv_transpose1d, 2: topi.conv_transpose2d, 3: topi.conv_transpose3d}


def _kernel(x: Any, w: Any, kernel_shape: Sequence[int] | None) -> tuple[Any, ...]:
    if w.ndim != len(space_of(x)) + 2:
        raise ShapeError(f"The weight {w.shape} must have as many axes as the input {x.shape}.")
    if kernel_shape and not same_shape(w.shape[2:], kernel_shape):
        raise ShapeError(f"'kernel_shape' is {list(kernel_shape)}, and the weight's shape is {w.shape}.")
    return tuple(w.shape[2:])


@internal
def _conv(x: Any, w: Any, b: Any, stride: Any, padding: Any, dilation: Any, groups: Any) -> te.Tensor:
    """Over any number of axes."""
    stride, dilation = list(map(int, stride)), list(map(int, dilation))
    return convolution.convolution(
        x, w, b, stride=stride, padding=padding, dilation=dilation, groups=fixed_count(groups, "group", 1)
    )


@register("Conv")
def conv(
    x: Any,
    w: Any,
    b: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Any:
    kernel = _kernel(x, w, kernel_shape)
    steps, gaps, ends = geometry(
        x, kernel, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations
    )
    if len(kernel) not in _FORWARD:
        return _conv(x, w, b, steps, ends, gaps, group)
    return _FORWARD[len(kernel)](x, w, b, steps, even(ends) or ends, gaps, group)


@internal
def _conv_transpose(
    x: Any, w: Any, b: Any, stride: Any, padding: Any, extra: Any, groups: Any, dilation: Any
) -> te.Tensor:
    """Over any number of axes, and cropped by any amount at either end."""
    return convolution.transposed_convolution(
        x,
        w,
        b,
        stride=list(map(int, stride)),
        padding=padding,
        output_padding=list(map(int, extra)),
        dilation=list(map(int, dilation)),
        groups=fixed_count(groups, "group", 1),
    )


@register("ConvTranspose")
def conv_transpose(
    x: Any,
    w: Any,
    b: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Any:
    """Before opset 11 the text puts an odd crop at one end and its formula at the other. This follows the text."""
    rank = len(kernel := _kernel(x, w, kernel_shape))
    steps, gaps = counts(strides, rank, "strides", 1), counts(dilations, rank, "dilations", 1)
    extra = counts(output_padding, rank, "output_padding", 0)
    if any(each >= max(step, gap) for each, step, gap in zip(extra, steps, gaps, strict=True)):
        raise InvalidValueError(
            f"'output_padding' must be less than the strides {steps} or the dilations {gaps}, not {extra}."
        )
    ends = explicit_ends(None if output_shape else pads, rank, auto_pad)
    if output_shape or auto_pad.startswith("SAME"):
        # By how much the uncropped result is longer than the input's size times the stride.
        totals = [
            more + gap * (taps - 1) + 1 - step
            for more, gap, taps, step in zip(extra, gaps, kernel, steps, strict=True)
        ]
        if output_shape:
            wanted = counts(
                output_shape[2:] if len(output_shape) == x.ndim else output_shape, rank, "output_shape", 1
            )
            totals = [
                total + size * step - want
                for total, size, step, want in zip(totals, x.shape[2:], steps, wanted, strict=True)
            ]
        ends = tuple(halves(total, more_after=auto_pad == "SAME_UPPER") for total in totals)
    if rank in _TRANSPOSED and (padding := even(ends)) and min(padding) >= 0:
        return _TRANSPOSED[rank](x, w, b, steps, padding, extra, group, gaps)
    return _conv_transpose(x, w, b, steps, ends, extra, group, gaps)
