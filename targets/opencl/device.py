"""An OpenCL device in one context, ours or the user's, through PyOpenCL."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence

import attrs
import numpy as np
import numpy.typing as npt
import pyopencl as cl
from pyopencl.array import Array

from genericfunc import Error, Target, UnavailableError
from targets import Device, DeviceError, OutOfMemoryError, View
from targets.opencl import drivers, kernels
from targets.opencl.kernels import OpenCLKernel
from targets.opencl.queues import OpenCLBuffer, Queue, finish
from targets.opencl.shortcut import OpenCLShortcut

_WRITE_ONLY = cl.mem_flags.WRITE_ONLY
_NO_HOST_READ = cl.mem_flags.HOST_NO_ACCESS | cl.mem_flags.HOST_WRITE_ONLY
_NO_HOST_WRITE = cl.mem_flags.HOST_NO_ACCESS | cl.mem_flags.HOST_READ_ONLY


class _Scope(threading.local):
    """What the innermost `ordered` of this thread has set."""

    queue: Queue | None = None
    arrays: list[Array] | None = None
    """Those that get an event on leaving."""


class _OutOfResourcesError(OutOfMemoryError, DeviceError):
    """Drivers have one code for want of memory, for a kernel with too many registers, and for one that faulted."""


class OpenCLDevice(Device):
    # A user can queue work on a wrapped array anywhere, leave no event, and drop the array. Only the driver
    # knows when that work ends, and it keeps a released buffer until then.
    pool_bytes = 0
    shortcut = OpenCLShortcut

    def __init__(self, context: cl.Context, handle: cl.Device, *, name: str, index: int) -> None:
        self.name = name
        self.target = Target(f"opencl -index={index}" if index else "opencl")
        self.context = context
        self.handle = handle
        # A CPU's memory is the host's anyway, and PoCL finds room for such a buffer at once. For another
        # it waits until the first use, and ends the process if there is none.
        at_once = cl.mem_flags.ALLOC_HOST_PTR if handle.type == cl.device_type.CPU else 0
        self.buffer_flags = cl.mem_flags.READ_WRITE | at_once
        self._own_queue = Queue(cl.CommandQueue(context, handle))
        self._copy_queues: dict[bool, Queue] = {}
        """For the copies that overlap kernels, by whether they are uploads."""
        self._scope = _Scope()
        # Held while a command is queued, and never while one is waited for.
        self.lock = threading.RLock()
        self._pending: dict[cl.CommandQueue, cl.Event] = {}
        """The user's queues, each with the event of our last work on it. Not every driver's event keeps its queue."""
        self._copies: set[cl.Event] = set()
        """The events of copies that may not be over. Each keeps its host memory, and dropping it would wait."""

    @property
    def _queue(self) -> Queue:
        drivers.refuse_after_fork()
        return self._scope.queue or self._own_queue

    def allocate(self, nbytes: int) -> OpenCLBuffer:
        return OpenCLBuffer(self._buffer(nbytes, self.buffer_flags))

    def _buffer(self, nbytes: int, flags: int) -> cl.Buffer:
        drivers.refuse_after_fork()
        if nbytes > self.handle.max_mem_alloc_size:
            raise OutOfMemoryError(
                f"An array of {nbytes:,} bytes does not fit on {self.name}, "
                f"which allows {self.handle.max_mem_alloc_size:,} in one buffer."
            )
        try:
            return cl.Buffer(self.context, flags, nbytes)
        except cl.Error as error:
            raise self._failure(f"allocate {nbytes:,} bytes", error) from error

    def staging(self, nbytes: int) -> npt.NDArray[np.uint8]:
        # OpenCL has no word for pinned memory, but this is what drivers pin.
        handle = self._buffer(max(nbytes, 1), cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        try:
            mapped, _ = cl.enqueue_map_buffer(
                self._mapping_queue, handle, access, 0, (handle.size,), np.uint8
            )
        except cl.Error as error:
            raise self._failure(f"map {nbytes:,} bytes", error) from error
        return np.asarray(mapped)[:nbytes]

    @functools.cached_property
    def _mapping_queue(self) -> cl.CommandQueue:
        """On any other, a mapping would wait for the kernels before it."""
        return cl.CommandQueue(self.context, self.handle)

    def copy_in(self, buffer: OpenCLBuffer, data: npt.NDArray[np.uint8], *, offset: int = 0) -> None:
        self.start_copy_in(buffer, data, offset=offset)()

    def copy_out(self, data: npt.NDArray[np.uint8], buffer: OpenCLBuffer, *, offset: int = 0) -> None:
        self.start_copy_out(data, buffer, offset=offset)()

    def start_copy_in(
        self, buffer: OpenCLBuffer, data: npt.NDArray[np.uint8], *, offset: int = 0
    ) -> Callable[[], None]:
        return self._start_copy(buffer, data, offset, inward=True)

    def start_copy_out(
        self, data: npt.NDArray[np.uint8], buffer: OpenCLBuffer, *, offset: int = 0
    ) -> Callable[[], None]:
        return self._start_copy(buffer, data, offset, inward=False)

    def overlap_copy_in(
        self, buffer: OpenCLBuffer, data: npt.NDArray[np.uint8], *, offset: int = 0
    ) -> Callable[[], None]:
        return self._start_copy(buffer, data, offset, inward=True, overlaps=True)

    def overlap_copy_out(
        self, data: npt.NDArray[np.uint8], buffer: OpenCLBuffer, *, offset: int = 0
    ) -> Callable[[], None]:
        return self._start_copy(buffer, data, offset, inward=False, overlaps=True)

    def _start_copy(
        self,
        memory: OpenCLBuffer,
        data: npt.NDArray[np.uint8],
        offset: int,
        *,
        inward: bool,
        overlaps: bool = False,
    ) -> Callable[[], None]:
        queue = carrier = self._queue
        try:
            with self.lock:
                self._forget_finished_copies()
                queue.claim(memory)
                queue.fence()
                if overlaps:
                    if inward not in self._copy_queues:
                        self._copy_queues[inward] = Queue(cl.CommandQueue(self.context, self.handle))
                    carrier = self._copy_queues[inward]
                    if not inward:
                        carrier.wait_for(queue.handle)
                done = (self._write if inward else self._read)(carrier, memory, data, offset)
                self._copies.add(done)
                if overlaps and inward:
                    queue.wait_for(carrier.handle)
            carrier.handle.flush()
        except cl.Error as error:
            raise self._failure("copy an array", error) from error
        return functools.partial(self._finish_copy, done)

    def _read(self, queue: Queue, memory: OpenCLBuffer, data: npt.NDArray[np.uint8], offset: int) -> cl.Event:
        source = memory.handle
        if memory.flags & _NO_HOST_READ:
            source = self._buffer(data.nbytes, self.buffer_flags)
            queue.copy(source, 0, memory.handle, offset, data.nbytes)
            offset = 0
        return cl.enqueue_copy(queue.handle, data, source, is_blocking=False, src_offset=offset)

    def _write(
        self, queue: Queue, memory: OpenCLBuffer, data: npt.NDArray[np.uint8], offset: int
    ) -> cl.Event:
        if not memory.flags & _NO_HOST_WRITE:
            return cl.enqueue_copy(queue.handle, memory.handle, data, is_blocking=False, dst_offset=offset)
        stand_in = self._buffer(data.nbytes, self.buffer_flags)
        done = cl.enqueue_copy(queue.handle, stand_in, data, is_blocking=False)
        queue.copy(memory.handle, offset, stand_in, 0, data.nbytes)
        return done

    def _finish_copy(self, done: cl.Event) -> None:
        drivers.refuse_after_fork()
        try:
            done.wait()
        except cl.Error as error:
            raise self._failure("copy an array", error) from error
        with self.lock:
            self._copies.discard(done)

    def _forget_finished_copies(self) -> None:
        over = cl.command_execution_status.COMPLETE
        with self.lock:
            self._copies = {event for event in self._copies if event.command_execution_status > over}

    def lacks(self, requires: Sequence[str]) -> list[str]:
        needs = (drivers.WITHOUT_WORKAROUND[feature] for feature in drivers.workarounds(self.handle))
        return [need for need in needs if need in requires]

    def load(self, binary: bytes, names: Sequence[str]) -> Sequence[OpenCLKernel]:
        drivers.refuse_after_fork()
        try:
            return kernels.build(self.context, self.handle, binary.decode(), names)
        except cl.Error as error:
            raise self._failure(f"build {', '.join(names)}", error) from error

    def launch(
        self,
        kernel: OpenCLKernel,
        arguments: Sequence[View | np.generic],
        *,
        grid: tuple[int, int, int] = (1, 1, 1),
        block: tuple[int, int, int] = (1, 1, 1),
    ) -> None:
        queue = self._queue
        try:
            with self.lock:
                flags = 0
                for argument in arguments:
                    if isinstance(argument, View):
                        queue.claim(argument.buffer)
                        flags |= argument.buffer.flags
                queue.fence()
                if flags & _WRITE_ONLY:
                    with self._readable(queue, kernel, arguments) as readable:
                        kernel.enqueue(queue.handle, readable, grid, block)
                else:
                    kernel.enqueue(queue.handle, arguments, grid, block)
                queue.fence()
        except cl.Error as error:
            raise self._failure(f"launch {kernel.name!r} on {grid} blocks of {block}", error) from error

    @contextlib.contextmanager
    def _readable(
        self, queue: Queue, kernel: OpenCLKernel, arguments: Sequence[View | np.generic]
    ) -> Iterator[list[View | np.generic]]:
        """With copies in place of write-only buffers, which a kernel may not read. It may read its outputs too."""
        readable, outputs, parameter = [], [], 0
        for argument in arguments:
            if isinstance(argument, View) and argument.buffer.flags & _WRITE_ONLY and argument.size:
                (first, end), itemsize = argument.span, argument.dtype.itemsize
                handle, start, nbytes = argument.buffer.handle, first * itemsize, (end - first) * itemsize
                stand_in = self.allocate(nbytes)
                queue.copy(stand_in.handle, 0, handle, start, nbytes)
                if kernel.may_write(parameter):
                    outputs.append((handle, start, stand_in.handle, 0, nbytes))
                argument = attrs.evolve(argument, buffer=stand_in, offset=argument.offset - first)
            readable.append(argument)
            parameter += 2 if isinstance(argument, View) else 1
        yield readable
        for copy in outputs:
            queue.copy(*copy)

    def synchronize(self) -> None:
        try:
            ours = self._queue, self._own_queue, *self._copy_queues.values()
            for queue in {*(each.handle for each in ours), *list(self._pending)}:
                finish(queue)
            self._forget_finished_copies()
        except cl.Error as error:
            raise self._failure("finish its work", error) from error

    def wrap(self, view: View) -> Array:
        queue, memory = self._queue, view.buffer
        with self.lock:
            queue.claim(memory)
            if memory.array is None:
                memory.array = Array(self.context, (0,), np.uint8)
        # Slices and views hold nothing of their base but its buffer, so a second handle carries the owner.
        data = None
        if memory.handle is not None:
            data = cl.Buffer.from_int_ptr(memory.handle.int_ptr, retain=True)
            data.keeps_alive = (view.owner, memory)
        itemsize = view.dtype.itemsize
        array = Array(
            None,
            view.shape,
            view.dtype,
            data=data,
            offset=view.offset * itemsize,
            strides=tuple(stride * itemsize for stride in view.strides),
            events=memory.array.events,
            # Checking a shape takes the constructor many times as long as a launch.
            _fast=True,
            _size=view.size,
            _context=self.context,
            _queue=queue.handle,
        )
        queue.lead([array])
        if self._scope.arrays is not None:
            self._scope.arrays.append(array)
        return array

    def unwrap(self, array: object) -> View | None:
        if not isinstance(array, Array):
            return super().unwrap(array)
        if array.context != self.context or (array.queue is not None and array.queue.device != self.handle):
            return None
        handle = array.base_data
        itemsize = array.dtype.itemsize
        if handle is not None and not isinstance(handle, cl.MemoryObjectHolder):
            raise DeviceError(
                "This PyOpenCL array lies in shared virtual memory, which is not supported. "
                "Allocate it in a buffer, as PyOpenCL does by default."
            )
        if array.offset % itemsize or any(stride % itemsize for stride in array.strides):
            raise DeviceError(
                f"This PyOpenCL array's offset ({array.offset}) and strides {array.strides} are not whole "
                f"numbers of its {itemsize}-byte elements, so a kernel cannot address them."
            )
        flags = 0 if handle is None else handle.flags
        view = View(
            self,
            OpenCLBuffer(handle, array=array, flags=flags),
            tuple(map(int, array.shape)),
            array.dtype,
            tuple(int(stride) // itemsize for stride in array.strides),
            int(array.offset) // itemsize,
            owner=array,
            readonly=bool(flags & cl.mem_flags.READ_ONLY),
        )
        first, end = view.span
        if handle is not None and first != end and (first < 0 or end * itemsize > handle.size):
            raise DeviceError(
                f"This PyOpenCL array reaches from byte {first * itemsize} to byte {end * itemsize}, "
                f"outside its buffer of {handle.size} bytes."
            )
        return view

    def locate(self, view: View) -> tuple[Hashable, int]:
        handle = view.buffer.handle
        if handle is None:
            return id(view.buffer), 0
        parent = handle.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        if parent is None:
            return handle.int_ptr, 0
        return parent.int_ptr, handle.get_info(cl.mem_info.OFFSET)

    @contextlib.contextmanager
    def ordered(self, views: Sequence[View]) -> Iterator[None]:
        queue, scope = self._queue, self._scope
        arrays = [view.buffer.array for view in views if view.buffer.array is not None]
        theirs = next((array.queue for array in arrays if array.queue is not None), None)
        if theirs is not None and theirs != queue.handle:
            queue = Queue(theirs)
        try:
            if arrays:
                queue.follow(arrays)
        except cl.Error as error:
            raise self._failure("wait for the work on an array", error) from error
        enclosing = scope.queue, scope.arrays
        scope.queue, scope.arrays = queue, arrays
        try:
            yield
        finally:
            scope.queue, scope.arrays = enclosing
            try:
                if arrays:
                    self.remember(queue.handle, queue.lead(arrays))
            except cl.Error as error:
                raise self._failure("mark its work on an array", error) from error

    def remember(self, queue: cl.CommandQueue, event: cl.Event) -> None:
        """So that `synchronize` waits for a user's queue too."""
        with self.lock:
            # This keeps queues alive, so those on which our work is over go whenever a new one comes.
            if queue not in self._pending:
                over = cl.command_execution_status.COMPLETE
                self._pending = {
                    other: last
                    for other, last in self._pending.items()
                    if last.command_execution_status > over
                }
            self._pending[queue] = event

    def stream(self) -> Hashable:
        return int(self._queue.handle.int_ptr)

    def _failure(self, action: str, error: Exception) -> Error:
        # Most drivers find room for a buffer at its first use, so any command can run out of memory.
        kind: type[Error] = OutOfMemoryError if kernels.is_out_of_memory(error) else DeviceError
        if getattr(error, "code", None) == cl.status_code.OUT_OF_RESOURCES:
            kind = _OutOfResourcesError
        return kind(f"{self.name} could not {action}: {error}")


