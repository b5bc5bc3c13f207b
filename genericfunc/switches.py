"""Reads `GENERICFUNC_PLUGINS`, which says what installed plugins are to be left alone."""

import os
from collections.abc import Sequence

from genericfunc.discovery import EntryPoint, normalise
from genericfunc.errors import InvalidValueError
from genericfunc.keys import NAME, canonical

VARIABLE = "GENERICFUNC_PLUGINS"
OWN_DISTRIBUTION = "genericfunc"


def switched_off(entries: Sequence[EntryPoint]) -> set[str]:
    """Return the modules that are not to be loaded. A name that picks one entry picks its whole module."""
    words = _words()
    wanted = [word for word in words if not word.startswith("-")]
    off = {module for word in words if word.startswith("-") for module in _picked(word[1:], entries)}
    if wanted:
        kept = {module for name in (*wanted, OWN_DISTRIBUTION) for module in _picked(name, entries)}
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
    return by_key | {entry.module for entry in entries if entry.distribution == normalise(name)}
