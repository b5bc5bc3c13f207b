"""Schedules the step of a scan as a program of its own, and moves what no step changes out of the time loop.

To the hooks, the step's stages have no time axis. What they read of earlier steps is an input, and what they read
from outside the scan is a constant. So a product is tiled as any other is, and its weights are packed once.
"""

from collections.abc import Callable, Sequence

import attrs

from schedules.analysis.axes import new_axis
from schedules.analysis.reduction import has_fixed_ranges
from schedules.analysis.scan import Scan
from schedules.ir import dtypes
from schedules.ir.cost import cost
from schedules.ir.expr import (
    TRUE,
    ZERO,
    Axis,
    Const,
    Expr,
    Read,
    reads_in,
    rewrite,
    substitute,
    substituter,
    walk,
)
from schedules.ir.polynomial import Polynomial
from schedules.lowering.bounds import paths_to
from schedules.lowering.program import buffer_for
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.schedule.time_loops import holds_its_time, lag_of
from schedules.te.tensor import (
    ComputeOp,
    Shape,
    Tensor,
    WriteOp,
    dense_strides,
    plain,
    redeclared,
    redirected,
)

_WORTH_HOISTING = 10  # More than the load that takes its place, with a few operations to spare.


def hoist_invariants(scan: Scan) -> None:
    """Gives a stage before the scan to each costly part of a step's expressions that is the same at every time."""
    schedule, first = scan.schedule, scan.stages[0]
    for stage in scan.stages:
        op, reads = stage.op, dict[Expr, Expr]()
        if op.reduction is not None and (op.reduction.where is not TRUE or not has_fixed_ranges(stage)):
            continue
        for value in _invariants(op.body if op.reduction is None else op.reduction.sources, scan.time):
            axes = [axis for axis in (*op.axis, *op.reduce_axis) if axis in value.variables]
            fresh = [new_axis(axis.name, axis.extent) for axis in axes]
            body = substitute(value, {old: old.start + new for old, new in zip(axes, fresh, strict=True)})
            made = ComputeOp(name=f"{op.name}.invariant", axis=tuple(fresh), body=(body,)).declared()
            schedule.insert(made, before=first)
            reads[value] = Read(made.output(0), tuple(axis - axis.start for axis in axes))
        if reads:
            schedule.replace(stage, attrs.evolve(op, body=tuple(map(substituter(reads), op.body))).declared())


def _invariants(values: Sequence[Expr], time: Axis) -> list[Expr]:
    """The largest such parts that no condition guards. A half would be rounded if it were stored."""
    paths, found = paths_to(values), list[Expr]()

    def is_settled(node: Expr) -> bool:
        is_fixed = node.reads and time not in node.variables
        is_storable = node.dtype == dtypes.strong(node.dtype) == dtypes.widened(node.dtype)
        if is_fixed and is_storable and paths[node] == [()] and cost([node]) > _WORTH_HOISTING:
            found.append(node)
        return not node.reads or node in set(found)

    list(walk(*values, skip=is_settled))
    return list(dict.fromkeys(found))


def arrange_step(scan: Scan, arrange: Callable[[Schedule], object]) -> bool:
    """Has `arrange` schedule the step, and says whether it did. A step that is one nest of loops needs none of this."""
    schedule, stages = scan.schedule, scan.stages
    if holds_its_time(stages, schedule.stages):
        return False
    if not _reads_only_steps(stages, scan.time):
        reason = "its scan reads further back than the init is known to reach"
        stages[-1].refuse("schedule of its step", reason, "Give the init that many steps, as a fixed number.")
        return False
    step = _Step(schedule, scan.time, stages)
    arrange(step.schedule)
    start = schedule.stages.index(stages[0])
    schedule.stages[start : start + len(stages)] = step.hoisted()
    return True


def _reads_only_steps(stages: Sequence[Stage], time: Axis) -> bool:
    """Whether even the first step reaches back to none before the start. A hook may move a read out of its guard."""
    places = {tensor: stage.op.indices for stage in stages for tensor in stage.destinations}
    reads = reads_in(*(value for stage in stages for value in stage.op.body))
    lags = [lag_of(read, places[read.tensor], time) or 0 for read in reads if read.tensor in places]
    return isinstance(time.start, Const) and max(lags, default=0) <= time.start.value


