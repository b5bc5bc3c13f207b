"""Warm calls: in C and in Python, from many threads, and for ever new shapes."""

import gc
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import targets
import topi
from genericfunc import hitpath
from schedules import te
from targets.runtime.host import HOST
from tests.topi.externs import numpy_sort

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


@pytest.mark.long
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


@pytest.fixture(params=["topi", "torch"])
def adopt(request):
    return topi.asarray if request.param == "topi" else request.getfixturevalue("torch").from_numpy


@pytest.mark.skipif(not hitpath.COMPILED, reason="the C extensions are not in use")
def test_other_libraries_arrays_skip_the_general_path_by_every_route(adopt, double, x, monkeypatch):
    array, jitted = adopt(x), topi.jit(lambda x: double(x) + 0)
    routes = [double, jitted, topi.compile(topi.capture(double, x)), lambda a: topi.concat([a, a])[:3] * 2]
    for route in routes * 3:
        route(array)
    monkeypatch.setattr("topi.dispatch.call_cache.Arguments", None)
    monkeypatch.setattr("topi.graph.runtime.engine.Engine.run", None)
    results = [route(array) for route in routes]
    assert all(type(result) is type(array) and np.array_equal(result, 2 * x) for result in results)


def test_the_result_is_of_the_first_arrays_library(adopt, add, x):
    for _ in range(3):
        assert type(add(adopt(x), x)) is type(adopt(x)) and type(add(x, adopt(x))) is np.ndarray


def test_a_warm_call_still_refuses_a_tensor_that_it_would_misread(torch, double):
    tensor = torch.ones(8)
    for _ in range(3):
        assert double(tensor.bfloat16()).dtype == torch.bfloat16 and double(tensor).tolist() == [2] * 8
    assert double(torch._neg_view(tensor)).tolist() == [-2] * 8
    with pytest.raises(TypeError, match="requires gradients"):
        double(torch.ones(8, requires_grad=True))
    tensor.untyped_storage().resize_(28)
    with pytest.raises(TypeError, match="outside its storage"):
        double(tensor)


def test_a_warm_view_shares_memory_and_keeps_it_read_only(x):
    frozen = x.copy()
    frozen.flags.writeable = False
    for _ in range(3):
        view = topi.asarray(x)[1:, ::-2]
        assert np.array_equal(view, x[1:, ::-2]) and np.shares_memory(view.numpy(), x)
        assert view.strides == (4, -2) and view.numpy().flags.writeable
        assert not topi.flip(frozen).flags.writeable
        assert not topi.broadcast_to(x, (2, 3, 4)).flags.writeable


def test_reshaping_the_numpy_array_of_a_result_leaves_the_result_as_it_is(double, x):
    for _ in range(3):
        result = double(topi.asarray(x))
        result.numpy().resize((4, 3))
        assert result.shape == double(result).shape == (3, 4)


def test_threads_that_need_one_kernel_compile_it_once(double):
    start, before = threading.Barrier(16), targets.stats().compiles

    def work(size):
        start.wait()
        return double(np.ones(size, "f"), by=4099).sum()

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(work, range(20, 36))) == [4099 * size for size in range(20, 36)]
    assert targets.stats().compiles - before == 2  # For the first size, and for all sizes.


@pytest.mark.parametrize("in_python", [False, True])
def test_variants_share_scratch_memory_and_a_large_one_is_given_back(in_python, monkeypatch):
    allocated, allocate = [], HOST.allocate

    def watched(nbytes):
        allocated.append(weakref.ref(buffer := allocate(nbytes)))
        return buffer

    monkeypatch.setattr(HOST, "allocate", watched, raising=False)
    monkeypatch.setattr(HOST, "pool_bytes", 3 << 20, raising=False)
    last = numpy_sort if in_python else topi.negative

    @topi.jit
    def spread(x, label):
        square = topi.cumulative_prod(topi.exp(x[:, None] * x), axis=0)  # Its readers cannot recompute it.
        return last(topi.sum(square, axis=0) + topi.sum(square, axis=1))

    def held():
        return sum(buffer().nbytes for buffer in allocated if buffer() is not None)

    for label in "abcde":
        spread(np.zeros(512, "f"), label)
    assert held() < 2 << 20
    assert abs(spread(np.zeros(4096, "f"), "a")[0]) == 8192 and allocated and held() <= 3 << 20
