import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import schedule_auto, te


def kernel_smoothing(points, centres, values):
    """A mean of the values, weighted by their centres' nearness to each point."""
    (batch, n, d), (_, m, e) = points.shape, values.shape
    k, a, b = te.reduce_axis((0, d)), te.reduce_axis((0, m)), te.reduce_axis((0, m))
    far = te.compute((batch, n, m), lambda h, i, j: te.sum(te.abs(points[h, i, k] - centres[h, j, k]), k))
    near = te.compute(far.shape, lambda h, i, j: 1 / (1 + far[h, i, j]))
    total = te.compute((batch, n), lambda h, i: te.sum(near[h, i, a], a))
    weight = te.compute(far.shape, lambda h, i, j: near[h, i, j] / total[h, i])
    return te.compute((batch, n, e), lambda h, i, j: te.sum(weight[h, i, b] * values[h, b, j], b))


def smoothed(points, centres, values):
    near = 1 / (1 + np.abs(points[:, :, None] - centres[:, None]).sum(-1, dtype=float))
    return near / near.sum(-1, keepdims=True) @ values


def drawn(batch, n, m, d, e):
    random = np.random.default_rng(0)
    return [random.random((batch, *shape), "float32") for shape in ((n, d), (m, d), (m, e))]


@pytest.mark.parametrize(
    "sizes", [(1, 50, 70, 9, 40), (7, 3, 17, 32, 20), (2, 64, 128, 16, 64), (1, 61, 1100, 70, 70)]
)
def test_two_products_with_row_work_between_them_are_one_loop(sizes):
    arrays = drawn(*sizes)
    inputs = [te.placeholder(each.shape) for each in arrays]
    with Target("cpu"):
        out = kernel_smoothing(*inputs)
        kernel = targets.build(schedule_auto(out), [*inputs, out])
    kernel(*arrays, result := np.empty(out.shape, "float32"))
    assert kernel.source.count("  parallel_for(") == 1
    assert np.allclose(result, smoothed(*arrays), rtol=1e-5)


def test_a_graph_of_them_needs_memory_linear_in_the_length():
    def attend(q, k, v):
        return topi.softmax(q @ k.mT / 4) @ v

    length = te.var("length")
    module = topi.compile(topi.capture(attend, *(te.placeholder((2, length, 16)) for _ in range(3))), "cpu")
    for size in (1, 7, 64, 131):
        q, k, v = drawn(2, size, size, 16, 16)
        scores = np.exp(q.astype(float) @ k.mT / 4)
        assert np.allclose(module(q, k, v), scores / scores.sum(-1, keepdims=True) @ v, rtol=1e-5)
    long = topi.compile(topi.capture(attend, *(te.placeholder((2, 8192, 16)) for _ in range(3))), "cpu")
    assert len(long.report().kernels) == 1 and long.report().arena_bytes < 8192**2


def test_scores_that_are_wanted_too_are_stored():
    q, k, v = drawn(2, 20, 20, 16, 16)
    mixed, weights = topi.jit(lambda q, k, v: ((weights := topi.softmax(q @ k.mT)) @ v, weights))(q, k, v)
    assert np.allclose(weights.sum(-1), 1) and np.allclose(mixed, weights @ v)
