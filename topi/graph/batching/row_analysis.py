"""Proves that a stage of a definition keeps the rows of a batch apart.

A tensor *has rows* if each element belongs to one row, and is a function of that row's inputs which depends neither
on the row's place in the batch nor on the batch's size. The proof writes one axis of a stage in terms of a row. It
holds if that very row is read of each tensor that has rows, and the row and the size then appear nowhere else.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs
import numpy as np
import numpy.typing as npt

from schedules import te
from schedules.ir.dtypes import INDEX
from schedules.ir.expr import ZERO, Axis, Call, Const, Expr, Read, Var, rewrite, substitute, varies
from schedules.ir.operations import call, cast
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.te.tensor import Operation, Size, WriteOp, operations_behind
from topi.ops.sorting import ALONG

_ONE = Polynomial.of(1)
_ELSEWHERE = Var("elsewhere")
_ARITHMETIC = ("add", "subtract", "multiply", "negative", "floor_divide", "remainder", "minimum", "maximum")
_COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_DEEPEST = 24


@attrs.frozen(eq=False)
class IndexFormula:
    """Integers that follow from their indices. Only this shows that looking a mask up by row reads no other row."""

    axes: tuple[Var, ...]
    index: Expr
    """The element at a point of `axes`. Indices wrap as int64 does."""


@attrs.frozen
class Batched:
    """A tensor that has rows. Along `axis` lie `outer` batches, each with `inner` elements for every row."""

    axis: int
    inner: Polynomial = _ONE
    outer: Polynomial = _ONE
    formula = None


@attrs.frozen
class Unbatched:
    """A tensor that depends on no row, and not on the batch's size."""

    repeated: frozenset[int] = frozenset()
    """The axes along which all elements are the same."""
    formula: IndexFormula | None = None


@attrs.frozen
class Mixed:
    """A tensor of which nothing is proved."""

    reason: str
    culprit: str | None = None
    """The node or the input that is to blame, once that is known."""
    formula: IndexFormula | None = None


Fact = Batched | Unbatched | Mixed


