"""Winograd's convolution with a small filter, which trades most multiplications for additions and larger weights.

Along one or two axes, a tile of the input and the filter are both evaluated at a few points, multiplied there, and
interpolated back to several outputs. The weights are constants of a module, so their part is done once. Taps along
any other axis are summed with the channels.

That mixes all of a tile's inputs into each output, where they cancel only to within rounding of the largest. So a
tile whose pixels differ much in size, or are not finite, is also computed directly, and that result is taken.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from genericfunc.resolution import Refusal
from schedules import knob, te
from schedules.analysis import arithmetic_cycles
from schedules.analysis.constants import ConstantOp, Floats, precomputed
from schedules.generic.inlining import STORED
from schedules.ir.cost import BYTES_A_CYCLE
from schedules.schedule.relations import unflattened
from targets.backend import facts
from topi.ops.rows import Term
from topi.ops.stages import made, switch
from topi.ops.windows import Window, channels_last, inside, places, positions

_POINTS = {4: (0, 1, -1), 6: (0, 1, -1, 2, -2)}
"""The interpolation points, by their number. Infinity is the last of both."""
_FEWEST_CHANNELS = 16
_MOST_AXES = 2  # The errors of the axes multiply.
_WIDEST_CONTRAST = 16  # Between the pixels of a tile. In ResNet-50, photographs give up to 7.
# With these, nothing that the transforms make can overflow.
_LARGEST_LEVEL, _LEAST_SHARE, _LARGEST_WEIGHT = 2.0**40, 2.0**-20, 2.0**20
_LEAST_PART = 2.0**-10  # Below this part of the rest, a filter counts as ignoring a tap or a channel.
# Of the direct method's time. The weights are kept in both forms, and tiles must be checked.
_WORTHWHILE = 0.8
_LARGE_WEIGHTS, _CACHED_POINTS = 3 << 19, 16 << 20  # Bytes.
# For one core.
_WEIGHT_BYTES_A_CYCLE, _TRANSFORM_CYCLES_A_VECTOR = 3, 5  # The second is for each axis.


@functools.cache
def _matrices(count: int, taps: int) -> tuple[Floats, Floats, Floats]:
    """The transforms of the input, the filter and the output. Only the filter's has fractions."""
    points = _POINTS[count]

    def powers(terms: int) -> Floats:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scales = np.array([*(math.prod(a - b for b in points if b != a) for a in points), 1])[:, None]
    return np.rint(np.linalg.inv(powers(count)).T * scales), powers(taps) / scales, powers(count - taps + 1).T


def _mixed(matrix: Floats, row: te.Expr, values: Sequence[te.Expr]) -> te.Expr:
    """``matrix[row] @ values``, as a choice among sums with no zeros in them."""
    terms = (
        [v * float(by) if by != 1 else v for by, v in zip(line, values, strict=True) if by] for line in matrix
    )
    return switch(row, [sum(others, first) for first, *others in terms])


def _transformed(matrices: Sequence[Floats], rows: Sequence[te.Expr], element: Term) -> te.Expr:
    """Applies a matrix along each index of `element`."""
    if not matrices:
        return element()
    lines = (
        _transformed(matrices[:-1], rows[:-1], lambda *at, last=last: element(*at, last))
        for last in range(matrices[-1].shape[1])
    )
    return _mixed(matrices[-1], rows[-1], list(lines))


_EXTREMES = te.comm_reducer(
    lambda a, b: (te.minimum(a[0], b[0]), te.maximum(a[1], b[1])), lambda *_: (math.inf, 0.0), "extremes"
)


