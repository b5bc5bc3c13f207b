"""The sizes, strides and scalars of a call. A variant takes those that have varied as its arguments."""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any

from schedules.te.tensor import Size
from targets.runtime.device import Spec
from topi.core.arguments import Arguments, bits_of
from topi.core.calling import name_of, names_of


class Slots:
    def __init__(self, signature: inspect.Signature, arguments: Arguments, inputs: Sequence[Spec]) -> None:
        self._signature, self.arguments = signature, arguments
        sizes: list[int] = []
        strides, kinds = [], []
        for shape, dtype, steps in inputs:
            # A stride of 0 or 1 changes the kind of code, so it is no slot.
            units = None if steps is None else tuple([step if 0 <= step <= 1 else None for step in steps])
            if steps is not None:
                strides += [step for step in steps if not 0 <= step <= 1]
            sizes += shape
            kinds.append((len(shape), dtype, units))
        self.kinds = tuple(kinds)
        """For each array: its rank, its dtype, and its strides with None for each that is a slot."""
        self.values = [*sizes, *strides, *arguments.numbers]
        self.bits: list[Hashable] = [*sizes, *strides, *map(bits_of, arguments.numbers)]
        """The values in a form that compares exactly."""

    def split(self, values: Sequence[Any]) -> tuple[list[list[Size]], list[list[Size] | None], list[object]]:
        """From a value or a symbol for each slot: the arrays' shapes, their strides, and the scalars."""
        supply = iter(values)
        shapes = [[next(supply) for _ in range(rank)] for rank, _, _ in self.kinds]
        strides = [
            None if units is None else [next(supply) if unit is None else unit for unit in units]
            for _, _, units in self.kinds
        ]
        return shapes, strides, list(supply)

    def input_names(self) -> list[str]:
        return names_of(self._signature, self.arguments.owners_of_arrays())

    def names(self) -> list[str]:
        """A name for each slot's variable."""
        inputs = list(zip(self.input_names(), self.kinds, strict=True))
        names = [f"{name}.size{axis}" for name, (rank, _, _) in inputs for axis in range(rank)]
        for name, (_, _, units) in inputs:
            names += [f"{name}.stride{axis}" for axis, unit in enumerate(units or ()) if unit is None]
        return names + [name_of(self._signature, place) for place in self.arguments.owners_of_numbers()]
