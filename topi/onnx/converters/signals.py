"""Fourier transforms and mel filters. A complex number is a last axis of size 2.

The windows are left to the standard's function bodies.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from schedules import te
from schedules.te.tensor import Size
from topi.core.shapes import same_shape
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.limits import LONGEST_TRANSFORM
from topi.onnx.operands import as_dtype, check_shapes, cropped, iota, number, ops, scalar
from topi.onnx.registry import register
from topi.onnx.tensors import dtype_of
from topi.ops.declaring import axis_of, internal
from topi.ops.parameters import count, fixed_count
from topi.ops.stages import made

_WORK = "float64"
"""In float32, the rounding of the strongest bins would bury the weak ones."""
_GREATEST_RADIX = 8


def _radices(length: Size) -> list[Size]:
    """Factors of `length`, one for each pass. A symbolic length has none to find, and takes one quadratic pass."""
    if isinstance(length, te.Expr):
        return [length]
    found, rest = list[Size](), operator.index(length)
    if rest > LONGEST_TRANSFORM:  # Finding its factors could take hours.
        raise ShapeError(f"A transform has at most {LONGEST_TRANSFORM:,} samples, not {rest:,}.")
    # The small factors come first, and make the largest radices that they can.
    for radix in itertools.chain(range(_GREATEST_RADIX, 1, -1), range(_GREATEST_RADIX, math.isqrt(rest) + 1)):
        while rest % radix == 0:
            found.append(radix)
            rest //= radix
    return [*found, rest] if rest > 1 or not found else found


def _radix_pass(earlier: te.Tensor, rotations: te.Tensor, radix: Size, rows: Size, bins: Size) -> te.Tensor:
    """From and to (..., rows, bins, parts), where row ``r`` transforms the samples ``r, r + rows, ...``."""
    *batch, _, span, parts = earlier.shape
    j, source = te.reduce_axis((0, radix), "j"), te.reduce_axis((0, parts), "source")

    def at_point(*place: te.Expr) -> te.Expr:
        *at, row, k, part = place
        rotation = rotations(j * k * rows % rotations.shape[0], part, source)
        return te.sum(earlier(*at, row + rows * j, k % span, source) * rotation, axis=[j, source])

    return made("pass", (*batch, rows, bins, 2), at_point)


@internal
def _fourier(x: te.Tensor, length: Size, is_inverse: bool, is_onesided: bool) -> te.Tensor:
    """Transforms along the axis before the last, which is cut or padded with zeros to `length`."""
    *batch, given, parts = x.shape
    is_mirrored = bool(is_inverse and is_onesided)

    def sample(*place: te.Expr) -> te.Expr:
        *at, n, _, part = place
        is_upper = 2 * n > length
        index = te.if_then_else(is_upper, length - n, n) if is_mirrored else n
        value = te.if_then_else(index < given, x(*at, index, part).astype(_WORK), 0)
        return te.if_then_else(te.all(is_upper, part == 1), -value, value) if is_mirrored else value

    def rotation(turn: te.Expr, part: te.Expr, source: te.Expr) -> te.Expr:
        angle = turn.astype(_WORK) * (2 * math.pi if is_inverse else -2 * math.pi) / length
        # A half turn is exact, so that the last bin of a real signal is real, and its phase is no matter of rounding.
        sine = te.if_then_else(2 * turn == length, 0, te.sin(angle))
        return te.if_then_else(part == source, te.cos(angle), sine * (part - source))

    bins, radices = length // 2 + 1 if is_onesided and not is_inverse else length, _radices(length)
    state = made("samples", (*batch, length, 1, parts), sample)
    rotations = made("rotations", (length, 2, 2), rotation)
    for done, radix in enumerate(radices, 1):
        rows = math.prod(radices[done:])
        state = _radix_pass(state, rotations, radix, rows, bins if rows == 1 else math.prod(radices[:done]))
    divisor, shape = length if is_inverse else 1, (*batch, bins, 1 if is_mirrored else 2)
    return made("fourier", shape, lambda *at: (state(*at[:-2], 0, *at[-2:]) / divisor).astype(x.dtype))


def _check_parts(x: Value, legal: Sequence[int]) -> None:
    if x.ndim < 2 or x.shape[-1] not in legal:
        kinds = " or ".join(f"{parts} for {'real' if parts == 1 else 'complex'} numbers" for parts in legal)
        raise ShapeError(f"The signal needs a last axis of size {kinds}, and has the shape {x.shape}.")


@register("DFT")
@register("DFT", since=20)
def dft(
    x: Value, size: Value | None = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> Value:
    """`axis` is an attribute before opset 20, and then an input."""
    if axis is None:
        axis = 1 if opset < 20 else -2
    axis = axis_of(number(axis, "axis") if isinstance(axis, Value) else axis, x.ndim)
    _check_parts(x, (1, 2) if not onesided else (2,) if inverse else (1,))
    if axis == x.ndim - 1:
        raise ShapeError("The last axis holds the parts of a number, and cannot be transformed.")
    natural = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = count(natural if size is None else number(size, "dft_length"), "dft_length", 1)
    spectrum = _fourier(ops.moveaxis(x, axis, -2), length, bool(inverse), bool(onesided))
    return ops.moveaxis(spectrum, -2, axis)


@register("STFT")
def stft(
    x: Value, step: Value, window: Value | None = None, size: Value | None = None, *, onesided: int = 1
) -> Value:
    if x.ndim == 2:  # PyTorch exports a real signal with no axis of parts, and ONNX Runtime takes that.
        x = ops.expand_dims(x, 2)
    _check_parts(x, (1,) if onesided else (1, 2))
    check_shapes("batch samples parts", signal=x)
    natural = x.shape[1] if window is None else window.size
    length = count(natural if size is None else number(size, "frame_length"), "frame_length", 1)
    if window is not None and not same_shape(window.shape, (length,)):
        raise ShapeError(
            f"Frames of {length} samples need a window of as many, not the shape {window.shape}."
        )
    if x.shape[1] < length:
        raise ShapeError(f"A signal of {x.shape[1]} samples is shorter than one frame of {length}.")
    hop = fixed_count(number(step, "frame_step"), "frame_step", 1)
    places = iota((x.shape[1] - length) // hop + 1, 0, 2) * hop + ops.arange(length)
    frames = as_dtype(ops.take(x, places, 1), _WORK)
    frames = frames if window is None else frames * window[:, None]
    return as_dtype(_fourier(frames, length, False, bool(onesided)), x.dtype)


@register("MelWeightMatrix")
def mel_weight_matrix(
    bands: Value, size: Value, rate: Value, low: Value, high: Value, *, output_datatype: int = 1
) -> Value:
    """The standard's text does not place the triangles; its test cases put their corners on whole bins."""
    corners = count(number(bands, "num_mel_bins"), "num_mel_bins", 0) + 2
    length, places = count(number(size, "dft_length"), "dft_length", 0), ops.arange(corners)
    low, high = (
        as_dtype(scalar(low, "lower_edge_hertz"), _WORK),
        as_dtype(scalar(high, "upper_edge_hertz"), _WORK),
    )
    first, last = ops.log1p(low / 700), ops.log1p(high / 700)
    hertz = ops.where(places == 0, low, ops.expm1(first + (last - first) / corners * places) * 700)
    bins, k = ops.floor(hertz * (length + 1) / scalar(rate, "sample_rate")), iota(length // 2 + 1, 0, 2)
    left, top, right = (cropped(bins, [offset], [corners - 2]) for offset in range(3))
    sides = ops.where(k < top, (k - left) / (top - left), (right - k) / (right - top))
    weights = ops.where(k == top, 1, ops.where((k > left) & (k < right), sides, 0))
    return as_dtype(weights, dtype_of(output_datatype))
