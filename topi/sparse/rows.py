"""Walks a sparse matrix so that the work is shared by non-zeros, in an order that no thread count changes."""

from collections.abc import Callable, Sequence

from schedules import te
from schedules.ir import dtypes
from schedules.ir.promotion import as_index
from schedules.te.declaration import as_element, axis_between
from schedules.te.tensor import Size
from topi.core.csr import CSR
from topi.ops.declaring import tensor
from topi.ops.stages import converted, made, widened
from topi.sparse.checking import sparse

_PART = 512  # Non-zeros. No sum over them is more than twice as long, however long its row.
_MARK = 64  # Non-zeros between two whose rows are searched for. The rows between are counted from there.


def _rows_at(matrix: CSR, count: Size, step: int, name: str) -> te.Tensor:
    """The row of every `step`-th non-zero, by bisection. Beyond the last row's, it is the number of rows."""
    rows = matrix.shape[0]
    widths = () if isinstance(rows, te.Expr) else (8, 16, 24, 32)  # A graph's one kernel serves every size.
    bits = next((width for width in widths if rows < 1 << width), 40)
    state = te.placeholder((bits + 1, count), "int64", f"{name}.state")

    def narrowed(t: te.Expr, at: te.Expr) -> te.Expr:
        stride = te.const(1, "int64") << (bits - t).astype("int64")
        later = te.minimum(state[t - 1, at] + stride, rows)
        return te.if_then_else(matrix.pointers[later] <= at * step, later, state[t - 1, at])

    start = te.compute((1, count), lambda t, at: te.const(0, "int64"), f"{name}.start")
    steps = te.scan(start, te.compute(state.shape, narrowed, f"{name}.step"), state, name=f"{name}.search")
    return made(name, (count,), lambda at: steps[bits, at])


def row_of_each(matrix: CSR) -> te.Tensor:
    """The row of each non-zero. For a value beyond the last pointer, it is the number of rows."""
    count = matrix.values.shape[0]
    marks = _rows_at(matrix, count // _MARK + 2, _MARK, "marks")

    def row(k: te.Expr) -> te.Expr:
        first = marks[k // _MARK]
        passed = te.reduce_axis((first + 1, marks[k // _MARK + 1] + 1), "passed")
        return te.sum(te.const(matrix.pointers[passed] <= k).astype("int64"), passed, init=first)

    return made("rows", (count,), row)


def row_sums(
    matrix: CSR, term: Callable[..., te.Expr], sizes: Sequence[Size] = (), name: str = "row_sums"
) -> te.Tensor:
    """In a definition, the tensor whose element ``[i, *j]`` sums ``term(i, k, *j)`` over the non-zeros of row `i`.

    `sizes` are those of the axes `j`. Long rows are cut into parts with equal numbers of non-zeros.
    """
    matrix = sparse(matrix, "matrix")
    pointers, rows = tensor(matrix.pointers, "pointers"), matrix.shape[0]
    parts = matrix.values.shape[0] // _PART + 1
    owners = _rows_at(matrix, parts, _PART, f"{name}.owners")

    def run(first: te.Expr, length: te.Expr) -> te.Expr:
        """Its clamps change nothing, but prove that reads at it need no check, and that its sum is short."""
        start = te.maximum(as_index(first, "A pointer"), 0)
        most = te.minimum(matrix.values.shape[0] - start, 2 * _PART)
        return axis_between(start, start + te.minimum(as_index(length, "A length"), most), "k")

    def first_part(i: te.Expr) -> te.Expr:
        """A row keeps the rest of the part in which it starts, and the next. So a short one is never cut."""
        return pointers(i) // _PART + 2

    def end_of(i: te.Expr) -> te.Expr:
        return pointers(te.minimum(i + 1, rows))

    def part_length(q: te.Expr) -> te.Expr:
        i = owners[q]
        return te.minimum(end_of(i) - q * _PART, _PART) * (q >= first_part(i)).astype("int64")

    def part_count(q: te.Expr) -> te.Expr:
        i = owners[q]
        return ((end_of(i) + (_PART - 1)) // _PART - q) * (first_part(i) == q).astype("int64")

    def wide_term(*at: te.Expr) -> te.Expr:
        """So that the parts of a half type are not rounded."""
        return widened(as_element(term(*at)))

    def part(q: te.Expr, *at: te.Expr) -> te.Expr:
        k = run(q * _PART, part_length(q))
        return te.sum(wide_term(owners[q], k, *at), k)

    def tail(q: te.Expr, *at: te.Expr) -> te.Expr:
        """The sum of a long row's parts, which is kept at the first of them."""
        later = te.reduce_axis((q, q + part_count(q)), "part")
        return te.sum(summed(later, *at), later)

    def row(i: te.Expr, *at: te.Expr) -> te.Expr:
        cut = first_part(i) * _PART
        k = run(pointers[i], te.minimum(pointers[i + 1], cut) - pointers[i])
        rest = te.if_then_else(pointers[i + 1] > cut, tails(first_part(i), *at), 0)
        return te.sum(wide_term(i, k, *at), k, init=rest)

    summed = made(f"{name}.parts", (parts, *sizes), part)
    tails = te.compute((parts, *sizes), tail, f"{name}.tails")
    sums = made(name, (rows, *sizes), row)
    dtype = as_element(term(*(te.var("index") for _ in range(len(sizes) + 2)))).dtype
    return converted(sums, dtype, f"{name}.rounded") if dtype in dtypes.HALVES else sums
