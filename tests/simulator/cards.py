"""The simulated cards: what each says of itself, and what it holds. The second is small and of another kind."""

import os
import re
import threading

import attrs

from tests.simulator.abi import CudaError, Status
from tests.simulator.memory import Heap
from tests.simulator.streams import Mode, Stream

MAX_THREADS, MAX_BLOCK, MAX_GRID = 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535)
STATIC_SHARED_BYTES = 48 << 10


@attrs.define(eq=False)
class Card:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    cache_bytes: int
    opt_in_shared_bytes: int
    heap: Heap
    streams: list[Stream] = attrs.Factory(list)
    has_faulted: bool = False

    def __attrs_post_init__(self) -> None:
        Stream(self.streams)

    def properties(self) -> dict[str, object]:
        """By the names in `cudaDeviceProp`."""
        return {
            "name": self.name.encode().ljust(256, b"\0"),
            "major": self.capability[0],
            "minor": self.capability[1],
            "multiProcessorCount": self.multiprocessors,
            "l2CacheSize": self.cache_bytes,
            "totalGlobalMem": self.heap.capacity,
            "warpSize": 32,
            "maxThreadsPerBlock": MAX_THREADS,
            "maxThreadsDim": list(MAX_BLOCK),
            "maxGridSize": list(MAX_GRID),
            "regsPerBlock": 65536,
            "sharedMemPerBlock": STATIC_SHARED_BYTES,
            "sharedMemPerBlockOptin": self.opt_in_shared_bytes,
        }

    def attributes(self) -> dict[str, int]:
        """By the names in `cudaDeviceAttr`, less their prefix. All others are 0."""
        return {
            "ComputeCapabilityMajor": self.capability[0],
            "ComputeCapabilityMinor": self.capability[1],
            "MultiProcessorCount": self.multiprocessors,
            "L2CacheSize": self.cache_bytes,
            "WarpSize": 32,
            "MaxThreadsPerBlock": MAX_THREADS,
            "MaxSharedMemoryPerBlock": STATIC_SHARED_BYTES,
            "MaxSharedMemoryPerBlockOptin": self.opt_in_shared_bytes,
            "UnifiedAddressing": 1,
            **{f"MaxBlockDim{axis}": size for axis, size in zip("XYZ", MAX_BLOCK, strict=True)},
            **{f"MaxGridDim{axis}": size for axis, size in zip("XYZ", MAX_GRID, strict=True)},
        }

    def runs(self, arch: str) -> bool:
        major, minor, suffix = re.fullmatch(r"sm_(\d+)(\d)(\w?)", arch).groups()
        lowest = self.capability[1] if suffix == "a" else 0
        return int(major) == self.capability[0] and lowest <= int(minor) <= self.capability[1]

    def run_all(self) -> None:
        for stream in list(self.streams):
            stream.run()

    def report_fault(self) -> None:
        """Once only. On a real card every later call fails too, which here would fail every later test."""
        if self.has_faulted:
            self.has_faulted = False
            raise CudaError(Status.ILLEGAL_ADDRESS)


CARDS = [
    Card("Simulator of an H100", (9, 0), 132, 50 << 20, 227 << 10, Heap(8 << 30)),
    Card("Simulator of an L4", (8, 9), 58, 48 << 20, 99 << 10, Heap(64 << 20)),
]
PINNED = Heap(8 << 30)


class _ThisThread(threading.local):
    index = 0
    mode = Mode.GLOBAL

    def __init__(self) -> None:
        self.streams: dict[Card, Stream] = {}


this_thread = _ThisThread()
_owner: int | None = None


def visible() -> list[Card]:
    """All of them, unless the usual setting hides all. It starts CUDA, which a forked child then cannot use."""
    global _owner
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        raise CudaError(Status.NO_DEVICE)
    _owner = _owner or os.getpid()
    if _owner != os.getpid():
        raise CudaError(Status.NOT_INITIALISED)
    return CARDS


def card_at(index: int) -> Card:
    if not 0 <= index < len(visible()):
        raise CudaError(Status.INVALID_DEVICE)
    return CARDS[index]


def current() -> Card:
    return card_at(this_thread.index)


def card_of(stream: Stream) -> Card:
    return next(card for card in CARDS if card.streams is stream.peers)


def holder_of(address: int) -> Card | None:
    return next((card for card in CARDS if card.heap.blocks.holds(address)), None)


def check_unsafe_call() -> None:
    for stream in (stream for card in CARDS for stream in card.streams):
        if stream.capture and stream.capture.forbids(this_thread.mode):
            raise stream.capture.invalidate(Status.CAPTURE_UNSUPPORTED)
