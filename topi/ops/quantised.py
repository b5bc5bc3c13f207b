"""Quantised arrays, in which the integer ``q`` stands for ``(q - zero_point) * scale``, and their products.

A product sums the raw 8-bit elements, which is what the integer instructions match. Zero points are corrected
afterwards, through sums of each operand alone. Weights of 4 bits lie two to a byte.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from numpy.typing import DTypeLike

from genericfunc import ArgumentError
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Size
from topi.core.shapes import same_size
from topi.dispatch.inner_calls import stands_for
from topi.errors import ShapeError
from topi.ops import convolution, linalg, scales
from topi.ops.declaring import Definition, Index, PerAxis, builtin, in_each_rank, tensor
from topi.ops.parameters import one_of
from topi.ops.rows import rows_of
from topi.ops.scales import Lookup, Scale, ZeroPoint, lookup, scale_of, zero_point_of
from topi.ops.stages import converted, floats, made, replaced
from topi.ops.windows import with_space

BYTES = ("int8", "uint8")
LIMITS = {"int8": (-8, 7), "uint8": (0, 15)}
"""The least and the greatest value of 4 bits, by the type that holds them."""


@builtin
def quantize(
    x: te.Tensor,
    scale: Scale,
    zero_point: ZeroPoint = None,
    *,
    axis: int | None = None,
    block_size: int | None = None,
    dtype: DTypeLike | None = None,
    strict: bool = True,
) -> te.Tensor:
    """``round(x / scale) + zero_point``, rounded half to even and saturated. NaN gives the zero point.

    `scale` and `zero_point` are numbers, or arrays with an entry for each place along `axis`, or for each
    `block_size` places. With no `axis` they broadcast. `dtype` defaults to the zero point's, else to int8.

    A scale must be positive and finite. With ``strict=False`` it may be any number, and NaN gives the least integer.
    """
    x, dtype = floats(x, "x"), scales.integer_dtype(dtype, zero_point)
    working, layout = dtypes.widened(x.dtype), (x.shape, axis, block_size)
    step = lookup(scale_of(scale, "scale", working, strict=strict), "scale", *layout)
    zero = lookup(zero_point_of(zero_point, "zero_point", dtype), "zero_point", *layout)

    def at_point(*at: te.Expr) -> te.Expr:
        return scales.saturated(x(*at).astype(working) / step(at), zero(at), dtype, strict=strict)

    return made("quantize", x.shape, at_point)


@builtin
def dequantize(
    x: te.Tensor,
    scale: Scale,
    zero_point: ZeroPoint = None,
    *,
    axis: int | None = None,
    block_size: int | None = None,
    dtype: DTypeLike | None = None,
    strict: bool = True,
) -> te.Tensor:
    """``(x - zero_point) * scale``, with the arguments of `quantize`. `dtype` defaults to the scale's, or float32."""
    x, dtype = scales.integers(x, "x"), scales.float_dtype(dtype, scale)
    working, layout = dtypes.widened(dtype), (x.shape, axis, block_size)
    step = lookup(scale_of(scale, "scale", working, strict=strict), "scale", *layout)
    zero = lookup(zero_point_of(zero_point, "zero_point", x.dtype), "zero_point", *layout)
    exact = "int64" if x.dtype == "int32" else "int32"

    def at_point(*at: te.Expr) -> te.Expr:
        steps = x(*at) if zero(at) is None else x(*at).astype(exact) - zero(at).astype(exact)
        return (steps.astype(working) * te.const(step(at))).astype(dtype)

    return made("dequantize", x.shape, at_point)


