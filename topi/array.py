"""`Array`: a handle on memory that a back end owns, with Python's operators."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from genericfunc import ArgumentError, InvalidValueError, Target
from schedules import RangeError
from schedules.ir import dtypes
from targets.backend import ask, use_stream
from targets.errors import DeviceError, OutOfMemoryError
from targets.runtime import dlpack, memory, native, pytorch, transfers
from targets.runtime.arrays import device_for, hand_back, view_of
from targets.runtime.device import Device, View
from targets.runtime.host import as_part_of, window_on
from topi.core.arguments import is_chunked
from topi.core.operator import Operator
from topi.errors import ShapeError
from topi.methods import SCALARS, UFUNCS, Methods, Traced, fitted, kind_of, unboxed
from topi.ops import assignment, creation, elementwise, linalg
from topi.state.proxy import Proxy, derived, exposed

_MOST_SHOWN = 1 << 20  # Elements that `repr` will fetch from a device.


class NoDLPackError(ArgumentError, AttributeError):
    """The array API names the second for an object with no ``__dlpack__``."""


def _into(out: object, function: Operator, *operands: object) -> object:
    """As a ufunc fills ``out=``: the result is cast within its kind or to a later one, and broadcast."""
    try:
        return function(*operands, out=out)
    except (ArgumentError, ShapeError):  # Nothing was written. If the operands are at fault, they fail again.
        if any(map(is_chunked, operands)) or view_of(out) is None:
            raise
    return _cast_into(out, function, *operands)


def _cast_into(out: object, function: Operator, *operands: Any) -> object:
    result, view = function(*operands), view_of(out)
    assert view is not None
    if kind_of(result.dtype) > kind_of(view.dtype):
        raise ArgumentError(f"{function.name} gives {result.dtype}, which {view.dtype} cannot hold.")
    # The axes of a matrix are not stretched.
    fixed = sum(min(operand.ndim, 2) - 1 for operand in operands) if function is linalg.matmul else 0
    pairs = enumerate(zip(reversed(result.shape), reversed(view.shape), strict=False))
    if result.ndim > len(view.shape) or any(a != b and (a != 1 or at < fixed) for at, (a, b) in pairs):
        raise ShapeError(f"{function.name} gives the shape {result.shape}, and out= has {view.shape}.")
    return creation.full(view.shape, result, view.dtype, out=out)


class _OnDemand:
    """An attribute that a function gives whenever the instance lacks it. The function may store it there."""

    def __init__(self, function: Callable[[Array], object]) -> None:
        self._function = function

    def __get__(self, array: Array | None, owner: type | None = None) -> object:
        return self if array is None else self._function(array)


def _view_on_demand(array: Array) -> object:
    """A result from C has only a NumPy array at first. A gradient withholds the view of an array that it overwrote."""
    state = vars(array)
    if (data := state.get("_numpy")) is None:
        return state["_withheld"]()
    view, whole = transfers.host_view(data.view()), data.base
    return state.setdefault("_view", as_part_of(whole, view) if type(whole) is np.ndarray else view)


def _numpy_on_demand(array: Array) -> object:
    """What C reads in the array's place; None if it cannot. No user gets this object, so its shape stays."""
    if (view := vars(array).get("_view")) is None:
        return None
    data = None
    if type(view) is View and view.device.is_host and view.size:
        with contextlib.suppress(OutOfMemoryError):  # It has more elements than NumPy allows.
            data = window_on(view)
    return vars(array).setdefault("_numpy", data)


