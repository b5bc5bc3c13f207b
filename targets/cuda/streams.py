"""Keeps work in order, and memory alive, when a buffer passes between CUDA streams.

CuPy's pool hands a freed block straight to the next allocation on the stream that it came from, without
waiting for any other stream that may still be using it.
"""

import collections
import threading

import cupy
from cupy.cuda import Event, MemoryPointer, Stream

from targets.cuda.captures import Retained, beside_any_capture, is_capturing

_DEFAULT_STREAM, _PER_THREAD_STREAM = 0, 2
_WOULD_JOIN_A_CAPTURE = 906


def key_of(stream: Stream) -> int:
    """Tells streams apart. The per-thread stream has one handle, and is another stream in each thread."""
    handle: int = stream.ptr
    return -threading.get_ident() if handle == _PER_THREAD_STREAM else handle


def _is_part_of_a_capture(stream: Stream) -> bool:
    """Also true of the default stream while a blocking one is captured, when CUDA answers with an error."""
    try:
        return bool(stream.is_capturing())
    except RuntimeError as error:
        if getattr(error, "status", None) == _WOULD_JOIN_A_CAPTURE:
            return True
        raise


class CudaBuffer:
    """The device's buffer: an address, and the stream whose work ends after all of ours on it."""

    __slots__ = ("address", "home", "key", "pointer", "size", "stream", "traffic")

    def __init__(
        self,
        traffic: "StreamTracker",
        pointer: MemoryPointer,
        address: int,
        size: int,
        home: Stream | None = None,
    ) -> None:
        self.traffic = traffic
        self.pointer = pointer
        """It owns the bytes."""
        self.address = address
        self.size = size
        self.stream = home
        self.key = self.home = _DEFAULT_STREAM if home is None else key_of(home)
        """Of the last stream and of the allocating one. A user's own array is taken to be from the default."""

    def __del__(self) -> None:
        # No CUDA call here: a collection can come in any thread, and in the middle of a graph capture.
        if self.key != self.home:
            self.traffic.strays.append((self.pointer, self.stream, self.key))
        self.traffic.last_streams.pop(id(self), None)


class StreamTracker:
    """The buffers of one card that have changed streams."""

    def __init__(self, index: int) -> None:
        self._index = index
        self.lock = threading.RLock()
        self.capture_lock = threading.RLock()
        """Held while we capture a graph, and while we wait for the whole card, which CUDA forbids during that."""
        self.strays: collections.deque[tuple[MemoryPointer, Stream, int]] = collections.deque()
        """Blocks that were dropped while away from their own stream, with the stream that they were on."""
        self.last_streams: dict[int, Stream] = {}
        """By the identity of each buffer that has moved. A stream that only a buffer kept could be collected in the
        same cycle, and CuPy would destroy it just as it was needed."""
        self.retained = Retained()
        self._held: list[tuple[object, Event]] = []
        """Strays, and the host memory of copies, that wait for an event."""

    def move(self, memory: CudaBuffer, stream: Stream, key: int) -> None:
        """Later work on `stream` waits for ours on `memory`."""
        with self.lock:
            if memory.stream is not None:
                with cupy.cuda.Device(self._index):
                    # A graph cannot wait for work outside it: its maker orders it and keeps its memory.
                    if stream.is_capturing():
                        return
                    stream.wait_event(self._mark(memory.stream, memory.key))
            memory.stream, memory.key = stream, key
            self.last_streams[id(memory)] = stream

    def hold(self, owner: object, event: Event) -> None:
        """Keeps `owner` alive until a `release` finds that `event` is over."""
        with self.lock:
            self._held.append((owner, event))

    def release(self, *, wait: bool = False) -> None:
        """Lets the pool have the strays whose work is over. The card must be the current one."""
        self.retained.release()
        if not self.strays and not self._held:
            return
        with self.lock:
            is_captured = is_capturing(cupy.cuda.get_current_stream(self._index))
            for _ in range(len(self.strays)):
                pointer, stream, key = stray = self.strays.popleft()
                # Marking another thread's own stream waits for the whole card, which no capture survives.
                if _is_part_of_a_capture(stream) or (is_captured and key != key_of(stream)):
                    self.strays.append(stray)
                else:
                    self._held.append((pointer, self._mark(stream, key)))
            events = [event for _, event in self._held]
        with beside_any_capture():
            if wait:
                for event in events:
                    event.synchronize()
            with self.lock:
                self._held = [(pointer, event) for pointer, event in self._held if not event.done]

    def wait_for_all(self) -> None:
        """The card must be the current one."""
        with self.capture_lock:
            cupy.cuda.runtime.deviceSynchronize()

    def _mark(self, stream: Stream, key: int) -> Event:
        """An event for all that was queued on the stream so far."""
        if key != key_of(stream):
            self.wait_for_all()  # Another thread's own stream cannot be named from this one.
        return stream.record(Event(disable_timing=True))
