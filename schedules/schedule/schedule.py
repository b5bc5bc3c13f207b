"""A schedule: a stage for each operation behind some outputs."""

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from schedules.errors import ScheduleError
from schedules.ir.expr import ZERO, Axis, Expr, Read, substituter
from schedules.schedule.expansion import written_out
from schedules.schedule.rfactor import factor_reduction
from schedules.schedule.stage import Stage
from schedules.schedule.time_loops import time_loops, time_of
from schedules.te.declaration import copy_of, one_or_several
from schedules.te.inner_calls import implementation_of
from schedules.te.tensor import (
    ComputeOp,
    Operation,
    Tensor,
    WriteOp,
    operations_behind,
    redeclared,
    tensors_read,
)

_Outputs = Tensor | Operation | Sequence[Tensor | Operation]


class Schedule:
    """Made by `create_schedule`. ``schedule[tensor]`` is the stage that computes a tensor."""

    def __init__(self, outputs: Sequence[Operation], given: Iterable[Tensor] = ()) -> None:
        self.outputs = list(dict.fromkeys(outputs))
        """The operations that it was made for."""
        self.stages: list[Stage] = []
        """The stages that run, each after those that it reads."""
        self.given = set(given)
        """Internal: computed tensors that have no stage, because the caller supplies them."""
        self.constants: set[Tensor] = set()
        """Internal: the inputs that stay the same over many runs, as a scan's do over its steps."""
        self._stages: dict[Operation, Stage] = {}
        wanted, outside = set(self.outputs), {tensor.op for tensor in self.given}
        chosen = functools.cache(
            lambda op: Operation(name=op.name) if op in outside else implementation_of(op)
        )
        for op in operations_behind(self.outputs, chosen):
            self._stages[op] = Stage(op)
            for part in () if op in outside else op.parts:
                stage = self._stages[part] = Stage(part, is_output=part in wanted)
                if chosen(op) is not op:
                    self.replace(stage, chosen(op))
                if isinstance(part, WriteOp) and part.stands_for is not None:
                    self._stages[part.stands_for] = stage
                self.stages.append(stage)

    def __getitem__(self, tensor: Tensor | Operation) -> Stage:
        op = tensor.op if isinstance(tensor, Tensor) else tensor
        if not isinstance(op, Operation) or op not in self._stages:
            names = ", ".join(stage.op.name for stage in self.stages)
            raise ScheduleError(f"{tensor!r} is not in this schedule, whose stages are {names}.")
        return self._stages[op]

    def rfactor(self, tensor: Tensor, axis: Axis, factor_axis: int = 0) -> Any:
        """Moves all of a reduction but `axis` to a new tensor, where `axis` is spatial and can run in parallel::

            for k.outer in range(8):         for k.inner in range(4):
                for k.inner in range(4):         for k.outer in range(8): rf[k.inner] += x[...]
                    total += x[...]          for k.inner in range(4): total += rf[k.inner]

        `factor_axis` is its place among the new tensor's axes. The stage of `tensor` starts over, with the
        axes in ``schedule[tensor].op``.
        """
        stage = self[tensor]
        partial, final = factor_reduction(stage, axis, factor_axis)
        self.insert(partial, before=stage).is_derived = stage.is_derived
        self.replace(stage, final)
        return one_or_several(partial.outputs)

    def cache_read(self, tensor: Tensor, scope: str, readers: _Outputs) -> Tensor:
        """Makes `readers` read a copy of `tensor`. Attach the copy with `compute_at`::

        for i in range(64):              for i.outer in range(4):
            c[i] = a[i] + a[i + 1]           for r in range(17): a.shared[r] = a[i.outer * 16 + r]
                                             for i.inner in range(16): c[...] = a.shared[i.inner] + ...
        """
        stages = [self[reader] for reader in (readers if isinstance(readers, Sequence) else [readers])]
        if not isinstance(tensor, Tensor) or not stages:
            raise ScheduleError("cache_read takes a tensor, a scope, and the tensors that read it.")
        for stage in stages:
            is_input = time_of(stage) is not None and all(
                tensor not in own.destinations for own in self._run_of(stage)
            )
            if not (type(stage.op) is ComputeOp or is_input) or tensor not in stage.op.input_tensors:
                legal = ", ".join(other.op.name for other in self.stages if tensor in other.op.input_tensors)
                raise ScheduleError(
                    f"{stage.op.name!r} is no te.compute that reads {tensor.name!r}, "
                    f"whose readers are {legal or 'none'}."
                )
        cache = copy_of(tensor, f"{tensor.name}.{scope}")
        self.insert(cache.op, before=self._run_of(min(stages, key=self.stages.index))[0], scope=scope)
        for stage in stages:
            stage.op = stage.op.reading({tensor: cache})
            self._stages[stage.op] = stage
        return cache

    def cache_write(self, tensor: Any, scope: str) -> Any:
        """Moves the work of `tensor` to a new one, which it then copies. Attach that with `compute_at`::

        for i in range(64):              for i.outer in range(16):
            c[i] = f(i)                      for i.c in range(4): c.local[i.c] = f(...)
                                             for i.inner in range(4): c[...] = c.local[i.inner]
        """
        stage = self[tensor[0] if isinstance(tensor, tuple | list) and tensor else tensor]
        op, reduced = stage.op, {leaf for leaf in stage.leaf_iter_vars if leaf.kind == "reduce"}
        if type(op) is not ComputeOp:
            raise ScheduleError(f"cache_write takes a te.compute, which {op.name!r} is not.")
        if reduced != set(op.reduce_axis) or not reduced.isdisjoint(stage.marks):
            raise ScheduleError(
                f"Call cache_write on {op.name!r} before arranging its reduction, which then moves."
            )
        fresh = {axis: Axis(f"{axis.name}.c", ZERO, axis.extent, "spatial") for axis in op.axis}
        if any(not (axis.start + axis.extent).variables.isdisjoint(fresh) for axis in op.reduce_axis):
            fresh = {axis: axis for axis in op.axis}  # The ranges of its reduction refer to these.
        axes, body = tuple(fresh.values()), tuple(map(substituter(fresh), op.body))
        caches = redeclared(
            op, name=f"{op.name}.{scope}", tag="", strides=None, calls=(), axis=axes, body=body
        )
        self.insert(caches[0].op, before=stage, scope=scope)
        stage.op = op.with_body(tuple(Read(cache, op.axis) for cache in caches))
        stage.leaf_iter_vars = [leaf for leaf in stage.leaf_iter_vars if leaf.kind == "spatial"]
        self._stages[stage.op] = stage
        return one_or_several(caches)

    def reorder_storage(self, stage: Stage, axes: Sequence[Axis]) -> None:
        """Stores an intermediate stage with its axes in this order, before it or its readers have directives::

        b[i, j] = a[i, j] * 2            b[j, i] = a[i, j] * 2
        c[i] += b[i, k]                  c[i] += b[k, i]
        """
        old, own = stage.op, set(stage.destinations)
        readers = [each for each in self.stages if not own.isdisjoint(each.op.input_tensors)]
        is_free = all(type(x.op) is ComputeOp and not (x.relations or x.marks) for x in (stage, *readers))
        bounds = (axis.start + axis.extent for each in readers if is_free for axis in each.op.reduce_axis)
        is_free = is_free and own.isdisjoint(tensors_read(bounds))
        if stage.is_output or not is_free or sorted(map(id, axes)) != sorted(map(id, old.axis)):
            raise ScheduleError(
                f"reorder_storage takes all the axes of {old.name!r}, before its loops or its readers' are "
                "arranged. It must be a te.compute, and no output."
            )
        new = attrs.evolve(old, axis=tuple(axes), strides=None, calls=()).declared()
        views = {
            tensor: (old.axis, Read(moved, new.axis))
            for tensor, moved in zip(stage.destinations, new.outputs, strict=True)
        }
        stage.origin_op = stage.op = new
        stage.leaf_iter_vars[: len(axes)] = axes
        self._stages[new] = stage
        for reader in readers:
            reader.op = reader.op.with_body(tuple(written_out(reader.op.body, views)))
            reader.mask = None if reader.mask is None else written_out([reader.mask], views)[0]
            self._stages[reader.op] = reader

    def narrow(self, stage: Stage, axis: Axis, start: Expr, stop: Expr) -> None:
        """Leaves out the points of one of ``stage.op``'s axes that are not in this range, which may come from data::

        for k in range(64):              for k in range(max(start, 0), min(stop, 64)):
            total += x[k]                    total += x[k]

        Unlike other directives it can change the result: those terms must add nothing, or those results go unread.
        """
        stage.op = redeclared(stage.op, spans=(*stage.op.spans, (axis, start, stop)))[0].op
        self._stages[stage.op] = stage

    def give(self, tensors: Iterable[Tensor]) -> None:
        """Internal: makes inputs of these, and drops the stages that only they needed."""
        self.given.update(tensors)
        needed: set[Tensor] = set()
        kept = []
        for stage in reversed(self.stages):
            is_needed = needed.intersection(stage.destinations) - self.given
            if is_needed or stage.is_output or isinstance(stage.op, WriteOp):
                needed.update(stage.op.input_tensors)
                kept.append(stage)
        self.stages = kept[::-1]

    def with_fresh(self, stages: Sequence[Stage]) -> "Schedule":
        """Internal: a schedule that shares every stage but these, which it has with no directives."""
        other, fresh = copy.copy(self), {stage: Stage(stage.op) for stage in stages}
        other.stages = [fresh.get(stage, stage) for stage in self.stages]
        other._stages = {op: fresh.get(stage, stage) for op, stage in self._stages.items()}
        return other

    def insert(self, op: Operation, *, before: Stage, scope: str = "global") -> Stage:
        """Internal: adds a stage for an operation that a directive has made."""
        stage = Stage(op)
        stage.set_scope(scope)
        self._stages[op] = stage
        self.stages.insert(self.stages.index(before), stage)
        return stage

    def replace(self, stage: Stage, op: Operation) -> None:
        """Internal: computes the stage's tensors by `op` instead, with no directives."""
        stage.start_over(op)
        self._stages[op] = stage

    def _run_of(self, stage: Stage) -> list[Stage]:
        """The stages of the scan's step that it is in; or itself alone."""
        return next((run for _, run in time_loops(self.stages) if stage in run), [stage])


def create_schedule(ops: _Outputs) -> Schedule:
    """The plain schedule, all serial loops, for an operation or a tensor, or a list of them.

    Operators that were called on tensors take the implementations of the current target.
    """
    given = list(ops) if isinstance(ops, Sequence) else [ops]
    if not given or not all(isinstance(output, Tensor | Operation) for output in given):
        raise ScheduleError(f"A schedule is made for tensors or their operations, not for {ops!r}.")
    return Schedule([output.op if isinstance(output, Tensor) else output for output in given])
