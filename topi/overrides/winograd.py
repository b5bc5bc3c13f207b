"""Winograd's 3 x 3 convolution, which trades most multiplications for additions and larger weights.

A tile of ``side + 2`` inputs each way and the filter are both evaluated at a few points, multiplied there, and
interpolated back to ``side`` outputs. The weights are constants of a module, so their part is done once.

That mixes all of a tile's inputs into each output, where they cancel only to within rounding of the largest. So a
tile whose pixels differ much in size, or are not finite, is also computed directly, and that result is taken.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from genericfunc.registry import BUILT_IN_PRIORITY
from genericfunc.resolution import Refusal
from schedules import te
from schedules.analysis import arithmetic_cycles
from schedules.analysis.constants import ConstantOp, Floats, precomputed
from schedules.generic.inlining import STORED
from schedules.te.tensor import Size, dense_strides, redeclared
from targets.backend import facts
from topi.ops.convolution import conv2d, geometry_of
from topi.ops.declaring import reason_to_give_way, with_defaults
from topi.ops.linalg import Factor, sum_of_products
from topi.ops.stages import common_dtype, made, switch
from topi.ops.windows import Padding, Window, padded

_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
"""The interpolation points for each side of a tile. Infinity is the last point of both."""
_FEWEST_CHANNELS = 16
_MOST_PADDING = 2  # With more, some outputs read no pixel at all.
_WIDEST_CONTRAST = 16  # Between the pixels of a tile. In ResNet-50, photographs give up to 7.
# With these, nothing that the transforms make can overflow.
_LARGEST_LEVEL, _LEAST_SHARE, _LARGEST_WEIGHT = 2.0**40, 2.0**-20, 2.0**20
_LEAST_PART = 2.0**-10  # Below this part of the rest, a filter counts as ignoring a tap or a channel.
# Of the direct method's time. The weights are kept in both forms, and tiles must be checked.
_WORTHWHILE = 0.8
# For one core.
_WEIGHT_BYTES_A_CYCLE, _TRANSFORM_CYCLES_A_VECTOR = 3, 14


@functools.cache
def _matrices(side: int) -> tuple[Floats, Floats, Floats]:
    """The transforms of the input, the filter and the output. Only the filter's has fractions."""
    points = _POINTS[side]

    def powers(count: int) -> Floats:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    scales = np.array([*(math.prod(a - b for b in points if b != a) for a in points), 1])[:, None]
    return np.rint(np.linalg.inv(powers(side + 2)).T * scales), powers(3) / scales, powers(side).T


def _mixed(matrix: Floats, row: te.Expr, values: Sequence[te.Expr]) -> te.Expr:
    """``matrix[row] @ values``, as a choice among sums with no zeros in them."""
    terms = (
        [v * float(by) if by != 1 else v for by, v in zip(line, values, strict=True) if by] for line in matrix
    )
    return switch(row, [sum(others, first) for first, *others in terms])


def _both_ways(matrix: Floats, i: te.Expr, j: te.Expr, element: Callable[[int, int], te.Expr]) -> te.Expr:
    places = range(matrix.shape[1])
    return _mixed(matrix, j, [_mixed(matrix, i, [element(a, b) for a in places]) for b in places])


def _channels_last(x: te.Tensor, side: int, before: Sequence[Size], tiles: Sequence[int]) -> te.Tensor:
    """Padded to whole tiles, as (batch, height, width, channels), since vectors run along the channels."""
    axes = zip(x.shape[2:], before, tiles, strict=True)
    windows = [Window(3, 1, 1, start, count * side + 2 - size - start) for size, start, count in axes]
    wide = padded(x, windows, 0)
    shape = wide.shape[0], *wide.shape[2:], wide.shape[1]
    return made("channels_last", shape, lambda n, y, z, c: wide(n, c, y, z), STORED)


