"""ONNX Runtime's attention operators, held against ONNX Runtime."""

import numpy as np
import pytest

import topi
from tests.topi.onnx.against_onnxruntime import (
    agrees,
    assert_agree,
    compiled,
    integers,
    normal,
    one_node,
    refused,
    theirs,
)
from tests.topi.onnx.building import typed
from topi.onnx import InferenceError, MissingKernelError, load

MASKS = {
    "none": lambda keys: None,
    "lengths": lambda keys: np.int32([keys, 2]),
    "ends and starts": lambda keys: np.int32([keys, 3, 1, 0]),
    "flags": lambda keys: np.int32(np.arange(keys) < [[keys], [2]]),
    "flags for each query": lambda keys: (
        integers(2, 3, keys, dtype="int32", below=2) | (np.arange(keys) == 0)
    ),
}
GROUPED_AXES = {**dict.fromkeys((0, 1, 2, 9), "batch time"), 3: "batch _ past", 4: "batch _ past", 5: "batch"}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("past", "unidirectional"), [(0, 0), (0, 1), (4, 1)])
@pytest.mark.long
def test_attention_with_its_projection(mask, past, unidirectional):
    inputs = (
        normal(2, 3, 8),
        normal(8, 24),
        normal(24),
        MASKS[mask](past + 3),
        normal(2, 2, 2, past, 4) if past else None,
    )
    axes = {0: "batch time", 4: "_ batch _ past"} if mask == "none" else {}
    agrees(
        "Attention", *inputs, num_heads=2, unidirectional=unidirectional, outputs=1 + bool(past), axes=axes
    )


def test_attention_with_other_sizes_and_a_bias_on_its_scores():
    inputs = normal(2, 3, 8), normal(8, 28), normal(28), MASKS["flags"](3), None, normal(1, 2, 3, 3)
    agrees("Attention", *inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 12], scale=0.3, mask_filter_value=-2.0)
    agrees("Attention", normal(2, 3, 8), normal(8, 24), normal(24), num_heads=2, outputs=2)


@pytest.mark.parametrize(("dtype", "scales", "past"), [("int8", (), 0), ("uint8", (24,), 4)])
def test_quantised_attention(dtype, scales, past):
    weight, zero = integers(8, 24, dtype=dtype, below=60), integers(*scales, dtype=dtype, below=60)
    steps = np.float32(0.01), np.full(scales, 0.02, "float32")
    cache = normal(2, 2, 2, past, 4) if past else None
    inputs = (
        integers(2, 3, 8),
        weight,
        normal(24),
        *steps,
        MASKS["flags"](past + 3),
        np.uint8(120),
        zero,
        cache,
    )
    agrees("QAttention", *inputs, num_heads=2, unidirectional=int(past > 0), outputs=1 + bool(past))


@pytest.mark.parametrize("mask", ["none", "lengths", "flags", "flags for each query"])
@pytest.mark.parametrize(("past", "keys", "unidirectional"), [(0, 5, 0), (0, 3, 1), (4, 3, 1), (4, 3, 0)])
@pytest.mark.long
def test_multi_head_attention(mask, past, keys, unidirectional):
    caches = normal(2, 2, 2, past, 4) if past else ()
    inputs = (
        normal(2, 3, 8),
        *normal(2, 2, keys, 8),
        normal(24),
        MASKS[mask](past + keys),
        normal(2, 1, 3, past + keys),
    )
    agrees("MultiHeadAttention", *inputs, *caches, num_heads=2, unidirectional=unidirectional, outputs=3)


def test_multi_head_attention_in_its_other_layouts():
    axes = {0: "batch time", 1: "batch _ keys", 2: "batch _ keys"}
    agrees("MultiHeadAttention", normal(2, 3, 8), *normal(2, 2, 2, 5, 4), normal(24), num_heads=2, axes=axes)
    agrees("MultiHeadAttention", normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 12), num_heads=2, scale=0.1)
    inputs = *normal(3, 2, 3, 8), *[None] * 3, *normal(2, 2, 2, 4, 4)
    model, feed = one_node("MultiHeadAttention", inputs, num_heads=2, outputs=4)
    model.graph.output[3].CopyFrom(typed("y3", None))
    assert_agree(compiled(model)(feed), theirs(model, feed))
    # ONNX Runtime takes packed operands only on a GPU.
    packed = normal(2, 3, 2, 3, 4)
    q, k, v = (packed[:, :, :, part].reshape(2, 3, 8) for part in range(3))
    expected = theirs(*one_node("MultiHeadAttention", [q, k, v], num_heads=2))
    for inputs in ([packed], [q, packed[:, :, :, 1:].copy()]):
        model, feed = one_node("MultiHeadAttention", inputs, num_heads=2)
        assert_agree(compiled(model)(feed), expected)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "half", "attributes"),
    [
        ((2, 3, 16), 4, {}),
        ((2, 2, 3, 8), 4, {}),
        ((2, 3, 16), 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embeddings(shape, half, attributes, interleaved):
    for places in (integers(2, 3, dtype="int64", below=9), np.int64([4])):
        inputs = normal(*shape), places, *normal(2, 9, half)
        agrees(
            "RotaryEmbedding",
            *inputs,
            interleaved=interleaved,
            axes={0: "batch"} | ({1: "batch"} if places.ndim > 1 else {}),
            **attributes,
        )


def grouped(batch, time, past, lengths=None, *, is_packed=False, half=8, extras=()):
    """Four heads of queries and two of keys, with 16 features each."""
    q, k, v = (normal(batch, time, 16 * heads) for heads in (4, 2, 2))
    operands = (np.concatenate([q, k, v], 2), None, None) if is_packed else (q, k, v)
    caches = (None, None) if past is None else normal(2, batch, 2, past, 16)
    total = (past or 0) + time
    last = np.int32(lengths or [total] * batch) - 1
    return [*operands, *caches, last, np.int32(total), *normal(2, 32, half), *extras]


@pytest.mark.parametrize(("batch", "time", "past"), [(2, 5, None), (2, 1, 6), (1, 3, 4)])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"do_rotary": 1, "scale": 0.1},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3},
        {"softcap": 2.0, "smooth_softmax": 1},
        {"causal": 0},
    ],
    ids=str,
)
@pytest.mark.long
def test_grouped_queries(batch, time, past, attributes):
    inputs = grouped(batch, time, past, is_packed="scale" in attributes)
    agrees("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **attributes)


@pytest.mark.parametrize("qk_output", [1, 2])
def test_grouped_queries_with_places_a_bias_and_sinks(qk_output):
    inputs = grouped(2, 1, 6, extras=(np.int64([[9], [3]]), normal(2, 1, 1, 7), normal(4)))
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "qk_output": qk_output}
    agrees("GroupQueryAttention", *inputs, outputs=4, **options)
    agrees("GroupQueryAttention", *grouped(2, 3, None), outputs=4, softcap=2.0, **options)


