"""What definitions take for granted of a graph's symbolic sizes. A module tests it for each new set of sizes."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from schedules.ir.expr import Axis, Expr
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier

_noted: ContextVar[dict[Expr, None] | None] = ContextVar("topi.assumptions", default=None)


@contextlib.contextmanager
def assumptions() -> Iterator[dict[Expr, None]]:
    """Gives the conditions that are assumed inside."""
    noted: dict[Expr, None] = {}
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def assume(condition: Expr | bool) -> bool:
    """Notes a condition on sizes. False if it cannot hold, or if there is no graph to test it later."""
    if not isinstance(condition, Expr):
        return bool(condition)
    noted = _noted.get()
    if noted is None or condition.reads or any(isinstance(each, Axis) for each in condition.variables):
        return False
    decided = Ranges().assuming(*(each >= 0 for each in condition.variables)).decide(Simplifier()(condition))
    if decided is None:
        noted[condition] = None
    return decided is not False