class Array(Methods, dlpack.Exported):
    """Made by `asarray`, and by operators that are given one. Views share its memory, and keep that alive."""

    _view: View = _OnDemand(_view_on_demand)  # type: ignore[assignment]
    _numpy: npt.NDArray[np.generic] | None = _OnDemand(_numpy_on_demand)  # type: ignore[assignment]

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return (self._view if self._numpy is None else self._numpy).shape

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
        """The type of the elements, as NumPy's."""
        return (self._view if self._numpy is None else self._numpy).dtype

    @property
    def device(self) -> Device:
        """What ``device=`` takes to make an array in the same place."""
        return self._view.device

    def _operand(self, value: Any) -> Any:
        if isinstance(value, (Array, *SCALARS)):
            return value
        if isinstance(value, list | tuple):
            return asarray(value, self.device)
        if (view := view_of(value)) is not None:
            return Array(view)
        return value if is_chunked(value) else NotImplemented

    def _own(self, result: Any) -> Any:
        return result if type(result) is Array or is_chunked(result) else asarray(result)

    def _assign(self, function: Operator, other: Any) -> object:
        if type(other) not in self._plain_operands:
            if isinstance(other := exposed(other), Traced):
                result = fitted(function(self, other), self, function)
                return result._interceptor().written_to(self, result)
            if (other := self._operand(other)) is NotImplemented:
                return other
        # Another dtype nearly always needs the cast, and finding that out by failing is slow.
        if (dtype := getattr(other, "dtype", None)) is None or dtype == self.dtype or is_chunked(other):
            try:  # This is `_into`, without the quarter of a microsecond that calling it takes.
                return function(self, other, out=self)
            except (ArgumentError, ShapeError):
                if is_chunked(other):
                    raise
        return _cast_into(self, function, self, other)

    def _indices(self, given: Any) -> Any:
        return asarray(given, self.device)

    def numpy(self) -> npt.NDArray[Any]:
        """On the host, the same memory; from a device, a copy."""
        return transfers.to_numpy(self._view)

    def to_device(self, device: Device | Target | str, /, *, stream: object = None) -> Array:
        """This array if it is there already, else a copy. To or from CUDA, that may be on a given `stream`."""
        if stream is None:
            return asarray(self, device)
        home = _device_of(device, self._view)
        with ask(use_stream, (self.device if home.is_host else home).target, stream):
            return asarray(self, home)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Only on CUDA. Its stream is the current one, which then waits for all work on this array."""
        view = self._view
        # The interface has no name for the types of ml_dtypes, which a consumer would take for plain bytes.
        if not view.device.is_host and view.dtype.isbuiltin != 2:
            with view.device.ordered([view]):
                if interface := getattr(view.device.wrap(view), "__cuda_array_interface__", None):
                    return {**interface, "data": (interface["data"][0], view.readonly)}
        raise AttributeError(
            f"An array of {view.dtype} on {view.device.name} has no __cuda_array_interface__."
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if self.device.is_host:
            return np.array(self.numpy(), dtype, copy=copy)
        if copy is False:
            raise InvalidValueError(f"NumPy can see an array on {self.device.name} only as a copy.")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Brings ``ndarray + Array`` here. What `topi` has no operator for, NumPy computes on the host."""
        out = options.get("out", [None])[0]
        is_foreign = isinstance(out, np.ndarray) and out.dtype.name not in dtypes.STORED
        if method == "__call__" and ufunc in UFUNCS and set(options) <= {"out"} and not is_foreign:
            operands = [self._operand(unboxed(operand)) for operand in inputs]
            if any(operand is NotImplemented for operand in operands):
                return NotImplemented
            return UFUNCS[ufunc](*operands) if out is None else _into(out, UFUNCS[ufunc], *operands)
        if method == "at" or any(isinstance(array, Array) for array in options.get("out", ())):
            return NotImplemented  # NumPy might write to a copy.
        keywords = {name: _for_numpy(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_for_numpy, inputs), **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return asarray, (np.array(self), self.device.target)

    def __repr__(self) -> str:
        is_shown = self.device.is_host or self.size <= _MOST_SHOWN
        values = np.array2string(self.numpy(), separator=", ", prefix="Array(") if is_shown else "..."
        shape = f"shape={self.shape}, " if "..." in values or not self.size else ""
        return f"Array({values}, {shape}dtype={self.dtype}, device={self.device.name!r})"

    def __contains__(self, value: object) -> bool:
        return bool((self == value).numpy().any())

    def item(self) -> Any:
        """The one element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"An array of shape {self.shape} is not one value. Reduce it, or index it.")
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise ArgumentError(f"An array of {self.dtype} and shape {self.shape} is not an index.")
        return int(self)

    def _assigned(self, value: Any) -> Any:
        return asarray(value, self.device)

    def _write(self, part: Any, value: Any, *selection: Any) -> None:
        if part.size and not memory.overlap(part._view, self._view):
            raise InvalidValueError(
                "An override makes topi.slice give a copy here, so the write would be lost."
            )
        if selection:  # Not straight into `part`, which a bad index is to leave as it is.
            value = assignment.assign(part, value, (), *selection)
        creation.full(part.shape, value, self.dtype, out=part)
        hand_back(self, self._view)


Array._plain_operands = frozenset({Array, int, float})
native.adapters[Array] = native.Adapter("_numpy", Array)


def _for_numpy(value: object) -> object:
    return value.numpy() if isinstance(value, Array) else value


def asarray(
    x: object,
    target: Device | Target | str | None = None,
    *,
    dtype: object = None,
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
    if type(x) is Proxy:
        step = functools.partial(asarray, target=target, dtype=dtype, device=device, copy=copy)
        return derived(x, step)  # type: ignore[no-any-return]
    if isinstance(x, Traced):  # It is on no device yet.
        if dtype is None and not copy:
            return x  # type: ignore[return-value]
        return elementwise.astype(x, x.dtype if dtype is None else dtype, copy=bool(copy))  # type: ignore[no-any-return]
    place = device if target is None else target
    view = own = _view_of_any(x, dtype, may_move=place is not None, may_copy=copy is not False)
    home, is_copy = _device_of(place, view), transfers.is_copy(view)
    converts = dtype is not None and dtype != view.dtype
    if copy is False and (is_copy or converts or home is not view.device):
        raise _needs_a_copy(x)
    if home is not view.device or ((view.readonly if is_copy else copy) and not converts):
        view = transfers.moved(view, home)
    elif is_copy:
        view = transfers.detached(view)
    elif not converts and pytorch.is_tensor_type(type(x)):
        pytorch.keep_in_place(x)
    result = x if isinstance(x, Array) and view is own else Array(view)
    return asarray(elementwise.astype(result, dtype)) if converts else result


def from_dlpack(
    x: object, /, *, device: Device | Target | str | None = None, copy: bool | None = None
) -> Array:
    """An `Array` on the memory of any array that has ``__dlpack__``."""
    if not hasattr(x, "__dlpack__"):
        raise NoDLPackError(f"A {type(x).__name__} has no __dlpack__. Use topi.asarray.")
    return asarray(x, device, copy=copy)


def _view_of_any(x: object, dtype: np.dtype[np.generic] | None, *, may_move: bool, may_copy: bool) -> View:
    try:
        return view_of(x) or _from_python(x, dtype, may_copy)
    except dlpack.ExchangeError:
        if not (may_move and hasattr(x, "__dlpack__")):
            raise
    return dlpack.take_to_host(x)


def _from_python(value: object, dtype: np.dtype[np.generic] | None, may_copy: bool) -> View:
    """NumPy shares the memory of a buffer, and copies the rest."""
    try:
        array = np.asarray(value, dtype, copy=None if may_copy else False)
    except (TypeError, ValueError) as error:
        if not may_copy:
            raise _needs_a_copy(value) from error
        raise InvalidValueError(f"This {type(value).__name__} is no array of numbers: {error}") from None
    except OverflowError as error:
        raise RangeError(f"{error}.") from None
    dtypes.named(array.dtype)
    return transfers.host_view(array)


def _needs_a_copy(value: object) -> dlpack.CopyError:
    return dlpack.CopyError(f"This {type(value).__name__} cannot become such an array without a copy.")


def _device_of(place: Device | Target | str | None, view: View) -> Device:
    if place is None or isinstance(place, Device):
        return place or view.device
    try:
        return device_for(Target(place), [("x", view)])  # One target may run on several, such as contexts.
    except DeviceError:
        return device_for(Target(place), [])
