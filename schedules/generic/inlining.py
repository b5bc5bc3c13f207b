"""Decides which stages to recompute where they are read, and which to store."""

import math
from collections import defaultdict

from schedules.ir.cost import cost, estimate
from schedules.ir.expr import Read, walk
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, Tensor, WriteOp

_STORING = 24  # What it costs to write an element to memory and fetch it again, in additions.
_LAUNCHING = 20_000  # And to run one more kernel.
_LARGEST = 2000  # The most that one inlined element may cost, so that kernels compile quickly.


def inline_cheap_stages(schedule: Schedule) -> None:
    """Inlines each stage for which the repeated work costs less than storing it. Reductions never are."""
    reads: dict[Stage, list[Read]] = {}
    readers: dict[Tensor, list[tuple[Stage, Read]]] = defaultdict(list)
    whole: set[Tensor] = set()
    for stage in schedule.stages:
        if isinstance(stage.op, ComputeOp):
            reads[stage] = [node for node in walk(*stage.op.expressions) if isinstance(node, Read)]
            for read in reads[stage]:
                readers[read.tensor].append((stage, read))
        else:
            whole.update(stage.op.input_tensors)

    # Readers are decided first, so each stage knows at how many points, and in how many copies, it is wanted.
    places: dict[Stage, dict[object, float]] = {}
    weight: dict[Stage, int] = {}
    root_of: dict[object, Stage] = {}
    for stage in reversed(schedule.stages):
        if stage not in reads:
            continue
        own, size = cost(stage.op.body), _points(stage.op)
        wanted: dict[object, float] = {}
        for reader, read in (each for tensor in stage.destinations for each in readers[tensor]):
            if reader is not stage and reader in places:
                for place, points in places[reader].items():
                    # Reads at the reader's own index share one copy, by whichever way they come.
                    same = len(read.operands) == len(reader.op.indices) and all(
                        a is b for a, b in zip(read.operands, reader.op.indices, strict=True)
                    )
                    key = place if same else (place, read.operands and tuple(map(id, read.operands)))
                    wanted[key], root_of[key] = points, root_of[place]
        added = {
            root: own * sum(root_of[key] is root for key in wanted)
            for root in {root_of[key] for key in wanted}
        }
        repeated = sum(wanted.values()) - size
        is_view = isinstance(stage.op.body[0], Read) and own <= 4
        if (
            stage.inlining_obstacle() is None
            and whole.isdisjoint(stage.destinations)
            and (is_view or repeated * (own - 2) <= size * _STORING + _LAUNCHING)
            and all(weight[root] + more <= _LARGEST for root, more in added.items())
        ):
            stage.compute_inline()
            places[stage] = wanted
            weight.update((root, weight[root] + more) for root, more in added.items())
        else:
            places[stage], root_of[stage], weight[stage] = {stage: size}, stage, own


def _points(op: ComputeOp) -> float:
    time = [op.time] if isinstance(op, WriteOp) and op.time is not None else []
    return float(math.prod(max(estimate(axis.extent), 1) for axis in (*time, *op.axis, *op.reduce_axis)))
