"""Holds a call's arrays against the inputs of a graph or a module, and finds its symbolic sizes from them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from genericfunc import ArgumentError
from genericfunc.errors import close_names
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import Expr, Var
from schedules.ir.promotion import convert
from topi.errors import ShapeError
from topi.graph.ir.nodes import type_text


class Typed(Protocol):
    @property
    def shape(self) -> tuple[Any, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


class InputSignature:
    def __init__(self, owner: str, inputs: Mapping[str, Typed], requirements: Mapping[Expr, str]) -> None:
        self._owner, self._inputs, self._requirements = owner, inputs, requirements
        shapes = [[convert(size) for size in each.shape] for each in inputs.values()]
        self._places = {
            size: (place, axis)
            for place, shape in reversed(list(enumerate(shapes)))
            for axis, size in reversed(list(enumerate(shape)))
            if isinstance(size, Var)
        }
        self._sizes = [size for shape in shapes for size in shape]
        self._evaluate = evaluator([*self._sizes, *requirements])

    @property
    def variables(self) -> list[Var]:
        return sorted(self._places, key=self._places.__getitem__)

    def check_solvable(self, needed: frozenset[Var]) -> None:
        for each in sorted(needed - self._places.keys(), key=lambda each: each.serial):
            raise ShapeError(
                f"In {self._owner}, the symbolic size {each.name!r} is not the size of any input's axis, so no call "
                "could give its value."
            )

    def in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        names = list(self._inputs)
        given = dict(zip(names, args, strict=False))
        for name in kwargs:
            if name not in self._inputs:
                raise ArgumentError(f"{self._owner} has no input {name!r}. {close_names(name, names)}")
            if name in given:
                raise ArgumentError(f"{self._owner} was given its input {name!r} twice.")
        given.update(kwargs)
        if len(args) > len(names) or len(given) < len(names):
            missing = ", ".join(repr(name) for name in names if name not in given)
            problem = f"lacks {missing}" if missing else f"has {len(args)}"
            raise ArgumentError(
                f"{self._owner} takes {len(names)} inputs ({', '.join(names)}); this call {problem}."
            )
        return [given[name] for name in names]

    def sizes(self, arrays: Sequence[Typed]) -> dict[Var, int]:
        """Raises unless these arrays fit."""
        self._check_types(arrays)
        values = {each: arrays[place].shape[axis] for each, (place, axis) in self._places.items()}
        self.check_arrays(arrays, values)
        return values

    def check_arrays(self, arrays: Sequence[Typed], values: Mapping[Var, Any]) -> None:
        """Raises unless they fit, with these sizes."""
        self._check_types(arrays)
        found = iter(self._evaluate(values))
        for name, given in zip(self._inputs, arrays, strict=True):
            if tuple(next(found) for _ in given.shape) != tuple(given.shape):
                raise self._misfit(name, given, values)
        self.check(values)

    def _check_types(self, arrays: Sequence[Typed]) -> None:
        for (name, wanted), given in zip(self._inputs.items(), arrays, strict=True):
            if given.dtype != wanted.dtype:
                raise ArgumentError(
                    f"The input {name!r} of {self._owner} must be {wanted.dtype}, not {given.dtype}."
                )
            if len(given.shape) != len(wanted.shape):
                raise self._misfit(name, given, {})

    def check(self, values: Mapping[Var, Any]) -> None:
        holding = self._evaluate(values)[len(self._sizes) :]
        for (condition, name), holds in zip(self._requirements.items(), holding, strict=True):
            if not holds:
                raise ShapeError(
                    f"{self._owner} cannot run with {_spelled(condition.variables, values)}: {name!r} needs "
                    f"{condition}."
                )

    def _misfit(self, name: str, given: Typed, values: Mapping[Var, Any]) -> ShapeError:
        wanted = self._inputs[name]
        used = frozenset[Var]().union(*(convert(size).variables for size in wanted.shape)) & values.keys()
        where = f", where {_spelled(used, values)}" if used else ""
        return ShapeError(
            f"The input {name!r} of {self._owner} must be {type_text(wanted.dtype, wanted.shape)}{where}; "
            f"it has the shape {tuple(given.shape)}."
        )


def _spelled(variables: frozenset[Var], values: Mapping[Var, Any]) -> str:
    return ", ".join(
        f"{each.name} = {values[each]}" for each in sorted(variables, key=lambda each: each.serial)
    )
