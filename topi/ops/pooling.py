"""Pools over 1 to 3 spatial axes: the greatest or the mean of each window."""

import math
import operator
from collections.abc import Callable, Sequence

from genericfunc import InvalidValueError
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Shape, Size
from topi.errors import ShapeError
from topi.ops.declaring import Definition, PerAxis, in_each_rank
from topi.ops.parameters import count, fixed_counts, for_each_axis, real_as
from topi.ops.rows import Term
from topi.ops.stages import flat_index, floats, made, widened
from topi.ops.windows import Window, padded, places, positions, taps, windows_of, with_space

OutputSize = int | Sequence[int | None] | None
Maxima = te.Tensor | tuple[te.Tensor, te.Tensor]
Cover = Callable[[Sequence[te.Expr]], tuple[list[te.Axis], list[te.Expr]]]
"""From a place in the result to the axes that run over its window, and the place in the input that they name."""


def max_pool_of(rank: int) -> Definition:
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
        shape, source = (*x.shape[:-rank], *positions(x, windows)), padded(x, windows, te.min_value(x.dtype))
        greatest = _reduced(te.max, source, shape, cover := _sliding(windows), "max_pool")
        if not return_indices:
            return greatest
        return greatest, _found_at(greatest, x, cover, [window.before for window in windows])

    return max_pool


