"""Sizes and scalars that vary become a kernel's arguments, and sizes may be symbolic from the start."""

import numpy as np
import pytest

import targets
import topi
from schedules import schedule_auto, te

# Each takes `topi` or NumPy, and an array of the shape (n, 6).
CALLS = {
    "add": lambda xp, x: xp.add(x, x),
    "where": lambda xp, x: xp.where(xp.less(x, 9), x, 0.5),
    "sum": lambda xp, x: xp.sum(x, 0),
    "var": lambda xp, x: xp.var(x, 0),
    "argmax": lambda xp, x: xp.argmax(x),
    "cumulative_sum": lambda xp, x: xp.cumulative_sum(x, axis=0),
    "reshape": lambda xp, x: xp.reshape(xp.permute_dims(x), -1),
    "concat": lambda xp, x: xp.concat([x, x]),
    "pad": lambda xp, x: xp.pad(x, 2, "reflect"),
    "roll": lambda xp, x: xp.roll(x, 2, 0),
    "tile": lambda xp, x: xp.tile(x, (2, 1)),
    "take": lambda xp, x: xp.take(x, xp.argmin(x, 0), 0),
    "tril": lambda xp, x: xp.tril(x),
    "sort": lambda xp, x: xp.sort(x, 0),
}
OPERATORS_IN = {"where": 2, "take": 2}

# Each takes `topi` or NumPy, and a number that varies.
X = np.arange(7.0)
SCALARS = {
    "multiply": lambda xp, n: xp.multiply(X, n / 7),
    "clip": lambda xp, n: xp.clip(X, n / 100, n / 30),
    "pow": lambda xp, n: xp.pow(X, 0.3 + n / 1000),
    "full": lambda xp, n: xp.full((n, 3), n / 7),
    "arange": lambda xp, n: xp.arange(n),
    "arange of floats": lambda xp, n: xp.arange(0, n / 7, 0.25),
    "linspace": lambda xp, n: xp.linspace(0, n / 7, n),
    "eye": lambda xp, n: xp.eye(n),
    "roll": lambda xp, n: xp.roll(X, n - 100),
    "pad": lambda xp, n: xp.pad(X, n, constant_values=n / 7),
    "repeat": lambda xp, n: xp.repeat(X, n),
}


def batch(n):
    return np.arange(n * 6.0).reshape(n, 6) * 7 % 23


@pytest.mark.parametrize("name", CALLS)
def test_200_batch_sizes_cost_at_most_4_compiles(builds, name):
    for n in range(1, 201):
        np.testing.assert_allclose(CALLS[name](topi, batch(n)), CALLS[name](np, batch(n)), 1e-13, strict=True)
    assert builds() <= 4 * OPERATORS_IN.get(name, 1)


def test_200_batch_sizes_of_a_scatter_cost_at_most_4_compiles(builds):
    for n in range(1, 201):
        counts = topi.scatter(np.zeros(n + 2), np.arange(n) // 2, 1, reduce="sum")
        np.testing.assert_array_equal(counts, np.bincount(np.arange(n) // 2, minlength=n + 2))
    assert builds() <= 4


@pytest.mark.parametrize("name", SCALARS)
def test_200_values_of_a_scalar_cost_at_most_4_compiles(builds, name):
    for n in range(1, 201):
        np.testing.assert_allclose(SCALARS[name](topi, n), SCALARS[name](np, n), 1e-13, strict=True)
    assert builds() <= 4


@pytest.mark.parametrize("name", CALLS)
def test_an_operator_takes_a_placeholder_of_symbolic_size(name):
    x = te.placeholder((te.var("n"), 6), "float64", "x")
    y = CALLS[name](topi, x)
    kernel = targets.build(schedule_auto(y), [x, y], "cpu")
    for n in (1, 5):
        expected = np.asarray(CALLS[name](np, batch(n)))
        kernel(batch(n), found := np.empty_like(expected))
        np.testing.assert_allclose(found, expected, 1e-13)
