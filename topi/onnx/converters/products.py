"""Products of matrices and tensors."""

from typing import Any

import topi
from schedules import te
from topi.errors import ShapeError
from topi.onnx.converters.arithmetic import as_type, is_float, wide
from topi.onnx.table import register
from topi.operators.shapes import same_shape, same_size
from topi.ops.attributes import fits_within
from topi.ops.declaring import internal
from topi.ops.precision import widened
from topi.ops.views import made


@register("MatMul")
def matmul(a: Any, b: Any) -> Any:
    return topi.matmul(a, b)


def _scaled(x: Any, factor: float) -> Any:
    if factor == 1:
        return x
    if is_float(x):
        return x * factor
    is_whole = float(factor).is_integer() and 0 <= factor < 2**31
    return x * int(factor) if is_whole else as_type(x, "float64") * factor


@register("Gemm", since=7)
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    opset: int,
) -> Any:
    if b.ndim != 2 or (a.ndim != 2 if opset < 29 else not a.ndim):
        raise ShapeError(f"It multiplies matrices, not the shapes {a.shape} and {b.shape}.")
    a = topi.matrix_transpose(a) if transA and a.ndim > 1 else a
    shape = (*a.shape[:-1], b.shape[0 if transB else 1])
    if c is not None and not fits_within(c.shape, shape):
        raise ShapeError(f"C, of shape {c.shape}, does not broadcast to the result's {shape}.")
    dtype, c = a.dtype, c if beta else None
    if alpha == 1 and (c is None or beta == 1):
        if transB or (c is not None and dtype.itemsize < 4):  # A half type's bias is added before rounding.
            return topi.linear(a, b if transB else topi.matrix_transpose(b), c)
        return topi.matmul(a, b) if c is None else topi.matmul(a, b) + c
    product = _scaled((topi.linear if transB else topi.matmul)(wide(a), wide(b)), alpha)
    return as_type(product if c is None else product + _scaled(wide(c), beta), dtype)


@register("Einsum")
def einsum(*operands: Any, equation: str) -> Any:
    return topi.einsum(equation, *operands)


@internal
def _grouped_matmul(x: te.Tensor, weights: te.Tensor, groups: te.Tensor, bias: te.Tensor | None) -> te.Tensor:
    """Reads each group's matrix in place, where the standard's body would copy it for each row."""
    shape, k = (*groups.shape, weights.shape[2]), te.reduce_axis((0, x.shape[1]), "k")
    product = made(
        "product",
        shape,
        lambda m, s, n: te.sum(widened(x(m, k)) * widened(weights(groups(m, s), k, n)), axis=k),
    )

    def shifted(m: Any, s: Any, n: Any) -> Any:
        total = product(m, s, n)
        return (total if bias is None else total + widened(bias(groups(m, s), n))).astype(x.dtype)

    return made("grouped_matmul", shape, shifted)


@register("GroupedMatMul")
def grouped_matmul(x: Any, weights: Any, groups: Any, bias: Any = None, *, transB: int = 0) -> Any:
    shapes = ", ".join(str(each.shape) for each in (x, weights, groups, bias) if each is not None)
    if (x.ndim, weights.ndim, groups.ndim) == (2, 3, 2):
        weights = topi.matrix_transpose(weights) if transB else weights
        count, inner, outer = weights.shape
        fits = same_size(x.shape[1], inner) and same_size(x.shape[0], groups.shape[0])
        if fits and (bias is None or same_shape(bias.shape, (count, outer))):
            return _grouped_matmul(x, weights, groups, bias)
    raise ShapeError(
        f"It takes the shapes (M, K), {'(G, N, K)' if transB else '(G, K, N)'}, (M, S) and (G, N), not {shapes}."
    )
