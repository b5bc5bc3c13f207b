"""Searches implementations and their knobs within a time budget."""

from __future__ import annotations

import contextlib
import functools
import math
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from genericfunc import ArgumentError, InvalidValueError, Target, scope
from genericfunc.registry import Registration
from genericfunc.target import TargetLike
from targets.cost import estimate
from targets.runtime.device import Device, View
from targets.tuning import records
from targets.tuning.trials import TrialError
from topi.core.arguments import Arguments
from topi.core.keys import cost_of
from topi.core.operator import Operator
from topi.dispatch import autotune
from topi.dispatch.kinds import is_interpreted
from topi.dispatch.routing import Router
from topi.dispatch.select import Candidates
from topi.dispatch.specialize import Specialized
from topi.tuning.report import Report, Trial
from topi.tuning.scratch import Scratch

Progress = Callable[[Trial], object]

_GAIN = 0.97  # A candidate must beat the best by more than noise does.
_LEAST_PATIENCE = 2.0
_FIRST_PATIENCE = 60.0  # With no time to go by yet.
_SLOWEST = 100  # A trial, which is a few runs, may last as long as this many runs of the best.


def tune(
    op: Operator,
    /,
    *args: Any,
    target: TargetLike | None = None,
    seconds: float = 10.0,
    progress: Progress | None = None,
    **attributes: Any,
) -> Report:
    """Finds and records the fastest right way to run this call. It never writes to the arrays.

    Each implementation is measured once, however few `seconds` there are. `progress` is given each trial.
    """
    if not isinstance(op, Operator):
        raise ArgumentError(f"tune takes an operator, made by topi.operator, not {op!r}.")
    seconds, arguments = autotune.checked_seconds(seconds), Arguments(args, attributes)
    if arguments.is_lazy:
        raise ArgumentError(
            "tune takes arrays in memory. For one of Dask's, pass a chunk: x.blocks[0].compute()."
        )
    if arguments.has_tensors:
        raise ArgumentError("tune takes arrays, not te tensors.")
    if target is None:
        contest, device = Router(op).contest(arguments)
    else:
        with Target(target):
            contest, device = Router(op).contest(arguments)
    return _Search(_tunable(contest), device, arguments.views, seconds, progress).run()


def _tunable(contest: Candidates) -> Candidates:
    if is_interpreted(contest.target):
        raise InvalidValueError(
            f"The target '{contest.target}' ignores schedules, so there is nothing to tune."
        )
    return contest


def at_first_dispatch(contest: Candidates, device: Device, views: Sequence[View], seconds: float) -> None:
    """Whatever goes wrong, the call itself goes on."""
    search = _Search(contest, device, views, seconds, None)
    if not search.has_choices():
        return
    try:
        problems = [str(each).strip() for each in search.run().dropped]
    except Exception as error:
        problems = [f"it stopped with {type(error).__name__}: {error}"]
    if problems:
        message = "\n  ".join([f"While tuning {contest.operator.name} on '{contest.target}':", *problems])
        warnings.warn(message, records.TuningWarning, stacklevel=2)


@attrs.define(eq=False)
class _Candidate:
    entrant: Registration
    trial: Trial
    choices: Mapping[str, tuple[Any, ...]]
    work: Specialized | None = None


