"""An NVIDIA card, through CuPy: its memory pool, its current stream and its arrays."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence

import attrs
import cupy
import numpy as np
import numpy.typing as npt
from cupy.cuda import Event, MemoryPointer, Stream

from genericfunc import Target
from targets import Device, DeviceError, OutOfMemoryError, View
from targets.cuda import cards, graphs, shared_memory
from targets.cuda.arrays import LentMemory, extent, leaves
from targets.cuda.captures import Module, beside_any_capture, is_capturing
from targets.cuda.shortcut import CudaShortcut
from targets.cuda.streams import CudaBuffer, StreamTracker, key_of

_NO_MEMORY, _NO_BINARY_FOR_GPU = 2, 209
_ALREADY_CURRENT = contextlib.nullcontext()


@attrs.frozen
class CudaKernel:
    name: str
    function: cupy.cuda.Function
    """It keeps its module loaded."""
    max_threads: int
    shared_bytes: int = 0
    """Of dynamic shared memory, which each launch asks for."""


class _Recording(threading.local):
    calls: list[graphs.KernelNode] | None = None
    """Where this thread's launches go instead of to the card."""


class CudaDevice(Device):
    pool_bytes = 0
    can_record = True
    shortcut = CudaShortcut

    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"
        self.target = Target(f"cuda -index={index}" if index else "cuda")
        self.index = index
        self._card = cards.card_at(index)
        self._traffic = StreamTracker(index)
        self._recording = _Recording()

    def allocate(self, nbytes: int) -> CudaBuffer:
        try:
            self._traffic.release()
            with beside_any_capture():
                try:
                    pointer = cupy.cuda.alloc(nbytes)
                except MemoryError:
                    # Blocks that are held for other streams may make the room.
                    self._traffic.release(wait=True)
                    pointer = cupy.cuda.alloc(nbytes)
        except MemoryError as error:
            raise OutOfMemoryError(f"{self.name} has no room for {nbytes:,} bytes. {error}") from error
        except RuntimeError as error:
            raise self._failure(f"allocate {nbytes:,} bytes", error) from error
        return CudaBuffer(
            self._traffic, pointer, pointer.ptr, nbytes, cupy.cuda.get_current_stream(self.index)
        )

    def staging(self, nbytes: int) -> npt.NDArray[np.uint8]:
        try:
            self._traffic.release()
            with beside_any_capture():
                pinned = cupy.cuda.alloc_pinned_memory(max(nbytes, 1))
        except RuntimeError as error:
            if getattr(error, "status", None) == _NO_MEMORY:
                raise OutOfMemoryError(
                    f"The host has no room to pin {nbytes:,} bytes for {self.name}."
                ) from error
            raise self._failure(f"pin {nbytes:,} bytes", error) from error
        return np.frombuffer(pinned, np.uint8, nbytes)

    def copy_in(self, buffer: CudaBuffer, data: npt.NDArray[np.uint8], *, offset: int = 0) -> None:
        # It waits on the way in too: pinned memory is read in place, after CUDA's call has returned.
        self._finish_copy(self._queue_copy(buffer, data, offset, inward=True))

    def copy_out(self, data: npt.NDArray[np.uint8], buffer: CudaBuffer, *, offset: int = 0) -> None:
        self._finish_copy(self._queue_copy(buffer, data, offset, inward=False))

    def start_copy_in(
        self, buffer: CudaBuffer, data: npt.NDArray[np.uint8], *, offset: int = 0
    ) -> Callable[[], None]:
        return self._waiter(self._queue_copy(buffer, data, offset, inward=True), data)

    def start_copy_out(
        self, data: npt.NDArray[np.uint8], buffer: CudaBuffer, *, offset: int = 0
    ) -> Callable[[], None]:
        return self._waiter(self._queue_copy(buffer, data, offset, inward=False), data)

    def overlap_copy_in(
        self, buffer: CudaBuffer, data: npt.NDArray[np.uint8], *, offset: int = 0
    ) -> Callable[[], None]:
        stream = self._queue_copy(buffer, data, offset, inward=True, overlaps=True)
        return self._waiter(stream, (buffer, data), follower=cupy.cuda.get_current_stream(self.index))

    def overlap_copy_out(
        self, data: npt.NDArray[np.uint8], buffer: CudaBuffer, *, offset: int = 0
    ) -> Callable[[], None]:
        return self._waiter(
            self._queue_copy(buffer, data, offset, inward=False, overlaps=True), (buffer, data)
        )

    @functools.cached_property
    def _copy_streams(self) -> tuple[Stream, Stream]:
        """For uploads and for downloads. A blocking stream would wait for the default one's kernels."""
        with cupy.cuda.Device(self.index):
            return Stream(non_blocking=True), Stream(non_blocking=True)

    def _queue_copy(
        self,
        memory: CudaBuffer,
        data: npt.NDArray[np.uint8],
        offset: int,
        *,
        inward: bool,
        overlaps: bool = False,
    ) -> Stream:
        """Gives the stream that it went to."""
        runtime, here, there = cupy.cuda.runtime, data.ctypes.data, memory.address + offset
        ends = (there, here) if inward else (here, there)
        direction = runtime.memcpyHostToDevice if inward else runtime.memcpyDeviceToHost
        try:
            stream = current = self._claim([memory])
            is_refused = is_capturing(current)
            if overlaps and not is_refused:
                stream = self._copy_streams[not inward]
                if not inward:
                    stream.wait_event(current.record(Event(disable_timing=True)))
            if not is_refused:
                runtime.memcpyAsync(*ends, data.nbytes, direction, stream.ptr)
        except RuntimeError as error:
            raise self._failure("copy an array", error) from error
        if is_refused:
            raise DeviceError(
                f"{self.name} cannot copy to or from the host while its stream is being captured into a graph, "
                "as nothing could wait for the copy. Copy before the capture or after it."
            )
        return stream

    def _waiter(self, stream: Stream, memory: object, follower: Stream | None = None) -> Callable[[], None]:
        """For the copy that was just queued. Later work on `follower` waits for it too."""
        try:
            event = stream.record(Event(disable_timing=True))
            if follower is not None:
                follower.wait_event(event)
            # The caller may drop both it and the function, and CuPy would then lend the memory again at once.
            self._traffic.hold(memory, event)
            # This asks about the event, which also makes a driver that batches work submit it.
            self._traffic.release()
        except RuntimeError as error:
            raise self._failure("copy an array", error) from error
        return functools.partial(self._finish_copy, event)

    def _finish_copy(self, stream_or_event: Stream | Event) -> None:
        cards.refuse_after_fork()
        try:
            with beside_any_capture():
                stream_or_event.synchronize()
        except RuntimeError as error:
            raise self._failure("copy an array", error) from error

    def load(self, binary: bytes, names: Sequence[str]) -> Sequence[CudaKernel]:
        driver = cupy.cuda.driver
        try:
            module, shared = Module(), shared_memory.recorded_in(binary)
            with beside_any_capture():
                module.load(binary)
                functions = {
                    name: module.get_function(shared_memory.symbol(name, shared.get(name, 0)))
                    for name in names
                }
            limit = driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
            for name, function in functions.items():
                if name in shared:
                    self._allow_shared_memory(name, function, shared[name])
            return [
                CudaKernel(name, function, driver.funcGetAttribute(limit, function.ptr), shared.get(name, 0))
                for name, function in functions.items()
            ]
        except DeviceError:
            raise
        except RuntimeError as error:
            if getattr(error, "status", None) == _NO_BINARY_FOR_GPU:
                raise DeviceError(
                    f"{self.name} ({self._card.facts.model}) cannot run {', '.join(names)}, compiled for "
                    f"another architecture. Leave -arch out of the target, or give -arch={self._card.arch}."
                ) from error
            raise self._failure(f"load {', '.join(names)}", error) from error

    def _allow_shared_memory(self, name: str, function: cupy.cuda.Function, nbytes: int) -> None:
        most = cupy.cuda.runtime.getDeviceProperties(self.index)["sharedMemPerBlockOptin"]
        if nbytes > most:
            raise DeviceError(
                f"The kernel {name!r} needs {nbytes:,} bytes of shared memory, and {self.name} "
                f"({self._card.facts.model}) has {most:,}. Use smaller tiles."
            )
        driver = cupy.cuda.driver
        driver.funcSetAttribute(function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes)

    def launch(
        self,
        kernel: CudaKernel,
        arguments: Sequence[View | np.generic],
        *,
        grid: tuple[int, int, int] = (1, 1, 1),
        block: tuple[int, int, int] = (1, 1, 1),
    ) -> None:
        # CuPy would raise a size of 0 to 1, and run a block that nobody asked for.
        if 0 in grid:
            if self._recording.calls is not None:  # It keeps its number, for `amend`.
                self._recording.calls.append(graphs.KernelNode(kernel.function, grid, block, []))
            return
        if math.prod(block) > kernel.max_threads:
            raise DeviceError(
                f"The kernel {kernel.name!r} was launched with {math.prod(block)} threads in a block, and "
                f"{self.name} allows it {kernel.max_threads}. Bind fewer threads, or give the target "
                f"-max_num_threads={kernel.max_threads}."
            )
        values: list[int | np.generic] = []
        used = []
        for argument in arguments:
            if isinstance(argument, View):
                used.append(argument.buffer)
                # CuPy passes a Python integer as 64 bits, which is all that a pointer is.
                values.append(argument.buffer.address + argument.offset * argument.dtype.itemsize)
            else:
                values.append(argument)
        if (calls := self._recording.calls) is not None:
            calls.append(graphs.KernelNode(kernel.function, grid, block, values, kernel.shared_bytes))
            return
        try:
            # Held across the launch, so that no other thread marks this stream before the kernel is on it.
            with self._traffic.lock:
                kernel.function(grid, block, values, kernel.shared_bytes, self._claim(used, kernel))
        except RuntimeError as error:
            raise self._failure(f"launch {kernel.name!r} on {grid} blocks of {block}", error) from error

    def record(self, work: Callable[[], None]) -> Callable[[], None] | None:
        try:
            if is_capturing(cupy.cuda.get_current_stream(self.index)):
                return None
        except RuntimeError as error:
            raise self._failure("record a graph", error) from error
        # Listed first, so that the capture is brief, runs no code of the caller's, and claims no buffer.
        calls = self._listed(work)
        try:
            with self._traffic.capture_lock:
                recording = graphs.capture(calls)
        except RuntimeError as error:
            raise self._failure(f"record a graph of {len(calls)} launches", error) from error
        return None if recording is None else functools.partial(self._replay, recording)

    def amend(self, replay: Callable[[], None], start: int, work: Callable[[], None]) -> bool:
        assert isinstance(replay, functools.partial)
        recording: graphs.Recording = replay.args[0]
        calls = self._listed(work)
        with self._traffic.lock, beside_any_capture():
            return recording.amend(start, calls)

    def _listed(self, work: Callable[[], None]) -> list[graphs.KernelNode]:
        calls: list[graphs.KernelNode] = []
        enclosing, self._recording.calls = self._recording.calls, calls
        try:
            work()
        finally:
            self._recording.calls = enclosing
        return calls

    def _replay(self, recording: graphs.Recording) -> None:
        stream, calls = cupy.cuda.get_current_stream(self.index), recording.calls
        try:
            if is_capturing(stream):
                self._traffic.retained.add(stream, [calls])
                graphs.queue(calls, stream)  # The launch of a graph cannot be captured into another.
            else:
                # Threads may share a recording, and CUDA's graphs are not safe for that.
                with self._traffic.lock:
                    recording.graph.launch(stream)
        except RuntimeError as error:
            raise self._failure(f"replay a graph of {len(calls)} launches", error) from error

    def synchronize(self) -> None:
        try:
            self._traffic.wait_for_all()
            self._traffic.release(wait=True)
        except RuntimeError as error:
            raise self._failure("finish its work", error) from error

    def wrap(self, view: View) -> cupy.ndarray:
        cards.refuse_after_fork()
        memory, itemsize = view.buffer, view.dtype.itemsize
        self._claim([memory])
        lent = LentMemory(memory.address, memory.size, view.owner, self.index)
        lent.memory = memory
        pointer = MemoryPointer(lent, view.offset * itemsize if view.size else 0)
        return cupy.ndarray(view.shape, view.dtype, pointer, tuple(step * itemsize for step in view.strides))

    def unwrap(self, array: object) -> View | None:
        if not isinstance(array, cupy.ndarray):
            return super().unwrap(array)
        pointer, dtype = array.data, array.dtype
        if pointer.device_id != self.index:
            return None
        address, itemsize = pointer.ptr, dtype.itemsize
        first, end = extent(array)
        # A misaligned or stray access leaves the card unusable for the rest of the process.
        if address % itemsize or any(step % itemsize for step in array.strides):
            raise DeviceError(
                f"This CuPy array's address and strides {array.strides} are not whole numbers of its "
                f"{itemsize}-byte elements, so a kernel cannot address them. Pass a copy of it."
            )
        block = pointer.mem
        if leaves(block, first, end):
            raise DeviceError(
                f"This CuPy array reaches from byte {first - block.ptr} to byte {end - block.ptr}, "
                f"outside its buffer of {block.size} bytes."
            )
        if isinstance(block, LentMemory) and (address - block.ptr) % itemsize == 0:
            memory = block.memory
        else:
            memory = CudaBuffer(self._traffic, pointer, first, end - first)
        strides = tuple(step // itemsize for step in array.strides)
        return View(self, memory, array.shape, dtype, strides, (address - memory.address) // itemsize, array)

    def locate(self, view: View) -> tuple[Hashable, int]:
        return self.name, view.buffer.address

    def lacks(self, requires: Sequence[str]) -> list[str]:
        return [arch for arch in requires if not self._card.runs(arch)]

    def ordered(self, views: Sequence[View]) -> contextlib.AbstractContextManager[object]:
        cards.refuse_after_fork()
        self._claim([view.buffer for view in views])
        if cupy.cuda.runtime.getDevice() == self.index:
            return _ALREADY_CURRENT
        selected: contextlib.AbstractContextManager[object] = cupy.cuda.Device(self.index)
        return selected

    def stream(self) -> Hashable:
        return key_of(cupy.cuda.get_current_stream(self.index))

    def _claim(self, buffers: Sequence[CudaBuffer], kernel: CudaKernel | None = None) -> Stream:
        """The current stream, made to wait for our work on the buffers. A graph that it is captured into keeps them."""
        stream = cupy.cuda.get_current_stream(self.index)
        key = key_of(stream)
        if buffers and is_capturing(stream):
            self._traffic.retained.add(stream, [*buffers, kernel])
        for memory in buffers:
            if memory.key != key:
                self._traffic.move(memory, stream, key)
            elif memory.stream is None:  # A user's array, on which this is our first work.
                memory.stream = stream
        return stream

    def _failure(self, action: str, error: Exception) -> DeviceError:
        return DeviceError(f"{self.name} could not {action}: {error}")


_devices: dict[int, CudaDevice] = {}


def device_at(index: int) -> CudaDevice:
    """The device of ``-index``, the same object each time."""
    cards.refuse_after_fork()
    return _devices.get(index) or _devices.setdefault(index, CudaDevice(index))


def device_of(array: cupy.ndarray) -> CudaDevice:
    """The device that the array lies on."""
    return device_at(array.data.device_id)
