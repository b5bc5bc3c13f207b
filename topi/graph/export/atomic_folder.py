"""Changes several files of a folder at one instant, whenever the process may be killed.

No system call renames several files, and swapping the folder would strand whoever works in it. So each name first
becomes a link through one pointer to its old content. One rename turns the pointer to the new contents, and then
each link is replaced by the file that it leads to.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from topi.core.files import successor

_STAGE = ".export_c"
_THROUGH = f"{_STAGE}/now/"

Changes = Mapping[str, Iterable[bytes] | None]
"""Maps a file's name to the pieces of its content, which is never empty, or to None to remove it."""


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Makes the folder if need be, waits for other writers, and finishes what one that was killed has left."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        _settle(folder)
        yield
    finally:
        with contextlib.suppress(OSError):  # Or a child that was forked meanwhile would keep the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def change(folder: Path, changes: Changes, keystone: str) -> None:
    """Call it inside `held`. `keystone` names the file without which the others are of no use."""
    stage = folder / _STAGE
    old, new = stage / "old", stage / "new"
    try:
        for made in (stage, old, new):
            made.mkdir()
        for name, pieces in changes.items():
            if pieces is not None:
                with successor(new / name, folder / name) as stream:
                    stream.writelines(pieces)
        _sync(new)
        try:
            os.symlink("old", stage / "now")
        except OSError:
            _change_in_turn(folder, new, changes, keystone)
            return
        for name in changes:
            if (folder / name).exists():
                try:
                    os.link(folder / name, old / name)
                except OSError:
                    shutil.copy2(folder / name, old / name)
            for absent in (side / name for side in (old, new) if not (side / name).exists()):
                if name.endswith(".c"):  # `cc *.c` takes an empty file, but no link that leads nowhere.
                    absent.touch()
        _sync(old)
        for name in changes:
            _point(folder / name, _THROUGH + name, stage)
        _sync(folder)
        _point(stage / "now", "new", stage)
        _sync(stage)
    finally:
        _settle(folder)


def _change_in_turn(folder: Path, new: Path, changes: Changes, keystone: str) -> None:
    """Where there are no links, the best that can be had is that a mixture does not build."""
    (folder / keystone).unlink(missing_ok=True)
    for name in sorted(changes, key=keystone.__eq__):
        if changes[name] is None:
            (folder / name).unlink()
        else:
            os.replace(new / name, folder / name)


def _settle(folder: Path) -> None:
    """Replaces each link by what it leads to, which changes nothing that a compiler sees."""
    for link in list(folder.iterdir()):
        if link.is_symlink() and os.readlink(link) == _THROUGH + link.name:
            if link.exists() and link.stat().st_size:
                os.replace(folder / _THROUGH / link.name, link)
            else:
                link.unlink()
    if (folder / _STAGE).exists():
        _sync(folder)
        shutil.rmtree(folder / _STAGE)


def _point(link: Path, to: str, stage: Path) -> None:
    os.symlink(to, stage / "link")
    os.replace(stage / "link", link)


def _sync(folder: Path) -> None:
    """Makes a power cut keep the order of the steps, on a file system that can sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
