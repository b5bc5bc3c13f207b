"""Registers random overrides for a random operator, and sees that a call runs the one that ranks first."""

import contextlib
import functools
import random

import attrs
import numpy as np

import targets
import topi
from genericfunc import GenericFunc, Target
from schedules import ScheduleError, schedule_auto, te
from tests.random_programs.arrangements import (
    affordable_schedule,
    is_too_large,
    mark_loops,
    reshape_loops,
    share_reduction,
)
from tests.random_programs.definitions import SIZES, Definition
from tests.random_programs.recurrences import Recurrence

FORMS = ("implementation", "kernel", "schedule", "hook")
HOOKS = [f"schedule_{each}_from_existing" for each in ("injective", "reduce", "contraction")]


def defined(seed, tensors=None):
    """The seed's definition with constant sizes, in terms of `tensors` if they are given."""

    class Fixed(Definition if seed % 3 else Recurrence):
        def size(self):
            return self.random.choice(SIZES)

        def placeholder(self, shape):
            tensor = super().placeholder(shape)
            if tensors is not None:
                tensor = self.inputs[-1] = tensors[len(self.inputs) - 1]
            return tensor

    return Fixed(seed)


def plus(tensor, number):
    return te.compute(tensor.shape, lambda *at: tensor(*at).astype("int32") + number, "marked")


@attrs.frozen
class Candidate:
    """An override to be. One that computes a result adds its `mark`, so the result tells which of them ran."""

    mark: int
    key: str
    priority: int
    holds: bool | None
    """What its condition says, if it has one."""
    calls_next: bool
    """Whether it builds on what it shadows."""


class Contest:
    """An operator, and candidates for one form of override. `reached` has the marks of those that were called."""

    def __init__(self, seed, target):
        self.seed, self.target, self.chance = seed, target, random.Random(f"override {seed}")
        self.form, self.arrays = FORMS[seed % len(FORMS)], defined(seed).arrays
        self.reached, self.is_cautious = set(), False
        self.operator = topi.operator(lambda tensors: self.result(tensors, 0), name=f"random{seed}")
        self.candidates = []
        priorities = self.chance.sample(range(-3, 4), self.chance.randint(1, 4))
        for number, priority in enumerate(priorities):
            # The first always applies. The others may be for another target, or have a false condition.
            key = self.chance.choice((*target.keys, *["elsewhere"] * bool(number)))
            holds = self.chance.choice((None, True, *[False] * bool(number)))
            calls_next = self.form in ("implementation", "hook") and self.chance.random() < 0.4
            self.candidates.append(Candidate(1 << number, key, priority, holds, calls_next))

    def result(self, tensors, mark):
        return plus(defined(self.seed, tensors).output, mark)

    def winners(self):
        """The marks of those that must run, by the manual's rule: the target's keys in order, then priority."""
        keys, marks = self.target.keys, set()
        fitting = [each for each in self.candidates if each.key in keys and each.holds is not False]
        for each in sorted(fitting, key=lambda each: (keys.index(each.key), -each.priority)):
            marks.add(each.mark)
            if not each.calls_next:
                break
        return marks

    @contextlib.contextmanager
    def registered(self):
        functions = [GenericFunc.get(name) for name in HOOKS] if self.form == "hook" else [self.operator]
        method = {"kernel": "register_kernel", "schedule": "register_schedule"}.get(self.form, "register")
        with contextlib.ExitStack() as stack:
            for function in functions:
                for each in self.candidates:
                    name = f"candidate{each.mark}"
                    when = None if each.holds is None else lambda *_, holds=each.holds: holds
                    override = getattr(self, self.form)(each, function)
                    getattr(function, method)(
                        each.key, override, priority=each.priority, when=when, name=name
                    )
                    stack.callback(function.unregister, each.key, name)
            yield

    def arranged(self, output):
        return schedule_auto(output) if self.is_cautious else affordable_schedule(output, self.chance, {})

    def implementation(self, candidate, operator):
        def override(tensors):
            self.reached.add(candidate.mark)
            if candidate.calls_next:
                return plus(operator(tensors), candidate.mark)
            return self.result(tensors, candidate.mark)

        return override

    def kernel(self, candidate, operator):
        @functools.cache
        def built():
            definition = defined(self.seed)
            output = plus(definition.output, candidate.mark)
            with self.target:
                return targets.build(self.arranged(output), [*definition.inputs, output])

        def override(tensors, out):
            self.reached.add(candidate.mark)
            built()(*tensors, out)

        return override

    def schedule(self, candidate, operator):
        def override(outs):
            self.reached.add(candidate.mark)
            return self.arranged(outs[0])

        return override

    def hook(self, candidate, hook):
        def override(s, out):
            self.reached.add(candidate.mark)
            if candidate.calls_next:
                return hook.resolve(after=override)(s, out)
            for arrange in (reshape_loops, mark_loops, share_reduction):
                options = {} if arrange is reshape_loops else {"is_gpu": "gpu" in self.target.keys}
                arrange(s[out], self.chance, **options)
            return s

        return override


def check_override(seed, spec):
    """Calls it eagerly, inside another operator or in a graph; and at times before or after the registrations too."""
    contest = Contest(seed, Target(spec))
    chance, operator = contest.chance, contest.operator
    with Target("reference"):
        plain = operator(contest.arrays)

    def inside(*arrays):
        return operator(list(arrays))

    def fused(*arrays):
        return topi.negative(inside(*arrays))

    routes = [(inside, 1), (topi.jit(fused), -1), (topi.operator(fused, name=f"outer{seed}"), -1)]
    function, sign = chance.choice(routes[: 2 if contest.form == "schedule" else 3])
    also = chance.choice(("before", "after", None, None))

    def agree(winners):
        contest.reached.clear()
        with contest.target:
            try:
                found = function(*contest.arrays)
            except ScheduleError as error:
                if not is_too_large(error):
                    raise
                contest.is_cautious = True
                found = function(*contest.arrays)
        assert contest.reached == winners, f"seed {seed} on {spec}: {contest.candidates}"
        marks = sum(winners) if contest.form in ("implementation", "kernel") else 0
        np.testing.assert_array_equal(found, sign * (plain + marks), f"seed {seed} on {spec}", strict=True)

    if also == "before":
        agree(set())
    with contest.registered():
        agree(contest.winners())
    if also == "after":
        agree(set())
