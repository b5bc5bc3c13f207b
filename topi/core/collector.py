"""Keeps Python's cycle collector from walking a large graph again and again while that is being built."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_A_COLLECTION = 100_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raises the collector's first threshold for a while, unless the program has turned it off or raised it itself."""
    usual = gc.get_threshold()[0]
    if is_raised := 0 < usual < _OBJECTS_A_COLLECTION:
        gc.set_threshold(_OBJECTS_A_COLLECTION)
    try:
        yield
    finally:
        if is_raised and gc.get_threshold()[0] == _OBJECTS_A_COLLECTION:
            gc.set_threshold(usual)
