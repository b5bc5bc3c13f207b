"""Products of matrices and tensors, and determinants."""

from collections.abc import Sequence

from schedules import te
from schedules.ir import dtypes
from topi.core.shapes import same_size
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.operands import as_dtype, check_shapes, is_float, ops, wide, without_wrapping
from topi.onnx.registry import register
from topi.ops.declaring import internal
from topi.ops.parameters import fits_within
from topi.ops.stages import converted, made, widened


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if is_float(x):
        return ops.multiply(x, factor)
    least, most = dtypes.limits(x.dtype.name)
    is_whole = float(factor).is_integer() and least <= factor <= most
    return ops.multiply(x, int(factor)) if is_whole else ops.multiply(as_dtype(x, "float64"), factor)


@register("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    opset: int,
) -> Value:
    if b.ndim != 2 or (a.ndim != 2 if opset < 29 else not a.ndim):
        raise ShapeError(f"It multiplies matrices, not the shapes {a.shape} and {b.shape}.")
    a = a.mT if transA and a.ndim > 1 else a
    shape = (*a.shape[:-1], b.shape[0 if transB else 1])
    if c is not None and not fits_within(c.shape, shape):
        raise ShapeError(f"C, of shape {c.shape}, does not broadcast to the result's {shape}.")
    dtype, c = a.dtype, c if beta else None
    if alpha == 1 and (c is None or beta == 1):
        if transB or (c is not None and dtype.itemsize < 4):  # A half type's bias is added before rounding.
            return ops.linear(a, b if transB else b.mT, c)
        return ops.matmul(a, b) if c is None else ops.matmul(a, b) + c
    product = _scaled((ops.linear if transB else ops.matmul)(wide(a), wide(b)), alpha)
    return as_dtype(product if c is None else product + _scaled(wide(c), beta), dtype)


@register("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    return ops.einsum(equation, *operands)


@register("GroupedMatMul")
def grouped_matmul(
    x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    layout = "n k" if transB else "k n"
    check_shapes(f"m k, g {layout}, m s, g n", input=x, weights=weights, group_indices=groups, bias=bias)
    weights, groups = weights.mT if transB else weights, without_wrapping(groups, weights.shape[0])
    y = ops.matmul(wide(x)[:, None, None], wide(ops.take(weights, groups, 0)))[:, :, 0]
    return as_dtype(y if bias is None else y + wide(ops.take(bias, groups, 0)), x.dtype)


@register("Det")
@internal
def _determinant(x: te.Tensor) -> te.Tensor:
    """Gaussian elimination with partial pivoting. Step ``t`` clears the column ``t - 1`` below the diagonal."""
    if x.ndim < 2 or not same_size(*x.shape[-2:]):
        raise ShapeError(f"It takes square matrices, not the shape {x.shape}.")
    *batch, size, _ = x.shape
    state = te.placeholder((size + 1, *x.shape), dtypes.widened(x.dtype), "state")
    rows, steps = te.reduce_axis((0, size), "row"), (size + 1, *batch)

    def height(t: te.Expr, at: Sequence[te.Expr]) -> te.Expr:
        return te.if_then_else(rows >= t - 1, te.abs(state(t - 1, *at, rows, t - 1)), -1)

    peak = made("peak", steps, lambda t, *at: te.max(height(t, at), axis=rows))

    def first_peak(t: te.Expr, *at: te.Expr) -> te.Expr:
        """Where the peak is NaN no row has it, and any will do."""
        return te.min(te.if_then_else(height(t, at) == peak(t, *at), rows, size - 1), axis=rows)

    pivot = made("pivot", steps, first_peak)

    def eliminated(t: te.Expr, *place: te.Expr) -> te.Expr:
        *at, i, j = place
        column, chosen = t - 1, pivot(t, *at)

        def before(row: te.Expr, j: te.Expr) -> te.Expr:
            return state(t - 1, *at, row, j)

        row, lead = te.if_then_else(i == chosen, column, i), before(chosen, column)
        lower = before(row, j) - te.if_then_else(lead == 0, 0, before(row, column) / lead) * before(chosen, j)
        # An exchange of rows negates the determinant, so one of the two is negated to keep it.
        raised = te.if_then_else(chosen == column, before(chosen, j), -before(chosen, j))
        return te.if_then_else(i < column, before(i, j), te.if_then_else(i == column, raised, lower))

    first = made("first", (1, *x.shape), lambda _, *at: widened(x(*at)))
    matrices = te.scan(first, made("eliminated", state.shape, eliminated), state, name="elimination")
    product = made("product", batch, lambda *at: te.prod(matrices(size, *at, rows, rows), axis=rows))
    return converted(product, x.dtype, "determinant")
