"""Shared memory past 48 KB, which a kernel cannot declare: it asks for it when it is loaded and launched.

A cubin does not record how much of that a kernel needs, so we put the number in the name of a variable beside it.
"""

import re

MOST_STATIC = 48 << 10
_ARCHITECTURES = {64: (75,), 96: (70, 72), 99: (86, 89, 120, 121), 163: (80, 87), 227: (90, 100, 103, 110)}
"""By the kilobytes that a block may have."""
_RECORD = re.compile(rb"\0dynamic_shared_bytes_(\d+)_of_(\w+)(?=\0)")


def most_for(arch: str) -> int:
    """The bytes that a block may have on that architecture."""
    number = int(re.sub(r"\D", "", arch) or 0)
    return next((size << 10 for size, numbers in _ARCHITECTURES.items() if number in numbers), MOST_STATIC)


def record(kernel: str, nbytes: int) -> str:
    """The declaration that `recorded_in` finds."""
    return f"__device__ char dynamic_shared_bytes_{nbytes}_of_{kernel};"


def recorded_in(cubin: bytes) -> dict[str, int]:
    """The bytes of dynamic shared memory for each kernel that has some."""
    return {name.decode(): int(nbytes) for nbytes, name in _RECORD.findall(cubin)}