def avg_pool_of(rank: int) -> Definition:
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
        wide = dtypes.widened(x.dtype)
        fixed = None if divisor_override is None else real_as(divisor_override, "divisor_override", wide)
        if divisor_override == 0:
            raise InvalidValueError("'divisor_override' cannot be 0.")
        reaching = overhanging(x.shape, windows) if ceil_mode else windows
        shape, source = (*x.shape[:-rank], *positions(x, reaching)), padded(x, reaching, 0)
        totals = _reduced(te.sum, lambda *at: widened(source(*at)), shape, _sliding(reaching), "totals")

        def counted(index: te.Expr, size: Size, window: Window) -> Size:
            if not ceil_mode and (count_include_pad or not window.before):
                return window.size
            low, high = (-window.before, size + window.after) if count_include_pad else (0, size)
            start = index * window.stride - window.before
            # The taps before a bound are its distance from the start in steps of the dilation, rounded up.
            first, stop = ((bound - start + window.dilation - 1) // window.dilation for bound in (low, high))
            return te.minimum(stop, window.size) - te.maximum(first, 0)

        def mean(*at: te.Expr) -> te.Expr:
            number = math.prod(map(counted, at[-rank:], x.shape[-rank:], windows)) if fixed is None else fixed
            return (totals(*at) / number).astype(x.dtype)

        return made("avg_pool", shape, mean)

    return avg_pool


def _adaptive_max_pool_of(rank: int) -> Definition:
    def adaptive_max_pool(input: te.Tensor, output_size: OutputSize, return_indices: bool = False) -> Maxima:
        """As `max_pool1d`, with windows chosen to give `output_size`. A size of None keeps the input's."""
        x, sizes = _adapted(rank, input, output_size)
        maxima = _reduced(
            te.max, x, (*x.shape[:-rank], *sizes), cover := _parts(x, sizes), "adaptive_max_pool"
        )
        return (maxima, _found_at(maxima, x, cover, [0] * rank)) if return_indices else maxima

    return adaptive_max_pool


def _adaptive_avg_pool_of(rank: int) -> Definition:
    def adaptive_avg_pool(input: te.Tensor, output_size: OutputSize) -> te.Tensor:
        """As `avg_pool1d`, with windows chosen to give `output_size`. A size of None keeps the input's."""
        return area_means(*_adapted(rank, input, output_size))

    return adaptive_avg_pool


max_pool1d, max_pool2d, max_pool3d = in_each_rank(max_pool_of)
avg_pool1d, avg_pool2d, avg_pool3d = in_each_rank(avg_pool_of)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = in_each_rank(_adaptive_max_pool_of)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = in_each_rank(_adaptive_avg_pool_of)


def area_means(x: te.Tensor, sizes: Sequence[Size]) -> te.Tensor:
    cover, dtype, shape = _parts(x, sizes), floats(x, "input").dtype, (*x.shape[: -len(sizes)], *sizes)
    totals = _reduced(te.sum, lambda *at: widened(x(*at)), shape, cover, "totals")

    def mean(*at: te.Expr) -> te.Expr:
        return (totals(*at) / math.prod(axis.extent for axis in cover(at)[0])).astype(dtype)

    return made("adaptive_avg_pool", shape, mean)


def _reduced(reducer: Term, term: Term, shape: Shape, cover: Cover, name: str) -> te.Tensor:
    def of_window(*at: te.Expr) -> te.Expr:
        along, place = cover(at)
        return reducer(term(*at[: -len(place)], *place), axis=along)

    return made(name, shape, of_window)


def _found_at(greatest: te.Tensor, x: te.Tensor, cover: Cover, before: Sequence[Size]) -> te.Tensor:
    """The first place in each window that holds its `greatest`; past the last of all, if it is only padding."""
    space = x.shape[-len(before) :]
    nowhere = math.prod(space)

    def of_window(*at: te.Expr) -> te.Expr:
        along, place = cover(at)
        place = [index - start for index, start in zip(place, before, strict=True)]
        value, flat = x(*at[: -len(space)], *place), flat_index(space, place)
        found = te.if_then_else(te.any(value == greatest(*at), te.isnan(value)), flat, nowhere)
        bounds = (bound for i, size in zip(place, space, strict=True) for bound in (i >= 0, i < size))
        return te.min(te.if_then_else(te.all(*bounds), found, nowhere), axis=along)

    return made("indices", greatest.shape, of_window)


def _sliding(windows: Sequence[Window]) -> Cover:
    return lambda at: (along := taps(windows), places(windows, at[-len(windows) :], along))


def _parts(x: te.Tensor, sizes: Sequence[Size]) -> Cover:
    """Each axis is cut into equal parts, and a window takes every element that its part touches."""

    def cover(at: Sequence[te.Expr]) -> tuple[list[te.Axis], list[te.Expr]]:
        runs = map(part_of, at[-len(sizes) :], x.shape[-len(sizes) :], sizes)
        starts, lengths = zip(*runs, strict=True)
        along = [te.reduce_axis((0, length), f"r{axis}") for axis, length in enumerate(lengths)]
        return along, list(map(operator.add, starts, along))

    return cover


def part_of(index: te.Expr, size: Size, parts: Size) -> tuple[te.Expr, te.Expr]:
    """The start and the length of an adaptive pool's window."""
    start = index * size // parts
    return start, ((index + 1) * size + parts - 1) // parts - start


def overhanging(shape: Sequence[Size], windows: Sequence[Window]) -> list[Window]:
    """`windows` with the padding that a last, partial window needs, if that starts before the input ends."""
    longer = []
    for size, window in zip(shape[-len(windows) :], windows, strict=True):
        after = max(window.after, min(window.after + window.stride - 1, window.span - 1))
        if type(size) is int and size + window.before + after >= window.span:
            # What no window reaches is left out, and with it perhaps the whole stage that pads.
            after = max(window.after, after - (size + window.before + after - window.span) % window.stride)
        longer.append(window._replace(after=after))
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


def _adapted(rank: int, input: te.Tensor, output_size: OutputSize) -> tuple[te.Tensor, list[Size]]:
    x = _not_empty(input, rank)
    wanted = zip(x.shape[-rank:], for_each_axis(output_size, rank, "output_size"), strict=True)
    return x, [size if asked is None else count(asked, "output_size", 0) for size, asked in wanted]


def _not_empty(input: te.Tensor, rank: int) -> te.Tensor:
    x = with_space(input, rank)
    if any(size < 1 for size in x.shape[-rank:]):
        raise ShapeError(f"There is nothing to pool in an input of shape {x.shape}: a spatial axis is empty.")
    return x
