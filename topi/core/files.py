"""Reads a file into memory of our own, and writes one so that a failure leaves the old one whole."""

import concurrent.futures
import contextlib
import io
import os
import reprlib
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from genericfunc import ArgumentError
from targets.runtime.host import has_room
from topi.core.parallel import THREAD_BYTES
from topi.errors import ModuleFileError

_PART_BYTES = 4 << 20


def checked_path(path: object) -> str:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ArgumentError(f"Expected a path, not {reprlib.repr(path)}.")
    return text


def read_into(room: memoryview, file: io.BufferedReader, digest: Callable[[memoryview], object]) -> int:
    """Gives the count of bytes read. Another thread hands each part to `digest`, which hides the copy's cost."""
    filled = digested = 0
    has_helper = len(room) > _PART_BYTES and has_room(THREAD_BYTES)
    with concurrent.futures.ThreadPoolExecutor(1) as helper:
        while count := file.readinto(room[filled : filled + _PART_BYTES]):
            filled += count
            if has_helper:
                try:
                    helper.submit(digest, room[digested:filled])
                    digested = filled
                except RuntimeError:  # The system allows no more threads.
                    has_helper = False
    digest(room[digested:filled])
    return filled


@contextlib.contextmanager
def successor(part: Path, file: Path) -> Iterator[BinaryIO]:
    """Opens the new file `part`, which is to replace `file`. It is on the disk when the block ends."""
    with open(part, "xb") as stream:
        if file.exists():  # A private file stays private.
            part.chmod(stat.S_IMODE(file.stat().st_mode) | stat.S_IWUSR)
        yield stream
        stream.flush()
        os.fsync(stream.fileno())  # Some file systems admit only now that they are full.


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Opens an empty file, which takes the place of `path` only if all goes well."""
    file = Path(os.path.realpath(checked_path(path)))
    part = file.parent / f".{os.urandom(8).hex()}.part"
    try:
        if file.exists() and not file.is_file():
            raise ModuleFileError(f"{path} cannot be written: it is not a regular file.")
        with successor(part, file) as stream:
            yield stream
        os.replace(part, file)
    except OSError as error:
        raise ModuleFileError(f"{path} cannot be written: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            part.unlink()
