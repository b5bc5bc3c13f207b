"""What a stage's loops do to memory, for schedules that go by structure."""

import math
import weakref
from collections.abc import Sequence

import attrs

from schedules.ir.cost import cost, estimate
from schedules.ir.dtypes import INDEX
from schedules.ir.expr import (
    ONE,
    Axis,
    Call,
    Expr,
    Read,
    Var,
    evaluate,
    reads_in,
    rewrite,
    variables_in,
    varies,
    walk,
)
from schedules.ir.polynomial import Polynomial
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.lowering.bounds import loop_axes, within_axes
from schedules.lowering.program import buffer_for
from schedules.schedule.expansion import inlined_definitions, written_out
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp

_LONGEST_SHORT_STEP = 4
_MANY_POINTS = 1 << 18


def expanded(schedule: Schedule, values: Sequence[Expr]) -> list[Expr]:
    """`values` with every inlined stage written out."""
    return written_out(values, inlined_definitions(schedule.stages))


@attrs.frozen
class AccessPattern:
    """The flat positions that a stage touches, as polynomials in its axes, away from every edge."""

    reads: tuple[tuple[Read, Polynomial], ...]
    """Each read, with its flat position in its tensor."""
    write: Polynomial
    """The flat position that is written."""
    tested: frozenset[Var]
    """Axes that are used for more than finding elements: in conditions, in clamps or as values."""
    cost: int
    """What one point costs, in additions."""

    def write_step(self, axis: Axis) -> Polynomial | None:
        """How far the write moves when `axis` grows by one; None if that is not fixed."""
        return step(self.write, axis)

    def is_contiguous(self, axis: Axis) -> bool:
        """Whether each read either runs along memory or stands still as `axis` grows."""
        steps = (step(position, axis) for _, position in self.reads)
        return all(moved is not None and moved.constant in (0, 1) for moved in steps)

    def in_memory_order(self, axes: Sequence[Axis]) -> list[Axis]:
        """`axes` in the order of the output's layout, the slowest first. Those of one trip come before all."""

        def distance(axis: Axis) -> float:
            moved = self.write_step(axis)
            return math.inf if moved is None or axis.extent is ONE else abs(estimate(moved.expr()))

        return sorted(axes, key=distance, reverse=True)

    def crossing(self, inner: Axis, others: Sequence[Axis]) -> Axis | None:
        """The axis among `others` along which runs a read that `inner` takes in long steps: a transposition."""
        for _, position in self.reads:
            along = step(position, inner)
            if along is not None and abs(estimate(along.expr())) > _LONGEST_SHORT_STEP:
                for axis in others:
                    if (moved := step(position, axis)) is not None and moved.constant in (1, -1):
                        return axis
        return None

    def runs(self, axes: Sequence[Axis]) -> list[list[Axis]]:
        """`axes` in groups, each of which can be fused for free. Those of one trip join any group."""
        groups: list[list[Axis]] = []
        last = None
        for axis in axes:
            if not groups or not (last is None or axis.extent is ONE or self.run_together(last, axis)):
                groups.append([])
            groups[-1].append(axis)
            last = last if axis.extent is ONE else axis
        return groups

    def run_together(self, outer: Axis, inner: Axis) -> bool:
        """Whether fusing two axes leaves no division behind, because everything walks them as one."""
        return outer not in self.tested and self.run_together_inside(outer, inner)

    def run_together_inside(self, outer: Axis, inner: Axis) -> bool:
        """As `run_together`, but `outer` may be tested, as a pixel is for its edges while its channels are not."""
        if inner in self.tested:
            return False
        for position in (self.write, *(_without_lookups(position) for _, position in self.reads)):
            far, near = step(position, outer), step(position, inner)
            if far is None or near is None or far != near * inner.extent:
                return False
        return True


