"""Attention in its several kinds, and rotary embeddings."""

import functools
import math

import numpy as np

from genericfunc import InvalidValueError
from schedules import te
from schedules.te.tensor import Size
from topi.core.shapes import same_size, written_alike
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.converters.control import Subgraph
from topi.onnx.converters.layout import padded_or_cropped
from topi.onnx.converters.recurrent import first_step
from topi.onnx.operands import as_dtype, check_shape, check_shapes, iota, ops, wide
from topi.onnx.registry import Outputs, register
from topi.onnx.tensors import dtype_of
from topi.ops.declaring import internal
from topi.ops.parameters import fits_within, one_of

heads_swapped = functools.partial(ops.permute_dims, axes=(0, 2, 1, 3))


def split_heads(x: Value, heads: int | None, name: str) -> Value:
    """From (batch, time, heads * features) to (batch, time, heads, features)."""
    if heads is None or heads < 1 or x.ndim != 3 or x.shape[2] % heads != 0:
        raise ShapeError(f"{name}={heads} must be positive, and divide the last of the 3 axes of {x.shape}.")
    return ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def joined_heads(x: Value) -> Value:
    return ops.reshape(x, (*x.shape[:2], x.shape[2] * x.shape[3]))


def repeated_heads(x: Value, heads: Size, axis: int) -> Value:
    """Repeats each head of `x` until there are `heads` of them."""
    if written_alike(few := x.shape[axis], heads):
        return x
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    spread = ops.broadcast_to(ops.expand_dims(x, axis + 1), (*before, few, heads // few, *after))
    return ops.reshape(spread, (*before, heads, *after))


def visible(lengths: Value | None, queries: Size, keys: Size, past: Size, left: int, right: int) -> Value:
    """Whether each key is within its sample's length, and in each query's window. A reach of -1 is no limit."""
    key, place, seen = ops.arange(keys), iota(queries, 0, 2), list[Value]()
    if lengths is None:
        place = place + past
    else:
        lengths = ops.expand_dims(lengths, (1, 2, 3))
        place, seen = place + lengths - queries, [key < lengths]
    seen += [place - key <= left] if left >= 0 else []
    seen += [key - place <= right] if right >= 0 else []
    return functools.reduce(ops.logical_and, seen)


def check_heads(q: Value, k: Value, v: Value) -> None:
    check_shapes("batch _ _ features, batch heads keys features, batch heads keys _", Q=q, K=k, V=v)
    if k.shape[1] < 1 or q.shape[1] % k.shape[1] != 0:
        raise ShapeError(f"The query's {q.shape[1]} heads must be a multiple of the key's {k.shape[1]}.")


def _hidden(mask: Value) -> float:
    return False if mask.dtype == bool else -math.inf


def checked_mask(mask: Value, shape: tuple[Size, ...], opset: int) -> Value:
    """The mask as bools or floats. From opset 24 its last axis may be short, which hides the other keys."""
    may_be_short = opset >= 24 and mask.ndim > 0
    fits = fits_within(mask.shape[:-1], shape[:-1]) if may_be_short else fits_within(mask.shape, shape)
    if not fits or (may_be_short and mask.shape[-1] > shape[-1]):
        raise ShapeError(f"A mask of shape {mask.shape} does not broadcast to the scores' {shape}.")
    mask = as_dtype(mask, np.float32) if mask.dtype.kind in "iu" else mask
    if not may_be_short:
        return ops.broadcast_to(mask, (*mask.shape[:-1], shape[-1]))
    sides = [*[(0, 0)] * (mask.ndim - 1), (0, shape[-1] - mask.shape[-1])]
    return padded_or_cropped(mask, sides, _hidden(mask))


def scores_of(
    q: Value, k: Value, mask: Value | None, scale: float | None, softcap: float, stage: int
) -> Value:
    """The scores as they are (stage 0), capped (1), masked (2), or as weights (3)."""
    factor = 1 / math.sqrt(max(int(q.shape[3]), 1)) if scale is None else scale
    scores = ops.matmul(wide(q) * factor, repeated_heads(wide(k), q.shape[1], 1).mT)
    if stage >= 1 and softcap:
        scores = ops.tanh(scores / softcap) * softcap
    if stage >= 2 and mask is not None:
        is_flag = mask.dtype == bool
        scores = ops.where(mask, scores, -math.inf) if is_flag else scores + as_dtype(mask, scores.dtype)
    if stage < 3:
        return scores
    return ops.where(ops.all(ops.equal(scores, -math.inf), -1, keepdims=True), 0, ops.softmax(scores))


def attended(q: Value, k: Value, v: Value, mask: Value | None, **options: float | None) -> Value:
    is_grouped = not written_alike(q.shape[1], k.shape[1])
    return ops.scaled_dot_product_attention(q, k, v, mask, enable_gqa=is_grouped, **options)


@register("Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    opset: int,
    outputs: int | None,
) -> Outputs:
    if min(left_window_size, right_window_size) < -1 or qk_matmul_output_mode not in range(4):
        raise InvalidValueError("A window's size is at least -1, and 'qk_matmul_output_mode' is 0 to 3.")
    if (past_key is None) != (past_value is None) or (past_key is not None and lengths is not None):
        raise InvalidValueError("'past_key' and 'past_value' come together, and without 'nonpad_kv_seqlen'.")
    softcap = softcap if softcap > 0 else 0.0
    if is_packed := q.ndim == 3:
        q = heads_swapped(split_heads(q, q_num_heads, "q_num_heads"))
        k, v = (heads_swapped(split_heads(packed, kv_num_heads, "kv_num_heads")) for packed in (k, v))
    check_heads(q, k, v)
    batch, heads, queries, _ = q.shape
    check_shape(lengths, (batch,), "nonpad_kv_seqlen")
    past = 0
    if past_key is not None:
        k, v, past = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2), past_key.shape[2]
    present, dtype, keys = (k, v), q.dtype, k.shape[2]
    if softmax_precision is not None and dtype_of(softmax_precision) == np.float64:
        q, k = as_dtype(q, np.float64), as_dtype(k, np.float64)  # Anything less is met by float32.

    mask = None if mask is None else checked_mask(mask, (batch, heads, queries, keys), opset)
    is_windowed = lengths is not None or max(left_window_size, right_window_size) >= 0
    if is_windowed or (is_causal and (past_key is not None or outputs == 4)):
        seen = visible(lengths, queries, keys, past, left_window_size, 0 if is_causal else right_window_size)
        is_causal = 0
        mask = seen if mask is None else ops.where(seen, mask, _hidden(mask))
    options = {"softcap": softcap} if softcap else {}
    y = attended(q, k, v, mask, is_causal=bool(is_causal), scale=scale, **options)
    results = [as_dtype(joined_heads(heads_swapped(y)) if is_packed else y, dtype), *present]
    if outputs == 4:
        results.append(as_dtype(scores_of(q, k, mask, scale, softcap, qk_matmul_output_mode), dtype))
    return results[: outputs or 1]


def _modified(x: Value, subgraph: Subgraph | None, name: str) -> Value:
    if subgraph is None:
        return x
    found: list[Value] = subgraph(x)
    if len(found) != 1 or found[0].dtype != x.dtype:
        raise ShapeError(f"{name!r} must give one array of {x.dtype}.")
    check_shape(found[0], x.shape, name)
    return found[0]


@register("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Value,
    k: Value,
    v: Value,
    *,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Value:
    check_heads(q, k, v)
    if score_mod is None and prob_mod is None and softmax_precision is None:
        return attended(q, k, v, None, scale=scale)
    scores = scores_of(q, k, None, scale, 0, 0)
    precision = scores.dtype if softmax_precision is None else dtype_of(softmax_precision)
    weights = ops.softmax(_modified(as_dtype(scores, precision), score_mod, "score_mod"))
    weights = wide(_modified(weights, prob_mod, "prob_mod"))
    return as_dtype(ops.matmul(weights, repeated_heads(wide(v), q.shape[1], 1)), q.dtype)


@register("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = x if x.ndim == 4 else split_heads(x, num_heads, "num_heads")
    batch, steps, features = x.shape[0], x.shape[-2], heads.shape[3]
    turned = rotary_embedding_dim or features
    if turned % 2 != 0 or turned < 0 or turned > features:
        raise ShapeError(f"It rotates an even number of a head's {features} features, not {turned}.")
    half = turned // 2
    check_shape(sin, cos.shape, "sin_cache")
    if positions is not None:
        cos, sin = ops.take(cos, positions, 0), ops.take(sin, positions, 0)
    if cos.ndim != 3 or not same_size(cos.shape[2], half) or not fits_within(cos.shape[:2], (batch, steps)):
        raise ShapeError(f"The caches must give angles of shape {(batch, steps, half)}, not {cos.shape}.")
    cos, sin = (wide(ops.expand_dims(cache, 1 if x.ndim == 4 else 2)) for cache in (cos, sin))
    halves = (slice(0, turned, 2), slice(1, turned, 2)) if interleaved else (slice(half), slice(half, turned))
    first, second = (wide(heads[..., part]) for part in halves)
    parts = [as_dtype(cos * first - sin * second, x.dtype), as_dtype(sin * first + cos * second, x.dtype)]
    if interleaved:
        parts = [ops.reshape(ops.stack(parts, -1), (*heads.shape[:3], turned))]
    if not written_alike(turned, features):
        parts.append(heads[..., turned:])
    y = ops.concat(parts, -1) if parts[1:] else parts[0]
    return y if x.ndim == 4 else joined_heads(y)


@internal
def _linear_attention_states(
    key: te.Tensor, value: te.Tensor, start: te.Tensor, kept: te.Tensor | None, rate: te.Tensor | None
) -> tuple[te.Tensor, te.Tensor]:
    """The state after each token, as (batch, time, heads, keys, values), and the last.

    `key`, `value` and `kept`, the share of each row that survives a step, are (batch, time, heads, features).
    """
    batch, steps, heads, width = key.shape
    state = te.placeholder((steps + 1, *start.shape), start.dtype, "state")

    def decayed(t: te.Expr, b: te.Expr, h: te.Expr, i: te.Expr, j: te.Expr) -> te.Expr:
        old = state(t - 1, b, h, i, j)
        return old if kept is None else old * kept(b, t - 1, h, i)

    def recall(t: te.Expr, b: te.Expr, h: te.Expr, j: te.Expr) -> te.Expr:
        i = te.reduce_axis((0, width), "i")
        return te.sum(decayed(t, b, h, i, j) * key(b, t - 1, h, i), axis=i)

    def following(t: te.Expr, b: te.Expr, h: te.Expr, i: te.Expr, j: te.Expr) -> te.Expr:
        change = value(b, t - 1, h, j)
        if rate is not None:
            change = rate(b, t - 1, h) * (change - recalled(t, b, h, j))
        return decayed(t, b, h, i, j) + key(b, t - 1, h, i) * change

    recalled = te.compute((steps + 1, batch, heads, value.shape[3]), recall, "recalled")
    states = te.scan(first_step(start), te.compute(state.shape, following, "new_state"), state)
    every = te.compute((batch, steps, *start.shape[1:]), lambda b, t, *at: states(t + 1, b, *at), "states")
    return every, te.compute(start.shape, lambda *at: states(steps, *at), "last")


@register("LinearAttention")
def linear_attention(
    q: Value,
    k: Value,
    v: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    chunk_size: int = 64,
    outputs: int | None,
) -> Outputs:
    """`chunk_size` is a hint that changes no result."""
    one_of(update_rule, ("linear", "gated", "delta", "gated_delta"), "update_rule")
    if ("gated" in update_rule, "delta" in update_rule) != (decay is not None, beta is not None):
        raise InvalidValueError(
            f"Gated rules alone take 'decay', and delta rules 'beta'. This is {update_rule!r}."
        )
    dtype, state_dtype, heads = q.dtype, q.dtype if past is None else past.dtype, v_num_heads or kv_num_heads
    q, k, v = (as_dtype(operand, np.float32) for operand in (q, k, v))
    q, k = split_heads(q, q_num_heads, "q_num_heads"), split_heads(k, kv_num_heads, "kv_num_heads")
    v, readers = split_heads(v, heads, "v_num_heads"), v_num_heads or q_num_heads
    if readers % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise ShapeError("The heads of either the query or the value may be a multiple of the key's.")
    (batch, steps, _, width), depth = q.shape, v.shape[3]
    check_shape(k, (batch, steps, kv_num_heads, width), "key")
    check_shape(v, (batch, steps, heads, depth), "value")
    check_shape(past, shape := (batch, heads, width, depth), "past_state")
    if decay is not None:
        decay = split_heads(as_dtype(decay, np.float32), heads, "v_num_heads")
        decay = ops.broadcast_to(ops.exp(decay), (batch, steps, heads, width))
    if beta is not None:
        beta = ops.broadcast_to(as_dtype(beta, np.float32), (batch, steps, heads))
    start = ops.zeros(shape, np.float32) if past is None else as_dtype(past, np.float32)
    states, last = _linear_attention_states(repeated_heads(k, heads, 2), v, start, decay, beta)
    asked = ops.reshape(repeated_heads(q, readers, 2), (batch, steps, heads, readers // heads, width))
    y = ops.matmul(asked, states) * (scale or 1 / math.sqrt(int(width)))
    y = as_dtype(ops.reshape(y, (batch, steps, readers * depth)), dtype)
    return (y, as_dtype(last, state_dtype), as_dtype(states, state_dtype))[: outputs or 2]
