"""ONNX Runtime's attention operators, and its rotary embedding."""

import math
from collections.abc import Sequence
from typing import Any

import topi
from genericfunc import InvalidValueError
from schedules import te
from schedules.generic.inlining import STORED
from schedules.te.tensor import COMPLAINT, Size
from topi.core.shapes import same_shape, written_alike
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.converters.attention import (
    attended,
    check_heads,
    checked_mask,
    heads_swapped,
    joined_heads,
    repeated_heads,
    rotary_embedding,
    scores_of,
    split_heads,
    visible,
)
from topi.onnx.converters.microsoft_layers import microsoft
from topi.onnx.errors import MissingKernelError
from topi.onnx.operands import as_dtype, check_shape, check_shapes, flat, iota, ops, wide, without_wrapping
from topi.onnx.registry import Outputs
from topi.ops.declaring import internal
from topi.ops.stages import made

_SHORT_MASKS = 24  # The opset from which a mask may leave out the last keys.


def _refuse(**inputs: Value | None) -> None:
    for name in (name for name, value in inputs.items() if value is not None):
        raise MissingKernelError(f"Its input {name!r} is not supported.")


def _together(**inputs: Value | None) -> None:
    if len({value is None for value in inputs.values()}) > 1:
        raise InvalidValueError(f"{' and '.join(map(repr, inputs))} come together.")


def _by_head(x: Value, heads: int, name: str = "num_heads") -> Value:
    """From (batch, time, heads * features) to (batch, heads, time, features)."""
    return heads_swapped(split_heads(x, heads, name))


def _padding(mask: Value, batch: Size, queries: Size, keys: Size) -> Value:
    """Whether each key is padding. The mask has flags, each sample's length, or its end and then its start."""
    if mask.ndim in (2, 3):
        mask = ops.expand_dims(mask, (1, 2) if mask.ndim == 2 else 1)
        return checked_mask(ops.less_equal(mask, 0), (batch, 1, queries, keys), 1)
    key = ops.arange(keys)
    if mask.ndim == 1 and written_alike(mask.shape[0], 2 * batch) and not written_alike(batch, 0):
        ends, starts = topi.unstack(ops.reshape(mask, (2, batch, 1, 1, 1)))
        return ops.logical_or(key >= ends, key < starts)
    if not same_shape(mask.shape, (batch,)):
        raise ShapeError(
            f"A mask has the shape {(batch,)}, {(2 * batch,)}, {(batch, keys)} or {(batch, queries, keys)}, "
            f"not {mask.shape}."
        )
    return ops.greater_equal(key, ops.expand_dims(mask, (1, 2, 3)))


def _masked_attention(
    q: Value,
    k: Value,
    v: Value,
    padding: Value | None,
    bias: Value | None,
    past: Size,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value]:
    """The result with its heads joined, and the scores. Padding lowers a score, and does not rule it out."""
    check_heads(q, k, v)
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    mask = None if bias is None else wide(checked_mask(bias, (batch, heads, queries, keys), 1))
    if padding is not None:
        lowered = as_dtype(_padding(padding, batch, queries, keys), wide(q).dtype)
        lowered = ops.where(lowered != 0, mask_filter_value, lowered)
        mask = lowered if mask is None else mask + lowered
    if unidirectional:
        seen = visible(None, queries, keys, past, -1, 0)
        mask = seen if mask is None else ops.where(seen, mask, -math.inf)
    y = joined_heads(heads_swapped(attended(q, k, v, mask, scale=scale or None)))
    return y, as_dtype(scores_of(q, k, mask, scale or None, 0, 2), q.dtype)


