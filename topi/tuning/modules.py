"""Tunes a graph as it runs when it is compiled: its layouts and algorithms first, and then its fused kernels.

Every candidate is a whole module. So a kernel is timed with its weights packed and its neighbours around it, and one
candidate can try a change to every kernel at once.
"""

import itertools
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from genericfunc import Target, scope
from schedules.knobs import Settings
from targets.errors import UnsupportedError
from targets.tuning import records
from targets.tuning.trials import problem_of
from topi.graph.compiler.driver import compile
from topi.graph.ir.graph import Graph
from topi.graph.ir.signature import checked_view
from topi.graph.module import Module
from topi.graph.runtime.program import Compute, ProgramStep
from topi.graph.transforms import module_knobs
from topi.graph.transforms.module_knobs import ModuleKnobs, Wanted, flattened
from topi.tuning.measure import GAIN, Trial, check_tunable, measuring
from topi.tuning.race import Contender, Laps, Race, Samples
from topi.tuning.search import Progress, Report, neighbours

_GRAPH_SHARE = 0.4  # Of the budget, at most, for the knobs that have to be tried one at a time.
_CLOSING_SHARE = 0.1  # Of the budget, for confirming the result.
_RACE_SHARE, _LONGEST_RACE = 0.01, 2.0  # Of the budget, and in seconds, for timing one candidate.
_NEGLIGIBLE = 0.002  # A kernel with less of the module's time is not tuned.
_CERTAINTY = 2.5  # Standard deviations by which the turns that were won must exceed half of them.

Knobs = Mapping[str, Hashable]


@measuring()
def tune_graph(
    graph: Graph,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    target: Target,
    seconds: float,
    progress: Progress | None,
) -> Report:
    check_tunable(target)
    start, search = time.monotonic(), _GraphSearch(graph, args, kwargs, target, seconds, progress)
    search.try_recorded()
    search.tune_graph_knobs(start + _GRAPH_SHARE * seconds)
    search.tune_kernels(start + (1 - _CLOSING_SHARE) * seconds)
    return search.finish()


class _GraphSearch:
    def __init__(
        self,
        graph: Graph,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        target: Target,
        seconds: float,
        progress: Progress | None,
    ) -> None:
        self._graph, self._call, self._target = graph, (args, kwargs), target
        self._budget, self._progress = seconds, progress
        self._arrays: list[object] = []
        self._untuned = self._best = self._compiled({})
        assert self._untuned.knobs.record is not None
        self._record, self._race = self._untuned.knobs.record, Race(self._untuned, self._arrays)
        self._race_seconds = min(_RACE_SHARE * seconds, _LONGEST_RACE)
        self._seconds = self._race.seconds_a_call
        """Those of the best module."""
        self._trials: list[Trial] = []

    def try_recorded(self) -> None:
        """Tuning again goes on from what was found before."""
        if wanted := module_knobs.recorded(self._record):
            self._challenge(wanted)

    def tune_graph_knobs(self, end: float) -> None:
        """These change which kernels there are, so each is tried by itself. Likelier values come first."""
        changes = [
            [(label, name, value) for name, value in _changes(settings)]
            for label, settings in self._best.knobs.of_graph.items()
        ]
        for label, name, value in filter(None, itertools.chain(*itertools.zip_longest(*changes))):
            if time.monotonic() < end:
                wanted = self._best.knobs.wanted
                self._challenge({**wanted, label: {**wanted.get(label, {}), name: value}})

    def tune_kernels(self, end: float) -> None:
        """Climbs a hill for each distinct kernel, with one step of each in every candidate."""
        reference = self._best
        climbs = {label: _Climb(settings) for label, settings in reference.knobs.of_kernels.items()}
        while time.monotonic() < end:
            changes = {label: knobs for label, climb in climbs.items() if (knobs := climb.next()) is not None}
            if not changes:
                break
            for label, settings, ratio, share in self._kernel_trials(changes, end):
                climbs[label].add(settings, ratio, is_negligible=share < _NEGLIGIBLE)
        # The least of many noisy times is too low, so each winner has to win again.
        winners = {label: climb.best for label, climb in climbs.items() if climb.ratio < 1}
        again = self._kernel_trials(winners, end + _CLOSING_SHARE * self._budget) if winners else ()
        if confirmed := {label: _unusual(settings) for label, settings, ratio, _ in again if ratio < 1}:
            self._challenge({**reference.knobs.wanted, **confirmed})

    def finish(self) -> Report:
        """Records the best module if whole calls of it beat those of the untuned one, and else the untuned one."""
        best = untuned = Trial(implementation="module", knobs={}, seconds=self._race.seconds_a_call)
        trials = [untuned, *self._trials]
        if self._best is not self._untuned:
            plain, tuned = self._race.by_calls(self._untuned, self._best, _CLOSING_SHARE * self._budget / 2)
            seconds = self._race.seconds_a_call * _ratio(tuned, plain)
            trials.append(
                Trial(implementation="module", knobs=flattened(self._best.knobs.wanted), seconds=seconds)
            )
            best = trials[-1] if _is_surely_faster(tuned, plain) else untuned
        kept = records.keep(
            attrs.evolve(self._record, knobs=dict(best.knobs), seconds=float(f"{best.seconds:.4g}"))
        )
        return Report(
            operator=self._graph.name,
            target=self._target,
            trials=tuple(trials),
            best=best,
            kept_in=kept.origin,
        )

    def _challenge(self, wanted: Wanted) -> None:
        """Takes the module with these knobs for the best, if the steps in which they differ are faster in it."""
        best, earlier = self._best, flattened(self._best.knobs.wanted)
        change = {name: value for name, value in flattened(wanted).items() if earlier.get(name) != value}
        try:
            candidate = self._compiled(wanted)
            old, new = _differing(best, candidate), _differing(candidate, best)
            if not (old or new):
                return
            before, after = self._race.by_steps(best, candidate, self._race_seconds)
        except Exception as error:
            return self._drop(change, error)
        seconds = self._whole(before, old, after, new)
        self._add(Trial(implementation="module", knobs=change, seconds=seconds))
        if _is_surely_faster(after.of(new), before.of(old)):
            self._best, self._seconds = candidate, seconds

    def _kernel_trials(
        self, changes: Mapping[str, Knobs], end: float
    ) -> Iterator[tuple[str, Settings, float, float]]:
        """For each change that works: its kernel's knobs, its time over the best module's, and its share of that."""
        best = self._best
        try:
            candidate = self._compiled({**best.knobs.wanted, **changes})
            before, after = self._race.by_steps(best, candidate, self._race_seconds)
        except Exception as error:
            if len(changes) == 1:
                self._drop(flattened(changes), error)
                return
            for half in (list(changes)[::2], list(changes)[1::2]):  # Halving finds the one that is to blame.
                if time.monotonic() < end:
                    yield from self._kernel_trials({label: changes[label] for label in half}, end)
            return
        differing, whole = _differing(candidate, best), before.samples.sum(axis=1)
        for label in changes:
            old, new = _steps_in(label, best), _steps_in(label, candidate)
            if not differing.isdisjoint(new):
                settings, seconds = candidate.knobs.of_kernels[label], self._whole(before, old, after, new)
                self._add(
                    Trial(
                        implementation="module", knobs=flattened({label: _unusual(settings)}), seconds=seconds
                    )
                )
                ratio, share = _ratio(after.of(new), before.of(old)), _ratio(before.of(old), whole)
                yield label, settings, ratio, share

    def _compiled(self, wanted: Wanted) -> Contender:
        def ready(module: Module, arrays: list[Any]) -> Contender:
            """It raises unless the module takes the call, and then the variant that does is compiled."""
            module.signature.sizes(list(map(checked_view, module.input_names, arrays)))
            if (engine := module._engine("tuned")).program.written_inputs:
                raise UnsupportedError(f"{engine.program.name} changes its inputs, so it cannot be tuned.")
            if not engine.program.is_straight:  # Its guards depend on data.
                engine.outputs(arrays)
            self._arrays = arrays
            return Contender(engine, knobs)

        with scope.assigned(module_knobs.trial, knobs := ModuleKnobs(wanted)):
            return compile(self._graph, self._target).with_variant(ready, *self._call)

    def _whole(self, before: Laps, old: set[ProgramStep], after: Laps, new: set[ProgramStep]) -> float:
        """The best module's time if only these steps are replaced, on a machine as busy as at the start."""
        total = before.samples.sum(axis=1)
        return self._seconds * _ratio(total - before.of(old) + after.of(new), total)

    def _drop(self, knobs: Knobs, error: Exception) -> None:
        self._add(Trial(implementation="module", knobs=knobs, problem=problem_of(error)))

    def _add(self, trial: Trial) -> None:
        self._trials.append(trial)
        if self._progress is not None:
            self._progress(trial)


