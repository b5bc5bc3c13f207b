"""Walks a sparse matrix so that the work is shared by non-zeros, in an order that no thread count changes."""

from collections.abc import Callable, Sequence
from typing import Any

from schedules import te
from topi.operators.csr import CSR
from topi.ops.parameters import surely
from topi.sparse.checking import sparse

_PART = 512  # Non-zeros. No sum over them is more than twice as long, however long its row.


def rows_at(matrix: CSR, count: Any, step: int, name: str) -> te.Tensor:
    """The row of every `step`-th non-zero, by bisection. Beyond the last row's, it is the number of rows."""
    rows = matrix.shape[0]
    bits = next((each for each in (8, 16, 24, 32) if surely(rows < 1 << each)), 40)

    def search(at: Any) -> Any:
        row = te.const(0, "int64")
        for bit in reversed(range(bits)):
            later = te.minimum(row + (1 << bit), rows)
            row = row + (later - row) * (matrix.pointers[later] <= at * step).astype("int64")
        return row

    result: te.Tensor = te.compute((count,), search, name)
    return result


def row_sums(
    matrix: CSR, term: Callable[..., Any], sizes: Sequence[Any] = (), name: str = "row_sums"
) -> te.Tensor:
    """In a definition, the tensor whose element ``[i, *j]`` sums ``term(i, k, *j)`` over the non-zeros of row `i`.

    `sizes` are those of the axes `j`. Long rows are cut into parts with equal numbers of non-zeros.
    """
    matrix = sparse(matrix, "matrix")
    pointers, rows = matrix.pointers, matrix.shape[0]
    parts = matrix.values.shape[0] // _PART + 1
    owners = rows_at(matrix, parts, _PART, f"{name}.owners")

    def first_part(i: Any) -> Any:
        """A row keeps the rest of the part in which it starts, and the next. So a short one is never cut."""
        return pointers[i] // _PART + 2

    def end_of(i: Any) -> Any:
        return pointers[te.minimum(i + 1, rows)]

    def part_length(q: Any) -> Any:
        i = owners[q]
        return te.minimum(end_of(i) - q * _PART, _PART) * (q >= first_part(i)).astype("int64")

    def part_count(q: Any) -> Any:
        i = owners[q]
        return ((end_of(i) + (_PART - 1)) // _PART - q) * (first_part(i) == q).astype("int64")

    def part(q: Any, *at: Any) -> Any:
        k = te.reduce_axis((q * _PART, q * _PART + part_length(q)), "k")
        return te.sum(term(owners[q], k, *at), k)

    def tail(q: Any, *at: Any) -> Any:
        """Of a long row, kept at its first part."""
        later = te.reduce_axis((q, q + part_count(q)), "part")
        return te.sum(summed(later, *at), later)

    def row(i: Any, *at: Any) -> Any:
        cut = first_part(i) * _PART
        k = te.reduce_axis((pointers[i], te.minimum(pointers[i + 1], cut)), "k")
        rest = te.if_then_else(pointers[i + 1] > cut, tails(first_part(i), *at), 0)
        return te.sum(term(i, k, *at), k, init=rest)

    summed = te.compute((parts, *sizes), part, f"{name}.parts")
    tails = te.compute((parts, *sizes), tail, f"{name}.tails")
    result: te.Tensor = te.compute((rows, *sizes), row, name)
    return result
