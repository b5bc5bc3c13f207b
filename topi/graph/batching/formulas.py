"""Tensors of integers whose elements follow from their indices, as a range's do.

Exported transformers look a row's mask up by the row's number. Only a formula shows that this reads no other row.
"""

from collections.abc import Callable

import attrs
import numpy as np
import numpy.typing as npt

from schedules import te
from schedules.ir.dtypes import INDEX
from schedules.ir.expr import Call, Const, Expr, Read, Var, rewrite, substitute
from schedules.ir.operations import call, cast
from schedules.ir.polynomial import Polynomial

_ARITHMETIC = ("add", "subtract", "multiply", "negative", "floor_divide", "remainder", "minimum", "maximum")
_COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_DEEPEST = 24


@attrs.frozen(eq=False)
class IndexFormula:
    axes: tuple[Var, ...]
    index: Expr
    """The element at a point of `axes`. Indices wrap as int64 does."""


Known = Callable[[te.Tensor], IndexFormula | None]


def of_constant(data: npt.NDArray[np.generic]) -> IndexFormula | None:
    """Returns the formula of a non-empty int64 array, if its elements move by a fixed step along each axis."""
    axes, first = tuple(Var("at") for _ in data.shape), int(data.flat[0])
    index = Polynomial.of(first)
    for at in (at for at, length in enumerate(data.shape) if length > 1):
        steps = np.diff(data, axis=at)
        if (steps != steps.flat[0]).any():
            return None
        index += Polynomial.of(axes[at]) * int(steps.flat[0])
    return IndexFormula(axes, index.expr())


def of_stage(op: te.ComputeOp, known: Known) -> IndexFormula | None:
    if op.reduction is not None or len(op.body) > 1 or op.body[0].dtype != "int64":
        return None
    index = _as_index(inlined(op.body[0], known))
    return None if index is None or index.reads or index.depth > _DEEPEST else IndexFormula(op.axis, index)


def inlined(value: Expr, known: Known) -> Expr:
    """Puts formulas in place of reads, and turns arithmetic on them into index arithmetic, which simplifies."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and (formula := known(node.tensor)) is not None:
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
