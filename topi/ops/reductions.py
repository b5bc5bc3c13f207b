"""Operators that reduce over axes, or accumulate along one. `axis` is one, several, or None for all."""

import math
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
from topi.ops.declaring import Axes, axes_of, axis_of, builtin, builtin_named, tensor
from topi.ops.parameters import dtype_of, real
from topi.ops.rows import Rows, centre_of
from topi.ops.views import flat_index, flattened, made, replaced

_Binary = Callable[[te.Expr, te.Expr], te.Expr]


class _Reduction:
    """Some axes of `x`, over which tensors are computed."""

    def __init__(self, x: te.Tensor, axis: Axes) -> None:
        self.x = tensor(x, "x")
        self.axes = sorted(axes_of(axis, self.x.ndim))
        self.kept = [dimension for dimension in range(self.x.ndim) if dimension not in self.axes]
        self.lengths = [self.x.shape[dimension] for dimension in self.axes]
        self.count = math.prod(self.lengths)

    def compute(self, name: str, formula: Callable[..., object], *, keepdims: bool = False) -> te.Tensor:
        """``formula(element, axes, place)`` gets the axes to reduce over, and the indices of the others."""
        x = self.x
        shown = range(x.ndim) if keepdims else self.kept

        def at_point(*at: te.Expr) -> object:
            indices = dict(zip(shown, at, strict=True))
            reduced = {axis: te.reduce_axis((0, x.shape[axis]), f"k{axis}") for axis in self.axes}
            value = x(*((indices | reduced)[axis] for axis in range(x.ndim)))
            return formula(value, list(reduced.values()), [indices[axis] for axis in self.kept])

        return made(name, [1 if axis in self.axes else x.shape[axis] for axis in shown], at_point)

    def require_elements(self, name: str) -> None:
        if self.count == 0:
            raise ShapeError(
                f"There is no {name} of no elements: the shape is {self.x.shape}, and the axes {self.axes}."
            )


def _reduced(name: str, reducer: Reducer, x: te.Tensor, axis: Axes, dtype: str, keepdims: bool) -> te.Tensor:
    return _Reduction(x, axis).compute(
        name, lambda value, axes, _: reducer(value, axis=axes, dtype=dtype), keepdims=keepdims
    )


def _total_type(x: te.Tensor, dtype: DTypeLike | None) -> str:
    own = tensor(x, "x").dtype
    return dtype_of(dtype, own if dtypes.is_float(own) else "uint64" if dtypes.is_unsigned(own) else "int64")


def _mean_type(x: te.Tensor, dtype: DTypeLike | None) -> str:
    own = tensor(x, "x").dtype
    chosen = dtype_of(dtype, own if dtypes.is_float(own) else "float64")
    if not dtypes.is_float(chosen):
        raise ArgumentError(f"'dtype' must be a float, not {chosen}.")
    return chosen


