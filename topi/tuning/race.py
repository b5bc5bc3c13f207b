"""Runs two modules in turns on the same inputs, so that a busy spell of the machine slows both."""

import collections
import os
import time
from collections.abc import Callable, Collection, Sequence

import attrs
import numpy as np
import numpy.typing as npt

from schedules.ir import dtypes
from targets.runtime import transfers
from targets.tuning import trials
from targets.tuning.trials import Array, TrialError
from topi.graph.ir.signature import checked_view
from topi.graph.runtime.engine import Engine
from topi.graph.runtime.program import Control, ProgramStep, home_of
from topi.graph.transforms.module_knobs import ModuleKnobs
from topi.oracle.compare import distance
from topi.oracle.rounding import limits_of

_FEWEST_TURNS, _MOST_TURNS = 7, 400
_LEAST_PATIENCE, _SLOWEST = 5.0, 100

Samples = npt.NDArray[np.float64]
"""Seconds, with a row for each turn."""


@attrs.frozen(eq=False)
class Contender:
    """A module, with the knobs that it was compiled by."""

    engine: Engine
    knobs: ModuleKnobs

    @property
    def steps(self) -> Sequence[ProgramStep]:
        return [step for step in self.engine.program.stateless.all_steps if not isinstance(step, Control)]


@attrs.frozen
class Laps:
    """The time of each step of one module, in each turn."""

    steps: Sequence[ProgramStep]
    samples: Samples

    def of(self, steps: Collection[ProgramStep]) -> Samples:
        total: Samples = self.samples[:, [step in steps for step in self.steps]].sum(axis=1)
        return total


class Race:
    """It raises `TrialError` for a module that fails, or whose results are not those of the untuned one."""

    def __init__(self, untuned: Contender, arrays: Sequence[object]) -> None:
        self._arrays, self._is_contained = (
            arrays,
            home_of(untuned.engine.program.target) is None and hasattr(os, "fork"),
        )
        self._expected = self._results(untuned)
        self.seconds_a_call = min(self._call(untuned)[0] for _ in range(_FEWEST_TURNS))

    def by_steps(self, first: Contender, second: Contender, seconds: float) -> tuple[Laps, Laps]:
        def lap(contender: Contender) -> list[float]:
            times: dict[ProgramStep, list[float]] = collections.defaultdict(list)
            contender.engine.outputs(self._arrays, times=times)
            return [sum(times[step]) for step in contender.steps]

        a, b = self._in_turns(first, second, seconds, lap, lambda contender: len(contender.steps))
        return Laps(first.steps, a), Laps(second.steps, b)

    def by_calls(self, first: Contender, second: Contender, seconds: float) -> tuple[Samples, Samples]:
        """Whole calls, as a user makes them."""
        a, b = self._in_turns(first, second, seconds, self._call, lambda _: 1)
        return a[:, 0], b[:, 0]

    def _call(self, contender: Contender) -> list[float]:
        start = time.perf_counter()
        for output in contender.engine.outputs(self._arrays):
            checked_view("output", output).device.synchronize()
        return [time.perf_counter() - start]

    def _in_turns(
        self,
        first: Contender,
        second: Contender,
        seconds: float,
        lap: Callable[[Contender], list[float]],
        width: Callable[[Contender], int],
    ) -> list[Samples]:
        turns = min(max(int(seconds / (2 * self.seconds_a_call)), _FEWEST_TURNS), _MOST_TURNS)
        samples = {each: trials.shared((turns, width(each)), np.dtype(float)) for each in (first, second)}

        def run() -> None:
            self._check(second)
            for contender in (first, second):  # The first run of each is cold.
                lap(contender)
            for turn in range(turns):
                for contender in (first, second) if turn % 2 else (second, first):
                    samples[contender][turn] = lap(contender)

        if self._is_contained:
            trials.in_a_child(run, max(_LEAST_PATIENCE, _SLOWEST * turns * self.seconds_a_call))
        else:
            run()
        return [np.asarray(each, np.float64) for each in samples.values()]

    def _results(self, contender: Contender) -> list[Array]:
        outputs = contender.engine.outputs(self._arrays)
        return [transfers.to_numpy(checked_view("output", output)) for output in outputs]

    def _check(self, contender: Contender) -> None:
        """Roundings add up over a model's layers, so floats need agree only in half their digits."""
        names = contender.engine.program.outputs
        for name, found, expected in zip(names, self._results(contender), self._expected, strict=True):
            allowed = 0.0
            if dtypes.is_float(expected.dtype.name):
                sizes = np.abs(expected.astype(np.float64))
                allowed = float(limits_of(expected.dtype.name).eps) ** 0.5 * sizes[np.isfinite(sizes)].max(
                    initial=0
                )
            if (distance(found, expected) > allowed).any():
                raise TrialError(f"it is wrong: its output {name!r} is not the untuned module's")
