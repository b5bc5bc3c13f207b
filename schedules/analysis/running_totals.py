"""Rewrites a scan whose steps only join a term to a total: to carry that wider, and to take parts of it at once."""

from collections.abc import Sequence

import attrs

from schedules.analysis.access import expanded
from schedules.analysis.axes import ceil_div, new_axis
from schedules.analysis.monoids import IDENTITIES, Monoid, joined_term, monoid_of, rounds
from schedules.ir import dtypes
from schedules.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Axis,
    Expr,
    Read,
    Var,
    reads_in,
    rewrite,
    substitute,
    substituter,
    variables_in,
)
from schedules.ir.operations import call, cast, constant, select
from schedules.ir.promotion import apply, astype
from schedules.ir.simplifier import Simplifier
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.schedule.time_loops import lag_of
from schedules.te.reduction import Reducer, comm_reducer
from schedules.te.tensor import ComputeOp, Operation, Tensor, WriteOp, plain
from schedules.te.totals import compensated_sum, renormalised, two_sum

_PAIRS = comm_reducer(lambda a, b: compensated_sum(a[0], a[1] + b[1], b[0]), lambda *_: (-0.0, 0.0), "sum")
_ROUGH_PAIRS = comm_reducer(lambda a, b: two_sum(a[0], a[1] + b[1], b[0]), lambda *_: (-0.0, 0.0), "sum")
"""Faster, since the remainder never returns to the total. So the total alone is not the nearest float."""


