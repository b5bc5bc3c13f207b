"""Other threads never meet a trace's stand-ins, and lose no write to it."""

import contextlib
import json
import logging
import pickle
import random
import threading
import types

import numpy as np
import pytest

import topi
from genericfunc import Target
from schedules import te
from topi.state import sources

X = np.arange(1, 5, dtype="float32")
SHARED = X.copy()
calls = 0


@pytest.fixture(autouse=True)
def threads():
    """Real ones, in place of the folder's pretence."""
    with Target("reference"):
        yield


@contextlib.contextmanager
def meanwhile(action):
    """Gives a function that has another thread do `action`, by a way that no trace looks into."""
    asked, done, results = threading.Semaphore(0), threading.Semaphore(0), []

    def serve():
        while asked.acquire() and is_open:
            try:
                results.append(action())
            finally:
                done.release()

    logger, is_open, thread = logging.Logger("meanwhile"), True, threading.Thread(target=serve)
    logger.addFilter(lambda record: asked.release() or not done.acquire())
    thread.start()
    try:
        yield (lambda: logger.error("")), results
    finally:
        is_open = False
        asked.release()
        thread.join()


class Model:
    def __init__(self):
        self.w, self.config, self.step, self.items = X.copy(), {"rate": 1.0}, 0, [1]

    def __call__(self, x):
        return x * self.w * self.config["rate"] + SHARED


def test_another_thread_reads_the_real_things():
    model = Model()

    def read():
        return type(model.w), memoryview(model.w)[0], json.dumps(model.config), pickle.dumps(model)

    with meanwhile(read) as (pause, seen):
        function = topi.jit(lambda x: pause() or model(x))
        scaled = topi.operator(
            lambda x: pause() or te.compute(x.shape, lambda i: x[i] * model.config["rate"])
        )
        for model.config["rate"] in (1.0, 2.0, 3.0, 4.0):
            assert np.array_equal([function(X), scaled(X)], [model(X), X * model.config["rate"]])
            assert all(each == read() for each in seen)
            seen.clear()
            model.w += 1
    assert len(function.reports()) == 2


@pytest.mark.parametrize("is_writer", [False, True])
def test_no_write_of_another_thread_is_lost(is_writer):
    model, box = Model(), types.SimpleNamespace(count=0)

    def write():
        model.w[:] += 1
        model.step += 1
        model.items.append(1)

    with meanwhile(write) as (pause, writes):

        @topi.jit
        def function(x):
            pause()
            if is_writer:
                box.count += 1
            return x * float(model.w[0]) + model.step + len(model.items) + range(x.shape[0])[-1]

        for size in (2, 3, 4):
            function(X[:size])
    assert model.step == len(model.items) - 1 == model.w[0] - 1 == len(writes)
    assert box.count == 3 * is_writer


def test_a_number_that_changes_during_a_trace_is_not_kept_under_its_old_value():
    box = types.SimpleNamespace(gain=1.0, is_armed=True)

    def write():
        if box.is_armed:
            box.gain, box.is_armed = 2.0, False

    with meanwhile(write) as (pause, _):
        function = topi.operator(lambda x: pause() or te.compute(x.shape, lambda i: x[i] * box.gain))
        function(X)
        box.gain = 1.0
        assert np.array_equal(function(X), X)


def test_writes_to_globals_and_seeded_draws_happen_once():
    class Counter:
        def __call__(self, x):
            global calls
            calls += 1
            return x + random.random()

    def counts(x):
        global calls
        calls += 1
        return x * 1

    with meanwhile(int):
        before, functions = calls, (topi.jit(Counter()), topi.jit(counts))
        random.seed(0)
        assert functions[0](X)[0] == X[0] + random.Random(0).random()
        functions[0](X), functions[1](X), functions[1](X)
    assert calls == before + 4


def test_a_shared_array_that_keeps_changing_is_not_compiled_for_each_value(monkeypatch):
    monkeypatch.setitem(globals(), "SHARED", X.copy())
    function = topi.jit(model := Model())
    with meanwhile(int):
        for SHARED[0] in range(8):
            assert np.array_equal(function(X), model(X))
    assert len(function.reports()) <= 2


@pytest.mark.parametrize("at", range(4))
def test_an_interrupt_leaves_no_stand_in(at, monkeypatch):
    box, write, count = types.SimpleNamespace(a=X.copy(), b=X.copy()), sources.write, iter(range(100))

    def interrupted(*place):
        if next(count) == at:
            raise KeyboardInterrupt
        write(*place)

    monkeypatch.setattr("sys._current_frames", lambda: {0: None})
    monkeypatch.setattr(sources, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        topi.jit(lambda x: x * box.a * box.b)(X)
    assert type(box.a) is type(box.b) is np.ndarray
