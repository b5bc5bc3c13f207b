"""A schedule: a stage for each operation behind some outputs."""

import functools
from collections.abc import Sequence
from typing import Any

from schedules.errors import ScheduleError
from schedules.ir.expr import Axis
from schedules.schedule.rfactor import factor_reduction
from schedules.schedule.stage import Stage
from schedules.te.tensor import Operation, Tensor, WriteOp, operations_behind


class Schedule:
    """Made by `create_schedule`. ``schedule[tensor]`` is the stage that computes a tensor."""

    def __init__(self, outputs: Sequence[Operation]) -> None:
        self.outputs = list(dict.fromkeys(outputs))
        self.stages: list[Stage] = []
        """Those that run, each after the ones that it reads."""
        self._stages: dict[Operation, Stage] = {}
        wanted = set(self.outputs)
        chosen = functools.cache(_implementation)
        for op in operations_behind(self.outputs, chosen):
            self._stages[op] = Stage(op)
            for part in op.parts:
                stage = self._stages[part] = Stage(part, is_output=part in wanted)
                if chosen(op) is not op:
                    stage.start_over(chosen(op))
                    self._stages[stage.op] = stage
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
        self._insert(partial, before=stage)
        stage.start_over(final)
        self._stages[final] = stage
        return tuple(partial.outputs) if len(partial.outputs) > 1 else partial.outputs[0]

    def _insert(self, op: Operation, *, before: Stage) -> None:
        self._stages[op] = Stage(op)
        self.stages.insert(self.stages.index(before), self._stages[op])


def _implementation(op: Operation) -> Operation:
    while op.choose is not None and (other := op.choose()) is not None:
        op = other
    return op


def create_schedule(ops: Any) -> Schedule:
    """The plain schedule, all serial loops, for an operation or a tensor, or a list of them.

    Operators that were called on tensors take the implementations of the current target.
    """
    given = list(ops) if isinstance(ops, tuple | list) else [ops]
    if not given or not all(isinstance(each, Tensor | Operation) for each in given):
        raise ScheduleError(f"A schedule is made for tensors or their operations, not for {ops!r}.")
    return Schedule([each.op if isinstance(each, Tensor) else each for each in given])
