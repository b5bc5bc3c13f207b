"""Keeps compiled kernels, in memory and on disk, so that each is compiled once."""

import contextlib
import hashlib
import os
import re
import stat
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import TypeVar

import attrs

from genericfunc import Error
from targets import settings
from targets.backend import Compiler

MEMORY_BYTES = 32 << 20
DISK_BYTES = 256 << 20

# Each first digit of the key has an equal share of the disk, so a write weighs only a sixteenth of the files.
_SHARES = 16
# Charging small entries this much bounds the number of files too, and with it the cost of listing them.
_LEAST_CHARGE = 16 << 10
_ABANDONED_SECONDS = 3600
_FORMAT = "genericfunc kernel 1"
_CHECKSUM_BYTES = 32
# Only files with such names are ever removed.
_OURS = re.compile(r"[0-9a-f]{64}\.(kernel|[0-9a-f]{16}\.part)")

Key = TypeVar("Key")
Value = TypeVar("Value")


class CacheError(Error, OSError):
    """The disk cache could not be cleared."""


class CacheWarning(RuntimeWarning):
    """The disk cache cannot be used, so each process compiles its kernels again."""


@attrs.frozen
class Stats:
    """What this process has asked of the kernel cache."""

    compiles: int = 0
    """Kernels that a compiler was run for."""
    cache_hits: int = 0
    """Kernels that were found in memory or on disk."""


@attrs.frozen
class Usage:
    """What the disk cache holds."""

    entries: int = 0
    bytes: int = 0


_binaries: dict[tuple[Path, str], bytes] = {}
"""This process's own, by folder and key, with the most recently used last."""
_warned: set[Path] = set()
_counts = Counter[str]()
_turns = weakref.WeakValueDictionary[Hashable, "threading.RLock"]()
_lock = threading.RLock()


def _restart() -> None:
    """In a forked child, the threads that held the locks no longer exist."""
    global _lock
    _lock = threading.RLock()
    _turns.clear()
    _counts.clear()


os.register_at_fork(after_in_child=_restart)


def turn(key: Hashable) -> "threading.RLock":
    """The lock under which one thread makes what `key` names, while the others that need it wait."""
    with _lock:
        return _turns.setdefault(key, threading.RLock())


