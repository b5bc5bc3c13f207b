"""The plugin author's guide quotes the examples, and they use only what it promises."""

import ast
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PUBLIC = {"genericfunc", "schedules", "schedules.loops", "schedules.te", "targets", "topi"}


def test_each_excerpt_stands_verbatim_in_the_file_that_it_names():
    blocks = re.findall(
        r"^```(?:py|toml)\n(.*?)\n(.*?)^```", (ROOT / "docs/plugins.md").read_text(), re.S | re.M
    )
    assert blocks
    for heading, excerpt in blocks:
        assert excerpt in (ROOT / heading.removeprefix("# ")).read_text()


def dotted_names(source):
    """What a module imports, and the attributes that it takes of that."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    yield from imported.values()
    for node in nodes:
        if isinstance(node, ast.Attribute) and imported.get(getattr(node.value, "id", None)) in PUBLIC:
            yield f"{imported[node.value.id]}.{node.attr}"


@pytest.mark.parametrize("example", ["acme_opencl", "remote_backend"])
def test_an_example_uses_public_names_only(example):
    files = (ROOT / "examples" / example / example).glob("*.py")
    ours = {name for file in files for name in dotted_names(file.read_text()) if name.split(".")[0] in PUBLIC}
    assert ours
    for module, _, name in (each.rpartition(".") for each in ours - PUBLIC):
        assert module in PUBLIC and name in importlib.import_module(module).__all__, f"{module}.{name}"
