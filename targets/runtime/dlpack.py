"""Takes arrays from other libraries, and hands ours to them, through DLPack."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from genericfunc import Error, InvalidValueError
from schedules.ir import dtypes
from targets.backend import for_key, import_dlpack
from targets.runtime import transfers
from targets.runtime.device import View
from targets.runtime.host import HOST, address_of

_HOST = (1, 0)
_HOST_TYPES = (1, 3, 11)
# The key that serves each of the protocol's other devices: its name there, in lower case.
_KEYS = {
    2: "cuda", 4: "opencl", 7: "vulkan", 8: "metal", 9: "vpi", 10: "rocm", 12: "extdev", 13: "cuda",
    14: "oneapi", 15: "webgpu", 16: "hexagon", 17: "maia", 18: "trn",
}  # fmt: skip
_EXTENSION_DEVICE = 12
_UNSIGNED, _BFLOAT = 1, 4
_READ_ONLY, _IS_COPIED = 1, 2
_MAJOR_VERSION = 1

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of ``DLTensor``."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class _Versioned(ctypes.Structure):
    """``DLManagedTensorVersioned``."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class ExchangeError(Error, BufferError):
    """An array cannot pass from one library to another."""


class CopyError(ExchangeError, InvalidValueError):
    """``copy=False`` was asked of what needs a copy. The array API names both built-in errors for that."""


def take(array: Any, *, is_writable: bool = False) -> View:
    """A view of any DLPack array's memory. Work on the current stream waits for what is pending on it.

    `is_writable` is for a library that is known to have no read-only arrays.
    """
    source = _Producer(array, is_writable=is_writable)
    with source.reading():
        device_type, _ = array.__dlpack_device__()
        if device_type in _HOST_TYPES:
            return source.on_the_host()
        return source.described(for_key(import_dlpack, _KEYS.get(device_type, "none"))(source))


def take_to_host(array: object) -> View:
    """As `take`, for a device that no back end serves: the array's own library brings it to the host."""
    source = _Producer(array, is_copy=True)
    with source.reading():
        return source.on_the_host(device="cpu")


def _wants_the_host(view: View, request: dict[str, Any]) -> bool:
    if "dl_device" in request:
        return bool(request["dl_device"] == _HOST)
    # PyTorch leaves it out even for ``device="cpu"``, to move the tensor itself. Where nothing could be shared, it
    # gets the copy, in a capsule that can say that it is one.
    return bool(request.get("max_version")) and not hasattr(view.device.wrap(view), "__dlpack__")


def _opened(capsule: object) -> tuple[_Tensor, _Versioned | None]:
    """What a capsule holds, in place. Before DLPack 1.0 that is the tensor alone."""
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer_in(capsule, b"dltensor")), None
    if not _is_named(capsule, b"dltensor_versioned"):
        raise BufferError(f"its __dlpack__ gave {capsule!r}, which is no unused capsule of DLPack.")
    versioned = _Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
    if versioned.major != _MAJOR_VERSION:
        raise BufferError(
            f"it is of DLPack {versioned.major}.{versioned.minor}, and only {_MAJOR_VERSION}.x is known."
        )
    return versioned.tensor, versioned


