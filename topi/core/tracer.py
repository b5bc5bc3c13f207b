"""Stand-ins for arrays, which take over the calls of operators that they are given to."""

from __future__ import annotations

import abc
import functools
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from genericfunc import scope
from topi.core.aliasing import Aliases, WriteError

if TYPE_CHECKING:
    from genericfunc import Target
    from topi.core.arguments import Arguments
    from topi.core.operator import Operator
    from topi.dispatch.explanation import OperatorExplanation


class Interceptor(abc.ABC):
    """A capture or a differentiation in progress."""

    level = 0
    """Of two that meet in one call, the higher takes it, and hands the other's tracers on."""

    target: Target | None = None
    """What it records for, if that is known and need not be in scope."""

    has_memory = True
    """Whether ``+=`` changes its tracers, as it does arrays. A pass has plain values, and only rebinds a name."""

    @functools.cached_property
    def aliases(self) -> Aliases:
        return Aliases()

    def value_of(self, array: Any) -> Any:
        """What stands for an array from outside, as it is now."""
        return array

    def written_to(self, array: Any, tracer: Any) -> Any:
        """Handles an augmented assignment that leaves `tracer` in a real array, and returns the name's new value."""
        tracer._refuse("it cannot be written into a real array", "Write y = y + x instead.", WriteError)

    @property
    def outermost(self) -> Interceptor:
        """For the capture of a loop's body or of a branch, that of the whole function."""
        return self

    def write_at(self, tracer: Any, value: Any, *selection: Any) -> None:
        """Assigns to the elements that arrays of indices pick."""
        tracer._refuse("it cannot be written to", "Use topi.where, topi.scatter or topi.concat.")

    def explain(self, operator: Operator, arguments: Arguments) -> OperatorExplanation | None:
        """None if its tracers have no arrays behind them."""
        return None

    @abc.abstractmethod
    def intercept(self, operator: Operator, arguments: Arguments) -> Any: ...


class Tracer:
    __slots__ = ()

    def _interceptor(self) -> Interceptor:
        """Raises if the tracer has outlived it."""
        raise NotImplementedError


interceptors: ContextVar[tuple[Interceptor, ...]] = ContextVar("topi.interceptors", default=())
"""The captures and differentiations in progress, the innermost last."""
intercepted_by = functools.partial(scope.assigned, interceptors)


def innermost_capture() -> Interceptor | None:
    return next((interceptor for interceptor in reversed(interceptors.get()) if not interceptor.level), None)


def latest(array: Any) -> Any:
    """What a tracer stands for, after the augmented assignments to it. All else is as it is."""
    return array._interceptor().aliases.latest(array) if isinstance(array, Tracer) else array


def interceptor_of(arguments: Arguments) -> Interceptor | None:
    found = [array._interceptor() for array in arguments.arrays if isinstance(array, Tracer)]
    if (
        all(interceptor.level < 0 for interceptor in found)
        and (arguments.has_symbols or not arguments.arrays)
        and (len(arguments.views) + len(found) == len(arguments.arrays))
    ):
        found += filter(None, [innermost_capture()])  # A capture's sizes are its tracers.
    return max(found, key=lambda interceptor: interceptor.level, default=None)
