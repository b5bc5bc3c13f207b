import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import schedule_auto, te
from schedules.ir.loops import For, find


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


def attention(score=lambda s, i, j: s, *, where=None, keys=None, divides_last=False):
    """A user's own, in which four heads of queries may share one of keys."""

    def attend(q, k, v):
        (heads, n, d), sharing, e = q.shape, q.shape[0] // k.shape[0], te.reduce_axis((0, q.shape[2]))

        def over_keys(reducer, term, i):
            j = te.reduce_axis(keys(i) if keys else (0, n), "j")
            return reducer(term(j), j, where=where(i, j) if where else None)

        dots = te.compute(
            (heads, n, n), lambda h, i, j: te.sum(q[h, i, e] * k[h // sharing, j, e], e), "dots"
        )
        s = te.compute(dots.shape, lambda h, i, j: score(dots[h, i, j] / d, i, j))
        top = te.compute((heads, n), lambda h, i: over_keys(te.max, lambda j: s[h, i, j], i))
        p = te.compute(dots.shape, lambda h, i, j: te.exp(s[h, i, j] - top[h, i]))
        total = te.compute((heads, n), lambda h, i: over_keys(te.sum, lambda j: p[h, i, j], i))

        def mixed(h, i, c):
            if divides_last:
                return over_keys(te.sum, lambda j: p[h, i, j] * v[h // sharing, j, c], i) / total[h, i]
            return over_keys(te.sum, lambda j: p[h, i, j] / total[h, i] * v[h // sharing, j, c], i)

        return te.compute(q.shape, mixed)

    return attend


def built_in(q, k, v):
    return topi.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def in_one_expression(q, k, v):
    """Each use of a score is a sum of its own, whose tensor has the keys first."""
    d, j = q.shape[2], te.reduce_axis((0, q.shape[1]))

    def score(h, i):
        e = te.reduce_axis((0, d))
        return te.if_then_else(j <= i, te.sum(q[h, i, e] * k[0, j, e], e) / d, -np.inf)

    def mixed(h, i, c):
        top = te.max(score(h, i), j)
        return te.sum(te.exp(score(h, i) - top) * v[0, j, c], j) / te.sum(te.exp(score(h, i) - top), j)

    return te.compute(q.shape, mixed)


MASKED = {
    "in_one_expression": in_one_expression,
    "causal": attention(lambda s, i, j: te.if_then_else(j <= i, s, -np.inf)),
    "first_row_empty": attention(lambda s, i, j: te.if_then_else(j < i, s, -np.inf), divides_last=True),
    "very_negative": attention(lambda s, i, j: te.if_then_else(j > i, -1e9, s)),
    "very_negative_empty": attention(lambda s, i, j: te.if_then_else(j + 40 > i, -1e9, s)),
    "capped_window": attention(
        lambda s, i, j: te.if_then_else(abs(i - j) < 20, 5 * te.tanh(s / 5) - abs(i - j) / 64, -np.inf)
    ),
    "where": attention(where=lambda i, j: j <= i, divides_last=True),
    "range": attention(keys=lambda i: (te.maximum(i - 30, 0), i + 1)),
    "built_in": built_in,
}


def dots(q, k):
    return topi.matmul(q, topi.matrix_transpose(k))


def skips(program):
    return any(loop.stop.reads for loop in find(For, program.kernels[-1].body))


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.long
def test_masked_keys_are_skipped_and_hide_no_nan(name):
    attend, (q, k, v) = topi.operator(MASKED[name]), drawn(4, 150, 150, 16, 16)
    k, v = k[:1], v[:1]
    loops = attend.explain(q, k, v).loops
    assert skips(loops) != (name == "very_negative_empty")  # There, a row with no key weighs all alike.
    assert not any(buffer.length >= 150 * 150 for buffer in loops.temporaries)
    for spoiled, value in ((q, 0.5), (q, -3e10), (k, np.nan), (v, np.inf)):
        kept, spoiled[0, 100, 3] = spoiled[0, 100, 3], value
        with Target("reference"):
            expected = attend(q, k, v)
        np.testing.assert_allclose(attend(q, k, v), expected, rtol=1e-4)
        spoiled[0, 100, 3] = kept


@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.long
def test_a_mask_from_data_is_skipped_too(is_added):
    def attend(q, k, v, mask):
        scores = dots(q, k)
        return topi.matmul(
            topi.softmax(topi.add(scores, mask) if is_added else topi.where(mask, scores, -np.inf)), v
        )

    seen = np.random.default_rng(0).random((160, 160)) < np.tri(160) * 0.5 + np.eye(160)
    mask, (q, k, v) = np.where(seen, 0, -np.inf).astype("f") if is_added else seen, drawn(2, 160, 160, 8, 8)
    assert skips(topi.operator(attend).explain(q, k, v, mask).loops)
    for k[1, 140, 0] in (0.5, np.inf):
        with Target("reference"):
            expected = attend(q, k, v, mask)
        np.testing.assert_allclose(topi.jit(attend)(q, k, v, mask), expected, rtol=1e-4)


def test_one_module_skips_masked_keys_at_any_length():
    length = te.var("length")
    inputs = (te.placeholder((heads, length, 8)) for heads in (4, 1, 1))
    module = topi.compile(topi.capture(built_in, *inputs), "cpu")
    for size in (0, 1, 45, 200):
        q, k, v = drawn(4, size, size, 8, 8)
        with Target("reference"):
            expected = built_in(q, k[:1], v[:1])
        np.testing.assert_allclose(module(q, k[:1], v[:1]), expected, rtol=1e-4)


KEYS = np.random.default_rng(0).random((4096, 16), "float32")


def divided_last(q, k):
    powers = topi.exp((scores := q @ k.mT) - topi.max(scores, axis=-1, keepdims=True))
    return powers @ k / topi.sum(powers, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("attend", "q", "k"),
    [
        (lambda q, k: topi.softmax(q @ k.mT) @ k, (4096, 16), (4096, 16)),
        (lambda q, k: topi.softmax(q @ KEYS.T) @ KEYS, (2, 2048, 16), ()),
        (lambda q, k: topi.relu(q @ k.mT) @ k, (4096, 16), (4096, 16)),
        (divided_last, (2, 2, 2048, 16), (2, 1, 2048, 16)),
        (lambda q, k: built_in(q, k, k), (1, 4, 2048, 16), (1, 2, 2048, 16)),
        (lambda q, k: topi.softmax(k @ q.mT, axis=0).mT @ k, (4096, 16), (4096, 16)),
        (
            lambda q, k: topi.softmax(q @ k.mT + topi.triu(topi.full((q.shape[-2], 2100), -9.0), k=1)) @ k,
            (2, 2100, 16),
            (2100, 16),
        ),
        (lambda q, k: topi.max(topi.log_softmax(q @ k.mT), axis=-1, keepdims=True), (8192, 16), (1024, 16)),
    ],
    ids=[
        "matrices",
        "constant_keys",
        "no_softmax",
        "divided_last",
        "grouped_heads",
        "transposed",
        "bias",
        "no_second_product",
    ],
)
@pytest.mark.long
def test_scores_are_not_stored_whatever_the_spelling(attend, q, k):
    q, k = (np.random.default_rng(0).random(shape, "float32") for shape in (q, k))
    module = topi.compile(topi.capture(attend, q, k), "cpu -num-cores=2")
    assert module.report().arena_bytes < 4096**2
    with Target("reference"):
        expected = attend(q[..., :3, :], k)
    np.testing.assert_allclose(module(q, k)[..., :3, :], expected, rtol=1e-4)


def test_explain_says_why_scores_are_stored():
    def down_the_columns(q, k):
        return topi.matmul(topi.softmax(dots(q, k), axis=0), k)

    def with_weights(q, k):
        return topi.matmul(weights := topi.softmax(dots(q, k)), k), weights

    for attend, told in (
        (down_the_columns, "mix or reshape its rows"),
        (with_weights, "is also needed outside"),
    ):
        (refusal,) = topi.operator(attend).explain(KEYS, KEYS).refused_schedules
        assert refusal.schedule == "streaming" and told in refusal.reason
        assert told in str(topi.compile(topi.capture(attend, KEYS, KEYS), "cpu").report())
