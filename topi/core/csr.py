"""The structure as which a sparse matrix reaches definitions, and how other libraries' matrices become it."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

from genericfunc import ArgumentError, GenericFunc
from targets.runtime.pytorch import is_tensor_type

LAYOUT = "csr"
HOW_TO_ASK = "No dense copy is made unasked: pass topi.sparse.to_dense(matrix) if you want one."


class CSR(NamedTuple):
    """Row ``i`` has ``values[k]`` in ``columns[k]``, for ``k`` from ``pointers[i]`` up to ``pointers[i + 1]``.

    The three are arrays, or tensors in a definition. Columns may be unsorted, and repeated ones add up.
    """

    values: Any
    columns: Any
    pointers: Any
    shape: tuple[Any, Any]

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return 2

    def __getitem__(self, place: Any) -> Any:
        if type(place) not in (int, slice):
            raise ArgumentError(
                f"A sparse matrix has no element to index. Loop over its values, columns and pointers. {HOW_TO_ASK}"
            )
        return tuple.__getitem__(self, place)

    def __matmul__(self, other: object) -> Any:
        return GenericFunc.get("topi.matmul")(self, other)

    def __rmatmul__(self, other: object) -> Any:
        return GenericFunc.get("topi.matmul")(other, self)


def _refuse(matrix: CSR, other: object) -> NoReturn:
    """A tuple would be joined or repeated."""
    raise ArgumentError(f"A sparse matrix has no + or *; compute with its values. {HOW_TO_ASK}")


# A named tuple's body can only declare fields and methods. With no ufuncs, `array @ matrix` comes here.
for _name in ("__add__", "__radd__", "__mul__", "__rmul__", "__array_ufunc__"):
    setattr(CSR, _name, None if _name == "__array_ufunc__" else _refuse)


def holds_sparse(values: Iterable[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind is CSR:
            return True
        if issubclass(kind, tuple | list | dict) and holds_sparse(value.values() if kind is dict else value):
            return True
    return False


def is_sparse(value: Any) -> bool:
    """Whether it is a `CSR`, or a library's sparse matrix in any format."""
    if is_tensor_type(type(value)):
        return str(value.layout).startswith("torch.sparse_")
    if not hasattr(type(value), "nnz"):
        return type(value) is CSR
    # Another thread may be in the middle of importing one.
    tests = (
        getattr(sys.modules.get(name), "issparse", None) for name in ("scipy.sparse", "cupyx.scipy.sparse")
    )
    return any(test is not None and test(value) for test in tests)


def taken(matrix: Any) -> tuple[CSR, str] | None:
    """The parts of a library's sparse matrix, and the format that it had. None for anything else."""
    if is_tensor_type(type(matrix)):
        return _from_torch(sys.modules["torch"], matrix)
    if type(matrix) is CSR or not is_sparse(matrix):
        return None
    shape, rows = _shape_of(matrix), matrix if matrix.format == LAYOUT else _converted(matrix)
    return CSR(rows.data, rows.indices, rows.indptr, shape), matrix.format


def _converted(matrix: Any) -> Any:
    # The libraries' conversions trust the indices. Checks may change what they check, so they get a copy.
    try:
        own = matrix.copy()
        if hasattr(own, "check_format"):
            own.check_format()
        return own.tocsr()
    except ValueError as error:
        raise ArgumentError(f"This {matrix.format} matrix is malformed: {error}.") from None


def _from_torch(torch: Any, tensor: Any) -> tuple[CSR, str] | None:
    given = str(tensor.layout).removeprefix("torch.sparse_")
    if given not in ("csr", "csc", "coo", "bsr", "bsc") or tensor.requires_grad:
        return None
    shape = _shape_of(tensor)
    if tensor.dense_dim():
        raise ArgumentError("The elements of a sparse matrix must be numbers, and this one has dense axes.")
    rows = tensor if given == LAYOUT else _checked_by(torch, tensor, given).to_sparse_coo().to_sparse_csr()
    return CSR(rows.values(), rows.col_indices(), rows.crow_indices(), shape), given


def _checked_by(torch: Any, tensor: Any, given: str) -> Any:
    """PyTorch makes sparse tensors without looking at their indices, and then converts them on trust."""
    try:
        if given == "coo":
            return torch.sparse_coo_tensor(
                tensor._indices(), tensor._values(), tensor.shape, check_invariants=True
            )
        is_by_rows = given == "bsr"
        pointers = tensor.crow_indices() if is_by_rows else tensor.ccol_indices()
        indices = tensor.col_indices() if is_by_rows else tensor.row_indices()
        return torch.sparse_compressed_tensor(
            pointers, indices, tensor.values(), tensor.shape, layout=tensor.layout, check_invariants=True
        )
    except RuntimeError as error:
        raise ArgumentError(f"This {given} tensor is malformed: {error}") from None


def _shape_of(matrix: Any) -> tuple[int, int]:
    if len(matrix.shape) != 2:
        raise ArgumentError(
            f"A sparse matrix has two axes, and this one has the shape {tuple(matrix.shape)}."
        )
    return int(matrix.shape[0]), int(matrix.shape[1])
