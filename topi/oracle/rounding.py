"""Rewrites a definition's operations so that they round otherwise, as another correct implementation might.

How far the results then move is the tolerance. It is nothing for an operator that only selects and moves elements,
and grows with the terms of a sum and with cancellation, whatever the operator is called.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from schedules import te
from schedules.ir import dtypes
from schedules.ir.expr import Axis, Call, Const, Expr, Read, Reduce, walk
from schedules.ir.operations import OPERATIONS, call, cast, select
from schedules.te.recurrence import OrderedOp
from schedules.te.tensor import Operation
from targets.reference.formula import Array

_Op = TypeVar("_Op", bound=Operation)
Rewriter = Callable[[Operation], Operation]

NOISE = te.placeholder((4099,), "float64", "noise")
"""Numbers between 0 and 1, from which each point of each operation takes its error."""

_ULPS = 8  # The most that one operation is disturbed by. A half type's last place is wide, and one will do.
_TYPICAL_EXTENT = 256
_STEPS = ("floor", "ceil", "trunc", "rint", "floor_divide", "trunc_divide")
_EXACT = (*_STEPS, "negative", "abs", "minimum", "maximum", "copysign", "nextafter", "fmod", "remainder")


def limits_of(dtype: str) -> Any:
    return ml_dtypes.finfo(dtypes.to_numpy(dtype))  # type: ignore[no-untyped-call]


def rounds(node: Expr) -> bool:
    """Whether implementations may differ in the last places of this operation."""
    is_arithmetic = isinstance(node, Call) and node.op in OPERATIONS and node.op not in _EXACT
    return is_arithmetic and dtypes.is_float(node.dtype)


def accumulates(node: Expr) -> bool:
    """Whether it is a reduction whose result depends on the order of its terms."""
    return isinstance(node, Reduce) and any(map(rounds, walk(*node.combiner.results)))


def points_of(axes: Sequence[Axis], unknown: int) -> int:
    """Returns how many points the axes span. `unknown` stands for an extent that is not a constant."""
    return math.prod(
        max(axis.extent.value, 0) if isinstance(axis.extent, Const) else unknown for axis in axes
    )


def computations(operations: Sequence[Operation]) -> Iterator[te.ComputeOp]:
    return (part for op in operations for part in op.parts if isinstance(part, te.ComputeOp))


def disturbed(operations: Sequence[Operation], random: np.random.Generator, *, inputs: bool) -> Rewriter:
    """Makes each rounding err by what `NOISE` holds. With `inputs`, so do the elements that a sum may cancel."""
    salts = itertools.count(0, 577)

    def shaken(node: Expr, amplitude: float) -> Expr:
        axes = sorted((var for var in node.variables if isinstance(var, Axis)), key=lambda a: a.serial)
        place = sum((axis * (61**order % 4099) for order, axis in enumerate(axes)), next(salts))
        error = NOISE[place % 4099] * amplitude
        # Toward zero, so that the noise itself never overflows.
        return Call("multiply", node.dtype, (node, 1 - error))

    def rule(node: Expr, original: Expr, is_result: bool) -> Expr:
        if isinstance(node, Reduce) and accumulates(node):
            growth = (
                max(math.sqrt(points_of(node.axes, _TYPICAL_EXTENT)) / 4, 1) if node.combiner.is_sum else 1
            )
            sources = [
                shaken(term, growth * _working_error(term)) if dtypes.is_float(term.dtype) else term
                for term in node.sources
            ]
            return node.with_operands((*sources, *node.initial, node.where))
        if rounds(node):
            assert isinstance(node, Call)
            if inputs and node.op in ("add", "subtract"):
                terms = (shaken(x, _working_error(x)) if _is_input(x) else x for x in node.operands)
                node = Call(node.op, node.dtype, tuple(terms))
            is_half = node.dtype in dtypes.HALVES
            return shaken(node, float(limits_of(node.dtype).eps) if is_half else _working_error(node))
        if _is_cast(original) and node.dtype in dtypes.HALVES and not _is_input(original.operands[0]):
            return shaken(node, float(limits_of(node.dtype).eps))
        return node

    def rewritten(op: Operation) -> Operation:
        if not isinstance(op, te.ExternOp):
            return _rewritten(op, rule, False)
        return _with(op, function=lambda ins, outs: _run_shaken(op, ins, outs, random))

    return _table(operations, rewritten)


def unbounded(operations: Sequence[Operation], outputs: Sequence[te.Tensor]) -> Rewriter:
    """Changes what has no single right answer: an intermediate overflow, and a float that fits no integer."""

    def rule(node: Expr, original: Expr, is_result: bool) -> Expr:
        if rounds(node) and not is_result:
            largest = Const(float(limits_of(node.dtype).max), node.dtype)
            overflows = call("less", "bool", largest, abs(node))
            for operand in node.operands:
                overflows &= abs(operand) < math.inf
            return select(overflows, call("copysign", node.dtype, largest, node), node)
        if _is_cast(node) and dtypes.is_integer(node.dtype) and dtypes.is_float(node.operands[0].dtype):
            low, high = dtypes.limits(dtypes.strong(node.dtype))
            value = cast(node.operands[0], "float64")
            return select((value > low - 1.0) & (value < high + 1.0), node, ~node)
        return node

    last = {tensor.op for tensor in outputs}
    return _table(operations, lambda op: _rewritten(op, rule, op in last))


def _table(operations: Sequence[Operation], rewritten: Rewriter) -> Rewriter:
    table = {op: rewritten(op) for op in operations}
    return lambda op: table.get(op, op)


def _rewritten(op: Operation, rule: Callable[[Expr, Expr, bool], Expr], is_last: bool) -> Operation:
    if isinstance(op, OrderedOp):
        return _with(op, writes=[_rewritten(write, rule, False) for write in op.writes])
    if not isinstance(op, te.ComputeOp):
        return op
    done: dict[Expr, Expr] = {}
    for node in walk(*op.body, skip=_is_position):
        operands = tuple(done.get(operand, operand) for operand in node.operands)
        is_result = is_last and any(node is value for value in op.body)
        made = Call(node.op, node.dtype, operands) if isinstance(node, Call) else node
        if isinstance(node, Read | Reduce):
            made = node.with_operands(operands)
        done[node] = rule(made, node, is_result)
    return _with(op, body=tuple(done.get(value, value) for value in op.body))


def _with(op: _Op, **changes: object) -> _Op:
    """Unlike `attrs.evolve`, this keeps the outputs, which other operations refer to."""
    made = copy.copy(op)
    for name, value in changes.items():
        object.__setattr__(made, name, value)
    return made


def _is_position(node: Expr) -> bool:
    """Whether it is a whole number that no data goes into, such as the pixel that resampling picks."""
    is_whole = not dtypes.is_float(node.dtype) or (isinstance(node, Call) and node.op in _STEPS)
    return is_whole and not node.reads


def _is_cast(node: Expr) -> bool:
    return isinstance(node, Call) and node.op == "cast"


def _is_input(node: Expr) -> bool:
    node = node.operands[0] if _is_cast(node) else node
    return isinstance(node, Read) and isinstance(node.tensor.op, te.PlaceholderOp)


def _working_error(node: Expr) -> float:
    return _ULPS * float(limits_of(dtypes.widened(node.dtype)).eps)


def _run_shaken(op: te.ExternOp, ins: list[Array], outs: list[Array], random: np.random.Generator) -> None:
    """A library's steps cannot be seen, so its error goes by its largest result, unless it only moves elements."""
    op.function(ins, outs)
    given = np.concatenate([[], *(np.ravel(array).astype(np.float64) for array in ins)])
    for out in (array for array in outs if dtypes.is_float(array.dtype.name)):
        values = out.astype(np.float64)
        finite = values[np.isfinite(values)]
        if not np.isin(finite, given).all():
            error = _ULPS * float(limits_of(out.dtype.name).eps) * np.abs(finite).max()
            out[...] = values - np.sign(values) * error * random.random(out.shape)
