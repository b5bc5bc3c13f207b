"""The time of each step of a module."""

import collections
import json
import os
from collections.abc import Sequence

import attrs
import numpy as np

from targets.cost import spelled
from topi.array import asarray
from topi.core.files import replacing
from topi.graph.ir.printing import table
from topi.graph.runtime.engine import Engine
from topi.graph.runtime.program import Arrive, Control, Fetch, ProgramStep, Send

_RUNS = 5
_COPIES = {Send: "send", Fetch: "fetch", Arrive: "receive"}


@attrs.frozen
class Timing:
    name: str
    """The names of the nodes in the step, joined by ``+``."""
    target: str
    seconds: float
    """The median of several runs. In a loop, it is the time of all trips."""


@attrs.frozen(repr=False)
class Profile:
    """Print it for a table, the slowest first."""

    steps: list[Timing]
    """The steps, in the order in which they run."""

    @property
    def seconds(self) -> float:
        return sum(timing.seconds for timing in self.steps)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON for Chrome's and Perfetto's viewers, with a track for each target."""
        tracks = list(dict.fromkeys(timing.target for timing in self.steps))
        events = [
            {"name": "thread_name", "ph": "M", "pid": 0, "tid": track, "args": {"name": name}}
            for track, name in enumerate(tracks)
        ]
        now = 0.0
        for timing in self.steps:
            track, length = tracks.index(timing.target), timing.seconds * 1e6
            events.append({"name": timing.name, "ph": "X", "pid": 0, "tid": track, "ts": now, "dur": length})
            now += length
        with replacing(path) as stream:
            stream.write(json.dumps({"traceEvents": events}).encode())

    def __repr__(self) -> str:
        total, slowest = self.seconds or 1, sorted(self.steps, key=lambda timing: -timing.seconds)
        rows = [
            (spelled(timing.seconds), f"{timing.seconds / total:.1%}", timing.target, timing.name)
            for timing in slowest
        ]
        return table([*rows, (spelled(self.seconds), "", "", "in all")])


def profile(engine: Engine, arrays: Sequence[object]) -> Profile:
    times: dict[ProgramStep, list[float]] = collections.defaultdict(list)
    for _ in range(_RUNS + 1):
        given = list(arrays)
        for at in engine.program.written_inputs:  # The caller's stay as they are.
            given[at] = asarray(arrays[at], copy=True)
        engine.outputs(given, times=times)
    timings = []
    for step, seconds in times.items():
        if isinstance(step, Control):
            continue
        name, target = step.name, engine.program.partitions[step.partition].target
        if type(step) in _COPIES:
            name, target = f"{_COPIES[type(step)]} {name}", "copies"
        timings.append(Timing(name, target, float(np.median(seconds[1:]))))
    return Profile(timings)