def _total(name: str, reducer: Reducer, meaning: str) -> Operator:
    def total(
        x: te.Tensor, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> te.Tensor:
        return _reduced(name, reducer, x, axis, _total_type(x, dtype), keepdims)

    return builtin_named(name, total, f"{meaning} By default, integers and booleans are widened to 64 bits.")


def _extreme(name: str, reducer: Reducer, meaning: str, dtype: str | None = None) -> Operator:
    def extreme(x: te.Tensor, axis: Axes = None, *, keepdims: bool = False) -> te.Tensor:
        if dtype is None:
            _Reduction(x, axis).require_elements(name)
        return _reduced(name, reducer, x, axis, dtype or x.dtype, keepdims)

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
    return _Reduction(x, axis).compute(
        "count_nonzero", lambda value, axes, _: te.sum(value.astype("bool"), axis=axes), keepdims=keepdims
    )


@builtin
def mean(
    x: te.Tensor, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> te.Tensor:
    """The arithmetic mean. By default, that of integers and booleans is float64."""
    over, dtype = _Reduction(x, axis), _mean_type(x, dtype)

    def average(value: te.Expr, axes: Sequence[te.Axis], _: object) -> te.Expr:
        return (te.sum(value.astype(dtypes.widened(dtype)), axis=axes) / over.count).astype(dtype)

    return over.compute("mean", average, keepdims=keepdims)


def _spread(name: str, finish: Callable[[te.Expr], te.Expr], meaning: str) -> Operator:
    def spread(
        x: te.Tensor,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        *,
        correction: float = 0,
        keepdims: bool = False,
    ) -> te.Tensor:
        over, dtype = _Reduction(x, axis), _mean_type(x, dtype)
        freedom = te.maximum(over.count - real(correction, "correction"), 0)
        rows, wide = Rows(over.x.shape, tuple(over.axes)), dtypes.widened(dtype)
        squares = centre_of(rows, lambda *at: over.x(*at).astype(wide)).squares()
        return over.compute(
            name, lambda _, __, place: finish(squares(*place) / freedom).astype(dtype), keepdims=keepdims
        )

    return builtin_named(name, spread, meaning)


var = _spread(
    "var",
    operator.pos,
    "The sum of the squared deviations from the mean, over their number less `correction`.",
)
std = _spread("std", te.sqrt, "The standard deviation: the square root of `var`.")


@builtin
def logsumexp(x: te.Tensor, axis: Axes = None, *, keepdims: bool = False) -> te.Tensor:
    """``log(sum(exp(x)))``, with no overflow on the way; that of integers is float64."""
    over, dtype = _Reduction(x, axis), _mean_type(x, None)
    wide = dtypes.widened(dtype)
    peak = over.compute("peak", lambda value, axes, _: te.max(value.astype(wide), axis=axes))

    def logarithm(value: te.Expr, axes: Sequence[te.Axis], place: Sequence[te.Expr]) -> te.Expr:
        shift = te.if_then_else(te.isfinite(peak(*place)), peak(*place), 0)  # An infinity less itself is NaN.
        return (te.log(te.sum(te.exp(value.astype(wide) - shift), axis=axes)) + shift).astype(dtype)

    return over.compute("logsumexp", logarithm, keepdims=keepdims)


def _first_best(name: str, beats: _Binary, worst: Callable[[str], te.Expr]) -> Reducer:
    """A reducer of pairs of an index and a value. Ties go by index, so that it may be taken in any order."""

    def better(a: Sequence[te.Expr], b: Sequence[te.Expr]) -> tuple[te.Expr, ...]:
        (i, x), (j, y) = a, b
        is_tie = te.any(x == y, te.all(te.isnan(x), te.isnan(y)))
        wins = te.if_then_else(is_tie, i < j, te.any(beats(x, y), te.isnan(x)))
        return te.if_then_else(wins, i, j), te.if_then_else(wins, x, y)

    return te.comm_reducer(better, lambda index, value: (te.max_value(index), worst(value)), name)


def _position(reducer: Reducer, extreme: str) -> Operator:
    def position(x: te.Tensor, axis: int | None = None, *, keepdims: bool = False) -> te.Tensor:
        over = _Reduction(x, None if axis is None else axis_of(axis, tensor(x, "x").ndim))
        over.require_elements(reducer.name)

        def best(value: te.Expr, axes: Sequence[te.Axis], _: object) -> tuple[te.Expr, ...]:
            return reducer((flat_index(over.lengths, axes), value), axis=axes)

        return cast(Sequence[te.Tensor], over.compute(reducer.name, best, keepdims=keepdims))[0]

    meaning = (
        f"The index of the first NaN, else of the first {extreme} element; with None, in the flattened array."
    )
    return builtin_named(reducer.name, position, meaning)


argmax = _position(_first_best("argmax", operator.gt, te.min_value), "greatest")
argmin = _position(_first_best("argmin", operator.lt, te.max_value), "least")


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
        dtype = _total_type(x, dtype)
        if axis is None and x.ndim > 1:
            raise ShapeError(f"{name} needs an axis for an array of shape {x.shape}.")
        x = x if x.ndim else flattened(x)
        axis, wide, lag = (
            axis_of(0 if axis is None else axis, x.ndim),
            dtypes.widened(dtype),
            int(bool(include_initial)),
        )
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
        return totals if wide == dtype else made(name, state.shape, lambda *at: totals(*at).astype(dtype))

    meaning = (
        f"The running `{total}` along `axis`, in its dtype; with `include_initial` it starts at {identity}."
    )
    return builtin_named(name, running, meaning)


cumulative_sum = _running("sum", operator.add, 0)
cumulative_prod = _running("prod", operator.mul, 1)
