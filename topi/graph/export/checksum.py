"""The checksum of a saved module, which docs/formats.md defines, and a copy of a file that comes with its own."""

import hashlib
import io
import os
import zlib
from collections.abc import Iterable, Sequence

from topi.core.files import read_into
from topi.core.parallel import side_by_side

Bytes = bytes | memoryview

_PART_BYTES = 4 << 20


def checksum(preamble: bytes, pieces: Iterable[Bytes], *, in_parts: bool) -> bytes:
    """`in_parts`, each part after the first counts by its CRC, which is quicker and which threads can share."""
    if not in_parts:
        return _digest([preamble, *pieces])
    first, *others = _parts(pieces)
    return _digest([preamble, *first, *side_by_side(_crc, others)])


def copy(preamble: bytes, room: memoryview, file: io.BufferedReader, *, in_parts: bool) -> tuple[int, bytes]:
    """Reads the rest of `file` into `room`. Gives the count of bytes, and the checksum of that very copy."""
    if not in_parts:
        whole = hashlib.sha256(preamble)
        return read_into(room, file, whole.update), whole.digest()
    offset = file.tell()

    def read(start: int) -> tuple[int, Bytes]:
        part, done = room[start : start + _PART_BYTES], 0
        while done < len(part) and (count := os.preadv(file.fileno(), [part[done:]], offset + start + done)):
            done += count
        return done, _crc([part[:done]]) if start else part[:done]

    parts = side_by_side(read, range(0, len(room), _PART_BYTES))
    return sum(count for count, _ in parts), _digest([preamble, *(piece for _, piece in parts)])


def _digest(pieces: Sequence[Bytes]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _crc(pieces: Sequence[Bytes]) -> bytes:
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece, crc)
    return crc.to_bytes(4, "little")


def _parts(pieces: Iterable[Bytes]) -> list[list[memoryview]]:
    parts, free = [list[memoryview]()], _PART_BYTES
    for rest in (memoryview(piece) for piece in pieces):
        while len(rest) > free:
            parts[-1].append(rest[:free])
            parts.append([])
            rest, free = rest[free:], _PART_BYTES
        parts[-1].append(rest)
        free -= len(rest)
    return parts
