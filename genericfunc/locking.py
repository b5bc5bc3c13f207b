"""The one lock on the registries, and how a forked child is freed from the locks of threads that it does not have.

Slow and optional dependencies are imported on first use, so any call may be in the middle of an import. Python does not
release that module's lock in a child, which would then hang for ever at its own first call.
"""

import _imp
import functools
import importlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from types import FrameType

from genericfunc.origins import is_importing

LOCK = threading.RLock()
"""It is never held across an import or a `when`."""

_OURS = ("genericfunc", "schedules", "targets", "topi")
_PATIENCE_SECONDS = 2

_left_alone: set[str] | None = None
"""What other threads were importing at the latest fork, though not for us. None if there were no others."""


def _is_ours(module: object) -> bool:
    return str(module).partition(".")[0] in _OURS


def _look_at_imports() -> None:
    """Waits a little for a compiled module that is being loaded for us, since few can be loaded twice."""
    global _left_alone
    end = time.monotonic() + _PATIENCE_SECONDS
    while True:
        others = sys._current_frames()
        del others[threading.get_ident()]
        steps = [step for frame in others.values() for step in steps_of_imports(frame)]
        ours = [frame for frame, is_for_us in steps if is_for_us]
        # If Python's lock on all imports is held, the fork waits for it, and that thread goes on meanwhile.
        is_delicate = ours and (_imp.lock_held() or any(map(_loads_compiled_code, ours)))
        if not is_delicate or time.monotonic() > end:
            break
        time.sleep(0.001)
    names = {frame.f_locals.get("name", "") for frame, is_for_us in steps if not is_for_us}
    _left_alone = {name for name in names if not _is_ours(name)} if others else None


def steps_of_imports(frame: FrameType | None) -> Iterator[tuple[FrameType, bool]]:
    """Yield each frame of an import, and whether our code began it. A program's own module must not run twice."""
    inside: list[FrameType] = []
    while frame is not None:
        if frame.f_code.co_name in ("_find_and_load", "create_module", "exec_module"):
            inside.append(frame)
        elif _is_ours(frame.f_globals.get("__name__")):
            yield from ((importer, True) for importer in inside)
            inside.clear()
        frame = frame.f_back
    yield from ((importer, False) for importer in inside)


def _loads_compiled_code(frame: FrameType) -> bool:
    return isinstance(frame.f_locals.get("self"), ExtensionFileLoader)


def _recover() -> None:
    if _left_alone is not None:
        _abandon_imports(_left_alone)
        if sys.version_info < (3, 12):
            _unlock_cached_properties()


def _abandon_imports(left_alone: set[str]) -> None:
    """Leave each unfinished import as an exception would have, so that the next one starts afresh."""
    locks = getattr(getattr(importlib, "_bootstrap", None), "_module_locks", {})
    for name, reference in list(locks.items()):
        if name not in left_alone and getattr(reference(), "owner", None) != threading.get_ident():
            locks.pop(name, None)
            if is_importing(getattr(sys.modules.get(name), "__spec__", None)):
                del sys.modules[name]
                if not _is_ours(name):
                    _forget_submodules(name)


def _forget_submodules(package: str) -> None:
    """A submodule that stayed loaded would not become an attribute of the package when that is imported again."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{package}.") and isinstance(
            getattr(module, "__loader__", None), SourceFileLoader
        ):
            del sys.modules[name]


def _unlock_cached_properties() -> None:
    """Before Python 3.12, a cached property has one lock for all the instances of its class."""
    for name, module in list(sys.modules.items()):
        for value in list(getattr(module, "__dict__", {}).values()) if _is_ours(name) else ():
            if issubclass(type(value), type) and value.__module__ == name:
                for member in vars(value).values():
                    if type(member) is functools.cached_property:
                        member.lock = threading.RLock()  # type: ignore[attr-defined, unused-ignore]


if hasattr(os, "register_at_fork"):
    # First, so that it looks last: other threads go on while a fork waits for a lock.
    os.register_at_fork(before=_look_at_imports, after_in_child=_recover)
    # Held across a fork, so that the child sees no change half made and no lock whose owner is gone.
    renew = LOCK._at_fork_reinit  # type: ignore[attr-defined]
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=renew)
