"""Finds a product's operand that is decoded from constant integers of a few bits, and lays those out in panels.

Such an operand has one *code* for each element, and anything else that it reads, such as a scale, stays the same
over a *block* of terms. However it is spelled, the codes end up in 32-bit words, so that a vector of words holds
several terms of as many columns as it has lanes.
"""

import functools
import math
import operator
from collections.abc import Sequence

import attrs

from schedules.analysis.access import expanded
from schedules.analysis.axes import ceil_div, flat_position, name_of, new_axis, padded, point_at, total_extent
from schedules.analysis.constants import constant_tensors, is_constant, widens_bytes
from schedules.analysis.contraction import Contraction
from schedules.analysis.factors import factors_of, product_of
from schedules.analysis.reduction import is_unscheduled
from schedules.ir import dtypes
from schedules.ir.cost import estimate
from schedules.ir.expr import TRUE, Axis, Call, Const, Expr, Read, reads_in, substitute, walk
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.lowering.bounds import within_axes
from schedules.schedule.expansion import written_out
from schedules.schedule.stage import Stage
from schedules.te.tensor import ComputeOp

_WORD = 32
_LEAST_BLOCK = 8


@attrs.frozen(eq=False)
class NarrowWeights:
    """One side of a plain sum of products. `match_narrow_weights` makes it."""

    product: Contraction
    """The contraction."""
    side: int
    """Which of its sides the weights are on."""
    other: Expr
    """What the weights are multiplied by."""
    block: int
    """How many terms share each scale. It is a multiple of 8."""
    _term: Axis
    _weight: Expr
    _code: Expr
    _limits: tuple[int, int]

    def in_panels(self, columns: Sequence[Axis], width: int) -> "Panels":
        """Adds the stages that hold the codes and the scales of each `width` of the fused axes `columns`."""
        term, size, (least, most) = self._term, total_extent(columns), self._limits
        bits = 4 if most - least < 16 else 8
        count = _WORD // bits
        panel, column = new_axis("panel", ceil_div(size, width)), new_axis("column", width)
        position = panel * width + column

        def at(value: Expr, index: Expr) -> Expr:
            point = {**point_at(columns, position), term: index}
            return padded(value, point, (position < size) & (index < term.extent))

        def table(name: str, line: Axis, value: Expr, index: Expr) -> Read:
            value = Simplifier(within_axes(Ranges(), [panel, line, column]))(value)
            fresh = {axis: new_axis(axis.name, axis.extent) for axis in (panel, line, column)}
            stage = self.product.add(name, list(fresh.values()), [substitute(value, fresh)])
            return Read(stage.destinations[0], (panel, index, column))

        word = new_axis("word", ceil_div(term.extent, count))
        level = (self._code.astype("int32") - least).astype("uint32")
        fields = (at(level, word * count + place) << bits * place for place in range(count))
        words = table(
            f"{name_of(self._code)}.words", word, functools.reduce(operator.or_, fields), term // count
        )
        field = (words >> (term % count * bits).astype("uint32")) & (1 << bits) - 1
        parts: dict[Expr, Expr] = {self._code: (field.astype("int32") + least).astype(self._code.dtype)}
        for read in _reads_beside(self._weight, self._code):
            if not read.variables.isdisjoint([term, *columns]):
                length = self.block if term in read.variables else estimate(term.extent)
                block = new_axis("block", ceil_div(term.extent, length))
                parts[read] = table(
                    f"{read.tensor.name}.panels", block, at(read, block * length), term // length
                )
        parts |= point_at(columns, position)
        return Panels(panel, term, column, substitute(self._weight, parts), self.block)

    def reading(self, panels: "Panels", columns: Sequence[Axis]) -> tuple[Contraction, Expr]:
        """The contraction with its weights taken from `panels`, and its operand for them."""
        weight = panels.at(flat_position(columns), flat_position(self.product.reduction.axes))
        return attrs.evolve(self.product, sources=(self.other * weight,)), weight


