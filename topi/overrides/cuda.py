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

    from schedules.te import Tensor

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


def _is_named(*args: object, **kwargs: object) -> bool | Refusal:
    is_named = "thrust" in (Target.current(allow_none=False).libs or ())
    return is_named or Refusal("CuPy is called for this only with -libs=thrust")


def _suits_thrust(x: Tensor, axis: _Axis = -1, **kwargs: object) -> bool | Refusal:
    """CuPy gives one row to Thrust as it is, but several as one long list. Only generated kernels can be saved."""
    return ((axis is None or x.ndim == 1) and not building_module.get()) or _is_named()


sorting.sort.register_kernel("cuda", cupy_sort, when=_suits_thrust, priority=BUILT_IN_PRIORITY)
sorting.argsort.register_kernel("cuda", cupy_argsort, when=_suits_thrust, priority=BUILT_IN_PRIORITY)
sorting.topk.register_kernel("cuda", cupy_topk, when=_is_named, priority=BUILT_IN_PRIORITY)
