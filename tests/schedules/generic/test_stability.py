import numpy as np

import topi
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
