"""What ONNX's node cases leave out of the network operators: uneven padding, symbolic sizes and mistakes."""

import numpy as np
import pytest

import topi
from tests.topi.onnx.building import model, node, typed
from tests.topi.onnx.evaluating import assert_close, compiled, drawn, outputs, result
from topi.onnx import InferenceError, load


@pytest.mark.parametrize(
    ("attributes", "pads"),
    [
        ({"pads": [0, 2, 1, 0]}, (2, 0, 0, 1)),
        ({"auto_pad": "SAME_UPPER"}, (0, 1, 0, 1)),
        ({"auto_pad": "SAME_LOWER"}, (1, 0, 1, 0)),
    ],
)
def test_a_convolution_with_uneven_padding_and_symbolic_sizes(torch, attributes, pads):
    x, w, functional = drawn(2, 4, 6, 8), drawn(6, 2, 3, 3), torch.nn.functional
    expected = functional.conv2d(functional.pad(torch.tensor(x), pads), torch.tensor(w), stride=2, groups=2)
    for shape in (x.shape, ["n", 4, "h", "w"]):
        assert_close(compiled("Conv", shape, w, strides=[2, 2], group=2, **attributes)(x), expected.numpy())


def test_a_convolution_and_its_norm_are_the_operators_that_passes_know():
    nodes = [node("Conv", ["x", "w"], ["h"], pads=[1] * 4), node("BatchNormalization", ["h", *"aaaa"], ["y"])]
    graph = load(model(nodes, [typed("x", ["n", 3, 8, 8])], w=drawn(4, 3, 3, 3), a=abs(drawn(4))))
    assert [call.operator for call in graph.nodes] == [topi.conv2d, topi.batch_norm]


def test_a_dilated_average_counts_only_the_taps_that_are_inside():
    x, window = np.arange(7, dtype="f")[None, None], {"kernel_shape": [3], "dilations": [2], "strides": [3]}
    assert_close(result("AveragePool", x, pads=[1, 1], ceil_mode=1, **window)[0, 0], [2, 4, 5])
    assert_close(
        result("AveragePool", x, pads=[1, 1], ceil_mode=1, count_include_pad=1, **window)[0, 0],
        [4 / 3, 4, 5 / 2],
    )


def test_a_layer_norm_is_exact_far_from_zero():
    x = drawn(3, 64) + 1000
    wide = x.astype(float)
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    assert_close(
        compiled("LayerNormalization", ["n", 64], np.ones(64, "f"), target="cpu")(x), expected, tolerance=1e-3
    )


def test_a_bidirectional_lstm_of_any_length(torch):
    peer, x = torch.nn.LSTM(3, 4, bidirectional=True).requires_grad_(False), drawn(5, 2, 3)

    def gates(name):
        both = [getattr(peer, f"{name}_l0{suffix}").numpy() for suffix in ("", "_reverse")]
        return np.stack([np.concat([np.split(weights, 4)[at] for at in (0, 3, 1, 2)]) for weights in both])

    weights = gates("weight_ih"), gates("weight_hh"), np.concat([gates("bias_ih"), gates("bias_hh")], 1)
    y = compiled("LSTM", ["length", "n", 3], *weights, hidden_size=4, direction="bidirectional")(x)
    assert_close(y.transpose(0, 2, 1, 3).reshape(5, 2, 8), peer(torch.tensor(x))[0].numpy())


def test_attention_with_shared_heads_and_symbolic_queries(torch):
    q, k, v = drawn(2, 4, 5, 8), drawn(2, 2, 6, 8), drawn(2, 2, 6, 4)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.tensor, (q, k, v)), enable_gqa=True
    )
    assert_close(compiled("Attention", [2, 4, "length", 8], k, v)(q), expected.numpy())


def test_dropout_passes_all_through_outside_training():
    y, mask = outputs("Dropout", x := drawn(3, 4), count=2)
    assert np.array_equal(y, x) and mask.all()
    assert np.array_equal(result("Dropout", x, np.float32(0.5), False), x)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: result("Conv", x, drawn(4, 2, 3, 3)),
        lambda x: result("Conv", x, drawn(4, 3, 3, 3), auto_pad="SOME"),
        lambda x: result("Conv", x, drawn(4, 3, 3, 3), strides=[0, 1]),
        lambda x: result("MaxPool", x, kernel_shape=[9, 9]),
        lambda x: result("BatchNormalization", x, *[drawn(4)] * 4),
    ],
)
def test_mistakes(call):
    with pytest.raises(InferenceError):
        call(drawn(1, 3, 5, 5))
