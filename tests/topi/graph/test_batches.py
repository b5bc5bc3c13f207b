"""`Module.map`, on every target and with a delegate."""

import functools
import gc
import itertools
import weakref

import numpy as np
import pytest

import targets
import topi
from genericfunc import ArgumentError
from schedules import BoundsError, te

TABLE = np.arange(24, dtype="float32").reshape(6, 4)
DEVICES = [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("opencl", "cuda")]
DELEGATES = [pytest.param(f"cpu, {kind}", marks=getattr(pytest.mark, kind)) for kind in ("opencl", "cuda")]


def model(ids, x):
    rows = topi.take(TABLE, ids, axis=0)
    return rows, topi.maximum(rows, x) * 2


def batch(step, length=3):
    return (np.arange(length) + step) % 6, np.full((length, 4), 3 * step, "float32")


def check(results, batches):
    for result, (ids, x) in zip(results, batches, strict=True):
        assert type(result) is tuple
        rows, doubled = (topi.asarray(each).numpy() for each in result)
        assert np.array_equal(rows, TABLE[ids]) and np.array_equal(doubled, np.maximum(TABLE[ids], x) * 2)


@functools.cache
def compiled(where):
    """With a delegate, the host reads an input after it has waited for the device, which then runs again."""
    target, *delegates = where.split(", ")
    n = te.var("n")
    graph = topi.capture(model, te.placeholder((n,), "int64"), te.placeholder((n, 4)))
    pin = {topi.take: delegates[0], topi.maximum: target, topi.multiply: delegates[0]} if delegates else {}
    return topi.compile(graph, target, delegates=delegates, pin=pin)


@pytest.fixture(params=["cpu", "reference", *DEVICES, *DELEGATES])
def module(request):
    return compiled(request.param)


def test_results_come_in_order_for_any_sizes_and_belong_to_the_caller(module):
    batches = list(itertools.starmap(batch, enumerate([2, 2, 5, 0, 1, 5, 5, 2, 9, 2])))
    check(list(module.map(batches)), batches)
    check(module.map({"x": x, "ids": ids} for ids, x in batches), batches)
    check(module.map(map(list, batches)), batches)
    assert not list(module.map([]))


def test_the_caller_may_refill_its_arrays(module):
    def refilled():
        ids, x = batch(0)
        for step in range(6):
            ids[...], x[...] = batch(step)
            yield ids, x
        ids[...], x[...] = -99, np.nan

    check(list(module.map(refilled())), map(batch, range(6)))


@pytest.mark.parametrize("kind", DEVICES)
@pytest.mark.parametrize("on_the_host", [(), (topi.maximum,)])
def test_the_caller_may_refill_its_arrays_on_a_device(kind, on_the_host):
    graph = topi.capture(lambda ids, x: (model(ids, x)[1] + x,), *batch(0))
    options = {"pin": dict.fromkeys(on_the_host, "cpu"), "exclude": [topi.take, topi.multiply, topi.add]}
    module = topi.compile(graph, kind, delegates=["cpu"] if on_the_host else [], **options)
    arrays = [topi.asarray(each, kind) for each in batch(0)]

    def refilled():
        for step in range(5):
            for array, new in zip(arrays, batch(step), strict=True):
                topi.positive(topi.asarray(new, kind), out=array)
            yield arrays

    for (result,), (ids, x) in zip(list(module.map(refilled())), map(batch, range(5)), strict=True):
        assert result.device is arrays[0].device
        assert np.array_equal(result.numpy(), np.maximum(TABLE[ids], x) * 2 + x)


def test_an_endless_stream_reads_one_batch_ahead_at_most_and_keeps_no_old_one(module):
    inputs, outputs = [], []

    def endless():
        for step in itertools.count():
            inputs.append(weakref.ref((arrays := batch(step))[1]))
            yield arrays

    gc.disable()
    try:
        results = module.map(endless())
        assert not inputs
        for step, result in enumerate(itertools.islice(results, 20)):
            outputs.append(weakref.ref(result[1]))
            assert len(inputs) == step + 1 + (not module._body.is_on_host)
            assert not any(each() is not None for each in inputs[:-2] + outputs[:-1])
    finally:
        gc.enable()
    assert len(module._body._spares) <= 2


def broken():
    raise OSError("The disk is gone.")


@pytest.mark.parametrize("place", [0, 3])
@pytest.mark.parametrize(
    ("bad", "kind"),
    [
        (lambda: (np.array([0, 6, 1]), batch(0)[1]), BoundsError),
        (lambda: (batch(0)[0], batch(0, 2)[1]), topi.ShapeError),
        (lambda: batch(0)[0], ArgumentError),
        (broken, OSError),
    ],
)
def test_an_error_comes_after_the_results_before_it_and_spoils_nothing(module, place, bad, kind):
    results = module.map(bad() if step == place else batch(step) for step in itertools.count())
    check(itertools.islice(results, place), map(batch, range(place)))
    with pytest.raises(kind):
        next(results)
    assert not list(results)
    check(module.map(map(batch, range(3))), map(batch, range(3)))


def test_a_consumer_that_stops_early_hears_nothing_of_the_next_batch(module):
    results = module.map([batch(0), (np.array([0, 6, 1]), batch(0)[1])])
    check([next(results)], [batch(0)])
    results.close()
    check(module.map(map(batch, range(3))), map(batch, range(3)))


def test_streams_and_calls_of_one_module_may_be_interleaved(module):
    streams = module.map(map(batch, range(5))), module.map(map(batch, range(5, 10)))
    for step, results in enumerate(zip(*streams, strict=True)):
        check([*results, module(*batch(step + 1))], map(batch, [step, step + 5, step + 1]))


@pytest.mark.parametrize("target", ["cpu", *DEVICES])
def test_a_batch_that_breaks_a_guard_gets_its_variant(target):
    graph = topi.capture(lambda x: x * 2 if x.shape[0] > 1 else -x, te.placeholder((te.var("n"), 4)))
    results = topi.compile(graph, target).map([TABLE, TABLE[:1], TABLE[::-2]])
    assert all(map(np.array_equal, results, [TABLE * 2, -TABLE[:1], TABLE[::-2] * 2]))


@pytest.mark.parametrize("batches", [None, 3, "ids", {"ids": TABLE}])
def test_what_is_no_iterable_of_batches_is_refused_at_once(batches):
    with pytest.raises(ArgumentError, match="iterable of batches"):
        compiled("cpu").map(batches)


@pytest.mark.opencl
def test_a_device_with_no_queues_for_copies_serves_a_stream(monkeypatch):
    device = topi.asarray(TABLE, "opencl").device
    for name in ("staging", "overlap_copy_in", "overlap_copy_out"):
        monkeypatch.setattr(device, name, functools.partial(getattr(targets.Device, name), device))
    module = compiled.__wrapped__("opencl")
    check(module.map(map(batch, range(5))), map(batch, range(5)))
