"""Recurrent layers and attention."""

import numpy as np
import pytest

import topi
from genericfunc import Target
from tests.topi.onnx.building import model, node, typed
from tests.topi.onnx.evaluating import NEWEST, since
from tests.topi.onnx.test_windows import close, normal
from topi.onnx import InferenceError, dispatch, load


@pytest.fixture(autouse=True)
def _on_reference():
    with Target("reference"):
        yield


@pytest.mark.parametrize(("kind", "order"), [("RNN", [0]), ("GRU", [1, 0, 2]), ("LSTM", [0, 3, 1, 2])])
def test_both_directions_stop_at_each_length_as_in_pytorch(torch, kind, order):
    layer, packing = (
        getattr(torch.nn, kind)(3, 4, bidirectional=True).requires_grad_(False),
        torch.nn.utils.rnn,
    )

    def gates(name):
        sides = (getattr(layer, f"{name}_l0{side}").chunk(len(order)) for side in ("", "_reverse"))
        return np.stack([np.concatenate([side[at] for at in order]) for side in sides])

    options = {"linear_before_reset": 1} if kind == "GRU" else {}
    call = node(
        kind, ["x", "w", "r", "b", "n"], ["y", "h"], direction="bidirectional", hidden_size=4, **options
    )
    inputs = [typed("x", ["time", "batch", 3]), typed("n", ["batch"], "int32")]
    b = np.concatenate([gates("bias_ih"), gates("bias_hh")], 1)
    proto = model([call], inputs, ["y", "h"], w=gates("weight_ih"), r=gates("weight_hh"), b=b)
    module = topi.compile(load(proto), "reference")
    for lengths in ([5, 3, 1], [2]):
        x = normal(lengths[0], len(lengths), 3)
        packed, last = layer(packing.pack_padded_sequence(torch.from_numpy(x), lengths))
        y, h = module(x, np.array(lengths, "int32"))
        close(y.transpose(0, 2, 1, 3).reshape(*x.shape[:2], 8), packing.pad_packed_sequence(packed)[0])
        close(h, last[0] if kind == "LSTM" else last)
    with pytest.raises(IndexError):
        module(x, np.array([3], "int32"))


def test_activations_take_their_parameters_in_turn_after_the_clip():
    x, w = np.array([[[-3], [0.5]]], "f"), np.ones((2, 1, 1), "f")
    attributes = {
        "activations": ["LeakyRelu", "Affine"],
        "activation_alpha": [0.5, 2.0],
        "activation_beta": [1.0],
    }
    (y,) = dispatch(
        "RNN", [x, w, w], {**attributes, "direction": "bidirectional", "clip": 2.0}, num_outputs=1
    )
    assert y.ravel().tolist() == [-1, 0.5, -3, 2]
    with pytest.raises(InferenceError, match="softsign"):
        dispatch("RNN", [x, w[:1], w[:1]], {"activations": ["Softsing"]})


def test_an_empty_sequence_leaves_the_state():
    h = normal(1, 2, 4)
    y, last = dispatch(
        "GRU", [normal(0, 2, 3), normal(1, 12, 3), normal(1, 12, 4), None, None, h], num_outputs=2
    )
    assert y.shape == (0, 1, 2, 4) and np.array_equal(last, h)


@pytest.mark.parametrize(
    "options", [{}, {"softcap": 2.0}, pytest.param({"left_window_size": 1}, marks=since(25))]
)
def test_attention_with_a_symbolic_cache_agrees_with_one_pass(options):
    options = {"is_causal": 1, "q_num_heads": 4, "kv_num_heads": 2, **options}
    call = node("Attention", ["q", "k", "k", "", "past", "past"], ["y", "keys", "values"], **options)
    inputs = [typed("q", ["n", "new", 8]), typed("k", ["n", "new", 4]), typed("past", ["n", 2, "old", 2])]
    module = topi.compile(load(model([call], inputs, ["y", "keys"], opset=NEWEST)), "reference")
    q, k, past = normal(2, 6, 8), normal(2, 6, 4), normal(2, 2, 0, 2)
    (whole,) = dispatch("Attention", [q, k, k], options)
    for part in (slice(3), slice(3, 4), slice(4, 6)):
        y, past = module(q[:, part], k[:, part], past)
        close(y, whole[:, part])


def test_a_narrow_mask_broadcasts_in_opset_23_and_is_padded_later():
    q, v, mask = np.zeros((1, 1, 1, 2), "f"), normal(1, 1, 3, 2), np.ones((1, 1), bool)
    close(dispatch("Attention", [q, v, v, mask], opset=23)[0], v.mean(2, keepdims=True))
    close(dispatch("Attention", [q, v, v, mask], opset=24)[0], v[:, :, :1])


def test_rotary_embeddings_turn_pairs_and_check_positions():
    x, angles = normal(1, 2, 3, 4), normal(5, 2)
    caches, positions = [np.cos(angles), np.sin(angles)], np.array([[4, 0, 2]])
    (y,) = dispatch("RotaryEmbedding", [x, *caches, positions], {"interleaved": 1})
    close(y, (x.view("complex64") * np.exp(1j * angles[positions[0]])).view("f"))
    with pytest.raises(IndexError):
        dispatch("RotaryEmbedding", [x, *caches, positions + 1])


@since(27)
def test_linear_attention_of_a_symbolic_length_is_causal_attention_with_no_softmax():
    call = node("LinearAttention", ["x"] * 3, ["y", "s"], q_num_heads=1, kv_num_heads=1, update_rule="linear")
    module = topi.compile(load(model([call], [typed("x", ["n", "time", 4])], opset=27)), "reference")
    for x in (normal(2, 5, 4), normal(1, 1, 4)):
        close(module(x), np.tril(x @ x.mT) @ x / 2)
