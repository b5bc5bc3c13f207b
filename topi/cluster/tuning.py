"""Spreads the trials of tuning over a cluster, with a search of its own for each kind of hardware."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from genericfunc import ArgumentError, Target, UnavailableError
from genericfunc.target import TargetLike
from targets.tuning import records
from topi.cluster.serialization import Pickled
from topi.cluster.task_context import TaskContext
from topi.core.arguments import Arguments
from topi.core.operator import Operator
from topi.dispatch.autotune import checked_seconds
from topi.tuning import Report, Trial
from topi.tuning.search import Bench, Progress, fastest, with_winner

_Wanted = tuple[str, Mapping[str, Any]]
"""An implementation's label, and knobs."""


class _Problem(NamedTuple):
    serial: str
    destination: TaskContext
    operator: Pickled
    arguments: Pickled
    seconds: float


class _Opening(NamedTuple):
    """What a worker says of the problem on its own hardware."""

    record: records.Record
    """With no winner yet."""
    target: str
    first: list[_Wanted]
    entrants: list[str]


def tune(
    client: Any,
    op: Operator,
    /,
    *args: Any,
    target: TargetLike | None = None,
    seconds: float = 10.0,
    progress: Progress | None = None,
    **attributes: Any,
) -> dict[str, Report]:
    """As `topi.tune`, on the workers of a `distributed.Client`. It gives a report for each kind of hardware.

    Each record is kept here, and on the workers whose hardware it is for.
    """
    import distributed

    if not isinstance(client, distributed.Client):
        raise ArgumentError(f"tune takes a distributed.Client first, not {client!r}.")
    if not isinstance(op, Operator):
        raise ArgumentError(f"tune takes an operator, made by topi.operator, not {op!r}.")
    if Arguments(args, attributes).has_tensors:
        raise ArgumentError(
            "tune takes arrays in memory. For one of Dask's, pass a chunk: x.blocks[0].compute()."
        )
    destination = TaskContext.of(Target.current() if target is None else Target(target))
    parcels = Pickled(op, op.name), Pickled((args, attributes), f"the arguments of {op.name}")
    problem = _Problem(os.urandom(16).hex(), destination, *parcels, checked_seconds(seconds))
    try:
        searches = _searched(client, problem, progress)
    finally:
        client.run(_forget, problem.serial, on_error="ignore")
    return {hardware: each.report(client, op.name) for hardware, each in searches.items()}


def _searched(client: Any, problem: _Problem, progress: Progress | None) -> dict[str, _Search]:
    import distributed

    searches: dict[str, _Search] = {}
    for worker, opening in sorted(client.run(_open, problem).items()):
        searches.setdefault(opening.record.hardware, _Search(opening)).workers.append(worker)
    if not searches:
        raise UnavailableError("The cluster has no workers. Wait for some with client.wait_for_workers.")
    end, finished = time.monotonic() + problem.seconds, distributed.as_completed(loop=client.loop)
    running: dict[Any, tuple[_Search, str, _Wanted]] = {}
    shared = client.submit(_Problem, *problem, key=f"problem-{problem.serial}")
    while True:
        busy = {worker for _, worker, _ in running.values()}
        for search in searches.values():
            for worker in search.workers:
                if worker not in busy and (wanted := search.take(may_explore=time.monotonic() < end)):
                    # Held strictly to a worker that dies, a trial would wait for ever.
                    options = {"workers": [worker], "allow_other_workers": True, "pure": False}
                    finished.add(future := client.submit(_trial, shared, *wanted, **options))
                    running[future] = search, worker, wanted
        if not running:
            return searches
        future = next(finished)
        search, worker, wanted = running.pop(future)
        try:
            hardware, trial, choices = future.result()
        except distributed.KilledWorker:
            hardware, choices = search.opening.record.hardware, {}
            trial = Trial(implementation=wanted[0], knobs=wanted[1], problem="it ended its workers")
        if hardware != search.opening.record.hardware:  # Its time says nothing of this hardware.
            if worker not in client.nthreads():
                search.workers.remove(worker)
            search.waiting.appendleft(wanted)
        elif search.add(trial, choices) and progress is not None:
            progress(trial)