_registry_lock = threading.Lock()
_by_index: dict[int, OpenCLDevice] = {}
_by_handles: dict[tuple[int, int], OpenCLDevice] = {}
if hasattr(os, "register_at_fork"):
    # Its holder may not have started the driver yet, and then the child can.
    os.register_at_fork(after_in_child=_registry_lock._at_fork_reinit)  # type: ignore[attr-defined]


def device_at(index: int) -> OpenCLDevice:
    """The device of ``-index``, in a context of our own."""
    drivers.refuse_after_fork()
    with _registry_lock:
        if index not in _by_index:
            hardware = drivers.hardware_at(index)
            try:
                context = cl.Context([hardware.handle])
                device = OpenCLDevice(context, hardware.handle, name=f"opencl:{index}", index=index)
            except cl.Error as error:
                raise UnavailableError(
                    f"The OpenCL device {hardware.description} did not start ({error}). "
                    f"{drivers.INSTALL_DRIVER}"
                ) from error
            _by_index[index] = _by_handles[context.int_ptr, hardware.handle.int_ptr] = device
        return _by_index[index]


def device_of(array: Array) -> OpenCLDevice:
    """The device of an array: its queue's, in its own context."""
    drivers.refuse_after_fork()
    context = array.context
    handle = context.devices[0] if array.queue is None else array.queue.device
    key = context.int_ptr, handle.int_ptr
    with _registry_lock:
        if key not in _by_handles:
            index = drivers.index_of(handle)
            name = f"opencl:{index} (context {context.int_ptr:#x})"
            _by_handles[key] = OpenCLDevice(context, handle, name=name, index=index)
        return _by_handles[key]
