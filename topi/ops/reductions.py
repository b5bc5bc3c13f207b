"""Operators that reduce over axes, or accumulate along one. `axis` is one, several, or None for all."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from genericfunc import ArgumentError
from schedules import te
from schedules.ir import dtypes
from topi.errors import ShapeError
from topi.ops.declaring import axes_of, axis_of, builtin, tensor
from topi.ops.moments import centre_of
from topi.ops.parameters import dtype_of, real
from topi.ops.rows import Rows
from topi.ops.views import flat_index, flattened, made, replaced

__all__ = [
    "all", "any", "argmax", "argmin", "count_nonzero", "cumulative_prod", "cumulative_sum", "logsumexp",
    "max", "mean", "min", "prod", "std", "sum", "var",
]  # fmt: skip


class _Reduction:
    """Some axes of `x`, over which tensors are computed."""

    def __init__(self, x: Any, axis: Any) -> None:
        self.x = tensor(x, "x")
        self.axes = sorted(axes_of(axis, self.x.ndim))
        self.kept = [dimension for dimension in range(self.x.ndim) if dimension not in self.axes]
        self.lengths = [self.x.shape[dimension] for dimension in self.axes]
        self.count = math.prod(self.lengths)

    def compute(self, name: str, formula: Callable[..., Any], *, keepdims: bool = False) -> Any:
        """``formula(element, axes, place)`` gets the axes to reduce over, and the indices of the others."""
        x = self.x
        shown = range(x.ndim) if keepdims else self.kept

        def at_point(*at: Any) -> Any:
            indices = dict(zip(shown, at, strict=True))
            reduced = {axis: te.reduce_axis((0, x.shape[axis]), f"k{axis}") for axis in self.axes}
            value = x(*((indices | reduced)[axis] for axis in range(x.ndim)))
            return formula(value, list(reduced.values()), [indices[axis] for axis in self.kept])

        return te.compute([1 if axis in self.axes else x.shape[axis] for axis in shown], at_point, name)

    def require_elements(self, name: str) -> None:
        if self.count == 0:
            raise ShapeError(
                f"There is no {name} of no elements: the shape is {self.x.shape}, and the axes {self.axes}."
            )


def _reduced(name: str, reducer: Any, x: Any, axis: Any, dtype: str, keepdims: bool) -> te.Tensor:
    result: te.Tensor = _Reduction(x, axis).compute(
        name, lambda value, axes, _: reducer(value, axis=axes, dtype=dtype), keepdims=keepdims
    )
    return result


def _total_type(x: Any, dtype: Any) -> str:
    own = tensor(x, "x").dtype
    return dtype_of(dtype, own if dtypes.is_float(own) else "uint64" if dtypes.is_unsigned(own) else "int64")


def _mean_type(x: Any, dtype: Any) -> str:
    own = tensor(x, "x").dtype
    chosen = dtype_of(dtype, own if dtypes.is_float(own) else "float64")
    if not dtypes.is_float(chosen):
        raise ArgumentError(f"'dtype' must be a float, not {chosen}.")
    return chosen


@builtin
def sum(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> te.Tensor:
    """The sum. By default, integers and booleans are widened to 64 bits."""
    return _reduced("sum", te.sum, x, axis, _total_type(x, dtype), keepdims)


@builtin
def prod(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> te.Tensor:
    """The product. By default, integers and booleans are widened to 64 bits."""
    return _reduced("prod", te.prod, x, axis, _total_type(x, dtype), keepdims)


@builtin
def max(x: Any, axis: Any = None, *, keepdims: bool = False) -> te.Tensor:
    """The greatest element, or NaN if there is one."""
    _Reduction(x, axis).require_elements("max")
    return _reduced("max", te.max, x, axis, x.dtype, keepdims)


@builtin
def min(x: Any, axis: Any = None, *, keepdims: bool = False) -> te.Tensor:
    """The least element, or NaN if there is one."""
    _Reduction(x, axis).require_elements("min")
    return _reduced("min", te.min, x, axis, x.dtype, keepdims)


@builtin
def any(x: Any, axis: Any = None, *, keepdims: bool = False) -> te.Tensor:
    """Whether some element is nonzero."""
    return _reduced("any", te.max, x, axis, "bool", keepdims)


@builtin
def all(x: Any, axis: Any = None, *, keepdims: bool = False) -> te.Tensor:
    """Whether every element is nonzero."""
    return _reduced("all", te.min, x, axis, "bool", keepdims)


@builtin
def count_nonzero(x: Any, axis: Any = None, *, keepdims: bool = False) -> te.Tensor:
    """How many elements are nonzero, as int64."""
    result: te.Tensor = _Reduction(x, axis).compute(
        "count_nonzero", lambda value, axes, _: te.sum(value.astype("bool"), axis=axes), keepdims=keepdims
    )
    return result


@builtin
def mean(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """The arithmetic mean. By default, that of integers and booleans is float64."""
    over, dtype = _Reduction(x, axis), _mean_type(x, dtype)

    def average(value: te.Expr, axes: Any, _: Any) -> Any:
        return (te.sum(value.astype(dtypes.widened(dtype)), axis=axes) / over.count).astype(dtype)

    return over.compute("mean", average, keepdims=keepdims)


def _spread(name: str, finish: Any, over: _Reduction, dtype: str, correction: Any, keepdims: bool) -> Any:
    x, wide = over.x, dtypes.widened(dtype)
    freedom = te.maximum(over.count - real(correction, "correction"), 0)
    rows = Rows(x.shape, tuple(over.axes))
    squares = centre_of(rows, lambda *at: x(*at).astype(wide)).squares()
    return over.compute(
        name, lambda _, __, place: finish(squares(*place) / freedom).astype(dtype), keepdims=keepdims
    )


@builtin
def var(x: Any, axis: Any = None, dtype: Any = None, *, correction: Any = 0, keepdims: bool = False) -> Any:
    """The sum of the squared deviations from the mean, over their number less `correction`."""
    return _spread("var", operator.pos, _Reduction(x, axis), _mean_type(x, dtype), correction, keepdims)


@builtin
def std(x: Any, axis: Any = None, dtype: Any = None, *, correction: Any = 0, keepdims: bool = False) -> Any:
    """The standard deviation: the square root of `var`."""
    return _spread("std", te.sqrt, _Reduction(x, axis), _mean_type(x, dtype), correction, keepdims)


@builtin
def logsumexp(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """``log(sum(exp(x)))``, with no overflow on the way; that of integers is float64."""
    over, dtype = _Reduction(x, axis), _mean_type(x, None)
    wide = dtypes.widened(dtype)
    peak = over.compute("peak", lambda value, axes, _: te.max(value.astype(wide), axis=axes))

    def logarithm(value: te.Expr, axes: Any, place: Any) -> Any:
        shift = te.if_then_else(te.isfinite(peak(*place)), peak(*place), 0)  # An infinity less itself is NaN.
        return (te.log(te.sum(te.exp(value.astype(wide) - shift), axis=axes)) + shift).astype(dtype)

    return over.compute("logsumexp", logarithm, keepdims=keepdims)


def _first_best(name: str, beats: Callable[[Any, Any], Any], worst: Callable[[str], te.Expr]) -> Any:
    """A reducer of pairs of an index and a value. Ties go by index, so that it may be taken in any order."""

    def better(a: Sequence[te.Expr], b: Sequence[te.Expr]) -> tuple[te.Expr, ...]:
        (i, x), (j, y) = a, b
        is_tie = te.any(x == y, te.all(te.isnan(x), te.isnan(y)))
        wins = te.if_then_else(is_tie, i < j, te.any(beats(x, y), te.isnan(x)))
        return te.if_then_else(wins, i, j), te.if_then_else(wins, x, y)

    return te.comm_reducer(better, lambda index, value: (te.max_value(index), worst(value)), name)


_ARGMAX = _first_best("argmax", operator.gt, te.min_value)
_ARGMIN = _first_best("argmin", operator.lt, te.max_value)


def _position(reducer: Any, x: Any, axis: Any, keepdims: bool) -> Any:
    over = _Reduction(x, None if axis is None else axis_of(axis, tensor(x, "x").ndim))
    over.require_elements(reducer.name)

    def best(value: te.Expr, axes: Any, _: Any) -> Any:
        return reducer((flat_index(over.lengths, axes), value), axis=axes)

    return over.compute(reducer.name, best, keepdims=keepdims)[0]


@builtin
def argmax(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The index of the first NaN, else of the first greatest element; with None, in the flattened array."""
    return _position(_ARGMAX, x, axis, keepdims)


