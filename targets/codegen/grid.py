"""The limits of a launch."""

import math
from collections.abc import Sequence

from schedules import ScheduleError
from targets.backend import Facts

GRID_LIMITS = {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}
"""No grid is launched larger. A kernel that may need more blocks has each take several trips."""
_DEEPEST_BLOCK = 64


def check_memory(label: str, kind: str, needed: int, limit: int) -> None:
    """Raises `schedules.ScheduleError` if the kernel `label` needs more bytes of some `kind` than `limit`."""
    if needed > limit:
        raise ScheduleError(
            f"{label!r} needs {needed:,} bytes of {kind}, and the limit is {limit:,}. Attach its stages to "
            "loops further in, or use smaller tiles."
        )


def check_block(label: str, block: Sequence[int], facts: Facts) -> None:
    """Raises `schedules.ScheduleError` if the target does not allow a block of these sizes."""
    if math.prod(block) > facts.max_num_threads or block[2] > _DEEPEST_BLOCK:
        raise ScheduleError(
            f"{label!r} binds {' x '.join(map(str, block))} threads in a block, and the target allows "
            f"{facts.max_num_threads} in all, with {_DEEPEST_BLOCK} along z. Split the loops further."
        )
