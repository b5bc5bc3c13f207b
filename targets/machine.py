"""What this machine can run."""

from __future__ import annotations

import numpy as np

from genericfunc import Error, Target, UnavailableError, kinds, plugins
from genericfunc.target import TargetLike
from schedules import schedule_injective, te
from targets.backend import ask, get_device, or_current
from targets.builder import build
from targets.errors import DeviceError


def synchronize(target: TargetLike | None = None) -> None:
    """Waits until the target's device has done all that was queued."""
    device = ask(get_device, or_current(target))
    with device.ordered([]):
        device.synchronize()


def available() -> list[Target]:
    """The targets that really work here: on each, a small kernel was built and gave the right answer."""
    return [Target(name) for name, problem in diagnose().items() if problem is None]


def diagnose() -> dict[str, Error | None]:
    """For each kind, the error that keeps it from working here, with its cause and its cure; or None."""
    plugins.load([entry.name for entry in plugins.entries()])  # They may bring kinds.
    return {name: why_unavailable(name) for name in kinds.names()}


def why_unavailable(target: TargetLike) -> Error | None:
    """The error, with its cause and its cure, that keeps a target from working; None if it works."""
    try:
        with Target(target) as entered:
            ask(get_device, entered)
            x = te.placeholder((4,), name="x")
            y = te.compute((4,), lambda i: x[i] + 1, name="y")
            result = np.zeros(4, np.float32)
            build(schedule_injective(y), [x, y], name="probe")(np.arange(4, dtype=np.float32), result)
    except Error as error:
        return error
    except Exception as error:  # One vendor's broken back end must not hide the targets that work.
        problem = UnavailableError(f"The back end of '{target}' failed with {type(error).__name__}: {error}")
        problem.__cause__ = error
        return problem
    if result.tolist() != [1, 2, 3, 4]:
        return DeviceError(f"The target '{target}' added 1 to [0, 1, 2, 3] and got {result.tolist()}.")
    return None
