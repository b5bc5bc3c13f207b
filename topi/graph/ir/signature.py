"""Checks a call's arrays against the inputs and guards of a graph or a module, and finds its symbolic sizes."""

import itertools
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from genericfunc import ArgumentError
from genericfunc.errors import close_names
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import Expr, Var
from schedules.ir.promotion import convert
from topi.core.shapes import holds, same_shape
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value, bind_sizes, type_text, variables_of


class Typed(Protocol):
    @property
    def shape(self) -> tuple[Any, ...]: ...
    @property
    def dtype(self) -> np.dtype[np.generic]: ...


class InputSignature:
    def __init__(self, owner: str, inputs: Mapping[str, Typed], guards: Mapping[Expr, str]) -> None:
        self.owner, self.inputs, self.guards = owner, inputs, guards
        shapes = [[convert(size) for size in typed.shape] for typed in inputs.values()]
        self._places = {
            size: (place, axis)
            for place, shape in reversed(list(enumerate(shapes)))
            for axis, size in reversed(list(enumerate(shape)))
            if isinstance(size, Var)
        }
        self._formulas = [*(size for shape in shapes for size in shape), *guards]
        self._evaluate = evaluator(self._formulas)

    @property
    def variables(self) -> list[Var]:
        return sorted(self._places, key=self._places.__getitem__)

    def check_solvable(self, needed: frozenset[Var]) -> None:
        for variable in sorted(needed - self._places.keys(), key=attrgetter("serial")):
            raise ShapeError(
                f"In {self.owner}, the symbolic size {variable.name!r} is not the size of any input's axis, so no call "
                "could give its value."
            )

    def in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        names = list(self.inputs)
        given = dict(zip(names, args, strict=False))
        for name in kwargs:
            if name not in self.inputs:
                raise ArgumentError(f"{self.owner} has no input {name!r}. {close_names(name, names)}")
            if name in given:
                raise ArgumentError(f"{self.owner} was given its input {name!r} twice.")
        given.update(kwargs)
        if len(args) > len(names) or len(given) < len(names):
            missing = ", ".join(repr(name) for name in names if name not in given)
            problem = f"lacks {missing}" if missing else f"has {len(args)}"
            raise ArgumentError(
                f"{self.owner} takes {len(names)} inputs ({', '.join(names)}); this call {problem}."
            )
        return [given[name] for name in names]

    def sizes(self, arrays: Sequence[Typed]) -> dict[Var, Any]:
        """Raises unless these arrays fit. Those that are being recorded may have symbolic sizes of their own."""
        self._check_types(arrays)
        values = {variable: arrays[place].shape[axis] for variable, (place, axis) in self._places.items()}
        self.check_arrays(arrays, values)
        return values

    def check_arrays(self, arrays: Sequence[Typed], values: Mapping[Var, Any]) -> None:
        """Raises unless they fit, with these sizes."""
        self._check_types(arrays)
        is_fixed = all(type(size) is int for array in arrays for size in array.shape)
        found = iter(self._evaluate(values) if is_fixed else bind_sizes(self._formulas, values))
        for name, given in zip(self.inputs, arrays, strict=True):
            shape = tuple(itertools.islice(found, len(given.shape)))
            if not (shape == tuple(given.shape) if is_fixed else same_shape(shape, given.shape)):
                raise self._misfit(name, given, values)
        for (guard, name), verdict in zip(self.guards.items(), found, strict=True):
            if not holds(verdict):
                raise ShapeError(
                    f"{self.owner} cannot run with {_spelled(guard.variables, values)}: {name!r} needs {guard}."
                )

    def types(self, values: Mapping[Var, int]) -> list[Value]:
        """The inputs, with these sizes."""
        return [
            Value(name, bind_sizes(typed.shape, values), typed.dtype) for name, typed in self.inputs.items()
        ]

    def _check_types(self, arrays: Sequence[Typed]) -> None:
        for (name, wanted), given in zip(self.inputs.items(), arrays, strict=True):
            if given.dtype != wanted.dtype:
                raise ArgumentError(
                    f"The input {name!r} of {self.owner} must be {wanted.dtype}, not {given.dtype}."
                )
            if len(given.shape) != len(wanted.shape):
                raise self._misfit(name, given, {})

    def _misfit(self, name: str, given: Typed, values: Mapping[Var, Any]) -> ShapeError:
        wanted = self.inputs[name]
        used = variables_of(wanted.shape) & values.keys()
        where = f", where {_spelled(used, values)}" if used else ""
        return ShapeError(
            f"The input {name!r} of {self.owner} must be {type_text(wanted.dtype, wanted.shape)}{where}; "
            f"it has the shape {tuple(map(convert, given.shape))}."
        )


def _spelled(variables: frozenset[Var], values: Mapping[Var, Any]) -> str:
    return ", ".join(
        f"{variable.name} = {convert(values[variable])}"
        for variable in sorted(variables, key=attrgetter("serial"))
    )
