"""What ptxas says that each kernel needs, and how many of its blocks a multiprocessor then holds.

A cubin does not record spills. So the figures from ptxas's report follow it, where the driver does not look, and stay
with it in the kernel cache and in a saved module.
"""

import re
from collections.abc import Sequence

from targets import Occupancy, Resources
from targets.cuda import shared_memory

_MARK = b"\0resources:"
_FIGURES = (
    r"Used (\d+) registers",
    r"(\d+) bytes smem",
    r"(\d+) bytes (?:cumulative )?stack",
    r"(\d+) bytes spill stores",
)
_RECORD = re.compile(rb"^(\w+) (\d+) (\d+) (\d+) (\d+)$", re.MULTILINE)

_WARP = 32
_MULTIPROCESSORS = {
    (32, 16): (75,),
    (48, 16): (86, 87),
    (48, 24): (89, 110, 120, 121),
    (64, 32): (70, 72, 80, 90, 100, 103),
}
"""The architectures, by the most warps and the most blocks that a multiprocessor holds."""
_SCHEDULERS, _REGISTERS_OF_A_SCHEDULER, _REGISTER_UNIT = 4, 16384, 256


def with_report(cubin: bytes, log: str) -> bytes:
    """`log` is that of ``ptxas -v``."""
    lines = []
    for section in log.split("Compiling entry function '")[1:]:
        symbol, _, text = section.partition("'")
        figures = (max(map(int, re.findall(pattern, text)), default=0) for pattern in _FIGURES)
        lines.append(" ".join([symbol, *map(str, figures)]))
    return cubin + _MARK + "\n".join(lines).encode()


def recorded_in(binary: bytes, names: Sequence[str]) -> list[Resources]:
    """Nothing is known of a cubin that was saved without a report."""
    _, mark, report = binary.rpartition(_MARK)
    records = {symbol.decode(): figures for symbol, *figures in _RECORD.findall(report if mark else b"")}
    dynamic = shared_memory.recorded_in(binary)

    def of(name: str) -> Resources:
        if (figures := records.get(shared_memory.symbol(name, dynamic.get(name, 0)))) is None:
            return Resources()
        registers, static, stack, spills = map(int, figures)
        return Resources(
            registers=registers,
            shared_bytes=static + dynamic.get(name, 0),
            stack_bytes=stack,
            spill_bytes=spills,
        )

    return list(map(of, names))


def occupancy(arch: str, resources: Resources, threads: int) -> Occupancy | None:
    """By the rules of NVIDIA's occupancy calculator, with as much of the first cache as may be shared memory."""
    number = int(re.sub(r"\D", "", arch) or 0)
    most = next((most for most, numbers in _MULTIPROCESSORS.items() if number in numbers), None)
    if most is None or resources.registers is None or resources.shared_bytes is None:
        return None
    (most_warps, most_blocks), warps = most, -(-threads // _WARP)
    reserved, unit = (1024, 128) if number >= 80 else (0, 256)
    registers = _rounded_up(resources.registers * _WARP, _REGISTER_UNIT)
    shared = _rounded_up(resources.shared_bytes + reserved, unit)
    limits = {
        "threads": most_warps // warps,
        "blocks": most_blocks,
        "registers": _REGISTERS_OF_A_SCHEDULER // registers * _SCHEDULERS // warps,
        "shared memory": (shared_memory.most_for(arch) + reserved) // shared,
    }
    limit = min(limits, key=limits.__getitem__)
    return Occupancy(blocks=limits[limit], fraction=limits[limit] * warps / most_warps, limit=limit)


def _rounded_up(amount: int, unit: int) -> int:
    """To one unit at least."""
    return max(-(-amount // unit), 1) * unit
