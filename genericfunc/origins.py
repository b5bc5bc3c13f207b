"""Where a function was written, and which run of which module registered it."""

import functools
import sys
from importlib.machinery import ExtensionFileLoader
from types import CodeType, FrameType
from typing import Any

import attrs

_MACHINERY = ("genericfunc", "contextlib")

NATIVE_LOCATION = "_native_location"
"""The attribute in which a function that was made through the C interface has its `Location`."""


@attrs.frozen
class Location:
    """A place in somebody's source."""

    package: str
    """The top-level name that it is imported by."""
    file: str
    """Its path."""
    line: int
    """Counted from 1."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line} ({self.package})"


@attrs.frozen(eq=False)
class Run:
    """One execution of a module's body or of a notebook cell."""

    module: str = ""
    code: CodeType | None = None
    spec: object = None
    """The module's `__spec__`, which a reload replaces."""
    importing: bool = False


def current_run() -> Run:
    """Return the innermost module body or cell that this thread is executing."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "<module>":
        # A compiled module's body has no frame, so its loader's stands for it.
        if frame.f_code.co_name in ("create_module", "exec_module"):
            loader = frame.f_locals.get("self")
            if isinstance(loader, ExtensionFileLoader):
                return Run(loader.name, None, loader, importing=True)
        frame = frame.f_back
    if frame is None:
        return Run()
    spec = frame.f_globals.get("__spec__")
    return Run(frame.f_globals.get("__name__", ""), frame.f_code, spec, is_importing(spec))


def is_importing(spec: object) -> bool:
    """Say whether some thread is still in the first import of the module that has this `__spec__`."""
    return bool(getattr(spec, "_initializing", False))


def name_of(function: object) -> str:
    """Return a short name for any callable."""
    inner = _unwrap(function)
    return str(getattr(function, "__name__", getattr(inner, "__name__", type(inner).__name__)))


def path_of(function: object) -> tuple[str, str]:
    """Return the module and the qualified name of any callable."""
    inner = function if hasattr(function, "__name__") else _unwrap(function)
    module = getattr(inner, "__module__", None) or type(inner).__module__
    return module, getattr(inner, "__qualname__", name_of(inner))


def locate(function: object) -> Location:
    """Return where `function` is defined or, if its source is unknown, where it is being handed in."""
    inner = _unwrap(function)
    if isinstance(native := getattr(inner, NATIVE_LOCATION, None), Location):
        return native
    code = getattr(inner, "__code__", None)
    if not isinstance(code, CodeType):
        return locate_caller()
    return Location(_package(inner.__module__), code.co_filename, code.co_firstlineno)


def locate_caller() -> Location:
    """Return the innermost place outside this package."""
    frame = sys._getframe(stack_level() - 1)
    return Location(_package(frame.f_globals.get("__name__")), frame.f_code.co_filename, frame.f_lineno)


def stack_level() -> int:
    """Return the `stacklevel` at which the caller's warning points outside this package."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and _package(frame.f_globals.get("__name__")) in _MACHINERY:
        frame, level = frame.f_back, level + 1
    return level


def _package(module: str | None) -> str:
    return (module or "__main__").partition(".")[0]


def _unwrap(function: Any) -> Any:
    # Bounded, since a mock or a proxy answers to `__wrapped__` without end.
    for _ in range(32):
        if isinstance(function, functools.partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        else:
            break
    return function
