"""The CPU's schedules under a vendor's facts, which may name no vectors and no caches."""

import pytest

import targets
import topi
from genericfunc import Target
from schedules import schedule_auto, te
from tests.schedules.running import check


@pytest.mark.parametrize(
    "define",
    [
        topi.matmul,
        lambda a, b: te.compute(a.shape, lambda i, j: a[j, i] + b[i, j]),
        lambda a, b: topi.sum(topi.multiply(a, b), axis=1),
    ],
    ids=["dot", "T", "rows"],
)
def test_the_default_facts_are_enough_for_the_cpus_schedules(define):
    a, b = (te.placeholder((24, 24), "float32", name) for name in "ab")
    with Target("cpu"), targets.get_facts.scoped("cpu", lambda target: targets.Facts()):
        out = define(a, b)
        check(schedule_auto(out), [a, b, out])
