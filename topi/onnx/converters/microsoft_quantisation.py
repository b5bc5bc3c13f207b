"""What ONNX Runtime's quantisers write: weights in blocks, dynamic quantisation and the QLinear family."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from genericfunc import InvalidValueError
from schedules.ir import dtypes
from schedules.te.tensor import Size
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.converters.activations import leaky_relu, of_rows
from topi.onnx.converters.microsoft_attention import check_plain, self_attention
from topi.onnx.converters.microsoft_layers import embedded, microsoft
from topi.onnx.converters.pools import average_pool
from topi.onnx.converters.quantisation import (
    dequantize_linear,
    dynamic_quantize_linear,
    qlinear_conv,
    quantize_linear,
)
from topi.onnx.converters.recurrent import recurrent_layer
from topi.onnx.operands import (
    as_dtype,
    check_shape,
    check_shapes,
    computable,
    flat,
    ops,
    scalar,
    without_wrapping,
)
from topi.onnx.registry import Outputs
from topi.ops.declaring import axis_of
from topi.ops.stages import replaced

_OPSET = 21  # Of the standard's operators that these are made of.


def _check_blocks(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise InvalidValueError(f"'bits' is 2, 4 or 8, not {bits}.")
    if block_size < 16 or block_size.bit_count() != 1:
        raise InvalidValueError(f"'block_size' is a power of two, and at least 16, not {block_size}.")


def _fields(packed: Value, bits: int, length: Size | None = None) -> Value:
    """The first `length` integers in the bytes of the last axis, from each byte's low bits up."""
    if bits < 8:
        shifts = ops.arange(0, 8, bits, dtype=np.uint8)
        parts = ops.bitwise_and(ops.bitwise_right_shift(ops.expand_dims(packed, -1), shifts), 2**bits - 1)
        packed = ops.reshape(parts, (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))
    return packed[..., :length]


def _rows(x: Value, rows: int, columns: int, name: str) -> Value:
    """Older models have these matrices flat."""
    if x.size != rows * columns:
        raise ShapeError(f"{name!r} must have {rows} rows of {columns} elements, not the shape {x.shape}.")
    return ops.reshape(x, (rows, columns))


