"""Winograd's 3 x 3 convolution, which trades most multiplications for additions and larger weights.

A tile of ``side + 2`` inputs each way and the filter are both evaluated at a few points, multiplied there, and
interpolated back to ``side`` outputs. With constant weights, their part is done once.

That mixes all of a tile's inputs into each output, where they cancel only to within rounding of the largest. So a
tile whose pixels differ much in size, or are not finite, is also computed directly, and that result is taken.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from schedules import te
from schedules.generic.inlining import STORED
from schedules.ir.cost import low_estimate
from schedules.ir.promotion import convert
from targets.machine import facts
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.ir.trace import constant
from topi.graph.transforms.matching import Matcher
from topi.graph.transforms.simplify import remove_dead_code
from topi.ops import activations, convolution, linalg, views
from topi.ops.attributes import for_each_axis
from topi.ops.declaring import internal
from topi.ops.windows import Window, padded

_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
"""For each side of a tile. Infinity is the last point of both."""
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
def _matrices(side: int) -> tuple[npt.NDArray[Any], npt.NDArray[Any], npt.NDArray[Any]]:
    """Those of the input, the filter and the output. The filter's takes the divisions, so the others are whole."""
    points = _POINTS[side]

    def powers(count: int) -> npt.NDArray[Any]:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    scales = np.array([*(math.prod(a - b for b in points if b != a) for a in points), 1])[:, None]
    return np.rint(np.linalg.inv(powers(side + 2)).T * scales), powers(3) / scales, powers(side).T


def _mixed(matrix: npt.NDArray[Any], row: te.Expr, values: Sequence[te.Expr]) -> te.Expr:
    """``matrix[row] @ values``, as a choice among sums with no zeros in them."""
    sums = [
        functools.reduce(
            operator.add,
            (value * float(by) if by != 1 else value for by, value in zip(line, values, strict=True) if by),
        )
        for line in matrix
    ]
    return functools.reduce(
        lambda rest, at: te.if_then_else(row == at, sums[at], rest), range(len(sums) - 1), sums[-1]
    )


def _both_ways(matrix: npt.NDArray[Any], i: te.Expr, j: te.Expr, element: Any) -> te.Expr:
    places = range(matrix.shape[1])
    return _mixed(matrix, j, [_mixed(matrix, i, [element(a, b) for a in places]) for b in places])


@internal
def _from_input(
    x: te.Tensor, shares: te.Tensor, taps: te.Tensor, side: int, before: Sequence[int], tiles: Sequence[int]
) -> tuple[te.Tensor, ...]:
    """The input at the points, which tiles are uneven, and their direct results."""
    source = _channels_last(x, int(side), before, tiles)
    uneven = _uneven_tiles(source, shares, int(side), before, x.shape[2:])
    return _to_points(source, int(side)), uneven, _directly(source, taps, uneven, int(side))


def _channels_last(x: te.Tensor, side: int, before: Sequence[int], tiles: Sequence[int]) -> te.Tensor:
    """Padded to whole tiles, as (batch, height, width, channels), since vectors run along the channels."""
    axes = zip(x.shape[2:], before, tiles, strict=True)
    wide = padded(
        x, [Window(3, 1, 1, start, count * side + 2 - size - start) for size, start, count in axes], 0
    )
    shape = wide.shape[0], *wide.shape[2:], wide.shape[1]
    source: te.Tensor = te.compute(shape, lambda n, y, z, c: wide(n, c, y, z), "channels_last", tag=STORED)
    return source


