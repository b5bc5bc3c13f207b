import numpy as np

import schedules
import topi
from genericfunc import Target
from schedules import te


def test_a_product_that_two_passes_compute_is_the_same_in_both(target):
    @topi.operator
    def softmax_of_scaled(x):
        return topi.softmax(te.compute(x.shape, lambda i, j: x[i, j] * 0.3))

    x = np.random.default_rng(0).uniform(1e11, 1e12, (50, 37)).astype("float32")
    assert np.array_equal(softmax_of_scaled(x), x == x.max(1, keepdims=True))


def test_attention_with_huge_scores_picks_the_best_key(target):
    queries, keys, values = np.random.default_rng(1).uniform(1e5, 1e6, (3, 1, 20, 17)).astype("float32")
    best = (queries[0].astype("float64") @ keys[0].T).argmax(1)
    assert np.array_equal(topi.scaled_dot_product_attention(queries, keys, values)[0], values[0, best])


def test_an_argmax_that_leaves_ties_to_the_earlier_term_gives_the_first(target):
    def earlier(a, b):
        return tuple(te.if_then_else(a[1] >= b[1], x, y) for x, y in zip(a, b, strict=True))

    argmax = te.comm_reducer(earlier, lambda index, value: (te.const(-1, index), te.min_value(value)))

    @topi.operator
    def first_greatest(x):
        k = te.reduce_axis((0, x.shape[1]))
        return te.compute(x.shape[:1], lambda i: argmax((k, x[i, k]), k))[0]

    x = np.zeros((2, 200_000), "float32")
    x[:, [3, 64, 128, 150_000]] = 1
    assert first_greatest(x).tolist() == [3, 3]


def test_a_reduction_with_no_results_is_empty(target):
    for shape, axis in (((5, 0), 0), ((0, 5), 1)):
        total = topi.operator(lambda x, axis=axis: topi.sum(x, axis=axis))
        assert total(np.zeros(shape, "float32")).shape == (0,)


def test_a_long_reduction_of_symbolic_length_may_have_no_results(target):
    x = te.placeholder((te.var("n"), 0, 5))
    module = topi.compile(topi.capture(lambda x: topi.sum(x, axis=0), x))
    assert module(np.zeros((3, 0, 5), "float32")).shape == (0, 5)


def test_a_sum_over_several_symbolic_axes_reads_along_memory():
    x = te.placeholder((te.var("a"), te.var("b"), 24))
    axes = [te.reduce_axis((0, size)) for size in x.shape]
    total = te.compute((), lambda: te.sum(x(*axes), axes))
    with Target("cpu"):
        assert "%" not in str(schedules.lower(schedules.schedule_auto(total), [x, total]))
