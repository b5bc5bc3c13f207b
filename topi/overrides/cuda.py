"""Operators that CuPy computes on CUDA."""

from collections.abc import Callable
from typing import Any

from topi.ops import sorting


def _by_cupy(function: Callable[[Any, Any, int], Any], x: Any, axis: Any) -> Any:
    import cupy

    from targets.cuda.libraries import calling

    with calling("CuPy's sort"):
        return function(cupy, x.ravel(), 0) if axis is None else function(cupy, x, int(axis) % x.ndim)


def cupy_sort(x: Any, axis: Any = -1, *, descending: bool = False, stable: bool = True) -> Any:
    return _by_cupy(lambda cupy, x, axis: sorting.in_order(cupy, x, axis, descending), x, axis)


def cupy_argsort(x: Any, axis: Any = -1, *, descending: bool = False, stable: bool = True) -> Any:
    return _by_cupy(lambda cupy, x, axis: sorting.order_of(cupy, x, axis, descending), x, axis)


def cupy_topk(x: Any, k: Any, axis: Any = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _by_cupy(lambda cupy, x, axis: sorting.first_in_order(cupy, x, int(k), axis, largest), x, axis)


sorting.sort.register_kernel("cuda", cupy_sort, priority=-100)
sorting.argsort.register_kernel("cuda", cupy_argsort, priority=-100)
sorting.topk.register_kernel("cuda", cupy_topk, priority=-100)
