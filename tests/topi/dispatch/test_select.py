import numpy as np
import pytest

import genericfunc
import topi
from schedules import te


def marked(by):
    """Wrong on purpose, so that the result tells which ran."""

    def implementation(x):
        return te.compute(x.shape, lambda *at: x[at] * by)

    return implementation


def ran(op, n=4):
    return op(np.ones(n, "float32"))[0]


def around(op):
    return topi.operator(lambda x: topi.add(op(x), 0))


def test_the_cheapest_runs_whatever_its_rank(double, x):
    double.register("cpu", marked(3), cost=1.5, name="dear", priority=9)
    assert ran(double) == ran(around(double)) == 2
    double.register("cpu", marked(4), cost=0.8, name="cheap", priority=5)
    double.register("cpu", marked(5), cost=0.25, name="cheapest")
    assert ran(double) == ran(around(double)) == 5
    told = double.explain(x)
    assert told.chosen.name == "cheapest" and len(told.rejected) == 3
    assert told.estimates["cheapest"] == told.estimates["definition"] / 4
    assert "estimated at 1.5 times" in str(told) and "estimate: definition" in str(told)


def test_several_with_costs_may_share_a_key_and_a_priority(double):
    double.register("cpu", marked(3), cost=0.5, name="a")
    double.register("cpu", marked(4), cost=0.25, name="b")
    assert ran(double) == 4


def test_one_with_no_cost_wins_outright_over_those_below_it(double):
    double.register("cpu", marked(3), cost=0.01, name="below", priority=-1)
    double.register("cpu", marked(4), cost=2, name="above", priority=1)
    double.register("cpu", marked(6), cost=0.01, name="a_tie")
    double.register("cpu", marked(5))
    assert ran(double) == 5


def test_a_cost_that_depends_on_the_size_holds_in_symbolic_variants(double, builds):
    double.register("cpu", marked(3), cost=lambda x, by: 20 * by / x.size)
    outer = around(double)
    for n in [*range(1, 80), 3]:
        assert ran(double, n) == ran(outer, n) == (3 if n > 40 else 2)
    assert builds() <= 8


def test_the_model_estimates_an_implementation_from_its_own_loops():
    @topi.operator
    def prefix(x):
        k = te.reduce_axis((0, x.shape[0]))
        return te.compute(x.shape, lambda i: te.sum(x[k] * (k <= i), axis=k))

    def wasteful(x):
        j, k = te.reduce_axis((0, x.shape[0])), te.reduce_axis((0, x.shape[0]))
        return te.compute(x.shape, lambda i: te.sum(te.exp(x[j] * x[k] * x[i]), axis=[j, k]))

    prefix.register("cpu", wasteful, cost=True)
    assert ran(prefix, 300) == 1
    prefix.register("cpu", marked(7), cost=True, name="linear")
    outer = around(prefix)
    assert [ran(op, n) for op in (prefix, outer) for n in (300, 310, 320, 900)] == [7] * 8


def test_a_kernel_competes_by_the_cost_that_it_was_registered_with(double):
    double.register_kernel("cpu", lambda x: x * 3, cost=lambda x: 0.5 if x.size > 9 else 2)
    assert [ran(op, n) for op in (double, around(double)) for n in (4, 40, 5)] == [2, 3, 2] * 2


@pytest.mark.parametrize("cost", [False, 0, -1, float("nan"), "low"])
def test_a_bad_cost_is_refused(double, cost):
    with pytest.raises(genericfunc.Error, match="cost= is True"):
        double.register("cpu", marked(3), cost=cost)
    double.register("cpu", marked(3), cost=lambda x: cost)
    with pytest.raises(genericfunc.Error, match="must give a positive number"):
        ran(double)
