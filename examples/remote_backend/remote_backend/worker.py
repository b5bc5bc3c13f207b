"""What stands for the hardware: a script that serves requests until its parent's pipe closes."""

import contextlib
import itertools
import marshal
import pickle
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

LANES = 1 << 14


class Pointer(NamedTuple):
    data: Any
    offset: Any

    def astype(self, dtype: Any) -> "Pointer":
        return Pointer(self.data.view(dtype), self.offset)

    def load(self, index: Any, mask: Any) -> Any:
        value = self.data.take(self.offset + index, mode="clip")  # An idle lane may hold any index.
        return value if mask.ndim == 0 and mask else np.where(mask, value, value.dtype.type(0))

    def store(self, index: Any, value: Any, on: Any) -> None:
        index = self.offset + index
        if on.ndim or value.ndim > index.ndim:
            index, value, on = np.broadcast_arrays(index, value, on)
            index, value = index[on], value[on]
        self.data[index] = value


def local(size: int, dtype: Any, lanes: Any) -> Pointer:
    offset = 0 if lanes is None else np.arange(len(lanes)) * size
    return Pointer(np.empty(size * np.size(offset), dtype), offset)


def batches(start: int, stop: int) -> Iterator[Any]:
    return (np.arange(first, min(first + LANES, stop)) for first in range(start, stop, LANES))


def trips(start: Any, stop: Any, on: Any) -> Iterator[tuple[Any, Any]]:
    """A serial loop, whose bounds may differ between lanes."""
    while np.count_nonzero(on := on & (start < stop)):
        yield start, on
        start = start + 1


def serve(held: dict[int, Any], number: int, request: list[Any]) -> Any:
    match request:
        case "allocate", nbytes:
            held[number] = np.empty(nbytes + -nbytes % 8, np.uint8)  # So that any type can view it.
        case "write", buffer, offset, data:
            held[buffer][offset : offset + data.size] = data
        case "read", buffer, offset, size:
            return held[buffer][offset : offset + size]
        case "load", binary, name:
            names = {
                "np": np,
                "inf": np.inf,
                "nan": np.nan,
                "local": local,
                "batches": batches,
                "trips": trips,
            }
            exec(marshal.loads(binary), names)
            held[number] = names[name]
        case "launch", kernel, arguments:
            held[kernel](*(Pointer(held[a[0]], a[1]) if isinstance(a, tuple) else a for a in arguments))
    return number


if __name__ == "__main__":
    held: dict[int, Any] = {}
    with contextlib.suppress(EOFError, BrokenPipeError), np.errstate(all="ignore"):
        for number in itertools.count():
            freed, *request = pickle.load(sys.stdin.buffer)
            for buffer in freed:
                del held[buffer]
            try:
                reply = serve(held, number, request)
            except Exception as error:
                reply = error
            pickle.dump(reply, sys.stdout.buffer)
            sys.stdout.buffer.flush()
