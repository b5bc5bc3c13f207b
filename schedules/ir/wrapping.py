"""Makes index arithmetic that may overflow wrap, as NumPy's int64 does.

The simplifier and the proofs of bounds take an ``index`` for an exact integer. That is true while it fits in 64 bits.
So when a tensor is declared, each operation that may not fit is moved to ``int64``, which they leave as written.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeGuard

from schedules.errors import RangeError
from schedules.ir import dtypes, expr
from schedules.ir.dtypes import INDEX
from schedules.ir.expr import ONE, ZERO, Axis, Call, Const, Expr, Read, Reduce, Var
from schedules.ir.operations import OPERATIONS, call, cast
from schedules.ir.promotion import apply, convert
from schedules.ir.symbols import is_known, number

Magnitude: TypeAlias = Expr | int

_MOST = 2**63 - 1
_ANY = _MOST + 1
_MODULAR = ("add", "subtract", "multiply", "negative", "not", "or", "xor", "left_shift", "pow")
"""The operations whose low 64 bits follow from those of their operands."""
_GROWING = (*_MODULAR, "abs", "floor_divide", "trunc_divide")
# How large a `te.var` is expected to get. Past that, a call that would overflow is refused.
_MOST_ELEMENTS, _LARGEST_SCALAR = 2**40, 2**31
_STEEPEST = 2**43


def with_wrapping(values: Sequence[Expr], axes: Sequence[Axis] = ()) -> list[Expr]:
    """`values`, which stand inside `axes`, with no ``index`` operation that may overflow."""
    magnitudes, sizes = _Magnitudes(), _Sizes(values, axes)
    done: dict[Expr, Expr] = {}
    wrapped: set[Expr] = set()
    for node in expr.walk(*values):
        value = done[node] = expr.rebuilt(node, done)
        if not isinstance(value, Call):
            continue
        if not wrapped.isdisjoint(node.operands) and value.op not in _MODULAR and is_known(node):
            # Arithmetic on Python's own numbers is exact, whether or not they have been seen to vary.
            pinned = bool if node.dtype == "bool" else float if dtypes.is_float(node.dtype) else int
            done[node] = Const(pinned(node), node.dtype)
        elif _is_comparison(value) and any(map(_is_huge, value.operands)):
            operands = (operand if _is_huge(operand) else ZERO for operand in value.operands)
            done[node] = call(value.op, value.dtype, *operands)
        elif _is_comparison(value) and not value.reads and _is_near_limit(value, magnitudes):
            # Loops are cut where the difference of its sides changes sign, and that might not fit.
            done[node] = call(value.op, "bool", *map(_as_int64, value.operands))
        elif _can_grow(value) and (
            _is_steep(value, bound := magnitudes.of_result(value)) or not sizes.fits(bound)
        ):
            if value.op not in _MODULAR:
                _refuse_huge(value)
            done[node] = cast(call(value.op, "int64", *map(_as_int64, value.operands)), INDEX)
            wrapped.add(node)
        elif value.dtype == INDEX and not wrapped.isdisjoint(node.operands):
            _refuse_huge(value)
    sizes.guard()
    return [done[value] for value in values]


def assumed_to_fit(values: Iterable[Expr]) -> list[Expr]:
    """What `with_wrapping` took for granted of variables with no value, as conditions on them."""
    magnitudes = _Magnitudes()
    bounds = [magnitudes.of_result(node) for node in expr.walk(*values) if _can_grow(node)]
    # One that never fits is of the length of a range from data, which we subtracted ourselves.
    return [
        bound <= _MOST
        for bound in _outermost(bound for bound in bounds if isinstance(bound, Expr) and not is_known(bound))
        if expr.evaluate(bound, dict.fromkeys(bound.variables, 1)) <= _MOST
    ]


def _outermost(bounds: Iterable[Expr]) -> list[Expr]:
    """`bounds`, without those that are terms of another, and so no greater."""
    listed = dict.fromkeys(bounds)
    sums = (bound for bound in listed if isinstance(bound, Call) and bound.op == "add")
    terms = {term for bound in sums for term in bound.operands}
    return [bound for bound in listed if bound not in terms]


class _Magnitudes:
    """Bounds on absolute values: numbers, or expressions in sizes and scalars."""

    def __init__(self) -> None:
        self._found: dict[Expr, Magnitude] = {}

    def of(self, root: Expr) -> Magnitude:
        for node in expr.walk(root, skip=lambda node: node in self._found or node.dtype != INDEX):
            match node:
                case Const(value):
                    self._found[node] = abs(value)
                    continue
                case Axis():
                    bound = self.of(node.start) + self.of(node.extent)
                case Var():
                    bound = abs(node)
                case _:
                    bound = self.of_result(node) if isinstance(node, Call) else _ANY
            self._found[node] = bound if isinstance(bound, Expr) else min(bound, _ANY)
        return self._found[root]

    def of_result(self, node: Call) -> Magnitude:
        """The bound on what `node` would give if it could not overflow."""
        if node.op == "cast":
            if not expr.varies(node) and any(dtypes.is_float(part.dtype) for part in expr.walk(node)):
                return abs(node)  # A size that was scaled and rounded.
            source = node.operands[0].dtype
            return _ANY if dtypes.is_float(source) else int(max(map(abs, dtypes.limits(source))))
        a, b = self.of(node.operands[-2:][0]), self.of(node.operands[-1])
        match node.op, node.operands[-1]:
            case "add" | "subtract", _:
                return a + b
            case "multiply", _:
                return a * b
            case "floor_divide" | "trunc_divide", Const(divisor) if abs(divisor) > 1:
                return a // abs(int(divisor)) + 1
            case "right_shift", Const(count) if count > 0:
                return a // (1 << min(int(count), 63)) + 1
            case "negative" | "abs" | "floor_divide" | "trunc_divide" | "right_shift", _:
                return a
            case "remainder" | "fmod", _:
                return b
            case "and", Const(mask) if mask >= 0:
                return b
            case "minimum" | "maximum" | "select", _:
                return max(a, b) if isinstance(a, int) and isinstance(b, int) else apply("maximum", a, b)
            case "and" | "or" | "xor" | "not", _:
                return (a + b) * 2 + 1
            case "left_shift", _ if isinstance(b, int) and b < 64:
                return a * (1 << b)
        return _ANY


class _Sizes:
    """Decides whether a magnitude fits, for the sizes that a stage may be called with."""

    def __init__(self, values: Sequence[Expr], axes: Sequence[Axis]) -> None:
        self._values, self._axes = values, axes
        self._largest: dict[Var, int] = {}
        self._relied_on: dict[Expr, None] = {}

    def fits(self, bound: Magnitude) -> bool:
        if isinstance(bound, int):
            return bound <= _MOST
        open_ = [variable for variable in bound.variables if variable.value is None]
        now = {variable: 1 if variable.value is None else variable.value for variable in bound.variables}
        if not open_:
            if fits := bool(expr.evaluate(bound, now) <= _MOST):
                self._relied_on[bound] = None
            return fits
        # An array has only so many elements, so its sizes are not all large at once. Scalars may be.
        scalars = {variable: _LARGEST_SCALAR for variable in open_ if not self._largest_size(variable)}
        trials = [{variable: self._largest_size(variable)} for variable in open_ if variable not in scalars]
        return all(expr.evaluate(bound, now | scalars | trial) <= _MOST for trial in trials or [{}])

    def guard(self) -> None:
        """Keeps this trace from the calls whose numbers would not fit."""
        for bound in _outermost(self._relied_on):
            operator.le(number(bound), _MOST)  # Comparing a symbol records the answer.

    def _largest_size(self, variable: Var) -> int:
        """The greatest power of two that keeps the stage's loops and tensors in reason; 0 if it is no size."""
        if variable not in self._largest:
            counts = [count for count in self._counts() if variable in count.variables]
            now = {other: other.value or 1 for other in expr.variables_in(*counts)}

            def is_in_reason(size: int) -> bool:
                return all(expr.evaluate(count, now | {variable: size}) <= _MOST_ELEMENTS for count in counts)

            sizes = (_MOST_ELEMENTS >> shift for shift in range(_MOST_ELEMENTS.bit_length()))
            self._largest[variable] = next(filter(is_in_reason, sizes), 1) if counts else 0
        return self._largest[variable]

    def _counts(self) -> list[Expr]:
        shapes = [[axis.extent for axis in self._axes]]
        for node in expr.walk(*self._values):
            if isinstance(node, Read):
                shapes.append(list(map(convert, node.tensor.shape)))
            elif isinstance(node, Reduce):
                shapes.append([axis.extent for axis in node.axes])
        return [math.prod((size for size in shape if not expr.varies(size)), start=ONE) for shape in shapes]


