"""The generic schedules. Each fuses a definition, and hands its stages to the hooks that targets override."""

from collections.abc import Sequence
from contextvars import ContextVar

from genericfunc import Target, generic_func
from schedules.analysis.contraction import match_contraction
from schedules.analysis.reduction import is_unscheduled, match_chain
from schedules.analysis.scan import Scan, match_scan
from schedules.analysis.scatter import match_scatter
from schedules.analysis.stencil import has_windows, match_stencil
from schedules.generic.fusion import fuse_stages
from schedules.generic.scatters import read_bases_first
from schedules.generic.steps import arrange_step, hoist_invariants
from schedules.schedule.schedule import Schedule, create_schedule
from schedules.schedule.stage import Stage
from schedules.schedule.time_loops import time_loops
from schedules.te.tensor import ComputeOp, ExternOp, Tensor, WriteOp

Outputs = Tensor | Sequence[Tensor]

_fused: ContextVar[dict[tuple[int, Target | None], Schedule]] = ContextVar("schedules.fused")
"""What `schedule_auto` has fused, by its outputs and its target, for the default that it calls to carry on with."""


@generic_func("schedule_injective_from_existing")
def schedule_injective_from_existing(s: Schedule, out: Tensor) -> Schedule:
    """Arranges the loops of the one stage `s[out]`. The default leaves them as they are defined."""
    return s


@generic_func("schedule_injective")
def schedule_injective(outs: Outputs) -> Schedule:
    """Inlines what is cheap to recompute, and hands every stage that is stored to the target's hook."""
    return _arrange(outs)


@generic_func("schedule_stencil_from_existing")
def schedule_stencil_from_existing(s: Schedule, out: Tensor) -> Schedule:
    """Arranges `s[out]`, the last of some stages that read each other through windows, and may attach those to it.

    What it leaves alone, as the default does, goes to the hooks for reductions and for single stages.
    """
    return s


@generic_func("schedule_reduce_from_existing")
def schedule_reduce_from_existing(s: Schedule, out: Tensor) -> Schedule:
    """Arranges `s[out]`, which is a reduction or reads some a row at a time, and may attach those to it.

    What it leaves alone, as the default does, goes to `schedule_injective_from_existing`.
    """
    return s


@generic_func("schedule_reduce")
def schedule_reduce(outs: Outputs) -> Schedule:
    """Rows, columns and whole tensors; a chain such as softmax or a norm becomes one kernel."""
    return _arrange(outs, reductions=True)


@generic_func("schedule_contraction_from_existing")
def schedule_contraction_from_existing(s: Schedule, out: Tensor) -> Schedule:
    """Arranges the contraction `s[out]`, and may take in the elementwise stages before and after it.

    What it leaves alone, as the default does, is scheduled as any other reduction.
    """
    return s


@generic_func("schedule_contraction")
def schedule_contraction(outs: Outputs) -> Schedule:
    """Reductions over two operands that each lack an output axis: products, convolutions, distances."""
    return _arrange(outs, reductions=True, contractions=True)


@generic_func("schedule_scan_from_existing")
def schedule_scan_from_existing(s: Schedule, out: Tensor) -> Schedule:
    """Arranges the scan whose step ends in `s[out]`, and may take in the stages that read it.

    A step that it leaves alone, as the default does, goes to the other hooks as a program of its own.
    """
    return s


@generic_func("schedule_scatter_from_existing")
def schedule_scatter_from_existing(s: Schedule, out: Tensor) -> Schedule:
    """Arranges `s[out]`, the writes of a scatter whose points may meet, and may change the stages that prepare them.

    What it leaves alone, as the default does, goes to `schedule_injective_from_existing` and takes its points in order.
    """
    return s


@generic_func("schedule_extern")
def schedule_extern(outs: Outputs) -> Schedule:
    """Leaves each `te.extern` as it is, and hands every stored stage around it to the target's hooks.

    No back end overrides this: `schedule_injective_from_existing`, and the hooks for any reductions, carry
    all that differs between them.
    """
    return _arrange(outs, reductions=True, contractions=True)


