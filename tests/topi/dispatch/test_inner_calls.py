"""An operator inside another: under a schedule of its own, and as `explain` and `report` show it."""

import numpy as np
import pytest

import topi
from genericfunc import Target
from schedules import schedule_auto, schedule_contraction_from_existing, te


def by_pairs(outs):
    s = te.create_schedule(outs)
    s[outs[0]].split(outs[0].op.axis[-1], 2)
    return s


@pytest.fixture
def scheduled_matmul():
    topi.matmul.register_schedule("cpu", by_pairs)
    yield
    topi.matmul.unregister("cpu", "by_pairs")


def test_explain_tells_of_an_override_of_the_schedule_alone(double, x):
    double.register_schedule("cpu", by_pairs)
    told = double.explain(x)
    assert told.chosen.reason == "by_pairs overrides its schedule" and "no override" not in str(told)
    assert (told.choice.key, told.choice.schedule_key, told.choice.schedule) == (None, "cpu", "by_pairs")


def test_explain_tells_of_an_override_of_a_hook_unless_it_is_built_in(target, x):
    assert topi.linear.explain(x, x).chosen.reason == "no override applies"
    with schedule_contraction_from_existing.scoped(target.kind.name, lambda s, out: s):
        reason = topi.linear.explain(x, x).chosen.reason
    assert reason.startswith("an override of") and "schedule_contraction_from_existing" in reason


def test_explain_shows_the_tree_of_inner_operators(scheduled_matmul, x):
    layer = topi.operator(lambda a: topi.relu(topi.linear(a, a)), name="tests.layer")
    told = layer.explain(x)
    assert list(told.choice.lines()) == [
        "tests.layer: its definition",
        "  topi.linear: its definition",
        "    topi.matmul: its definition, scheduled by by_pairs [cpu]",
        "  topi.relu: its definition",
    ]
    assert all(line in str(told) for line in told.choice.lines()) and "no override" not in str(told)
    assert told.choice.inner[0].inner[0].schedule_key == "cpu" and not told.externs
    assert ".inner in range(2)" in str(told.loops)


def test_a_module_with_an_inner_schedule_saves_exports_and_reports_it(scheduled_matmul, x, tmp_path):
    weight, rows = x[:, ::-1].copy(), te.placeholder((te.var("n"), 4))
    module = topi.compile(topi.capture(lambda a: topi.relu(topi.linear(a - 5, weight, x[:, 0])), rows), "cpu")
    module.save(tmp_path / "layer.topi")
    module.export_c(tmp_path / "c", {"n": 3})
    loaded = topi.load(tmp_path / "layer.topi")
    assert np.array_equal(loaded(x), np.maximum((x - 5) @ weight.T + x[:, 0], 0))
    assert loaded.report().choices == module.report().choices
    assert "topi.matmul: its definition, scheduled by by_pairs [cpu]" in str(loaded.report())


def test_schedules_nest_around_several_outputs_and_strided_inputs(target, double, x):
    @topi.operator
    def both(a):
        k = te.reduce_axis((0, a.shape[1]))
        twice = double(a)
        return twice, te.compute(a.shape[:1], lambda i: te.sum(twice[i, k], k))

    @topi.operator
    def outer(a):
        twice, sums = both(a)
        return double(te.compute(a.shape, lambda i, j: twice[i, j] - sums[i]))

    for operator in (double, both):
        operator.register_schedule(target.kind.name, lambda outs: schedule_auto(outs))
    for a in (x, x.T, x[:2], x[1:, 1:]):
        assert np.array_equal(outer(a), 4 * (a - a.sum(1, keepdims=True)))


def test_tensors_that_were_made_earlier_follow_the_target_that_schedules_them(scheduled_matmul):
    a = te.placeholder((3, 4))
    product = topi.linear(a, a)
    for spec, is_nested in (("cpu", True), ("reference", False)):
        with Target(spec):
            assert isinstance(te.create_schedule(product)[product].op, te.ComputeOp) != is_nested
