"""Finds reductions that can be computed a row at a time, in the loops of the stage that uses them."""

import itertools
from collections.abc import Iterable, Sequence

import attrs

from schedules.analysis.access import AccessPattern, access_pattern, expanded, step, trip_count
from schedules.ir.cost import estimate
from schedules.ir.expr import ONE, Axis, Expr, Read, substitute, varies, walk
from schedules.ir.operations import constant
from schedules.ir.polynomial import Polynomial
from schedules.schedule.expansion import Inlined, written_out
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, Tensor

_SHORTEST_ROW = 8

RowAxes = dict[Axis, Axis]
"""For each axis that tells rows apart, the axis of one stage that stands for it."""


@attrs.frozen(eq=False)
class ReductionChain:
    """A stage with the reductions that it reads a row at a time, as in a softmax. `match_chain` makes it."""

    host: Stage
    """The stage whose loops are to hold the others."""
    rows: tuple[Axis, ...]
    """The axes of `host` that pick a row. Each member is read only at that same row."""
    members: dict[Stage, dict[Axis, Axis]]
    """The stages to attach, readers first, each with its own axis for each of `rows`."""

    @property
    def reductions(self) -> list[Stage]:
        """Those of `host` and `members` that reduce."""
        return [each for each in (self.host, *self.members) if each.op.reduction is not None]

    def within_row(self, stage: Stage) -> list[Axis]:
        """The spatial axes of `stage` that do not pick the row."""
        taken = set(self.rows if stage is self.host else self.members[stage].values())
        return [axis for axis in stage.op.axis if axis not in taken and axis.extent is not ONE]


def alone(stage: Stage) -> ReductionChain:
    return ReductionChain(stage, tuple(axis for axis in stage.op.axis if axis.extent is not ONE), {})


def is_unscheduled(stage: Stage) -> bool:
    """Whether it is a te.compute to which no directive has been given."""
    return type(stage.op) is ComputeOp and not stage.is_arranged


def stored_reads(schedule: Schedule, stage: Stage) -> list[Read]:
    """The reads of `stage`, with inlined stages written out. An extern has none, though it has inputs."""
    values = expanded(schedule, stage.op.expressions) if isinstance(stage.op, ComputeOp) else []
    return [node for node in walk(*values) if isinstance(node, Read)]


def readers_of(schedule: Schedule) -> dict[Stage, list[tuple[Stage, Read | None]]]:
    """For each stage, the stored stages that read it, with each read. None stands for a use of all of it."""
    writers = {tensor: stage for stage in schedule.stages for tensor in stage.destinations}
    found: dict[Stage, list[tuple[Stage, Read | None]]] = {stage: [] for stage in schedule.stages}
    inlined = Inlined(schedule.stages)
    for stage in (each for each in schedule.stages if not each.is_inlined):
        uses: list[tuple[Tensor, Read | None]] = [(tensor, None) for tensor in stage.op.input_tensors]
        if isinstance(stage.op, ComputeOp):
            nodes = walk(*written_out(stage.op.expressions, inlined.definition_of))
            uses = [(node.tensor, node) for node in nodes if isinstance(node, Read)]
        for tensor, read in uses:
            if tensor in writers:
                found[writers[tensor]].append((stage, read))
    return found


def match_chain(schedule: Schedule, host: Stage, *, longest_row: int = 0) -> ReductionChain:
    """The chain that ends in `host`. An elementwise member may hold up to `longest_row` elements of a row."""
    readers = readers_of(schedule)
    earlier = [
        each
        for each in reversed(schedule.stages[: schedule.stages.index(host)])
        if is_unscheduled(each) and not each.is_output
    ]
    whole = tuple(axis for axis in host.op.axis if axis.extent is not ONE)
    # The nearest reduction says what a row is.
    reach: dict[Stage, dict[Expr, Expr]] = {host: {}}
    for stage in earlier:
        if readers[stage] and all(reader in reach and read is not None for reader, read in readers[stage]):
            reader, read = readers[stage][0]
            indices = [substitute(index, reach[reader]) for index in read.operands]  # type: ignore[union-attr]
            if stage.op.reduction is None:
                reach[stage] = dict(zip(stage.op.axis, indices, strict=True))
                continue
            rows = tuple(axis for axis in whole if any(axis in index.variables for index in indices))
            chain = _with_rows(
                host, rows, earlier, readers, longest_row, is_inner_reduction(schedule, stage), schedule
            )
            if stage in chain.members:
                return chain
    return alone(host)


def _with_rows(
    host: Stage,
    rows: tuple[Axis, ...],
    earlier: Iterable[Stage],
    readers: dict[Stage, list[tuple[Stage, Read | None]]],
    longest_row: int,
    along: bool,
    schedule: Schedule,
) -> ReductionChain:
    own = {host: {axis: axis for axis in rows}}
    if host.op.reduction is not None and is_inner_reduction(schedule, host) != along:
        return ReductionChain(host, rows, {})
    for stage in earlier:
        if (axes := row_axes(stage, ((read, own.get(reader)) for reader, read in readers[stage]))) is None:
            continue
        others = [axis for axis in stage.op.axis if axis not in set(axes.values()) and axis.extent is not ONE]
        if stage.op.reduction is not None:
            fits = not others and is_inner_reduction(schedule, stage) == along and has_fixed_ranges(stage)
        else:
            fits = not others or (
                not any(axis.extent.variables for axis in others) and trip_count(others) <= longest_row
            )
        if fits:
            own[stage] = axes
    return ReductionChain(host, rows, {stage: axes for stage, axes in own.items() if stage is not host})


