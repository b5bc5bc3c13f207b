"""Has small stages check a contraction's indices from data, so that its packing and its tiles need no checks.

Such a stage reads one element of each gathered row. Lowering checks that read, and names it in its message.
"""

from collections.abc import Sequence, Set

from schedules.analysis.contraction import gathers_in
from schedules.analysis.masks import Tables, narrowest_index
from schedules.generic.inlining import STORED
from schedules.ir.expr import ZERO, Axis, Expr, Read, Var, substitute, variables_in
from schedules.ir.operations import cast, conjunction, constant, select
from schedules.ir.promotion import apply, as_index, convert
from schedules.lowering.bounds import any_of, paths_to


def with_checked_gathers(
    tables: Tables, axes: Sequence[Axis], values: Sequence[Expr], where: Expr
) -> list[Expr]:
    """`values`, with gathers that are safe at every point of `axes`. A bad index is reported if `where` uses it."""
    paths, safe = paths_to(values), {}
    for read in gathers_in(*values):
        gathered = [index for index in read.operands if index.reads]
        own = variables_in(*gathered)
        is_used = tables.exists(where & any_of(paths[read]), [axis for axis in axes if axis not in own])
        if read.variables <= own:  # A look-up in a table: the one element is all that there is.
            (safe[read],), _ = checked(tables, [read], [], is_used)
            continue
        stored = dict(zip(gathered, checked(tables, [read], gathered, is_used)[1], strict=True))
        indices = (
            apply("maximum", apply("minimum", stored[index], convert(size) - 1), 0)
            if index in stored
            else index
            for index, size in zip(read.operands, read.tensor.shape, strict=True)
        )
        safe[read] = Read(read.tensor, tuple(indices))
    return [substitute(value, safe) for value in values]


def checked(
    tables: Tables, reads: Sequence[Read], indices: Sequence[Expr], is_used: Expr
) -> tuple[list[Expr], list[Expr]]:
    """Adds a stage that checks `reads`, and stores their `indices`. Gives its elements and its indices."""
    own = variables_in(*(indices or reads))
    dtype = narrowest_index(*(convert(size) for read in reads for size in read.tensor.shape))
    values = [*(_one_element(read, own) for read in reads), *(cast(index, dtype) for index in indices)]
    values = [select(is_used, value, constant(0, value.dtype)) for value in values]
    found = tables.add(tables.stage.op.name, values, tag=STORED, is_checked=True)
    return found[: len(reads)], [as_index(index, "An index") for index in found[len(reads) :]]


def _one_element(read: Read, own: Set[Var]) -> Expr:
    """The first of those that `read` takes at one point of the axes `own`."""
    places = [index if index.variables <= own else ZERO for index in read.operands]
    # What guards an index that is not from data may now lie in a table, from which lowering can prove nothing.
    plain = ((at, convert(size)) for at, size in zip(places, read.tensor.shape, strict=True) if not at.reads)
    is_inside = conjunction((at >= 0) & (at < size) for at, size in plain)
    return select(is_inside, Read(read.tensor, tuple(places)), constant(0, read.dtype))
