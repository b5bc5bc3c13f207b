"""An override that was written before an operator gained an option never meets that option."""

import numpy as np
import pytest

import topi
from genericfunc import Target
from schedules import te

X = np.ones(3, "float32")


@pytest.fixture
def scale():
    @topi.operator
    def scale(x, *, by=2.0):
        return te.compute(x.shape, lambda i: x[i] * by)

    with Target("reference"):
        yield scale


@pytest.mark.parametrize("options", [{}, {"by": 2.0}])
def test_it_serves_the_calls_that_leave_the_option_at_its_default(scale, options):
    scale.register_kernel("reference", lambda x: -x)
    assert scale(X, **options).tolist() == [-1] * 3


@pytest.mark.parametrize(
    "registration",
    [
        {"func": lambda x: -x},
        {"func": lambda x, **_: -x, "when": lambda x: True},
        {"func": lambda x, **_: -x, "cost": lambda x: 0.5},
    ],
)
def test_it_is_passed_over_by_a_call_that_sets_the_option(scale, registration):
    scale.register_kernel("reference", **registration)
    assert scale(X).tolist() == [-1] * 3
    assert scale(X, by=3.0).tolist() == topi.jit(lambda x: scale(x, by=3.0))(X).tolist() == [3] * 3
    assert "no parameter for one of this call's options (by)" in str(scale.explain(X, by=3.0))


def test_a_gradient_rule_is_passed_over_in_the_same_way(scale):
    scale.register_gradient(lambda g, y, x, *, by: g * by)
    scale.register_gradient(lambda g, y, x: -g, key="reference")
    assert np.asarray(topi.grad(lambda x: topi.sum(scale(x)))(X)).tolist() == [-1] * 3
    assert np.asarray(topi.grad(lambda x: topi.sum(scale(x, by=3.0)))(X)).tolist() == [3] * 3
