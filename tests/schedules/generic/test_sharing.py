"""Reductions over all pairs of points: nothing is stored for each pair, and costly terms are computed once."""

import numpy as np
import pytest

import topi
from genericfunc import Target
from schedules import te
from schedules.ir.expr import Call, walk
from schedules.ir.loops import expressions

GPUS = [pytest.param("opencl", marks=pytest.mark.opencl), pytest.param("cuda", marks=pytest.mark.cuda)]


def nearness(p, i, j):
    return te.rsqrt(sum((p[j, a] - p[i, a]) ** 2 for a in range(3)) + 0.1)


def pull(p, m, i, j, c):
    return m[j] * (p[j, c] - p[i, c]) * (r := nearness(p, i, j)) * r * r


def in_one_sum(p, m):
    j = te.reduce_axis((0, p.shape[0]))
    return te.compute(p.shape, lambda i, c: te.sum(pull(p, m, i, j, c), j))


def in_three_sums(p, m):
    def component(c):
        j = te.reduce_axis((0, p.shape[0]))
        return te.compute(m.shape, lambda i: te.sum(pull(p, m, i, j, c), j, where=j != i))

    return topi.stack([component(c) for c in range(3)], axis=1)


def with_a_sum_inside(p, m):
    j, a = te.reduce_axis((0, p.shape[0])), te.reduce_axis((0, 3))

    def element(i, c):
        square = te.sum((p[j, a] - p[i, a]) ** 2, a) + 0.1
        return te.sum(m[j] * (p[j, c] - p[i, c]) * square**-1.5, j)

    return te.compute(p.shape, element)


def as_a_product(p, m):
    j = te.reduce_axis((0, p.shape[0]))
    weight = te.compute(m.shape * 2, lambda i, j: m[j] * nearness(p, i, j) ** 3)
    return te.compute(p.shape, lambda i, c: te.sum(weight[i, j] * (p[j, c] - p[i, c]), j))


def on_arrays(p, m, xp=topi):
    apart = p[None] - p[:, None]
    return xp.sum(apart * (m * (xp.sum(apart * apart, axis=-1) + 0.1) ** -1.5)[..., None], axis=1)


def bodies(count):
    chance = np.random.default_rng(0)
    return chance.random((count, 3), "float32"), chance.random(count, "float32")


def expected(p, m):
    return on_arrays(p.astype(float), m.astype(float), np)


@pytest.mark.parametrize("kind", ["cpu", *GPUS])
@pytest.mark.parametrize("define", [in_one_sum, in_three_sums, with_a_sum_inside, as_a_product])
def test_the_components_of_a_force_share_a_loop(define, kind):
    forces, (p, m) = topi.operator(define), bodies(203)
    with Target(kind):
        program = forces.explain(p, m).loops
        np.testing.assert_allclose(np.asarray(forces(p, m)), expected(p, m), atol=1e-3)
    assert all(buffer.length < 203**2 for buffer in program.temporaries)
    roots = [
        kernel
        for kernel in program.kernels
        if any(
            isinstance(node, Call) and node.op in ("sqrt", "pow") for node in walk(*expressions(kernel.body))
        )
    ]
    assert len(roots) == 1 and "total#3" in str(program)


def test_a_function_on_arrays_stores_no_pairs():
    n = te.var("n")
    module = topi.compile(topi.capture(on_arrays, te.placeholder((n, 3)), te.placeholder((n,))), "cpu")
    assert module.report({"n": 1000}).arena_bytes < 1000**2
    for count in (0, 5, 203):
        np.testing.assert_allclose(module(*bodies(count)), expected(*bodies(count)), atol=1e-3)


def test_long_sums_that_share_a_loop_stay_exact():
    def moments(x):
        j = te.reduce_axis((0, x.shape[0]))
        return te.compute((2,), lambda c: te.sum(te.exp(x[j]) * (c + 1).astype("float32") / 10, j))

    np.testing.assert_allclose(topi.operator(moments)(np.zeros(10**6, "float32")), [1e5, 2e5], rtol=1e-6)


@pytest.mark.parametrize("power", [-1.5, -0.5, 1.5])
def test_a_power_that_is_taken_by_a_root_is_right_at_the_edges(power):
    x = np.array([0, -0.0, np.inf, -np.inf, np.nan, -1, 1e-20, 1e20, 1e-40, 3e38, 0.3, 7], "float32")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            topi.pow(x, power), (x.astype(float) ** power).astype("float32"), rtol=3e-7
        )
