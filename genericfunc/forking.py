"""Frees a forked child from the locks that Python itself took for threads which the child does not have.

These packages import much of themselves on first use, so any call may be in the middle of an import.
"""

import functools
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from genericfunc.origins import is_importing

_OURS = ("genericfunc", "schedules", "targets", "topi")

_imports_of_others: dict[int, list[str]] = {}
"""By thread, at the latest fork."""


def watch() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_note_imports, after_in_child=_recover)


def _is_ours(module: object) -> bool:
    return str(module).partition(".")[0] in _OURS


def _note_imports() -> None:
    global _imports_of_others
    others = sys._current_frames()
    del others[threading.get_ident()]
    _imports_of_others = {thread: list(_imported_for_us(frame)) for thread, frame in others.items()}


def _imported_for_us(frame: FrameType | None) -> Iterator[str]:
    """A program's own module, whose body calls us, is not among them: it must not run a second time."""
    inside: list[str] = []
    while frame is not None:
        if frame.f_code.co_name == "_find_and_load":
            inside.append(frame.f_locals.get("name", ""))
        elif _is_ours(frame.f_globals.get("__name__")):
            yield from inside
            inside.clear()
        frame = frame.f_back


def _recover() -> None:
    if _imports_of_others:
        _abandon_imports({name for names in _imports_of_others.values() for name in names})
        if sys.version_info < (3, 12):
            _unlock_cached_properties()


def _abandon_imports(for_us: set[str]) -> None:
    """Leaves each as an exception would have: the next import of that module starts afresh."""
    locks = getattr(getattr(importlib, "_bootstrap", None), "_module_locks", {})
    for name, reference in list(locks.items()):
        if (name in for_us or _is_ours(name)) and getattr(
            reference(), "owner", None
        ) != threading.get_ident():
            locks.pop(name, None)
            if is_importing(getattr(sys.modules.get(name), "__spec__", None)):
                del sys.modules[name]


def _unlock_cached_properties() -> None:
    """Before Python 3.12, each has one lock for all the instances of its class."""
    for name, module in list(sys.modules.items()):
        for each in list(getattr(module, "__dict__", {}).values()) if _is_ours(name) else ():
            if issubclass(type(each), type) and each.__module__ == name:
                for member in vars(each).values():
                    if type(member) is functools.cached_property:
                        member.lock = threading.RLock()  # type: ignore[attr-defined, unused-ignore]
