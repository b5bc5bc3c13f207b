"""Rewrites a scan whose steps only join a term to a total: to carry that wider, and to take parts of it at once."""

from collections.abc import Sequence

import attrs

from schedules.analysis.access import expanded
from schedules.analysis.axes import ceil_div, new_axis
from schedules.ir import dtypes
from schedules.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Axis,
    Call,
    Expr,
    Read,
    reads_in,
    rewrite,
    substitute,
    substituter,
    varies,
)
from schedules.ir.operations import call, cast, constant, select
from schedules.ir.promotion import apply
from schedules.ir.simplifier import Simplifier
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.schedule.time_loops import lag_of
from schedules.te.reduction import Reducer, comm_reducer, max_value, min_value
from schedules.te.tensor import ComputeOp, Operation, Tensor, WriteOp, plain
from schedules.te.totals import compensated_step, compensated_sum, renormalised, two_sum

_IDENTITIES = {
    "minimum": max_value,
    "maximum": min_value,
    "add": lambda dtype: constant(-0.0, dtype),
    "multiply": lambda dtype: constant(1, dtype),
    "and": lambda dtype: ~constant(0, dtype),
    "or": lambda dtype: constant(0, dtype),
    "xor": lambda dtype: constant(0, dtype),
}
"""Of the operations that give the same result however their terms are grouped, unless they round."""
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
        if (reducer := self._reducer()) is None or time.start is not ONE:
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
        op, dtype, operation = self.stage.op, self.term.dtype, self.operation
        reads = reads_in(*op.body)
        if any(own.is_inlined and own.op.time is op.time for own in self.schedule.stages):
            return None
        if any(index.reads for read in reads for index in read.operands):
            return None
        for read in (read for read in reads if read.tensor in op.destinations):
            if lag_of(read, op.indices, op.time) not in ((0, 1) if read.tensor in self.tensors else (0,)):
                return None
        if dtypes.is_float(dtype) and operation == "multiply":
            reason = "a part's product of floats might overflow where the whole does not"
            self.stage.refuse("parallel scan", reason, "If the factors are positive, sum their logarithms.")
            return None
        if len(self.tensors) > 1:
            return _PAIRS
        return comm_reducer(lambda a, b: call(operation, a.dtype, a, b), _IDENTITIES[operation], operation)


def match_accumulator(schedule: Schedule, stage: Stage) -> Accumulator | None:
    """The first state of a stage from `Scan.fuse`, if it is a total of terms that depend on no state.

    Floats that are added or multiplied count only if `te.scan` compensates them: others round as they are written.
    """
    op: WriteOp = stage.op
    last, values = _before(op, op.destinations[0]), op.body[:2]
    is_long: Expr = TRUE
    match values:
        case Call("select", (condition, total, _)), Call("select", (same, remainder, _)):
            if same is condition and not varies(condition):
                is_long, values = condition, (total, remainder)
    found, count = None, 1
    if len(values) == 2:
        found, count = compensated_step(values, last, _before(op, op.destinations[1])), 2
    match op.body[0]:
        case Call(operation, (a, b)) if found is None and operation in _IDENTITIES and last in {a, b}:
            rounds = dtypes.is_float(last.dtype) and operation in ("add", "multiply")
            found, count, is_long = None if rounds else (operation, b if a is last else a), 1, TRUE
    if found is None or any(
        read.tensor in op.destinations for read in reads_in(*expanded(schedule, found[1:]))
    ):
        return None
    return Accumulator(schedule, stage, op.destinations[:count], *found, is_long)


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
