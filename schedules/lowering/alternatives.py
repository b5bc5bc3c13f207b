"""Launches one of a stage's two kernels by a condition on the sizes, with the kernels that serve only that one."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import attrs

from schedules.errors import ScheduleError
from schedules.ir.expr import FALSE, ONE, TRUE, ZERO, Expr
from schedules.ir.loops import Buffer, Kernel, free_names
from schedules.ir.operations import select
from schedules.ir.program import Extern, Repeat, Step


def with_conditions(
    steps: Sequence[Step], conditions: Mapping[Step, Expr], temporaries: Collection[Buffer]
) -> list[Step]:
    """`steps`, of which some run only if their condition holds."""
    if not conditions.keys() <= {step for step in steps if isinstance(step, Kernel)}:
        raise ScheduleError(
            "Kernels that are written for some sizes only cannot be repeated, as a scan's are."
        )
    needed: dict[object, set[Expr]] = defaultdict(set)
    kept = []
    for step in reversed(steps):
        condition = conditions.get(step, TRUE)
        written = {x for x in step.written if x.scope == "global"} if isinstance(step, Kernel) else set()
        if step not in conditions and written.issubset(temporaries):
            wanted = {each for buffer in written for each in needed[buffer]}
            if wanted and len(wanted - {FALSE}) <= 1:
                (condition,) = wanted - {FALSE} or {FALSE}
        for name in _used_by(step):
            needed[name].add(condition)
        if isinstance(step, Kernel) and condition is not TRUE:
            count = select(condition, ONE, ZERO)
            step = attrs.evolve(step, extents=(*step.extents, count), work=step.work * count)
        kept += [] if condition is FALSE else [step]
    return kept[::-1]


def _used_by(step: Step) -> list[object]:
    if isinstance(step, Extern):
        return list(step.inputs)
    kernels = step.kernels if isinstance(step, Repeat) else [step]
    return [name for kernel in kernels for name in free_names(kernel.body)]
