"""Convolutions."""

import math
from collections.abc import Sequence
from typing import Any

from topi.core.shapes import same_shape
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.converters.layout import padded_or_cropped
from topi.onnx.converters.sampling import deformed_samples
from topi.onnx.operands import as_dtype, check_shape, check_shapes, ops, wide
from topi.onnx.registry import Outputs, register
from topi.onnx.windows import Geometry, counts, even, geometry, halves, operator_over, space_of
from topi.ops.convolution import convolution_over
from topi.ops.parameters import count, fixed_count, one_of
from topi.ops.transposed import transposed_over
from topi.ops.windows import positions, windows_of


def conv_geometry(x: Value, w: Value, *, kernel_shape: Sequence[int] = (), **window: Any) -> Geometry:
    if w.ndim != len(space_of(x)) + 2:
        raise ShapeError(f"The weight {w.shape} must have as many axes as the input {x.shape}.")
    if kernel_shape and not same_shape(w.shape[2:], kernel_shape):
        raise ShapeError(f"'kernel_shape' is {list(kernel_shape)}, and the weight's shape is {w.shape}.")
    return geometry(x.shape[2:], w.shape[2:], **window)


@register("Conv")
def conv(x: Value, w: Value, b: Value | None = None, *, group: int = 1, **window: Any) -> Value:
    steps, gaps, ends = conv_geometry(x, w, **window)
    operator = operator_over(len(steps), "conv", convolution_over)
    return operator(x, w, b, steps, even(ends) or ends, gaps, group)


@register("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    **window: Any,
) -> Value:
    """Before opset 11 the text puts an odd crop at one end and its formula at the other. This follows the text."""
    steps, gaps, ends = conv_geometry(x, w, pads=() if output_shape else pads, **window)
    rank, auto_pad = len(steps), window.get("auto_pad", "")
    extra = counts(output_padding, rank, "output_padding", 0)
    if output_shape or auto_pad.startswith("SAME"):
        # By how much the uncropped result is longer than the input's size times the stride.
        windows = windows_of(w.shape[2:], steps, gaps, ends)
        crops = [axis.span + more - axis.stride for axis, more in zip(windows, extra, strict=True)]
        if output_shape:
            space = output_shape[2:] if len(output_shape) == x.ndim else output_shape
            axes = zip(crops, x.shape[2:], steps, counts(space, rank, "output_shape", 1), strict=True)
            crops = [crop + size * step - wanted for crop, size, step, wanted in axes]
        ends = tuple(halves(crop, more_after=auto_pad == "SAME_UPPER") for crop in crops)
    operator, (near, far) = operator_over(rank, "conv_transpose", transposed_over), zip(*ends, strict=True)
    if all(isinstance(end, int) and end >= 0 for end in near + far):
        uneven = {"end_padding": far} if far != near else {}
        return operator(x, w, b, steps, near, extra, group, gaps, **uneven)
    sides = [(0, 0), (0, 0), *((-before, -after) for before, after in ends)]
    # Where the result is lengthened, it holds the bias.
    y = padded_or_cropped(operator(wide(x), w, None, steps, (0,) * rank, extra, group, gaps), sides)
    check_shape(b, y.shape[1:2], "B")
    return as_dtype(y if b is None else y + ops.expand_dims(b, tuple(range(1, rank + 1))), x.dtype)


@register("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **window: Any,
) -> Value:
    """Each tap's samples become channels, and a convolution of size 1 mixes them."""
    (steps, gaps, ends), kernel = conv_geometry(x, w, **window), w.shape[2:]
    (batch, channels), taps, rank = x.shape[:2], math.prod(kernel), len(kernel)
    if offset_group < 1 or channels % offset_group != 0:
        raise ShapeError(f"The {channels} channels do not divide into offset_group={offset_group} groups.")
    space = positions(x.placeholder("X"), windows_of(kernel, steps, gaps, ends))
    check_shape(offset, (batch, offset_group * taps * rank, *space), "offset")
    check_shape(mask, (batch, offset_group * taps, *space), "mask")
    offset = ops.reshape(offset, (batch, offset_group, taps, rank, *offset.shape[2:]))
    mask = None if mask is None else ops.reshape(mask, (batch, offset_group, taps, *mask.shape[2:]))
    samples = deformed_samples(x, offset, mask, kernel, (steps, gaps, ends))
    columns = ops.reshape(samples, (batch, channels * taps, math.prod(samples.shape[3:])))
    y = ops.conv1d(columns, ops.reshape(w, (w.shape[0], w.shape[1] * taps, 1)), b, groups=group)
    return as_dtype(ops.reshape(y, (batch, w.shape[0], *samples.shape[3:])), x.dtype)


@register("CausalConvWithState")
def causal_conv_with_state(
    x: Value,
    w: Value,
    b: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> Outputs:
    check_shapes("_ channels _, channels 1 _, channels", input=x, weight=w, bias=b)
    is_gated = one_of(activation, ("none", "silu", "swish"), "activation") != "none"
    batch, channels, length = x.shape
    reach = (count(w.shape[2], "taps", 1) - 1) * fixed_count(dilation, "dilation", 1)
    check_shape(past, (batch, channels, reach), "past_state")
    whole = ops.concat([ops.zeros((batch, channels, reach), x.dtype) if past is None else past, x], 2)
    if length == 0:
        return x, whole
    y = ops.conv1d(wide(whole), w, b, dilation=dilation, groups=w.shape[0])
    return as_dtype(ops.silu(y) if is_gated else y, x.dtype), whole[:, :, length : length + reach]
