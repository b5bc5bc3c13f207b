"""Attention: two products with a softmax between them."""

from collections.abc import Sequence

from genericfunc import ArgumentError, InvalidValueError
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Shape, Size
from topi.core.shapes import same_size, written_alike
from topi.dispatch.inner_calls import stands_for
from topi.errors import ShapeError
from topi.ops.activations import softmax
from topi.ops.declaring import broadcast_indices, broadcast_shape, builtin, element, tensor
from topi.ops.linalg import Factor, as_matmul, batch_labels
from topi.ops.parameters import fits_within, real_as
from topi.ops.rows import Rows
from topi.ops.stages import common_dtype, converted, floats, made, widened


@builtin
def scaled_dot_product_attention(
    query: te.Tensor,
    key: te.Tensor,
    value: te.Tensor,
    attn_mask: te.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    softcap: float | None = None,
) -> te.Tensor:
    """``softmax(query @ key.mT * scale + attn_mask) @ value``, where `scale` defaults to ``1 / sqrt(features)``.

    A mask of bools says which keys a query sees, and `is_causal` hides those after the query's own position. A
    query that sees none gives zeros. With `enable_gqa`, a run of the query's heads shares each head of the keys.
    With `softcap`, each scaled product `s` becomes ``softcap * tanh(s / softcap)`` before the mask is applied.
    """
    q, k, v = floats(query, "query"), floats(key, "key"), floats(value, "value")
    if not isinstance(dropout_p, int | float) or dropout_p != 0:
        raise InvalidValueError(f"'dropout_p' must be 0, not {dropout_p}: operators draw no random numbers.")
    has_axes = min(q.ndim, k.ndim, v.ndim) >= 2
    if not (has_axes and same_size(q.shape[-1], k.shape[-1]) and same_size(k.shape[-2], v.shape[-2])):
        raise ShapeError(
            "Attention takes a query of shape (..., queries, features), a key of (..., keys, features) and a "
            f"value of (..., keys, outputs), not {q.shape}, {k.shape} and {v.shape}."
        )
    sharing = _heads_sharing(q, k, v) if enable_gqa else None
    own = q.shape[:-2] if sharing is None else (*q.shape[:-3], k.shape[-3])
    batch = _batch(own, q, k, v)
    # Heads that share keys have an axis of their own, so that no index of a reduction holds a division.
    lead, heads = (batch, batch) if sharing is None else ((*batch, sharing), (*batch[:-1], q.shape[-3]))
    dtype, (queries, features), keys = common_dtype(q, k, v), q.shape[-2:], k.shape[-2]
    wide = dtypes.widened(dtype)
    least = te.min_value(wide)
    mask = None if attn_mask is None else _mask(attn_mask, (*heads, queries, keys))
    factor = (
        te.rsqrt(te.maximum(features, 1).astype(wide)) if scale is None else real_as(scale, "scale", wide)
    )
    cap = None if softcap is None else real_as(softcap, "softcap", wide)
    if softcap is not None and not isinstance(softcap, te.Expr) and not softcap > 0:
        raise InvalidValueError(f"'softcap' must be positive, or None for no cap, not {softcap}.")

    def head(at: Sequence[te.Expr]) -> Sequence[te.Expr]:
        """The query's head, and the batch before it."""
        return at[:-2] if sharing is None else (*at[:-4], at[-4] * sharing + at[-3])

    def read(x: te.Tensor, at: Sequence[te.Expr], *place: te.Expr) -> te.Expr:
        return widened(x(*broadcast_indices(x.shape[:-2], batch, at[: len(batch)]), *place), dtype)

    def scaled(*at: te.Expr) -> te.Expr:
        return widened(q(*broadcast_indices(q.shape[:-2], heads, head(at)), *at[-2:]), dtype) * factor

    def product(*at: te.Expr) -> te.Expr:
        e = te.reduce_axis((0, features), "e")
        return te.sum(scaled(*at[:-1], e) * read(k, at, at[-1], e), axis=e)

    def score(*at: te.Expr) -> te.Expr:
        found = products(*at) if cap is None else cap * te.tanh(products(*at) / cap)
        if mask is not None:
            entry = element(mask, (*heads, queries, keys), (*head(at), *at[-2:]))
            found = (
                te.if_then_else(entry, found, least) if mask.dtype == "bool" else found + entry.astype(wide)
            )
        return te.if_then_else(at[-1] <= at[-2], found, least) if is_causal else found

    def mixture(*at: te.Expr) -> te.Expr:
        s = te.reduce_axis((0, keys), "s")
        return te.sum(weights(*at[:-1], s) * read(v, at, s, at[-1]), axis=s)

    def as_product(stage: te.Tensor, left: te.Tensor, right: te.Tensor, axes: str) -> te.Tensor:
        """`axes` labels the last two of `right`: ``k`` is summed over, and ``j`` is kept."""
        rows = (*batch_labels(len(batch)), *"g" * (sharing is not None), "i")
        second = Factor(right, (*batch_labels(right.ndim - 2), *axes), dtype)
        return as_matmul(stage, Factor(left, (*rows, "k"), dtype), second, (*rows, "j"), dtype)

    asked = made("query", (*lead, queries, features), scaled)
    products = as_product(made("products", (*lead, queries, keys), product), asked, k, "jk")
    weights = softmax_or_zeros(made("scores", products.shape, score))
    mixed = as_product(made("mixed", (*lead, queries, v.shape[-1]), mixture), weights, v, "kj")
    if sharing is None:
        return converted(mixed, dtype, "attention")
    return made(
        "attention",
        (*heads, *mixed.shape[-2:]),
        lambda *at: mixed(*at[:-3], at[-3] // sharing, at[-3] % sharing, *at[-2:]).astype(dtype),
    )


def softmax_or_zeros(scores: te.Tensor) -> te.Tensor:
    """The softmax of each row, and zeros for one that is all ``-inf``."""
    rows, nothing = Rows(scores.shape, (scores.ndim - 1,)), te.min_value(scores.dtype)
    greatest = rows.reduced(te.max, scores, "greatest")

    def if_seen(at: Sequence[te.Expr], value: te.Expr) -> te.Expr:
        return te.if_then_else(greatest(*at[:-1]) == nothing, 0, value)

    def or_zeros(shares: te.Tensor) -> te.Tensor:
        return made("weights", shares.shape, lambda *at: if_seen(at, shares(*at)))

    powers = made("powers", rows.shape, lambda *at: te.exp(scores(*at) - if_seen(at, greatest(*at[:-1]))))
    total = rows.reduced(te.sum, powers, "total")
    # Any other row has exp(0) in its total.
    weights = made("weights", scores.shape, lambda *at: powers(*at) / te.maximum(total(*at[:-1]), 1))
    return stands_for(weights, softmax, lambda: [scores], or_zeros)


def _heads_sharing(q: te.Tensor, k: te.Tensor, v: te.Tensor) -> Size | None:
    """How many of the query's heads go to each of the key's; None if it is one."""
    if min(q.ndim, k.ndim, v.ndim) >= 3 and same_size(k.shape[-3], v.shape[-3]):
        many, few = q.shape[-3], k.shape[-3]
        if written_alike(many, few):
            return None
        if few > 0 and many % few == 0:
            return many // few
    raise ShapeError(
        "With enable_gqa, the heads are the third axis from the end. The key and the value have as many as each "
        f"other, and the query a multiple of that. The shapes are {q.shape}, {k.shape} and {v.shape}."
    )


def _batch(own: Sequence[Size], q: te.Tensor, k: te.Tensor, v: te.Tensor) -> Shape:
    try:
        return broadcast_shape(own, k.shape[:-2], v.shape[:-2])
    except ShapeError:
        raise ShapeError(
            f"The batches and heads of the query {q.shape}, the key {k.shape} and the value {v.shape} do not "
            "broadcast. Fewer heads of keys than of queries need enable_gqa=True."
        ) from None


def _mask(attn_mask: te.Tensor | None, scores: Shape) -> te.Tensor:
    mask = tensor(attn_mask, "attn_mask")
    if dtypes.is_integer(mask.dtype):
        raise ArgumentError(f"'attn_mask' holds bools that select or floats to add, not {mask.dtype}.")
    if not fits_within(mask.shape, scores):
        raise ShapeError(f"A mask of shape {mask.shape} does not broadcast to the scores' {scores}.")
    return mask
