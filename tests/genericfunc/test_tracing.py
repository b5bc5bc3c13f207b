import threading

import pytest

from genericfunc import Target, generic_func, trace


def test_a_trace_records_warm_calls_in_the_order_that_they_begin(f):
    override = f.register("gpu", lambda n: n, when=lambda n: n > 0)
    outer = generic_func(lambda: (f(1), f(0)))
    with Target("cuda") as cuda:
        outer()
        with trace() as calls:
            outer(), outer()
        outer()
    assert [(call.name, call.target, call.key, call.implementation) for call in calls] == 2 * [
        (outer.name, cuda, None, outer.fdefault),
        (f.name, cuda, "gpu", override),
        (f.name, cuda, None, f.fdefault),
    ]


def test_nested_traces_both_record(f):
    with trace() as outer:
        with trace() as inner:
            f()
        f()
    assert (len(outer), len(inner)) == (2, 1)
    assert inner[0].target is None


def test_a_trace_ignores_other_threads(f):
    with trace() as calls:
        thread = threading.Thread(target=f)
        thread.start()
        thread.join()
    assert calls == []


def test_a_call_that_raises_is_recorded_and_ends_the_trace():
    f = generic_func(lambda n: 1 / n)
    with pytest.raises(ZeroDivisionError), trace() as calls:
        f(0)
    f(1)
    assert len(calls) == 1
