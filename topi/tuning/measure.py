"""Lowers and times the implementations of one call, with chosen values for their knobs."""

import contextlib
import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from genericfunc import InvalidValueError, Target, scope
from targets.cost import estimate, spelled
from targets.runtime.device import Device, View
from targets.tuning import records
from targets.tuning.trials import TrialError
from topi.core.keys import cost_of
from topi.dispatch import autotune
from topi.dispatch.kinds import is_interpreted
from topi.dispatch.select import Candidates
from topi.dispatch.specialize import Specialized
from topi.tuning.scratch import Scratch

GAIN = 0.97  # A candidate must beat the best by more than noise does.
_LEAST_PATIENCE = 2.0
_FIRST_PATIENCE = 60.0  # There is no time to go by yet.
_SLOWEST = 100  # A trial, which is a few runs, may last as long as this many runs of the best.


@attrs.frozen(kw_only=True)
class Trial:
    """One candidate: an implementation, with a value for each knob that it met."""

    implementation: str
    """``definition``, or an override's key and name; for a graph, ``module``."""
    knobs: Mapping[str, Hashable]
    """The value of each knob, by its name."""
    estimate: float | None = None
    """The cost model's estimate, in seconds."""
    seconds: float | None = None
    """The measured time, or None if it was dropped."""
    problem: str | None = None
    """Why it was dropped, if it was."""

    def __str__(self) -> str:
        name = " ".join([self.implementation, *(f"{key}={value!r}" for key, value in self.knobs.items())])
        if self.seconds is None:
            return f"{'dropped':>9}  {name}: {self.problem}"
        estimated = "" if self.estimate is None else f" (estimated at {spelled(self.estimate)})"
        return f"{spelled(self.seconds):>9}  {name}{estimated}"


class Config(NamedTuple):
    """A point of the search space: an implementation's label, and values for some of its knobs."""

    implementation: str
    knobs: frozenset[tuple[str, Hashable]] = frozenset()


class SearchSpace(NamedTuple):
    record: records.Record
    """The record to keep, with no winner yet."""
    target: Target
    first: list[Config]
    """What is measured whatever the budget: first what runs untuned, and last what was found before."""
    eligible: list[str]
    """The implementations that a record may choose."""


@attrs.define(eq=False)
class Measurement:
    asked: Config
    trial: Trial
    choices: Mapping[str, Sequence[Hashable]] = attrs.field(factory=dict)
    """The possible values of each knob that lowering met."""
    work: Specialized | None = None

    @property
    def config(self) -> Config:
        """What the knobs came to, once lowering had filled in the rest."""
        return Config(self.trial.implementation, frozenset(self.trial.knobs.items()))

    @property
    def seconds(self) -> float:
        return self.trial.seconds or math.inf


def check_tunable(target: Target) -> None:
    if is_interpreted(target):
        raise InvalidValueError(f"The target '{target}' ignores schedules, so there is nothing to tune.")


class Measurer:
    def __init__(self, candidates: Candidates, device: Device, views: Sequence[View], seconds: float) -> None:
        check_tunable(candidates.target)
        self._candidates, self._device, self._views, self._budget = candidates, device, views, seconds
        self._timed: list[Measurement] = []

    @functools.cached_property
    def space(self) -> SearchSpace:
        candidates, labels = self._candidates, self._candidates.labels
        untuned, earlier = candidates.by_cost().implementation, candidates.record()
        first = [Config(label) for label in dict.fromkeys([labels[untuned], *labels.values()])]
        if earlier is not None and earlier.knobs:  # Tuning again, for less long, must not lose it.
            knobs = (
                (name, tuple(kept) if type(kept) is list else kept) for name, kept in earlier.knobs.items()
            )
            first.append(Config(earlier.implementation, frozenset(knobs)))
        structure, shapes = candidates.problem
        record = records.Record(
            operator=candidates.operator.name,
            structure=structure,
            hardware=candidates.hardware(),
            shapes=shapes,
            implementation="",
            knobs={},
            seconds=0,
            measured=list(labels.values()),
        )
        return SearchSpace(record, candidates.target, first, [labels[own] for own in candidates.entrants])

    def lower(self, config: Config) -> Measurement:
        candidates, request, label = self._candidates, self._candidates.request, config.implementation
        trial = Trial(implementation=label, knobs=dict(config.knobs), problem="this process lacks it")
        entrant = next((entrant for entrant, own in candidates.labels.items() if own == label), None)
        if entrant is None:
            return Measurement(config, trial)
        try:
            work = request.alone(entrant, candidates.scheduler, trial.knobs)
        except Exception as error:
            problem = f"it failed to build: {type(error).__name__}: {error}"
            trial = Trial(implementation=label, knobs=request.knobs.chosen, problem=problem)
            return Measurement(config, trial, request.knobs.choices)
        assert work.plan is not None
        knobs, extern_seconds = work.compiled.knobs, 0.0
        if work.compiled.has_externs and entrant.key is not None and candidates.baseline < math.inf:
            has_ratio = (cost := cost_of(entrant)) is not None and cost is not True
            extern_seconds = candidates.baseline * (candidates.relative_cost(entrant) if has_ratio else 1)
        seconds = estimate(work.plan, extern_seconds=extern_seconds)
        trial = Trial(implementation=label, knobs=knobs.chosen, estimate=seconds)
        return Measurement(config, trial, knobs.choices, work)

    def measure(self, lowered: Measurement) -> Measurement:
        """Fills in its time, or the reason for dropping it."""
        scratch, best = self._scratch, min(self._timed, key=lambda timed: timed.seconds, default=None)
        if (work := lowered.work) is None or work.plan is None:
            return lowered
        patience = max(_LEAST_PATIENCE, _SLOWEST * best.seconds) if best else _FIRST_PATIENCE + self._budget
        failure = "failed to build:"
        try:
            work.plan.executable.binary()
            failure = "raised"
            lowered.trial = attrs.evolve(lowered.trial, seconds=scratch.time(work, patience))
        except Exception as error:
            problem = (
                error if isinstance(error, TrialError) else f"it {failure} {type(error).__name__}: {error}"
            )
            lowered.trial = attrs.evolve(lowered.trial, problem=str(problem))
            return lowered
        self._timed.append(lowered)
        if best is not None and best.work is not None and lowered.seconds < GAIN * best.seconds:
            # The machine may have been busier when that one ran, so it is timed again before it loses.
            with contextlib.suppress(TrialError):
                best.trial = attrs.evolve(
                    best.trial, seconds=min(scratch.time(best.work, patience), best.seconds)
                )
        return lowered

    @functools.cached_property
    def _scratch(self) -> Scratch:
        return Scratch(self._candidates, self._device, self._views)


@contextlib.contextmanager
def measuring() -> Iterator[None]:
    """Calls inside appear in no trace, and start no tuning of their own."""
    traces, token = scope.active_traces(), autotune.budget.set(0)
    scope.set_traces(())
    try:
        yield
    finally:
        scope.set_traces(traces)
        autotune.budget.reset(token)
