"""Counts what a call would cost a card: its launches, their resources, and one block's traffic in each."""

import collections
import math
from collections.abc import Callable, Mapping
from unittest import mock

import attrs

from genericfunc import Target
from targets import Occupancy, Resources, cache
from targets.backend import ask, get_compiler
from targets.cuda import shared_memory
from tests.simulator import abi, cards, kernels
from tests.simulator.ptx.counted import KINDS

_CALLS = {
    "launches": ("cuLaunchKernel",),
    "graph launches": ("cudaGraphLaunch",),
    "allocations": ("cudaMalloc", "cudaHostAlloc"),
    "copies": ("cudaMemcpyAsync", "cudaMemcpy"),
    "fills": ("cudaMemsetAsync", "cudaMemset"),
    "waits": ("cudaDeviceSynchronize", "cudaStreamSynchronize", "cudaEventSynchronize"),
}


@attrs.frozen
class Traffic:
    """In 32-byte sectors of global memory, or in passes over shared memory. Each request of a warp counts alone."""

    spent: int = 0
    least: int = 0
    """What the same requests would cost if they were coalesced and had no bank conflicts."""
    widths: frozenset[int] = frozenset()
    """The bytes of one lane's accesses."""

    @property
    def ratio(self) -> float:
        return self.spent / self.least if self.least else 1.0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.spent + other.spent, self.least + other.least, self.widths | other.widths)


@attrs.frozen
class CountedLaunch:
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    resources: Resources
    occupancy: Occupancy | None
    instructions: frozenset[str]
    """Which of ``mma``, ``wgmma``, ``ldmatrix``, ``cp.async``, ``dp4a``, ``shfl`` and ``atom`` the block ran."""
    traffic: Mapping[str, Traffic] = attrs.field(hash=False)
    """Of the sampled block, by instruction and memory: ``ld.global``, ``st.shared``, ``cp.async.global`` and so on."""
    source: str = attrs.field(repr=False)
    ptx: str = attrs.field(repr=False)

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def sectors(self) -> Traffic:
        return sum((each for name, each in self.traffic.items() if name.endswith(".global")), Traffic())

    @property
    def passes(self) -> Traffic:
        return sum((each for name, each in self.traffic.items() if name.endswith(".shared")), Traffic())


@attrs.frozen
class Counts:
    launches: list[CountedLaunch]
    """The kernels that ran, in order, whether alone or in a graph."""
    calls: collections.Counter[str]
    """Of CUDA: "launches", "graph launches", "allocations", "copies", "fills" and "waits"."""


def count(work: Callable[[], object], *, whole: bool = False) -> Counts:
    """Calls `work`, and counts the block in the middle of each launch.

    Only that block runs unless the launch is small, so the results are wrong. With `whole`, all do: that is for work
    in which one launch makes the addresses of another, such as a sort.
    """
    samples = []

    def run(kernel, launch, parameters):
        tallies = kernel.sample(launch, parameters, is_whole=whole)
        samples.append((kernel, tuple(launch.grid), tuple(launch.block), tallies))

    calls = _watch(work, run)
    return Counts([_counted(*sample) for sample in samples], calls)


def calls_of(work: Callable[[], object]) -> collections.Counter[str]:
    """Only the `calls`, which is quick, as no kernel runs."""
    return _watch(work, lambda *_: None)


def _watch(work: Callable[[], object], run: Callable[..., None]) -> collections.Counter[str]:
    calls = collections.Counter()

    def watched(label, function):
        return lambda *arguments: (calls.update([label]), function(*arguments))

    watchers = {
        name: watched(label, abi.FUNCTIONS[name]) for label, names in _CALLS.items() for name in names
    }
    _finish()
    with mock.patch.object(kernels.Kernel, "run", run), mock.patch.dict(abi.FUNCTIONS, watchers):
        try:
            result = work()  # noqa: F841 - Kept until its kernels have run.
        finally:
            _finish()
    return calls


def _finish() -> None:
    with abi.exclusively():
        for card in cards.CARDS:
            card.run_all()
        if faulted := [card for card in cards.CARDS if card.has_faulted]:
            for card in faulted:
                card.has_faulted = False
            raise RuntimeError(
                "A kernel faulted. If it reads what other blocks write, count with whole=True."
            )


def _counted(kernel: kernels.Kernel, grid, block, tallies) -> CountedLaunch:
    traffic, used, module = {}, set(), kernel.module
    for kind, spaces in zip(KINDS, tallies, strict=True):
        for space, tally in zip(("global", "shared"), spaces, strict=True):
            if tally.lanes and kind not in ("ld", "st"):
                used.add(kind)
            if tally.least:
                widths = frozenset(1 << power for power in range(6) if tally.widths >> power & 1)
                traffic[f"{kind}.{space}"] = Traffic(tally.spent, tally.least, widths)
    name, resources, occupancy = kernel.name, Resources(), None
    if "#include" not in module.source:  # Else it is one of CuPy's own.
        compiler = ask(get_compiler, Target(f"cuda -index={cards.CARDS.index(module.card)}"))
        binary = cache.compiled(compiler, module.source, counted=False)
        names = {shared_memory.symbol(*each): each[0] for each in shared_memory.recorded_in(binary).items()}
        (resources,) = compiler.resources(binary, [name := names.get(name, name)])
        occupancy = compiler.occupancy(resources, math.prod(block))
    return CountedLaunch(
        name, grid, block, resources, occupancy, frozenset(used), traffic, module.source, module.ptx
    )
