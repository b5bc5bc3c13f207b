"""Bad indices from data, in a plan of several launches."""

import numpy as np
import pytest

import topi
from schedules import BoundsError, te
from tests.conftest import GPUS

X = np.arange(4, dtype="float32")
GOOD, BAD = np.array([3, 0, 1, 2]), np.array([3, 0, 4, 2])


@topi.operator
def gathered_twice(first, second, at, again):
    """The running sum keeps the two reads in different kernels."""
    sums = topi.cumulative_sum(te.compute(at.shape, lambda i: first[at[i]], "early"))
    return te.compute(at.shape, lambda i: second[again[i]] + sums[3 - i], "late")


@pytest.mark.parametrize("kind", ["cpu", *GPUS])
def test_the_first_bad_index_is_reported_and_the_next_call_works(kind):
    def call(*indices):
        return gathered_twice(*(topi.asarray(each, kind) for each in (X, X, *indices))).numpy()

    for at, again, blamed in [(BAD, BAD, "first"), (GOOD, BAD, "second"), (BAD, GOOD, "first")]:
        np.testing.assert_array_equal(call(GOOD, GOOD), X[GOOD] + X[GOOD].cumsum()[::-1])
        with pytest.raises(BoundsError, match=f"outside '{blamed}'"):
            call(at, again)


@pytest.mark.parametrize("kind", ["cpu", *GPUS])
def test_an_extern_does_not_run_after_a_bad_index(kind):
    @topi.operator
    def handed_over(x, at):
        picked = te.compute(at.shape, lambda i: x[at[i]], "picked")
        return te.extern(at.shape, [picked], lambda inputs, outputs: pytest.fail("It ran."), dtype=x.dtype)

    with pytest.raises(BoundsError):
        handed_over(topi.asarray(X, kind), topi.asarray(BAD, kind))


@pytest.mark.parametrize("kind", GPUS)
@pytest.mark.parametrize("bad_step", [1, 16, 17, 39])
def test_a_scan_with_more_launches_than_words_reports_any_of_them(kind, bad_step):
    indices = np.tile(GOOD, (40, 1))
    x = topi.asarray(X[None], kind)
    np.testing.assert_array_equal(shuffled(x, topi.asarray(indices, kind)).numpy()[4::4], np.tile(X, (9, 1)))
    indices[bad_step] = BAD
    with pytest.raises(BoundsError):
        shuffled(x, topi.asarray(indices, kind))


@topi.operator
def shuffled(x, at):
    state = te.placeholder(at.shape, x.dtype, "state")
    start = te.compute(x.shape, lambda t, i: x[0, i])
    return te.scan(start, te.compute(at.shape, lambda t, i: state[t - 1, at[t, i]]), state)