class _Climb:
    """The search for one kernel: all that is one knob away from the fastest so far."""

    def __init__(self, start: Settings) -> None:
        self.best: Knobs = start.chosen
        self.ratio = 1.0
        """Of the time with `best` to that at the start."""
        self._tried: list[Knobs] = [self.best]
        self._waiting = neighbours(start.chosen, start.choices)

    def next(self) -> Knobs | None:
        knobs = next((knobs for knobs in self._waiting if knobs not in self._tried), None)
        self._tried += [] if knobs is None else [knobs]
        return knobs

    def add(self, settings: Settings, ratio: float, *, is_negligible: bool) -> None:
        self._tried.append(settings.chosen)
        if is_negligible:
            self._waiting = []
        elif ratio < GAIN * self.ratio:
            self.best, self.ratio = settings.chosen, ratio
            self._waiting = neighbours(settings.chosen, settings.choices)


def _changes(settings: Settings) -> list[tuple[str, Hashable]]:
    pairs = ((name, value) for name, values in settings.choices.items() for value in values)
    return [(name, value) for name, value in pairs if value != settings.chosen[name]]


def _unusual(settings: Settings) -> Knobs:
    """The knobs that do not have their first choice."""
    return {name: value for name, value in settings.chosen.items() if value != settings.choices[name][0]}


def _steps_in(label: str, contender: Contender) -> set[ProgramStep]:
    scopes = contender.knobs.scopes
    return {
        step for step in contender.steps if isinstance(step, Compute) and scopes.get(step.executable) == label
    }


def _differing(contender: Contender, other: Contender) -> set[ProgramStep]:
    """The steps that the other module does not have."""

    def code_of(step: ProgramStep) -> Hashable:
        return step.name, step.executable.source if isinstance(step, Compute) else None

    theirs = set(map(code_of, other.steps))
    return {step for step in contender.steps if code_of(step) not in theirs}


def _ratio(times: Samples, others: Samples) -> float:
    return float(np.median(times / np.maximum(others, 1e-9)))


def _is_surely_faster(times: Samples, others: Samples) -> bool:
    """By the sign test."""
    return bool(np.count_nonzero(times < others) >= (len(times) + _CERTAINTY * len(times) ** 0.5) / 2)
