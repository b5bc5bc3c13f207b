"""The rules of norms and of attention. They compute the statistics and the weights again, and keep none."""

import functools
import math
from collections.abc import Callable

import numpy as np

from topi.autodiff.rules.arranging import numbered
from topi.autodiff.rules.reductions import of_shares, shares
from topi.autodiff.rules.table import Gradients, ops, rule, wide
from topi.autodiff.vjp import unbroadcast
from topi.methods import Methods
from topi.ops.normalisation import HUGE, LEAST_NORMAL, SHRINKING
from topi.ops.parameters import listed
from topi.ops.rows import deviations


def _standardised(
    g: Methods, x: Methods, axes: tuple[int, ...], eps: float | Methods, *, centred: bool = True
) -> tuple[Methods, Callable[[], Methods]]:
    """`x` normalised over `axes`, and a function for the gradient of `x`, where `g` is that of the first."""
    mean = functools.partial(ops.mean, axis=axes, keepdims=True)
    unit = None
    if x.dtype.name == "bfloat16" and x.size != 0:
        is_huge = ops.max(abs(x), axes, keepdims=True) > HUGE
        unit = ops.where(is_huge, np.float32(SHRINKING), 1)
        x, eps = x * unit, ops.where(is_huge, np.float32(LEAST_NORMAL), eps)
    x = deviations(wide(x), axes) if centred else wide(x)
    scale = 1 / ops.sqrt(mean(x * x) + eps)
    standard, scale = x * scale, scale if unit is None else scale * unit

    def of_input() -> Methods:
        return ((deviations(g, axes) if centred else g) - standard * mean(g * standard)) * scale

    return standard, of_input


def _last(x: Methods, shape: object) -> tuple[int, ...]:
    return tuple(range(x.ndim - len(listed(shape)), x.ndim))


@rule(ops.layer_norm)
def _layer_norm(
    g: Methods, y: Methods, x: Methods, shape: object, weight: Methods, bias: Methods, eps: float
) -> Gradients:
    g = wide(g)
    standard, of_input = _standardised(g if weight is None else g * weight, x, _last(x, shape), eps)
    return {"input": of_input, "weight": lambda: g * standard, "bias": g}


@rule(ops.rms_norm)
def _rms_norm(g: Methods, y: Methods, x: Methods, shape: object, weight: Methods, eps: float) -> Gradients:
    g = wide(g)
    eps = float(np.finfo(g.dtype).eps) if eps is None else eps
    scaled = g if weight is None else g * weight
    standard, of_input = _standardised(scaled, x, _last(x, shape), eps, centred=False)
    return {"input": of_input, "weight": lambda: g * standard}


def _by_channel(values: Methods | None, x: Methods) -> Methods | int:
    return 1 if values is None else ops.expand_dims(wide(values), tuple(range(1, x.ndim - 1)))


def _channel_totals(x: Methods) -> Methods:
    return ops.sum(wide(x), (0, *range(2, x.ndim)))


@rule(ops.group_norm)
def _group_norm(
    g: Methods, y: Methods, x: Methods, groups: int, weight: Methods, bias: Methods, eps: float
) -> Gradients:
    shape = (x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
    scaled = ops.reshape(wide(g) * _by_channel(weight, x), shape)
    standard, of_input = _standardised(scaled, ops.reshape(x, shape), (2,), eps)
    return {
        "input": lambda: ops.reshape(of_input(), x.shape),
        "weight": lambda: _channel_totals(g * ops.reshape(standard, x.shape)),
        "bias": lambda: _channel_totals(g),
    }


@rule(ops.batch_norm)
def _batch_norm(
    g: Methods,
    y: Methods,
    x: Methods,
    mean: Methods,
    var: Methods,
    weight: Methods,
    bias: Methods,
    training: bool,
    _: object,
    eps: float,
) -> Gradients:
    scaled = wide(g) * _by_channel(weight, x)
    if training:
        standard, of_input = _standardised(scaled, x, (0, *range(2, x.ndim)), eps)
        parts = {"input": of_input}
    else:
        scale = 1 / ops.sqrt(_by_channel(var, x) + eps)
        standard = (x - _by_channel(mean, x)) * scale
        parts = {
            "input": lambda: scaled * scale,
            "running_mean": lambda: -_channel_totals(scaled * scale),
            "running_var": lambda: _channel_totals(scaled * standard * scale * scale) * -0.5,
        }
    return parts | {"weight": lambda: _channel_totals(g * standard), "bias": lambda: _channel_totals(g)}


@rule(ops.scaled_dot_product_attention)
def _attention(
    g: Methods,
    y: Methods,
    q: Methods,
    key: Methods,
    value: Methods,
    mask: Methods | None,
    _: object,
    is_causal: bool,
    scale: float | None,
    is_shared: bool,
    softcap: float | None,
) -> Gradients:
    g, q, k, v = map(wide, (g, q, key, value))
    if is_shared:
        sharing = q.shape[-3] // k.shape[-3]
        k, v = ops.repeat(k, sharing, -3), ops.repeat(v, sharing, -3)

    def joined(heads: Methods, x: Methods) -> Methods:
        if not is_shared:
            return heads
        return ops.sum(ops.reshape(heads, (*heads.shape[:-3], x.shape[-3], sharing, *heads.shape[-2:])), -3)

    scale = (q.shape[-1] * 1.0) ** -0.5 if scale is None else scale
    scores = ops.matmul(q * scale, k.mT)
    if softcap is not None:
        squashed = ops.tanh(scores / softcap)
        scores = squashed * softcap
    if mask is not None:
        scores = ops.where(mask, scores, -math.inf) if mask.dtype.kind == "b" else scores + mask
    if is_causal:
        is_seen = ops.less_equal(numbered(g, (k.shape[-2],)), numbered(g, (q.shape[-2], 1)))
        scores = ops.where(is_seen, scores, -math.inf)
    weights = shares(scores, -1)
    of_scores = of_shares(unbroadcast(ops.matmul(g, v.mT), weights.shape), weights, scores, -1)
    of_products = of_scores if softcap is None else of_scores * (1 - squashed * squashed)
    return {
        "query": lambda: ops.matmul(of_products, k) * scale,
        "key": lambda: joined(ops.matmul(of_products.mT, q) * scale, key),
        "value": lambda: joined(ops.matmul(weights.mT, g), value),
        "attn_mask": of_scores,
    }
