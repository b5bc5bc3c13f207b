"""Takes the weights out of a model's file before protobuf reads it, which would hold two more copies of them."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from topi.onnx.files import File

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
"""Field numbers in ``ModelProto``, ``GraphProto`` and ``TensorProto``."""
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_LARGE, _LONGEST_VARINT = 1 << 16, 10

Weights = dict[int, npt.NDArray[np.uint8]]
"""The raw data of some initializers, by their places in the graph."""


class _MalformedError(Exception):
    pass


def without_weights(file: File) -> tuple[bytes, Weights]:
    """Of an open file. If that is malformed, it comes back whole, for protobuf to say why."""
    spans: list[tuple[int, int] | None] = []

    def slimmed(start: int, end: int, route: tuple[int, ...]) -> bytes:
        parts, kept = [], start
        for number, first, inner, last in _fields(file, start, end):
            if inner is None or number != route[0]:
                continue
            spans.extend([None] * (number == _INITIALIZER))
            if number == _RAW_DATA:  # Of a field that is repeated, the last counts.
                spans[-1] = (inner, last) if last - inner >= _LARGE else None
            if number == _GRAPH or last - inner >= _LARGE:
                parts.append(file.read(kept, first))
                kept = last
                if number != _RAW_DATA:
                    body = slimmed(inner, last, route[1:])
                    parts += [_encoded(number << 3 | _DELIMITED), _encoded(len(body)), body]
        return b"".join([*parts, file.read(kept, end)])

    try:
        slim = slimmed(0, file.size, (_GRAPH, _INITIALIZER, _RAW_DATA))
    except _MalformedError:
        return file.read(0, file.size), {}
    return slim, {place: file.array(*span) for place, span in enumerate(spans) if span}


def _fields(file: File, at: int, end: int) -> Iterator[tuple[int, int, int | None, int]]:
    """Each one's number, its start, the start of its bytes if it has a length, and its end."""
    while at < end:
        first, inner, head = at, None, file.read(at, min(at + 2 * _LONGEST_VARINT, end))
        tag, used = _decoded(head, 0)
        if tag & 7 == _VARINT:
            at += _decoded(head, used)[1]
        elif tag & 7 == _DELIMITED:
            length, used = _decoded(head, used)
            inner = at + used
            at = inner + length
        else:
            at += used + _FIXED_BYTES.get(tag & 7, end)
        if at > end or not tag >> 3:
            raise _MalformedError
        yield tag >> 3, first, inner, at


def _decoded(content: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(content[at : at + _LONGEST_VARINT]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise _MalformedError


def _encoded(value: int) -> bytes:
    groups = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(each | 128 for each in groups[:-1]), groups[-1]])
