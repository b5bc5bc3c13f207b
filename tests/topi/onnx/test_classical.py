"""Trees and label encoders."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import topi
from tests.topi.onnx.building import graph, node, typed
from tests.topi.onnx.evaluating import assert_close, result
from topi.onnx import InferenceError, load

ML = "ai.onnx.ml"
X = np.random.default_rng(1).choice(np.float32([1, 2, 3, 4, np.nan]), (37, 3))


def forest(trees=5, inner=7, targets=2):
    """Full trees with every mode, and with their nodes in the order of a walk, in which the reference reads sets."""
    rng, count = np.random.default_rng(0), trees * inner
    sides = {"true": np.zeros((2, count), int), "false": np.zeros((2, count), int)}
    leaves = iter(range(count + trees))

    def grow(root, size):
        for side, child in ("true", root + 1), ("false", root + 1 + size // 2):
            sides[side][:, root] = (next(leaves), 1) if size == 1 else (child, 0)
            if size > 1:
                grow(child, size // 2)

    for root in range(0, count, inner):
        grow(root, inner)
    modes = rng.permutation(count).astype("uint8") % 7
    sets = [[*rng.choice([1, 2, 3, 4], 1 + at % 3), np.nan] for at in range((modes == 6).sum())]
    return {
        "tree_roots": list(range(0, count, inner)),
        "nodes_featureids": rng.integers(0, 3, count).tolist(),
        "nodes_modes": modes,
        "nodes_splits": rng.integers(1, 5, count).astype("float32"),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, count).tolist(),
        "membership_values": np.concatenate(sets).astype("float32"),
        **{f"nodes_{side}nodeids": rows[0].tolist() for side, rows in sides.items()},
        **{f"nodes_{side}leafs": rows[1].tolist() for side, rows in sides.items()},
        "leaf_targetids": rng.integers(0, targets, count + trees).tolist(),
        "leaf_weights": rng.normal(size=count + trees).astype("float32"),
        "n_targets": targets,
    }


def as_model(attributes):
    given = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
    }
    body = graph([node("TreeEnsemble", ["x"], ["y"], domain=ML, **given)], [typed("x", ["n", 3])])
    return helper.make_model(body, opset_imports=[helper.make_opsetid(ML, 5)])


def expected_of(attributes):
    (scores,) = ReferenceEvaluator(as_model(attributes)).run(None, {"x": X})
    return np.where(abs(scores) > 1e30, 0, scores)  # Its start for a minimum stays where no leaf gives.


def trees(**attributes):
    return result("TreeEnsemble", X, domain=ML, opset=5, **attributes)


@pytest.mark.parametrize(("function", "targets"), [(0, 2), (1, 1), (1, 2), (2, 3), (3, 3)])
def test_trees_agree_with_the_reference(function, targets):
    attributes = forest(targets=targets) | {"aggregate_function": function}
    assert_close(trees(**attributes), expected_of(attributes))


@pytest.mark.long
def test_trees_run_on_every_target_with_any_number_of_rows(target):
    module = topi.compile(load(as_model(forest())))
    for rows in 37, 1, 0:
        assert_close(module(X[:rows]), expected_of(forest())[:rows])


def test_scores_are_transformed():
    attributes = forest(targets=6)
    weights = np.exp(scores := expected_of(attributes))
    assert_close(trees(**attributes, post_transform=1), weights / weights.sum(1, keepdims=True))
    assert_close(trees(**attributes, post_transform=2), weights / (1 + weights))
    weights *= scores != 0
    assert_close(trees(**attributes, post_transform=3), weights / weights.sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"nodes_truenodeids": [0] * 35}, "cycle"),
        ({"nodes_falsenodeids": [99] * 35}, "99, which is out of range"),
        ({"nodes_featureids": [3] * 35}, "nodes_featureids"),
        ({"leaf_targetids": [0]}, "40 elements"),
        ({"membership_values": np.float32([1])}, "5 sets"),
        ({"aggregate_function": 4}, "0 to 3"),
    ],
)
def test_a_malformed_tree_is_named(changes, words):
    with pytest.raises(InferenceError, match=words):
        trees(**forest() | changes)


def encoded(x, **attributes):
    return result("LabelEncoder", x, domain=ML, opset=4, **attributes)


@pytest.mark.parametrize("count", [0, 1, 2, 7, 100])
def test_labels_are_looked_up_and_the_last_of_a_repeated_key_wins(count):
    keys, x = np.random.default_rng(0).integers(-40, 40, count), np.arange(-50, 50).reshape(4, 25)
    table = {key: place for place, key in enumerate(keys.tolist())}
    found = encoded(x, keys_tensor=keys, values_tensor=np.arange(count, dtype="int16"))
    assert found.dtype == "int16" and found.tolist() == [
        [table.get(key, -1) for key in row] for row in x.tolist()
    ]


def test_nan_is_a_key_and_the_default_may_be_given():
    x, keys = np.float32([np.nan, 2, 3, -np.inf]), [3.0, np.nan, -np.inf]
    assert encoded(x, keys_floats=keys, values_int64s=[5, 6, 7], default_int64=9).tolist() == [6, 9, 5, 7]
    found = encoded(x, keys_floats=[2.0], values_floats=[0.5], default_tensor=np.float32([4]))
    assert found.dtype == "float32" and found.tolist() == [4, 0.5, 4, 4]


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"keys_int64s": [1], "values_int64s": [1, 2]}, "a value for each"),
        ({"keys_floats": [1.0], "values_int64s": [1]}, "float32"),
        ({"keys_int64s": [1]}, "exactly one"),
    ],
)
def test_a_malformed_encoder_is_named(attributes, words):
    with pytest.raises(InferenceError, match=words):
        encoded(np.arange(3), **attributes)
