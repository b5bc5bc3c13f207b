"""Tells what a ready call runs, and why."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from genericfunc import plugins
from genericfunc.target import plugin_names
from schedules.ir import dtypes
from topi.eager.compiling import Request, Spec
from topi.eager.ready import Ready
from topi.eager.records import Copy, OperatorExplanation
from topi.operators.arguments import Arguments
from topi.operators.keys import DispatchKey

if TYPE_CHECKING:
    from topi.operators.definition import Operator


def explanation(ready: Ready, operator: Operator, arguments: Arguments) -> OperatorExplanation:
    request, compiled = Request(operator, arguments, ready.given, ready.target), ready.work.compiled
    tensors, args, kwargs = request.stand_ins(request.slots)
    with ready.target:
        chosen, rejected, rejected_schedules = operator.judged(ready.target, args, kwargs)
    types, layouts = (
        tuple(dtypes.named(each.dtype) for each in tensors),
        tuple(each.layout for each in tensors),
    )
    executable = compiled.executable
    copies: list[Copy] = []
    if executable is not None and ready.device is not ready.home:
        here, there = ready.home.name, ready.target.kind.name if ready.device is None else ready.device.name
        copies += _copies(request.input_names(), ready.inputs, here, there)
        copies += _copies([each.name for each in compiled.results.tensors], ready.work.outputs, there, here)
    return OperatorExplanation(
        *(
            operator.name,
            ready.asked,
            chosen,
            rejected,
            plugins.failures(plugin_names(ready.asked)) + ready.warnings,
        ),
        dispatch_key=DispatchKey(operator.name, ready.home.name, types, layouts),
        schedule=compiled.schedule,
        rejected_schedules=rejected_schedules,
        copies=tuple(copies),
        fallback=ready.fallback,
        loops=executable.program if executable else None,
        source=executable.source if executable else "",
        cached=executable is None or executable.is_cached(),
    )


def _copies(names: Sequence[str], arrays: Sequence[Spec], source: str, destination: str) -> Iterable[Copy]:
    for name, each in zip(names, arrays, strict=True):
        yield Copy(name, source, destination, math.prod(each.shape) * each.dtype.itemsize)