@builtin
def argmin(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The index of the first NaN, else of the first least element; with None, in the flattened array."""
    return _position(_ARGMIN, x, axis, keepdims)


def _running(name: str, join: Any, identity: int, x: Any, axis: Any, dtype: Any, has_initial: bool) -> Any:
    x = tensor(x, "x")
    dtype = _total_type(x, dtype)
    if axis is None and x.ndim > 1:
        raise ShapeError(f"{name} needs an axis for an array of shape {x.shape}.")
    x = x if x.ndim else flattened(x)
    axis, wide, lag = axis_of(0 if axis is None else axis, x.ndim), dtypes.widened(dtype), int(has_initial)
    length = x.shape[axis]
    state = te.placeholder(replaced(x.shape, axis, length + lag), wide, f"{name}.state")

    def term(at: Any, step: Any) -> Any:
        return x(*replaced(at, axis, step)).astype(dtype).astype(wide)

    def first(*at: Any) -> Any:
        start = te.const(identity, wide)
        return start if has_initial else te.if_then_else(at[axis] < length, term(at, at[axis]), start)

    def following(*at: Any) -> Any:
        return join(state(*replaced(at, axis, at[axis] - 1)), term(at, at[axis] - lag))

    init = made(f"{name}.first", replaced(x.shape, axis, 1), first)
    totals = te.scan(init, made(f"{name}.step", state.shape, following), state, name=name, axis=axis)
    return totals if wide == dtype else made(name, state.shape, lambda *at: totals(*at).astype(dtype))


@builtin
def cumulative_sum(x: Any, axis: Any = None, dtype: Any = None, *, include_initial: bool = False) -> Any:
    """The running sums along `axis`, in the dtype of `sum`; with `include_initial` they start at 0."""
    return _running("cumulative_sum", operator.add, 0, x, axis, dtype, bool(include_initial))


@builtin
def cumulative_prod(x: Any, axis: Any = None, dtype: Any = None, *, include_initial: bool = False) -> Any:
    """The running products along `axis`, in the dtype of `prod`; with `include_initial` they start at 1."""
    return _running("cumulative_prod", operator.mul, 1, x, axis, dtype, bool(include_initial))
