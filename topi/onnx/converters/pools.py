"""Pools. Padding that PyTorch's arguments cannot express is put on by `pad`, before the pool."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from genericfunc import InvalidValueError
from schedules.te.tensor import Size
from topi.core.shapes import same_shape, written_alike
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.operands import as_dtype, check_shape, flat, iota, ops, unraveled, wide, without_wrapping
from topi.onnx.partial_eval import numbers
from topi.onnx.registry import Outputs, register
from topi.onnx.windows import Ends, counts, even, geometry, operator_over, space_of
from topi.ops import pooling
from topi.ops.parameters import fixed_count, sizes
from topi.ops.windows import windows_of


class _Pooling(NamedTuple):
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Ends
    ceil_mode: bool

    def fitted(self, x: Value) -> "_Pooling":
        """ONNX Runtime keeps a first window that is too long by less than a stride. This pads to hold it."""
        pads = []
        for size, window in zip(x.shape[2:], windows_of(*self[:4]), strict=True):
            lacking = window.span - window.before - window.after - size if type(size) is int and size else 0
            is_kept = 0 < lacking < window.stride and not self.ceil_mode
            pads.append((window.before, window.after + lacking if is_kept else window.after))
        return self._replace(pads=tuple(pads))

    def reach(self, x: Value) -> Ends:
        """The padding that the windows cover, including a last one that hangs over the end."""
        windows = pooling.overhanging(x.shape, windows_of(*self[:4]))
        return tuple((window.before, window.after) for window in windows) if self.ceil_mode else self.pads

    @property
    def padding(self) -> tuple[int, ...] | None:
        """`pads` as the pools' own argument, if that can express them."""
        padding = even(self.pads)
        fits = padding and all(2 * end <= taps for end, taps in zip(padding, self.kernel, strict=True))
        return padding if fits else None

    def averages(self, x: Value, *, counts_pads: bool = True, divisor: int | None = None) -> Value:
        """Padding that `pad` puts on is always counted."""
        pool = operator_over(len(self.kernel), "avg_pool", pooling.avg_pool_of)
        options = {"dilation": self.dilations} if max(self.dilations) > 1 else {}
        source, padding, ceil_mode = self.padded(x)
        return pool(source, self.kernel, self.strides, padding, ceil_mode, counts_pads, divisor, **options)

    def padded(self, x: Value, fill: float = 0) -> tuple[Value, tuple[int, ...], bool]:
        """The input, the padding and the `ceil_mode` that a public pool takes for these windows."""
        if self.padding:
            return x, self.padding, self.ceil_mode
        if any(written_alike(size, 0) for size in x.shape[2:]):
            raise ShapeError(f"There is nothing to pool in {x.shape}: a spatial axis is empty.")
        return ops.pad(x, ((0, 0), (0, 0), *self.reach(x)), constant_values=fill), (0,), False


def _pooling(x: Value, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **window: Any) -> _Pooling:
    kernel = counts(kernel_shape or [0], len(space_of(x)), "kernel_shape", 1)
    steps, gaps, ends = geometry(x.shape[2:], kernel, **window)
    # With auto_pad, the standard's formulas for the two modes give the same sizes.
    if overhangs := bool(ceil_mode) and window.get("auto_pad", "") in ("NOTSET", ""):
        # No window starts in the padding at the end.
        ends = tuple(
            (a, min(b, gap * (taps - 1))) for (a, b), gap, taps in zip(ends, gaps, kernel, strict=True)
        )
    return _Pooling(kernel, steps, gaps, ends, overhangs)


