"""Makes a failing input as small and as plain as it can be while it still fails."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from targets.reference.formula import Array
from topi.testing.cases import Case, SizeGroup
from topi.testing.layouts import PLAIN
from topi.testing.runner import Outcome

_MOST_RUNS = 400
_ALL_TRIED_BELOW = 66


def shrunk(case: Case, failure: Outcome, run: Callable[[Case], Outcome]) -> tuple[Case, Outcome]:
    runs, sizes = 0, [part for size in case.sizes() for part in case.parted(size)]
    for simpler in (_plainer, lambda case: _smaller(case, sizes), _duller):
        progress = True
        while progress:
            progress = False
            for candidate in filter(None, simpler(case)):
                if (runs := runs + 1) > _MOST_RUNS:
                    return case, failure
                if (found := run(candidate)).problem is not None:
                    case, failure, progress = candidate, found, True
                    break
    return case, failure


def _plainer(case: Case) -> Iterator[Case]:
    for place, layout in enumerate(case.layouts):
        if layout != PLAIN:
            yield case.but(layouts=(*case.layouts[:place], PLAIN, *case.layouts[place + 1 :]))


def _smaller(case: Case, sizes: list[SizeGroup]) -> Iterator[Case | None]:
    for size in sizes:
        now = case.length(size)
        # Not by halving alone: a fault in a tail comes and goes with the length.
        lengths = [*range(1, min(now, _ALL_TRIED_BELOW)), now // 2, now * 3 // 4, now - 1]
        for length in dict.fromkeys(length for length in lengths if 0 < length < now):
            for from_end in (False, True) if case.arrays and length in (1, now // 2, now - 1) else (False,):
                yield case.resized({size: length}, functools.partial(_cut, case, from_end))


def _cut(case: Case, from_end: bool, place: int, shape: tuple[int, ...]) -> Array:
    pairs = zip(case.arrays[place].shape, shape, strict=True)
    part = tuple(slice(old - new, None) if from_end else slice(new) for old, new in pairs)
    return np.array(case.arrays[place][part])


def _duller(case: Case) -> Iterator[Case | None]:
    """Yields cases with ones in place of some values, to find those that do not matter."""
    indices = case.definition.indices()
    for place, array in enumerate(case.arrays):
        others = np.flatnonzero(array != 1)
        if place in indices or not others.size:
            continue
        for parts in sorted({1, 2, min(others.size, 8)}):
            width = math.ceil(others.size / parts)
            for start in range(0, others.size, width):
                duller = array.copy()
                duller.reshape(-1)[others[start : start + width]] = 1
                yield case.but(arrays=[*case.arrays[:place], duller, *case.arrays[place + 1 :]]).valid()
