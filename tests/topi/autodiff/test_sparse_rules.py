"""The gradients of sparse products are their slopes, and those of the same products of dense matrices."""

import numpy as np
import pytest
import scipy.sparse

import topi
from genericfunc import Target
from tests.conftest import GPUS
from topi.sparse import CSR, as_csr, sampled_matmul, to_dense

RANDOM = np.random.default_rng(0)
# An empty row, a repeated column, and a value beyond the last pointer.
A = CSR(RANDOM.uniform(-1, 1, 6), np.array([3, 0, 2, 1, 2, 9]), np.array([0, 2, 2, 5]), (3, 4))
CASES = {
    "by a vector": (topi.matmul, (4,)),
    "by a batch": (topi.matmul, (2, 4, 5)),
    "a vector by it": (lambda a, x: x @ a, (3,)),
    "a batch by it": (lambda a, x: x @ a, (2, 5, 3)),
    "a weight": (lambda a, x, bias: topi.linear(x, a, bias), (2, 5, 4), (3,)),
    "an input": (topi.linear, (5, 4), (5,)),
    "an input, with one output": (topi.linear, (4,)),
    "sampled": (sampled_matmul, (3, 2), (2, 4)),
    "a dense copy": (to_dense,),
}


def check_slope(function, arrays):
    steps, found = [RANDOM.uniform(-1, 1, each.shape) for each in arrays], topi.grad(function)(arrays)
    up, down = ([x + by * step for x, step in zip(arrays, steps, strict=True)] for by in (1e-6, -1e-6))
    slope = sum(np.sum(each * step) for each, step in zip(found, steps, strict=True))
    np.testing.assert_allclose(slope, (function(up) - function(down)) / 2e-6, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives_are_the_slopes(name):
    function, *shapes = CASES[name]

    def loss(arrays):
        return topi.sum(topi.sin(function(A._replace(values=arrays[0]), *arrays[1:])))

    arrays = [A.values, *(RANDOM.uniform(-1, 1, shape) for shape in shapes)]
    with Target("reference"):
        check_slope(loss, arrays)
        check_slope(lambda arrays: sum(topi.sum(topi.sin(each)) for each in topi.grad(loss)(arrays)), arrays)


@pytest.mark.parametrize("wrapped", [lambda function: function, topi.jit], ids=["eagerly", "under jit"])
@pytest.mark.parametrize("target", ["reference", "cpu", *GPUS])
def test_the_gradient_of_a_matrix_has_its_pattern(target, wrapped):
    dense = np.float32([[1, 0, 2, 0], [0, 0, 0, 0], [0, -3, 1, 4]])
    a, x = scipy.sparse.csr_array(dense), np.arange(8, dtype="float32").reshape(4, 2)
    with Target(target):
        of_a, of_x = wrapped(topi.grad(lambda a, x: topi.sum((a @ x) ** 2), (0, 1)))(a, x)
    np.testing.assert_array_equal(of_x, 2 * dense.T @ dense @ x, strict=True)
    np.testing.assert_array_equal(of_a.values, (2 * dense @ x @ x.T)[dense != 0], strict=True)
    np.testing.assert_equal(of_a[1:], as_csr(a)[1:])


def test_a_matrix_of_integers_has_no_gradient_and_passes_one():
    a = A._replace(values=np.arange(6))
    gradient = topi.grad(lambda x, a: topi.sum(a @ x))
    with Target("reference"):
        np.testing.assert_array_equal(gradient(np.ones(4), a), [1, 3, 6, 0])
        with pytest.raises(topi.GradientError, match="int64"):
            topi.grad(lambda a: topi.sum(to_dense(a)))(a)
