"""A module as a folder of C that needs nothing but a C compiler. docs/formats.md describes it."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from targets.errors import UnsupportedError
from topi.eager.kinds import is_compiled_to_c
from topi.errors import ModuleFileError
from topi.graph.blueprint import Blueprint, Compute, Delegated
from topi.graph.files import checked_path, replacing
from topi.graph.saving import refuse_externs
from topi.graph.sizing import Sized
from topi.graph.sources import Sources


def export(sized: Sized, folder: str | os.PathLike[str]) -> None:
    """Replaces any earlier export in `folder`, and leaves all other files as they are."""
    _refuse_all_but_c(sized.blueprint)
    files, home = Sources(sized).files(), Path(checked_path(folder))
    try:
        home.mkdir(parents=True, exist_ok=True)
        earlier = {each.name for each in home.iterdir() if _is_sealed(each)}
        if taken := [name for name in files if name not in earlier and os.path.lexists(home / name)]:
            raise ModuleFileError(
                f"Exporting would replace {', '.join(taken)} in {home}, which no export wrote, or which changed "
                "since. Move that away, or choose another folder."
            )
        # None takes its place until all are written, or a full disk would leave parts of two exports.
        with contextlib.ExitStack() as written:
            for name, pieces in files.items():
                with open(written.enter_context(replacing(home / name)), "wb") as stream:
                    stream.writelines(_sealed(name, pieces))
                    stream.flush()
                    os.fsync(stream.fileno())  # Some file systems admit only now that they are full.
        for name in earlier - files.keys():
            (home / name).unlink()
    except OSError as error:
        raise ModuleFileError(f"The folder {home} cannot be written: {error.strerror}.") from error


def _refuse_all_but_c(blueprint: Blueprint) -> None:
    refuse_externs(blueprint.steps, "exported as C")
    for step in blueprint.steps:
        if isinstance(step, Delegated):
            where = f"is a subgraph that the delegate '{step.target}' compiled"
        elif isinstance(step, Compute) and not is_compiled_to_c(step.executable.target):
            where = f"runs on '{step.executable.target}'"
        else:
            continue
        raise UnsupportedError(
            f"The node {step.name!r} {where}, so it cannot be exported as C. Compile for 'cpu', with no delegates."
        )
    if any(each.home is not None for each in blueprint.storages):
        raise UnsupportedError(f"{blueprint.name} has arrays on a device, so it cannot be exported as C.")


def _sealed(name: str, pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Adds a last line by which a later export knows a file that nobody has changed or renamed."""
    digest = hashlib.sha256(name.encode())
    for each in pieces:
        digest.update(each)
        yield each
    mark = "#" if name == "Makefile" else "//"
    yield f"{mark} export_c may replace this file while it is unchanged: {digest.hexdigest()[:32]}\n".encode()


def _is_sealed(file: Path) -> bool:
    if (
        not (file.name == "Makefile" or file.suffix in (".c", ".h"))
        or file.is_symlink()
        or not file.is_file()
    ):
        return False
    if not file.name.isascii() or not os.access(file, os.R_OK):
        return False
    content = file.read_bytes()
    start = content.rfind(b"\n", 0, -1) + 1
    return [*_sealed(file.name, [content[:start]])][-1] == content[start:]
