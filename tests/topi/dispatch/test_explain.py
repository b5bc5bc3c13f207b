import numpy as np
import pytest

import genericfunc
import topi
from genericfunc import Target
from schedules import te


def test_explain_names_the_winner_and_why_each_other_lost(double, x):
    @double.register("cpu", dtype="float32")
    def single(x, by):
        return te.compute(x.shape, lambda *at: x[at] * by)

    double.register("cpu", single, name="wide", dtype="float64", priority=2)
    double.register("cpu", single, name="tall", when=lambda x: x.shape[0] > 9, priority=1)
    double.register("cuda", single, name="far")
    double.register_schedule("cpu", te.create_schedule, layout="strided")
    told = double.explain(x)
    assert (told.chosen.function, told.chosen.location.file) == (single, __file__)
    assert {each.name: each.reason for each in told.rejected} == {
        "wide": "it takes float64, and 'x' is float32",
        "tall": "its condition (when) is false",
        "double": "an override applies",
        "far": "the target has no key 'cuda'",
    }
    assert str(told.dispatch_key) == f"{double.name} on cpu, float32, contiguous"
    assert "schedule_injective_from_existing" in [each.name for each in told.schedule]
    assert "create_schedule (it takes the layout strided, not contiguous)" in str(told)


def test_explain_compiles_nothing_and_says_whether_a_call_would(x, builds, tmp_path, monkeypatch):
    monkeypatch.setenv("GENERICFUNC_CACHE_DIR", str(tmp_path))
    halve = topi.operator(lambda a: te.compute(a.shape, lambda i, j: a[i, j] / 2))
    told = halve.explain(x, out=(out := np.zeros_like(x)))
    assert not told.cached and "kernel_lambda" in told.source and builds() == 0 and not out.any()
    with genericfunc.trace() as calls:
        halve(x), halve(x)
    first, second = (each for each in calls if each.name == halve.name)
    assert (first.cached, second.cached, halve.explain(x).cached) == (False, True, True)
    assert first.source == second.source == halve.explain(x).source


def test_a_trace_sees_warm_calls_and_only_its_own(double, x):
    double(x), double(x)
    with genericfunc.trace() as calls:
        double(x)
    double(x)
    (call,) = calls
    assert (call.name, call.target, call.key, call.implementation) == (
        double.name,
        Target("cpu"),
        None,
        double.fdefault,
    )
    assert (call.copies, call.fallback, call.dispatch_key.dtypes) == ((), None, ("float32",))


def test_the_key_tells_the_four_layouts_apart(target, double):
    images = np.zeros((2, 3, 4, 5), "f")
    arrays = {
        "contiguous": images,
        "channels_last": images.transpose(0, 3, 1, 2),
        "strided": images[..., ::2],
        "broadcast": np.broadcast_to(images[0], images.shape),
    }
    for layout in arrays:
        double.register(target.kind.name, double.fdefault, layout=layout, name=layout)
    for layout, array in arrays.items():
        told = double.explain(array)
        assert told.dispatch_key.layout == told.chosen.name == layout


@pytest.mark.nvrtc
def test_explain_needs_no_device(double, x):
    with Target("cuda -arch=sm_90 -index=99"):
        told = double.explain(x)
    assert "__global__" in told.source and "cannot run here" in told.warnings[0] and len(told.copies) == 2


def test_explain_shows_the_choices_of_the_operators_inside(double, x):
    double.register_kernel("cpu", lambda x: x + x, name="by_numpy")
    outer = topi.operator(lambda a: double(a))
    for _ in range(2):
        told = outer.explain(x.T)
        assert told.externs == ("by_numpy",) and (double.name, "cpu") in [
            (c.name, c.key) for c in told.schedule
        ]


def test_explain_and_a_report_tell_what_a_hook_refused(double, x):
    @genericfunc.register("schedule_injective_from_existing", "choosy")
    def choosy(s, out):
        s[out].refuse("vectors", "it is Friday", "Wait.")
        return s

    with Target("cpu -device=choosy") as target:
        told = double.explain(x)
    (refusal,) = told.refused_schedules
    assert f"no vectors for {refusal.stage!r}, because it is Friday. Wait." in str(told)
    for _ in range(2):  # The second finds the lowered kernel on disk.
        report = topi.compile(topi.capture(double, x), target).report()
        assert list(report.refused_schedules.values()) == [(refusal,)] and str(refusal) in str(report)
    assert not double.explain(x).refused_schedules
