"""`DequantizePacked`: weights in the block formats of GGUF files."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from schedules import te
from schedules.te.tensor import Size
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.errors import MissingKernelError
from topi.onnx.operands import check_shape, ops
from topi.onnx.registry import register
from topi.onnx.tensors import dtype_of
from topi.ops.declaring import Index, internal
from topi.ops.parameters import one_of, sizes
from topi.ops.scales import float_dtype
from topi.ops.stages import made, switch

_RUN = 16  # Nearly every format has so many neighbours in neighbouring bytes, under one scale.
_CURVE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""What the 4 bits of IQ4 stand for."""
_WITH_CODEBOOKS = tuple(f"gguf:iq{name}" for name in ("1_s", "1_m", "2_xxs", "2_xs", "2_s", "3_xxs", "3_s"))


@attrs.frozen
class _Block:
    """Reads the fields of one block. Each method takes the byte at which its field starts."""

    data: te.Tensor
    first: Index

    def byte(self, start: Index) -> te.Expr:
        return self.data(self.first + start).astype("int32")

    def signed(self, start: Index) -> te.Expr:
        return self.data(self.first + start).astype("int8").astype("int32")

    def real(self, start: int, bits: int = 16) -> te.Expr:
        word = sum(self.byte(start + at).astype("uint32") << 8 * at for at in range(bits // 8))
        return te.reinterpret(f"float{bits}", te.const(word).astype(f"uint{bits}")).astype("float32")

    def field(self, start: int, bits: int, run: int, place: Index) -> te.Expr:
        """Integers that fill the lowest `bits` of `run` bytes, then their next bits, and at last move to more bytes."""
        plane, planes = place // run, 8 // bits
        byte = self.byte(start + plane // planes * run + place % run)
        return byte >> te.const(plane % planes * bits).astype("int32") & (1 << bits) - 1


def _times(scale: te.Expr, *integers: te.Expr) -> te.Expr:
    return math.prod((each.astype("float32") for each in integers), start=scale)


def _curved(code: te.Expr) -> te.Expr:
    return switch(code, [te.const(level, "int32") for level in _CURVE])


def _doubled(code: te.Expr) -> te.Expr:
    """A 4-bit float times two, which is an integer."""
    return (te.reinterpret("float4_e2m1fn", code.astype("uint8")).astype("float32") * 2).astype("int32")


def _five_bits(b: _Block, start: int, i: te.Expr) -> te.Expr:
    return b.field(start + 4, 4, 16, i) | b.field(start, 1, 1, i) << 4


def _q2_k(b: _Block, i: te.Expr) -> te.Expr:
    both = b.byte(i // 16)
    return _times(b.real(80), both & 15, b.field(16, 2, 32, i)) - _times(b.real(82), both >> 4)


def _q3_k(b: _Block, i: te.Expr) -> te.Expr:
    scale = b.field(96, 4, 8, i // 16) | b.field(104, 2, 4, i // 16) << 4
    return _times(b.real(108), scale - 32, (b.field(32, 2, 32, i) | b.field(0, 1, 32, i) << 2) - 4)


def _in_eight_groups(b: _Block, i: te.Expr, code: te.Expr) -> te.Expr:
    """Each has a scale and an offset of 6 bits. The last four's lie in the bits that the first four's leave."""
    group = i // 32

    def six_bits(kind: int) -> te.Expr:
        own = b.byte(4 + 4 * kind + group % 4)
        return te.if_then_else(group < 4, own & 63, b.field(12, 4, 4, 4 * kind + group % 4) | own >> 6 << 4)

    return _times(b.real(0), six_bits(0), code) - _times(b.real(2), six_bits(1))


def _q6_k(b: _Block, i: te.Expr) -> te.Expr:
    code = b.field(0, 4, 64, i) | b.field(128, 2, 32, i) << 4
    return _times(b.real(208), b.signed(192 + i // 16), code - 32)


def _iq4_xs(b: _Block, i: te.Expr) -> te.Expr:
    scale = b.field(4, 4, 1, i // 32) | b.field(2, 2, 1, i // 32) << 4
    return _times(b.real(0), scale - 32, _curved(b.field(8, 4, 16, i)))


def _tq1_0(b: _Block, i: te.Expr) -> te.Expr:
    """A byte is a fraction, whose digits in base 3 are elements. They lie in runs of 32, then of 16, then of 4."""
    place = te.if_then_else(i < 160, i % 32, te.if_then_else(i < 240, 32 + i % 16, 48 + i % 4))
    digit = te.if_then_else(i < 160, i // 32, te.if_then_else(i < 240, i // 16 - 10, i // 4 - 60))
    fraction = b.byte(place) * switch(digit, [te.const(3**power, "int32") for power in range(5)]) & 255
    return _times(b.real(52), (fraction * 3 >> 8) - 1)


def _mxfp4(b: _Block, i: te.Expr) -> te.Expr:
    """The scale is halved. So it has no NaN, and its two least values are denormal."""
    exponent = b.byte(0)
    bits = te.if_then_else(exponent < 2, exponent + 1 << 21, exponent - 1 << 23)
    return _times(te.reinterpret("float32", bits), _doubled(b.field(1, 4, 16, i)))


def _nvfp4(b: _Block, i: te.Expr) -> te.Expr:
    """The scale is an 8-bit float whose sign is ignored. The code of NaN is 0, or with that bit the next number."""
    code = b.byte(i // 16)
    scale = te.reinterpret("float8_e4m3fn", (code & 127).astype("uint8")).astype("float32")
    scale = te.if_then_else(code == 127, 0, te.if_then_else(code == 255, 480, scale))
    return _times(scale * 0.5, _doubled(b.field(4, 4, 8, i)))


class _Format(NamedTuple):
    elements: int
    nbytes: int
    element: Callable[[_Block, te.Expr], te.Expr]


_FORMATS = {
    "gguf:q1_0": _Format(128, 18, lambda b, i: _times(b.real(0), b.field(2, 1, 1, i) * 2 - 1)),
    "gguf:q2_0": _Format(64, 18, lambda b, i: _times(b.real(0), b.field(2, 2, 1, i) - 1)),
    "gguf:q4_0": _Format(32, 18, lambda b, i: _times(b.real(0), b.field(2, 4, 16, i) - 8)),
    "gguf:q4_1": _Format(32, 20, lambda b, i: _times(b.real(0), b.field(4, 4, 16, i)) + b.real(2)),
    "gguf:q5_0": _Format(32, 22, lambda b, i: _times(b.real(0), _five_bits(b, 2, i) - 16)),
    "gguf:q5_1": _Format(32, 24, lambda b, i: _times(b.real(0), _five_bits(b, 4, i)) + b.real(2)),
    "gguf:q8_0": _Format(32, 34, lambda b, i: _times(b.real(0), b.signed(2 + i))),
    "gguf:q8_1": _Format(32, 36, lambda b, i: _times(b.real(0), b.signed(4 + i))),
    "gguf:q2_k": _Format(256, 84, _q2_k),
    "gguf:q3_k": _Format(256, 110, _q3_k),
    "gguf:q4_k": _Format(256, 144, lambda b, i: _in_eight_groups(b, i, b.field(16, 4, 32, i))),
    "gguf:q5_k": _Format(
        256, 176, lambda b, i: _in_eight_groups(b, i, b.field(48, 4, 32, i) | b.field(16, 1, 32, i) << 4)
    ),
    "gguf:q6_k": _Format(256, 210, _q6_k),
    "gguf:q8_k": _Format(256, 292, lambda b, i: _times(b.real(0, 32), b.signed(4 + i))),
    "gguf:iq4_nl": _Format(32, 18, lambda b, i: _times(b.real(0), _curved(b.field(2, 4, 16, i)))),
    "gguf:iq4_xs": _Format(256, 136, _iq4_xs),
    "gguf:tq1_0": _Format(256, 54, _tq1_0),
    "gguf:tq2_0": _Format(256, 66, lambda b, i: _times(b.real(64), b.field(0, 2, 32, i) - 1)),
    "gguf:mxfp4": _Format(32, 17, _mxfp4),
    "gguf:nvfp4": _Format(64, 36, _nvfp4),
}


@internal
def _unpacked(data: te.Tensor, name: str, blocks: Size, dtype: str) -> te.Tensor:
    elements, nbytes, element = _FORMATS[name]

    def at_point(block: te.Expr, run: te.Expr, lane: te.Expr) -> te.Expr:
        return element(_Block(data, block * nbytes), run * _RUN + lane).astype(dtype)

    return made("unpacked", (blocks, elements // _RUN, _RUN), at_point)


@register("DequantizePacked")
def dequantize_packed(x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Value:
    if format in _WITH_CODEBOOKS:
        raise MissingKernelError(f"The format {format} is not supported. These are: {', '.join(_FORMATS)}.")
    elements, nbytes, _ = _FORMATS[one_of(format, list(_FORMATS), "format")]
    if not sizes(shape, "shape") or shape[-1] % elements:
        raise ShapeError(
            f"For {format}, the last size must be a multiple of {elements}, and 'shape' is {shape}."
        )
    blocks = math.prod(shape) // elements
    check_shape(x, [blocks * nbytes], "x")
    return ops.reshape(_unpacked(x, format, blocks, float_dtype(dtype_of(output_dtype))), tuple(shape))
