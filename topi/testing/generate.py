"""Derives harder inputs from an example: other sizes, other values and other layouts."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

import targets
from schedules.ir import dtypes
from targets.reference.formula import Array
from topi.oracle.rounding import limits_of
from topi.testing.cases import MOST_POINTS, Case, SizeGroup, is_ascending
from topi.testing.layouts import PLAIN, Layout

# Each side of every vector, warp and tile width up to 64; then enough for several blocks or threads.
_LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 131, 257, 1031, 0)
# A size that needs a kernel for each length, such as a filter's, gets just a few once it has cost this many.
_MOST_BUILDS, _FEW_LENGTHS = 3, (17, 0)
# For all sizes at once.
_MIXTURES = (
    (5, 7, 3, 9, 11),
    (17, 19, 35, 6, 10),
    (67, 37, 70, 3, 2),
    (16, 32, 48, 8, 4),
    (64, 128, 32, 2, 4),
)


class ValueGenerator:
    """Makes the arrays of derived inputs."""

    def __init__(self, example: Case) -> None:
        self._examples, self._indices = example.arrays, example.definition.indices()
        self._accumulates = example.definition.accumulates
        self.random = np.random.default_rng(0)

    def ordinary(self, place: int, shape: tuple[int, ...]) -> Array:
        example, random = self._examples[place], self.random
        if place in self._indices:
            return self._like_indices(example, shape)
        # Sizes near 1, so that neither a long product overflows nor a missing term hides.
        sizes: Array = 2 ** random.uniform(-1, 1, shape)
        if not dtypes.is_float(example.dtype.name):
            sizes = random.integers(0, 2 if example.dtype.kind == "b" else 10, shape)
        is_positive = example.dtype.kind in "ub" or (example.size > 1 and 0 < example.min() < example.max())
        signs = 1 if is_positive else random.choice([-1, 1], shape)
        return np.asarray(sizes * signs).astype(example.dtype)

    def mixed(self, place: int, array: Array, special: Callable[[str], list[float]], share: float) -> Array:
        """`array`, with about this share of its elements, and at least one, taken from `special`."""
        choices = special(array.dtype.name)
        if place in self._indices or not choices or not array.size:
            return array
        places = self.random.permutation(array.size)[: math.ceil(share * array.size)]
        result = array.copy()
        result.put(places, self.random.permutation(np.array(choices, array.dtype)))  # It repeats them.
        return result

    def extremes(self, dtype: str) -> list[float]:
        if not dtypes.is_float(dtype):
            low, high = dtypes.limits(dtype)
            return [] if dtype == "bool" else [low, low + 1, 0, 1, high // 2 + 1, high - 1, high]
        limits = limits_of(dtype)
        sizes = [0.0, 1e-3, 20.0, 100.0]
        # Whether a sum or a product of the greatest and the least overflows depends on its order.
        if not self._accumulates:
            sizes += [1e-5, 1e4, 1.0, math.inf]
            sizes += map(float, (limits.smallest_subnormal, limits.tiny, limits.max))
        return [*sizes, *(-size for size in sizes)]

    def _like_indices(self, example: Array, shape: tuple[int, ...]) -> Array:
        if shape == example.shape:
            return example
        if not example.size:
            return np.zeros(shape, example.dtype)
        drawn = np.asarray(self.random.choice(example.ravel(), shape))
        return np.sort(drawn) if is_ascending(example) else drawn


def derived(example: Case) -> Iterator[Case]:
    """The example, and then each harder input that the definition accepts."""
    yield example
    # Only after the same call has passed between guards, since here a stray write could end the process.
    yield example.but(has_out=False)
    values, sizes = ValueGenerator(example), example.sizes()
    base = _small(example, sizes, values)
    limit, roomy = max(MOST_POINTS, base.definition.points), None
    for lengths in _other_lengths(base, sizes):
        if case := base.resized(lengths, values.ordinary, limit):
            yield case
            # The first with whole vectors and a tail along some axis.
            roomy = roomy or (case if 17 in lengths.values() else None)
    # A condition may accept the example's sizes alone, so those get the harder values too.
    for sized in filter(None, (base, roomy)):
        yield from filter(None, (case.valid() for case in _with_other_values(sized, values)))
    yield from filter(None, (case.valid() for case in _with_other_layouts(base)))


def _other_lengths(base: Case, sizes: list[SizeGroup]) -> Iterator[dict[SizeGroup, int]]:
    """Yields other lengths. Run each before asking for the next, which shows what it cost."""
    if not sizes:
        return
    # All sizes vary at once, so that one more compile serves most of the rest.
    yield {size: base.length(size) + 2 for size in sizes}
    yield from (dict(zip(sizes, itertools.cycle(lengths))) for lengths in _MIXTURES)
    costs = dict.fromkeys(sizes, 0)
    for length, size in itertools.product(_LENGTHS, sizes):
        if costs[size] < _MOST_BUILDS or length in _FEW_LENGTHS:
            before = _builds()
            yield {size: length}
            costs[size] += _builds() > before
    yield from ({part: base.length(size) + 2} for size in sizes for part in base.parted(size) if part != size)


def _builds() -> int:
    stats = targets.stats()
    return int(stats.compiles + stats.cache_hits)


def _small(example: Case, sizes: list[SizeGroup], values: ValueGenerator) -> Case:
    """Returns the example with ordinary values, and with smaller sizes if it is large."""
    for most in (math.inf, 64, 16, 8):
        lengths = {size: int(most) for size in sizes if example.length(size) > most}
        if case := example.resized(lengths, values.ordinary, MOST_POINTS // 4):
            return case
    return example


def _with_other_values(case: Case, values: ValueGenerator) -> Iterator[Case]:
    def only(*floats: float) -> Callable[[str], list[float]]:
        return lambda dtype: list(floats) if dtypes.is_float(dtype) else []

    every = range(len(case.arrays))
    mixtures = [
        (every, only(*np.arange(-2.5, 3, 0.5)), 1.0),  # Ties, zeros and halves.
        (every, values.extremes, 0.03 if case.definition.accumulates else 0.5),
        (every, values.extremes, 0.1 if case.definition.accumulates else 1.0),
        # Few, and in one input at a time: a NaN hides all that it is summed with.
        *(([at], only(value), 0.02) for value in (math.nan, math.inf, -math.inf) for at in every),
        (every, only(math.nan, math.inf, -math.inf), 0.5),
    ]
    for places, special, share in mixtures:
        arrays = [
            values.mixed(at, x, special, share) if at in places else x for at, x in enumerate(case.arrays)
        ]
        if any(new is not old for new, old in zip(arrays, case.arrays, strict=True)):
            yield case.but(arrays=arrays)


def _with_other_layouts(case: Case) -> Iterator[Case]:
    """Yields the case in other layouts. Each but the first two costs a compile."""
    ranks = [array.ndim for array in case.arrays]
    transposed = [Layout(order=tuple(reversed(range(rank)))) if rank > 1 else PLAIN for rank in ranks]
    repeated = [Layout(steps=(0, *[1] * (rank - 1))) if rank else PLAIN for rank in ranks]
    mixtures = [
        [PLAIN for _ in ranks],
        [Layout(offset=1 + 2 * place) for place in range(len(ranks))],
        transposed,
        [Layout(steps=(*[-1] * (rank - 1), -2)) if rank else PLAIN for rank in ranks],
        [Layout(order=(0, *range(2, rank), 1)) if rank > 3 else Layout(padding=3) for rank in ranks],
        [*transposed[:-1], *repeated[-1:]],
    ]
    for layouts in dict.fromkeys(map(tuple, mixtures)) if ranks else ():
        yield case.but(layouts=layouts)
