"""A module as a folder of C that needs nothing but a C compiler. docs/formats.md describes it."""

import hashlib
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np

from genericfunc import InvalidValueError
from schedules.ir.expr import Var
from targets.codegen.names import Identifiers
from targets.errors import UnsupportedError
from topi.core.files import checked_path
from topi.dispatch.fallback import callers_frame
from topi.dispatch.kinds import is_compiled_to_c
from topi.errors import ModuleFileError
from topi.graph.export import atomic_folder
from topi.graph.export.c_sized import SizedModule, SizedSources
from topi.graph.export.c_source import CSources
from topi.graph.export.save import refuse_externs
from topi.graph.runtime.plan import sample_plan
from topi.graph.runtime.program import Compute, Delegated, ExecutionProgram

_OWNER = re.compile(r"(\w+)_(module\.[ch]|kernels\d+\.c|weights\.c|example\.c)")
_IDENTIFIER = re.compile("[A-Za-z][A-Za-z0-9_]{0,63}")
_ORIGIN = re.compile(r"^/\* Exported from (.*)\. \*/$", re.MULTILINE)
_INCLUDED = re.compile(rb'^#include "(\w+)_module\.h"$', re.MULTILINE)
_NAMELESS = "<lambda>"


def export(
    program: ExecutionProgram,
    values: Mapping[Var, int],
    arguments: Sequence[Var],
    folder: str | os.PathLike[str],
    name: str | None,
) -> None:
    """Replaces this module's earlier export in `folder`, all at once, and leaves other modules as they are.

    `values` are sizes that the program takes. Those among `arguments` serve only the example.
    """
    # C has the array already, if a result is one of the inputs.
    outputs = enumerate(program.outputs.items(), len(program.inputs))
    program = attrs.evolve(
        program, outputs=dict(named for at, named in outputs if at not in program.returned_inputs)
    )
    _refuse_all_but_c(program)
    if name is not None and not (isinstance(name, str) and _IDENTIFIER.fullmatch(name)):
        raise InvalidValueError(
            f"The C's name is a letter and up to 63 letters, digits and '_', not {name!r}."
        )
    home, origin = Path(os.path.realpath(checked_path(folder))), _origin(program)
    plan = sample_plan(program, values)
    sized = SizedModule(
        program, {size: value for size, value in values.items() if size not in set(arguments)}, arguments
    )
    is_sized = bool(arguments) or not program.is_straight
    try:
        with atomic_folder.held(home):
            prefix = name or _free_prefix(program, home, origin)
            sources = (
                SizedSources(sized, plan, prefix, origin) if is_sized else CSources(plan, prefix, origin)
            )
            atomic_folder.change(home, _changes(sources, home, prefix), f"{prefix}_module.h")
    except OSError as error:
        raise ModuleFileError(f"The folder {folder} cannot be written: {error.strerror or error}.") from error


def _origin(program: ExecutionProgram) -> str:
    """Returns what the versions of a module share: their function, or else their nodes. Lambdas have no versions."""
    if program.origin and program.name != _NAMELESS:
        return program.origin.encode("unicode_escape").decode()
    nodes = sorted(name for part in program.partitions for name in part.nodes)
    ports = [*program.inputs, *program.outputs], [port.dtype.name for port in program.ports]
    digest = hashlib.sha256(ascii((program.name, nodes, ports)).encode())
    if program.name == _NAMELESS:
        for step in (step for step in program.all_steps if isinstance(step, Compute)):
            digest.update(ascii(step.executable.source).encode())
        for data in (storage.data for storage in program.storages if storage.data is not None):
            digest.update(data.reshape(-1).view(np.uint8).data)
    return f"the graph {digest.hexdigest()[:16]}"


def _is_same(first: str, second: str) -> bool:
    """A script's functions are in ``__main__``, and in another module when the script is imported."""
    (module, _, name), (other_module, _, other_name) = first.partition(":"), second.partition(":")
    return name == other_name and (module == other_module or "__main__" in (module, other_module))


