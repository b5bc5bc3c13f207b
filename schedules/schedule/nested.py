"""A part of a definition that has a schedule of its own, inside a larger schedule."""

from collections.abc import Mapping

import attrs

from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage
from schedules.te.tensor import Operation, Tensor


@attrs.frozen(eq=False, repr=False, kw_only=True)
class ScheduledOp(Operation):
    """The schedule around it sees one opaque stage, as for an extern. Lowering gives it the kernels of `schedule`."""

    schedule: Schedule
    """That of an operator with `register_schedule`, which was called on tensors."""
    arguments: Mapping[Tensor, Tensor]
    """For each placeholder that `schedule` reads, the tensor outside that it stands for."""
    results: tuple[Tensor, ...]
    """The tensors of `schedule` that become the outputs."""

    @property
    def input_tensors(self) -> list[Tensor]:
        """The values of `arguments`."""
        return list(self.arguments.values())


def flattened(schedule: Schedule) -> tuple[list[Stage], dict[Tensor, Tensor]]:
    """The stages, with those of each nested schedule in its place.

    The second result maps each input and output of a nested schedule to the tensor whose memory it shares.
    """
    stages: list[Stage] = []
    aliases: dict[Tensor, Tensor] = {}

    def add(level: Schedule) -> None:
        for stage in level.stages:
            if isinstance(op := stage.op, ScheduledOp):
                pairs = (*op.arguments.items(), *zip(op.results, stage.destinations, strict=True))
                aliases.update((inner, aliases.get(outer, outer)) for inner, outer in pairs)
                add(op.schedule)
            else:
                stages.append(stage)

    add(schedule)
    return stages, aliases