class _Search:
    """Measures each implementation; then, from the fastest so far, all that differ from it in one knob."""

    def __init__(
        self,
        contest: Candidates,
        device: Device,
        views: Sequence[View],
        seconds: float,
        tell: Progress | None,
    ) -> None:
        self._contest, self._device, self._views, self._tell = contest, device, views, tell
        self._seconds, self._end = seconds, time.monotonic() + seconds
        self._seen: set[Hashable] = set()
        self._tried: list[_Candidate] = []
        self._best: Trial | None = None
        self._kept: records.Record | None = None

    def has_choices(self) -> bool:
        contest = self._contest
        if len(contest.entrants) > 1:
            return True
        work = contest.request.specialise(
            contest.entrants[0], contest.scheduler, may_view=contest.operator.gives_views, any_order=True
        )
        return work.plan is not None and any(len(each) > 1 for each in work.compiled.knobs.choices.values())

    def run(self) -> Report:
        contest, traces, token = self._contest, scope.active_traces(), autotune.budget.set(0)
        scope.set_traces(())
        try:
            self._search(Scratch(contest, self._device, self._views))
        finally:
            scope.set_traces(traces)
            autotune.budget.reset(token)
        return Report(
            operator=contest.operator.name,
            target=contest.target,
            trials=tuple(each.trial for each in self._tried),
            best=self._best,
            kept_in=self._kept.origin if self._kept else None,
        )

    def _search(self, scratch: Scratch) -> None:
        contest = self._contest
        for entrant in dict.fromkeys([contest.by_cost().implementation, *contest.labels]):
            self._measure(self._lowered(entrant, {}), scratch)
        # So that tuning again, for less long, does not lose what was found before.
        if (before := contest.decide()).record is not None and before.record.knobs:
            again = self._lowered(before.implementation, before.record.knobs)
            if self._is_new(again):
                self._measure(again, scratch)
        self._keep_the_best()
        expanded: set[_Candidate] = set()
        while self._left() > 0:
            pending = [
                each for each in self._tried if each not in expanded and each.entrant in contest.entrants
            ]
            if not pending:
                break
            expanded.add(start := min(pending, key=lambda each: each.trial.seconds or math.inf))
            neighbours = self._neighbours(start)
            while self._left() > 0 and (batch := self._some_of(neighbours)):
                for each in sorted(batch, key=lambda each: each.trial.estimate or 0):
                    if self._left() > 0:
                        self._measure(each, scratch)
                        self._keep_the_best()

    def _left(self) -> float:
        return self._end - time.monotonic()

    def _some_of(self, candidates: Iterator[_Candidate]) -> list[_Candidate]:
        """The model needs them lowered, which must leave most of the time for measuring."""
        batch, enough = [], 0.7 * self._left()
        for each in candidates:
            batch.append(each)
            if self._left() < enough:
                break
        return batch

    def _neighbours(self, start: _Candidate) -> Iterator[_Candidate]:
        choices = start.choices
        # Every knob's likelier choices come before any knob's unlikely ones.
        changes = [(rank, name, each) for name in choices for rank, each in enumerate(choices[name])]
        for _, name, value in sorted(changes, key=lambda change: change[0]):
            wanted = {**start.trial.knobs, name: value}
            if self._left() > 0 and (start.entrant, frozenset(wanted.items())) not in self._seen:
                candidate = self._lowered(start.entrant, wanted)
                if self._is_new(candidate):
                    yield candidate
                self._seen.add((start.entrant, frozenset(wanted.items())))

    def _is_new(self, candidate: _Candidate) -> bool:
        """Settings that are written differently often come to the same code."""
        marks: set[Hashable] = {(candidate.entrant, frozenset(candidate.trial.knobs.items()))}
        if (work := candidate.work) is not None and work.plan and not work.compiled.has_externs:
            marks.add((candidate.entrant, work.plan.executable.source))
        is_new = self._seen.isdisjoint(marks)
        self._seen |= marks
        return is_new

    def _lowered(self, entrant: Registration, wanted: Mapping[str, Any]) -> _Candidate:
        contest, request, label = self._contest, self._contest.request, self._contest.labels[entrant]
        try:
            work = request.alone(entrant, contest.scheduler, wanted)
        except Exception as error:
            problem = f"it failed to build: {type(error).__name__}: {error}"
            trial = Trial(implementation=label, knobs=request.knobs.chosen, problem=problem)
            return _Candidate(entrant, trial, request.knobs.choices)
        assert work.plan is not None
        settings, cost = work.compiled.knobs, cost_of(entrant)
        opaque = 0.0
        if work.compiled.has_externs and entrant.key is not None and contest.baseline < math.inf:
            opaque = contest.baseline * (
                1 if cost is None or cost is True else contest.relative_cost(entrant)
            )
        seconds = estimate(work.plan, extern_seconds=opaque)
        trial = Trial(implementation=label, knobs=settings.chosen, estimate=seconds)
        return _Candidate(entrant, trial, settings.choices, work)

    def _measure(self, candidate: _Candidate, scratch: Scratch) -> None:
        self._is_new(candidate)
        if (work := candidate.work) is not None and work.plan is not None:
            times = [each.trial.seconds for each in self._tried if each.trial.seconds]
            patience = (
                max(_LEAST_PATIENCE, _SLOWEST * min(times)) if times else _FIRST_PATIENCE + self._seconds
            )
            stage = "failed to build:"
            try:
                work.plan.executable.binary()
                stage = "raised"
                candidate.trial = attrs.evolve(candidate.trial, seconds=scratch.time(work, patience))
            except TrialError as error:
                candidate.trial = attrs.evolve(candidate.trial, problem=str(error))
            except Exception as error:
                problem = f"it {stage} {type(error).__name__}: {error}"
                candidate.trial = attrs.evolve(candidate.trial, problem=problem)
        self._defend(candidate, scratch)
        self._tried.append(candidate)
        if self._tell is not None:
            self._tell(candidate.trial)

    def _defend(self, challenger: _Candidate, scratch: Scratch) -> None:
        """Times the fastest again before it loses, since the machine may have been busier when it first ran."""
        holder = min(self._tried, key=lambda each: each.trial.seconds or math.inf, default=None)
        if holder is None or holder.work is None or (before := holder.trial.seconds) is None:
            return
        if (challenger.trial.seconds or math.inf) < _GAIN * before:
            with contextlib.suppress(TrialError):
                if (again := scratch.time(holder.work, max(_LEAST_PATIENCE, _SLOWEST * before))) < before:
                    holder.trial = attrs.evolve(holder.trial, seconds=again)

    def _keep_the_best(self) -> None:
        """At once, so that an interruption loses nothing."""
        best = fastest(each.trial for each in self._tried if each.entrant in self._contest.entrants)
        if best is not None and best is not self._best:
            self._best, self._kept = best, records.keep(with_winner(self.blank_record(), best))

    def blank_record(self) -> records.Record:
        contest = self._contest
        structure, shapes = contest.problem
        return records.Record(
            operator=contest.operator.name,
            structure=structure,
            hardware=contest.hardware(),
            shapes=shapes,
            implementation="",
            knobs={},
            seconds=0,
            measured=list(contest.labels.values()),
        )


