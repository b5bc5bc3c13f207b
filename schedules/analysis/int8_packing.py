"""Rewrites a product of 8-bit integers as one of 32-bit words, which is how dot-product instructions take it."""

import functools
import operator
from collections.abc import Sequence

import attrs

from schedules import te
from schedules.analysis.axes import ceil_div, name_of, new_axis, padded, point_at, strides_along, total_extent
from schedules.analysis.contraction import Contraction
from schedules.ir import dtypes
from schedules.ir.expr import TRUE, Axis, Call, Expr, Read, Reduce, substitute

BYTES = ("int8", "uint8")
Types = tuple[str, str]


@attrs.frozen(eq=False)
class Int8Contraction(Contraction):
    """A contraction whose terms are dot products of a 32-bit word from each side. `pack_int8` makes it."""

    _words: tuple[Expr, Expr]
    _summed: Reduce
    types: Types
    """The types of the integers in a row's words and in a column's."""
    run: Expr
    """How many words in turn come from one row of the operands."""

    @property
    def reduction(self) -> Reduce:
        """The sum over the words."""
        return self._summed

    def operands(self, side: Sequence[Axis], other: Sequence[Axis]) -> list[Expr]:
        """The word of that side."""
        return [self._words[side[0] in set(self.sides[1])]]


def int8_factors(product: Contraction) -> tuple[Expr, Expr] | None:
    """The 8-bit factor of each side, if this is a plain sum of their products in int32."""
    match product.sources:
        case (Call("multiply", (Call("cast", (a,)), Call("cast", (b,)))) as term,) if term.dtype == "int32":
            first, second = product.sides
            is_sum = product.reduction.combiner.is_sum and product.reduction.where is TRUE
            is_plain = is_sum and a.dtype in BYTES and b.dtype in BYTES
            for x, y in ((a, b), (b, a)):
                if is_plain and x.variables.isdisjoint(second) and y.variables.isdisjoint(first):
                    return x, y
    return None


def dot(a: Expr, b: Expr, types: Sequence[str]) -> Expr:
    """The sum of the products of the integers in two words."""
    shifts = range(0, 32, dtypes.bits(types[0]))
    terms = (
        (a >> shift).astype(types[0]).astype("int32") * (b >> shift).astype(types[1]).astype("int32")
        for shift in shifts
    )
    return functools.reduce(operator.add, terms)


def dot_intrinsic(name: str, shape: tuple[int, int, int], types: Types, code: str) -> te.Intrinsic:
    """An intrinsic whose `code` adds to ``sums[i, j]`` the dot products of ``rows[i, k]`` and ``columns[k, j]``.

    `shape` gives the lengths of i, j and k, and `types` those of the integers in the words.
    """
    height, width, depth = shape
    rows = te.placeholder((height, depth), "uint32", "rows")
    columns = te.placeholder((depth, width), "uint32", "columns")
    k = te.reduce_axis((0, depth))
    sums = te.compute((height, width), lambda i, j: te.sum(dot(rows[i, k], columns[k, j], types), k), "sums")
    return te.intrinsic(sums, code, f"{name}_{types[0][0]}{types[1][0]}_{height}x{width}x{depth}")


def pack_int8(product: Contraction, rows: int, types: Types, multiple: int = 1) -> Int8Contraction:
    """Regroups a product that has `int8_factors` into words, filled with zeros up to a `multiple` of them.

    `rows` is the side whose words have `types[0]`. If that type has the other sign than the side's own, its elements
    are shifted by 128, and the sum starts from what makes up for that.
    """
    factors = int8_factors(product)
    assert factors is not None
    row, column, reduction = factors[rows], factors[1 - rows], product.reduction
    axes = sorted(reduction.axes, key=lambda axis: strides_along(row, [axis]) == [1])
    count, terms, initial = 32 // dtypes.bits(types[0]), total_extent(axes), reduction.initial[0]
    word = new_axis("word", ceil_div(terms, count * multiple) * multiple, reduces=True)
    if types[0] in BYTES and types[0] != row.dtype:
        initial = initial + _sums(product, column) * (128 if row.dtype == "uint8" else -128)
        row = row.astype("uint8") ^ 128

    def packed(factor: Expr, dtype: str) -> Expr:
        bits, parts = dtypes.bits(dtype), []
        for at in range(count):
            position = word * count + at
            element = padded(factor, point_at(axes, position), position < terms).astype(dtype)
            parts.append(element.astype(f"uint{bits}").astype("uint32") << bits * at)
        return functools.reduce(operator.or_, parts)

    a, b = packed(row, types[0]), packed(column, types[1])
    summed = Reduce(reduction.combiner, (word,), 0, (dot(a, b, types), initial, reduction.where))
    words, run = (b, a) if rows else (a, b), axes[-1].extent // count
    return Int8Contraction(
        product.schedule, product.stage, product.sides, summed.sources, words, summed, types, run
    )


def _sums(product: Contraction, factor: Expr) -> Expr:
    used = [axis for axis in product.stage.op.axis if axis in factor.variables]
    fresh = {axis: new_axis(axis.name, axis.extent) for axis in used}
    total = te.sum(substitute(factor, fresh).astype("int32"), list(product.reduction.axes))
    stage = product.add(f"{name_of(factor)}.sums", list(fresh.values()), [total])
    return Read(stage.destinations[0], tuple(used))
