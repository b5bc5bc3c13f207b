"""Runs a stream of batches, each started before the one ahead of it is waited for."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from genericfunc import Error


class Started(NamedTuple):
    """A call that no longer needs the caller's inputs."""

    finish: Callable[[], object]
    """Gives its result."""
    abandon: Callable[[], None] | None = None
    """In place of `finish`, waits until its copies are over. None if `finish` has nothing to wait for."""


def finished(result: object) -> Started:
    return Started(lambda: result)


def in_turn(calls: Iterator[Started]) -> Generator[object, None, None]:
    """The result of each call. Taking one from `calls` starts it, so two are under way at most."""
    waiting: list[Started] = []
    try:
        while True:
            try:
                waiting.append(next(calls))
            except StopIteration:
                break
            except Exception:
                if waiting:  # The error belongs to a later batch than this one.
                    yield waiting.pop().finish()
                raise
            while len(waiting) > 1 or (waiting and waiting[0].abandon is None):
                yield waiting.pop(0).finish()
        if waiting:
            yield waiting.pop().finish()
    finally:
        for _, abandon in waiting:
            if abandon is not None:
                with contextlib.suppress(Error):  # Nobody asked for this batch's result.
                    abandon()
