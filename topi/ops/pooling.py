"""Pools over 1 to 3 spatial axes: the greatest or the mean of each window."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from genericfunc import InvalidValueError
from schedules import te
from schedules.ir import dtypes
from topi.errors import ShapeError
from topi.ops.attributes import count, fixed_counts, for_each_axis, real
from topi.ops.declaring import PerAxis, builtin
from topi.ops.precision import floats, widened
from topi.ops.views import made
from topi.ops.windows import Window, padded, places, positions, taps, windows_of, with_space

"""One number for all spatial axes, or one for each."""
OutputSize = int | Sequence[int | None] | None
Maxima = te.Tensor | tuple[te.Tensor, te.Tensor]
Cover = Callable[[Sequence[Any]], tuple[list[te.Axis], list[Any]]]
"""From a window's spatial indices to the axes that run over it, and the place in the input that they name."""


@builtin
def max_pool1d(
    input: te.Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """The greatest of each window of (batch, channels, length). The batch axis is optional.

    `stride` defaults to `kernel_size`, and `ceil_mode` keeps a last window that hangs over the end.
    `return_indices` adds where each was first found, counting row-major through the spatial axes.
    """
    kernel = for_each_axis(kernel_size, 1, "kernel_size")
    return max_pool(input, kernel, stride, padding, dilation, ceil_mode, return_indices)


@builtin
def max_pool2d(
    input: te.Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """As `max_pool1d`, over (batch, channels, height, width)."""
    kernel = for_each_axis(kernel_size, 2, "kernel_size")
    return max_pool(input, kernel, stride, padding, dilation, ceil_mode, return_indices)


@builtin
def max_pool3d(
    input: te.Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """As `max_pool1d`, over (batch, channels, depth, height, width)."""
    kernel = for_each_axis(kernel_size, 3, "kernel_size")
    return max_pool(input, kernel, stride, padding, dilation, ceil_mode, return_indices)


@builtin
def avg_pool1d(
    input: te.Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: float | None = None,
    *,
    dilation: PerAxis = 1,
) -> te.Tensor:
    """The mean of each window of (batch, channels, length), with windows as in `max_pool1d`.

    `dilation` spaces a window's elements apart. A sum is divided by `divisor_override`, else by how many elements
    it has: with or without the padding.
    """
    kernel = for_each_axis(kernel_size, 1, "kernel_size")
    return avg_pool(input, kernel, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation)


@builtin
def avg_pool2d(
    input: te.Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: float | None = None,
    *,
    dilation: PerAxis = 1,
) -> te.Tensor:
    """As `avg_pool1d`, over (batch, channels, height, width)."""
    kernel = for_each_axis(kernel_size, 2, "kernel_size")
    return avg_pool(input, kernel, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation)


@builtin
def avg_pool3d(
    input: te.Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: float | None = None,
    *,
    dilation: PerAxis = 1,
) -> te.Tensor:
    """As `avg_pool1d`, over (batch, channels, depth, height, width)."""
    kernel = for_each_axis(kernel_size, 3, "kernel_size")
    return avg_pool(input, kernel, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation)


@builtin
def adaptive_max_pool1d(input: te.Tensor, output_size: OutputSize, return_indices: bool = False) -> Maxima:
    """As `max_pool1d`, with windows chosen to give `output_size`. A size of None keeps the input's."""
    return adaptive_max_pool(*_adapted(1, input, output_size), return_indices=return_indices)


@builtin
def adaptive_max_pool2d(input: te.Tensor, output_size: OutputSize, return_indices: bool = False) -> Maxima:
    """As `adaptive_max_pool1d`, over (batch, channels, height, width)."""
    return adaptive_max_pool(*_adapted(2, input, output_size), return_indices=return_indices)


@builtin
def adaptive_max_pool3d(input: te.Tensor, output_size: OutputSize, return_indices: bool = False) -> Maxima:
    """As `adaptive_max_pool1d`, over (batch, channels, depth, height, width)."""
    return adaptive_max_pool(*_adapted(3, input, output_size), return_indices=return_indices)


@builtin
def adaptive_avg_pool1d(input: te.Tensor, output_size: OutputSize) -> te.Tensor:
    """As `avg_pool1d`, with windows chosen to give `output_size`. A size of None keeps the input's."""
    return adaptive_avg_pool(*_adapted(1, input, output_size))


@builtin
def adaptive_avg_pool2d(input: te.Tensor, output_size: OutputSize) -> te.Tensor:
    """As `adaptive_avg_pool1d`, over (batch, channels, height, width)."""
    return adaptive_avg_pool(*_adapted(2, input, output_size))


@builtin
def adaptive_avg_pool3d(input: te.Tensor, output_size: OutputSize) -> te.Tensor:
    """As `adaptive_avg_pool1d`, over (batch, channels, depth, height, width)."""
    return adaptive_avg_pool(*_adapted(3, input, output_size))


def max_pool(
    input: te.Tensor,
    kernel: Sequence[int],
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
    return_indices: bool,
) -> Maxima:
    """Pools over as many axes as `kernel` has entries."""
    windows, x = pool_windows(len(kernel), kernel, stride, padding, dilation), _not_empty(input, len(kernel))
    windows = overhanging(x.shape, windows) if ceil_mode else windows
    sizes, source = positions(x, windows), padded(x, windows, te.min_value(x.dtype))
    greatest = _reduced(te.max, source, x, sizes, _sliding(windows), "max_pool")
    if not return_indices:
        return greatest

    def unpadded(at: Sequence[Any]) -> tuple[list[te.Axis], list[Any]]:
        along, place = _sliding(windows)(at)
        return along, [index - each.before for index, each in zip(place, windows, strict=True)]

    return greatest, _found_at(greatest, x, len(windows), unpadded)


def avg_pool(
    input: te.Tensor,
    kernel: Sequence[int],
    stride: PerAxis | None,
    padding: PerAxis,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: float | None,
    dilation: PerAxis = 1,
) -> te.Tensor:
    """Pools over as many axes as `kernel` has entries."""
    windows = pool_windows(rank := len(kernel), kernel, stride, padding, dilation)
    x = floats(_not_empty(input, rank), "input")
    if divisor is not None:
        fixed = real(divisor, "divisor_override", dtypes.widened(x.dtype))
        if divisor == 0:
            raise InvalidValueError("'divisor_override' cannot be 0.")
    reaching = overhanging(x.shape, windows) if ceil_mode else windows
    sizes, source = positions(x, reaching), padded(x, reaching, 0)
    totals = _reduced(te.sum, lambda *at: widened(source(*at)), x, sizes, _sliding(reaching), "totals")

    def counted(index: Any, size: Any, window: Window) -> Any:
        if not ceil_mode and (count_include_pad or not window.before):
            return window.size
        low, high = (-window.before, size + window.after) if count_include_pad else (0, size)
        start = index * window.stride - window.before
        # The taps before a bound are its distance from the start in steps of the dilation, rounded up.
        first, stop = ((bound - start + window.dilation - 1) // window.dilation for bound in (low, high))
        return te.minimum(stop, window.size) - te.maximum(first, 0)

    def mean(*at: Any) -> Any:
        number = math.prod(map(counted, at[-rank:], x.shape[-rank:], windows)) if divisor is None else fixed
        return (totals(*at) / number).astype(x.dtype)

    return made("avg_pool", totals.shape, mean)


def adaptive_max_pool(x: te.Tensor, sizes: Sequence[Any], *, return_indices: bool) -> Maxima:
    cover = _shares(x, sizes)
    greatest = _reduced(te.max, x, x, sizes, cover, "adaptive_max_pool")
    return (greatest, _found_at(greatest, x, len(sizes), cover)) if return_indices else greatest


def adaptive_avg_pool(x: te.Tensor, sizes: Sequence[Any]) -> te.Tensor:
    cover, dtype = _shares(x, sizes), floats(x, "input").dtype
    totals = _reduced(te.sum, lambda *at: widened(x(*at)), x, sizes, cover, "totals")

    def mean(*at: Any) -> Any:
        along, _ = cover(at[-len(sizes) :])
        return (totals(*at) / math.prod(axis.extent for axis in along)).astype(dtype)

    return made("adaptive_avg_pool", totals.shape, mean)


def _reduced(
    reducer: Callable[..., Any],
    term: Callable[..., Any],
    x: te.Tensor,
    sizes: Sequence[Any],
    cover: Cover,
    name: str,
) -> te.Tensor:
    """`term` over each window. The result has the leading axes of `x`, and then `sizes`."""
    rank = len(sizes)

    def of_window(*at: Any) -> Any:
        along, place = cover(at[-rank:])
        return reducer(term(*at[:-rank], *place), axis=along)

    return made(name, (*x.shape[:-rank], *sizes), of_window)


def _found_at(greatest: te.Tensor, x: te.Tensor, rank: int, cover: Cover) -> te.Tensor:
    """The first place in each window that holds its `greatest`; past the last of all, if it is only padding."""
    nowhere = math.prod(x.shape[-rank:])

    def of_window(*at: Any) -> Any:
        along, place = cover(at[-rank:])
        flat, inside = 0, []
        for index, size in zip(place, x.shape[-rank:], strict=True):
            flat = flat * size + index
            inside += [index >= 0, index < size]
        value = x(*at[:-rank], *place)
        found = te.if_then_else(te.any(value == greatest(*at), te.isnan(value)), flat, nowhere)
        return te.min(te.if_then_else(te.all(*inside), found, nowhere), axis=along)

    return made("indices", greatest.shape, of_window)


def _sliding(windows: Sequence[Window]) -> Cover:
    along = taps(windows)
    return lambda at: (along, places(windows, at, along))


def _shares(x: te.Tensor, sizes: Sequence[Any]) -> Cover:
    """Each axis is cut into equal parts, and a window takes every element that its part touches."""

    def cover(at: Sequence[Any]) -> tuple[list[te.Axis], list[Any]]:
        along, place = [], []
        for axis, (index, size, parts) in enumerate(zip(at, x.shape[-len(sizes) :], sizes, strict=True)):
            start, stop = index * size // parts, ((index + 1) * size + parts - 1) // parts
            along.append(te.reduce_axis((0, stop - start), f"r{axis}"))
            place.append(start + along[-1])
        return along, place

    return cover


def overhanging(shape: Sequence[Any], windows: Sequence[Window]) -> list[Window]:
    """With the padding that a last, partial window needs, if it starts before the input ends."""
    longer = []
    for size, each in zip(shape[-len(windows) :], windows, strict=True):
        after = max(each.after, min(each.after + each.stride - 1, each.span - 1))
        if type(size) is int and size + each.before + after >= each.span:
            # What no window reaches is left out, and with it perhaps the whole stage that pads.
            after = max(each.after, after - (size + each.before + after - each.span) % each.stride)
        longer.append(attrs.evolve(each, after=after))
    return longer


def pool_windows(
    rank: int, kernel_size: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis
) -> list[Window]:
    sizes, ends = fixed_counts(kernel_size, rank, "kernel_size", 1), fixed_counts(padding, rank, "padding", 0)
    if any(end > size // 2 for end, size in zip(ends, sizes, strict=True)):
        raise InvalidValueError(f"'padding' may be at most half of the kernel's size {sizes}, not {ends}.")
    is_default = stride is None or (isinstance(stride, tuple | list) and not stride)
    steps = sizes if is_default else fixed_counts(stride, rank, "stride", 1)
    return windows_of(sizes, steps, fixed_counts(dilation, rank, "dilation", 1), [(end, end) for end in ends])


def _adapted(rank: int, input: te.Tensor, output_size: OutputSize) -> tuple[te.Tensor, list[Any]]:
    x = _not_empty(input, rank)
    wanted = zip(x.shape[-rank:], for_each_axis(output_size, rank, "output_size"), strict=True)
    return x, [size if each is None else count(each, "output_size", 0) for size, each in wanted]


def _not_empty(input: te.Tensor, rank: int) -> te.Tensor:
    x = with_space(input, rank)
    if any(size < 1 for size in x.shape[-rank:]):
        raise ShapeError(f"There is nothing to pool in an input of shape {x.shape}: a spatial axis is empty.")
    return x
