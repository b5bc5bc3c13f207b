"""Sequences and optionals."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from genericfunc import ArgumentError, InvalidValueError
from schedules import BoundsError
from topi.core.shapes import same_size, written_alike
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.containers import Appended, Held, Items, Nothing, OnnxSequence, Rows
from topi.onnx.limits import MOST_NUMBERS
from topi.onnx.operands import cropped, number, ops, scalar
from topi.onnx.partial_eval import constant, foreseen, listed, numbers
from topi.onnx.registry import register
from topi.ops.declaring import axis_of
from topi.ops.stages import replaced


def _place(position: Value | None, length: int, last: int) -> int:
    """A position counted from the front. It may be `last` at most, which is also the default."""
    at = last if position is None else operator.index(number(position, "position"))
    if not -length <= at <= last or last < 0:
        raise BoundsError(f"The position {at} is outside a sequence of {length}.")
    return at + length if at < 0 else at


def _checked(*values: Value) -> Items:
    if len(dtypes := dict.fromkeys(value.dtype.name for value in values)) > 1:
        raise ArgumentError(f"A sequence holds one dtype, not {' and '.join(dtypes)}.")
    return Items(values)


@register("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> Held:
    return Items(())


@register("SequenceConstruct")
def sequence_construct(*values: Value) -> Held:
    return Items(values)


@register("SequenceInsert")
def sequence_insert(sequence: OnnxSequence, value: Value, position: Value | None = None) -> Held:
    if position is None and isinstance(sequence, Appended):
        return Appended(sequence.origin, (*sequence.added, value))
    if position is None and isinstance(sequence, Rows) and is_row_of(value, sequence.stack):
        return Rows(ops.concat([sequence.stack, value[None]]))
    at = _place(position, len(values := sequence.values), len(values))
    return _checked(*values[:at], value, *values[at:])


def is_row_of(value: Value, stack: Value) -> bool:
    is_alike = value.ndim + 1 == stack.ndim and all(map(written_alike, value.shape, stack.shape[1:]))
    return is_alike and value.dtype == stack.dtype


@register("SequenceErase")
def sequence_erase(sequence: OnnxSequence, position: Value | None = None) -> Held:
    values = sequence.values
    return Items(replaced(values, _place(position, len(values), len(values) - 1)))


@register("SequenceAt")
def sequence_at(sequence: OnnxSequence, position: Value) -> Value:
    if (
        isinstance(sequence, Items)
        and sequence.values
        and not isinstance((foreseen(position) or [None])[0], int)
    ):
        first, *others = sequence.values
        if all(is_row_of(value, first[None]) for value in others):
            sequence = Rows(ops.stack(list(sequence.values)))
    if isinstance(sequence, Rows):
        return ops.take(sequence.stack, scalar(position, "position"), 0)
    values = sequence.values
    return values[_place(position, len(values), len(values) - 1)]


@register("SequenceLength")
def sequence_length(sequence: OnnxSequence) -> Value:
    return listed([sequence.stack.shape[0] if isinstance(sequence, Rows) else len(sequence.values)], ())


@register("ConcatFromSequence")
def concat_from_sequence(sequence: OnnxSequence, *, axis: int, new_axis: int = 0) -> Value:
    if not isinstance(sequence, Rows):
        return (ops.stack if new_axis else ops.concat)(list(sequence.values), axis)
    stack = sequence.stack
    axis = axis_of(axis, stack.ndim - (not new_axis))
    moved = ops.moveaxis(stack, 0, axis) if axis else stack
    shape = (*moved.shape[:axis], math.prod(moved.shape[axis : axis + 2]), *moved.shape[axis + 2 :])
    return moved if new_axis else ops.reshape(moved, shape)


@register("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Held:
    axis = axis_of(axis, x.ndim)
    if split is None:
        stack = ops.moveaxis(x, axis, 0)
        return Rows(ops.expand_dims(stack, axis + 1) if keepdims else stack)
    lengths = numbers(split)
    if not split.ndim:
        whole, part = int(x.shape[axis]), int(lengths[0])
        if part < 1 or whole > part * MOST_NUMBERS:
            raise InvalidValueError(f"An axis of {whole} cannot be split into parts of {part}.")
        lengths = [min(part, whole - start) for start in range(0, whole, part)]
    if any(length < 0 for length in lengths) or not same_size(sum(lengths), x.shape[axis]):
        raise ShapeError(f"The lengths {lengths} do not make up an axis of {x.shape[axis]}.")
    parts = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    zeros = [0] * x.ndim
    return Items(
        tuple(
            cropped(x, replaced(zeros, axis, start), replaced(x.shape, axis, size)) for start, size in parts
        )
    )


@register("SequenceMap")
def sequence_map(
    first: OnnxSequence, *others: Any, body: Callable[..., list[Value]], outputs: int | None
) -> list[Held]:
    columns = [
        values := first.values,
        *([x] * len(values) if isinstance(x, Value) else x.values for x in others),
    ]
    if len(lengths := sorted(set(map(len, columns)))) > 1:
        raise ShapeError(f"Its sequences must be of one length, not {lengths}.")
    rows = [body(*row) for row in zip(*columns, strict=True)]
    return [Items(column) for column in zip(*rows, strict=True)] or [Items(())] * (outputs or 1)


@register("Optional")
def optional(element: Held | None = None, *, type: object = None) -> Held:
    return Nothing() if element is None else element


@register("OptionalHasElement")
def optional_has_element(optional: Held | None = None) -> Value:
    return constant(not isinstance(optional, Nothing | None))


@register("OptionalGetElement")
def optional_get_element(optional: Held) -> Held:
    if isinstance(optional, Nothing):
        raise InvalidValueError("The optional has no element.")
    return optional
