"""Each graph is proved for a symbolic batch and for a fixed one, and each proof is held against NumPy."""

import gc
import weakref

import numpy as np
import pytest

import topi
from genericfunc import Target
from schedules import te
from topi.graph.batching.independence import Outline

RANDOM = np.random.default_rng(0)
X, W, FILTERS = (RANDOM.standard_normal(each, "f") for each in [(8, 4, 6), (6, 6), (3, 1, 3, 3)])


def attention(x):
    n = x.shape[0]
    heads = topi.reshape(topi.permute_dims(topi.reshape(x @ W, (n, 4, 2, 3)), (0, 2, 1, 3)), (n * 2, 4, 3))
    mixed = topi.softmax(heads @ topi.matrix_transpose(heads)) @ heads
    joined = topi.permute_dims(topi.reshape(mixed, (n, 2, 4, 3)), (0, 2, 1, 3))
    return topi.layer_norm(topi.reshape(joined, (n, 4, 6)) + x, 6)


def time_first(x):
    flat = topi.reshape(topi.permute_dims(x, (1, 0, 2)), (-1, 6)) @ W
    return topi.permute_dims(topi.reshape(flat, (4, -1, 3)), (1, 0, 2))


def indices(x):
    return topi.argmax(x, axis=2)


def by_number(x, shift=0):
    """As exported transformers look up their masks."""
    places = (topi.arange(x.shape[0])[:, None] + shift) * 24 + np.arange(0, 24, 6)
    return topi.take(topi.reshape(x, (-1,)), places)


def by_python(x):
    return te.extern(x.shape, [x], lambda ins, outs: np.copyto(*outs, *ins))


INDEPENDENT = {
    "layers": lambda x: topi.relu(x @ W) @ W,
    "convolution": lambda x: topi.reshape(
        topi.max_pool2d(topi.conv2d(x[:, None], FILTERS, padding=1), 2), (x.shape[0], -1)
    ),
    "attention": attention,
    "time first": time_first,
    "flattened": lambda x: topi.reshape(x, (-1,)),
    "uneven fold": lambda x: topi.reshape(topi.reshape(x, (-1, 8)) * 2, (-1, 4, 6)),
    "batch last": lambda x: topi.permute_dims(x, (2, 1, 0)),
    "embedding": lambda x: topi.take(W, indices(x), axis=0),
    "gather": lambda x: topi.take_along_axis(x, indices(x)[..., None], axis=2),
    "scatter": lambda x: topi.scatter(topi.zeros((x.shape[0], 6)), indices(x), x[..., 0], 1, reduce="sum"),
    "looked up by the row's number": by_number,
    "class token": lambda x: topi.concat([topi.broadcast_to(W[0], (x.shape[0], 1, 6)), x], axis=1),
    "positions in a row": lambda x: x + topi.arange(6, dtype="float32"),
    "running sum": lambda x: topi.cumulative_sum(x, axis=1),
    "sorted": lambda x: topi.topk(x, 2)[0],
    "repeated": lambda x: topi.repeat(x, 2, axis=0),
    "ones": lambda x: topi.ones((x.shape[0], 2)),
}
DEPENDENT = {
    "mean": lambda x: x - topi.mean(x, axis=0),
    "softmax": lambda x: topi.softmax(x, axis=0),
    "max": lambda x: x / topi.max(x),
    "matmul": lambda x: (x[:, 0] @ x[:, 0].T) @ x[:, 0],
    "flip": lambda x: topi.flip(x, axis=0),
    "roll": lambda x: topi.roll(x, 1, axis=0),
    "cumulative_sum": lambda x: topi.cumulative_sum(x, axis=0),
    "sort": lambda x: topi.sort(x, axis=0),
    "tril": lambda x: topi.tril(x[:, 0]),
    "take": lambda x: topi.take(x, indices(x)[:, 0], axis=0),
    "scatter": lambda x: topi.scatter(x[..., 0], indices(x), x[..., 1], 0),
    "concat": lambda x: topi.concat([x, x]),
    "pad": lambda x: topi.pad(x, ((1, 0), (0, 0), (0, 0))),
    "reshape": lambda x: topi.reshape(topi.permute_dims(x, (1, 0, 2)), (-1, 6)),
    "arange|add": lambda x: x + topi.arange(x.shape[0], dtype="float32")[:, None, None],
    "arange|take": lambda x: by_number(x, -1),
    "arange|add|astype": lambda x: x[:, 0, 0] + topi.arange(x.shape[0]),
    "by_python": topi.operator(by_python),
}
sizes = pytest.mark.parametrize("size", [te.var("n"), 4], ids=["symbolic", "fixed"])


def batchings(function, *shapes):
    return Outline(topi.capture(function, *map(te.placeholder, shapes))).batchings()


@sizes
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_proved_so(name, size):
    function = INDEPENDENT[name]
    (found,) = batchings(function, (size, 4, 6))
    axes, problem = found.axes, found.problem
    assert problem is None
    with Target("reference"):
        parts = np.concatenate([function(X[:4]), function(X[4:])], *axes)
        np.testing.assert_allclose(parts, function(X), atol=1e-5)


@sizes
@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_are_refused_with_the_nodes_name(name, size):
    (found,) = batchings(DEPENDENT[name], (size, 4, 6))
    assert any(f"the node '{each}" in found.problem for each in name.split("|"))


def test_the_number_of_rows_may_not_be_used():
    n = te.var("n")
    assert "divide" in batchings(lambda x: x / x.shape[0], (n, 4))[0].problem
    assert "sum" in batchings(lambda x: x * topi.sum(topi.ones((x.shape[0],))), (n, 4))[0].problem
    assert "the input 'y'" in batchings(lambda x, y: x + y.T, (n, 4), (4, n))[0].problem


def test_other_sizes_may_be_symbolic():
    def folded(x):
        n, length, _ = x.shape
        flat = topi.reshape(x, (n * length, 6)) @ W
        return topi.softmax(topi.reshape(flat, (n, length, 6)), axis=1) / length

    assert batchings(folded, (te.var("n"), te.var("length"), 6))[0].axes == (0,)


def test_a_constant_of_a_fixed_batchs_size_must_be_the_same_for_each_row():
    assert batchings(lambda x: x + np.tile(W[0], (6, 1)), (6, 6))[0].problem is None
    assert "add" in batchings(lambda x: x + W, (6, 6))[0].problem


def test_a_weight_may_have_a_fixed_batchs_size():
    found = {each.inputs: each.problem for each in batchings(lambda x, w: x @ w, (6, 6), (6, 6))}
    assert found["x",] is None and "matmul" in found["x", "w"]


def test_an_outline_keeps_no_weights_alive():
    graph = topi.capture(lambda x: topi.relu(x @ W), te.placeholder((te.var("n"), 6)))
    outline, weights = Outline(graph), weakref.ref(graph.nodes[0].inputs[1].constant)
    del graph
    gc.collect()
    assert weights() is None and outline.batchings()[0].problem is None
