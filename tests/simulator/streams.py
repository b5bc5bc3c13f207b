"""Streams, events and captures. Work is as late as CUDA's rules allow: it runs only when something waits for it."""

import collections
import ctypes
import enum
import functools
import itertools
import threading
from collections.abc import Callable

import attrs

from tests.simulator.abi import CudaError, Status

Work = Callable[[], object]
_PATIENCE = 100
"""How often a stream answers that it is busy before it does the work, so that polling ends."""


class Mode(enum.IntEnum):
    """Whose unsafe calls, such as allocating and asking about events, a capture forbids."""

    GLOBAL = 0
    THREAD_LOCAL = 1
    RELAXED = 2


@attrs.define(eq=False)
class Capture:
    mode: Mode
    thread: int = attrs.Factory(threading.get_ident)
    work: list[Work] = attrs.Factory(list)
    last_node: ctypes.c_uint64 = attrs.Factory(ctypes.c_uint64)
    """Where a caller is shown it. A node's handle is its place in `work`, from 1."""
    is_invalid: bool = False
    number: int = attrs.Factory(itertools.count(1).__next__)
    destructors: list[Work] = attrs.Factory(list)
    """Of its user objects."""
    references: int = 1
    """The graph, and each executable one that was made from it."""

    def invalidate(self, status: Status) -> CudaError:
        self.is_invalid = True
        return CudaError(status)

    def forbids(self, mode: Mode) -> bool:
        """Unsafe calls, to the calling thread, if that is in this mode."""
        if self.thread == threading.get_ident():
            return Mode.RELAXED not in (mode, self.mode)
        return mode == self.mode == Mode.GLOBAL


class Stream:
    def __init__(self, peers: list["Stream"], *, is_blocking: bool = True) -> None:
        self.peers = peers
        """The streams of its card, with the default one first."""
        self.is_blocking = is_blocking
        self.capture: Capture | None = None
        self.is_destroyed = False
        self.pending: collections.deque[Work] = collections.deque()
        self._finished = self._polls = 0
        peers[:] = [*(peer for peer in peers if peer.pending or not peer.is_destroyed), self]

    @property
    def end(self) -> int:
        """A mark, for all that was queued so far."""
        return self._finished + len(self.pending)

    def joined(self) -> list["Stream"]:
        """The default stream waits for the blocking ones, and they for it."""
        default, *others = self.peers
        if self is default:
            return [peer for peer in others if peer.is_blocking]
        return [default] if self.is_blocking else []

    def add(self, work: Work) -> None:
        if self.capture:
            if self.capture.is_invalid:
                raise CudaError(Status.CAPTURE_INVALIDATED)
            self.capture.work.append(work)
            return
        for other in self.joined():
            if other.capture:
                raise other.capture.invalidate(Status.CAPTURE_IMPLICIT)
            if other.pending:
                self.pending.append(functools.partial(other.run, other.end))
        self.pending.append(work)

    def run(self, mark: int | None = None) -> None:
        for_now = self.end if mark is None else mark
        while self._finished < for_now:
            self._finished, self._polls = self._finished + 1, 0
            self.pending.popleft()()

    def mark(self) -> int:
        """The mark for a wait by the host, which a capture cannot have."""
        if self.capture:
            raise self.capture.invalidate(Status.CAPTURE_UNSUPPORTED)
        if any(peer.pending or peer.capture for peer in self.joined()):
            self.add(lambda: None)
        return self.end

    def poll(self, mark: int) -> None:
        if self._finished < mark:
            self._polls += 1
            if self._polls < _PATIENCE:
                raise CudaError(Status.NOT_READY)
            self.run(mark)


@attrs.define(eq=False)
class Event:
    stream: Stream
    mark: int = 0
    capture: Capture | None = None

    def record(self, stream: Stream) -> None:
        if stream.peers is not self.stream.peers:
            raise CudaError(Status.INVALID_HANDLE)
        self.stream, self.mark, self.capture = stream, 0 if stream.capture else stream.mark(), stream.capture

    def hold_back(self, stream: Stream) -> None:
        """Later work on `stream` waits for it. An event from a capture draws the stream into that."""
        if stream.capture and stream.capture is not self.capture:
            raise stream.capture.invalidate(Status.CAPTURE_ISOLATION)
        if self.capture is None:
            stream.add(functools.partial(self.stream.run, self.mark))
        elif self.stream.capture is self.capture:
            stream.capture = self.capture
        else:
            raise CudaError(Status.INVALID_VALUE)

    def check_outside_a_capture(self) -> None:
        if self.capture:
            raise self.capture.invalidate(Status.CAPTURED_EVENT)
