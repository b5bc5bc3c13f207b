"""The mode in which a call that no record serves is tuned before it runs."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from numbers import Real

from genericfunc import InvalidValueError, scope
from targets import settings
from topi.dispatch.variants import afresh

budget: ContextVar[float | None] = ContextVar("topi.autotune", default=None)


def seconds_to_tune() -> float:
    """0 if the mode is off."""
    seconds = budget.get()
    return settings.tuning_seconds() if seconds is None else seconds


def checked_seconds(seconds: object) -> float:
    if not isinstance(seconds, Real) or isinstance(seconds, bool) or not 0 <= float(seconds) < math.inf:
        raise InvalidValueError(f"seconds= is a finite number that is not negative, not {seconds!r}.")
    return float(seconds)


@contextlib.contextmanager
def autotune(seconds: float = 5.0) -> Iterator[None]:
    """In this thread or task, tunes each call that no record serves, for about so long. 0 turns that off."""
    with scope.assigned(budget, checked_seconds(seconds)), afresh():  # Warm calls are to be tuned too.
        yield
