"""Records of the generic calls made inside a `with trace():` block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from genericfunc import scope
from genericfunc.target import Target


@attrs.frozen
class GenericCall:
    """One call of a generic function."""

    name: str
    """The name of the generic function."""
    target: Target | None
    """The current target, if there is one."""
    key: str | None
    """The key of the override that ran, or None for the default."""
    implementation: Callable[..., Any]
    """What ran."""


@contextmanager
def trace() -> Iterator[list[GenericCall]]:
    """Collect a `GenericCall` for each generic call that this thread or task begins inside the block."""
    calls: list[GenericCall] = []
    scope.set_traces((*scope.active_traces(), calls))
    try:
        yield calls
    finally:
        scope.set_traces(tuple(other for other in scope.active_traces() if other is not calls))


def is_tracing() -> bool:
    """Say whether any trace is active. What `GenericFunc._bind` returns is cached apart for each answer."""
    return bool(scope.active_traces())


def record(call: GenericCall) -> None:
    """Append `call` to every active trace."""
    for calls in scope.active_traces():
        calls.append(call)
