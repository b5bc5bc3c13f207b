"""Lets our work be part of a user's capture into a CUDA graph, or go on beside one.

CuPy has no bindings for the driver's functions that this needs.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterable

import cupy

_NO_DESTRUCTOR_SYNC = _MOVE_THE_REFERENCE = 1


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def is_capturing(stream: cupy.cuda.Stream) -> bool:
    # The default stream never is, and asking costs a call of the driver.
    return bool(stream.ptr and stream.is_capturing())


def last_node(stream: cupy.cuda.Stream) -> int | None:
    """The node for the work that was last captured from `stream`; None if the capture has been spoiled."""
    status, nodes, count = ctypes.c_int(), ctypes.POINTER(ctypes.c_void_p)(), ctypes.c_size_t()
    outputs = ctypes.byref(status), None, None, ctypes.byref(nodes), ctypes.byref(count)
    failed = driver().cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream.ptr), *outputs)
    is_active = not failed and status.value == cupy.cuda.runtime.streamCaptureStatusActive
    return int(nodes[0]) if is_active and count.value == 1 else None


class beside_any_capture:
    """For allocating, loading and asking about events, which would otherwise spoil a capture in a strict mode.

    That is PyTorch's default, and in it even the calls of other threads count.
    """

    __slots__ = ("_mode",)

    def __enter__(self) -> None:
        self._mode = ctypes.byref(ctypes.c_int(cupy.cuda.runtime.streamCaptureModeRelaxed))
        driver().cuThreadExchangeStreamCaptureMode(self._mode)

    def __exit__(self, *_: object) -> None:
        driver().cuThreadExchangeStreamCaptureMode(self._mode)


class Module(cupy.cuda.Module):  # type: ignore[misc]
    """The garbage collector may come to it during a capture, which CuPy's own unloading would spoil."""

    ptr: int

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.ptr and not is_exiting():
            handle, self.ptr = self.ptr, 0
            with beside_any_capture():
                driver().cuModuleUnload(ctypes.c_void_p(handle))


class Retained:
    """The memory and the kernels that users' graphs use, each kept until those graphs are destroyed.

    Else the pool would lend out a temporary as soon as its call returned, and every replay would write over it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._captures: dict[int, tuple[ctypes.c_int64, dict[int, object]]] = {}
        """By each capture's number: a word that stops being 0 when its graphs are gone, and what it keeps."""

    def add(self, stream: cupy.cuda.Stream, things: Iterable[object]) -> None:
        """`stream` is being captured."""
        status, number, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
        outputs = map(ctypes.byref, (status, number, graph))
        driver().cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream.ptr), *outputs, None, None)
        if status.value != cupy.cuda.runtime.streamCaptureStatusActive:
            return  # It has been spoiled, and will give no graph.
        with self._lock:
            if number.value not in self._captures:
                self._captures[number.value] = _set_on_destruction(graph), {}
            self._captures[number.value][1].update({id(thing): thing for thing in things})

    def release(self) -> None:
        if self._captures:
            with self._lock:
                self._captures = {
                    number: (is_gone, kept)
                    for number, (is_gone, kept) in self._captures.items()
                    if not is_gone.value
                }


def _set_on_destruction(graph: ctypes.c_void_p) -> ctypes.c_int64:
    """A word that CUDA sets once the graph, all made from it and their launches are over.

    It does that from a thread of its own, in which Python must not run. So the destructor is C's `time`, which only
    writes to its argument. The word is never freed, as that can happen while Python is ending.
    """
    libc, owner = ctypes.CDLL(None), ctypes.c_void_p()
    libc.calloc.restype = ctypes.c_void_p
    word = ctypes.c_int64.from_address(libc.calloc(1, 8))
    if not driver().cuUserObjectCreate(
        ctypes.byref(owner), ctypes.byref(word), libc.time, 1, _NO_DESTRUCTOR_SYNC
    ):
        driver().cuGraphRetainUserObject(graph, owner, 1, _MOVE_THE_REFERENCE)
    return word