@microsoft("MatMulNBits")
def matmul_nbits(
    x: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
) -> Value:
    """`accuracy_level` is the least that will do, and float32 meets every level."""
    _check_blocks(bits, block_size)
    if accuracy_level not in range(5) or min(K, N) < 1:
        raise InvalidValueError(
            f"'accuracy_level' is 0 to 4 and K and N are positive, not {accuracy_level, K, N}."
        )
    check_shape(x, (*x.shape[:-1], K), "A")
    check_shape(bias, (N,), "bias")
    blocks = -(-K // block_size)
    packed, steps = (
        _rows(packed, N, blocks * block_size * bits // 8, "B"),
        _rows(scales, N, blocks, "scales").mT,
    )
    zeros: Value | int = 2 ** (bits - 1)
    if zero_points is not None and zero_points.dtype == np.uint8:
        zeros = _fields(_rows(zero_points, N, -(-blocks * bits // 8), "zero_points"), bits, blocks).mT
    elif zero_points is not None:
        zeros = _rows(zero_points, N, blocks, "zero_points").mT
    if groups is not None:  # Each row of the weight names its block.
        groups = without_wrapping(flat(groups)[:K], blocks)
        steps = ops.take(steps, groups, 0)
        zeros = ops.take(zeros, groups, 0) if isinstance(zeros, Value) else zeros
    if bits == 4:
        weight = packed[:, : (K + 1) // 2].mT
    else:
        weight = _fields(packed, bits, K).mT
        weight = ops.pack_int4(weight) if bits == 2 else weight
    product = ops.int8_matmul if bits == 8 else ops.int4_matmul
    y = product(x, weight, steps, zeros, block_size=block_size if groups is None else None, strict=False)
    return y if bias is None else ops.add(y, bias)


@microsoft("GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """It gathers before it dequantises, so the table stays as small as it is. A bad index gives zeros."""
    _check_blocks(bits, block_size)
    along, blocked = axis_of(gather_axis, data.ndim), axis_of(quantize_axis, data.ndim)
    is_narrow = data.dtype.name in dtypes.NARROW
    bits = 8 if is_narrow else bits  # ONNX's 4-bit types arrive with a byte for each element.
    if bits < 8 and along == data.ndim - 1:
        raise InvalidValueError("Bytes that hold several elements cannot be gathered along their last axis.")
    shape = replaced(data.shape, data.ndim - 1, data.shape[-1] * (8 // bits))
    check_shape(scales, replaced(shape, blocked, -(-shape[blocked] // block_size)), "scales")
    packed_shape = (*scales.shape[:-1], -(-scales.shape[-1] * bits // 8))
    check_shape(zero_points, packed_shape, "zero_points")
    indices = as_dtype(indices, np.int64)
    is_inside = ops.logical_and(indices >= -shape[along], indices < shape[along])
    indices = ops.where(is_inside, indices % shape[along], 0)
    rows = indices // block_size if along == blocked else indices
    values, steps = _fields(ops.take(computable(data), indices, along), bits), ops.take(scales, rows, along)
    zeros: Value | int = 0 if is_narrow else 2 ** (bits - 1)
    if zero_points is not None:
        zeros = _fields(ops.take(computable(zero_points), rows, along), bits, steps.shape[-1])
    axis = blocked + (indices.ndim - 1) * (blocked > along)
    layout = {} if along == blocked else {"axis": axis, "block_size": block_size}
    y = ops.dequantize(values, steps, zeros, strict=False, **layout)
    return ops.where(ops.reshape(is_inside, (*indices.shape, *[1] * (data.ndim - along - 1))), y, 0)


@microsoft("QuantizeLinear")
def quantize(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    return quantize_linear(x, scale, zero_point, axis=axis, opset=_OPSET)


@microsoft("DequantizeLinear")
def dequantize(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    return dequantize_linear(x, scale, zero_point, axis=axis, opset=_OPSET)


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    zeros = {"a_zero_point": a_zero_point, "b_zero_point": b_zero_point}
    return ops.quantized_matmul(a, b, bias, a_scale=a_scale, b_scale=b_scale, strict=False, **zeros)


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    x: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    quantised: Any = dynamic_quantize_linear(x)
    return matmul_integer_to_float(quantised[0], b, quantised[1], b_scale, quantised[2], b_zero_point, bias)


@microsoft("QGemm")
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    check_shapes("_ _, _ _", A=a, B=b)
    if (y_scale is None) != (y_zero_point is None):
        raise InvalidValueError("'y_scale' and 'y_zero_point' come together.")
    return ops.quantized_matmul(
        a.mT if transA else a,
        b.mT if transB else b,
        c,
        a_scale=scalar(a_scale, "a_scale") * alpha,
        a_zero_point=scalar(a_zero_point, "a_zero_point"),
        b_scale=b_scale,
        b_zero_point=b_zero_point,
        out_scale=y_scale,
        out_zero_point=y_zero_point,
        strict=False,
    )


@microsoft("QAttention")
def qattention(
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    padding: Value | None = None,
    x_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    outputs: int | None,
    **attributes: Any,
) -> Outputs:
    check_plain(attributes)
    check_shapes("_ _ inputs, inputs outputs, outputs", input=x, weight=weight, bias=bias)
    x_scale = scalar(x_scale, "input_scale")
    projected = matmul_integer_to_float(
        x, weight, x_scale, weight_scale, x_zero_point, weight_zero_point, bias
    )
    return self_attention(projected, padding, past, None, outputs=outputs, **attributes)


@microsoft("QEmbedLayerNormalization")
def qembed_layer_normalization(
    ids: Value, segments: Value | None, *inputs: Any, epsilon: float = 1e-12
) -> Outputs:
    tables, mask, scales, zero_points = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    if tables[2] is not None and scales[2] is None:
        raise InvalidValueError("'segment_embedding' needs its scale.")

    def decoded(rows: Value, place: int) -> Value:
        return _real(rows, scales[place], zero_points[place])

    return embedded(ids, segments, tables, mask, None, epsilon, decoded)[:2]


@microsoft("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(x: Value, w: Value, r: Value, *inputs: Any, **attributes: Any) -> Outputs:
    """The weights have their gates last. The input is quantised as a whole, and the hidden state at each step."""
    *others, w_scale, w_zero_point, r_scale, r_zero_point = inputs
    check_shapes("_ _ inputs, sides inputs gates, sides _ gates", X=x, W=w, R=r)
    sides, depth, gates = w.shape

    def by_column(value: Value, name: str) -> Value:
        check_shape(value, (sides,) if value.ndim == 1 else (sides, gates), name)
        return ops.broadcast_to(ops.reshape(value, (sides, 1, -1)), (sides, 1, gates))

    columns = ops.reshape(ops.permute_dims(w, (1, 0, 2)), (depth, sides * gates))
    step, zero = flat(by_column(w_scale, "W_scale")), flat(by_column(w_zero_point, "W_zero_point"))
    driven = dynamic_quantize_matmul(x, columns, step, zero)
    recurrent = ops.dequantize(
        r, by_column(r_scale, "R_scale"), by_column(r_zero_point, "R_zero_point"), strict=False
    )
    return recurrent_layer("LSTM", x, w.mT, recurrent.mT, *others, quantised_share=driven, **attributes)


def _real(x: Value, scale: Value, zero_point: Value | None) -> Value:
    zero = None if zero_point is None else scalar(zero_point, "zero_point")
    return ops.dequantize(x, scalar(scale, "scale"), zero, strict=False)


def _requantised(function: Callable[..., Value], operands: Sequence[Any], result: Sequence[Value]) -> Value:
    """`operands` has a scale and a zero point after each array, and `result` has the result's."""
    real = [_real(*operands[at : at + 3]) for at in range(0, len(operands), 3)]
    scale, *zero = map(scalar, result, ("scale", "zero_point"))
    return ops.quantize(function(*real), scale, *zero, dtype=operands[0].dtype.name, strict=False)


def _channels_first(
    function: Callable[..., Value], x: Value, *others: Value, channels_last: int = 0, **rest: Any
) -> Value:
    if not channels_last:
        return function(x, *others, **rest)
    return ops.moveaxis(function(ops.moveaxis(x, -1, 1), *others, **rest), 1, -1)


def _global_average(x: Value) -> Value:
    check_shapes("_ _ _ ...", X=x)
    return ops.mean(x, axis=tuple(range(2, x.ndim)), keepdims=True)


def _register_qlinear(name: str, count: int, function: Callable[..., Value]) -> None:
    @microsoft(f"QLinear{name}")
    def converter(*inputs: Value, **attributes: Any) -> Value:
        return _requantised(
            functools.partial(function, **attributes), inputs[: 3 * count], inputs[3 * count :]
        )


_QLINEAR: dict[str, tuple[int, Callable[..., Value]]] = {
    "Add": (2, ops.add),
    "AveragePool": (1, functools.partial(_channels_first, average_pool, opset=_OPSET)),
    "GlobalAveragePool": (1, functools.partial(_channels_first, _global_average)),
    "LeakyRelu": (1, leaky_relu),
    "Mul": (2, ops.multiply),
    "ReduceMean": (1, lambda x, axes, keepdims: ops.mean(x, axis=axes or None, keepdims=bool(keepdims))),
    "Sigmoid": (1, ops.sigmoid),
    "Softmax": (1, functools.partial(of_rows, ops.softmax, axis=-1)),
}
"""How many operands each has, and what it does with their real values."""
for _name, _row in _QLINEAR.items():
    _register_qlinear(_name, *_row)
microsoft("QLinearConv")(functools.partial(_channels_first, qlinear_conv))


@microsoft("QLinearWhere")
def qlinear_where(condition: Value, *inputs: Value) -> Value:
    return _requantised(functools.partial(ops.where, condition), inputs[:6], inputs[6:])


@microsoft("QLinearConcat")
def qlinear_concat(scale: Value, zero_point: Value, *inputs: Value, axis: int) -> Value:
    if len(inputs) % 3 or any(part is None for part in inputs):
        raise InvalidValueError("Each array that it joins is followed by its scale and its zero point.")
    return _requantised(lambda *parts: ops.concat(parts, axis), inputs, (scale, zero_point))
