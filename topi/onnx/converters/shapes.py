"""Constants, sizes and views. These keep symbolic sizes in their simplest form, so shape arithmetic folds away."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import topi
from schedules import te
from schedules.ir import dtypes
from schedules.ir.expr import Call
from schedules.te.tensor import Size, plain
from topi.core.shapes import holds, written_alike
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.errors import MissingKernelError
from topi.onnx.limits import MOST_AXES, MOST_NUMBERS
from topi.onnx.operands import ops
from topi.onnx.partial_eval import constant, listed, numbers
from topi.onnx.registry import Outputs, register
from topi.ops.declaring import axes_of, axis_of, broadcast_shape
from topi.ops.views import greater

Listed = Value | Sequence[float]
"""A list that is an attribute in early opsets, and an input in later ones."""

_FAR = 2**31 - 1  # Exporters write this, or the greatest int64, for "to the end".


def given(value: Listed | None, most: int = 2 * MOST_AXES) -> list[Any]:
    """The numbers of a list, which has none if it is left out."""
    found = numbers(value) if isinstance(value, Value) else list(value or ())
    if len(found) > most:
        raise ShapeError(f"It takes a list of at most {most:,} numbers, not of {len(found):,}.")
    return found


@register("Constant")
def constant_(**attributes: Any) -> Value:
    if len(attributes) != 1:
        raise ShapeError(f"A constant has one value, not the attributes {list(attributes)}.")
    ((name, value),) = attributes.items()
    if name.startswith("value_string"):
        raise MissingKernelError("Strings are not supported.")
    return constant(value, np.int64 if "int" in name else np.float32 if "float" in name else None)


register("Identity")(lambda x: x)
register("Size")(lambda x: listed([x.size], []))


@register("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    sizes = x.shape[start:end]
    return listed(sizes, [len(sizes)])


@register("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Any = None) -> Value:
    fill = np.float32(0) if value is None else value.reshape(())[()]
    return ops.full(tuple(given(shape)), fill, fill.dtype)


@register("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    (first,), (stop,), (step,) = map(numbers, (start, limit, delta))
    if step == 0:
        raise ShapeError("The step of a range is a number other than 0.")
    if any(isinstance(number, te.Expr) for number in (first, stop, step)):
        wholes = [_as_integer(number) for number in (first, stop, step)]
        if not any(whole is None for whole in wholes):  # The length is then written as other sizes are.
            first, stop, step = wholes
    return ops.arange(first, stop, step, start.dtype)


def _as_integer(number: Any) -> Size | None:
    """The integer that a float is equal to. If it was cast from a size, a guard checks that it lost no digit."""
    match number:
        case Call("cast", (size,)) if size.dtype == dtypes.INDEX and number.dtype in ("float32", "float64"):
            most = 2 ** (np.finfo(number.dtype).nmant + 1)
            return plain(size) if holds(size <= most) and holds(size >= -most) else None
        case te.Expr():
            return number if number.dtype == dtypes.INDEX else None
    return int(number) if type(number) in (int, float) and float(number).is_integer() else None


@register("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    wanted = given(shape)
    for axis, size in enumerate(wanted if not allowzero else ()):
        is_own = axis < x.ndim and isinstance(size, te.Expr) and size is x.shape[axis]
        if not is_own and size == 0:
            wanted[axis] = x.shape[axis]
    return _unless_unchanged(ops.reshape(x, tuple(wanted)), x)


def _unless_unchanged(view: Value, x: Value) -> Value:
    """`x` itself if `view` has its shape, so that what is computed from both is seen to be the same."""
    return x if view.ndim == x.ndim and all(map(written_alike, x.shape, view.shape)) else view


@register("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@register("Squeeze")
def squeeze(x: Value, axes: Listed | None = None) -> Value:
    named = given(axes)
    return ops.squeeze(x, tuple({axis_of(axis, x.ndim) for axis in named}) if named else None)


@register("Unsqueeze")
def unsqueeze(x: Value, axes: Listed) -> Value:
    return ops.expand_dims(x, tuple(given(axes)))


@register("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return ops.permute_dims(x, perm)


@register("Expand")
def expand(x: Value, shape: Value) -> Value:
    return _unless_unchanged(ops.broadcast_to(x, broadcast_shape(x.shape, given(shape))), x)


@register("Tile")
def tile(x: Value, repeats: Value) -> Value:
    if len(counts := numbers(repeats)) != x.ndim:
        raise ShapeError(f"It takes a count for each of {x.ndim} axes, not {counts}.")
    return ops.tile(x, tuple(counts))


@register("Concat")
def concat(*parts: Value, axis: int) -> Value:
    return ops.concat(parts, axis) if len(parts) > 1 else parts[0]


def _slice_of(start: Size, end: Size, step: Size, length: Size) -> slice:
    """Bounds and steps that no axis is long enough for are cut down, since as offsets they would overflow."""
    far = _FAR if isinstance(length, te.Expr) else length + 1
    start, end, step = (
        max(-far, min(number, far)) if type(number) is int and abs(number) >= _FAR else number
        for number in (start, end, step)
    )
    if step < 0:  # Unlike Python's, a backward slice that starts before the first element still takes it.
        start = greater(start, -length)
    before, beyond = (-far, far) if step > 0 else (far, -far)
    return slice(
        None if written_alike(start, before) else start, None if written_alike(end, beyond) else end, step
    )


@register("Slice")
def slice_(
    x: Value, starts: Listed, ends: Listed, axes: Listed | None = None, steps: Value | None = None
) -> Value:
    firsts = given(starts)
    key = [slice(None)] * x.ndim
    named = axes_of(list(range(len(firsts))) if axes is None else given(axes), x.ndim)
    for axis, start, end, step in zip(
        named, firsts, given(ends), given(steps) or [1] * len(firsts), strict=True
    ):
        key[axis] = _slice_of(start, end, step, x.shape[axis])
    return ops.slice(x, tuple(key))


@register("Split")
def split(
    x: Value,
    split: Listed | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int | None,
) -> Outputs:
    axis, lengths = axis_of(axis, x.ndim), given(split, MOST_NUMBERS)
    length, count = x.shape[axis], outputs if num_outputs is None else num_outputs
    if outputs is not None and (parts := len(lengths) if lengths else count) != outputs:
        raise ShapeError(f"It has {outputs} outputs, and would make {parts:,} parts.")
    if not lengths:
        if count is None or not 0 < count <= MOST_NUMBERS:
            raise ShapeError(f"It needs the sizes of its parts, or num_outputs= from 1 to {MOST_NUMBERS:,}.")
        if num_outputs is None and length % count != 0:
            raise ShapeError(f"An axis of size {length} cannot be split into {count} equal parts.")
        part = (length + count - 1) // count
        lengths = [*[part] * (count - 1), length - part * (count - 1)]
    if any(part < 0 for part in lengths) or not holds(sum(lengths) == length):
        raise ShapeError(f"An axis of size {length} cannot be split into {lengths}.")
    return list(topi.split(x, tuple(itertools.accumulate(lengths[:-1])), axis))


@register("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    if indices.constant is not None and not indices.ndim:
        return x[(slice(None),) * axis_of(axis, x.ndim) + (int(indices.constant),)]
    return ops.take(x, indices, axis)
