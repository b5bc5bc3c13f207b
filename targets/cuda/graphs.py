"""Captures a list of launches into a CUDA graph, which one call then queues, and amends their addresses."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Sequence

import attrs
import cupy
import numpy as np

from targets.cuda.captures import beside_any_capture, driver, last_node

# The runtime's number and the driver's are the same.
_CAPTURE_INVALIDATED = 901


@attrs.frozen
class KernelNode:
    """A launch, with its addresses worked out."""

    function: cupy.cuda.Function
    """It keeps its module loaded, which a graph does not."""
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    values: list[int | np.generic]
    shared_bytes: int = 0


class _KernelNodeParams(ctypes.Structure):
    """The driver's ``CUDA_KERNEL_NODE_PARAMS_v2``."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("values", ctypes.POINTER(ctypes.c_void_p)),
        ("extra", ctypes.c_void_p),
        ("kernel", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
    )


@attrs.define
class Recording:
    graph: cupy.cuda.Graph
    calls: list[KernelNode]
    nodes: Sequence[int | None]
    """The graph's node for each call, where the driver named one."""

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():
            with beside_any_capture():  # The garbage collector may come to it during one.
                del self.graph

    def amend(self, start: int, calls: Sequence[KernelNode]) -> bool:
        """Launches of the graph that are already queued keep their arguments. False if the driver refuses."""
        for at, call in enumerate(calls, start):
            if call != self.calls[at]:
                if (node := self.nodes[at]) is None or not self._set(node, call):
                    return False
                self.calls[at] = call
        return True

    def _set(self, node: int, call: KernelNode) -> bool:
        # CuPy has no binding for this. The driver copies the values, each of which has 8 bytes at most.
        packed = b"".join([_bytes_of(value).ljust(8, b"\0") for value in call.values])
        words = (ctypes.c_uint64 * len(call.values)).from_buffer_copy(packed)
        first = ctypes.addressof(words)
        pointers = (ctypes.c_void_p * len(words))(*range(first, first + len(packed), 8))
        parameters = _KernelNodeParams(call.function.ptr, call.grid, call.block, call.shared_bytes, pointers)
        handles = ctypes.c_void_p(self.graph.graphExec), ctypes.c_void_p(node)
        return not driver().cuGraphExecKernelNodeSetParams_v2(*handles, ctypes.byref(parameters))


def _bytes_of(value: int | np.generic) -> bytes:
    return value.to_bytes(8, sys.byteorder) if isinstance(value, int) else value.tobytes()


def queue(calls: Sequence[KernelNode], stream: cupy.cuda.Stream) -> None:
    for call in calls:
        if 0 not in call.grid:
            call.function(call.grid, call.block, call.values, call.shared_bytes, stream)


def capture(calls: Sequence[KernelNode]) -> Recording | None:
    """A graph for the current card; None if other code spoiled it, as by waiting for the whole card."""
    # Work on the default stream would have to join the capture of a blocking one.
    stream = cupy.cuda.Stream(non_blocking=True)
    # The stricter modes forbid allocating and freeing meanwhile: to other threads, or to a collection in this one.
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
    try:
        nodes = []
        try:
            for call in calls:
                queue([call], stream)
                nodes.append(None if 0 in call.grid else last_node(stream))
        except BaseException:
            with contextlib.suppress(RuntimeError):  # It ends the capture even when it fails.
                stream.end_capture()
            raise
        return Recording(stream.end_capture(), list(calls), nodes)
    except RuntimeError as error:
        if getattr(error, "status", None) == _CAPTURE_INVALIDATED:
            return None
        raise
