"""Finds reductions that can be computed a row at a time, in the loops of the stage that uses them."""

import itertools
from collections.abc import Iterable, Sequence

import attrs

from schedules.analysis.access import AccessPattern, expanded, step, traffic, trips
from schedules.ir.cost import estimate
from schedules.ir.expr import ONE, Axis, Expr, Read, substitute, varies, walk
from schedules.ir.operations import constant
from schedules.ir.polynomial import Polynomial
from schedules.schedule.expansion import Inlined, written_out
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, Tensor

_SHORTEST_ROW = 8


@attrs.frozen(eq=False)
class ReductionChain:
    """For each point of the axes `rows` of `host`, each member is read only at that same point."""

    host: Stage
    rows: tuple[Axis, ...]
    members: dict[Stage, dict[Axis, Axis]]
    """Each with the axis of its own that stands for each of `rows`. Readers come first."""

    @property
    def reductions(self) -> list[Stage]:
        return [each for each in (self.host, *self.members) if each.op.reduction is not None]

    def within_row(self, stage: Stage) -> list[Axis]:
        """Its other spatial axes."""
        taken = set(self.rows if stage is self.host else self.members[stage].values())
        return [axis for axis in stage.op.axis if axis not in taken and axis.extent is not ONE]


def alone(stage: Stage) -> ReductionChain:
    return ReductionChain(stage, tuple(axis for axis in stage.op.axis if axis.extent is not ONE), {})


def is_unscheduled(stage: Stage) -> bool:
    """Whether it is a te.compute to which no directive has been given."""
    return type(stage.op) is ComputeOp and not stage.is_arranged


def stored_reads(schedule: Schedule, stage: Stage) -> list[Read]:
    """Its reads, through all that is inlined. An extern has none, though it has inputs."""
    values = expanded(schedule, stage.op.expressions) if isinstance(stage.op, ComputeOp) else []
    return [node for node in walk(*values) if isinstance(node, Read)]


def readers_of(schedule: Schedule) -> dict[Stage, list[tuple[Stage, Read | None]]]:
    """The stages, not inlined, that read each one; None stands for a use of all of it."""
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
    """An elementwise member may hold up to `longest_row` elements of a row."""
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
        if (axes := row_axes_for_all(stage, readers[stage], own)) is None:
            continue
        others = [axis for axis in stage.op.axis if axis not in set(axes.values()) and axis.extent is not ONE]
        if stage.op.reduction is not None:
            fits = not others and is_inner_reduction(schedule, stage) == along and has_fixed_ranges(stage)
        else:
            fits = not others or (
                not any(axis.extent.variables for axis in others) and trips(others) <= longest_row
            )
        if fits:
            own[stage] = axes
    return ReductionChain(host, rows, {stage: axes for stage, axes in own.items() if stage is not host})


def row_axes_for_all(
    stage: Stage, uses: Sequence[tuple[Stage, Read | None]], own: dict[Stage, dict[Axis, Axis]]
) -> dict[Axis, Axis] | None:
    """As `row_axes`, if there are `uses` and all agree. `own` has the row's axes for each reader."""
    found = [
        row_axes(stage, read, own[reader]) if reader in own and read is not None else None
        for reader, read in uses
    ]
    distinct = {None if each is None else tuple(map(id, each.values())) for each in found}
    return found[0] if len(distinct) == 1 else None


def row_axes(stage: Stage, read: Read, readers: dict[Axis, Axis]) -> dict[Axis, Axis] | None:
    """The stage's axis for each of the row's, if `read` takes each of them as it is."""
    found = {}
    for row, axis in readers.items():
        places = [place for place, index in enumerate(read.operands) if axis in index.variables]
        if len(places) != 1 or read.operands[places[0]] is not axis:
            return None
        found[row] = stage.op.axis[places[0]]
    return found


def has_fixed_ranges(stage: Stage) -> bool:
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
    is_shared: bool
    """Whether lanes or threads should share the range, for want of columns."""


def match_ragged(chain: ReductionChain) -> RaggedReduction | None:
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


def reduced_runs(flow: AccessPattern, stage: Stage) -> list[list[Axis]]:
    """Its reduction axes as the largest input lies, in groups that can be fused for free."""
    axes = list(stage.op.reduce_axis)
    if not has_fixed_ranges(stage) or not flow.reads or _needs_order(stage):
        return [[axis] for axis in axes]
    position = _largest(flow)

    def distance(axis: Axis) -> float:
        moved = step(position, axis)
        return (
            abs(estimate(moved.expr()))
            if moved is not None and moved.terms and axis.extent is not ONE
            else float("inf")
        )

    return flow.runs(sorted(axes, key=distance, reverse=True))


def fuse_reduction_axes(schedule: Schedule, stage: Stage) -> list[Axis]:
    """Orders and fuses the stage's reduction axes by `reduced_runs`."""
    runs = reduced_runs(traffic(schedule, stage), stage)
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
    flow = traffic(schedule, stage)
    runs = reduced_runs(flow, stage)
    if not runs or not has_fixed_ranges(stage) or _needs_order(stage):
        return False
    spatial = [axis for axis in stage.op.axis if axis.extent is not ONE]
    if not spatial:
        return trips(runs[-1]) > 1
    if not flow.reads or trips(runs[-1]) < _SHORTEST_ROW:
        return False
    position = _largest(flow)

    def shortest(axes: Sequence[Axis]) -> float:
        steps = (step(position, axis) for axis in axes)
        return min(
            (abs(estimate(each.expr())) for each in steps if each is not None and each.terms),
            default=float("inf"),
        )

    return shortest(runs[-1]) < shortest([axis for axis in spatial if trips([axis]) >= 4] or spatial)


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


def _largest(flow: AccessPattern) -> Polynomial:
    """The position of the read that spans the most points."""
    return max(
        (position for _, position in flow.reads),
        key=lambda each: trips([v for v in each.variables if isinstance(v, Axis)]),
    )