def test_grouped_queries_with_norms():
    """ONNX Runtime takes these only on a GPU, so it is given operands that have had them."""
    inputs, weights = grouped(2, 3, None), normal(2, 16)
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
    model, feed = one_node("GroupQueryAttention", [*inputs, *[None] * 5, *weights], **options)
    for place, weight in enumerate(weights):
        heads = inputs[place].reshape(2, 3, -1, 16)
        inputs[place] = (heads / np.sqrt((heads**2).mean(3, keepdims=True) + 1e-6) * weight).reshape(2, 3, -1)
    assert_agree(compiled(model)(feed), theirs(*one_node("GroupQueryAttention", inputs, **options)))


@pytest.mark.parametrize("kind", ["reference", pytest.param("cpu", marks=pytest.mark.long)])
def test_one_module_takes_a_ragged_prompt_and_then_its_tokens(kind):
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3, "axes": GROUPED_AXES}
    module = compiled(one_node("GroupQueryAttention", grouped(2, 5, 0), **options)[0], kind)
    lengths, caches = np.array([5, 2]), [normal(2, 2, 2, 0, 16)] * 2
    for time, past in ((5, 0), (1, 5), (1, 6)):
        model, feed = one_node("GroupQueryAttention", grouped(2, time, past, list(lengths)), **options)
        found = module(feed | dict(zip(("x3", "x4"), caches[0], strict=True)))
        expected = theirs(model, feed | dict(zip(("x3", "x4"), caches[1], strict=True)))
        for sample, length in enumerate(lengths):  # What lies past a sample's length is not specified.
            assert_agree(*([x[sample, ..., :length, :] for x in results] for results in (found, expected)))
        lengths, caches = lengths + 1, [found[1:], expected[1:]]


@pytest.mark.long
def test_the_cache_of_a_lone_conversation_grows_in_place():
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3, "axes": GROUPED_AXES}
    module = topi.compile(
        load(one_node("GroupQueryAttention", grouped(1, 5, 0), **options)[0], sizes={"batch": 1})
    )
    session, caches = module.start(carry={"y1": "x3", "y2": "x4"}), normal(2, 1, 2, 0, 16)
    for time, past in ((5, 0), (1, 5), (2, 6)):
        model, feed = one_node("GroupQueryAttention", grouped(1, time, past), **options)
        expected, *caches = theirs(model, feed | {"x3": caches[0], "x4": caches[1]})
        del feed["x3"], feed["x4"]
        assert_agree([np.asarray(session(**feed))], [expected])
    assert session._rooms.keys() == {"x3", "x4"}
    with pytest.raises(IndexError, match="'seqlens_k' must count all"):
        session(**feed)


def test_what_is_not_supported_is_refused():
    heads, inputs = {"num_heads": 4, "kv_num_heads": 2}, grouped(1, 1, 3)
    refused(
        MissingKernelError,
        "sliding_window_cache",
        "GroupQueryAttention",
        *inputs,
        sliding_window_cache=1,
        **heads,
    )
    refused(MissingKernelError, "k_scale", "GroupQueryAttention", *inputs, *[None] * 3, normal(1), **heads)
    refused(IndexError, "scatter", "GroupQueryAttention", *grouped(1, 1, 3, [9]), **heads)
    refused(
        MissingKernelError, "do_rotary", "Attention", normal(2, 3, 8), normal(8, 24), num_heads=2, do_rotary=1
    )
    refused(
        InferenceError,
        "A mask has",
        "MultiHeadAttention",
        *normal(3, 2, 3, 8),
        None,
        np.int32([1] * 8),
        num_heads=2,
    )