def _tiles_of(source: te.Tensor, side: int) -> tuple[Size, ...]:
    return source.shape[0], *((size - 2) // side for size in source.shape[1:3])


def _to_points(source: te.Tensor, side: int) -> te.Tensor:
    """Transforms the input to (batch, tiles down, tiles across, point, point, channels)."""

    def at_point(n: te.Expr, y: te.Expr, z: te.Expr, i: te.Expr, j: te.Expr, c: te.Expr) -> object:
        return _both_ways(_matrices(side)[0], i, j, lambda a, b: source(n, y * side + a, z * side + b, c))

    return made("points", (*_tiles_of(source, side), side + 2, side + 2, source.shape[3]), at_point, STORED)


def _uneven_tiles(
    source: te.Tensor, shares: te.Tensor, side: int, before: Sequence[Size], space: Sequence[Size]
) -> te.Tensor:
    """Whether each tile needs the direct method. A pixel's level is the most that any channel of it can add."""
    c = te.reduce_axis((0, source.shape[3]), "c")
    levels = te.compute(source.shape[:3], lambda *at: te.max(abs(source(*at, c)) * shares(c), c), "levels")

    def is_uneven(n: te.Expr, *tile: te.Expr) -> object:
        window = [te.reduce_axis((0, side + 2), name) for name in "ab"]
        # Padding is left out, by reading the nearest pixel in its place.
        axes = zip(tile, window, before, space, strict=True)
        level = levels(
            n, *(te.minimum(te.maximum(at * side + k, low), low + size - 1) for at, k, low, size in axes)
        )
        least, most = _EXTREMES((level, level), window)
        return ~(most <= te.minimum(least * _WIDEST_CONTRAST, _LARGEST_LEVEL))

    return made("uneven", _tiles_of(source, side), is_uneven)


_EXTREMES = te.comm_reducer(
    lambda a, b: (te.minimum(a[0], b[0]), te.maximum(a[1], b[1])), lambda *_: (math.inf, 0.0), "extremes"
)


def _directly(source: te.Tensor, weight: te.Tensor, uneven: te.Tensor, side: int) -> te.Tensor:
    """The uneven tiles, as (batch, tiles down, tiles across, row, column, filters). The others take no terms."""
    channels = source.shape[3]

    def at_point(n: te.Expr, y: te.Expr, z: te.Expr, i: te.Expr, j: te.Expr, f: te.Expr) -> object:
        k = te.reduce_axis((0, te.if_then_else(uneven(n, y, z), 9 * channels, 0)))
        row, column = y * side + i + k // (3 * channels), z * side + j + k // channels % 3
        return te.sum(source(n, row, column, k % channels) * weight(k, f), k)

    return made("direct", (*uneven.shape, side, side, weight.shape[1]), at_point)


def _best_side(x: te.Tensor, filters: int, space: Sequence[int]) -> int | None:
    """The side of tile with the fewest estimated cycles, or None if the direct convolution is about as fast."""
    lanes, channels = facts().vector_bytes // 4, int(x.shape[1])
    images = x.shape[0] if type(x.shape[0]) is int else 1

    def cycles(side: int | None) -> float:
        tiles = images * math.prod(-(-size // (side or 1)) for size in space)
        points = 9 if side is None else (side + 2) ** 2
        weights = points * channels * filters
        vectors = 0 if side is None else tiles * points * (channels + filters) / lanes
        products = max(arithmetic_cycles(tiles * weights, lanes), 4 * weights / _WEIGHT_BYTES_A_CYCLE)
        return products + vectors * _TRANSFORM_CYCLES_A_VECTOR

    side = min(_POINTS, key=cycles)
    return side if cycles(side) <= _WORTHWHILE * cycles(None) else None


def winograd(*args: object, **kwargs: object) -> te.Tensor:
    """`conv2d` for the calls that `_is_worthwhile` accepts. The result has its channels last."""
    input, weight, bias, *options = with_defaults(conv2d, args, kwargs)
    ends = geometry_of((3, 3), *options).padding
    (filters, channels, _, _), space = map(int, weight.shape), _output_sizes(input, ends)
    side, before = _best_side(input, filters, space), [start for start, _ in ends]
    assert side is not None
    shares = precomputed("shares", [channels], _shares, weight)
    taps = precomputed("taps", [9 * channels, filters], _taps, weight)
    shape = side + 2, side + 2, channels, filters
    at_points = precomputed("filters", shape, functools.partial(_filter_points, side=side), weight)

    source = _channels_last(input, side, before, [-(-size // side) for size in space])
    uneven = _uneven_tiles(source, shares, side, before, input.shape[2:])
    points = Factor(_to_points(source, side), (*"nyzijc",), "float32")
    products = sum_of_products([points, Factor(at_points, (*"ijcf",), "float32")], (*"nyzijf",), "products")
    direct = _directly(source, taps, uneven, side)

    def at_point(n: te.Expr, f: te.Expr, y: te.Expr, z: te.Expr) -> te.Expr:
        tile, i, j = (n, y // side, z // side), y % side, z % side
        value = _both_ways(_matrices(side)[2], i, j, lambda a, b: products(*tile, a, b, f))
        value = te.if_then_else(uneven(*tile), direct(*tile, i, j, f), value)
        return value if bias is None else value + bias(f)

    result = made("convolution", (input.shape[0], filters, *space), at_point)
    return redeclared(result.op, strides=dense_strides(result.shape, (0, 2, 3, 1)))[0]


def _is_worthwhile(*args: object, **kwargs: object) -> bool | Refusal:
    input, weight, bias, *options = with_defaults(conv2d, args, kwargs)
    if not isinstance(constant := getattr(weight, "op", None), ConstantOp):
        return Refusal("it takes only weights that are constants of a module")
    if (refusal := reason_to_give_way(conv2d)) is not None:
        return refusal
    steps, ends, gaps, count = geometry_of((3, 3), *options)
    is_suited = (
        facts().vector_bytes
        and weight.shape[2:] == (3, 3)
        and min(map(int, weight.shape[:2])) >= _FEWEST_CHANNELS
        and input.ndim == 4
        and all(type(size) is int for size in input.shape[1:])
        and input.dtype == weight.dtype == common_dtype(input, bias) == "float32"
        and {*steps, *gaps, count} == {1}
        and all(type(end) is int and end <= _MOST_PADDING for pair in ends for end in pair)
    )
    if not is_suited or _best_side(input, int(weight.shape[0]), _output_sizes(input, ends)) is None:
        return Refusal("it is not estimated to be faster")
    return _shares(constant.data) is not None or Refusal("the direct method is more exact for these weights")


def _output_sizes(x: te.Tensor, padding: Padding) -> list[int]:
    return [int(size + sum(ends)) - 2 for size, ends in zip(x.shape[2:], padding, strict=True)]


def _taps(weight: Floats) -> Floats:
    return weight.transpose(2, 3, 1, 0).reshape(-1, weight.shape[0])


def _shares(weight: Floats) -> Floats | None:
    """How much each channel counts in the filters. None if the direct method would be more exact on even tiles too."""
    # NumPy is slow to reduce a short last axis, so the taps come first.
    magnitudes = np.abs(np.moveaxis(weight.reshape(*weight.shape[:2], 9), 2, 0), order="C")
    sizes = magnitudes.max(axis=0)
    largest = sizes.max(axis=1)
    if not 0 < largest.max() <= _LARGEST_WEIGHT:
        return None
    is_live = largest > np.sort(largest)[len(largest) // 2] * 2.0**-24
    # Whole numbers, and short binary fractions such as a blur's, sum exactly. The filter's transform would round them.
    suspects, shifts = np.flatnonzero(is_live), np.maximum(12 - np.frexp(largest)[1], 0)[:, None, None, None]
    for channels in (1, None):  # The first channel clears nearly every filter.
        steps = np.ldexp(weight[suspects, :channels], shifts[suspects])
        suspects = suspects[(steps == np.rint(steps)).all(axis=(1, 2, 3))]
    # A tap that a filter all but ignores, as a causal one does, would get the rounding errors of the others.
    if suspects.size or (magnitudes.max(axis=2).min(axis=0) < largest * _LEAST_PART)[is_live].any():
        return None
    # One level serves all filters. A channel that some of them ignore could hide the contrast in the others.
    relative = sizes[is_live] / largest[is_live, None]
    shares = relative.max(axis=0)
    return np.maximum(shares, _LEAST_SHARE) if (relative >= shares * _LEAST_PART).all() else None


def _filter_points(weight: Floats, side: int) -> Floats:
    matrix, (filters, channels) = _matrices(side)[1], weight.shape[:2]
    both = np.kron(matrix, matrix)
    points = np.empty((len(both), channels, filters), np.float32)
    for channel in range(channels):  # In float64, a little at a time.
        points[:, channel] = both @ weight[:, channel].reshape(filters, 9).T
    return points.reshape(side + 2, side + 2, channels, filters)


conv2d.register("cpu", winograd, when=_is_worthwhile, priority=BUILT_IN_PRIORITY)
conv2d.chooses_by_constants = True
