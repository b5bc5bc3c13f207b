"""Refuses a `compute_at` from which some reader of the stage is out of reach."""

from collections.abc import Sequence

from schedules.errors import ScheduleError
from schedules.ir.expr import Axis
from schedules.schedule.expansion import stored_readers
from schedules.schedule.stage import Stage

_Spot = tuple[Stage, Axis]


def check_attachments(stages: Sequence[Stage]) -> None:
    for stage in stages:
        if stage.is_double_buffered and stage.attachment is None:
            raise ScheduleError(
                f"{stage.op.name!r} is double buffered, so attach it to a loop with compute_at."
            )
    order = {stage: place for place, stage in enumerate(stages)}
    attached = [stage for stage in reversed(stages) if stage.attachment is not None]
    readers = stored_readers(stages) if attached else {}
    for stage in attached:  # Readers first, so that what they are attached to is known to be sound.
        assert stage.attachment is not None
        parent, axis = stage.attachment
        reading = sorted(readers[stage], key=order.__getitem__)
        around = [
            dict.fromkeys((owner, id(leaf)) for owner, leaf in _loops_around(reader)) for reader in reading
        ]
        if around and all((parent, id(axis)) in spots for spots in around) and order[parent] > order[stage]:
            if any(_runs_ahead(reader, stage) for reader in reading):
                raise ScheduleError(
                    f"{stage.op.name!r} is read by a double buffered stage in the same loop, which runs a trip "
                    "ahead. Attach it to a loop of that stage, or further out."
                )
            continue
        common = [
            spot
            for spot in (_loops_around(reading[0]) if reading else ())
            if all((spot[0], id(spot[1])) in spots for spots in around)
        ]
        legal = ", ".join(f"{leaf.name} of {owner.op.name!r}" for owner, leaf in common)
        raise ScheduleError(
            f"{stage.op.name!r} cannot be computed at {axis.name!r} of {parent.op.name!r}: it is read by "
            f"{', '.join(repr(reader.op.name) for reader in reading) or 'nothing'}, not all inside that loop.\n"
            + (
                f"The legal places are the root and {legal}."
                if legal
                else "The only legal place is the root."
            )
        )


def _loops_around(stage: Stage) -> list[_Spot]:
    """From the outermost in, its own included."""
    spots = [(stage, leaf) for leaf in stage.leaf_iter_vars]
    while stage.attachment is not None:
        stage, axis = stage.attachment
        last = next((place for place, leaf in enumerate(stage.leaf_iter_vars) if leaf is axis), -1)
        spots[:0] = [(stage, leaf) for leaf in stage.leaf_iter_vars[: last + 1]]
    return spots


def _runs_ahead(reader: Stage, stage: Stage) -> bool:
    """Whether `reader` is, or is inside, a double buffered stage that is attached where `stage` is."""
    assert stage.attachment is not None
    while reader.attachment is not None:
        if reader.is_double_buffered and all(
            a is b for a, b in zip(reader.attachment, stage.attachment, strict=True)
        ):
            return True
        reader = reader.attachment[0]
    return False
