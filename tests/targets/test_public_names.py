"""The built-in back ends and the example plugins use nothing that a vendor cannot."""

import ast
import importlib
import re
from pathlib import Path

import pytest

from tests.released.test_public_surface import OURS, PACKAGES, PINNED

ROOT = Path(__file__).parents[2]
FOLDERS = [
    *(ROOT / "targets" / name for name in ("cpu", "cuda", "gpu", "opencl", "reference")),
    *(file.parent for file in sorted(ROOT.glob("examples/*/*/__init__.py"))),
]
for_all_folders = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def dotted_names(source):
    """What a module imports, and the attributes that it takes of an imported package."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    yield from imported.values()
    for node in nodes:
        if isinstance(node, ast.Attribute) and imported.get(getattr(node.value, "id", None)) in PACKAGES:
            yield f"{imported[node.value.id]}.{node.attr}"


def is_public(dotted):
    module, _, name = dotted.rpartition(".")
    return dotted in PACKAGES or (module in PACKAGES and name in importlib.import_module(module).__all__)


@for_all_folders
def test_it_imports_public_names_only(folder):
    names = {name for file in folder.glob("*.py") for name in dotted_names(file.read_text())}
    ours = {name for name in names if name.split(".")[0] in OURS}
    assert ours
    ours.discard("targets.lazy.lazy_exports")  # With it, targets.gpu exports its own names.
    assert not [name for name in ours if not (is_public(name) or name.startswith(f"targets.{folder.name}."))]


@for_all_folders
def test_it_uses_no_member_that_is_marked_internal(folder):
    library = "".join(file.read_text() for file in (ROOT / "schedules").rglob("*.py"))
    internal = set(re.findall(r'^ +(?:def |self\.)?(\w+)\b.*\n +"""Internal:', library, re.MULTILINE))
    # A name that something public bears too proves nothing.
    internal -= {
        *re.findall(r"\.(\w+)(?:\(|$)", PINNED.read_text(), re.MULTILINE),
        *dir(set),
        *dir(Path),
        *dir(list),
    }
    internal -= {"declare", "depth", "steps"}  # Of a printer's names, and of a back end's own tiles and code.
    nodes = [node for file in folder.glob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    own = {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and hasattr(node.target, "id")}
    assert internal
    assert not sorted({node.attr for node in nodes if isinstance(node, ast.Attribute)} & (internal - own))