class _Step:
    def __init__(self, outer: Schedule, time: Axis, stages: Sequence[Stage]) -> None:
        self._time = time
        self._writers: dict[Tensor, WriteOp] = {
            tensor: stage.op for stage in stages for tensor in stage.destinations
        }
        self._slices: dict[tuple[Tensor, int], Tensor] = {}
        """What stands for a tensor of the scan so many steps ago."""
        self._results: dict[ComputeOp, Stage] = {}
        """The stages whose tensors outlast the step, by what computes one step of them."""
        copies = _inlined_copies(outer, stages)
        for stage in stages:
            write, is_result = stage.op, not stage.op.is_intermediate
            body = tuple(rewrite(value, self._sliced) for value in redirected(write.body, copies))
            strides = _strides(write.destinations[0], write.indices, write.axis) if is_result else None
            fields = {"axis": write.axis, "reduce_axis": write.reduce_axis, "body": body, "strides": strides}
            op = ComputeOp(name=write.name, tag=write.tag, **fields).declared()
            self._slices.update(zip([(tensor, 0) for tensor in write.destinations], op.outputs, strict=True))
            if is_result:
                self._results[op] = stage
        outside = {tensor for stage in outer.stages for tensor in stage.op.input_tensors}
        earlier = {tensor for (_, lag), tensor in self._slices.items() if lag}
        self.schedule = Schedule(list(self._results), outside | earlier)
        self.schedule.constants = outside
        for copy in copies.values():
            self.schedule[copy].compute_inline()

    def hoisted(self) -> list[Stage]:
        """The arranged stages, writing to the scan's tensors. Those that are the same at every step come first."""
        views = [_view(tensor, tensor.op) for (_, lag), tensor in self._slices.items() if lag]
        for op, original in self._results.items():
            stage, write = self.schedule[op], original.op
            whole = tuple(Read(tensor, write.indices) for tensor in write.destinations)
            views.append(_view(op.output(0), redeclared(op, body=whole, reduce_axis=())[0].op))
            now, point = stage.op, dict(zip(write.axis, stage.op.axis, strict=True))
            place = tuple(substitute(index, point) for index in write.indices)
            fields = {"axis": now.axis, "reduce_axis": now.reduce_axis, "body": now.body, "indices": place}
            stage.op = WriteOp(name=now.name, destinations=write.destinations, **fields).declared()
            stage.is_output = original.is_output
        changing: set[Tensor] = set()
        before, inside = list[Stage](), list[Stage]()
        for stage in (*views, *self.schedule.stages):
            changes = bool(stage.op.scan_axes) or not changing.isdisjoint(stage.op.input_tensors)
            changing.update(stage.destinations if changes else ())
            (inside if changes else before).append(stage)
        return before + inside

    def _sliced(self, node: Expr) -> Expr:
        if not isinstance(node, Read) or node.tensor not in self._writers:
            return node
        tensor, write = node.tensor, self._writers[node.tensor]
        lag = lag_of(node, write.indices, self._time) or 0
        if (tensor, lag) not in self._slices:
            axes = tuple(Axis(axis.name, ZERO, axis.extent, "spatial") for axis in write.axis)
            moved = substituter({**dict(zip(write.axis, axes, strict=True)), self._time: self._time - lag})
            element = Read(tensor, tuple(map(moved, write.indices)))
            strides = _strides(tensor, element.operands, axes)
            op = ComputeOp(name=f"{tensor.name}.earlier", axis=axes, body=(element,), strides=strides)
            self._slices[tensor, lag] = op.declared().output(0)
        # Where the step writes at more than a bare axis, that is a group's own row, and so is what it reads.
        point = {
            axis: operand if index is axis else (Polynomial.of(operand) - index + axis).expr()
            for index, operand in zip(write.indices, node.operands, strict=True)
            for axis in index.variables.intersection(write.axis)
        }
        return Read(self._slices[tensor, lag], tuple(point[axis] for axis in write.axis))


def _inlined_copies(outer: Schedule, stages: Sequence[Stage]) -> dict[Tensor, Tensor]:
    """A copy of each inlined tensor that the step reads from outside, which its hooks are free to store."""
    wanted = {read.tensor for stage in stages for read in reads_in(*stage.op.body)}
    found = []
    for stage in reversed(outer.stages[: outer.stages.index(stages[0])]):
        if stage.is_inlined and not wanted.isdisjoint(stage.destinations):
            wanted.update(stage.op.input_tensors)
            found.append(stage)
    copies: dict[Tensor, Tensor] = {}
    for stage in reversed(found):
        copies.update(zip(stage.destinations, stage.op.reading(copies).outputs, strict=True))
    return copies


def _view(tensor: Tensor, op: object) -> Stage:
    """An inlined stage that gives `tensor`, and the others of its operation, the elements of `op`."""
    stage = Stage(tensor.op)
    stage.op, stage.is_inlined, stage.is_derived = op, True, True
    return stage


def _strides(tensor: Tensor, place: Sequence[Expr], axes: Sequence[Axis]) -> Shape | None:
    """How far `place` moves in `tensor` along each of `axes`; None if that is row-major."""
    position = Polynomial.of(buffer_for(tensor).flat_index(place))
    found = [position.around(axis)[0] for axis in axes]
    dense = dense_strides([axis.extent for axis in axes], range(len(axes)))
    return None if found == list(map(Polynomial.of, dense)) else tuple(plain(step.expr()) for step in found)
