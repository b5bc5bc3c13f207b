"""Compiled modules on CUDA, which replay graphs in an arena of their own, among a user's streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import topi
from schedules import BoundsError, te
from tests.targets.cuda.test_graphs import MODES, captured

pytestmark = pytest.mark.cuda
X = np.arange(24, dtype="float32").reshape(6, 4)


def layers(x):
    return topi.cumulative_sum(topi.cumulative_sum(x, axis=0) * 2, axis=1)


def expected(x):
    return (x.cumsum(0) * 2).cumsum(1)


@pytest.fixture
def module():
    return topi.compile(topi.capture(layers, te.placeholder((te.var("n"), 4))), "cuda")


def test_calls_on_different_streams_do_not_overwrite_each_others_work(cupy, module):
    streams, results = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)], []
    inputs = [cupy.asarray(X + step) for step in range(9)]
    cupy.cuda.runtime.deviceSynchronize()
    for stream, x in zip(3 * streams, inputs, strict=True):
        with stream:
            results.append(module(x))
    for stream in reversed(streams):
        stream.synchronize()
    for step, result in enumerate(results):
        np.testing.assert_array_equal(result.get(), expected(X + step))


def test_threads_with_streams_of_their_own_share_a_module(cupy, module):
    def work(step):
        with cupy.cuda.Stream(non_blocking=True) if step % 2 else cupy.cuda.Stream.ptds:
            x = X[: 2 + step % 3] + step
            return np.array_equal(module(cupy.asarray(x)).get(), expected(x))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(40)))


@pytest.mark.parametrize("warm_calls", [0, 3])
@pytest.mark.parametrize("mode", MODES)
def test_a_module_can_be_captured_into_a_users_graph(cupy, module, mode, warm_calls):
    x = cupy.asarray(X)
    for _ in range(warm_calls):
        module(x)
    cupy.cuda.runtime.deviceSynchronize()
    with captured(cupy, mode):
        result = module(x)
    np.testing.assert_array_equal(result.get(), expected(X))


def test_a_bad_index_is_reported_from_a_replay_too_and_the_next_call_works():
    good, bad = np.array([5, 0]), np.array([5, 6])
    module = topi.compile(topi.capture(lambda x, at: layers(topi.take(x, at, axis=0)), X, good), "cuda")
    for _ in range(3):
        np.testing.assert_array_equal(module(X, good), expected(X[good]))
        with pytest.raises(BoundsError):
            module(X, bad)
