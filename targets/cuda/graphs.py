"""Captures a list of launches into a CUDA graph, which one call then queues."""

import contextlib
from collections.abc import Sequence

import attrs
import cupy

# The runtime's number and the driver's are the same.
_CAPTURE_INVALIDATED = 901


@attrs.frozen
class KernelNode:
    """A launch, with its addresses worked out."""

    function: cupy.cuda.Function
    """It keeps its module loaded, which a graph does not."""
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    values: list[object]
    shared_bytes: int = 0


def queue(calls: Sequence[KernelNode], stream: cupy.cuda.Stream) -> None:
    for call in calls:
        call.function(call.grid, call.block, call.values, call.shared_bytes, stream)


def capture(calls: Sequence[KernelNode]) -> cupy.cuda.Graph | None:
    """A graph for the current card; None if other code spoiled it, as by waiting for the whole card."""
    # Work on the default stream would have to join the capture of a blocking one.
    stream = cupy.cuda.Stream(non_blocking=True)
    # The stricter modes forbid allocating and freeing meanwhile: to other threads, or to a collection in this one.
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
    try:
        try:
            queue(calls, stream)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # It ends the capture even when it fails.
                stream.end_capture()
            raise
        return stream.end_capture()
    except RuntimeError as error:
        if getattr(error, "status", None) == _CAPTURE_INVALIDATED:
            return None
        raise
