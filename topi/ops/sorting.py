"""Operators that put elements in order: stably, and with NaN above every number.

Sorting is no tensor expression, so these are calls of NumPy. The functions that they call serve any library
that is like it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from schedules import te
from schedules.te.tensor import redeclared
from topi.errors import ShapeError
from topi.ops.declaring import builtin
from topi.ops.parameters import size
from topi.ops.stages import replaced
from topi.ops.views import along

ALONG = "along the axis "
"""Begins the tag of an extern that treats each line along one axis by itself."""


class TopK(NamedTuple):
    values: Any
    indices: Any


def order_of(library: Any, x: Any, axis: int, descending: bool) -> Any:
    if not x.size:
        return library.zeros(x.shape, np.int64)
    keys = x.astype(np.float32) if x.dtype.name == "bfloat16" else x  # Its own sort misplaces NaN.
    if not descending:
        return library.argsort(keys, axis=axis, kind="stable")
    # Reversed before as well as after, so that equal elements stay in their order.
    backward = library.argsort(library.flip(keys, axis), axis=axis, kind="stable")
    return x.shape[axis] - 1 - library.flip(backward, axis)


def in_order(library: Any, x: Any, axis: int, descending: bool) -> Any:
    if not x.size:
        return x
    if x.dtype.name == "bfloat16":
        return library.take_along_axis(x, order_of(library, x, axis, descending), axis)
    if descending:
        return library.flip(library.sort(library.flip(x, axis), axis=axis, kind="stable"), axis)
    return library.sort(x, axis=axis, kind="stable")


def first_in_order(library: Any, x: Any, count: int, axis: int, descending: bool) -> TopK:
    first = (slice(None),) * axis + (slice(count),)
    indices = order_of(library, x, axis, descending)[first]
    return TopK(library.take_along_axis(x, indices, axis) if indices.size else x[first], indices)


def _by_numpy(
    name: str,
    x: te.Tensor,
    axis: int,
    shape: Sequence[Any],
    types: list[str],
    function: Callable[[Any], Sequence[Any]],
) -> list[te.Tensor]:
    def fill(ins: list[Any], outs: list[Any]) -> None:
        for out, result in zip(outs, function(ins[0]), strict=True):
            out[...] = result

    made = te.extern([shape] * len(types), [x], fill, name, types, f"{ALONG}{axis}")
    return redeclared((made[0] if isinstance(made, tuple) else made).op, needs_host=True)


@builtin
def sort(x: te.Tensor, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> te.Tensor:
    """The elements in order along `axis`; with None, all of them. It is always stable."""
    x, axis = along(x, axis)
    return _by_numpy("sort", x, axis, x.shape, [x.dtype], lambda x: [in_order(np, x, axis, descending)])[0]


@builtin
def argsort(
    x: te.Tensor, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> te.Tensor:
    """The indices that put the elements in order along `axis`. It is always stable."""
    x, axis = along(x, axis)
    return _by_numpy("argsort", x, axis, x.shape, ["int64"], lambda x: [order_of(np, x, axis, descending)])[0]


@builtin
def topk(x: te.Tensor, k: int, axis: int | None = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """The `k` largest or smallest elements along `axis`, and their indices. They are always sorted."""
    (x, axis), k = along(x, axis), size(k, "k")
    if k > x.shape[axis]:
        raise ShapeError(f"topk cannot take {k} elements from an axis of size {x.shape[axis]}.")
    shape, types = replaced(x.shape, axis, k), [x.dtype, "int64"]
    return TopK(*_by_numpy("topk", x, axis, shape, types, lambda x: first_in_order(np, x, k, axis, largest)))