@attrs.frozen(eq=False)
class Correlation:
    """Windows that slide over `x`, of (batch, channels, *space), and the constant `weight` behind their filters."""

    x: te.Tensor
    weight: te.Tensor
    windows: Sequence[Window]
    filters: int
    prepare: Callable[[Floats], Floats] = np.asarray
    """Makes the filters, of (filters, channels, *window), from the weight's data."""

    def refusal(self) -> Refusal | None:
        """Why the direct method is to be kept."""
        assert isinstance(self.weight.op, ConstantOp)
        sizes = (*self.x.shape[1:], *(size for window in self.windows for size in window))
        is_suited = (
            facts().vector_bytes
            and all(type(size) is int for size in sizes)
            and min(self.filters, int(self.x.shape[1])) >= _FEWEST_CHANNELS
            and self.x.dtype == self.weight.dtype == "float32"
            # With more padding, some outputs read no pixel at all.
            and all(
                0 <= end < window.span for window in self.windows for end in (window.before, window.after)
            )
        )
        if not is_suited or _best_points(self) is None:
            return Refusal("it is not estimated to be faster")
        is_safe = _shares(self.prepare(self.weight.op.data)) is not None
        return None if is_safe else Refusal("the direct method is more exact for these weights")

    def sums(self) -> Term:
        """Gives an output, from its sample, its filter and its place."""
        count = _best_points(self)
        assert count is not None
        return _Tiles(self, count).sums()


def _best_points(call: Correlation) -> int | None:
    """The number of points with the fewest estimated cycles, or None if the direct method is about as fast."""
    lanes, channels = facts().vector_bytes // 4, int(call.x.shape[1])
    images = call.x.shape[0] if type(call.x.shape[0]) is int else 1

    def cycles(count: int) -> float:
        tiling = _Tiles(call, count)
        tiles, points = images * math.prod(tiling.tiles), count ** len(tiling.axes)
        weights = points * math.prod(tiling.plain_taps) * channels * call.filters
        vectors = tiles * points * (channels + call.filters) / lanes * len(tiling.axes)
        products = max(arithmetic_cycles(tiles * weights, lanes), 4 * weights / _WEIGHT_BYTES_A_CYCLE)
        # With large weights, blocks that stay in the cache have too few tiles, and the points go through memory.
        moved = 4 * tiles * points * (channels + 2 * call.filters) * bool(tiling.axes)
        spills = 4 * weights > _LARGE_WEIGHTS and moved > _CACHED_POINTS
        return float(products + vectors * _TRANSFORM_CYCLES_A_VECTOR + spills * moved * 2 / BYTES_A_CYCLE)

    counts = [count for count in _POINTS if _Tiles(call, count).axes]
    best = min(counts, key=cycles, default=0)
    return knob("winograd points", [best if cycles(best) <= _WORTHWHILE * cycles(0) else 0, *counts]) or None