@builtin
def quantized_matmul(
    a: te.Tensor,
    b: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    a_scale: Scale | None = None,
    a_zero_point: ZeroPoint = None,
    b_scale: Scale | None = None,
    b_zero_point: ZeroPoint = None,
    activation: str | None = None,
    out_scale: Scale | None = None,
    out_zero_point: ZeroPoint = None,
    dtype: DTypeLike | None = None,
    strict: bool = True,
) -> te.Tensor:
    """``activation((a - a_zero_point) @ (b - b_zero_point) * a_scale * b_scale + bias)``, for 8-bit arrays.

    A scale or a zero point is one for all, one for each row of `a`, or one for each column of `b`. An int32 `bias`
    is added before scaling. The result is int32 with no scales, quantised with `out_scale`, and otherwise floats.
    `strict` is as in `quantize`.
    """
    a, b = scales.integers(a, "a", BYTES), scales.integers(b, "b", BYTES)
    product = stands_for(
        linalg.matmul.fdefault(a, b, dtype="int32"),
        linalg.matmul,
        lambda: [converted(operand, "int32", operand.name) for operand in (a, b)],
    )
    shape, depth = product.shape, a.shape[-1]
    batch = shape[: len(shape) - (a.ndim > 1) - (b.ndim > 1)]
    # With both axes of a matrix, whether or not an operand is a vector.
    rows = (*batch, a.shape[-2] if a.ndim > 1 else 1, 1)
    columns = (*batch, 1, b.shape[-1] if b.ndim > 1 else 1)

    def by_row(value: object, name: str) -> Lookup:
        found = lookup(value, name, rows, -2 if getattr(value, "ndim", 0) == 1 else None)
        return lambda at: found((*at[: len(batch)], at[len(batch)] if a.ndim > 1 else 0, 0))

    def by_column(value: object, name: str) -> Lookup:
        found = lookup(value, name, columns)
        return lambda at: found((*at[: len(batch)], 0, at[-1] if b.ndim > 1 else 0))

    row_sums = rows_of(a, -1).reduced(te.sum, a, "row_sums", True, "int32")
    column_sums = rows_of(b, max(b.ndim - 2, 0)).reduced(te.sum, b, "column_sums", True, "int32")
    left = _Side("a", a.dtype, a_scale, a_zero_point, by_row, by_row(row_sums, "a"))
    right = _Side("b", b.dtype, b_scale, b_zero_point, by_column, by_column(column_sums, "b"))
    ending = _Epilogue(bias, None, activation, out_scale, out_zero_point, dtype, strict)
    return _finished("quantized_matmul", shape, lambda at: product(*at), depth, (left, right), ending)


def convolution_of(rank: int) -> Definition:
    def quantized_conv(
        input: te.Tensor,
        weight: te.Tensor,
        bias: te.Tensor | None = None,
        stride: PerAxis = 1,
        padding: convolution.PaddingSpec = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        input_scale: Scale | None = None,
        input_zero_point: ZeroPoint = None,
        weight_scale: Scale | None = None,
        weight_zero_point: ZeroPoint = None,
        activation: str | None = None,
        out_scale: Scale | None = None,
        out_zero_point: ZeroPoint = None,
        dtype: DTypeLike | None = None,
        strict: bool = True,
    ) -> te.Tensor:
        """A convolution of 8-bit arrays, padded with the input's zero point, that ends as `quantized_matmul` does.

        The input has one scale and one zero point. The weight may have one for each output channel.
        """
        x, w = scales.integers(input, "input", BYTES), scales.integers(weight, "weight", BYTES)
        x, sizes = with_space(x, rank), convolution.filters_of(w, rank).shape[2:]
        geometry = convolution.geometry_of(sizes, stride, padding, dilation, groups)
        lead, outputs = x.ndim - rank - 1, w.shape[0]
        convolution.check_bias(bias, outputs)
        for_all, label = partial(lookup, shape=()), "input_zero_point"
        fill = for_all(zero_point_of(input_zero_point, label, x.dtype), label)(())
        product, pixel, axes = convolution.window_sums(x, w, geometry, "int32", 0 if fill is None else fill)
        shape, own = (*x.shape[:lead], outputs, *product.shape[-rank:]), product.ndim - rank - 1
        pixels = made("window_sums", replaced(product.shape, own), lambda *at: te.sum(pixel(*at), axes))
        totals = made("filter_sums", [outputs], lambda f: te.sum(w(f, *axes), axes, dtype="int32"))
        grouped = partial(convolution.by_group, axis=lead, outputs=outputs, groups=geometry.groups)

        def of_window(at: Sequence[Index]) -> te.Expr:
            return pixels(*replaced(grouped(at), own))

        by_filter = partial(lookup, shape=shape, axis=lead)
        sides = (
            _Side("input", x.dtype, input_scale, input_zero_point, for_all, of_window),
            _Side("weight", w.dtype, weight_scale, weight_zero_point, by_filter, lambda at: totals(at[lead])),
        )
        ending = _Epilogue(bias, lead, activation, out_scale, out_zero_point, dtype, strict)
        depth = math.prod(w.shape[1:])
        return _finished("quantized_conv", shape, lambda at: product(*grouped(at)), depth, sides, ending)

    return quantized_conv


quantized_conv1d, quantized_conv2d, quantized_conv3d = in_each_rank(convolution_of)


class _Side(NamedTuple):
    """One operand of a product."""

    name: str
    dtype: str
    scale: Scale | None
    zero_point: ZeroPoint
    spread: Callable[[object, str], Lookup]
    """Lays its scale or its zero point over the result."""
    sums: Lookup
    """For each place in the result, the sum of this operand's elements that it is made from."""

    def zeros(self) -> Lookup:
        label = f"{self.name}_zero_point"
        return self.spread(zero_point_of(self.zero_point, label, self.dtype), label)

    def steps(self, dtype: str, strict: bool) -> Lookup:
        label = f"{self.name}_scale"
        return self.spread(scale_of(self.scale, label, dtype, strict=strict), label)


