"""The errors and the warnings of operators."""

from typing import Any

from genericfunc import Error


class ShapeError(Error, ValueError):
    """An operator's arrays do not fit together."""


class GuardError(ShapeError):
    """A size is not one that the graph was traced for."""

    measured: dict[str, tuple[Any, ...]]
    """The sizes that the call had got from data by then, for a new trace."""


class AxisError(ShapeError, IndexError):
    """An array has no such axis."""


class CaptureError(Error, TypeError):
    """Python asked for the data of an array that is only being recorded."""


class GradientError(Error, TypeError):
    """What was asked for has no gradient, or an operator has no rule that gives it."""


class ModuleFileError(Error, ValueError):
    """A file is no saved module that can be used here, or a module cannot be written."""


class FallbackWarning(RuntimeWarning):
    """An operator ran somewhere else than on the target that was asked for."""
