"""A GPU's facts, with the limits that its target sets."""

import attrs

from genericfunc import Target, generic_func
from targets import Facts

_LIMITS = ("max_num_threads", "thread_warp_size", "max_shared_memory_per_block")


def facts_for(
    target: Target, measured: Facts | None, usual_features: frozenset[str], max_parameter_bytes: int
) -> Facts:
    """From the target's options, else from its hardware if that was measured, else from its kind's defaults."""
    known = measured or Facts(
        features=usual_features,
        max_parameter_bytes=max_parameter_bytes,
        **{name: target.attrs[name] for name in _LIMITS},
    )
    asked = {name: target.options[name] for name in ("model", *_LIMITS) if name in target.options}
    return attrs.evolve(known, **asked)


@generic_func("targets.gpu.has_atomics")
def has_atomics() -> bool:
    """Whether the target's dialect has the snippets that `schedules.loops.Builder.atomic` calls.

    They are ``add`` of 32 and 64 bits, and ``minimum`` and ``maximum`` of 32, in ``global`` and ``shared`` memory.
    """
    return False
