"""`Array`: a handle on memory that a back end owns, with Python's operators."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import numpy.typing as npt

from genericfunc import ArgumentError, InvalidValueError, Target
from schedules import RangeError
from schedules.ir import dtypes
from targets import transfers
from targets.arrays import device_for, view_of
from targets.device import Device, View
from targets.dlpack import Exported
from targets.errors import DeviceError
from topi.errors import ShapeError
from topi.operators.definition import Operator
from topi.ops import creation, elementwise, indexing, linalg, views

__all__ = ["Array", "asarray", "from_dlpack"]

_Method = Callable[["Array", Any], "Array"]
_SCALARS = (int, float, np.generic)
_MOST_SHOWN = 1 << 20  # Elements that `repr` will fetch from a device.

_UFUNCS: dict[np.ufunc, Operator] = {
    np.matmul: linalg.matmul,
    **{
        getattr(np, name): getattr(elementwise, name)
        for name in elementwise.__all__
        if isinstance(getattr(np, name), np.ufunc)
    },
}


def _forward(function: Operator) -> _Method:
    def method(self: Array, other: Any) -> Any:
        other = _operand(other, self)
        return other if other is NotImplemented else function(self, other)

    return method


def _arithmetic(function: Operator) -> tuple[_Method, _Method, _Method]:
    """The plain, the reflected and the in-place method."""

    def reflected(self: Array, other: Any) -> Any:
        other = _operand(other, self)
        return other if other is NotImplemented else asarray(function(other, self))

    def in_place(self: Array, other: Any) -> Any:
        if (other := _operand(other, self)) is NotImplemented:
            return other
        if getattr(other, "dtype", self.dtype) == self.dtype:
            return function(self, other, out=self)
        result = function(self, other)
        if _kind(result.dtype) != _kind(self.dtype):
            raise ArgumentError(f"{function.name} gives {result.dtype}, which {self.dtype} cannot hold.")
        return elementwise.astype(result, self.dtype, out=self)

    return _forward(function), reflected, in_place


def _kind(dtype: np.dtype[Any]) -> str:
    return "f" if dtypes.is_float(dtype.name) else dtype.kind


def _operand(value: Any, beside: Array) -> Any:
    if isinstance(value, (Array, *_SCALARS)):
        return value
    if isinstance(value, list | tuple):
        return asarray(value, beside.device)
    return NotImplemented if (view := view_of(value)) is None else Array(view)


class Array(Exported):
    """Made by `asarray`, and by operators that are given one. Views share its memory, and keep that alive."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements, not bytes."""
        return self._view.strides

    @property
    def offset(self) -> int:
        """Of the first element in its buffer, in elements."""
        return self._view.offset

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.dtype

    @property
    def device(self) -> Device:
        """What ``device=`` takes to make an array in the same place."""
        return self._view.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._view.size

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return asarray(views.permute_dims(self))

    @property
    def mT(self) -> Array:
        """A view with the last two axes swapped."""
        return asarray(views.matrix_transpose(self))

    def numpy(self) -> npt.NDArray[Any]:
        """On the host, the same memory; from a device, a copy."""
        return transfers.to_numpy(self._view)

    def to_device(self, device: Device | Target | str, /) -> Array:
        """This array if it is there already, else a copy."""
        return asarray(self, device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if self.device.is_host:
            return np.array(self.numpy(), dtype, copy=copy)
        if copy is False:
            raise InvalidValueError(f"NumPy can see an array on {self.device.name} only as a copy.")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Brings ``ndarray + Array`` here. What `topi` has no operator for, NumPy computes on the host."""
        if method == "__call__" and ufunc in _UFUNCS and set(options) <= {"out"}:
            # NumPy passes on some of its scalars as arrays, which would then count as lying on the host.
            scalars = (each[()] if type(each) is np.ndarray and not each.ndim else each for each in inputs)
            operands = [_operand(each, self) for each in scalars]
            if any(each is NotImplemented for each in operands):
                return NotImplemented
            return _UFUNCS[ufunc](*operands, out=options.get("out", [None])[0])
        if method == "at" or any(isinstance(each, Array) for each in options.get("out", ())):
            return NotImplemented  # NumPy might write to a copy.
        keywords = {name: _for_numpy(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_for_numpy, inputs), **keywords)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        return importlib.import_module("topi")

    def __reduce__(self) -> tuple[Any, ...]:
        return asarray, (np.array(self), self.device.target)

    def __repr__(self) -> str:
        is_shown = self.device.is_host or self.size <= _MOST_SHOWN
        values = np.array2string(self.numpy(), separator=", ", prefix="Array(") if is_shown else "..."
        shape = f"shape={self.shape}, " if "..." in values or not self.size else ""
        return f"Array({values}, {shape}dtype={self.dtype}, device={self.device.name!r})"

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentError("An array with no axes has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).numpy().any())

    def item(self) -> Any:
        """The one element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"An array of shape {self.shape} is not one value. Reduce it, or index it.")
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise ArgumentError(f"An array of {self.dtype} and shape {self.shape} is not an index.")
        return int(self)

    def __getitem__(self, key: Any) -> Array:
        """A view, for integers, slices, None and ``...``; a copy, if one entry is an array of integers."""
        entries = key if isinstance(key, tuple) else (key,)
        places = [place for place, each in enumerate(entries) if _is_array(each)]
        if len(places) > 1:
            raise ArgumentError("A key can have one array of indices. For more, use topi.take_along_axis.")
        return self._taken(entries, places[0]) if places else asarray(indexing.slice(self, key))

    def _taken(self, entries: tuple[Any, ...], place: int) -> Array:
        given, whole = entries[place], slice(None)
        is_empty_list = isinstance(given, list | tuple) and not given
        indices = asarray(given, self.device, dtype="int64" if is_empty_list else None)
        if indices.dtype.kind == "b":
            raise ArgumentError("A mask would give a shape that depends on data. Use topi.where.")
        key = views.replaced(entries, place, whole)
        axes = [each for each in indexing.spelled_out(key, self.ndim) if each is None or type(each) is slice]
        axis = next(axis for axis, each in enumerate(axes) if each is whole)
        result = indexing.take(indexing.slice(self, key), indices, axis)
        # NumPy puts the indices' axes first when a slice parts them from an integer.
        picks = [at for at, each in enumerate(entries) if at == place or isinstance(each, int | np.integer)]
        if picks[-1] - picks[0] >= len(picks):
            result = views.moveaxis(result, [*range(axis, axis + indices.ndim)], [*range(indices.ndim)])
        return asarray(result)

    def __setitem__(self, key: Any, value: Any) -> None:
        """For a key of integers, slices, None and ``...``. The value is converted and broadcast."""
        part = indexing.slice(self, key)
        if not isinstance(value, _SCALARS):
            value = asarray(value, self.device)
            while value.ndim > part.ndim and len(value) == 1:
                value = value[0]
        creation.full(part.shape, value, self.dtype, out=part)

    def __neg__(self) -> Array:
        return asarray(elementwise.negative(self))

    def __pos__(self) -> Array:
        return asarray(elementwise.positive(self))

    def __abs__(self) -> Array:
        return asarray(elementwise.abs(self))

    def __invert__(self) -> Array:
        return asarray(elementwise.bitwise_invert(self))

    __add__, __radd__, __iadd__ = _arithmetic(elementwise.add)
    __sub__, __rsub__, __isub__ = _arithmetic(elementwise.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(elementwise.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(elementwise.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(elementwise.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(elementwise.remainder)
    __pow__, __rpow__, __ipow__ = _arithmetic(elementwise.pow)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(linalg.matmul)
    __and__, __rand__, __iand__ = _arithmetic(elementwise.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(elementwise.bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(elementwise.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(elementwise.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(elementwise.bitwise_right_shift)
    __lt__, __le__ = _forward(elementwise.less), _forward(elementwise.less_equal)
    __gt__, __ge__ = _forward(elementwise.greater), _forward(elementwise.greater_equal)
    __eq__, __ne__ = _forward(elementwise.equal), _forward(elementwise.not_equal)  # type: ignore[assignment]


def _for_numpy(value: Any) -> Any:
    return value.numpy() if isinstance(value, Array) else value


def _is_array(entry: Any) -> bool:
    if entry is None or entry is ... or isinstance(entry, (slice, *_SCALARS)):
        return False
    return isinstance(entry, list | tuple) or view_of(entry) is not None


def asarray(
    x: Any,
    target: Device | Target | str | None = None,
    *,
    dtype: Any = None,
    device: Device | Target | str | None = None,
    copy: bool | None = None,
) -> Array:
    """An `Array` of any library's array, of nested lists, or of a number.

    It shares the memory of `x`, unless that has to be converted to `dtype` or moved to the device of `target`.
    `device` is the array API's name for `target`. ``copy=True`` always copies, and ``copy=False`` refuses to.
    """
    if target is not None and device is not None:
        raise ArgumentError("asarray takes target= or device=, which mean the same, and not both.")
    dtype = None if dtype is None else dtypes.to_numpy(dtypes.named(dtype))
    own = view_of(x)
    view = own or _from_python(x, dtype)
    if isinstance(x, np.ndarray) and view.owner is not x:  # It was byte-swapped, or not aligned.
        own = None
    home = _device_of(device if target is None else target, view)
    converts = dtype is not None and dtype != view.dtype
    if copy is False and (own is None or converts or home is not view.device):
        raise InvalidValueError(f"This {type(x).__name__} cannot become such an array without a copy.")
    if home is not view.device or (copy and not converts):
        view = transfers.moved(view, home)
    result = x if isinstance(x, Array) and view is own else Array(view)
    return asarray(elementwise.astype(result, dtype)) if converts else result


def from_dlpack(x: Any, /, *, device: Device | Target | str | None = None, copy: bool | None = None) -> Array:
    """An `Array` on the memory of any array that has ``__dlpack__``."""
    if not hasattr(x, "__dlpack__"):
        raise ArgumentError(f"A {type(x).__name__} has no __dlpack__. Use topi.asarray.")
    return asarray(x, device, copy=copy)


def _from_python(value: Any, dtype: np.dtype[Any] | None) -> View:
    try:
        array = np.asarray(value, dtype)
    except (TypeError, ValueError) as error:
        raise InvalidValueError(f"This {type(value).__name__} is no array of numbers: {error}") from None
    except OverflowError as error:
        raise RangeError(f"{error}.") from None
    dtypes.named(array.dtype)
    return transfers.host_view(array)


def _device_of(place: Device | Target | str | None, view: View) -> Device:
    if place is None or isinstance(place, Device):
        return place or view.device
    try:
        return device_for(Target(place), [("x", view)])  # One target may run on several, such as contexts.
    except DeviceError:
        return device_for(Target(place), [])
