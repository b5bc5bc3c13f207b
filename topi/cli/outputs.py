"""Keeps a command's outputs off its inputs and off each other, however their paths are spelled."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from genericfunc import InvalidValueError
from topi.core.files import checked_path

_opened: list[set[str]] = []


class OutputPaths:
    """The paths that a command writes. The constructor raises if one would replace another."""

    def __init__(self, files: Mapping[str, str | None], export: str | None = None) -> None:
        """`files` maps each flag to its path, and `export` is the folder of ``--export-c``."""
        given = {**files, "--export-c": export}
        self._paths = {
            f"{flag} {path}": Path(os.path.realpath(checked_path(path)))
            for flag, path in given.items()
            if path is not None
        }
        for (first, file), (second, other) in itertools.combinations(self._paths.items(), 2):
            # A file may lie beside the C, under a name that no export uses.
            is_exported = (
                second == f"--export-c {export}"
                and _identity(file.parent) == _identity(other)
                and (file.name == "Makefile" or file.suffix in (".c", ".h"))
            )
            if is_exported or _identity(file) in map(_identity, (other, *other.parents)):
                raise InvalidValueError(
                    f"{first} and {second} would replace each other. Give each its own path."
                )

    def spare(self, inputs: Iterable[str], role: str) -> None:
        """Raises if an output is one of these files. They are not gone through unless some output exists."""
        existing = {_identity(path): label for label, path in self._paths.items() if os.path.isfile(path)}
        for file in inputs if existing else ():
            if os.path.isfile(file) and (label := existing.get(_identity(Path(file)))):
                raise InvalidValueError(f"{label} would replace {role} {file}. Choose another path.")

    @contextlib.contextmanager
    def sparing(self, role: str) -> Iterator[None]:
        """Raises at the end if an output is a file that Python read inside."""
        _watch_opening()
        _opened.append(files := set[str]())
        try:
            yield
        finally:
            _opened.pop()
        self.spare(sorted(files), role)


@functools.cache
def _watch_opening() -> None:
    """Installs the audit hook only once, since it cannot be removed."""

    def note(event: str, args: tuple[Any, ...]) -> None:
        if _opened and event == "open" and not isinstance(args[0], int) and not args[2] & os.O_WRONLY:
            _opened[-1].add(os.fsdecode(args[0]))

    sys.addaudithook(note)


def _identity(path: Path) -> Hashable:
    """Returns a key that is equal for two paths of one file, even of a file that is yet to be made."""
    for known in (path, *path.parents):
        with contextlib.suppress(OSError):
            status = known.stat()
            return status.st_dev, status.st_ino, path.relative_to(known)
    return path
