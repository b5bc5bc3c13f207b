"""Keeps work in order when memory passes between OpenCL queues, ours and the user's."""

from collections.abc import Sequence

import attrs
import pyopencl as cl
from pyopencl.array import Array


@attrs.define(eq=False)
class OpenCLBuffer:
    """The device's buffer: an OpenCL one, and where to look for the work that is pending on it."""

    handle: cl.Buffer | None
    """None for a user's empty array, which has no buffer."""
    queue: cl.CommandQueue | None = None
    """The queue that we last used it on."""
    array: Array | None = None
    """A PyOpenCL array that shares its list of events with the user's; None while no user has one."""
    flags: int = 0
    """Of a user's buffer, which may forbid kernels or the host to read it or write it."""


class Queue:
    """A PyOpenCL queue on which our commands run in order, even if it is an out-of-order one."""

    def __init__(self, handle: cl.CommandQueue) -> None:
        self.handle = handle
        self._out_of_order = handle.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE

    def fence(self) -> None:
        """Later commands start after earlier ones end."""
        if self._out_of_order:
            cl.enqueue_barrier(self.handle)

    def copy(self, destination: cl.Buffer, to: int, source: cl.Buffer, start: int, nbytes: int) -> None:
        """Between buffers, at byte offsets. No flag of theirs forbids it."""
        self.fence()
        cl.enqueue_copy(self.handle, destination, source, byte_count=nbytes, src_offset=start, dst_offset=to)
        self.fence()

    def wait_for(self, other: cl.CommandQueue) -> None:
        """Later commands wait for all that was queued on `other` so far."""
        cl.enqueue_barrier(self.handle, wait_for=[_mark(other)])

    def claim(self, memory: OpenCLBuffer) -> None:
        """Later commands wait for ours on `memory`, whichever queue those went to."""
        if memory.queue is not self.handle:
            if memory.queue is not None and memory.queue != self.handle:
                self.wait_for(memory.queue)
            memory.queue = self.handle

    def follow(self, arrays: Sequence[Array]) -> None:
        """Later commands wait for the arrays' events, and for their queues: raw kernels leave no event."""
        events = [event for array in arrays for event in array.events]
        events += [_mark(other) for other in self._others(arrays)]
        if events:
            cl.enqueue_barrier(self.handle, wait_for=events)

    def lead(self, arrays: Sequence[Array]) -> cl.Event:
        """What the user does next with the arrays waits for the event that this returns."""
        done = _mark(self.handle)
        # Slices share one list with their base.
        for array in {id(array.events): array for array in arrays}.values():
            array.add_event(done)
        # Not every operation looks at the events: `Array.set` does not.
        for other in self._others(arrays):
            cl.enqueue_barrier(other, wait_for=[done])
        return done

    def _others(self, arrays: Sequence[Array]) -> set[cl.CommandQueue]:
        return {array.queue for array in arrays if array.queue is not None and array.queue != self.handle}


def finish(queue: cl.CommandQueue) -> None:
    """Waits for all that was queued. Rusticl's `clFinish` does not wait for what has already been flushed."""
    _mark(queue).wait()


def _mark(queue: cl.CommandQueue) -> cl.Event:
    """An event for all that was queued so far. Another queue may wait for it only after a flush."""
    event = cl.enqueue_marker(queue)
    queue.flush()
    return event