@attrs.frozen(eq=False)
class Accumulator:
    """A state of a fused scan to which each step joins one term. `match_accumulator` makes it."""

    schedule: Schedule
    """The schedule that it is in."""
    stage: Stage
    """The scan's one stage."""
    tensors: tuple[Tensor, ...]
    """The total, and for a compensated one the remainder."""
    operation: str
    """What joins a term to the total, such as ``add``."""
    term: Expr
    """The term at the scan's time."""
    is_long: Expr = TRUE
    """For a compensated total, whether the scan is long enough to use the remainder."""
    is_rounded: bool = False
    """Whether each step rounds as it is written, so that the terms must be taken in order."""

    @property
    def is_alone(self) -> bool:
        """Whether a step hands nothing else to the next, and needs only its term and the total."""
        op, reads = self.stage.op, reads_in(*self.stage.op.body)
        if any(own.is_inlined and own.op.time is op.time for own in self.schedule.stages):
            return False
        if op.time.start is not ONE or any(index.reads for read in reads for index in read.operands):
            return False
        return all(
            lag_of(read, op.indices, op.time) in ((0, 1) if read.tensor in self.tensors else (0,))
            for read in reads
            if read.tensor in op.destinations
        )

    def starts(self) -> list[Stage]:
        """The stages that write the initial step, the total's first; none unless `results` holds for it too."""
        op, own = self.stage.op, set(self.stage.destinations)
        writers = (stage for stage in self.schedule.stages if not own.isdisjoint(stage.destinations))
        first, *readers = (stage for stage in writers if stage is not self.stage)
        follow = all(not own.isdisjoint(stage.op.input_tensors) for stage in readers)
        are_all = len(readers) == len(own) - len(self.tensors)
        is_timeless = op.time not in variables_in(*self.results([Var("total", self.term.dtype)] * 2))
        return [first, *readers] if follow and are_all and is_timeless else []

    def monoid(self) -> Monoid | None:
        """What joins the terms in any grouping. None if they must be taken in order."""
        return None if self._reducer() is None else monoid_of(self.operation, self.term.dtype)

    def state(self, lag: int) -> list[Expr]:
        """The reads of `tensors` so many steps before the scan's time."""
        op = self.stage.op
        place = tuple(map(substituter({op.time: op.time - lag}), op.indices))
        return [Read(tensor, place) for tensor in self.tensors]

    def lags(self) -> list[int]:
        """The lags at which `results` needs the total: 0, and 1 too if a reader leaves out its own step's term."""
        op = self.stage.op
        reads = (read for read in reads_in(*op.body[len(self.tensors) :]) if read.tensor is self.tensors[0])
        return [0, 1] if any(lag_of(read, op.indices, op.time) for read in reads) else [0]

    def results(self, totals: Sequence[Expr]) -> list[Expr]:
        """What a step writes in each of the stage's tensors, given the total at each of `lags`. A remainder is 0."""
        op, count = self.stage.op, len(self.tensors)
        values = [totals[0], constant(0, totals[0].dtype)][:count]

        def known(node: Expr) -> Expr:
            if not isinstance(node, Read) or node.tensor not in op.destinations:
                return node
            if node.tensor is self.tensors[0]:
                return totals[lag_of(node, op.indices, op.time) or 0]
            return astype(values[op.destinations.index(node.tensor)], node.dtype)

        for value in op.body[count:]:
            values.append(rewrite(value, known))
        return values

    def shortened(self) -> "Accumulator":
        """Carries a compensated total so that each step waits for only one operation of the last, and is as exact.

        A pair of float32 becomes one float64. A sum of float64 gathers its errors beside it, and each result adds them.
        """
        is_narrow = self.tensors[0].dtype == "float32"
        if len(self.tensors) == 1 or not (is_narrow or self.operation == "add"):
            return self
        (total, remainder), op, schedule = self.tensors, self.stage.op, self.schedule
        count, term, zero = 1 if is_narrow else 2, cast(self.term, "float64"), constant(0, "float64")
        carried = Operation(name=f"{total.name}.wide").declare([total.shape] * count, ["float64"] * count)
        (start,) = (own for own in schedule.stages if own is not self.stage and remainder in own.destinations)
        first = start.op.body[0]
        schedule.replace(start, _writing(start.op, [total, *carried], [first, cast(first, "float64"), zero]))

        def from_carried(node: Expr) -> Expr:
            if not isinstance(node, Read) or node.tensor is not total:
                return node
            held = [Read(tensor, node.operands) for tensor in carried]
            return cast(held[0], "float32") if is_narrow else renormalised(*held)[0]

        if is_narrow:  # Rounding the exact result of two float32 twice gives what rounding it once does.
            new = call(self.operation, "float64", _before(op, carried[0]), term)
            values = [select(self.is_long, new, cast(cast(new, "float32"), "float64"))]
        else:
            rough, error = two_sum(_before(op, carried[0]), _before(op, carried[1]), term)
            values = [rough, select(self.is_long, error, zero)]
        values += (rewrite(value, from_carried) for value in (Read(total, op.indices), *op.body[2:]))
        schedule.replace(self.stage, _writing(op, [*carried, total, *op.destinations[2:]], values))
        return attrs.evolve(self, tensors=tuple(carried), term=term)

    def split(self, parts: int, least: int) -> list[Stage]:
        """Cuts the time into up to `parts` runs of at least `least` steps, which are a new first axis of the stage.

        Each run starts from the total of those before it. Gives the two reductions that find those totals; none,
        with nothing changed, if the terms may not be regrouped.
        """
        op, schedule, time = self.stage.op, self.schedule, self.stage.op.time
        if (reducer := self._reducer()) is None:
            return []
        length = Simplifier()(apply("maximum", ceil_div(time.extent, parts), least))
        count = Simplifier()(apply("maximum", (time.extent + length - 1) // length, 1))

        def reduction(
            join: Reducer, name: str, part: Axis, over: Axis, *terms: Expr, **options: object
        ) -> Stage:
            found = join(terms if len(terms) > 1 else terms[0], over, **options)
            fresh = {axis: new_axis(axis.name, axis.extent) for axis in op.axis}
            body = tuple(map(substituter(fresh), found if isinstance(found, tuple) else [found]))
            made = ComputeOp(name=name, axis=(part, *fresh.values()), reduce_axis=(over,), body=body)
            stage = schedule.insert(made.declared(), before=self.stage)
            stage.is_derived = True
            return stage

        name, zero = self.tensors[0].name, constant(0, self.term.dtype)
        part, step = new_axis("part", count - 1), new_axis("step", length, reduces=True)
        term = substitute(self.term, {time: part * length + step + 1})
        sums = reduction(
            _ROUGH_PAIRS if reducer is _PAIRS else reducer,
            f"{name}.part",
            part,
            step,
            *(term, zero)[: len(self.tensors)],
        )

        part, earlier = new_axis("part", count), new_axis("earlier", count - 1, reduces=True)
        initial = [substitute(_before(op, tensor), {time: ONE}) for tensor in self.tensors]
        terms = [Read(tensor, (earlier, *op.axis)) for tensor in sums.destinations]
        # With no steps, there may not even be an initial one.
        initial = [select(time.extent >= 0, value, zero) for value in initial]
        options = {"where": earlier < part, "init": initial if len(initial) > 1 else initial[0]}
        starts = reduction(reducer, f"{name}.before", part, earlier, *terms, **options)
        self._run_in_parts(starts.destinations, new_axis("part", count), length)
        return [sums, starts]

    def _run_in_parts(self, starts: Sequence[Tensor], part: Axis, length: Expr) -> None:
        """Each part accumulates in a tensor of its own, from which the totals are copied to where they belong."""
        op, old, count = self.stage.op, self.stage.op.time, len(self.tensors)
        time = Axis(old.name, ONE, Simplifier()(apply("minimum", old.extent - part * length, length)), "time")
        sizes = zip(op.indices, self.tensors[0].shape, strict=True)
        shape = (plain(part.extent), *(plain(length + 1) if index is old else size for index, size in sizes))
        runs = [Operation(name=f"{own.name}.run").declare([shape], [own.dtype])[0] for own in self.tensors]
        axes = (part, *op.axis)

        def at(step: Expr) -> tuple[Expr, ...]:
            return (part, *(step if index is old else index for index in op.indices))

        first = tuple(Read(own, axes) for own in starts)
        start = WriteOp(name=runs[0].name, axis=axes, body=first, destinations=tuple(runs), indices=at(ZERO))
        self.schedule.insert(start.declared(), before=self.stage)

        held = {
            read: Read(runs[self.tensors.index(read.tensor)], at(time - lag))
            for read in reads_in(*op.body)
            if read.tensor in self.tensors and (lag := lag_of(read, op.indices, old)) is not None
        }
        moved = substituter({**held, old: part * length + time})
        body = tuple(map(moved, op.body))
        made = WriteOp(
            name=op.name,
            axis=axes,
            body=(*body[:count], *(Read(own, at(time)) for own in runs), *body[count:]),
            destinations=(*runs, *op.destinations),
            indices=at(time),
            places=(*[at(time)] * count, *(tuple(map(moved, place)) for place in op.places)),
        )
        self.stage.replaced, self.stage.is_derived = op, True
        self.schedule.replace(self.stage, made.declared())

    def _reducer(self) -> Reducer | None:
        """What joins the terms in any grouping. None if that might differ, or the stage carries more than the total."""
        dtype, operation = self.term.dtype, self.operation
        if self.is_rounded or not self.is_alone:
            return None
        if dtypes.is_float(dtype) and operation == "multiply":
            reason = "a part's product of floats might overflow where the whole does not"
            self.stage.refuse("parallel scan", reason, "If the factors are positive, sum their logarithms.")
            return None
        if len(self.tensors) > 1:
            return _PAIRS
        return comm_reducer(lambda a, b: call(operation, a.dtype, a, b), IDENTITIES[operation], operation)


def match_accumulator(schedule: Schedule, stage: Stage, *, may_round: bool = False) -> Accumulator | None:
    """The first state of a stage from `Scan.fuse`, if it is a total of terms that depend on no state.

    Floats that are added or multiplied count only if `te.scan` compensates them: others round as they are written.
    With `may_round` those count too, for a kernel that takes their terms in order.
    """
    op: WriteOp = stage.op
    found = joined_term(op.body, [_before(op, tensor) for tensor in op.destinations[:2]], may_round=may_round)
    if found is None or any(
        read.tensor in op.destinations for read in reads_in(*expanded(schedule, [found.term]))
    ):
        return None
    tensors = op.destinations[: 2 if found.is_compensated else 1]
    is_rounded = not found.is_compensated and rounds(found.operation, found.term.dtype)
    return Accumulator(schedule, stage, tensors, found.operation, found.term, found.is_long, is_rounded)


def _before(op: WriteOp, tensor: Tensor) -> Read:
    """The element of `tensor` one step before the one that `op` writes first."""
    assert op.time is not None
    return Read(tensor, tuple(map(substituter({op.time: op.time - 1}), op.indices)))


def _writing(op: WriteOp, tensors: Sequence[Tensor], body: Sequence[Expr]) -> WriteOp:
    """`op` with others in place of its first two destinations, and a value of `body` for each."""
    places = (op.indices,) * (len(tensors) - len(op.places) + 2) + op.places[2:]
    return attrs.evolve(
        op, destinations=tuple(tensors), body=tuple(body[: len(tensors)]), places=places
    ).declared()