class RowAnalysis:
    """The proofs for batches of `size` rows, which is a symbolic size or a number above 1."""

    def __init__(self, size: Expr, sizes: Iterable[Var]) -> None:
        self._size, self._row = Polynomial.of(size), Var("row")
        self._variables = size.variables
        self._ranges = Ranges().assuming(*(other >= 0 for other in sizes), size >= 1)
        self._simplified = Simplifier(self._ranges)

    def growing(self, shape: Sequence[Size]) -> set[int]:
        """The axes whose length depends on the batch's symbolic size."""
        return {at for at, size in enumerate(shape) if self._length(size).variables & self._variables}

    def share(self, length: Size) -> Polynomial | None:
        """How much of an axis each row has, if all have the same."""
        share, rest = self._length(length).divided(self._size)
        return None if rest.terms or share.variables & self._variables else share

    def through(
        self, inputs: Mapping[te.Tensor, Fact], outputs: Sequence[te.Tensor], has_symbols: bool
    ) -> list[Fact]:
        """Returns the facts of a definition's outputs. `has_symbols` says that its attributes hold symbolic sizes."""
        facts = dict(inputs)
        for op in operations_behind(output.op for output in outputs):
            if isinstance(op, te.ExternOp):
                facts.update(dict.fromkeys(op.outputs, self._of_extern(op, facts, has_symbols)))
            elif type(op) is te.ComputeOp:
                fact = self._of_stage(op, facts)
                if not isinstance(fact, Batched):
                    fact = attrs.evolve(fact, formula=_formula_of_stage(op, facts))
                facts.update(dict.fromkeys(op.outputs, fact))
            elif op.parts:
                self._settle(op, facts)
        return [facts[output] for output in outputs]

    def _length(self, size: Size) -> Polynomial:
        return Polynomial.of(self._simplified(convert(size)))

    def _of_extern(self, op: te.ExternOp, facts: Mapping[te.Tensor, Fact], has_symbols: bool) -> Fact:
        given = [facts[tensor] for tensor in op.inputs]
        if mixed := [fact for fact in given if isinstance(fact, Mixed)]:
            return Mixed(mixed[0].reason, mixed[0].culprit)
        growing = {at for tensor in (*op.inputs, *op.outputs) for at in self.growing(tensor.shape)}
        if op.tag.startswith(ALONG):
            along, (fact,) = int(op.tag.removeprefix(ALONG)), given
            if along in growing or (isinstance(fact, Batched) and fact.axis == along):
                return Mixed("works across the rows")
            return Unbatched(fact.repeated - {along}) if isinstance(fact, Unbatched) else fact
        is_shared = all(isinstance(fact, Unbatched) for fact in given)
        if growing or (has_symbols and self._variables) or not is_shared:
            return Mixed("calls Python, of which nothing can be proved")
        return Unbatched()

    def _settle(self, op: Operation, facts: dict[te.Tensor, Fact]) -> None:
        """A scan or a scatter reads what it writes, so the best is assumed, and weakened until each write keeps it."""
        writes = [part for part in op.parts if isinstance(part, WriteOp)]
        written = [(write, tensor) for write in writes for tensor in write.destinations]
        facts.update({tensor: Unbatched(frozenset(range(tensor.ndim))) for _, tensor in written})
        is_settled = False
        while not is_settled:
            is_settled = True
            for write, tensor in written:
                if isinstance(before := facts[tensor], Mixed):
                    continue
                found = self._of_stage(write, facts, before if isinstance(before, Batched) else None)
                if isinstance(found, Unbatched) and isinstance(before, Unbatched):
                    found = Unbatched(found.repeated & before.repeated)
                facts[tensor], is_settled = found, is_settled and found == before

    def _of_stage(
        self, op: te.ComputeOp, facts: Mapping[te.Tensor, Fact], wanted: Batched | None = None
    ) -> Fact:
        given = [facts[tensor] for tensor in op.input_tensors]
        mixed = [fact for fact in given if isinstance(fact, Mixed)]
        if unknown := [fact for fact in mixed if fact.formula is None]:
            return unknown[0]
        shape, read = op.destinations[0].shape, [fact for fact in given if isinstance(fact, Batched)]
        spatial, growing = set(op.axis), self.growing(shape)
        axes = {
            at: index for at, index in enumerate(op.indices) if isinstance(index, Axis) and index in spatial
        }
        whole = {
            at: axis for at, axis in axes.items() if self._length(axis.extent) == self._length(shape[at])
        }
        if not read and wanted is None:
            repeated = frozenset(at for at in whole if self._is_free(op, facts, whole, at, growing))
            if growing <= repeated and (growing or self._is_free(op, facts, whole, None, growing)):
                return Unbatched(repeated)
        places = [at for at in whole if growing <= {at}]
        places.sort(key=lambda at: not (read and read[0].axis == at))
        for rows in [wanted] if wanted else self._layouts(shape, places):
            if rows.axis in places and self._is_free(op, facts, whole, rows, growing):
                return rows
        if mixed:
            return Mixed(mixed[0].reason, mixed[0].culprit)
        if read:
            return Mixed("reads across the rows, or uses their places or their number")
        return Mixed("uses the rows' places or their number")

    def _layouts(self, shape: Sequence[Size], places: Sequence[int]) -> Iterator[Batched]:
        """Each way in which one of these axes could hold the rows, the likeliest first."""
        shares = {at: share for at in places if (share := self.share(shape[at])) is not None}
        yield from (Batched(at, share) for at, share in shares.items())
        yield from (Batched(at, _ONE, share) for at, share in shares.items() if share != _ONE)
        for at, share in shares.items():
            for inner in _divisors(share):
                if inner not in (_ONE, share):
                    yield Batched(at, inner, share.divided(inner)[0])

    def _is_free(
        self,
        op: te.ComputeOp,
        facts: Mapping[te.Tensor, Fact],
        whole: Mapping[int, Axis],
        claim: Batched | int | None,
        growing: set[int],
    ) -> bool:
        """Whether the stage is free of the batch's size, and has these rows or repeats along this axis."""
        ranges, values = self._ranges, dict[Expr, Expr]()
        banned, exempt = {_ELSEWHERE, self._row, *self._variables}, set(growing)
        if isinstance(claim, Batched):
            position = Polynomial()
            digits = (Var("outer"), claim.outer), (self._row, self._size), (Var("inner"), claim.inner)
            for digit, base in (pair for pair in digits if pair[1] != _ONE):
                ranges, position = ranges.within(digit, 0, base), position * base + digit
            values[whole[claim.axis]] = position.expr()
            exempt.add(claim.axis)
        elif claim is not None:
            banned.add(whole[claim])
            exempt.add(claim)
        own = {whole[at] for at in exempt if at in whole}
        terms = [index for at, index in enumerate(op.indices) if at not in exempt]
        time = [op.time] if isinstance(op, WriteOp) and op.time is not None else []
        for axis in (*time, *op.axis, *op.reduce_axis):
            bounds = axis.start, axis.start + axis.extent
            terms += () if axis in own else bounds
            if axis not in values and not any(map(varies, bounds)):
                ranges = ranges.within(axis, *map(self._length, bounds))
        reduction = op.reduction
        terms += op.body if reduction is None else [*reduction.operands, *reduction.combiner.results]
        terms = [_inlined(term, facts) for term in terms]
        simplified, rule = Simplifier(ranges), functools.partial(self._without_row, facts, ranges)
        done: dict[Expr, Expr] = {}
        return all(
            banned.isdisjoint(rewrite(simplified(substitute(term, values)), rule, done).variables)
            for term in terms
        )

    def _without_row(self, facts: Mapping[te.Tensor, Fact], ranges: Ranges, node: Expr) -> Expr:
        """A read as it is within one row. One that may leave the row is marked with `_ELSEWHERE`."""
        if not isinstance(node, Read):
            return node
        indices = list(node.operands)
        if isinstance(fact := facts[node.tensor], Unbatched):
            indices = [ZERO if at in fact.repeated else index for at, index in enumerate(indices)]
        elif isinstance(fact, Batched):
            step, rest = Polynomial.of(indices[fact.axis]).around(self._row)
            outer, inner = rest.divided(self._size * fact.inner)
            is_inside = step == fact.inner and all(map(ranges.is_nonnegative, (inner, step - inner - 1)))
            marked = indices[fact.axis] + _ELSEWHERE
            indices[fact.axis] = (outer * step + inner).expr() if is_inside else marked
        return Read(node.tensor, tuple(indices))


