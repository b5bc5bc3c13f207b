"""Checks a call's arrays against the inputs and guards of a graph or a module, and finds its symbolic sizes."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Protocol, cast

import numpy as np

from genericfunc import ArgumentError
from genericfunc.errors import close_names
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import FALSE, Expr, Var
from schedules.ir.promotion import convert
from targets.runtime.arrays import view_of
from targets.runtime.device import View
from topi.core.arguments import is_chunked
from topi.core.shapes import holds, same_shape
from topi.core.tracer import Tracer
from topi.errors import CaptureError, GuardError, ShapeError
from topi.graph.ir.nodes import Value, bind_sizes, type_text, variables_of


class Typed(Protocol):
    @property
    def shape(self) -> tuple[Any, ...]: ...
    @property
    def dtype(self) -> np.dtype[np.generic]: ...


def checked_view(name: str, array: object) -> View:
    if isinstance(array, Tracer):
        raise CaptureError(
            f"The input {name!r} is being recorded, and compiled code needs data. Call the module's graph instead."
        )
    view = view_of(array)
    if view is None and is_chunked(array):
        raise ArgumentError(
            f"The input {name!r} must be in memory. Of Dask's, pass a chunk: x.blocks[0].compute()."
        )
    if view is None:
        raise ArgumentError(f"The input {name!r} must be an array, not {type(array).__name__}.")
    return view


def type_of(name: str, array: object) -> Typed:
    """What has the shape and the dtype of an input, which need not be in memory."""
    return cast(Typed, array) if isinstance(array, Tracer) or is_chunked(array) else checked_view(name, array)


class InputSignature:
    def __init__(self, owner: str, inputs: Mapping[str, Typed], guards: Mapping[Expr, str]) -> None:
        self.owner, self.inputs, self.guards, self.names = owner, inputs, guards, tuple(inputs)
        sizes = [convert(size) for typed in inputs.values() for size in typed.shape]
        self._formulas = [*sizes, *guards]
        self._kinds = [(typed.dtype, len(typed.shape)) for typed in inputs.values()]
        self._evaluate = evaluator(self._formulas)
        self.variables: dict[Var, int] = {}
        """For each symbolic size, the first of all the inputs' axes that has it."""
        for place, size in enumerate(sizes):
            if isinstance(size, Var):
                self.variables.setdefault(size, place)

    def check_solvable(self, sizes: Iterable[Expr]) -> None:
        for variable in sorted(variables_of(sizes) - self.variables.keys(), key=attrgetter("serial")):
            raise ShapeError(
                f"In {self.owner}, the symbolic size {variable.name!r} is not the size of any input's axis, so no call "
                "could give its value."
            )

    def in_order(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        arrays = args if len(args) == len(self.names) and not kwargs else self._by_name(args, kwargs)
        return [np.asarray(array) if isinstance(array, np.generic) else array for array in arrays]

    def _by_name(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        names = self.names
        given = dict(zip(names, args, strict=False))
        for name in kwargs:
            if name not in names:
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

    def sizes(self, arrays: Sequence[Typed], values: Mapping[Var, Any] | None = None) -> Mapping[Var, Any]:
        """Raises unless these arrays fit. Those that are being recorded may have symbolic sizes of their own."""
        if [(array.dtype, len(array.shape)) for array in arrays] != self._kinds:
            self._refuse_kinds(arrays)
        sizes = [size for array in arrays for size in array.shape]
        values = values or {variable: sizes[place] for variable, place in self.variables.items()}
        is_fixed = set(map(type, sizes)) <= {int}
        results = self._evaluate(values) if is_fixed else bind_sizes(self._formulas, values)
        if is_fixed and results[: len(sizes)] == sizes and all(results[len(sizes) :]):
            return values
        found = iter(results)
        for name, given in zip(self.inputs, arrays, strict=True):
            shape = tuple(itertools.islice(found, len(given.shape)))
            if not (shape == tuple(given.shape) if is_fixed else same_shape(shape, given.shape)):
                raise self._misfit(name, given, values)
        for (guard, name), verdict in zip(self.guards.items(), found, strict=True):
            if not holds(verdict):
                raise guard_error(self.owner, guard, name, values, {})
        return values

    def _refuse_kinds(self, arrays: Sequence[Typed]) -> None:
        for (name, wanted), given in zip(self.inputs.items(), arrays, strict=True):
            if given.dtype != wanted.dtype:
                raise ArgumentError(
                    f"The input {name!r} of {self.owner} must be {wanted.dtype}, not {given.dtype}."
                )
            if len(given.shape) != len(wanted.shape):
                raise self._misfit(name, given, {})

    def types(self, values: Mapping[Var, int]) -> list[Value]:
        """The inputs, with these sizes."""
        return [
            Value(name, bind_sizes(typed.shape, values), typed.dtype) for name, typed in self.inputs.items()
        ]

    def _misfit(self, name: str, given: Typed, values: Mapping[Var, Any]) -> ShapeError:
        wanted = self.inputs[name]
        used = variables_of(wanted.shape) & values.keys()
        where = f", where {_spelled(used, values)}" if used else ""
        return ShapeError(
            f"The input {name!r} of {self.owner} must be {type_text(wanted.dtype, wanted.shape)}{where}; "
            f"it has the shape {tuple(map(convert, given.shape))}."
        )


def guard_error(
    owner: str, guard: Expr, name: str, values: Mapping[Var, Any], measured: dict[str, tuple[Any, ...]]
) -> GuardError:
    if guard is FALSE:
        error = GuardError(f"{owner} cannot run on without a new trace, since {name}.")
    else:
        error = GuardError(
            f"{owner} cannot run with {_spelled(guard.variables, values)}: {name!r} needs {guard}."
        )
    error.measured = measured
    return error


def _spelled(variables: frozenset[Var], values: Mapping[Var, Any]) -> str:
    ordered = sorted(variables, key=attrgetter("serial"))
    return ", ".join(f"{variable.name} = {convert(values[variable])}" for variable in ordered)
