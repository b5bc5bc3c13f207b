"""No write is lost under `jit`, `capture` or `grad`."""

import collections
import copy
import functools
import itertools
import queue
import random
import threading

import numpy as np
import pytest

import topi
from genericfunc import Target
from schedules import te

X = np.arange(1, 5, dtype="float32")


@pytest.fixture(autouse=True)
def reference():
    with Target("reference"):
        yield


def accumulates(x):
    total = 0
    for _ in range(3):
        total += x
    h = x * 2
    h += total
    h *= h
    return h


def has_two_names(x):
    y = x * 2
    other, before = [y], y + 0
    y += 1
    y *= x
    return other[0] + before


def keeps_its_dtype(x):
    y = x * 1
    y += np.full(4, 0.1)
    return y


def writes_to_a_view_of_a_temporary(x):
    y = topi.reshape(x * 2, (2, 2)).T
    y -= 1
    return y


def takes_a_view_afterwards(x):
    y = x * 2
    y += x
    return y[::-1]


def replaces_scalars(x):
    first, half = x[0], topi.sum(x) / 2
    kept = half
    first += x[1]
    half += first
    return x * first + kept * half


def changes_copies(x):
    a, b, c = copy.copy(x), topi.asarray(x, copy=True), topi.astype(x, "float32")
    a += 1
    b += x
    c *= 3
    return a + b + c + x


def has_an_older_view(x):
    y = x * 2
    view = y[1:]
    y += 1
    return view


def writes_through_a_view(x):
    y = x * 2
    view = y[1:]
    view += 1
    return y


def changes_its_argument(x):
    x -= 0.5 * x
    return x * 1


def changes_a_view_of_its_argument(x):
    view = x[:2]
    view *= 2
    return x * 1


def accumulates_in_numpy(x):
    total = np.zeros(4, "float32")
    total += x
    return total


RECORDED = [
    accumulates, has_two_names, keeps_its_dtype, writes_to_a_view_of_a_temporary, takes_a_view_afterwards,
    replaces_scalars, changes_copies,
]  # fmt: skip
WITHOUT_GRADIENT = [
    has_an_older_view,
    writes_through_a_view,
    changes_its_argument,
    changes_a_view_of_its_argument,
]
REFUSED = [accumulates_in_numpy]


@pytest.mark.parametrize("function", RECORDED + WITHOUT_GRADIENT + REFUSED)
def test_under_jit_augmented_assignment_gives_numpys_result(function):
    jitted = topi.jit(function)
    for _ in range(2):
        ours, numpys = X.copy(), X.copy()
        np.testing.assert_array_equal(jitted(ours), np.asarray(function(numpys)), strict=True)
        assert np.array_equal(ours, numpys)
    assert bool(jitted.reports()) == (function not in REFUSED)


@pytest.mark.parametrize("function", RECORDED)
def test_a_graph_and_a_gradient_follow_augmented_assignment(function):
    def total(x):
        return topi.sum(function(x))

    assert np.array_equal(topi.capture(function, X)(X), function(X))
    x = X.astype("float64")
    slopes = [float(total(x + step) - total(x - step)) / 2e-3 for step in np.eye(4) * 1e-3]
    for gradient in (topi.grad(total), topi.jit(topi.grad(total))):
        np.testing.assert_allclose(gradient(x), slopes, 1e-3)


@pytest.mark.parametrize("function", WITHOUT_GRADIENT + REFUSED)
def test_a_write_that_cannot_be_recorded_is_refused_with_its_line(function):
    gradient = topi.grad(lambda x: topi.sum(function(x)))
    for refuse in (
        gradient,
        topi.jit(gradient),
        *[functools.partial(topi.capture, function)] * (function in REFUSED),
    ):
        with pytest.raises(topi.CaptureError, match=r"test_writing.py, line \d+"):
            refuse(X.copy())


def test_what_numpy_refuses_in_place_is_refused():
    def halves(x):
        y = x + 1
        y /= 2
        return y

    def grows(x):
        y = x[:1] + 1
        y += x
        return y

    with pytest.raises(topi.CaptureError, match="int64"):
        topi.jit(halves)(np.arange(3))
    with pytest.raises(topi.ShapeError):
        topi.jit(grows)(X)


class Model:
    def __init__(self, kind):
        self.w, self.count, self.outputs, self.table = kind(X.copy()), 0, [], {}
        self.rng, self.serials = np.random.default_rng(0), itertools.count()

    def counts(self, x):
        self.count += 1
        return x * self.count

    def rebinds(self, x):
        self.w = self.w - x
        return x + self.w

    def updates(self, x):
        w = self.w
        w -= 0.5 * x
        return x * 1

    def decays(self, x):
        self.w[:2] *= 2
        return x * self.w

    def appends(self, x):
        self.outputs.append({"y": x + 1})
        return x * 1

    def files(self, x):
        self.table[len(self.table)] = x + 1
        return x * 1

    def draws(self, x):
        return x + self.rng.random(4)

    def iterates(self, x):
        return x + next(self.serials)

    def state(self):
        held = [self.w, self.count, *(each["y"] for each in self.outputs), *self.table.values()]
        return [np.asarray(each).tolist() for each in held]


