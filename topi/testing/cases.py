"""One input of an operator, and the ways to change its sizes that keep it a valid input."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from schedules import BoundsError
from schedules.ir import dtypes
from targets.reference.formula import Array
from targets.runtime.device import Device
from targets.runtime.transfers import to_numpy
from topi.core.arguments import Arguments
from topi.core.operator import Operator
from topi.oracle.compare import DefinitionFacts, Oracle
from topi.testing.layouts import GuardedArray, Layout, layout_of

MOST_POINTS = 1 << 19
"""The limit on the largest stage or array of a derived input, which keeps the oracle quick."""
_MOST_NEW_STAGES = 6
_MOST_PARTED = 6


class SizeGroup(NamedTuple):
    """Axes, as an array's place and the axis's number, that change together; and attributes that may follow."""

    axes: tuple[tuple[int, int], ...]
    numbers: tuple[int, ...]


@attrs.frozen(eq=False, slots=False)
class Case:
    operator: Any  # An `Operator`, which a type checker would take for a method here.
    arguments: Arguments
    """The example's arguments. `arrays` and `numbers` replace those in it."""
    arrays: tuple[Array, ...]
    numbers: tuple[Any, ...]
    layouts: tuple[Layout, ...]
    has_out: bool = True
    """If false, the operator allocates its results, and NumPy's arrays travel to the device."""

    @staticmethod
    def of(operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> Case:
        arguments = Arguments(args, kwargs)
        arrays = tuple(np.array(to_numpy(view), order="C") for view in arguments.views)
        layouts = tuple(map(layout_of, arguments.views))
        return Case(operator, arguments, arrays, tuple(arguments.numbers), layouts)

    @functools.cached_property
    def definition(self) -> DefinitionFacts:
        return DefinitionFacts(self.operator, Arguments(*self.call(self.arrays)), self.arrays)

    @functools.cached_property
    def oracle(self) -> Oracle:
        return Oracle(self.definition, self.arrays)

    def call(self, arrays: Sequence[object]) -> tuple[list[Any], dict[str, Any]]:
        return self.arguments.rebuilt(arrays, self.numbers)

    def laid_out(self, device: Device) -> list[GuardedArray]:
        pairs = zip(self.arrays, self.layouts, strict=True)
        return [GuardedArray(array, layout, device, is_input=True) for array, layout in pairs]

    def but(self, **changes: Any) -> Case:
        made = attrs.evolve(self, **changes)
        pairs = zip(made.layouts, made.arrays, strict=True)
        return attrs.evolve(made, arrays=tuple(layout.values(array) for layout, array in pairs))

    def sizes(self) -> list[SizeGroup]:
        """The axes of equal length together. A call with no arrays has its sizes among its attributes."""
        axes: dict[int, list[tuple[int, int]]] = {}
        for place, array in enumerate(self.arrays):
            for axis, length in enumerate(array.shape):
                axes.setdefault(length, []).append((place, axis))
        if not self.arrays:
            axes = {number: [] for number in self.numbers if type(number) is int and number > 1}
        integers = {at: number for at, number in enumerate(self.numbers) if type(number) is int}
        return [
            SizeGroup(tuple(found), tuple(at for at in integers if integers[at] == length))
            for length, found in axes.items()
        ]

    def parted(self, size: SizeGroup) -> list[SizeGroup]:
        """Splits `size` into the groups that are equal only by chance, as in a product of square matrices."""
        length, axes = max(self.length(size), 2), size.axes

        def zeros(place: int, shape: tuple[int, ...]) -> Array:
            return np.zeros(shape, self.arrays[place].dtype)

        for count in range(1, len(axes) // 2 + 1) if len(axes) <= _MOST_PARTED else ():
            for some in itertools.combinations(axes, count):
                others = tuple(axis for axis in axes if axis not in some)
                a, b = SizeGroup(some, size.numbers), SizeGroup(others, size.numbers)
                # Both ways round, since a definition may accept a longer input only by ignoring its end.
                if all(self.resized({x: length, y: length + 2}, zeros) for x, y in ((a, b), (b, a))):
                    return [*self.parted(a), *self.parted(b)]
        return [size]

    def length(self, size: SizeGroup) -> int:
        if not size.axes:
            return int(self.numbers[size.numbers[0]])
        place, axis = size.axes[0]
        return int(self.arrays[place].shape[axis])

    def resized(
        self,
        lengths: Mapping[SizeGroup, int],
        fill: Callable[[int, tuple[int, ...]], Array],
        limit: float = math.inf,
    ) -> Case | None:
        """Returns None if the definition refuses these lengths, or they are too large. `fill` makes each array."""
        shapes, numbers = [list(array.shape) for array in self.arrays], list(self.numbers)
        for size, length in lengths.items():
            for place, axis in size.axes:
                shapes[place][axis] = length
            for at in size.numbers:
                numbers[at] = length
        if max(map(math.prod, shapes), default=0) > limit:
            return None
        arrays = tuple(fill(place, tuple(shape)) for place, shape in enumerate(shapes))
        # An attribute that equals a size may do so by chance, so it follows only if it has to.
        choices = [self.numbers] if self.arrays else []
        choices += [tuple(numbers)] if any(size.numbers for size in lengths) else []
        # A definition that loops in Python over a size has a stage for each step, and a compile for each length.
        stages = len(self.definition.operations) + _MOST_NEW_STAGES
        made = (self.but(arrays=arrays, numbers=choice).valid(limit, stages) for choice in choices)
        return next(filter(None, made), None)

    def valid(self, points: float = math.inf, stages: float = math.inf) -> Case | None:
        """This case, with its indices brought into range if need be; None if the definition refuses it."""
        for case in self._with_smaller_indices():
            try:
                if case.definition.points > points or len(case.definition.operations) > stages:
                    return None
                case.oracle  # noqa: B018
            except BoundsError:
                continue
            except Exception:  # A definition is the user's code, and may refuse in its own way.
                return None
            return case
        return None

    def _with_smaller_indices(self) -> Iterator[Case]:
        yield self
        if "definition" not in vars(self) or not (indices := self.definition.indices()):
            return
        lengths = {length for array in self.arrays for length in array.shape if length} | {1}
        for length in sorted(lengths, reverse=True):
            yield self.but(
                arrays=[_below(x, length) if at in indices else x for at, x in enumerate(self.arrays)]
            )


def is_ascending(array: Array) -> bool:
    """Whether it may be the offsets of a sparse array's rows, or the like."""
    return array.ndim == 1 and array.size > 2 and bool((array[:-1] <= array[1:]).all())


def _below(indices: Array, length: int) -> Array:
    if length > dtypes.limits(indices.dtype.name)[1]:
        return indices
    return np.asarray(np.minimum(indices, length - 1) if is_ascending(indices) else indices % length)
