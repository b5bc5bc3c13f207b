"""Quantised arrays, in which the integer ``q`` stands for ``(q - zero_point) * scale``, and their products.

A product sums the raw 8-bit elements, which is what the integer instructions match. Zero points are corrected
afterwards, through sums of each operand alone.
"""

import math
from collections.abc import Callable, Sequence

import attrs
from numpy.typing import DTypeLike

from genericfunc import ArgumentError
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Size
from topi.core.shapes import same_shape
from topi.dispatch.inner_calls import stands_for
from topi.errors import ShapeError
from topi.ops import convolution, linalg, scales
from topi.ops.declaring import Index, PerAxis, builtin, tensor
from topi.ops.parameters import one_of
from topi.ops.precision import converted, floats
from topi.ops.scales import Lookup, Scale, ZeroPoint, lookup, scale_of, zero_point_of
from topi.ops.views import made, replaced
from topi.ops.windows import padded, places, positions, taps, with_space

BYTES = ("int8", "uint8")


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
    return made(
        "quantize",
        x.shape,
        lambda *at: scales.saturated(x(*at).astype(working) / step(at), zero(at), dtype, strict=strict),
    )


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
        lambda sums: sums,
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

    def sums(x: te.Tensor, axis: int, name: str) -> te.Tensor:
        k = te.reduce_axis((0, depth), "k")
        return made(
            name,
            replaced(x.shape, axis, 1),
            lambda *at: te.sum(x(*replaced(at, axis, k)).astype("int32"), axis=k),
        )

    sides = (
        _Side("a", a.dtype, a_scale, a_zero_point, by_row, by_row(sums(a, a.ndim - 1, "row_sums"), "a")),
        _Side(
            "b",
            b.dtype,
            b_scale,
            b_zero_point,
            by_column,
            by_column(sums(b, max(b.ndim - 2, 0), "column_sums"), "b"),
        ),
    )
    ending = _Ending(bias, None, activation, out_scale, out_zero_point, dtype, strict)
    return _finished("quantized_matmul", shape, lambda at: product(*at), depth, sides, ending)


