"""Pools over 1 to 3 spatial axes: the greatest or the mean of each window."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from genericfunc import InvalidValueError
from schedules import te
from schedules.ir import dtypes
from topi.core.operator import Operator
from topi.errors import ShapeError
from topi.ops.declaring import Definition, PerAxis, builtin
from topi.ops.parameters import count, fixed_counts, for_each_axis, real_as
from topi.ops.precision import floats, widened
from topi.ops.views import made
from topi.ops.windows import Window, padded, places, positions, taps, windows_of, with_space

OutputSize = int | Sequence[int | None] | None
Maxima = te.Tensor | tuple[te.Tensor, te.Tensor]
Cover = Callable[[Sequence[Any]], tuple[list[te.Axis], list[Any]]]
"""From a window's spatial indices to the axes that run over it, and the place in the input that they name."""


def _named(definition: Definition, name: str) -> Definition:
    definition.__name__ = definition.__qualname__ = name
    return definition


def max_pool_of(rank: int) -> Definition:
    """The definition over `rank` spatial axes."""

    def max_pool(
        input: te.Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Maxima:
        """The greatest of each window of (batch, channels, spatial axes...). The batch axis is optional.

        `stride` defaults to `kernel_size`, and `ceil_mode` keeps a last window that hangs over the end.
        `return_indices` adds where each was first found, counting row-major through the spatial axes.
        """
        windows, x = pool_windows(rank, kernel_size, stride, padding, dilation), _not_empty(input, rank)
        windows = overhanging(x.shape, windows) if ceil_mode else windows
        sizes, source = positions(x, windows), padded(x, windows, te.min_value(x.dtype))
        greatest = _reduced(te.max, source, x, sizes, _sliding(windows), "max_pool")
        if not return_indices:
            return greatest

        def unpadded(at: Sequence[Any]) -> tuple[list[te.Axis], list[Any]]:
            along, place = _sliding(windows)(at)
            return along, [index - window.before for index, window in zip(place, windows, strict=True)]

        return greatest, _found_at(greatest, x, len(windows), unpadded)

    return _named(max_pool, f"max_pool{rank}d")


def avg_pool_of(rank: int) -> Definition:
    """The definition over `rank` spatial axes."""

    def avg_pool(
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
        """The mean of each window of (batch, channels, spatial axes...), with windows as in `max_pool1d`.

        A sum is divided by `divisor_override`, else by how many elements it has: with or without the padding.
        """
        windows = pool_windows(rank, kernel_size, stride, padding, dilation)
        x = floats(_not_empty(input, rank), "input")
        if divisor_override is not None:
            fixed = real_as(divisor_override, "divisor_override", dtypes.widened(x.dtype))
            if divisor_override == 0:
                raise InvalidValueError("'divisor_override' cannot be 0.")
        reaching = overhanging(x.shape, windows) if ceil_mode else windows
        sizes, source = positions(x, reaching), padded(x, reaching, 0)
        totals = _reduced(te.sum, lambda *at: widened(source(*at)), x, sizes, _sliding(reaching), "totals")

        def counted(index: te.Expr, size: Any, window: Window) -> Any:
            if not ceil_mode and (count_include_pad or not window.before):
                return window.size
            low, high = (-window.before, size + window.after) if count_include_pad else (0, size)
            start = index * window.stride - window.before
            # The taps before a bound are its distance from the start in steps of the dilation, rounded up.
            first, stop = ((bound - start + window.dilation - 1) // window.dilation for bound in (low, high))
            return te.minimum(stop, window.size) - te.maximum(first, 0)

        def mean(*at: te.Expr) -> Any:
            number = (
                math.prod(map(counted, at[-rank:], x.shape[-rank:], windows))
                if divisor_override is None
                else fixed
            )
            return (totals(*at) / number).astype(x.dtype)

        return made("avg_pool", totals.shape, mean)

    return _named(avg_pool, f"avg_pool{rank}d")


max_pool1d, max_pool2d, max_pool3d = (builtin(max_pool_of(rank)) for rank in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (builtin(avg_pool_of(rank)) for rank in (1, 2, 3))


def _adaptive_pools(rank: int) -> Iterator[Operator]:
    def greatest(input: te.Tensor, output_size: OutputSize, return_indices: bool = False) -> Maxima:
        """As `max_pool1d`, with windows chosen to give `output_size`. A size of None keeps the input's."""
        x, sizes = _adapted(rank, input, output_size)
        maxima = _reduced(te.max, x, x, sizes, cover := _shares(x, sizes), "adaptive_max_pool")
        return (maxima, _found_at(maxima, x, rank, cover)) if return_indices else maxima

    def mean(input: te.Tensor, output_size: OutputSize) -> te.Tensor:
        """As `avg_pool1d`, with windows chosen to give `output_size`. A size of None keeps the input's."""
        return adaptive_avg_pool(*_adapted(rank, input, output_size))

    yield builtin(_named(greatest, f"adaptive_max_pool{rank}d"))
    yield builtin(_named(mean, f"adaptive_avg_pool{rank}d"))


adaptive_max_pool1d, adaptive_avg_pool1d = _adaptive_pools(1)
adaptive_max_pool2d, adaptive_avg_pool2d = _adaptive_pools(2)
adaptive_max_pool3d, adaptive_avg_pool3d = _adaptive_pools(3)


def adaptive_avg_pool(x: te.Tensor, sizes: Sequence[Any]) -> te.Tensor:
    cover, dtype = _shares(x, sizes), floats(x, "input").dtype
    totals = _reduced(te.sum, lambda *at: widened(x(*at)), x, sizes, cover, "totals")

    def mean(*at: te.Expr) -> Any:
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

    def of_window(*at: te.Expr) -> Any:
        along, place = cover(at[-rank:])
        return reducer(term(*at[:-rank], *place), axis=along)

    return made(name, (*x.shape[:-rank], *sizes), of_window)


def _found_at(greatest: te.Tensor, x: te.Tensor, rank: int, cover: Cover) -> te.Tensor:
    """The first place in each window that holds its `greatest`; past the last of all, if it is only padding."""
    nowhere = math.prod(x.shape[-rank:])

    def of_window(*at: te.Expr) -> Any:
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
    """`windows` with the padding that a last, partial window needs, if that starts before the input ends."""
    longer = []
    for size, window in zip(shape[-len(windows) :], windows, strict=True):
        after = max(window.after, min(window.after + window.stride - 1, window.span - 1))
        if type(size) is int and size + window.before + after >= window.span:
            # What no window reaches is left out, and with it perhaps the whole stage that pads.
            after = max(window.after, after - (size + window.before + after - window.span) % window.stride)
        longer.append(attrs.evolve(window, after=after))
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
    return x, [size if asked is None else count(asked, "output_size", 0) for size, asked in wanted]


def _not_empty(input: te.Tensor, rank: int) -> te.Tensor:
    x = with_space(input, rank)
    if any(size < 1 for size in x.shape[-rank:]):
        raise ShapeError(f"There is nothing to pool in an input of shape {x.shape}: a spatial axis is empty.")
    return x
