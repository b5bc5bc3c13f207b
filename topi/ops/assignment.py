"""``x[key] = value`` as an operator that gives the changed array, and reading by several arrays of indices."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from genericfunc import ArgumentError
from schedules import te
from schedules.ir import dtypes
from schedules.ir.expr import Read, substitute
from schedules.ir.promotion import convert
from schedules.te.tensor import Shape
from topi.core.operator import Operator
from topi.dispatch import layouts
from topi.errors import ShapeError
from topi.ops.declaring import Operand, broadcast_shape, element, internal, shape_of
from topi.ops.indexing import from_front
from topi.ops.stages import made
from topi.ops.views import check_broadcast


class ViewCall(NamedTuple):
    """A call that gives a view of its one array. That is `SOURCE` among the arguments."""

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: int


SOURCE = object()


def through(x: Any, views: Sequence[ViewCall]) -> Any:
    """The view that these calls make of `x`."""
    for operator, args, kwargs, output in views:
        named = {name: x if value is SOURCE else value for name, value in kwargs.items()}
        result = operator(*(x if value is SOURCE else value for value in args), **named)
        x = result[output] if isinstance(result, tuple | list) else result
    return x


class _Selection:
    """The elements that arrays of indices pick, as in NumPy. The indices' own axes come after `first` others."""

    def __init__(self, whole: Shape, indices: Sequence[te.Tensor], axes: Sequence[int], first: int) -> None:
        for index in (index for index in indices if not dtypes.is_integer(index.dtype)):
            raise ArgumentError(f"An array of indices must hold integers, not {index.dtype}.")
        try:
            self.points = broadcast_shape(*(index.shape for index in indices))
        except ShapeError as error:
            raise ShapeError(f"The arrays of indices do not fit together. {error}") from None
        self._whole, self._indices, self._first = (
            whole,
            dict(zip(map(int, axes), indices, strict=True)),
            int(first),
        )
        rest = [size for axis, size in enumerate(whole) if axis not in self._indices]
        self.shape = (*rest[: self._first], *self.points, *rest[self._first :])

    def chosen(self, at: Sequence[te.Expr]) -> dict[int, te.Expr]:
        """By its axis, each index at this one of `points`."""
        return {
            axis: from_front(element(index, self.points, at), self._whole[axis])
            for axis, index in self._indices.items()
        }

    def place(self, at: Sequence[te.Expr]) -> list[te.Expr]:
        end = self._first + len(self.points)
        chosen, rest = self.chosen(at[self._first : end]), iter([*at[: self._first], *at[end:]])
        return [chosen[axis] if axis in chosen else next(rest) for axis in range(len(self._whole))]

    def is_outside(self, *at: te.Expr) -> te.Expr:
        return te.any(*((i < 0) | (i >= self._whole[axis]) for axis, i in self.chosen(at).items()))


@internal
def gather(x: te.Tensor, indices: Sequence[te.Tensor], axes: Sequence[int], first: int) -> te.Tensor:
    selection = _Selection(x.shape, indices, axes, first)
    return made("gather", selection.shape, lambda *at: x(*selection.place(at)))


@internal
def assign(
    x: te.Tensor,
    value: Operand,
    views: Sequence[ViewCall] = (),
    indices: Sequence[te.Tensor] = (),
    axes: Sequence[int] = (),
    first: int = 0,
) -> te.Tensor:
    """A copy of `x` with `value` in a view of it, or in what `indices` pick there. A bad index stops all writes."""
    plain = te.placeholder(x.shape, x.dtype)
    view = through(plain, views)
    selection, read = (
        _Selection(view.shape, indices, axes, first),
        layouts.picked(view, [plain]) if views else None,
    )
    assert isinstance(read, Read) or not views
    check_broadcast(shape_of(value), selection.shape)

    @functools.cache
    def is_refused() -> te.Expr:
        if not selection.points:
            return selection.is_outside()
        over = [te.reduce_axis((0, size)) for size in selection.points]
        return (
            made(
                "is_outside", (), lambda: te.max(selection.is_outside(*over).astype("int32"), over, init=0)
            )()
            > 0
        )

    def write(*at: te.Expr) -> tuple[list[te.Expr], te.Expr]:
        place = selection.place(at)
        if read is not None:
            place = [
                substitute(index, dict(zip(view.op.axis, place, strict=True))) for index in read.operands
            ]
        place = [te.if_then_else(is_refused(), -1, index) if index.reads else index for index in place]
        return place, convert(element(value, selection.shape, at)).astype(x.dtype)

    return te.scatter(x, selection.shape, write, name="assign")
