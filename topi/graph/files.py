"""Writes a file so that a failure leaves the old one whole."""

import contextlib
import os
import reprlib
import stat
from collections.abc import Iterator
from pathlib import Path

from genericfunc import ArgumentError
from topi.errors import ModuleFileError


def checked_path(path: object) -> str:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ArgumentError(f"Expected a path, not {reprlib.repr(path)}.")
    return text


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty file to fill, which takes the place of `path` only if all goes well."""
    file = Path(os.path.realpath(checked_path(path)))
    part = file.parent / f".{os.urandom(8).hex()}.part"
    try:
        if file.exists() and not file.is_file():
            raise ModuleFileError(f"{path} cannot be written: it is not a regular file.")
        part.touch(exist_ok=False)
        if file.exists():  # A private file stays private.
            part.chmod(stat.S_IMODE(file.stat().st_mode) | stat.S_IWUSR)
        yield part
        with open(part, "ab") as stream:
            os.fsync(stream.fileno())
        os.replace(part, file)
    except OSError as error:
        raise ModuleFileError(f"{path} cannot be written: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            part.unlink()
