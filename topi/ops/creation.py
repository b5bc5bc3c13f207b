"""Operators that make arrays from sizes and numbers, or in the form of other arrays."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import DTypeLike

from genericfunc import ArgumentError, InvalidValueError
from schedules import te
from schedules.ir import dtypes
from schedules.ir.promotion import convert
from schedules.te.tensor import Size
from topi.core.operator import Operator
from topi.errors import ShapeError
from topi.ops.declaring import builtin, builtin_named, element, shape_of, tensor
from topi.ops.parameters import dtype_of, integer, is_integer, one_of, real, size, sizes
from topi.ops.stages import made
from topi.ops.views import check_broadcast, flattened, greater


@builtin
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None) -> te.Tensor:
    """The numbers from `start` up to but not including `stop`; with one argument, from 0 up to it."""
    if stop is None:
        start, stop = 0, start
    start, stop, step = real(start, "start"), real(stop, "stop"), real(step, "step")
    if step == 0:
        raise InvalidValueError("The step of arange cannot be 0.")
    if all(map(is_integer, (start, stop, step))):
        count, dtype = -((start - stop) // step), dtype_of(dtype, "int64")
    else:
        steps = (stop - start) / step
        if not isinstance(steps, te.Expr) and not abs(steps) < math.inf:
            raise InvalidValueError(f"There is no counting from {start} to {stop} by {step}.")
        count, dtype = te.ceil(steps).astype("int64"), dtype_of(dtype, "float64")
        step = (start + step) - start  # As NumPy rounds it.
    count = integer(count, "stop")
    count = greater(count, 0) if isinstance(count, te.Expr) else te.maximum(count, 0)
    return made("arange", (count,), lambda i: (start + i * step).astype(dtype))


@builtin
def linspace(
    start: Any, stop: Any, num: Size = 50, endpoint: bool = True, *, dtype: DTypeLike | None = None
) -> te.Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, which is the last of them if `endpoint`."""
    start, stop, num = real(start, "start") * 1.0, real(stop, "stop") * 1.0, size(num, "num")
    step = (stop - start) / te.maximum(num - 1 if endpoint else num, 1)
    dtype = dtype_of(dtype, "float64")

    def number(i: te.Expr) -> te.Expr:
        value = start + i * step
        if endpoint:
            value = te.if_then_else(te.all(i == num - 1, i > 0), stop, value)
        return (te.floor(value) if dtypes.is_integer(dtype) else value).astype(dtype)

    return made("linspace", (num,), number)


@builtin
def eye(n_rows: Size, n_cols: Size | None = None, k: Size = 0, dtype: DTypeLike | None = None) -> te.Tensor:
    """A matrix of zeros, with ones on the diagonal that lies `k` places above the main one."""
    shape = size(n_rows, "n_rows"), size(n_rows if n_cols is None else n_cols, "n_cols")
    return made("eye", shape, lambda i, j: (j - i == integer(k, "k")).astype(dtype_of(dtype, "float64")))


def _filled(name: str, shape: Size | Sequence[Size], value: Any, dtype: str) -> te.Tensor:
    shape = sizes(shape, "shape")
    check_broadcast(shape_of(value), shape)
    return made(name, shape, lambda *at: te.const(element(value, shape, at), dtype))


@builtin
def full(shape: Size | Sequence[Size], fill_value: Any, dtype: DTypeLike | None = None) -> te.Tensor:
    """An array of `fill_value`, by default in that value's dtype."""
    own = fill_value if shape_of(fill_value) else convert(fill_value)
    return _filled("full", shape, fill_value, dtype_of(dtype, dtypes.strong(own.dtype)))


@builtin
def full_like(x: te.Tensor, fill_value: Any, dtype: DTypeLike | None = None) -> te.Tensor:
    """An array of `fill_value`, with the shape and by default the dtype of `x`."""
    return _filled("full_like", tensor(x, "x").shape, fill_value, dtype_of(dtype, x.dtype))


def _constants(name: str, value: int, what: str) -> tuple[Operator, Operator]:
    def of_shape(shape: Size | Sequence[Size], dtype: DTypeLike | None = None) -> te.Tensor:
        return _filled(name, shape, value, dtype_of(dtype, "float64"))

    def like(x: te.Tensor, dtype: DTypeLike | None = None) -> te.Tensor:
        return _filled(f"{name}_like", tensor(x, "x").shape, value, dtype_of(dtype, x.dtype))

    meaning = f"An array {what}, with the shape and by default the dtype of `x`."
    first = builtin_named(name, of_shape, f"An array {what}, by default float64.")
    return first, builtin_named(f"{name}_like", like, meaning)


zeros, zeros_like = _constants("zeros", 0, "of zeros")
ones, ones_like = _constants("ones", 1, "of ones")
empty, empty_like = _constants("empty", 0, "whose elements are not to be relied on")


@builtin
def meshgrid(*arrays: te.Tensor, indexing: str = "xy") -> tuple[te.Tensor, ...]:
    """Each vector repeated over the grid that all of them span; ``"xy"`` swaps the first two axes."""
    if not arrays:
        raise InvalidValueError("meshgrid needs at least one array.")
    vectors = [flattened(tensor(array, "arrays")) for array in arrays]
    axes = list(range(len(vectors)))
    if one_of(indexing, ("xy", "ij"), "indexing") == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis].shape[0] for axis in axes]

    def spread(vector: te.Tensor, axis: int) -> te.Tensor:
        return made(f"meshgrid{axis}", shape, lambda *at: vector(at[axis]))

    return tuple(map(spread, vectors, axes))


def _triangle(name: str, is_kept: Callable[[te.Expr, Size], te.Expr], side: str) -> Operator:
    def triangle(x: te.Tensor, k: Size = 0, *, offset: te.Tensor | None = None) -> te.Tensor:
        if tensor(x, "x").ndim < 2:
            raise ShapeError(f"{name} takes a matrix or a stack of them, not the shape {x.shape}.")
        if offset is not None and (tensor(offset, "offset").ndim or not dtypes.is_integer(offset.dtype)):
            raise ArgumentError(f"'offset' is an array of one integer with no axes, not {offset}.")
        last, zero = integer(k, "k"), te.const(0, x.dtype)
        last = last if offset is None else offset().astype("int64") + last
        return made(name, x.shape, lambda *at: te.if_then_else(is_kept(at[-1] - at[-2], last), x(*at), zero))

    meaning = f"Each matrix with zeros {side} its diagonal number `k`, to which the array `offset` is added."
    return builtin_named(name, triangle, meaning)


tril, triu = _triangle("tril", operator.le, "above"), _triangle("triu", operator.ge, "below")
