"""Takes the weights out of a model's file before protobuf reads it, which would hold two more copies of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
"""Field numbers in ``ModelProto``, ``GraphProto`` and ``TensorProto``."""
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_LARGE = 1 << 16

Weights = dict[int, npt.NDArray[np.uint8]]
"""The raw data of some initializers, by their places in the graph."""


class _MalformedError(Exception):
    pass


def without_weights(content: Any, path: Path) -> tuple[Any, Weights]:
    """`content` maps the file. If that is malformed, it comes back whole, for protobuf to say why."""
    spans: list[tuple[int, int] | None] = []

    def slimmed(start: int, end: int, route: tuple[int, ...]) -> bytes:
        parts = []
        for number, first, inner, last in _fields(content, start, end):
            if inner is None or number != route[0]:
                parts.append(content[first:last])
            elif number != _RAW_DATA:
                spans.extend([None] * (number == _INITIALIZER))
                body = slimmed(inner, last, route[1:])
                parts += [_encoded(number << 3 | _DELIMITED), _encoded(len(body)), body]
            else:  # Of a field that is repeated, the last counts.
                spans[-1] = (inner, last - inner) if last - inner >= _LARGE else None
                parts += [] if spans[-1] else [content[first:last]]
        return b"".join(parts)

    try:
        slim = slimmed(0, len(content), (_GRAPH, _INITIALIZER, _RAW_DATA))
    except _MalformedError:
        return content, {}
    # Read, not mapped: people write over a model's file while they still use what they loaded from it.
    weights: Weights = {}
    with path.open("rb") as file:
        for place, span in ((place, span) for place, span in enumerate(spans) if span):
            file.seek(span[0])
            weights[place] = np.fromfile(file, np.uint8, span[1])
    return slim, weights


def _fields(content: Any, at: int, end: int) -> Iterator[tuple[int, int, int | None, int]]:
    """Each one's number, its start, the start of its bytes if it has a length, and its end."""
    while at < end:
        first, inner = at, None
        tag, at = _decoded(content, at, end)
        if tag & 7 == _VARINT:
            at = _decoded(content, at, end)[1]
        elif tag & 7 == _DELIMITED:
            length, inner = _decoded(content, at, end)
            at = inner + length
        else:
            at += _FIXED_BYTES.get(tag & 7, end)
        if at > end or not tag >> 3:
            raise _MalformedError
        yield tag >> 3, first, inner, at


def _decoded(content: Any, at: int, end: int) -> tuple[int, int]:
    value = 0
    for place in range(min(10, end - at)):
        value |= (content[at + place] & 127) << 7 * place
        if content[at + place] < 128:
            return value, at + place + 1
    raise _MalformedError


def _encoded(value: int) -> bytes:
    groups = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(each | 128 for each in groups[:-1]), groups[-1]])
