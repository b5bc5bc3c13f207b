"""Calls of every built-in operator, from which the suite derives its inputs."""

import zlib
from typing import Any, NamedTuple

import attrs
import numpy as np

from schedules.ir import dtypes
from targets.reference.formula import Array
from topi.core.arguments import Arguments
from topi.core.pytree import tree_map


@attrs.frozen
class _Blank:
    """An array of the dtype under test."""

    shape: tuple[int, ...]
    is_positive: bool = False


class Example(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, Any]

    def of(self, dtype: str) -> "Example":
        """Fills in arrays of this dtype. A call that has no arrays asks for the dtype instead."""
        random = np.random.default_rng(zlib.crc32(dtype.encode()))

        def made(value: object) -> object:
            if not isinstance(value, _Blank):
                return value
            values = random.normal(0, 1 if dtypes.is_float(dtype) else 4, value.shape)
            if value.is_positive or dtypes.is_unsigned(dtype):
                values = np.abs(values) + 1
            return np.asarray(values > 0 if dtype == "bool" else values).astype(dtypes.to_numpy(dtype))

        args = tree_map(made, self.args)
        return Example(args, self.kwargs if Arguments(args, {}).arrays else {**self.kwargs, "dtype": dtype})


def _x(*shape: int) -> _Blank:
    return _Blank(shape)


def _call(*args: object, **kwargs: object) -> Example:
    return Example(args, kwargs)


def _indices(*shape: int) -> Array:
    return np.random.default_rng(0).integers(0, 6, shape)


def _bytes(*shape: int) -> Array:
    return np.random.default_rng(0).integers(-128, 128, shape, np.int8)


def _windows(rank: int) -> dict[str, list[Example]]:
    space, kernel = (11, 9, 7)[:rank], (3,) * rank
    image, scales = _x(2, 4, *space), {"input_scale": 0.5, "weight_scale": 0.25}
    return {
        f"conv{rank}d": [_call(image, _x(6, 4, *kernel), _x(6), padding=1)],
        f"quantized_conv{rank}d": [
            _call(_bytes(*image.shape), _bytes(6, 4, *kernel), _x(6), padding=1, input_zero_point=3, **scales)
        ],
        f"conv_transpose{rank}d": [_call(image, _x(4, 6, *kernel), _x(6), stride=2, padding=1)],
        f"avg_pool{rank}d": [_call(image, 3, stride=2, padding=1)],
        f"max_pool{rank}d": [_call(image, 3, stride=2, padding=1)],
        f"adaptive_avg_pool{rank}d adaptive_max_pool{rank}d": [_call(image, 3)],
    }


_M = _x(6, 20)
_IMAGE = _x(2, 4, 11, 9)

