"""Features for classical models, and optional values that are plain tensors."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from genericfunc import InvalidValueError
from schedules import te
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.operands import flat, ops
from topi.onnx.partial_eval import constant
from topi.onnx.registry import register
from topi.ops.declaring import internal
from topi.ops.parameters import count, one_of, sizes
from topi.ops.stages import made

_Array = npt.NDArray[Any]


@register("Binarizer", domain="ai.onnx.ml")
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return ops.astype(ops.greater(x, threshold), x.dtype)


@register("ArrayFeatureExtractor", domain="ai.onnx.ml")
def array_feature_extractor(x: Value, indices: Value) -> Value:
    """A vector counts as a matrix of one row."""
    return ops.take(x[None] if x.ndim == 1 else x, flat(indices), -1)


def _only(
    kind: str, integers: Sequence[int] | None, reals: Sequence[float] | None, tensor: _Array | None
) -> _Array:
    forms = (integers, np.int64), (reals, np.float32), (tensor, None)
    if len(given := [np.asarray(*form).ravel() for form in forms if form[0] is not None]) != 1:
        raise InvalidValueError(f"It takes exactly one of {kind}_int64s, {kind}_floats and {kind}_tensor.")
    return given[0]


@internal
def _looked_up(x: te.Tensor, keys: te.Tensor, values: te.Tensor) -> te.Tensor:
    """A binary search of the ascending `keys`. After their `values` come that of NaN, and that of any other key."""
    length = int(keys.shape[0])

    def at_point(*at: te.Expr) -> te.Expr:
        place, left, found = te.const(0, "int32"), length, values(length + 1)
        while left > 1:
            middle = place + left // 2
            place, left = te.if_then_else(keys(middle) <= x(*at), middle, place), left - left // 2
        if length:
            found = te.if_then_else(keys(place) == x(*at), values(place), found)
        return te.if_then_else(te.isnan(x(*at)), values(length), found)

    return made("looked_up", x.shape, at_point)


@register("LabelEncoder", domain="ai.onnx.ml")
def label_encoder(
    x: Value,
    *,
    keys_int64s: Sequence[int] | None = None,
    keys_floats: Sequence[float] | None = None,
    keys_tensor: _Array | None = None,
    values_int64s: Sequence[int] | None = None,
    values_floats: Sequence[float] | None = None,
    values_tensor: _Array | None = None,
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: _Array | None = None,
) -> Value:
    keys = _only("keys", keys_int64s, keys_floats, keys_tensor)
    values = _only("values", values_int64s, values_floats, values_tensor)
    default = np.ravel(default_float if values.dtype.kind == "f" else default_int64)
    default = default if default_tensor is None else default_tensor.ravel()
    if len(keys) != len(values) or len(default) != 1:
        raise InvalidValueError("There must be a value for each key, and one default.")
    if keys.dtype != x.dtype:
        raise InvalidValueError(f"Its keys are {keys.dtype}, and its input is {x.dtype}.")
    keys, last = np.unique(keys[::-1], return_index=True)  # NaN sorts last, and only one is kept.
    numbers = keys[keys == keys]
    table = np.concatenate([values[::-1][last], *[default.astype(values.dtype)] * 2])[: len(numbers) + 2]
    found: Value = _looked_up(x, constant(numbers), constant(table))
    return found


@internal
def _occurrences(x: te.Tensor, grams: te.Tensor, most_skipped: int) -> te.Tensor:
    """How often each row of `grams` is in each line of `x`, evenly spaced."""
    words, length = int(grams.shape[1]), x.shape[-1]
    skip = te.reduce_axis((0, te.minimum(most_skipped, length) + 1 if words > 1 else 1), "skip")
    start = te.reduce_axis((0, length), "start")

    def at_point(*at: te.Expr) -> te.Expr:
        places = [start + word * (skip + 1) for word in range(words)]
        matches = te.all(*(x(*at[:-1], place) == grams(at[-1], word) for word, place in enumerate(places)))
        fits = te.all(*(place < length for place in places))
        return te.sum(te.if_then_else(fits, matches.astype("int64"), 0), [skip, start])

    return made("occurrences", (*x.shape[:-1], grams.shape[0]), at_point)


@register("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int],
    weights: Sequence[float] = (),
) -> Value:
    one_of(mode, ("TF", "IDF", "TFIDF"), "mode")
    if x.ndim not in (1, 2):
        raise ShapeError(f"It takes a sequence or a batch of them, not the shape {x.shape}.")
    count(max_gram_length, "max_gram_length", count(min_gram_length, "min_gram_length", 1))
    count(max_skip_count, "max_skip_count", 0)
    width = max(sizes(ngram_indexes, "ngram_indexes")) + 1
    bounds = itertools.pairwise((*ngram_counts, len(pool_int64s)))
    pools = [
        np.array(pool_int64s[a:b], np.int64).reshape(-1, words) for words, (a, b) in enumerate(bounds, 1)
    ]
    if {sum(map(len, pools)), len(weights or ngram_indexes)} != {len(ngram_indexes)}:
        raise InvalidValueError(
            "There must be an index, and a weight if there are any, for each n-gram of the pool."
        )
    counts = [
        _occurrences(x, constant(pool), max_skip_count)
        if min_gram_length <= words <= max_gram_length
        else ops.zeros((*x.shape[:-1], len(pool)), "int64")
        for words, pool in enumerate(pools, 1)
        if len(pool)
    ]
    found = ops.astype(ops.concat(counts, -1), "float32")
    if mode == "IDF":
        found = ops.minimum(found, 1)
    if mode != "TF" and weights:
        found = ops.multiply(found, constant(weights, np.float32))
    places = ops.broadcast_to(constant(ngram_indexes, np.int64), found.shape)
    return ops.scatter(ops.zeros((*x.shape[:-1], width), "float32"), places, found, -1, reduce="sum")