class Bench(_Search):
    """Measures the candidates that a search in another process asks for, each named by its label and knobs."""

    def __init__(self, op: Operator, arguments: Arguments, seconds: float) -> None:
        contest, device = Router(op).contest(arguments)
        super().__init__(_tunable(contest), device, arguments.views, seconds, None)
        self.target, self.entrants = contest.target, [contest.labels[each] for each in contest.entrants]

    def openers(self) -> list[tuple[str, Mapping[str, Any]]]:
        """What is measured whatever the budget: first what runs untuned, and last what was found before."""
        contest, before = self._contest, self._contest.decide().record
        labels = dict.fromkeys([contest.labels[contest.by_cost().implementation], *contest.labels.values()])
        again = [(before.implementation, before.knobs)] if before and before.knobs else []
        return [*((label, {}) for label in labels), *again]

    def trial(self, label: str, knobs: Mapping[str, Any]) -> tuple[Trial, Mapping[str, tuple[Any, ...]]]:
        """With the choices of each knob that it met."""
        entrant = next((each for each, own in self._contest.labels.items() if own == label), None)
        if entrant is None:
            return Trial(implementation=label, knobs=knobs, problem="this process lacks it"), {}
        token = autotune.budget.set(0)
        try:
            self._measure(candidate := self._lowered(entrant, knobs), self._scratch)
        finally:
            autotune.budget.reset(token)
        return candidate.trial, dict(candidate.choices)

    @functools.cached_property
    def _scratch(self) -> Scratch:
        return Scratch(self._contest, self._device, self._views)


def fastest(trials: Iterable[Trial]) -> Trial | None:
    """Of those that are level but for noise, the first."""
    best, least = None, math.inf
    for each in trials:
        if each.seconds and each.seconds < _GAIN * least:
            best, least = each, each.seconds
    return best


def with_winner(record: records.Record, best: Trial) -> records.Record:
    seconds = float(f"{best.seconds:.4g}")
    return attrs.evolve(record, implementation=best.implementation, knobs=dict(best.knobs), seconds=seconds)