def _divisors(product: Polynomial) -> Iterator[Polynomial]:
    if len(product.terms) != 1:
        return
    ((atoms, number),) = product
    small = [factor for factor in range(1, math.isqrt(max(number, 0)) + 1) if not number % factor]
    for count in range(len(atoms) + 1):
        for some in itertools.combinations(atoms, count):
            for divisor in sorted({*small, *(number // factor for factor in small)}):
                yield Polynomial([(some, divisor)])


def formula_of_constant(data: npt.NDArray[np.generic]) -> IndexFormula | None:
    """Returns the formula of a non-empty int64 array, if its elements move by a fixed step along each axis."""
    axes, first = tuple(Var("at") for _ in data.shape), int(data.flat[0])
    index = Polynomial.of(first)
    for at in (at for at, length in enumerate(data.shape) if length > 1):
        steps = np.diff(data, axis=at)
        if (steps != steps.flat[0]).any():
            return None
        index += Polynomial.of(axes[at]) * int(steps.flat[0])
    return IndexFormula(axes, index.expr())


def _formula_of_stage(op: te.ComputeOp, facts: Mapping[te.Tensor, Fact]) -> IndexFormula | None:
    if op.reduction is not None or len(op.body) > 1 or op.body[0].dtype != "int64":
        return None
    index = _as_index(_inlined(op.body[0], facts))
    return None if index is None or index.reads or index.depth > _DEEPEST else IndexFormula(op.axis, index)


def _inlined(value: Expr, facts: Mapping[te.Tensor, Fact]) -> Expr:
    """Puts formulas in place of reads, and turns arithmetic on them into index arithmetic, which simplifies."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and (formula := facts[node.tensor].formula) is not None:
            point = dict(zip(formula.axes, node.operands, strict=True))
            return cast(substitute(formula.index, point), "int64")
        if not isinstance(node, Call):
            return node
        condition = node.operands[: node.op == "select"]
        found = list(map(_as_index, node.operands[len(condition) :]))
        if len(indices := [index for index in found if index is not None]) < len(found):
            return node
        if node.op in _COMPARISONS:
            return call(node.op, "bool", *indices)
        if node.op == "cast" and node.dtype in (INDEX, "int64"):
            return cast(indices[0], node.dtype)
        if condition or node.op in _ARITHMETIC:
            return cast(call(node.op, INDEX, *condition, *indices), "int64")
        return node

    return rewrite(value, rule)


def _as_index(value: Expr) -> Expr | None:
    match value:
        case Const(number) if value.dtype == "int64":
            return Const(number, INDEX)
        case Call("cast", (index,)) if value.dtype == "int64" and index.dtype == INDEX:
            return index
    return None