def _can_grow(node: Expr) -> TypeGuard[Call]:
    return isinstance(node, Call) and node.dtype == INDEX and node.op in _GROWING


def _is_steep(node: Call, bound: Magnitude) -> bool:
    """Whether a schedule could overflow it: a split multiplies an axis's coefficient, however short the axis is."""
    if node.op not in ("multiply", "left_shift") or not expr.varies(node):
        return False
    least = bound if isinstance(bound, int) else expr.evaluate(bound, dict.fromkeys(bound.variables, 1))
    return bool(least > _STEEPEST)


def _as_int64(index: Expr) -> Expr:
    match index:
        case Call("cast", (value,)) if value.dtype == "int64":
            return value
    return cast(index, "int64")


def _is_huge(node: Expr) -> bool:
    return isinstance(node, Const) and node.dtype == INDEX and not -_ANY <= node.value <= _MOST


def _is_comparison(node: Call) -> bool:
    """Whether it compares two indices that depend on an axis or an element."""
    is_listed = node.op in OPERATIONS and OPERATIONS[node.op].rule == "comparison"
    return is_listed and node.operands[0].dtype == INDEX and expr.varies(node)


def _is_near_limit(node: Call, magnitudes: _Magnitudes) -> bool:
    sizes = (magnitudes.of(operand) for operand in node.operands if not isinstance(operand, Axis))
    return any(isinstance(size, int) and size >= 2**62 for size in sizes)


def _refuse_huge(node: Call) -> None:
    for operand in filter(_is_huge, node.operands):
        raise RangeError(
            f"{operand} does not fit in int64, in which `{node}` is computed. "
            'Indices wrap by themselves; for unsigned arithmetic, convert with .astype("uint64").'
        )
