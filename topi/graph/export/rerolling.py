"""Finds the loops again in the launches of a scan, so that exported C need not write each one out."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from targets.runtime.executable import Launch


def loops_in(launches: Iterable[Launch]) -> Iterator[tuple[list[Launch], list[list[int]], int]]:
    """Runs of a scan's rounds in which integers rise evenly: the first round, the slopes and the count."""
    rounds = _rounds(launches)
    current = next(rounds, None)
    while current is not None:
        first, slopes, times = current, [[0] * len(each.arguments) for each in current], 1
        for following in itertools.chain(rounds, [None]):
            found, current = _slopes(current, following), following
            if found is None or (times > 1 and found != slopes):
                break
            slopes, times = found, times + 1
        yield first, slopes, times


def _rounds(launches: Iterable[Launch]) -> Iterator[list[Launch]]:
    gathered: list[Launch] = []
    for each in launches:
        if gathered and each.kernel <= gathered[-1].kernel:
            yield gathered
            gathered = []
        gathered.append(each)
    if gathered:
        yield gathered


def _slopes(before: Sequence[Launch] | None, after: Sequence[Launch] | None) -> list[list[int]] | None:
    """None if the two rounds differ in more than integers that a loop can step through without overflow."""
    if before is None or after is None or [each.kernel for each in before] != [each.kernel for each in after]:
        return None
    found: list[list[int]] = []
    for old, new in zip(before, after, strict=True):
        found.append([])
        for a, b in zip(old.arguments, new.arguments, strict=True):
            if (
                isinstance(a, np.integer)
                and isinstance(b, np.integer)
                and max(abs(int(a)), abs(int(b))) < 1 << 62
            ):
                found[-1].append(int(b) - int(a))
            elif repr(a) == repr(b):
                found[-1].append(0)
            else:
                return None
    return found
