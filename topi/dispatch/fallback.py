"""What happens when an operator has to leave its target for the CPU."""

import contextlib
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any, Literal, get_args

from genericfunc import GenericFunc, InvalidValueError, Target, scope
from genericfunc.errors import close_names
from targets.errors import UnsupportedError
from topi.errors import FallbackWarning

Policy = Literal["raise", "warn", "allow"]

_POLICIES = get_args(Policy)
_LIBRARIES = ("topi", "targets", "schedules", "genericfunc", "numpy", "contextlib")
_warned: weakref.WeakKeyDictionary[object, set[Target]] = weakref.WeakKeyDictionary()
policy_in_scope: ContextVar[Policy | None] = ContextVar("topi.fallback", default=None)


@contextlib.contextmanager
def fallback(policy: Policy) -> Iterator[None]:
    """Inside, an operator that its target cannot run raises, or runs on the CPU with or without a warning.

    Outside any such block it warns, once for each operator and target.
    """
    if policy not in _POLICIES:
        raise InvalidValueError(f"There is no fallback policy {policy!r}. {close_names(policy, _POLICIES)}")
    with scope.assigned(policy_in_scope, policy):
        yield


def apply_policy(operator: GenericFunc[..., Any], target: Target, reason: str, *, instead: str) -> None:
    policy, problem = policy_in_scope.get(), f"{operator.name} cannot run on '{target}': {reason}"
    warned = _warned.setdefault(operator, set())
    if policy == "raise":
        raise UnsupportedError(
            f'{problem} Under topi.fallback("warn") or ("allow") it would run on {instead}.'
        )
    if policy == "warn" or (policy is None and target not in warned):
        warnings.warn(
            f"{problem} It runs on {instead} instead.", FallbackWarning, stacklevel=callers_frame()[1]
        )
        if policy is None:
            warned.add(target)


def callers_frame() -> tuple[FrameType, int]:
    """The nearest that is the user's, and how far up it is."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    return frame, level
