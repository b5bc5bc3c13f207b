"""NumPy's arithmetic turns an array with no axes into a scalar, so operators take one for the other."""

import numpy as np
import pytest

import targets
import topi
from genericfunc import Target

NAMES = [
    "relu", "gelu", "sigmoid", "softmax", "sum", "max", "var", "argmax", "cumulative_sum",
    "permute_dims", "expand_dims", "squeeze", "flip", "ones_like",
]  # fmt: skip
CALLS = {name: getattr(topi, name) for name in NAMES} | {
    "reshape": lambda x: topi.reshape(x, (1, 1)),
    "moveaxis": lambda x: topi.moveaxis(x, (), ()),
    "slice": lambda x: topi.slice(x, None),
    "pad": lambda x: topi.pad(x, 1),
    "tile": lambda x: topi.tile(x, 3),
    "repeat": lambda x: topi.repeat(x, 3),
    "stack": lambda x: topi.stack([x, x]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_numpy_scalar_is_an_array_with_no_axes(name):
    for value in np.float32([1.5, -2, 0.25]):
        with Target("reference"):
            expected = CALLS[name](np.asarray(value))
        np.testing.assert_allclose(CALLS[name](value), expected, 1e-5, strict=True)


def test_new_values_of_a_scalar_compile_nothing():
    def builds_after(values):
        for value in values:
            assert topi.relu(value) == max(value, 0)
        return targets.stats().compiles + targets.stats().cache_hits

    assert builds_after(np.int16([1, 2, 3])) == builds_after(np.arange(-20, 20, dtype=np.int16))


def test_a_function_of_a_total_runs_eagerly_as_under_jit():
    def function(x):
        return topi.sigmoid(topi.sum(x) * 2 + 1)

    x = np.float32([0.5, -1])
    assert function(x) == topi.jit(function)(x) == 0.5