class _Epilogue(NamedTuple):
    bias: te.Tensor | None
    bias_axis: int | None
    activation: str | None
    scale: Scale | None
    zero_point: ZeroPoint
    dtype: DTypeLike | None
    strict: bool


def _finished(
    name: str, shape: Sequence[Size], product: Lookup, depth: Size, sides: Sequence[_Side], ending: _Epilogue
) -> te.Tensor:
    """All that follows the sum of `depth` raw products, in one stage."""
    zeros = [side.zeros() for side in sides]
    dtype, working = _result_dtype(sides, ending)
    bias = None if ending.bias is None else tensor(ending.bias, "bias")
    if bias is not None and bias.dtype != "int32" and not (working and dtypes.is_float(bias.dtype)):
        raise ArgumentError(f"'bias' must hold int32, or with scales floats, not {bias.dtype}.")
    shift = lookup(bias, "bias", shape, ending.bias_axis)
    if ending.activation is not None:
        one_of(ending.activation, ("relu", "relu6") if working else ("relu",), "activation")

    def total(at: Sequence[Index]) -> te.Expr:
        left, right = (None if zero(at) is None else zero(at).astype("int32") for zero in zeros)
        value: te.Expr = product(at)
        if left is not None:
            value = value - left * sides[1].sums(at)
        if right is not None:
            own = sides[0].sums(at)
            value = value - right * (own if left is None else own - left * te.const(depth).astype("int32"))
        return value + te.const(shift(at)) if bias is not None and bias.dtype == "int32" else value

    if working is None:
        return made(name, shape, lambda *at: te.maximum(total(at), 0) if ending.activation else total(at))
    first, second = (side.steps(working, ending.strict) for side in sides)
    is_quantised, layout = ending.scale is not None, (shape, ending.bias_axis)
    out_scale = scale_of(ending.scale, "out_scale", working, strict=ending.strict) if is_quantised else None
    step = lookup(out_scale, "out_scale", *layout)
    zero = lookup(zero_point_of(ending.zero_point, "out_zero_point", dtype), "out_zero_point", *layout)

    has_real_bias = bias is not None and bias.dtype != "int32"
    # A bias and an activation are worked in steps of the result, which is right only for a positive, finite step.
    is_split = is_quantised and not ending.strict and (has_real_bias or ending.activation is not None)

    def at_point(*at: te.Expr) -> te.Expr:
        unit = _magnitude(step(at)) if is_split else step(at)

        def in_steps(real: te.Expr) -> te.Expr:
            return real / unit if is_quantised else real

        value = total(at).astype(working) * in_steps(first(at) * second(at))
        if has_real_bias:
            value = value + in_steps(shift(at).astype(working))
        if ending.activation is not None:
            value = te.maximum(value, 0)
        if ending.activation == "relu6":
            value = te.minimum(value, in_steps(te.const(6, working)))
        if not is_quantised:
            return value.astype(dtype)
        value = value * (unit / step(at)) if is_split else value
        return scales.saturated(value, zero(at), dtype, strict=ending.strict)

    return made(name, shape, at_point)


def _magnitude(step: te.Expr) -> te.Expr:
    """1 for 0, an infinity and NaN."""
    size = te.abs(step)
    return te.if_then_else((size > 0) & (size < math.inf), size, 1)


def _result_dtype(sides: Sequence[_Side], ending: _Epilogue) -> tuple[str, str | None]:
    """The result's type, and the type that it is scaled in, or None if it has no scales."""
    given = [side.scale for side in sides if side.scale is not None]
    names = " and ".join(f"'{side.name}_scale'" for side in sides)
    if len(given) == 1 or (ending.scale is not None and not given):
        raise ArgumentError(f"A result that is scaled needs both {names}.")
    if ending.scale is not None:
        return scales.integer_dtype(ending.dtype, ending.zero_point), "float32"
    if ending.zero_point is not None:
        raise ArgumentError("'out_zero_point' needs 'out_scale'.")
    if given:
        dtype = scales.float_dtype(ending.dtype, *given)
        return dtype, dtypes.widened(dtype)
    if ending.dtype is not None and dtypes.named(ending.dtype) != "int32":
        raise ArgumentError(f"Without {names} the result is int32, not {dtypes.named(ending.dtype)}.")
    return "int32", None


