"""Shared memory past 48 KB, which a kernel cannot declare: it asks for it when it is loaded and launched.

A cubin does not record how much of that a kernel needs, so we put the number in the kernel's symbol. A release that
does not know of this then cannot find the kernel, where it would launch it with no shared memory.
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


def symbol(kernel: str, nbytes: int) -> str:
    """What the cubin calls a kernel with so much dynamic shared memory."""
    return f"dynamic_shared_bytes_{nbytes}_of_{kernel}" if nbytes else kernel


def recorded_in(cubin: bytes) -> dict[str, int]:
    """The bytes of dynamic shared memory for each kernel that has some."""
    return {name.decode(): int(nbytes) for nbytes, name in _RECORD.findall(cubin)}
