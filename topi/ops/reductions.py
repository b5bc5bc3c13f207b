"""Operators that reduce over axes, or accumulate along one. `axis` is one, several, or None for all."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import cast

from numpy.typing import DTypeLike

from genericfunc import ArgumentError
from schedules import te
from schedules.ir import dtypes
from schedules.te.reduction import Reducer
from topi.core.operator import Operator
from topi.errors import ShapeError
from topi.ops.declaring import Axes, axis_of, builtin, builtin_named, tensor
from topi.ops.parameters import dtype_of, real
from topi.ops.rows import Rows, Term, centre_of, rows_of
from topi.ops.stages import converted, flat_index, made, replaced
from topi.ops.views import flattened

_Binary = Callable[[te.Expr, te.Expr], te.Expr]


def _rows(x: te.Tensor, axis: Axes, needed_for: str | None = None) -> tuple[te.Tensor, Rows]:
    """The input and its rows. They must have elements if they are `needed_for` a result that has no identity."""
    x = tensor(x, "x")
    rows = rows_of(x, axis)
    if needed_for and rows.length == 0:
        raise ShapeError(f"There is no {needed_for} of no elements, over the axes {rows.axes} of {x.shape}.")
    return x, rows


def _read_as(x: te.Tensor, dtype: str) -> Term:
    return lambda *at: x(*at).astype(dtype)


def _total_type(x: te.Tensor, dtype: DTypeLike | None) -> str:
    own = x.dtype
    return dtype_of(dtype, own if dtypes.is_float(own) else "uint64" if dtypes.is_unsigned(own) else "int64")


def _in_floats(x: te.Tensor, axis: Axes, dtype: DTypeLike | None) -> tuple[te.Tensor, Rows, str]:
    x, rows = _rows(x, axis)
    chosen = dtype_of(dtype, x.dtype if dtypes.is_float(x.dtype) else "float64")
    if not dtypes.is_float(chosen):
        raise ArgumentError(f"'dtype' must be a float, not {chosen}.")
    return x, rows, chosen


def _total(name: str, reducer: Reducer, meaning: str) -> Operator:
    def total(
        x: te.Tensor, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> te.Tensor:
        x, rows = _rows(x, axis)
        return rows.reduced(reducer, x, name, keepdims, dtype=_total_type(x, dtype))

    return builtin_named(name, total, f"{meaning} By default, integers and booleans are widened to 64 bits.")


def _extreme(name: str, reducer: Reducer, meaning: str, dtype: str | None = None) -> Operator:
    def extreme(x: te.Tensor, axis: Axes = None, *, keepdims: bool = False) -> te.Tensor:
        x, rows = _rows(x, axis, None if dtype else name)
        return rows.reduced(reducer, x, name, keepdims, dtype=dtype or x.dtype)

    return builtin_named(name, extreme, meaning)


sum = _total("sum", te.sum, "The sum.")
prod = _total("prod", te.prod, "The product.")
max = _extreme("max", te.max, "The greatest element, or NaN if there is one.")
min = _extreme("min", te.min, "The least element, or NaN if there is one.")
any = _extreme("any", te.max, "Whether some element is nonzero.", "bool")
all = _extreme("all", te.min, "Whether every element is nonzero.", "bool")


@builtin
def count_nonzero(x: te.Tensor, axis: Axes = None, *, keepdims: bool = False) -> te.Tensor:
    """How many elements are nonzero, as int64."""
    x, rows = _rows(x, axis)
    return rows.reduced(te.sum, _read_as(x, "bool"), "count_nonzero", keepdims, dtype="int64")


@builtin
def mean(
    x: te.Tensor, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> te.Tensor:
    """The arithmetic mean. By default, that of integers and booleans is float64."""
    x, rows, dtype = _in_floats(x, axis, dtype)
    total = functools.partial(rows.fold, te.sum, _read_as(x, dtypes.widened(dtype)))
    return rows.per_row(lambda *row: (total(row) / rows.length).astype(dtype), "mean", keepdims)


def _spread(name: str, finish: Callable[[te.Expr], te.Expr], meaning: str) -> Operator:
    def spread(
        x: te.Tensor,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        *,
        correction: float = 0,
        keepdims: bool = False,
    ) -> te.Tensor:
        x, rows, dtype = _in_floats(x, axis, dtype)
        freedom = te.maximum(rows.length - real(correction, "correction"), 0)
        squares = centre_of(rows, _read_as(x, dtypes.widened(dtype))).squares()
        return rows.per_row(lambda *row: finish(squares(*row) / freedom).astype(dtype), name, keepdims)

    return builtin_named(name, spread, meaning)


var = _spread("var", operator.pos, "The sum of the squared deviations, over their number less `correction`.")
std = _spread("std", te.sqrt, "The standard deviation: the square root of `var`.")


@builtin
def logsumexp(x: te.Tensor, axis: Axes = None, *, keepdims: bool = False) -> te.Tensor:
    """``log(sum(exp(x)))``, with no overflow on the way; that of integers is float64."""
    x, rows, dtype = _in_floats(x, axis, None)
    term = _read_as(x, dtypes.widened(dtype))
    peak = rows.per_row(lambda *row: rows.fold(te.max, term, row), "peak")

    def logarithm(*row: te.Expr) -> te.Expr:
        shift = te.if_then_else(te.isfinite(peak(*row)), peak(*row), 0)  # An infinity less itself is NaN.
        return (te.log(rows.fold(te.sum, lambda *at: te.exp(term(*at) - shift), row)) + shift).astype(dtype)

    return rows.per_row(logarithm, "logsumexp", keepdims)


def _position(name: str, beats: _Binary, worst: Callable[[str], te.Expr], extreme: str) -> Operator:
    def better(a: Sequence[te.Expr], b: Sequence[te.Expr]) -> tuple[te.Expr, ...]:
        """Of two pairs of an index and a value. Ties go by index, so that they may be taken in any order."""
        (i, x), (j, y) = a, b
        is_tie = te.any(x == y, te.all(te.isnan(x), te.isnan(y)))
        wins = te.if_then_else(is_tie, i < j, te.any(beats(x, y), te.isnan(x)))
        return te.if_then_else(wins, i, j), te.if_then_else(wins, x, y)

    reducer = te.comm_reducer(better, lambda index, value: (te.max_value(index), worst(value)), name)

    def position(x: te.Tensor, axis: int | None = None, *, keepdims: bool = False) -> te.Tensor:
        x, rows = _rows(x, None if axis is None else axis_of(axis, tensor(x, "x").ndim), name)

        # A vector holds twice as many narrow indices.
        dtype = "int32" if type(rows.length) is int and rows.length < 2**31 else "int64"

        def pair(*at: te.Expr) -> tuple[te.Expr, te.Expr]:
            index = flat_index([x.shape[k] for k in rows.axes], [at[k] for k in rows.axes])
            return index.astype(dtype), x(*at)

        best = rows.per_row(lambda *row: rows.fold(reducer, cast(Term, pair), row), name, keepdims)
        return converted(cast(Sequence[te.Tensor], best)[0], "int64", f"{name}.index")

    meaning = f"The index of the first NaN, else of the first {extreme} element; with None, in `x` flattened."
    return builtin_named(name, position, meaning)


argmax = _position("argmax", operator.gt, te.min_value, "greatest")
argmin = _position("argmin", operator.lt, te.max_value, "least")


def _running(total: str, join: _Binary, identity: int) -> Operator:
    name = f"cumulative_{total}"

    def running(
        x: te.Tensor,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
        *,
        include_initial: bool = False,
    ) -> te.Tensor:
        x = tensor(x, "x")
        dtype, lag = _total_type(x, dtype), int(bool(include_initial))
        if axis is None and x.ndim > 1:
            raise ShapeError(f"{name} needs an axis for an array of shape {x.shape}.")
        x = x if x.ndim else flattened(x)
        axis, wide = axis_of(0 if axis is None else axis, x.ndim), dtypes.widened(dtype)
        length = x.shape[axis]
        state = te.placeholder(replaced(x.shape, axis, length + lag), wide, f"{name}.state")

        def term(at: Sequence[te.Expr], step: te.Expr) -> te.Expr:
            return x(*replaced(at, axis, step)).astype(dtype).astype(wide)

        def first(*at: te.Expr) -> te.Expr:
            start = te.const(identity, wide)
            return start if lag else te.if_then_else(at[axis] < length, term(at, at[axis]), start)

        def following(*at: te.Expr) -> te.Expr:
            return join(state(*replaced(at, axis, at[axis] - 1)), term(at, at[axis] - lag))

        init = made(f"{name}.first", replaced(x.shape, axis, 1), first)
        totals = te.scan(init, made(f"{name}.step", state.shape, following), state, name=name, axis=axis)
        return converted(totals, dtype, name)

    meaning = f"The running `{total}` along `axis`, in its dtype. `include_initial` starts it at {identity}."
    return builtin_named(name, running, meaning)


cumulative_sum = _running("sum", operator.add, 0)
cumulative_prod = _running("prod", operator.mul, 1)
