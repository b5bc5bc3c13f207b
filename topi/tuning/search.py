"""Searches implementations and their knobs within a time budget."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import attrs

from genericfunc import ArgumentError, Target
from genericfunc.target import TargetLike
from targets.runtime.device import Device, View
from targets.tuning import records
from topi.core.arguments import Arguments
from topi.core.operator import Operator
from topi.dispatch.routing import Router
from topi.dispatch.select import Candidates
from topi.tuning.measure import GAIN, Config, Measurement, Measurer, SearchSpace, Trial, measuring

Progress = Callable[[Trial], object]


@attrs.frozen(kw_only=True, repr=False)
class Report:
    """Print it for a table. The first of `trials` is what runs untuned."""

    operator: str
    target: Target
    trials: tuple[Trial, ...]
    best: Trial | None
    """What was recorded; None if no candidate that may run was right."""
    kept_in: str | None
    """The file that holds the record."""

    @property
    def dropped(self) -> tuple[Trial, ...]:
        """The trials that were wrong, or that failed."""
        return tuple(trial for trial in self.trials if trial.problem is not None)

    def __str__(self) -> str:
        rows = [
            f"{'best' if trial is self.best else 'untuned' if trial is self.trials[0] else '':8}{trial}"
            for trial in self.trials
        ]
        last = "Nothing was recorded." if self.kept_in is None else f"Recorded in {self.kept_in}."
        return "\n".join([f"{self.operator} on {self.target}", *rows, last])

    __repr__ = __str__


def tune_call(
    op: Operator, arguments: Arguments, target: TargetLike | None, seconds: float, progress: Progress | None
) -> Report:
    check_call(op, arguments)
    with contextlib.nullcontext() if target is None else Target(target):
        measurer = measurer_for(op, arguments, seconds)
    return _search_here(measurer, seconds, progress)


def check_call(op: Operator, arguments: Arguments) -> None:
    if not isinstance(op, Operator):
        raise ArgumentError(f"tune takes an operator, made by topi.operator, or a graph, not {op!r}.")
    if arguments.is_lazy:
        raise ArgumentError(
            "tune takes arrays in memory. For one of Dask's, pass a chunk: x.blocks[0].compute()."
        )
    if arguments.has_tensors:
        raise ArgumentError("tune takes arrays, not te tensors.")


def measurer_for(op: Operator, arguments: Arguments, seconds: float) -> Measurer:
    return Measurer(*Router(op).candidates(arguments), arguments.views, seconds)


def at_first_dispatch(candidates: Candidates, device: Device, views: Sequence[View], seconds: float) -> None:
    """Tunes a call that has anything to choose. Whatever goes wrong, the call itself goes on."""
    if len(candidates.entrants) == 1:
        chosen = candidates.entrants[0], candidates.scheduler
        work, _ = candidates.request.specialize(*chosen, {}, may_view=candidates.operator.gives_views)
        if work.plan is None or all(len(values) < 2 for values in work.compiled.knobs.choices.values()):
            return
    try:
        report = _search_here(Measurer(candidates, device, views, seconds), seconds, None)
        problems = [str(trial).strip() for trial in report.dropped]
    except Exception as error:
        problems = [f"it stopped with {type(error).__name__}: {error}"]
    if problems:
        title = f"While tuning {candidates.operator.name} on '{candidates.target}':"
        warnings.warn("\n  ".join([title, *problems]), records.TuningWarning, stacklevel=2)


def neighbours(
    knobs: Mapping[str, Hashable], choices: Mapping[str, Sequence[Hashable]]
) -> list[Mapping[str, Hashable]]:
    """All that differ in at most one knob. Every knob's likelier values come before any knob's unlikely ones."""
    changes = [(rank, name, value) for name in choices for rank, value in enumerate(choices[name])]
    return [{**knobs, name: value} for _, name, value in sorted(changes, key=lambda change: change[0])]


class Search:
    """Hill climbing: each implementation first, and then all that is one knob away from the fastest so far.

    It decides what to measure and records the winner. This process or a cluster does the measuring.
    """

    def __init__(self, space: SearchSpace, progress: Progress | None) -> None:
        self.space, self._progress = space, progress
        self.kept: records.Record | None = None
        self._asked, self._awaited = set(space.first), set(space.first)
        self._measured: list[Measurement] = []
        self._unexpanded: list[Measurement] = []
        self._best: Trial | None = None

    def expand(self) -> list[Config]:
        """Returns new neighbours of the fastest result that has any. It is empty if there are none for now."""
        while self._unexpanded:
            self._unexpanded.remove(start := min(self._unexpanded, key=lambda result: result.seconds))
            near = neighbours(start.trial.knobs, start.choices)
            configs = [Config(start.trial.implementation, frozenset(knobs.items())) for knobs in near]
            if new := [config for config in dict.fromkeys(configs) if config not in self._asked]:
                self._asked.update(new)
                return new
        return []

    def add(self, result: Measurement) -> None:
        """Records the best so far at once, so that an interruption loses nothing."""
        self._awaited.discard(result.asked)
        if all(result.config != earlier.config for earlier in self._measured):
            self._asked.add(result.config)
            # The untuned one comes first, whichever ended first, since a rival must beat it by more than noise.
            self._measured.insert(0 if result.asked == self.space.first[0] else len(self._measured), result)
            if result.trial.implementation in self.space.eligible:
                self._unexpanded.append(result)
            if self._progress is not None:
                self._progress(result.trial)
        best, least = None, math.inf
        for measured in self._measured:
            if measured.trial.implementation in self.space.eligible and measured.seconds < GAIN * least:
                best, least = measured.trial, measured.seconds
        if not self._awaited and best is not None and best is not self._best:
            record = attrs.evolve(self.space.record, seconds=float(f"{least:.4g}"))
            winner = attrs.evolve(record, implementation=best.implementation, knobs=dict(best.knobs))
            self._best, self.kept = best, records.keep(winner)

    def report(self) -> Report:
        return Report(
            operator=self.space.record.operator,
            target=self.space.target,
            trials=tuple(result.trial for result in self._measured),
            best=self._best,
            kept_in=self.kept.origin if self.kept else None,
        )


@measuring()
def _search_here(measurer: Measurer, seconds: float, progress: Progress | None) -> Report:
    end, search, seen = time.monotonic() + seconds, Search(measurer.space, progress), set[Hashable]()

    def is_new(lowered: Measurement) -> bool:
        """Different values of knobs often come to the same code."""
        keys: set[Hashable] = {lowered.config}
        if (work := lowered.work) is not None and work.plan and not work.compiled.has_externs:
            keys.add((lowered.trial.implementation, work.plan.executable.source))
        is_unseen = seen.isdisjoint(keys)
        seen.update(keys)
        return is_unseen

    def by_estimate(configs: list[Config]) -> Iterator[Measurement]:
        """The cost model needs them lowered, which must leave most of the time for measuring."""
        while configs and (now := time.monotonic()) < end:
            batch = [measurer.lower(configs.pop(0))]
            while configs and time.monotonic() < now + 0.3 * (end - now):
                batch.append(measurer.lower(configs.pop(0)))
            yield from sorted(filter(is_new, batch), key=lambda lowered: lowered.trial.estimate or 0)

    for lowered in map(measurer.lower, search.space.first):
        is_new(lowered)
        search.add(measurer.measure(lowered))
    while time.monotonic() < end and (configs := search.expand()):
        for lowered in by_estimate(configs):
            if time.monotonic() < end:
                search.add(measurer.measure(lowered))
    return search.report()
