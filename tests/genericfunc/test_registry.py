import importlib
import sys

import pytest

from genericfunc import RegistrationError, Target, UnknownNameError


def says(word):
    return lambda *args: word


def on_cpu(function, *args):
    return function.resolve("cpu")(*args)


def test_two_unconditional_overrides_clash_and_both_places_are_named(f):
    @f.register("cpu")
    def first():
        return "first"

    def second(): ...

    with pytest.raises(RegistrationError) as raised:
        f.register(["gpu", "cpu"], second)
    for function in (first, second):
        assert f"{function.__name__} at {__file__}:{function.__code__.co_firstlineno}" in str(raised.value)
    assert f.dispatch_dict == {"cpu": first}


def test_two_products_of_one_factory_clash(f):
    f.register("cpu", says("a"))
    with pytest.raises(RegistrationError):
        f.register("cpu", says("b"))


def test_registering_the_same_thing_twice_changes_nothing(f):
    override = says("cpu")
    f.register("cpu", override)
    f.register("cpu", override)
    with Target("cpu"):
        assert [each.key for each in f.explain().rejected] == [None]


def test_conditional_overrides_made_in_a_loop_all_stay(f):
    for n in range(3):
        f.register("cpu", says(n), when=n.__eq__)
    assert [on_cpu(f, n) for n in range(4)] == [0, 1, 2, "default"]


def test_override_replaces_what_would_beat_it_and_spares_the_rest(f):
    f.register("cpu", says("built in"), priority=-100)
    f.register("cpu", says("old"), priority=5)
    f.register("cpu", says("new"), override=True, name="new")
    assert on_cpu(f) == "new"
    f.unregister("cpu", "new")
    assert on_cpu(f) == "built in"


def test_unregister_without_a_name_spares_the_built_in_override(f):
    f.register("cpu", says("built in"), priority=-100, name="stock")
    f.register("cpu", says("mine"))
    with Target("cpu"):
        assert f() == "mine"
        f.unregister("llvm")
        assert f() == "built in"
        with pytest.raises(UnknownNameError, match=r"only built-in.*stock"):
            f.unregister("cpu")
        f.unregister("cpu", "stock")
        assert f() == "default"


def test_unregistering_what_is_not_there_offers_what_is(f):
    f.register("cuda", says("cuda"), name="tiled")
    with pytest.raises(UnknownNameError, match="Did you mean 'cuda'"):
        f.unregister("cude")
    with pytest.raises(UnknownNameError, match="Did you mean 'tiled'"):
        f.unregister("cuda", "tilde")


@pytest.mark.parametrize(
    "cell",
    [
        "@f.register('cpu')\ndef fast(): return {}",
        "@f.register('cpu', when=lambda: True)\ndef fast(): return {}",
        "@f.register('cpu')\ndef _(): return {}",
        "f.register('cpu', lambda: {})",
    ],
)
def test_an_edited_cell_replaces_its_override(f, notebook, cell):
    notebook.f = f
    notebook.run(cell.format(1), "<cell 1>")
    notebook.run("\n" + cell.format(2), "<cell 2>")
    with Target("cpu"):
        assert f() == 2
        assert len(f.explain().rejected) == 1


def test_different_functions_in_different_cells_clash(f, notebook):
    notebook.f = f
    notebook.run("@f.register('cpu')\ndef one(): ...", "<cell 1>")
    with pytest.raises(RegistrationError):
        notebook.run("@f.register('cpu')\ndef other(): ...", "<cell 2>")


def test_anonymous_conditional_overrides_in_different_cells_all_stay(f, notebook):
    notebook.f = f
    for n in (1, 2):
        notebook.run(f"@f.register('cpu', when=lambda n: n == {n})\ndef _(n): return {n}", f"<cell {n}>")
    assert [on_cpu(f, n) for n in (1, 2)] == [1, 2]


@pytest.fixture
def load(tmp_path, monkeypatch, unique):
    """Write a module and import it, or reload it if it was written before."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_load(source):
        (tmp_path / f"{unique}.py").write_text(f"from genericfunc import *\n{source}")
        importlib.invalidate_caches()
        return (
            importlib.reload(sys.modules[unique])
            if unique in sys.modules
            else importlib.import_module(unique)
        )

    yield write_and_load
    del sys.modules[unique]


def test_a_reloaded_module_may_rename_its_override(f, load):
    load(f"@register({f.name!r}, 'cpu')\ndef old(): return 1")
    load(f"@register({f.name!r}, 'cpu')\ndef new(): return 2")
    assert on_cpu(f) == 2


def test_a_reloaded_definition_keeps_the_overrides_of_others_and_drops_its_own(load):
    definition = "@generic_func\ndef f(): return 'default'\n"
    load(definition + "f.register('cpu', lambda: 'own')").f.register("cuda", says("vendor"))
    f = load(definition).f
    assert (on_cpu(f), f.resolve("cuda")()) == ("default", "vendor")
    assert f.get(f.name) is f
