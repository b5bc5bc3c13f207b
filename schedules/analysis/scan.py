"""Recognises a scan, and fuses its stages with each other and with those that read it."""

from collections.abc import Callable, Iterator, Sequence

import attrs

from schedules.analysis.reduction import has_fixed_ranges
from schedules.ir.expr import ONE, ZERO, Axis, Expr, reads_in, substituter, variables_in
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import apply, convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.ir.symbols import guards
from schedules.lowering.bounds import unproved_accesses
from schedules.lowering.folding import rings_of
from schedules.schedule.expansion import inlined_definitions, written_out
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.schedule.time_loops import along, columns_are_apart, lag_of, time_loops, time_of
from schedules.te.tensor import ComputeOp, Tensor, WriteOp


@attrs.frozen(eq=False)
class ScanReader:
    """A stage after a scan, of which each slice needs only the scan's latest steps. It could run in their loop."""

    stage: Stage
    """The stage, as it is now."""
    step: WriteOp
    """What would compute one slice at each step."""
    start: WriteOp | None
    """What would compute the slices that follow from the initial steps, if there are any."""


@attrs.frozen(eq=False)
class Scan:
    """The stages that a scan repeats. `match_scan` makes it. A *column* is one element of a step, at all times."""

    schedule: Schedule
    """The schedule that it is in."""
    time: Axis
    """The axis of its recurrence."""

    @property
    def stages(self) -> list[Stage]:
        """Those of one step, in order."""
        return next(stages for time, stages in time_loops(self.schedule.stages) if time is self.time)

    @property
    def stores_every_step(self) -> bool:
        """Whether some tensor is wanted at more than its last steps."""
        outputs = {tensor for op in self.schedule.outputs for tensor in op.outputs}
        return not rings_of(self.schedule.stages, outputs).keys() >= self._places().keys()

    def readers(self) -> Iterator[ScanReader]:
        """The stages that `sink` and `fuse` can take."""
        stages = self.schedule.stages
        for stage in stages[stages.index(self.stages[-1]) + 1 :]:
            is_free = isinstance(stage.op, ComputeOp) and not stage.is_arranged and time_of(stage) is None
            if is_free and (reader := self._reader(stage)) is not None:
                yield reader

    def sink(self, reader: ScanReader) -> None:
        """Moves `reader` into the time loop, so that the steps which it reads need not be kept."""
        schedule, stage, step = self.schedule, reader.stage, self.stages
        if reader.start is not None:
            schedule.insert(reader.start, before=step[0]).is_output = stage.is_output
        schedule.stages.remove(stage)
        schedule.stages.insert(schedule.stages.index(step[-1]) + 1, stage)
        schedule.replace(stage, reader.step)

    def fuse(self, takes: Callable[[ScanReader], bool] = lambda _: True) -> Stage | None:
        """Makes one stage of the step, and of the elementwise readers that `takes` accepts.

        Lowering puts the time among that stage's loops. None, with nothing changed, if columns wait for each other.
        """
        if self._fused() is None:
            return None
        for reader in self.readers():
            if takes(reader) and self._fused(reader.step) is not None:
                self.sink(reader)
        op, (*others, stage) = self._fused(), (stage for stage in self.stages if not stage.is_inlined)
        assert op is not None
        for other in others:
            self.schedule.stages.remove(other)
            stage.is_output |= other.is_output
        self.schedule.replace(stage, op)
        return stage

    @property
    def rows(self) -> Expr | None:
        """The length of each stage's first long axis, if no point along it reads another, as in a batch."""
        ops = [stage.op for stage in self.stages]
        if not all(_long(op.axis) for op in ops):
            return None
        rows = {op: _long(op.axis)[0] for op in ops}
        places = {own: [index is rows[op] for index in op.indices] for op in ops for own in op.destinations}
        for op, row in rows.items():
            reads = [read for read in reads_in(*op.expressions) if read.tensor in places]
            is_apart = all(read.operands[places[read.tensor].index(True)] is row for read in reads)
            bounds = (axis.start + axis.extent for axis in op.reduce_axis)
            if not is_apart or row.extent is not rows[ops[0]].extent or row in variables_in(*bounds):
                return None
        return rows[ops[0]].extent

    def group_rows(self, count: int) -> None:
        """Cuts `rows` into `count` equal groups. A CPU's thread takes one through all steps, and waits for no other."""
        group = Axis("group", ZERO, convert(count), "group")
        for stage in self.stages:
            op, row = stage.op, _long(stage.op.axis)[0]
            own = Axis(row.name, ZERO, row.extent // count, "spatial")
            moved = substituter({row: group * own.extent + own})
            axes, place = (
                tuple(own if axis is row else axis for axis in op.axis),
                tuple(map(moved, op.indices)),
            )
            body, places = tuple(map(moved, op.body)), (place,) * len(op.destinations)
            stage.compute_root()
            self.schedule.replace(
                stage, attrs.evolve(op, axis=axes, body=body, indices=place, places=places).declared()
            )

    def _writes(self) -> list[WriteOp]:
        return [stage.op for stage in self.stages if not stage.is_inlined]

    def _places(self) -> dict[Tensor, tuple[Expr, ...]]:
        return {key: at for op in self._writes() for key, at in zip(op.destinations, op.places, strict=True)}

    def _fused(self, *more: WriteOp) -> WriteOp | None:
        writes = [*self._writes(), *more]
        axes = _long(writes[0].axis)
        body, places = list[Expr](), list[tuple[Expr, ...]]()
        for write in writes:
            own = _long(write.axis)
            if write.reduce_axis or write.reduction is not None or _extents(own) != _extents(axes):
                return None
            moved = substituter({**dict.fromkeys(write.axis, ZERO), **dict(zip(own, axes, strict=True))})
            body += map(moved, write.body)
            places += (tuple(map(moved, place)) for place in write.places)
        op = WriteOp(
            name=writes[0].name,
            axis=axes,
            body=tuple(body),
            destinations=tuple(tensor for write in writes for tensor in write.destinations),
            indices=places[0],
            places=tuple(places),
        )
        return op.declared() if columns_are_apart(op, inlined_definitions(self.schedule.stages)) else None

    def _reader(self, stage: Stage) -> ScanReader | None:
        op, time, places = stage.op, self.time, self._places()
        if (body := self._in_terms_of_steps(stage)) is None:
            return None
        read = next(read for read in reads_in(*body) if read.tensor in places)
        index = Polynomial.of(read.operands[along(places[read.tensor], time)])
        axis = next((axis for axis in op.axis if axis in index.variables), None)
        if axis is None or (sign := index.around(axis)[0].constant) not in (1, -1):
            return None

        # The last step gives the last slice, and whatever the steps do not reach follows from the initial ones.
        rest = (Polynomial.of(axis.extent) - time.extent).constant
        first = Polynomial.of(time.start).constant
        if rest is None or first is None or not 0 <= rest <= first:
            return None

        def write(position: Expr, axes: Sequence[Axis], name: str) -> WriteOp:
            value = position if sign == 1 else axis.extent - 1 - position
            moved = substituter({axis: Polynomial.of(value).expr()})
            place, into = tuple(map(moved, op.indices)), tuple(stage.destinations)
            fields = {"axis": tuple(axes), "reduce_axis": op.reduce_axis, "body": tuple(map(moved, body))}
            return WriteOp(name=name, destinations=into, indices=place, **fields).declared()

        # In the order of the scan's own columns, by which stages are fused.
        ranks = {index: rank for rank, index in enumerate(read.operands)}
        columns = sorted((own for own in op.axis if own is not axis), key=lambda own: ranks.get(own, -1))
        step = write(time - first + rest, columns, op.name)
        lags = [lag_of(own, places[own.tensor], time) for own in reads_in(*step.body) if own.tensor in places]
        if not all(lag is not None and 0 <= lag <= first for lag in lags):
            return None
        early = Axis(axis.name, ZERO, Simplifier()(apply("minimum", axis.extent, rest)), "spatial")
        return ScanReader(stage, step, write(early, [early, *columns], f"{op.name}.start") if rest else None)

    def _in_terms_of_steps(self, stage: Stage) -> list[Expr] | None:
        """The body of `stage`, if it reads the scan, and otherwise only what is ready before the scan starts."""
        stages, op, places = self.schedule.stages, stage.op, self._places()
        later = stages[stages.index(self.stages[0]) :]
        between = later[: later.index(stage)]
        body = written_out(op.body, inlined_definitions(between))
        reads = reads_in(*body)
        read = {each.tensor for each in reads}
        late = {tensor for other in between for tensor in other.destinations}
        if read.isdisjoint(places) or not read & late <= places.keys() or not has_fixed_ranges(stage):
            return None
        if any(places[tensor][along(places[tensor], self.time)] is not self.time for tensor in read & late):
            return None
        writers = [other for other in stages if not set(stage.destinations).isdisjoint(other.destinations)]
        if writers != [stage] or (op.reduce_axis and op.reduction is None):
            return None
        # Writing inlined stages out loses the checks of the indices into them, so none may be needed.
        sizes = (
            convert(size) for tensor in (*op.input_tensors, *stage.destinations) for size in tensor.shape
        )
        known = Ranges().assuming(*(size >= 0 for size in sizes), *guards())
        gathers = any(index.reads for each in reads for index in each.operands)
        return None if gathers or any(unproved_accesses(op, known)) else body


def match_scan(schedule: Schedule, stage: Stage) -> Scan | None:
    """The scan of whose step `stage` is a part; None if there is none, or the step has been given a directive."""
    if (time := time_of(stage)) is None:
        return None
    scan = Scan(schedule, time)
    is_free = all(
        isinstance(own.op, WriteOp) and (own.is_inlined or not own.is_arranged) for own in scan.stages
    )
    return scan if is_free else None


def _long(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if axis.extent is not ONE)


def _extents(axes: Sequence[Axis]) -> list[Polynomial]:
    return [Polynomial.of(axis.extent) for axis in axes]
