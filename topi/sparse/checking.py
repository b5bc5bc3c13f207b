"""Holds a sparse matrix to its format: sizes and types when a call is defined, and pointers in its kernels."""

from collections.abc import Callable, Sequence

from genericfunc import ArgumentError
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import COMPLAINT, Size
from topi.core.csr import CSR
from topi.core.pytree import tree_map
from topi.core.shapes import same_size
from topi.errors import ShapeError
from topi.ops.declaring import tensor
from topi.ops.parameters import size
from topi.ops.stages import made

_CHECKED = "checked pointers"
_BAD_POINTERS = (
    "The row pointers of a sparse matrix must start at 0, never decrease, and not pass its last value."
)
_BAD_COLUMN = "A column index of a sparse matrix is negative, or not below its number of columns."


def sparse(value: object, name: str) -> CSR:
    """`value`, which the parameter `name` requires to be a sparse matrix, checked."""
    if type(value) is not CSR:
        raise ArgumentError(f"{name!r} must be a sparse matrix, not a dense array or a number.")
    return checked(value)


def by_column(shape: Sequence[Size], element: Callable[..., te.Expr], name: str) -> te.Tensor:
    """A tensor that is to be indexed by a matrix's columns, and blames them for an index that is outside it."""
    return made(name, shape, element, COMPLAINT + _BAD_COLUMN)


def column_of(matrix: CSR, k: te.Expr, is_used: te.Expr) -> te.Expr:
    """The column of the non-zero `k`, as a place to write to. It is 0 unless `is_used`."""
    places = by_column(matrix.shape[1:], lambda j: j.astype("int64"), "columns")
    column = te.if_then_else(is_used, places[matrix.columns[k]], 0)
    # Clamped, so that the write has no complaint of its own to put in the place of this one.
    return te.maximum(te.minimum(column, matrix.shape[1] - 1), 0)


def check_all(arguments: object) -> object:
    """`arguments`, with each sparse matrix in them `checked`."""
    return tree_map(
        lambda leaf: checked(leaf) if type(leaf) is CSR else leaf, arguments, lambda node: type(node) is CSR
    )


def checked(matrix: CSR) -> CSR:
    """The same matrix, with pointers that make a kernel raise an error if they are malformed."""
    values, columns, pointers = map(tensor, matrix[:3], CSR._fields)
    if pointers.op.tag == _CHECKED:
        return matrix
    _check_parts(values, columns, pointers, matrix.shape)
    count = values.shape[0]
    gate = made("pointers.gate", (1,), lambda _: te.const(0, "int64"), COMPLAINT + _BAD_POINTERS)

    def pointer(i: te.Expr) -> te.Expr:
        own, before = pointers[i].astype("int64"), pointers[te.maximum(i - 1, 0)].astype("int64")
        holds = (before <= own) & (own <= count) & ((i > 0) | (own == 0))
        # Clamped, so that the loops which run before the error is raised are short.
        return te.minimum(te.maximum(own, 0), count) + gate((~holds).astype("int32"))

    safe = te.compute(pointers.shape, pointer, "pointers", tag=_CHECKED)
    return CSR(values, columns, safe, (pointers.shape[0] - 1, matrix.shape[1]))


def _check_parts(values: te.Tensor, columns: te.Tensor, pointers: te.Tensor, shape: object) -> None:
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise ShapeError(f"The shape of a sparse matrix is a pair of sizes, not {shape!r}.")
    rows, _ = (size(length, "shape") for length in shape)
    for name, part in zip(CSR._fields, (values, columns, pointers), strict=False):
        if part.ndim != 1:
            raise ShapeError(f"The {name} of a sparse matrix must have one axis, not the shape {part.shape}.")
        if name != "values" and not dtypes.is_integer(part.dtype):
            raise ArgumentError(f"The {name} of a sparse matrix must be integers, not {part.dtype}.")
    if not same_size(values.shape[0], columns.shape[0]):
        raise ShapeError(
            f"A sparse matrix has {values.shape[0]} values, and {columns.shape[0]} columns for them."
        )
    if not same_size(pointers.shape[0], rows + 1):
        raise ShapeError(
            f"A sparse matrix of {rows} rows needs {rows + 1} pointers, not {pointers.shape[0]}."
        )
