"""The operators that take only sparse matrices."""

from collections.abc import Callable

from genericfunc import ArgumentError
from schedules import te
from topi.core.csr import CSR, taken
from topi.core.operator import Operator
from topi.core.shapes import same_shape, same_size
from topi.errors import ShapeError
from topi.ops.declaring import internal, tensor
from topi.ops.stages import common_dtype, converted, made, widened
from topi.sparse.checking import by_column, column_of, sparse
from topi.sparse.rows import row_of_each


def _declared(definition: Callable[..., te.Tensor]) -> Operator:
    return Operator(definition, f"topi.sparse.{definition.__name__}")


def as_csr(matrix: CSR) -> CSR:
    """The parts of a sparse matrix of SciPy, CuPy or PyTorch: its own arrays if it is CSR, else converted ones."""
    if type(matrix) is CSR:
        return matrix
    if (found := taken(matrix)) is None:
        raise ArgumentError(
            f"Expected a sparse matrix that requires no gradients, not this {type(matrix).__name__}."
        )
    return found[0]


@_declared
def to_dense(matrix: CSR, /) -> te.Tensor:
    """A dense copy."""
    matrix = sparse(matrix, "matrix")
    (height, width), count = matrix.shape, matrix.values.shape[0]
    rows, zero = row_of_each(matrix), te.const(0, matrix.dtype)
    zeros = te.compute((height, width), lambda i, j: zero, "zeros")

    def update(k: te.Expr) -> tuple[object, te.Expr]:
        place = te.minimum(rows[k], height - 1), column_of(matrix, k, rows[k] < height)
        return place, te.if_then_else(rows[k] < height, matrix.values[k], zero)

    return te.scatter(zeros, (count,), update, te.sum, "to_dense")


@internal
def at_non_zeros(pattern: CSR, x: te.Tensor, /) -> te.Tensor:
    """The elements of `x`, which has the shape of `pattern`, at its non-zeros: the transpose of `to_dense`."""
    rows, height = row_of_each(pattern), pattern.shape[0]
    picked = by_column(x.shape, lambda i, j: x[i, j], "dense")

    def element(k: te.Expr) -> te.Expr:
        return te.if_then_else(rows[k] < height, picked[rows[k], pattern.columns[k]], 0)

    return made("at_non_zeros", pattern.values.shape, element)


@_declared
def sampled_matmul(pattern: CSR, x1: te.Tensor, x2: te.Tensor, /) -> te.Tensor:
    """The elements of ``x1 @ x2`` at the non-zeros of `pattern`, in their order. Its values are not read."""
    pattern, a, b = sparse(pattern, "pattern"), tensor(x1, "x1"), tensor(x2, "x2")
    are_matrices = a.ndim == b.ndim == 2 and same_size(a.shape[1], b.shape[0])
    if not (are_matrices and same_shape((a.shape[0], b.shape[1]), pattern.shape)):
        raise ShapeError(f"The product of {a.shape} and {b.shape} is no matrix of shape {pattern.shape}.")
    count, dtype = pattern.values.shape[0], common_dtype(a, b)
    rows, inner = row_of_each(pattern), te.reduce_axis((0, a.shape[1]), "inner")
    right = by_column(b.shape[::-1], lambda j, d: b[d, j], "right")
    wide = "int64" if dtype == "bool" else dtype

    def sample(k: te.Expr) -> te.Expr:
        left = a[te.minimum(rows[k], a.shape[0] - 1), inner]
        column = te.if_then_else(rows[k] < a.shape[0], pattern.columns[k], 0)
        term = widened(left, wide) * widened(right[column, inner], wide)
        return te.sum(term, inner, dtype=term.dtype)

    sums = te.compute((count,), sample, "products")
    used = te.compute((count,), lambda k: te.if_then_else(rows[k] < a.shape[0], sums[k], 0), "sampled")
    return converted(used, dtype, "sampled_matmul")
