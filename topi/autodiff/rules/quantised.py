"""The rules of operators that make floats of quantised arrays. Their scales and float biases have gradients."""

from typing import Any

import topi
from schedules import te
from topi.autodiff.rules.sparse import as_rows
from topi.autodiff.rules.table import Gradients, rule
from topi.core.shapes import written_alike
from topi.methods import Methods
from topi.ops.declaring import axis_of, internal
from topi.ops.packed import four_bits
from topi.ops.views import made, replaced


@internal
def unpacked(packed: te.Tensor, rows: Any) -> Any:
    """The matrix of this many rows that `pack_int4` made `packed` of."""
    return made("unpacked", (rows, packed.shape[1]), lambda *at: four_bits(packed, *at).astype(packed.dtype))


def _totals(terms: Methods, scale: Any, axis: Any) -> Methods:
    """The gradient of a `scale` that is one for all, runs along `axis`, or broadcasts."""
    if written_alike(scale.size, 1):
        return topi.reshape(topi.sum(terms), scale.shape)
    if axis is None:
        return terms
    return topi.sum(terms, [other for other in range(terms.ndim) if other != axis_of(axis, terms.ndim)])


def _spread(scale: Any, rank: int, axis: Any) -> Methods:
    if not isinstance(scale, Methods):
        return scale
    if written_alike(scale.size, 1):
        return topi.reshape(scale, ())
    return (
        scale if axis is None else topi.reshape(scale, replaced((1,) * rank, axis_of(axis, rank), scale.size))
    )


@rule(topi.dequantize)
def _dequantize(
    g: Methods, y: Methods, x: Methods, scale: Any, zero: Any, *, axis: Any, block_size: Any, **_: object
) -> Gradients:
    steps = topi.dequantize(
        x, topi.ones_like(scale), zero, axis=axis, block_size=block_size, dtype=g.dtype.name
    )
    if block_size is None or written_alike(scale.size, 1):
        return {"scale": _totals(g * steps, scale, axis)}
    axis = axis_of(axis, x.ndim)
    blocks = scale.shape[axis]
    widths = replaced([(0, 0)] * x.ndim, axis, (0, blocks * block_size - x.shape[axis]))
    whole = topi.reshape(topi.pad(g * steps, widths), replaced(x.shape, axis, blocks, block_size))
    return {"scale": topi.sum(whole, axis + 1)}


@rule(topi.int4_matmul)
def _int4_matmul(
    g: Methods, y: Methods, x: Methods, packed: Any, scale: Any, zero: Any, *, block_size: Any, strict: bool
) -> Gradients:
    weight = unpacked(packed, x.shape[-1])
    layout = {"axis": None if block_size is None else 0, "block_size": block_size, "strict": strict}

    def of_scale() -> Methods:
        return _dequantize(topi.matmul(as_rows(x).mT, as_rows(g)), None, weight, scale, zero, **layout)[
            "scale"
        ]

    return {
        "x": lambda: topi.linear(g, topi.dequantize(weight, scale, zero, dtype=g.dtype.name, **layout)),
        "scale": of_scale,
    }


def _activated(g: Methods, y: Methods, activation: str | None) -> Methods:
    g = g if activation is None else topi.where(y > 0, g, 0)
    return topi.where(y < 6, g, 0) if activation == "relu6" else g


def _unscaled(operator: topi.Operator, a: Any, b: Any, bias: Any, *geometry: Any, **options: Any) -> Methods:
    """The integers that the scales multiply."""
    zeros = {name: option for name, option in options.items() if name.endswith("_zero_point")}
    return operator(a, b, bias if bias is not None and bias.dtype.kind == "i" else None, *geometry, **zeros)


@rule(topi.quantized_matmul)
def _matmul(
    g: Methods, y: Methods, a: Any, b: Any, bias: Any, *, a_scale: Any, b_scale: Any, **options: Any
) -> Gradients:
    g = _activated(g, y, options["activation"])
    terms = g * topi.astype(_unscaled(topi.quantized_matmul, a, b, bias, **options), g.dtype.name)
    terms = topi.expand_dims(terms, [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])
    rows = -2 if getattr(a_scale, "ndim", 0) == 1 else None
    return {
        "a_scale": lambda: _totals(terms * _spread(b_scale, terms.ndim, None), a_scale, rows),
        "b_scale": lambda: _totals(terms * _spread(a_scale, terms.ndim, rows), b_scale, None),
        "bias": lambda: _totals(g, bias, None),
    }


@rule(topi.quantized_conv1d, topi.quantized_conv2d, topi.quantized_conv3d)
def _conv(
    g: Methods, y: Methods, x: Methods, weight: Any, bias: Any, *geometry: Any, **options: Any
) -> Gradients:
    operator = getattr(topi, f"quantized_conv{weight.ndim - 2}d")
    g, axis = _activated(g, y, options["activation"]), 1 - weight.ndim
    terms = g * topi.astype(_unscaled(operator, x, weight, bias, *geometry, **options), g.dtype.name)
    first, second = options["input_scale"], options["weight_scale"]
    return {
        "input_scale": lambda: _totals(terms * _spread(second, g.ndim, axis), first, None),
        "weight_scale": lambda: _totals(terms * _spread(first, g.ndim, None), second, axis),
        "bias": lambda: _totals(g, bias, axis),
    }
