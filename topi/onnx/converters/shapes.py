"""Constants, sizes and views. These keep symbolic sizes in their simplest form, so shape arithmetic folds away."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import topi
from schedules import te
from schedules.te.tensor import plain
from topi.core.assuming import assume
from topi.errors import ShapeError
from topi.onnx.errors import MissingKernelError
from topi.onnx.limits import MOST_AXES, MOST_NUMBERS
from topi.onnx.partial_eval import constant, listed, numbers
from topi.onnx.table import register
from topi.ops.declaring import axes_of, axis_of, broadcast_shape, internal
from topi.ops.parameters import assume_false
from topi.ops.views import made, replaced, span

_FAR = 2**31 - 1  # Exporters write this, or the greatest int64, for "to the end".


def given(value: Any, most: int = 2 * MOST_AXES) -> list[Any] | None:
    """A list that is an attribute in early opsets, and an input in later ones."""
    return None if value is None else _short(value, most)


def _short(value: Any, most: int = 2 * MOST_AXES) -> list[Any]:
    found = list(value) if isinstance(value, tuple) else numbers(value)
    if len(found) > most:
        raise ShapeError(f"It takes a list of at most {most:,} numbers, not of {len(found):,}.")
    return found


@register("Constant")
def constant_(**attributes: Any) -> Any:
    if len(attributes) != 1:
        raise ShapeError(f"A constant has one value, not the attributes {list(attributes)}.")
    ((name, value),) = attributes.items()
    if name.startswith("value_string"):
        raise MissingKernelError("Strings are not supported.")
    return constant(value, np.int64 if "int" in name else np.float32 if "float" in name else None)


@register("Identity")
def identity(x: Any) -> Any:
    return x


@register("Shape")
def shape(x: Any, *, start: int = 0, end: int | None = None) -> Any:
    sizes = x.shape[start:end]
    return listed(sizes, [len(sizes)])


@register("Size")
def size(x: Any) -> Any:
    return listed([x.size], [])


@register("ConstantOfShape")
def constant_of_shape(shape: Any, *, value: Any = None) -> Any:
    fill = np.float32(0) if value is None else value.reshape(())[()]
    return topi.full(tuple(_short(shape)), fill, fill.dtype)


@register("Range")
def range_(start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Any:
    (first,), (stop,), (step,) = map(numbers, (start, limit, delta))
    if isinstance(step, te.Expr) or step == 0:
        raise ShapeError(f"The step of a range is a number other than 0, not {step}.")
    if start.dtype.kind == "i":
        count = (stop - first + step - 1) // step if step > 0 else (first - stop - step - 1) // -step
    else:
        count = math.ceil((stop - first) / step)  # In float64, as in ONNX Runtime.
    return _counted(first, step, count if assume(count >= 0) else 0, start.dtype.name)


@internal
def _counted(first: Any, step: Any, count: Any, dtype: str) -> te.Tensor:
    return made("range", (count,), lambda i: (first + i * step).astype(dtype))


@register("Reshape")
def reshape(x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    wanted = _short(shape)
    for axis, size in enumerate(wanted if not allowzero else ()):
        is_own = axis < x.ndim and isinstance(size, te.Expr) and size is x.shape[axis]
        if not is_own and assume_false(size == 0):
            wanted[axis] = x.shape[axis]
    return topi.reshape(x, tuple(wanted))


@register("Flatten")
def flatten(x: Any, *, axis: int = 1) -> Any:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return topi.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@register("Squeeze")
def squeeze(x: Any, places: Any = None, *, axes: Any = None) -> Any:
    named = given(places if axes is None else axes)
    if not named:
        return topi.squeeze(x, tuple(axis for axis, size in enumerate(x.shape) if assume_false(size == 1)))
    dropped = sorted({axis_of(each, x.ndim) for each in named})
    if not all(assume(x.shape[axis] == 1) for axis in dropped):
        raise ShapeError(f"Only axes of size 1 can be squeezed, not {dropped} of the shape {x.shape}.")
    return x[tuple(0 if axis in dropped else slice(None) for axis in range(x.ndim))]


@register("Unsqueeze")
def unsqueeze(x: Any, places: Any = None, *, axes: Any = None) -> Any:
    return topi.expand_dims(x, tuple(given(places if axes is None else axes) or ()))


@register("Transpose")
def transpose(x: Any, *, perm: Sequence[int] | None = None) -> Any:
    return topi.permute_dims(x, perm)


@register("Expand")
def expand(x: Any, shape: Any) -> Any:
    return topi.broadcast_to(x, broadcast_shape(x.shape, _short(shape)))


@register("Tile")
def tile(x: Any, repeats: Any) -> Any:
    if len(counts := numbers(repeats)) != x.ndim:
        raise ShapeError(f"It takes a count for each of {x.ndim} axes, not {counts}.")
    return topi.tile(x, tuple(counts))


@register("Concat")
def concat(*parts: Any, axis: int) -> Any:
    return topi.concat(parts, axis) if len(parts) > 1 else parts[0]


@internal
def window(x: te.Tensor, picks: Sequence[tuple[Any, Any, Any]]) -> te.Tensor:
    """For each axis, the first index, the step and the count."""
    counts = [count for _, _, count in picks]
    return made(
        "slice",
        counts,
        lambda *at: x(*(first + step * i for (first, step, _), i in zip(picks, at, strict=True))),
    )


window.gives_views = True


def _pick(start: Any, end: Any, step: Any, length: Any) -> tuple[Any, Any, Any]:
    """A symbolic bound is taken to lie inside, since a size with a minimum in it would agree with no other."""
    longest = _FAR if isinstance(length, te.Expr) else length + 1
    if type(step) is int and abs(step) >= _FAR and abs(step) > longest:  # As a stride, it would overflow.
        step = longest if step > 0 else -longest
    if step != 1 or not any(isinstance(each, te.Expr) for each in (start, end, length)):
        # Unlike Python's, a backward slice that starts before the first element still takes it.
        start = 0 if step < 0 and assume_false(start < -length) else start
        if isinstance(length, te.Expr):
            start = None if assume_false(start <= -_FAR if step > 0 else start >= _FAR) else start
            end = None if assume_false(end >= _FAR if step > 0 else end <= -_FAR) else end
        return span(slice(start, end, step), length)

    def inside(bound: Any) -> Any:
        if assume_false(bound < 0):
            bound = 0 if bound <= -_FAR else bound + length if bound == -1 else te.maximum(bound + length, 0)
            return bound if assume(bound >= 0) else 0
        if not isinstance(bound, te.Expr) and bound > 1:
            return length if bound >= _FAR else plain(te.minimum(bound, length))
        return bound if assume(bound <= length) else length

    first, last = inside(start), inside(end)
    return first, 1, last - first if assume(last - first >= 0) else 0


@register("Slice")
def slice_(x: Any, *inputs: Any, **attributes: Any) -> Any:
    listed = [attributes.get(name) for name in ("starts", "ends", "axes")] if attributes else inputs
    starts, ends, axes, steps = map(given, (*listed, None, None)[:4])
    assert starts is not None and ends is not None
    picks = [(0, 1, size) for size in x.shape]
    named = axes_of(list(range(len(starts))) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(named, starts, ends, steps or [1] * len(starts), strict=True):
        picks[axis] = _pick(start, end, step, x.shape[axis])
    return window(x, tuple(picks))


@register("Split")
def split(
    x: Any,
    sizes: Any = None,
    *,
    split: Any = None,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int | None,
) -> Any:
    axis, lengths = axis_of(axis, x.ndim), given(sizes if split is None else split, MOST_NUMBERS)
    length, count = x.shape[axis], outputs if num_outputs is None else num_outputs
    if outputs is not None and (parts := len(lengths) if lengths else count) != outputs:
        raise ShapeError(f"It has {outputs} outputs, and would make {parts:,} parts.")
    if not lengths:
        if count is None or not 0 < count <= MOST_NUMBERS:
            raise ShapeError(f"It needs the sizes of its parts, or num_outputs= from 1 to {MOST_NUMBERS:,}.")
        if num_outputs is None and assume_false(length % count != 0):
            raise ShapeError(f"An axis of size {length} cannot be split into {count} equal parts.")
        part = (length + count - 1) // count
        lengths = [*[part] * (count - 1), length - part * (count - 1)]
    if any(assume_false(each < 0) for each in lengths) or assume_false(sum(lengths) != length):
        raise ShapeError(f"An axis of size {length} cannot be split into {lengths}.")
    whole = [(0, 1, size) for size in x.shape]
    starts = itertools.accumulate(lengths, initial=0)
    return [window(x, replaced(whole, axis, (a, 1, b))) for a, b in zip(starts, lengths, strict=False)]


@register("Gather")
def gather(x: Any, indices: Any, *, axis: int = 0) -> Any:
    if indices.constant is not None and not indices.ndim:
        return x[(slice(None),) * axis_of(axis, x.ndim) + (int(indices.constant),)]
    return topi.take(x, indices, axis)