@pytest.mark.parametrize("kind", [np.asarray, topi.asarray])
@pytest.mark.parametrize(
    "name", ["counts", "rebinds", "updates", "decays", "appends", "files", "draws", "iterates"]
)
def test_side_effects_happen_once_in_every_call(name, kind):
    ours, pythons = Model(kind), Model(kind)
    jitted = topi.jit(getattr(ours, name))
    for n in range(4):
        assert np.array_equal(jitted(X + n), getattr(pythons, name)(X + n))
        assert ours.state() == pythons.state()


def test_a_container_among_the_arguments_is_changed():
    @topi.jit
    def step(weights, log):
        weights["w"] = weights["w"] * 2
        log.append(weights["w"])
        return weights["w"]

    weights, log = {"w": X}, []
    step(weights, log), step(weights, log)
    assert np.array_equal(weights["w"], X * 4) and len(log) == 2


def test_results_reach_a_deque_that_is_full():
    latest = collections.deque([None, None], maxlen=2)
    function = topi.jit(lambda x: latest.append(x + 1) or x * 1)
    function(X), function(X + 1)
    assert np.array_equal(list(latest), [X + 1, X + 2])


def test_items_that_are_removed_go_once_in_every_call():
    items, members = [1, 2, 3, 4, 5], {1, 2, 3}

    @topi.jit
    def function(x):
        members.discard(first := items.pop(0))
        return x * (first + items.pop() + len(members))

    assert [function(X)[0] for _ in range(2)] == [8, 7]
    assert (items, members) == ([3], {3})


def test_an_iterator_is_left_in_place_when_a_definition_turns_out_to_start_threads():
    @topi.operator
    def same(x):
        threading.Thread(target=int).run()
        return te.compute(x.shape, lambda i: x[i])

    serials = itertools.count()
    function = topi.jit(lambda x: same(x) + next(serials))
    assert [function(X)[0] for _ in range(3)] == [1, 2, 3] and type(serials) is itertools.count


def test_results_reach_a_queue_and_an_object_as_arrays():
    class Result:
        def __init__(self, y):
            self.y = y

    sent = queue.Queue()
    sends, wraps = topi.jit(lambda x: sent.put(x + 1) or x * 1), topi.jit(lambda x: (x, Result(x + 1)))
    for n in range(2):
        sends(X + n)
        assert np.array_equal([sent.get_nowait(), wraps(X + n)[1].y], [X + n + 1] * 2)
    with pytest.raises(TypeError, match="not in objects"):
        topi.capture(wraps, X)


def test_a_function_is_fused_once_it_has_made_its_lazy_weights():
    class Lazy:
        @functools.cached_property
        def w(self):
            return X * 2

        @topi.jit
        def forward(self, x):
            return x * self.w

    lazy = Lazy()
    assert [lazy.forward(X)[0] for _ in range(2)] == [2, 2] and Lazy.forward.reports()


def test_the_global_random_generators_are_drawn_from_in_every_call():
    for function in (topi.jit(lambda x: x + random.random()), topi.jit(lambda x: x + np.random.rand())):
        assert len({float(function(X)[0]) for _ in range(3)}) == 3


@pytest.mark.parametrize("kind", [np.asarray, topi.asarray])
@pytest.mark.parametrize("is_outside", [False, True])
def test_a_gradient_is_of_what_was_computed_when_a_buffer_is_refilled(kind, is_outside):
    outside = kind(np.zeros(4, "float32"))

    def loss(p):
        batch, total = outside if is_outside else kind(np.zeros(4, "float32")), 0
        for value in (1, 2, 3):
            batch[:] = value
            total += topi.sum(p * batch[::-1]) + topi.sum(p * topi.broadcast_to(batch, (2, 4)))
        batch[:] = 0
        return total

    for gradient in (topi.grad(loss), topi.jit(topi.grad(loss))) * 2:
        assert np.array_equal(gradient(X), [18] * 4)


def test_a_gradient_keeps_its_argument_and_its_indices():
    w = X.copy()

    def loss(p, at):
        at = at + 0
        total = topi.sum(topi.take(p * p, at, axis=0))
        at += 1
        w[:] = 0
        return total

    for gradient in (topi.grad(loss), topi.jit(topi.grad(loss))):
        w[:] = X
        assert np.array_equal(gradient(w, np.array([0, 2])), [2, 0, 6, 0])


def test_gradients_that_are_equal_can_be_scaled_apart():
    def scaled(x):
        a, b = topi.grad(lambda a, b: topi.sum((a + b) * x), (0, 1))(x, x)
        a *= 2
        return a + b

    assert np.array_equal(topi.jit(scaled)(X), X * 3)


def test_an_array_accumulates_a_gradients_tracers_but_not_under_two_names():
    def loss(p, has_alias):
        total = alias = topi.asarray(np.zeros(4, "float32"))
        total += p * p
        return topi.sum([total, total + alias if has_alias == 1 else alias][bool(has_alias)])

    for gradient in (topi.grad(loss), topi.jit(topi.grad(loss))):
        assert np.array_equal(gradient(X, False), 2 * X)
        for has_alias in (1, 2):
            with pytest.raises(topi.CaptureError, match="another name"):
                gradient(X, has_alias)