@register("MaxPool")
def max_pool(x: Value, *, storage_order: int = 0, outputs: int | None, **window: Any) -> Outputs:
    pool = _pooling(x, **window).fitted(x)
    if storage_order not in (0, 1):
        raise InvalidValueError(f"'storage_order' is 0 or 1, not {storage_order}.")
    source, padding, ceil_mode = pool.padded(x, np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -math.inf)
    operator = operator_over(len(pool.kernel), "max_pool", pooling.max_pool_of)
    found = operator(source, pool.kernel, pool.strides, padding, pool.dilations, ceil_mode, outputs == 2)
    if outputs != 2:
        return found
    indices = unraveled(found[1], source.shape[2:])
    for axis, (before, _) in enumerate(pool.pads if source is not x else ()):
        # Padding wins only by a tie with every element of its window, and then the first of those is meant.
        index = indices[axis] - before
        indices[axis] = ops.where(index < 0, index % pool.dilations[axis], index)
    places = iota(x.shape[0], 0, x.ndim) * x.shape[1] + iota(x.shape[1], 1, x.ndim)
    for index, size in list(zip(indices, x.shape[2:], strict=True))[:: -1 if storage_order else 1]:
        places = places * size + index
    return found[0], places


@register("AveragePool")
def average_pool(x: Value, *, count_include_pad: int = 0, opset: int, **window: Any) -> Value:
    declared = _pooling(x, **window)
    pool, none = declared.fitted(x), ((0, 0),) * len(declared.pads)
    # The text does not say whether the part of a window that hangs over the end is padding. ONNX Runtime counts what
    # a first window lacks until opset 19, and ONNX's own case for dilation with no pads counts a last window's too.
    counted = pool.pads if opset < 19 else declared.pads
    if max(pool.dilations) > 1 and _are_alike(pool.pads, none):
        counted = pool.reach(x)
    if pool.padding and (not count_include_pad or _are_alike(counted, pool.pads)):
        return pool.averages(x, counts_pads=bool(count_include_pad))
    counted, reach = counted if count_include_pad else none, pool.reach(x)
    if _are_alike(counted, reach):
        return pool._replace(pads=reach, ceil_mode=False).averages(x)
    source = wide(x)
    space = [size + a + b for size, (a, b) in zip(x.shape[2:], counted, strict=True)]
    uncounted = tuple((a - c, b - d) for (a, b), (c, d) in zip(reach, counted, strict=True))
    ones = ops.ones((1, 1, *space), source.dtype)
    divisors = pool._replace(pads=uncounted, ceil_mode=False).averages(ones, divisor=1)
    return as_dtype(pool.averages(source, divisor=1) / divisors, x.dtype)


def _are_alike(first: Ends, second: Ends) -> bool:
    return all(all(map(written_alike, a, b)) for a, b in zip(first, second, strict=True))


def _powers(x: Value, p: int) -> Value:
    return ops.pow(abs(wide(x)), fixed_count(p, "p", 1))


@register("LpPool")
def lp_pool(x: Value, *, p: int = 2, **window: Any) -> Value:
    return as_dtype(_pooling(x, **window).fitted(x).averages(_powers(x, p), divisor=1) ** (1 / p), x.dtype)


def _spatial_axes(x: Value) -> tuple[int, ...]:
    return tuple(range(2, 2 + len(space_of(x))))


register("GlobalAveragePool")(lambda x: ops.mean(x, axis=_spatial_axes(x), keepdims=True))
register("GlobalMaxPool")(lambda x: ops.max(x, axis=_spatial_axes(x), keepdims=True))


@register("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return as_dtype(ops.sum(_powers(x, p), _spatial_axes(x), keepdims=True) ** (1 / p), x.dtype)


@register("MaxUnpool")
def max_unpool(x: Value, indices: Value, output_shape: Value | None = None, **window: Any) -> Value:
    pool = _pooling(x, **window)
    check_shape(indices, x.shape, "I")
    axes = zip(x.shape[2:], pool.kernel, pool.strides, pool.pads, strict=True)
    space = [(size - 1) * step + taps - sum(pair) for size, taps, step, pair in axes]
    shape = sizes((*x.shape[:2], *space) if output_shape is None else numbers(output_shape), "output_shape")
    if len(shape) != x.ndim or not same_shape(shape[:2], x.shape[:2]):
        raise ShapeError(f"'output_shape' must have the axes, batch and channels of {x.shape}, not {shape}.")
    total: Size = math.prod(shape)
    places = without_wrapping(flat(indices), total)
    return ops.reshape(ops.scatter(ops.zeros((total,), x.dtype), places, flat(x)), shape)
