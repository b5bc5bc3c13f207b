"""The mistakes that can be made in a definition or a schedule."""

from typing import Any

from genericfunc import Error


class DefinitionError(Error, ValueError):
    """A tensor expression that has no meaning."""


class ExpressionTypeError(Error, TypeError):
    """An expression used where its type cannot serve, such as in Python's ``if``."""


class UnknownSizeError(ExpressionTypeError):
    """Python asked for the value of a symbolic size that has none yet."""

    variables: frozenset[Any] = frozenset()
    """The variables that the size is made of."""


class RangeError(Error, OverflowError):
    """A Python integer that does not fit the dtype which it is combined with."""


class BoundsError(Error, IndexError):
    """An index that leaves its tensor."""


class ScheduleError(Error, ValueError):
    """A directive that cannot be applied, or a schedule that the target cannot run."""
