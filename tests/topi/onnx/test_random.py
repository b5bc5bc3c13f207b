import numpy as np
import pytest
from scipy import stats

import topi
from tests.topi.onnx.building import model, node, typed
from tests.topi.onnx.evaluating import compiled, outputs, result
from tools.onnx_cases import cases, check_distribution, outcome
from topi.onnx import InferenceError, load

MANY = np.zeros((100, 200), "float32")


@pytest.mark.parametrize(
    ("op_type", "attributes", "law"),
    [
        ("RandomNormal", {"mean": 3.0, "scale": 0.5}, stats.norm(3, 0.5)),
        ("RandomUniform", {"low": -2.0, "high": 6.0}, stats.uniform(-2, 8)),
    ],
)
def test_floats_have_their_distribution_and_type(op_type, attributes, law):
    shaped = result(op_type, shape=MANY.shape, seed=1.0, **attributes)
    like = result(f"{op_type}Like", MANY.astype("int8"), dtype=11, seed=2.0, **attributes)
    for drawn, dtype in (shaped, "float32"), (like, "float64"):
        assert (drawn.shape, drawn.dtype) == (MANY.shape, dtype)
        assert stats.kstest(drawn.ravel(), law.cdf).pvalue > 0.001


def test_a_shape_may_be_symbolic():
    module = compiled("RandomNormalLike", ["n", 3])
    assert [module(MANY[:rows, :3]).shape for rows in (1, 50)] == [(1, 3), (50, 3)]


def test_nodes_have_streams_of_their_own_unless_they_share_a_seed():
    seeds = {"a": {}, "b": {}, "c": {"seed": 0.5}, "d": {"seed": 0.5}, "e": {"seed": 0.25}}
    nodes = [node("RandomUniformLike", ["x"], [name], **seed) for name, seed in seeds.items()]
    module = topi.compile(load(model(nodes, [typed("x", [200])], list(seeds))), "reference")
    a, b, c, d, e = (each.tobytes() for each in module(MANY[0]))
    assert c == d and len({a, b, c, e}) == 4


def test_multinomial_draws_each_row_from_its_logits():
    chances = np.float32([[0.1, 0.2, 0.7], [0.5, 0.4, 0.1]])
    drawn = result("Multinomial", np.log(chances) + 3, sample_size=10_000, dtype=7, seed=1.0)
    assert (drawn.shape, drawn.dtype) == ((2, 10_000), "int64")
    assert abs((drawn[..., None] == np.arange(3)).mean(1) - chances).max() < 0.02


def test_dropout_in_training_scales_what_its_mask_keeps():
    stored = {"ratio": np.float32(0.75), "training": True}
    nodes = [node("Dropout", ["x", *stored], ["y", "mask"], seed=3)]
    module = topi.compile(load(model(nodes, [typed("x", MANY.shape)], ["y", "mask"], **stored)), "reference")
    for y, mask in module(MANY + 1), outputs("Dropout", MANY + 1, *stored.values(), count=2, seed=3):
        assert np.array_equal(y, 4 * mask) and abs(mask.mean() - 0.25) < 0.01


@pytest.mark.parametrize(
    ("op_type", "attributes", "words"),
    [
        ("RandomUniformLike", {"low": 2.0}, "above"),
        ("RandomNormalLike", {"dtype": 6}, "float"),
        ("Multinomial", {"dtype": 1}, "int32 or int64"),
        ("Multinomial", {"sample_size": -1}, "at least"),
    ],
)
def test_a_mistake_is_named(op_type, attributes, words):
    with pytest.raises(InferenceError, match=words):
        result(op_type, MANY, **attributes)


@pytest.mark.long
def test_a_case_that_stores_numpys_numbers_is_held_to_their_distribution(monkeypatch):
    assert outcome("test_bernoulli", "reference")[0] == "drawn"
    bernoulli = topi.random.bernoulli
    monkeypatch.setattr(topi.random, "bernoulli", lambda key, p: bernoulli(key, p * 0.8))
    with pytest.raises(AssertionError, match="another distribution"):
        check_distribution(cases()["test_bernoulli"], "reference")
