import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import genericfunc
import schedules
import topi
from schedules import BoundsError, te
from schedules.schedule.fingerprint import fingerprint
from topi.graph.compiler import lowering_cache


def digest(scale=2.0, factor=4, dtype="float32"):
    x = te.placeholder((te.var("n"),), dtype)
    y = te.compute(x.shape, lambda i: x[i] * scale)
    s = te.create_schedule(y)
    s[y].split(y.op.axis[0], factor)
    return fingerprint(s, [x, y])[0]


def test_a_fingerprint_changes_with_all_that_the_code_depends_on():
    assert digest() == digest()
    assert len({digest(), digest(scale=0.0), digest(scale=-0.0), digest(factor=8), digest(dtype="int8")}) == 5


def test_a_second_compile_schedules_nothing_and_keeps_its_checks(monkeypatch):
    def module():
        table, rows = te.placeholder((te.var("n"), te.var("d"))), te.placeholder((te.var("k"),), "int64")
        return topi.compile(topi.capture(lambda a, b: topi.take(a, b, axis=0) * 3, table, rows), "cpu")

    first, table = module(), np.arange(12, dtype="float32").reshape(4, 3)
    monkeypatch.setattr(lowering_cache, "scheduled", None)
    second = module()
    assert second.report().kernels == first.report().kernels
    assert np.array_equal(second(table, np.array([3, 0])), table[[3, 0]] * 3)
    with pytest.raises(BoundsError):
        second(table, np.array([4]))


def test_a_child_of_reference_runs_a_graph_itself():
    genericfunc.register_kind("slate", parent="reference")
    x, w = np.ones((2, 3), "float32"), np.ones((3, 4), "float32")
    with topi.fallback("raise"):
        module = topi.compile(topi.capture(lambda x: topi.sort(x @ w), x), "slate")
    assert {each.target for each in module.report().kernels} == {"slate"}
    assert np.array_equal(module(x), x @ w)


def test_a_second_compile_packs_its_own_weights(monkeypatch):
    x, first, second = np.random.default_rng(0).integers(-3, 4, (3, 40, 40)).astype("float32")
    topi.compile(topi.capture(lambda x: topi.linear(x, first), x), "cpu")
    monkeypatch.setattr(lowering_cache, "scheduled", None)
    module = topi.compile(topi.capture(lambda x: topi.linear(x, second), x), "cpu")
    assert np.array_equal(module(x), x @ second.T)


def test_a_hook_that_is_overridden_after_a_compile_is_still_asked():
    graph, asked = topi.capture(lambda x: topi.exp(x) + 3, np.ones(77, "float32")), []
    first = topi.compile(graph, "cpu")
    with schedules.schedule_injective_from_existing.scoped("cpu", lambda s, out: asked.append(out) or s):
        second = topi.compile(graph, "cpu")
    assert "an override of schedule_injective_from_existing" in str(
        pickle.loads(pickle.dumps(second)).report()
    )
    assert not any(choice.is_overridden for choice in first.report().choices)
    assert asked and second.report().kernels[0].source != first.report().kernels[0].source


def test_a_default_that_a_thread_sets_after_a_compile_is_still_asked(monkeypatch):
    graph, asked = topi.capture(lambda x: topi.exp(x) + 4, np.ones(77, "float32")), []
    hook, usual = schedules.schedule_auto, schedules.schedule_auto.fdefault
    topi.compile(graph, "cpu")
    monkeypatch.setattr(hook, "_own_default", hook._own_default)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(hook.set_default, lambda outputs: asked.append(outputs) or usual(outputs)).result()
    topi.compile(graph, "cpu")
    monkeypatch.undo()
    genericfunc.scope.invalidate()
    assert asked


def test_sizes_that_differ_only_in_a_serial_number_share_their_code_and_keep_their_values(monkeypatch):
    def module(*names):
        specs = [te.placeholder((te.var(name),)) for name in names]
        return topi.compile(topi.capture(lambda a, b: topi.exp(a[:, None] - b * 7), *specs), "cpu")

    module("size", "size_1")
    monkeypatch.setattr(lowering_cache, "scheduled", None)
    a, b = np.float32([1, 2, 3]), np.float32([0, 0.5])
    np.testing.assert_allclose(module("size_3", "size_4")(a, b), np.exp(a[:, None] - b * 7), rtol=1e-6)