def keep(table: dict[Key, Value], key: Key, value: Value, limit: int) -> Value:
    """``table.setdefault``, dropping the oldest entries to stay within `limit`. It needs no lock."""
    if len(table) >= limit:
        for oldest in list(table)[: limit // 4]:
            table.pop(oldest, None)
    return table.setdefault(key, value)


def compiled(compiler: Compiler, source: str, *, counted: bool = True) -> bytes:
    """What `compiler` makes of `source`. Support code passes ``counted=False`` to stay out of `stats`."""
    key, folder = _key(compiler, source), location()
    with turn(key):
        found = _find(folder, key)
        binary = compiler.compile(source) if found is None else found
        with _lock:
            _counts["compiles" if found is None else "cache_hits"] += counted
            _binaries.pop((folder, key), None)
            _binaries[folder, key] = binary
            while sum(map(len, _binaries.values())) > MEMORY_BYTES:
                del _binaries[next(iter(_binaries))]
    if found is None:
        remember(key, binary)
    return binary


def _find(folder: Path, key: str) -> bytes | None:
    binary = _binaries.get((folder, key))
    return _read(folder, key) if binary is None else binary


def recalled(key: str) -> bytes | None:
    """What was remembered under this SHA-256 digest, if it is still on the disk and whole."""
    return _read(location(), key)


def remember(key: str, content: bytes) -> None:
    folder = location()
    try:
        _write(folder, key, content)
    except OSError as error:
        with _lock:
            if folder in _warned:
                return
            _warned.add(folder)
        warnings.warn(
            f"The kernel cache in {folder} cannot be used: {error.strerror or error}. Each process will compile "
            "its kernels again. Set GENERICFUNC_CACHE_DIR to a folder that only you can write.",
            CacheWarning,
            stacklevel=3,
        )


def holds(compiler: Compiler, source: str) -> bool:
    """Whether `compiled` would have nothing to compile."""
    return _find(location(), _key(compiler, source)) is not None


def _key(compiler: Compiler, source: str) -> str:
    # The repr keeps the fields apart, and is encodable whatever they hold.
    return hashlib.sha256(repr((_FORMAT, compiler.identity, source)).encode()).hexdigest()


def stats() -> Stats:
    """This process's `compiles` and `cache_hits` so far. A forked child starts from zero."""
    return Stats(_counts["compiles"], _counts["cache_hits"])


def location() -> Path:
    """The cache's folder, which may not exist yet. Kernels lie in its subfolder ``kernels``."""
    return settings.cache_dir()


def usage() -> Usage:
    """The number and size of the entries on disk; nothing, if the folder is missing or unusable."""
    try:
        with _opened(location()) as kernels:
            sizes = [status.st_size for name, status in _listing(kernels) if name.endswith(".kernel")]
    except OSError:
        return Usage()
    return Usage(len(sizes), sum(sizes))


def clear() -> None:
    """Forgets every kernel, in memory and on disk. Other files in the folder stay."""
    with _lock:
        _binaries.clear()
    try:
        with _opened(location()) as kernels:
            for name, _ in _listing(kernels):
                _remove(kernels, name)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise CacheError(
            f"The kernel cache in {location()} cannot be cleared: {error.strerror or error}. "
            "Check the folder's owner and permissions, or set GENERICFUNC_CACHE_DIR to another."
        ) from error


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    """The folder of kernels as a descriptor, so that it cannot be swapped between the check and the use."""
    kernels = os.open(folder / "kernels", os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_private(os.fstat(kernels)):
            raise PermissionError("another user owns its folder 'kernels' or can write there")
        yield kernels
    finally:
        os.close(kernels)


def _checksum(key: str, binary: bytes) -> bytes:
    """Covers the key, so that a sound entry under another's name is a miss too."""
    return hashlib.sha256(key.encode() + binary).digest()


def _read(folder: Path, key: str) -> bytes | None:
    try:
        with _opened(folder) as kernels:
            # Without O_NONBLOCK, a named pipe in the entry's place would hang the process.
            entry = os.open(f"{key}.kernel", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=kernels)
        try:
            status = os.fstat(entry)
            if not (stat.S_ISREG(status.st_mode) and _is_private(status)) or status.st_size > DISK_BYTES:
                return None
            content = os.read(entry, status.st_size)
            with contextlib.suppress(OSError):
                os.utime(entry)  # Eviction goes by this time. A read-only cache still serves.
        finally:
            os.close(entry)
    except OSError:
        return None
    checksum, binary = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return binary if checksum == _checksum(key, binary) else None


def _write(folder: Path, key: str, binary: bytes) -> None:
    content = _checksum(key, binary) + binary
    room = DISK_BYTES // _SHARES - max(len(content), _LEAST_CHARGE)
    if room < 0:
        return
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / "kernels").mkdir(mode=0o700, exist_ok=True)
    with _opened(folder) as kernels:
        _evict(kernels, key[0], room)
        part = f"{key}.{os.urandom(8).hex()}.part"
        try:
            # No fsync: what a power cut leaves half written fails its checksum.
            entry = os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=kernels)
            with open(entry, "wb") as file:
                file.write(content)
            with contextlib.suppress(FileNotFoundError):  # Another process has just cleared the cache.
                os.replace(part, f"{key}.kernel", src_dir_fd=kernels, dst_dir_fd=kernels)
        finally:
            _remove(kernels, part)


def _evict(kernels: int, digit: str, room: int) -> None:
    """Keeps the most recently used entries of one share that fit in `room` bytes."""
    for name, status in sorted(_listing(kernels, digit), key=lambda entry: -entry[1].st_mtime_ns):
        if name.endswith(".kernel"):
            room -= max(status.st_size, _LEAST_CHARGE)
            if room < 0:
                _remove(kernels, name)
        elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
            _remove(kernels, name)


def _listing(kernels: int, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    for name in os.listdir(kernels):
        if name.startswith(prefix) and _OURS.fullmatch(name):
            try:
                status = os.stat(name, dir_fd=kernels, follow_symlinks=False)
            except FileNotFoundError:
                continue
            if stat.S_ISREG(status.st_mode):
                yield name, status


def _remove(kernels: int, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=kernels)
