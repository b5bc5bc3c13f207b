"""Candidates really run, but the times that they are said to take are made up."""

import json
import os
import signal
import time

import numpy as np
import pytest

import genericfunc
import topi
from genericfunc import Target
from schedules import knob, schedule_auto, te
from targets.tuning import records, trials
from topi.cli import main
from topi.tuning import scratch


@pytest.fixture(autouse=True)
def file(monkeypatch, tmp_path):
    monkeypatch.setenv("GENERICFUNC_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(records, "_shipped", {})
    monkeypatch.setattr(trials, "_TIMING_SECONDS", 0)
    return tmp_path / "records.jsonl"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Wider is faster, and so is a library."""
    real = scratch.Scratch.time

    def made_up(self, work, patience):
        real(self, work, patience)
        return 1e-3 / work.compiled.knobs.chosen.get("width", 4 if work.compiled.has_externs else 1)

    monkeypatch.setattr(scratch.Scratch, "time", made_up)


@pytest.fixture
def tunable(double):
    @double.register_schedule("cpu")
    def schedule(outs):
        s = te.create_schedule(outs)
        if knob("split", [False, True]):
            s[outs[0]].split(outs[0].op.axis[-1], knob("width", [2, 3]))
        return s

    return double


def ones(n):
    return np.ones(n, "float32")


def knobs_of(op, *args):
    record = op.explain(*args).record
    return record and record.knobs


def test_knobs_that_other_knobs_reveal_are_searched_and_reach_warm_calls(tunable, builds):
    x = ones(30)
    tunable(x)
    report = topi.tune(tunable, x, seconds=60)
    assert [each.knobs.get("width") for each in report.trials] == [None, 2, 3]
    assert report.best is report.trials[-1]
    with genericfunc.trace() as calls:
        assert (tunable(x) == 2).all()
    assert calls[-1].record.knobs == {"split": True, "width": 3} and "* 3" in str(calls[-1].loops)
    assert "a tuning record chose it" in str(tunable.explain(x))
    before = builds()
    for n in range(31, 60):
        assert (tunable(ones(n)) == 2).all()
    assert builds() - before == 1 and "* 3" in str(tunable.explain(ones(47)).loops)


def test_a_record_serves_no_far_shape_other_dtype_other_hardware_or_other_definition(tunable):
    topi.tune(tunable, ones(30), seconds=0)
    assert knobs_of(tunable, ones(40))
    assert not knobs_of(tunable, ones(61)) and not knobs_of(tunable, np.ones(30))
    with Target("cpu -model=other"):
        assert not knobs_of(tunable, ones(30))
    tunable.set_default(lambda x: te.compute(x.shape, lambda i: x[i] + 2))
    assert not knobs_of(tunable, ones(30))


def test_bad_candidates_are_dropped_and_the_callers_arrays_are_untouched(double, x):
    def scribbles(x, out):
        x.flags.writeable = True
        x[...] = out[...] = 7

    kernels = {
        "wrong": lambda x: x * 3,
        "unwritten": lambda x, out: None,
        "scribbles": scribbles,
        "raises": lambda x: 1 / 0,
        "crashes": lambda x: os.kill(os.getpid(), signal.SIGKILL),
        "hangs": lambda x: time.sleep(600),
    }
    for name, kernel in kernels.items():
        double.register_kernel("cpu", kernel, name=name, cost=2)
    double.register("cpu", lambda x: x.nothing, name="unbuilt", cost=2)
    before, report = x.copy(), topi.tune(double, x, seconds=0)
    problems = {each.implementation[4:]: each.problem for each in report.dropped}
    assert len(problems) == 7 and report.best.implementation == "definition" and np.array_equal(x, before)
    words = {
        "wrong": "wrong",
        "unwritten": "wrong",
        "raises": "ZeroDiv",
        "crashes": "crashed",
        "hangs": "hung",
    }
    assert all(word in problems[name] for name, word in words.items())
    assert "failed to build" in problems["unbuilt"] and "dropped" in str(report)


def test_a_record_outranks_costs_also_inside_another_operator(double, x):
    outer = topi.operator(lambda x: topi.add(double(x), 1))
    double.register_kernel("cpu", lambda x: x * 2, name="library", cost=9)
    assert not outer.explain(x).externs
    topi.tune(double, x, seconds=0)
    assert double.explain(x).externs == outer.explain(x).externs == ("library",)


def test_a_record_beats_a_built_in_library_only_once_it_was_measured(double, x):
    topi.tune(double, x, seconds=0)
    double.register("cpu", lambda x: topi.add(x, x), name="library", priority=-100)
    assert double.explain(x).chosen.name == "library" and double.explain(x).record is None
    double.register_kernel("cpu", lambda x: x * 2, name="mine", cost=9)
    assert len(topi.tune(double, x, seconds=0).trials) == 3
    assert double.explain(x).chosen.name == "mine"


def test_a_users_override_with_no_cost_is_measured_and_still_wins(double, x):
    double.register_kernel("cpu", lambda x: x * 2, name="faster", cost=9, priority=-1)
    double.register("cpu", lambda x: topi.add(x, x), name="mine")
    report = topi.tune(double, x, seconds=0)
    assert [each.implementation for each in report.trials] == ["cpu:mine", "definition"]
    assert double.explain(x).chosen.name == "mine"


def test_an_interruption_keeps_the_best_so_far(tunable, file):
    def interrupt(trial):
        if trial.knobs.get("width") == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        topi.tune(tunable, ones(30), seconds=60, progress=interrupt)
    assert json.loads(file.read_text().splitlines()[-1])["knobs"]["width"] == 2


def test_tuning_again_with_no_time_measures_the_recorded_knobs(double):
    @double.register_schedule("cpu")
    def schedule(outs):
        s = te.create_schedule(outs)
        s[outs[0]].split(outs[0].op.axis[-1], knob("tile", [(2, 1)])[0] * knob("width", [2, 3]))
        return s

    topi.tune(double, ones(30), seconds=60)
    report = topi.tune(double, ones(30), seconds=0)
    assert len(report.trials) == 2 and report.best.knobs == {"tile": (2, 1), "width": 3}


def test_records_can_be_shipped(tunable, file, monkeypatch):
    topi.tune(tunable, ones(30), seconds=0)
    monkeypatch.setenv("GENERICFUNC_TUNING_DIR", str(file.parent / "empty"))
    assert not knobs_of(tunable, ones(30))
    topi.tuning.add_records(file)
    assert knobs_of(tunable, ones(30))


def test_first_dispatch_tunes_once_and_only_when_asked(tunable, add, file):
    tunable(ones(30))
    with topi.tuning.autotune(60):
        tunable.explain(ones(30))
        add(ones(30), ones(30))
        assert not file.exists()
        assert (tunable(ones(30)) == 2).all()
        kept = file.read_text()
        tunable(ones(30)), tunable(ones(40))
    tunable(ones(300))
    assert file.read_text() == kept and knobs_of(tunable, ones(30))["width"] == 3


def test_the_variable_tunes_at_first_dispatch_and_warns_of_what_is_dropped(double, x, monkeypatch):
    monkeypatch.setenv("GENERICFUNC_AUTOTUNE", "1")
    double.register_kernel("cpu", lambda x: x * 3, cost=0.1)
    with pytest.warns(topi.tuning.TuningWarning, match="it is wrong"):
        assert np.array_equal(double(x), 2 * x)


def test_strided_inputs_and_indices_get_scratch_arrays_that_fit(target, x):
    if target.kind.name == "reference":
        with pytest.raises(genericfunc.InvalidValueError, match="nothing to tune"):
            topi.tune(topi.take, x, np.array([2, 0]), axis=0)
        return
    report = topi.tune(topi.take, x[::-1, ::2], np.array([2, 0]), axis=0, seconds=0)
    assert report.best and not report.dropped


def test_a_large_problem_is_held_to_the_definitions_own_kernel(monkeypatch):
    monkeypatch.setattr(scratch, "_MOST_POINTS", 0)
    total = topi.operator(lambda x: topi.sum(x, axis=1))
    total.register_kernel("cpu", lambda x: x.sum(1), name="right", cost=2)
    total.register_kernel("cpu", lambda x: x[:, 1:].sum(1), name="short", cost=2)
    total.register_schedule("cpu", schedule_auto)
    report = topi.tune(total, np.zeros((8, 999), "float32"), seconds=0)
    assert [each.implementation for each in report.dropped] == ["cpu:short"]


def test_the_command_records_for_other_processes(capsys, python):
    assert main(["tune", "sum", "float32[16,64]", "axis=1", "--seconds", "0"]) == 0
    assert "Recorded in" in capsys.readouterr().out
    assert python("""
        import sys, numpy, topi
        print(topi.sum.explain(numpy.ones((16, 64), "float32"), axis=1).chosen.reason)
        print("topi.tuning" in sys.modules)
    """) == ["a tuning record chose it", "False"]
    assert main(["tune", "sum", "float32[16,64]", "--seconds", "-1"]) == 2
