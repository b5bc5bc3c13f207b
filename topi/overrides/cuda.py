"""Operators that CuPy computes on CUDA."""

from typing import Any

from topi.ops import sorting


def _along(x: Any, axis: Any) -> tuple[Any, int]:
    return (x.ravel(), 0) if axis is None else (x, int(axis) % x.ndim)


def cupy_sort(x: Any, axis: Any = -1, *, descending: bool = False, stable: bool = True) -> Any:
    import cupy

    return sorting.in_order(cupy, *_along(x, axis), descending)


def cupy_argsort(x: Any, axis: Any = -1, *, descending: bool = False, stable: bool = True) -> Any:
    import cupy

    return sorting.order_of(cupy, *_along(x, axis), descending)


def cupy_topk(x: Any, k: Any, axis: Any = -1, largest: bool = True, sorted: bool = True) -> Any:
    import cupy

    x, axis = _along(x, axis)
    return sorting.first_in_order(cupy, x, int(k), axis, largest)


sorting.sort.register_kernel("cuda", cupy_sort, priority=-100)
sorting.argsort.register_kernel("cuda", cupy_argsort, priority=-100)
sorting.topk.register_kernel("cuda", cupy_topk, priority=-100)
