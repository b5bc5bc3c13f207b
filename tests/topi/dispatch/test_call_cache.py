"""Warm calls: in C and in Python, from many threads, and for ever new shapes."""

import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import topi
from genericfunc import hitpath
from schedules import te

EVERY_WAY = """
    import hashlib, numpy as np, topi
    from genericfunc import hitpath
    from schedules import te

    @topi.operator
    def centred(parts, at, *, by=0.5):
        a, b = parts
        k = te.reduce_axis((0, a.shape[1]))
        total = te.compute(a.shape[:1], lambda i: te.sum(a[i, k], axis=k))
        return te.compute(a.shape, lambda i, j: a[i, j] * by - total[i]), te.compute(at.shape, lambda i: b[at[i], 0])

    for n in (3, 400, 400):
        a, at = np.random.default_rng(n).random((n, 300), "f"), np.array([2, 0])
        outs = np.empty_like(a), np.empty(2, "f")
        results = [*centred([a, a], at, by=n / 7), *centred([a, a], at, by=n / 9, out=outs)]
        results += centred([a, a], at, by=n / 9, out=(a, outs[1]))
        print([(each.strides, hashlib.sha1(each.tobytes()).hexdigest()) for each in results])
    print(hitpath.COMPILED)
"""


def python_frames(call):
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return frames[1:]


@pytest.mark.skipif(not hitpath.COMPILED, reason="the C extensions are not in use")
def test_a_warm_call_on_numpy_arrays_runs_no_python(double, x):
    out = np.empty_like(x)
    calls = lambda: (double(x), double(x.T), double(x, by=np.float32(3)), double(x, by=0.5, out=out))  # noqa: E731
    calls()
    assert python_frames(calls) == []


def test_c_and_python_give_the_same_bits(python):
    *in_python, is_compiled = python(EVERY_WAY, GENERICFUNC_PURE_PYTHON="1")
    assert is_compiled == "False" and python(EVERY_WAY)[:-1] == in_python


def test_calls_leave_reference_counts_as_they_were():
    @topi.operator
    def picked(parts, at, label):
        doubled = te.compute(parts[0].shape, lambda i: te.sum(parts[0][k] * i, axis=k))
        return te.compute(at.shape, lambda i: doubled[at[i]]), parts[0]

    k, x, label = te.reduce_axis((0, 2)), np.ones(4, "f"), f"{id(picked)}"
    good, bad, outs = np.array([1]), np.array([9]), (np.empty(1, "f"), np.empty(4, "f"))

    def counts():
        for _ in range(100):
            (
                picked([x], good, label),
                picked([x], good, label=label, out=outs),
                picked([x], good, label, out=(outs[0], x)),
            )
            for error, at, out in (
                (IndexError, bad, None),
                (IndexError, bad, outs),
                (ValueError, good, outs[::-1]),
            ):
                with pytest.raises(error):
                    picked([x], at, label, out=out)
        gc.collect()
        return [sys.getrefcount(each) for each in (x, good, bad, label, outs, *outs, x.dtype)]

    assert counts() == counts()
    assert sys.getrefcount(picked([x], good, label)[0]) <= sys.getrefcount((np.empty(1),)[0])


def test_a_call_too_large_for_c_still_runs():
    total = topi.operator(lambda parts: te.compute((2,), lambda i: sum(each[i] for each in parts)))
    assert total([np.ones(2)] * 70).tolist() == [70, 70]


@pytest.mark.parametrize("size", [16, 1 << 17])
def test_no_later_call_changes_a_result(target, double, size):
    kept = [double(np.full(size, value, "f"))[1:] for value in range(3)]
    for _ in range(3):
        double(np.full(size, 9, "f"))
    assert [set(np.unique(each)) for each in kept] == [{0}, {2}, {4}]


def test_memory_stays_flat_over_ever_new_shapes(double):
    whole = np.ones(4000, "f")

    def held_after(sizes):
        for size in sizes:
            double(whole[:size], by=size + 0.5), double(topi.asarray(whole[:size]), by=size + 0.5)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(range(3))
    tracemalloc.start()
    try:
        full, later = held_after(range(2000)), held_after(range(2000, 4000))
    finally:
        tracemalloc.stop()
    assert later - full < 400_000


def test_many_threads_may_meet_new_shapes_at_once(target, double):
    def work(seed):
        for n in range(1, 12):
            x = np.arange(n + seed, dtype="f")
            with target:
                assert np.array_equal(double(x, by=seed + 0.5), x * (seed + 0.5))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_forked_child_runs_warm_and_new_calls(python):
    script = """
        import multiprocessing, numpy as np, topi
        from schedules import te
        double = topi.operator(lambda x: te.compute(x.shape, lambda i: 2 * x[i]))
        def total(size):
            return int(double(np.ones(size, "f")).sum())
        kept = double(np.full(1 << 20, 4, "f"))
        total(1 << 20)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(*pool.map(total, [1 << 20, 1 << 20, 5]), kept.min(), kept.max())
    """
    assert python(script, GENERICFUNC_NUM_THREADS="2") == ["2097152 2097152 10 8.0 8.0"]
