"""Evaluates expressions at many points at once, on arrays that broadcast against each other.

Both sides of a conditional are computed everywhere. A read outside its tensor gives a stand-in value and a
mark, which travels with the value; it is an error only if it reaches a result at a point that counts.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import attrs
import numpy as np

from genericfunc import ArgumentError
from schedules import BoundsError, dtypes
from schedules.loops import OPERATIONS, Call, Const, Expr, Var, truncated, walk
from schedules.te import Read, Tensor

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
_LEAST_FLATTENED = 4096


@attrs.frozen(eq=False)
class Points:
    """Some points of a stage's loops."""

    stage: str
    arrays: Mapping[Tensor, Array]
    variables: Mapping[Var, Array]
    shape: tuple[int, ...] = ()
    live: Array | None = None
    """Which of them count; None for all."""

    def binding(self, variables: Mapping[Any, Array], shape: tuple[int, ...] | None = None) -> Points:
        shape = self.shape if shape is None else shape
        return Points(self.stage, self.arrays, {**self.variables, **variables}, shape, self.live)

    def where(self, condition: Array) -> Points:
        if condition.all():
            return self
        return attrs.evolve(self, live=condition if self.live is None else self.live & condition)


class Formula:
    """Expressions without reductions, put in order once and evaluated often."""

    def __init__(self, roots: Iterable[Expr]) -> None:
        self._roots = list(roots)
        self._nodes = list(walk(*self._roots))
        last_use = {operand: place for place, node in enumerate(self._nodes) for operand in node.operands}
        for root in self._roots:
            last_use.pop(root, None)
        self._dying: list[list[Expr]] = [[] for _ in self._nodes]
        for node, place in last_use.items():
            self._dying[place].append(node)
        held = 0
        self.width = 1
        """The most values that are held at once."""
        for dying in self._dying:
            self.width = max(self.width, held + 1)
            held += 1 - len(dying)

    def __call__(self, points: Points) -> list[Array]:
        """The values, each with only the axes that it varies along. Half types are left in float32."""
        values, marks = self._evaluate(points)
        mark = _first(marks.get(root) for root in self._roots)
        if mark is not None:
            mark = mark if points.live is None else mark * points.live
            if mark.any():
                self._report(np.broadcast_to(mark, points.shape), points)
        return [values[root] for root in self._roots]

    def _evaluate(self, points: Points) -> tuple[dict[Expr, Array], dict[Expr, Array]]:
        """A mark is 0, or one more than the place of the read that is to blame."""
        values: dict[Expr, Array] = {}
        marks: dict[Expr, Array] = {}
        for place, node in enumerate(self._nodes):
            operands = [values[operand] for operand in node.operands]
            mark = _inherited(node, operands, marks) if marks else None
            match node:
                case Const(value):
                    values[node] = scalar(value, node.dtype)
                case Var() if node in points.variables:
                    values[node] = points.variables[node]
                case Var():
                    raise ArgumentError(f"{points.stage!r} needs a value for {node.name!r}.")
                case Read(tensor):
                    element, outside = _gather(points.arrays[tensor], operands)
                    values[node] = working(element, node.dtype)
                    if outside is not None:
                        mark = _first([mark, outside * np.int32(place + 1)])
                case _:
                    assert isinstance(node, Call), "A reduction is always a whole stage."
                    values[node] = working(_apply(node, operands), node.dtype)
            if mark is not None and mark.any():
                marks[node] = mark
            for dead in self._dying[place]:
                del values[dead]
                marks.pop(dead, None)
        return values, marks

    def _report(self, mark: Array, points: Points) -> NoReturn:
        position = tuple(np.argwhere(mark)[0])
        read = self._nodes[int(mark[position]) - 1]
        assert isinstance(read, Read)
        if read.tensor.bounds_message is not None:
            raise BoundsError(read.tensor.bounds_message)
        values, _ = Formula(read.operands)._evaluate(points)
        found = [int(np.broadcast_to(values[index], points.shape)[position]) for index in read.operands]
        raise BoundsError(
            f"{points.stage!r} uses `{read}`, which is outside {read.tensor.name!r} of shape "
            f"{points.arrays[read.tensor].shape}: the index is {found}.\n"
            "Guard it with te.if_then_else, or clamp the index with te.minimum and te.maximum."
        )


def working(value: object, dtype: str) -> Array:
    """`value` in the type that `dtype` is computed in."""
    return np.asarray(value, dtypes.to_numpy(dtypes.widened(dtype)))


def stored(value: Array, dtype: str) -> Array:
    return value.astype(dtypes.to_numpy(dtype), copy=False)


def scalar(value: float, dtype: str) -> Array:
    """A Python scalar as a working value of `dtype`. Integers wrap."""
    exact = np.asarray(int(value) % 2**64, np.uint64) if dtypes.is_integer(dtype) else np.asarray(value)
    return working(stored(exact, dtype), dtype)


def _apply(node: Call, operands: Sequence[Array]) -> object:
    match node.op:
        case "select" if operands[0].all():
            return operands[1]
        case "select":
            return np.where(operands[0], operands[1], operands[2])
        case "cast" if dtypes.is_float(node.operands[0].dtype) and dtypes.is_integer(node.dtype):
            return truncated(operands[0], node.dtype)
        case "cast":
            return stored(operands[0], node.dtype)
        case "reinterpret":
            return stored(operands[0], node.operands[0].dtype).view(dtypes.to_numpy(node.dtype))
        case "nextafter":
            operands = [stored(operand, node.dtype) for operand in operands]
    return OPERATIONS[node.op].meaning(*operands)


def _gather(array: Array, indices: Sequence[Array]) -> tuple[Array, Array | None]:
    """The elements, and where (if anywhere) the indices leave `array`."""
    outside = None
    safe = list(indices)
    for dimension, (index, size) in enumerate(zip(indices, array.shape, strict=True)):
        wrong = (index < 0) | (index >= size)
        if wrong.any():
            outside = wrong if outside is None else outside | wrong
            safe[dimension] = np.where(wrong, 0, index)
    if not array.size:
        return np.zeros((), array.dtype), outside
    if not (array.flags.c_contiguous and array.size >= _LEAST_FLATTENED):
        return array[tuple(safe)], outside
    # One index is several times quicker than many. Those of one shape are added up before any is broadcast.
    offsets: dict[tuple[int, ...], Array] = {}
    for index, stride in zip(safe, array.strides, strict=True):
        step = stride // array.itemsize
        offsets[index.shape] = offsets.get(index.shape, 0) + index.astype(np.int64) * step
    return array.reshape(-1).take(functools.reduce(np.add, sorted(offsets.values(), key=np.size))), outside


def _inherited(node: Expr, operands: Sequence[Array], marks: Mapping[Expr, Array]) -> Array | None:
    found = [marks.get(operand) for operand in node.operands]
    if isinstance(node, Call) and node.op == "select":
        taken = (operands[0], ~operands[0])
        found[1:] = [
            None if mark is None else mark * side for mark, side in zip(found[1:], taken, strict=True)
        ]
    return _first(found)


def _first(marks: Iterable[Array | None]) -> Array | None:
    present = [mark for mark in marks if mark is not None]
    return functools.reduce(lambda a, b: np.where(a, a, b), present) if present else None