def self_attention(
    projected: Value,
    padding: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    outputs: int | None,
    **options: Any,
) -> Outputs:
    """`projected` has the queries, the keys and the values side by side. `past` has the keys above the values."""
    width = projected.shape[-1]
    sizes = qkv_hidden_sizes or (width // 3,) * 3
    if len(sizes) != 3 or sum(sizes) != width:
        raise ShapeError(
            f"The weights' {width} columns do not divide into queries, keys and values of {sizes}."
        )
    q, k, v = (_by_head(part, num_heads) for part in topi.split(projected, (sizes[0], sum(sizes[:2])), -1))
    if past is None:
        y = _masked_attention(q, k, v, padding, bias, 0, **options)[0]
        return (y, ops.stack([k, v])) if outputs == 2 else y
    check_shapes("batch heads _ features, 2 batch heads _ features", key=k, past=past)
    present = ops.concat([past, ops.stack([k, v])], 3)
    return _masked_attention(q, present[0], present[1], padding, bias, past.shape[3], **options)[0], present


def check_plain(attributes: dict[str, Any]) -> None:
    """Takes out the attributes that must be 0."""
    for name in ("do_rotary", "past_present_share_buffer", "rotary_embedding_dim"):
        if value := attributes.pop(name, 0):
            raise MissingKernelError(f"Its converter does not take {name}={value!r}.")


@microsoft("Attention")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    padding: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    outputs: int | None,
    **attributes: Any,
) -> Outputs:
    check_plain(attributes)
    _refuse(past_sequence_length=past_sequence_length)
    check_shapes("_ _ inputs, inputs outputs, outputs", input=x, weights=weights, bias=bias)
    projected = ops.matmul(x, weights) if bias is None else ops.matmul(x, weights) + bias
    return self_attention(projected, padding, past, score_bias, outputs=outputs, **attributes)


@microsoft("MultiHeadAttention")
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    padding: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> Outputs:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    _together(past_key=past_key, past_value=past_value)
    if k is None:
        check_shapes(f"_ _ {num_heads} 3 _", query=q)
        q, k, v = map(joined_heads, topi.unstack(q, axis=3))
    elif v is None:
        check_shapes(f"_ _ {num_heads} 2 _", key=k)
        k, v = map(joined_heads, topi.unstack(k, axis=3))
    assert k is not None and v is not None
    are_cached = k.ndim == 4  # Such keys and values have had their bias.
    q = _by_head(q, num_heads)
    k, v = (x if are_cached else _by_head(x, num_heads) for x in (k, v))
    check_shapes("_ heads _ _, _ heads _ _, _ heads _ _", query=q, key=k, value=v)
    if bias is not None:
        width = num_heads * q.shape[3]
        check_shape(bias, (2 * width + num_heads * v.shape[3],), "bias")
        shifts = [ops.reshape(part, (num_heads, 1, -1)) for part in topi.split(bias, (width, 2 * width))]
        q = ops.add(q, shifts[0])
        k, v = (k, v) if are_cached else (ops.add(k, shifts[1]), ops.add(v, shifts[2]))
    past = 0
    if past_key is not None:
        k, v, past = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2), past_key.shape[2]
    y, scores = _masked_attention(q, k, v, padding, score_bias, past, **options)
    return y, k, v, scores


def _rotated(x: Value, cos: Value, sin: Value, positions: Value, interleaved: int, **options: int) -> Value:
    """The caches' width says how many features turn. `positions` has each token's place, or only the first's."""
    check_shapes("places half, places half", cos_cache=cos, sin_cache=sin)
    if positions.ndim < 2:
        check_shape(flat(positions), (1,), "position_ids")
        positions = ops.add(ops.reshape(positions, (1, 1)), iota(x.shape[-2], 1, 2))
    positions, turned = without_wrapping(positions, cos.shape[0]), 2 * cos.shape[1]
    return rotary_embedding(
        x, cos, sin, positions, interleaved=interleaved, rotary_embedding_dim=turned, **options
    )


