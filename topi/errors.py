"""The errors and the warnings of operators."""

from genericfunc import Error


class ShapeError(Error, ValueError):
    """An operator's arrays do not fit together."""


class AxisError(ShapeError, IndexError):
    """An array has no such axis."""


class FallbackWarning(RuntimeWarning):
    """An operator ran somewhere else than on the target that was asked for."""
