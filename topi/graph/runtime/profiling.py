"""The time of each step of a module."""

import json
import os
import statistics
from collections.abc import Sequence
from typing import Any

import attrs

from targets.cost import spelled
from topi.core.files import replacing
from topi.graph.ir.printing import table
from topi.graph.runtime.engine import Engine
from topi.graph.runtime.program import Arrive, Fetch, Send, Step

_RUNS = 5
_COPIES = {Send: "send", Fetch: "fetch", Arrive: "receive"}


@attrs.frozen
class Timing:
    name: str
    """Those of the nodes in the step, joined by ``+``."""
    target: str
    seconds: float
    """The median of several runs."""


@attrs.frozen(repr=False)
class Profile:
    """Print it for a table, the slowest first."""

    steps: list[Timing]
    """As they run."""

    @property
    def seconds(self) -> float:
        return sum(timing.seconds for timing in self.steps)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """As JSON for Chrome's and Perfetto's viewers, with a track for each target."""
        tracks = {
            name: number for number, name in enumerate(dict.fromkeys(timing.target for timing in self.steps))
        }
        events: list[dict[str, Any]] = [
            {"name": "thread_name", "ph": "M", "pid": 0, "tid": number, "args": {"name": name}}
            for name, number in tracks.items()
        ]
        now = 0.0
        for timing in self.steps:
            events.append(
                {
                    "name": timing.name,
                    "ph": "X",
                    "pid": 0,
                    "tid": tracks[timing.target],
                    "ts": now,
                    "dur": timing.seconds * 1e6,
                }
            )
            now += timing.seconds * 1e6
        with replacing(path) as stream:
            stream.write(json.dumps({"traceEvents": events}).encode())

    def __repr__(self) -> str:
        total, slowest = self.seconds or 1, sorted(self.steps, key=lambda timing: -timing.seconds)
        rows = [
            (spelled(timing.seconds), f"{timing.seconds / total:.1%}", timing.target, timing.name)
            for timing in slowest
        ]
        return table([*rows, (spelled(self.seconds), "", "", "in all")])


def profile(engine: Engine, arrays: Sequence[Any]) -> Profile:
    times: dict[Step, list[float]] = {}
    for _ in range(_RUNS + 1):
        engine.run(arrays, watch=lambda step, start, end: times.setdefault(step, []).append(end - start))
    partitions = engine.program.partitions
    return Profile(
        [
            Timing(
                f"{_COPIES[type(step)]} {step.name}" if type(step) in _COPIES else step.name,
                "copies" if type(step) in _COPIES else partitions[step.partition].target,
                statistics.median(seconds[1:]),
            )
            for step, seconds in times.items()
        ]
    )
