"""The example of a child kind, installed, and used by programs that never import it."""

import functools
import textwrap

import pytest

PRELUDE = """
import sys
import numpy as np
import genericfunc, targets, topi
from genericfunc import Target
from schedules import te
"""


@pytest.fixture
def run(python, installed):
    script = functools.partial(python, PYTHONPATH=installed("acme_opencl"))
    return lambda source: script(PRELUDE + textwrap.dedent(source))


def test_its_tag_loads_it_and_its_overrides_are_chosen_for_its_kind_alone(run):
    run("""
        x = np.ones(1000, "float32")
        with Target("opencl"):
            assert "acme" not in str(topi.relu.explain(x))
        assert "acme_opencl" not in sys.modules

        x1, plain = Target("acme/x1"), Target("acme")
        assert x1.keys == ("acme", "opencl", "gpu")
        assert (x1.max_num_threads, x1.elements_per_thread, x1.thread_warp_size) == (32, 4, 1)
        assert (plain.max_num_threads, plain.elements_per_thread) == (64, 2)
        with x1:
            assert topi.relu.explain(x).chosen.function.__name__ == "relu_for_acme"
            other = topi.relu.explain(x.astype("int32"))
            assert other.chosen.key is None and "float32" in other.rejected[0].reason
            assert "schedule_for_acme" in str(other)
        with Target("opencl"):
            assert "acme" not in str(topi.exp.explain(x))
    """)


@pytest.mark.opencl
def test_its_schedule_serves_our_operators_and_what_follows_a_users_extern(run):
    run("""
        @topi.operator
        def copy_and_double(x):
            def copy(ins, outs):
                outs[0].set(ins[0].get())

            copied = te.extern(x.shape, [x], copy, name="copied", dtype=x.dtype)
            return te.compute(x.shape, lambda *at: 2 * copied[at])

        x = np.arange(7 * 37, dtype="float32").reshape(7, 37)
        for operator, expected in [(topi.negative, -x), (copy_and_double, 2 * x)]:
            with Target("acme/x1"), topi.fallback("raise"), genericfunc.trace() as calls:
                assert np.array_equal(operator(x), expected)
            assert {call.key for call in calls if call.name == "schedule_injective_from_existing"} == {"acme"}

        with Target("acme/x1"), topi.fallback("raise"):
            assert np.array_equal(topi.sum(x, axis=1), x.sum(axis=1))
            assert np.array_equal(topi.cumulative_sum(x, axis=0), x.cumsum(axis=0))
    """)


@pytest.mark.opencl
def test_its_kernel_agrees_with_the_definition(run):
    run("""
        x = np.array([[-2, np.nan, 3], [np.inf, -np.inf, 0]], "float32")
        there = topi.asarray(x, "acme")
        for pick in (lambda a: a, lambda a: a[1:], lambda a: a.T, lambda a: a[:0], lambda a: a[0, 2, ...]):
            for array in (x, there):
                with Target("acme"), topi.fallback("raise"), genericfunc.trace() as calls:
                    result = topi.relu(pick(array))
                assert calls[-1].implementation.__name__ == "relu_for_acme"
                np.testing.assert_array_equal(np.asarray(result), np.maximum(pick(x), 0), strict=True)
    """)
