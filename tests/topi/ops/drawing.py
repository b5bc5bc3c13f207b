"""Draws the arrays of a row's example: odd sizes, awkward values and every layout, from a seed."""

import math
import random

import ml_dtypes
import numpy as np

from tests.topi.ops.rows import FLOATS

SIZES = (0, 1, 1, 2, 2, 3, 3, 5, 5, 7, 7, 17, 33)
LAYOUTS = ("contiguous", "contiguous", "fortran", "permuted", "offset", "stepped", "reversed", "broadcast")


class Draw:
    """`low` is included in a range and `high` is not; an empty range gives `low`."""

    def __init__(self, dtype, seed, *, accumulates=False):
        self.dtype, self.random = dtype, random.Random(seed)
        self._numbers = np.random.default_rng(self.random.getrandbits(64))
        self._accumulates = accumulates

    def shape(self, least_rank=0, most_rank=3, least_size=0):
        rank = max(self.random.randint(least_rank, most_rank) for _ in range(2))
        sizes = [size for size in SIZES if size >= least_size] or [least_size]
        return tuple(self.random.choice(sizes) for _ in range(rank))

    def array(self, shape, dtype=None, low=None, high=None):
        shape, dtype = tuple(shape), np.dtype(dtype or self.dtype)
        values = self._floats if dtype.name in FLOATS else self._integers
        return self.laid_out(values(math.prod(shape), dtype, low, high).reshape(shape))

    def laid_out(self, values, layouts=LAYOUTS):
        """`values` in a random layout. Only ``broadcast`` changes them, by repeating some."""
        shape, layout = values.shape, self.random.choice(layouts)
        if layout == "contiguous" or not shape:
            return values
        axis = self.random.randrange(len(shape))
        if layout == "broadcast":
            return np.broadcast_to(values[(slice(None),) * axis + (slice(1),)], shape)
        if layout == "fortran":
            return np.asfortranarray(values)
        if layout == "permuted":
            order = self.random.sample(range(len(shape)), len(shape))
            return values.transpose(order).copy().transpose(np.argsort(order))
        size = shape[axis]
        room, part = {
            "offset": (size + 1, slice(1, None)),
            "stepped": (3 * size, slice(1, None, 3)),
            "reversed": (size, slice(None, None, -1)),
        }[layout]
        whole = np.ones((*shape[:axis], room, *shape[axis + 1 :]), values.dtype)
        view = whole[(slice(None),) * axis + (part,)]
        view[...] = values
        return view

    def _floats(self, count, dtype, low, high):
        if low is not None or high is not None:
            low, high = high - 8 if low is None else low, low + 8 if high is None else high
            return self._numbers.uniform(low, high, count).astype(dtype)
        values = self._numbers.normal(0, 2, count)
        info = ml_dtypes.finfo(dtype)
        sizes = [0, 0.5, 1, 2.5, float(info.smallest_subnormal), float(info.tiny), math.inf]
        # Whether a sum of the greatest numbers overflows depends on its order, so it has no one right answer.
        sizes += [] if self._accumulates else [float(info.max)]
        return self._with_edges(values, [*sizes, *(-float(size) for size in sizes), math.nan]).astype(dtype)

    def _integers(self, count, dtype, low, high):
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        first = -9 if low is None else math.ceil(low)
        end = max(first + 9, 10) if high is None else math.ceil(high)
        first = min(max(first, least), most)
        values = self._numbers.integers(first, min(max(end - 1, first), most), count, dtype, endpoint=True)
        if low is not None or high is not None or dtype.kind == "b":
            return values
        return self._with_edges(values, [least, least + 1, most // 2 + 1, most - 1, most])

    def _with_edges(self, values, edges):
        # In an accumulation one NaN hides all else, so most such arrays have none.
        share = self.random.choice((0, 0, 0.02) if self._accumulates else (0.1, 0.4))
        chosen = self._numbers.random(values.size) < share
        values[chosen] = self._numbers.choice(np.array(edges, values.dtype), chosen.sum())
        return values
