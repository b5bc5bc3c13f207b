"""Convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import topi
from genericfunc import InvalidValueError
from topi.core.shapes import same_shape
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.converters.layout import padded_or_cropped
from topi.onnx.operands import as_dtype, check_shape, is_overridden, wide
from topi.onnx.registry import Outputs, register
from topi.onnx.sampling import deformed_samples
from topi.onnx.windows import Geometry, counts, even, explicit_ends, geometry, halves, space_of
from topi.ops import convolution
from topi.ops.declaring import internal
from topi.ops.parameters import fixed_count, one_of
from topi.ops.windows import positions, windows_of

_FORWARD = {1: topi.conv1d, 2: topi.conv2d, 3: topi.conv3d}
_TRANSPOSED = {1: topi.conv_transpose1d, 2: topi.conv_transpose2d, 3: topi.conv_transpose3d}
_TRANSPOSED_ND = internal(convolution.transposed_over(None))
_FORWARD_ND = internal(convolution.convolution_over(None))


def kernel_of(x: Value, w: Value, kernel_shape: Sequence[int] | None) -> tuple[Any, ...]:
    if w.ndim != len(space_of(x)) + 2:
        raise ShapeError(f"The weight {w.shape} must have as many axes as the input {x.shape}.")
    if kernel_shape and not same_shape(w.shape[2:], kernel_shape):
        raise ShapeError(f"'kernel_shape' is {list(kernel_shape)}, and the weight's shape is {w.shape}.")
    return tuple(w.shape[2:])


def conv_geometry(
    x: Value, w: Value, *, kernel_shape: Sequence[int] | None = None, **window: Any
) -> Geometry:
    return geometry(x, kernel_of(x, w, kernel_shape), **window)


@register("Conv")
def conv(x: Value, w: Value, b: Value | None = None, *, group: int = 1, **window: Any) -> Value:
    steps, gaps, ends = conv_geometry(x, w, **window)
    return _FORWARD.get(len(steps), _FORWARD_ND)(x, w, b, steps, even(ends) or ends, gaps, group)


@register("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    """Before opset 11 the text puts an odd crop at one end and its formula at the other. This follows the text."""
    rank = len(kernel := kernel_of(x, w, kernel_shape))
    steps, gaps = counts(strides, rank, "strides", 1), counts(dilations, rank, "dilations", 1)
    extra = counts(output_padding, rank, "output_padding", 0)
    if any(more >= max(step, gap) for more, step, gap in zip(extra, steps, gaps, strict=True)):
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
    operator, padding = _TRANSPOSED.get(rank, _TRANSPOSED_ND), even(ends)
    if padding and min(padding) >= 0:
        return operator(x, w, b, steps, padding, extra, group, gaps)
    sides = [(0, 0), (0, 0), *((-before, -after) for before, after in ends)]
    only_crops = all(isinstance(end, int) and end >= 0 for pair in ends for end in pair)
    if only_crops and not (
        rank in _TRANSPOSED and is_overridden(_TRANSPOSED[rank])
    ):  # It may predate end_padding.
        near, far = zip(*ends, strict=True)
        return operator(x, w, b, steps, near, extra, group, gaps, end_padding=far)
    if b is None or only_crops:
        return padded_or_cropped(operator(x, w, b, steps, (0,) * rank, extra, group, gaps), sides)
    # Where the result is lengthened, it holds the bias.
    y = padded_or_cropped(operator(wide(x), w, None, steps, (0,) * rank, extra, group, gaps), sides)
    check_shape(b, y.shape[1:2], "B")
    return as_dtype(y + topi.expand_dims(b, tuple(range(1, rank + 1))), x.dtype)


@register("DeformConv", since=19)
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
    offset = topi.reshape(offset, (batch, offset_group, taps, rank, *offset.shape[2:]))
    mask = None if mask is None else topi.reshape(mask, (batch, offset_group, taps, *mask.shape[2:]))
    samples = deformed_samples(x, offset, mask, kernel, steps, gaps, tuple(before for before, _ in ends))
    columns = topi.reshape(samples, (batch, channels * taps, math.prod(samples.shape[3:])))
    y = topi.conv1d(columns, topi.reshape(w, (w.shape[0], w.shape[1] * taps, 1)), b, groups=group)
    return as_dtype(topi.reshape(y, (batch, w.shape[0], *samples.shape[3:])), x.dtype)


@register("CausalConvWithState", since=27)
def causal_conv_with_state(
    x: Value,
    w: Value,
    b: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> Outputs:
    if x.ndim != 3 or w.ndim != 3 or w.shape[2] < 1:
        raise ShapeError(
            f"It takes (batch, channels, length) and (channels, 1, taps), not {x.shape} and {w.shape}."
        )
    is_gated = one_of(activation, ("none", "silu", "swish"), "activation") != "none"
    (batch, channels, length), reach = x.shape, (w.shape[2] - 1) * fixed_count(dilation, "dilation", 1)
    check_shape(w, (channels, 1, w.shape[2]), "weight")
    check_shape(b, (channels,), "bias")
    check_shape(past, (batch, channels, reach), "past_state")
    whole = topi.concat([topi.zeros((batch, channels, reach), x.dtype) if past is None else past, x], 2)
    if length == 0:
        return x, whole
    y = topi.conv1d(wide(whole), w, b, dilation=dilation, groups=w.shape[0])
    return as_dtype(topi.silu(y) if is_gated else y, x.dtype), whole[:, :, length : length + reach]
