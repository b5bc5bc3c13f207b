"""Loads a cubin by way of its PTX, and runs its kernels."""

import ctypes
import functools
import math
import struct
import time
from collections.abc import Sequence

import attrs

from tests.simulator import cards
from tests.simulator.abi import CudaError, Status, say
from tests.simulator.building import build
from tests.simulator.ptx import parser, translator
from tests.simulator.streams import Work

# The PTX and the source go after the cubin, and where they start goes in the spare bytes of the ELF header. So they
# follow the cubin through every cache and saved module.
_TAG, _TAG_AT, _LOCATOR = b"PTX", 9, struct.Struct("<3sI")
_SECONDS_TO_OPTIMISE_A_LINE = 5e-4
SMALL_LAUNCH = 1 << 16
"""With up to so many accesses, a sampled launch runs whole. Such ones compute the bounds and the indices of others."""


def keep_ptx(nvrtc) -> None:
    plain, create, sources = nvrtc.getCUBIN, nvrtc.createProgram, {}

    def with_source(source, *more):
        sources[program := create(source, *more)] = source
        return program

    def with_ptx(program):
        cubin = bytearray(plain(program) + b"\0")
        _LOCATOR.pack_into(cubin, _TAG_AT, _TAG, len(cubin))
        return bytes(cubin) + nvrtc.getPTX(program).rstrip(b"\0") + f"\0{sources[program]}\0".encode()

    nvrtc.getCUBIN, nvrtc.createProgram = with_ptx, with_source


class _Launch(ctypes.Structure):
    """As in kernel.h."""

    _fields_ = (
        *((name, ctypes.c_uint32 * 3) for name in ("grid", "block", "position")),
        ("dynamic_start", ctypes.c_uint32),
        ("shared_bytes", ctypes.c_uint32),
        ("is_counted", ctypes.c_uint32),
        ("globals", ctypes.c_uint64),
        ("bounds", ctypes.c_char_p),
        ("bound_count", ctypes.c_uint64),
        ("fault", ctypes.c_char * 256),
    )


class _Tally(ctypes.Structure):
    """As in kernel.h."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in ("lanes", "spent", "least", "widths"))


_Tallies = _Tally * 2 * 9


@functools.cache
def _scheduler() -> ctypes.CDLL:
    parts = ("threads", "matrices", "warpgroups", "copies", "traffic", "arithmetic")
    source = "".join(f'#include "{part}.c"\n' for part in parts)
    library = ctypes.CDLL(build(source, "-O2", "-fno-semantic-interposition"))
    library.run_blocks.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint64]
    return library


class Module:
    def __init__(self, image: int) -> None:
        tag, start = _LOCATOR.unpack(ctypes.string_at(image + _TAG_AT, _LOCATOR.size))
        if tag != _TAG:
            say("this cubin was compiled elsewhere, so its PTX is missing.")
            raise CudaError(Status.INVALID_IMAGE)
        ptx = ctypes.string_at(image + start)
        self.ptx, self.source = ptx.decode(), ctypes.string_at(image + start + len(ptx) + 1).decode()
        parsed, self.card = parser.parse(self.ptx), cards.current()
        if not self.card.runs(parsed.arch):
            raise CudaError(Status.NO_BINARY_FOR_GPU)
        self.translation = translator.translate(parsed)
        initial = bytes(self.translation.initial)
        self.globals = self.card.heap.allocate(len(initial)) if initial else 0
        ctypes.memmove(self.globals, initial, len(initial))
        self.code = Code(self.translation.source)

    @functools.cached_property
    def counted_code(self) -> "Code":
        return Code(translator.translate(parser.parse(self.ptx), is_counted=True).source)


class Code:
    """A module as C, which is compiled when it first runs."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._library: ctypes.CDLL | None = None
        self._allowance = 0.0
        """The seconds that it may still run unoptimised."""

    def run(self, symbol: str, parameters: ctypes.Array, blocks: range) -> None:
        """Most kernels take less time to run than to optimise, so one is optimised only once it has run that long."""
        scheduler = _scheduler()
        if self._allowance <= 0:
            is_first = self._library is None
            flags = ["-O0" if is_first else "-O2", "-Wl,--no-as-needed", scheduler._name]
            self._library = ctypes.CDLL(build(self._source, *flags))
            lines = self._source.count("\n")
            self._allowance = 0.05 + lines * _SECONDS_TO_OPTIMISE_A_LINE if is_first else math.inf
        start = time.thread_time()
        scheduler.run_blocks(self._library[symbol], parameters, blocks.start, blocks.stop)
        self._allowance -= time.thread_time() - start


