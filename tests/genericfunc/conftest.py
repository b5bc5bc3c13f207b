import os
import sys
import textwrap
import types

import pytest

from genericfunc import Target, generic_func


@pytest.fixture(autouse=True)
def no_default_target():
    Target.set_default(None)
    yield
    Target.set_default(None)


@pytest.fixture
def f():
    """A fresh generic function that answers "default"."""
    function = generic_func(lambda *args, **kwargs: "default")
    yield function
    # Overrides that were registered by name would pass to the next function of this name.
    function._overrides.change((), function._overrides.ranked)


@pytest.fixture
def unique(request):
    """A word that no other test uses, for the names that are global to the process."""
    return "n" + request.node.nodeid.encode().hex()[-12:] + os.urandom(4).hex()


@pytest.fixture
def notebook(monkeypatch, unique):
    """A module whose `run(source, file)` executes a cell."""
    module = types.ModuleType(unique)
    monkeypatch.setitem(sys.modules, unique, module)
    module.run = lambda source, file="<cell>": exec(
        compile(textwrap.dedent(source), file, "exec"), vars(module)
    )
    module.run("from genericfunc import *")
    return module
