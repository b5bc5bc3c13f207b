"""Describes a ready call on the host to `_launcher.c`, which then makes it with no Python in between."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from genericfunc import hitpath
from targets import memory, transfers
from targets.device import View
from targets.errors import UnsupportedError
from targets.executable import Launch
from targets.host import HOST
from topi.eager.compiling import Spec
from topi.eager.ready import Ready

try:
    from topi.eager import _launcher
except ImportError:  # The install had no compiler.
    _launcher = None  # type: ignore[assignment]

_BRIEF_CYCLES = 2000  # A kernel that takes fewer keeps the GIL: giving it up would be much of the call.
_BYTE = np.dtype(np.uint8)


def in_front_of(slow: Callable[..., Any], describe: Callable[..., Any]) -> Callable[..., Any]:
    """A callable that asks `describe` once for each signature, and calls `slow` where that gives None."""
    return slow if _launcher is None or not hitpath.COMPILED else _launcher.Table(slow, describe)


def launch_for(ready: Ready, outs: Sequence[View]) -> Any:
    """None for a call that needs Python."""
    compiled, outputs, _, plan = ready.work
    container = compiled.results.container
    if (
        plan is None
        or ready.device is not HOST
        or ready.fallback is not None
        or container not in (None, tuple)
    ):
        return None
    launches = [step for step in plan.steps if type(step) is Launch]
    if not launches or len(launches) < len(plan.steps):
        return None
    for out, each in zip(outs, outputs, strict=False):
        if not transfers.has_strides(out, each.strides):
            return None
    try:
        kernels = plan.executable.kernels_on(HOST)
    except UnsupportedError:
        return None
    scratch: list[int] = []
    if plan.temporaries or plan.executable.program.faults:
        scratch = [0]
        for nbytes in [*(math.prod(shape) * dtype.itemsize for shape, dtype in plan.temporaries), 4]:
            scratch.append(scratch[-1] + nbytes + -nbytes % 64)
    return _launcher.Launch(
        tuple([(each.dtype, each.shape, each.strides, _pooled(each)) for each in outputs]),
        container is tuple,
        tuple(scratch),
        _pooled(Spec((scratch[-1],), _BYTE)) if scratch else None,
        tuple([(kernels[each.kernel].address, each.arguments) for each in launches]),
        kernels[0].parallel_for,
        plan.cycles() < _BRIEF_CYCLES,
        _mask(compiled.in_place),
        plan.report,
    )


def _pooled(spec: Spec) -> Callable[[], Any] | None:
    """What allocates an array that is too large to leave to NumPy."""
    if math.prod(spec.shape) * spec.dtype.itemsize < memory.SMALLEST_POOLED:
        return None
    return lambda: HOST.wrap(memory.empty(HOST, *spec))


@functools.lru_cache(maxsize=256)
def _mask(places: frozenset[int]) -> int:
    return sum(1 << place for place in places if place < 63)
