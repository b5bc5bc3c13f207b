import importlib
import sys

import pytest

from genericfunc import Target, scope
from genericfunc.pickling import amendments

SOURCE = """
from genericfunc import generic_func

@generic_func
def where():
    return "default"

where.register("cpu", lambda: "its own", name="own")
"""


@pytest.fixture
def where(tmp_path, monkeypatch):
    (tmp_path / "amended_library.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("amended_library").where
    del sys.modules["amended_library"]


def test_another_process_is_told_what_was_added_and_removed_since_the_import(where):
    assert where.name not in amendments([])
    where.unregister("cpu")
    where.register("gpu", lambda: "added")
    told = scope.OverrideStack(amended={where.name: amendments([])[where.name]})
    where.unregister("gpu")
    where.register("cpu", lambda: "its own", name="own")

    def seen():
        return [where.resolve(Target(each))() for each in ("cpu", "cuda")]

    with scope.under(told):
        assert seen() == ["default", "added"]
    assert seen() == ["its own", "default"]
    where.unregister("cpu")
