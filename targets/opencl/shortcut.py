"""Repeats a plan on PyOpenCL's arrays of one in-order queue, as one of PyOpenCL's own functions would."""

from collections.abc import Hashable

import pyopencl as cl
from pyopencl.array import Array

from targets.opencl import drivers
from targets.runtime import Shortcut

_OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
_WRITE_ONLY = cl.mem_flags.WRITE_ONLY


class OpenCLShortcut(Shortcut):
    array_type = Array

    @staticmethod
    def signature(array: Array) -> Hashable:
        data, queue = array.base_data, array.queue
        if queue is None or type(data) is not cl.Buffer or queue.properties & _OUT_OF_ORDER:
            return None
        if data.flags & _WRITE_ONLY:
            return None
        return array.shape, array.strides, array.dtype, array.offset, data.size, queue

    def __call__(self, arrays: list[Array]) -> list[Array] | None:
        drivers.refuse_after_fork()
        queue, context = arrays[0].queue, self.device.context
        if any(array.queue is not queue for array in arrays):
            return None
        events = [event for array in arrays for event in array.events]
        try:
            for shape, dtype, strides, size in self.made:
                data = cl.Buffer(context, self.device.buffer_flags, size * dtype.itemsize)
                fast = {"_fast": True, "_size": size, "_context": context, "_queue": queue}
                arrays.append(Array(None, shape, dtype, data=data, strides=strides, **fast))
            with self.device.lock:
                for kernel, launch in self.launches:
                    events = [kernel.repeat(queue, launch, arrays, events)]
                self.device.remember(queue, events[0])
        except cl.Error:
            return None
        for array in arrays:
            # This event is over only after all of theirs, and a longer list would make PyOpenCL wait.
            array.events[:] = [*filter(_guards_a_copy, array.events), *events]
        queue.flush()  # Another queue can wait for the event only after this.
        return arrays


def _guards_a_copy(event: cl.Event) -> bool:
    """Dropping such an event would wait for it."""
    return (
        type(event) is not cl.Event and event.command_execution_status > cl.command_execution_status.COMPLETE
    )
