"""The sizes that the CPU's schedules work to, whichever of them a target's facts leave out."""

from collections.abc import Iterable

from schedules import dtypes
from targets import Facts
from targets.cpu.hardware import USUAL_CACHES


def lanes_for(types: Iterable[str], facts: Facts) -> int:
    """How many of the widest of these types one vector holds. Indices do not count."""
    widths = [dtypes.bits(dtypes.widened(dtype)) for dtype in types if dtype != dtypes.INDEX]
    return max(facts.vector_bytes * 8 // max(widths, default=32), 1)


def last_cache(facts: Facts) -> int:
    """The bytes of the largest cache."""
    return (facts.cache_bytes or USUAL_CACHES)[-1]


def second_cache(facts: Facts) -> int:
    """The bytes of the second-level cache, or of the only one."""
    return (facts.cache_bytes or USUAL_CACHES)[:2][-1]