def _without_lookups(position: Polynomial) -> Polynomial:
    """Without the terms that depend on the axes only through other reads, which have their own positions."""

    def is_lookup(atom: Expr) -> bool:
        outside = walk(atom, skip=lambda node: isinstance(node, Read))
        return atom.reads and not any(isinstance(node, Axis) for node in outside)

    def depends(atom: Expr) -> bool:
        return varies(atom) and not is_lookup(atom)

    return Polynomial(term for term in position if any(map(depends, term[0])))


def step(position: Polynomial, axis: Axis) -> Polynomial | None:
    line = position.linear_in(axis)
    return None if line is None else line[0]


_patterns: weakref.WeakKeyDictionary[ComputeOp, tuple[object, list[Expr], AccessPattern]] = (
    weakref.WeakKeyDictionary()
)
"""Each hook asks several times. The expressions are kept with it, so that their ids in its key stay theirs."""


def access_pattern(schedule: Schedule, stage: Stage) -> AccessPattern:
    """How the loops of `stage` move through memory, with inlined stages written out."""
    op: ComputeOp = stage.op
    values = expanded(schedule, [*(op.body if op.reduction is None else op.reduction.operands), *op.indices])
    key = id(stage.destinations[0].op.strides), *map(id, values)
    if op not in _patterns or _patterns[op][0] != key:
        _patterns[op] = key, values, _pattern(stage, values)
    return _patterns[op][2]


def _pattern(stage: Stage, values: Sequence[Expr]) -> AccessPattern:
    op: ComputeOp = stage.op
    simplify = Simplifier(within_axes(Ranges(), [*loop_axes(op), *op.reduce_axis]))
    body, place = values[: len(values) - len(op.indices)], values[len(values) - len(op.indices) :]
    tested: set[Var] = set()

    def unclamped(node: Expr) -> Expr:
        if (inside := in_the_interior(node)) is not node:
            tested.update(node.variables)
        return inside

    def position(read: Read) -> Polynomial:
        return Polynomial.of(rewrite(simplify(buffer_for(read.tensor).flat_index(read.operands)), unclamped))

    reads = tuple((read, position(read)) for read in reads_in(*body))
    write = position(Read(stage.destinations[0], tuple(place)))
    outside_reads = walk(*body, skip=lambda node: isinstance(node, Read))
    tested.update(node for node in outside_reads if isinstance(node, Axis))
    tested.update(*(variables_in(axis.start, axis.extent) for axis in op.reduce_axis))
    return AccessPattern(reads, write, frozenset(tested), cost(body))


def in_the_interior(index: Expr) -> Expr:
    """What an index that is clamped, reflected or wrapped comes to away from the edges; any other as it is."""
    if not isinstance(index, Call) or index.dtype != INDEX or index.reads or not varies(index):
        return index
    match index:
        case Call("minimum" | "maximum", (a, b)) if varies(a) != varies(b):
            return a if varies(a) else b
        case Call("abs", (a,)) if (holds := _mostly(a >= 0)) is not None:
            return a if holds else -a
        case Call("select", (condition, a, b)) if (holds := _mostly(condition)) is not None:
            return a if holds else b
        case Call("remainder", (a, period)) if _mostly((a >= 0) & (a < period)):
            return a
    return index


def _mostly(condition: Expr) -> bool | None:
    """What it comes to a quarter of the way in from each end of the axes; None if the two differ."""

    def sample(variable: Var, quarters: int) -> int:
        if not isinstance(variable, Axis):
            return estimate(variable)
        return estimate(variable.start) + estimate(variable.extent) * quarters // 4

    low, high = (evaluate(condition, {v: sample(v, at) for v in condition.variables}) for at in (1, 3))
    return bool(low) if low == high else None


def is_heavy(stage: Stage) -> bool:
    """Whether it has so many points that its user should hear of a schedule that it is refused."""
    return trip_count([*stage.op.axis, *stage.op.reduce_axis]) >= _MANY_POINTS


def trip_count(axes: Sequence[Axis]) -> int:
    """About how many points `axes` span. An empty one counts as 1, since schedules divide by this."""
    return math.prod(max(estimate(axis.extent), 1) for axis in axes)