@generic_func("schedule_auto")
def schedule_auto(outs: Outputs) -> Schedule:
    """Calls the schedule for the first of these that the definition has: an extern, a contraction, a reduction."""
    schedule = create_schedule(outs)
    is_product = _has_contraction(schedule)
    fuse_stages(schedule)
    if any(isinstance(stage.op, ExternOp) for stage in schedule.stages):
        chosen = schedule_extern
    elif is_product or _has_contraction(schedule):  # Inlining may hide one, or reveal one.
        chosen = schedule_contraction
    else:
        chosen = schedule_reduce if _has_reduction(schedule) else schedule_injective
    token = _fused.set({(id(outs), Target.current()): schedule})
    try:
        return chosen(outs)
    finally:
        _fused.reset(token)


def _has_reduction(schedule: Schedule) -> bool:
    return any(is_unscheduled(stage) and stage.op.reduction is not None for stage in schedule.stages)


def _has_contraction(schedule: Schedule) -> bool:
    return any(match_contraction(schedule, stage) for stage in schedule.stages)


def _arrange(outs: Outputs, *, reductions: bool = False, contractions: bool = False) -> Schedule:
    """A hook may arrange its stage's neighbours too. What none of the others takes goes to the injective one."""
    schedule = _fused.get({}).pop((id(outs), Target.current()), None) or fuse_stages(create_schedule(outs))
    read_bases_first(schedule)
    for stage in schedule.stages[::-1]:
        if match_scatter(schedule, stage) is not None:
            schedule_scatter_from_existing(schedule, stage.op.output(0))
    for scan in _scans(schedule):
        hoist_invariants(scan)
        schedule_scan_from_existing(schedule, scan.stages[-1].op.output(0))
    return _hand_to_hooks(schedule, reductions=reductions, contractions=contractions)


def _scans(schedule: Schedule) -> list[Scan]:
    found = (match_scan(schedule, stages[-1]) for _, stages in time_loops(schedule.stages))
    return [scan for scan in found if scan is not None]


def _hand_to_hooks(schedule: Schedule, *, reductions: bool = True, contractions: bool = True) -> Schedule:
    for stage in list(schedule.stages) if contractions else ():
        if match_contraction(schedule, stage) is not None:
            schedule_contraction_from_existing(schedule, stage.op.output(0))
    for stage in schedule.stages[::-1] if has_windows(schedule) else ():
        if match_stencil(schedule, stage) is not None:
            schedule_stencil_from_existing(schedule, stage.op.output(0))
    for stage in schedule.stages[::-1] if reductions else ():
        if is_unscheduled(stage) and _has_reduction(schedule) and match_chain(schedule, stage).reductions:
            schedule_reduce_from_existing(schedule, stage.op.output(0))
    steps = {scan: scan.stages for scan in _scans(schedule)}
    _arrange_the_rest(
        schedule, [stage for stage in schedule.stages if not any(stage in own for own in steps.values())]
    )
    for scan, stages in steps.items():
        if not arrange_step(scan, lambda step: _hand_to_hooks(fuse_stages(step))):
            _arrange_the_rest(schedule, stages)
    return schedule


def _arrange_the_rest(schedule: Schedule, stages: Sequence[Stage]) -> None:
    for stage in stages:
        if isinstance(stage.op, ComputeOp) and not stage.is_arranged:
            schedule_injective_from_existing(schedule, stage.op.output(0))


def with_copies_arranged(schedule: Schedule) -> Schedule:
    """A scan or a scatter starts with a copy for which its author holds no tensor. The target's hook takes those."""
    hidden = [
        stage
        for stage in getattr(schedule, "stages", ())
        if isinstance(stage.op, WriteOp)
        and stage.op.stands_for is None
        and stage.op.time is None
        and not stage.is_arranged
    ]
    if hidden:
        schedule = schedule.with_fresh(hidden)  # The caller may build its own for another target.
    for stage in hidden:
        schedule_injective_from_existing(schedule, stage.op.output(0))
    return schedule