@attrs.define(eq=False)
class Kernel:
    module: Module
    name: str
    entry: translator.Entry
    max_dynamic_bytes: int

    @property
    def max_threads(self) -> int:
        return self.entry.max_threads or cards.MAX_THREADS

    def prepare(
        self, grid: Sequence[int], block: Sequence[int], dynamic_bytes: int, given: Sequence[int]
    ) -> Work:
        """Takes the arguments, and the bounds of the arrays that are alive, as they are now."""
        sizes = zip((*grid, *block), (*cards.MAX_GRID, *cards.MAX_BLOCK), strict=True)
        fits = all(0 < size <= most for size, most in sizes) and math.prod(block) <= self.max_threads
        if not fits or dynamic_bytes > self.max_dynamic_bytes:
            raise CudaError(Status.INVALID_VALUE)
        fixed, bounds = self.entry.shared_bytes, self.module.card.heap.arrays.bounds
        start = fixed + -fixed % 1024
        shared_bytes = start + dynamic_bytes if dynamic_bytes else fixed
        launch = _Launch(
            grid,
            block,
            (0, 0, 0),
            start,
            shared_bytes,
            False,
            self.module.globals,
            bounds.tobytes(),
            len(bounds),
        )
        values = [ctypes.string_at(given[at], size) for at, size in enumerate(self.entry.parameter_sizes)]
        parameters = (ctypes.c_char_p * len(values))(*values)
        return lambda: self.run(launch, parameters)

    def run(self, launch: _Launch, parameters: ctypes.Array) -> None:
        self._run(self.module.code, launch, parameters, range(math.prod(launch.grid)))

    def sample(self, launch: _Launch, parameters: ctypes.Array, *, is_whole: bool) -> _Tallies:
        """Counts the block in the middle of the grid. The others run only if `is_whole`, or if they do little."""
        run, (x, y, z) = (
            functools.partial(self._run, self.module.counted_code, launch, parameters),
            launch.grid,
        )
        middle, tallies = x // 2 + x * (y // 2 + y * (z // 2)), _Tallies.in_dll(_scheduler(), "tallies")
        ctypes.memset(tallies, 0, ctypes.sizeof(tallies))
        if is_whole:
            run(range(middle))
        run(range(middle, middle + 1), is_counted=True)
        work = max(sum(tally.lanes for kind in tallies for tally in kind), math.prod(launch.block))
        if is_whole or work * x * y * z <= SMALL_LAUNCH:
            run(range(0 if is_whole else middle))
            run(range(middle + 1, x * y * z))
        return _Tallies.from_buffer_copy(tallies)

    def _run(
        self,
        code: Code,
        prepared: _Launch,
        parameters: ctypes.Array,
        blocks: range,
        *,
        is_counted: bool = False,
    ) -> None:
        launch = _Launch.in_dll(_scheduler(), "launch")
        ctypes.pointer(launch)[0] = prepared
        launch.is_counted, first = is_counted, blocks.start
        while first < blocks.stop and not launch.fault:
            some = range(first, min(first + 1 + first // 4, blocks.stop))
            code.run(self.entry.symbol, parameters, some)
            first = some.stop
        if launch.fault:
            say(f"{self.name}: {launch.fault.decode()}.")
            self.module.card.has_faulted = True