_TABLE: list[dict[str, list[Example]]] = [
    {
        """abs acos acosh asin asinh atan atanh bitwise_invert ceil cos cosh exp expm1 floor isfinite isinf isnan
        log log10 log1p log2 logical_not negative positive reciprocal round sign signbit sin sinh sqrt square tan
        tanh trunc gelu leaky_relu relu sigmoid silu softplus empty_like ones_like zeros_like tril triu
        matrix_transpose permute_dims flip expand_dims sort argsort unique_padded softmax log_softmax""": [
            _call(_M)
        ],
        """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign divide
        equal floor_divide greater greater_equal hypot less less_equal logaddexp logical_and logical_or logical_xor
        maximum minimum multiply nextafter not_equal pow remainder subtract vecdot""": [_call(_M, _M)],
        "astype": [_call(_M, "float16")],
        "dropout": [_call(_M, 0.25, key=np.array([1, 2], np.uint32))],
        "clip": [_call(_M, 0, 1)],
        "where": [_call(_indices(6, 20) > 2, _M, _x(20))],
        """all any argmax argmin count_nonzero logsumexp max mean min prod std sum var cumulative_prod
        cumulative_sum""": [_call(_M, axis=1)],
        "empty ones zeros": [_call((6, 20))],
        "full": [_call((6, 20), 1)],
        "full_like": [_call(_M, 1)],
        "arange": [_call(1, 20)],
        "linspace": [_call(0.0, 1.0, 20)],
        "eye": [_call(6, 20, 1)],
        "meshgrid": [_call(_x(6), _x(20))],
        "broadcast_arrays": [_call(_x(6, 1), _x(20))],
        "broadcast_to": [_call(_x(20), (6, 20))],
        "moveaxis": [_call(_x(3, 6, 20), 0, -1)],
        "reshape": [_call(_M, (-1,))],
        "split": [_call(_M, 2, axis=1)],
        "squeeze": [_call(_x(6, 1, 20), axis=1)],
        "unstack": [_call(_x(2, 20))],
        "concat stack": [_call([_M, _M], axis=1)],
        "pad": [_call(_M, ((1, 2), (3, 1)))],
        "repeat roll": [_call(_M, 2, axis=1)],
        "tile": [_call(_M, (2, 3))],
        "slice": [_call(_M, (slice(1, None), slice(None, None, -2)))],
        "take": [_call(_M, _indices(9), axis=0)],
        "take_along_axis": [_call(_M, _indices(6, 9))],
        "scatter": [_call(_M, _indices(9, 20), _x(9, 20))],
        "topk": [_call(_M, 3)],
        "non_max_suppression_padded": [_call(_x(20, 4), _M, 5)],
        "embedding": [_call(_indices(3, 9), _M)],
        "matmul": [_call(_M, _x(20, 12))],
        "quantize": [_call(_M, 0.0625, 3)],
        "dequantize": [_call(_bytes(6, 20), _Blank((20,), is_positive=True), 3)],
        "quantized_matmul": [
            _call(_bytes(6, 20), _bytes(20, 12), _x(12), a_scale=0.5, a_zero_point=3, b_scale=0.25)
        ],
        "pack_int4": [_call(_bytes(7, 20) // 16)],
        "int8_matmul": [_call(_M, _bytes(20, 12), _Blank((3, 12), is_positive=True), block_size=8)],
        "int4_matmul": [_call(_M, _bytes(10, 12), _Blank((3, 12), is_positive=True), block_size=8)],
        "tensordot": [_call(_M, _x(20, 12), axes=1)],
        "einsum": [_call("bik,bjk->bij", _x(3, 6, 20), _x(3, 12, 20))],
        "linear": [_call(_M, _x(12, 20), _x(12))],
        "batch_norm": [_call(_IMAGE, _x(4), _Blank((4,), is_positive=True), _x(4), _x(4))],
        "group_norm": [_call(_x(3, 4, 11), 2, _x(4), _x(4))],
        "layer_norm": [_call(_M, (20,), _x(20), _x(20))],
        "rms_norm": [_call(_M, (20,), _x(20))],
        "interpolate": [_call(_IMAGE, scale_factor=2.0), _call(_IMAGE, size=(7, 13), mode="bilinear")],
        "scaled_dot_product_attention": [_call(_x(2, 6, 8), _x(2, 9, 8), _x(2, 9, 12))],
    },
    *map(_windows, (1, 2, 3)),
    # The variants that back ends commonly have another kernel for.
    {
        "add multiply": [_call(_M, _x(20)), _call(_M, 2)],
        "sum max argmax": [_call(_M, axis=0), _call(_M)],
        "softmax cumulative_sum": [_call(_M, axis=0)],
        "gelu": [_call(_M, approximate="tanh")],
        "matmul": [_call(_x(3, 6, 20), _x(3, 20, 12)), _call(_M, _x(20))],
        "conv2d": [_call(_IMAGE, _x(4, 1, 3, 3), stride=2, groups=4)],
        "max_pool2d": [_call(_IMAGE, 3, return_indices=True)],
        "scatter": [_call(_M, _indices(9, 20), _x(9, 20), reduce="sum")],
        "scaled_dot_product_attention": [_call(_x(2, 6, 8), _x(2, 6, 8), _x(2, 6, 12), is_causal=True)],
    },
]

EXAMPLES: dict[str, list[Example]] = {
    name: [
        call for part in _TABLE for names, calls in part.items() if name in names.split() for call in calls
    ]
    for name in sorted({name for part in _TABLE for names in part for name in names.split()})
}
