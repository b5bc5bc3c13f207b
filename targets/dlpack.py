"""Takes arrays from other libraries, and hands ours to them, through DLPack."""

import ctypes
from typing import Any

import numpy as np

from genericfunc import Error, Target
from schedules.ir import dtypes
from targets import transfers
from targets.backend import import_dlpack
from targets.device import View

_HOST = (1, 0)
_KINDS = {
    2: "cuda",
    4: "opencl",
    10: "rocm",
    13: "cuda",
}  # The key that serves each of the protocol's devices.
_HOST_TYPES = (1, 3, 11)
_UNSIGNED, _BFLOAT = 1, 4
# Where a capsule of each name keeps its dtype's code.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ExchangeError(Error, BufferError):
    """An array cannot pass through DLPack."""


def take(array: Any) -> View:
    """A view of any DLPack array's memory. Work on the current stream waits for what is pending on it."""
    device_type, _ = array.__dlpack_device__()
    source = _AsIntegers(array)
    try:
        if device_type in _HOST_TYPES:
            view = transfers.host_view(np.from_dlpack(source))
        else:
            key = _KINDS.get(device_type, "none")
            view = import_dlpack.resolve(Target({"kind": "reference", "keys": [key]}))(source)
    except (BufferError, RuntimeError) as error:
        raise ExchangeError(f"This {type(array).__name__} cannot be read in place: {error}") from error
    return view.as_type(dtypes.to_numpy("bfloat16")) if source.is_bfloat else view


def device_of(view: View) -> tuple[int, int]:
    array = view.device.wrap(view)
    if not hasattr(array, "__dlpack_device__"):
        raise ExchangeError(f"Arrays on {view.device.name} cannot be shared through DLPack. Use .numpy().")
    found: tuple[int, int] = array.__dlpack_device__()
    return found


def give(view: View, **request: Any) -> Any:
    """The capsule that ``__dlpack__(**request)`` returns."""
    if request.get("dl_device") == _HOST and not view.device.is_host and request.get("copy") is not False:
        view, request = (
            transfers.host_view(transfers.to_numpy(view)),
            {**request, "copy": None, "stream": None},
        )
    device_of(view)
    is_bfloat = dtypes.named(view.dtype) == "bfloat16"
    with view.device.ordered([view]):
        capsule = view.device.wrap(view.as_type(np.dtype(np.uint16)) if is_bfloat else view).__dlpack__(
            **request
        )
    if is_bfloat:
        _code_of(capsule).value = _BFLOAT
    return capsule


def _code_of(capsule: Any) -> ctypes.c_uint8:
    name = _name_of(capsule)
    return ctypes.c_uint8.from_address(_pointer_in(capsule, name) + _CODE_OFFSETS[name])


class Exported:
    """A view, as another library's ``from_dlpack`` takes it."""

    def __init__(self, view: View) -> None:
        self._view = view

    def __dlpack__(self, **request: Any) -> Any:
        """The memory, ready for use on ``stream``."""
        return give(self._view, **request)

    def __dlpack_device__(self) -> tuple[int, int]:
        return device_of(self._view)


class _AsIntegers:
    """Presents bfloat16 as uint16, since NumPy refuses it."""

    def __init__(self, array: Any) -> None:
        self._array, self.is_bfloat = array, False
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self._array.__dlpack__(**request)
        if (code := _code_of(capsule)).value == _BFLOAT:
            code.value, self.is_bfloat = _UNSIGNED, True
        return capsule
