"""Questions about element types, which are named by strings such as ``float32`` and, for a vector, ``float32x8``.

`INDEX` names the weak type of sizes and indices, and `HALVES` the two 16-bit floats.
"""

from schedules.ir.dtypes import (
    HALVES,
    INDEX,
    bits,
    is_float,
    is_integer,
    is_unsigned,
    lane,
    lanes,
    named,
    to_numpy,
    vector,
    widened,
)

__all__ = [
    "HALVES", "INDEX", "bits", "is_float", "is_integer", "is_unsigned", "lane", "lanes", "named", "to_numpy",
    "vector", "widened",
]  # fmt: skip
