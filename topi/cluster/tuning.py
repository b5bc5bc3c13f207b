"""Spreads the trials of tuning over a cluster, with a search of its own for each kind of hardware."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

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
from topi.tuning.measure import Config, Measurement, Measurer, SearchSpace, measuring
from topi.tuning.search import Progress, Search, check_call, measurer_for

if TYPE_CHECKING:
    from distributed import Client, Future


class _TuningJob(NamedTuple):
    serial: str
    context: TaskContext
    operator: Pickled
    arguments: Pickled
    seconds: float


class _WorkerGroup(NamedTuple):
    """The workers that have the same hardware, and their search."""

    search: Search
    workers: list[str]
    required: deque[Config]
    """What is measured even when the time is up."""
    optional: deque[Config]

    def take(self, *, has_time: bool) -> Config | None:
        if has_time and not self.required and not self.optional:
            self.optional.extend(self.search.expand())
        queue = self.required or (has_time and self.optional)
        return queue.popleft() if queue else None


def tune(
    client: Client,
    op: Operator,
    /,
    *args: object,
    target: TargetLike | None = None,
    seconds: float = 10.0,
    progress: Progress | None = None,
    **attributes: object,
) -> dict[str, Report]:
    """Does as `topi.tune` on the workers of a `distributed.Client`, and returns a report for each kind of hardware.

    Each record is kept here, and on the workers whose hardware it is for.
    """
    import distributed

    if not isinstance(client, distributed.Client):
        raise ArgumentError(f"tune takes a distributed.Client first, not {client!r}.")
    check_call(op, Arguments(args, attributes))
    context = TaskContext(Target.current() if target is None else Target(target))
    call = Pickled(op, op.name), Pickled((args, attributes), f"the arguments of {op.name}")
    job = _TuningJob(os.urandom(16).hex(), context, *call, checked_seconds(seconds))
    groups: dict[str, _WorkerGroup] = {}
    try:
        for worker, space in sorted(client.run(_space, job).items()):
            group = _WorkerGroup(Search(space, progress), [], deque(space.first), deque())
            groups.setdefault(space.record.hardware, group).workers.append(worker)
        if not groups:
            raise UnavailableError("The cluster has no workers. Wait for some with client.wait_for_workers.")
        _run_searches(client, job, groups)
    finally:
        client.run(_forget, job.serial, on_error="ignore")
    for group in groups.values():
        if (kept := group.search.kept) and (living := list(client.nthreads().keys() & group.workers)):
            client.run(records.keep, attrs.evolve(kept, origin=""), workers=living, on_error="ignore")
    return {hardware: group.search.report() for hardware, group in groups.items()}


def _run_searches(client: Client, job: _TuningJob, groups: dict[str, _WorkerGroup]) -> None:
    import distributed

    end, finished = time.monotonic() + job.seconds, distributed.as_completed(loop=client.loop)
    running: dict[Future, tuple[str, str, Config]] = {}
    shared = client.submit(_TuningJob, *job, key=f"problem-{job.serial}")
    while True:
        busy = {worker for _, worker, _ in running.values()}
        for hardware, group in groups.items():
            for worker in group.workers:
                if worker not in busy and (config := group.take(has_time=time.monotonic() < end)):
                    # If it were held strictly to a worker that dies, a trial would wait for ever.
                    options = {"workers": [worker], "allow_other_workers": True, "pure": False}
                    finished.add(future := client.submit(_measure, shared, *config, **options))
                    running[future] = hardware, worker, config
        if not running:
            return
        hardware, worker, config = running.pop(future := next(finished))
        try:
            measured_on, result = future.result()
        except distributed.KilledWorker:
            trial = Trial(implementation=config[0], knobs=dict(config.knobs), problem="it ended its workers")
            measured_on, result = hardware, Measurement(config, trial)
        if measured_on == hardware:
            groups[hardware].search.add(result)
        else:  # Its time says nothing of this hardware.
            if worker not in client.nthreads():
                groups[hardware].workers.remove(worker)
            groups[hardware].required.appendleft(config)


# On a worker, the arrays and the expected results are made once, and trials take turns.
_measurers: dict[str, Measurer] = {}
_turn = threading.Lock()


@measuring()
def _measurer(job: _TuningJob) -> Measurer:
    if job.serial not in _measurers:
        arguments = Arguments(*job.arguments.open())
        _measurers[job.serial] = measurer_for(job.operator.open(), arguments, job.seconds)
    return _measurers[job.serial]


def _space(job: _TuningJob) -> SearchSpace:
    return job.context.run(_measurer, job).space


def _measure(job: _TuningJob, label: str, knobs: frozenset[tuple[str, Hashable]]) -> tuple[str, Measurement]:
    def trial() -> tuple[str, Measurement]:
        with _turn, measuring():
            measurer = _measurer(job)
            result = measurer.measure(measurer.lower(Config(label, knobs)))
        return measurer.space.record.hardware, attrs.evolve(result, work=None)

    return job.context.run(trial)


def _forget(serial: str) -> None:
    _measurers.pop(serial, None)
