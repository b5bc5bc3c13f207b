"""Imports a plugin when a target first needs it, and takes back what a failed one registered.

No lock of ours is held while a plugin runs. Python's own lock on each module makes the import happen once,
lets a thread re-enter it, and breaks cycles between threads.
"""

import importlib
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

from genericfunc import discovery, scope
from genericfunc.discovery import EntryPoint, find_entry_points
from genericfunc.errors import PluginError, PluginWarning
from genericfunc.keys import canonical
from genericfunc.locking import LOCK, steps_of_imports
from genericfunc.origins import Location, current_run, is_importing, stack_level

EVERY_TARGET = "all"

Effect = tuple[str, str]
"""A change in words, as a heading and an item: ("kinds", "acme")."""


class _Change(NamedTuple):
    """A registration made while `module` was being imported."""

    number: int
    module: str
    thread: int
    undo: Callable[[], object]
    effects: tuple[Effect, ...]


_entries: list[EntryPoint] = []
_searched_path: list[str] | None = None
_loaded: set[str] = set()
_loading: dict[str, threading.Event] = {}
_failures: dict[str, BaseException] = {}
_warned: set[str] = set()
_journal: list[_Change] = []
_serials = itertools.count()

if hasattr(os, "register_at_fork"):
    # The threads that would have set these events do not exist in a child.
    os.register_at_fork(after_in_child=_loading.clear)


def entries(*, search_again: bool = False) -> list[EntryPoint]:
    """Return the installed entry points, searching once for each value of `sys.path`."""
    global _entries, _searched_path
    path = list(sys.path)
    if search_again or path != _searched_path:
        if search_again:
            importlib.invalidate_caches()
        _entries = find_entry_points()
        _searched_path = path
    return _entries


def load(names: Iterable[str]) -> bool:
    """Import the plugins that serve these names, in order. Return False if one is still being imported."""
    off = discovery.switched_off(entries())
    return all([_load(entry.module) for entry in _serving(names) if entry.module not in off])  # noqa: C419


def raise_failure(name: str, wanted: str) -> None:
    """Raise the error of a plugin that serves `name` and has failed or is switched off, if there is one."""
    for entry in sorted(_absent([name]), key=lambda entry: entry.module not in _failures):
        message = f"Cannot make {wanted}. {_describe(entry)}"
        raise PluginError(message, name=entry.module) from _failures.get(entry.module)


def refuse_if_all_off(name: str, wanted: str) -> None:
    """Raise if `name` has plugins and none is on. A built-in kind would else seem to have no back end."""
    if {entry.module for entry in _serving([name])} <= discovery.switched_off(entries()):
        raise_failure(name, wanted)


def warn_of_failures(names: Iterable[str]) -> None:
    """Warn, once a plugin, of the failed ones among those that serve these names."""
    for entry in _serving(names):
        with LOCK:
            if entry.module not in _failures or entry.module in _warned:
                continue
            _warned.add(entry.module)
        warnings.warn(_describe(entry), PluginWarning, stacklevel=stack_level())


def failures(names: Iterable[str]) -> tuple[str, ...]:
    """Return a sentence for each plugin that serves one of these names and has failed or is switched off."""
    return tuple(map(_describe, _absent(names)))


def error_of(module: str) -> BaseException | None:
    return _failures.get(module)


def effects_of(module: str) -> tuple[Effect, ...]:
    """Return what the plugin registered while it was imported."""
    home = _home(module)
    own = [change for change in _journal.copy() if _within(change.module, home)]
    return tuple(dict.fromkeys(effect for change in own for effect in change.effects))


def name_both(first: Location | None, second: Location | None) -> str:
    """Return a line for the message of a clash, if these places are in two plugins' distributions."""
    owners = [
        {entry.distribution for entry in _entries if place and _within(entry.module, place.package)}
        for place in (first, second)
    ]
    if any(len(owner) != 1 for owner in owners) or owners[0] == owners[1]:
        return ""
    (one,), (other,) = owners
    return f"\nThe packages {one} and {other} clash. {discovery.VARIABLE}=-{other} switches the second off."


def on_failure(undo: Callable[[], object], *effects: Effect) -> None:
    """Note how to take back a change just made, in case it is a plugin's and the plugin fails."""
    if (run := current_run()).importing:
        with LOCK:
            _journal.append(_Change(next(_serials), run.module, threading.get_ident(), undo, effects))


def _serving(names: Iterable[str]) -> list[EntryPoint]:
    installed = entries()
    found = {entry.module: entry for name in names for entry in installed if canonical(entry.name) == name}
    return list(found.values())


def _absent(names: Iterable[str]) -> list[EntryPoint]:
    off = discovery.switched_off(entries())
    return [entry for entry in _serving(names) if entry.module in _failures or entry.module in off]


def _describe(entry: EntryPoint) -> str:
    plugin = f"The plugin '{entry.name} = {entry.module}' of the package {entry.distribution}"
    error = _failures.get(entry.module)
    if error is None:
        return f"{plugin} is switched off by {discovery.setting()}."
    return f"{plugin} failed to load, so nothing of it is registered: {type(error).__name__}: {error}"


def _load(module: str) -> bool:
    finished = threading.Event()
    while True:
        with LOCK:
            if module in _loaded or module in _failures:
                return True
            loader = _loading.setdefault(module, finished)
        # A thread inside an import may hold a module lock that the loader needs. It must wait on Python's
        # locks, which detect that, and not on the event.
        if loader is finished or any(steps_of_imports(sys._getframe())):
            break
        loader.wait()
    try:
        return _import(module)
    finally:
        if loader is finished:
            _loading.pop(module, None)
            finished.set()


def _import(name: str) -> bool:
    first_change = next(_serials)
    try:
        if ":" in name:
            raise ImportError("the entry must name a module, which registers when it is imported")
        module = importlib.import_module(name)
        if name not in sys.modules:
            # A thread that waited for another's import is handed the module even if that import failed.
            module = importlib.import_module(name)
    except BaseException as error:
        if type(error).__name__ == "_DeadlockError":
            return False
        with LOCK:
            _roll_back(name, first_change)
            if isinstance(error, MemoryError) or not isinstance(error, Exception | SystemExit):
                raise  # The plugin is not at fault, and is tried again.
            _failures.setdefault(name, error)
        return True
    if is_importing(getattr(module, "__spec__", None)):
        return False
    _loaded.add(name)
    return True


def _roll_back(plugin: str, first_change: int) -> None:
    """Undo the plugin's own changes. A library that it imported on the way keeps its registrations."""
    home = _home(plugin)

    def is_its_own(change: _Change) -> bool:
        if _within(change.module, plugin):
            return True
        during_load = change.number >= first_change and change.thread == threading.get_ident()
        return during_load and (_within(change.module, home) or change.module not in sys.modules)

    for change in reversed(_journal.copy()):
        if is_its_own(change):
            _journal.remove(change)
            change.undo()
    # Python forgets only the module that raised. Its submodules must register again if it is retried.
    for name in [name for name in list(sys.modules) if _within(name, plugin)]:
        if not is_importing(getattr(sys.modules.get(name), "__spec__", None)):
            sys.modules.pop(name, None)
    scope.invalidate()


def _home(plugin: str) -> str:
    """Return the plugin's top-level package or, if another plugin is in that too, its own module."""
    package = plugin.partition(".")[0]
    shares_package = any(_within(entry.module, package) and entry.module != plugin for entry in _entries)
    return plugin if shares_package else package


def _within(module: str, package: str) -> bool:
    return module == package or module.startswith(f"{package}.")
