"""Keeps a row in its threads' registers through a chain of reductions, so that a softmax or a norm reads it once."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import attrs

from schedules import dtypes, knob, te
from schedules.analysis import (
    ReductionChain,
    access_pattern,
    ceil_div,
    distance_along,
    low_estimate,
    match_chain,
    point_at,
    stored_reads,
    total_extent,
)
from schedules.loops import TRUE, Const, Expr, Load, StageBuilder, Var, cast, substitute, walk
from targets import facts
from targets.gpu.tiles import accumulators, from_initial, identities
from targets.gpu.tiling import WARP, cores, power_above, power_of_two
from targets.gpu.wide_access import itemsize, reads_of, widest_run

_THREADS, _MOST_THREADS = 256, 512
_USUAL_SHARE, _LARGEST_SHARE = 16, 32  # Elements of a thread.
_COSTLIEST = 300


def arrange(s: te.Schedule, consumer: te.Stage) -> bool:
    """Whether `consumer` ends a chain whose rows have a fixed length and fit, and which has been arranged here."""
    most = power_of_two(min(_MOST_THREADS, facts().max_num_threads))
    chain = match_chain(s, consumer, longest_row=most * _LARGEST_SHARE)
    long = [x for x in chain.members if x.op.reduction is None and chain.within_row(x)]
    stages = [x for x in (*reversed(chain.members), consumer) if x not in long]
    walks = {stage: _along_row(s, chain, stage) for stage in stages}
    lengths = {total_extent(axes) for axes in walks.values() if axes}
    if (
        sum(map(bool, walks.values())) < 2
        or len(lengths) > 1
        or not isinstance(length := lengths.pop(), Const)
    ):
        return False
    held = sum(itemsize(x.dtype) for stage in chain.reductions for x in stage.op.reduction.combiner.left)
    has_room = held * _MOST_THREADS <= facts().max_shared_memory_per_block
    is_plain = all(_is_plain(s, chain, stage) for stage in (*stages, *long))
    if not (has_room and is_plain and 0 < length.value <= most * _LARGEST_SHARE):
        return False
    for stage in long:
        stage.compute_inline()
    run = min(widest_run(s, stage, axes) for stage, axes in walks.items() if axes)
    rows = low_estimate(total_extent(chain.rows))
    # Where the rows are few, so are a thread's elements.
    share = _USUAL_SHARE if rows >= 8 * cores() else max(run, 4)
    least = power_above(-(-length.value // _LARGEST_SHARE))
    wanted = max(power_above(-(-length.value // share)), min(power_of_two(length.value // run), WARP))
    choices = (min(wanted, _THREADS), 32, 64, 128, 256)
    threads = knob("threads a row", [min(max(count, least), most) for count in choices])
    together = max(
        min(min(_THREADS, most) // threads, power_of_two(rows // cores())), min(WARP, most) // threads, 1
    )
    consumer.write_kernels(_Rows(chain, walks, length.value, run, threads, together).write, stages[:-1])
    return True


def _along_row(s: te.Schedule, chain: ReductionChain, stage: te.Stage) -> list[te.Axis]:
    """The axes along which it walks a row, in the order of memory."""
    pattern = access_pattern(s, stage)
    if stage.op.reduction is None:
        return pattern.in_memory_order(chain.within_row(stage))
    return sorted(
        stage.op.reduce_axis, key=lambda axis: -distance_along(pattern, axis) if pattern.reads else 0
    )


def _is_plain(s: te.Schedule, chain: ReductionChain, stage: te.Stage) -> bool:
    reduction = stage.op.reduction
    if reduction is not None and (
        chain.within_row(stage) or any(start.variables for start in reduction.initial)
    ):
        return False
    has_gathers = any(reads_of(*read.operands) for read in stored_reads(s, stage))
    return not (has_gathers or stage.op.spans) and access_pattern(s, stage).cost <= _COSTLIEST


@attrs.frozen(eq=False)
class _Rows:
    chain: ReductionChain
    walks: dict[te.Stage, list[te.Axis]]
    length: int
    run: int
    threads: int
    together: int
    """The rows of a block."""

    def write(self, b: StageBuilder) -> None:
        chain, rows, trip, lane = self.chain, total_extent(self.chain.rows), Var("trip"), Var("lane")
        trips = -(-self.length // (self.threads * self.run))
        with b.grid("rows", ceil_div(rows, self.together), self.threads, self.together) as (block, thread, y):
            row, position = block * self.together + y, (trip * self.threads + thread) * self.run + lane
            results = {
                x: b.local(x.name, x.dtype) for stage in list(self.walks)[:-1] for x in stage.destinations
            }
            work = {}
            for stage, axes in self.walks.items():
                own = chain.members.get(stage, {axis: axis for axis in chain.rows})
                point = {**{axis: axis.start for axis in stage.op.axis}, **point_at(axes, position)}
                point |= {own[axis]: index for axis, index in point_at(chain.rows, row).items()}  # type: ignore[index]
                holds = (row < rows) & (position < self.length if axes else TRUE)
                reduction = stage.op.reduction
                roots = stage.op.body if reduction is None else reduction.operands
                held = {tensor: array[()] for tensor, array in results.items()}
                work[stage] = point, holds, b.evaluate(stage, roots, point, where=holds, held=held)

            @contextlib.contextmanager
            def each() -> Iterator[Callable[[Expr], Expr]]:
                with b.unrolled(trip=trips, lane=self.run) as (outer, inner):
                    yield lambda value: substitute(substitute(value, kept), {trip: outer, lane: inner})

            kept: dict[Expr, Expr] = {}
            for place, (stage, (point, holds, values)) in enumerate(work.items()):
                later = [value for _, _, others in list(work.values())[place + 1 :] for value in others]
                for value in _reused(values, later, lane, kept):
                    registers = b.local("row", value.dtype, trips, self.run)
                    with each() as placed:
                        registers[placed(trip), placed(lane)] = placed(value)
                    kept[value] = registers[trip, lane]
                if stage.op.reduction is not None:
                    values = _reduced(b, stage.op.reduction, values, holds, each)
                if stage is not chain.consumer:
                    for tensor, value in zip(stage.destinations, values, strict=True):
                        results[tensor][()] = cast(value, tensor.dtype)
                elif self.walks[stage] and stage.op.reduction is None:
                    with each() as placed, b.when(placed(holds)):
                        b.store(
                            list(map(placed, values)), {axis: placed(index) for axis, index in point.items()}
                        )
                else:
                    with b.when((row < rows) & (thread == 0)):
                        b.store(values, point)


def _reduced(
    b: StageBuilder,
    reduction: te.Reduce,
    operands: Sequence[Expr],
    holds: Expr,
    each: Callable[[], contextlib.AbstractContextManager[Callable[[Expr], Expr]]],
) -> list[Expr]:
    combiner, count = reduction.combiner, len(reduction.sources)
    totals = [array[0] for array in accumulators(b, "total", identities(combiner), 1)]
    with each() as placed, b.when(placed(holds & operands[-1])):
        b.accumulate(totals, combiner, list(map(placed, operands[:count])))
    b.join(totals, combiner)
    return list(from_initial(combiner, operands[count:-1], totals))


def _reused(values: Sequence[Expr], later: Sequence[Expr], lane: Var, kept: dict[Expr, Expr]) -> list[Expr]:
    """The largest parts of `values` that differ along the row and that `later` has too, each after those inside it."""
    own = set(walk(*values))
    found: set[Expr] = set()

    def is_settled(node: Expr) -> bool:
        if not node.reads or lane not in node.variables:
            return True
        # A half would be rounded if it were kept, unless it is one that was loaded.
        is_exact = node.dtype == dtypes.widened(node.dtype) or isinstance(node, Load)
        if node in own and is_exact and node.dtype != dtypes.INDEX:
            found.add(node)
        return node in found

    list(walk(*later, skip=is_settled))
    return [node for node in walk(*values) if node in found and node not in kept]
