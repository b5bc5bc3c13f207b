"""Quantised operators, held against NumPy and PyTorch. Scales are powers of two, so that results are exact."""

import numpy as np

import topi
from tests.topi.ops.pytorch import functional
from tests.topi.ops.rows import FLOATS, Row

BYTES = ("int8", "uint8")


def bytes_of(draw, shape, dtype=None):
    limits = np.iinfo(dtype or draw.dtype)
    return draw.array(shape, limits.dtype, limits.min, limits.max + 1)


def powers(draw, shape):
    return np.asarray(2.0 ** draw.array(shape, "int8", -4, 0), "float32")


def granular(draw, x, dtype):
    axis, block = draw.random.randrange(x.ndim), draw.random.choice([None, 2, 5])
    shape = (
        [-(-size // block) if at == axis else size for at, size in enumerate(x.shape)]
        if block
        else [x.shape[axis]]
    )
    return (x, powers(draw, shape), bytes_of(draw, shape, dtype)), {"axis": axis, "block_size": block}


def spread(value, x, axis, block_size):
    if block_size is None:
        return value.astype(float).reshape(-1, *[1] * (x.ndim - axis - 1))
    return value.astype(float).take(np.arange(x.shape[axis]) // block_size, axis)


def saturated(values, dtype):
    return np.asarray(np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(dtype)


def quantize(x, scale, zero, **layout):
    steps = np.nan_to_num(x.astype(float) / spread(scale, x, **layout))
    return saturated(np.rint(steps) + spread(zero, x, **layout), zero.dtype)


def dequantize(x, scale, zero, **layout):
    return ((x - spread(zero, x, **layout)) * spread(scale, x, **layout)).astype("float32")


def product(draw):
    (m, k, n), other = draw.shape(3, 3), draw.random.choice(BYTES)
    a, b = bytes_of(draw, (*draw.shape(0, 1), m, k)), bytes_of(draw, (k, n), other)
    zeros = {"a_zero_point": bytes_of(draw, [m]), "b_zero_point": bytes_of(draw, [n], other)}
    return (a, b, draw.array([n], "int32", -99, 99)), zeros


def matmul(a, b, bias, a_zero_point, b_zero_point):
    return (a.astype("int32") - a_zero_point[:, None]) @ (b.astype("int32") - b_zero_point) + bias


def convolution(rank):
    def example(draw):
        groups, other = draw.random.choice([1, 2]), draw.random.choice(BYTES)
        x, w = bytes_of(draw, (2, 3 * groups, *(7, 5, 4)[:rank])), bytes_of(draw, (4, 3, *[3] * rank), other)
        zeros = {"input_zero_point": bytes_of(draw, ()), "weight_zero_point": bytes_of(draw, [4], other)}
        return (x, w, draw.array([4], "int32", -99, 99), draw.random.randint(1, 2), 1, 1, groups), zeros

    def oracle(x, w, bias, *geometry, input_zero_point, weight_zero_point):
        w = w.astype(float) - weight_zero_point.reshape(-1, *[1] * (rank + 1))
        x = x.astype(float) - input_zero_point
        return functional(f"conv{rank}d")(x, w, bias.astype(float), *geometry).astype("int32")

    return Row(getattr(topi, f"quantized_conv{rank}d"), oracle, example, BYTES)


def pack(weight):
    halves = np.clip(weight, *((-8, 7) if weight.dtype == "int8" else (0, 15))).astype("uint8") & 15
    halves = np.pad(halves, [(0, len(halves) % 2), (0, 0)])
    return (halves[::2] | halves[1::2] << 4).view(weight.dtype)


def packed_product(draw):
    (m, k, n), dtype = draw.shape(3, 3), draw.random.choice(BYTES)
    x, blocks = draw.array((m, k), "int8", -4, 5).astype(draw.dtype), (-(-k // 4), n)
    weight = bytes_of(draw, ((k + 1) // 2, n), dtype)
    return (x, weight, powers(draw, blocks), draw.array(blocks, dtype, 0, 8)), {"block_size": 4}


def int4_matmul(x, packed, scale, zero, block_size):
    halves = np.stack([packed << 4 >> 4, packed >> 4], 1).reshape(2 * len(packed), packed.shape[1])
    weight = dequantize(halves[: x.shape[1]], scale, zero, axis=0, block_size=block_size)
    return (x.astype(float) @ weight).astype(x.dtype)


def byte_product(draw):
    (x, _, scale, zero), layout = packed_product(draw)
    weight = draw.array((x.shape[1], scale.shape[1]), zero.dtype, 0, 40)
    return (x, weight, scale, zero.astype(draw.random.choice([zero.dtype, "float32"]))), layout


def int8_matmul(x, weight, scale, zero, block_size):
    return (x.astype(float) @ dequantize(weight, scale, zero, axis=0, block_size=block_size)).astype(x.dtype)


ROWS = [
    Row(topi.quantize, quantize, lambda draw: granular(draw, draw.array(draw.shape(1)), "int8"), FLOATS),
    Row(topi.dequantize, dequantize, lambda draw: granular(draw, bytes_of(draw, draw.shape(1)), None), BYTES),
    Row(topi.quantized_matmul, matmul, product, BYTES),
    *map(convolution, (1, 2, 3)),
    Row(topi.pack_int4, pack, lambda draw: ((draw.array(draw.shape(2, 2), low=-12, high=20),), {}), BYTES),
    Row(topi.int4_matmul, int4_matmul, packed_product, FLOATS),
    Row(topi.int8_matmul, int8_matmul, byte_product, FLOATS),
]
