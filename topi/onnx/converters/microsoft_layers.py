"""What ONNX Runtime's optimiser fuses: norms with their additions, GELUs, and products with their activations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from genericfunc import InvalidValueError
from topi.core.shapes import same_shape
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.contrib import MICROSOFT
from topi.onnx.converters.activations import swish
from topi.onnx.converters.convolutions import conv
from topi.onnx.converters.norms import layer_normalization, rms_normalization
from topi.onnx.converters.products import gemm
from topi.onnx.operands import as_dtype, check_shape, check_shapes, ops, wide, without_wrapping
from topi.onnx.registry import Outputs, converter_of, register
from topi.ops.declaring import axis_of
from topi.ops.parameters import fits_within, one_of

microsoft = functools.partial(register, domain=MICROSOFT)

_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
"""The standard's operators that may end a fused product, and their attributes."""
_OPSET = 10  # The last in which Clip's bounds are attributes.


def _biased(x: Value, bias: Value | None, name: str = "bias") -> Value:
    """`x` in the type that it is computed in, plus a bias along its last axis."""
    check_shape(bias, x.shape[-1:], name)
    return wide(x) if bias is None else ops.add(wide(x), wide(bias))


@microsoft("Gelu")
def gelu(x: Value) -> Value:
    return ops.gelu(x)


@microsoft("BiasGelu")
def bias_gelu(x: Value, bias: Value) -> Value:
    return as_dtype(ops.gelu(_biased(x, bias, "B")), x.dtype)


@microsoft("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return as_dtype(ops.gelu(_biased(x, bias), "tanh"), x.dtype)


@microsoft("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return as_dtype(swish(wide(x), alpha), x.dtype)


def _inverse_root_mean_square(x: Value, axis: int, epsilon: float) -> Value:
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    return ops.reciprocal(ops.sqrt(ops.mean(ops.square(wide(x)), axis=axes, keepdims=True) + epsilon))


@register("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, outputs: int | None
) -> Outputs:
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return (y, _inverse_root_mean_square(x, axis, epsilon)) if outputs == 2 else y


def _with_skip(x: Value, skip: Value, bias: Value | None, gamma: Value) -> Value:
    if not x.ndim or not fits_within(skip.shape, x.shape):
        raise ShapeError(f"A skip of shape {skip.shape} does not broadcast to the input's {x.shape}.")
    check_shape(gamma, x.shape[-1:], "gamma")
    return _biased(ops.add(wide(x), wide(skip)), bias)


@microsoft("SkipLayerNormalization")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Outputs:
    total = _with_skip(x, skip, bias, gamma)
    check_shape(beta, gamma.shape, "beta")
    normed: Any = layer_normalization(total, gamma, beta, epsilon=epsilon, outputs=3)
    return as_dtype(normed[0], x.dtype), *normed[1:], as_dtype(total, x.dtype)


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> Outputs:
    total = _with_skip(x, skip, bias, gamma)
    y, factor = (
        rms_normalization(total, gamma, epsilon=epsilon),
        _inverse_root_mean_square(total, -1, epsilon),
    )
    return y, ops.zeros_like(factor), factor, as_dtype(total, x.dtype)


def embedded(
    ids: Value,
    segments: Value | None,
    tables: Sequence[Value | None],
    mask: Value | None,
    positions: Value | None,
    epsilon: float,
    decoded: Callable[[Value, int], Value] = lambda rows, place: rows,
) -> tuple[Value, Value, Value]:
    """`tables` has the words, the positions, the segments, gamma and beta. `decoded` makes floats of a part of one."""
    words, places, kinds, gamma, beta = tables
    assert gamma is not None and beta is not None
    check_shapes("batch time, batch time, batch time", input_ids=ids, segment_ids=segments, mask=mask)
    check_shapes(
        "_ hidden, _ hidden, _ hidden, hidden, hidden",
        word_embedding=words,
        position_embedding=places,
        segment_embedding=kinds,
        gamma=gamma,
        beta=beta,
    )
    if (segments is None) != (kinds is None):
        raise InvalidValueError("'segment_ids' and 'segment_embedding' come together.")
    if positions is not None and not fits_within(positions.shape, ids.shape):
        raise ShapeError(f"'position_ids', of shape {positions.shape}, does not broadcast to {ids.shape}.")
    chosen = ids, ops.arange(ids.shape[1]) if positions is None else positions, segments
    rows = [
        decoded(ops.take(table, without_wrapping(indices, table.shape[0]), 0), place)
        for place, (table, indices) in enumerate(zip(tables, chosen, strict=False))
        if table is not None and indices is not None
    ]
    total, dtype = functools.reduce(ops.add, map(wide, rows)), rows[0].dtype
    y = ops.layer_norm(total, total.shape[-1:], decoded(gamma, 3), decoded(beta, 4), eps=epsilon)
    lengths = ops.zeros(ids.shape[:1], np.int32) if mask is None else ops.sum(mask == 1, 1, dtype=np.int32)
    return as_dtype(y, dtype), lengths, as_dtype(total, dtype)


@microsoft("EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Value,
    segments: Value | None,
    words: Value,
    places: Value,
    kinds: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Outputs:
    """A `mask_index_type` of 0 says only that nothing reads the second output."""
    if mask_index_type not in (0, 1):
        raise InvalidValueError(f"'mask_index_type' is 0 or 1, not {mask_index_type}.")
    return embedded(ids, segments, (words, places, kinds, gamma, beta), mask, positions, epsilon)


def _activated(x: Value, name: str | None, parameters: dict[str, float]) -> Value:
    known = _ACTIVATIONS[one_of(name, tuple(_ACTIVATIONS), "activation")] if name else ()
    if unknown := sorted(parameters.keys() - set(known)):
        raise InvalidValueError(f"The activation {name!r} has no parameter {unknown[0]!r}.")
    if not name:
        return x
    converter = converter_of("", name, _OPSET)
    assert converter is not None
    activated: Value = converter(x, **parameters, **({"opset": _OPSET} if name == "Clip" else {}))
    return activated


@microsoft("FusedConv")
def fused_conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y, names = conv(x, w, b, **window), _ACTIVATIONS.get(activation or "", ())
    if z is not None and not same_shape(z.shape, y.shape):
        raise ShapeError(f"'Z' must have the result's shape {y.shape}, not {z.shape}.")
    if len(activation_params) != len(names):
        raise InvalidValueError(
            f"The activation {activation!r} takes {len(names)} 'activation_params', not {len(activation_params)}."
        )
    return _activated(y if z is None else y + z, activation, dict(zip(names, activation_params, strict=True)))


@microsoft("FusedGemm")
def fused_gemm(*operands: Value, activation: str | None = None, **attributes: Any) -> Value:
    own = {name: attributes.pop(name) for name in list(attributes) if name.startswith("activation_")}
    parameters = {name.removeprefix("activation_"): value for name, value in own.items()}
    return _activated(gemm(*operands, opset=13, **attributes), activation, parameters)


def _as_matrices(x: Value, is_transposed: int, has_rows_first: int) -> Value:
    if has_rows_first:
        if x.ndim < 3:
            raise ShapeError(f"An operand whose batch is transposed has at least 3 axes, not {x.shape}.")
        x = ops.moveaxis(x, 0, -2)
    return x.mT if is_transposed and x.ndim > 1 else x


@microsoft("FusedMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a, b = _as_matrices(a, transA, transBatchA), _as_matrices(b, transB, transBatchB)
    return ops.matmul(a, b) if alpha == 1 else as_dtype(ops.matmul(wide(a), wide(b)) * alpha, a.dtype)
