"""Operators that CuPy computes on CUDA."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, SupportsInt, TypeVar

from genericfunc import Target
from genericfunc.registry import BUILT_IN_PRIORITY
from genericfunc.resolution import Refusal
from topi.dispatch.select import building_module
from topi.ops import sorting

if TYPE_CHECKING:
    from cupy import ndarray

_Result = TypeVar("_Result")
_Axis = SupportsInt | None


def _by_cupy(function: Callable[[ModuleType, ndarray, int], _Result], x: ndarray, axis: _Axis) -> _Result:
    import cupy

    from targets.cuda.libraries import calling

    with calling("CuPy's sort"):
        return function(cupy, x.ravel(), 0) if axis is None else function(cupy, x, int(axis) % x.ndim)


def cupy_sort(x: ndarray, axis: _Axis = -1, *, descending: bool = False, stable: bool = True) -> ndarray:
    return _by_cupy(lambda cupy, x, axis: sorting.in_order(cupy, x, axis, descending), x, axis)


def cupy_argsort(x: ndarray, axis: _Axis = -1, *, descending: bool = False, stable: bool = True) -> ndarray:
    return _by_cupy(lambda cupy, x, axis: sorting.order_of(cupy, x, axis, descending), x, axis)


def cupy_topk(
    x: ndarray, k: SupportsInt, axis: _Axis = -1, largest: bool = True, sorted: bool = True
) -> sorting.TopK:
    return _by_cupy(lambda cupy, x, axis: sorting.first_in_order(cupy, x, int(k), axis, largest), x, axis)


def _is_wanted(*args: object, **kwargs: object) -> bool | Refusal:
    """Thrust's sort is faster on long rows, and only generated kernels can be saved."""
    is_named = "thrust" in (Target.current(allow_none=False).libs or ())
    return is_named or not building_module.get() or Refusal("a module calls CuPy only with -libs=thrust")


for _operator, _kernel in (
    (sorting.sort, cupy_sort),
    (sorting.argsort, cupy_argsort),
    (sorting.topk, cupy_topk),
):
    _operator.register_kernel("cuda", _kernel, when=_is_wanted, priority=BUILT_IN_PRIORITY)