@attrs.frozen(eq=False)
class Panels:
    """A product's weights, as an expression of three axes."""

    panel: Axis
    """Picks a run of columns."""
    term: Axis
    """Counts through all the terms."""
    column: Axis
    """Picks a column of the panel. Those past the edge may be read too."""
    weight: Expr
    """The weight there."""
    block: int
    """A multiple of 8, such that anything but the weight's own bits is the same for so many terms."""

    @classmethod
    def of(cls, packed: Stage) -> "Panels":
        """Those that a stage from `Gemm.pack` holds as they are, along these three axes."""
        axes = [new_axis(axis.name, axis.extent) for axis in packed.op.axis]
        return cls(axes[0], axes[1], axes[2], Read(packed.destinations[0], tuple(axes)), _WORD)

    def at(self, column: Expr, term: Expr) -> Expr:
        """The weight in a column of the whole matrix."""
        width = self.column.extent
        return substitute(
            self.weight, {self.panel: column // width, self.column: column % width, self.term: term}
        )

    def factors(self) -> tuple[Expr, Expr]:
        """The weight as a product of what each term has for itself, and of what a block shares."""
        factors, dtype = factors_of(self.weight), self.weight.dtype
        shared = [factor for factor in factors if _is_shared(factor.value, self.term, self.block)]
        own = [factor for factor in factors if not any(factor is each for each in shared)]
        return product_of(own, dtype), product_of(shared, dtype)


def is_plain_product(product: Contraction) -> bool:
    """Whether it is one sum of float32 terms from zero, of a fixed length, with no mask or batch, outside any scan."""
    reduction, stage = product.reduction, product.stage
    sides = {*product.sides[0], *product.sides[1]}
    return (
        reduction.combiner.is_sum
        and [source.dtype for source in product.sources] == ["float32"]
        and reduction.initial[0] is reduction.combiner.identities[0]
        and reduction.where is TRUE
        and (stage.mask is None or stage.mask is TRUE)
        and not (stage.block_rank or product.schedule.constants or total_extent(reduction.axes).variables)
        and all(axis in sides or estimate(axis.extent) == 1 for axis in stage.op.axis)
    )


def match_narrow_weights(product: Contraction) -> NarrowWeights | None:
    """None unless one side's factors are decoded from constant integers that fit in 4 or in 8 bits."""
    constants = constant_tensors(product.schedule)
    if not any(tensor.dtype in ("int8", "uint8") for tensor in constants) or not is_plain_product(product):
        return None
    term = new_axis("term", total_extent(product.reduction.axes))
    simplify = Simplifier(within_axes(Ranges(), [term, *product.stage.op.axis]))
    for side, columns in enumerate(product.sides):
        own = [
            factor
            for factor in factors_of(product.sources[0])
            if not factor.value.variables.isdisjoint(columns)
        ]
        rest = [
            factor for factor in factors_of(product.sources[0]) if factor.value.variables.isdisjoint(columns)
        ]
        weight = _decoded_here(product, product_of(own, "float32"))
        if not (rest and is_constant([weight], constants) and widens_bytes([weight])):
            continue
        weight = simplify(substitute(weight, point_at(product.reduction.axes, term)))
        block = _block_of(weight, term)
        if weight.variables <= {term, *columns} and (code := _code_of(weight, term, block)) is not None:
            return NarrowWeights(product, side, product_of(rest, "float32"), block, term, weight, *code)
    return None


def _decoded_here(product: Contraction, weight: Expr) -> Expr:
    """`weight`, with any stages written out that would hold it as floats."""
    schedule = product.schedule
    stages = (stage for stage in schedule.stages if is_unscheduled(stage) and type(stage.op) is ComputeOp)
    constants = constant_tensors(schedule)
    bodies = {
        tensor: (stage.op.axis, value)
        for stage in stages
        if stage.op.reduction is None and stage.inlining_obstacle() is None
        for tensor, value in zip(stage.destinations, expanded(schedule, stage.op.body), strict=True)
        if tensor not in constants
    }
    return written_out([weight], bodies)[0]


def _block_of(weight: Expr, term: Axis) -> int:
    """The greatest length within which no long quotient of `term` changes, or else the least that will do."""
    divisors = [
        int(node.operands[1].value)
        for node in walk(weight)
        if isinstance(node, Call) and node.op == "floor_divide" and isinstance(node.operands[1], Const)
        if node.operands[0] is term
    ]
    block = math.gcd(*(divisor for divisor in divisors if divisor >= _LEAST_BLOCK)) or _WORD
    return block if block % _LEAST_BLOCK == 0 else _LEAST_BLOCK


def _is_shared(value: Expr, term: Axis, block: int) -> bool:
    """Whether it is the same for all the terms of a block."""
    outer, inner = new_axis("block", ceil_div(term.extent, block)), new_axis("term", block)
    simplify = Simplifier(within_axes(Ranges(), [outer, inner]))
    return inner not in simplify(substitute(value, {term: outer * block + inner})).variables


def _reads_beside(weight: Expr, code: Expr) -> list[Read]:
    """The outermost reads that are no part of `code`."""
    found: dict[Read, None] = {}

    def is_settled(node: Expr) -> bool:
        if isinstance(node, Read) and node is not code:
            found[node] = None
        return node is code or isinstance(node, Read)

    list(walk(weight, skip=is_settled))
    return list(found)


def _code_of(weight: Expr, term: Axis, block: int) -> tuple[Expr, tuple[int, int]] | None:
    """The narrowest integer that holds all that changes within a block, and its limits. Of equals, the outermost."""
    is_shared = functools.cache(functools.partial(_is_shared, term=term, block=block))
    found = []
    for node, (least, most) in _limits_of(weight).items():
        is_own = node.reads and most - least < 256 and not any(map(is_shared, reads_in(node)))
        if is_own and all(map(is_shared, _reads_beside(weight, node))):
            found.append((node, (least, most)))
    return min(reversed(found), key=lambda code: code[1][1] - code[1][0] >= 16, default=None)


def _limits_of(root: Expr) -> dict[Expr, tuple[int, int]]:
    """The least and the greatest value of each integer in `root` that is no index, operands first."""
    found: dict[Expr, tuple[int, int]] = {}
    for node in walk(root):
        if isinstance(node, Const) and type(node.value) is int:
            found[node] = node.value, node.value
        elif dtypes.is_integer(node.dtype) and node.dtype != dtypes.INDEX:
            widest = dtypes.limits(node.dtype)
            operands = [found.get(operand) for operand in node.operands]
            least, most = (isinstance(node, Call) and _narrowed(node.op, *operands)) or widest
            least, most = (least, most) if widest[0] <= least and most <= widest[1] else widest
            found[node] = int(least), int(most)
    return found


def _narrowed(op: str, *operands: tuple[int, int] | None) -> tuple[int, int] | None:
    match op, operands:
        case "cast", (limits,):
            return limits
        case "select", (_, (a, b), (c, d)):
            return min(a, c), max(b, d)
        case "add", ((a, b), (c, d)):
            return a + c, b + d
        case "subtract", ((a, b), (c, d)):
            return a - d, b - c
        case "and", _:
            return min(((0, each[1]) for each in operands if each and each[0] >= 0), default=None)
        case "xor" | "or", ((a, b), (c, d)) if min(a, c) >= 0:
            return 0, (1 << max(b, d).bit_length()) - 1
        case "remainder", (_, (c, d)) if c > 0:
            return 0, d - 1
        case "right_shift", ((a, b), (c, d)) if 0 <= c == d < _WORD:
            return a >> c, b >> c
        case "floor_divide", ((a, b), (c, d)) if 0 < c == d:
            return a // c, b // c
    return None
