"""What is computed: operators, each written once as a tensor expression."""

# isort: off
import importlib as _importlib
from typing import TYPE_CHECKING

from topi.array import Array, asarray, from_dlpack
from topi.dispatch.fallback import fallback
from topi.errors import AxisError, CaptureError, FallbackWarning, GradientError, ModuleFileError, ShapeError
from topi.core.operator import Operator, operator
from topi.ops.activations import gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus
from topi.ops.attention import scaled_dot_product_attention
from topi.ops.convolution import conv1d, conv2d, conv3d
from topi.ops.transposed import conv_transpose1d, conv_transpose2d, conv_transpose3d
from topi.ops.creation import (
    arange, empty, empty_like, eye, full, full_like, linspace, meshgrid, ones, ones_like, tril, triu, zeros,
    zeros_like,
)  # fmt: skip
from topi.ops.dropout import dropout
from topi.ops.elementwise import (
    abs, acos, acosh, add, asin, asinh, astype, atan, atan2, atanh, bitwise_and, bitwise_invert,
    bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, ceil, clip, copysign, cos, cosh, divide,
    equal, exp, expm1, floor, floor_divide, greater, greater_equal, hypot, isfinite, isinf, isnan, less,
    less_equal, log, log1p, log2, log10, logaddexp, logical_and, logical_not, logical_or, logical_xor,
    maximum, minimum, multiply, negative, nextafter, not_equal, positive, pow, reciprocal, remainder, round,
    sign, signbit, sin, sinh, sqrt, square, subtract, tan, tanh, trunc, where,
)  # fmt: skip
from topi.ops.indexing import embedding, scatter, slice, take, take_along_axis
from topi.ops.linalg import einsum, linear, matmul, tensordot, vecdot
from topi.ops.manipulation import concat, pad, repeat, roll, stack, tile
from topi.ops.normalisation import batch_norm, group_norm, layer_norm, rms_norm
from topi.ops.pooling import (
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, adaptive_max_pool1d, adaptive_max_pool2d,
    adaptive_max_pool3d, avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d,
)  # fmt: skip
from topi.ops.reductions import (
    all, any, argmax, argmin, count_nonzero, cumulative_prod, cumulative_sum, logsumexp, max, mean, min, prod,
    std, sum, var,
)  # fmt: skip
from topi.ops.resizing import interpolate
from topi.ops.selection import non_max_suppression_padded, unique_padded
from topi.ops.sorting import argsort, sort, topk
from topi.ops.views import (
    broadcast_arrays, broadcast_to, expand_dims, flip, matrix_transpose, moveaxis, permute_dims, reshape,
    split, squeeze, unstack,
)  # fmt: skip
from topi import wiring as _wiring  # noqa: F401
from topi.overrides import cuda as _cuda  # noqa: F401

__all__ = [
    "Array", "AxisError", "CaptureError", "FallbackWarning", "GradientError", "Graph", "Module",
    "ModuleFileError", "Operator", "ShapeError", "abs", "acos", "acosh", "adaptive_avg_pool1d",
    "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "add", "all", "any", "arange", "argmax", "argmin", "argsort", "asarray", "asin",
    "asinh", "astype", "atan", "atan2", "atanh", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm",
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "broadcast_arrays", "broadcast_to", "capture", "ceil", "clip", "compile", "concat", "cond", "conv1d",
    "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "copysign", "cos", "cosh",
    "count_nonzero", "cumulative_prod", "cumulative_sum", "dequantize", "divide", "dropout", "einsum",
    "embedding", "empty", "empty_like", "equal", "exp", "expand_dims", "expm1", "eye", "fallback", "flip",
    "floor", "floor_divide", "from_dlpack", "full", "full_like", "gelu", "grad", "greater", "greater_equal",
    "group_norm", "hypot", "int4_matmul", "int8_matmul", "interpolate", "isfinite", "isinf", "isnan", "jit",
    "layer_norm", "leaky_relu", "less", "less_equal", "linear", "linspace", "load", "log", "log1p", "log2",
    "log10", "log_softmax", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "logsumexp", "matmul", "matrix_transpose", "max", "max_pool1d", "max_pool2d", "max_pool3d", "maximum",
    "mean", "meshgrid", "min", "minimum", "moveaxis", "multiply", "negative", "nextafter",
    "non_max_suppression_padded", "not_equal", "ones", "ones_like", "operator", "pack_int4", "pad",
    "permute_dims", "positive", "pow", "prod", "quantize", "quantized_conv1d", "quantized_conv2d",
    "quantized_conv3d", "quantized_matmul", "reciprocal", "relu", "remainder", "repeat", "reshape",
    "rms_norm", "roll", "round", "scaled_dot_product_attention", "scan", "scatter", "sigmoid", "sign",
    "signbit", "silu", "sin", "sinh", "slice", "softmax", "softplus", "sort", "split", "sqrt", "square",
    "squeeze", "stack", "std", "subtract", "sum", "take", "take_along_axis", "tan", "tanh", "tensordot",
    "tile", "topk", "tril", "triu", "trunc", "tune", "unique_padded", "unstack", "value_and_grad", "var",
    "vecdot", "where", "while_loop", "zeros", "zeros_like",
]  # fmt: skip

if TYPE_CHECKING:
    from topi import random as random
    from topi import sparse as sparse
    from topi.autodiff import grad, value_and_grad
    from topi.graph import Graph, Module, capture, compile, cond, jit, load, scan, while_loop
    from topi.ops.quantised import (
        dequantize, int4_matmul, int8_matmul, pack_int4, quantize, quantized_conv1d, quantized_conv2d,
        quantized_conv3d, quantized_matmul,
    )  # fmt: skip
    from topi.tuning import tune

_PACKAGES = ("cluster", "graph", "onnx", "random", "sparse", "testing", "tuning")
_HOMES = {
    **dict.fromkeys(("Graph", "Module", "capture", "compile", "jit", "load"), "graph"),
    **dict.fromkeys(("cond", "scan", "while_loop"), "graph"),
    **dict.fromkeys(("grad", "value_and_grad"), "autodiff"),
    "tune": "tuning",
    **dict.fromkeys(
        ("dequantize", "int4_matmul", "int8_matmul", "pack_int4", "quantize", "quantized_matmul"),
        "ops.quantised",
    ),
    **dict.fromkeys(("quantized_conv1d", "quantized_conv2d", "quantized_conv3d"), "ops.quantised"),
}


def __getattr__(name: str) -> object:
    """What few programs need loads on first use."""
    if name in _PACKAGES:
        return _importlib.import_module(f"topi.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'topi' has no attribute {name!r}")
    return globals().setdefault(name, getattr(_importlib.import_module(f"topi.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
