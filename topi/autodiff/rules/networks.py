"""The rules of norms and of attention. They compute the statistics and the weights again, and keep none."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import topi
from topi.autodiff.rules.arranging import numbered
from topi.autodiff.rules.precision import wide
from topi.autodiff.rules.reductions import of_shares, shares
from topi.autodiff.rules.table import Gradients, rule
from topi.autodiff.vjp import unbroadcast
from topi.methods import Methods
from topi.ops.normalisation import HUGE, LEAST_NORMAL, SHRINKING
from topi.ops.parameters import listed
from topi.ops.rows import deviations


def _standardised(
    g: Methods, x: Methods, axes: Sequence[int], eps: Any, *, centred: bool = True
) -> tuple[Any, Any]:
    """`x` normalised over `axes`, and a function for the gradient of `x`, where `g` is that of the first."""
    mean = functools.partial(topi.mean, axis=tuple(axes), keepdims=True)
    unit = None
    if x.dtype.name == "bfloat16" and x.size != 0:
        is_huge = topi.max(abs(x), tuple(axes), keepdims=True) > HUGE
        unit = topi.where(is_huge, np.float32(SHRINKING), 1)
        x, eps = x * unit, topi.where(is_huge, np.float32(LEAST_NORMAL), eps)
    x = deviations(wide(x), tuple(axes)) if centred else wide(x)
    scale = 1 / topi.sqrt(mean(x * x) + eps)
    standard, scale = x * scale, scale if unit is None else scale * unit
    return (
        standard,
        lambda: ((deviations(g, tuple(axes)) if centred else g) - standard * mean(g * standard)) * scale,
    )


def _last(x: Methods, shape: Any) -> range:
    return range(x.ndim - len(listed(shape)), x.ndim)


@rule(topi.layer_norm)
def _layer_norm(
    g: Methods, y: Methods, x: Methods, shape: Any, weight: Any, bias: Any, eps: Any
) -> Gradients:
    g = wide(g)
    standard, of_input = _standardised(g if weight is None else g * weight, x, _last(x, shape), eps)
    return {"input": of_input, "weight": lambda: g * standard, "bias": g}


@rule(topi.rms_norm)
def _rms_norm(g: Methods, y: Methods, x: Methods, shape: Any, weight: Any, eps: Any) -> Gradients:
    g = wide(g)
    eps = float(np.finfo(g.dtype).eps) if eps is None else eps
    standard, of_input = _standardised(
        g if weight is None else g * weight, x, _last(x, shape), eps, centred=False
    )
    return {"input": of_input, "weight": lambda: g * standard}


def _by_channel(values: Any, x: Methods) -> Any:
    return 1 if values is None else topi.expand_dims(wide(values), tuple(range(1, x.ndim - 1)))


def channel_totals(x: Methods) -> Methods:
    return topi.sum(wide(x), (0, *range(2, x.ndim)))


@rule(topi.group_norm)
def _group_norm(
    g: Methods, y: Methods, x: Methods, groups: Any, weight: Any, bias: Any, eps: Any
) -> Gradients:
    shape = (x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
    scaled = topi.reshape(wide(g) * _by_channel(weight, x), shape)
    standard, of_input = _standardised(scaled, topi.reshape(x, shape), [2], eps)
    return {
        "input": lambda: topi.reshape(of_input(), x.shape),
        "weight": lambda: channel_totals(g * topi.reshape(standard, x.shape)),
        "bias": lambda: channel_totals(g),
    }


@rule(topi.batch_norm)
def _batch_norm(
    g: Methods,
    y: Methods,
    x: Methods,
    mean: Any,
    var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    _: object,
    eps: Any,
) -> Gradients:
    scaled = wide(g) * _by_channel(weight, x)
    if training:
        standard, of_input = _standardised(scaled, x, (0, *range(2, x.ndim)), eps)
        parts = {"input": of_input}
    else:
        scale = 1 / topi.sqrt(_by_channel(var, x) + eps)
        standard = (x - _by_channel(mean, x)) * scale
        parts = {
            "input": lambda: scaled * scale,
            "running_mean": lambda: -channel_totals(scaled * scale),
            "running_var": lambda: channel_totals(scaled * standard * scale * scale) * -0.5,
        }
    return parts | {"weight": lambda: channel_totals(g * standard), "bias": lambda: channel_totals(g)}


@rule(topi.scaled_dot_product_attention)
def _attention(
    g: Methods,
    y: Methods,
    q: Methods,
    key: Methods,
    value: Methods,
    mask: Any,
    _: object,
    is_causal: bool,
    scale: Any,
    is_shared: bool,
    softcap: Any,
) -> Gradients:
    g, q, k, v = map(wide, (g, q, key, value))
    if is_shared:
        sharing = q.shape[-3] // k.shape[-3]
        k, v = topi.repeat(k, sharing, -3), topi.repeat(v, sharing, -3)

    def joined(heads: Any, x: Methods) -> Methods:
        if not is_shared:
            return heads
        return topi.sum(topi.reshape(heads, (*heads.shape[:-3], x.shape[-3], sharing, *heads.shape[-2:])), -3)

    scale = (q.shape[-1] * 1.0) ** -0.5 if scale is None else scale
    scores = topi.matmul(q * scale, k.mT)
    if softcap is not None:
        squashed = topi.tanh(scores / softcap)
        scores = squashed * softcap
    if mask is not None:
        scores = topi.where(mask, scores, -math.inf) if mask.dtype.kind == "b" else scores + mask
    if is_causal:
        is_seen = topi.less_equal(numbered(g, (k.shape[-2],)), numbered(g, (q.shape[-2], 1)))
        scores = topi.where(is_seen, scores, -math.inf)
    weights = shares(scores, -1)
    of_scores = of_shares(unbroadcast(topi.matmul(g, v.mT), weights.shape), weights, scores, -1)
    of_products = of_scores if softcap is None else of_scores * (1 - squashed * squashed)
    return {
        "query": lambda: topi.matmul(of_products, k) * scale,
        "key": lambda: joined(topi.matmul(of_products.mT, q) * scale, key),
        "value": lambda: joined(topi.matmul(weights.mT, g), value),
        "attn_mask": of_scores,
    }
