"""Describes a ready call on the host to `_launcher.c`, which then makes it with no Python in between."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from genericfunc import hitpath
from targets.errors import UnsupportedError
from targets.runtime import memory, transfers
from targets.runtime.device import View
from targets.runtime.executable import Launch
from targets.runtime.host import ALIGNMENT, HOST, HostKernel
from topi.core import csr
from topi.core.arguments import Arguments
from topi.dispatch.prepared import PreparedCall
from topi.dispatch.specialize import Spec

try:
    from topi.dispatch import _launcher
except ImportError:  # The install had no compiler.
    _launcher = None  # type: ignore[assignment]

_BRIEF_CYCLES = 2000  # A kernel that takes fewer keeps the GIL: giving it up would be much of the call.
_BYTE = np.dtype(np.uint8)
ABSOLUTE, SCRATCH, STATUS, FIRST_ARRAY = range(4)
"""The bases of `launch.h`."""


def in_front_of(slow: Callable[..., Any], describe: Callable[..., Any]) -> Callable[..., Any]:
    """A callable that asks `describe` once for each signature, and calls `slow` where that gives None."""
    return slow if _launcher is None or not hitpath.COMPILED else _launcher.Table(slow, describe)


def guarded(launch: Any, checks: Sequence[Callable[[], tuple[Any, ...] | None]]) -> Any:
    """What a table is told for a launch that depends on state. The last check gives the inputs that lie outside."""
    return (launch, *checks) if launch is not None and checks else launch


def notice_sparse(arguments: Arguments) -> None:
    """Tells C how to take apart the types of this call's matrices, if they are in CSR as they come."""
    for each in (*arguments.args, *arguments.kwargs.values()) if _launcher is not None else ():
        if type(each) is csr.CSR or (csr.is_sparse(each) and getattr(each, "format", None) == csr.LAYOUT):
            _launcher.structures.setdefault(type(each), _parts_of)


def _parts_of(matrix: Any) -> tuple[Any, ...]:
    """It starts with this function, so that no caller's own tuple is spelled the same."""
    if type(matrix) is csr.CSR:
        return _parts_of, *matrix
    return _parts_of, matrix.data, matrix.indices, matrix.indptr, matrix.shape


def launch_for(ready: PreparedCall, outs: Sequence[View]) -> Any:
    """None for a call that needs Python."""
    compiled, outputs, plan = ready.work.compiled, ready.work.outputs, ready.work.plan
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
    places = [(FIRST_ARRAY + at, 0) for at in range(len(plan.executable.arrays))]
    scratch = 0
    for shape, dtype in plan.temporaries:
        places.append((SCRATCH, scratch))
        scratch += aligned(math.prod(shape) * dtype.itemsize)
    places.append((STATUS, 0))
    return described(
        [(kernels[each.kernel], placed(each, places)) for each in launches],
        outputs,
        is_tuple=container is tuple,
        cycles=plan.cycles(),
        scratch=scratch,
        in_place=_mask(compiled.in_place),
        report=lambda step, status: plan.report(status),
    )


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def placed(launch: Launch, places: Sequence[Any]) -> tuple[Any, ...]:
    """Its arguments, with one of `places` for each array."""
    return tuple([places[each] if type(each) is int else each for each in launch.arguments])


def described(
    steps: Sequence[tuple[HostKernel, tuple[Any, ...]]],
    outputs: Sequence[Spec],
    *,
    is_tuple: bool,
    cycles: float,
    scratch: int,
    report: Callable[[int, int], None],
    in_place: int = 0,
    spares: list[Any] | None = None,
) -> Callable[..., None] | None:
    """What a table runs, or what is called with the arrays' addresses. An array's place is a base and an offset.

    `report` raises for a step and its status, and must keep alive all that the steps point to. With `spares`,
    scratch memory stays in that list between calls.
    """
    if _launcher is None or not hitpath.COMPILED:
        return None
    make_scratch = _pooled(Spec((scratch,), _BYTE))
    if spares is not None and scratch:
        make_scratch = functools.partial(HOST.allocate, scratch)
    return _launcher.Launch(
        tuple([(each.dtype, each.shape, each.strides, _pooled(each)) for each in outputs]),
        is_tuple,
        scratch,
        make_scratch,
        spares,
        tuple([(kernel.address, arguments) for kernel, arguments in steps]),
        steps[0][0].parallel_for if steps else 0,
        cycles < _BRIEF_CYCLES,
        in_place,
        report,
    )


def _pooled(spec: Spec) -> Callable[[], Any] | None:
    """What allocates an array that is too large to leave to NumPy."""
    if math.prod(spec.shape) * spec.dtype.itemsize < memory.SMALLEST_POOLED:
        return None
    return lambda: HOST.wrap(memory.empty(HOST, *spec))


@functools.lru_cache(maxsize=256)
def _mask(places: frozenset[int]) -> int:
    return sum(1 << place for place in places if place < 63)
