"""Pools. Those that PyTorch's arguments can express become the public operators."""

import math
from collections.abc import Sequence
from typing import Any

import topi
from genericfunc import InvalidValueError
from schedules import te
from topi.core.shapes import same_shape
from topi.errors import ShapeError
from topi.onnx.operands import check_shape
from topi.onnx.partial_eval import numbers
from topi.onnx.sliding import Ends, counts, even, geometry, space_of
from topi.onnx.table import register
from topi.ops import pooling
from topi.ops.attributes import fixed_count
from topi.ops.declaring import internal
from topi.ops.parameters import sizes
from topi.ops.precision import widened
from topi.ops.rows import Rows
from topi.ops.windows import Window, windows_of

_GREATEST = {1: topi.max_pool1d, 2: topi.max_pool2d, 3: topi.max_pool3d}
_MEAN = {1: topi.avg_pool1d, 2: topi.avg_pool2d, 3: topi.avg_pool3d}

Layout = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], Ends, bool]
"""The kernel, the strides, the dilations, the padding, and whether a last window may hang over the end."""


def _layout(
    x: Any,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Layout:
    kernel = counts(kernel_shape or [0], len(space_of(x)), "kernel_shape", 1)
    steps, gaps, ends = geometry(
        x, kernel, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations
    )
    # With auto_pad, the standard's formulas for the two modes give the same sizes.
    if overhangs := bool(ceil_mode) and auto_pad in ("NOTSET", ""):
        # No window starts in the padding at the end.
        ends = tuple(
            (a, min(b, gap * (taps - 1))) for (a, b), gap, taps in zip(ends, gaps, kernel, strict=True)
        )
    return kernel, steps, gaps, ends, overhangs


def _fitted(x: Any, layout: Layout) -> Layout:
    """ONNX Runtime keeps a first window that is too long by less than a stride. This pads the input to hold it."""
    kernel, steps, gaps, ends, overhangs = layout
    longer = []
    for size, taps, step, gap, (before, after) in zip(x.shape[2:], kernel, steps, gaps, ends, strict=True):
        lacking = gap * (taps - 1) + 1 - before - after - size if type(size) is int and size else 0
        longer.append((before, after + lacking if 0 < lacking < step and not overhangs else after))
    return kernel, steps, gaps, tuple(longer), overhangs


def _public_padding(layout: Layout) -> tuple[int, ...] | None:
    kernel, padding = layout[0], even(layout[3])
    fits = (
        padding
        and len(kernel) <= 3
        and all(2 * end <= taps for end, taps in zip(padding, kernel, strict=True))
    )
    return padding if fits else None


def _windows(layout: Layout) -> list[Window]:
    kernel, steps, gaps = (list(map(int, each)) for each in layout[:3])
    ends = [[end if isinstance(end, te.Expr) else int(end) for end in pair] for pair in layout[3]]
    return windows_of(kernel, steps, gaps, [(before, after) for before, after in ends])


@internal
def _max_pool(x: te.Tensor, layout: Layout, with_indices: bool) -> Any:
    return pooling.max_pool(x, _windows(layout), ceil_mode=layout[4], return_indices=with_indices)


@internal
def _whole_indices(within: te.Tensor, space: Sequence[Any], is_column_major: bool) -> te.Tensor:
    """From places within one channel to places in the whole input."""

    def index(n: Any, c: Any, *at: Any) -> Any:
        place: Any = (row_major := within(n, c, *at))
        if is_column_major:
            place = sum(
                row_major // math.prod(space[axis + 1 :]) % size * math.prod(space[:axis])
                for axis, size in enumerate(space)
            )
        return ((n * within.shape[1] + c) * math.prod(space) + place).astype("int64")

    result: te.Tensor = te.compute(within.shape, index, "indices")
    return result


@register("MaxPool")
def max_pool(x: Any, *, storage_order: int = 0, outputs: int | None, **window: Any) -> Any:
    kernel, steps, gaps, _, overhangs = layout = _fitted(x, _layout(x, **window))
    if storage_order not in (0, 1):
        raise InvalidValueError(f"'storage_order' is 0 or 1, not {storage_order}.")
    with_indices = outputs == 2
    if padding := _public_padding(layout):
        found = _GREATEST[len(kernel)](x, kernel, steps, padding, gaps, overhangs, with_indices)
    else:
        found = _max_pool(x, layout, with_indices)
    return (found[0], _whole_indices(found[1], x.shape[2:], bool(storage_order))) if with_indices else found


@internal
def _average_pool(
    x: te.Tensor, layout: Layout, counts_padding: bool, divisor: int | None = None
) -> te.Tensor:
    # The text does not say whether the part of a window that hangs over the end is padding. ONNX Runtime never counts
    # it, but ONNX's own case for dilation with no pads does.
    is_bare = not any(isinstance(end, te.Expr) or end for pair in layout[3] for end in pair)
    whole = math.prod(layout[0]) if counts_padding and max(layout[2]) > 1 and is_bare else divisor
    return pooling.avg_pool(
        x, _windows(layout), ceil_mode=layout[4], count_include_pad=counts_padding, divisor=whole
    )


@register("AveragePool", since=7)
def average_pool(x: Any, *, count_include_pad: int = 0, **window: Any) -> Any:
    kernel, steps, gaps, _, overhangs = layout = _fitted(x, _layout(x, **window))
    if max(gaps) == 1 and (padding := _public_padding(layout)):
        return _MEAN[len(kernel)](x, kernel, steps, padding, overhangs, bool(count_include_pad))
    return _average_pool(x, layout, bool(count_include_pad))


@register("AveragePool", since=19)
def average_pool_19(x: Any, *, count_include_pad: int = 0, **window: Any) -> Any:
    """From here on, ONNX Runtime does not count what a window that is too long has beyond the padding."""
    kernel, _, gaps, ends, _ = layout = _layout(x, **window)
    fitted = _fitted(x, layout)
    beyond = [0 if new is old else new - old for (_, new), (_, old) in zip(fitted[3], ends, strict=True)]
    if not count_include_pad or not any(beyond):
        return average_pool(x, count_include_pad=count_include_pad, **window)
    inside = (taps + -over // gap for taps, over, gap in zip(kernel, beyond, gaps, strict=True))
    return _average_pool(x, fitted, True, math.prod(inside))


@internal
def _lp_pool(x: te.Tensor, layout: Layout | None, p: Any) -> te.Tensor:
    """With no layout, over all of space."""
    p = fixed_count(p, "p", 1)

    def power(*at: Any) -> Any:
        size = te.abs(widened(x(*at)))
        return size if p == 1 else size * size if p == 2 else size**p

    def norm(*at: Any) -> Any:
        total = totals(*at[: totals.ndim])
        return (total if p == 1 else te.sqrt(total) if p == 2 else total ** (1 / p)).astype(x.dtype)

    if layout is None:
        totals = Rows(x.shape, tuple(range(2, x.ndim))).reduced(te.sum, power, "totals")
    else:
        powers = te.compute(x.shape, power, "powers")
        totals = pooling.avg_pool(
            powers, _windows(layout), ceil_mode=layout[4], count_include_pad=True, divisor=1
        )
    result: te.Tensor = te.compute((*totals.shape, *[1] * (x.ndim - totals.ndim)), norm, "lp_pool")
    return result


@register("LpPool", since=2)
def lp_pool(x: Any, *, p: int = 2, **window: Any) -> Any:
    return _lp_pool(x, _fitted(x, _layout(x, **window)), p)


def _spatial_axes(x: Any) -> tuple[int, ...]:
    return tuple(range(2, 2 + len(space_of(x))))


@register("GlobalAveragePool")
def global_average_pool(x: Any) -> Any:
    return topi.mean(x, axis=_spatial_axes(x), keepdims=True)


@register("GlobalMaxPool")
def global_max_pool(x: Any) -> Any:
    return topi.max(x, axis=_spatial_axes(x), keepdims=True)


@register("GlobalLpPool", since=2)
def global_lp_pool(x: Any, *, p: int = 2) -> Any:
    space_of(x)
    return _lp_pool(x, None, p)


@internal
def _unpooled(values: te.Tensor, places: te.Tensor, size: Any) -> te.Tensor:
    zeros = te.compute((size,), lambda _: te.const(0, values.dtype), "zeros")
    return te.scatter(zeros, values.shape, lambda *at: (places(*at), values(*at)))


@register("MaxUnpool", since=9)
def max_unpool(
    x: Any,
    indices: Any,
    output_shape: Any = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Any:
    kernel, steps, _, ends, _ = _layout(x, kernel_shape=kernel_shape, pads=pads, strides=strides)
    check_shape(indices, x.shape, "I")
    axes = zip(x.shape[2:], kernel, steps, ends, strict=True)
    space = [(size - 1) * step + taps - sum(pair) for size, taps, step, pair in axes]
    shape = sizes((*x.shape[:2], *space) if output_shape is None else numbers(output_shape), "output_shape")
    if len(shape) != x.ndim or not same_shape(shape[:2], x.shape[:2]):
        raise ShapeError(f"'output_shape' must have the axes, batch and channels of {x.shape}, not {shape}.")
    return topi.reshape(_unpooled(x, indices, math.prod(shape)), shape)
