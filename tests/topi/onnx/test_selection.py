"""Operators whose shapes depend on data."""

import numpy as np
import onnx.parser
import pytest

import topi.onnx
from genericfunc import Target


def run(op_type, *inputs, outputs=None, **attributes):
    with Target("reference"):
        return list(map(np.asarray, topi.onnx.dispatch(op_type, inputs, attributes, num_outputs=outputs)))


@pytest.mark.parametrize("x", [np.zeros((2, 3)), np.zeros((2, 0)), np.array([np.nan, -0.0, 2]), np.array(3)])
def test_non_zero_gives_a_row_for_each_axis(x):
    np.testing.assert_array_equal(run("NonZero", x)[0], np.argwhere(x).T, strict=True)


def test_compress_ignores_a_condition_past_the_end():
    assert run("Compress", np.arange(2), np.array([False, True, False]))[0].tolist() == [1]
    assert run("Compress", np.arange(2), np.array([False, True, True]))[0].tolist() == [1]


@pytest.mark.parametrize(
    ("x", "axis"),
    [
        (np.array([np.nan, 1, np.nan, -0.0, 0]), None),
        (np.zeros(0), None),
        (np.random.default_rng(0).integers(-1, 1, (5, 40)), 1),
        (np.random.default_rng(0).integers(0, 2, (9, 1, 3)).astype(bool), 0),
    ],
)
def test_unique_is_numpys(x, axis):
    found = run("Unique", x, outputs=4, **({} if axis is None else {"axis": axis}))
    for output, expected in zip(found, np.unique(x, True, True, True, axis), strict=True):
        np.testing.assert_array_equal(output, expected, strict=True)


def test_a_suppressed_box_suppresses_no_other():
    boxes = np.float32([[[0, 0, 1, 2], [0, 1, 1, 3], [1, 4, 0, 2], [5, 5, 5, 5]]])
    scores = np.float32([[[4, 3, 2, 1]]])
    assert run("NonMaxSuppression", boxes, scores, np.array(2**63 - 1))[0][:, 2].tolist() == [0, 2, 3]
    assert run("NonMaxSuppression", boxes, scores)[0].shape == (0, 3)


def test_one_program_serves_every_count():
    text = '<ir_version: 10, opset_import: ["": 21]> g (bool[40] x) => (int64[1, n] y) { y = NonZero(x) }'
    module = topi.compile(topi.onnx.load(onnx.parser.parse_model(text)), "reference")
    for count in range(40):
        assert np.asarray(module(np.arange(40) < count)).tolist() == [list(range(count))]
    assert not module._variants.hints


def test_weights_of_n_grams_follow_the_pool():
    pool = {"ngram_counts": [0, 1], "pool_int64s": [7, 7, 8], "ngram_indexes": [2, 0], "weights": [0.5, 10.0]}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
    x = np.int32([7, 7, 8, 7])
    assert run("TfIdfVectorizer", x, mode="TFIDF", **pool, **lengths)[0].tolist() == [20, 0, 1.5]
    assert run("TfIdfVectorizer", x, mode="IDF", **pool, **lengths)[0].tolist() == [10, 0, 0.5]
