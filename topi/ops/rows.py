"""Rows of an array, as softmax and the norms see them: a statistic of each, and then a use of it.

Means and variances are taken without cancellation. The norms, `var` and their gradients share them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from schedules import te
from schedules.te.tensor import Shape, Size
from topi.core.shapes import written_alike
from topi.ops.declaring import Axes, Index, axes_of, internal
from topi.ops.stages import made

Term = Callable[..., te.Expr]
"""A function from an element's indices to a value."""


class Rows(NamedTuple):
    """A row is the elements of an array of `shape` that differ only along `axes`."""

    shape: Shape
    axes: tuple[int, ...]

    @property
    def length(self) -> Size:
        return math.prod(self.shape[axis] for axis in self.axes)

    def of(self, at: Sequence[Index]) -> list[Index]:
        """The row that holds the element `at`."""
        return [index for axis, index in enumerate(at) if axis not in self.axes]

    def place(self, row: Sequence[Index], along: Mapping[int, Index]) -> list[Index]:
        """The element of `row` that has the index in `along` for each of `axes`."""
        rest = iter(row)
        return [along[axis] if axis in along else next(rest) for axis in range(len(self.shape))]

    def per_row(self, term: Term, name: str, keepdims: bool = False) -> te.Tensor:
        """A value for each row, from the row's indices. With `keepdims`, `axes` stay with a size of 1."""
        if not keepdims:
            return made(name, self.of(self.shape), term)
        shape = self.place(self.of(self.shape), dict.fromkeys(self.axes, 1))
        return made(name, shape, lambda *at: term(*self.of(at)))

    def fold(self, reducer: Term, term: Term, row: Sequence[Index], dtype: str | None = None) -> te.Expr:
        """`reducer` over the `term` of each element of one row."""
        along = {axis: te.reduce_axis((0, self.shape[axis]), f"k{axis}") for axis in self.axes}
        return reducer(term(*self.place(row, along)), axis=list(along.values()), dtype=dtype)

    def reduced(
        self, reducer: Term, term: Term, name: str, keepdims: bool = False, dtype: str | None = None
    ) -> te.Tensor:
        if not self.axes and dtype is None:
            return self.per_row(term, name)
        return self.per_row(lambda *row: self.fold(reducer, term, row, dtype), name, keepdims)


def rows_of(x: te.Tensor, axis: Axes) -> Rows:
    return Rows(x.shape, tuple(sorted(axes_of(axis, x.ndim))))


class Centre(NamedTuple):
    """Each row's mean is `nearest` plus `remainder`, since a spread may be as small as the mean's last place."""

    rows: Rows
    element: Term
    nearest: te.Tensor
    remainder: te.Tensor

    def rough_deviation(self, *at: te.Expr) -> te.Expr:
        """How far an element lies from `nearest`."""
        return self.element(*at) - self.nearest(*self.rows.of(at))

    def deviation(self, *at: te.Expr) -> te.Expr:
        return self.rough_deviation(*at) - self.remainder(*self.rows.of(at))

    def squares(self) -> Term:
        """A function from a row to the sum of its squared deviations."""
        rough = self.rows.reduced(te.sum, lambda *at: (d := self.rough_deviation(*at)) * d, "squares")
        # No float is nearer to the mean than `nearest`, so this takes away half at most.
        return lambda *row: te.maximum(
            rough(*row) - self.remainder(*row) * self.remainder(*row) * self.rows.length, 0
        )


def centre_of(rows: Rows, element: Term) -> Centre:
    """What is summed is each element's distance from one of the row's own, which is exact where they are close."""
    pivot = rows.per_row(lambda *row: _typical(rows, element, row), "pivot")
    total = rows.reduced(te.sum, lambda *at: element(*at) - pivot(*rows.of(at)), "total")
    offset = rows.per_row(lambda *row: total(*row) / te.maximum(rows.length, 1), "offset")
    nearest = rows.per_row(lambda *row: pivot(*row) + offset(*row), "mean")
    remainder = rows.per_row(lambda *row: offset(*row) - (nearest(*row) - pivot(*row)), "mean.remainder")
    return Centre(rows, element, nearest, remainder)


@internal
def deviations(x: te.Tensor, axis: Axes) -> te.Tensor:
    """`x` less its mean, with the digits that subtracting a rounded mean would lose."""
    return made("deviations", x.shape, centre_of(rows_of(x, axis), x).deviation)


def _typical(rows: Rows, element: Term, row: Sequence[Index]) -> te.Expr:
    """The smaller of the first two, so that a lone outlier does not round the others away."""
    long = [axis for axis in rows.axes if not written_alike(rows.shape[axis], 1)]

    def sample(index: int) -> te.Expr:
        along = {axis: te.minimum(index, rows.shape[axis] - 1) for axis in long[-1:]}
        return element(*rows.place(row, dict.fromkeys(rows.axes, 0) | along))

    a, b = sample(0), sample(1)
    smaller = te.if_then_else(abs(a) < abs(b), a, b)
    return te.if_then_else(te.all(*(te.const(rows.shape[axis]) > 0 for axis in long)), smaller, 0)
