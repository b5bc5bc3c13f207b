"""Fourier transforms and mel filters. A complex number is a last axis of size 2.

The windows are left to the standard's function bodies.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import topi
from schedules import te
from topi.core.shapes import same_shape
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.limits import LONGEST_TRANSFORM
from topi.onnx.operands import number, scalar
from topi.onnx.registry import register
from topi.onnx.tensors import dtype_of
from topi.ops.declaring import axis_of, internal
from topi.ops.parameters import count, fixed_count
from topi.ops.views import made

_WORK = "float64"
"""In float32, the rounding of the strongest bins would bury the weak ones."""
_GREATEST_RADIX = 8


def _radices(length: Any) -> list[Any]:
    """Factors of `length`, one for each pass. A symbolic length has none to find, and takes one quadratic pass."""
    if isinstance(length, te.Expr):
        return [length]
    found, rest = [], operator.index(length)
    if rest > LONGEST_TRANSFORM:  # Finding its factors could take hours.
        raise ShapeError(f"A transform has at most {LONGEST_TRANSFORM:,} samples, not {rest:,}.")
    for radix in range(_GREATEST_RADIX, 1, -1):
        while rest % radix == 0:
            found.append(radix)
            rest //= radix
    while radix * radix <= rest:
        if rest % radix:
            radix += 1
        else:
            found.append(radix)
            rest //= radix
    return [*found, rest] if rest > 1 or not found else found


def _transformed(
    signal: Callable[..., Any], batch: Sequence[Any], parts: Any, length: Any, bins: Any, sign: int
) -> Callable[..., Any]:
    """The first `bins` of the transform of ``signal(*batch, sample, part)``, indexed in the same way.

    After each pass, row ``r`` of ``rows`` holds the transform of the samples ``r, r + rows, r + 2 * rows, ...``.
    """

    def rotation(turn: Any, part: Any, source: Any) -> Any:
        angle = turn.astype(_WORK) * (sign * 2 * math.pi) / length
        return te.if_then_else(part == source, te.cos(angle), te.sin(angle) * (part - source))

    rotations = made("rotations", (length, 2, 2), rotation)

    def joined(earlier: Callable[..., Any], radices: Sequence[Any], rows: Any) -> te.Tensor:
        span, radix, is_first = math.prod(radices[:-1]), radices[-1], len(radices) == 1
        j, source = te.reduce_axis((0, radix), "j"), te.reduce_axis((0, parts if is_first else 2), "source")

        def at_point(*place: Any) -> Any:
            *at, row, k, part = place
            value = earlier(*at, row + rows * j, *([] if is_first else [k % span]), source)
            return te.sum(value * rotations(j * k * rows % length, part, source), axis=[j, source])

        return made(f"pass{len(radices)}", (*batch, rows, bins if rows == 1 else span * radix, 2), at_point)

    radices, state = _radices(length), signal
    for done in range(1, len(radices) + 1):
        state = joined(state, radices[:done], math.prod(radices[done:]))
    return lambda *at: state(*at[:-2], 0, *at[-2:])


@internal
def _fourier(x: te.Tensor, length: Any, is_inverse: bool, is_onesided: bool) -> te.Tensor:
    """Transforms along the axis before the last, which is cut or padded with zeros to `length`."""
    *batch, given, parts = x.shape
    is_mirrored = bool(is_inverse and is_onesided)

    def sample(*place: te.Expr) -> te.Expr:
        *at, n, part = place
        is_upper = 2 * n > length
        index = te.if_then_else(is_upper, length - n, n) if is_mirrored else n
        value = te.if_then_else(index < given, x(*at, index, part).astype(_WORK), 0)
        return te.if_then_else(te.all(is_upper, part == 1), -value, value) if is_mirrored else value

    bins = length // 2 + 1 if is_onesided and not is_inverse else length
    samples = made("samples", (*batch, length, parts), sample)
    spectrum = _transformed(samples, batch, parts, length, bins, 1 if is_inverse else -1)
    divisor, shape = length if is_inverse else 1, (*batch, bins, 1 if is_mirrored else 2)
    return made("fourier", shape, lambda *at: (spectrum(*at) / divisor).astype(x.dtype))


def _check_parts(x: Value, legal: Sequence[int]) -> None:
    if x.ndim < 2 or x.shape[-1] not in legal:
        kinds = " or ".join(f"{parts} for {'real' if parts == 1 else 'complex'} numbers" for parts in legal)
        raise ShapeError(f"The signal needs a last axis of size {kinds}, and has the shape {x.shape}.")


@register("DFT", since=17)
def dft_by_attribute(
    x: Value, size: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    _check_parts(x, (1, 2) if not onesided else (2,) if inverse else (1,))
    if (axis := axis_of(axis, x.ndim)) == x.ndim - 1:
        raise ShapeError("The last axis holds the parts of a number, and cannot be transformed.")
    natural = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = count(natural if size is None else number(size, "dft_length"), "dft_length", 1)
    return topi.moveaxis(
        _fourier(topi.moveaxis(x, axis, -2), length, bool(inverse), bool(onesided)), -2, axis
    )


@register("DFT", since=20)
def dft(
    x: Value, size: Value | None = None, place: Value | None = None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    axis = -2 if place is None else number(place, "axis")
    return dft_by_attribute(x, size, axis=axis, inverse=inverse, onesided=onesided)


@internal
def _short_time_fourier(
    x: te.Tensor, window: te.Tensor | None, step: int, length: Any, bins: Any
) -> te.Tensor:
    def sample(b: te.Expr, frame: te.Expr, n: te.Expr, part: te.Expr) -> te.Expr:
        value = x(b, frame * step + n, part).astype(_WORK)
        return value if window is None else value * window(n)

    batch = (x.shape[0], (x.shape[1] - length) // step + 1)
    spectrum = _transformed(sample, batch, x.shape[2], length, bins, -1)
    return made("short_time_fourier", (*batch, bins, 2), lambda *at: spectrum(*at).astype(x.dtype))


@register("STFT")
def stft(
    x: Value, step: Value, window: Value | None = None, size: Value | None = None, *, onesided: int = 1
) -> Value:
    _check_parts(x, (1,) if onesided else (1, 2))
    if x.ndim != 3:
        raise ShapeError(f"The signal has the shape (batch, samples, 1 or 2), not {x.shape}.")
    natural = x.shape[1] if window is None else window.size
    length = count(natural if size is None else number(size, "frame_length"), "frame_length", 1)
    if window is not None and not same_shape(window.shape, (length,)):
        raise ShapeError(
            f"Frames of {length} samples need a window of as many, not the shape {window.shape}."
        )
    if x.shape[1] < length:
        raise ShapeError(f"A signal of {x.shape[1]} samples is shorter than one frame of {length}.")
    hop = fixed_count(number(step, "frame_step"), "frame_step", 1)
    return _short_time_fourier(x, window, hop, length, length // 2 + 1 if onesided else length)


@internal
def _mel_weights(
    rate: te.Tensor, low: te.Tensor, high: te.Tensor, bands: Any, length: Any, dtype: str
) -> te.Tensor:
    """The standard's text does not place the triangles; its test cases put their corners on whole bins."""

    def corner(place: te.Expr) -> te.Expr:
        first, last = (te.log1p(edge().astype(_WORK) / 700) for edge in (low, high))
        hertz = te.expm1(first + (last - first) / (bands + 2) * place) * 700
        return te.floor(te.if_then_else(place == 0, low().astype(_WORK), hertz) * (length + 1) / rate())

    corners = made("corners", (bands + 2,), corner)

    def weight(k: te.Expr, band: te.Expr) -> te.Expr:
        left, top, right = (corners(band + offset) for offset in range(3))
        side = te.if_then_else(k < top, (k - left) / (top - left), (right - k) / (right - top))
        inside = te.if_then_else(te.all(k > left, k < right), side, 0)
        return te.if_then_else(k == top, 1, inside).astype(dtype)

    return made("mel_weights", (length // 2 + 1, bands), weight)


@register("MelWeightMatrix")
def mel_weight_matrix(
    bands: Value, size: Value, rate: Value, low: Value, high: Value, *, output_datatype: int = 1
) -> Value:
    return _mel_weights(
        scalar(rate, "sample_rate"),
        scalar(low, "lower_edge_hertz"),
        scalar(high, "upper_edge_hertz"),
        count(number(bands, "num_mel_bins"), "num_mel_bins", 0),
        count(number(size, "dft_length"), "dft_length", 0),
        dtype_of(output_datatype).name,
    )
