"""Seeded random scans of the kinds that are scheduled in their own ways, with random readers, against `reference`."""

import random

import numpy as np
import pytest

import targets
import targets.cpu.scan
from genericfunc import Target
from schedules import schedule_auto, te
from schedules.ir.expr import evaluate
from tests.conftest import GPUS


class RandomScan:
    """Its values are small whole numbers, so every order of work gives the same bits."""

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.first, self.axis = chance.choice((1, 1, 1, 2)), chance.choice((0, 0, 1, 2))
        self.sizes = [chance.choice(sizes) for sizes in ((2, 3, 9, 41, 150), (1, 4, 6, 7), (1, 3, 17, 32))]
        self.steps, self.rows, self.width = (
            te.var(name) if chance.random() < 0.2 else size
            for name, size in zip("tbh", self.sizes, strict=True)
        )
        self.x = te.placeholder((self.steps, self.rows, self.width), name="x")
        self.w = te.placeholder((self.width, self.width), name="w")
        self.states = [
            te.placeholder(self.placed(*self.x.shape), name=f"s{at}")
            for at in range(chance.choice((1, 1, 2)))
        ]
        self.recent = [(state, lag + 1) for state in self.states for lag in range(self.first)]
        starts = [self.stage(lambda t, b, j: self.x[0, b, j] + t, self.first) for _ in self.states]
        updates = [self.update(state) for state in self.states]
        results = te.scan(starts, updates, self.states, axis=self.axis)
        results = results if len(updates) > 1 else [results]
        self.outputs = [self.reader(chance.choice(results)) for _ in range(chance.choice((1, 1, 2)))]

    def placed(self, t, *others):
        return (*others[: self.axis], t, *others[self.axis :])

    def stage(self, formula, steps=None):
        shape = self.placed(self.steps if steps is None else steps, self.rows, self.width)
        return te.compute(shape, lambda *at: formula(at[self.axis], *at[: self.axis], *at[self.axis + 1 :]))

    def earlier(self, t, b, j):
        tensor, lag = self.random.choice(self.recent)
        return tensor[self.placed(t - lag, b, j)]

    def update(self, state):
        x, w, k, earlier = self.x, self.w, te.reduce_axis((0, self.width)), self.earlier
        if self.random.random() < 0.25:
            join = self.random.choice((te.maximum, lambda a, b: a + b))
            return self.stage(lambda t, b, j: join(state[self.placed(t - 1, b, j)], x[t, b, j] * 2))
        formulas = [
            lambda t, b, j: earlier(t, b, j) * 2 + earlier(t, b, j) + x[t, b, j],
            lambda t, b, j: te.minimum(earlier(t, b, j) + x[0, b, j], 4),
            lambda t, b, j: earlier(t, b, j) + te.round(te.exp(w[j, j])) + t,
            lambda t, b, j: te.sum(earlier(t, b, k) * w[k, j], k),
            lambda t, b, j: te.sum(te.abs(earlier(t, b, k) - 3) * (w[j, k] + 1), k, where=k <= j),
            lambda t, b, j: te.sum(earlier(t, b, k) * te.round(te.exp(w[j, k])), k),
            lambda t, b, j: te.sum(
                earlier(t, b, k) * w[k, j] * x[t, b, k], k, where=k <= t, init=earlier(t, b, j)
            ),
            lambda t, b, j: te.max(earlier(t, b, k) + w[k, j] + x[t, 0, k], k),
            lambda t, b, j: earlier(t, self.rows - 1 - b, j) + earlier(t, b, te.maximum(j - 1, 0)),
        ]
        formulas = formulas[: self.random.choice((3, 8, 9))]
        for _ in range(self.random.choice((1, 1, 2))):
            part = self.stage(self.random.choice(formulas))
            made = self.stage(lambda *at, part=part: part[self.placed(*at)] % 7)
            self.recent.append((made, 0))
        return made

    def reader(self, states):
        steps, x, k = self.steps, self.x, te.reduce_axis((0, self.width))

        def at(*indices):
            return states[self.placed(*indices)]

        plane, shorter = (self.rows, self.width), (steps - 1, self.rows, self.width)
        shape, formula = self.random.choice(
            [
                (plane, lambda b, j: at(steps - 1, b, j)),
                (plane, lambda b, j: at(steps - 2, b, j) - at(steps - 1, b, self.width - 1 - j)),
                (plane, lambda b, j: at(0, b, j) + at(steps - 1, b, j)),
                (shorter, lambda t, b, j: at(t + 1, b, j) - at(t, b, j)),
                (shorter, lambda t, b, j: at(t, b, j)),
                (x.shape, lambda t, b, j: at(steps - 1 - t, b, j) * x[t, b, j]),
                (x.shape, lambda t, b, j: te.if_then_else(t > 0, at(t - 1, b, j), 5)),
                (x.shape[::-1], lambda j, b, t: at(t, b, j) + 1),
                (states.shape, lambda *indices: states[indices]),
                (x.shape[:2], lambda t, b: te.sum(at(t, b, k) * x[t, b, k], k)),
                (shorter[1::-1], lambda b, t: te.max(at(t + 1, b, k), k) + 1),
            ]
        )
        return te.compute(shape, formula, "reader")

    def results(self, kind):
        values = dict(zip((self.steps, self.rows, self.width), self.sizes, strict=True))
        numbers = np.random.default_rng(0)

        def array(tensor):
            shape = [evaluate(size, values) for size in tensor.shape]
            return numbers.integers(0, 4, shape).astype("float32")

        tensors = [self.x, self.w, *self.outputs]
        arrays = list(map(array, tensors))
        with Target(kind):
            targets.build(schedule_auto(self.outputs), tensors)(*arrays)
        return arrays[2:]


def check(seed, kind):
    scan = RandomScan(seed)
    for found, expected in zip(scan.results(kind), scan.results("reference"), strict=True):
        assert np.array_equal(found, expected), f"seed {seed} on {kind}"


@pytest.fixture
def small_is_large(monkeypatch):
    for name in ("_LARGE_STEP", "_LARGE_SCAN", "_SHORTEST_PART"):
        monkeypatch.setattr(targets.cpu.scan, name, 4)


@pytest.mark.parametrize("seed", range(16))
def test_on_the_cpu(seed, small_is_large):
    check(seed, "cpu")


@pytest.mark.parametrize("seed", range(16, 19))
@pytest.mark.parametrize("kind", GPUS)
def test_on_a_gpu(kind, seed):
    check(seed, kind)
