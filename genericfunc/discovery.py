"""Finds the installed entry points of the group `genericfunc.plugins`, and those that are switched off.

Importing `importlib.metadata` and asking it takes 36 ms where reading the folders takes 2.5 ms, and every program would
pay that for its first target. So it is asked only about archives and import hooks.
"""

import errno
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from typing import NamedTuple

from genericfunc.errors import InvalidValueError
from genericfunc.keys import NAME, canonical

GROUP = "genericfunc.plugins"
VARIABLE = "GENERICFUNC_PLUGINS"


class EntryPoint(NamedTuple):
    name: str
    module: str
    distribution: str


def find_entry_points() -> list[EntryPoint]:
    """Return the entries in an order that does not depend on how they were installed."""
    folders = [os.fspath(folder) or "." for folder in sys.path]
    hooked = any(hasattr(hook, "find_distributions") and hook is not PathFinder for hook in sys.meta_path)
    if hooked or any(os.path.isfile(folder) or folder.endswith(".egg") for folder in folders):
        return sorted(set(_ask_importlib()))
    return sorted(set(_read_folders(folders)))


def _ask_importlib() -> Iterator[EntryPoint]:
    from importlib.metadata import entry_points

    for entry in entry_points(group=GROUP):
        yield _entry(entry.name, entry.value, entry.dist.name if entry.dist else "")


def _read_folders(folders: list[str]) -> Iterator[EntryPoint]:
    seen = set()
    for folder in folders:
        try:
            children = sorted(os.listdir(folder))
        except OSError as error:
            _raise_a_shortage(error)
            continue
        for child in children:
            stem, _, suffix = child.rpartition(".")
            distribution = _normalise(stem.partition("-")[0])
            if suffix in ("dist-info", "egg-info") and distribution not in seen:
                seen.add(distribution)
                yield from _read_file(os.path.join(folder, child, "entry_points.txt"), distribution)


def _read_file(path: str, distribution: str) -> Iterator[EntryPoint]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            text = file.read().removeprefix("\ufeff")
    except OSError as error:
        _raise_a_shortage(error)
        return
    in_group = False
    for line in map(str.strip, text.splitlines() if GROUP in text else ()):
        if line.startswith("["):
            in_group = line.strip("[]") == GROUP
        elif in_group and "=" in line and not line.startswith(("#", ";")):
            name, _, module = line.partition("=")
            yield _entry(name, module, distribution)


def _entry(name: str, value: str, distribution: str) -> EntryPoint:
    """An entry may end in ``[extra, ...]``, which says what to install and is no part of the module's name."""
    return EntryPoint(name.strip(), value.partition("[")[0].strip(), _normalise(distribution))


def _raise_a_shortage(error: OSError) -> None:
    """A lack of memory or of file handles is temporary, so a search that it cut short must not be cached."""
    if error.errno == errno.ENOMEM:
        raise MemoryError("There is no memory to look for plugins.") from error
    if error.errno in (errno.EMFILE, errno.ENFILE):
        raise error


def _normalise(distribution: str) -> str:
    """Return the one spelling of a distribution's name."""
    return distribution.lower().replace("_", "-").replace(".", "-")


def switched_off(entries: Sequence[EntryPoint]) -> set[str]:
    """Return the modules that are not to be loaded. A name that picks one entry picks its whole module."""
    words = _words()
    wanted = [word for word in words if not word.startswith("-")]
    off = {module for word in words if word.startswith("-") for module in _picked(word[1:], entries)}
    if wanted:
        kept = {module for name in (*wanted, "genericfunc") for module in _picked(name, entries)}
        off |= {entry.module for entry in entries} - kept
    return off


def unmatched(entries: Sequence[EntryPoint]) -> list[str]:
    """Return the names that pick nothing. They are no error, since environments may share one setting."""
    names = [word.removeprefix("-") for word in _words()]
    return [name for name in names if not _picked(name, entries)]


def setting() -> str:
    return f"{VARIABLE}={os.environ.get(VARIABLE, '')}"


def _words() -> list[str]:
    words = [word for word in map(str.strip, os.environ.get(VARIABLE, "").split(",")) if word]
    for word in words:
        if not all(map(NAME.fullmatch, word.removeprefix("-").split("/"))):
            raise InvalidValueError(
                f"In {setting()}, {word!r} is not the name of an entry point or a package. Between commas, "
                "write -name to switch a plugin off, or name to keep only it and the built-in ones."
            )
    return words


def _picked(name: str, entries: Sequence[EntryPoint]) -> set[str]:
    by_key = {entry.module for entry in entries if canonical(entry.name) == canonical(name)}
    return by_key | {entry.module for entry in entries if entry.distribution == _normalise(name)}
