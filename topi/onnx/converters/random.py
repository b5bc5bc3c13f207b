"""The operators that draw random numbers. They give new ones in each call."""

import struct
import zlib
from collections.abc import Sequence

import numpy as np

import topi
from genericfunc import InvalidValueError
from schedules.te.tensor import Size
from topi.graph.ir.nodes import Value
from topi.graph.ir.trace import constant, current_recorder
from topi.onnx.operands import as_dtype, check_shapes, ops, scalar, wide
from topi.onnx.partial_eval import fresh_number
from topi.onnx.registry import Outputs, register
from topi.onnx.tensors import dtype_of
from topi.ops.parameters import count

_FLOAT, _INT32 = 1, 6


def _key(seed: float | None) -> Value:
    """A node's key for this call. As in ONNX Runtime, nodes with the same seed have the same stream."""
    if seed is None:
        recorder = current_recorder()
        place = zlib.crc32(repr((recorder.standing_for, len(recorder.nodes))).encode())
        words = place, 0xFFFFFFFF  # No number has these bits, so no seed does.
    else:
        words = struct.unpack("<II", struct.pack("<d", seed))
    key: Value = topi.random.fold_in(constant("key", np.array(words, np.uint32)), fresh_number())
    return key


def _normal(
    shape: Sequence[Size], dtype: np.dtype[np.generic], mean: float, scale: float, key: Value
) -> Value:
    drawn: Value = topi.random.normal(key, tuple(shape), dtype.name)
    return drawn if (mean, scale) == (0, 1) else as_dtype(wide(drawn) * scale + mean, dtype)


def _uniform(
    shape: Sequence[Size], dtype: np.dtype[np.generic], low: float, high: float, key: Value
) -> Value:
    if low > high:
        raise InvalidValueError(f"'low' cannot be above 'high', and they are {low} and {high}.")
    drawn: Value = topi.random.uniform(key, tuple(shape), dtype.name, low, high)
    return drawn


def _dtype_like(x: Value, code: int | None) -> np.dtype[np.generic]:
    return x.dtype if code is None else dtype_of(code)


@register("RandomNormal")
def random_normal(
    *, shape: Sequence[int], dtype: int = _FLOAT, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Value:
    return _normal(shape, dtype_of(dtype), mean, scale, _key(seed))


@register("RandomNormalLike")
def random_normal_like(
    x: Value, *, dtype: int | None = None, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Value:
    return _normal(x.shape, _dtype_like(x, dtype), mean, scale, _key(seed))


@register("RandomUniform")
def random_uniform(
    *, shape: Sequence[int], dtype: int = _FLOAT, low: float = 0, high: float = 1, seed: float | None = None
) -> Value:
    return _uniform(shape, dtype_of(dtype), low, high, _key(seed))


@register("RandomUniformLike")
def random_uniform_like(
    x: Value, *, dtype: int | None = None, low: float = 0, high: float = 1, seed: float | None = None
) -> Value:
    return _uniform(x.shape, _dtype_like(x, dtype), low, high, _key(seed))


@register("Bernoulli")
def bernoulli(p: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    return as_dtype(topi.random.bernoulli(_key(seed), p), _dtype_like(p, dtype))


@register("Multinomial")
def multinomial(
    logits: Value, *, dtype: int = _INT32, sample_size: int = 1, seed: float | None = None
) -> Value:
    check_shapes("batch classes", input=logits)
    if (result := dtype_of(dtype)).name not in ("int32", "int64"):
        raise InvalidValueError(f"'dtype' is int32 or int64, not {result}.")
    shape = logits.shape[0], count(sample_size, "sample_size", 0)
    return as_dtype(topi.random.categorical(_key(seed), ops.expand_dims(logits, 1), shape=shape), result)


@register("Dropout")
@register("Dropout", since=12)
def dropout(
    x: Value,
    ratio: Value | None = None,
    training: Value | None = None,
    *,
    seed: int | None = None,
    opset: int,
    outputs: int | None,
) -> Outputs:
    ratio = constant("ratio", np.array(0.5, np.float32)) if ratio is None else ratio
    if training is None or any(
        each.constant is not None and not each.constant.any() for each in (ratio, training)
    ):
        # Before opset 12 the text does not say what the mask holds outside training, and ONNX Runtime gives zeros.
        mask = ops.ones if opset >= 12 else ops.zeros
        return (x, mask(x.shape, x.dtype if opset < 10 else np.bool_)) if outputs == 2 else x
    key, p = (
        _key(seed),
        ops.where(scalar(training, "training_mode"), as_dtype(scalar(ratio, "ratio"), "float32"), 0),
    )
    if ratio.constant is not None and training.constant is not None:
        y = ops.dropout(x, float(ratio.constant.item()), key=key)
    else:
        y = as_dtype(ops.where(topi.random.bernoulli(key, p, x.shape), 0, wide(x) / (1 - p)), x.dtype)
    return (y, ~topi.random.bernoulli(key, p, x.shape)) if outputs == 2 else y
