"""Decides which stages to recompute where they are read, and which to store."""

import math
from collections import Counter, defaultdict
from collections.abc import Set

from schedules.analysis.access import trip_count
from schedules.generic.parameters import parameter_bytes, stage_budget
from schedules.ir.cost import LAUNCH_COST, LOAD_COST, STORE_COST, cost
from schedules.ir.expr import Expr, Read, reads_in, substitute
from schedules.lowering.bounds import loop_axes
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, Tensor

_LARGEST = 2000  # The most that one inlined element may cost, so that kernels compile quickly.

_Copy = tuple[Stage, tuple[Expr, ...]]
"""A stored stage that computes a copy of an element, and that element's indices in terms of its axes."""

STORED = "stored"
"""The tag of a stage that is not to be inlined, however cheap it is."""


def inline_cheap_stages(schedule: Schedule, kernel_ends: Set[Stage]) -> None:
    """Inlines each stage for which the repeated work costs less than storing it. Reductions never are.

    One of `kernel_ends` is inlined only into a single elementwise reader that is no larger, which then ends the
    kernel in its place.
    """
    readers: dict[Tensor, list[tuple[Stage, Read]]] = defaultdict(list)
    whole: set[Tensor] = set()
    for stage in schedule.stages:
        if not isinstance(stage.op, ComputeOp):
            whole.update(stage.op.input_tensors)
            continue
        for read in reads_in(*stage.op.expressions):
            readers[read.tensor].append((stage, read))

    # Readers are decided first, so each stage knows at how many points, and in how many copies, it is wanted.
    copies: dict[Stage, list[_Copy]] = {}
    weight: dict[Stage, int] = {}
    arrays = {stage: {*stage.op.input_tensors, *stage.destinations} for stage in schedule.stages}
    budget = stage_budget()
    is_roomy = budget == math.inf or parameter_bytes(set().union(*arrays.values())) <= budget

    def arrays_with(root: Stage, stage: Stage) -> set[Tensor]:
        return (arrays[root] | arrays[stage]) - set(stage.destinations)

    def has_room(root: Stage, stage: Stage) -> bool:
        return parameter_bytes(arrays_with(root, stage)) <= max(budget, parameter_bytes(arrays[root]))

    for stage in reversed(schedule.stages):
        if not isinstance(stage.op, ComputeOp):
            continue
        own, size = cost(stage.op.body), _points(stage.op)
        wanted = _wanted([use for tensor in stage.destinations for use in readers[tensor]], copies)
        counts = Counter(root for root, _ in wanted)
        repeated = sum(_points(root.op) * count for root, count in counts.items()) - size
        is_view = isinstance(stage.op.body[0], Read) and own <= 4
        if (
            stage.inlining_obstacle() is None
            and stage.op.tag != STORED
            and (stage not in kernel_ends or [_is_like(root.op, stage.op) for root, _ in wanted] == [True])
            and whole.isdisjoint(stage.destinations)
            and (is_view or repeated * (own - LOAD_COST) <= size * STORE_COST + LAUNCH_COST)
            and all(weight[root] + own * count <= _LARGEST for root, count in counts.items())
            and (is_roomy or all(has_room(root, stage) for root in counts))
        ):
            stage.compute_inline()
            copies[stage] = wanted
            arrays.update({root: arrays_with(root, stage) for root in counts if not is_roomy})
            weight.update((root, weight[root] + own * count) for root, count in counts.items())
        else:
            copies[stage], weight[stage] = [(stage, stage.op.indices)], own


def _wanted(reads: list[tuple[Stage, Read]], copies: dict[Stage, list[_Copy]]) -> list[_Copy]:
    """Reads of one element share one copy, by whichever way they come."""
    found: dict[object, _Copy] = {}
    for reader, read in reads:
        for root, place in copies.get(reader, ()):
            values = {} if root is reader else dict(zip(reader.op.indices, place, strict=True))
            indices = tuple(substitute(index, values) for index in read.operands)
            found[root, *map(id, indices)] = root, indices
    return list(found.values())


def _is_like(reader: ComputeOp, op: ComputeOp) -> bool:
    return reader.reduction is None and _points(reader) <= _points(op)


def _points(op: ComputeOp) -> int:
    return trip_count([*loop_axes(op), *op.reduce_axis])
