"""What `matmul` and `linear` mean when one operand is sparse."""

import functools
import math
from collections.abc import Mapping, Sequence

from numpy.typing import DTypeLike

from genericfunc import ArgumentError, registry
from genericfunc.registry import Registration
from schedules import te
from schedules.ir import dtypes
from topi.core.csr import CSR, HOW_TO_ASK
from topi.core.operator import Operator
from topi.core.shapes import same_size
from topi.dispatch.inner_calls import stands_for
from topi.errors import ShapeError
from topi.ops.declaring import tensor
from topi.ops.linalg import linear, matmul, with_bias
from topi.ops.parameters import dtype_of
from topi.ops.stages import common_dtype, converted
from topi.ops.views import moveaxis, reshaped
from topi.sparse.checking import by_column, column_of, sparse
from topi.sparse.rows import row_of_each, row_sums

_described = functools.cache(registry.describe_default)


def definition_for(
    operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
) -> Registration | None:
    """The definition for a call with a sparse argument. None if the operator's own takes it, as a user's does."""
    if operator is matmul:
        x1, x2 = operator.bound(args, kwargs).args
        function = sparse_times_vector if getattr(x2, "ndim", None) == 1 else sparse_times_dense
        return _described(function if type(x1) is CSR else dense_times_sparse)
    if operator is linear:
        return _described(sparse_linear)
    # A compound, whose name joins those of its members, leaves the matrix to them.
    is_built_in = operator.name.startswith("topi.") and "+" not in operator.name
    if is_built_in and not operator.name.startswith("topi.sparse."):
        raise ArgumentError(f"{operator.name} has no kernel for a sparse matrix. {HOW_TO_ASK}")
    return None


def sparse_times_vector(x1: CSR, x2: te.Tensor, /, *, dtype: DTypeLike | None = None) -> te.Tensor:
    return sparse_times_dense(x1, x2, dtype=dtype)


def sparse_times_dense(x1: CSR, x2: te.Tensor, /, *, dtype: DTypeLike | None = None) -> te.Tensor:
    dense = _dense(x2, "x2")
    axis, dtype = max(dense.ndim - 2, 0), dtype_of(dtype, common_dtype(x1.values, dense))
    _check_summed("matmul", x1, 1, dense, axis)
    return converted(_moved(_gathered(x1, _moved(dense, axis, 0), dtype, "matmul"), 0, axis), dtype, "matmul")


def dense_times_sparse(x1: te.Tensor, x2: CSR, /, *, dtype: DTypeLike | None = None) -> te.Tensor:
    dense = _dense(x1, "x1")
    axis, dtype = dense.ndim - 1, dtype_of(dtype, common_dtype(x2.values, dense))
    _check_summed("matmul", x2, 0, dense, axis)
    # With the batch last, each non-zero updates a run of memory.
    across, count = _moved(dense, axis, 0), x2.values.shape[0]
    rows, wide = row_of_each(x2), _summed_as(dtype)
    zeros = te.compute((x2.shape[1], *across.shape[1:]), lambda *_: te.const(0, wide), "zeros")

    def update(k: te.Expr, *at: te.Expr) -> tuple[object, te.Expr]:
        product = _product(x2.values[k], across(rows[k], *at), dtype)
        is_used = rows[k] < x2.shape[0]
        return (column_of(x2, k, is_used), *at), te.if_then_else(is_used, product, 0)

    sums = te.scatter(zeros, (count, *across.shape[1:]), update, te.sum, "by_column")
    return converted(_moved(sums, 0, axis), dtype, "matmul")


def sparse_linear(
    input: te.Tensor | CSR, weight: te.Tensor | CSR, bias: te.Tensor | None = None
) -> te.Tensor:
    """The weight is sparse, or the input."""
    shifts = None if bias is None else _dense(bias, "bias")
    matrix = weight if type(weight) is CSR else sparse(input, "input")
    dense = _dense(input, "input") if matrix is weight else _dense(weight, "weight")
    if matrix is not weight and dense.ndim > 2:
        raise ShapeError(f"linear takes a weight of the shape (outputs, inputs), not {dense.shape}.")
    axis, dtype = dense.ndim - 1, common_dtype(matrix.values, dense, shifts)
    _check_summed("linear", matrix, 1, dense, axis)
    across = _moved(dense, axis, 0)
    sums = _gathered(matrix, across, dtype, "product")

    def operands() -> tuple[CSR, te.Tensor]:
        flat = reshaped(across, (across.shape[0], math.prod(across.shape[1:])), "input")
        return matrix, converted(across if across.ndim <= 2 else flat, dtype, "input")

    routed = stands_for(
        sums, matmul, operands, lambda y: converted(reshaped(y, sums.shape, "product"), sums.dtype, "product")
    )
    return with_bias(_moved(routed, 0, axis if matrix is weight else 0), shifts, dtype)


def _gathered(matrix: CSR, dense: te.Tensor, dtype: str, name: str) -> te.Tensor:
    """Sums over the first axis of `dense`."""
    picked = by_column(dense.shape, lambda *at: dense(*at), "dense")

    def term(i: te.Expr, k: te.Expr, *at: te.Expr) -> te.Expr:
        return _product(matrix.values[k], picked(matrix.columns[k], *at), dtype)

    return row_sums(matrix, term, dense.shape[1:], name)


def _summed_as(dtype: str) -> str:
    return "int64" if dtype == "bool" else dtypes.widened(dtype)


def _product(a: te.Expr, b: te.Expr, dtype: str) -> te.Expr:
    return a.astype(dtype).astype(_summed_as(dtype)) * b.astype(dtype).astype(_summed_as(dtype))


def _moved(values: te.Tensor, source: int, place: int) -> te.Tensor:
    moved: te.Tensor = values if source == place else moveaxis.fdefault(values, source, place)
    return moved


def _dense(value: object, name: str) -> te.Tensor:
    if type(value) is CSR:
        raise ArgumentError(f"A product takes one sparse matrix, and {name!r} must be dense. {HOW_TO_ASK}")
    return tensor(value, name)


def _check_summed(name: str, matrix: CSR, own: int, dense: te.Tensor, axis: int) -> None:
    if not dense.ndim or not same_size(matrix.shape[own], dense.shape[axis]):
        raise ShapeError(
            f"{name} sums over the {('rows', 'columns')[own]} of a sparse matrix of shape {matrix.shape}, "
            f"which do not match an array of shape {dense.shape}."
        )
