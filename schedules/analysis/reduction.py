"""Finds reductions that can be computed a row at a time, in the loops of the stage that uses them."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import attrs

from schedules.analysis.access import AccessPattern, access_pattern, expanded, is_heavy, step, trip_count
from schedules.ir.cost import estimate
from schedules.ir.expr import (
    ONE,
    TRUE,
    Axis,
    Const,
    Expr,
    Read,
    axes_in,
    reads_in,
    substitute,
    variables_in,
    varies,
)
from schedules.ir.operations import conjuncts, constant
from schedules.ir.ranges import slack
from schedules.schedule.expansion import inlined_definitions, written_out
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp, Tensor

_SHORTEST_ROW = 8
_FEWEST_PARTNERS = 64
SHORT = 4
"""The most points of an axis that counts components, such as those of a position."""

RowAxes = dict[Axis, Axis]
"""For each axis that tells rows apart, the axis of one stage that stands for it."""


@attrs.frozen(eq=False)
class ReductionChain:
    """A stage with the reductions that it reads a row at a time, as in a softmax. `match_chain` makes it."""

    consumer: Stage
    """The stage whose loops are to hold the others."""
    rows: tuple[Axis, ...]
    """The axes of `consumer` that pick a row. Each member is read only at that same row."""
    members: dict[Stage, RowAxes]
    """The stages to attach, readers first, each with its own axis for each of `rows`."""

    @property
    def reductions(self) -> list[Stage]:
        """Those of `consumer` and `members` that reduce."""
        return [stage for stage in (self.consumer, *self.members) if stage.op.reduction is not None]

    def axes_of(self, stage: Stage, rows: Iterable[Axis]) -> set[Axis]:
        """The axes of `stage` that stand for these of `rows`, but for any of one trip."""
        long = (axis for axis in rows if axis.extent is not ONE)
        return {axis if stage is self.consumer else self.members[stage][axis] for axis in long}

    def within_row(self, stage: Stage) -> list[Axis]:
        """The spatial axes of `stage` that do not pick the row."""
        taken = set(self.rows if stage is self.consumer else self.members[stage].values())
        return [axis for axis in long_axes(stage) if axis not in taken]


def long_axes(stage: Stage) -> tuple[Axis, ...]:
    """Its spatial axes that have more than one trip."""
    return tuple(axis for axis in stage.op.axis if axis.extent is not ONE)


def _alone(stage: Stage) -> ReductionChain:
    return ReductionChain(stage, long_axes(stage), {})


def is_unscheduled(stage: Stage) -> bool:
    """Whether it is a te.compute to which no directive has been given."""
    return type(stage.op) is ComputeOp and not stage.is_arranged


def stored_reads(schedule: Schedule, stage: Stage) -> list[Read]:
    """The reads of `stage`, with inlined stages written out. An extern has none, though it has inputs."""
    return reads_in(*expanded(schedule, stage.op.expressions)) if isinstance(stage.op, ComputeOp) else []


def readers_of(schedule: Schedule) -> dict[Stage, list[tuple[Stage, Read | None]]]:
    """For each stage, the stored stages that read it, with each read. None stands for a use of all of it."""
    writers = {tensor: stage for stage in schedule.stages for tensor in stage.destinations}
    found: dict[Stage, list[tuple[Stage, Read | None]]] = {stage: [] for stage in schedule.stages}
    definitions = inlined_definitions(schedule.stages)
    for stage in (stage for stage in schedule.stages if not stage.is_inlined):
        uses: list[tuple[Tensor, Read | None]] = [(tensor, None) for tensor in stage.op.input_tensors]
        if isinstance(stage.op, ComputeOp):
            uses = [(read.tensor, read) for read in reads_in(*written_out(stage.op.expressions, definitions))]
        for tensor, read in uses:
            if tensor in writers:
                found[writers[tensor]].append((stage, read))
    return found


def match_chain(schedule: Schedule, consumer: Stage, *, longest_row: int = 0) -> ReductionChain:
    """The chain that ends in `consumer`. An elementwise member may hold up to `longest_row` elements of a row."""
    readers, is_inner = readers_of(schedule), functools.cache(functools.partial(is_inner_reduction, schedule))
    before = schedule.stages[: schedule.stages.index(consumer)]
    earlier = [stage for stage in reversed(before) if is_unscheduled(stage) and not stage.is_output]

    def fits(stage: Stage, axes: RowAxes, leader: Stage) -> bool:
        others = [axis for axis in long_axes(stage) if axis not in set(axes.values())]
        if stage.op.reduction is not None:
            return not others and is_inner(stage) == is_inner(leader) and has_fixed_ranges(stage)
        is_fixed = not any(axis.extent.variables for axis in others)
        return not others or (is_fixed and trip_count(others) <= longest_row)

    def members_for(rows: Sequence[Axis], leader: Stage) -> dict[Stage, RowAxes]:
        if consumer.op.reduction is not None and is_inner(consumer) != is_inner(leader):
            return {}
        own = {consumer: {axis: axis for axis in rows}}
        for stage in earlier:
            axes = row_axes(stage, ((read, own.get(reader)) for reader, read in readers[stage]))
            if axes is not None and fits(stage, axes, leader):
                own[stage] = axes
        del own[consumer]
        return own

    # The nearest reduction says what a row is.
    reach: dict[Stage, dict[Expr, Expr]] = {consumer: {}}
    for stage in earlier:
        uses = [(reader, read) for reader, read in readers[stage] if reader in reach and read is not None]
        if uses and len(uses) == len(readers[stage]):
            indices = [substitute(index, reach[uses[0][0]]) for index in uses[0][1].operands]
            rows = tuple(axis for axis in long_axes(consumer) if axis in variables_in(*indices))
            if stage.op.reduction is None:
                reach[stage] = dict(zip(stage.op.axis, indices, strict=True))
            elif stage in (members := members_for(rows, stage)):
                return ReductionChain(consumer, rows, members)
    return _alone(consumer)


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
    return not any(map(varies, bounds))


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
    op = chain.consumer.op
    if chain.members or len(op.reduce_axis) != 1 or not op.reduce_axis[0].extent.reads:
        return None
    (terms,) = op.reduce_axis
    steering = terms.start.variables | terms.extent.variables
    count = max((place + 1 for place, axis in enumerate(op.axis) if axis in steering), default=0)
    if not count:
        return None
    columns = list(op.axis[count:])
    is_shared = all(axis.extent is ONE for axis in columns) and not needs_order(chain.consumer)
    return RaggedReduction(list(op.axis[:count]), columns, terms, is_shared)


def _reduced_runs(pattern: AccessPattern, stage: Stage) -> list[list[Axis]]:
    """Its reduction axes as the largest input lies, in groups that can be fused for free."""
    if not has_fixed_ranges(stage) or not pattern.reads or needs_order(stage):
        return [[axis] for axis in stage.op.reduce_axis]
    return pattern.runs(
        sorted(stage.op.reduce_axis, key=functools.partial(distance_along, pattern), reverse=True)
    )


def fuse_reduction_axes(schedule: Schedule, stage: Stage) -> list[Axis]:
    """Orders the stage's reduction axes as its largest input lies, and fuses those that need no division."""
    runs = _reduced_runs(access_pattern(schedule, stage), stage)
    stage.reorder(*(axis for run in runs for axis in run))
    return [stage.fuse(*run) for run in runs]