def row_axes(stage: Stage, uses: Iterable[tuple[Read | None, RowAxes | None]]) -> RowAxes | None:
    """The stage's axis for each of a row's, if it has uses, and all take each of those axes as it is.

    A use is a read of the stage, with the axes that stand for the row in the reader.
    """
    found: RowAxes | None = None
    for read, readers in uses:
        if read is None or readers is None:
            return None
        found = found or {}
        for row, axis in readers.items():
            places = [place for place, index in enumerate(read.operands) if axis in index.variables]
            if len(places) != 1 or read.operands[places[0]] is not axis:
                return None
            if found.setdefault(row, own := stage.op.axis[places[0]]) is not own:
                return None
    return found


def has_fixed_ranges(stage: Stage) -> bool:
    """Whether the ranges of its reduction depend on no axis and no data."""
    bounds = [bound for axis in stage.op.reduce_axis for bound in (axis.start, axis.extent)]
    return not any(varies(each) for each in bounds)


@attrs.frozen(eq=False)
class RaggedReduction:
    """A reduction over a range that comes from data, such as a row of a sparse matrix."""

    rows: list[Axis]
    """The spatial axes up to the last that the range depends on."""
    columns: list[Axis]
    """The others, whose points can take their terms in step."""
    terms: Axis
    """The axis that is reduced over."""
    is_shared: bool
    """Whether lanes or threads should share the range, for want of columns."""


def match_ragged(chain: ReductionChain) -> RaggedReduction | None:
    """The chain's one reduction, if its range comes from data and differs between rows."""
    op = chain.host.op
    if chain.members or len(op.reduce_axis) != 1 or not op.reduce_axis[0].extent.reads:
        return None
    (terms,) = op.reduce_axis
    steering = terms.start.variables | terms.extent.variables
    count = max((place + 1 for place, axis in enumerate(op.axis) if axis in steering), default=0)
    if not count:
        return None
    columns = list(op.axis[count:])
    is_shared = all(axis.extent is ONE for axis in columns) and not _needs_order(chain.host)
    return RaggedReduction(list(op.axis[:count]), columns, terms, is_shared)


def reduced_runs(pattern: AccessPattern, stage: Stage) -> list[list[Axis]]:
    """Its reduction axes as the largest input lies, in groups that can be fused for free."""
    axes = list(stage.op.reduce_axis)
    if not has_fixed_ranges(stage) or not pattern.reads or _needs_order(stage):
        return [[axis] for axis in axes]
    position = _largest(pattern)

    def distance(axis: Axis) -> float:
        moved = step(position, axis)
        return (
            abs(estimate(moved.expr()))
            if moved is not None and moved.terms and axis.extent is not ONE
            else float("inf")
        )

    return pattern.runs(sorted(axes, key=distance, reverse=True))


def fuse_reduction_axes(schedule: Schedule, stage: Stage) -> list[Axis]:
    """Orders the stage's reduction axes as its largest input lies, and fuses those that need no division."""
    runs = reduced_runs(access_pattern(schedule, stage), stage)
    stage.reorder(*(axis for run in runs for axis in run))
    return [stage.fuse(*run) for run in runs]


def split_reduction(
    schedule: Schedule, stage: Stage, loop: Axis, length: int, *, along: bool
) -> list[ReductionChain]:
    """Has a new stage reduce each `length` trips of `loop`, and `stage` join those parts. Gives the two, in order."""
    parts, _ = stage.split(loop, length)
    made = schedule.rfactor(stage.op.output(0), parts, -1 if along else 0)
    return [alone(schedule[made[0] if isinstance(made, tuple) else made]), alone(stage)]


def is_inner_reduction(schedule: Schedule, stage: Stage) -> bool:
    """Whether its reduction runs along memory, for long enough that lanes or threads should share it."""
    pattern = access_pattern(schedule, stage)
    runs = reduced_runs(pattern, stage)
    if not runs or not has_fixed_ranges(stage) or _needs_order(stage):
        return False
    spatial = [axis for axis in stage.op.axis if axis.extent is not ONE]
    if not spatial:
        return trip_count(runs[-1]) > 1
    if not pattern.reads or trip_count(runs[-1]) < _SHORTEST_ROW:
        return False
    position = _largest(pattern)

    def shortest(axes: Sequence[Axis]) -> float:
        steps = (step(position, axis) for axis in axes)
        return min(
            (abs(estimate(each.expr())) for each in steps if each is not None and each.terms),
            default=float("inf"),
        )

    return shortest(runs[-1]) < shortest([axis for axis in spatial if trip_count([axis]) >= 4] or spatial)


def _needs_order(stage: Stage) -> bool:
    """Whether its combiner is seen not to commute, like an argmax that leaves a tie to the earlier term."""
    combiner = stage.op.reduction.combiner
    if combiner.is_sum:
        return False
    pairs = itertools.product([(0, 1), (1, 1), (1, 0)], repeat=len(combiner.left))
    for sample in itertools.islice(pairs, 81):
        a, b = (
            [constant(pair[side], each.dtype) for pair, each in zip(sample, combiner.left, strict=True)]
            for side in (0, 1)
        )
        results = zip(combiner.join(a, b), combiner.join(b, a), strict=True)
        if any(x is not y and not (x.variables or y.variables) for x, y in results):
            return True
    return False


def _largest(pattern: AccessPattern) -> Polynomial:
    """The position of the read that spans the most points."""
    return max(
        (position for _, position in pattern.reads),
        key=lambda each: trip_count([v for v in each.variables if isinstance(v, Axis)]),
    )
