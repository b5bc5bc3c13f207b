import logging

import numpy as np
import pytest

import targets
import topi
from schedules import te
from tests.conftest import require_torch


@pytest.fixture(autouse=True)
def symbolic_failures():
    """A failure with symbols costs a user only compiles, so nothing else would show it. Clear those that are meant."""
    logger, handler = logging.getLogger("topi.dispatch.variants"), logging.Handler()
    failures, level = [], logger.level
    handler.emit = lambda record: failures.append(record.exc_info[1])
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield failures
    logger.removeHandler(handler)
    logger.setLevel(level)
    if failures:
        raise AssertionError("Compiling with symbols failed, and numbers hid it.") from failures[0]


@pytest.fixture
def double():
    """A fresh operator, with no history and no overrides."""

    @topi.operator
    def double(x, *, by=2):
        return te.compute(x.shape, lambda *at: x[at] * by)

    return double


@pytest.fixture
def add():
    @topi.operator(shapes="*s, *s")
    def add(a, b):
        return te.compute(a.shape, lambda *at: a[at] + b[at])

    return add


@pytest.fixture
def torch():
    return require_torch()


@pytest.fixture
def x():
    return np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def builds():
    """Gives how many programs have been compiled, or fetched from the kernel cache, since the test began."""

    def total():
        return targets.stats().compiles + targets.stats().cache_hits

    start = total()
    return lambda: total() - start