def convolution_of(rank: int | None) -> Callable[..., te.Tensor]:
    """The definition over `rank` spatial axes; with None, over as many as its weight has."""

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
        axes = w.ndim - 2 if rank is None else rank
        steps, ends, gaps, count = convolution.geometry(axes, w, stride, padding, dilation, groups)
        windows = convolution.sliding(with_space(x, axes), w, steps, ends, gaps, count)
        lead, (outputs, members) = x.ndim - axes - 1, w.shape[:2]
        filters, space = outputs // count, positions(x, windows)
        shape = (*x.shape[:lead], outputs, *space)
        if bias is not None and not same_shape(tensor(bias, "bias").shape, [outputs]):
            raise ShapeError(
                f"'bias' must have the shape ({outputs},), one for each output, not {bias.shape}."
            )

        def for_all(value: object, name: str) -> Lookup:
            return lookup(value, name, ())

        def by_output(value: object, name: str) -> Lookup:
            return lookup(value, name, shape, lead)

        fill = for_all(zero_point_of(input_zero_point, "input_zero_point", x.dtype), "input_zero_point")(())
        source = padded(x, windows, 0 if fill is None else fill)
        channel, along = te.reduce_axis((0, members), "c"), taps(windows)
        # The groups have an axis of their own, so that no index of a reduction holds a division.
        outer = (*x.shape[:lead], *([count] if count > 1 else []))

        def pixel(at: Sequence[Index]) -> te.Expr:
            first = at[lead] * members if count > 1 else 0
            return source(*at[:lead], first + channel, *places(windows, at[-axes:], along)).astype("int32")

        def coefficient(output: Index) -> te.Expr:
            return w(output, channel, *along).astype("int32")

        def term(at: Sequence[Index]) -> te.Expr:
            return pixel(at) * coefficient((at[lead] * filters if count > 1 else 0) + at[-axes - 1])

        def group_of(at: Sequence[Index]) -> Sequence[Index]:
            return (*at[:lead], *([at[lead] // filters] if count > 1 else []))

        summed = [channel, *along]
        product = made("sums", (*outer, filters, *space), lambda *at: te.sum(term(at), axis=summed))
        pixels = made("window_sums", (*outer, *space), lambda *at: te.sum(pixel(at), axis=summed))
        weights = made("filter_sums", [outputs], lambda output: te.sum(coefficient(output), axis=summed))
        sides = (
            _Side(
                "input",
                x.dtype,
                input_scale,
                input_zero_point,
                for_all,
                lambda at: pixels(*group_of(at), *at[-axes:]),
            ),
            _Side(
                "weight", w.dtype, weight_scale, weight_zero_point, by_output, lambda at: weights(at[lead])
            ),
        )
        return _finished(
            "quantized_convolution",
            shape,
            lambda at: product(*group_of(at), at[lead] % filters if count > 1 else at[lead], *at[-axes:]),
            math.prod(w.shape[1:]),
            sides,
            _Ending(bias, lead, activation, out_scale, out_zero_point, dtype, strict),
        )

    quantized_conv.__name__ = quantized_conv.__qualname__ = f"quantized_conv{rank or 'n'}d"
    return quantized_conv


quantized_conv1d, quantized_conv2d, quantized_conv3d = (builtin(convolution_of(rank)) for rank in (1, 2, 3))


@attrs.frozen(eq=False)
class _Side:
    """One operand of a product."""

    name: str
    dtype: str
    scale: Scale | None
    zero_point: ZeroPoint
    spread: Callable[[object, str], Lookup]
    """Lays its scale or its zero point over the result."""
    sums: Lookup
    """For each place in the result, the sum of this operand's elements that it is made from."""


@attrs.frozen(eq=False)
class _Ending:
    bias: te.Tensor | None
    bias_axis: int | None
    activation: str | None
    scale: Scale | None
    zero_point: ZeroPoint
    dtype: DTypeLike | None
    strict: bool


def _finished(
    name: str, shape: Sequence[Size], product: Lookup, depth: Size, sides: Sequence[_Side], ending: _Ending
) -> te.Tensor:
    """All that follows the sum of `depth` raw products, in one stage."""
    zeros = [
        side.spread(zero_point_of(side.zero_point, label, side.dtype), label)
        for side in sides
        for label in [f"{side.name}_zero_point"]
    ]
    dtype, working = _result_dtype(sides, ending)
    bias = None if ending.bias is None else tensor(ending.bias, "bias")
    if bias is not None and bias.dtype != "int32" and not (working and dtypes.is_float(bias.dtype)):
        raise ArgumentError(f"'bias' must hold int32, or with scales floats, not {bias.dtype}.")
    shift = lookup(bias, "bias", shape, ending.bias_axis)
    if ending.activation is not None:
        one_of(ending.activation, ("relu", "relu6") if working else ("relu",), "activation")

    def total(at: Sequence[Index]) -> te.Expr:
        left, right = (
            None if zero_point(at) is None else zero_point(at).astype("int32") for zero_point in zeros
        )
        value: te.Expr = product(at)
        if left is not None:
            value = value - left * sides[1].sums(at)
        if right is not None:
            own = sides[0].sums(at)
            value = value - right * (own if left is None else own - left * te.const(depth).astype("int32"))
        return value + te.const(shift(at)) if bias is not None and bias.dtype == "int32" else value

    if working is None:
        return made(name, shape, lambda *at: te.maximum(total(at), 0) if ending.activation else total(at))
    first, second = (
        side.spread(scale_of(side.scale, label, working, strict=ending.strict), label)
        for side in sides
        for label in [f"{side.name}_scale"]
    )
    is_quantised, layout = ending.scale is not None, (shape, ending.bias_axis)
    step = lookup(
        scale_of(ending.scale, "out_scale", working, strict=ending.strict) if is_quantised else None,
        "out_scale",
        *layout,
    )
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


def _result_dtype(sides: Sequence[_Side], ending: _Ending) -> tuple[str, str | None]:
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
