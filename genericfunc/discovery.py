"""Finds the installed entry points of the group `genericfunc.plugins`.

Importing `importlib.metadata` and asking it takes 36 ms where reading the folders takes 2.5 ms, and every program would
pay that for its first target. So it is asked only about archives and import hooks.
"""

import errno
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import NamedTuple

GROUP = "genericfunc.plugins"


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
        yield EntryPoint(
            entry.name, _without_extras(entry.value), normalise(entry.dist.name if entry.dist else "")
        )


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
            distribution = normalise(stem.partition("-")[0])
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
            yield EntryPoint(name.strip(), _without_extras(module), distribution)


def _without_extras(value: str) -> str:
    """An entry may end in ``[extra, ...]``, which says what to install and is no part of the module's name."""
    return value.partition("[")[0].strip()


def _raise_a_shortage(error: OSError) -> None:
    """A lack of memory or of file handles is temporary, so a search that it cut short must not be cached."""
    if error.errno == errno.ENOMEM:
        raise MemoryError("There is no memory to look for plugins.") from error
    if error.errno in (errno.EMFILE, errno.ENFILE):
        raise error


def normalise(distribution: str) -> str:
    """Return the one spelling of a distribution's name."""
    return distribution.lower().replace("_", "-").replace(".", "-")
