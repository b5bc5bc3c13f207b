"""Describes a ready call on the host to `_launcher.c`, which then makes it with no Python in between."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from genericfunc import hitpath
from targets import memory, transfers
from targets.device import View
from targets.executable import Launch
from targets.host import HOST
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
    work, plan = ready.work, ready.work.plan
    container = work.compiled.results.container
    if (
        plan is None
        or ready.device is not HOST
        or ready.fallback is not None
        or container not in (None, tuple)
    ):
        return None
    launches = [step for step in plan.steps if isinstance(step, Launch)]
    fits = all(
        transfers.has_strides(out, each.strides) for out, each in zip(outs, work.outputs, strict=False)
    )
    if not launches or len(launches) < len(plan.steps) or not fits:
        return None
    kernels = plan.executable.kernels_on(HOST)
    offsets = [0]
    for nbytes in [*(math.prod(shape) * dtype.itemsize for shape, dtype in plan.temporaries), 4]:
        offsets.append(offsets[-1] + nbytes + -nbytes % 64)

    def pooled(shape: Sequence[int], dtype: np.dtype[Any], strides: Sequence[int] | None) -> Any:
        if strides is None and math.prod(shape) * dtype.itemsize < memory.SMALLEST_POOLED:
            return None
        return lambda: HOST.wrap(memory.empty(HOST, shape, dtype, strides))

    return _launcher.Launch(
        outputs=tuple(
            (each.dtype, each.shape, pooled(each.shape, each.dtype, each.strides)) for each in work.outputs
        ),
        is_tuple=container is tuple,
        scratch=tuple(offsets) if plan.temporaries or plan.executable.program.faults else (),
        make_scratch=pooled((offsets[-1],), _BYTE, None),
        steps=tuple((kernels[each.kernel].address, *_arguments(each)) for each in launches),
        parallel_for=kernels[0].parallel_for,
        keeps_gil=plan.cycles() < _BRIEF_CYCLES,
        in_place=sum(1 << place for place in work.compiled.in_place if place < 63),
        report=plan.report,
    )


def _arguments(launch: Launch) -> tuple[int, bytes]:
    """How many of the arguments are arrays, which come first and are given by their places; and all, packed."""
    codes = ["d" if isinstance(each, np.floating) else "q" for each in launch.arguments]
    return sum(type(each) is int for each in launch.arguments), struct.pack("".join(codes), *launch.arguments)
