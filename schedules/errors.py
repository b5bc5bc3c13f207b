"""The mistakes that can be made in a definition or a schedule."""

from genericfunc import Error


class DefinitionError(Error, ValueError):
    """A tensor expression that has no meaning."""


class ExpressionTypeError(Error, TypeError):
    """An expression used where its type cannot serve, such as in Python's ``if``."""


class RangeError(Error, OverflowError):
    """A Python integer that does not fit the dtype which it is combined with."""


class BoundsError(Error, IndexError):
    """An index that leaves its tensor."""


class ScheduleError(Error, ValueError):
    """A directive that cannot be applied, or a schedule that the target cannot run."""
