"""Takes other libraries' arrays by the CUDA Array Interface, and their streams."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import cupy
import numpy as np

from genericfunc import ArgumentError, InvalidValueError
from schedules import dtypes
from targets import View
from targets.cuda.device import device_at
from targets.runtime import ExchangeError, stand_in

_NEWEST_VERSION = 3
_LEGACY_STREAM = 1
_UNREGISTERED = 0


def take(array: object, interface: Mapping[str, Any]) -> View:
    """A view of the array's own memory. Work on the current stream waits for the stream that it names."""
    try:
        # `cupy.asarray` would copy an array that is not on the current card, and block the host for its stream.
        taken, readonly, stream = _described(array, interface)
        index = taken.data.device_id
        if stream is not None:
            with cupy.cuda.Device(index):
                cupy.cuda.get_current_stream().wait_event(stream.record(_event()))
    except (LookupError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ExchangeError(
            f"The __cuda_array_interface__ of this {type(array).__name__} cannot be used: {problem}"
        ) from error
    view = device_at(index).unwrap(taken)
    assert view is not None
    hand_back = None if stream is None else functools.partial(_lead, index, stream)
    return stand_in(view, readonly=readonly, hand_back=hand_back)


def _described(
    array: object, interface: Mapping[str, Any]
) -> tuple[cupy.ndarray, bool, cupy.cuda.Stream | None]:
    """CuPy's array on that memory, whether it is read-only, and its stream."""
    if interface["version"] > _NEWEST_VERSION:
        raise ValueError(f"its version is {interface['version']}, and the newest known is {_NEWEST_VERSION}.")
    if interface.get("mask") is not None:
        raise ValueError("its mask would be lost.")
    shape, dtype, strides = (
        tuple(interface["shape"]),
        np.dtype(interface["typestr"]),
        interface.get("strides"),
    )
    dtypes.named(dtype)
    address, readonly = interface["data"]
    if 0 in shape:
        return cupy.empty(shape, dtype), bool(readonly), None
    found = cupy.cuda.runtime.pointerGetAttributes(address)
    if found.type == _UNREGISTERED or not found.devicePointer:
        raise ValueError(f"no card can reach the address {address:#x}.")
    memory = cupy.cuda.UnownedMemory(found.devicePointer, 0, array, found.device)
    taken = cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides and tuple(strides))
    handle = interface.get("stream")
    return taken, bool(readonly), None if handle is None else _stream(handle)


def _lead(index: int, stream: cupy.cuda.Stream) -> None:
    with cupy.cuda.Device(index):
        stream.wait_event(cupy.cuda.get_current_stream().record(_event()))


def _event() -> cupy.cuda.Event:
    return cupy.cuda.Event(disable_timing=True)


@contextlib.contextmanager
def using(index: int, stream: object) -> Iterator[None]:
    with cupy.cuda.Device(index), _stream(stream):
        yield


class _Handle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def _stream(given: object) -> cupy.cuda.Stream:
    """CuPy's stream for a handle as DLPack spells it, or for any library's stream."""
    if type(given) is int:
        if given <= 0:
            raise InvalidValueError(
                f"A CUDA stream is 1 for the legacy default, 2 for the per-thread one, or a handle; not {given}."
            )
        return cupy.cuda.Stream.null if given == _LEGACY_STREAM else _stream(_Handle(given))
    if not hasattr(given, "__cuda_stream__"):
        raise ArgumentError(
            f"A CUDA stream is a handle, or has __cuda_stream__; a {type(given).__name__} is neither."
        )
    return cupy.cuda.Stream.from_external(given)
