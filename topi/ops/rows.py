"""Rows of an array, as softmax and the norms see them: a statistic of each, and then a use of it."""

import math
from collections.abc import Callable, Mapping, Sequence

import attrs

from schedules import te
from schedules.te.tensor import Shape, Size
from topi.ops.declaring import Index
from topi.ops.views import made

Term = Callable[..., te.Expr]
"""A function from an element's indices to a value."""


@attrs.frozen(eq=False)
class Rows:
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

    def per_row(self, term: Term, name: str) -> te.Tensor:
        """A value for each row, from the row's indices."""
        return made(name, self.of(self.shape), term)

    def reduced(self, reducer: Callable[..., te.Expr], term: Term, name: str) -> te.Tensor:
        along = {axis: te.reduce_axis((0, self.shape[axis]), f"k{axis}") for axis in self.axes}

        def of_row(*row: te.Expr) -> te.Expr:
            value = term(*self.place(row, along))
            return reducer(value, axis=list(along.values())) if along else value

        return self.per_row(of_row, name)
