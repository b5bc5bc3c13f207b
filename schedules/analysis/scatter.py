"""Recognises a scatter whose points may meet: which of them can, and what happens where they do."""

import math
from collections.abc import Mapping, Sequence

import attrs

from schedules.analysis.access import expanded
from schedules.analysis.monoids import Monoid, joined_term, monoid_of
from schedules.ir import dtypes
from schedules.ir.expr import ONE, Axis, Call, Expr, Read, variables_in
from schedules.ir.loops import flattened
from schedules.ir.operations import call, cast
from schedules.ir.promotion import convert
from schedules.schedule.relations import unflattened
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import WriteOp, tensors_read


@attrs.frozen(eq=False)
class Scatter:
    """The stage that makes a scatter's writes. `match_scatter` makes it.

    In ``out[rows[i], j] += x[i, j]``, `i` runs over its `points` and `j` over its `columns`. A point's *key* numbers
    the place that it writes, whatever the column. Two points meet if their keys are equal.
    """

    schedule: Schedule
    """The schedule that it is in."""
    stage: Stage
    """The stage."""
    points: tuple[Axis, ...]
    """The axes that decide the key. Points that meet are to be taken in the row-major order of these."""
    columns: tuple[Axis, ...]
    """The axes that are in the place unchanged, and that no other index of it depends on."""
    operation: str | None
    """``last`` if the last point wins, or what joins a term, such as ``add``. None for a user's own reducer."""
    term: Expr
    """What a point writes or joins. With no `operation`, what it leaves in the place."""

    @property
    def monoid(self) -> Monoid | None:
        """What joins the terms in any grouping. A product of floats has none, since a part of it might overflow."""
        operation, dtype = self.operation, self.term.dtype
        if operation is None or operation == "last" or (operation == "multiply" and dtypes.is_float(dtype)):
            return None
        return monoid_of(operation, dtype)

    @property
    def keys(self) -> Expr:
        """How many keys there are."""
        return math.prod(self._sizes(), start=ONE)

    def key_of(self, indices: Sequence[Expr]) -> Expr:
        """The key of a place."""
        return flattened([indices[at] for at in self._keyed()], self._sizes())

    def place_of(self, key: Expr, column: Mapping[Expr, Expr]) -> list[Expr]:
        """The place that has this key, at a value of each of `columns`."""
        found = dict(zip(self._keyed(), unflattened(key, self._sizes()), strict=True))
        return [found[at] if at in found else column[index] for at, index in enumerate(self.stage.op.indices)]

    def drop_remainder(self) -> None:
        """Makes a compensated total a plain one, for kernels that keep its remainder to themselves."""
        op, schedule = self.stage.op, self.schedule
        if len(op.destinations) == 1 or self.operation is None:
            return
        total, remainder = op.destinations
        plain = call(self.operation, total.dtype, Read(total, op.indices), self.term)
        for stage in [stage for stage in schedule.stages if remainder in stage.destinations]:
            if total not in stage.destinations:
                schedule.stages.remove(stage)
                continue
            body = (plain,) if stage is self.stage else stage.op.body[:1]
            only = attrs.evolve(stage.op, body=body, destinations=(total,), places=stage.op.places[:1])
            schedule.replace(stage, only.declared())

    def _keyed(self) -> list[int]:
        return [at for at, index in enumerate(self.stage.op.indices) if index not in set(self.columns)]

    def _sizes(self) -> list[Expr]:
        return [convert(self.stage.destinations[0].shape[at]) for at in self._keyed()]


def match_scatter(schedule: Schedule, stage: Stage) -> Scatter | None:
    """None unless `stage` writes through indices at which points may meet, and has been given no directive."""
    op = stage.op
    is_scatter = isinstance(op, WriteOp) and op.time is None and op.reduction is None and op.reduce_axis
    if not is_scatter or stage.is_arranged or stage not in schedule.stages:
        return None
    places = {index: at for at, index in enumerate(op.indices) if index in set(op.axis)}
    others = [at for at in range(len(op.indices)) if at not in places.values()]
    steering = variables_in(*expanded(schedule, [op.indices[at] for at in others]))
    axes = sorted(op.axis, key=places.__getitem__)
    # Any order of the other axes would do. This one is most often that of memory.
    outer = [axis for axis in axes if axis in steering and places[axis] < others[0]]
    inner = [axis for axis in axes if axis in steering and places[axis] > others[0]]
    columns = tuple(axis for axis in axes if axis not in steering)
    return Scatter(schedule, stage, (*outer, *op.reduce_axis, *inner), columns, *_operation(op))


def _operation(op: WriteOp) -> tuple[str | None, Expr]:
    values, old = op.body, [Read(tensor, op.indices) for tensor in op.destinations]
    if op.destinations[0] not in tensors_read(values):
        return "last", values[0]
    match values[0]:
        case Call("cast", (Call("minimum" | "maximum") as wide,)) if old[0].dtype in dtypes.HALVES:
            found = joined_term([wide], [cast(old[0], wide.dtype)])
        case _:
            found = joined_term(values, old)
    if found is None or op.destinations[0] in tensors_read([found.term]):
        return None, values[0]
    return found.operation, found.term