class Exported:
    """A view, as another library's ``from_dlpack`` takes it."""

    def __init__(self, view: View) -> None:
        self._view = view

    def __dlpack__(self, **request: Any) -> Any:
        """The memory, ready for use on ``stream``."""
        view, is_copied = self._view, False
        if view.dtype.name in dtypes.NARROW:
            raise ExchangeError(f"Arrays of {view.dtype} cannot be shared through DLPack. Use .numpy().")
        if not view.device.is_host:
            # The copies are ours, since a device's library may have no DLPack, or like CuPy make none on the device.
            if _wants_the_host(view, request):
                if request.get("copy") is False:
                    raise CopyError(f"An array on {view.device.name} reaches the host only as a copy.")
                view, is_copied = transfers.host_view(transfers.to_numpy(view)), True
                request |= {"copy": None, "stream": None}
            elif request.get("copy"):
                view, is_copied = transfers.moved(view, view.device), True
                request["copy"] = None
        is_bfloat = dtypes.named(view.dtype) == "bfloat16"
        shown = attrs.evolve(view, dtype=np.dtype(np.uint16)) if is_bfloat else view
        with view.device.ordered([view]):
            if not hasattr(array := view.device.wrap(shown), "__dlpack__"):
                raise ExchangeError(
                    f"Arrays on {view.device.name} cannot be shared through DLPack. Use .numpy()."
                )
            capsule = array.__dlpack__(**request)
        tensor, versioned = _opened(capsule)
        if is_bfloat:
            tensor.code = _BFLOAT
        for axis, stride in enumerate(view.strides if tensor.strides else ()):
            # Before 14.3, CuPy divides a stride in bytes as an unsigned number.
            if stride < 0 and tensor.strides[axis] == stride % (2**64 // view.dtype.itemsize):
                tensor.strides[axis] = stride
        if versioned is not None:
            versioned.flags |= _IS_COPIED * is_copied | _READ_ONLY * (
                view.readonly and not view.device.is_host
            )
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        """The protocol's number for the type of its device, and the device's index."""
        array, target = self._view.device.wrap(self._view), self._view.device.target
        if hasattr(array, "__dlpack_device__"):
            found: tuple[int, int] = array.__dlpack_device__()
            return found
        # A consumer asks this even when it wants a copy on the host, which every device can give.
        types = (number for number, key in _KEYS.items() if key in target.kind.lineage)
        return next(types, _EXTENSION_DEVICE), target.index or 0


class _Producer:
    """Stands between an array and the library that consumes it, to learn what that would not tell.

    It presents bfloat16 as uint16, since NumPy refuses it, and notes what is read-only and what is a copy.
    """

    def __init__(self, array: Any, *, is_writable: bool = False, is_copy: bool = False) -> None:
        self._array, self._is_writable, self._is_copy = array, is_writable, is_copy
        self._is_bfloat = False

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self._own_memory(request) or self._array.__dlpack__(**request)
        tensor, versioned = _opened(capsule)
        if tensor.code == _BFLOAT:
            tensor.code, self._is_bfloat = _UNSIGNED, True
        # A capsule from before DLPack 1.0 cannot say, so NumPy takes it to be read-only.
        if versioned is not None:
            self._is_writable = not versioned.flags & _READ_ONLY
            self._is_copy |= bool(versioned.flags & _IS_COPIED)
        return capsule

    def _own_memory(self, request: dict[str, object]) -> object:
        """A producer that is free to copy may do so, and not all say when they have."""
        if self._is_copy or "max_version" not in request:
            return None
        try:
            return self._array.__dlpack__(**request | {"copy": False})
        except (TypeError, NotImplementedError):  # It is older than that keyword.
            return None
        except (BufferError, RuntimeError, ValueError):
            self._is_copy = True
            return None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        # CuPy refuses a dtype with a TypeError.
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ExchangeError(
                f"This {type(self._array).__name__} cannot be read in place: {error}"
            ) from error

    def on_the_host(self, **options: Any) -> View:
        array = np.from_dlpack(self, **options)
        if self._is_writable and not array.flags.writeable:  # NumPy 2.1 takes every capsule to be read-only.
            view = HOST.unwrap(array)
            assert view is not None
            array = HOST.wrap(attrs.evolve(view, buffer=address_of(array), readonly=False))
        return self.described(transfers.host_view(array))

    def described(self, view: View) -> View:
        """`view`, which was made from this, with what was learnt."""
        if self._is_bfloat:
            view = attrs.evolve(view, dtype=dtypes.to_numpy("bfloat16"))
        if self._is_copy:
            return transfers.stand_in(view, readonly=True, is_copy=True, hand_back=None)
        return attrs.evolve(view, readonly=not self._is_writable)
