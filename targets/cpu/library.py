"""Loads a shared library from bytes, and unloads it when nothing refers to it."""

import _ctypes
import contextlib
import ctypes
import hashlib
import os
import sys
import tempfile
import weakref

from targets import DeviceError, OutOfMemoryError
from targets.runtime import has_room

# Linux 6.3 can be set to refuse executable memory files that do not ask for it; older ones refuse the flag.
_MFD_EXEC = 0x10
_LOADER_BYTES = 4 << 20


class Library:
    """Machine code in this process. Its addresses are good for as long as this object lives."""

    def __init__(self, binary: bytes) -> None:
        self._loaded = _open(binary)
        # At exit, a daemon thread may still be inside the code.
        weakref.finalize(self, _ctypes.dlclose, self._loaded._handle).atexit = False

    def address(self, name: str) -> int:
        try:
            return ctypes.addressof(ctypes.c_char.in_dll(self._loaded, name))
        except ValueError:
            raise DeviceError(f"The compiled code has no function named {name!r}.") from None


def _open(binary: bytes) -> ctypes.CDLL:
    # The loader gives back an old library when it is asked for a path that it has seen, and the names of
    # descriptors and temporary files come round again. So every path spells out the hash of its content.
    digest = hashlib.sha256(binary).digest()[:16]
    with contextlib.suppress(OSError):
        return _open_in_memory(binary, digest)
    try:
        return _open_in_file(binary, digest)
    except OSError as error:
        if not has_room(len(binary) + _LOADER_BYTES):  # The loader's message does not say why it failed.
            raise OutOfMemoryError("The host has no room to load the compiled kernel.") from error
        raise DeviceError(
            f"The compiled kernel could not be loaded: {error}. If this system forbids running code from "
            "memory and from the temporary folder, set TMPDIR to a folder where it is allowed."
        ) from error


def _open_in_memory(binary: bytes, digest: bytes) -> ctypes.CDLL:
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        raise OSError("this system has no memory files")
    try:
        descriptor = os.memfd_create("genericfunc", os.MFD_CLOEXEC | _MFD_EXEC)
    except OSError:
        descriptor = os.memfd_create("genericfunc", os.MFD_CLOEXEC)
    with open(descriptor, "wb") as file:
        file.write(binary)
        file.flush()
        # Both "./" and ".//" lead nowhere, so they can stand for the bits.
        detour = "".join("./" if bit == "0" else ".//" for bit in f"{int.from_bytes(digest):b}")
        return ctypes.CDLL(f"/proc/self/fd/{detour}{descriptor}")


def _open_in_file(binary: bytes, digest: bytes) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix=f"genericfunc-{digest.hex()}-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name)