def split_reduction(
    schedule: Schedule, stage: Stage, loop: Axis, length: int, *, along: bool
) -> list[ReductionChain]:
    """Has a new stage reduce each `length` trips of `loop`, and `stage` join those parts. Gives the two, in order."""
    parts, _ = stage.split(loop, length)
    made = schedule.rfactor(stage.op.output(0), parts, -1 if along else 0)
    return [_alone(schedule[made[0] if isinstance(made, tuple) else made]), _alone(stage)]


def is_inner_reduction(schedule: Schedule, stage: Stage) -> bool:
    """Whether its reduction runs along memory, for long enough that lanes or threads should share it."""
    pattern = access_pattern(schedule, stage)
    runs = _reduced_runs(pattern, stage)
    if not runs or not has_fixed_ranges(stage):
        return False
    if needs_order(stage):
        if is_heavy(stage) and pattern.reads and distance_along(pattern, runs[-1][-1]) == 1:
            stage.refuse(
                "sharing of its rows",
                f"its reducer {stage.op.reduction.combiner.name!r} depends on the order of the terms",
                "Make it commutative, as an argmax is that breaks a tie by the lower index.",
            )
        return False
    if not (spatial := long_axes(stage)):
        return trip_count(runs[-1]) > 1
    if not pattern.reads or trip_count(runs[-1]) < _SHORTEST_ROW or reduces_all_pairs(schedule, stage):
        return False
    wide = [axis for axis in spatial if trip_count([axis]) >= 4] or spatial
    return min(distance_along(pattern, axis) for axis in runs[-1]) < min(
        distance_along(pattern, axis) for axis in wide
    )


