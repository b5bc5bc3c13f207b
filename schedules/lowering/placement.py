"""Refuses a `compute_at` from which some reader of the stage is out of reach."""

from collections.abc import Sequence

from schedules.errors import ScheduleError
from schedules.ir.expr import Axis
from schedules.schedule.stage import Stage
from schedules.te.tensor import Tensor

_Spot = tuple[Stage, Axis]


def check_attachments(stages: Sequence[Stage]) -> None:
    for stage in stages:
        if stage.is_double_buffered and stage.attachment is None:
            raise ScheduleError(
                f"{stage.op.name!r} is double buffered, so attach it to a loop with compute_at."
            )
        if stage.slides and stage.attachment is None:
            raise ScheduleError(f"{stage.op.name!r} slides, so attach it to a loop with compute_at.")
    attached = [(stage, stage.attachment) for stage in reversed(stages) if stage.attachment is not None]
    readers = _stored_readers(stages) if attached else {}
    for stage, (parent, axis) in attached:  # Readers first, so that their own places are known to be sound.
        reading = sorted(readers[stage], key=stages.index)
        first, *others = [_loops_around(reader) for reader in reading] or [[]]
        common = set(first).intersection(*others)
        if (parent, axis) not in common or stages.index(parent) <= stages.index(stage):
            legal = [f"{leaf.name} of {owner.op.name!r}" for owner, leaf in first if (owner, leaf) in common]
            places = (
                f"legal places are the root and {', '.join(legal)}"
                if legal
                else "only legal place is the root"
            )
            raise ScheduleError(
                f"{stage.op.name!r} cannot be computed at {axis.name!r} of {parent.op.name!r}: it is read by "
                f"{', '.join(repr(reader.op.name) for reader in reading) or 'nothing'}, not all inside that loop.\n"
                f"The {places}."
            )
        if any(_runs_ahead(reader, parent, axis) for reader in reading):
            raise ScheduleError(
                f"{stage.op.name!r} is read by a double buffered stage in the same loop, which runs a trip "
                "ahead. Attach it to a loop of that stage, or further out."
            )


def _stored_readers(stages: Sequence[Stage]) -> dict[Stage, list[Stage]]:
    """For each stage, the later ones that read it and are not inlined, if only through some that are."""
    by_tensor: dict[Tensor, dict[Stage, None]] = {}
    found: dict[Stage, list[Stage]] = {}
    for stage in reversed(stages):
        readers = {reader: None for tensor in stage.destinations for reader in by_tensor.get(tensor, ())}
        found[stage] = list(readers)
        for tensor in stage.op.input_tensors:
            by_tensor.setdefault(tensor, {}).update(readers if stage.is_inlined else {stage: None})
    return found


def _loops_around(stage: Stage) -> list[_Spot]:
    """From the outermost in, its own included."""
    spots = [(stage, leaf) for leaf in stage.leaf_iter_vars]
    while stage.attachment is not None:
        stage, axis = stage.attachment
        last = next((place for place, leaf in enumerate(stage.leaf_iter_vars) if leaf is axis), -1)
        spots[:0] = [(stage, leaf) for leaf in stage.leaf_iter_vars[: last + 1]]
    return spots


def _runs_ahead(reader: Stage, parent: Stage, axis: Axis) -> bool:
    """Whether `reader` is, or is inside, a double buffered stage that is attached at this loop."""
    while reader.attachment is not None:
        owner, loop = reader.attachment
        if reader.is_double_buffered and owner is parent and loop is axis:
            return True
        reader = owner
    return False
