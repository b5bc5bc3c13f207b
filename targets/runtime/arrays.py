"""Finds where a user's array lies, whichever library made it, and makes more of its kind."""

import contextlib
import functools
import operator
import re
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from genericfunc import ArgumentError, InvalidValueError, Target, scope
from schedules.ir import dtypes
from targets.backend import ask, find_device, for_key, get_device, import_cuda_interface
from targets.errors import DeviceError
from targets.runtime import dlpack, pytorch, transfers
from targets.runtime.device import Device, View, is_broadcast
from targets.runtime.transfers import StandIn

_CUDA_INTERFACE = "__cuda_array_interface__"


class _Library(NamedTuple):
    """How to read one type of array, and how to make one."""

    read: Callable[[Any], View | None]
    make: Callable[[Any, View], Any] = lambda example, view: view.device.wrap(view)


def view_of(array: object) -> View | None:
    """None for what is no array. Raises for an array of which something would be lost."""
    kind: Any = type(array)
    return _read_numpy(array) if kind is np.ndarray else _library_of(kind, scope.choices()).read(array)


def like(example: object, view: View) -> Any:
    """`view` as an array of the library that made `example`, which lies on the same device.

    Call it inside `Device.ordered`, for an array that belongs to the caller's stream.
    """
    kind: Any = type(example)
    return _library_of(kind, scope.choices()).make(example, view)


def check_writable(view: View, what: str) -> None:
    """Raises unless all that a kernel writes to `view`, which is `what`, will reach the user's array."""
    if view.readonly:
        is_lost = isinstance(view, StandIn) and view.is_copy and view.hand_back is None
        raise InvalidValueError(f"{what} is read-only{': its library gives it only as a copy' * is_lost}.")
    if is_broadcast(view.shape, view.strides):
        raise InvalidValueError(f"{what} is a broadcast array, whose elements share memory.")


def hand_back(array: object, view: View) -> None:
    """Makes what was written to ``view_of(array)`` visible in `array`."""
    if type(view) is StandIn and view.hand_back is not None:
        view.hand_back()
    if type(array) is not np.ndarray and pytorch.is_tensor_type(type(array)):
        pytorch.mark_written(array, view)


@functools.lru_cache(maxsize=256)
def _library_of(kind: type, choices: Hashable) -> _Library:
    if issubclass(kind, np.ndarray):
        return _Library(_read_numpy)
    if issubclass(kind, np.generic):
        return _Library(lambda scalar: None)
    if issubclass(kind, View):
        return _Library(lambda view: view)
    if issubclass(kind, dlpack.Exported):
        return _Library(operator.attrgetter("_view"), lambda example, view: kind(view))
    if pytorch.is_tensor_type(kind):
        pytorch.install_adapter()
        return _Library(pytorch.view_of, lambda example, view: pytorch.tensor_of(view))
    finders, has_dlpack = _finders(kind), hasattr(kind, "__dlpack__")
    # It is often an instance's own attribute. Asking any other object for it could run its `__getattr__`.
    has_interface, has_dict = hasattr(kind, _CUDA_INTERFACE), bool(kind.__dictoffset__)

    def read(array: Any) -> View | None:
        for find in finders:
            if (device := find(array)) is not None:
                return _supported(device.unwrap(array))
        if has_dlpack:
            return _supported(dlpack.take(array))
        may_have = has_interface or (has_dict and _CUDA_INTERFACE in vars(array))
        if may_have and isinstance(interface := getattr(array, _CUDA_INTERFACE, None), Mapping):
            return _supported(for_key(import_cuda_interface, "cuda")(array, interface))
        return None

    is_foreign = not finders and hasattr(kind, "__array_namespace__")
    return _Library(read, _in_namespace) if is_foreign else _Library(read)


def _finders(kind: type) -> list[Callable[[object], Device | None]]:
    libraries = dict.fromkeys(str(base.__module__).partition(".")[0] for base in kind.__mro__)
    found = (for_key(find_device, key) for key in libraries if re.fullmatch(r"(?a)[A-Za-z]\w*", key))
    return [find for find in found if find is not find_device.fdefault]


_checked_dtype = functools.lru_cache(maxsize=64)(dtypes.named)


def _supported(view: View | None) -> View | None:
    if view is not None:
        _checked_dtype(view.dtype)
        if not view.dtype.isnative:
            raise ArgumentError(
                f"This array on {view.device.name} is byte-swapped ({view.dtype.str}), and kernels read the "
                "machine's own order. Convert it on the host, before it is sent."
            )
    return view


def _read_numpy(array: Any) -> View:
    if type(array) is not np.ndarray and hasattr(array, "mask"):
        raise ArgumentError(
            "The mask of a masked array would be lost. Pass array.filled(value), or array.data."
        )
    _checked_dtype(array.dtype)
    return transfers.host_view(array)


def _in_namespace(example: Any, view: View) -> Any:
    if view.readonly or not view.is_dense:  # Few libraries can express these.
        view = transfers.moved(view, view.device)
    # JAX would otherwise narrow a 64-bit result without a word.
    with getattr(sys.modules.get("jax"), "enable_x64", contextlib.nullcontext)(True):
        return example.__array_namespace__().from_dlpack(dlpack.Exported(view))


def device_for(target: Target, arrays: Sequence[tuple[str, View]]) -> Device:
    """The one device that the named arrays lie on, which must run `target`; with none, the target's own."""
    if not arrays:
        return ask(get_device, target)
    device = common_device(arrays)
    if device.target.kind.name not in target.kind.lineage or not device.serves(target):
        raise DeviceError(
            f"{arrays[0][0]!r} is on {device.name}, where the target '{target}' does not run. "
            f"Use Target('{device.target}'), or move the array with topi.asarray."
        )
    return device


def common_device(arrays: Sequence[tuple[str, View]]) -> Device:
    device = arrays[0][1].device
    if any(view.device is not device for _, view in arrays):
        places = ", ".join(f"{name!r} on {view.device.name}" for name, view in arrays)
        raise DeviceError(
            f"The arrays are on different devices: {places}. Move them to one with topi.asarray."
        )
    return device
