import numpy as np
import pytest

import topi
from genericfunc import Target


@pytest.fixture
def normal():
    """Gives random arrays of a shape."""
    numbers = np.random.default_rng(0)
    return lambda *shape, dtype="float32": numbers.standard_normal(shape).astype(dtype)


@pytest.fixture
def agrees():
    """Holds a module, or a jitted function, against eager calls on `reference`."""

    def check(compiled, function, *inputs, tolerance=2e-5):
        with Target("reference"):
            expected = function(*inputs)
        results = compiled(*inputs)
        assert isinstance(results, tuple) == isinstance(expected, tuple)
        pairs = zip(results, expected, strict=True) if isinstance(expected, tuple) else [(results, expected)]
        for result, wanted in pairs:
            slack = tolerance if wanted.dtype.kind not in "biu" else 0
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), slack, slack)

    return check


@pytest.fixture
def checked(agrees):
    """Compiles a function for these inputs, and gives the module once it has agreed with `reference`."""

    def build(function, *inputs, target="cpu", tolerance=2e-5, **options):
        module = topi.compile(topi.capture(function, *inputs), target, **options)
        agrees(module, function, *inputs, tolerance=tolerance)
        return module

    return build
