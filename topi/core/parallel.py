"""Shares work that does not hold the GIL, such as reading, hashing and copying, between threads."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

from targets.cpu import hardware
from targets.runtime.host import has_room

Item = TypeVar("Item")
Result = TypeVar("Result")

THREAD_BYTES = 32 << 20
"""The room that a new thread needs. Python waits for ever for one that has no memory to begin."""
_MOST_THREADS = 8  # More only wait for memory.


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """``list(map(function, items))``. This thread takes part, and does it all if no other can start."""
    waiting, results = collections.deque(enumerate(items)), dict[int, Result]()

    def work() -> None:
        try:
            while True:
                try:
                    at, item = waiting.popleft()
                except IndexError:
                    return
                results[at] = function(item)
        finally:
            waiting.clear()  # After an error or Ctrl-C, the others stop too.

    count = min(len(items), hardware.usable_cores(), _MOST_THREADS) - 1
    started: list[futures.Future[None]] = []
    with futures.ThreadPoolExecutor(max(count, 1)) as helpers:
        with contextlib.suppress(RuntimeError):  # The system allows no more threads.
            while len(started) < count and has_room(THREAD_BYTES):
                started.append(helpers.submit(work))
        work()
    for helper in started:
        helper.result()
    return [results[at] for at in range(len(items))]