def _tiles_of(source: te.Tensor, side: int) -> tuple[Any, ...]:
    return source.shape[0], *((size - 2) // side for size in source.shape[1:3])


def _to_points(source: te.Tensor, side: int) -> te.Tensor:
    """To (batch, tiles down, tiles across, point, point, channels)."""

    def at_point(n: Any, y: Any, z: Any, i: Any, j: Any, c: Any) -> Any:
        return _both_ways(_matrices(side)[0], i, j, lambda a, b: source(n, y * side + a, z * side + b, c))

    return views.made("points", (*_tiles_of(source, side), side + 2, side + 2, source.shape[3]), at_point)


def _uneven_tiles(
    source: te.Tensor, shares: te.Tensor, side: int, before: Sequence[int], space: Sequence[Any]
) -> te.Tensor:
    """Whether each tile needs the direct method. A pixel's level is the most that any channel of it can add."""
    c = te.reduce_axis((0, source.shape[3]), "c")
    levels = te.compute(source.shape[:3], lambda *at: te.max(abs(source(*at, c)) * shares(c), c), "levels")

    def is_uneven(n: Any, *tile: Any) -> Any:
        window = [te.reduce_axis((0, side + 2), name) for name in "ab"]
        # Padding is left out, by reading the nearest pixel in its place.
        axes = zip(tile, window, before, space, strict=True)
        level = levels(
            n, *(te.minimum(te.maximum(at * side + k, low), low + size - 1) for at, k, low, size in axes)
        )
        least, most = _EXTREMES((level, level), window)
        return ~(most <= te.minimum(least * _WIDEST_CONTRAST, _LARGEST_LEVEL))

    return views.made("uneven", _tiles_of(source, side), is_uneven)


_EXTREMES = te.comm_reducer(
    lambda a, b: (te.minimum(a[0], b[0]), te.maximum(a[1], b[1])), lambda *_: (math.inf, 0.0), "extremes"
)


def _directly(source: te.Tensor, weight: te.Tensor, uneven: te.Tensor, side: int) -> te.Tensor:
    """The uneven tiles, as (batch, tiles down, tiles across, row, column, filters). The others take no terms."""
    channels = source.shape[3]

    def at_point(n: Any, y: Any, z: Any, i: Any, j: Any, f: Any) -> Any:
        k = te.reduce_axis((0, te.if_then_else(uneven(n, y, z), 9 * channels, 0)))
        row, column = y * side + i + k // (3 * channels), z * side + j + k // channels % 3
        return te.sum(source(n, row, column, k % channels) * weight(k, f), k)

    return views.made("direct", (*uneven.shape, side, side, weight.shape[1]), at_point)


@internal
def _from_points(
    products: te.Tensor, uneven: te.Tensor, direct: te.Tensor, bias: te.Tensor | None
) -> te.Tensor:
    """To (batch, tiles down, row, tiles across, column, filters)."""
    batch, down, across, points, _, filters = products.shape
    side = int(points) - 2

    def at_point(n: Any, y: Any, i: Any, z: Any, j: Any, f: Any) -> Any:
        value = _both_ways(_matrices(side)[2], i, j, lambda a, b: products(n, y, z, a, b, f))
        value = te.if_then_else(uneven(n, y, z), direct(n, y, z, i, j, f), value)
        return value if bias is None else value + bias(f)

    return views.made("tiles", (batch, down, side, across, side, filters), at_point)


def _best_side(x: Value, filters: int, space: Sequence[int]) -> int | None:
    """By the estimated cycles for one image; None if the direct convolution takes the fewest."""
    lanes, channels = facts().vector_bytes // 4, x.shape[1]
    images = 1 if type(x.shape[0]) is not int else low_estimate(convert(x.shape[0]))

    def cycles(side: int | None) -> float:
        tiles = images * math.prod(-(-size // (side or 1)) for size in space)
        points = 9 if side is None else (side + 2) ** 2
        weights = points * channels * filters
        transforms = (
            0 if side is None else tiles * points * (channels + filters) / lanes * _TRANSFORM_CYCLES_A_VECTOR
        )
        return max(tiles * weights / (2 * lanes), 4 * weights / _WEIGHT_BYTES_A_CYCLE) + transforms  # type: ignore[no-any-return]

    side = min(_POINTS, key=cycles)
    return side if cycles(side) <= _WORTHWHILE * cycles(None) else None


def use_winograd(graph: Graph) -> Graph:
    """Rewrites each float32 3 x 3 convolution with constant weights that is estimated to gain by it."""
    matcher = Matcher(graph)
    tiled: dict[Value, tuple[Value, Sequence[int]]] = {}

    def untiled(tiles: Value, space: Sequence[int]) -> Value:
        batch, down, side, across, _, channels = tiles.shape
        whole = views.reshape(tiles, (batch, down * side, across * side, channels))
        return views.permute_dims(whole[:, : space[0], : space[1]], (0, 3, 1, 2))  # type: ignore[no-any-return]

    def rule(node: Node) -> Any:
        matcher.see(node)
        source = matcher.call(node.outputs[0], activations.relu).get("input")
        if source is not None and source in tiled:
            return untiled(activations.relu(tiled[source][0]), tiled[source][1])  # So that it fuses.
        call = matcher.call(node.outputs[0], convolution.conv2d)
        if not call or node.call.has_symbols or not _is_suited(call, node.outputs[0]):
            return None
        x, weight, space = call["input"], call["weight"], node.outputs[0].shape[2:]
        if (side := _best_side(x, weight.shape[0], space)) is None:
            return None
        padding = call["padding"]
        ends = for_each_axis(int(padding == "same") if isinstance(padding, str) else padding, 2, "padding")
        pairs = [each if isinstance(each, tuple | list) else (each, each) for each in ends]
        if not all(0 <= each <= _MOST_PADDING for pair in pairs for each in pair):
            return None
        if (shares := _shares(weight.constant)) is None:
            return None
        kept = {
            "shares": shares,
            "taps": weight.constant.transpose(2, 3, 1, 0).reshape(-1, weight.shape[0]),
            "points": _filter_points(weight.constant, side),
        }
        *for_input, filters = (constant(f"{weight.name}.{name}", array) for name, array in kept.items())
        before, counts = tuple(pair[0] for pair in pairs), tuple(-(-size // side) for size in space)
        points, uneven, direct = _from_input(x, *for_input, side, before, counts)
        products = linalg.einsum("nyzijc,ijcf->nyzijf", points, filters)
        result = untiled(tiles := _from_points(products, uneven, direct, call["bias"]), space)
        if matcher.is_read_once(node.outputs[0]):
            tiled[result] = tiles, space
        return result

    return remove_dead_code(graph.rewritten(rule)) if facts().vector_bytes else graph


def _is_suited(call: dict[str, Any], result: Value) -> bool:
    x, weight = call["input"], call["weight"]
    return (
        weight.constant is not None
        and weight.shape[2:] == (3, 3)
        and min(weight.shape[:2]) >= _FEWEST_CHANNELS
        and x.ndim == 4
        and all(type(size) is int for size in x.shape[1:])
        and x.dtype == weight.dtype == result.dtype == np.float32
        and call["groups"] == 1
        and all(each == 1 for name in ("stride", "dilation") for each in for_each_axis(call[name], 2, name))
    )


def _shares(weight: npt.NDArray[Any]) -> npt.NDArray[Any] | None:
    """How much each channel counts in the filters. None if the direct method would be more exact on even tiles too."""
    magnitudes = np.abs(weight).reshape(*weight.shape[:2], 9)
    sizes = magnitudes.max(axis=2)
    largest = sizes.max(axis=1)
    if not 0 < largest.max() <= _LARGEST_WEIGHT:
        return None
    is_live = largest > np.median(largest) * 2.0**-24
    # Whole numbers, and short binary fractions such as a blur's, sum exactly. The filter's transform would round them.
    steps = np.ldexp(weight[is_live], np.maximum(12 - np.frexp(largest[is_live])[1], 0)[:, None, None, None])
    if (steps == np.rint(steps)).all(axis=(1, 2, 3)).any():
        return None
    # A tap that a filter all but ignores, as a causal one does, would get the rounding errors of the others.
    if (magnitudes.max(axis=1).min(axis=1) < largest * _LEAST_PART)[is_live].any():
        return None
    # One level serves all filters. A channel that some of them ignore could hide the contrast in the others.
    relative = sizes[is_live] / largest[is_live, None]
    shares = relative.max(axis=0)
    return np.maximum(shares, _LEAST_SHARE) if (relative >= shares * _LEAST_PART).all() else None


def _filter_points(weight: npt.NDArray[Any], side: int) -> npt.NDArray[Any]:
    matrix, (filters, channels) = _matrices(side)[1], weight.shape[:2]
    both = np.kron(matrix, matrix)
    points = np.empty((len(both), channels, filters), np.float32)
    for channel in range(channels):  # In float64, a little at a time.
        points[:, channel] = both @ weight[:, channel].reshape(filters, 9).T
    return points.reshape(side + 2, side + 2, channels, filters)
