"""Gradients at zeros, infinities, ties, and huge and tiny values, against PyTorch's in float64."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import topi
from genericfunc import Target

INF = math.inf
SIZES = {
    "float32": [0, 1e-30, 1e-8, 0.5, 1, 2, 12, 300, 1e9, 1e30],
    "float16": [0, 1e-4, 0.5, 1, 2, 6, 300, 6e4],
}
UNARY = """abs acos acosh asin asinh atan atanh cos cosh exp expm1 gelu leaky_relu log log1p log2 log10 reciprocal relu
    sigmoid silu sin sinh softplus sqrt square tan tanh"""
BINARY = "atan2 copysign divide hypot logaddexp maximum minimum multiply pow"
PLACES = np.array([0, 0, 0, 1, 1, 2])


def edges(dtype):
    return [sign * size for size in (*SIZES[dtype], INF) for sign in (1, -1)]


def ours(function, arrays):
    with Target("reference"):
        return topi.grad(lambda xs: topi.sum(function(*xs)))(list(arrays))


def theirs(torch, function, arrays, order=1):
    """NaN in each row where there is nothing to differentiate."""
    tensors = [torch.tensor(each.astype("float64"), requires_grad=True) for each in arrays]
    result = function(*tensors)
    is_defined = ~(result.isnan() if order == 1 else ~result.isfinite()).reshape(len(result), -1).any(1)
    gradients = torch.autograd.grad(result.sum(), tensors)
    return [np.where(is_defined, each.numpy().T, np.nan).T for each in gradients]


def check(found, wanted, arrays, atol=0.0):
    """Where PyTorch has NaN, anything will do. A gradient that is too small for a normal float may be 0."""
    limits = ml_dtypes.finfo(found.dtype)
    with np.errstate(all="ignore"):
        rounded, tolerance = wanted.astype(found.dtype), max(4 * float(limits.eps), 2e-5)
        is_right = np.isclose(found, rounded.astype("float64"), tolerance, max(atol, float(limits.tiny)))
    wrong = ~is_right & ~np.isnan(wanted)
    assert not wrong.any(), np.stack([each[wrong] for each in (*arrays, found, wanted)], 1).tolist()


@pytest.mark.parametrize("dtype", SIZES)
@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split()])
def test_an_elementwise_gradient_is_that_of_float64(name, dtype, torch):
    arrays = np.array(list(itertools.product(edges(dtype), repeat=1 + (name in BINARY.split()))), dtype).T
    oracle = getattr(torch.nn.functional, name, None) or getattr(torch, name)
    if name == "pow":  # Even in float64, one less than such an exponent is even.
        arrays = arrays[:, (arrays[0] >= 0) | (abs(arrays[1].astype("float64")) < 2**53)]
    for found, wanted in zip(ours(getattr(topi, name), arrays), theirs(torch, oracle, arrays), strict=True):
        check(found, wanted, arrays)


@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split()])
def test_a_second_derivative_is_that_of_float64(name, torch):
    sizes = [0, 1e-4, -0.5, 1, 2, -12, 300, 1e9]
    arrays = np.array(list(itertools.product(sizes, repeat=1 + (name in BINARY.split()))), "float32").T
    oracle = getattr(torch.nn.functional, name, None) or getattr(torch, name)

    def slope(*xs):
        return topi.grad(lambda x: topi.sum(getattr(topi, name)(x, *xs[1:])))(xs[0])

    def their_slope(*xs):
        if name == "pow":  # PyTorch's is 0 for a zero exponent, and so does not move with that.
            return xs[1] * xs[0] ** (xs[1] - 1) + 0 * oracle(*xs)
        result = oracle(*xs)
        return torch.autograd.grad(result.sum(), xs[0], create_graph=True)[0] + 0 * (sum(xs) + result)

    for found, wanted in zip(ours(slope, arrays), theirs(torch, their_slope, arrays, 2), strict=True):
        check(found, wanted, arrays, atol=1e-6)


ROWS = {
    "logsumexp": lambda xp, x: xp.logsumexp(x, 1),
    "softmax": lambda xp, x: xp.softmax(x, 1)[:, 0],
    "log_softmax": lambda xp, x: xp.log_softmax(x, 1)[:, 0],
    "max": lambda xp, x: (topi.max if xp is topi else xp.amax)(x, 1),
    "prod": lambda xp, x: xp.prod(x, 1),
    "cumprod": lambda xp, x: (topi.cumulative_prod if xp is topi else xp.cumprod)(x, 1),
    "var": lambda xp, x: xp.var(x, 1, correction=1),
    "std": lambda xp, x: xp.std(x, 1, correction=1),
}


@pytest.mark.parametrize(("dtype", "large"), [("float32", 1e9), ("float16", 3e3)])
@pytest.mark.parametrize("name", ROWS)
def test_the_gradient_of_a_row_is_that_of_float64(name, dtype, large, torch):
    x = np.array(list(itertools.product([0, 3, -large, large, -INF], repeat=3)), dtype)
    (found,), (wanted,) = (
        ours(lambda x: ROWS[name](topi, x), [x]),
        theirs(torch, lambda x: ROWS[name](torch, x), [x]),
    )
    check(found, wanted, [x], atol=1e-7 * large if name == "var" else 1e-6)  # Its unit is that of x.


def scattered(x):
    return topi.scatter(x[6:], PLACES, x[:6], reduce="prod")


@pytest.mark.parametrize(
    ("function", "point", "gradient"),
    [
        (topi.logsumexp, [-1e9] * 4, [0.25] * 4),
        (topi.logsumexp, [INF, 1, INF], [0.5, 0, 0.5]),
        (lambda x: topi.logaddexp(topi.logsumexp(x[:2]), x[2]), [-INF, -INF, 2], [0, 0, 1]),
        (lambda x: topi.logaddexp(topi.logaddexp(x[0], x[1]), x[2]), [-INF, -INF, 2], [0, 0, 1]),
        (lambda x: topi.logaddexp(x[0], x[1]), [INF, INF], [0.5, 0.5]),
        (lambda x: topi.atan2(x[0], x[1]) + topi.hypot(x[0], x[1]), [0, 0], [0, 0]),
        (lambda x: topi.hypot(x[0], x[1]), [2.4e38, 3.2e38], [0.6, 0.8]),
        (lambda x: topi.hypot(x[0], x[1]) + topi.atan2(x[0], x[1]), [-INF, 5], [-1, 0]),
        (
            lambda x: topi.gelu(x) + topi.gelu(x, "tanh") + topi.silu(x),
            [-INF, -3e38, 3e38, INF],
            [0, 0, 3, 3],
        ),
        (lambda x: x[0] ** x[1], [INF, -1], [0, 0]),
        (lambda x: topi.einsum("ii", topi.reshape(x, (2, 2))) * INF, [1] * 4, [INF, 0, 0, INF]),
        (scattered, [INF, 2, 1, 1e-30, 1e-30, 0, 3, 1, 0], [6, INF, INF, 1e-30, 1e-30, 0, INF, 0, 0]),
    ],
)
def test_a_gradient_is_its_limit_where_a_formula_would_give_nan(function, point, gradient):
    assert_allclose(ours(function, [np.array(point, "float32")])[0], gradient, rtol=1e-6)


@pytest.mark.parametrize("zeros", [[0], [0, 3, 4], [1, 6], [0, 1, 2, 5], [0, 1, 2, 6, 8]], ids=str)
def test_a_scattered_product_has_the_second_derivatives_of_its_polynomial(zeros):
    x, direction = np.arange(2.0, 11), np.arange(9.0) ** 2 + 1
    x[zeros] = 0
    wanted = np.zeros(9)
    for members in ({0, 1, 2, 6}, {3, 4, 7}, {5, 8}):
        for i, j in itertools.permutations(members, 2):
            wanted[i] += direction[j] * np.prod(x[list(members - {i, j})])
    assert_allclose(
        ours(lambda x: topi.grad(lambda x: topi.sum(scattered(x)))(x) * direction, [x])[0], wanted
    )


def test_the_edges_hold_in_compiled_gradients(target):
    def loss(a, b):
        products = topi.scatter(b[:1], np.zeros(4, "int32"), a[1], reduce="prod")
        return topi.sum(topi.logsumexp(a[::2], 1)) + topi.sum(topi.atan2(b[1], b[2])) + topi.sum(products)

    a = np.array([[-1e9] * 4, [0, 2, 3, 4], [-INF] * 4], "float32")
    of_a, of_b = topi.jit(topi.grad(loss, (0, 1)))(a, np.array([1, 0, 0], "float32"))
    assert_array_equal(of_a, [[0.25] * 4, [24, 0, 0, 0], [0] * 4])
    assert_array_equal(of_b, 0)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: topi.embedding(np.zeros(512, "int64"), w),
        lambda w: topi.take_along_axis(w, np.zeros((1, 512), "int64")),
        lambda w: topi.interpolate(w[None], 512),
        lambda w: topi.pad(w, ((0, 0), (511, 0)), "edge"),
        lambda w: topi.stack([w] * 512),
        lambda w: topi.broadcast_to(w, (2, 256, 1)),
    ],
)
def test_many_parts_of_a_half_gradient_add_up(use):
    (found,) = ours(use, [np.ones((1, 1), ml_dtypes.bfloat16)])
    assert found.dtype == ml_dtypes.bfloat16 and found.item() == 512