class _Search:
    """As `topi.tune` goes: each implementation, then all that is one knob away from the fastest so far."""

    def __init__(self, opening: _Opening) -> None:
        self.opening, self.waiting = opening, deque(opening.first)
        self.workers: list[str] = []
        self._trials: list[Trial] = []
        self._unexpanded: list[tuple[Trial, Mapping[str, tuple[Any, ...]]]] = []
        self._neighbours: deque[_Wanted] = deque()
        self._asked = {_mark(*each) for each in opening.first}
        self._best: Trial | None = None
        self._kept: records.Record | None = None

    def take(self, *, may_explore: bool) -> _Wanted | None:
        if self.waiting:
            return self.waiting.popleft()
        while may_explore and (self._neighbours or self._unexpanded):
            if not self._neighbours:
                self._unexpanded.sort(key=lambda each: each[0].seconds or math.inf)
                start, choices = self._unexpanded.pop(0)
                changes = [(rank, name, each) for name in choices for rank, each in enumerate(choices[name])]
                for _, name, value in sorted(changes, key=lambda change: change[0]):
                    self._neighbours.append((start.implementation, {**start.knobs, name: value}))
            elif (mark := _mark(*(wanted := self._neighbours.popleft()))) not in self._asked:
                self._asked.add(mark)
                return wanted
        return None

    def add(self, trial: Trial, choices: Mapping[str, tuple[Any, ...]]) -> bool:
        """False if its knobs came to those of an earlier trial."""
        mark = _mark(trial.implementation, trial.knobs)
        if any(mark == _mark(each.implementation, each.knobs) for each in self._trials):
            return False
        self._asked.add(mark)
        self._trials.append(trial)
        # The untuned one comes first, whichever ended first, since a rival must beat it by more than noise.
        self._trials.sort(key=lambda each: each.implementation != self.opening.first[0][0])
        if trial.implementation in self.opening.entrants:
            self._unexpanded.append((trial, choices))
        best = fastest(each for each in self._trials if each.implementation in self.opening.entrants)
        has_all = {each.implementation for each in self._trials} >= set(self.opening.record.measured)
        # At once, so that an interruption loses nothing.
        if has_all and best is not None and best is not self._best:
            self._best, self._kept = best, records.keep(with_winner(self.opening.record, best))
        return True

    def report(self, client: Any, name: str) -> Report:
        living = list(client.nthreads().keys() & self.workers)
        if self._kept is not None and living:
            client.run(records.keep, attrs.evolve(self._kept, origin=""), workers=living, on_error="ignore")
        return Report(
            operator=name,
            target=Target(self.opening.target),
            trials=tuple(self._trials),
            best=self._best,
            kept_in=self._kept.origin if self._kept else None,
        )


def _mark(label: str, knobs: Mapping[str, Any]) -> object:
    return label, frozenset(knobs.items())


# On a worker: the arrays and the expected results are made once, and trials take turns.
_benches: dict[str, Bench] = {}
_turn = threading.Lock()


def _bench(problem: _Problem) -> Bench:
    if problem.serial not in _benches:
        arguments = Arguments(*problem.arguments.open())
        _benches[problem.serial] = Bench(problem.operator.open(), arguments, problem.seconds)
    return _benches[problem.serial]


def _open(problem: _Problem) -> _Opening:
    with problem.destination.entered():
        bench = _bench(problem)
        return _Opening(bench.blank_record(), str(bench.target), bench.openers(), bench.entrants)


def _trial(problem: _Problem, label: str, knobs: Mapping[str, Any]) -> tuple[Any, ...]:
    with _turn, problem.destination.entered():
        bench = _bench(problem)
        return bench.blank_record().hardware, *bench.trial(label, knobs)


def _forget(serial: str) -> None:
    _benches.pop(serial, None)
