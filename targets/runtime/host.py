"""This process's own memory and cores, as a device."""

import contextlib
import ctypes
import functools
import math
import mmap
import struct
from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

from genericfunc import Target, generic_func
from targets.errors import DeviceError, OutOfMemoryError
from targets.runtime.device import Device, View

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)
_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def address_of(array: npt.NDArray[np.generic]) -> int:
    """Where the array's first element lies."""
    # NumPy's ABI puts this pointer right after the object's header; `array.ctypes.data` is five times slower.
    return _pointer_at(id(array) + _DATA_FIELD).value


class HostKernel:
    """``void NAME(const argument *arguments, gf_parallel_for_pointer parallel_for)``, loaded."""

    __slots__ = ("address", "call", "library", "parallel_for")

    def __init__(self, library: object, address: int, parallel_for: int) -> None:
        self.parallel_for = parallel_for
        self.library = library
        self.address = address
        """The address of the function. It is good only while `library` lives."""
        self.call = _Entry(self.address)


@generic_func("targets.runtime.load_on_host")
def load_on_host(binary: bytes, names: Sequence[str]) -> Sequence[HostKernel]:
    """Does the work of `HOST`'s `Device.load`. The ``cpu`` back end overrides it."""
    raise DeviceError("No back end can load machine code into this process.")


@generic_func("targets.runtime.host_lacks")
def host_lacks(requires: Sequence[str]) -> list[str]:
    """Does the work of `HOST`'s `Device.lacks`. The ``cpu`` back end overrides it."""
    return list(requires)


class _Window:
    """Shows NumPy some memory, and keeps that memory's owners alive as the array's base."""

    def __init__(self, view: View) -> None:
        itemsize = view.dtype.itemsize
        self.view = view
        self.__array_interface__ = {
            "version": 3,
            # An empty array is never read, and may have no buffer; but NumPy gives null a meaning.
            "data": (first_element(view) or ALIGNMENT, view.readonly),
            "shape": view.shape,
            "strides": tuple([stride * itemsize for stride in view.strides]),
            "typestr": (typestr := view.dtype.str.replace("<f1", "|V1")),  # NumPy has no float of one byte.
            # This is the default, but without it NumPy 2.1 crashes on plain bytes, such as bfloat16's.
            "descr": [("", typestr)],
        }


def window_on(view: View) -> npt.NDArray[Any]:
    """A new NumPy array on the memory of `view`, which it remembers for `as_part_of`."""
    try:
        array = np.asarray(_Window(view))
    except (ValueError, OverflowError) as error:
        raise OutOfMemoryError(f"NumPy cannot describe an array of the shape {view.shape}.") from error
    # The array interface has no name for the types of ml_dtypes, which arrive as plain bytes.
    return array if array.dtype is view.dtype else array.view(view.dtype)


def as_part_of(whole: npt.NDArray[np.generic], view: View) -> View:
    """`view`, with its offset counted in the buffer behind `whole`, of which it is a part."""
    window: object = whole.base
    buffer = window.view.buffer if isinstance(window, _Window) else whole
    offset, odd = divmod(first_element(view) - _start_of(buffer), view.dtype.itemsize)
    return view if odd else attrs.evolve(view, buffer=buffer, offset=offset)


def _start_of(buffer: Any) -> int:
    return address_of(buffer) if isinstance(buffer, np.ndarray) else buffer or 0


def first_element(view: View) -> int:
    return _start_of(view.buffer) + view.offset * view.dtype.itemsize


class HostDevice(Device):
    """A buffer is an address, or a NumPy array of which only the address counts. Offsets may be negative."""

    name = "cpu"
    is_host = True

    @functools.cached_property
    def target(self) -> Target:  # type: ignore[override]
        # Not at import: making this target loads the back end.
        return Target("cpu")

    def allocate(self, nbytes: int) -> npt.NDArray[np.uint8]:
        try:
            if nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
                return _huge_pages(nbytes)
            room = np.empty(nbytes + ALIGNMENT - 1, np.uint8)
        except (MemoryError, OSError, OverflowError, ValueError) as error:
            raise OutOfMemoryError(f"The host has no room for an array of {nbytes:,} bytes.") from error
        start = -address_of(room) % ALIGNMENT
        return room[start : start + nbytes]

    def copy_in(self, buffer: Any, data: npt.NDArray[np.uint8], *, offset: int = 0) -> None:
        data = np.ascontiguousarray(data)
        ctypes.memmove(_start_of(buffer) + offset, address_of(data), data.nbytes)

    def copy_out(self, data: npt.NDArray[np.uint8], buffer: Any, *, offset: int = 0) -> None:
        source = View(self, buffer, (data.size,), data.dtype, (1,), offset)
        data[...] = self.wrap(source).reshape(data.shape)

    def load(self, binary: bytes, names: Sequence[str]) -> Sequence[HostKernel]:
        return load_on_host.resolve(self.target)(binary, names)

    def launch(
        self,
        kernel: HostKernel,
        arguments: Sequence[View | np.generic],
        *,
        grid: tuple[int, int, int] = (1, 1, 1),
        block: tuple[int, int, int] = (1, 1, 1),
    ) -> None:
        codes = ""
        values: list[object] = []
        for argument in arguments:
            if isinstance(argument, View):
                codes += "Q"
                values.append(first_element(argument))
            else:
                codes += "d" if isinstance(argument, np.floating) else "q"
                values.append(argument)
        kernel.call(struct.pack(codes, *values), kernel.parallel_for)

    def wrap(self, view: View) -> npt.NDArray[Any]:
        whole = view.owner
        if type(whole) is not np.ndarray or whole is not view.buffer or view.offset or view.readonly:
            return window_on(view)
        lies_alike = view.strides == _in_elements(whole.strides, whole.itemsize) or not whole.size
        return (
            whole
            if lies_alike and whole.shape == view.shape and whole.dtype == view.dtype
            else window_on(view)
        )

    def unwrap(self, array: object) -> View | None:
        if not isinstance(array, np.ndarray):
            return None
        itemsize, shape, in_bytes = array.itemsize or 1, array.shape, array.strides
        if math.gcd(itemsize, *in_bytes) != itemsize and array.size:
            for size, stride in zip(shape, in_bytes, strict=True):
                if stride % itemsize and size > 1:
                    raise DeviceError(
                        f"The strides {in_bytes} are not whole {array.dtype} elements. Pass a copy."
                    )
        strides = _in_elements(in_bytes, itemsize)
        return View(self, array, shape, array.dtype, strides, 0, array, not array.flags.writeable)

    def locate(self, view: View) -> tuple[Hashable, int]:
        return "host", _start_of(view.buffer)

    def lacks(self, requires: Sequence[str]) -> list[str]:
        return host_lacks.resolve(self.target)(requires)


@functools.lru_cache(maxsize=1024)
def _in_elements(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple([stride // itemsize for stride in strides])


def has_room(nbytes: int) -> bool:
    """Whether the process may map that much more memory."""
    try:
        mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return False
    return True


def _huge_pages(nbytes: int) -> npt.NDArray[np.uint8]:
    """Starts on a huge page's edge, so that filling it takes one fault for every 2 MB instead of 512."""
    pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    room = np.frombuffer(pages, np.uint8)
    start = -address_of(room) % _HUGE_PAGE
    with contextlib.suppress(OSError):  # The system may have been built without them.
        pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    return room[start : start + nbytes]


HOST = HostDevice()
"""The device of every target whose kernels run in this process, on NumPy's arrays."""