class _Tiles:
    """The stages for tiles of `count` points. All have their channels last, since vectors run along those."""

    def __init__(self, call: Correlation, count: int) -> None:
        self.call, self.count, windows = call, count, call.windows
        fitting = [at for at, w in enumerate(windows) if 1 < w.size < count and w.stride == w.dilation == 1]
        self.axes = fitting[-_MOST_AXES:]
        """The axes that are transformed."""
        self.sides = [count - int(w.size) + 1 if at in self.axes else 1 for at, w in enumerate(windows)]
        self.plain_taps = [1 if at in self.axes else int(w.size) for at, w in enumerate(windows)]
        self.tiles = [
            -(-int(size) // side) for size, side in zip(positions(call.x, windows), self.sides, strict=True)
        ]

    def sums(self) -> Term:
        call, rank = self.call, len(self.sides)
        windows = [
            window._replace(after=window.extent(tiles * side) + window.after - size)
            if at in self.axes
            else window
            for at, (window, tiles, side, size) in enumerate(
                zip(call.windows, self.tiles, self.sides, call.x.shape[2:], strict=True)
            )
        ]
        source = channels_last(call.x, windows)
        uneven = self._uneven(source)
        products, direct = self._products(self._points(source)), self._directly(source, uneven)

        def at_point(n: te.Expr, *at: te.Expr) -> te.Expr:
            tile, within, f = at[:-1:2], at[1:-1:2], at[-1]
            rows = [within[axis] for axis in self.axes]
            value = _transformed(self._matrices(2), rows, lambda *point: products(n, *tile, *point, f))
            return te.if_then_else(uneven(n, *tile), direct(n, *at), value)

        outputs = made("tiles", direct.shape, at_point, STORED)

        def element(n: te.Expr, f: te.Expr, *place: te.Expr) -> te.Expr:
            pairs = (
                (place[axis] // self.sides[axis], place[axis] % self.sides[axis]) for axis in range(rank)
            )
            return outputs(n, *itertools.chain(*pairs), f)

        return element

    def _matrices(self, which: int) -> list[Floats]:
        return [_matrices(self.count, int(self.call.windows[axis].size))[which] for axis in self.axes]

    def _constant(
        self, name: str, shape: Sequence[int], function: Callable[[Floats], Floats | None]
    ) -> te.Tensor:
        return precomputed(
            name, shape, functools.partial(_after, self.call.prepare, function), self.call.weight
        )

    def _points(self, source: te.Tensor) -> te.Tensor:
        """Transforms the input to (batch, *tiles, *points, channels). Other axes stay as they are."""
        rank, (batch, channels, *space) = len(self.sides), source.shape

        def at_point(n: te.Expr, *at: te.Expr) -> te.Expr:
            def pixel(*offsets: int) -> te.Expr:
                within = dict(zip(self.axes, offsets, strict=True))
                return source(
                    n, at[-1], *(at[axis] * self.sides[axis] + within.get(axis, 0) for axis in range(rank))
                )

            return _transformed(self._matrices(0), at[rank:-1], pixel)

        tiles = [self.tiles[axis] if axis in self.axes else space[axis] for axis in range(rank)]
        return made("points", (batch, *tiles, *[self.count] * len(self.axes), channels), at_point, STORED)

    def _products(self, points: te.Tensor) -> te.Tensor:
        call, rank, channels = self.call, len(self.sides), int(points.shape[-1])
        grid = [self.count] * len(self.axes)
        transform = functools.partial(_filter_points, matrices=self._matrices(1), axes=self.axes)
        filters = self._constant("filters", [*grid, *self.plain_taps, channels, call.filters], transform)

        def at_point(n: te.Expr, *at: te.Expr) -> te.Expr:
            along = [te.reduce_axis((0, size), f"r{axis}") for axis, size in enumerate(self.plain_taps)]
            c, point = te.reduce_axis((0, channels), "c"), at[rank:-1]
            term = points(n, *places(call.windows, at[:rank], along), *point, c) * filters(
                *point, *along, c, at[-1]
            )
            return te.sum(term, [*along, c])

        return made("products", (points.shape[0], *self.tiles, *grid, call.filters), at_point)

    def _uneven(self, source: te.Tensor) -> te.Tensor:
        """Whether each tile needs the direct method. A pixel's level is the most that any channel of it can add."""
        call, (batch, channels, *space) = self.call, source.shape
        shares, c = self._constant("shares", [int(channels)], _shares), te.reduce_axis((0, channels), "c")
        levels = made("levels", (batch, *space), lambda n, *at: te.max(abs(source(n, c, *at)) * shares(c), c))

        def extremes(least: te.Tensor, most: te.Tensor, axes: Sequence[int]) -> Sequence[te.Tensor]:
            """Over the pixels of a tile along these axes. Padding is left out."""

            def at_point(n: te.Expr, *at: te.Expr) -> object:
                place, along, is_pixel = list(at), [], []
                for axis in axes:
                    window, size = (
                        call.windows[axis],
                        self.count if axis in self.axes else self.plain_taps[axis],
                    )
                    along.append(te.reduce_axis((0, size), f"r{axis}"))
                    place[axis] = at[axis] * self.sides[axis] * window.stride + along[-1] * window.dilation
                    is_pixel.append(inside(place[axis] - window.before, call.x.shape[2 + axis]))
                return _EXTREMES(
                    (te.if_then_else(te.all(*is_pixel), least(n, *place), math.inf), most(n, *place)), along
                )

            shape = [self.tiles[axis] if axis in axes else size for axis, size in enumerate(least.shape[1:])]
            found: Sequence[te.Tensor] = te.compute((batch, *shape), at_point, "extremes")
            return found

        # The last axis comes last, since vectors run along it until then.
        *outer, last = range(len(space))
        least, most = extremes(levels, levels, outer) if outer else (levels, levels)
        least, most = extremes(least, most, [last])

        def is_uneven(*at: te.Expr) -> te.Expr:
            return ~(most(*at) <= te.minimum(least(*at) * _WIDEST_CONTRAST, _LARGEST_LEVEL))

        return made("uneven", least.shape, is_uneven, STORED)

    def _directly(self, source: te.Tensor, uneven: te.Tensor) -> te.Tensor:
        """As (batch, tile and place in it for each axis, filters). Even tiles take no terms."""
        call = self.call
        sizes = [te.const(size) for size in (*(window.size for window in call.windows), source.shape[1])]
        terms = math.prod(map(int, sizes))
        taps = self._constant("taps", [terms, call.filters], _taps)

        def at_point(n: te.Expr, *at: te.Expr) -> te.Expr:
            tile, within = at[:-1:2], at[1:-1:2]
            k = te.reduce_axis((0, te.if_then_else(uneven(n, *tile), terms, 0)))
            *along, c = unflattened(k, sizes)
            outputs = [i * side + j for i, side, j in zip(tile, self.sides, within, strict=True)]
            return te.sum(source(n, c, *places(call.windows, outputs, along)) * taps(k, at[-1]), k)

        shape = itertools.chain(*zip(self.tiles, self.sides, strict=True))
        return made("direct", (source.shape[0], *shape, call.filters), at_point)


def _after(
    first: Callable[[Floats], Floats], second: Callable[[Floats], Floats | None], data: Floats
) -> Floats | None:
    return second(first(data))


def _taps(weight: Floats) -> Floats:
    return np.moveaxis(weight, (1, 0), (-2, -1)).reshape(-1, weight.shape[0])


def _shares(weight: Floats) -> Floats | None:
    """How much each channel counts in the filters. None if the direct method would be more exact on even tiles too."""
    # NumPy is slow to reduce a short last axis, so the taps come first.
    weight = weight.reshape(*weight.shape[:2], -1)
    magnitudes = np.abs(np.moveaxis(weight, 2, 0), order="C")
    sizes = magnitudes.max(axis=0)
    largest = sizes.max(axis=1)
    if not 0 < largest.max() <= _LARGEST_WEIGHT:
        return None
    is_live = largest > np.sort(largest)[len(largest) // 2] * 2.0**-24
    # Whole numbers, and short binary fractions such as a blur's, sum exactly. The filter's transform would round them.
    suspects, shifts = np.flatnonzero(is_live), np.maximum(12 - np.frexp(largest)[1], 0)[:, None, None]
    for channels in (1, None):  # The first channel clears nearly every filter.
        steps = np.ldexp(weight[suspects, :channels], shifts[suspects])
        suspects = suspects[(steps == np.rint(steps)).all(axis=(1, 2))]
    # A tap that a filter all but ignores, as a causal one does, would get the rounding errors of the others.
    if suspects.size or (magnitudes.max(axis=2).min(axis=0) < largest * _LEAST_PART)[is_live].any():
        return None
    # One level serves all filters. A channel that some of them ignore could hide the contrast in the others.
    relative = sizes[is_live] / largest[is_live, None]
    shares = relative.max(axis=0)
    return np.maximum(shares, _LEAST_SHARE) if (relative >= shares * _LEAST_PART).all() else None


def _filter_points(weight: Floats, matrices: Sequence[Floats], axes: Sequence[int]) -> Floats:
    """As (*points, *taps of the other axes, channels, filters), in which a transformed axis has one tap."""
    (filters, channels, *window), matrix = weight.shape, functools.reduce(np.kron, matrices)
    taps = [1 if axis in axes else size for axis, size in enumerate(window)]
    moved = np.moveaxis(weight, (1, *(axis + 2 for axis in axes), 0), (*range(len(axes) + 1), -1))
    points = np.empty((len(matrix), math.prod(taps), channels, filters), np.float32)
    for channel in range(channels):  # In float64, a little at a time.
        points[:, :, channel] = (matrix @ moved[channel].reshape(matrix.shape[1], -1)).reshape(
            len(matrix), -1, filters
        )
    return points.reshape(*map(len, matrices), *taps, channels, filters)