def is_short(stage: Stage) -> bool:
    """Whether it reduces a few terms, always the same ones, and so is little more than elementwise."""
    op = stage.op
    is_fixed = has_fixed_ranges(stage) and all(isinstance(axis.extent, Const) for axis in op.reduce_axis)
    return (
        is_fixed
        and op.reduction is not None
        and op.reduction.where is TRUE
        and trip_count(op.reduce_axis) <= SHORT
    )


def is_all_pairs(outputs: Sequence[Axis], reduced: Sequence[Axis], values: Sequence[Expr]) -> bool:
    """Whether many outputs each meet the same terms, as bodies do: no read moves with both."""
    uses = {
        tuple(not read.variables.isdisjoint(axes) for axes in (outputs, reduced))
        for read in reads_in(*values)
    }
    return (
        uses - {(False, False)} == {(True, False), (False, True)} and trip_count(outputs) >= _FEWEST_PARTNERS
    )


def reduces_all_pairs(schedule: Schedule, stage: Stage) -> bool:
    """Whether the results along its last axis share all that moves with the terms. Lanes then take one each."""
    if not has_fixed_ranges(stage) or any(
        slack(part) is not None for part in conjuncts(stage.op.reduction.where)
    ):
        return False  # Its loops can stop early instead.
    return is_all_pairs(long_axes(stage)[-1:], stage.op.reduce_axis, stored_reads(schedule, stage))


def needs_order(stage: Stage) -> bool:
    """Whether its combiner is seen not to commute, like an argmax that leaves a tie to the earlier term."""
    combiner = stage.op.reduction.combiner
    if combiner.is_additive:
        return False
    types = [variable.dtype for variable in combiner.left]
    # With 0 for its identity, only 1 and 2 show an order. A tuple's quotients of those might round differently.
    samples = [(0, 1), (1, 1), (1, 0), *([(1, 2)] if len(types) == 1 and types != ["bool"] else [])]
    pairs = itertools.product(samples, repeat=len(types))
    for sample in itertools.islice(pairs, 81):
        a, b = (list(map(constant, side, types)) for side in zip(*sample, strict=True))
        results = zip(combiner.join(a, b), combiner.join(b, a), strict=True)
        if any(x is not y and not (x.variables or y.variables) for x, y in results):
            return True
    return False


def distance_along(pattern: AccessPattern, axis: Axis) -> float:
    """How far the read that spans the most points moves along `axis`; infinity if it stays, or that varies."""
    largest = max((position for _, position in pattern.reads), key=lambda at: trip_count(axes_in(*at.atoms)))
    moved = step(largest, axis)
    return math.inf if moved is None or not moved.terms or axis.extent is ONE else abs(estimate(moved.expr()))
