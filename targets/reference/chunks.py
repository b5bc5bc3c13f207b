"""Cuts the loops of a stage into chunks of bounded size.

A chunk has one dimension for each spatial axis. The axes that are reduced, or taken in order, share one more
in front of those, along which their points lie in row-major order.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from schedules.te import Axis, ComputeOp
from targets.reference.formula import Formula, Points

_MOST_POINTS = 1 << 17  # In one chunk: enough to hide Python's share of the time, and near a cache's size.
_MOST_VALUES = 1 << 22  # In all the arrays that a formula holds at once.
_TYPICAL_EXTENT = 256  # Stands for one that varies, until the tile is chosen and it can be measured.


class Chunks:
    """The loops of `op`, for a formula that holds `width` values at once."""

    def __init__(self, op: ComputeOp, points: Points, width: int) -> None:
        self._spatial, self._ordered = op.axis, op.reduce_axis
        self._bounds = [Formula([axis.start, axis.extent]) for axis in self._ordered]
        self._extents = [int(extent) for extent in Formula(axis.extent for axis in self._spatial)(points)]
        self._room = max(min(_MOST_POINTS, _MOST_VALUES // width), 1)
        length = math.prod(
            _TYPICAL_EXTENT if _varies(axis) else max(int(Formula([axis.extent])(points)[0]), 1)
            for axis in self._ordered
        )
        # Near-cubes, so that an operand which lacks an axis is gathered once for many points.
        sides = [length, *(max(extent, 1) for extent in self._extents)]
        while math.prod(sides) > self._room:
            longest = sides.index(max(sides))
            sides[longest] = -(-sides[longest] // 2)
        self._sides = sides[1:]

    def tiles(self, points: Points) -> Iterator[tuple[tuple[slice, ...], Points]]:
        """Boxes that cover the spatial axes, with their points."""
        cuts = (
            [slice(start, min(start + side, extent)) for start in range(0, extent, side)]
            for extent, side in zip(self._extents, self._sides, strict=True)
        )
        for box in itertools.product(*cuts):
            grids = np.ix_(*(np.arange(cut.start, cut.stop, dtype=np.int64) for cut in box))
            shape = tuple(cut.stop - cut.start for cut in box)
            yield box, points.binding(dict(zip(self._spatial, grids, strict=True)), shape)

    def runs(self, tile: Points) -> Iterator[Points]:
        """The points of the other axes over `tile`. Where their ranges vary, short ones are padded."""
        lengths: list[int] = []
        for axis, bounds in zip(self._ordered, self._bounds, strict=True):
            if axis.extent.reads or not axis.extent.variables.isdisjoint(self._ordered):
                lengths.append(_longest(bounds, self._padded(tile, lengths)))
            else:
                lengths.append(max(int(Formula([axis.extent])(tile)[0].max()), 0))
        return self._padded(tile, lengths)

    def _padded(self, tile: Points, lengths: Sequence[int]) -> Iterator[Points]:
        """The points of as many axes as there are `lengths`."""
        total, step = math.prod(lengths), self._room // math.prod(tile.shape)
        for first in range(0, total, step):
            rest = np.arange(first, min(first + step, total), dtype=np.int64)
            points = tile.binding({}, (len(rest), *tile.shape))
            rest = rest.reshape(-1, *[1] * len(tile.shape))
            offsets = []
            for length in reversed(lengths):
                rest, offset = np.divmod(rest, length)
                offsets.append(offset)
            for axis, bounds, offset in zip(self._ordered, self._bounds, reversed(offsets), strict=False):
                start, extent = bounds(points)
                points = points.binding({axis: start + offset}).where(offset < extent)
            yield points


def _varies(axis: Axis) -> bool:
    return axis.extent.reads or any(isinstance(variable, Axis) for variable in axis.extent.variables)


def _longest(bounds: Formula, runs: Iterable[Points]) -> int:
    longest = 0
    for points in runs:
        _, extent = bounds(points)
        longest = max(longest, int((extent if points.live is None else extent * points.live).max()))
    return longest