def _free_prefix(program: ExecutionProgram, home: Path, origin: str) -> str:
    """Returns a prefix under which no other module lies in `home`."""
    wanted, is_nameless = Identifiers().fresh(program.name).rstrip("_"), program.name == _NAMELESS
    for prefix in itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2))):
        if not (header := home / f"{prefix}_module.h").is_file():
            break
        # The first release's headers name no origin.
        found = _ORIGIN.search(header.read_text(encoding="utf-8", errors="replace"))
        if _is_same(found[1], origin) if found else not is_nameless:
            break
        if found and not is_nameless:
            raise ModuleFileError(
                f"{home} holds another module named {prefix}, from {found[1]}; this one is from {origin}. Pass "
                f"name= (--name in a shell): a new name keeps both, and {prefix!r} replaces the other."
            )
    if prefix != wanted:
        warnings.warn(
            f"{home} holds another lambda, so this one is exported as {prefix}. Pass name= to choose its name.",
            stacklevel=callers_frame()[1],
        )
    return prefix


def _changes(sources: CSources, home: Path, prefix: str) -> atomic_folder.Changes:
    present = {file.name for file in home.iterdir()}
    owners = {name: found[1] for name in present if (found := _OWNER.fullmatch(name))}
    modules = {owner for owner in owners.values() if f"{owner}_module.c" in present}
    for other in (module for module in modules - {prefix} if module.lower() == prefix.lower()):
        raise ModuleFileError(
            f"{home} holds the module {other}, whose macros {prefix} would share. Pass name=."
        )
    kept = {}
    if _is_sealed(home / "example.c"):
        earlier = _unsealed((home / "example.c").read_bytes())
        if (include := _INCLUDED.search(earlier)) and (owner := include[1].decode()) in modules - {prefix}:
            # It stays beside the new example. With a weak `main`, both can be linked.
            kept[f"{owner}_example.c"] = [
                earlier.replace(b"\nint main(", b"\n__attribute__((weak)) int main(")
            ]
            owners[f"{owner}_example.c"] = owner
    others = {
        other: sorted(f"{name[:-2]}.o" for name in owners if owners[name] == other and name.endswith(".c"))
        for other in sorted(modules - {prefix})
        if f"{other}_example.c" in owners
    }
    files = sources.files(others) | kept
    if taken := [name for name in files if os.path.lexists(home / name) and not _is_sealed(home / name)]:
        raise ModuleFileError(
            f"Exporting would replace {', '.join(taken)} in {home}, which no export wrote, or which changed "
            "since. Move that away, or choose another folder."
        )
    outdated = [
        name for name in owners.keys() - files.keys() if owners[name] == prefix and _is_sealed(home / name)
    ]
    return {**dict.fromkeys(outdated), **{name: _sealed(name, pieces) for name, pieces in files.items()}}


def _refuse_all_but_c(program: ExecutionProgram) -> None:
    refuse_externs(program.all_steps, "exported as C")
    for step in program.all_steps:
        if isinstance(step, Delegated):
            where = f"is a subgraph that the delegate '{step.target}' compiled"
        elif isinstance(step, Compute) and not is_compiled_to_c(step.executable.target):
            where = f"runs on '{step.executable.target}'"
        else:
            continue
        raise UnsupportedError(
            f"The node {step.name!r} {where}, so it cannot be exported as C. Compile for 'cpu', with no delegates."
        )
    if any(storage.home is not None for storage in program.storages):
        raise UnsupportedError(f"{program.name} has arrays on a device, so it cannot be exported as C.")


def _sealed(name: str, pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Adds a last line by which a later export knows a file that nobody has changed or renamed."""
    digest = hashlib.sha256(name.encode())
    for piece in pieces:
        digest.update(piece)
        yield piece
    mark = "#" if name == "Makefile" else "//"
    yield f"{mark} export_c may replace this file while it is unchanged: {digest.hexdigest()[:32]}\n".encode()


def _unsealed(content: bytes) -> bytes:
    return content[: content.rfind(b"\n", 0, -1) + 1]


def _is_sealed(file: Path) -> bool:
    if file.is_symlink() or not file.is_file() or not file.name.isascii() or not os.access(file, os.R_OK):
        return False
    content = file.read_bytes()
    body = _unsealed(content)
    return [*_sealed(file.name, [body])][-1] == content[len(body) :]
