"""The rules of operators that make floats of quantised arrays. Their scales and float biases have gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

from schedules import te
from schedules.te.tensor import Size
from topi.autodiff.rules.products import as_rows
from topi.autodiff.rules.table import ArrayFunction, Gradients, internal, ops, rule
from topi.core.shapes import written_alike
from topi.methods import Methods
from topi.ops.declaring import Axes, axis_of
from topi.ops.quantised import four_bits
from topi.ops.stages import made, replaced


@internal
def unpacked(packed: te.Tensor, rows: Size) -> te.Tensor:
    """The matrix of this many rows that `pack_int4` made `packed` of."""
    return made("unpacked", (rows, packed.shape[1]), lambda *at: four_bits(packed, *at).astype(packed.dtype))


def _totals(terms: Methods, scale: Methods, axis: Axes) -> Methods:
    """The gradient of a `scale` that is one for all, runs along `axis`, or broadcasts."""
    if written_alike(scale.size, 1):
        return ops.reshape(ops.sum(terms), scale.shape)
    if axis is None:
        return terms
    return ops.sum(terms, [other for other in range(terms.ndim) if other != axis_of(axis, terms.ndim)])


def _spread(scale: Methods | float, rank: int, axis: int | None) -> Methods | float:
    if not isinstance(scale, Methods):
        return scale
    if written_alike(scale.size, 1):
        return ops.reshape(scale, ())
    return scale if axis is None else ops.reshape(scale, replaced((1,) * rank, axis % rank, scale.size))


@rule(ops.dequantize)
def _dequantize(
    g: Methods, y: object, x: Methods, scale: Methods, zero: object, axis: Axes, block_size: int, **_: object
) -> dict[str, Methods]:
    ones = ops.ones_like(scale)
    steps = ops.dequantize(x, ones, zero, axis=axis, block_size=block_size, dtype=g.dtype.name)
    if block_size is None or written_alike(scale.size, 1):
        return {"scale": _totals(g * steps, scale, axis)}
    axis = axis_of(axis, x.ndim)
    blocks = scale.shape[axis]
    widths = replaced([(0, 0)] * x.ndim, axis, (0, blocks * block_size - x.shape[axis]))
    whole = ops.reshape(ops.pad(g * steps, widths), replaced(x.shape, axis, blocks, block_size))
    return {"scale": ops.sum(whole, axis + 1)}


@rule(ops.int4_matmul)
def _int4_matmul(
    g: Methods, y: Methods, x: Methods, packed: Methods, *scaling: Any, **options: Any
) -> Gradients:
    return _by_weight(g, x, unpacked(packed, x.shape[-1]), *scaling, **options)


@rule(ops.int8_matmul)
def _int8_matmul(
    g: Methods, y: Methods, x: Methods, weight: Methods, *scaling: Any, **options: Any
) -> Gradients:
    return _by_weight(g, x, weight, *scaling, **options)


def _by_weight(g: Methods, x: Methods, weight: Methods, *scaling: Any, **options: Any) -> Gradients:
    """`scaling` is the scale and the zero point, and `options` are those of `dequantize`."""
    layout: dict[str, Any] = options | {"axis": None if options["block_size"] is None else 0}
    return {
        "x": lambda: ops.linear(g, ops.dequantize(weight, *scaling, dtype=g.dtype.name, **layout)),
        "scale": lambda: _dequantize(as_rows(x).mT @ as_rows(g), None, weight, *scaling, **layout)["scale"],
    }


def _terms(
    operator: ArrayFunction, g: Methods, y: Methods, call: Sequence[Any], options: Mapping[str, object]
) -> tuple[Methods, Methods]:
    """The gradient before the activation, and its product with the integers that the scales multiply."""
    a, b, bias, *geometry = call
    g = g if options["activation"] is None else ops.where(y > 0, g, 0)
    g = ops.where(y < 6, g, 0) if options["activation"] == "relu6" else g
    zeros = {name: option for name, option in options.items() if name.endswith("_zero_point")}
    whole_bias = bias if bias is not None and bias.dtype.kind == "i" else None
    return g, g * ops.astype(operator(a, b, whole_bias, *geometry, **zeros), g.dtype.name)


@rule(ops.quantized_matmul)
def _matmul(
    g: Methods, y: Methods, a: Any, b: Any, bias: Methods, *, a_scale: Any, b_scale: Any, **options: Any
) -> Gradients:
    g, terms = _terms(ops.quantized_matmul, g, y, (a, b, bias), options)
    terms = ops.expand_dims(terms, [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])
    rows = -2 if getattr(a_scale, "ndim", 0) == 1 else None
    return {
        "a_scale": lambda: _totals(terms * _spread(b_scale, terms.ndim, None), a_scale, rows),
        "b_scale": lambda: _totals(terms * _spread(a_scale, terms.ndim, rows), b_scale, None),
        "bias": lambda: _totals(g, bias, None),
    }


@rule(ops.quantized_conv1d, ops.quantized_conv2d, ops.quantized_conv3d)
def _conv(
    g: Methods, y: Methods, x: Methods, weight: Methods, bias: Methods, *geometry: Any, **options: Any
) -> Gradients:
    operator = getattr(ops, f"quantized_conv{weight.ndim - 2}d")
    (g, terms), axis = _terms(operator, g, y, (x, weight, bias, *geometry), options), 1 - weight.ndim
    first, second = options["input_scale"], options["weight_scale"]
    return {
        "input_scale": lambda: _totals(terms * _spread(second, g.ndim, axis), first, None),
        "weight_scale": lambda: _totals(terms * _spread(first, g.ndim, None), second, axis),
        "bias": lambda: _totals(g, bias, axis),
    }
