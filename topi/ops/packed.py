"""Weights of 4 bits, two to a byte."""

from schedules import te
from schedules.ir import dtypes
from topi.core.shapes import same_size
from topi.errors import ShapeError
from topi.ops import scales
from topi.ops.declaring import builtin
from topi.ops.linalg import Factor, as_matmul, batch_labels
from topi.ops.precision import converted, floats
from topi.ops.scales import Scale, ZeroPoint
from topi.ops.views import made

LIMITS = {"int8": (-8, 7), "uint8": (0, 15)}
"""The least and the greatest value of 4 bits, by the type that holds them."""


@builtin
def pack_int4(weight: te.Tensor) -> te.Tensor:
    """Saturates an 8-bit matrix to 4 bits, and packs each even row into the low half of a byte and the next above.

    The result keeps the dtype, which says whether the halves are signed.
    """
    w = scales.integers(weight, "weight", tuple(LIMITS))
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

    Without `block_size`, the scale and the zero point broadcast to the weight. The zero point is not packed.
    `strict` is as in `quantize`.
    """
    x, w = floats(x, "x"), scales.integers(packed, "packed", tuple(LIMITS))
    if not x.ndim or w.ndim != 2 or not same_size(w.shape[0], (x.shape[-1] + 1) // 2):
        raise ShapeError(
            f"int4_matmul takes the shapes (..., inputs) and (ceil(inputs / 2), outputs), not {x.shape} and {w.shape}."
        )
    working, k = dtypes.widened(x.dtype), te.reduce_axis((0, x.shape[-1]), "k")
    layout = (x.shape[-1], w.shape[1]), None if block_size is None else 0, block_size
    step = scales.lookup(scales.scale_of(scale, "scale", working, strict=strict), "scale", *layout)
    zero = scales.lookup(
        scales.zero_point_of(zero_point, "zero_point", w.dtype, LIMITS[w.dtype]), "zero_point", *layout
    )

    def weight(*at: te.Expr) -> te.Expr:
        value = four_bits(w, *at) if zero(at) is None else four_bits(w, *at) - zero(at).astype("int32")
        return value.astype(working) * te.const(step(at))

    product = made(
        "int4_matmul",
        (*x.shape[:-1], w.shape[1]),
        lambda *at: te.sum(x(*at[:-1], k).astype(working) * weight(k, at[-1]), axis=k),
    )
    rows = batch_labels(x.ndim - 1)
    left, right = (
        Factor(x, (*rows, "k"), working),
        Factor(made("weight", layout[0], weight), ("k", "j"), working),
    )
    return converted(
        as_matmul(product, left, right, (*rows, "j"), x.dtype), x.dtype, f"int4_matmul.{x.dtype}"
    )


int4_matmul.keeps_bytes = True