@microsoft("RotaryEmbedding")
def rotary(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    check_shapes("_ _ _ ..., places half, places half", input=x, cos_cache=cos, sin_cache=sin)
    if rotary_embedding_dim:
        if not num_heads or rotary_embedding_dim % 2 or not 0 < rotary_embedding_dim <= 2 * cos.shape[1]:
            raise InvalidValueError(
                f"rotary_embedding_dim={rotary_embedding_dim} needs 'num_heads', and must be even and at most twice "
                f"the caches' width of {cos.shape[1]}."
            )
        cos, sin = (cache[:, : rotary_embedding_dim // 2] for cache in (cos, sin))
    heads = num_heads or x.shape[-1] // max(2 * cos.shape[1], 1)
    return _rotated(x, cos, sin, positions, interleaved, num_heads=heads)


@internal
def _all_equal(ends: te.Tensor, keys: Size) -> te.Tensor:
    """`ends`, once the kernel has found that each is `keys`."""
    complaint = "With a batch of 1 and a past of any length, 'seqlens_k' must count all of the past."
    gate = made("seqlens_k.gate", (1, *ends.shape), lambda _, b: ends(b), f"{COMPLAINT}{complaint}")
    return made("ends", ends.shape, lambda b: gate(te.if_then_else(ends(b) == keys, 0, 1), b), STORED)


def _appended(past: Value | None, new: Value, places: Value | None) -> Value:
    """Given `places`, a sample that is shorter than the cache has its new rows after its own last."""
    if past is None or places is None:
        return new if past is None else ops.concat([past, new], 2)
    rows = ops.broadcast_to(ops.expand_dims(places, (1, 3)), new.shape)
    return ops.scatter(ops.concat([past, new], 2), rows, new, 2)


def _with_sink(scores: Value, sinks: Value | None) -> Value:
    """The softmax, with one more score in each row's total: its head's sink, or 0."""
    check_shape(sinks, scores.shape[1:2], "head_sink")
    sink = 0 if sinks is None else ops.expand_dims(wide(sinks), (1, 2))
    peak = ops.maximum(ops.max(scores, -1, keepdims=True), sink)
    powers = ops.exp(scores - peak)
    return ops.divide(powers, ops.sum(powers, -1, keepdims=True) + ops.exp(sink - peak))


@microsoft("GroupQueryAttention")
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_places: Value,
    longest: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm: Value | None = None,
    k_norm: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> Outputs:
    """`longest` repeats what `last_places` says."""
    _refuse(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens)
    _together(key=k, value=v)
    _together(past_key=past_key, past_value=past_value)
    _together(q_norm_weight=q_norm, k_norm_weight=k_norm)
    if qk_output not in range(3) or local_window_size == 0 or (local_window_size > 0 and not causal):
        raise InvalidValueError(
            "'qk_output' is 0 to 2, and 'local_window_size' is -1, or positive if it is causal."
        )
    if k is None or v is None:
        heads = _by_head(q, num_heads + 2 * kv_num_heads, "num_heads + 2 * kv_num_heads")
        q, k, v = topi.split(heads, (num_heads, num_heads + kv_num_heads), 1)
    else:
        q, k, v = _by_head(q, num_heads), *(_by_head(x, kv_num_heads, "kv_num_heads") for x in (k, v))
    assert k is not None and v is not None
    check_heads(q, k, v)
    batch, _, queries, features = q.shape
    check_shape(k, (batch, kv_num_heads, queries, features), "key")
    check_shape(flat(last_places), (batch,), "seqlens_k")
    lengths = ops.add(as_dtype(flat(last_places), "int64"), 1)
    ends = ops.maximum(lengths, queries)  # Only a first prompt may have padding among its new rows.
    # A lone conversation only ever grows at the end, which a session can do in place.
    only_grows = written_alike(batch, 1) and past_key is not None and type(past_key.shape[2]) is not int
    if past_key is not None and only_grows:
        ends = _all_equal(ends, past_key.shape[2] + queries)
    places = ops.expand_dims(ends - queries, 1) + iota(queries, 1, 2)
    if q_norm is not None:
        q = ops.rms_norm(q, (features,), q_norm, eps=q_norm_epsilon or qk_norm_epsilon)
        k = ops.rms_norm(k, (features,), k_norm, eps=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cos is None or sin is None:
            raise InvalidValueError("do_rotary=1 needs 'cos_cache' and 'sin_cache'.")
        q, k = (
            _rotated(x, cos, sin, places if positions is None else positions, rotary_interleaved)
            for x in (q, k)
        )
    k, v = (_appended(*pair, None if only_grows else places) for pair in ((past_key, k), (past_value, v)))
    keys = k.shape[2]
    seen = ops.less(ops.arange(keys), ops.expand_dims(lengths, (1, 2, 3)))
    if causal:
        seen = ops.logical_and(seen, visible(ends, queries, keys, 0, max(local_window_size - 1, -1), 0))
    if bias is not None:
        bias = checked_mask(bias, (batch, num_heads, queries, keys), _SHORT_MASKS)
    mask = seen if bias is None else ops.where(seen, bias, -math.inf)
    scored = q, k, mask, scale or None, softcap
    if smooth_softmax == 1 or sinks is not None:
        weights = _with_sink(scores_of(*scored, 2), sinks)
        y = as_dtype(ops.matmul(weights, repeated_heads(wide(v), num_heads, 1)), q.dtype)
    else:
        weights = scores_of(*scored, 3)
        y = attended(q, k, v, mask, scale=scale or None, **({"softcap": softcap} if softcap else {}))
    results = [joined_heads(heads_swapped(y)), k, v]
    if qk_output:
        results.append(
            as_dtype(ops.where(seen, scores_of(*scored, 2), 0) if qk_output == 1 else weights, q.dtype)
        )
    return results