@builtin
def pack_int4(weight: te.Tensor) -> te.Tensor:
    """Saturates an 8-bit matrix to 4 bits, and packs each even row into the low half of a byte and the next above.

    The result keeps the dtype, which says whether the halves are signed.
    """
    w = scales.integers(weight, "weight", BYTES)
    if w.ndim != 2:
        raise ShapeError(f"'weight' must have the shape (inputs, outputs), not {w.shape}.")
    (rows, columns), (least, most) = w.shape, LIMITS[w.dtype]

    def half(row: te.Expr, column: te.Expr) -> te.Expr:
        return te.minimum(te.maximum(w(row, column).astype("int32"), least), most) & 15

    def at_point(pair: te.Expr, column: te.Expr) -> te.Expr:
        high = te.if_then_else(2 * pair + 1 < rows, half(2 * pair + 1, column), 0)
        return (half(2 * pair, column) | high << 4).astype(w.dtype)

    return made("pack_int4", ((rows + 1) // 2, columns), at_point)


def four_bits(packed: te.Tensor, row: te.Expr, column: te.Expr) -> te.Expr:
    value = (packed(row // 2, column).astype("int32") >> (row % 2 * 4).astype("int32")) & 15
    return (value ^ 8) - 8 if packed.dtype == "int8" else value


@builtin
def int4_matmul(
    x: te.Tensor,
    packed: te.Tensor,
    scale: Scale,
    zero_point: ZeroPoint = None,
    *,
    block_size: int | None = None,
    strict: bool = True,
) -> te.Tensor:
    """``x @ dequantize(weight, scale, zero_point, axis=0, block_size=block_size)``, given ``pack_int4(weight)``.

    Without `block_size`, the scale and the zero point broadcast to the weight. The zero point is not packed,
    and an array of them may hold floats. `strict` is as in `quantize`.
    """
    x, w = floats(x, "x"), scales.integers(packed, "packed", BYTES)
    if not x.ndim or w.ndim != 2 or not same_size(w.shape[0], (x.shape[-1] + 1) // 2):
        raise ShapeError(
            f"int4_matmul takes the shapes (..., inputs) and (ceil(inputs / 2), outputs), not {x.shape} and {w.shape}."
        )
    zero = _zero_of_weight(zero_point, w.dtype, LIMITS[w.dtype])
    return _by_weight("int4_matmul", x, w.shape[1], partial(four_bits, w), scale, zero, block_size, strict)


@builtin
def int8_matmul(
    x: te.Tensor,
    weight: te.Tensor,
    scale: Scale,
    zero_point: ZeroPoint = None,
    *,
    block_size: int | None = None,
    strict: bool = True,
) -> te.Tensor:
    """As `int4_matmul`, for floats times a `weight` of 8-bit integers, with the shape (inputs, outputs)."""
    x, w = floats(x, "x"), scales.integers(weight, "weight", BYTES)
    if not x.ndim or w.ndim != 2 or not same_size(w.shape[0], x.shape[-1]):
        raise ShapeError(
            f"int8_matmul takes the shapes (..., inputs) and (inputs, outputs), not {x.shape} and {w.shape}."
        )
    return _by_weight(
        "int8_matmul", x, w.shape[1], w, scale, _zero_of_weight(zero_point, w.dtype), block_size, strict
    )


def _zero_of_weight(
    value: ZeroPoint, dtype: str, limits: tuple[int, int] | None = None
) -> te.Tensor | te.Expr | None:
    is_real = isinstance(value, te.Tensor) and dtypes.is_float(value.dtype)
    return tensor(value, "zero_point") if is_real else zero_point_of(value, "zero_point", dtype, limits)


def _by_weight(
    name: str,
    x: te.Tensor,
    outputs: Size,
    levels: Callable[..., te.Expr],
    scale: Scale,
    zero_point: te.Tensor | te.Expr | None,
    block_size: int | None,
    strict: bool,
) -> te.Tensor:
    """`x` times the matrix that the integers `levels` stand for."""
    working, k = dtypes.widened(x.dtype), te.reduce_axis((0, x.shape[-1]), "k")
    layout = (x.shape[-1], outputs), None if block_size is None else 0, block_size
    step = lookup(scale_of(scale, "scale", working, strict=strict), "scale", *layout)
    zero = lookup(zero_point, "zero_point", *layout)

    def weight(*at: te.Expr) -> te.Expr:
        value = levels(*at)
        if zero(at) is not None:
            exact = working if dtypes.is_float(zero(at).dtype) else "int32"
            value = value.astype(exact) - zero(at).astype(exact)
        return value.astype(working) * te.const(step(at))

    def summed(*at: te.Expr) -> te.Expr:
        return te.sum(x(*at[:-1], k).astype(working) * weight(k, at[-1]), axis=k)

    product, rows = made(name, (*x.shape[:-1], outputs), summed), linalg.batch_labels(x.ndim - 1)
    left = linalg.Factor(x, (*rows, "k"), working)
    right = linalg.Factor(made("weight", layout[0], weight), ("k", "j"), working)
    product = linalg.as_matmul(product, left, right, (*rows, "j"), x.dtype)
    return converted(product, x.dtype, f"{name}.{x.dtype}")
