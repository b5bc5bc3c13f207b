"""Takes arrays from other libraries, and hands ours to them, through DLPack."""

import ctypes
from typing import Any

import attrs
import numpy as np

from genericfunc import Error
from schedules.ir import dtypes
from targets import transfers
from targets.backend import for_key, import_dlpack
from targets.device import View

_HOST = (1, 0)
_HOST_TYPES = (1, 3, 11)
# The key that serves each of the protocol's other devices: its name there, in lower case.
_KEYS = {
    2: "cuda", 4: "opencl", 7: "vulkan", 8: "metal", 9: "vpi", 10: "rocm", 12: "extdev", 13: "cuda",
    14: "oneapi", 15: "webgpu", 16: "hexagon", 17: "maia", 18: "trn",
}  # fmt: skip
_UNSIGNED, _BFLOAT = 1, 4
_READ_ONLY, _IS_COPIED = 1, 2
_VERSIONED = b"dltensor_versioned"
# Where a capsule of each name keeps its dtype's code, and where a versioned one keeps its flags.
_CODE_OFFSETS, _FLAGS_OFFSET = {b"dltensor": 20, _VERSIONED: 52}, 24

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ExchangeError(Error, BufferError):
    """An array cannot pass through DLPack."""


def take(array: Any) -> View:
    """A view of any DLPack array's memory. Work on the current stream waits for what is pending on it."""
    device_type, _ = array.__dlpack_device__()
    source = _Producer(array)
    try:
        if device_type in _HOST_TYPES:
            view = transfers.host_view(np.from_dlpack(source))
        else:
            view = for_key(import_dlpack, _KEYS.get(device_type, "none"))(source)
    except (BufferError, RuntimeError, TypeError) as error:  # CuPy refuses a dtype with the last.
        raise ExchangeError(f"This {type(array).__name__} cannot be read in place: {error}") from error
    dtype = dtypes.to_numpy("bfloat16") if source.is_bfloat else view.dtype
    return attrs.evolve(view, dtype=dtype, readonly=view.readonly or source.is_read_only)


def _device_of(view: View) -> tuple[int, int]:
    array = view.device.wrap(view)
    if not hasattr(array, "__dlpack_device__"):
        raise ExchangeError(f"Arrays on {view.device.name} cannot be shared through DLPack. Use .numpy().")
    found: tuple[int, int] = array.__dlpack_device__()
    return found


def _give(view: View, **request: Any) -> Any:
    """The capsule that ``__dlpack__(**request)`` returns."""
    is_copied = False
    if not view.device.is_host:
        # The copies are ours, since a device's library may have no DLPack, or like CuPy make none on the device.
        if request.get("dl_device") == _HOST and request.get("copy") is not False:
            view, is_copied = transfers.host_view(transfers.to_numpy(view)), True
            request |= {"copy": None, "stream": None}
        elif request.get("copy"):
            view, is_copied = transfers.moved(view, view.device), True
            request["copy"] = None
    _device_of(view)
    is_bfloat = dtypes.named(view.dtype) == "bfloat16"
    shown = attrs.evolve(view, dtype=np.dtype(np.uint16)) if is_bfloat else view
    with view.device.ordered([view]):
        capsule = view.device.wrap(shown).__dlpack__(**request)
    if is_bfloat:
        _code_of(capsule).value = _BFLOAT
    if (flags := _flags_of(capsule)) is not None:
        flags.value |= _IS_COPIED * is_copied | _READ_ONLY * (view.readonly and not view.device.is_host)
    return capsule


def _code_of(capsule: Any) -> ctypes.c_uint8:
    name = _name_of(capsule)
    return ctypes.c_uint8.from_address(_pointer_in(capsule, name) + _CODE_OFFSETS[name])


def _flags_of(capsule: Any) -> ctypes.c_uint64 | None:
    if _name_of(capsule) != _VERSIONED:
        return None
    return ctypes.c_uint64.from_address(_pointer_in(capsule, _VERSIONED) + _FLAGS_OFFSET)


class Exported:
    """A view, as another library's ``from_dlpack`` takes it."""

    def __init__(self, view: View) -> None:
        self._view = view

    def __dlpack__(self, **request: Any) -> Any:
        """The memory, ready for use on ``stream``."""
        return _give(self._view, **request)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The protocol's number for the type of its device, and the device's index."""
        return _device_of(self._view)


def view_in(array: Exported) -> View:
    return array._view


class _Producer:
    """Presents bfloat16 as uint16, since NumPy refuses it; and notes what is read-only, since CuPy does not."""

    def __init__(self, array: Any) -> None:
        self._array, self.is_bfloat, self.is_read_only = array, False, False
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self._array.__dlpack__(**request)
        if (code := _code_of(capsule)).value == _BFLOAT:
            code.value, self.is_bfloat = _UNSIGNED, True
        # A capsule from before DLPack 1.0 cannot say, so NumPy takes it to be read-only.
        self.is_read_only = (flags := _flags_of(capsule)) is None or bool(flags.value & _READ_ONLY)
        return capsule
