"""Winograd's 3 x 3 convolution, which trades most multiplications for additions and larger weights.

A tile of ``side + 2`` inputs each way and the filter are both evaluated at a few points, multiplied there, and
interpolated back to ``side`` outputs. With constant weights, their part is done once.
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
from schedules.ir.cost import modest
from schedules.ir.promotion import convert
from targets.machine import facts
from topi.graph.ir import Graph, Node, Value
from topi.graph.matching import Matcher
from topi.graph.recording import constant
from topi.graph.simplifying import remove_dead_code
from topi.ops import activations, convolution, linalg, views
from topi.ops.attributes import for_each_axis
from topi.ops.declaring import internal
from topi.ops.windows import Window, padded

_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
"""For each side of a tile. Infinity is the last point of both."""
_FEWEST_CHANNELS = 16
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
def _to_points(x: te.Tensor, side: int, before: Sequence[int], tiles: Sequence[int]) -> te.Tensor:
    """From (batch, channels, height, width) to (batch, tiles down, tiles across, point, point, channels)."""
    side, axes = int(side), zip(x.shape[2:], before, tiles, strict=True)
    wide = padded(
        x, [Window(3, 1, 1, start, count * side + 2 - size - start) for size, start, count in axes], 0
    )
    # With the channels last, however the input lies, since vectors run along them.
    shape = wide.shape[0], *wide.shape[2:], wide.shape[1]
    source = te.compute(shape, lambda n, y, z, c: wide(n, c, y, z), "channels_last", tag=STORED)

    def at_point(n: Any, y: Any, z: Any, i: Any, j: Any, c: Any) -> Any:
        return _both_ways(_matrices(side)[0], i, j, lambda a, b: source(n, y * side + a, z * side + b, c))

    return views.made("points", (x.shape[0], *tiles, side + 2, side + 2, x.shape[1]), at_point)


@internal
def _from_points(products: te.Tensor, bias: te.Tensor | None) -> te.Tensor:
    """To (batch, tiles down, row, tiles across, column, channels)."""
    batch, down, across, points, _, channels = products.shape
    side = int(points) - 2

    def at_point(n: Any, y: Any, i: Any, z: Any, j: Any, c: Any) -> Any:
        value = _both_ways(_matrices(side)[2], i, j, lambda a, b: products(n, y, z, a, b, c))
        return value if bias is None else value + bias(c)

    return views.made("tiles", (batch, down, side, across, side, channels), at_point)


def _best_side(x: Value, filters: int, space: Sequence[int]) -> int | None:
    """By the estimated cycles for one image; None if the direct convolution takes the fewest."""
    lanes, channels = facts().vector_bytes // 4, x.shape[1]
    images = 1 if type(x.shape[0]) is not int else modest(convert(x.shape[0]))

    def cycles(side: int | None) -> float:
        tiles = images * math.prod(-(-size // (side or 1)) for size in space)
        points = 9 if side is None else (side + 2) ** 2
        weights = points * channels * filters
        transforms = (
            0 if side is None else tiles * points * (channels + filters) / lanes * _TRANSFORM_CYCLES_A_VECTOR
        )
        return max(tiles * weights / (2 * lanes), 4 * weights / _WEIGHT_BYTES_A_CYCLE) + transforms  # type: ignore[no-any-return]

    return min((None, *_POINTS), key=cycles)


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
        before = tuple(each[0] if isinstance(each, tuple | list) else each for each in ends)
        points = _to_points(x, side, before, tuple(-(-size // side) for size in space))
        products = linalg.einsum(
            "nyzijc,ijcf->nyzijf",
            points,
            constant(f"{weight.name}.points", _filter_points(weight.constant, side)),
        )
        result = untiled(tiles := _from_points(products, call["bias"]), space)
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
        and bool(np.isfinite(weight.constant).all())
    )


def _filter_points(weight: npt.NDArray[Any], side: int) -> npt.NDArray[Any]:
    matrix, (filters, channels) = _matrices(side)[1], weight.shape[:2]
    both = np.kron(matrix, matrix)
    points = np.empty((len(both), channels, filters), np.float32)
    for channel in range(channels):  # In float64, a little at a time.
        points[:, channel] = both @ weight[:, channel].reshape(filters, 9).T
    return points.reshape(side + 2, side + 2, channels, filters)
