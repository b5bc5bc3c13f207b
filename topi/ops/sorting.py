"""Operators that put elements in order: stably, and with NaN above every number.

Sorting is no tensor expression. Its meaning is given here for NumPy, or any library like it, and its kernels are
in `sort_kernels`.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from schedules import te
from schedules.ir.promotion import as_index
from schedules.te.declaration import generated_extern
from schedules.te.tensor import Size
from topi.errors import ShapeError
from topi.ops.declaring import builtin
from topi.ops.parameters import size
from topi.ops.sort_kernels import first_of_rows, sort_rows
from topi.ops.stages import made, replaced
from topi.ops.views import along

ALONG = "along the axis "
"""Begins the tag of an extern that treats each line along one axis by itself."""
_LEAST_EXCESS = 8  # With fewer elements than this for each that is wanted, a sort is quicker than a heap.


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


def _moved(x: te.Tensor, source: int, destination: int) -> te.Tensor:
    """`x` with one axis in another place."""
    if source == destination:
        return x
    others = replaced(x.shape, source)
    shape = (*others[:destination], x.shape[source], *others[destination:])

    def at_point(*at: te.Expr) -> te.Expr:
        rest = replaced(at, destination)
        return x(*rest[:source], at[destination], *rest[source:])

    return made(f"{x.name}.moved", shape, at_point)


def _sorted_rows(x: te.Tensor, *, descending: bool, gives_indices: bool) -> te.Tensor:
    """The elements in order along the last axis, or their indices."""
    last, (name, dtype) = x.ndim - 1, ("argsort", "int64") if gives_indices else ("sort", x.dtype)

    def meaning(ins: list[Any], outs: list[Any]) -> None:
        outs[0][...] = (order_of if gives_indices else in_order)(np, ins[0], last, descending)

    kernels = functools.partial(sort_rows, descending=descending, gives_indices=gives_indices)
    return generated_extern([x.shape], [x], meaning, kernels, name, [dtype], f"{ALONG}{last}")[0]


def _sorted(x: te.Tensor, axis: int | None, descending: bool, *, gives_indices: bool) -> te.Tensor:
    x, axis = along(x, axis)
    rows = _sorted_rows(_moved(x, axis, x.ndim - 1), descending=bool(descending), gives_indices=gives_indices)
    return _moved(rows, x.ndim - 1, axis)


@builtin
def sort(x: te.Tensor, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> te.Tensor:
    """The elements in order along `axis`; with None, all of them. It is always stable."""
    return _sorted(x, axis, descending, gives_indices=False)


@builtin
def argsort(
    x: te.Tensor, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> te.Tensor:
    """The indices that put the elements in order along `axis`. It is always stable."""
    return _sorted(x, axis, descending, gives_indices=True)


@builtin
def topk(x: te.Tensor, k: int, axis: int | None = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """The `k` largest or smallest elements along `axis`, and their indices. They are always sorted."""
    (x, axis), k = along(x, axis), size(k, "k")
    if k > (length := x.shape[axis]):
        raise ShapeError(f"topk cannot take {k} elements from an axis of size {length}.")
    rows, last, descending = _moved(x, axis, x.ndim - 1), x.ndim - 1, bool(largest)
    shape = (*rows.shape[:-1], k)
    if (
        isinstance(length - k, te.Expr) or k * _LEAST_EXCESS <= length
    ):  # A captured size needs one form for all.

        def meaning(ins: list[Any], outs: list[Any]) -> None:
            outs[0][...], outs[1][...] = first_in_order(np, ins[0], outs[0].shape[-1], last, descending)

        kernels, types = functools.partial(first_of_rows, descending=descending), [x.dtype, "int64"]
        values, indices = generated_extern(
            [shape] * 2, [rows], meaning, kernels, "topk", types, f"{ALONG}{last}"
        )
    else:
        order = _sorted_rows(rows, descending=descending, gives_indices=True)
        indices = made("indices", shape, lambda *at: order(*at))
        values = made("values", shape, lambda *at: rows(*at[:-1], _within(order(*at), length)))
    return TopK(_moved(values, last, axis), _moved(indices, last, axis))


def _within(index: te.Expr, length: Size) -> te.Expr:
    """An index that a sort gave. The clamp changes nothing, and proves that the kernel need not check it."""
    return te.minimum(te.maximum(as_index(index, "An index"), 0), length - 1)
